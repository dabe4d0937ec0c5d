"""A group's accesses to memory: scalar where the address is uniform, and otherwise by cpu/simd_memory.h and its kin."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial, reduce

from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import TRUE, Op, OpKind, Region, Value, constant, zero
from kbuild.compiler.ir.types import BOOL, DOUBLE, FLOAT, INT, INT64, UINT, UINT8, UINT16, VOID, Scalar, Tensor, Type
from kbuild.compiler.optimise.cpu.accesses import stride
from kbuild.compiler.optimise.cpu.lane_strides import VARYING
from kbuild.compiler.optimise.cpu.native import ACTING, READING, Call, lanes, native, pure
from kbuild.compiler.optimise.cpu.rows import Rows, columns, constants
from kbuild.compiler.optimise.cpu.values import Values
from kbuild.compiler.optimise.scalar_accesses import READ, place_of

_ADDS_FOR_A_COUNT = 8  # as cpu/simd_sums.h assumes


def stored_type(type: Scalar) -> Scalar:
    """The type in which vectors hold its bits."""
    if type is BOOL or types.is_small_float(type):
        return UINT8 if type.bits == 8 else UINT16
    return type


class Memory:
    def __init__(self, values: Values, rows: Rows, sums: dict[TensorPath, Value], alone: Value) -> None:
        self.values = values
        self.builder, self.strides, self.arithmetic = values.builder, values.strides, values.arithmetic
        self.rows = rows
        self.sums = sums
        self.alone = alone  # whether one worker runs the whole launch
        self._uniform_adds: Counter[Hashable] = Counter()  # so far, of each kind that always run together
        self._region = self.builder.region  # of the access that is being made
        self._prefetched: dict[tuple[Value, tuple[int, ...]], Op] = {}

    def variable(self, op: Op) -> None:
        varies = op.result in self.strides.varying_variables
        type = native(f"Private<{types.layout(op.attribute).size}>") if varies else op.attribute
        self.values.define(op.result, self.builder.variable(type))

    def access(self, op: Op, mask: Value) -> None:
        if op in self.rows.members and op not in self.rows.at:
            return
        row, self._region = self.rows.at.get(op, [op]), self.builder.region
        emit = self._row if len(row) > 1 else self._single
        results = [result for each in row for result in each.results]
        for old, new in zip(results, self._if_enabled(op, results, lambda: emit(row, mask)), strict=True):
            self.values.define(old, new)

    def _if_enabled(self, op: Op, results: list[Value], emit: Callable[[], list[Value]]) -> list[Value]:
        builder, enabled = self.builder, self.values.first(place_of(op).enabled)
        if enabled is TRUE:
            return emit()
        with builder.inside(Region()) as then:
            builder.op(ops.YIELD, *emit())
        with builder.inside(Region()) as otherwise:
            builder.op(ops.YIELD, *(zero(self.values.held_type(result)) for result in results))
        return list(builder.if_(enabled, then, otherwise))

    def _call(self, kind: OpKind, call: Call, *operands: Value) -> list[Value]:
        return list(self.builder.op(kind, *operands, attribute=call))

    def _is_counted(self, add: Op) -> bool:
        """The runtime counts adds to tell when sums grow long. One stands for several, since counting takes time."""
        together = add.attribute.tensor, place_of(add).enabled, self._region
        self._uniform_adds[together] += 1
        return self._uniform_adds[together] % _ADDS_FOR_A_COUNT == 1

    def _single(self, row: list[Op], mask: Value) -> list[Value]:
        (op,), values = row, self.values
        access, given = op.attribute, op.operands[3:]
        type, stored = access.type, stored_type(access.type)
        if access.kind == "add":
            if self._is_uniform(op):
                call = Call("add_uniform", VOID, (int(self._is_counted(op)),), "cpu/simd_sums.h")
                offsets = self._uniform_offset(op)
            else:
                call, offsets = Call("add", VOID, header="cpu/simd_sums.h"), self._offsets(op)
            return self._call(ACTING, call, self.sums[access.tensor], offsets, mask, values.vector(given[0]))
        if access.kind == "atomic" and self._is_plain_update(op):
            call = Call("update", lanes(type), (access.combiner,), "cpu/simd_memory.h")
            return self._call(ACTING, call, self._base(op, type), self._offsets(op), mask, values.vector(given[0]))
        if access.kind in ("atomic", "compare_exchange"):
            alone = [self.alone if access.tensor else TRUE] if access.kind == "atomic" else []
            call = Call(access.kind, lanes(type), (access.combiner,) * len(alone), "cpu/simd_memory.h")
            place = self._base(op, type), self._offset_vector(op), mask
            return self._call(ACTING, call, *alone, *place, *map(values.vector, given))
        if self._is_uniform(op) and self.strides.uniform(*given):
            return self._scalar(op)
        place = self._base(op, stored), self._offsets(op), mask
        suffix = "_private" if self._is_private(op) and self.strides.uniform(place_of(op).offset) else ""
        self._prefetch_for_next_block(op)
        if op.kind is READ:
            (loaded,) = self._call(READING, Call(f"load{suffix}", lanes(stored), header="cpu/simd_memory.h"), *place)
            return [self.arithmetic.bitcast(loaded, stored, type) if stored is not type else loaded]
        value = values.vector(given[0])
        value = self.arithmetic.bitcast(value, type, stored) if stored is not type else value
        return self._call(ACTING, Call(f"store{suffix}", VOID, header="cpu/simd_memory.h"), *place, value)

    def _is_plain_update(self, op: Op) -> bool:
        """Whether an atomic adds or exchanges floats in shared memory."""
        access = op.attribute
        return not access.tensor and access.combiner in (None, ops.ADD) and access.type in (FLOAT, DOUBLE)

    def _scalar(self, op: Op) -> list[Value]:
        builder = self.builder
        offset = builder.cast(builder.cast(self._uniform_offset(op), INT), INT64)
        address = builder.value(ops.OFFSET, self._base(op, op.attribute.type), offset)
        if op.kind is READ:
            return [builder.load(address)]
        builder.store(address, self.values.first(op.operands[3]))
        return []

    def _row(self, row: list[Op], mask: Value) -> list[Value]:
        builder, first, type, parts = self.builder, row[0], row[0].attribute.type, columns(row)
        self._prefetch_rows(first, len(parts))
        distances = [builder.sub(self._constant(same[0]), self._constant(first)) for same in parts[1:]]
        is_packed = first.kind is READ and self.strides.of(place_of(first).offset) == len(parts)
        offsets = self._offsets(first) if is_packed else self._offset_vector(first)
        place = offsets, pure(builder, "columns", native("Columns"), *distances), mask
        if first.kind is READ:
            call = Call("load_rows", native(f"Rows<{lanes(type)}>"), (len(parts),), "cpu/simd_rows.h")
            (loaded,) = self._call(READING, call, self._base(first, stored_type(type)), *place)
            indices = [constant(INT, index) for index, same in enumerate(parts) for _ in same]
            return [pure(builder, "column", lanes(type), loaded, index) for index in indices]
        add = partial(self.arithmetic.apply, ops.ADD, type, type)
        # Adds to one element are summed, and of writes to one the last stays.
        kept = parts if first.attribute.kind == "add" else [same[-1:] for same in parts]
        given = [reduce(add, [self.values.vector(each.operands[3]) for each in same]) for same in kept]
        if first.attribute.kind == "add":
            call, target = Call("add_rows", VOID, (len(parts),), "cpu/simd_sums.h"), self.sums[first.attribute.tensor]
        else:
            call = Call("store_rows", VOID, (len(parts),), "cpu/simd_rows.h")
            target = self._base(first, stored_type(type))
        return self._call(ACTING, call, target, *place, *given)

    def _prefetch_rows(self, op: Op, count: int) -> None:
        builder, offset = self.builder, place_of(op).offset
        is_streamed = op.attribute.tensor and op.attribute.kind != "add" and self.strides.of(offset) != VARYING
        if is_streamed and self._is_new(op):
            run = pure(builder, "run", native("Run"), self.values.first(offset), self.values.step(offset))
            call = Call("prefetch_rows", VOID, (count,), "cpu/simd_rows.h")
            self._call(ACTING, call, self._base(op, op.attribute.type), run, self._constant(op))

    def _prefetch_for_next_block(self, op: Op) -> None:
        """Where a block strides through a row of its own, each group jumps about in it, which hides the stream."""
        builder, access, place = self.builder, op.attribute, place_of(op)
        atoms = [list(subscript.atoms) for subscript in access.subscripts]
        carried = any(atom.op is None and self.strides.of(atom) == 1 for subscript in atoms for atom in subscript)
        makers = [[atom.op and (atom.op.kind, atom.op.attribute) for atom in subscript] for subscript in atoms[:-1]]
        own_row = [(ops.BLOCK_INDEX, 0)]
        if carried and own_row in makers and self.strides.of(place.offset) != VARYING and self._is_new(op):
            distance = stride(builder, self.values.first(place.memory), makers.index(own_row))
            ahead = builder.add(self._uniform_offset(op), distance)
            self._call(ACTING, Call("prefetch", VOID, header="cpu/simd_memory.h"), self._base(op, access.type), ahead)

    def _is_new(self, op: Op) -> bool:
        """Whether its address has yet to be prefetched."""
        return self._prefetched.setdefault((place_of(op).offset, constants(op)), op) is op

    # Addresses.

    def _is_private(self, op: Op) -> bool:
        return place_of(op).memory in self.strides.varying_variables

    def _is_uniform(self, op: Op) -> bool:
        return self.strides.uniform(place_of(op).offset) and not self._is_private(op)

    def _base(self, op: Op, type: Type) -> Value:
        builder, memory = self.builder, self.values.first(place_of(op).memory)
        start = builder.value(ops.TENSOR_DATA, memory) if isinstance(memory.type, Tensor) else memory
        return builder.value(ops.BITCAST, start, attribute=types.pointer(type))

    def _constant(self, op: Op) -> Value:
        builder, (*subscripts, within) = self.builder, constants(op)
        total: Value = constant(UINT, within)
        for dimension, subscript in enumerate(subscripts):
            pitch = stride(builder, self.values.first(place_of(op).memory), dimension)
            total = builder.add(total, builder.mul(pitch, subscript))
        return total

    def _uniform_offset(self, op: Op) -> Value:
        return self.builder.add(self.values.first(place_of(op).offset), self._constant(op))

    def _offsets(self, op: Op) -> Value:
        """A `Run` where they are known to be one."""
        builder, offset = self.builder, place_of(op).offset
        if self._is_private(op) and self.strides.uniform(offset):
            return pure(builder, "private_run", native("Run"), self._uniform_offset(op))
        if self._is_private(op) or self.strides.of(offset) == VARYING:
            return self._offset_vector(op)
        return pure(builder, "run", native("Run"), self._uniform_offset(op), self.values.step(offset))

    def _offset_vector(self, op: Op) -> Value:
        arithmetic, offsets = self.arithmetic, self.values.vector(place_of(op).offset)
        if (shift := self._constant(op)) is not zero(UINT):
            offsets = arithmetic.apply(ops.ADD, UINT, UINT, offsets, shift)
        offsets = arithmetic.cast(offsets, UINT, INT)
        return pure(self.builder, "private_offsets", lanes(INT), offsets) if self._is_private(op) else offsets
