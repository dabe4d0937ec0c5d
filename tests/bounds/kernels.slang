uint thread() { return cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x; }

[AutoPyBindCUDA] [CUDAKernel] [Differentiable]
void scale(DiffTensorView x, DiffTensorView w, DiffTensorView y)
{
    uint i = thread();
    if (i < x.size(0)) y[i] = x[i] * w[i];  // weight
}

[AutoPyBindCUDA] [CUDAKernel]
void unguarded(TensorView<float> y) { y[thread()] = 1; }  // unguarded

[AutoPyBindCUDA] [CUDAKernel] [Differentiable]
void gather(DiffTensorView table, TensorView<int64_t> labels, DiffTensorView y)
{
    uint i = thread();
    if (i < labels.size(0)) y[i] = 2 * table[labels[i]];  // label
}

groupshared float tile[4];
float fetch(Ptr<float> row, int at) { return row[at]; }  // pointer

[AutoPyBindCUDA] [CUDAKernel]
void other(TensorView<int> request, TensorView<float> x, TensorView<float> y)
{
    int what = request[0], at = request[1];
    float history[3] = { x[0], x[1], x[2] };
    float2x2 turn = float2x2(x[0], x[1], x[2], x[3]);
    float3 colour = float3(x[0], x[1], x[2]);
    float before;
    if (what == 0) y[0] = history[at];  // local
    if (what == 1) y[0] = colour[at];  // vector
    if (what == 2) y[0] = turn[at][0];  // matrix
    if (what == 3) { tile[at] = x[1]; y[0] = tile[1]; }  // shared
    if (what == 4) y[0] = fetch(x.data_ptr(), at);
    if (what == 5) y.InterlockedAdd(at, 1.0, before);  // atomic
    if (what == 6) y[at] = 1;  // store
}

[AutoPyBindCUDA] [CUDAKernel]
void total(TensorView<float> x, TensorView<float> y)
{
    uint i = thread();
    if (i < x.size(0)) y[0] = y[0] / 2 + x[i];  // update
}

[AutoPyBindCUDA] [CUDAKernel]
void column(TensorView<float> x, TensorView<float> y, uint at)
{
    uint i = thread();
    if (i < y.size(0)) y[i] = x[i, at];  // column
}

[AutoPyBindCUDA] [CUDAKernel]
void rarely(TensorView<float> x, TensorView<float> w, TensorView<float> y)
{
    uint i = thread();
    if (i < x.size(0)) y[i] = x[i] > 0 ? w[i] : 0;  // rarely
}

float* shifted(TensorView<float> t, int by) { return t.data_ptr() + by; }
void start(TensorView<float> t, out float* place) { place = t.data_ptr(); }

[AutoPyBindCUDA] [CUDAKernel]
void roundabout(TensorView<int> request, TensorView<float3> points, TensorView<float> either, TensorView<float> y)
{
    int what = request[0], at = request[1];
    float* optional = nullptr;
    if (at != 0) optional = y.data_ptr();
    float* first;
    start(y, first);
    TensorView<float> views[2] = { y, y };
    if (what == 0) *shifted(y, at) = 1;
    if (what == 1) first[at] = 1;
    if (what == 2) optional[at] = 1;
    if (what == 3) views[at][0] = 1;
    if (what == 4) y[0] = points[0].y;
    if (what == 5) y[0] = at > 0 ? either[0] : either[0, 0];
}

void count(TensorView<int> counts, int bin) { counts[bin]++; }

[CUDAKernel] [Differentiable]
void scatter(TensorView<int> bins, DiffTensorView x, DiffTensorView y, TensorView<int> counts, TensorView<int> last)
{
    uint i = thread();
    if (i >= x.size(0)) return;
    y[bins[i]] -= x[i] * x[i];
    count(counts, bins[i]);
    last[bins[i]] = max(last[bins[i]], int(i));
}

[Differentiable] void put(DiffTensorView x, int bin, DiffTensorView y) { y[bin] += x[thread()]; }

[AutoPyBindCUDA] [CUDAKernel]
void scatters(DiffTensorView x, DiffTensorView y, TensorView<float3> vectors, TensorView<int16_t> counts, TensorView<int> slots)
{
    int bin = 0;
    while (bin < x[thread()]) bin++;
    bwd_diff(put)(x, bin, y);
    vectors[bin] += float3(1, 2, 3);
    vectors[bin - 1].yz -= 1;
    slots[thread()] = counts[bin]++;
}

interface IShape { float meet(This other); void copy(out This other); }
struct Disc : IShape { float r; float meet(Disc other) { return r * other.r; } void copy(out Disc other) { other = this; } }
struct Ring : IShape { int n; float meet(Ring other) { return n + other.n; } void copy(out Ring other) { other = this; } }

IShape shape(int kind) { if (kind == 0) return Disc(2); return Ring(3); }

[AutoPyBindCUDA] [CUDAKernel] void dynamic(TensorView<int> kinds, TensorView<float> y)
{
    IShape copied = shape(kinds[2]);
    shape(kinds[0]).copy(copied);
    y[0] = copied.meet(shape(kinds[1]));
}
