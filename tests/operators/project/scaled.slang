[CUDAKernel] [Differentiable]
void square(DiffTensorView x, DiffTensorView y)
{
    uint i = cudaThreadIdx().x;
    if (i < x.size(0)) y[i] = x[i] * x[i] * FACTOR;
}
