"""Brings a function whose threads cooperate into a form that reverse mode can run backwards.

On the way back, a thread that had returned early would pass the first barrier too soon, and lanes that had left a loop
at different times would pair up wrongly. So every thread is brought to every barrier, and lanes leave loops together.
"""

from __future__ import annotations

from typing import NamedTuple

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.sites import sites_in
from kbuild.compiler.analysis.uniformity import divergent_ops
from kbuild.compiler.autodiff.activity import Activity
from kbuild.compiler.autodiff.shared_state import plan_shared_state
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import is_loop
from kbuild.compiler.ir.nodes import Function, FunctionKind, Op
from kbuild.compiler.passes.exits import remove_exits
from kbuild.compiler.passes.lane_masks import is_wave_op
from kbuild.compiler.passes.predicate import align_loops, any_thread, converge
from kbuild.compiler.passes.tidy import tidied
from kbuild.diagnostics import Diagnostic


class Reversible(NamedTuple):
    function: Function
    whole_block: bool  # whether all of a block's threads are known to reach its barriers


def _needs_block(op: Op) -> bool:
    has_stacks = is_loop(op) and op.attribute.replay is not None and bool(op.attribute.replay.stacks)
    return has_stacks or op.kind in (*ops.BARRIERS, ops.SAVE_SHARED, ops.RESTORE_SHARED)


def make_reversible(activity: Activity) -> Reversible | Diagnostic:
    """The activity's function, or why it cannot be reversed. Only its hand-derived callees may cooperate."""
    is_called = activity.primal.kind is not FunctionKind.KERNEL
    function = plan_shared_state(activity, is_called)
    hidden = _divergent_hidden_barriers(function, is_called)
    if hidden:
        reason = _mismatched_barrier(function, hidden[0], is_called)
        if reason:
            return reason
    else:
        function = _with_plain_loops(function, converge(function, _needs_block, any_thread, is_called))
    waves, barriers = OpSearch(is_wave_op), OpSearch(_needs_block)
    aligned = align_loops(function, lambda loop: waves(loop) and not barriers(loop), is_called)
    return Reversible(_with_plain_loops(function, aligned), not (is_called or hidden))


def _with_plain_loops(before: Function, after: Function) -> Function:
    return before if after is before else tidied(remove_exits(after))


def _divergent_hidden_barriers(function: Function, is_called: bool) -> list[Op]:
    """The calls with barriers that only some threads may make. Nothing can bring the others into those."""
    has_barrier = OpSearch(_needs_block)
    calls = [site for op, site in sites_in(function).items() if op.kind is ops.CALL and has_barrier(op)]
    divergent = divergent_ops(function, is_called) if calls else set()
    return [site.op for site in calls if not divergent.isdisjoint(site.around)]


def _mismatched_barrier(function: Function, call: Op, is_called: bool) -> Diagnostic | None:
    """The error, unless the threads that skip the call skip every barrier."""
    has_barrier, divergent, sites = OpSearch(_needs_block), divergent_ops(function, is_called), sites_in(function)
    guards = [op for op in sites[call].around if op in divergent]
    barriers = [site for op, site in sites.items() if _needs_block(op) or (op.kind is ops.CALL and has_barrier(op))]
    if not any(map(is_loop, guards)) and all(
        [op for op in site.chain if op in divergent] == guards and not site.excludes(sites[call]) for site in barriers
    ):
        return None
    message = "reverse mode cannot undo the barriers in this call, since threads may pass different numbers of them"
    return Diagnostic(message, call.span, "let every thread make the call, or let kbuild derive the function")
