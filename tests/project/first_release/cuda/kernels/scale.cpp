// Optional. Each function takes what its kernel takes, and does the work of the whole grid.
#include <stdint.h>

void scale_on_cpu(const float* x, float* y, float by, int64_t n) {
    for (int64_t i = 0; i < n; i++) y[i] = x[i] * by;
}

void scale_backward_on_cpu(const float* grad_y, float* grad_x, float by, int64_t n) {
    for (int64_t i = 0; i < n; i++) grad_x[i] = grad_y[i] * by;
}
