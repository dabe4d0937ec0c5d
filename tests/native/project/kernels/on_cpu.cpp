#include "shared.h"

#include <cmath>
#include <stdexcept>
#include <string>

void scale_on_cpu(const float* x, float* y, float by, int n) {
    if (std::isnan(by)) throw std::invalid_argument("cannot scale " + std::to_string(n) + " numbers by NaN");
    for (int i = 0; i < n; i++) y[i] = x[i] * by;
}

namespace img {
template <class Number, int Step>
void lift_on_cpu(const Number* x, Number* result, int64_t n) {
    for (int64_t i = 0; i < n; i++) result[i] = Number(float(x[i]) + Step);
}
}

extern "C" void unpack_on_cpu(Settings settings, int3 place, uint8_t byte, double* out) { spread(settings, place, byte, out); }

static void sum_quads_on_cpu(const float4* quads, float* sums, unsigned n) noexcept {
    for (unsigned i = 0; i < n; i++) sums[i] = quads[i].x + quads[i].y + quads[i].z + quads[i].w;
}

template <class Real>
void product_on_cpu(const Real* a, const Real* b, const Real* bias, Real* y, Real* z, Real by, int n) {
    for (int i = 0; i < n; i++) y[i] = by * a[i] * b[i] + bias[i], z[i] = std::exp(a[i]);
}

template <class Real>
void product_backward_on_cpu(int n, Real by, const Real* grad_y, const Real* grad_z, const Real* a, const Real* b,
                             const Real* z, Real* grad_a, Real* grad_b) {
    for (int i = 0; i < n; i++) {
        grad_a[i] = by * b[i] * grad_y[i] + z[i] * grad_z[i];
        grad_b[i] += by * a[i] * grad_y[i];
    }
}

void row_sums_on_cpu(const float* x, float* y, int rows, int columns) {
    for (int i = 0; i < rows * columns; i++) y[i / columns] += x[i];
}

void row_sums_backward_on_cpu(const float* grad_y, float* grad_x, int columns, int count) {
    for (int i = 0; i < count; i++) grad_x[i] = grad_y[i / columns];
}
