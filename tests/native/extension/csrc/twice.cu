__device__ float twice(float x) { return 2 * x; }

__global__ void ones(float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = 1;
}
