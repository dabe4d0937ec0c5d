// Kernels of the shapes that the CUDA optimiser treats specially, and of some that it must leave alone.
#define KERNEL [AutoPyBindCUDA] [CUDAKernel] void
#define DIFFERENTIABLE [AutoPyBindCUDA] [CUDAKernel] [Differentiable] void
#define EACH(i, count) uint i = id().x; if (i >= count) return

uint3 id() { return cudaBlockIdx() * cudaBlockDim() + cudaThreadIdx(); }

KERNEL bytes(TensorView<uint8_t> a, TensorView<int16_t> b, TensorView<double> y)
{
    EACH(i, y.size(0));
    y[i] = a[i] * 0.5 + b[i];
}

KERNEL halves(TensorView<half> x, TensorView<half> y)
{
    int i = int(cudaThreadIdx().x) + int(cudaBlockDim().x) * int(cudaBlockIdx().x);
    if (i < y.size(0))
        y[i] = x[i] > 0 ? x[i] * y[i] : half(1);
}

KERNEL decoded(TensorView<uint8_t> codes, TensorView<float> levels, TensorView<float> y)
{
    EACH(i, codes.size(0));
    uint code = codes[i];
    y[2 * i] = levels[code >> 4];
    y[2 * i + 1] = levels[code & 15];
}

KERNEL rereads(TensorView<float> x, TensorView<float> y)
{
    EACH(i, y.size(0));
    y[i, 0] = x[i, 1];
    y[i, 1] = y[i, 0] + y[i, 1];
    y[i, 0] = y[i, 1] * x[i, 0];
    if (x[i, 2] > 0)
        y[i, 2] += y[i, 0];
    y[i, 1] = y[i, 2];
}

KERNEL vectors(TensorView<float3> x, TensorView<float4> y)
{
    EACH(i, y.size(0));
    y[i].xyz = x[i] * y[i].w;
    y[i].w = x[i].z;
}

KERNEL flatRows(TensorView<float> x, TensorView<float> y)
{
    EACH(i, y.size(0) / 3);
    for (int k = 0; k < 3; k++)
        y[3 * i + k] = x[3 * i + 2 - k] + k;
}

KERNEL differences(TensorView<float> x, TensorView<float> y)
{
    EACH(i, y.size(0));
    float left = 0;
    if (i > 0)
        left = x[i - 1];
    y[i] = x[i] - left + x[y.size(0) - 1 - i];
}

KERNEL histogram(TensorView<int> keys, TensorView<int> counts, TensorView<float> total)
{
    EACH(i, keys.size(0));
    int old;
    float sum;
    counts.InterlockedAdd(keys[i], 1, old);
    total.InterlockedAdd(0, keys[i] % 3, sum);
}

KERNEL strides(TensorView<float> x, TensorView<float> y)
{
    for (uint i = id().x; i < y.size(0); i += cudaBlockDim().x * cudaGridDim().x)
        y[i] = x[i] + cudaBlockIdx().x;
}

KERNEL escapeTime(TensorView<float> x, TensorView<float> y)
{
    EACH(i, y.size(0));
    int turns = 0;
    for (float v = abs(x[i]) + 0.01; v < 3; v *= 2)
        turns++;
    y[i] = turns;
}

KERNEL tiles(TensorView<float> x, TensorView<int> keys, TensorView<float> sums)
{
    static groupshared int shared[4];
    uint i = id().x;
    if (cudaThreadIdx().x < 4)
        shared[cudaThreadIdx().x] = keys[(cudaBlockIdx().x + cudaThreadIdx().x) % keys.size(0)];
    GroupMemoryBarrierWithGroupSync();
    for (uint k = 0; k < min(4, keys.size(0)); k++)
    {
        if (i >= x.size(0) || x[i] < k - 2.0)
            continue;
        float old;
        sums.InterlockedAdd(shared[k], x[i], old);
    }
}

DIFFERENTIABLE affine(DiffTensorView x, DiffTensorView weights, DiffTensorView y)
{
    EACH(i, y.size(0));
    for (int row = 0; row < 5; row++)
        y[i, row] = sin(weights[row, 0] * x[i, 0] + weights[row, 1] * x[i, 1]);
}

DIFFERENTIABLE laplacian(DiffTensorView x, DiffTensorView weights, DiffTensorView y)
{
    int r = id().y, c = id().x;
    if (r < 1 || c < 2 || r >= y.size(0) - 1 || c >= y.size(1) - 1)
        return;
    y[r, c] = weights[0, 0] * (x[r - 1, c] + x[r + 1, c] + x[r, c - 2] + x[r, c + 1]) - x[r, c] * x[r, c];
}

DIFFERENTIABLE transposedImage(DiffTensorView x, DiffTensorView weights, DiffTensorView y)
{
    uint2 at = id().xy;
    if (at.x >= y.size(0) || at.y >= y.size(1))
        return;
    for (int channel = 0; channel < 3; channel++)
        y[at.x, at.y, channel] = x[at.x, at.y, 2 - channel] * weights[at.x % 5, channel % 2];
}

DIFFERENTIABLE volume(DiffTensorView x, DiffTensorView weights, DiffTensorView y)
{
    uint3 at = id();
    if (all(at.zyx < uint3(y.size(0), y.size(1), y.size(2))))
        y[at.z, at.y, at.x] = x[at.z, at.y, at.x] * weights[at.z, 1];
}

DIFFERENTIABLE series(DiffTensorView x, DiffTensorView weights, DiffTensorView y)
{
    EACH(i, y.size(0));
    float state = x[i];
    for (uint k = 0; k < weights.size(0); k++)
    {
        state = tanh(state * weights[k, 0]);
        if (state > 0.1)
            state += weights[k, 1] * 0.1;
    }
    y[i] = state;
}

KERNEL reorders(TensorView<float> x, TensorView<float> y)
{
    EACH(i, y.size(0));
    float old;
    y[i, 0] = 0;
    float second = y[i, 1];
    y[i, 2] = 7;
    y.InterlockedAdd(uint2(i, 1), y[i, 0] + x[i, 0], old);
    y[i, 3] = 1;
    y.InterlockedAdd(uint2(i, 3), second, old);
}

DIFFERENTIABLE clamped(DiffTensorView x, DiffTensorView weights, DiffTensorView y)
{
    int r = id().y, c = id().x, height = y.size(0), width = y.size(1);
    if (r < height && c < width)
        y[r, c] = weights[1, 1] * x[max(r - 1, 0), clamp(c + 2, 0, width - 1)] * x[r, min(max(c - 1, 0), width - 1)];
}

DIFFERENTIABLE rowSums(DiffTensorView x, DiffTensorView weights, DiffTensorView y)
{
    EACH(i, y.size(0));
    float total = 0;
    for (uint j = 0; j < x.size(1); j++)
        total += x[i, j] * weights[j % 5, 0];
    y[i] = total;
}

KERNEL product(TensorView<float> x, TensorView<float> w, TensorView<float> y)
{
    uint2 at = id().xy;
    if (at.y >= y.size(0) || at.x >= y.size(1))
        return;
    float total = 0;
    for (int k = 0; k < x.size(1); k++)
        total += x[at.y, k] * w[k, at.x];
    y[at.y, at.x] = total;
}

DIFFERENTIABLE rectify(DiffTensorView x, DiffTensorView weights, DiffTensorView y)
{
    EACH(i, y.size(0));
    if (x[i] > 0)
        y[i] = x[i] * weights[0, 1];
    else
        y[i] = 0;
}

DIFFERENTIABLE flattened(DiffTensorView x, DiffTensorView weights, DiffTensorView y)
{
    EACH(i, y.size(0) * y.size(1));
    uint row = i / y.size(1), column = i % y.size(1);
    y[row, column] = x[row, column] * weights[row % 5, 1] + x[row, column] * x[row, column];
}

DIFFERENTIABLE flattenedTwice(DiffTensorView x, DiffTensorView weights, DiffTensorView y)
{
    int i = id().x, width = y.size(2), plane = y.size(1) * width;
    int z = i / plane, rest = i - z * plane, row = rest / width, column = rest - row * width;
    if (z < y.size(0))
        y[z, row, column] = x[z, row, column] * x[z, row, max(column - 1, 0)] * weights[z, 0];
}

struct Spot { float3 place; int key; float size; };
groupshared Spot spots[32];

KERNEL spotted(TensorView<float> x, TensorView<int> keys, TensorView<float> sums)
{
    uint i = id().x, thread = cudaThreadIdx().x;
    if (thread < 32)
        spots[thread] = { float3(thread * 0.1 - 1.6, 1, 2), keys[thread], 0.3 };
    GroupMemoryBarrierWithGroupSync();
    if (i >= x.size(0))
        return;
    for (uint j = 0; j < min(32, keys.size(0)); j++)
    {
        Spot spot = spots[j];
        float gap = x[i] - spot.place.x, old;
        if (abs(gap) > spot.size)
            continue;
        int key = j % 5 == 0 && gap > 0 ? 0 : spot.key;
        sums.InterlockedAdd(uint2(spot.key, 0), spot.place.y, old);
        if (gap > 0)
            sums.InterlockedAdd(uint2(key, 1), gap, old);
        sums.InterlockedAdd(uint2(spot.key, 2), gap * spot.place.z, old);
    }
}

DIFFERENTIABLE normalised(DiffTensorView x, DiffTensorView weights, DiffTensorView y)
{
    EACH(i, y.size(0));
    float squares = 1;
    for (uint j = 0; j < x.size(1); j++)
        squares += x[i, j] * x[i, j];
    for (int j = 1; j < x.size(1); j++)
        y[i, j] = x[i, j] / squares;
}

DIFFERENTIABLE filtered(DiffTensorView x, DiffTensorView weights, DiffTensorView y)
{
    EACH(i, y.size(0));
    float total = 0;
    for (uint j = 0; j < x.size(0) - y.size(0); j++)
        total += x[i + j] * x[j];
    y[i] = total;
}

DIFFERENTIABLE lookup(DiffTensorView x, DiffTensorView weights, DiffTensorView y)
{
    EACH(i, y.size(0));
    uint key = uint(abs(detach(x[i / 3, 0])) * 65536) % x.size(0);
    y[i, 0] = x[key, 0] * x[key, 3];
    y[i, 1] = x[key, 1] - x[key, 2];
}

// Every thread makes the same calls, and none may be left out when threads are merged.
KERNEL census(TensorView<float> x, TensorView<float> y, TensorView<int> count, TensorView<int> tickets)
{
    EACH(i, y.size(0));
    y[i] = x[i];
    int ticket;
    InterlockedAdd(count[0], 1);
    InterlockedAdd(tickets[0], 1, ticket);
    InterlockedMax(tickets[1], ticket);
}

// No turn of its loop can be repeated or moved, in either direction.
DIFFERENTIABLE scan(DiffTensorView x, DiffTensorView weights, DiffTensorView y)
{
    EACH(i, y.size(0));
    float state = weights[0, 0];
    for (int j = 2; j < x.size(1); j++)
    {
        state = 0.5 * state + x[i, j];
        y[i, j] = state;
    }
}

DIFFERENTIABLE overwritten(DiffTensorView x, DiffTensorView weights, DiffTensorView y)
{
    EACH(i, y.size(0));
    y[i] = 5 * x[i];
    if (x[i] > 0)
        y[i] = x[i] * weights[2, 1];
}
