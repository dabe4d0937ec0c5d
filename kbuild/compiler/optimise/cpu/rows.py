"""Finds the accesses that can be done together, since each thread's lie side by side: `t[i, 0]`, `t[i, 1]`...

A row of reads is done at the first of them, and a row of changes at the last.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Effect, Function, Op, Region
from kbuild.compiler.ir.types import BOOL
from kbuild.compiler.optimise.cpu.accesses import READ, is_access, place_of
from kbuild.compiler.optimise.cpu.lane_strides import LaneStrides

LONGEST = 4
_FARTHEST = 256  # accesses that one may be moved past, which keeps the time linear


class Rows:
    def __init__(self, kernel: Function, shapes: LaneStrides) -> None:
        self._shapes = shapes
        self._orders_memory = OpSearch(_orders_memory)
        self.at: dict[Op, list[Op]] = {}  # each row, in the order of its columns, by the op in whose place it is done
        self.members: set[Op] = set()
        # Tensors whose accesses changed places, so they must not overlap; True if they may yet be one and the same.
        self.reordered: dict[tuple[TensorPath, TensorPath], bool] = {}
        for region in [kernel.body, *(region for op in kernel.body.walk() for region in op.regions)]:
            for stretch in self._stretches(region):
                self._gather(self._gather(stretch[::-1], reads=False)[::-1], reads=True)

    def _stretches(self, region: Region) -> Iterator[list[Op]]:
        ordered = [op for op in region.ops if self._orders_memory(op)]
        return (list(stretch) for accesses, stretch in groupby(ordered, is_access) if accesses)

    def _gather(self, accesses: list[Op], reads: bool) -> list[Op]:
        """Move the members of each row up to its first, and give the new order."""
        order: list[Op] = []
        groups: list[list[Op]] = []
        growing: dict[object, tuple[int, list[Op]]] = {}
        for op in accesses:
            if (op.kind is READ) == reads and self._may_join(op):
                key = op.attribute._replace(constants=()), place_of(op)
                start, group = growing.get(key, (0, []))
                if not group or len(order) - start > _FARTHEST or any(_conflict(op, each) for each in order[start:]):
                    start, group = growing[key] = len(order), []
                    groups.append(group)
                group.append(op)
            order.append(op)
        places = {op: index for index, op in enumerate(order)}
        moved = dict(places)
        for row in (row for group in groups for row in _split(group) if len(columns(row)) > 1):
            first = min(row, key=places.__getitem__)
            self.at[first] = row
            self.members.update(row)
            for op in row:
                moved[op] = places[first]
                self._note_passing(op, order[places[first] : places[op]])
        return sorted(order, key=moved.__getitem__)

    def _may_join(self, op: Op) -> bool:
        access, place, shapes = op.attribute, place_of(op), self._shapes
        return (
            access.kind in ("read", "write", "add")
            and (access.type.bits == 32 or (access.type.bits < 32 and access.type is not BOOL))
            and not shapes.uniform(place.offset)
            and shapes.of(place.innermost) != 1  # each of those is contiguous by itself
            and not (place.memory.op and place.memory.op.kind is ops.VARIABLE)
        )

    def _note_passing(self, op: Op, passed: list[Op]) -> None:
        for other in passed:
            one, two = op.attribute.tensor, other.attribute.tensor
            if one and two and one != two and not (op.kind is other.kind is READ):
                pair = min(one, two), max(one, two)
                self.reordered[pair] = self.reordered.get(pair, True) and _other_column(op, other)


def columns(row: list[Op]) -> list[list[Op]]:
    """A row may read or add to one element several times."""
    return [list(same) for _, same in groupby(row, _constants)]


def _constants(op: Op) -> tuple[int, ...]:
    constants: tuple[int, ...] = op.attribute.constants
    return constants


def _orders_memory(op: Op) -> bool:
    if op.kind is ops.YIELD or op.kind is ops.VARIABLE:
        return False
    return op.kind.effects not in (Effect.NONE, Effect.NESTED)


def _conflict(first: Op, second: Op) -> bool:
    """Whether their order matters even if different tensors do not overlap."""
    one, other = first.attribute, second.attribute
    if place_of(first).memory is not place_of(second).memory or (
        one.kind == other.kind and one.kind in ("read", "add")
    ):
        return False
    return not _other_column(first, second)


def _other_column(first: Op, second: Op) -> bool:
    one, other = first.attribute, second.attribute
    alike = one.subscripts == other.subscripts and one.type is other.type
    return bool(alike and one.constants != other.constants)


def _split(group: list[Op]) -> Iterator[list[Op]]:
    """Into rows of columns that are neighbours if the tensor is dense."""
    ends = [max(dimension) for dimension in zip(*map(_constants, group), strict=True)]
    runs: list[list[list[Op]]] = []
    for column in columns(sorted(group, key=_constants)):
        if not runs or _constants(column[0]) != _following(runs[-1][-1][0], ends):
            runs.append([])
        runs[-1].append(column)
    for run in runs:
        while run:
            length = LONGEST - (len(run) == LONGEST + 1)
            yield [op for column in run[:length] for op in column]
            run = run[length:]


def _following(op: Op, ends: list[int]) -> tuple[int, ...]:
    """Constant subscripts count like an odometer, as `t[i, 0, 2]` is followed by `t[i, 1, 0]`."""
    constants, subscripts = list(op.attribute.constants), op.attribute.subscripts
    dimension = len(constants) - 1
    while dimension and constants[dimension] == ends[dimension] and not subscripts[dimension]:
        constants[dimension] = 0
        dimension -= 1
    constants[dimension] += 1
    return tuple(constants)
