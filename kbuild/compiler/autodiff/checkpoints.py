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


def stack_depth(count: Value, state: list[Value], hints: ops.Loop) -> int:
    hinted = max((hints.max_iterations or 0) + 1, _DEPTH)
    wanted = min(int(count.number) if isinstance(count, Constant) else hinted, _MAX_DEPTH)
    size = max(sum(types.layout(pointee(variable)).size for variable in state), 1)
    affordable = max(_STACK_BYTES // size, min(_LARGE_STACK_BYTES // size, _LARGE_STATE_DEPTH), 2)
    return max(min(wanted, affordable), 1)


def shared_stack_depth(size: int, iterations: float) -> int:
    """For a state of `size` bytes in shared memory. With one, a loop starts again for each of its iterations."""
    return int(max(min(_STACK_BYTES // size, _LARGE_STATE_DEPTH, iterations), 1))


class SharedState(NamedTuple):
    """The addresses of shared variables and of their stacks, at the bottom of which is the loop's first state."""

    stacks: Sequence[tuple[Value, Value]]
    copy: Callable[[Value, Value], None]  # from the first to the second


def reverse_with_stack(
    builder: Builder,
    count: Value,
    state: list[Value],
    shared: SharedState,
    depth: int,
    advance: Callable[[Value], None],
    reverse: Callable[[Value], None],
) -> None:
    """Adds the code that reverses `count` iterations, as outlined below.

    `state` is the loop's variables. `advance` and `reverse` each add the code for one iteration, given its number.

    push(0)
    for wanted in reversed(range(count)):
        index, state = the top of the stack
        while index < wanted:
            advance
            if index == mark: push(index), and choose the next mark
        if the top is `wanted`: pop
        reverse the iteration
    """
    index = builder.variable(count.type, "iteration")
    saved = [index, *state]
    stacks = [builder.variable(types.array(pointee(each), depth), f"{each.name or 'state'}_stack") for each in saved]
    top = builder.variable(count.type, "top", zero(count.type))

    # The two clamps below change nothing, but show that no subscript needs a check.
    def top_of(stack: Value) -> Value:
        return builder.member(stack, builder.arithmetic(ops.MIN, builder.cast(builder.load(top), UINT), depth - 1))

    def push() -> None:
        for variable, stack in zip(saved, stacks, strict=True):
            builder.store(top_of(stack), builder.load(variable))

    def next_mark(wanted: Value) -> Value:
        at = builder.load(index)
        distance, free = builder.sub(wanted, at), builder.sub(depth - 1, builder.load(top))
        return builder.add(at, *builder.call(_stride(count.type), distance, free))

    builder.store(index, zero(count.type))
    push()
    with builder.counting(count, "done") as done:
        wanted = builder.named(builder.sub(builder.sub(count, 1), done), "wanted")
        for variable, stack in zip(saved, stacks, strict=True):
            builder.store(variable, builder.load(top_of(stack)))
        for variable, stack in shared.stacks:
            shared.copy(top_of(stack), variable)
        distance = builder.sub(wanted, builder.load(index))
        mark = builder.variable(count.type, "mark", next_mark(wanted))
        builder.store(top, builder.sub(builder.load(top), builder.cast(builder.eq(distance, 0), count.type)))
        with builder.counting(wanted, "iteration", builder.arithmetic(ops.MAX, builder.load(index), 0)) as iteration:
            advance(iteration)
            at = builder.add(iteration, 1)
            builder.store(index, at)
            with builder.when(builder.and_(builder.eq(at, builder.load(mark)), builder.lt(at, wanted))):
                builder.store(top, builder.add(builder.load(top), 1))
                push()
                for variable, stack in shared.stacks:
                    shared.copy(variable, top_of(stack))
                builder.store(mark, next_mark(wanted))
        reverse(wanted)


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
