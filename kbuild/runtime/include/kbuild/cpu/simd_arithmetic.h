// The IR's arithmetic on vectors, lane for lane as common/scalar.h defines it. Generated code widens narrow types
// first.
#pragma once

#include <kbuild/common/combiners.h>
#include <kbuild/common/half.h>
#include <kbuild/cpu/simd.h>

namespace kb::simd { namespace {

// A vector of 64-bit lanes fills two registers, and gcc would compare or choose its lanes one at a time.
template <class T> struct Halves { Vector<T, lanes / 2> low, high; };
template <class V> KB_INLINE Halves<Element<V>> halves(V x) { return bit_cast<Halves<Element<V>>>(x); }

template <class V>
KB_INLINE V select(bools mask, V a, V b) {
    using T = Element<V>;
    if constexpr (sizeof(T) < 8) {
        return convert<Bits<T>>(mask) ? a : b;
    } else {
        auto wide = halves(convert<int64>(mask));
        return bit_cast<V>(Halves<T>{wide.low ? halves(a).low : halves(b).low, wide.high ? halves(a).high : halves(b).high});
    }
}

constexpr int even_lane(int lane) { return 2 * lane; }

#define KB_COMPARISON(name, symbol) \
    template <class V> \
    KB_INLINE bools name(V a, V b) { \
        if constexpr (sizeof(Element<V>) == 4) return a symbol b; \
        else return shuffle<even_lane>(bools(halves(a).low symbol halves(b).low), bools(halves(a).high symbol halves(b).high)); \
    }

KB_COMPARISON(eq, ==)
KB_COMPARISON(ne, !=)
KB_COMPARISON(lt, <)
KB_COMPARISON(le, <=)
KB_COMPARISON(gt, >)
KB_COMPARISON(ge, >=)

template <class V> constexpr bool holds_floats = is_same<V, float32s> || is_same<V, float64s>;

template <class V> KB_INLINE V min(V a, V b) { return select(ne(a, a), b, select(lt(b, a), b, a)); }
template <class V> KB_INLINE V max(V a, V b) { return select(ne(a, a), b, select(gt(b, a), b, a)); }
KB_INLINE float32s min(float32s a, float32s b) { return a != a ? b : lesser(b, a); }
KB_INLINE float32s max(float32s a, float32s b) { return a != a ? b : greater(b, a); }
template <class V> KB_INLINE V clamp(V x, V low, V high) { return min(max(x, low), high); }

template <class V>
KB_INLINE V copysign(V magnitude, V sign) {
    using B = Vector<Bits<Element<V>>>;
    B sign_bit = B(-V{});
    return V((B(magnitude) & ~sign_bit) | (B(sign) & sign_bit));
}

template <class V>
KB_INLINE V abs(V x) {
    if constexpr (holds_floats<V>) return copysign(x, V{});
    else return select(lt(x, V{}), -x, x);
}

KB_INLINE float64s sqrt(float64s x) { return bit_cast<float64s>(Halves<double>{sqrt(halves(x).low), sqrt(halves(x).high)}); }
KB_INLINE float64s rsqrt(float64s x) { return 1 / sqrt(x); }

KB_INLINE float32s rsqrt(float32s x) {
#if defined(KB_FAST_MATH) && !defined(__aarch64__)  // whose estimate has only 8 bits
    // One step of Newton's method, which would turn zero and infinity into NaN.
    float32s rough = rough_rsqrt(x), error = 1 - x * rough * rough;
    return error > -1 ? rough + 0.5f * rough * error : rough;
#else
    return 1 / sqrt(x);
#endif
}

KB_INLINE float32s round(float32s x) { return trunc(x + copysign(splat(0.49999997f), x)); }

// By one divisor for all lanes.
KB_INLINE float32s divide(float32s a, float b) {
#ifdef KB_FAST_MATH
    return a * (1 / b);
#else
    return a / b;
#endif
}

template <class V>
KB_INLINE V div(V a, V b) {
    using T = Element<V>;
    if constexpr (sizeof(T) == 8) {
        return KB_EACH_LANE(kb::div)(a, b);
    } else {
        // A double holds the quotient closely enough that truncating it is exact.
        bools special = (b == 0) | (is_signed<T> ? b == T(-1) : bools{});
        V quotient = convert<T>(convert<double>(a) / convert<double>(special ? splat(T(1)) : b));
        return b == 0 ? ~V{} : special ? -a : quotient;
    }
}

template <class V> KB_INLINE V mod(V a, V b) { return select(eq(b, V{}), ~V{}, a - div(a, b) * b); }

template <class V>
KB_INLINE V shl(V a, uint32s count) {
    constexpr uint width = 8 * sizeof(Element<V>);
    return select(count < width, a << convert<Element<V>>(count % width), V{});
}

template <class V>
KB_INLINE V shr(V a, uint32s count) {
    constexpr uint width = 8 * sizeof(Element<V>);
    return select(count < width, a >> convert<Element<V>>(count % width), a >> (width - 1) >> 1);
}

template <class T, class V>
KB_INLINE Vector<T> to_integer(V x) {
    using Float = Element<V>;
    constexpr T highest = T(~Word<T>(0) >> is_signed<T>), lowest = ~highest;
    bools low = le(x, splat(Float(lowest))), high = ge(x, splat(Float(highest / 2 + 1) * 2));
    return select(low, splat(lowest), select(high, splat(highest), select(ne(x, x), Vector<T>{}, convert<T>(x))));
}

KB_INLINE float32s from_bfloat16(bfloat16s x) { return float32s(convert<uint>(x) << 16); }

KB_INLINE bfloat16s to_bfloat16(float32s x) {
    uint32s bits = uint32s(x);
    return convert<uint16>(x != x ? splat(0x7fc0u) : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

KB_INLINE bfloat16s to_bfloat16(float64s x) { return to_bfloat16(convert<float>(x)); }
KB_INLINE float16s to_float16(float64s x) { return each_lane([](double one) { return half::from(one).bits; }, x); }

// As in common/half.h.
template <int Mantissa, uint Highest>
KB_INLINE uint8s to_8_bits(float32s x) {
    constexpr uint dropped = 23 - Mantissa, bias = (1 << (6 - Mantissa)) - 1;
    constexpr uint least_normal = (128 - bias) << 23, unit = (128 - bias + dropped) << 23;
    uint32s sign = uint32s(x) >> 24 & 0x80, magnitude = uint32s(x) & 0x7fffffff;
    uint32s subnormal = uint32s(float32s(magnitude) + kb::bit_cast<float>(unit)) - unit;
    uint32s normal = (magnitude - ((127 - bias) << 23) + ((1 << (dropped - 1)) - 1) + (magnitude >> dropped & 1)) >> dropped;
    uint32s finite = magnitude < least_normal ? subnormal : normal < Highest ? normal : splat(Highest);
    return convert<uint8>(sign | (magnitude > 0x7f800000 ? splat(0x7fu) : finite));
}

KB_INLINE uint8s to_float8_e4m3fn(float32s x) { return to_8_bits<3, 0x7e>(x); }
KB_INLINE uint8s to_float8_e5m2(float32s x) { return to_8_bits<2, 0x7c>(x); }
KB_INLINE uint8s to_float8_e4m3fn(float64s x) { return to_float8_e4m3fn(convert<float>(x)); }
KB_INLINE uint8s to_float8_e5m2(float64s x) { return to_float8_e5m2(convert<float>(x)); }
KB_INLINE float32s from_float8_e5m2(uint8s x) { return from_float16(convert<uint16>(x) << 8); }

KB_INLINE float32s from_float8_e4m3fn(uint8s x) {
    uint32s bits = convert<uint>(x), magnitude = bits & 0x7f;
    return from_float16(convert<uint16>((bits & 0x80) << 8 | (magnitude == 0x7f ? splat(0x7e00u) : magnitude << 7))) * 256;
}

template <int Distance> constexpr int lane_at_distance(int lane) { return lane ^ Distance; }

// By Add, Min or Max.
template <class Combiner, int Distance = lanes / 2, class V>
KB_INLINE Element<V> over_lanes(V x) {
    if constexpr (Distance) {
        V other = shuffle<lane_at_distance<Distance>>(x, x);
        V extreme = is_same<Combiner, Min> ? min(x, other) : max(x, other);
        return over_lanes<Combiner, Distance / 2>(is_same<Combiner, Add> ? x + other : is_same<Combiner, Mul> ? x * other : extreme);
    }
    return x[0];
}

} }  // namespace kb::simd
