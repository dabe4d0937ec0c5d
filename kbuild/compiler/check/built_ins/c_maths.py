"""Tells `__intrinsic_asm` that is plain C maths, and so means the same to nvcc and to the CPU's compiler."""

from __future__ import annotations

import re

from kbuild.compiler.ir.types import Scalar, Type, is_small_float

_FUNCTIONS = """
    acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 exp10 expm1 fabs fdim floor fma
    fmax fmin fmod hypot ilogb j0 j1 jn ldexp lgamma llrint llround log log10 log1p log2 logb lrint lround nearbyint
    nextafter pow remainder rint round scalbn sin sinh sqrt tan tanh tgamma trunc y0 y1 yn
"""
_OTHER_WORDS = "isfinite isinf isnan signbit INFINITY NAN M_PI M_E M_LN2 M_LN10 M_SQRT2 M_SQRT1_2 float double int bool"
_WORDS = {name + suffix for name in _FUNCTIONS.split() for suffix in ("", "f")} | set(_OTHER_WORDS.split())
_CONSTANTS = {
    "FLT_MAX": "float.maxValue",
    "DBL_MAX": "double.maxValue",
    "INT_MAX": "int.maxValue",
    "INT_MIN": "int.minValue",
    "UINT_MAX": "uint.maxValue",
    "M_PI": "float.getPi()",
}
_TOKEN = re.compile(r"\$[TS]?\d+|\.?\d[\w.]*|(\w+)|[-+*/<>=!?:,()\s]|&&|\|\||(.)", re.DOTALL)
_HEADER = re.compile(r"\s*#\s*include\s*<(math\.h|cmath)>\s*")


def is_plain(template: str, types: list[Type]) -> bool:
    """Whether it is an expression of <math.h>'s functions, over types that C has."""
    has_c_types = all(isinstance(type, Scalar) and not is_small_float(type) for type in types)
    tokens = _TOKEN.findall(template)
    return has_c_types and bool(tokens) and all(not other and (not word or word in _WORDS) for word, other in tokens)


def is_header(prelude: str) -> bool:
    return bool(_HEADER.fullmatch(prelude))


def advice_for(name: str) -> str | None:
    """What to write for a name of C's that Slang lacks."""
    if name in _CONSTANTS:
        return f"write `{_CONSTANTS[name]}`"
    if name in _FUNCTIONS.split():
        return f'a function of your own can call C\'s, with `__intrinsic_asm "{name}";` as its body'
    return None
