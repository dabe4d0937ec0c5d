"""Spells out a warp's reads and writes of tiles, one element at a time, for derivatives and for the CPU.

%t = read_tile %x[0, 0], %lane, %row, %column
->  for %i { %t[%i] = is (%r, %c) inside ? %x[%r, %c] : 0 },   at the lane's own %r and %c
"""

from __future__ import annotations

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import TRUE, Function, Op, Value, constant, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.tiles import corner_of, moved_by, place_of_element, sheet_of
from kbuild.compiler.ir.types import INT, INT64, UINT, UINT64

_ACCESSES = (ops.READ_TILE, ops.WRITE_TILE)


def by_elements(function: Function) -> Function:
    """The same object if it has no such access."""
    has_access = any(op.kind in _ACCESSES for op in function.body.walk())
    return _ByElements(function).run() if has_access else function


class _ByElements(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function, {})
        body = list(function.body.walk())
        self.corners = {corner_of(op) for op in body if op.kind in _ACCESSES}
        self.corners -= {each.op for op in body if op.kind not in _ACCESSES for each in op.operands if each.op}

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op in self.corners:  # a `diff_element` that stayed would count as a read
            return (zero(op.result.type),)
        if op.kind not in _ACCESSES:
            return super().rewrite(op)
        builder, type, corner = self.builder, moved_by(op), corner_of(op)
        tile = builder.variable(type, None, zero(type) if op.results else self.get(op.operands[-1]))
        memory, *subscripts = self.operands(corner)
        with builder.counting(constant(UINT, type.length), "element", hints=ops.Loop(unroll=1)) as index:
            place = place_of_element(builder, sheet_of(type).stored[1], self.get(op.operands[1]), index)
            row, column = place[::-1] if op.attribute.is_transposed else place
            is_inside: Value = TRUE
            if corner.kind is ops.MEMBER:
                subscripts = [builder.add(builder.add(builder.mul(row, self.get(op.operands[2])), column), *subscripts)]
            else:
                for dimension, start, step in zip((-2, -1), self.operands(op)[2:4], (row, column), strict=True):
                    subscripts[dimension], is_within = self._within(corner, len(subscripts) + dimension, start, step)
                    is_inside = builder.and_(is_inside, is_within)
            with builder.when(is_inside):
                self._move(op, memory, subscripts, builder.member(tile, index))
        return (builder.load(tile),) if op.results else ()

    def _within(self, corner: Op, dimension: int, start: Value, step: Value) -> tuple[Value, Value]:
        """The subscript, and whether the tensor has it."""
        builder, view = self.builder, self.get(corner.operands[0])
        tensor = builder.extract(view, 0) if corner.kind is ops.DIFF_ELEMENT else view
        at = builder.add(builder.cast(start, INT64), builder.cast(step, INT64))
        size = builder.value(ops.TENSOR_SIZE, tensor, constant(INT, dimension))
        return at, builder.lt(builder.cast(at, UINT64), builder.cast(size, UINT64))

    def _move(self, op: Op, memory: Value, subscripts: list[Value], own: Value) -> None:
        builder, kind = self.builder, corner_of(op).kind
        if kind is ops.DIFF_ELEMENT and op.results:
            builder.store(own, builder.value(ops.DIFF_LOAD, memory, *subscripts, attribute=False))
        elif kind is ops.DIFF_ELEMENT:
            builder.op(ops.DIFF_STORE, memory, builder.load(own), *subscripts, attribute=False)
        else:
            element = builder.value(kind, memory, *subscripts)
            source, target = (element, own) if op.results else (own, element)
            builder.store(target, builder.load(source))
