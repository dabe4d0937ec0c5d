/// Puts zeros between the pixels, pads, filters, and keeps every `down`-th pixel.
[CUDAKernel]
[Differentiable]
void upfirdn(
    DiffTensorView<half> image, TensorView<float> taps, DiffTensorView<half> result, int up, int down, int pad)
{
    uint i = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x;
    uint channels = result.size(1), height = result.size(2), width = result.size(3);
    if (i >= result.size(0) * channels * height * width)
        return;
    int x = i % width;
    int y = i / width % height;
    int c = i / (width * height) % channels;
    int n = i / (width * height * channels);

    int rows = taps.size(0), columns = taps.size(1);
    float sum = 0.0;
    for (int ky = 0; ky < rows; ky++)
    {
        int v = y * down + ky - pad;
        if (v < 0 || v % up != 0 || v / up >= image.size(2))
            continue;
        for (int kx = 0; kx < columns; kx++)
        {
            int u = x * down + kx - pad;
            if (u < 0 || u % up != 0 || u / up >= image.size(3))
                continue;
            sum += float(image[n, c, v / up, u / up]) * taps[rows - 1 - ky, columns - 1 - kx];
        }
    }
    result[n, c, y, x] = half(sum);
}
