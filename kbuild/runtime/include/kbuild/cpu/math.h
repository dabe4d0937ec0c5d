// Functions of floats, each written once for a scalar and for a vector, so that a kernel gives the same bits whether
// it is vectorised or not. Only fast math fuses their multiply-adds. The polynomials are minimax fits.
#pragma once

#ifdef KB_LANES
#include <kbuild/cpu/simd.h>
#else
#include <kbuild/cpu/one_lane.h>
#endif

namespace kb::math { namespace {

using simd::any;
using simd::convert;

constexpr float infinity = __builtin_huge_valf(), not_a_number = __builtin_nanf("");
constexpr float pi = 3.1415927f, pi_error = -8.742278e-8f, log2_e = 1.442695f;
constexpr float ln2 = 0.6931472f, short_ln2 = 0.693359375f, ln2_error = -2.1219444e-4f;
constexpr int sign_bit = -0x7fffffff - 1;

template <class F> using Ints = decltype(convert<int>(F{}));
template <class F> using Doubles = decltype(convert<double>(F{}));

template <class F> KB_INLINE F all(float x) { return x - F{}; }
template <class F> KB_INLINE Ints<F> bits_of(F x) { return bit_cast<Ints<F>>(x); }
template <class F> KB_INLINE F magnitude(F x) { return bit_cast<F>(bits_of(x) & ~sign_bit); }
template <class F> KB_INLINE F times_sign_of(F x, F sign) { return bit_cast<F>(bits_of(x) ^ (bits_of(sign) & sign_bit)); }

// These let NaN through.
template <class F> KB_INLINE F at_most(F x, float limit) { return simd::lesser(all<F>(limit), x); }
template <class F> KB_INLINE F at_least(F x, float limit) { return simd::greater(all<F>(limit), x); }

// A product that the compiler does not fuse with a sum.
template <class F, class G>
KB_INLINE F times(F a, G b) {
    F product = a * b;
#if defined(__FMA__) && !defined(KB_FAST_MATH)
    asm("" : "+v"(product));
#elif defined(__aarch64__) && defined(KB_LANES) && !defined(KB_FAST_MATH)  // plain code is built with no fusing
    asm("" : "+w"(product));
#endif
    return product;
}

// The constant term first.
template <class F, class... More>
KB_INLINE F polynomial(F x, float constant, More... more) {
    if constexpr (sizeof...(more)) return times(x, polynomial(x, more...)) + constant;
    else return all<F>(constant);
}

// Below 2^22. The result is never -0.
template <class F> KB_INLINE F nearest_whole(F x) { return x + 0x1.8p23f - 0x1.8p23f; }
template <class F> KB_INLINE Ints<F> as_integer(F whole) { return bits_of(whole + 0x1.8p23f) - 0x4b400000; }

// x * 2^n, rounded once, for x near 1 and a whole n below 250.
template <class F>
KB_INLINE F scaled(F x, F n) {
#if KB_LANES == 16
    if constexpr (sizeof(F) > sizeof(float)) return simd::times_power_of_two(x, n);
#endif
    Ints<F> whole = as_integer(n), half = whole >> 1;
    return times(x * bit_cast<F>((half + 127) << 23), bit_cast<F>((whole - half + 127) << 23));
}

// Exponentials.

template <class F> struct Exponential { F excess, n; };  // (1 + excess) * 2^n

template <class F>
KB_INLINE F small_expm1(F x) {
    F square = times(x, x), tail = polynomial(x, 0.041667435f, 0.008366259f) + times(square, 0.0013870646f);
    return x + times(square, polynomial(x, 0.49999997f, 0.16666546f) + times(square, tail));
}

template <class F>
KB_INLINE Exponential<F> exponential(F x) {
    F n = nearest_whole(times(x, log2_e));
    return {small_expm1(x - times(n, short_ln2) - times(n, ln2_error)), n};
}

template <class F>
KB_INLINE F exp(F x) {
    auto [excess, n] = exponential(at_most(at_least(x, -105), 90));
    return scaled(1 + excess, n);
}

template <class F>
KB_INLINE F exp2(F x) {
    x = at_most(at_least(x, -152), 129);
    F n = nearest_whole(x);
    return scaled(1 + small_expm1(times(x - n, ln2)), n);
}

template <class F>
inline F expm1(F x) {
    auto [excess, n] = exponential(at_most(at_least(x, -20), 90));
    F far = scaled(1 - scaled(all<F>(1), -n) + excess, n);
    return x == 0 ? x : n == 0 ? excess : far;
}

template <class F>
KB_INLINE F half_of_exp(F positive) {
    auto [excess, n] = exponential(at_most(positive, 91));
    return scaled(1 + excess, n - 1);
}

template <class F>
inline F cosh(F x) {
    F half = half_of_exp(magnitude(x));
    return half + 0.25f / half;
}

template <class F>
inline F sinh(F x) {
    F a = magnitude(x), half = half_of_exp(a), square = a * a;
    F small = a + times(a * square, polynomial(square, 0.16666667f, 0.008333311f, 0.00019842635f, 2.783925e-06f));
    return times_sign_of(a < 1 ? small : half - 0.25f / half, x);
}

template <class F>
KB_INLINE F tanh(F x) {
    F a = magnitude(x), square = a * a;
    F series = polynomial(square, -0.33333284f, 0.13331486f, -0.053743172f, 0.020649709f, -0.005716203f);
    F large = 1 - 1 / (half_of_exp(at_most(a + a, 20)) + 0.5f);
    return times_sign_of(a < 0.625f ? a + times(a * square, series) : large, x);
}

template <class F>
inline F erf(F x) {
    F a = magnitude(x);
    F series = polynomial(a * a, 0.12837917f, -0.3761263f, 0.11283618f, -0.026855126f, 0.005190734f, -0.00080307614f,
                          7.920368e-05f);
    auto [excess, n] = exponential(polynomial(at_most(a, 4) - 1, -1.8496056f, -2.638963f, -0.8431687f, -0.041279294f,
                                              0.0094845295f, -0.0015061275f, 9.6969874e-05f));
    return times_sign_of(a < 1 ? a + times(a, series) : 1 - scaled(1 + excess, n), x);
}

// Logarithms.

// Of a positive, finite x, with 1 + excess between the square roots of 1/2 and 2.
template <class F>
KB_INLINE Exponential<F> decomposed(F x) {
    auto denormal = x < 0x1p-126f;
    Ints<F> bits = bits_of(denormal ? x * 0x1p23f : x), n = (bits - 0x3f3504f3) >> 23;
    return {bit_cast<F>(bits - (n << 23)) - 1, convert<float>(denormal ? n - 23 : n)};
}

// log(1 + x) - x
template <class F>
KB_INLINE F log_shortfall(F x) {
    F series = polynomial(x, 0.3333333f, -0.25000823f, 0.2000125f, -0.16623317f, 0.14201263f, -0.13160148f, 0.12764892f,
                          -0.07638549f);
    return times(x * x, times(x, series) - 0.5f);
}

template <class F>
KB_INLINE F with_ends_of_log(F x, F logarithm) {
    return x == 0 ? all<F>(-infinity) : x < 0 ? all<F>(not_a_number) : x < infinity ? logarithm : x;
}

template <class F>
KB_INLINE F log(F x) {
    auto [excess, n] = decomposed(x);
    return with_ends_of_log(x, log_shortfall(excess) + times(n, ln2_error) + excess + times(n, short_ln2));
}

template <class F>
KB_INLINE F log2(F x) {
    auto [excess, n] = decomposed(x);
    return with_ends_of_log(x, times(log_shortfall(excess), log2_e) + times(excess, 0.44269504f) + excess + n);
}

template <class F>
inline F log1p(F x) {
    F sum = 1 + x, logarithm = log(sum);
    return x == 0 ? x : magnitude(logarithm) < infinity ? logarithm + (x - (sum - 1)) / sum : logarithm;
}

template <class F>
KB_INLINE Doubles<F> precise_log2(F x) {
    auto [excess, n] = decomposed(x);
    Doubles<F> s = convert<double>(excess) / (convert<double>(excess) + 2), z = s * s;
    Doubles<F> series = 1 + z * (1. / 3 + z * (1. / 5 + z * (1. / 7 + z * (1. / 9 + z * (1. / 11 + z * (1. / 13))))));
    return convert<double>(n) + 2.8853900817779268 * s * series;
}

template <class F>
inline F log10(F x) {
    return with_ends_of_log(x, convert<float>(precise_log2(x) * 0.3010299956639812));
}

// x^y for x >= 0, but for the cases that are exactly 1.
template <class F>
KB_INLINE F positive_power(F x, F y) {
#ifdef KB_FAST_MATH
    return exp2(y * log2(x));
#else
    Doubles<F> exponent = precise_log2(x) * convert<double>(y);
    F rough = ((x > 0) & (x < infinity)) ? convert<float>(exponent) : with_ends_of_log(x, x) * y;
    F n = nearest_whole(at_most(at_least(rough, -152), 129));
    Doubles<F> r = (exponent - convert<double>(n)) * 0.6931471805599453;
    Doubles<F> tail = 1. / 24 + r * (1. / 120 + r * (1. / 720 + r * (1. / 5040 + r * (1. / 40320))));
    F power = convert<float>(1 + r * (1 + r * (1. / 2 + r * (1. / 6 + r * tail))));
    return scaled(magnitude(rough) < 152 ? power : 1 + (n - n), n);
#endif
}

template <class F>
inline F pow(F x, F y) {
    if (!any(y != 2)) return x * x;
    F a = magnitude(x), size = at_most(magnitude(y), 0x1p24f);
    F power = ((y == 0) | (a == 1)) ? all<F>(1) : y == 2 ? x * x : positive_power(a, y);
    if (!any(bits_of(x) < 0)) return power;
    Ints<F> whole = convert<int>(y == y ? size : F{});
    auto fractional = convert<float>(whole) != size;
    power = ((x < 0) & (x > -infinity) & fractional) ? all<F>(not_a_number) : power;
    return (((whole & 1) != 0) & (fractional == 0)) ? times_sign_of(power, x) : power;
}

// Trigonometry.

template <class F> struct Quadrant { F sine, cosine; Ints<F> number; };

template <class F>
KB_INLINE Quadrant<F> quadrant(F x) {
    F n = nearest_whole(times(x, 0.63661975f));
    Doubles<F> quarters = convert<double>(n);
    F r = convert<float>(convert<double>(x) - quarters * 1.5707963109016418 - quarters * 1.5893254773528196e-8);
    F z = r * r;
    F sine = r + times(r * z, polynomial(z, -0.16666654f, 0.008332098f, -0.00019506023f));
    return {x == 0 ? x : sine, polynomial(z, 1.0f, -0.5f, 0.041666646f, -0.0013887291f, 2.4428646e-05f), as_integer(n)};
}

// The C library reduces the rare angles that `quadrant` cannot.
template <class F, class Library>
KB_INLINE F with_large_angles(F x, F result, Library library) {
    auto large = magnitude(x) > 65536;
    return __builtin_expect(any(large), 0) ? large ? simd::each_lane(library, x) : result : result;
}

template <class F>
KB_INLINE F turned_sine(F x, int quarters) {
    auto [sine, cosine, number] = quadrant(x);
    number += quarters;
    return times_sign_of((number & 1) != 0 ? cosine : sine, bit_cast<F>(number << 30));
}

template <class F>
inline F sin(F x) {
    return with_large_angles(x, turned_sine(x, 0), [](float angle) { return __builtin_sinf(angle); });
}

template <class F>
inline F cos(F x) {
    return with_large_angles(x, turned_sine(x, 1), [](float angle) { return __builtin_cosf(angle); });
}

template <class F>
inline F tan(F x) {
    auto [sine, cosine, number] = quadrant(x);
    auto odd = (number & 1) != 0;
    return with_large_angles(x, (odd ? -cosine : sine) / (odd ? sine : cosine), [](float angle) { return __builtin_tanf(angle); });
}

template <class F>
inline F atan2(F y, F x) {
    F a = magnitude(x), b = magnitude(y);
    auto steep = b > a;
    F t = a == b ? (a == 0 ? a : all<F>(1)) : (steep ? a : b) / (steep ? b : a), z = t * t;
    F angle = t + times(t * z, polynomial(z, -0.33333302f, 0.1999863f, -0.14265151f, 0.109571025f, -0.08418121f,
                                          0.058212325f, -0.03143414f, 0.011053138f, -0.0018247393f));
    angle = steep ? pi / 2 - (angle - pi_error / 2) : angle;
    return times_sign_of(bits_of(x) < 0 ? pi - (angle - pi_error) : angle, y);
}

template <class F> KB_INLINE F atan(F x) { return atan2(x, all<F>(1)); }

// asin(a) for a up to 1/2, and above that acos(a) / 2.
template <class F>
KB_INLINE F folded_asin(F a) {
    F z = a > 0.5f ? (1 - a) * 0.5f : a * a, root = a > 0.5f ? simd::sqrt(z) : a;
    return root + times(root * z, polynomial(z, 0.16666754f, 0.07495252f, 0.04547604f, 0.024152093f, 0.042211797f));
}

template <class F>
inline F asin(F x) {
    F a = magnitude(x), folded = folded_asin(a);
    return times_sign_of(a > 0.5f ? pi / 2 - (folded + folded - pi_error / 2) : folded, x);
}

template <class F>
inline F acos(F x) {
    F folded = folded_asin(magnitude(x)), twice = folded + folded;
    return x > 0.5f ? twice : x < -0.5f ? pi - (twice - pi_error) : pi / 2 - (times_sign_of(folded, x) - pi_error / 2);
}

} }  // namespace kb::math
