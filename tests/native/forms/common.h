#include <ATen/core/TensorAccessor.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

template <class T>
using Matrix = at::PackedTensorAccessor32<T, 2>;

#ifdef __CUDACC__
#define KERNEL(name) __global__ void name
#define FOR_EACH(i, n) for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
#else
#define KERNEL(name) void name##_on_cpu
#define FOR_EACH(i, n) for (int i = 0; i < n; i++)
#endif

template <class T>
KERNEL(shift)(const T* x, const T* bias, T* y, int n) {
    FOR_EACH(i, n) y[i] = bias ? T(x[i] + bias[0]) : x[i];
}

KERNEL(weigh)(const float* x, const float* weight, float* y, int n, int columns, int64_t row_stride) {
    FOR_EACH(i, n) {
        float value = x[i / columns * row_stride + i % columns];
        y[i] = value * value * (weight ? weight[i] : 1);
    }
}

KERNEL(weigh_backward)(const float* x, const float* weight, const float* dy, float* dx, float* dw, int n, int columns,
                       int64_t row_stride) {
    FOR_EACH(i, n) {
        float value = x[i / columns * row_stride + i % columns];
        dx[i] = dy[i] * 2 * value * (weight ? weight[i] : 1);
        if (dw) dw[i] = dy[i] * value * value;
    }
}

template <class T>
KERNEL(transpose)(const Matrix<T> x, at::PackedTensorAccessor64<T, 2> y) {
    FOR_EACH(i, x.size(0)) {
        for (int j = 0; j < x.size(1); j++) y[j][i] = x[i][j];
    }
}
