"""Python's arithmetic in IR, on bools, 64-bit integers and doubles. What Python would refuse fails the call."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from kbuild.compiler.emit.host import as_message
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.builder import Builder, Operand
from kbuild.compiler.ir.evaluator import Evaluator
from kbuild.compiler.ir.nodes import Region, Value, constant
from kbuild.compiler.ir.types import BOOL, DOUBLE, INT64, Scalar
from kbuild.diagnostics import Span, error

_INT64_END = 2.0**63


class Place(NamedTuple):
    """The part of the manifest that is being computed."""

    text: str
    span: Span

    @property
    def quoted(self) -> str:
        """For a `require`'s message."""
        return f"`{as_message(self.text)}`"


class Arithmetic:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.evaluator = Evaluator()

    def require(self, condition: Value, span: Span, message: str, *shown: Value) -> None:
        """Fail the call unless `condition` holds; or fail the build, if every call would."""
        builder = self.builder
        known = self.evaluator.evaluate(condition)
        if known:
            return
        numbers = [self.evaluator.evaluate(value) for value in shown]
        if known is not None and builder.region is builder.function.body:
            raise error(message.format(*("?" if number is None else number for number in numbers), shape="?"), span)
        builder.op(ops.REQUIRE, condition, *shown, attribute=message)

    def truth(self, value: Value) -> Value:
        return value if value.type is BOOL else self.builder.ne(value, 0)

    def alike(self, *values: Value, at_least: Scalar = INT64) -> list[Value]:
        type = reduce(types.promote, [value.type for value in values if isinstance(value.type, Scalar)], at_least)
        return [self.builder.cast(value, type) for value in values]

    def choose(self, condition: Value, if_true: Callable[[], Value], if_false: Callable[[], Value]) -> Value:
        """Computes only the side that is chosen."""
        builder = self.builder
        arms, results = (Region(), Region()), []
        for arm, compute in zip(arms, (if_true, if_false), strict=True):
            with builder.inside(arm):
                results.append(compute())
        for index, arm in enumerate(arms):
            with builder.inside(arm):
                other = results[1 - index].type
                assert isinstance(other, Scalar)
                builder.op(ops.YIELD, *self.alike(results[index], at_least=other))
        return builder.if_(condition, *arms)[0]

    def between(self, value: Value, lowest: Operand, highest: Operand) -> Value:
        builder = self.builder
        return builder.and_(builder.arithmetic(ops.GE, value, lowest), builder.arithmetic(ops.LE, value, highest))

    def _require_fit(self, fits: Value, place: Place) -> None:
        self.require(fits, place.span, f"{place.quoted} does not fit 64 bits")

    def add(self, left: Value, right: Value, place: Place) -> Value:
        left, right = self.alike(left, right)
        total = self.builder.add(left, right)
        if total.type is INT64:
            self._require_fit(self.builder.eq(self.builder.lt(total, left), self.builder.lt(right, 0)), place)
        return total

    def subtract(self, left: Value, right: Value, place: Place) -> Value:
        left, right = self.alike(left, right)
        difference = self.builder.sub(left, right)
        if difference.type is INT64:
            self._require_fit(self.builder.eq(self.builder.lt(left, difference), self.builder.lt(right, 0)), place)
        return difference

    def negate(self, value: Value, place: Place) -> Value:
        if value.type is DOUBLE:
            return self.builder.value(ops.NEG, value)
        return self.subtract(constant(INT64, 0), value, place)

    def multiply(self, left: Value, right: Value, place: Place) -> Value:
        builder = self.builder
        product = builder.mul(*self.alike(left, right))
        if product.type is INT64:
            # A product that wrapped is at least 2^64 from the true one, which no rounding can hide.
            drift = builder.sub(builder.mul(*self.alike(left, right, at_least=DOUBLE)), product)
            close = builder.lt(builder.value(ops.ABS, drift), _INT64_END)
            self._require_fit(close, place)
        return product

    def _require_divisor(self, divisor: Value, place: Place) -> None:
        self.require(self.truth(divisor), place.span, f"division by zero in {place.quoted}")

    def divide(self, left: Value, right: Value, place: Place) -> Value:
        self._require_divisor(right, place)
        return self.builder.div(*self.alike(left, right, at_least=DOUBLE))

    def _truncated_remainder(self, left: Value, right: Value, place: Place) -> tuple[Value, Value]:
        """C's remainder, and whether C's quotient is one more than Python's."""
        builder = self.builder
        self._require_divisor(right, place)
        remainder = builder.mod(left, right)
        return remainder, builder.and_(
            builder.ne(remainder, 0), builder.ne(builder.lt(remainder, 0), builder.lt(right, 0))
        )

    def floor_divide(self, left: Value, right: Value, place: Place) -> Value:
        builder = self.builder
        left, right = self.alike(left, right)
        remainder, rounded_up = self._truncated_remainder(left, right, place)
        if left.type is DOUBLE:
            return builder.sub(builder.value(ops.RINT, builder.div(builder.sub(left, remainder), right)), rounded_up)
        self._require_fit(builder.or_(builder.ne(left, -(2**63)), builder.ne(right, -1)), place)
        return builder.sub(builder.div(left, right), rounded_up)

    def modulo(self, left: Value, right: Value, place: Place) -> Value:
        left, right = self.alike(left, right)
        remainder, rounded_up = self._truncated_remainder(left, right, place)
        return self.builder.select(rounded_up, self.builder.add(remainder, right), remainder)

    def ceildiv(self, left: Value, right: Value, place: Place) -> Value:
        self._require_divisor(right, place)
        return self.builder.ceildiv(*self.alike(left, right))

    def power(self, base: Value, exponent: Value, place: Place) -> Value:
        builder = self.builder
        known = self.evaluator.evaluate(exponent)
        if known is None:
            raise error(f"the exponent in `{place.text}` must be a constant", place.span)
        if base.type is not DOUBLE and isinstance(known, int) and known >= 0:
            result: Value = constant(INT64, 1)
            for bit in f"{known:b}":
                result = self.multiply(result, result, place)
                result = self.multiply(result, base, place) if bit == "1" else result
            return result
        if known < 0:
            self._require_divisor(base, place)
        if known % 1:
            self.require(
                builder.not_(builder.lt(builder.cast(base, DOUBLE), 0)),
                place.span,
                f"{place.quoted} is not a real number",
            )
        return builder.value(ops.POW, *self.alike(base, exponent, at_least=DOUBLE))

    def to_integer(self, value: Value, place: Place) -> Value:
        if value.type is DOUBLE:
            fits = self.builder.and_(
                self.builder.arithmetic(ops.GE, value, -_INT64_END), self.builder.lt(value, _INT64_END)
            )
            self.require(fits, place.span, f"{place.quoted} has no 64-bit integer for {{}}", value)
        return self.builder.cast(value, INT64)
