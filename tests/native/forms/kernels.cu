#include <cooperative_groups.h>

#include "common.h"

namespace filters {
static __constant__ float taps[4];
}

__global__ void polynomial(const float* x, float* y, int n) {
    FOR_EACH(i, n) y[i] = filters::taps[0] + x[i] * (filters::taps[1] + x[i] * filters::taps[3]);
}

__global__ void reverse(const float* x, float* scratch, float* y, int n) {
    FOR_EACH(i, n) scratch[i] = x[i];
    cooperative_groups::this_grid().sync();
    FOR_EACH(i, n) y[i] = scratch[n - 1 - i];
}

__global__ void count(float* y) { y[cooperative_groups::this_grid().thread_rank()] = 1; }

__global__ void staged(float* y) {
    extern __shared__ float stage[];
    y[0] = stage[0];
}
