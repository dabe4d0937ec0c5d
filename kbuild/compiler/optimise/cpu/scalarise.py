"""Leaves only scalars in loads, stores, choices and carried values, so that each can vary or not on its own.

    %v: float2 = load %p        ->      %v = make (load (member %p, 0)), (load (member %p, 1))

An aggregate that is subscripted at run time is read through its address. Counted loops must have been opened.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from kbuild.compiler.analysis.paths import path_of
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.aggregates import is_long_array, part_count
from kbuild.compiler.ir.nodes import Constant, Op, OpKind, Region, Value, Zero, is_aggregate, is_constant, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import INT, Type
from kbuild.compiler.optimise.cpu.native import NotVectorised

MAX_PARTS = 512


def _address(operands: tuple[Value, ...], attribute: None) -> list[Type]:
    return [types.pointer(operands[0].type)]


ADDRESS = OpKind("address", _address)  # of a constant, or of a parameter or a part of one


class Scalarise(Rewriter):
    def rewrite(self, op: Op) -> tuple[Value, ...]:
        builder, kind, operands = self.builder, op.kind, self.operands(op)
        if kind is ops.LOAD:
            return (self._load(operands[0], op.result.type),)
        if kind is ops.STORE:
            self._store(*operands)
            return ()
        if kind is ops.EXTRACT and not isinstance(operands[1], Constant):
            return (self._load(builder.member(self._address_of(operands[0]), operands[1]), op.result.type),)
        if kind is ops.SELECT:
            pairs = zip(self._parts(operands[1:2]), self._parts(operands[2:]), strict=True)
            return self._wholes(op.results, [builder.select(operands[0], *pair) for pair in pairs])
        if kind.terminates:
            return builder.op(kind, *self._parts(operands))
        if kind is ops.LOOP:
            return self._loop(op)
        results = super().rewrite(op)
        return self._wholes(op.results, results) if kind is ops.IF and not builder.terminated else results

    def _loop(self, op: Op) -> tuple[Value, ...]:
        builder, (old,) = self.builder, op.regions
        initial = self._parts(self.operands(op))
        names = [whole.name for whole in old.arguments for _ in range(part_count(whole.type))]
        arguments = [Value(part.type, name) for part, name in zip(initial, names, strict=True)]
        with builder.inside(Region(*arguments)) as body:
            self.values.update(zip(old.arguments, self._wholes(old.arguments, body.arguments), strict=True))
            self.rewrite_all(old.ops)
        builder.span = op.span
        results = builder.loop(body, *initial, hints=op.attribute)
        return () if builder.terminated else self._wholes(op.results, results)

    def _members(self, type: Type) -> list[Type]:
        if part_count(type) > MAX_PARTS:
            raise NotVectorised(f"this copies more than {MAX_PARTS} scalars at once", self.builder.span)
        return types.member_types(type)

    def _parts(self, wholes: Iterable[Value]) -> list[Value]:
        parts = []
        for whole in wholes:
            if is_aggregate(whole.type):
                count = len(self._members(whole.type))
                parts += self._parts([self.builder.extract(whole, index) for index in range(count)])
            else:
                parts.append(whole)
        return parts

    def _wholes(self, like: Iterable[Value], parts: Iterable[Value]) -> tuple[Value, ...]:
        remaining = iter(parts)
        return tuple(self._whole(each.type, remaining) for each in like)

    def _whole(self, type: Type, parts: Iterator[Value]) -> Value:
        if not is_aggregate(type):
            return next(parts)
        return self.builder.make(type, [self._whole(member, parts) for member in self._members(type)])

    def _load(self, address: Value, type: Type) -> Value:
        builder = self.builder
        if not is_aggregate(type):
            return builder.load(address)
        members = enumerate(self._members(type))
        return builder.make(type, [self._load(builder.member(address, index), member) for index, member in members])

    def _store(self, address: Value, value: Value) -> None:
        builder = self.builder
        if not is_aggregate(value.type):
            builder.store(address, value)
        elif isinstance(value, Zero) and is_long_array(value.type):
            self._clear(address, value.type)
        elif isinstance(value, Zero):
            for index, member in enumerate(types.member_types(value.type)):
                self._store(builder.member(address, index), zero(member))
        else:
            for index in range(len(self._members(value.type))):
                self._store(builder.member(address, index), builder.extract(value, index))

    def _clear(self, address: Value, array: Type) -> None:
        builder, index = self.builder, Value(INT, "index")
        with builder.inside(Region(index)) as body:
            with builder.when(builder.eq(index, types.member_count(array))):
                builder.op(ops.BREAK)
            self._store(builder.member(address, index), zero(types.member_type(array, 0)))
            builder.op(ops.CONTINUE, builder.add(index, 1))
        builder.loop(body, zero(INT))

    def _address_of(self, aggregate: Value) -> Value:
        if is_constant(aggregate) or path_of(aggregate)[0] in self.builder.function.parameters:
            return self.builder.value(ADDRESS, aggregate)
        copy = self.builder.variable(aggregate.type, aggregate.name)
        self._store(copy, aggregate)
        return copy
