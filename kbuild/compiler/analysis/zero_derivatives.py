"""The derivatives that are exactly zero along some paths. There, an infinite partial must not make them NaN."""

from __future__ import annotations

from collections.abc import Iterator
from math import isfinite

from kbuild.compiler.analysis.pointers import origin_of
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import handovers
from kbuild.compiler.ir.nodes import Constant, Function, Op, Value, zero
from kbuild.compiler.ir.types import has_floats

_CARRIERS = (ops.SCALE, ops.SELECT, ops.CAST, ops.MAKE, ops.EXTRACT, ops.WAVE_READ, ops.WAVE_REDUCE, ops.BLOCK_REDUCE)
# Some threads get nothing from these.
_PARTIAL = (ops.WAVE_SEND, ops.WAVE_PREFIX, ops.WAVE_SUFFIX, ops.BLOCK_PREFIX, ops.BLOCK_SUFFIX)


def maybe_zero_derivatives(function: Function) -> set[Value]:
    body = list(function.body.walk())
    if not any(op.kind is ops.SCALE for op in body):
        return set()
    gated = set(function.parameters if function.calculus and function.calculus.seeded_with_zeros else ())
    count = None
    while count != (count := len(gated)):  # a loop passes values backwards
        for op in body:
            gated.update(_gated_by(op, gated))
    return gated


def _gated_by(op: Op, gated: set[Value]) -> Iterator[Value]:
    def may_be_zero(value: Value) -> bool:
        return value in gated or (value is zero(value.type) and has_floats(value.type))

    kind = op.kind
    if kind is ops.SUM:
        yield from op.results if all(map(may_be_zero, op.operands)) else ()
    elif kind in _CARRIERS:
        yield from op.results if any(map(may_be_zero, op.operands)) else ()
    elif kind is ops.CALL or kind in _PARTIAL:
        yield from op.results
    elif kind is ops.LOAD or kind is ops.ATOMIC:
        yield from op.results if origin_of(op.operands[0]) in (ops.VARIABLE, ops.SHARED) else ()
    elif op.regions:
        yield from (target for source, target in handovers(op) if may_be_zero(source))


def is_finite(value: Value) -> bool:
    """Whether it is a finite constant, or a choice among those."""
    if value.op and value.op.kind is ops.SELECT:
        return all(map(is_finite, value.op.operands[1:]))
    return isinstance(value, Constant) and isfinite(value.number)
