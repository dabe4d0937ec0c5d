"""Finds the loops that count.

loop (%i = %a, %s = 0) {                          for %a, %n, 1 (%i, %s = 0) {
  if not (%i < %n) { break %s }          ->         continue %s + 2
  continue %i + 1, %s + 2                         }
}
"""

from __future__ import annotations

from typing import NamedTuple

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.builder import loop_exits
from kbuild.compiler.ir.nodes import Constant, Effect, Function, Op, Region, Value
from kbuild.compiler.ir.numbers import integer_range
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import Scalar


class _Count(NamedTuple):
    position: int  # of the counter among the carried values
    stop: Value
    inclusive: bool
    step: int
    invariant: list[Op]  # what comes before the test and does not change
    test: Op
    sources: list[int]  # for each result, the carried value that it is when the count runs out


class FindCountedLoops(Rewriter):
    def __init__(self, function: Function, callees: dict[Function, Function]) -> None:
        super().__init__(function, callees)
        self.exits: dict[Op, tuple[_Count, tuple[Value, ...]]] = {}

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op in self.exits:
            count, arguments = self.exits[op]
            passed = self.operands(op)
            if op.kind is ops.BREAK:
                given = dict(zip(count.sources, passed, strict=True))
                passed = [given.get(index) or self.get(argument) for index, argument in enumerate(arguments)]
            return self.builder.op(op.kind, *passed[: count.position], *passed[count.position + 1 :])
        found = _count(op) if op.kind is ops.LOOP else None
        return self._counted(op, found) if found else super().rewrite(op)

    def _counted(self, loop: Op, count: _Count) -> tuple[Value, ...]:
        builder, (old,) = self.builder, loop.regions
        self.exits |= dict.fromkeys(loop_exits(old), (count, old.arguments))
        self.rewrite_all(count.invariant)
        stop, initial = builder.add(self.get(count.stop), int(count.inclusive)), self.operands(loop)
        start = builder.cast(initial.pop(count.position), stop.type)
        carried, counter = list(self.region_like(old).arguments), old.arguments[count.position]
        del carried[count.position]
        skipped = {*count.invariant, count.test}
        with builder.inside(Region(Value(stop.type, counter.name), *carried)) as body:
            self.values[counter] = builder.cast(body.arguments[0], counter.type)
            self.rewrite_all(op for op in old.ops if op not in skipped)
        builder.span = loop.span
        hints = loop.attribute._replace(results=())
        results = builder.for_(body, start, stop, builder.cast(count.step, stop.type), *initial, hints=hints)
        return tuple(results[source - (source > count.position)] for source in count.sources)


def _count(loop: Op) -> _Count | None:
    (body,) = loop.regions
    varying, invariant = set(body.arguments), []
    for test in body.ops:
        if test.kind.effects is not Effect.NONE:
            break
        if varying.isdisjoint(test.operands):
            invariant.append(test)
        else:
            varying.add(test.result)
    if test.kind is not ops.IF or [[op.kind for op in arm.ops] for arm in test.regions] != [[ops.BREAK], [ops.YIELD]]:
        return None
    negation = test.operands[0].op
    comparison = negation.operands[0].op if negation and negation.kind is ops.NOT and not test.results else None
    if comparison is None or comparison.kind not in (ops.LT, ops.LE):
        return None
    compared, stop = comparison.operands
    counter = compared.op.operands[0] if compared.op and compared.op.kind is ops.CAST else compared
    type, inclusive = compared.type, comparison.kind is ops.LE
    if counter not in body.arguments or stop in varying or not _same_width_integers(counter, compared):
        return None
    assert isinstance(type, Scalar)
    position = body.arguments.index(counter)
    steps = {_step(end.operands[position], counter) for end in loop_exits(body) if end.kind is ops.CONTINUE}
    step = steps.pop() if len(steps) == 1 else 0
    highest = int(stop.number) if isinstance(stop, Constant) else integer_range(type)[-1]
    leaving = test.regions[0].ops[0].operands
    if step < 1 or highest + inclusive - 1 + step not in integer_range(type):
        return None  # the counter could wrap
    if len(set(leaving)) < len(leaving) or any(value is counter or value not in body.arguments for value in leaving):
        return None
    return _Count(position, stop, inclusive, step, invariant, test, [body.arguments.index(value) for value in leaving])


def _same_width_integers(first: Value, second: Value) -> bool:
    one, other = first.type, second.type
    return (
        isinstance(one, Scalar)
        and isinstance(other, Scalar)
        and one.is_integer
        and other.is_integer
        and one.bits == other.bits
    )


def _step(following: Value, counter: Value) -> int:
    add = following.op
    if add and add.kind is ops.ADD and add.operands[0] is counter and isinstance(add.operands[1], Constant):
        return int(add.operands[1].number)
    return 0
