"""The indices that tell a thread its place in the launch, and how subscripts follow them."""

from __future__ import annotations

from collections.abc import Iterable

from kbuild.compiler.analysis.uniformity import inputs_of
from kbuild.compiler.indices.affine import WORDS, Affine
from kbuild.compiler.indices.terms import Term, launch_size
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import OpKind, Value

# A canonical kernel is right for a launch with at most this many threads along each axis.
MAX_THREADS = (1 << 31) - (1 << 21)
AXES = range(3)

Index = tuple[OpKind, int]  # and its axis


def launch_index(value: Value | None) -> Index | None:
    """Which index it is, if it is one."""
    op = value.op if value else None
    return (op.kind, op.attribute) if op and op.kind in ops.LAUNCH_INDICES else None


def global_axis(value: Value | None) -> int | None:
    index = launch_index(value)
    return index[1] if index and index[0] is ops.GLOBAL_INDEX else None


def parts_of(index: Index) -> set[Index]:
    """A global index is made of a thread's and a block's."""
    kind, axis = index
    return {(ops.THREAD_INDEX, axis), (ops.BLOCK_INDEX, axis)} if kind is ops.GLOBAL_INDEX else {index}


def extent_of(index: Index) -> Term:
    """The number of values that it takes."""
    kind, axis = index
    block, grid = launch_size(ops.BLOCK_SIZE, axis), launch_size(ops.GRID_SIZE, axis)
    return {ops.THREAD_INDEX: block, ops.BLOCK_INDEX: grid, ops.GLOBAL_INDEX: block * grid}[kind]


SMALL_LAUNCH = extent_of((ops.GLOBAL_INDEX, 0)).at_most(MAX_THREADS)  # CUDA's limits leave only x room for more


def times_block_size(value: Value) -> Index | None:
    """The other factor, if it is `block_size` times `block_index` or `grid_size` of one axis."""
    factors = {}
    for factor in value.op.operands if value.op and value.op.kind is ops.MUL else ():
        while factor.op and factor.op.kind is ops.CAST and factor.type in WORDS:
            factor = factor.op.operands[0]
        if factor.op and factor.op.kind in ops.LAUNCH:
            factors[factor.op.kind] = factor.op.attribute
    axis = factors.pop(ops.BLOCK_SIZE, None)
    return next(((kind, axis) for kind in (ops.BLOCK_INDEX, ops.GRID_SIZE) if factors.get(kind, -1) == axis), None)


def axes_behind(values: Iterable[Value]) -> set[int]:
    """The axes of the global indices that the values are computed from, not through memory, loops or groups."""
    return {axis for value in inputs_of(values, stop=ops.GROUP_START) if (axis := global_axis(value)) is not None}


def step_along(subscript: Affine, axis: int) -> int:
    """What it grows by from one thread to the next; 0 if that is not constant, as in `i - i / n * n`."""
    step = sum(coefficient for atom, coefficient in subscript.terms if global_axis(atom) == axis)
    return 0 if step and axis in axes_behind(atom for atom in subscript.atoms if global_axis(atom) is None) else step
