// Kernels whose results and gradients are easy to get slightly, or silently, wrong.
uint3 threads() { return cudaBlockIdx() * cudaBlockDim() + cudaThreadIdx(); }
#define KERNEL [CUDAKernel] [Differentiable] void
#define EACH_OF(t) uint i = threads().x; if (i >= t.size(0)) return

// Precision.

struct Gain : IDifferentiable { BFloat16 value; }
[Differentiable] BFloat16 amplified(Gain gain, BFloat16 row) { return row * gain.value; }

KERNEL narrow_rows(DiffTensorView<BFloat16> x, DiffTensorView<BFloat16> rows, int form, DiffTensorView<BFloat16> y)
{
    EACH_OF(x);
    let gain = x[i];
    Gain wrapped = { gain };
    BFloat16 both[2] = { gain, gain };
    for (uint r = 0; r < rows.size(0); r++)
    {
        if (form == 0) y[r, i] = rows[r, i] * gain;
        else if (form == 1) y[r, i] = amplified(wrapped, rows[r, i]);
        else y[r, i] = rows[r, i] * both[r % 2];
    }
}

KERNEL half_loads(DiffTensorView<half> x, DiffTensorView<half> w, DiffTensorView y)
{
    EACH_OF(x);
    y[i] = float(x[i]) * float(w[0]);
}

KERNEL wide(DiffTensorView<double> x, DiffTensorView<double> y) { EACH_OF(x); y[i] = 0.1 * x[i] * x[i]; }

// Long sums.

KERNEL shifted(DiffTensorView x, DiffTensorView w, int form, DiffTensorView y)
{
    EACH_OF(x);
    uint count = w.size(0);
    y[i] = x[i] + w[form == 0 ? i % count : i / (x.size(0) / count)];
}

KERNEL shifted_alike(DiffTensorView x, DiffTensorView w, DiffTensorView y) { EACH_OF(x); y[i] = x[i] + w[0]; }

KERNEL biased(DiffTensorView x, DiffTensorView w, DiffTensorView y)
{
    uint3 at = threads();
    if (at.y < x.size(0) && at.x < x.size(1)) y[at.y, at.x] = x[at.y, at.x] + w[at.x];
}

KERNEL biased_in_a_loop(DiffTensorView x, DiffTensorView w, DiffTensorView y)
{
    EACH_OF(x);
    for (uint k = 0; k < x.size(1); k++) y[i, k] = x[i, k] + w[k];
}

KERNEL shifted_in_a_loop(DiffTensorView x, DiffTensorView w, DiffTensorView y)
{
    EACH_OF(x);
    for (uint k = 0; k < x.size(1); k++) y[i, k] = x[i, k] + w[0];
}

KERNEL shifted_from_before(DiffTensorView x, DiffTensorView w, DiffTensorView y)
{
    EACH_OF(x);
    float2 shifts = float2(w[i], 0);
    for (uint k = 0; k < x.size(1); k++) y[i, k] = x[i, k] + shifts.x;
}

// With a pointer that is cast, the CPU runs its plain code.
[CUDAKernel] void plain_total(TensorView<float> x, TensorView<float> y)
{
    EACH_OF(x);
    float before;
    y.InterlockedAdd(0, asfloat(((uint*)x.data_ptr())[i]), before);
}

// Zero times NaN.

KERNEL with_logarithm(DiffTensorView x, DiffTensorView y, DiffTensorView z)
{
    EACH_OF(x);
    y[i] = 2 * x[i];
    z[i] = log(x[i]);
}

KERNEL overwritten(DiffTensorView x, DiffTensorView y) { EACH_OF(x); y[i] = sqrt(x[i]); y[i] = 2 * x[i]; }

KERNEL overwritten_by_a_neighbour(DiffTensorView x, DiffTensorView y)
{
    uint i = cudaThreadIdx().x, next = (i + 1) % x.size(0);
    y[i] = sqrt(x[i]);
    AllMemoryBarrierWithGroupSync();
    y[next] = 2 * x[next];
}

[BackwardDerivative(logarithm_backward)] float logarithm(float v) { return log(v); }
void logarithm_backward(inout DifferentialPair<float> v, float incoming) { v = diffPair(v.p, incoming / v.p); }

KERNEL discarded(DiffTensorView x, DiffTensorView y)
{
    EACH_OF(x);
    float unwanted = logarithm(x[i]);
    y[i] = x[i] >= 0 ? 2 * x[i] : unwanted;
}

KERNEL one_iteration_too_many(DiffTensorView x, int count, DiffTensorView y)
{
    EACH_OF(x);
    float next = 2 * x[i], last = 0;
    for (int iteration = 0; iteration < count; iteration++)
    {
        last = next;
        next = sqrt(next);
    }
    y[i] = last;
}

// Hand-written derivatives, and promises that are not kept.

[CUDAKernel] [BackwardDerivative(product_backward)] [ForwardDerivative(product_forward)]
void product(DiffTensorView x, DiffTensorView w, DiffTensorView y) { EACH_OF(x); y[i] = x[i] * w[i]; }

[CUDAKernel] void product_backward(DiffTensorView x, DiffTensorView w, DiffTensorView y)
{
    EACH_OF(x);
    float incoming = y.diff.diff[i];
    x.diff.diff[i] = incoming * w[i];
    w.diff.diff[i] = incoming * x[i];
}

[CUDAKernel] void product_forward(DiffTensorView x, DiffTensorView w, DiffTensorView y)
{
    EACH_OF(x);
    y.primal[i] = x[i] * w[i];
    y.diff.diff[i] = x.diff.diff[i] * w[i] + x[i] * w.diff.diff[i];
}

KERNEL looked_up_once(DiffTensorView x, TensorView<int> places, DiffTensorView y)
{
    EACH_OF(places);
    y.storeOnce(i, 3 * x.loadOnce(places[i]));
}
