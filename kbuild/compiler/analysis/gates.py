"""The derivatives that are exactly zero along some paths. There, an infinite partial must not make them NaN."""

from __future__ import annotations

from collections.abc import Iterator

from kbuild.compiler.analysis.pointers import origin_of
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import carried, handovers, initial, is_loop
from kbuild.compiler.ir.nodes import Constant, Function, Op, Value, zero
from kbuild.compiler.ir.types import Role, Struct, has_floats

_CARRIERS = (ops.SCALE, ops.SELECT, ops.CAST, ops.MAKE, ops.EXTRACT)


def gated_values(function: Function) -> set[Value]:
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
    elif kind is ops.CALL or (kind is ops.LOAD and origin_of(op.operands[0]) is ops.VARIABLE):
        yield from op.results
    elif op.regions and not (kind is ops.IF and _reads_gradient(op)):
        # Nearly every carried derivative starts at zero, and testing it would cost each turn.
        starts = set(zip(initial(op), carried(op), strict=True)) if is_loop(op) else set()
        for source, target in handovers(op):
            if source in gated or (may_be_zero(source) and (source, target) not in starts):
                yield target


def _reads_gradient(branch: Op) -> bool:
    """An absent gradient is data like any other: zeros."""
    return any(op.kind is ops.TENSOR_ELEMENT and _is_gradient(op.operands[0]) for op in branch.regions[0].ops)


def _is_gradient(tensor: Value) -> bool:
    holder = tensor.op.operands[0].op if tensor.op and tensor.op.kind is ops.EXTRACT else None
    view = holder.operands[0].type if holder and holder.kind is ops.EXTRACT else None
    return isinstance(view, Struct) and view.role is Role.DIFF_TENSOR


def is_finite(value: Value) -> bool:
    if value.op and value.op.kind is ops.SELECT:
        return all(map(is_finite, value.op.operands[1:]))
    return isinstance(value, Constant)
