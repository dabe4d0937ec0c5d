// `CoopVec` and `CoopMat` have the arithmetic and the functions of vectors. check/built_ins/tiles.py has the rest.

enum MemoryScope { CrossDevice, Device, Workgroup, Subgroup, Invocation, QueueFamily }

namespace linalg
{
    enum CoopMatMatrixUse { MatrixA, MatrixB, MatrixAccumulator }
    enum CoopMatMatrixLayout { RowMajor, ColumnMajor }
    typealias CoopMat<T, let S : MemoryScope, let M : int, let N : int, let R : CoopMatMatrixUse> = __CoopMat<T, S, M, N, R>;

    CoopMat<T, S, M, N, CoopMatMatrixUse.MatrixAccumulator> coopMatMulAdd<T, let saturating : bool, U, V, W, let S : MemoryScope, let M : int, let K : int, let N : int>(
        CoopMat<U, S, M, K, CoopMatMatrixUse.MatrixA> a,
        CoopMat<V, S, K, N, CoopMatMatrixUse.MatrixB> b,
        CoopMat<W, S, M, N, CoopMatMatrixUse.MatrixAccumulator> c) { return __multiply<T, saturating>(a, b, c); }
}

extension<T, let N : int> CoopVec<T, N>
{
    int getCount() { return N; }
    static This replicate(T value) { return value; }
    [mutating] void fill(T value) { this = value; }
    [mutating] void copyFrom<U>(CoopVec<U, N> other) { this = other; }
}

extension<T, let S : MemoryScope, let M : int, let N : int, let R : linalg.CoopMatMatrixUse> __CoopMat<T, S, M, N, R>
{
    int getCount() { return M * N / 32; }
    static uint GetLength() { return M * N / 32; }
    static int GetRowCount() { return M; }
    static int GetColumnCount() { return N; }
    [mutating] void fill(T value) { this = value; }
    [mutating] void clear() { this = T(0); }
    [mutating] void copyFrom<U, let Other : linalg.CoopMatMatrixUse>(__CoopMat<U, S, M, N, Other> other) { this = This(other); }
}

T dot<T : __BuiltinArithmeticType, let N : int>(CoopVec<T, N> x, CoopVec<T, N> y) { return __fold("add", x * y); }
T length<T : __BuiltinFloatingPointType, let N : int>(CoopVec<T, N> x) { return sqrt(dot(x, x)); }
CoopVec<T, N> normalize<T : __BuiltinFloatingPointType, let N : int>(CoopVec<T, N> x) { return x / __nonzero(length(x)); }
