#include <cublas_v2.h>

#include <cstdint>

#ifndef __CUDA_NO_HALF_OPERATORS__
#error these are the flags that setup.py would give
#endif

__device__ float twice(float x);

static __global__ void double_each(float* x) { x[threadIdx.x] = twice(x[threadIdx.x]); }

const char* greeting() { return GREETING; }

float sum_of_doubles(uintptr_t address, int count) {
    float *x = reinterpret_cast<float*>(address), sum = 0;
    double_each<<<1, count>>>(x);
    cublasHandle_t handle;
    cublasCreate(&handle);
    cublasSasum(handle, count, x, 1, &sum);
    cublasDestroy(handle);
    return sum;
}
