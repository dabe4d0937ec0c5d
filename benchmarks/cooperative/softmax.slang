// Softmax, one block a row. It stores its exponentials, and then scales them where they are.
[AutoPyBindCUDA]
[CUDAKernel]
[Differentiable]
void softmax(DiffTensorView x, DiffTensorView result)
{
    uint row = cudaBlockIdx().x, t = cudaThreadIdx().x, threads = cudaBlockDim().x, width = x.size(1);
    float top = -3.0e38;
    for (uint j = t; j < width; j += threads)
        top = max(top, detach(x[row, j]));
    top = BlockMax(top);
    float sum = 0;
    for (uint j = t; j < width; j += threads)
    {
        float e = exp(x[row, j] - top);
        result[row, j] = e;
        sum += e;
    }
    sum = BlockSum(sum);
    for (uint j = t; j < width; j += threads)
        result[row, j] /= sum;
}
