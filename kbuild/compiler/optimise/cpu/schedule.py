"""Chooses how a kernel is vectorised. vectorise.py applies the choice."""

from __future__ import annotations

from typing import NamedTuple

from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.indices.launch import AXES, parts_of, step_along
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import is_loop
from kbuild.compiler.ir.nodes import Function, Op
from kbuild.compiler.ir.types import FLOAT
from kbuild.compiler.optimise.canonical import cooperates
from kbuild.compiler.optimise.cpu.native import NotVectorised
from kbuild.compiler.optimise.form import Form

_SMALL_KERNEL, _SMALL_KERNEL_WITH_LOOPS = 80, 200  # in ops
_SHORTEST_ROW = 24
_WIDEST_ROW, _TILE_WIDTH = 1 << 30, 16
_SHORTEST_SEGMENT, _SHORTEST_SEGMENT_OF_A_LARGE_KERNEL = 8, 32


class Schedule(NamedTuple):
    form: Form
    axis: int  # along which lanes lie. The vector code sees it as x, and x as it
    summed: list[TensorPath]  # that each worker adds to in sums of its own
    joined_width: int  # blocks that lie side by side are run as one, up to this many threads wide; 0 if they cannot be
    shortest_segment: int  # a flat index with rows this long is split once a row; 0 for never
    most_copied: int  # up to this many ops, a second copy is made for contiguous tensors
    shortest_row: int  # lanes lie along a thread's own rows where those are this long; 0 for never
    only_along_rows: bool = False  # whether a kernel that has such rows gets no other copy

    @property
    def flat_axes(self) -> set[int]:
        """The axes along which the launch must have one thread."""
        return set(AXES) - self.form.facts.axes if self.form.private else set()

    def with_one_copy(self) -> Schedule:
        return self._replace(shortest_segment=0, most_copied=0, only_along_rows=True)

    def __str__(self) -> str:
        private, summed = (
            [self.form.uses[path].name for path in paths] for paths in (sorted(self.form.private), self.summed)
        )
        return f"lanes along {'xyz'[self.axis]}; joined width {self.joined_width}; private {private}; summed {summed}"


def choose_schedule(form: Form) -> Schedule:
    """Raises NotVectorised."""
    kernel, alone = form.kernel, not cooperates(form.kernel)
    _reject_obstacles(kernel)
    if alone and not form.facts.axes:
        raise NotVectorised("all of its threads do the same", kernel.span)
    axis = form.fastest_axis if alone else 0
    summed = [use.path for use in form.summed if use.scalar.bits >= 32]
    if not alone or form.facts.indices & parts_of((ops.GLOBAL_INDEX, axis)):
        joined_width = 0
    else:
        joined_width = _TILE_WIDTH if _transposes(form, axis) else _WIDEST_ROW
    small = _SMALL_KERNEL_WITH_LOOPS if any(map(is_loop, form.facts.sites)) else _SMALL_KERNEL
    # A short segment leaves lanes idle, which costs a large kernel more than its divisions would.
    shortest = _SHORTEST_SEGMENT if kernel.size() <= _SMALL_KERNEL else _SHORTEST_SEGMENT_OF_A_LARGE_KERNEL
    return Schedule(form, axis, summed, joined_width, shortest if alone else 0, small, _SHORTEST_ROW if alone else 0)


def _reject_obstacles(kernel: Function) -> None:
    for op in kernel.body.walk():
        if op.kind is ops.PRINT or op.kind is ops.TEXT:
            raise NotVectorised("it prints" if op.kind is ops.PRINT else "it has `__intrinsic_asm` text", op.span)
        for inner in op.regions[0].walk() if op.kind is ops.LOOP else ():
            if inner.kind is ops.COMPARE_EXCHANGE or (inner.kind is ops.ATOMIC and _is_tested(inner, op)):
                raise NotVectorised("a thread may wait here for another, which lanes in step cannot", inner.span)


def _is_tested(atomic: Op, loop: Op) -> bool:
    return atomic.result.type is not FLOAT and any(atomic.result in op.operands for op in loop.regions[0].walk())


def _transposes(form: Form, axis: int) -> bool:
    """Whether lanes cross the rows of a tensor that the threads of another axis run along."""
    return any(
        any(step_along(outer, axis) for outer in access.subscripts[:-1])
        and any(step_along(access.subscripts[-1], other) for other in set(AXES) - {axis})
        for use in form.uses.values()
        for access in use.accesses
    )
