// The 16-bit and 8-bit floats. Generated code computes in float and rounds after each op, so they need only conversions.
#pragma once

#include <kbuild/common/scalar.h>

namespace kb {

struct half {
    uint16 bits;

    KB_INLINE static half from(float x) {
#ifdef __CUDACC__
        half result;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
        return result;
#else
        uint sign = bit_cast<uint>(x) >> 16 & 0x8000, magnitude = bit_cast<uint>(x) & 0x7fffffff;
        // Adding 0.5 leaves a subnormal's bits, rounded, at the bottom of the mantissa.
        uint subnormal = bit_cast<uint>(abs(x) + 0.5f) - 0x3f000000;
        uint normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
        uint finite = magnitude < 0x38800000 ? subnormal : normal;
        return {uint16(sign | (magnitude > 0x7f800000 ? 0x7e00 : magnitude >= 0x47800000 ? 0x7c00 : finite))};
#endif
    }

    KB_INLINE static half from(double x) {
#ifdef __CUDACC__
        half result;
        asm("cvt.rn.f16.f64 %0, %1;" : "=h"(result.bits) : "d"(x));
        return result;
#else
        // Rounding to odd on the way keeps the second rounding from seeing a false tie.
        float near = float(x);
        if (near == x || x != x) return from(near);
        return from(bit_cast<float>((bit_cast<uint>(near) - (abs(near) > abs(x))) | 1));
#endif
    }
};

KB_INLINE float to_float(half x) {
#ifdef __CUDACC__
    float result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
    return result;
#elif defined(__F16C__)
    float result;
    asm("vcvtph2ps %1, %0" : "=x"(result) : "x"(uint(x.bits)));
    return result;
#else
    uint sign = uint(x.bits & 0x8000) << 16, magnitude = x.bits & 0x7fff;
    uint subnormal = bit_cast<uint>(float(int(magnitude)) * 0x1p-24f);
    uint other = (magnitude << 13) + (magnitude >= 0x7c00 ? 0x70000000 : 0x38000000);
    return bit_cast<float>(sign | (magnitude < 0x400 ? subnormal : other));
#endif
}

struct bfloat16 {
    uint16 bits;

    KB_INLINE static bfloat16 from(float x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
        bfloat16 result;
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
        return result;
#else
        uint bits = bit_cast<uint>(x);
        return {uint16(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
    }

    KB_INLINE static bfloat16 from(double x) { return from(float(x)); }
};

KB_INLINE float to_float(bfloat16 x) {
#ifdef __CUDA_ARCH__
    float result;  // a shift would cost the upper half of a word two instructions
    asm("mov.b32 %0, {0, %1};" : "=f"(result) : "h"(x.bits));
    return result;
#else
    return bit_cast<float>(uint(x.bits) << 16);
#endif
}

// The bits of the nearest 8-bit float with that many in its mantissa, up to `highest`.
template <int Mantissa, uint Highest>
KB_INLINE uint8 to_8_bits(float x) {
    constexpr uint dropped = 23 - Mantissa, bias = (1 << (6 - Mantissa)) - 1;
    constexpr uint least_normal = (128 - bias) << 23, unit = (128 - bias + dropped) << 23;
    uint sign = bit_cast<uint>(x) >> 24 & 0x80, magnitude = bit_cast<uint>(x) & 0x7fffffff;
    // Adding a number whose last place is the least subnormal leaves a subnormal's bits, rounded.
    uint subnormal = bit_cast<uint>(abs(x) + bit_cast<float>(unit)) - unit;
    uint normal = (magnitude - ((127 - bias) << 23) + (1 << (dropped - 1)) - 1 + (magnitude >> dropped & 1)) >> dropped;
    return uint8(sign | (magnitude > 0x7f800000 ? 0x7f : magnitude < least_normal ? subnormal : min(normal, Highest)));
}

// It has no infinity, so it saturates.
struct float8_e4m3fn {
    uint8 bits;

    KB_INLINE static float8_e4m3fn from(float x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
        uint16 pair;
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
        return {uint8(pair)};
#else
        return {to_8_bits<3, 0x7e>(x)};
#endif
    }

    KB_INLINE static float8_e4m3fn from(double x) { return from(float(x)); }
};

KB_INLINE float to_float(float8_e4m3fn x) {
    uint magnitude = x.bits & 0x7f;
    return to_float(half{uint16((x.bits & 0x80) << 8 | (magnitude == 0x7f ? 0x7e00 : magnitude << 7))}) * 256;
}

struct float8_e5m2 {
    uint8 bits;

    KB_INLINE static float8_e5m2 from(float x) { return {to_8_bits<2, 0x7c>(x)}; }
    KB_INLINE static float8_e5m2 from(double x) { return from(float(x)); }
};

KB_INLINE float to_float(float8_e5m2 x) { return to_float(half{uint16(x.bits << 8)}); }

}  // namespace kb
