"""Scalar arithmetic as kernels do it, on Python numbers. The runtime's common/scalar.h does the same in C++."""

from __future__ import annotations

import math
import struct

from kbuild.compiler.ir.types import BFLOAT16, BOOL, FLOAT, FLOAT_E4M3, FLOAT_E5M2, HALF, INT, UINT, Scalar

Number = bool | int | float

_FLOAT_FORMATS = {16: "<e", 32: "<f", 64: "<d"}
_NAN_OF_8_BITS = 0x7F

SHORT_SUM = 128  # floats that can be added in sequence with no need to make up for rounding


def integer_range(type: Scalar) -> range:
    lowest = -(1 << type.bits - 1) if type.kind == "int" else 0
    return range(lowest, lowest + (1 << type.bits))


def convert(number: Number, type: Scalar) -> Number:
    """A number as that type: integers wrap, and floats round to nearest.

    Floats saturate into 32 or 64 integer bits, with NaN as 0.
    """
    if type is BOOL:
        return bool(number)
    if type.is_float:
        return from_bits(to_bits(float(number), type), type)
    if isinstance(number, float):
        wide = integer_range(type if type.bits >= 32 else INT if type.kind == "int" else UINT)
        number = 0 if math.isnan(number) else int(min(max(number, wide.start), wide.stop - 1))
    lowest = integer_range(type).start
    return (number - lowest) % (1 << type.bits) + lowest


def to_bits(number: Number, type: Scalar) -> int:
    if not type.is_float:
        return int(number) % (1 << type.bits)
    if type.bits == 8:
        return _nearest_of_8_bits(number, type)
    format = _FLOAT_FORMATS[32 if type is BFLOAT16 else type.bits]
    try:
        packed = struct.pack(format, number)
    except OverflowError:
        packed = struct.pack(format, math.copysign(math.inf, number))
    bits = int.from_bytes(packed, "little")
    if type is BFLOAT16:
        return 0x7FC0 if math.isnan(number) else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return bits


def _nearest_of_8_bits(number: Number, type: Scalar) -> int:
    """Ties go to the even one. E4M3 has no infinity, so it saturates."""
    sign, magnitude = 0x80 if math.copysign(1, number) < 0 else 0, abs(convert(number, FLOAT))
    if math.isnan(number):
        return sign | _NAN_OF_8_BITS
    # To round by, infinity counts as the next power of two.
    steps = [min(from_bits(bits, type), 65536) for bits in range(0x7F if type is FLOAT_E4M3 else 0x7D)]
    magnitude = min(magnitude, steps[-1])
    return sign | min(range(len(steps)), key=lambda bits: (abs(steps[bits] - magnitude), bits % 2))


def from_bits(bits: int, type: Scalar) -> Number:
    if not type.is_float:
        return convert(bits, type)
    if type is FLOAT_E5M2:
        return from_bits(bits << 8, HALF)
    if type is FLOAT_E4M3:
        is_nan = bits & 0x7F == _NAN_OF_8_BITS
        return math.nan if is_nan else from_bits((bits & 0x80) << 8 | (bits & 0x7F) << 7, HALF) * 256
    width = 32 if type is BFLOAT16 else type.bits
    (number,) = struct.unpack(_FLOAT_FORMATS[width], (bits << width - type.bits).to_bytes(width // 8, "little"))
    return float(number)


def divide(left: Number, right: Number) -> Number:
    """The quotient. Integers round towards zero, and raise ZeroDivisionError; floats follow IEEE."""
    if isinstance(left, float):
        return left / right if right else left * math.copysign(math.inf, right)
    quotient = abs(left) // abs(right)
    return quotient if (left < 0) == (right < 0) else -quotient


def remainder(left: Number, right: Number) -> Number:
    """The remainder, which has the sign of `left`."""
    return math.fmod(left, right) if isinstance(left, float) else left - divide(left, right) * right


def shift_left(number: int, count: int) -> int:
    return number << min(count, 64)


def minimum(left: Number, right: Number) -> Number:
    """The smaller number. It ignores one NaN, as CUDA does."""
    return right if right < left or left != left else left


def maximum(left: Number, right: Number) -> Number:
    return right if right > left or left != left else left


def clamp(number: Number, low: Number, high: Number) -> Number:
    return minimum(maximum(number, low), high)
