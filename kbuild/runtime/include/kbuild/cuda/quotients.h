// Several floats divided by one, with the steps and the results of the GPU's own division.
#pragma once

#include <kbuild/common/scalar.h>

namespace kb {

template <int N>
KB_NOINLINE Array<float, N> any_quotients(Array<float, N> values, float divisor) {
#pragma unroll
    for (int i = 0; i < N; i++) values.at[i] /= divisor;
    return values;
}

template <int N>
KB_INLINE Array<float, N> quotients(Array<float, N> values, float divisor) {
#ifdef KB_FAST_MATH
#pragma unroll
    for (int i = 0; i < N; i++) values.at[i] /= divisor;
#else
    float least = abs(values.at[0]), most = least, inverse;
#pragma unroll
    for (int i = 1; i < N; i++) least = min(least, abs(values.at[i])), most = max(most, abs(values.at[i]));
    // Within these limits, no quotient or remainder leaves the normal floats.
    bool is_moderate = most <= 0x1p100f && abs(divisor) >= 0x1p-24f && abs(divisor) <= 0x1p24f;
    if (!(is_moderate && least >= 0x1p-100f)) {
        // Zeros are common, as under a mask, and the steps keep their signs if the divisor is positive.
#pragma unroll
        for (int i = 0; i < N; i++) is_moderate &= values.at[i] == 0 || abs(values.at[i]) >= 0x1p-100f;
        if (!(is_moderate && divisor > 0)) return any_quotients(values, divisor);
    }
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(divisor));
    inverse = ::fmaf(inverse, ::fmaf(-divisor, inverse, 1), inverse);
#pragma unroll
    for (int i = 0; i < N; i++) {
        float estimate = __fmul_rn(values.at[i], inverse);
        values.at[i] = ::fmaf(-inverse, ::fmaf(divisor, estimate, -values.at[i]), estimate);
    }
#endif
    return values;
}

}  // namespace kb
