#include "maths.slang.h"
#include "shared.h"

template <class Real>
__global__ void product(const Real* a, const Real* b, const Real* bias, Real* y, Real* z, Real by, int n) {
    if (INDEX >= n) return;
    y[INDEX] = by * a[INDEX] * b[INDEX] + bias[INDEX];
    z[INDEX] = exp(a[INDEX]);
}

template <class Real>
__global__ void product_backward(int n, Real by, const Real* grad_y, const Real* grad_z, const Real* a, const Real* b,
                                 const Real* z, Real* grad_a, Real* grad_b) {
    if (INDEX >= n) return;
    grad_a[INDEX] = by * b[INDEX] * grad_y[INDEX] + z[INDEX] * grad_z[INDEX];
    grad_b[INDEX] += by * a[INDEX] * grad_y[INDEX];
}

__global__ void row_sums(const float* x, float* y, int rows, int columns) {
    for (int column = 0; INDEX < rows && column < columns; column++) y[INDEX] += x[INDEX * columns + column];
}

__global__ void row_sums_backward(const float* grad_y, float* grad_x, int columns, int count) {
    if (INDEX < count) grad_x[INDEX] = grad_y[INDEX / columns];
}

__global__ void cubes(const float* x, float* y, int n) {
    if (INDEX < n) y[INDEX] = kbuild::maths::cube(x[INDEX]);
}

__global__ void cubes_backward(const float* x, const float* grad_y, float* grad_x, int n) {
    if (INDEX < n) kbuild::maths::bwd::cube(x[INDEX], grad_x[INDEX], grad_y[INDEX]);
}
