#include <stdint.h>

__global__ void scale(const float* x, float* y, float by, int64_t n) {
    int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i < n) y[i] = x[i] * by;
}

// Each parameter is named after one of `scale`'s, or is the gradient of one.
__global__ void scale_backward(const float* grad_y, float* grad_x, float by, int64_t n) {
    int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i < n) grad_x[i] = grad_y[i] * by;
}
