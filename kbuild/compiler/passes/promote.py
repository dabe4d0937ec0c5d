"""Turns variables into SSA values.

    %x = variable                       %x = if %c { yield 2 } else { yield 1 }
    store %x, 1                  ->     return %x
    if %c { store %x, 2 }
    return load %x

A variable stays in memory if its address is passed on, or if it changes and is large or indexed at run time.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.aggregates import MAX_PARTS
from kbuild.compiler.ir.control import is_loop
from kbuild.compiler.ir.nodes import Constant, Function, Op, Region, Value, is_aggregate, pointee, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import Struct, Tile, Type, Vector

Path = tuple[int, ...]


@dataclass(eq=False)
class _Variable:
    address: Value
    type: Type
    region: Region
    escapes: bool = False
    indexed_at_run_time: bool = False
    whole: bool = True  # only ever stored all at once, and not under any branch or loop
    splits_tiles: bool = False  # an element of one is stored

    @property
    def promoted(self) -> bool:
        return not self.escapes and (
            self.whole or (not self.indexed_at_run_time and _slot_count(self.type, self.splits_tiles) <= MAX_PARTS)
        )

    def is_one_slot(self, type: Type) -> bool:
        return self.whole or not is_aggregate(type) or (isinstance(type, Tile) and not self.splits_tiles)


@cache
def _slot_count(type: Type, splits_tiles: bool) -> int:
    if isinstance(type, types.Sequence) and (splits_tiles or not isinstance(type, Tile)):
        return type.length * _slot_count(type.element, splits_tiles)
    return sum(_slot_count(field.type, splits_tiles) for field in type.fields) if isinstance(type, Struct) else 1


def _is_in_tile(address: Value) -> bool:
    member = address.made_by(ops.MEMBER)
    return member is not None and isinstance(pointee(member.operands[0]), Tile)


class _Slot(NamedTuple):
    """A variable, or a part of one, that one SSA value stands for at a time."""

    variable: _Variable
    path: Path
    type: Type

    @property
    def name(self) -> str | None:
        name, type = self.variable.address.name, self.variable.type
        for index in self.path if name else ():
            if isinstance(type, Struct):
                part = type.fields[index].name
            elif isinstance(type, Vector) and type.length <= 4:
                part = "xyzw"[index]
            else:
                part = str(index)
            name, type = f"{name}_{part}", types.member_type(type, index)
        return name


def _slots(variable: _Variable, path: Path, type: Type) -> Iterator[_Slot]:
    if variable.is_one_slot(type):
        yield _Slot(variable, path, type)
        return
    for index, member in enumerate(types.member_types(type)):
        yield from _slots(variable, (*path, index), member)


class Promote(Rewriter):
    def __init__(self, function: Function, callees: dict[Function, Function]) -> None:
        super().__init__(function, callees)
        self.addresses: dict[Value, tuple[_Variable, tuple[Value, ...]]] = {}  # each with its chain of indices
        self._survey(function.body, False)
        self.addresses = {address: entry for address, entry in self.addresses.items() if entry[0].promoted}
        self.written: dict[Op, list[_Slot]] = {}
        self._find_writes(function.body)
        self.current: dict[_Slot, Value] = {}
        self.carried: list[_Slot] = []  # by the nearest loop

    def _survey(self, region: Region, pinned: bool) -> None:
        """Finds how each variable is used. `pinned` is set within an op that has no results to pass values out by."""
        for op in region.ops:
            if op.kind is ops.VARIABLE:
                self.addresses[op.result] = _Variable(op.result, op.attribute, region), ()
            for position, operand in enumerate(op.operands if self.addresses else ()):
                if operand not in self.addresses:
                    continue
                variable, indices = self.addresses[operand]
                if op.kind is ops.MEMBER:
                    self.addresses[op.result] = variable, (*indices, op.operands[1])
                    index = op.operands[1]
                    in_range = isinstance(index, Constant) and 0 <= index.number < types.member_count(pointee(operand))
                    variable.indexed_at_run_time |= not in_range
                elif op.kind is ops.STORE and position == 0:
                    variable.whole &= not indices and region is variable.region
                    variable.splits_tiles |= _is_in_tile(operand)
                    variable.escapes |= pinned and region is not variable.region
                elif op.kind is not ops.LOAD:
                    variable.escapes = True
            for inner in op.regions:
                self._survey(inner, pinned or op.kind is ops.TARGET_SWITCH)

    def _slots_at(self, address: Value) -> Iterator[_Slot]:
        variable, indices = self.addresses[address]
        path = tuple(int(index.number) for index in indices if isinstance(index, Constant))
        return _slots(variable, path, pointee(address))

    def _find_writes(self, region: Region) -> dict[_Slot, None]:
        """The slots that the region stores to, of variables from outside it."""
        found: dict[_Slot, None] = {}
        for op in region.ops:
            if op.kind is ops.STORE and op.operands[0] in self.addresses:
                if self.addresses[op.operands[0]][0].region is not region:
                    found.update(dict.fromkeys(self._slots_at(op.operands[0])))
            elif op.regions:
                self.written[op] = list({slot: None for inner in op.regions for slot in self._find_writes(inner)})
                found.update((slot, None) for slot in self.written[op] if slot.variable.region is not region)
        return found

    def _now(self, slots: list[_Slot]) -> list[Value]:
        return [self.current.get(slot) or zero(slot.type) for slot in slots]

    def _set(self, slots: list[_Slot], values: tuple[Value, ...] | list[Value]) -> None:
        for slot, value in zip(slots, values, strict=True):
            self.current[slot] = value if value.name else self.builder.named(value, slot.name)

    def rewrite_all(self, old_ops: Iterable[Op]) -> None:
        super().rewrite_all(op for op in old_ops if not (op.results and op.results[0] in self.addresses))

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        kind = op.kind
        if kind.is_pure:
            return Rewriter.rewrite(self, op)
        if kind is ops.LOAD and op.operands[0] in self.addresses:
            return (self._load(op.operands[0]),)
        if kind is ops.STORE and op.operands[0] in self.addresses:
            slots = list(self._slots_at(op.operands[0]))
            self._set(slots, self._parts(self.get(op.operands[1]), slots[0].variable) if slots else [])
            return ()
        if kind is ops.IF:
            return self._branch(op)
        if is_loop(op):
            return self._loop(op)
        if kind is ops.BREAK or kind is ops.CONTINUE:
            return self.builder.op(kind, *self.operands(op), *self._now(self.carried))
        return super().rewrite(op)

    def _parts(self, value: Value, variable: _Variable) -> list[Value]:
        if variable.is_one_slot(value.type):
            return [value]
        return [part for member in self.builder.members(value) for part in self._parts(member, variable)]

    def _load(self, address: Value) -> Value:
        variable, indices = self.addresses[address]
        if variable.whole:
            (value,) = self._now([_Slot(variable, (), variable.type)])
            for index in indices:
                value = self.builder.extract(value, self.get(index))
            return value
        if address.op and _is_in_tile(address) and not variable.splits_tiles:
            return self.builder.extract(self._load(address.op.operands[0]), indices[-1])
        return self._assemble(variable, pointee(address), iter(self._now(list(self._slots_at(address)))))

    def _assemble(self, variable: _Variable, type: Type, parts: Iterator[Value]) -> Value:
        if variable.is_one_slot(type):
            return next(parts)
        return self.builder.make(type, [self._assemble(variable, each, parts) for each in types.member_types(type)])

    def _branch(self, op: Op) -> tuple[Value, ...]:
        builder, slots = self.builder, self.written[op]
        (condition,), before = self.operands(op), self._now(slots)
        if isinstance(condition, Constant):
            *body, end = op.regions[0 if condition.number else 1].ops
            self.rewrite_all(body if end.kind is ops.YIELD else [*body, end])
            return tuple(self.operands(end))
        arms = []
        for old in op.regions:
            self._set(slots, before)
            *body, end = old.ops
            with builder.inside(Region()) as arm:
                self.rewrite_all(body)
                if end.kind is ops.YIELD:
                    builder.op(ops.YIELD, *self.operands(end), *self._now(slots))
                elif not builder.terminated:
                    self.rewrite_all([end])
            arms.append(arm)
        builder.span = op.span
        results = builder.if_(condition, *arms)
        if not builder.terminated:
            ends = [arm.ops[-1].operands[len(op.results) :] for arm in arms if arm.ops[-1].kind is ops.YIELD]
            after = zip(before, results[len(op.results) :], *ends, strict=True)
            self._set(slots, [old if all(end is old for end in each) else new for old, new, *each in after])
        return results[: len(op.results)]

    def _loop(self, op: Op) -> tuple[Value, ...]:
        builder, slots = self.builder, self.written[op]
        initial = [*self.operands(op), *self._now(slots)]
        arguments = [Value(slot.type, slot.name) for slot in slots]
        body = Region(*self.region_like(op.regions[0]).arguments, *arguments)
        outer, self.carried = self.carried, slots
        self._set(slots, arguments)
        with builder.inside(body):
            self.rewrite_all(op.regions[0].ops)
        self.carried, builder.span = outer, op.span
        results = (builder.loop if op.kind is ops.LOOP else builder.for_)(body, *initial, hints=op.attribute)
        if not builder.terminated:
            self._set(slots, results[len(op.results) :])
        return results[: len(op.results)]
