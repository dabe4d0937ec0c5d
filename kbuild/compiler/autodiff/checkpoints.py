"""Visits a loop's states from last to first, in bounded memory.

A stack holds states: one for every iteration where they fit, and else spaced by Griewank's binomial rule. With room for
s states, and no iteration run more than r times, that reverses C(s + r, r) iterations.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Constant, Function, Region, Value, constant, pointee, zero
from kbuild.compiler.ir.types import FLOAT, UINT, Type

_DEPTH = 64  # of the stack, unless the loop's length or [MaxIters] says that more would hold every iteration
_MAX_DEPTH = 1024
_STACK_BYTES = 16 << 10
_LARGE_STATE_DEPTH = 8  # runs no iteration of 100,000 more than 12 times
_LARGE_STACK_BYTES = 128 << 10
_STRETCHES = 16  # the depth of a stack of them
_MAX_STATE_IN_STRETCHES = 128  # bytes

Step = Callable[[Value], None]  # adds the code for one iteration, given its number


def suits_stretches(state: list[Value]) -> bool:
    return _size(state) <= _MAX_STATE_IN_STRETCHES


def _size(state: list[Value]) -> int:
    return max(sum(types.layout(pointee(variable)).size for variable in state), 1)


def stack_depth(count: Value, state: list[Value], hints: ops.Loop) -> int:
    hinted = max(hints.max_iterations or 0, _DEPTH)
    wanted = min(int(count.number) if isinstance(count, Constant) else hinted, _MAX_DEPTH)
    size = _size(state)
    affordable = max(_STACK_BYTES // size, min(_LARGE_STACK_BYTES // size, _LARGE_STATE_DEPTH), 2)
    return max(min(wanted, affordable), 1)


def shared_stack_depth(size: int, iterations: float) -> int:
    """For a state of `size` bytes in shared memory. With one, a loop starts again for each of its iterations."""
    return int(max(min(_STACK_BYTES // size, _LARGE_STATE_DEPTH, iterations), 1))


class SharedState(NamedTuple):
    """The addresses of shared variables and of their stacks, at the bottom of which is the loop's first state."""

    stacks: Sequence[tuple[Value, Value]]
    copy: Callable[[Value, Value], None]  # from the first to the second


def reverse_in_stretches(
    builder: Builder, count: Value, state: list[Value], length: int, hints: ops.Loop, advance: Step, reverse: Step
) -> None:
    """Records the states of `length` iterations at a time, in a plain loop. Only each stretch's first is on the stack.

    Stretches are counted from the end. `advance` is called twice.
    """
    is_one = isinstance(count, Constant) and count.number <= length
    length = length if is_one else 1 << length.bit_length() - 1
    # A loop that keeps to its `[MaxIters]` never skips a stretch, so unrolling that code would only slow the build.
    skipping = ops.Loop(unroll=1 if hints.max_iterations and hints.max_iterations <= length else None)
    histories = [
        builder.variable(types.array(pointee(each), length), f"{each.name or 'state'}_history") for each in state
    ]

    def place(history: Value, done: Value) -> Value:
        return builder.member(history, builder.mod(builder.cast(done, UINT), length))

    def run(end: Value, is_recorded: bool) -> None:
        """The stretch that ends there. The clamps show that no subscript needs a check."""
        start = builder.sub(builder.arithmetic(ops.MAX, end, length), length)
        stop = builder.arithmetic(ops.MIN, end, count)
        with builder.counting(stop, "iteration", start, None if is_recorded else skipping) as iteration:
            for variable, history in zip(state, histories, strict=True) if is_recorded else ():
                builder.store(place(history, builder.sub(builder.sub(count, 1), iteration)), builder.load(variable))
            advance(iteration)

    def skip(stretch: Value) -> None:
        first_length = builder.add(builder.mod(builder.sub(count, 1), length), 1)
        run(builder.add(builder.mul(stretch, length), first_length), False)

    stack = None if is_one else _Stack(builder, count.type, state, SharedState((), builder.store), _STRETCHES)
    if is_one:
        run(count, True)
    with builder.counting(count, "done") as done:
        wanted = builder.named(builder.sub(builder.sub(count, 1), done), "wanted")
        if stack:
            with builder.when(builder.eq(builder.mod(done, length), 0)):
                stack.restore(builder.div(wanted, length), skip)
                run(builder.add(wanted, 1), True)
        for variable, history in zip(state, histories, strict=True):
            builder.store(variable, builder.load(place(history, done)))
        reverse(wanted)


def reverse_with_stack(
    builder: Builder, count: Value, state: list[Value], shared: SharedState, depth: int, advance: Step, reverse: Step
) -> None:
    """Adds the code that reverses `count` iterations. `state` is the loop's variables.

    Unlike `reverse_in_stretches`, it keeps no history beside its stack, so it suits a large or shared state.
    """
    stack = _Stack(builder, count.type, state, shared, depth)
    with builder.counting(count, "done") as done:
        wanted = builder.named(builder.sub(builder.sub(count, 1), done), "wanted")
        stack.restore(wanted, advance)
        reverse(wanted)


class _Stack:
    """It starts with the present state, as that of step zero."""

    def __init__(self, builder: Builder, type: Type, state: list[Value], shared: SharedState, depth: int) -> None:
        self.builder, self.shared, self.depth = builder, shared, depth
        self.index = builder.variable(type, "iteration", zero(type))
        self.stacks = {
            each: builder.variable(types.array(pointee(each), depth), f"{each.name or 'state'}_stack")
            for each in (self.index, *state)
        }
        self.top = builder.variable(type, "top", zero(type))
        self._push()

    def _top_of(self, stack: Value) -> Value:
        """The clamp changes nothing, but shows that the subscript needs no check."""
        builder = self.builder
        top = builder.cast(builder.load(self.top), UINT)
        return builder.member(stack, builder.arithmetic(ops.MIN, top, self.depth - 1))

    def _push(self) -> None:
        for variable, stack in self.stacks.items():
            self.builder.store(self._top_of(stack), self.builder.load(variable))

    def _next_mark(self, wanted: Value) -> Value:
        builder, at = self.builder, self.builder.load(self.index)
        distance, free = builder.sub(wanted, at), builder.sub(self.depth - 1, builder.load(self.top))
        return builder.add(at, *builder.call(_stride(wanted.type), distance, free))

    def restore(self, wanted: Value, advance: Step) -> None:
        """Adds the code that brings back a step's state. It must be asked for each step in turn, from the last.

        index, state = the top of the stack
        if the top is `wanted`: pop
        while index < wanted:
            advance
            if index == mark: push(index), and choose the next mark
        """
        builder, index, top = self.builder, self.index, self.top
        for variable, stack in self.stacks.items():
            builder.store(variable, builder.load(self._top_of(stack)))
        for variable, stack in self.shared.stacks:
            self.shared.copy(self._top_of(stack), variable)
        distance = builder.sub(wanted, builder.load(index))
        mark = builder.variable(wanted.type, "mark", self._next_mark(wanted))
        builder.store(top, builder.sub(builder.load(top), builder.cast(builder.eq(distance, 0), wanted.type)))
        with builder.counting(wanted, "iteration", builder.arithmetic(ops.MAX, builder.load(index), 0)) as iteration:
            advance(iteration)
            at = builder.add(iteration, 1)
            builder.store(index, at)
            with builder.when(builder.and_(builder.eq(at, builder.load(mark)), builder.lt(at, wanted))):
                builder.store(top, builder.add(builder.load(top), 1))
                self._push()
                for variable, stack in self.shared.stacks:
                    self.shared.copy(variable, self._top_of(stack))
                builder.store(mark, self._next_mark(wanted))


@cache
def _stride(type: Type) -> Function:
    """A function that tells how many iterations to run before the next checkpoint.

    It takes the `distance` to go, and the number of checkpoints that are still `free`.
    """
    distance, free = Value(type, "distance"), Value(type, "free")
    builder = Builder(Function("checkpoint_stride", Region(distance, free), type))
    with builder.when(builder.eq(free, 0)):
        builder.op(ops.RETURN, distance)
    with builder.when(builder.lt(distance, builder.add(free, 2))):
        builder.op(ops.RETURN, constant(type, 1))
    iterations, room = (builder.add(builder.cast(each, FLOAT), 1) for each in (distance, free))
    runs, reach = Value(FLOAT, "runs"), Value(FLOAT, "reach")
    with builder.inside(Region(runs, reach)) as search:
        with builder.when(builder.not_(builder.lt(reach, iterations))):
            builder.op(ops.BREAK, runs)
        more = builder.add(runs, 1)
        builder.op(ops.CONTINUE, more, builder.div(builder.mul(reach, builder.add(room, more)), more))
    (enough,) = builder.loop(search, zero(FLOAT), constant(FLOAT, 1))
    share = builder.div(builder.mul(iterations, enough), builder.add(room, enough))
    builder.op(ops.RETURN, builder.arithmetic(ops.CLAMP, builder.cast(share, type), 1, distance))
    return builder.function
