"""Checks that a warp's matrices have all of its lanes, wherever that is in doubt.

if %c { multiply ... }      ->      if %c { needs_warp (popcount active_mask);  multiply ... }
"""

from __future__ import annotations

from collections.abc import Iterable

from kbuild.compiler.analysis.uniformity import Varies, among_threads
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, Op
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import INT64
from kbuild.compiler.passes.device_ops import NEEDS_WARP


def with_whole_warps(kernel: Function, is_called: bool) -> Function:
    """Its ops on matrices must all be in its own body."""
    return _Checker(kernel, is_called).run()


class _Checker(Rewriter):
    def __init__(self, kernel: Function, is_called: bool) -> None:
        super().__init__(kernel, {})
        threads = among_threads(kernel, is_called)
        users = [op for op in kernel.body.walk() if op.kind in ops.MATRIX_OPS]
        self.doubtful = {op for op in users if threads.reached(op) & Varies.THREAD}
        if everyone := next((op for op in users if op not in self.doubtful), None):
            self._check(everyone)  # the block's last warp may be short

    def _check(self, user: Op) -> None:
        builder = self.builder
        builder.span = user.span
        builder.op(NEEDS_WARP, builder.cast(builder.value(ops.POPCOUNT, builder.value(ops.ACTIVE_MASK)), INT64))

    def rewrite_all(self, old_ops: Iterable[Op]) -> None:
        is_checked = False
        for op in old_ops:
            if op in self.doubtful and not is_checked:
                self._check(op)
            is_checked = (is_checked or op in self.doubtful) and not op.regions
            super().rewrite_all([op])
