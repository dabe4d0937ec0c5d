"""Finds the accesses that can be done together, since each thread's lie side by side: `t[i, 0]`, `t[i, 1]`..."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from itertools import groupby

from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, Op, Region
from kbuild.compiler.ir.types import BOOL
from kbuild.compiler.optimise.cpu.accesses import innermost
from kbuild.compiler.optimise.cpu.lane_strides import LaneStrides
from kbuild.compiler.optimise.grouping import Group, Grouping
from kbuild.compiler.optimise.scalar_accesses import READ, is_access, place_of

LONGEST = 4

_Row = Group[Hashable, tuple[int, ...]]


class Rows:
    def __init__(self, kernel: Function, strides: LaneStrides) -> None:
        self._strides = strides
        self.at: dict[Op, list[Op]] = {}  # each row, in the order of its columns, by the op in whose place it is done
        self.members: dict[Op, Op] = {}  # each with that op
        self.reordered: dict[tuple[TensorPath, TensorPath], None] = {}  # the tensors whose accesses changed places
        grouping = Grouping(_locate, self._split)
        for region in kernel.body.walk_regions():
            for row in grouping.of(region.ops):
                if len(row.members) > 1:
                    self.at[row.op] = sorted(row.members, key=constants)
                    self.members |= dict.fromkeys(row.members, row.op)
            self._note_passing(region)

    def _split(self, group: _Row) -> Iterator[_Row]:
        """Cuts it into rows of columns that are neighbours if the tensor is dense. The rest stay single."""
        order = {op: at for at, op in enumerate(group.members)}
        rows = [row for row in _neighbours(list(order)) if len(columns(row)) > 1] if self._may_join(group.op) else []
        for part in [*rows, *([op] for op in order.keys() - set[Op]().union(*rows))]:
            yield Group(group.base, {op: constants(op) for op in sorted(part, key=order.__getitem__)})

    def _may_join(self, op: Op) -> bool:
        access, place = op.attribute, place_of(op)
        return (
            access.kind in ("read", "write", "add")
            and access.type.bits <= 32
            and access.type is not BOOL
            and not self._strides.uniform(place.offset)
            and not self._strides.is_contiguous(innermost(op))  # each of those is one vector by itself
            and not place.memory.made_by(ops.VARIABLE)
        )

    def _note_passing(self, region: Region) -> None:
        positions = {op: at for at, op in enumerate(region.ops) if is_access(op) and op.attribute.tensor}
        latest: dict[tuple[TensorPath, bool], int] = {}  # where each tensor's reads or writes so far are now done
        for op in positions:
            tensor, reads, done_at = op.attribute.tensor, op.kind is READ, positions[self.members.get(op, op)]
            for (other, other_reads), other_at in latest.items():
                if other_at > done_at and other != tensor and not (reads and other_reads):
                    self.reordered[min(tensor, other), max(tensor, other)] = None
            latest[tensor, reads] = max(done_at, latest.get((tensor, reads), 0))


def constants(op: Op) -> tuple[int, ...]:
    return tuple(subscript.constant for subscript in op.attribute.subscripts)


def columns(row: list[Op]) -> list[list[Op]]:
    """A row may access one element several times."""
    return [list(same) for _, same in groupby(row, constants)]


def _locate(op: Op) -> tuple[Hashable, tuple[int, ...]]:
    return (op.attribute.type, *(subscript.terms for subscript in op.attribute.subscripts)), constants(op)


def _neighbours(group: list[Op]) -> Iterator[list[Op]]:
    ends = [max(dimension) for dimension in zip(*map(constants, group), strict=True)]
    runs: list[list[list[Op]]] = []
    for column in columns(sorted(group, key=constants)):
        if not runs or constants(column[0]) != _following(runs[-1][-1][0], ends):
            runs.append([])
        runs[-1].append(column)
    for run in runs:
        while run:
            length = LONGEST - 1 if len(run) == LONGEST + 1 else LONGEST
            yield [op for column in run[:length] for op in column]
            run = run[length:]


def _following(op: Op, ends: list[int]) -> tuple[int, ...]:
    """Constant subscripts count like an odometer, as `t[i, 0, 2]` is followed by `t[i, 1, 0]`."""
    following, subscripts = list(constants(op)), op.attribute.subscripts
    dimension = len(following) - 1
    while dimension and following[dimension] == ends[dimension] and not subscripts[dimension].terms:
        following[dimension] = 0
        dimension -= 1
    following[dimension] += 1
    return tuple(following)
