// LayerNorm, one block a row, with the built-in block sum.
[AutoPyBindCUDA]
[CUDAKernel]
[Differentiable]
void layernorm_built_in(DiffTensorView x, DiffTensorView weight, DiffTensorView bias, DiffTensorView result)
{
    uint row = cudaBlockIdx().x;
    uint t = cudaThreadIdx().x;
    uint threads = cudaBlockDim().x;
    uint width = x.size(1);
    float sum = 0.0;
    [MaxIters(16)]
    for (uint j = t; j < width; j += threads)
        sum += x[row, j];
    float mean = BlockSum(sum) / width;
    float squares = 0.0;
    [MaxIters(16)]
    for (uint j = t; j < width; j += threads)
    {
        float d = x[row, j] - mean;
        squares += d * d;
    }
    float rstd = rsqrt(BlockSum(squares) / width + 1e-5);
    [MaxIters(16)]
    for (uint j = t; j < width; j += threads)
        result[row, j] = (x[row, j] - mean) * rstd * weight[j] + bias[j];
}
