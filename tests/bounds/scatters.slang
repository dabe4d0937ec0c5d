uint thread() { return cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x; }

[Differentiable] void bump(inout float total, float term) { total += term; }
[Differentiable] void bumpIfOdd(inout float total, float term, no_diff float scale) { if (int(term) % 2 == 1) bump(total, term * scale); }
[Differentiable] void bumpOften(inout float total, float term, int times) { for (int j = 0; j < times; j++) total -= term; }
[Differentiable] void bumpEnds(inout float3 total, float term) { total.x += term; total.z -= term; }
[Differentiable] void bumpAll(inout float3 total, float term) { for (int c = 0; c < 3; c++) total[c] += term; }
extension float { [mutating] [Differentiable] void absorb(float term) { this += term; } }

[CUDAKernel] [Differentiable]
void sums(TensorView<int> bins, DiffTensorView x, DiffTensorView y, DiffTensorView<float3> vectors)
{
    uint i = thread();
    if (i >= x.size(0)) return;
    int k = bins[i];
    bump(y[0, bins[i]], x[i] * x[i]);
    bumpIfOdd(y[1, k], x[i], x[i]);
    bumpOften(y[2, k], x[i], k);
    y[3, k].absorb(x[i]);
    if (k == 0) y[4, k] += 1;
    else y[4, k] = y[4, k] + x[i] + 1;
    bumpAll(vectors[k], 3);
    bumpEnds(vectors[k], x[i]);
    bump(vectors[k].y, 2 * x[i]);
}

int nextSlot(inout int count) { count++; return count - 1; }
void addUpTo(inout float total, float term, float most) { total += term; if (total > most) total = most; }
void splat(inout float total, inout int count, float term, TensorView<float> copy) { if (term > 1) { total += term; count++; } copy[thread()] = term; }

[CUDAKernel]
void throughCalls(TensorView<int> bins, TensorView<float> x, TensorView<float> y, TensorView<float3> vectors, TensorView<int> counts, TensorView<int> slots, TensorView<float> copy)
{
    uint i = thread();
    if (i >= x.size(0)) return;
    int k = bins[i];
    bump(y[0, k], x[i]);
    addUpTo(y[1, k], x[i], 1000 + 500 * k);
    splat(y[2, k], counts[0, k], x[i], copy);
    slots[i] = nextSlot(counts[1, k]);
    bumpEnds(vectors[k], x[i]);
    vectors[k].y.absorb(x[i]);
    vectors[0][k % 3] += 1;
}

float larger(float one, float other) { return one > other ? one : other; }

[AutoPyBindCUDA] [CUDAKernel]
void others(TensorView<int> bins, TensorView<float> x, TensorView<float> y, TensorView<int64_t> products, TensorView<half2> pairs, TensorView<uint8_t> bytes)
{
    uint i = thread();
    if (i >= x.size(0)) return;
    y[0, bins[i]] *= x[i];
    if (x[i] * i > y[1, bins[i]]) y[1, bins[i]] = x[i] * i;
    y[2, bins[i]] = larger(y[2, bins[i]], x[i] * i);
    y[3, bins[i]] = fmod(y[3, bins[i]] + 1, 300);
    y[4, 0] *= x[i];
    products[bins[i]] *= 3;
    pairs[bins[i]] *= half2(half(x[i]), -1);
    bytes[bins[i]] = (bytes[bins[i]] + 1) % 251;
}

[AutoPyBindCUDA] [CUDAKernel]
void flags(TensorView<int> bins, TensorView<float> x, TensorView<bool> y)
{
    uint i = thread();
    if (i >= x.size(0)) return;
    int k = bins[i];
    y[0, k] = y[0, k] || x[i] > 0;
    y[1, k] = x[i] <= 0 && y[1, k];
    y[2, k] ^= x[i] > 0;
    y[3, k] = !y[3, k];
}

[CUDAKernel] [Differentiable]
void largestOfDistinct(TensorView<int> bins, DiffTensorView x, DiffTensorView y)
{
    uint i = thread();
    if (i >= x.size(0)) return;
    float old = y[bins[i]];
    y[bins[i]] = max(old, x[i]);
}

[AutoPyBindCUDA] [CUDAKernel] [Differentiable]
void product(DiffTensorView x, DiffTensorView y) { y[0] *= x[thread()]; }

[AutoPyBindCUDA] [CUDAKernel]
void guarded(TensorView<int> bins, TensorView<float> y, TensorView<float> z)
{
    int k = bins[thread()];
    z[0] *= k;
    if (k >= 0 && y[k] < k) y[k] = k;
}

[BackwardDerivative(lookUpBackward)] float lookUp(float x, int bin, TensorView<float> totals) { return x; }
void lookUpBackward(inout DifferentialPair<float> x, int bin, TensorView<float> totals, float gradient) { bump(totals[bin], gradient); x = diffPair(x.p, gradient); }

[AutoPyBindCUDA] [CUDAKernel] [Differentiable]
void byHand(TensorView<int> bins, DiffTensorView x, DiffTensorView y, TensorView<float> totals)
{
    uint i = thread();
    y[i] = lookUp(x[i], bins[i], totals);
}

[Differentiable] void put(DiffTensorView x, int bin, DiffTensorView y) { bump(y[bin], x[thread()]); }

[AutoPyBindCUDA] [CUDAKernel]
void calledByHand(TensorView<int> bins, DiffTensorView x, DiffTensorView y) { fwd_diff(put)(x, bins[thread()], y); }

[Differentiable] void binned(int bin, float x, uniform DiffTensorView y) { bump(y[bin], x * x); }
void tallied(int bin, float x, uniform TensorView<float> y) { y[0, bin] += x; y[1, bin] *= x; }

void keepLargest_backward(DiffTensorView x, int bin, DiffTensorView y)
{
    if (x[thread()] == y[bin]) x.diff.diff[thread()] += y.diff.diff[bin];
}

[BackwardDerivative(keepLargest_backward)]
void keepLargest(DiffTensorView x, int bin, DiffTensorView y) { y[bin] = max(y[bin], x[thread()]); }

[CUDAKernel] [Differentiable]
void largest(TensorView<int> bins, DiffTensorView x, DiffTensorView y)
{
    if (thread() < x.size(0)) keepLargest(x, bins[thread()], y);
}

[AutoPyBindCUDA] [CUDAKernel]
void anyPositive(TensorView<int> bins, TensorView<float> x, TensorView<bool> y) { y[bins[thread()]] |= x[thread()] > 0; }

[AutoPyBindCUDA] [CUDAKernel]
void capped(TensorView<int> bins, TensorView<int> y) { int k = bins[thread()]; if (y[k] < 300) y[k]++; }

[AutoPyBindCUDA] [CUDAKernel]
void byLeaders(TensorView<float> x, TensorView<float> y)
{
    float ofWarp = WaveActiveSum(x[thread()]), ofBlock = BlockSum(x[thread()]);
    if (WaveIsFirstLane()) y[0] += ofWarp;
    if (cudaThreadIdx().x == 0) y[1] += ofBlock;
}

[CUDAKernel] [Differentiable]
void fused(TensorView<int> bins, DiffTensorView x, DiffTensorView y)
{
    uint i = thread();
    if (i < x.size(0)) y[bins[i]] = fma(x[i], x[i], y[bins[i]]);
}
