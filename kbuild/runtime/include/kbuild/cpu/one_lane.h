// A scalar as a vector of one lane, so that cpu/math.h is written once for both. cpu/simd.h has the real vectors.
#pragma once

#include <kbuild/common/scalar.h>

// The unnamed namespace keeps the linker from mixing up code that was compiled for different processors.
namespace kb::simd { namespace {

template <class T> KB_INLINE T convert(int x) { return T(x); }
template <class T> KB_INLINE T convert(float x) { return T(x); }
template <class T> KB_INLINE T convert(double x) { return T(x); }
template <class Function> KB_INLINE float each_lane(Function function, float x) { return function(x); }

KB_INLINE bool any(int condition) { return condition; }
KB_INLINE float lesser(float a, float b) { return a < b ? a : b; }
KB_INLINE float greater(float a, float b) { return a > b ? a : b; }
KB_INLINE float sqrt(float x) { return __builtin_sqrtf(x); }

} }  // namespace kb::simd
