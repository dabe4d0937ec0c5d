"""Integers as a sign and 64 bits of magnitude, for the expressions that an unsigned 64-bit number takes part in."""

from __future__ import annotations

from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Value, constant
from kbuild.compiler.ir.types import BOOL, DOUBLE, INT64, UINT64, Field, Struct

WIDE = Struct("integer", (Field("negative", BOOL), Field("magnitude", UINT64)))  # zero is never negative

_ZERO, _ONE, _LARGEST = (constant(UINT64, number) for number in (0, 1, 2**64 - 1))


class WideIntegers:
    """Builds arithmetic on wide integers. An operation that may overflow also returns whether its result fits."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def _make(self, negative: Value, magnitude: Value) -> Value:
        return self.builder.make(WIDE, [self.builder.and_(negative, self.builder.ne(magnitude, _ZERO)), magnitude])

    def _negated_if(self, negative: Value, number: Value) -> Value:
        return self.builder.select(negative, self.builder.sub(constant(UINT64, 0), number), number)

    def of(self, value: Value) -> Value:
        if value.type is WIDE:
            return value
        negative = self.builder.lt(value, 0) if value.type is INT64 else constant(BOOL, False)
        return self.builder.make(WIDE, [negative, self._negated_if(negative, self.builder.cast(value, UINT64))])

    def low_bits(self, value: Value) -> Value:
        return self._negated_if(*self.builder.members(value))

    def to_double(self, value: Value) -> Value:
        negative, magnitude = self.builder.members(value)
        real = self.builder.cast(magnitude, DOUBLE)
        return self.builder.select(negative, self.builder.sub(0, real), real)

    def is_zero(self, value: Value) -> Value:
        return self.builder.eq(self.builder.extract(value, 1), _ZERO)

    def order(self, left: Value, right: Value) -> Value:
        """An int64 with the sign of `left - right`."""
        builder = self.builder
        (left_negative, one), (right_negative, other) = builder.members(left), builder.members(right)
        signs_differ = builder.ne(left_negative, right_negative)
        above = builder.cast(builder.or_(signs_differ, builder.lt(other, one)), INT64)
        below = builder.cast(builder.and_(builder.not_(signs_differ), builder.lt(one, other)), INT64)
        return builder.select(left_negative, builder.sub(below, above), builder.sub(above, below))

    def negate(self, value: Value) -> Value:
        negative, magnitude = self.builder.members(value)
        return self._make(self.builder.not_(negative), magnitude)

    def add(self, left: Value, right: Value) -> tuple[Value, Value]:
        builder = self.builder
        (left_negative, one), (right_negative, other) = builder.members(left), builder.members(right)
        signs_differ, right_is_larger = builder.ne(left_negative, right_negative), builder.lt(one, other)
        total, gap = builder.add(one, other), self._negated_if(right_is_larger, builder.sub(one, other))
        negative = builder.select(right_is_larger, right_negative, left_negative)
        fits = builder.or_(signs_differ, builder.not_(builder.lt(total, one)))
        return self._make(negative, builder.select(signs_differ, gap, total)), fits

    def multiply(self, left: Value, right: Value) -> tuple[Value, Value]:
        builder = self.builder
        (left_negative, one), (right_negative, other) = builder.members(left), builder.members(right)
        most = builder.div(_LARGEST, builder.select(builder.eq(other, _ZERO), _ONE, other))
        fits = builder.not_(builder.lt(most, one))
        return self._make(builder.ne(left_negative, right_negative), builder.mul(one, other)), fits

    def divide(self, left: Value, right: Value) -> tuple[Value, Value]:
        """Python's quotient and remainder. The divisor is not zero."""
        builder = self.builder
        (left_negative, one), (right_negative, other) = builder.members(left), builder.members(right)
        negative, remainder = builder.ne(left_negative, right_negative), builder.mod(one, other)
        rounds_down = builder.and_(negative, builder.ne(remainder, _ZERO))
        quotient = builder.add(builder.div(one, other), builder.cast(rounds_down, UINT64))
        remainder = builder.select(rounds_down, builder.sub(other, remainder), remainder)
        return self._make(negative, quotient), self._make(right_negative, remainder)
