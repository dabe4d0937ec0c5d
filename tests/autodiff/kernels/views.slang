#define KERNEL [AutoPyBindCUDA] [CUDAKernel] [Differentiable] void
#define i cudaThreadIdx().x

KERNEL square(DiffTensorView x, DiffTensorView y) { if (i < x.size(0)) y.store(i, x.load(i) * x[i]); }
KERNEL square_once(DiffTensorView x, DiffTensorView y) { float v = x.loadOnce(i); y.storeOnce(i, v * v); }
KERNEL square_half(DiffTensorView<half> x, DiffTensorView<half> y) { y[i] = x[i] * x[i]; }
KERNEL square_bfloat(DiffTensorView<BFloat16> x, DiffTensorView<BFloat16> y) { y[i] = x[i] * x[i]; }
KERNEL product(DiffTensorView a, DiffTensorView b, DiffTensorView y, DiffTensorView z) { y[i] = a[i] * b[0]; z[i] = a[i]; }

KERNEL subscripts(DiffTensorView x, DiffTensorView y)
{
    y[uint2(0, i)] = x[i, 0, 1, 0] * x[uint4(i, 1, 1, 1)];
    y.store(uint2(1, i), x.load(uint4(i, 1, 0, 0)) * x.dims());
    y.storeOnce(uint2(2, i), 3 * x.loadOnce(uint4(i, 0, 0, 1)));
    y[3, i] = 1;
    y[3, i] *= x[i, 0, 0, 0];
}

[Differentiable] vector<float, Count> row<let Count : int>(DiffTensorView view, uint index)
{
    vector<float, Count> loaded;
    for (int k = 0; k < Count; k++) loaded[k] = view[index, k];
    return loaded;
}
KERNEL by_vector(DiffTensorView x, DiffTensorView y) { y[i] = length(row<3>(x, i)); }
KERNEL by_scalars(DiffTensorView x, DiffTensorView y) { y[i] = length(float3(x[i, 0], x[i, 1], x[i, 2])); }

struct Layer { DiffTensorView weight; float bias; }
KERNEL layers(Layer stack[2], int count, DiffTensorView y)
{
    float v = 1;
    for (int k = 0; k < count; k++) v = v * stack[k].weight[i] + stack[k].bias;
    y[i] = v;
}

#define ON_BOTH(cpu, gpu) __target_switch { case cpp: __intrinsic_asm cpu; case cuda: __intrinsic_asm gpu; }
void visit(TensorView<int> t) { ON_BOTH("($0).data_ptr<int>()[0] += 1", "($0).data_ptr<int>()[0] += 1") }
int ticket(TensorView<int> t)
{
    ON_BOTH("__atomic_fetch_add($0.data_ptr<int>(), 1, __ATOMIC_RELAXED)", "atomicAdd($0.data_ptr<int>(), 1)")
}
void visit_at(int* count) { ON_BOTH("*$0 += 1", "atomicAdd($0, 1)") }
void visit_in(inout int count) { ON_BOTH("*$0 += 1", "atomicAdd($0, 1)") }

KERNEL with_by_products(DiffTensorView x, DiffTensorView y, TensorView<int> visits, TensorView<float> copy)
{
    visits.InterlockedAdd(0, 1);
    visit(visits);
    ticket(visits);
    visit_in(visits[0]);
    visit_at(visits.data_ptr());
    copy[i] += detach(x[i]);
    y[i] = x[i] * x[i];
}

[AutoPyBindCUDA] [CUDAKernel] [BackwardDerivative(tripled_backward)]
void tripled(DiffTensorView x, DiffTensorView y) { y[i] = 3 * x[i]; }
[CUDAKernel] void tripled_backward(DiffTensorView x, DiffTensorView y) { x.diff.diff[i] = 3 * y.diff.diff[i]; }

[CUDAKernel] [Differentiable] void cube(DiffTensorView x, DiffTensorView y) { y[i] = x[i] * x[i] * x[i]; }

[TorchEntryPoint]
void launch_cube(TorchTensor<float> x, TorchTensor<float> dx, TorchTensor<float> y, TorchTensor<float> dy, bool backwards)
{
    DiffTensorView input = { x, { dx } }, output = { y, { dy } };
    if (backwards) __dispatch_kernel(bwd_diff(cube), uint3(1), uint3(x.size(0), 1, 1))(input, output);
    else __dispatch_kernel(fwd_diff(cube), uint3(1), uint3(x.size(0), 1, 1))(input, output);
}

// A thread's `static` variables start afresh, and follow it through calls and forward derivatives.
static uint calls = i;
static float offset = 2 * calls;
float next() { return offset + calls++; }
[AutoPyBindCUDA] [CUDAKernel] void counted(TensorView<float> y) { next(); y[i] = 10 * next() + calls; }
[Differentiable] float shifted(float v) { return v * next(); }
[AutoPyBindCUDA] [CUDAKernel] void counted_forward(TensorView<float> y) { next(); y[i] = fwd_diff(shifted)(diffPair(5.0, 1.0)).d; }

// H(at) along, in each order of the two modes.
typealias Pair = DifferentialPair<double3>;

[Differentiable] double energy(double3 v, int steps)
{
    double sum = pow(v.x, v.y - 1), cells[3] = { v.x, v.y, v.z };
    for (int k = 0; k < steps; k++)
    {
        cells[k % 3] += 0.02 * sin(cells[(k + 1) % 3] * sum);
        if (k % 4 != 0) sum += 0.01 * cells[k % 3] * v.z;
    }
    return sum * length(v);
}

[Differentiable] double slope(double3 at, no_diff double3 along, int steps) { return fwd_diff(energy)(diffPair(at, along), steps).d; }

[Differentiable] double3 gradient(double3 at, int steps)
{
    var pair = diffPair(at);
    bwd_diff(energy)(pair, steps, 1.0);
    return pair.d;
}

[AutoPyBindCUDA] [CUDAKernel] void hessian_products(double3 at, double3 along, int steps, TensorView<double> products)
{
    let axis = double3(i == 0, i == 1, i == 2);
    products[0, i] = fwd_diff(fwd_diff(energy))(diffPair(diffPair(at, along), diffPair(axis)), steps).d.d;
    products[1, i] = fwd_diff(gradient)(diffPair(at, along), steps).d[i];
    var pair = diffPair(at);
    bwd_diff(slope)(pair, along, steps, 1.0);
    products[2, i] = pair.d[i];
    bwd_diff(gradient)(pair, steps, along);
    products[3, i] = pair.d[i];
    var pairs = diffPair(diffPair(at), diffPair(along));
    fwd_diff(bwd_diff(energy))(pairs, steps, diffPair(1.0L));
    products[4, i] = pairs.d.d[i];
    pairs = diffPair(diffPair(at, along));
    bwd_diff(fwd_diff(energy))(pairs, steps, diffPair(0.0L, 1.0L));
    products[5, i] = pairs.d.p[i];
}
