// Causal flash attention: a thread for each query, with tiles of keys and values in shared memory.
static const uint kTile = 32;
static const uint kHead = 16;
groupshared float keys[kTile][kHead];
groupshared float values[kTile][kHead];

[AutoPyBindCUDA]
[CUDAKernel]
[Differentiable]
void attention(DiffTensorView q, DiffTensorView k, DiffTensorView v, DiffTensorView result)
{
    uint t = cudaThreadIdx().x, head = cudaBlockIdx().y, length = q.size(1);
    uint first = cudaBlockIdx().x * kTile, row = first + t;
    float query[kHead] = {};
    float sum[kHead] = {};
    if (row < length)
        for (uint d = 0; d < kHead; d++)
            query[d] = q[head, row, d] * rsqrt(float(kHead));
    float top = -3.0e38, total = 0;
    for (uint base = 0; base <= first; base += kTile)
    {
        if (base + t < length)
        {
            for (uint d = 0; d < kHead; d++)
            {
                keys[t][d] = k[head, base + t, d];
                values[t][d] = v[head, base + t, d];
            }
        }
        GroupMemoryBarrierWithGroupSync();
        for (uint j = 0; j < min(kTile, min(row + 1, length) - base); j++)
        {
            float score = 0;
            for (uint d = 0; d < kHead; d++)
                score += query[d] * keys[j][d];
            float higher = max(top, detach(score));
            float fade = exp(top - higher), weight = exp(score - higher);
            total = total * fade + weight;
            for (uint d = 0; d < kHead; d++)
                sum[d] = sum[d] * fade + weight * values[j][d];
            top = higher;
        }
        GroupMemoryBarrierWithGroupSync();
    }
    if (row < length)
        for (uint d = 0; d < kHead; d++)
            result[head, row, d] = sum[d] / total;
}
