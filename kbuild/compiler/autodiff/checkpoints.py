"""Reverses a loop of any length in bounded memory.

Each turn is reversed by running it again from its starting state. Only the state that the adjoints need counts, and
often there is none. Otherwise a stack holds states: one for every turn where they fit, and else spaced by Griewank's
binomial rule. With room for s states, and no turn run more than r times, that reverses C(s + r, r) turns.

A loop whose turns are independent is spared all that: it runs once more as it is, each turn forwards and back.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

from kbuild.compiler.analysis.pointers import base_of, origin_of
from kbuild.compiler.autodiff.independence import has_independent_turns
from kbuild.compiler.autodiff.sites import sites_in
from kbuild.compiler.ir import control, ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.control import loop_exits
from kbuild.compiler.ir.nodes import Constant, Function, Op, Region, Value, constant, pointee, zero
from kbuild.compiler.ir.types import FLOAT, UINT, UINT64, Pointer, Type
from kbuild.compiler.passes.dead_code import live_variables

if TYPE_CHECKING:
    from kbuild.compiler.autodiff.reverse import Reverse

_DEPTH = 64  # of the stack, unless the loop's length or [MaxIters] says that more would hold every turn
_MAX_DEPTH = 1024
_STACK_BYTES = 16 << 10
_LARGE_STATE_DEPTH = 8  # runs no turn of 100,000 more than 12 times
_LARGE_STACK_BYTES = 128 << 10


def _variables_used(op: Op) -> list[Value]:
    pointers = [] if op.kind in (ops.MEMBER, ops.OFFSET) else op.operands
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


@cache
def _stride(type: Type) -> Function:
    """How many turns to run before the next checkpoint, with `distance` to go and room for `free` more."""
    distance, free = Value(type, "distance"), Value(type, "free")
    builder = Builder(Function("checkpoint_stride", Region(distance, free), type))
    with builder.when(builder.eq(free, 0)):
        builder.op(ops.RETURN, distance)
    with builder.when(builder.lt(distance, builder.add(free, 2))):
        builder.op(ops.RETURN, constant(type, 1))
    turns, room = (builder.add(builder.cast(each, FLOAT), 1) for each in (distance, free))
    runs, reach = Value(FLOAT, "runs"), Value(FLOAT, "reach")
    with builder.inside(Region(runs, reach)) as search:
        with builder.when(builder.not_(builder.lt(reach, turns))):
            builder.op(ops.BREAK, runs)
        more = builder.add(runs, 1)
        builder.op(ops.CONTINUE, more, builder.div(builder.mul(reach, builder.add(room, more)), more))
    (enough,) = builder.loop(search, zero(FLOAT), constant(FLOAT, 1))
    share = builder.div(builder.mul(turns, enough), builder.add(room, enough))
    builder.op(ops.RETURN, builder.arithmetic(ops.CLAMP, builder.cast(share, type), 1, distance))
    return builder.function


@contextmanager
def _counting(builder: Builder, count: Value, name: str) -> Iterator[Value]:
    counter = Value(count.type, name)
    with builder.inside(Region(counter)) as body:
        yield counter
    builder.for_(body, zero(count.type), count, constant(count.type, 1))


class LoopReverser:
    def __init__(self, reverse: Reverse, loop: Op) -> None:
        self.reverse = reverse
        self.builder = reverse.builder
        self.loop = loop
        (self.body,) = loop.regions
        counted = loop.kind is ops.FOR
        self.is_counted = counted and not control.is_stepped(loop)  # its bounds tell how many turns it has
        self.carried = control.carried(loop)
        self.initial = control.initial(loop)
        *self.turn, end = self.body.ops
        leave = next((each for each in loop_exits(self.body) if each.kind is ops.BREAK), None)
        if leave and leave is not end:
            test = self.turn.pop()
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
        changing = [variable for variable in self.used if reverse.overwritten(variable, self.loop)]
        self.on_entry = {variable: reverse.keep(builder.load(reverse.get(variable))) for variable in changing}
        if self.is_counted:
            return reverse.rewrite(self.loop)
        self.turns = reverse.keep(zero(self.index_type))
        with builder.inside(reverse.region_like(self.body)) as body:
            builder.store(self.turns, builder.add(builder.load(self.turns), 1))
            reverse.rewrite_all(self.body.ops)
        builder.span = self.loop.span
        add = builder.for_ if self.loop.kind is ops.FOR else builder.loop
        return add(body, *reverse.operands(self.loop), hints=self.loop.attribute)

    def _count(self) -> Value:
        builder = self.builder
        if not self.is_counted:
            return builder.load(self.turns)
        start, stop, step = self.reverse.operands(self.loop)[:3]
        first, last, stride = (builder.cast(each, self.index_type) for each in (start, stop, step))
        count = builder.sub(last, first)
        if stride is not constant(stride.type, 1):
            count = builder.add(builder.div(builder.sub(count, 1), stride), 1)
        return builder.named(builder.select(builder.lt(start, stop), count, zero(self.index_type)), "turns")

    def _enter(self, state: Sequence[Value]) -> None:
        """Binds the body's arguments to what their variables hold."""
        for argument, variable in zip(self.body.arguments, [*self.counter, *state], strict=True):
            self.reverse.values[argument] = self.builder.load(variable)

    def _run(self, turn: Region, index: Value) -> None:
        """`turn` is a copy of the body, forwards or both ways."""
        builder = self.builder
        for variable in self.counter:
            start, _, step = self.reverse.operands(self.loop)[:3]
            builder.store(variable, builder.add(start, builder.mul(builder.cast(index, start.type), step)))
        builder.splice(turn)

    def backwards(self) -> None:
        reverse, builder, adjoints = self.reverse, self.builder, self.reverse.adjoints
        here, totals = adjoints.region, [adjoints.total(result) for result in self.loop.results]
        counted = self.loop.kind is ops.FOR
        # The adjoints of what a turn passes on: by `continue`, and in the last turn of a `loop`, by `break`.
        following = [
            builder.variable(each.type, each.name and f"d_{each.name}", zero(each.type)) for each in self.carried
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
        self.counter = [builder.variable(each.type, each.name) for each in self.body.arguments[:counted]]

        with builder.inside(Region()) as reversed_turn, reverse.scope(self.body):
            self._enter(state)
            seeds = zip((*self.following, *self.leaving), map(builder.load, following + leaving), strict=True)
            reverse.sweep(self.body, self.turn, list(seeds))
            for variable, total in zip(following, [adjoints.total(each) for each in self.carried], strict=True):
                builder.store(variable, total)
            for variable, total in zip(leaving, totals, strict=False):
                builder.store(variable, zero(total.type))

        builder.span = self.loop.span
        self._run_all(reversed_turn, state)
        adjoints.region = here
        for first, variable in zip(self.initial, following, strict=True):
            adjoints.add(first, builder.load(variable))

    def _run_all(self, reversed_turn: Region, state: list[Value]) -> None:
        reverse, builder = self.reverse, self.builder
        candidates = [*state, *map(reverse.get, self.written)]
        needed = live_variables(reversed_turn, candidates, [], reverse.effects)
        replays = bool(needed) or self.loop in reverse.replayed_from_start
        may_keep_order = self.loop.kind is ops.FOR and not self.written and (replays or not self.is_counted)
        if may_keep_order and has_independent_turns(self.loop, reverse.activity):
            counter = Value(self.body.arguments[0].type, self.body.arguments[0].name)
            with builder.inside(Region(counter)) as body:
                builder.store(self.counter[0], counter)
                builder.splice(reversed_turn)
                self._pass_on(state)
            builder.for_(body, *reverse.operands(self.loop)[:3], hints=ops.Loop(test=self.loop.attribute.test))
        elif replays:
            with builder.inside(Region()) as advance:
                self._enter(state)
                reverse.rewrite_all(self.turn)
                self._pass_on(state)
            builder.span = self.loop.span
            # The state that a reversed turn reads, and all that it takes to work that out.
            self._with_stack(live_variables(advance, candidates, needed, reverse.effects), advance, reversed_turn)
        else:
            count = self._count()
            with _counting(builder, count, "done") as done:
                self._run(reversed_turn, builder.named(builder.sub(builder.sub(count, 1), done), "turn"))

    def _pass_on(self, state: list[Value]) -> None:
        for variable, value in zip(state, [*map(self.reverse.get, self.following)], strict=True):
            self.builder.store(variable, value)

    def _depth(self, count: Value, state: list[Value]) -> int:
        if self.loop in self.reverse.replayed_from_start:
            return 1
        hinted = max((self.loop.attribute.max_iterations or 0) + 1, _DEPTH)
        wanted = min(int(count.number) if isinstance(count, Constant) else hinted, _MAX_DEPTH)
        size = sum(types.layout(pointee(variable)).size for variable in state)
        affordable = max(_STACK_BYTES // size, min(_LARGE_STACK_BYTES // size, _LARGE_STATE_DEPTH), 2)
        return max(min(wanted, affordable), 1)

    def _with_stack(self, state: list[Value], advance: Region, reversed_turn: Region) -> None:
        """
        push(0)
        for wanted in reversed(range(count)):
            index, state = the top of the stack
            while index < wanted:
                advance
                if index == mark: push(index), and choose the next mark
            if the top is `wanted`: pop
            reverse the turn
        """
        builder, count = self.builder, self._count()
        index, depth = builder.variable(self.index_type, "turn"), self._depth(count, state)
        saved = [index, *state]
        stacks = [
            builder.variable(types.array(pointee(each), depth), f"{each.name or 'state'}_stack") for each in saved
        ]
        top = builder.variable(self.index_type, "top", zero(self.index_type))

        def push() -> None:
            for variable, stack in zip(saved, stacks, strict=True):
                builder.store(builder.member(stack, builder.load(top)), builder.load(variable))

        def next_mark(wanted: Value) -> Value:
            at = builder.load(index)
            distance, free = builder.sub(wanted, at), builder.sub(depth - 1, builder.load(top))
            return builder.add(at, *builder.call(_stride(self.index_type), distance, free))

        builder.store(index, zero(self.index_type))
        push()
        with _counting(builder, count, "done") as done:
            wanted = builder.named(builder.sub(builder.sub(count, 1), done), "wanted")
            for variable, stack in zip(saved, stacks, strict=True):
                builder.store(variable, builder.load(builder.member(stack, builder.load(top))))
            distance = builder.sub(wanted, builder.load(index))
            mark = builder.variable(self.index_type, "mark", next_mark(wanted))
            builder.store(top, builder.sub(builder.load(top), builder.cast(builder.eq(distance, 0), self.index_type)))
            with _counting(builder, distance, "step"):
                self._run(advance, builder.load(index))
                at = builder.add(builder.load(index), 1)
                builder.store(index, at)
                with builder.when(builder.and_(builder.eq(at, builder.load(mark)), builder.lt(at, wanted))):
                    builder.store(top, builder.add(builder.load(top), 1))
                    push()
                    builder.store(mark, next_mark(wanted))
            self._run(reversed_turn, wanted)
