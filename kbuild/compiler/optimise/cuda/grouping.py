"""Finds the accesses of a region that can be done together: to one tensor, at offsets a constant apart."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.analysis.pointers import origin_of
from kbuild.compiler.indices.affine import Affine, Affines, materialise
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Effect, Op, Value
from kbuild.compiler.optimise.cuda.gpu_ops import READ, WRITE, Scalars

_MAX_CONSTANT = 1 << 20  # the host leaves this much room below 2^31, so that a base without it cannot overflow


@dataclass(eq=False)
class Group:
    """Reads are done at the first of them, and changes at the last."""

    access: Scalars
    enabled: Value
    base: Affine
    members: dict[Op, int] = field(default_factory=dict)  # each with its constant

    @property
    def place(self) -> Op:
        return next(iter(self.members) if self.access.kind == "read" else reversed(self.members))

    @property
    def tensor(self) -> Value:
        return self.place.operands[1]

    def offset(self, builder: Builder, get: Callable[[Value], Value]) -> Value:
        """`base`, worked out from what `get` gives for its terms."""
        return materialise(builder, self.base._replace(terms=tuple((get(atom), by) for atom, by in self.base.terms)))


def split_offset(affines: Affines, offset: Value) -> tuple[Affine, int]:
    form = affines.of(offset)
    return (form._replace(constant=0), form.constant) if abs(form.constant) < _MAX_CONSTANT else (form, 0)


def _orders_memory(op: Op) -> bool:
    if op.regions:
        return any(_is_access(inner) or _orders_memory(inner) for region in op.regions for inner in region.ops)
    if op.kind.terminates:
        return op.kind is not ops.YIELD
    own = op.kind in (ops.LOAD, ops.STORE) and origin_of(op.operands[0]) in (ops.VARIABLE, ops.SHARED)
    return (
        not own and not op.kind.is_pure and bool(op.kind.effects & (Effect.READS | Effect.WRITES | Effect.COOPERATES))
    )


def groups(region_ops: Sequence[Op], affines: Affines) -> list[Group]:
    """The region's accesses in groups. Different tensors do not overlap, so each tensor's are grouped apart."""
    found: list[Group] = []
    ordered = [op for op in region_ops if _is_access(op) or _orders_memory(op)]
    for are_accesses, run in groupby(ordered, _is_access):
        by_tensor: dict[TensorPath, list[_Access]] = {}
        for op in run if are_accesses else ():
            by_tensor.setdefault(op.attribute.tensor, []).append(_Access(op, *split_offset(affines, op.operands[2])))
        for accesses in by_tensor.values():
            changes = _sink_changes(accesses)
            found += changes + _hoist_reads(accesses, changes)
    return found


def _is_access(op: Op) -> bool:
    return op.kind is READ or op.kind is WRITE


class _Access(NamedTuple):
    op: Op
    base: Affine
    constant: int

    @property
    def key(self) -> Hashable:
        """Equal for accesses that can be in one group."""
        return self.op.attribute.kind, self.op.operands[0], self.base


class _Growing:
    """The groups so far, and those of them that later accesses may still join."""

    def __init__(self) -> None:
        self.all: list[Group] = []
        self.open: dict[Hashable, Group] = {}

    def add(self, access: _Access) -> None:
        if access.key not in self.open:
            self.open[access.key] = Group(access.op.attribute, access.op.operands[0], access.base)
            self.all.append(self.open[access.key])
        self.open[access.key].members[access.op] = access.constant


def _sink_changes(accesses: list[_Access]) -> list[Group]:
    """Groups of changes. None moves down past an access that may be to its element, unless both only add."""
    growing = _Growing()
    for access in accesses:
        for key, group in list(growing.open.items()):
            commute = key == access.key or group.access.kind == access.op.attribute.kind == "add"
            if not commute and (group.base != access.base or access.constant in group.members.values()):
                del growing.open[key]
        if access.op.kind is WRITE:
            growing.add(access)
    return growing.all


def _hoist_reads(accesses: list[_Access], changes: list[Group]) -> list[Group]:
    """Groups of reads. None moves up past the place where a change that may be to its element is now done."""
    growing, done_at = _Growing(), {group.place: group for group in changes}
    overwritten: defaultdict[Group, set[int]] = defaultdict(set)
    for access in accesses:
        if change := done_at.get(access.op):
            growing.open = {key: group for key, group in growing.open.items() if group.base == change.base}
            for group in growing.open.values():
                overwritten[group].update(change.members.values())
        elif access.op.kind is READ:
            if access.key in growing.open and access.constant in overwritten[growing.open[access.key]]:
                del growing.open[access.key]
            growing.add(access)
    return growing.all
