"""Says a thread's place by its index in the whole launch alone, so that a tiled variant may run it in any block.

    %t[block_index, thread_index]      ->      %t[global_index / block_size, global_index % block_size]

`block_size` and `grid_size` stay those of the user's launch. flat_indices.py then lets four threads share a division.
"""

from __future__ import annotations

from kbuild.compiler.indices.terms import all_of, launch_size
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, Op, Value
from kbuild.compiler.optimise.canonical import CanonicalSums
from kbuild.compiler.optimise.form import Form

_PARTS = {ops.BLOCK_INDEX: ops.DIV, ops.THREAD_INDEX: ops.MOD}


def axes_of_blocks(form: Form) -> set[int]:
    """Those along which threads ask only for their block's index, so that a block is meant to have one thread."""
    indices = form.facts.indices
    return {axis for axis in form.facts.axes if {kind for kind, own in indices if own == axis} == {ops.BLOCK_INDEX}}


def with_global_indices(form: Form) -> Form:
    if not any(kind in _PARTS for kind, _ in form.facts.indices):
        return form
    flat = axes_of_blocks(form)
    condition = all_of(launch_size(ops.BLOCK_SIZE, axis).at_most(1) for axis in sorted(flat))
    return form.rewritten(_ByGlobalIndex(form.kernel, flat).run()).assuming(condition)


class _ByGlobalIndex(CanonicalSums):
    def __init__(self, kernel: Function, flat: set[int]) -> None:
        super().__init__(kernel, {})
        self.flat = flat

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op.kind not in _PARTS:
            return super().rewrite(op)
        index, size = (self.builder.value(kind, attribute=op.attribute) for kind in (ops.GLOBAL_INDEX, ops.BLOCK_SIZE))
        return (index,) if op.attribute in self.flat else self.builder.op(_PARTS[op.kind], index, size)
