// The `AT_DISPATCH` macros, over the header-only ones.
#pragma once

#include <kbuild/torch/types.h>
#include <torch/headeronly/core/Dispatch_v2.h>

#define AT_PRIVATE_CASE_TYPE_USING_HINT THO_PRIVATE_CASE_TYPE_USING_HINT
#define AT_DISPATCH_CASE THO_DISPATCH_CASE
#define AT_DISPATCH_SWITCH(type, name, ...) \
    THO_DISPATCH_SWITCH_TMPL(THO_EMPTY, TORCH_CHECK_NOT_IMPLEMENTED, type, name, __VA_ARGS__)
#define AT_DISPATCH_V2(type, name, body, ...) \
    THO_DISPATCH_V2_TMPL(AT_DISPATCH_SWITCH, AT_DISPATCH_CASE, type, name, AT_WRAP(body), __VA_ARGS__)

#define KB_CASE(name, ...) AT_DISPATCH_CASE(::c10::ScalarType::name, __VA_ARGS__)
#define AT_DISPATCH_CASE_FLOATING_TYPES(...) KB_CASE(Double, __VA_ARGS__) KB_CASE(Float, __VA_ARGS__)
#define AT_DISPATCH_CASE_REDUCED_FLOATING_TYPES(...) KB_CASE(Half, __VA_ARGS__) KB_CASE(BFloat16, __VA_ARGS__)
#define AT_DISPATCH_CASE_COMPLEX_TYPES(...) KB_CASE(ComplexDouble, __VA_ARGS__) KB_CASE(ComplexFloat, __VA_ARGS__)
#define AT_DISPATCH_CASE_INTEGRAL_TYPES(...) \
    KB_CASE(Byte, __VA_ARGS__)               \
    KB_CASE(Char, __VA_ARGS__) KB_CASE(Int, __VA_ARGS__) KB_CASE(Long, __VA_ARGS__) KB_CASE(Short, __VA_ARGS__)
#define AT_DISPATCH_CASE_FLOATING_TYPES_AND_HALF(...) \
    AT_DISPATCH_CASE_FLOATING_TYPES(__VA_ARGS__) KB_CASE(Half, __VA_ARGS__)
#define AT_DISPATCH_CASE_FLOATING_AND_COMPLEX_TYPES(...) \
    AT_DISPATCH_CASE_FLOATING_TYPES(__VA_ARGS__) AT_DISPATCH_CASE_COMPLEX_TYPES(__VA_ARGS__)
#define AT_DISPATCH_CASE_ALL_TYPES(...) \
    AT_DISPATCH_CASE_INTEGRAL_TYPES(__VA_ARGS__) AT_DISPATCH_CASE_FLOATING_TYPES(__VA_ARGS__)
#define AT_DISPATCH_CASE_ALL_TYPES_AND_COMPLEX(...) \
    AT_DISPATCH_CASE_ALL_TYPES(__VA_ARGS__) AT_DISPATCH_CASE_COMPLEX_TYPES(__VA_ARGS__)
#define AT_DISPATCH_CASE_INDEX_TYPES(...)                                         \
    AT_PRIVATE_CASE_TYPE_USING_HINT(::c10::ScalarType::Int, index_t, __VA_ARGS__) \
    AT_PRIVATE_CASE_TYPE_USING_HINT(::c10::ScalarType::Long, index_t, __VA_ARGS__)

// For each of those sets, this has AT_DISPATCH_set, and the forms that end in _AND, _AND2 and so on.
#include <kbuild/generated/dispatch_macros.h>
