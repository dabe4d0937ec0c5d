"""The places in the source that a kernel reports faults at, and what the user calls the memory there."""

from __future__ import annotations

from typing import NamedTuple

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Constant, Op, Value
from kbuild.compiler.ir.types import Pointer, Role, Sequence, Struct, Tensor, Type
from kbuild.diagnostics import Span

SCALARS, BYTES, LANES, TYPES = -1, -2, -3, -4


class FaultSite(NamedTuple):
    subject: str  # the tensor, array or groupshared variable
    dimension: int  # or the unit of an offset from a pointer
    span: Span | None


class FaultSites(dict[FaultSite, int]):
    """A source's sites with their numbers, which are all that its compiled code knows of them."""

    def number(self, site: FaultSite) -> int:
        return self.setdefault(site, len(self))


def site_of(whole: Value, span: Span | None, dimension: int) -> FaultSite:
    """The site of a subscript of `whole`, whose `dimension` follows any subscripts that led to `whole`."""
    name, subscripts = _describe(whole)
    # A constant has no name in the IR, so the source has to give it.
    written = span.text.partition("[")[0].strip() if span else ""
    is_tensor = isinstance(whole.type, Tensor)
    return FaultSite(name or written or str(whole.type), dimension if dimension < 0 or is_tensor else subscripts, span)


def indexed_type(op: Op) -> Type:
    whole = op.operands[0].type
    return whole.pointee if isinstance(whole, Pointer) else whole


def is_subscript(op: Op) -> bool:
    return (op.kind is ops.MEMBER or op.kind is ops.EXTRACT) and isinstance(indexed_type(op), Sequence)


def _describe(value: Value) -> tuple[str | None, int]:
    """What the user calls a value or the memory that it points to, and how many subscripts follow that name."""
    op = value.op
    if op is None:
        return value.name, 0
    if op.kind is ops.SHARED:
        return op.attribute.name, 0
    if op.kind not in (ops.LOAD, ops.OFFSET, ops.TENSOR_ELEMENT, ops.MEMBER, ops.EXTRACT):
        return value.name, 0
    name, subscripts = _describe(op.operands[0])
    if is_subscript(op):
        subscripts += 1
    if name is None:
        return value.name, subscripts
    if op.kind is ops.TENSOR_ELEMENT:
        return name, len(op.operands) - 1
    if op.kind is ops.LOAD or op.kind is ops.OFFSET or is_subscript(op):
        return name, subscripts
    struct, index = indexed_type(op), op.operands[1]
    assert isinstance(struct, Struct) and isinstance(index, Constant)
    name += "[]" * subscripts
    if struct.role is Role.DIFF_TENSOR and index.number == 1:
        return f"{name}.grad", 0
    is_wrapper = struct.role is not Role.PLAIN or name.endswith(".grad")
    return name if is_wrapper else f"{name}.{struct.fields[int(index.number)].name}", 0
