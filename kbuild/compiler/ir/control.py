"""The shape of control flow: which ops loop, and where the values that branches and loops pass on arrive."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import inf

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Constant, Op, OpKind, Region, Value


def is_loop(op: Op) -> bool:
    return op.kind is ops.FOR or op.kind is ops.LOOP


def is_stepped(op: Op) -> bool:
    """Whether it is a `for` with a test of its own."""
    return op.kind is ops.FOR and op.attribute.test is not None


def carried(loop: Op) -> tuple[Value, ...]:
    """A loop's carried values: its region's arguments, without a counter. A branch has none."""
    arguments = loop.regions[0].arguments
    return arguments[1:] if loop.kind is ops.FOR else arguments


def initial(loop: Op) -> tuple[Value, ...]:
    """The initial values of a loop's carried values."""
    return loop.operands[3:] if loop.kind is ops.FOR else loop.operands


def steering_operands(op: Op) -> tuple[Value, ...]:
    """A branch's condition, or a `for`'s start, stop and step."""
    return op.operands[: {ops.IF: 1, ops.FOR: 3}.get(op.kind, 0)]


def loop_exits(body: Region) -> Iterator[Op]:
    """The `break`s and `continue`s that belong to the loop whose region is `body`."""
    for op in body.ops:
        if op.kind is ops.BREAK or op.kind is ops.CONTINUE:
            yield op
        elif op.kind is not ops.LOOP and op.kind is not ops.FOR:
            for region in op.regions:
                yield from loop_exits(region)


def exits_by(loop: Op, kind: OpKind) -> list[Op]:
    return [end for end in loop_exits(loop.regions[0]) if end.kind is kind]


def receivers(op: Op) -> Iterator[tuple[Op, list[tuple[Value, ...]]]]:
    """Each op that passes its last operands on within this branch or loop, with the values that may receive them."""
    if op.kind is ops.IF:
        yield from ((arm.ops[-1], [op.results]) for arm in op.regions if arm.ops[-1].kind is ops.YIELD)
    elif is_loop(op):
        # A `for` can end after any iteration.
        repeated = [carried(op), op.results] if op.kind is ops.FOR else [carried(op)]
        yield op, repeated
        yield from ((end, repeated if end.kind is ops.CONTINUE else [op.results]) for end in loop_exits(op.regions[0]))


def destinations(op: Op) -> dict[Op, tuple[Value, ...]]:
    """The same senders, each with the values that receive first. A `for`'s results are its carried values."""
    return {sender: targets for sender, (targets, *_) in receivers(op)}


def handovers(op: Op) -> Iterator[tuple[Value, Value]]:
    """Each value that this branch or loop passes on, with one that may receive it."""
    for sender, groups in receivers(op):
        for targets in groups:
            yield from zip(sender.operands[len(sender.operands) - len(targets) :], targets, strict=True)


def alternatives(value: Value) -> Iterator[Value]:
    """What a `select`, or each arm of a branch that does not leave, gives as this result. The true one comes first."""
    assert value.op
    if value.op.kind is ops.SELECT:
        yield from value.op.operands[1:]
    yield from (source for source, target in handovers(value.op) if target is value)


def signed_step(step: Constant) -> int:
    """What a stepped loop's counter moves by. An unsigned one goes down by wrapping."""
    wrap = 1 << step.type.bits
    return int(step.number) - wrap if 2 * step.number >= wrap else int(step.number)


def max_trip_count(loop: Op) -> float:
    """The number of iterations that a loop's bounds allow: infinite unless they are constants."""
    bounds = [bound for bound in steering_operands(loop) if isinstance(bound, Constant)]
    if len(bounds) < 3 or not bounds[2].number:
        return inf
    start, stop, step = (int(bound.number) for bound in bounds)
    if not is_stepped(loop):
        return max(-((start - stop) // step), 0)
    step = signed_step(bounds[2])
    count = (stop - start) // step + 1 if loop.attribute.test in (ops.LE, ops.GE) else -((start - stop) // step)
    return count if count >= 0 else inf


def origins_through_branches(values: Iterable[Value]) -> set[Value]:
    """What the values may be, whichever way the branches go that they come out of."""
    pending = list(values)
    seen, found = set(pending), set[Value]()
    for value in pending:
        if value.made_by(ops.IF):
            yielded = set(alternatives(value))
            pending += yielded - seen
            seen |= yielded
        else:
            found.add(value)
    return found
