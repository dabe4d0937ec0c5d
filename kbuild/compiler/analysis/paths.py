"""Which part of which parameter a value is."""

from __future__ import annotations

from kbuild.compiler.analysis.pointers import base_of
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Constant, Op, Value

# A region's argument, then indices into it. None stands for an index, or a whole, that cannot be told.
Path = tuple[Value | int | None, ...]


def path_of(value: Value) -> Path:
    if value.op and value.op.kind is ops.EXTRACT:
        index = value.op.operands[1]
        return (*path_of(value.op.operands[0]), int(index.number) if isinstance(index, Constant) else None)
    if value.op and value.op.kind is ops.DETACH:
        return path_of(value.op.operands[0])
    return (None if value.op else value,)


def may_overlap(first: Path, second: Path) -> bool:
    if None in (first[0], second[0]):
        return True
    return all(one == other or None in (one, other) for one, other in zip(first, second, strict=False))


def source_of(pointer: Value) -> Op | None:
    """The op that made a pointer's base, seen through casts."""
    source = base_of(pointer).op
    while source and source.kind is ops.BITCAST:
        source = base_of(source.operands[0]).op
    return source


def tensor_of(pointer: Value) -> Value | None:
    source = source_of(pointer)
    return source.operands[0] if source and source.kind in (ops.TENSOR_ELEMENT, ops.TENSOR_DATA) else None
