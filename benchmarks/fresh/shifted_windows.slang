/// Rolls a [batch, height, width, channel] map up and left, and cuts it into square windows of tokens.
[CUDAKernel] [Differentiable]
void shifted_windows(DiffTensorView<BFloat16> x, uint side, uint shift, DiffTensorView<BFloat16> result)
{
    uint i = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x;
    uint height = x.size(1), width = x.size(2), channels = x.size(3);
    uint channel = i % channels, token = i / channels % (side * side), window = i / (channels * side * side);
    if (window >= result.size(0)) return;
    uint across = width / side, down = height / side;
    uint row = (window / across % down * side + token / side + shift) % height;
    uint column = (window % across * side + token % side + shift) % width;
    result[window, token, channel] = x[window / (across * down), row, column, channel];
}
