static const int FEATURES = 27;
static const int WIDTH = 64;

groupshared float vectors[FEATURES][WIDTH + 1];

/// A recommender's feature interaction: the dense vector, then the dot product of each pair. A block takes each sample.
[CUDAKernel] [Differentiable]
void interact(DiffTensorView<BFloat16> features, DiffTensorView<BFloat16> result)
{
    uint example = cudaBlockIdx().x, thread = cudaThreadIdx().x, threads = cudaBlockDim().x;
    for (uint i = thread; i < FEATURES * WIDTH; i += threads)
        vectors[i / WIDTH][i % WIDTH] = float(features[example, i / WIDTH, i % WIDTH]);
    GroupMemoryBarrierWithGroupSync();

    if (thread < WIDTH) result[example, thread] = BFloat16(vectors[0][thread]);
    for (uint pair = thread; pair < FEATURES * (FEATURES - 1) / 2; pair += threads)
    {
        uint a = 1;
        while (a * (a + 1) / 2 <= pair) a++;
        uint b = pair - a * (a - 1) / 2;
        float sum = 0;
        for (uint d = 0; d < WIDTH; d++)
            sum += vectors[a][d] * vectors[b][d];
        result[example, WIDTH + pair] = BFloat16(sum);
    }
}
