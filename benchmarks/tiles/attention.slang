using namespace linalg;

static const int QUERIES = 32, KEYS = 128, WIDTH = 64;

typealias Left<let N : int> = CoopMat<BFloat16, MemoryScope.Subgroup, QUERIES, N, CoopMatMatrixUse.MatrixA>;
typealias Right<let K : int, let N : int> = CoopMat<BFloat16, MemoryScope.Subgroup, K, N, CoopMatMatrixUse.MatrixB>;
typealias Sums<let N : int> = CoopMat<float, MemoryScope.Subgroup, QUERIES, N, CoopMatMatrixUse.MatrixAccumulator>;

/// Causal attention over [batch, head, token, 64]. Each warp has 32 queries, and a block shares the keys and values.
[CUDAKernel]
void attention(TensorView<BFloat16> q, TensorView<BFloat16> k, TensorView<BFloat16> v, TensorView<BFloat16> result)
{
    // The last queries have the most work, so they start first.
    int head = cudaBlockIdx().x, batch = cudaBlockIdx().y, together = cudaBlockDim().y * QUERIES;
    int start = (cudaGridDim().z - 1 - cudaBlockIdx().z) * together, first = start + cudaThreadIdx().y * QUERIES;
    let queries = Left<WIDTH>.Load(q, batch, head, first, 0);
    let scale = rsqrt(float(WIDTH)) * log2(exp(1.0));
    Sums<8> top = -1e30, total = 0;
    Sums<WIDTH> sum = 0;
    for (int key = 0; key < start + together; key += KEYS)
    {
        let keys = Right<WIDTH, KEYS>.Load<CoopMatMatrixLayout.ColumnMajor>(k, batch, head, key, 0);
        var scores = coopMatMulAdd<float, false>(queries, keys, Sums<KEYS>(0));
        if (key + KEYS > start)
            scores = scores.MapElement((uint row, uint column, float score) => int(column - row) > first - key ? -1e30 : score);

        let higher = max(top, scores.ReduceRow<8>(max) * scale);
        let weights = exp2(scores * scale - higher.BroadcastRow<KEYS>());
        let kept = exp2(top - higher);
        top = higher;
        total = total * kept + weights.ReduceRow<8>((float a, float b) => a + b);
        let values = Right<KEYS, WIDTH>.Load(v, batch, head, key, 0);
        sum = coopMatMulAdd<float, false>(Left<KEYS>(weights), values, sum * kept.BroadcastRow<WIDTH>());
    }
    (sum * (1 / total).BroadcastRow<WIDTH>()).Store(result, batch, head, first, 0);
}
