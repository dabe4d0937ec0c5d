uint thread() { return cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x; }

/// Multiplies by a number.
[CUDAKernel] [AutoPyBindCUDA]
void scale(TensorView<float> x, TensorView<float> y, float by, int16_t n)
{
    if (thread() < n) y[thread()] = x[thread()] * by * FACTOR;
}

[CUDAKernel]
void outer(DiffTensorView a, TensorView<float> b, DiffTensorView product, TensorView<int> count)
{
    uint3 at = cudaBlockIdx() * cudaBlockDim() + cudaThreadIdx();
    if (at.y >= a.size(0) || at.x >= b.size(0)) return;
    product[at.y, at.x] = a[at.y] * b[at.x];
    int old;
    count.InterlockedAdd(0, 1, old);
}

struct Settings { TensorView<float> like; int2 size; };

[CUDAKernel]
void dimensions(Settings grid, TensorView<int3> seen)
{
    seen[0] = int3(cudaBlockDim());
    if (cudaThreadIdx().x == 0) InterlockedMax(seen[1].x, int(cudaBlockIdx().x) + 1);
}

[CUDAKernel]
void report(int64_t a, int64_t b, double f, double value, TensorView<double> y) { y[0] = value; }

[CUDAKernel]
void report_unsigned(uint64_t u, uint64_t v, int64_t a, uint64_t value, TensorView<uint64_t> y) { y[0] = value; }

[CUDAKernel]
void report_shapes(TensorView<float> x, TensorView<float> z, int i, double value, TensorView<double> y) { y[0] = value; }

[CUDAKernel] [AutoPyBindCUDA]
void clear(TensorView<float> x) { if (thread() < x.size(0)) x[thread()] = 0; }

[TorchEntryPoint]
int tile() { return TILE; }
