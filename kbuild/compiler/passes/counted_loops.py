"""Finds the loops that count.

loop (%i = %a, %s = 0) {                          for %a, %n, 1 (%i, %s = 0) {
  if not (%i < %n) { break %s }          ->         continue %s + 2
  continue %i + 1, %s + 2                         }
}
"""

from __future__ import annotations

from typing import NamedTuple

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import loop_exits
from kbuild.compiler.ir.nodes import Constant, Effect, Function, Op, Region, Value, constant, zero
from kbuild.compiler.ir.numbers import integer_range
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import INT, INT64, UINT, Scalar


class _Count(NamedTuple):
    position: int  # of the counter among the carried values
    stop: Value
    inclusive: bool
    step: Value
    invariant: list[Op]  # the pure ops of the body that do not change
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
        return self._counted(op, found) if found and self.never_wraps(found) else super().rewrite(op)

    def never_wraps(self, count: _Count) -> bool:
        type = count.stop.type
        assert isinstance(type, Scalar)
        highest = int(count.stop.number) if isinstance(count.stop, Constant) else integer_range(type)[-1]
        step = int(count.step.number) if isinstance(count.step, Constant) else 0
        return step >= 1 and highest + count.inclusive - 1 + step in integer_range(type)

    def _counted(self, loop: Op, count: _Count) -> tuple[Value, ...]:
        builder, (old,) = self.builder, loop.regions
        self.exits |= dict.fromkeys(loop_exits(old), (count, old.arguments))
        self.rewrite_all(count.invariant)
        stop, initial = builder.add(self.get(count.stop), int(count.inclusive)), self.operands(loop)
        start = builder.cast(initial.pop(count.position), stop.type)
        carried, counter = list(self.region_like(old).arguments), old.arguments[count.position]
        del carried[count.position]
        skipped = {*count.invariant, count.test}
        step, turn = builder.cast(self.get(count.step), stop.type), Value(stop.type, counter.name)
        bounds = [start, stop, step]
        if not isinstance(step, Constant):  # count turns, since compilers unroll only when they know how many there are
            turns = builder.add(builder.div(builder.sub(builder.sub(stop, start), 1), step), 1)
            bounds = [
                zero(stop.type),
                builder.select(builder.lt(start, stop), turns, zero(stop.type)),
                constant(stop.type, 1),
            ]
        with builder.inside(Region(turn, *carried)) as body:
            reached = turn if isinstance(step, Constant) else builder.add(start, builder.mul(turn, step))
            self.values[counter] = builder.cast(reached, counter.type)
            self.rewrite_all(op for op in old.ops if op not in skipped)
        builder.span = loop.span
        hints = loop.attribute._replace(results=())
        results = builder.for_(body, *bounds, *initial, hints=hints)
        return tuple(results[source - (source > count.position)] for source in count.sources)


def _count(loop: Op) -> _Count | None:
    (body,) = loop.regions
    varying, invariant = set(body.arguments), []
    for op in body.ops:
        if _can_hoist(op) and varying.isdisjoint(op.operands):
            invariant.append(op)
        else:
            varying.update(op.results)
    test = next(op for op in body.ops if op.kind.effects is not Effect.NONE)
    if test.kind is not ops.IF or [[op.kind for op in arm.ops] for arm in test.regions] != [[ops.BREAK], [ops.YIELD]]:
        return None
    negation = test.operands[0].op
    comparison = negation.operands[0].op if negation and negation.kind is ops.NOT and not test.results else None
    if comparison is None or comparison.kind not in (ops.LT, ops.LE):
        return None
    compared, stop = comparison.operands
    counter = compared.op.operands[0] if compared.op and compared.op.kind is ops.CAST else compared
    inclusive = comparison.kind is ops.LE
    if counter not in body.arguments or stop in varying or not _same_width_integers(counter, compared):
        return None
    position = body.arguments.index(counter)
    steps = {_step(end.operands[position], counter) for end in loop_exits(body) if end.kind is ops.CONTINUE}
    step = steps.pop() if len(steps) == 1 else None
    leaving = test.regions[0].ops[0].operands
    nested = {result for op in body.ops for region in op.regions for inner in region.walk() for result in inner.results}
    if step is None or step in varying or step in nested:
        return None
    if len(set(leaving)) < len(leaving) or any(value is counter or value not in body.arguments for value in leaving):
        return None
    return _Count(position, stop, inclusive, step, invariant, test, [body.arguments.index(value) for value in leaving])


def _can_hoist(op: Op) -> bool:
    """Floats stay, since a loop of no turns would pay for them; and a subscript may be out of range until then."""
    if op.kind.effects is not Effect.NONE or (op.kind is ops.EXTRACT and not isinstance(op.operands[1], Constant)):
        return False
    return not (isinstance(op.result.type, Scalar) and op.result.type.is_float) or op.kind is ops.EXTRACT


def _same_width_integers(first: Value, second: Value) -> bool:
    one, other = first.type, second.type
    return (
        isinstance(one, Scalar)
        and isinstance(other, Scalar)
        and one.is_integer
        and other.is_integer
        and one.bits == other.bits
    )


def _step(following: Value, counter: Value) -> Value | None:
    add = following.op
    return add.operands[1] if add and add.kind is ops.ADD and add.operands[0] is counter else None


class FindStridedLoops(FindCountedLoops):
    """Also `for (i = ...; i < t.size(d); i += threads)`, given that sizes and the launch's extents are below 2^31."""

    def never_wraps(self, count: _Count) -> bool:
        size, step = _uncast(count.stop), _uncast(count.step)
        factors = [_uncast(each) for each in step.op.operands] if step.op and step.op.kind is ops.MUL else [step]
        makers = [(each.op.kind, each.op.attribute) for each in factors if each.op]
        strides = [[(ops.BLOCK_SIZE, axis), *[(ops.GRID_SIZE, axis)] * whole] for axis in range(3) for whole in (0, 1)]
        small = (isinstance(step, Constant) and 0 < step.number < 1 << 20) or (
            len(makers) == len(factors) and (makers in strides or makers[::-1] in strides)
        )
        bounded = (
            size.op is not None and size.op.kind is ops.TENSOR_SIZE and count.stop.type is UINT and not count.inclusive
        )
        return (small and bounded) or super().never_wraps(count)


def _uncast(value: Value) -> Value:
    while (
        value.op
        and value.op.kind is ops.CAST
        and value.type in (INT, UINT)
        and value.op.operands[0].type in (INT, UINT, INT64)
    ):
        value = value.op.operands[0]
    return value
