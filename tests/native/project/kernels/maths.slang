[CudaDeviceExport] [Differentiable]
float cube(float x) { return x * x * x; }

[CUDAKernel]
void halve(TensorView<float> x, TensorView<float> y)
{
    uint i = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x;
    if (i < x.size(0))
        y[i] = x[i] / 2;
}
