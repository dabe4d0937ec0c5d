uint thread() { return cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x; }

/// Squares each element,
/// and multiplies it by "by" \ nothing else.
[CUDAKernel] [Differentiable]
void square(DiffTensorView x, float by, DiffTensorView y)
{
    uint i = thread();
    if (i < x.size(0)) y[i] = x[i] * x[i] * by;
}

// Its derivative needs only shapes.
[CUDAKernel] [Differentiable]
void total(DiffTensorView a, DiffTensorView b, DiffTensorView y)
{
    uint i = thread();
    if (i < a.size(0)) y[i] = a[i] + 2.0 * b[i];
}

[CUDAKernel] [Differentiable]
void several(DiffTensorView x, TensorView<float> weight, DiffTensorView sine, TensorView<int> sign, DiffTensorView cube)
{
    uint i = thread();
    if (i >= x.size(0)) return;
    sine[i] = sin(x[i]) * weight[i];
    sign[i] = x[i] < 0 ? -1 : 1;
    cube[i] = x[i] * x[i] * x[i];
}

[CUDAKernel] [Differentiable]
void counting(DiffTensorView x, TensorView<int> calls, DiffTensorView y)
{
    uint i = thread();
    if (i >= x.size(0)) return;
    int old;
    calls.InterlockedAdd(0, 1, old);
    y[i] = exp(x[i]);
}

[CUDAKernel] [Differentiable]
void in_place(DiffTensorView x, DiffTensorView target)
{
    if (thread() < x.size(0)) target[thread()] = 3.0 * x[thread()];
}

[CUDAKernel]
void unmarked(DiffTensorView x, DiffTensorView y) { if (thread() < x.size(0)) y[thread()] = x[thread()]; }

DifferentialPair<float> loud_forward(DifferentialPair<float> x) { printf(""); return x; }
[ForwardDerivative(loud_forward)] float loud(float x) { return x; }

// It has no backward derivative.
[CUDAKernel] [Differentiable]
void one_way(DiffTensorView x, DiffTensorView y) { if (thread() < x.size(0)) y[thread()] = loud(x[thread()]); }

// Its derivative reads its output.
[CUDAKernel] [Differentiable]
void running_product(DiffTensorView x, DiffTensorView y)
{
    if (thread() != 0) return;
    y[0] = x[0];
    for (int k = 1; k < x.size(0); k++) y[k] = y[k - 1] * x[k];
}

[CUDAKernel] [Differentiable]
void summed_in_place(DiffTensorView x, DiffTensorView y, DiffTensorView top)
{
    if (thread() != 0) return;
    for (int k = 0; k < x.size(0); k++) { y[0] += x[k]; top[0] = max(top[0], x[k]); }
    y[0] = sin(y[0]);
}

[CUDAKernel] [Differentiable]
void by_way_of(DiffTensorView x, DiffTensorView squares, DiffTensorView y)
{
    if (thread() != 0) return;
    for (int k = 0; k < x.size(0); k++) squares[k] = x[k] * x[k];
    for (int k = 0; k < x.size(0); k++) y[k] = sin(squares[k]);
}

[CUDAKernel]
void positive(TensorView<float> x, TensorView<bool> y) { if (thread() < x.size(0)) y[thread()] = x[thread()] > 0; }

[CUDAKernel]
void ramp(TensorView<float> y, int count) { if (thread() < count) y[thread()] = thread(); }

struct Layer { DiffTensorView weight; float bias; };
struct Model { Layer layers[2]; int2 repeats; bool negate; };

[CUDAKernel] [Differentiable]
void nested(DiffTensorView x, Model model, no_diff float2x2 mix, float lambda, DiffTensorView y)
{
    uint i = thread();
    if (i >= x.size(0)) return;
    float value = x[i];
    for (int k = 0; k < 2; k++)
        value = value * model.layers[k].weight[i] + model.layers[k].bias * model.repeats[k];
    y[i] = (model.negate ? -value : value) * mix[0][1] + mix[1][0] * lambda;
}

[CUDAKernel] [Differentiable]
void product<T : __BuiltinFloatingPointType>(DiffTensorView<T> a, DiffTensorView<T> b, DiffTensorView<T> y)
{
    if (thread() < a.size(0)) y[thread()] = a[thread()] * b[thread()];
}

[AutoPyBindCUDA] [CUDAKernel]
void shift<T : IArithmetic>(TensorView<T> x, T by, TensorView<T> y)
{
    if (thread() < x.size(0)) y[thread()] = x[thread()] + by;
}

struct Window { float scale; int2 step; };

[CUDAKernel]
void shaped(TensorView<float> x, Window window, int rows, TensorView<float> y, TensorView<int> z) {}

struct Stream { int step; uint64_t keys[2]; };

[CUDAKernel] [Differentiable]
void seeded(DiffTensorView x, uint64_t seed, Stream stream, uint64_t next, DiffTensorView y)
{
    float by = float((seed >> 60) + (stream.keys[1] >> 56) + (next & 7)) + stream.step;
    if (thread() < x.size(0)) y[thread()] = x[thread()] * by;
}

// Its derivatives read `x` with only one of the ranks, and never ask for that of `y`.
[CUDAKernel] [Differentiable]
void any_rank(DiffTensorView x, DiffTensorView y)
{
    uint i = thread();
    if (i >= x.size(0)) return;
    if (x.dims() == 1) y[i] = x[i] * x[i];
    else for (uint j = 0; j < x.size(1); j++) y[i, j] = 3.0 * x[i, j];
}
