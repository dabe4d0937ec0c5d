"""Guards a kernel's accesses, for a checked build.

    %p = tensor_element %x, %i       =>     %ok = check_index %i, (tensor_size %x, 0)
                                            %p = select %ok, (tensor_element %x, %i), (spare)

A bad index into an array becomes 0. Either way the kernel runs on harmlessly, and its caller raises the first fault.
"""

from __future__ import annotations

from functools import reduce

from kbuild.compiler.analysis.pointers import origin_of
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Constant, Function, Op, Value, constant, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import INT, INT8, INT16, INT64, Pointer, Role, Sequence, Struct, Type
from kbuild.compiler.passes.device_ops import CHECK_INDEX, CHECK_RACE, SPARE, Access, Bound, FaultSite

_ACCESSES = {
    ops.LOAD: Access(0, "read"),
    ops.STORE: Access(0, "write"),
    ops.ATOMIC: Access(0, "atomic"),
    ops.COMPARE_EXCHANGE: Access(0, "atomic"),
}
_NEVER_SHARED = (ops.VARIABLE, ops.TENSOR_ELEMENT, ops.TENSOR_DATA)


def is_watched(op: Op) -> bool:
    """Whether a checked build may guard it."""
    return op.kind is ops.TENSOR_ELEMENT or _may_leave_its_array(op) or _may_access_shared_memory(op)


def add_checks(kernel: Function, races: bool) -> tuple[Function, tuple[FaultSite, ...]]:
    """The guarded kernel, and its fault sites.

    The ops that are watched must all be in its own body, so that a fault can name the kernel's own parameter.
    """
    guards = _Guards(kernel, races)
    return guards.run(), tuple(guards.sites)


def _indexed_type(op: Op) -> Type:
    whole = op.operands[0].type
    return whole.pointee if isinstance(whole, Pointer) else whole


def _is_subscript(op: Op) -> bool:
    return (op.kind is ops.MEMBER or op.kind is ops.EXTRACT) and isinstance(_indexed_type(op), Sequence)


def _may_leave_its_array(op: Op) -> bool:
    if not _is_subscript(op):
        return False
    array, index = _indexed_type(op), op.operands[1]
    return not (isinstance(array, Sequence) and isinstance(index, Constant) and 0 <= index.number < array.length)


def _may_access_shared_memory(op: Op) -> bool:
    return op.kind in _ACCESSES and origin_of(op.operands[0]) not in _NEVER_SHARED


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
    if _is_subscript(op):
        subscripts += 1
    if name is None:
        return value.name, subscripts
    if op.kind is ops.TENSOR_ELEMENT:
        return name, len(op.operands) - 1
    if op.kind is ops.LOAD or op.kind is ops.OFFSET or _is_subscript(op):
        return name, subscripts
    struct, index = _indexed_type(op), op.operands[1]
    assert isinstance(struct, Struct) and isinstance(index, Constant)
    name += "[]" * subscripts
    if struct.role is Role.DIFF_TENSOR and index.number == 1:
        return f"{name}.grad", 0
    is_wrapper = struct.role is not Role.PLAIN or name.endswith(".grad")
    return name if is_wrapper else f"{name}.{struct.fields[int(index.number)].name}", 0


class _Guards(Rewriter):
    def __init__(self, kernel: Function, races: bool) -> None:
        super().__init__(kernel, {})
        self.races = races
        self.sites: dict[FaultSite, int] = {}

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        builder = self.builder
        if op.kind is ops.TENSOR_ELEMENT and len(op.operands) > 1:
            tensor, *indices = self.operands(op)
            checks = [
                self._check(op, index, builder.value(ops.TENSOR_SIZE, tensor, constant(INT, dimension)), dimension)
                for dimension, index in enumerate(indices)
            ]
            assert isinstance(op.result.type, Pointer)
            spare = builder.value(SPARE, attribute=op.result.type.pointee)
            return (builder.select(reduce(builder.and_, checks), super().rewrite(op)[0], spare),)
        if _may_leave_its_array(op):
            (whole, index), array = self.operands(op), _indexed_type(op)
            assert isinstance(array, Sequence)
            in_range = self._check(op, index, constant(INT64, array.length), _describe(op.operands[0])[1])
            return builder.op(op.kind, whole, builder.select(in_range, index, zero(index.type)))
        if self.races and _may_access_shared_memory(op):
            builder.op(CHECK_RACE, self.get(op.operands[0]), attribute=_ACCESSES[op.kind]._replace(site=self._site(op)))
        return super().rewrite(op)

    def _check(self, op: Op, index: Value, size: Value, dimension: int) -> Value:
        if index.op and index.op.kind is ops.CAST and index.op.operands[0].type in (INT8, INT16, INT):
            index = index.op.operands[0]  # so that -1 shows as -1, and not as the uint that it became
        bound = Bound(self._site(op), dimension)
        return self.builder.value(CHECK_INDEX, self.builder.cast(index, INT64), size, attribute=bound)

    def _site(self, op: Op) -> int:
        # A constant has no name in the IR, so the source has to give it.
        written = op.span.text.partition("[")[0].strip() if op.span else ""
        subject = _describe(op.operands[0])[0] or written or str(_indexed_type(op))
        return self.sites.setdefault(FaultSite(subject, str(op.span or self.original.name)), len(self.sites))
