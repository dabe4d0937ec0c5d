// What cpu/simd.h needs of NEON, which every AArch64 processor has.
#pragma once

namespace kb::simd { namespace {

#define KB_ACROSS_LANES(name, instruction) \
    KB_INLINE uint name(bools x) { \
        uint result; \
        asm(instruction " %s0, %1.4s" : "=w"(result) : "w"(x)); \
        return result; \
    }

KB_ACROSS_LANES(lanes_added, "addv")
KB_ACROSS_LANES(greatest_lane, "umaxv")
KB_ACROSS_LANES(least_lane, "uminv")

KB_INLINE uint bits(bools mask) { return lanes_added(mask & bools{1, 2, 4, 8}); }
KB_INLINE bool any(bools mask) { return greatest_lane(mask); }
KB_INLINE bool all(bools mask) { return least_lane(mask); }

#define KB_UNARY(Result, name, Operand, instruction) \
    KB_INLINE Result name(Operand x) { \
        Result result; \
        asm(instruction : "=w"(result) : "w"(x)); \
        return result; \
    }

KB_UNARY(float32s, sqrt, float32s, "fsqrt %0.4s, %1.4s")
KB_UNARY(HalfOfDoubles, sqrt, HalfOfDoubles, "fsqrt %0.2d, %1.2d")
KB_UNARY(float32s, rint, float32s, "frintn %0.4s, %1.4s")
KB_UNARY(float32s, floor, float32s, "frintm %0.4s, %1.4s")
KB_UNARY(float32s, ceil, float32s, "frintp %0.4s, %1.4s")
KB_UNARY(float32s, trunc, float32s, "frintz %0.4s, %1.4s")
KB_UNARY(float32s, from_float16, float16s, "fcvtl %0.4s, %1.4h")
KB_UNARY(float16s, to_float16, float32s, "fcvtn %0.4h, %1.4s")

// Each returns b if either is NaN, which NEON's own minimum and maximum do not.
KB_INLINE float32s lesser(float32s a, float32s b) { return a < b ? a : b; }
KB_INLINE float32s greater(float32s a, float32s b) { return a > b ? a : b; }

KB_INLINE float32s fma(float32s a, float32s b, float32s c) {
    asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
    return c;
}

template <class T> constexpr bool has_masked_form = false;
template <class T> constexpr bool has_gather = false;

template <int Place> KB_INLINE float32s with_row(float32s, Vector<float, 4> row) { return row; }

KB_INLINE void pause() { asm volatile("isb"); }  // `yield` does not wait on most cores

} }  // namespace kb::simd
