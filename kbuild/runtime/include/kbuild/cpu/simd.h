// Vectors with a lane for each of a group of threads, in the vector extensions that gcc and clang have for every
// processor. What those cannot say is inline assembly in cpu/simd_avx.h and cpu/simd_neon.h: the compilers name their
// builtins differently, and immintrin.h and arm_neon.h take longer to compile than a kernel does.
#pragma once

#include <kbuild/cpu/one_lane.h>

#define KB_LIKELY(condition) __builtin_expect(bool(condition), 1)
#define KB_UNROLL _Pragma("GCC unroll 16")

namespace kb::simd { namespace {

constexpr int lanes = KB_LANES;
constexpr bool avx512 = lanes == 16, avx2 = lanes == 8, neon = lanes == 4;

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
using float8_e4m3fns = uint8s;
using float8_e5m2s = uint8s;
using bools = int32s;  // all ones where true
using HalfOfDoubles = Vector<double, lanes / 2>;

template <int... N> struct Sequence {};
#if KB_LANES == 16
using EveryLane = Sequence<0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15>;
#elif KB_LANES == 8
using EveryLane = Sequence<0, 1, 2, 3, 4, 5, 6, 7>;
#else
using EveryLane = Sequence<0, 1, 2, 3>;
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
#if KB_LANES == 16 && !defined(__OPTIMIZE__)  // gcc 12 then crashes on this conversion
    else if constexpr (is_same<From, int> && is_same<T, double>) return convert<T>(convert<int64>(x));
#endif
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

template <class V, class T>
KB_INLINE V load_whole(const T* address) {
    V result;
    __builtin_memcpy(&result, address, sizeof result);
    return result;
}

template <class V, class T> KB_INLINE void store_whole(T* address, V value) { __builtin_memcpy(address, &value, sizeof value); }

} }  // namespace kb::simd

#ifdef __aarch64__
#include <kbuild/cpu/simd_neon.h>
#else
#include <kbuild/cpu/simd_avx.h>
#endif

namespace kb::simd { namespace {

KB_INLINE int first_lane(bools mask) { return __builtin_ctz(bits(mask)); }

template <class V> KB_INLINE auto first_among(V values, bools mask) { return values[first_lane(mask)]; }

template <class Body>
KB_INLINE void each_active(bools mask, Body body) {
    for (uint pending = bits(mask); pending; pending &= pending - 1) body(__builtin_ctz(pending));
}

} }  // namespace kb::simd
