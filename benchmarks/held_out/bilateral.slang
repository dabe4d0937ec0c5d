static const int RADIUS = 2;

int mirror(int i, int size)
{
    if (i < 0)
        return -i;
    return i < size ? i : 2 * size - 2 - i;
}

[Differentiable]
float3 pixel(DiffTensorView image, int n, int y, int x)
{
    return float3(image[n, 0, y, x], image[n, 1, y, x], image[n, 2, y, x]);
}

/// Smooths RGB images, giving little weight to neighbours of another colour.
[CUDAKernel]
[Differentiable]
void bilateral(DiffTensorView image, DiffTensorView result, no_diff float sigma_colour, no_diff float sigma_space)
{
    uint3 id = cudaBlockIdx() * cudaBlockDim() + cudaThreadIdx();
    int x = id.x, y = id.y, n = id.z;
    int height = image.size(2), width = image.size(3);
    if (x >= width || y >= height || n >= image.size(0))
        return;

    float3 centre = pixel(image, n, y, x);
    float3 sum = float3(0.0);
    float total = 0.0;
    for (int dy = -RADIUS; dy <= RADIUS; dy++)
    {
        for (int dx = -RADIUS; dx <= RADIUS; dx++)
        {
            float3 other = pixel(image, n, mirror(y + dy, height), mirror(x + dx, width));
            float3 gap = other - centre;
            float colour = dot(gap, gap) / (sigma_colour * sigma_colour);
            float space = float(dx * dx + dy * dy) / (sigma_space * sigma_space);
            float weight = exp(-0.5 * (colour + space));
            sum += weight * other;
            total += weight;
        }
    }
    for (int c = 0; c < 3; c++)
        result[n, c, y, x] = sum[c] / total;
}
