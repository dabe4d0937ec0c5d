// What cpu/simd.h needs of AVX2 and AVX-512.
#pragma once

namespace kb::simd { namespace {

#if KB_LANES == 16

KB_INLINE uint16 bits(bools mask) { return __builtin_ia32_cvtd2mask512(mask); }
#define KB_WIDE(avx512_instruction, avx2_instruction) avx512_instruction
#define KB_REGISTER "v"

#else

KB_INLINE uint bits(bools mask) { return __builtin_ia32_movmskps256(float32s(mask)); }
#define KB_WIDE(avx512_instruction, avx2_instruction) avx2_instruction
#define KB_REGISTER "x"

#endif

KB_INLINE bool any(bools mask) { return bits(mask); }
KB_INLINE bool all(bools mask) { return bits(mask) == (1 << lanes) - 1; }

#define KB_UNARY(Result, name, Operand, instruction) \
    KB_INLINE Result name(Operand x) { \
        Result result; \
        asm(instruction " %1, %0" : "=" KB_REGISTER(result) : KB_REGISTER(x)); \
        return result; \
    }

KB_UNARY(float32s, sqrt, float32s, "vsqrtps")
KB_UNARY(HalfOfDoubles, sqrt, HalfOfDoubles, "vsqrtpd")
KB_UNARY(float32s, rough_rsqrt, float32s, KB_WIDE("vrsqrt14ps", "vrsqrtps"))
KB_UNARY(float32s, rint, float32s, KB_WIDE("vrndscaleps", "vroundps") " $8,")
KB_UNARY(float32s, floor, float32s, KB_WIDE("vrndscaleps", "vroundps") " $9,")
KB_UNARY(float32s, ceil, float32s, KB_WIDE("vrndscaleps", "vroundps") " $10,")
KB_UNARY(float32s, trunc, float32s, KB_WIDE("vrndscaleps", "vroundps") " $11,")
KB_UNARY(float32s, from_float16, float16s, "vcvtph2ps")
KB_UNARY(float16s, to_float16, float32s, "vcvtps2ph $0,")

#define KB_BINARY(name, instruction) \
    KB_INLINE float32s name(float32s a, float32s b) { \
        asm(instruction " %2, %1, %0" : "=" KB_REGISTER(a) : KB_REGISTER(a), KB_REGISTER(b)); \
        return a; \
    }

// Each returns b if either is NaN.
KB_BINARY(lesser, "vminps")
KB_BINARY(greater, "vmaxps")
#if KB_LANES == 16
KB_BINARY(times_power_of_two, "vscalefps")
#endif

KB_INLINE float32s fma(float32s a, float32s b, float32s c) {
    asm("vfmadd231ps %2, %1, %0" : "+" KB_REGISTER(c) : KB_REGISTER(a), KB_REGISTER(b));
    return c;
}

// These access no memory in lanes that are off, and load zero there. AMD's processors take twice as long over a stream
// of them, so they are kept for when some lanes are off.
template <class T> constexpr bool has_masked_form = sizeof(T) == 4 || (avx512 && sizeof(T) < 4);

template <class T>
KB_INLINE Vector<T> load_masked(const T* address, bools mask) {
    Vector<T> result;
#if KB_LANES == 16
    asm volatile("vmovdqu%c3 (%1), %0%{%2%}%{z%}" : "=v"(result) : "r"(address), "Yk"(bits(mask)), "n"(8 * sizeof(T)) : "memory");
#else
    asm volatile("vmaskmovps (%1), %2, %0" : "=x"(result) : "r"(address), "x"(mask) : "memory");
#endif
    return result;
}

template <class T>
KB_INLINE void store_masked(T* address, bools mask, Vector<T> value) {
#if KB_LANES == 16
    asm volatile("vmovdqu%c3 %1, (%0)%{%2%}" : : "r"(address), "v"(value), "Yk"(bits(mask)), "n"(8 * sizeof(T)) : "memory");
#else
    asm volatile("vmaskmovps %1, %2, (%0)" : : "r"(address), "x"(value), "x"(mask) : "memory");
#endif
}

template <class T> constexpr bool has_gather = sizeof(T) == 4;

template <class T>
KB_INLINE Vector<T> gather_at_once(const T* base, int32s offsets, bools mask) {
    Vector<T> result = {};
#if KB_LANES == 16
    uint16 pending = bits(mask);
    asm volatile("vgatherdps (%2, %3, 4), %0%{%1%}" : "+&v"(result), "+Yk"(pending) : "r"(base), "v"(offsets) : "memory");
#else
    asm volatile("vgatherdps %1, (%2, %3, 4), %0" : "+&x"(result), "+&x"(mask) : "r"(base), "x"(offsets) : "memory");
#endif
    return result;
}

// Puts four floats in the `Place`th four lanes.
template <int Place>
KB_INLINE float32s with_row(float32s whole, Vector<float, 4> row) {
    asm(KB_WIDE("vinsertf32x4", "vinsertf128") " %3, %2, %1, %0"
        : "=" KB_REGISTER(whole) : KB_REGISTER(whole), KB_REGISTER(row), "n"(Place));
    return whole;
}

KB_INLINE void pause() { __builtin_ia32_pause(); }

} }  // namespace kb::simd
