"""Finds the loops that count.

loop (%i = %a, %s = 0) {                          for %a, %n, 1 (%i, %s = 0) {
  if not (%i < %n) { break %s }          ->         continue %s + 2
  continue %i + 1, %s + 2                         }
}
"""

from __future__ import annotations

from kbuild.compiler.analysis.integers import operands_of, uncast
from kbuild.compiler.indices.loops import Count, count_of
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import exits_by, loop_exits
from kbuild.compiler.ir.nodes import Constant, Function, Op, Region, Value, constant, zero
from kbuild.compiler.ir.numbers import integer_range
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import UINT, Scalar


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
        return count.ascends and step >= 1 and highest - (count.relation is ops.LT) + step in integer_range(type)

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
        step, turn = builder.cast(self.get(count.step), stop.type), Value(stop.type, counter.name)
        bounds = [start, stop, builder.value(ops.NEG, step) if count.subtracts else step]
        # Compilers unroll only when they know how many turns there are.
        counts_turns = not (isinstance(step, Constant) or hints.test)
        if counts_turns:
            turns = builder.add(builder.div(builder.sub(builder.sub(stop, start), 1), step), 1)
            bounds = [
                zero(stop.type),
                builder.select(builder.lt(start, stop), turns, zero(stop.type)),
                constant(stop.type, 1),
            ]
        with builder.inside(Region(turn, *carried)) as body:
            reached = builder.add(start, builder.mul(turn, step)) if counts_turns else turn
            self.values[counter] = builder.cast(reached, counter.type)
            self.rewrite_all(op for op in old.ops if op not in skipped)
        builder.span = loop.span
        results = builder.for_(body, *bounds, *initial, hints=hints)
        return tuple(results[source - (source > count.position)] for source in count.sources)


class FindSteppedLoops(FindCountedLoops):
    """For differentiation: also those that count down, or by a step that is not constant, and have no other exit."""

    def takes(self, loop: Op, count: Count) -> bool:
        return self.never_wraps(count) or len(exits_by(loop, ops.BREAK)) == 1


class FindStridedLoops(FindCountedLoops):
    """Also `for (i = ...; i < t.size(d); i += threads)`, given that sizes and the launch's extents are below 2^31."""

    def never_wraps(self, count: Count) -> bool:
        size, step = uncast(count.stop), uncast(count.step)
        factors = operands_of(step, ops.MUL) or [step]
        makers = [(each.op.kind, each.op.attribute) for each in factors if each.op]
        strides = [[(ops.BLOCK_SIZE, axis), *[(ops.GRID_SIZE, axis)] * whole] for axis in range(3) for whole in (0, 1)]
        small = (isinstance(step, Constant) and 0 < step.number < 1 << 20) or (
            len(makers) == len(factors) and (makers in strides or makers[::-1] in strides)
        )
        bounded = (
            size.op is not None
            and size.op.kind is ops.TENSOR_SIZE
            and count.stop.type is UINT
            and count.relation is ops.LT
        )
        return (small and bounded and count.ascends) or super().never_wraps(count)
