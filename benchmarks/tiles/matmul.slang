using namespace linalg;

typealias Tile<T, let M : int, let N : int, let R : CoopMatMatrixUse> = CoopMat<T, MemoryScope.Subgroup, M, N, R>;

static const int ROWS = 32, COLUMNS = 128, DEPTH = 64;

/// Each warp works out a tile of the result. A block's warps lie one above the other, and so share the tiles of `b`.
[CUDAKernel]
void matmul(TensorView<BFloat16> a, TensorView<BFloat16> b, TensorView<BFloat16> result)
{
    int row = (cudaBlockIdx().y * cudaBlockDim().y + cudaThreadIdx().y) * ROWS, column = cudaBlockIdx().x * COLUMNS;
    Tile<float, ROWS, COLUMNS, CoopMatMatrixUse.MatrixAccumulator> sum = 0;
    for (int k = 0; k < a.size(1); k += DEPTH)
    {
        let left = Tile<BFloat16, ROWS, DEPTH, CoopMatMatrixUse.MatrixA>.Load(a, row, k);
        let right = Tile<BFloat16, DEPTH, COLUMNS, CoopMatMatrixUse.MatrixB>.Load(b, k, column);
        sum = coopMatMulAdd<float, false>(left, right, sum);
    }
    sum.Store(result, row, column);
}
