"""Tensors whose elements many threads may add to, so that the host may give a variant replicas of them.

    add %bias[%x], %v      ->      add (own_replica %bias)[%x], %v

Each run of adds is then short, and so loses few digits. What the host needs to tell how long they would be is here.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.analysis.uniformity import Uniformity, Varies
from kbuild.compiler.indices.accesses import Access, TensorUse
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.launch import step_along
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.positions import positions_of
from kbuild.compiler.ir.types import DOUBLE, FLOAT, Vector


class Sharing(NamedTuple):
    """As in the runtime's common/variants.h."""

    scalar_size: int = 0
    dimensions: int = 0
    axes: int = 0
    between_blocks: bool = False
    merged: int = 1
    table_bytes: int = 0
    is_held: bool = False


def find_sharing(facts: Facts, summed: Iterable[TensorUse]) -> dict[TensorPath, Sharing]:
    """For those of the tensors, which are only added to, that may need replicas."""
    axes = facts.axes
    sums = positions.sums if (positions := positions_of(facts.function)) else []
    crowded = (use for use in summed if use.path in sums or not all(_spreads(each, axes) for each in use.accesses))
    shared = list(filter(_can_be_replicated, crowded))
    if not shared:
        return {}
    threads = Uniformity(facts.function, lambda op: op.kind is ops.LOAD)
    tells_blocks_apart = any(kind is ops.BLOCK_INDEX for kind, _ in facts.indices)
    found = {}
    for use in shared:
        varies, dimensions = Varies.ALWAYS, -1  # what all of its adds have in common
        for access in use.accesses:
            varies &= threads.of(*access.atoms)
            dimensions &= sum(
                1 << at for at, each in enumerate(access.subscripts) if threads.of(*each.atoms) & ~Varies.TIME
            )
        if tells_blocks_apart and Varies.BLOCK in varies:
            varies = Varies.ALWAYS
        scalar_size = types.layout(use.type.element).alignment
        found[use.path] = Sharing(scalar_size, dimensions, int(varies & Varies.THREAD), Varies.BLOCK in varies)
    return found


def _can_be_replicated(use: TensorUse) -> bool:
    """The replicas lie along a view's last dimension, which must be free."""
    rank = max(len(access.subscripts) for access in use.accesses) + isinstance(use.type.element, Vector)
    return use.scalar in (FLOAT, DOUBLE) and rank < types.MAX_RANK and not use.is_flat


def _spreads(access: Access, axes: set[int]) -> bool:
    """Whether its address moves with each axis of the launch, as a stencil's does."""
    return all(any(step_along(subscript, axis) for subscript in access.subscripts) for axis in axes)
