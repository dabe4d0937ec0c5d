"""Brings every thread to the ops that need them all, with only the active ones doing anything else.

    if %c { a; barrier; b }        =>        if %c { a }; barrier; if %c { b }

A loop whose length differs between threads goes on until the last of them has left it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby

from kbuild.compiler.analysis.effects import may_run_early
from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.uniformity import divergent_ops
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.collectives import identity
from kbuild.compiler.ir.control import carried, destinations, exits_by, initial, is_loop, steering_operands
from kbuild.compiler.ir.nodes import FALSE, TRUE, Function, Op, Region, Value, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import BOOL, UINT, has_floats
from kbuild.compiler.passes.exits import open_counted_loops, remove_loop_exits
from kbuild.compiler.passes.tidy import tidied

# Whether a condition holds in any of the threads that must stay together.
Vote = Callable[[Builder, Value], Value]


def any_lane(builder: Builder, condition: Value) -> Value:
    return builder.ne(builder.value(ops.WAVE_BALLOT, builder.value(ops.ACTIVE_MASK), condition), 0)


def any_thread(builder: Builder, condition: Value) -> Value:
    return builder.ne(builder.value(ops.BLOCK_REDUCE, builder.cast(condition, UINT), attribute=ops.MAX), 0)


def converge(function: Function, needs_all: Callable[[Op], bool], vote: Vote, is_called: bool = False) -> Function:
    """The function with no divergence around the ops that `needs_all` picks; the same object if it had none.

    Those ops must be in its own body. Threads that return are not brought back.
    """
    holds = OpSearch(needs_all)
    if not any(op.regions and holds(op) for op in function.body.ops):
        return function
    plain = tidied(_with_plain_exits(function, holds))
    divergent = set(filter(holds, divergent_ops(plain, is_called)))
    return tidied(_Predicate(plain, holds, divergent, vote).run()) if divergent else function


def align_loops(function: Function, chosen: Callable[[Op], bool], is_called: bool) -> Function:
    """Makes a warp's lanes leave each chosen loop together. The function must have been through `remove_exits`."""
    if not any(is_loop(op) and chosen(op) for op in function.body.walk()):
        return function
    divergent = {op for op in divergent_ops(function, is_called) if is_loop(op) and chosen(op)}
    return tidied(_Predicate(function, lambda op: False, divergent, any_lane).run()) if divergent else function


def _with_plain_exits(function: Function, chosen: Callable[[Op], bool]) -> Function:
    opened = open_counted_loops(function, lambda loop: chosen(loop) and bool(exits_by(loop, ops.BREAK)))
    return remove_loop_exits(opened, chosen)


class _Predicate(Rewriter):
    def __init__(self, function: Function, holds: Callable[[Op], bool], divergent: set[Op], vote: Vote) -> None:
        super().__init__(function, {})
        self.holds, self.divergent, self.vote = holds, divergent, vote
        self.variables: dict[Op, list[Value]] = {}  # that stand for where each terminator's operands go
        self.running: dict[Op, Value] = {}  # for each `break`, the flag that it clears
        self.partial: set[Value] = set()  # the values that only the active threads have

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op in self.variables:
            self._pass_on(op)
            return ()
        return self._compound(op, TRUE) if op in self.divergent else super().rewrite(op)

    def _pass_on(self, sender: Op) -> None:
        values = initial(sender) if is_loop(sender) else sender.operands
        for variable, value in zip(self.variables[sender], values, strict=True):
            self.builder.store(variable, self.get(value))
        if sender in self.running:
            self.builder.store(self.running[sender], FALSE)

    def _is_uniform(self, op: Op) -> bool:
        """Whether every thread can follow a branch or a `for` as it is."""
        return op not in self.divergent and op.kind is not ops.LOOP and self.partial.isdisjoint(steering_operands(op))

    def _compound(self, op: Op, active: Value) -> tuple[Value, ...]:
        builder, is_uniform = self.builder, self._is_uniform(op)
        passed = (*carried(op), *op.results)
        variables = {value: builder.variable(value.type, value.name, zero(value.type)) for value in passed}
        self.partial.update(passed)
        self.variables |= {
            sender: [variables[each] for each in targets] for sender, targets in destinations(op).items()
        }
        if is_loop(op):
            self._pass_on(op)
            (self._uniform_loop if is_uniform else self._voting_loop)(op, active, variables)
        elif op.kind is ops.IF:
            self._branch(op, active, is_uniform)
        else:
            self.variables |= {arm.ops[-1]: [] for arm in op.regions if arm.ops[-1].kind is ops.YIELD}
            builder.op(op.kind, regions=tuple(self._arm(arm, active) for arm in op.regions))
        return tuple(builder.load(variables[each]) for each in (carried(op) if op.kind is ops.FOR else op.results))

    def _arm(self, old: Region, active: Value) -> Region:
        with self.builder.inside(Region()) as arm:
            self._copy(old.ops, active)
        self.builder.close(arm)
        return arm

    def _branch(self, op: Op, active: Value, is_uniform: bool) -> None:
        builder, condition = self.builder, self.get(op.operands[0])
        if is_uniform:
            builder.if_(condition, *(self._arm(arm, active) for arm in op.regions))
            return
        for arm, chosen in zip(op.regions, (condition, builder.not_(condition)), strict=True):
            taking = builder.and_(active, chosen)
            # Other warps may have no part in the arm, and so must pass none of its barriers.
            is_voted = self.vote is any_lane and any(map(self.holds, arm.ops))
            with builder.when(any_lane(builder, taking) if is_voted else TRUE):
                self._copy(arm.ops, taking)

    def _uniform_loop(self, op: Op, active: Value, variables: dict[Value, Value]) -> None:
        builder, counter = self.builder, op.regions[0].arguments[0]
        self.values[counter] = Value(counter.type, counter.name)
        with builder.inside(Region(self.values[counter])) as body:
            self._iterate(op, active, variables)
        builder.for_(body, *self.operands(op)[:3], hints=op.attribute)

    def _voting_loop(self, op: Op, active: Value, variables: dict[Value, Value]) -> None:
        builder, counters = self.builder, op.regions[0].arguments[:1] if op.kind is ops.FOR else ()
        running = builder.variable(BOOL, "running", active)
        self.running |= dict.fromkeys(exits_by(op, ops.BREAK), running)
        self.partial.update(counters)
        counts = {each: builder.variable(each.type, each.name, self.get(op.operands[0])) for each in counters}
        with builder.inside(Region()) as body:
            for counter, count in counts.items():
                at, (_, stop, step, *_) = builder.load(count), self.operands(op)
                is_within = builder.value(op.attribute.test or ops.LT, at, stop)
                builder.store(running, builder.and_(builder.load(running), is_within))
                builder.store(count, builder.add(at, step))
                self.values[counter] = at
            active = builder.load(running)
            with builder.when(builder.not_(self.vote(builder, active))):
                builder.op(ops.BREAK)
            self._iterate(op, active, variables)
        builder.loop(body, hints=op.attribute._replace(test=None, unroll=None))

    def _iterate(self, loop: Op, active: Value, variables: dict[Value, Value]) -> None:
        self.values |= {each: self.builder.load(variables[each]) for each in carried(loop)}
        self._copy(loop.regions[0].ops, active)
        self.builder.span = loop.span

    def _copy(self, old_ops: Sequence[Op], active: Value) -> None:
        self.rewrite_all(op for op in old_ops if op.kind is ops.VARIABLE)  # they outlive the guards
        for needs_all, group in groupby((op for op in old_ops if op.kind is not ops.VARIABLE), self.holds):
            if not needs_all:
                self._guarded(list(group), active)
                continue
            for op in group:
                self.builder.span = op.span
                results = self._compound(op, active) if op.regions else self._with_everyone(op, active)
                self.values.update(zip(op.results, results, strict=True))
                self.partial.update(op.results)

    def _with_everyone(self, op: Op, active: Value) -> tuple[Value, ...]:
        if op.operands and op.kind not in ops.BLOCK_COLLECTIVES:  # its first operand is for this
            return self.builder.op(op.kind, active, *self.operands(op)[1:], attribute=op.attribute)
        given = [self.builder.select(active, each, identity(op.attribute, each.type)) for each in self.operands(op)]
        return self.builder.op(op.kind, *given, attribute=op.attribute)

    def _guarded(self, run: list[Op], active: Value) -> None:
        """Addresses and subscripts are worked out again after the guard, so that analyses can follow them."""
        builder = self.builder
        repeated = [op for op in run if may_run_early(op) and not has_floats(op.result.type)]
        results = [result for op in run for result in op.results]
        self.partial.update(set(results) - {op.result for op in repeated})
        self.partial.update(op.result for op in repeated if not self.partial.isdisjoint(op.operands))
        with builder.inside(Region()) as taken:
            self.rewrite_all(run)
            builder.op(ops.YIELD, *map(self.get, results))
        with builder.inside(Region()) as skipped:
            builder.op(ops.YIELD, *(zero(result.type) for result in results))
        self.values.update(zip(results, builder.if_(active, taken, skipped), strict=True))
        self.rewrite_all(repeated)
