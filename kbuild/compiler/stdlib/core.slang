// Types, and the members that built-in types have.
// library.py finds declarations by layout: each starts in the first column, and its other lines do not.

struct Optional<T>
{
    T value;
    bool hasValue;
}

struct DifferentialPair<T : IDifferentiable> : IDifferentiable
{
    typealias Differential = DifferentialPair<T.Differential>;
    typealias DifferentialElementType = T.Differential;
    T p;
    T.Differential d;
    property T v { get { return p; } }
    T getPrimal() { return p; }
    T.Differential getDifferential() { return d; }
}

DifferentialPair<T> diffPair<T : IDifferentiable>(T primal) { return { primal }; }
DifferentialPair<T> diffPair<T : IDifferentiable>(T primal, T.Differential derivative) { return { primal, derivative }; }
void updatePrimal<T : IDifferentiable>(inout DifferentialPair<T> pair, T primal) { pair.p = primal; }
void updateDiff<T : IDifferentiable>(inout DifferentialPair<T> pair, T.Differential derivative) { pair.d = derivative; }
void updatePair<T : IDifferentiable>(inout DifferentialPair<T> pair, T primal, T.Differential derivative) { pair = { primal, derivative }; }
T detach<T>(T value) { return no_diff value; }

struct AtomicAdd
{
    TensorView<float> diff;
}

struct DiffTensorView<T : __BuiltinFloatingPointType = float, A = AtomicAdd> where A == AtomicAdd
{
    TensorView<T> primal;
    A diff;
}

struct TorchTensor<T>
{
    TensorView<T> view;
    TensorView<T> getView() { return view; }
    uint dims() { return view.dims(); }
    uint size(uint dimension) { return view.size(dimension); }
    uint stride(uint dimension) { return view.stride(dimension); }
    static This alloc(uint a) { return { __allocate<T>(a) }; }
    static This alloc(uint a, uint b) { return { __allocate<T>(a, b) }; }
    static This alloc(uint a, uint b, uint c) { return { __allocate<T>(a, b, c) }; }
    static This alloc(uint a, uint b, uint c, uint d) { return { __allocate<T>(a, b, c, d) }; }
    static This alloc(uint a, uint b, uint c, uint d, uint e) { return { __allocate<T>(a, b, c, d, e) }; }
    static This emptyLike<U>(TorchTensor<U> other) { return { __allocate_like<T>(other.view) }; }
    static This zerosLike<U>(TorchTensor<U> other) { return { __allocate_like<T>(other.view) }; }
}

extension<T, let N : int> T[N]
{
    int getCount() { return N; }
}

extension<T, let N : int> vector<T, N>
{
    typealias Element = T;
    int getCount() { return N; }
}

extension<T, let R : int, let C : int> matrix<T, R, C>
{
    int getCount() { return R; }
}

extension<T : __BuiltinIntegerType> T
{
    static const T minValue = T(-1) < T(0) ? T(1) << (8 * sizeof(T) - 1) : T(0);
    static const T maxValue = ~minValue;
}

extension half
{
    static const half maxValue = 65504.0;
    static const half minValue = -maxValue;
}

extension float
{
    static const float maxValue = 0x1.fffffep127;
    static const float minValue = -maxValue;
}

extension double
{
    static const double maxValue = 0x1.fffffffffffffp1023L;
    static const double minValue = -maxValue;
}

extension<T : __BuiltinFloatingPointType> T
{
    static T getPi() { return 3.14159265358979323846L; }
    float toFloat() { return this; }
    T scale<U : __BuiltinFloatingPointType>(U factor) { return this * T(factor); }
}

extension<T : __BuiltinIntegerType> T
{
    int toInt() { return this; }
    uint toUInt() { return this; }
    int64_t toInt64() { return this; }
    uint64_t toUInt64() { return this; }
}

extension<T : IArithmetic> T where T : __NumericType
{
    T add(T other) { return this + other; }
    T sub(T other) { return this - other; }
    T mul(T other) { return this * other; }
    T div(T other) { return this / other; }
    T mod(T other) { return this % other; }
    T neg() { return -this; }
    bool equals(T other) { return all(this == other); }
    bool lessThan(T other) { return all(this < other); }
    bool lessThanOrEquals(T other) { return all(this <= other); }
}
