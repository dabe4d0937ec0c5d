"""Brings all of a warp's lanes to a barrier that any of them reaches.

    if %c { a; barrier; b }        =>        if (wave_ballot %c) != 0 { if %c { a }; barrier; if %c { b } }

Otherwise the lanes that skip it may wait at a wave op for those that wait at the barrier, and a GPU would hang.
"""

from __future__ import annotations

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, Op
from kbuild.compiler.passes.inline import Inliner
from kbuild.compiler.passes.predicate import any_lane, converge


def _is_barrier(op: Op) -> bool:
    return op.kind is ops.BARRIER


def converge_barriers(kernel: Function) -> Function:
    """The kernel with its divergent barriers predicated; the same object if its threads surely agree about each."""
    barriers = OpSearch(_is_barrier)
    if all(map(_is_barrier, filter(barriers, kernel.body.ops))):
        return kernel
    plain = Inliner(lambda callee, arguments: barriers(callee)).inline(kernel)
    converged = converge(plain, _is_barrier, any_lane)
    return kernel if converged is plain else converged
