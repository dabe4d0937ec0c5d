/// Weighted sums of a table's rows, for bags of any length. A warp takes each bag.
[CUDAKernel] [Differentiable]
void embedding_bag(
    DiffTensorView table, TensorView<int64_t> indices, TensorView<int64_t> offsets, DiffTensorView weights,
    DiffTensorView result)
{
    uint bag = cudaBlockIdx().x * cudaBlockDim().y + cudaThreadIdx().y;
    if (bag >= result.size(0)) return;
    int begin = int(offsets[bag]), end = int(offsets[bag + 1]);
    for (uint d = cudaThreadIdx().x; d < table.size(1); d += 32)
    {
        float sum = 0;
        for (int i = begin; i < end; i++)
            sum += weights[i] * table[uint(indices[i]), d];
        result[bag, d] = sum;
    }
}
