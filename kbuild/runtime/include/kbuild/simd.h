// Vectors with a lane for each of a group of threads, and the instructions that differ between AVX2 and AVX-512.
// Those are inline assembly: gcc and clang name their builtins differently, and immintrin.h takes longer to compile
// than a kernel does.
#pragma once

#include "cpu_lanes.h"

#define KB_LIKELY(condition) __builtin_expect(bool(condition), 1)
#define KB_UNROLL _Pragma("GCC unroll 16")

namespace kb::simd { namespace {

constexpr int lanes = KB_LANES;
constexpr bool avx512 = lanes == 16;

template <class T, int N> struct VectorOf { typedef T Type __attribute__((vector_size(N * sizeof(T)))); };
template <class T, int N = lanes> using Vector = typename VectorOf<T, N>::Type;

template <class T> T value_of(T);
template <class V> using Element = decltype(value_of(V{}[0]));

using int8s = Vector<int8>;
using uint8s = Vector<uint8>;
using int16s = Vector<int16>;
using uint16s = Vector<uint16>;
using int32s = Vector<int>;
using uint32s = Vector<uint>;
using int64s = Vector<int64>;
using uint64s = Vector<uint64>;
using float32s = Vector<float>;
using float64s = Vector<double>;
using float16s = uint16s;
using bfloat16s = uint16s;
using bools = int32s;  // all ones where true

template <int... N> struct Sequence {};
#if KB_LANES == 16
using EveryLane = Sequence<0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15>;
#else
using EveryLane = Sequence<0, 1, 2, 3, 4, 5, 6, 7>;
#endif

template <int... Lane> KB_INLINE int32s lane_numbers(Sequence<Lane...>) { return int32s{Lane...}; }
KB_INLINE int32s lane_numbers() { return lane_numbers(EveryLane()); }

template <class T> KB_INLINE Vector<T> splat(T x) { return x - Vector<T>{}; }
KB_INLINE bools splat(bool x) { return splat(-int(x)); }

// Lane n of the result is lane `Source(n)` of `low` and `high` laid end to end.
template <int Source(int), class V, int... Lane>
KB_INLINE V shuffle(V low, V high, Sequence<Lane...>) {
#ifdef __clang__
    return __builtin_shufflevector(low, high, Source(Lane)...);
#else
    return __builtin_shuffle(low, high, decltype(low < high){Source(Lane)...});
#endif
}

template <int Source(int), class V> KB_INLINE V shuffle(V low, V high) { return shuffle<Source>(low, high, EveryLane()); }

// In steps that at most double or halve the width, since gcc converts lane by lane otherwise.
template <class T, class V, class From = Element<V>>
KB_INLINE Vector<T> convert(V x) {
    constexpr bool narrowing = sizeof(From) > sizeof(T), far = sizeof(From) > 2 * sizeof(T) || sizeof(T) > 2 * sizeof(From);
    if constexpr (sizeof(From) == 1 && sizeof(T) > 2) return convert<T>(__builtin_convertvector(x, int16s));
    else if constexpr (sizeof(From) == 4 && far) return convert<T>(__builtin_convertvector(x, int16s));
    else if constexpr (far || (!narrowing && sizeof(From) == 2 && is_same<T, float>))
        return convert<T>(__builtin_convertvector(x, int32s));
    else return __builtin_convertvector(x, Vector<T>);
}

template <class Function, class V, class... More, class = Element<V>>
KB_NOINLINE auto each_lane(Function function, V x, More... more) {
    Vector<decltype(function(x[0], more[0]...))> result = {};
    for (int lane = 0; lane < lanes; lane++) result[lane] = function(x[lane], more[lane]...);
    return result;
}

// Makes a function of scalars into one of vectors.
#define KB_EACH_LANE(function) \
    [](auto... all) { return kb::simd::each_lane([](auto... one) { return function(one...); }, all...); }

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
KB_INLINE int first_lane(bools mask) { return __builtin_ctz(bits(mask)); }

template <class Body>
KB_INLINE void each_active(bools mask, Body body) {
    for (uint pending = bits(mask); pending; pending &= pending - 1) body(__builtin_ctz(pending));
}

#define KB_UNARY(Result, name, Operand, instruction) \
    KB_INLINE Result name(Operand x) { \
        Result result; \
        asm(instruction " %1, %0" : "=" KB_REGISTER(result) : KB_REGISTER(x)); \
        return result; \
    }

using HalfOfDoubles = Vector<double, lanes / 2>;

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

// Each gives b if either is NaN.
KB_BINARY(lesser, "vminps")
KB_BINARY(greater, "vmaxps")
#if KB_LANES == 16
KB_BINARY(times_power_of_two, "vscalefps")
#endif

KB_INLINE float32s fma(float32s a, float32s b, float32s c) {
    asm("vfmadd231ps %2, %1, %0" : "+" KB_REGISTER(c) : KB_REGISTER(a), KB_REGISTER(b));
    return c;
}

template <class V, class T>
KB_INLINE V load_whole(const T* address) {
    V result;
    __builtin_memcpy(&result, address, sizeof result);
    return result;
}

template <class V, class T> KB_INLINE void store_whole(T* address, V value) { __builtin_memcpy(address, &value, sizeof value); }

// These touch no memory in lanes that are off, and load zero there. AMD's processors take twice as long over a stream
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

// Of 4-byte elements.
template <class T>
KB_INLINE Vector<T> gather_words(const T* base, int32s offsets, bools mask) {
    Vector<T> result = {};
#if KB_LANES == 16
    uint16 pending = bits(mask);
    asm volatile("vgatherdps (%2, %3, 4), %0%{%1%}" : "+&v"(result), "+Yk"(pending) : "r"(base), "v"(offsets) : "memory");
#else
    asm volatile("vgatherdps %1, (%2, %3, 4), %0" : "+&x"(result), "+&x"(mask) : "r"(base), "x"(offsets) : "memory");
#endif
    return result;
}

} }  // namespace kb::simd
