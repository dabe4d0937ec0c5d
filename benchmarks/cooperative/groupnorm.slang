// One block for each group of channels, summed by the textbook tree in shared memory.
groupshared float2 tree[256];

[AutoPyBindCUDA]
[CUDAKernel]
[Differentiable]
void groupnorm(DiffTensorView x, DiffTensorView gain, DiffTensorView result)
{
    uint t = cudaThreadIdx().x, group = cudaBlockIdx().x, image = cudaBlockIdx().y, pixels = x.size(2);
    float2 sums = 0;
    for (uint k = t; k < 4 * pixels; k += 256)
    {
        float v = x[image, 4 * group + k / pixels, k % pixels];
        sums += float2(v, v * v);
    }
    tree[t] = sums;
    for (uint half_ = 128; half_ > 0; half_ /= 2)
    {
        GroupMemoryBarrierWithGroupSync();
        if (t < half_) tree[t] += tree[t + half_];
    }
    GroupMemoryBarrierWithGroupSync();
    float2 m = tree[0] / (4 * pixels);
    float scale = rsqrt(m.y - m.x * m.x + 1e-5);
    for (uint k = t; k < 4 * pixels; k += 256)
    {
        uint c = 4 * group + k / pixels;
        result[image, c, k % pixels] = (x[image, c, k % pixels] - m.x) * scale * gain[c];
    }
}
