// Kernels for each way in which vectorised code reaches memory.
#define KERNEL [AutoPyBindCUDA] [CUDAKernel] void
#define DIFFERENTIABLE [AutoPyBindCUDA] [CUDAKernel] [Differentiable] void
#define EACH(i, count) uint i = id().x; if (i >= count) return

uint3 id() { return cudaBlockIdx() * cudaBlockDim() + cudaThreadIdx(); }

KERNEL narrow(TensorView<uint8_t> rgb, TensorView<half> pair, TensorView<bool> flag, TensorView<double> y)
{
    EACH(i, y.size(0));
    pair[i, 0] = rgb[i, 0] + 2 * rgb[i, 2];
    pair[i, 1] = rgb[i, 1];
    if (flag[i])
        y[i] += pair[i, 0];
    flag[i] = y[i] > 3;
}

KERNEL rereads(TensorView<float> x, TensorView<float> y)
{
    EACH(i, y.size(0));
    y[i, 0] = x[i, 1];
    y[i, 1] += y[i, 0];
    y[i, 0] = y[i, 1] * x[i, 0] * x[i, 1];
    if (x[i, 2] > 1)
    {
        y[i, 2] += y[i, uint(x[i, 0]) % 3];
        y[i, 1] -= y[i, 2];
    }
}

KERNEL reverses(TensorView<float> x, TensorView<float> y)
{
    EACH(i, y.size(0));
    for (int k = 0; k < 3; k++)
        y[i, k] = x[i, 2 - k];
}

static const float2 corners[3] = { float2(1, 2), float2(3, 4), float2(5, 6) };

KERNEL vectors(TensorView<float3> x, TensorView<float4> y)
{
    EACH(i, y.size(0));
    float3 v = x[i];
    y[i] = v.x > 1 ? float4(v, v[i % 3]) : float4(corners[i % 3], y[i].wz);
}

KERNEL flat(TensorView<float> x, TensorView<float> y)
{
    EACH(i, y.size(0) / 5);
    for (int k = 0; k < 5; k++)
        y[5 * i + k] = x[5 * i + 4 - k] + x[k * (y.size(0) / 5) + i];
}

KERNEL pointers(TensorView<float> x, TensorView<float> y)
{
    EACH(i, y.size(0) - 1);
    float2 pair = *(float2*)((uint8_t*)x.data_ptr() + uint64_t(i) * 12 + 4);
    float* row = &y[i, 0];
    y[i, 0] = pair.x;
    row[1] = y[i, 1] + pair.y;
    y[i, 2] = y[i, 1] + y[i, 0];
}

KERNEL differences(TensorView<float> x, TensorView<float> y)
{
    EACH(i, y.size(0));
    float left = 0;
    if (i > 0)
        left = x[i - 1];
    y[i] = x[min(i + 1, y.size(0) - 1)] - left + x[y.size(0) - 1 - i] + x[i / 40];
}

KERNEL strides(TensorView<float> x, TensorView<float> y)
{
    for (uint i = id().x; i < y.size(0); i += cudaBlockDim().x * cudaGridDim().x)
        y[i] = x[i] + cudaBlockIdx().x;
}

KERNEL alongRows(TensorView<float> x, TensorView<float> y)
{
    EACH(i, y.size(0));
    float sum = 0;
    for (int j = i % 3; j < int(y.size(1)); j++)
    {
        sum += x[i, j];
        y[i, j] = sum;
    }
}

KERNEL histogram(TensorView<int64_t> keys, TensorView<int> counts, TensorView<double> near, TensorView<float> total,
                 TensorView<int> highest)
{
    EACH(i, keys.size(0));
    InterlockedAdd(counts[uint(keys[i])], 1);
    InterlockedAdd(near[min(i + 2, keys.size(0) - 1)], 2.0);
    InterlockedAdd(total[1], float(keys[i] % 3));
    InterlockedMax(highest[i % 3], int(keys[i]));
}

struct Entry
{
    float weight;
    uint place;
    uint16_t step;
};

groupshared Entry entries[96];

KERNEL tiles(TensorView<float> x, TensorView<float> y, TensorView<float> sums)
{
    uint i = id().x, t = cudaThreadIdx().x;
    entries[t] = { i < x.size(0) ? x[i] : 0.0, 7 * i % 3000, uint16_t(t % 3) };
    GroupMemoryBarrierWithGroupSync();
    if (i >= x.size(0))
        return;
    for (uint k = 0; k < cudaBlockDim().x; k++)
    {
        if (x[i] < entries[k].step)
            continue;
        InterlockedAdd(sums[entries[k].place], entries[(k + t) % cudaBlockDim().x].weight);
    }
    y[i] = WaveActiveMax(x[i] * t) + WaveActiveSum(x[i]);
}

KERNEL locks(TensorView<int> lock, TensorView<int> count)
{
    for (int old = 1; old != 0;)
        InterlockedCompareExchange(lock[0], 0, 1, old);
    count[id().x]++;
    lock[0] = 0;
}

DIFFERENTIABLE stencil(DiffTensorView x, DiffTensorView weights, DiffTensorView y)
{
    int r = id().y, c = id().x;
    if (r >= y.size(0) || c >= y.size(1))
        return;
    float total = 0;
    for (int k = 0; k < 3; k++)
    {
        if (c + k >= 1 && c + k <= y.size(1))
            total += weights[k] * x[min(r + k, 8), c + k - 1];
    }
    y[r, c] = total;
}

DIFFERENTIABLE columns(DiffTensorView x, DiffTensorView weights, DiffTensorView y)
{
    uint2 at = id().xy;
    if (at.x >= y.size(0) || at.y >= y.size(1))
        return;
    for (int channel = 0; channel < 3; channel++)
        y[at.x, at.y, channel] = x[at.x, at.y, 2 - channel] * weights[at.x, channel];
}

DIFFERENTIABLE lookUp(TensorView<int> keys, DiffTensorView table, DiffTensorView y)
{
    EACH(i, y.size(0));
    for (int channel = 0; channel < 3; channel++)
        y[i, channel] = table[keys[i], channel] * table[keys[i] + 1, channel] + table[keys[i], 0];
}
