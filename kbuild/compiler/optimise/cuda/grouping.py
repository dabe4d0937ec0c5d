"""Finds the accesses of a region that can be done together: to one tensor, at offsets a constant apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kbuild.compiler.analysis.affine import Affine, Affines, materialise
from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.analysis.pointers import origin_of
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Effect, Op, Value
from kbuild.compiler.optimise.cuda.gpu_ops import CHANGE, READ, Scalars

_MAX_CONSTANT = 1 << 20  # the host leaves this much room below 2^31, so that a base without it cannot overflow


@dataclass(eq=False)
class Group:
    """Reads are done at the first of them, and changes at the last."""

    access: Scalars
    enabled: Value
    base: Affine
    members: dict[Op, int] = field(default_factory=dict)  # each with its constant
    overwritten: set[int] = field(default_factory=set)  # since a group of reads began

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
        return any(
            inner.kind in (READ, CHANGE) or _orders_memory(inner) for region in op.regions for inner in region.ops
        )
    if op.kind.terminates:
        return op.kind is not ops.YIELD
    own = op.kind in (ops.LOAD, ops.STORE) and origin_of(op.operands[0]) in (ops.VARIABLE, ops.SHARED)
    return (
        not own and not op.kind.is_pure and bool(op.kind.effects & (Effect.READS | Effect.WRITES | Effect.COOPERATES))
    )


def groups(region_ops: Sequence[Op], affines: Affines) -> list[Group]:
    """Different tensors do not overlap, so only accesses to the same one must keep their order."""
    found: list[Group] = []
    growing: dict[TensorPath, dict[tuple[str, Value, Affine], Group]] = {}
    for op in region_ops:
        if op.kind is not READ and op.kind is not CHANGE:
            if _orders_memory(op):
                growing.clear()
            continue
        access, (base, constant) = op.attribute, split_offset(affines, op.operands[2])
        same_tensor = growing.setdefault(access.tensor, {})
        key = access.kind, op.operands[0], base
        for other_key, other in list(same_tensor.items()):
            if other_key == key or (access.kind == other.access.kind != "write"):
                continue
            if other.base != base or (other.access.kind != "read" and constant in other.members.values()):
                del same_tensor[other_key]
                if access.kind == "read":  # so it cannot join reads that began before that change is done
                    same_tensor.pop(key, None)
            else:
                other.overwritten.add(constant)
        if key not in same_tensor or (access.kind == "read" and constant in same_tensor[key].overwritten):
            same_tensor[key] = Group(access, op.operands[0], base)
            found.append(same_tensor[key])
        same_tensor[key].members[op] = constant
    return found
