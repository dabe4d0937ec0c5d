/// GELU, in its tanh form.
[AutoPyBindCUDA]
[CUDAKernel]
[Differentiable]
void gelu(DiffTensorView x, DiffTensorView result)
{
    uint i = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x;
    if (i >= x.size(0))
        return;
    float v = x[i];
    result[i] = 0.5 * v * (1.0 + tanh(0.7978845608 * (v + 0.044715 * v * v * v)));
}
