"""The values that a loop's counter takes, whether it is a `for` or a `loop` that was written like C's `for`."""

from __future__ import annotations

from typing import NamedTuple

from kbuild.compiler.analysis.effects import may_run_early
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import exits_by, is_stepped
from kbuild.compiler.ir.nodes import Op, OpKind, Value
from kbuild.compiler.ir.types import Scalar

_RELATIONS = (ops.LT, ops.LE, ops.GT, ops.GE, ops.NE)


class Count(NamedTuple):
    position: int  # of the counter among the carried values
    relation: OpKind  # of the counter to `stop`, while the loop goes on
    stop: Value
    step: Value
    subtracts: bool
    invariant: list[Op]  # the pure ops of the body that do not change
    test: Op
    sources: list[int]  # for each result, the carried value that it is when the count runs out

    @property
    def ascends(self) -> bool:
        return self.relation in (ops.LT, ops.LE) and not self.subtracts


class LoopRange(NamedTuple):
    """If it ascends, the counter goes from `start` by `step` while below `stop + slack`. Only a `for` may break."""

    op: Op
    counter: Value
    start: Value
    stop: Value
    step: Value
    slack: int = 0
    ascends: bool = True


def range_of(loop: Op) -> LoopRange | None:
    if loop.kind is ops.FOR:
        start, stop, step = loop.operands[:3]
        return LoopRange(loop, loop.regions[0].arguments[0], start, stop, step, ascends=not is_stepped(loop))
    count = count_of(loop)
    if count is None or not count.ascends or len(exits_by(loop, ops.BREAK)) > 1:
        return None
    counter, start = loop.regions[0].arguments[count.position], loop.operands[count.position]
    return LoopRange(loop, counter, start, count.stop, count.step, int(count.relation is ops.LE))


def count_of(loop: Op) -> Count | None:
    """Recognises `for (i = start; i < stop; i += step)` in a `loop`, with any comparison."""
    if loop.kind is not ops.LOOP:
        return None
    (body,) = loop.regions
    test = next(op for op in body.ops if not op.kind.is_pure)
    if test.kind is not ops.IF or [[op.kind for op in arm.ops] for arm in test.regions] != [[ops.BREAK], [ops.YIELD]]:
        return None
    negation = test.operands[0].op
    comparison = negation.operands[0].op if negation and negation.kind is ops.NOT and not test.results else None
    if comparison is None or comparison.kind not in _RELATIONS:
        return None
    varying, invariant = set(body.arguments), []
    for op in body.ops:
        if _can_hoist(op) and varying.isdisjoint(op.operands):
            invariant.append(op)
        else:
            varying.update(op.results)
    counter, stop = _same_bits(comparison.operands[0]), comparison.operands[1]
    if counter not in body.arguments or stop in varying or not _bits(counter):
        return None
    position = body.arguments.index(counter)
    steps = {_step(end.operands[position], counter) for end in exits_by(loop, ops.CONTINUE)}
    if len(steps) != 1 or (found := steps.pop()) is None:
        return None
    step, subtracts = found
    leaving = test.regions[0].ops[0].operands
    nested = {result for op in body.ops for region in op.regions for inner in region.walk() for result in inner.results}
    if step in varying or step in nested:
        return None
    if len(set(leaving)) < len(leaving) or any(value is counter or value not in body.arguments for value in leaving):
        return None
    sources = [body.arguments.index(value) for value in leaving]
    return Count(position, comparison.kind, stop, step, subtracts, invariant, test, sources)


def _can_hoist(op: Op) -> bool:
    """Whether an invariant op moves out. Floats stay, since a loop with no iterations would pay for them."""
    if not may_run_early(op):
        return False
    return not (isinstance(op.result.type, Scalar) and op.result.type.is_float) or op.kind is ops.EXTRACT


def _bits(value: Value) -> int | None:
    return value.type.bits if isinstance(value.type, Scalar) and value.type.is_integer else None


def _same_bits(value: Value) -> Value:
    """The value before any cast between signed and unsigned."""
    while value.op and value.op.kind is ops.CAST and _bits(value) and _bits(value) == _bits(value.op.operands[0]):
        value = value.op.operands[0]
    return value


def _step(following: Value, counter: Value) -> tuple[Value, bool] | None:
    """What the counter changes by, and whether that is subtracted."""
    op = _same_bits(following).op
    if op is None or op.kind not in (ops.ADD, ops.SUB):
        return None
    left, right = op.operands
    if op.kind is ops.ADD and _same_bits(right) is counter:
        left, right = right, left
    return (right, op.kind is ops.SUB) if _same_bits(left) is counter else None
