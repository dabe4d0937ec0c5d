#include "shared.h"

#include <cuda_fp16.h>

__global__ void scale(const real* __restrict__ x, real* y, float by, int n) {
    if (INDEX < n) y[INDEX] = x[INDEX] * by;
}

namespace img {
template <class Number, int Step>
__global__ void lift(const Number* x, Number* result, int64_t n) {
    if (INDEX < n) result[INDEX] = Number(float(x[INDEX]) + Step);
}
}

extern "C" __global__ void unpack(Settings settings, int3 place, uint8_t byte, double* out) {
    spread(settings, place, byte, out);
}

static __global__ void sum_quads(const float4* quads, float sums[], unsigned n) {
    if (INDEX < n) sums[INDEX] = quads[INDEX].x + quads[INDEX].y + quads[INDEX].z + quads[INDEX].w;
}

// It never looks at what they point to, as a kernel that casts them would not.
struct Mixed { int id; float mass; };
struct Point { double x, y[2]; };
__global__ void ignore(const __half* halves, const Point* points, const Mixed* mixed, const void* anything, int) {}

#define FILL(name, value) __global__ void fill_##name(int* y, int n) { if (INDEX < n) y[INDEX] = value; }
FILL(seven, 7)
namespace {
FILL(hidden, 9)
}

__global__ void reverse(const float* x, float* y, int n) {
    extern __shared__ float held[];
    __shared__ int last;
    if (threadIdx.x == 0) last = n - 1;
    for (int i = threadIdx.x; i < n; i += blockDim.x) held[i] = x[i];
    __syncthreads();
    for (int i = threadIdx.x; i < n; i += blockDim.x) y[i] = held[last - i];
}
