"""Reverse mode of a loop. Each iteration is reversed by running it again from its starting state.

Only the state that the adjoints need counts, and often there is none. Otherwise checkpoints.py finds it. A loop whose
iterations are independent is spared that too: it runs once more as it is, each iteration forwards and back.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kbuild.compiler.analysis.pointers import base_of, origin_of
from kbuild.compiler.analysis.sites import sites_in
from kbuild.compiler.autodiff.checkpoints import (
    SharedState,
    reverse_in_stretches,
    reverse_with_stack,
    stack_depth,
    suits_stretches,
)
from kbuild.compiler.autodiff.independence import Order, order_of_derivatives
from kbuild.compiler.autodiff.output_states import OutputState, OutputStates
from kbuild.compiler.autodiff.recomputation import Recomputation
from kbuild.compiler.autodiff.shared_state import Replay
from kbuild.compiler.ir import control, ops, types
from kbuild.compiler.ir.calculus import derivative_type, no_derivative
from kbuild.compiler.ir.nodes import TRUE, Function, Op, Region, Value, constant, zero
from kbuild.compiler.ir.types import UINT, UINT64, Pointer
from kbuild.compiler.passes.dead_code import live_variables
from kbuild.compiler.passes.primal import scalar_at

# Runs some ops of a region forwards and back, given the adjoints of some values.
Sweep = Callable[[Region, Sequence[Op], Sequence[tuple[Value, Value]]], None]


def _variables_used(op: Op) -> list[Value]:
    pointers = [] if op.kind in ops.ADDRESS_STEPS else op.operands
    return [base_of(each) for each in pointers if isinstance(each.type, Pointer) and origin_of(each) is ops.VARIABLE]


def _outer_variables(inside: list[Op]) -> list[Value]:
    own = {op.result for op in inside if op.kind is ops.VARIABLE}
    return list(dict.fromkeys(variable for op in inside for variable in _variables_used(op) if variable not in own))


class Overwritten:
    """Tells whether a variable may hold something else by the time that a loop is reversed."""

    def __init__(self, function: Function) -> None:
        self.sites = sites_in(function)
        writes = [site for op, site in self.sites.items() if op.kind is not ops.LOAD]
        self.last_writes = {variable: site.position for site in writes for variable in _variables_used(site.op)}

    def __call__(self, variable: Value, loop: Op) -> bool:
        return self.last_writes.get(variable, 0) > self.sites[loop].position


class LoopReverser:
    def __init__(
        self, loop: Op, reverse: Recomputation, sweep: Sweep, overwritten: Overwritten, outputs: OutputStates
    ) -> None:
        self.outputs = outputs
        self.sweep = sweep
        self.overwritten = overwritten
        self.reverse = reverse
        self.builder = reverse.builder
        self.loop = loop
        (self.body,) = loop.regions
        self.replay: Replay = loop.attribute.replay or Replay()
        counted = loop.kind is ops.FOR
        self.is_counted = counted and not control.is_stepped(loop)  # its bounds tell how many iterations it has
        self.carried = control.carried(loop)
        self.initial = control.initial(loop)
        *self.iteration, end = self.body.ops
        leave = next(iter(control.exits_by(loop, ops.BREAK)), None)
        if leave and leave is not end:
            test = self.iteration.pop()
            assert test.regions[0].ops == [leave], "a prepared loop leaves only by a last `if (...) break`"
        self.following = end.operands if end.kind is ops.CONTINUE else self.carried
        self.leaving = leave.operands if leave else ()
        narrow = counted and types.layout(loop.operands[0].type).size <= 4
        self.index_type = UINT if narrow else UINT64
        inside = list(self.body.walk())
        self.used = _outer_variables(inside)
        self.written = _outer_variables([op for op in inside if op.kind is not ops.LOAD])

    def forwards(self) -> Sequence[Value]:
        reverse, builder = self.reverse, self.builder
        changing = [variable for variable in self.used if self.overwritten(variable, self.loop)]
        self.on_entry = {variable: reverse.keep(builder.load(reverse.get(variable))) for variable in changing}
        for variable, stack in self._shared_stacks():
            reverse.copies.copy(variable, builder.member(stack, 0))
        if self.is_counted:
            return reverse.rewrite(self.loop)
        self.iterations = reverse.keep(zero(self.index_type))
        with builder.inside(reverse.region_like(self.body)) as body:
            builder.store(self.iterations, builder.add(builder.load(self.iterations), 1))
            reverse.rewrite_all(self.body.ops)
        builder.span = self.loop.span
        add = builder.for_ if self.loop.kind is ops.FOR else builder.loop
        return add(body, *reverse.operands(self.loop), hints=self.loop.attribute)

    def _shared_stacks(self) -> list[tuple[Value, Value]]:
        return [(self.reverse.address_of(one), self.reverse.address_of(stack)) for one, stack in self.replay.stacks]

    def _count(self) -> Value:
        builder = self.builder
        if not self.is_counted:
            return builder.load(self.iterations)
        start, stop, step = self.reverse.operands(self.loop)[:3]
        first, last, stride = (builder.cast(each, self.index_type) for each in (start, stop, step))
        count = builder.sub(last, first)
        if stride is not constant(stride.type, 1):
            count = builder.add(builder.div(builder.sub(count, 1), stride), 1)
        return builder.named(builder.select(builder.lt(start, stop), count, zero(self.index_type)), "iterations")

    def _enter(self, state: Sequence[Value]) -> None:
        """Binds the body's arguments to what their variables hold."""
        for argument, variable in zip(self.body.arguments, [*self.counter, *state], strict=True):
            self.reverse.values[argument] = self.builder.load(variable)
        if self.replay.refills:  # out of their order, iterations lack the barriers that kept them apart
            self.reverse.synchronise_like(self.loop)

    def _run(self, iteration: Region, index: Value) -> None:
        """Adds iteration number `index`. `iteration` is a copy of the body, forwards or both ways."""
        builder = self.builder
        for variable in self.counter:
            builder.store(variable, self._counter_at(index))
        builder.splice(iteration)

    def _counter_at(self, index: Value) -> Value:
        start, _, step = self.reverse.operands(self.loop)[:3]
        return self.builder.add(start, self.builder.mul(self.builder.cast(index, start.type), step))

    def backwards(self) -> None:
        with self.reverse.skipping(self.replay.skipped):
            self._backwards()

    def _backwards(self) -> None:
        reverse, builder, adjoints = self.reverse, self.builder, self.reverse.adjoints
        here, totals = adjoints.region, [adjoints.total(result) for result in self.loop.results]
        counted = self.loop.kind is ops.FOR
        # The adjoints of what an iteration passes on: by `continue`, and in the last iteration of a `loop`, by `break`.
        following = [
            builder.variable(derivative_type(each.type), each.name and f"d_{each.name}", no_derivative(each.type))
            for each in self.carried
        ]
        leaving = [] if counted else [builder.variable(total.type) for total in totals]
        for variable, total in zip(following if counted else leaving, totals, strict=True):
            builder.store(variable, total)
        for variable, kept in self.on_entry.items():
            builder.store(reverse.get(variable), builder.load(kept))
        state = [
            builder.variable(each.type, each.name, reverse.get(first))
            for each, first in zip(self.carried, self.initial, strict=True)
        ]
        counters = self.body.arguments[:1] if counted else ()
        self.counter = [builder.variable(each.type, each.name) for each in counters]

        with (
            builder.inside(Region()) as reversed_iteration,
            reverse.scope(self.body),
            reverse.long_sums.reversing(self.loop),
        ):
            self._enter(state)
            seeds = zip((*self.following, *self.leaving), map(builder.load, following + leaving), strict=True)
            self.sweep(self.body, self.iteration, list(seeds))
            for variable, total in zip(following, [adjoints.total(each) for each in self.carried], strict=True):
                builder.store(variable, total)
            for variable, total in zip(leaving, totals, strict=False):
                builder.store(variable, zero(total.type))

        builder.span = self.loop.span
        self._run_all(reversed_iteration, state)
        adjoints.region = here
        for first, variable in zip(self.initial, following, strict=True):
            adjoints.add(first, builder.load(variable))

    def _run_all(self, reversed_iteration: Region, state: list[Value]) -> None:
        reverse, builder = self.reverse, self.builder
        candidates = [*state, *map(reverse.get, self.written)]
        needed = live_variables(reversed_iteration, candidates, [], reverse.effects)
        replays = bool(needed or self.replay.stacks)
        may_keep_order = self.loop.kind is ops.FOR and not self.written and self.replay.may_keep_order
        order = order_of_derivatives(self.loop, reverse.activity) if may_keep_order else Order.REVERSED
        if order is Order.ANY or (order is Order.BY_STORES and not replays):
            self._run_as_written(reversed_iteration, state, order)
        elif replays:
            self._run_from_checkpoints(reversed_iteration, state, candidates, needed)
        else:
            count = self._count()
            with builder.counting(count, "done") as done:
                self._run(reversed_iteration, builder.named(builder.sub(builder.sub(count, 1), done), "iteration"))

    def _run_as_written(self, reversed_iteration: Region, state: list[Value], order: Order) -> None:
        """Keeps the loop's own bounds. Where stores may meet, the counter is mirrored unless `keeps_order` holds."""
        builder = self.builder
        counter = Value(self.body.arguments[0].type, self.body.arguments[0].name)
        ends = None if order is Order.ANY else self._sum_of_ends()
        with builder.inside(Region(counter)) as body:
            if ends:
                counter = builder.select(builder.value(ops.KEEPS_ORDER), counter, builder.sub(ends, counter))
            builder.store(self.counter[0], counter)
            builder.splice(reversed_iteration)
            self._pass_on(state)
        builder.for_(body, *self.reverse.operands(self.loop)[:3], hints=ops.Loop(test=self.loop.attribute.test))

    def _run_from_checkpoints(
        self, reversed_iteration: Region, state: list[Value], candidates: list[Value], read: list[Value]
    ) -> None:
        """`read` has those of the `candidates` that a reversed iteration reads."""
        builder, hints, stored = self.builder, self.loop.attribute, self._stored_states(state, read)

        def advance(index: Value) -> None:
            self._run(self._advance(state), index)

        def reverse(index: Value) -> None:
            self._load_states(stored, index)
            self._run(reversed_iteration, index)

        # A checkpoint also holds all that it takes to work those out.
        needed = live_variables(self._advance(state), candidates, read, self.reverse.effects)
        count, depths = self._count(), [types.member_count(stack.type) for _, stack in self.replay.stacks]
        depth = min([stack_depth(count, needed, hints), *depths])
        if suits_stretches(needed) and not self.replay.stacks and not self.replay.refills:
            reverse_in_stretches(builder, count, needed, depth, hints, advance, reverse)
        else:
            shared = SharedState(self._shared_stacks(), self.reverse.copies.copy)
            reverse_with_stack(builder, count, needed, shared, depth, advance, reverse)

    def _stored_states(self, state: list[Value], needed: list[Value]) -> list[tuple[Value, Value, OutputState]]:
        """Each needed variable, with its first value and its output. There are none unless all have an output."""
        outputs = self.outputs.of(self.loop) if self.is_counted and not self.replay.stacks else {}
        triples = zip(state, self.initial, map(outputs.get, self.carried), strict=True)
        found = [(variable, first, output) for variable, first, output in triples if output and variable in needed]
        return found if len(found) == len(needed) else []

    def _load_states(self, stored: list[tuple[Value, Value, OutputState]], index: Value) -> None:
        """Where these loads run, nothing needs the checkpoints, and they go as dead code."""
        builder, reverse = self.builder, self.reverse
        for variable, first, (view, subscripts, is_late) in stored:
            with builder.when(builder.value(ops.KEEPS_ORDER)):
                builder.store(variable, reverse.get(first))
                with builder.when(builder.lt(0, index) if is_late else TRUE):
                    known = {self.body.arguments[0]: self._counter_at(builder.sub(index, int(is_late)))}
                    tensor, *at = (reverse.recompute(each, known) for each in (view, *subscripts))
                    builder.store(variable, builder.load(scalar_at(builder, builder.extract(tensor, 0), at)))

    def _advance(self, state: list[Value]) -> Region:
        """A new copy of an iteration that only runs forwards."""
        with self.builder.inside(Region()) as advance:
            self._enter(state)
            self.reverse.rewrite_all(self.iteration)
            self._pass_on(state)
        self.builder.span = self.loop.span
        return advance

    def _sum_of_ends(self) -> Value:
        """The counter's first value plus its last. Less the counter, that goes through the same values backwards."""
        builder, (start, stop, step) = self.builder, self.reverse.operands(self.loop)[:3]
        if self.is_counted and step is constant(step.type, 1):
            return builder.add(start, builder.sub(stop, 1))
        steps = builder.cast(builder.sub(self._count(), 1), start.type)
        return builder.add(builder.add(start, start), builder.mul(steps, step))

    def _pass_on(self, state: list[Value]) -> None:
        for variable, value in zip(state, [*map(self.reverse.get, self.following)], strict=True):
            self.builder.store(variable, value)
