"""The least and the greatest value that each integer of a function may have, in a launch within `MAX_THREADS`."""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

from kbuild.compiler.indices.affine import WORDS
from kbuild.compiler.indices.launch import MAX_THREADS, times_block_size
from kbuild.compiler.ir import numbers, ops
from kbuild.compiler.ir.control import is_stepped
from kbuild.compiler.ir.nodes import Constant, Function, Op, Value
from kbuild.compiler.ir.types import Scalar, Type

MAX_BLOCK = 1024


class Range(NamedTuple):
    low: int
    high: int  # which it may reach

    @staticmethod
    def of_type(type: Scalar) -> Range:
        values = numbers.integer_range(type)
        return Range(values.start, values.stop - 1)

    def fits(self, type: Scalar) -> bool:
        whole = Range.of_type(type)
        return whole.low <= self.low and self.high <= whole.high


_LAUNCH = {
    ops.THREAD_INDEX: Range(0, MAX_BLOCK - 1),
    ops.BLOCK_SIZE: Range(1, MAX_BLOCK),
    ops.BLOCK_INDEX: Range(0, MAX_THREADS - 1),
    ops.GRID_SIZE: Range(1, MAX_THREADS),
    ops.GLOBAL_INDEX: Range(0, MAX_THREADS - 1),
}
# Each of these is monotonic in either operand while the other stays fixed, so its extremes lie at the corners.
_MONOTONIC = (ops.ADD, ops.SUB, ops.MUL, ops.NEG, ops.MIN, ops.MAX, ops.CLAMP, ops.CAST)


def is_integer(type: Type) -> bool:
    return isinstance(type, Scalar) and type.is_integer


class Ranges:
    def __init__(self, function: Function, assumed: dict[Value, Range] | None = None) -> None:
        self._known = dict(assumed or {})
        for op in function.body.walk():
            if op.kind is ops.FOR:
                self._add_counter(op)
            elif len(op.results) == 1 and isinstance(type := op.result.type, Scalar) and type.is_integer:
                found = self._before_wrapping(op)
                if found and found.fits(type):
                    self._known.setdefault(op.result, found)

    def of(self, value: Value) -> Range:
        if isinstance(value, Constant):
            return Range(int(value.number), int(value.number))
        assert isinstance(value.type, Scalar)
        return self._known.get(value) or Range.of_type(value.type)

    def _add_counter(self, loop: Op) -> None:
        start, stop, step = map(self.of, loop.operands[:3])
        if not is_stepped(loop) and step.low > 0:
            self._known[loop.regions[0].arguments[0]] = Range(start.low, max(start.low, stop.high - 1))

    def _before_wrapping(self, op: Op) -> Range | None:
        kind = op.kind
        if kind in _LAUNCH:
            return _LAUNCH[kind]
        if kind is ops.SELECT:
            return _around([bound for side in op.operands[1:] for bound in self.of(side)])
        if not op.operands or not all(is_integer(operand.type) for operand in op.operands):
            return None
        if times_block_size(op.result) and op.result.type in WORDS:
            return Range(0, MAX_THREADS)
        operands = [self.of(operand) for operand in op.operands]
        is_short_shift = kind in (ops.SHL, ops.SHR) and operands[1].low >= 0 and operands[1].high < 32
        if kind is ops.SUB and _is_multiple_below(*op.operands):  # another way to write the remainder
            return _around([0, *operands[0]])
        if kind in _MONOTONIC or is_short_shift:
            assert kind.fold
            return _around([int(kind.fold(*corner)) for corner in product(*operands)])
        if kind is ops.AND and (masks := [each.high for each in operands if each.low >= 0]):
            return Range(0, min(masks))
        if kind in (ops.DIV, ops.MOD) and operands[1].low >= 0:
            return _divided(op, *operands)
        return None


def _around(values: list[int]) -> Range:
    return Range(min(values), max(values))


def _is_multiple_below(whole: Value, multiple: Value) -> bool:
    """Whether the second is `whole / n * n`."""
    factors = multiple.op.operands if multiple.op and multiple.op.kind is ops.MUL else ()
    pairs = zip(factors, factors[::-1], strict=True)
    return any(each.op and each.op.kind is ops.DIV and each.op.operands == (whole, n) for each, n in pairs)


def _divided(op: Op, dividend: Range, divisor: Range) -> Range:
    """The divisor is not negative."""
    if op.kind is ops.DIV:
        bounds = [int(numbers.divide(bound, max(divisor.low, 1))) for bound in dividend]
    else:
        largest = max(divisor.high - 1, 0)
        bounds = [int(numbers.clamp(bound, -largest, largest)) for bound in dividend]
    # A division by zero sets every bit. In an unsigned type -1 does not fit, so nothing is then known.
    return _around([*bounds, 0, 0 if divisor.low else -1])
