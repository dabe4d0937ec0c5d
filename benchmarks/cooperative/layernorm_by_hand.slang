// LayerNorm, one block a row, whose block sum has a hand-written derivative.
groupshared float partial[32];

// The sum over the block, in every thread. It is linear and symmetric, so it is its own derivative.
[ForwardDerivative(blockSumFwd)]
[BackwardDerivative(blockSumBwd)]
float blockSum(float v)
{
    uint t = cudaThreadIdx().x;
    v = WaveActiveSum(v);
    GroupMemoryBarrierWithGroupSync();
    if (t % 32 == 0)
        partial[t / 32] = v;
    GroupMemoryBarrierWithGroupSync();
    return WaveActiveSum(t % 32 < cudaBlockDim().x / 32 ? partial[t % 32] : 0.0);
}

DifferentialPair<float> blockSumFwd(DifferentialPair<float> v)
{
    float p = blockSum(v.p);
    return diffPair(p, blockSum(v.d));
}

void blockSumBwd(inout DifferentialPair<float> v, float d)
{
    v = diffPair(v.p, blockSum(d));
}

[AutoPyBindCUDA]
[CUDAKernel]
[Differentiable]
void layernorm_by_hand(DiffTensorView x, DiffTensorView weight, DiffTensorView bias, DiffTensorView result)
{
    uint row = cudaBlockIdx().x;
    uint t = cudaThreadIdx().x;
    uint threads = cudaBlockDim().x;
    uint width = x.size(1);
    float sum = 0.0;
    [MaxIters(16)]
    for (uint j = t; j < width; j += threads)
        sum += x[row, j];
    float mean = blockSum(sum) / width;
    float squares = 0.0;
    [MaxIters(16)]
    for (uint j = t; j < width; j += threads)
    {
        float d = x[row, j] - mean;
        squares += d * d;
    }
    float rstd = rsqrt(blockSum(squares) / width + 1e-5);
    [MaxIters(16)]
    for (uint j = t; j < width; j += threads)
        result[row, j] = (x[row, j] - mean) * rstd * weight[j] + bias[j];
}
