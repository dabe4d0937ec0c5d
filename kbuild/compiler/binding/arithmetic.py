"""Python's arithmetic in IR, on bools, 64-bit integers and doubles. What would raise in Python fails the call.

Integers are int64 until they meet a uint64. From there on they are `WIDE`, which holds either.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from kbuild.compiler.binding.wide_integers import WIDE, WideIntegers
from kbuild.compiler.ir import numbers, ops
from kbuild.compiler.ir.builder import Builder, Operand
from kbuild.compiler.ir.evaluator import Evaluator
from kbuild.compiler.ir.nodes import OpKind, Region, Value, constant
from kbuild.compiler.ir.types import BOOL, DOUBLE, INT64, UINT64, Scalar, Type
from kbuild.compiler.targets.host.printer import as_message
from kbuild.diagnostics import Span, error

_INT64_END = 2.0**63


class Place(NamedTuple):
    """The part of the manifest that is being computed."""

    text: str
    span: Span

    @property
    def quoted(self) -> str:
        """The text in backquotes, escaped for a `require`'s message."""
        return f"`{as_message(self.text)}`"


class Arithmetic:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.evaluator = Evaluator()
        self.wide = WideIntegers(builder)

    def require(self, condition: Value, span: Span, message: str, *shown: Value) -> None:
        """Fail the call unless `condition` holds; or fail the build, if every call would."""
        builder = self.builder
        known = self.evaluator.evaluate(condition)
        if known:
            return
        values = [self.evaluator.evaluate(value) for value in shown]
        if known is not None and builder.region is builder.function.body:
            raise error(message.format(*("?" if number is None else number for number in values), shape="?"), span)
        builder.op(ops.REQUIRE, condition, *shown, attribute=message)

    def truth(self, value: Value) -> Value:
        if value.type is WIDE:
            return self.builder.not_(self.wide.is_zero(value))
        return value if value.type is BOOL else self.builder.ne(value, 0)

    def widened(self, value: Value) -> Value:
        """A scalar, converted to a type that arithmetic is done in."""
        assert isinstance(value.type, Scalar)
        if value.type is UINT64:
            return self.wide.of(value)
        return self.builder.cast(value, BOOL if value.type is BOOL else DOUBLE if value.type.is_float else INT64)

    def cast(self, value: Value, type: Type) -> Value:
        """A value converted as in C++, so an integer that does not fit wraps."""
        if type is WIDE:
            return self.wide.of(value)
        if value.type is WIDE:
            assert isinstance(type, Scalar)
            if type is BOOL:
                value = self.truth(value)
            elif type.is_float:
                value = self.wide.to_double(value)
            else:
                value = self.wide.low_bits(value)
        return self.builder.cast(value, type)

    def promoted(self, *values: Value, at_least: Type = INT64) -> list[Value]:
        type = max(at_least, *(value.type for value in values), key=(BOOL, INT64, WIDE, DOUBLE).index)
        return [self.cast(value, type) for value in values]

    def compare(self, kind: OpKind, left: Value, right: Value) -> Value:
        left, right = self.promoted(left, right)
        if left.type is WIDE:
            left, right = self.wide.order(left, right), constant(INT64, 0)
        return self.builder.value(kind, left, right)

    def extreme(self, name: str, left: Value, right: Value) -> Value:
        """The smaller or the larger of two numbers; `name` is "min" or "max"."""
        left, right = self.promoted(left, right)
        if left.type is not WIDE:
            return self.builder.value(ops.BUILT_INS[name], left, right)
        is_left = self.compare(ops.LT if name == "min" else ops.GT, left, right)
        pairs = zip(self.builder.members(left), self.builder.members(right), strict=True)
        return self.builder.make(WIDE, [self.builder.select(is_left, *pair) for pair in pairs])

    def fitted(self, value: Value, type: Scalar, span: Span, subject: str) -> Value:
        """An integer as one of that type, which it must fit."""
        misfit = f"and does not fit {type}"
        message = f"{subject} is {{}} {misfit}"
        allowed = numbers.integer_range(type)
        (value,) = self.promoted(value)
        if value.type is WIDE:
            magnitude = self.builder.extract(value, 1)
            high_enough = self.compare(ops.GE, value, constant(INT64, allowed[0]))
            low_enough = self.compare(ops.LE, value, self.wide.of(constant(UINT64, allowed[-1])))
            self.require(high_enough, span, f"{subject} is -{{}} {misfit}", magnitude)
            self.require(low_enough, span, message, magnitude)
        elif type is not INT64:
            self.require(self.between(value, allowed[0], min(allowed[-1], 2**63 - 1)), span, message, value)
        return self.cast(value, type)

    def choose(self, condition: Value, if_true: Callable[[], Value], if_false: Callable[[], Value]) -> Value:
        """A conditional expression, which computes only the side that is chosen."""
        builder = self.builder
        arms, results = (Region(), Region()), []
        for arm, compute in zip(arms, (if_true, if_false), strict=True):
            with builder.inside(arm):
                results.append(compute())
        for index, arm in enumerate(arms):
            with builder.inside(arm):
                builder.op(ops.YIELD, *self.promoted(results[index], at_least=results[1 - index].type))
        return builder.if_(condition, *arms)[0]

    def between(self, value: Value, lowest: Operand, highest: Operand) -> Value:
        builder = self.builder
        return builder.and_(builder.arithmetic(ops.GE, value, lowest), builder.arithmetic(ops.LE, value, highest))

    def _require_fit(self, fits: Value, place: Place) -> None:
        self.require(fits, place.span, f"{place.quoted} does not fit 64 bits")

    def _fitting(self, result: Value, fits: Value, place: Place) -> Value:
        self._require_fit(fits, place)
        return result

    def add(self, left: Value, right: Value, place: Place) -> Value:
        left, right = self.promoted(left, right)
        if left.type is WIDE:
            return self._fitting(*self.wide.add(left, right), place)
        total = self.builder.add(left, right)
        if total.type is INT64:
            self._require_fit(self.builder.eq(self.builder.lt(total, left), self.builder.lt(right, 0)), place)
        return total

    def subtract(self, left: Value, right: Value, place: Place) -> Value:
        left, right = self.promoted(left, right)
        if left.type is WIDE:
            return self.add(left, self.wide.negate(right), place)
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
        left, right = self.promoted(left, right)
        if left.type is WIDE:
            return self._fitting(*self.wide.multiply(left, right), place)
        product = builder.mul(left, right)
        if product.type is INT64:
            # A product that wrapped is at least 2^64 from the true one, which no rounding can hide.
            drift = builder.sub(builder.mul(*self.promoted(left, right, at_least=DOUBLE)), product)
            close = builder.lt(builder.value(ops.ABS, drift), _INT64_END)
            self._require_fit(close, place)
        return product

    def _require_divisor(self, divisor: Value, place: Place) -> None:
        self.require(self.truth(divisor), place.span, f"division by zero in {place.quoted}")

    def divide(self, left: Value, right: Value, place: Place) -> Value:
        self._require_divisor(right, place)
        return self.builder.div(*self.promoted(left, right, at_least=DOUBLE))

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
        left, right = self.promoted(left, right)
        if left.type is WIDE:
            self._require_divisor(right, place)
            return self.wide.divide(left, right)[0]
        remainder, rounded_up = self._truncated_remainder(left, right, place)
        if left.type is DOUBLE:
            return builder.sub(builder.value(ops.RINT, builder.div(builder.sub(left, remainder), right)), rounded_up)
        self._require_fit(builder.or_(builder.ne(left, -(2**63)), builder.ne(right, -1)), place)
        return builder.sub(builder.div(left, right), rounded_up)

    def modulo(self, left: Value, right: Value, place: Place) -> Value:
        left, right = self.promoted(left, right)
        if left.type is WIDE:
            self._require_divisor(right, place)
            return self.wide.divide(left, right)[1]
        remainder, rounded_up = self._truncated_remainder(left, right, place)
        return self.builder.select(rounded_up, self.builder.add(remainder, right), remainder)

    def ceildiv(self, left: Value, right: Value, place: Place) -> Value:
        self._require_divisor(right, place)
        left, right = self.promoted(left, right)
        if left.type is WIDE:
            return self.wide.negate(self.wide.divide(self.wide.negate(left), right)[0])
        return self.builder.ceildiv(left, right)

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
                builder.not_(builder.lt(self.cast(base, DOUBLE), 0)),
                place.span,
                f"{place.quoted} is not a real number",
            )
        return builder.value(ops.POW, *self.promoted(base, exponent, at_least=DOUBLE))

    def to_integer(self, value: Value, place: Place) -> Value:
        if value.type is DOUBLE:
            fits = self.builder.and_(
                self.builder.arithmetic(ops.GE, value, -_INT64_END), self.builder.lt(value, _INT64_END)
            )
            self.require(fits, place.span, f"{place.quoted} has no 64-bit integer for {{}}", value)
        return value if value.type is WIDE else self.builder.cast(value, INT64)
