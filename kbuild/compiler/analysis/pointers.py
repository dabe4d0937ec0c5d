"""Where a pointer comes from."""

from __future__ import annotations

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Op, OpKind, Value


def base_of(pointer: Value) -> Value:
    """The pointer that `pointer` is a member of, or an offset from, however indirectly."""
    while pointer.op and (pointer.op.kind is ops.MEMBER or pointer.op.kind is ops.OFFSET):
        pointer = pointer.op.operands[0]
    return pointer


def origin_of(pointer: Value) -> OpKind | None:
    """The kind of op that made its base; None for a parameter or a carried value."""
    maker = base_of(pointer).op
    return maker.kind if maker else None


def source_of(pointer: Value) -> Op | None:
    """The op that made a pointer's base, seen through casts."""
    source = base_of(pointer).op
    while source and source.kind is ops.BITCAST:
        source = base_of(source.operands[0]).op
    return source


def tensor_of(pointer: Value) -> Value | None:
    source = source_of(pointer)
    return source.operands[0] if source and source.kind in (ops.TENSOR_ELEMENT, ops.TENSOR_DATA) else None


def presence_tested(branch: Op) -> Value | None:
    """The tensor, if the op is an `if` on whether it is there, as a gradient may not be."""
    op = branch
    for kind in (ops.IF, ops.NE, ops.BITCAST):
        if op.kind is not kind or op.operands[0].op is None:
            return None
        op = op.operands[0].op
    return op.operands[0] if op.kind is ops.TENSOR_DATA else None
