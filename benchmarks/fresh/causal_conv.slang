static const int TAPS = 4;

/// The short depthwise convolution of a state-space block, then SiLU. `x` is [batch, channel, time].
[CUDAKernel] [Differentiable]
void causal_conv(
    DiffTensorView<BFloat16> x, DiffTensorView weight, DiffTensorView bias, DiffTensorView<BFloat16> result)
{
    int t = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x;
    uint channel = cudaBlockIdx().y, batch = cudaBlockIdx().z;
    if (t >= x.size(2)) return;
    float sum = bias[channel];
    [ForceUnroll] for (int k = 0; k < TAPS; k++)
    {
        int source = t - (TAPS - 1) + k;
        if (source >= 0) sum += weight[channel, k] * float(x[batch, channel, source]);
    }
    result[batch, channel, t] = BFloat16(sum / (1 + exp(-sum)));
}
