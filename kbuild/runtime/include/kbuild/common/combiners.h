// The ways in which atomics and wave ops combine two values. Each gives the same bits on every target.
#pragma once

#include <kbuild/common/half.h>

namespace kb {

template <class T> constexpr bool is_small_float =
    is_same<T, half> || is_same<T, bfloat16> || is_same<T, float8_e4m3fn> || is_same<T, float8_e5m2>;
template <class T> constexpr bool is_float = is_small_float<T> || is_same<T, float> || is_same<T, double>;

struct Add {
    static constexpr int identity = 0;
    template <class T> KB_INLINE static T of(T a, T b) { return is_same<T, bool> ? T(a | b) : add(a, b); }
#ifdef __CUDACC__
    // These are never fused with a neighbouring multiplication.
    KB_INLINE static float of(float a, float b) { return __fadd_rn(a, b); }
    KB_INLINE static double of(double a, double b) { return __dadd_rn(a, b); }
#else
    KB_INLINE static float of(float a, float b) { return a + b; }
    KB_INLINE static double of(double a, double b) { return a + b; }
#endif
};

// What rounding took from `sum`, which is `large + small`. Zero if that is not finite.
template <class T>
KB_INLINE T lost_in(T sum, T large, T small) {
    T lost = Add::of(small, Add::of(large, -sum));
    return lost - lost == 0 ? lost : T(0);
}

struct Mul {
    static constexpr int identity = 1;
    template <class T> KB_INLINE static T of(T a, T b) { return mul(a, b); }
#ifdef __CUDACC__
    KB_INLINE static float of(float a, float b) { return __fmul_rn(a, b); }
    KB_INLINE static double of(double a, double b) { return __dmul_rn(a, b); }
#else
    KB_INLINE static float of(float a, float b) { return a * b; }
    KB_INLINE static double of(double a, double b) { return a * b; }
#endif
};

// The GPU puts -0 below +0, and the CPU follows it here.
struct Min {
    template <class T> KB_INLINE static T of(T a, T b) {
#ifndef __CUDACC__
        if (is_float<T> && a == b) return bit_cast<T>(Bits<T>(bit_cast<Bits<T>>(a) | bit_cast<Bits<T>>(b)));
#endif
        return min(a, b);
    }
};

struct Max {
    template <class T> KB_INLINE static T of(T a, T b) {
#ifndef __CUDACC__
        if (is_float<T> && a == b) return bit_cast<T>(Bits<T>(bit_cast<Bits<T>>(a) & bit_cast<Bits<T>>(b)));
#endif
        return max(a, b);
    }
};

struct And {
    static constexpr int identity = -1;
    template <class T> KB_INLINE static T of(T a, T b) { return T(a & b); }
};

struct Or {
    static constexpr int identity = 0;
    template <class T> KB_INLINE static T of(T a, T b) { return T(a | b); }
};

struct Xor {
    static constexpr int identity = 0;
    template <class T> KB_INLINE static T of(T a, T b) { return T(a ^ b); }
};

struct Exchange {};

template <class Combiner>
constexpr bool is_bitwise = is_same<Combiner, And> || is_same<Combiner, Or> || is_same<Combiner, Xor>;

template <class Combiner, class T>
KB_INLINE T combine(T a, T b) {
    if constexpr (is_same<Combiner, Exchange>) return b;
    else if constexpr (is_bitwise<Combiner>)
        return bit_cast<T>(Combiner::of(bit_cast<Bits<T>>(a), bit_cast<Bits<T>>(b)));
    else if constexpr (is_small_float<T>) return T::from(Combiner::of(to_float(a), to_float(b)));
    else return Combiner::of(a, b);
}

template <class Combiner, class T>
KB_INLINE T identity() {
    if constexpr (is_bitwise<Combiner>) return bit_cast<T>(Bits<T>(Combiner::identity));
    else if constexpr (is_small_float<T>) return T::from(float(Combiner::identity));
    else return T(Combiner::identity);
}

}  // namespace kb
