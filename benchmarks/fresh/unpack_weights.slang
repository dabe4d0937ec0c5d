/// Expands 4-bit codes through a table of 16 levels, with a scale for each 64 weights. A thread takes each byte.
[CUDAKernel]
void unpack_weights(
    TensorView<uint8_t> packed, TensorView<float> scales, TensorView<float> levels, TensorView<BFloat16> result)
{
    uint i = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x;
    if (i >= packed.size(0)) return;
    uint codes = packed[i];
    float scale = scales[i / 32];
    result[2 * i] = BFloat16(levels[codes >> 4] * scale);
    result[2 * i + 1] = BFloat16(levels[codes & 15] * scale);
}
