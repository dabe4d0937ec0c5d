"""Says a thread's place by its index in the whole launch alone, so that a tiled variant may run it in any block.

    %t[block_index, thread_index]      ->      %t[global_index / block_size, global_index % block_size]

`block_size` and `grid_size` stay those of the user's launch. flat_indices.py then lets four threads share a division.
"""

from __future__ import annotations

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, Op, Value
from kbuild.compiler.optimise.canonical import CanonicalSums

_PARTS = {ops.BLOCK_INDEX: ops.DIV, ops.THREAD_INDEX: ops.MOD}


def with_global_indices(kernel: Function) -> Function:
    has_parts = any(op.kind in _PARTS for op in kernel.body.walk())
    return _ByGlobalIndex(kernel, {}).run() if has_parts else kernel


class _ByGlobalIndex(CanonicalSums):
    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op.kind not in _PARTS:
            return super().rewrite(op)
        index, size = (self.builder.value(kind, attribute=op.attribute) for kind in (ops.GLOBAL_INDEX, ops.BLOCK_SIZE))
        return self.builder.op(_PARTS[op.kind], index, size)
