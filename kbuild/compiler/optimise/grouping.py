"""Finds the accesses of a region that can be done together: to one memory, in different columns of one base.

Each memory's accesses are grouped apart from the others', so tensors whose accesses change places must not overlap.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Generic, TypeVar

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.pointers import origin_of
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Effect, Op
from kbuild.compiler.optimise.scalar_accesses import READ, Place, Scalars, is_access, place_of
from kbuild.compiler.passes.device_ops import CHECK_INDEX

Base = TypeVar("Base", bound=Hashable)
Column = TypeVar("Column", bound=Hashable)


@dataclass(eq=False)
class Group(Generic[Base, Column]):
    base: Base
    members: dict[Op, Column] = field(default_factory=dict)  # in their order

    @property
    def access(self) -> Scalars:
        access: Scalars = next(iter(self.members)).attribute
        return access

    @property
    def op(self) -> Op:
        """The member in whose stead the group is done: the first read, or the last write."""
        return next(iter(self.members) if self.access.kind == "read" else reversed(self.members))

    @property
    def place(self) -> Place:
        return place_of(self.op)


def _orders_memory(op: Op) -> bool:
    if op.kind.terminates:
        return op.kind is not ops.YIELD
    is_local = op.kind in (ops.LOAD, ops.STORE) and origin_of(op.operands[0]) in (ops.VARIABLE, ops.SHARED)
    return (
        not is_local
        and not op.kind.is_pure
        and bool(op.kind.effects & (Effect.READS | Effect.WRITES | Effect.COOPERATES))
    )


class Grouping(Generic[Base, Column]):
    """`locate` must give accesses one base and different columns only if they reach different scalars.

    `split` cuts a group into those that the target does together.
    """

    def __init__(
        self,
        locate: Callable[[Op], tuple[Base, Column]],
        split: Callable[[Group[Base, Column]], Iterable[Group[Base, Column]]] = lambda group: [group],
    ) -> None:
        self._locate, self._split = locate, split
        self._orders_memory = OpSearch(_orders_memory)

    def of(self, region_ops: Sequence[Op]) -> list[Group[Base, Column]]:
        found: list[Group[Base, Column]] = []
        ordered = filter(self._orders_memory, region_ops)
        for may_move, run in groupby(ordered, lambda op: is_access(op) or op.kind is CHECK_INDEX):
            by_memory: dict[Hashable, list[Op]] = {}
            checks_before: dict[Op, int] = {}
            for position, op in enumerate(run if may_move else ()):
                if is_access(op):
                    checks_before[op] = position - len(checks_before)
                    by_memory.setdefault(op.attribute.tensor or place_of(op).memory, []).append(op)
            for accesses in by_memory.values():
                writes = [part for group in self._sink_writes(accesses) for part in self._split(group)]
                reads = self._hoist_reads(accesses, writes, checks_before)
                found += writes + [part for group in reads for part in self._split(group)]
        return found

    def _sink_writes(self, accesses: list[Op]) -> list[Group[Base, Column]]:
        """None moves down past an access that may be to its scalar, unless both only add."""
        found: dict[Group[Base, Column], None] = {}
        growing: dict[Hashable, Group[Base, Column]] = {}
        for op in accesses:
            base, column = self._locate(op)
            own = op.attribute.kind, place_of(op).enabled, base
            for key, group in list(growing.items()):
                commute = key == own or group.access.kind == op.attribute.kind == "add"
                if not commute and (group.base != base or column in group.members.values()):
                    del growing[key]
            if op.kind is not READ:
                growing.setdefault(own, Group(base)).members[op] = column
                found[growing[own]] = None
        return list(found)

    def _hoist_reads(
        self, accesses: list[Op], writes: list[Group[Base, Column]], checks_before: dict[Op, int]
    ) -> list[Group[Base, Column]]:
        """None moves up past a check, or the place where a write that may be to its scalar is now done."""
        found: dict[Group[Base, Column], None] = {}
        growing: dict[Hashable, Group[Base, Column]] = {}
        done_at, overwritten = {group.op: group for group in writes}, defaultdict[object, set[Column]](set)
        for op in accesses:
            if write := done_at.get(op):
                growing = {key: group for key, group in growing.items() if group.base == write.base}
                for group in growing.values():
                    overwritten[group].update(write.members.values())
            elif op.kind is READ:
                base, column = self._locate(op)
                own = place_of(op).enabled, base, checks_before[op]
                if own not in growing or column in overwritten[growing[own]]:
                    growing[own] = Group(base)
                growing[own].members[op] = column
                found[growing[own]] = None
        return list(found)
