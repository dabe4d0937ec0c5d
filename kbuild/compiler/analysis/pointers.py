"""Where a pointer comes from."""

from __future__ import annotations

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Op, OpKind, Value
from kbuild.compiler.ir.types import Pointer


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


def bases_written_by(op: Op) -> list[Value]:
    """The bases of the pointers that the op may write through, or pass on."""
    if op.kind is ops.LOAD or op.kind in ops.ADDRESS_STEPS:
        return []
    return [base_of(each) for each in op.operands if isinstance(each.type, Pointer)]


def subscripts_of(access: Op) -> tuple[Value, ...]:
    """The subscripts of an access to a `DiffTensorView`."""
    return access.operands[2:] if access.kind in ops.DIFF_WRITES else access.operands[1:]


def presence_tested(branch: Op) -> Value | None:
    """The tensor, if the op is an `if` on whether it is there, as a gradient may not be."""
    op = branch
    for kind in (ops.IF, ops.NE, ops.BITCAST):
        if op.kind is not kind or op.operands[0].op is None:
            return None
        op = op.operands[0].op
    return op.operands[0] if op.kind is ops.TENSOR_DATA else None
