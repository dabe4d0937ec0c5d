import launch;
import splat;

/// Paints the splats on black, the first in front. Tile `t` shows those in `members[starts[t] : starts[t + 1]]`.
[CUDAKernel]
[Differentiable]
void blend(DiffTensorView splats, TensorView<int64_t> members, TensorView<int64_t> starts, uint height, uint width,
           DiffTensorView image)
{
    uint2 pixel = threadPosition().xy;
    if (pixel.x >= width || pixel.y >= height)
        return;
    uint tile = cudaBlockIdx().y * cudaGridDim().x + cudaBlockIdx().x;
    uint first = uint(starts[tile]), end = uint(starts[tile + 1]);

    float2 point = float2(pixel) + 0.5;
    float3 colour = 0.0;
    float light = 1.0;  // what the splats so far let through
    for (uint k = first; k < end; k++)
    {
        // Most of a tile's splats miss this pixel. Asking with `no_diff` keeps those out of the backward pass.
        uint i = uint(members[k]);
        if (!(no_diff loadSplat(splats, i)).covers(point))
            continue;
        Splat splat = loadSplat(splats, i);
        float alpha = splat.alphaAt(point);
        colour += light * alpha * splat.colour;
        light *= 1.0 - alpha;
    }
    for (int channel = 0; channel < 3; channel++)
        image[pixel.y, pixel.x, channel] = colour[channel];
}
