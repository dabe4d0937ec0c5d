"""Brings all of a warp's lanes to a barrier that any of them reaches.

    if %c { a; barrier; b }        =>        if (wave_ballot %c) != 0 { if %c { a }; barrier; if %c { b } }

Otherwise the lanes that skip it may wait at a wave op for those that wait at the barrier, and a GPU would hang.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.uniformity import divergent_ops
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import receivers
from kbuild.compiler.ir.nodes import FALSE, TRUE, Function, Op, Region, Value, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import BOOL
from kbuild.compiler.passes.exits import open_counted_loops, remove_loop_exits
from kbuild.compiler.passes.inline import Inliner
from kbuild.compiler.passes.tidy import tidied


def converge_barriers(kernel: Function) -> Function:
    """The kernel with its divergent barriers predicated; the same object if its threads surely agree about each."""
    barriers = OpSearch(lambda op: op.kind is ops.BARRIER)
    if all(op.kind is ops.BARRIER for op in filter(barriers, kernel.body.ops)):
        return kernel
    plain = Inliner(lambda callee, arguments: barriers(callee)).inline(kernel)
    plain = tidied(remove_loop_exits(open_counted_loops(plain, barriers), barriers))
    divergent = set(filter(barriers, divergent_ops(plain)))
    return tidied(_Predicate(plain, barriers, divergent).run()) if divergent else kernel


class _Predicate(Rewriter):
    """Predicates divergent ops: every lane follows their control flow, but only the active ones do anything."""

    def __init__(self, kernel: Function, barriers: OpSearch, divergent: set[Op]) -> None:
        super().__init__(kernel, {})
        self.barriers = barriers
        self.divergent = divergent
        self.variables: dict[Op, list[Value]] = {}  # that stand for where each terminator's operands go
        self.running: dict[Op, Value] = {}  # for each `break`, the flag that it clears

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op in self.variables:
            for variable, value in zip(self.variables[op], self.operands(op), strict=True):
                self.builder.store(variable, value)
            if op in self.running:
                self.builder.store(self.running[op], FALSE)
            return ()
        return self._compound(op, TRUE) if op in self.divergent else super().rewrite(op)

    def _any(self, active: Value) -> Value:
        return self.builder.ne(self.builder.value(ops.WAVE_BALLOT, self.builder.value(ops.ACTIVE_MASK), active), 0)

    def _compound(self, op: Op, active: Value) -> tuple[Value, ...]:
        builder = self.builder
        passed = (*op.regions[0].arguments, *op.results)
        variables = {value: builder.variable(value.type, value.name) for value in passed}
        self.variables |= {sender: [variables[each] for each in targets] for sender, (targets,) in receivers(op)}
        if op.kind is ops.IF:
            condition = self.get(op.operands[0])
            for arm, chosen in zip(op.regions, (condition, builder.not_(condition)), strict=True):
                taking = builder.and_(active, chosen)
                with builder.when(self._any(taking) if self.barriers(arm) else TRUE):
                    self._copy(arm.ops, taking)
        else:
            self.rewrite(op)  # stores its initial values
            running = builder.variable(BOOL, "running", active)
            self.running |= {end: running for end, _ in receivers(op) if end.kind is ops.BREAK}
            with builder.inside(Region()) as body:
                active = builder.load(running)
                with builder.when(builder.not_(self._any(active))):
                    builder.op(ops.BREAK)
                self.values |= {each: builder.load(variables[each]) for each in op.regions[0].arguments}
                self._copy(op.regions[0].ops, active)
            builder.loop(body)
        return tuple(builder.load(variables[result]) for result in op.results)

    def _copy(self, old_ops: Sequence[Op], active: Value) -> None:
        self.rewrite_all(op for op in old_ops if op.kind is ops.VARIABLE)  # they outlive the guards
        for has_barrier, group in groupby((op for op in old_ops if op.kind is not ops.VARIABLE), self.barriers):
            if not has_barrier:
                self._guarded(list(group), active)
                continue
            for op in group:
                results = self._compound(op, active) if op.regions else self.builder.op(ops.BARRIER)
                self.values.update(zip(op.results, results, strict=True))

    def _guarded(self, run: list[Op], active: Value) -> None:
        builder, results = self.builder, [result for op in run for result in op.results]
        with builder.inside(Region()) as taken:
            self.rewrite_all(run)
            builder.op(ops.YIELD, *map(self.get, results))
        with builder.inside(Region()) as skipped:
            builder.op(ops.YIELD, *(zero(result.type) for result in results))
        self.values.update(zip(results, builder.if_(active, taken, skipped), strict=True))
