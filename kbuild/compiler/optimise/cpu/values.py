"""Each of a kernel's values as a group holds it: a scalar, the first lane's with a step, or a vector."""

from __future__ import annotations

from typing import NamedTuple

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Op, Value, constant, zero
from kbuild.compiler.ir.types import INT, Scalar, Type
from kbuild.compiler.optimise.cpu.arithmetic import Arithmetic
from kbuild.compiler.optimise.cpu.lane_strides import VARYING, LaneStrides
from kbuild.compiler.optimise.cpu.native import NotVectorised, lanes, pure


class Slot(NamedTuple):
    """The variable through which paths that join pass a value."""

    value: Value
    address: Value


class Values:
    def __init__(self, builder: Builder, strides: LaneStrides) -> None:
        self.builder = builder
        self.strides = strides
        self.arithmetic = Arithmetic(builder)
        self._new: dict[Value, Value] = {}
        self._steps: dict[Value, Value] = {}  # those that are known only at run time

    def define(self, old: Value, new: Value) -> None:
        self._new[old] = self.builder.named(new, old.name)

    def first(self, old: Value) -> Value:
        """The first lane's, unless it is varying."""
        return self._new.get(old, old)

    def step(self, old: Value) -> Value:
        step = self.strides.of(old)
        return constant(old.type, step) if isinstance(step, int) else self._steps[old]

    def operand(self, old: Value) -> Value:
        """A scalar if it is uniform, and otherwise a vector."""
        if self.strides.of(old) in (0, VARYING):
            return self.first(old)
        type, arithmetic = old.type, self.arithmetic
        assert isinstance(type, Scalar)
        numbers = arithmetic.cast(pure(self.builder, "lane_numbers", lanes(INT)), INT, type)
        step = self.step(old)
        rise = numbers if step is constant(type, 1) else arithmetic.apply(ops.MUL, type, type, numbers, step)
        return arithmetic.apply(ops.ADD, type, type, self.first(old), rise)

    def vector(self, old: Value) -> Value:
        return self.arithmetic.spread(self.operand(old))

    def held_type(self, old: Value) -> Type:
        if self.strides.of(old) != VARYING:
            return old.type
        if not isinstance(old.type, Scalar):
            raise NotVectorised("threads use different pointers or tensors here", self.builder.span)
        return lanes(old.type)

    def slot(self, old: Value) -> Slot:
        type = self.held_type(old)
        return Slot(old, self.builder.variable(type, old.name, zero(type)))

    def assign(self, slot: Slot, old: Value, mask: Value | None = None) -> None:
        """With a mask, the other lanes keep what they have."""
        builder = self.builder
        new = self.vector(old) if self.strides.of(slot.value) == VARYING else self.first(old)
        if mask and self.strides.of(slot.value) == VARYING:
            new = self.arithmetic.select(mask, new, builder.load(slot.address), old.type)
        builder.store(slot.address, new)

    def read(self, slots: list[Slot]) -> None:
        for slot in slots:
            self.define(slot.value, self.builder.load(slot.address))

    def compute(self, op: Op) -> None:
        """An op that has no effects, or the same for any number of threads."""
        if any(operand in self.strides.varying_variables for operand in op.operands):
            raise NotVectorised("this uses the address of a thread's own variable", op.span)
        if op.kind.is_pure and self.strides.of(op.result) == VARYING:
            self.define(op.result, self._in_lanes(op))
            return
        results = self.builder.op(op.kind, *map(self.first, op.operands), attribute=op.attribute)
        for old, new in zip(op.results, results, strict=True):
            self.define(old, new)
            if self.strides.of(old) == "stepped":
                scales = op.kind is ops.MUL or op.kind is ops.SHL
                parts = [
                    self.first(each) if scales and self.strides.uniform(each) else self.step(each)
                    for each in op.operands
                ]
                self._steps[old] = self.builder.value(op.kind, *parts, attribute=op.attribute)

    def _in_lanes(self, op: Op) -> Value:
        arithmetic, kind, source, result = self.arithmetic, op.kind, op.operands[0].type, op.result.type
        if not (isinstance(source, Scalar) and isinstance(result, Scalar)):
            raise NotVectorised("threads use different pointers, tensors or dimensions here", op.span)
        operands = [self.operand(each) for each in op.operands]
        if kind is ops.SELECT and self.strides.uniform(op.operands[0]):
            return self.builder.select(operands[0], *map(arithmetic.spread, operands[1:]))
        if kind is ops.SELECT:
            return arithmetic.select(operands[0], operands[1], operands[2], result)
        if kind is ops.CAST or kind is ops.BITCAST:
            return (arithmetic.cast if kind is ops.CAST else arithmetic.bitcast)(operands[0], source, result)
        return arithmetic.apply(kind, source, result, *operands)
