"""Where a pointer comes from."""

from __future__ import annotations

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import OpKind, Value


def base_of(pointer: Value) -> Value:
    """The pointer that `pointer` is a member of, or an offset from, however indirectly."""
    while pointer.op and (pointer.op.kind is ops.MEMBER or pointer.op.kind is ops.OFFSET):
        pointer = pointer.op.operands[0]
    return pointer


def origin_of(pointer: Value) -> OpKind | None:
    """The kind of op that made its base; None for a parameter or a carried value."""
    maker = base_of(pointer).op
    return maker.kind if maker else None
