"""Removes the zeros that a variable starts with, where each part of it is stored before it is read.

%a = variable; store %a, {}; for 0, %n (%i) { store %a[%i], ... }; for 0, %n (%j) { load %a[%j] }
->      the same, without `store %a, {}`
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from functools import cache

from kbuild.compiler.analysis.pointers import base_of
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Constant, Function, Module, Op, Region, Value, Zero, pointee
from kbuild.compiler.ir.types import Pointer
from kbuild.compiler.passes.exits import Exits

# The indices that lead to a part. Each is a number, a value, or the bounds of a loop, for all that it counted.
Path = tuple[Hashable, ...]


class _ReadsUnset(Exception):
    pass


def remove_dead_zeros(module: Module) -> Module:
    """Removes the dead zeros in place, and returns the module."""
    finder = _Finder()
    for function in module.functions:
        for region in function.body.walk_regions():
            own = {op.result for op in region.ops if op.kind is ops.VARIABLE}
            dead = {op for op in region.ops if _clears(op, own) and finder.is_dead(function, region, op)}
            if dead:
                region.ops = [op for op in region.ops if op not in dead]
    return module


def _clears(op: Op, variables: set[Value]) -> bool:
    return op.kind is ops.STORE and op.operands[0] in variables and isinstance(op.operands[1], Zero)


class _Finder:
    def __init__(self) -> None:
        self.exits = Exits()
        self.uses = cache(_uses)
        self.fills = cache(self._fills)

    def is_dead(self, function: Function, region: Region, store: Op) -> bool:
        """Whether nothing reads what `store` stores to a variable that ends with the region."""
        variable = store.operands[0]
        scan = _Scan(self, self.uses(function)[variable], variable)
        uses = scan.uses[region]
        if not all(op.kind in (ops.LOAD, ops.STORE, ops.MEMBER) for op in uses[: uses.index(store)]):
            return False  # its address may have been kept
        try:
            scan.run(uses[uses.index(store) + 1 :], set())
        except _ReadsUnset:
            return False
        return True

    def _fills(self, function: Function, position: int) -> bool:
        """Whether it stores all of what the parameter points to, and reads no part before that."""
        parameter = function.parameters[position]
        scan = _Scan(self, self.uses(function)[parameter], parameter)
        try:
            return () in scan.region(function.body, set())
        except _ReadsUnset:
            return False


def _uses(function: Function) -> dict[Value, dict[Region, list[Op]]]:
    """For each base address, and each region, the ops that use it or hold one that does."""
    found: defaultdict[Value, dict[Region, list[Op]]] = defaultdict(lambda: defaultdict(list))

    def survey(region: Region) -> set[Value]:
        within: set[Value] = set()
        for op in region.ops:
            bases = {base_of(operand) for operand in op.operands if isinstance(operand.type, Pointer)}
            for base in bases.union(*map(survey, op.regions)):
                found[base][region].append(op)
                within.add(base)
        return within

    survey(function.body)
    return found


class _Scan:
    """Follows which parts of one variable have surely been stored."""

    def __init__(self, finder: _Finder, uses: dict[Region, list[Op]], base: Value) -> None:
        self.finder, self.uses, self.base = finder, uses, base
        self.bounds: dict[Hashable, Hashable] = {}  # of the loops around, by their counters

    def run(self, uses: list[Op], stored: set[Path]) -> set[Path]:
        for op in uses:
            if () in stored:
                break
            if op.regions:
                stored = self._compound(op, stored)
            elif op.kind is not ops.MEMBER:
                self._simple(op, stored)
        return stored

    def region(self, region: Region, stored: set[Path]) -> set[Path]:
        """What has been stored by the time that control leaves the region, in whatever way."""
        uses = self.uses.get(region, [])
        leaving = next((at for at, op in enumerate(region.ops[:-1]) if self.finder.exits.of(op)), None)
        if leaving is None:
            return self.run(uses, set(stored))
        before = set(region.ops[:leaving])
        surely = self.run([op for op in uses if op in before], set(stored))
        self.run([op for op in uses if op not in before], set(surely))
        return surely

    def _compound(self, op: Op, stored: set[Path]) -> set[Path]:
        if any(base_of(operand) is self.base for operand in op.operands):
            raise _ReadsUnset
        if op.kind is ops.LOOP:
            self.region(op.regions[0], stored)
            return stored
        if op.kind is not ops.FOR:
            return set.intersection(*(self.region(arm, stored) for arm in op.regions))
        (body,) = op.regions
        counter, bounds = body.arguments[0], tuple(map(_index, op.operands[:3]))
        self.bounds[counter] = bounds
        each_time = self.region(body, stored) - stored
        del self.bounds[counter]
        if self.finder.exits.of_all(body.ops) <= {ops.CONTINUE}:
            for path in each_time:
                others = [each for each in path if isinstance(each, Value) and each not in self.bounds]
                if others == [counter]:
                    self._note(tuple(bounds if each is counter else each for each in path), stored)
        return stored

    def _simple(self, op: Op, stored: set[Path]) -> None:
        own = [(at, each) for at, each in enumerate(op.operands) if base_of(each) is self.base]
        for position, pointer in own:
            path = _path(pointer)
            fills = op.kind is ops.CALL and len(own) == 1 and self.finder.fills(op.attribute, position)
            if (op.kind is ops.STORE and position == 0) or fills:
                self._note(path, stored)
            elif op.kind is not ops.LOAD or not self._is_stored(path, stored):
                raise _ReadsUnset

    def _is_stored(self, path: Path, stored: set[Path]) -> bool:
        counted = tuple(self.bounds.get(index, index) for index in path)
        return any(each[:length] in stored for each in (path, counted) for length in range(len(path) + 1))

    def _note(self, path: Path, stored: set[Path]) -> None:
        """Records that a part is stored, and so is its parent if that completes it."""
        stored.add(path)
        if not path:
            return
        whole = pointee(self.base)
        for index in path[:-1]:
            whole = types.member_type(whole, index if isinstance(index, int) else 0)
        count = types.member_count(whole)
        if path[-1] == (0, count, 1) or all((*path[:-1], index) in stored for index in reversed(range(count))):
            self._note(path[:-1], stored)


def _index(value: Value) -> Hashable:
    return int(value.number) if isinstance(value, Constant) else value


def _path(pointer: Value) -> Path:
    step = pointer.op
    if step and step.kind is ops.OFFSET:
        raise _ReadsUnset
    return (*_path(step.operands[0]), _index(step.operands[1])) if step and step.kind is ops.MEMBER else ()
