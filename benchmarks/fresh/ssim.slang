static const int TILE = 16;
static const int RADIUS = 5;
static const int SPAN = TILE + 2 * RADIUS;

groupshared float2 pixels[SPAN][SPAN];
groupshared float across[5][SPAN][TILE];

/// The structural similarity at each pixel, under a separable window of 11 taps with zero padding.
[CUDAKernel] [Differentiable]
void ssim(DiffTensorView image, TensorView<float> target, TensorView<float> window, DiffTensorView result)
{
    int tx = cudaThreadIdx().x, ty = cudaThreadIdx().y;
    int left = cudaBlockIdx().x * TILE, top = cudaBlockIdx().y * TILE, plane = cudaBlockIdx().z;
    int height = image.size(1), width = image.size(2);

    for (int i = ty * TILE + tx; i < SPAN * SPAN; i += TILE * TILE)
    {
        int y = top + i / SPAN - RADIUS, x = left + i % SPAN - RADIUS;
        float2 pair = float2(0);
        if (y >= 0 && y < height && x >= 0 && x < width) pair = float2(image[plane, y, x], target[plane, y, x]);
        pixels[i / SPAN][i % SPAN] = pair;
    }
    GroupMemoryBarrierWithGroupSync();

    for (int row = ty; row < SPAN; row += TILE)
    {
        float sums[5] = { 0, 0, 0, 0, 0 };
        for (int k = 0; k <= 2 * RADIUS; k++)
        {
            float2 p = pixels[row][tx + k];
            float w = window[k];
            sums[0] += w * p.x;
            sums[1] += w * p.y;
            sums[2] += w * p.x * p.x;
            sums[3] += w * p.y * p.y;
            sums[4] += w * p.x * p.y;
        }
        for (int m = 0; m < 5; m++)
            across[m][row][tx] = sums[m];
    }
    GroupMemoryBarrierWithGroupSync();

    if (top + ty >= height || left + tx >= width) return;
    float mean[5] = { 0, 0, 0, 0, 0 };
    for (int k = 0; k <= 2 * RADIUS; k++)
        for (int m = 0; m < 5; m++)
            mean[m] += window[k] * across[m][ty + k][tx];
    float product = mean[0] * mean[1], squares = mean[0] * mean[0] + mean[1] * mean[1];
    result[plane, top + ty, left + tx] = (2 * product + 1e-4) * (2 * (mean[4] - product) + 9e-4)
        / ((squares + 1e-4) * (mean[2] + mean[3] - squares + 9e-4));
}
