"""The subscripts that each op of a function needs to be in range, each with the size that it must stay below."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce

from kbuild.compiler.analysis.paths import tensor_path
from kbuild.compiler.analysis.pointers import tensor_of
from kbuild.compiler.bounds.names import BYTES, LANES, SCALARS, TYPES, FaultSite, indexed_type, site_of
from kbuild.compiler.indices.accesses import MEMORY_OPS, locate
from kbuild.compiler.indices.affine import Affine
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.control import handovers
from kbuild.compiler.ir.nodes import Constant, Function, FunctionKind, Op, Region, Value, constant, pointee, zero
from kbuild.compiler.ir.types import (
    INT,
    INT8,
    INT16,
    INT64,
    MAX_RANK,
    UINT,
    UINT64,
    WARP,
    Pointer,
    Role,
    Sequence,
    Struct,
    Tensor,
    Vector,
)
from kbuild.compiler.passes.device_ops import NEEDS_WARP


@dataclass(frozen=True)
class Subscript:
    """Its values may be made by ops that are in no function, which `Rewriter.recompute` copies."""

    index: Value  # an int, a uint or an int64
    size: Value  # an int64
    site: FaultSite


class Subscripts:
    def __init__(self, facts: Facts) -> None:
        self.facts, self.function = facts, facts.function
        self._builder = Builder(Function("subscripts", Region()))

    def find(self) -> dict[Op, list[Subscript]]:
        found = {op: list(self._of(op)) for op in self.function.body.walk()}
        return {op: subscripts for op, subscripts in found.items() if subscripts}

    def _of(self, op: Op) -> Iterator[Subscript]:
        if op.kind is ops.EXTRACT:
            yield from self._of_member(op, op)
        elif op.kind in MEMORY_OPS:
            yield from self._of_pointer(op.operands[0], op)
        elif op.kind is NEEDS_WARP:
            yield Subscript(constant(INT, WARP - 1), op.operands[0], FaultSite("CoopMat", LANES, op.span))
        elif op.kind is ops.REQUIRE:
            yield Subscript(constant(INT, 1), constant(INT64, 1), FaultSite(op.attribute, TYPES, op.span))
        elif op.kind in (ops.CALL, ops.TEXT, *ops.TILE_ACCESSES):
            # It will use an element, but may do anything with an offset.
            pointers = [each for each in op.operands if isinstance(each.type, Pointer) and locate(each).stays_inside]
            yield from (found for each in pointers for found in self._of_subscripts(each, op))

    def _of_member(self, member: Op, user: Op) -> Iterator[Subscript]:
        array, (whole, index) = indexed_type(member), member.operands
        if isinstance(array, Sequence) and not (isinstance(index, Constant) and 0 <= index.number < array.length):
            yield Subscript(
                self._true_value(index), constant(INT64, array.length), site_of(whole, user.span or member.span, 0)
            )

    def _of_subscripts(self, pointer: Value, user: Op) -> Iterator[Subscript]:
        """Those that lead to a pointer from its tensor or variable, outermost first."""
        op = pointer.op
        if op and op.kind is ops.MEMBER:
            yield from self._of_subscripts(op.operands[0], user)
            yield from self._of_member(op, user)
        elif op and op.kind is ops.TENSOR_ELEMENT:
            tensor, *indices = op.operands
            for dimension, index in enumerate(indices):
                site = site_of(tensor, user.span or op.span, dimension)
                yield Subscript(self._true_value(index), self._size(tensor, dimension), site)
            if len(indices) < self._deepest[whole := self._rebuilt(tensor) or tensor]:  # it may be empty further in
                span = self._builder.value(ops.TENSOR_SPAN, whole)
                yield Subscript(constant(INT, 0), span, site_of(tensor, user.span or op.span, BYTES))

    @cached_property
    def _deepest(self) -> Counter[Value]:
        """How many dimensions of each tensor the function reaches. A pointer reaches all."""
        found, body = Counter[Value](), list(self.function.body.walk())
        # The address of a gradient is also taken only to see whether it is there.
        as_pointers = {each for op in body if not _takes_address(op) for each in op.operands}
        for op in body:
            if op.kind is ops.TENSOR_ELEMENT or (op.kind is ops.TENSOR_DATA and op.result in as_pointers):
                tensor = self._rebuilt(op.operands[0]) or op.operands[0]
                found[tensor] = max(found[tensor], len(op.operands) - 1 or MAX_RANK)
        return found

    def _of_pointer(self, pointer: Value, user: Op) -> Iterator[Subscript]:
        builder, location = self._builder, locate(pointer)
        root, kind = location.root, location.root.op.kind if location.root.op else None
        if location.stays_inside and kind is not ops.TENSOR_DATA and root not in self._chosen_tensors:
            yield from self._of_subscripts(pointer, user)
            return
        # A pointer may go anywhere within its tensor or variable. Its distance from the start counts scalars if it can.
        whole = tensor_of(root) if kind in (ops.TENSOR_ELEMENT, ops.TENSOR_DATA) else self._chosen_tensors.get(root)
        unit = 1
        if whole and kind in (ops.TENSOR_ELEMENT, ops.TENSOR_DATA):
            sizes = [types.layout(pointee(pointer)).size, *(size for _, size in location.steps)]
            unit = math.gcd(types.layout(pointee(root)).alignment, *sizes)
        steps: list[tuple[Value, Value]]
        steps = [(self._true_value(index), constant(INT64, size // unit)) for index, size in location.steps]
        if whole and root.op and kind in (ops.TENSOR_ELEMENT, ops.TENSOR_DATA):
            for dimension, index in enumerate(root.op.operands[1:]):
                stride = builder.value(ops.TENSOR_STRIDE, whole, constant(INT, dimension))
                steps.append((self._true_value(index), builder.div(stride, unit)))
        elif whole:
            start, place = (
                builder.value(ops.BITCAST, each, attribute=UINT64)
                for each in (builder.value(ops.TENSOR_DATA, whole), root)
            )
            steps.append((builder.cast(builder.sub(place, start), INT64), constant(INT64, 1)))
        elif kind is not ops.VARIABLE and kind is not ops.SHARED:
            return
        span = builder.value(ops.TENSOR_SPAN, whole) if whole else constant(INT64, types.layout(pointee(root)).size)
        room = builder.sub(builder.div(span, unit), types.layout(pointee(pointer)).size // unit - 1)
        offset: Value = constant(INT64, 0)
        for index, size in steps:
            offset = builder.add(offset, builder.mul(builder.cast(index, INT64), size))
        site = site_of(whole or root, user.span, SCALARS if unit > 1 else BYTES)
        yield Subscript(self._true_value(offset), builder.value(ops.MAX, room, constant(INT64, 0)), site)

    @cached_property
    def _chosen_tensors(self) -> dict[Value, Value]:
        """The tensor of each pointer that a branch, a loop or a `select` passes on, if it is always the same one."""
        sources: dict[Value, list[Value]] = {}
        for op in self.function.body.walk():
            passed = (
                handovers(op)
                if op.regions
                else [(each, op.result) for each in op.operands[1:] if op.kind is ops.SELECT]
            )
            for source, target in passed:
                if isinstance(target.type, Pointer):
                    sources.setdefault(target, []).append(locate(source).root)
        found = {}
        for pointer in sources:
            reached = [pointer]
            for each in reached:
                reached += [source for source in sources.get(each, ()) if source not in reached]
            origins = [each for each in reached if each not in sources and not _is_null(each)]
            tensors = {self._rebuilt(tensor_of(each)) for each in origins}
            if len(tensors) == 1 and (tensor := tensors.pop()):
                found[pointer] = tensor
        return found

    def _rebuilt(self, tensor: Value | None) -> Value | None:
        """The one value that stands for this part of a parameter, wherever it was taken out."""
        path = tensor_path(self.function, tensor) if tensor else None
        return reduce(self._builder.extract, path[1:], self.function.parameters[path[0]]) if path else None

    def _size(self, tensor: Value, dimension: int) -> Value:
        builder, shaped = self._builder, self._rebuilt(tensor) or tensor
        holder = shaped.op.operands[0].op if shaped.op and shaped.op.kind is ops.EXTRACT else None
        view = holder.operands[0] if holder and holder.kind is ops.EXTRACT else None
        is_gradient = view and isinstance(view.type, Struct) and view.type.role is Role.DIFF_TENSOR
        if view and is_gradient and self.function.kind is FunctionKind.KERNEL and self._rebuilt(tensor):
            shaped = builder.extract(view, 0)  # the host has seen that they have one shape
        size = builder.value(ops.TENSOR_SIZE, shaped, constant(INT, dimension))
        assert isinstance(tensor.type, Tensor)
        if not isinstance(tensor.type.element, Vector):
            return size
        # The tensor's last dimension is the vector's own, so a subscript there is past the rank.
        is_last = builder.eq(builder.value(ops.TENSOR_RANK, shaped), dimension + 1)
        return builder.select(is_last, builder.value(ops.MIN, size, constant(INT64, 1)), size)

    def _true_value(self, index: Value) -> Value:
        """The index as the user wrote it, where -1 is not the uint that it became."""
        op = index.op
        if (
            op
            and op.kind is ops.CAST
            and op.operands[0].type in (INT8, INT16, INT, UINT)
            and index.type in (UINT, INT64)
        ):
            index = op.operands[0]
        if isinstance(index, Constant) and abs(index.number) < 1 << 31:
            return constant(INT, index.number)
        return (
            index
            if index.type in (INT, UINT)
            else self._builder.cast(index, INT64 if types.layout(index.type).size == 8 else INT)
        )


def _takes_address(op: Op) -> bool:
    return op.kind is ops.BITCAST and not isinstance(op.result.type, Pointer)


def _is_null(pointer: Value) -> bool:
    address = pointer.op.operands[0] if pointer.op and pointer.op.kind is ops.BITCAST else pointer
    return isinstance(address, Constant) or address is zero(address.type)


def form_of(facts: Facts, subscript: Subscript) -> Affine:
    """The index's form. A 64-bit one is a single atom, since its high half matters."""
    return Affine(((subscript.index, 1),)) if subscript.index.type is INT64 else facts.affines.of(subscript.index)
