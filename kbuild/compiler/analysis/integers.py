"""Matching the integer arithmetic of subscripts and counters, whatever casts stand in it."""

from __future__ import annotations

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Constant, OpKind, Value
from kbuild.compiler.ir.types import Scalar


def is_wide(value: Value) -> bool:
    return isinstance(value.type, Scalar) and value.type.is_integer and value.type.bits >= 32


def is_number(value: Value, number: int) -> bool:
    return isinstance(value, Constant) and value.number == number


def uncast(value: Value) -> Value:
    """The same number, provided that it is from 0 to 2^31 - 1."""
    while value.op and value.op.kind is ops.CAST and is_wide(value) and is_wide(value.op.operands[0]):
        value = value.op.operands[0]
    return value


def operands_of(value: Value, kind: OpKind) -> list[Value]:
    """Uncast; empty unless an op of that kind computes it."""
    return list(map(uncast, value.op.operands)) if value.op and value.op.kind is kind and is_wide(value) else []


def either_way(value: Value, kind: OpKind) -> list[list[Value]]:
    operands = operands_of(value, kind)
    return [operands, operands[::-1]] if operands else []


def axis_of(value: Value, kind: OpKind) -> int | None:
    """If it is that index or size of the launch."""
    return value.op.attribute if value.op and value.op.kind is kind else None
