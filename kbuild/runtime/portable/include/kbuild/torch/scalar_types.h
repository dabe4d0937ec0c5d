// torch's own `ScalarType` and the number types behind it.
#pragma once

// torch's complex numbers include Thrust's, which take nvcc longer than all the other headers together. The build sets
// this macro if the source mentions neither kind, and torch's header then converts to a type that is only declared.
#if defined(__CUDACC__) && defined(C10_WITHOUT_THRUST)
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <complex>

namespace kb_without_thrust {
template <class T>
struct complex;
template <class T>
complex<T> polar(const T& magnitude, const T& angle);
}  // namespace kb_without_thrust

#define KB_IS_HIDING_THRUST
#define thrust kb_without_thrust
#include <torch/headeronly/util/complex.h>
#undef thrust
#undef KB_IS_HIDING_THRUST

#if !__has_include(<torch/headeronly/util/complex_utils.h>)  // an older torch keeps `is_complex` apart
#define C10_INTERNAL_INCLUDE_COMPLEX_REMAINING_H
#include <c10/util/complex_utils.h>
#undef C10_INTERNAL_INCLUDE_COMPLEX_REMAINING_H
#endif
#else
#include <c10/util/complex.h>
#endif

#include <torch/headeronly/core/ScalarType.h>
