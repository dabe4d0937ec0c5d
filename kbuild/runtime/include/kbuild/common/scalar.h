// What every generated file needs: arrays, tensor elements, and arithmetic as the compiler's ir/numbers.py defines it.
// It includes no standard header, since those would take longer to compile than a kernel does.
#pragma once

#include <kbuild/common/abi.h>

#ifdef __CUDACC__
#define KB_FUNCTION __device__ inline
#define KB_INLINE __device__ __forceinline__
#define KB_NOINLINE __device__ __noinline__
// Warnings about the user's program are the front end's to give, at the user's line: unreachable code, unused and
// unset variables, subscripts out of range, pointless comparisons, constants that wrap, and division by zero.
#pragma nv_diag_suppress 39, 68, 69, 111, 128, 175, 177, 186, 221, 222, 514, 549, 550, 940
#else
#define KB_FUNCTION inline
#define KB_INLINE inline __attribute__((always_inline))
#define KB_NOINLINE __attribute__((noinline))
#endif

namespace kb {

// A vector, a matrix (of rows) or an array.
template <class T, int N>
struct Array {
    T at[N];

    KB_INLINE T& operator[](int64 index) { return at[index]; }
    KB_INLINE const T& operator[](int64 index) const { return at[index]; }
};

template <class T, class... Index>
KB_INLINE T& at(const View& tensor, Index... index) {
    char* address = tensor.data;
    [[maybe_unused]] int dimension = 0;
    ((address += int64(index) * tensor.stride[dimension++]), ...);
    return *reinterpret_cast<T*>(address);
}

KB_INLINE bool is_below(int index, int size) { return uint(index) < uint(size); }
KB_INLINE bool is_below(int64 index, int64 size) { return uint64(index) < uint64(size); }

KB_INLINE int64 span_of(const View& tensor, int scalar_size) {
    int64 bytes = scalar_size;
    bool is_empty = !tensor.data;
    for (int dimension = 0; dimension < max_rank; dimension++) {
        bytes += (tensor.size[dimension] - 1) * tensor.stride[dimension];
        is_empty |= !tensor.size[dimension];
    }
    return is_empty ? 0 : bytes;
}

KB_INLINE int64 size_of(const View& tensor, uint64 dimension) {
    return dimension < max_rank ? tensor.size[dimension] : 1;
}

KB_INLINE int64 stride_of(const View& tensor, uint64 dimension) {
    return dimension < max_rank ? tensor.stride[dimension] : 0;
}

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_signed = T(-1) < T(0);

template <int Size> struct Unsigned;
template <> struct Unsigned<1> { using Exact = uint8; using Wide = uint; };
template <> struct Unsigned<2> { using Exact = uint16; using Wide = uint; };
template <> struct Unsigned<4> { using Exact = uint; using Wide = uint; };
template <> struct Unsigned<8> { using Exact = uint64; using Wide = uint64; };
template <class T> using Bits = typename Unsigned<sizeof(T)>::Exact;
// The unsigned type in which arithmetic on T wraps, and is not promoted to int.
template <class T> using Word = typename Unsigned<sizeof(T)>::Wide;

template <class To, class From>
KB_INLINE To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    if constexpr (is_same<To, bool>) {
        return bit_cast<uint8>(from) != 0;
    } else {
        To to;
#ifdef __CUDACC__
        memcpy(&to, &from, sizeof to);
#else
        __builtin_memcpy(&to, &from, sizeof to);
#endif
        return to;
    }
}

// Integers. nvcc has no -fwrapv, so CUDA code calls the first four for signed types.

template <class T> KB_INLINE T add(T a, T b) { return T(Word<T>(a) + Word<T>(b)); }
template <class T> KB_INLINE T sub(T a, T b) { return T(Word<T>(a) - Word<T>(b)); }
template <class T> KB_INLINE T mul(T a, T b) { return T(Word<T>(a) * Word<T>(b)); }
template <class T> KB_INLINE T neg(T a) { return T(0 - Word<T>(a)); }

template <class T>
KB_INLINE T div(T a, T b) {
    return b == 0 ? T(-1) : is_signed<T> && b == T(-1) ? neg(a) : T(a / b);
}

template <class T>
KB_INLINE T mod(T a, T b) {
    return b == 0 ? T(-1) : is_signed<T> && b == T(-1) ? T(0) : T(a % b);
}

template <class T>
KB_INLINE T shl(T a, uint count) {
    return count < 8 * sizeof(T) ? T(Word<T>(a) << count) : T(0);
}

template <class T>
KB_INLINE T shr(T a, uint count) {
    return count < 8 * sizeof(T) ? T(a >> count) : T(a < 0 ? -1 : 0);
}

template <class T> KB_INLINE T abs(T a) { return a < 0 ? neg(a) : a; }
template <class T> KB_INLINE T min(T a, T b) { return b < a || a != a ? b : a; }
template <class T> KB_INLINE T max(T a, T b) { return b > a || a != a ? b : a; }

// Floats.

#ifdef __CUDACC__

KB_INLINE float abs(float a) { return ::fabsf(a); }
KB_INLINE double abs(double a) { return ::fabs(a); }
KB_INLINE float min(float a, float b) { return ::fminf(a, b); }
KB_INLINE double min(double a, double b) { return ::fmin(a, b); }
KB_INLINE float max(float a, float b) { return ::fmaxf(a, b); }
KB_INLINE double max(double a, double b) { return ::fmax(a, b); }
KB_INLINE float rsqrt(float a) { return ::rsqrtf(a); }
KB_INLINE double rsqrt(double a) { return ::rsqrt(a); }
KB_INLINE double pow(double base, double exponent) { return ::pow(base, exponent); }

KB_INLINE float pow(float base, float exponent) {
#ifdef KB_FAST_MATH
    // The fast form is exp2(exponent * log2(base)), which is NaN for a negative base and for 0 to the power 0.
    float magnitude = exponent == 0 || abs(base) == 1 ? 1.0f : __powf(abs(base), exponent);
    if (!(base < 0)) return magnitude;
    if (::truncf(exponent) != exponent) return __builtin_nanf("");
    return ::truncf(exponent * 0.5f) * 2 == exponent ? magnitude : -magnitude;
#else
    // A square and its derivative are the usual powers to be given at run time, and `powf` takes some 70 instructions.
    return exponent == 2 ? base * base : exponent == 1 ? base : ::powf(base, exponent);
#endif
}

// The hardware saturates, but only the conversions from float to 32 bits give 0 for NaN.
template <class T, class Float>
KB_INLINE T to_integer(Float x) {
    if constexpr (sizeof(Float) == 4 && sizeof(T) <= 4)
        return is_signed<T> ? T(__float2int_rz(x)) : T(__float2uint_rz(x));
    else if (x != x) return 0;
    else if constexpr (sizeof(Float) == 4) return is_signed<T> ? T(__float2ll_rz(x)) : T(__float2ull_rz(x));
    else if constexpr (sizeof(T) <= 4) return is_signed<T> ? T(__double2int_rz(x)) : T(__double2uint_rz(x));
    else return is_signed<T> ? T(__double2ll_rz(x)) : T(__double2ull_rz(x));
}

#else

KB_INLINE float abs(float a) { return __builtin_fabsf(a); }
KB_INLINE double abs(double a) { return __builtin_fabs(a); }
KB_INLINE float rsqrt(float a) { return 1 / __builtin_sqrtf(a); }
KB_INLINE double rsqrt(double a) { return 1 / __builtin_sqrt(a); }
KB_INLINE float pow(float base, float exponent) { return __builtin_powf(base, exponent); }
KB_INLINE double pow(double base, double exponent) { return __builtin_pow(base, exponent); }

// Saturates into 32 or 64 bits, with NaN as 0, and then wraps into a narrower T.
template <class T, class Float>
KB_INLINE T to_integer(Float x) {
    if constexpr (sizeof(T) < 4) {
        return is_signed<T> ? T(to_integer<int>(x)) : T(to_integer<uint>(x));
    } else {
        constexpr T highest = T(~Word<T>(0) >> is_signed<T>), lowest = ~highest;
        constexpr Float past_highest = Float(highest / 2 + 1) * 2;
        return x != x ? 0 : x <= Float(lowest) ? lowest : x >= past_highest ? highest : T(x);
    }
}

#endif

}  // namespace kb
