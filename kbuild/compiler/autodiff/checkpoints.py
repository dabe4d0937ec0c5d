"""Reverses a loop of any length in bounded memory.

Each turn is reversed by running it again from its starting state. Only the state that the adjoints need counts, and
often there is none. Otherwise a stack holds states: one for every turn where they fit, and else one half way to the
turn that is wanted next, which takes O(n log n) time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from kbuild.compiler.analysis.pointers import base_of, origin_of
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.builder import Builder, loop_exits
from kbuild.compiler.ir.nodes import Constant, Op, Region, Value, constant, zero
from kbuild.compiler.ir.types import UINT, UINT64, Pointer
from kbuild.compiler.passes.dead_code import live_variables

if TYPE_CHECKING:
    from kbuild.compiler.autodiff.reverse import Reverse

_DEPTH = 64  # of the stack, unless the loop's length or [MaxIters] says that more would hold every turn
_MAX_DEPTH = 1024
_MIN_DEPTH = 4  # with too few for halving, replays get longer, but stay right
_STACK_BYTES = 16 << 10


def variables_in(op: Op, *skipped: object) -> list[Value]:
    """The variables whose addresses it uses, in ops of any kind but `skipped`."""
    inner = [each for region in op.regions for each in region.walk()]
    used = [
        operand
        for each in (op, *inner)
        if each.kind not in (ops.MEMBER, ops.OFFSET, *skipped)
        for operand in each.operands
    ]
    own = {each.result for each in inner if each.kind is ops.VARIABLE}
    found = [base_of(each) for each in used if isinstance(each.type, Pointer) and origin_of(each) is ops.VARIABLE]
    return [variable for variable in dict.fromkeys(found) if variable not in own]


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
        self.carried = self.body.arguments[counted:]
        self.initial = loop.operands[3 * counted :]
        self.turn = self.body.ops[: -1 if counted else -2]
        self.following = self.body.ops[-1].operands
        self.leaving = next((end.operands for end in loop_exits(self.body) if end.kind is ops.BREAK), ())
        narrow = counted and types.layout(loop.operands[0].type).size <= 4
        self.index_type = UINT if narrow else UINT64
        self.written = variables_in(loop, ops.LOAD)

    def forwards(self) -> Sequence[Value]:
        reverse, builder = self.reverse, self.builder
        self.on_entry = {
            each: reverse.keep(builder.load(reverse.get(each)))
            for each in variables_in(self.loop)
            if self._changes(each)
        }
        if self.loop.kind is ops.FOR:
            return reverse.rewrite(self.loop)
        self.turns = reverse.keep(zero(self.index_type))
        with builder.inside(reverse.region_like(self.body)) as body:
            builder.store(self.turns, builder.add(builder.load(self.turns), 1))
            reverse.rewrite_all(self.body.ops)
        builder.span = self.loop.span
        return builder.loop(body, *reverse.operands(self.loop), hints=self.loop.attribute)

    def _changes(self, variable: Value) -> bool:
        """Whether it may hold something else by the time that the loop is reversed."""
        home = self.reverse.homes[variable]
        last = next(op for op in reversed(home.ops) if variable in variables_in(op, ops.LOAD) or op is variable.op)
        holder = next(
            op
            for op in home.ops
            if op is self.loop or any(each is self.loop for region in op.regions for each in region.walk())
        )
        return home.ops.index(last) >= home.ops.index(holder)

    def _count(self) -> Value:
        builder = self.builder
        if self.loop.kind is ops.LOOP:
            return builder.load(self.turns)
        start, stop, step = self.reverse.operands(self.loop)[:3]
        first, last, stride = (builder.cast(each, self.index_type) for each in (start, stop, step))
        count = builder.sub(last, first)
        count = (
            count if stride is constant(stride.type, 1) else builder.add(builder.div(builder.sub(count, 1), stride), 1)
        )
        return builder.named(builder.select(builder.lt(start, stop), count, zero(self.index_type)), "turns")

    def _enter(self, index: Value, state: Sequence[Value]) -> None:
        """Binds the body's arguments for turn `index`."""
        reverse, builder = self.reverse, self.builder
        if self.loop.kind is ops.FOR:
            counter, (start, _, step) = self.body.arguments[0], reverse.operands(self.loop)[:3]
            reverse.values[counter] = builder.named(
                builder.add(start, builder.mul(builder.cast(index, counter.type), step)), counter.name
            )
        reverse.values.update(zip(self.carried, map(builder.load, state), strict=True))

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
        index = builder.variable(self.index_type, "turn")
        count = self._count()

        with builder.inside(Region()) as reversed_turn, reverse.scope(self.body):
            self._enter(builder.load(index), state)
            seeds = zip((*self.following, *self.leaving), map(builder.load, following + leaving), strict=True)
            reverse.sweep(self.body, self.turn, list(seeds))
            for variable, total in zip(following, [adjoints.total(each) for each in self.carried], strict=True):
                builder.store(variable, total)
            for variable, total in zip(leaving, totals, strict=False):
                builder.store(variable, zero(total.type))
        with builder.inside(Region()) as advance:
            self._enter(builder.load(index), state)
            reverse.rewrite_all(self.turn)
            for variable, value in zip(state, [*map(reverse.get, self.following)], strict=True):
                builder.store(variable, value)

        builder.span = self.loop.span
        needed = self._needed([*state, *map(reverse.get, self.written)], reversed_turn, advance)
        if needed or self.loop in reverse.replayed_from_start:
            self._with_stack(count, index, needed, advance, reversed_turn)
        else:
            with _counting(builder, count, "done") as done:
                builder.store(index, builder.sub(builder.sub(count, 1), done))
                builder.splice(reversed_turn)
        adjoints.region = here
        for first, variable in zip(self.initial, following, strict=True):
            adjoints.add(first, builder.load(variable))

    def _needed(self, state: list[Value], reversed_turn: Region, advance: Region) -> list[Value]:
        """The state that a reversed turn reads, and all that it takes to work that out."""
        needed = live_variables(reversed_turn, state, [], self.reverse.effects)
        return (
            live_variables(advance, state, needed, self.reverse.effects)
            if needed or self.loop in self.reverse.replayed_from_start
            else []
        )

    def _depth(self, count: Value, state: list[Value]) -> int:
        if self.loop in self.reverse.replayed_from_start:
            return 1
        expected = (
            int(count.number)
            if isinstance(count, Constant)
            else max((self.loop.attribute.max_iterations or 0) + 1, _DEPTH)
        )
        size = sum(types.layout(_held(variable)).size for variable in state)
        return max(min(expected, _MAX_DEPTH, max(_STACK_BYTES // size, _MIN_DEPTH)), 1)

    def _with_stack(
        self, count: Value, index: Value, state: list[Value], advance: Region, reversed_turn: Region
    ) -> None:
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
        builder, depth = self.builder, self._depth(count, state)
        saved = [index, *state]
        stacks = [builder.variable(types.array(_held(each), depth), f"{each.name or 'state'}_stack") for each in saved]
        top = builder.variable(self.index_type, "top", zero(self.index_type))

        def push() -> None:
            for variable, stack in zip(saved, stacks, strict=True):
                builder.store(builder.member(stack, builder.load(top)), builder.load(variable))

        def next_mark(wanted: Value) -> Value:
            """The next turn if all the rest fit; else half way; or never, with the stack full."""
            at = builder.load(index)
            distance, free = builder.sub(wanted, at), builder.sub(depth - 1, builder.load(top))
            stride = builder.select(
                builder.lt(free, builder.sub(distance, 1)), builder.div(distance, 2), constant(at.type, 1)
            )
            return builder.select(builder.eq(free, 0), wanted, builder.add(at, stride))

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
                builder.splice(advance)
                at = builder.add(builder.load(index), 1)
                builder.store(index, at)
                with builder.when(builder.and_(builder.eq(at, builder.load(mark)), builder.lt(at, wanted))):
                    builder.store(top, builder.add(builder.load(top), 1))
                    push()
                    builder.store(mark, next_mark(wanted))
            builder.splice(reversed_turn)


def _held(variable: Value) -> types.Type:
    assert isinstance(variable.type, Pointer)
    return variable.type.pointee
