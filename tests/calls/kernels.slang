// The kernels that the tests of calls share. They are built once for each ABI.

uint thread() { return cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x; }

#define KERNEL [CUDAKernel] [AutoPyBindCUDA] void

/// Adds two tensors.
KERNEL add(TensorView<float> a, TensorView<float> b, TensorView<float> c)
{
    uint i = thread();
    if (i < c.size(0)) c[i] = a[i] + b[i];
}

#define COPY(name, T) \
    KERNEL name(TensorView<T> x, TensorView<T> y, T last) \
    { \
        uint i = thread(); \
        if (i < x.size(0)) y[i] = x[i]; \
        if (i == x.size(0)) y[i] = last; \
    }
COPY(copy_float32, float)
COPY(copy_float16, half)
COPY(copy_bfloat16, BFloat16)
COPY(copy_float64, double)
COPY(copy_uint8, uint8_t)
COPY(copy_int8, int8_t)
COPY(copy_int16, int16_t)
COPY(copy_int32, int)
COPY(copy_int64, int64_t)
COPY(copy_uint32, uint)
COPY(copy_uint64, uint64_t)
COPY(copy_bool, bool)

KERNEL copy2(TensorView<float> x, TensorView<float> y)
{
    uint i = thread();
    if (i < y.size(0))
        for (uint j = 0; j < y.size(1); j++) y[i, j] = x[i, j];
}

KERNEL copy4(TensorView<float4> x, TensorView<float4> y)
{
    uint i = thread();
    if (i < y.size(0)) y[i] = x[i];
}

KERNEL corner5(TensorView<float> x, TensorView<float> y)
{
    y[0] = x[x.size(0) - 1, x.size(1) - 1, x.size(2) - 1, x.size(3) - 1, x.size(4) - 1];
}

KERNEL total(TensorView<float> x, TensorView<float> y)
{
    float sum = 0;
    for (uint i = 0; i < x.size(0); i++)
        for (uint j = 0; j < x.size(1); j++) sum += x[i, j];
    y[0] = sum;
}

KERNEL either_rank(TensorView<float> x, TensorView<float> y)
{
    if (x.dims() == 1) y[0] = x[1];
    else y[0] = x[1, 1];
}

KERNEL by_pointer(TensorView<float> x, TensorView<float> y, int at) { y[0] = x.data_ptr()[at]; }
KERNEL to_pointer(TensorView<float> y) { y.data_ptr()[1] = 1; }
KERNEL by_address(float* x, TensorView<float> y) { y[0] = x[1]; }
KERNEL count(TensorView<int> counter) { int old; counter.InterlockedAdd(0, 1, old); }
KERNEL nothing() {}

KERNEL pick(TensorView<uint8_t> x, TensorView<uint8_t> y, uint row, uint column) { y[0] = x[row, column]; }
KERNEL size0(TensorView<uint8_t> x, TensorView<uint> y) { y[0] = x.size(0); }
KERNEL stride0(TensorView<uint8_t> x, TensorView<uint> y) { y[0] = x.stride(0); }

enum Mode { Plain, Doubled }
struct Layer { TensorView<float> weights; half bias; };
struct Model { int8_t steps; Layer layers[2]; float3 shift; float2x2 turn; Mode mode; };

KERNEL evaluate(Model model, TensorView<float> y)
{
    float sum = model.steps + model.shift.z + model.turn[1][0];
    for (int i = 0; i < 2; i++) sum += model.layers[i].weights[0] * model.layers[i].bias;
    y[0] = model.mode == Mode.Doubled ? 2 * sum : sum;
}

struct Odd { float lambda; float _pad; };
KERNEL odd(Odd from, TensorView<float> y) { y[0] = from.lambda - from._pad; }

KERNEL square(DiffTensorView x, DiffTensorView y)
{
    uint i = thread();
    if (i < y.size(0)) y[i] = x[i] * x[i];
}

KERNEL on_cuda_only(TensorView<float> y) { y[0] = lane(); }
float lane() { __intrinsic_asm "float(threadIdx.x + 3)"; }

[CUDAKernel]
void scale_kernel(TensorView<float> input, TensorView<float> output, float by)
{
    uint i = thread();
    if (i < output.size(0)) output[i] = input[i] * by;
}

void run_scale(TorchTensor<float> x, TorchTensor<float> y, float by, uint block)
{
    __dispatch_kernel(scale_kernel, uint3((y.size(0) + block - 1) / block, 1, 1), uint3(block, 1, 1))(x, y, by);
}

[TorchEntryPoint]
TorchTensor<float> scaled(TorchTensor<float> x, float by)
{
    var y = TorchTensor<float>.emptyLike(x);
    run_scale(x, y, by, 32);
    return y;
}

[TorchEntryPoint]
void scale_twice(TorchTensor<float> x, uint first_block)
{
    run_scale(x, x, 2, first_block);
    run_scale(x, x, 3, 32);
}

struct Request { TorchTensor<float> x; uint rows; };
struct Reply { TorchTensor<float> same; TorchTensor<float3> points; TorchTensor<int> zeros; int2 numbers; };

[TorchEntryPoint]
Reply answer(Request request)
{
    Reply reply;
    reply.same = request.x;
    reply.points = TorchTensor<float3>.alloc(request.rows, 2);
    reply.zeros = TorchTensor<int>.zerosLike(TorchTensor<int>.alloc(request.rows));
    reply.numbers = int2(-1, request.x.size(0));
    return reply;
}

[TorchEntryPoint]
TorchTensor<float> ones(uint count)
{
    var y = TorchTensor<float>.alloc(count);
    __dispatch_kernel(fill, uint3(count, 1, 1), uint3(1, 1, 1))(y);
    return y;
}

[CUDAKernel]
void fill(TensorView<float> y) { y[thread()] = 1; }
