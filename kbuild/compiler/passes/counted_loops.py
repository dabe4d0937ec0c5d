"""Finds the loops that count.

loop (%i = %a, %s = 0) {                          for %a, %n, 1 (%i, %s = 0) {
  if not (%i < %n) { break %s }          ->         continue %s + 2
  continue %i + 1, %s + 2                         }
}
"""

from __future__ import annotations

from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.loops import Count, count_of, range_of
from kbuild.compiler.indices.terms import TRUE
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import exits_by, loop_exits
from kbuild.compiler.ir.nodes import Constant, Function, Op, Region, Value, constant, zero
from kbuild.compiler.ir.numbers import integer_range
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import INT, UINT, Scalar


class FindCountedLoops(Rewriter):
    def __init__(self, function: Function, callees: dict[Function, Function]) -> None:
        super().__init__(function, callees)
        self.exits: dict[Op, tuple[Count, tuple[Value, ...]]] = {}

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op in self.exits:
            count, arguments = self.exits[op]
            passed = self.operands(op)
            if op.kind is ops.BREAK:
                given = dict(zip(count.sources, passed, strict=True))
                passed = [given.get(index) or self.get(argument) for index, argument in enumerate(arguments)]
            return self.builder.op(op.kind, *passed[: count.position], *passed[count.position + 1 :])
        found = count_of(op)
        return self._counted(op, found) if found and self.takes(op, found) else super().rewrite(op)

    def takes(self, loop: Op, count: Count) -> bool:
        return self.never_wraps(count)

    def never_wraps(self, count: Count) -> bool:
        type = count.stop.type
        assert isinstance(type, Scalar)
        highest = int(count.stop.number) if isinstance(count.stop, Constant) else integer_range(type)[-1]
        step = int(count.step.number) if isinstance(count.step, Constant) else 0
        last = highest - 1 if count.relation is ops.LT else highest
        return count.ascends and step >= 1 and last + step in integer_range(type)

    def _counted(self, loop: Op, count: Count) -> tuple[Value, ...]:
        builder, (old,) = self.builder, loop.regions
        self.exits |= dict.fromkeys(loop_exits(old), (count, old.arguments))
        self.rewrite_all(count.invariant)
        hints = loop.attribute._replace(results=(), test=None if self.never_wraps(count) else count.relation)
        stop, initial = self.get(count.stop), self.operands(loop)
        stop = builder.add(stop, int(count.relation is ops.LE and not hints.test))
        start = builder.cast(initial.pop(count.position), stop.type)
        carried, counter = list(self.region_like(old).arguments), old.arguments[count.position]
        del carried[count.position]
        skipped = {*count.invariant, count.test}
        step, iteration = builder.cast(self.get(count.step), stop.type), Value(stop.type, counter.name)
        bounds = [start, stop, builder.value(ops.NEG, step) if count.subtracts else step]
        # Compilers unroll only when they know the trip count.
        counts_iterations = not (isinstance(step, Constant) or hints.test)
        if counts_iterations:
            trip_count = builder.add(builder.div(builder.sub(builder.sub(stop, start), 1), step), 1)
            bounds = [
                zero(stop.type),
                builder.select(builder.lt(start, stop), trip_count, zero(stop.type)),
                constant(stop.type, 1),
            ]
        with builder.inside(Region(iteration, *carried)) as body:
            reached = builder.add(start, builder.mul(iteration, step)) if counts_iterations else iteration
            self.values[counter] = builder.cast(reached, counter.type)
            self.rewrite_all(op for op in old.ops if op not in skipped)
        builder.span = loop.span
        results = builder.for_(body, *bounds, *initial, hints=hints)
        return tuple(results[source - 1 if source > count.position else source] for source in count.sources)


class FindSteppedLoops(FindCountedLoops):
    """Also finds, for differentiation, loops with one exit that count down or by a step that is not constant."""

    def takes(self, loop: Op, count: Count) -> bool:
        return self.never_wraps(count) or len(exits_by(loop, ops.BREAK)) == 1


class FindStridedLoops(FindCountedLoops):
    """Also finds `for (i = ...; i < n; i += threads)`. The result is right where `condition` holds."""

    def __init__(self, kernel: Function) -> None:
        super().__init__(kernel, {})
        self.facts = Facts(kernel)
        self.condition = TRUE
        self.assumed: list[Op] = []  # the tests of the loops that `condition` covers

    def takes(self, loop: Op, count: Count) -> bool:
        facts, found = self.facts, range_of(loop)
        step = facts.terms.of(count.step)
        # With a step from the arguments, the division that counts iterations could cost more than a short loop.
        is_cheap = step and not step.uses_arguments and count.stop.type in (INT, UINT)
        if found and is_cheap and not self.never_wraps(count) and facts.is_natural(found.start, loop):
            if condition := facts.never_wraps(found):
                self.condition &= condition
                self.assumed.append(count.test)
        return self.never_wraps(count)

    def never_wraps(self, count: Count) -> bool:
        return count.test in self.assumed or super().never_wraps(count)
