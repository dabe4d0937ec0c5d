"""Where all threads walk through one tensor together, a warp's lanes fetch the next stretch of it ahead of time.

    for (%j) { read %t[%j] }   ->   for (%s) { prefetch %t[32 * (%s + 1) + lane]; for (32 %j) { read %t[%j] } }

Otherwise each cache miss stalls every warp, since they all want the same line.
"""

from __future__ import annotations

from kbuild.compiler.analysis.uniformity import Uniformity, Varies
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Constant, Effect, Function, Op, Region, Value, constant, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import BOOL, UINT, VOID
from kbuild.compiler.optimise.cuda.gpu_ops import ACTING, PURE, READ, WARP, address, helper
from kbuild.compiler.optimise.runs import counts_by_one, turns_between

_MAX_STREAMS = 2  # each takes 4 kB of shared memory


class Prefetch(Rewriter):
    def __init__(self, kernel: Function, threads: Uniformity) -> None:
        super().__init__(kernel, {})
        self.threads = threads

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if not (counts_by_one(op) and _may_be_long(op)):
            return super().rewrite(op)
        builder, (old,) = self.builder, op.regions
        inside = {result for each in old.ops for result in each.results} | set(old.arguments)
        streams = self._streams(old, inside)
        if not streams:
            return super().rewrite(op)
        start, stop, step, *initial = self.operands(op)
        turns = turns_between(builder, start, stop)
        stretch, carried = Value(UINT, "stretch"), [Value(each.type, each.name) for each in old.arguments[1:]]
        with builder.inside(Region(stretch, *carried)) as outer:
            done = builder.mul(stretch, WARP)
            left = builder.sub(turns, done)
            first = builder.add(start, builder.cast(done, start.type))

            def within(distance: Value, last: Value) -> Value:
                return builder.add(first, builder.cast(builder.value(ops.MIN, distance, last), start.type))

            lane = helper(builder, PURE, "own_lane", (), UINT)[0]
            known = {old.arguments[0]: within(builder.add(lane, WARP), builder.sub(left, 1))}
            for slot, read in enumerate(streams[:_MAX_STREAMS]):
                tensor, offset = (self._at(each, inside, known) for each in read.operands[1:])
                helper(
                    builder, ACTING, "prefetch", (slot,), VOID, address(builder, tensor, offset, 0, read.attribute.type)
                )
            end = within(constant(UINT, WARP), left)
            builder.op(
                ops.CONTINUE, *builder.for_(self.rewrite_region(old), first, end, step, *carried, hints=op.attribute)
            )
        return builder.for_(
            outer, zero(UINT), builder.ceildiv(turns, WARP), constant(UINT, 1), *initial, hints=ops.Loop(unroll=1)
        )

    def _streams(self, body: Region, inside: set[Value]) -> list[Op]:
        """For each tensor, one read that every turn does, at a place that only the counter moves."""
        computable, moving = {body.arguments[0]}, {body.arguments[0]}
        found = {}
        for op in body.ops:
            ready = all(operand in computable or operand not in inside for operand in op.operands)
            if ready and op.kind.effects is Effect.NONE:
                computable.update(op.results)
                moving.update(op.results if moving.intersection(op.operands) else ())
            elif ready and op.kind is READ and op.operands[0] is constant(BOOL, True) and op.operands[2] in moving:
                if not self.threads.of(op.result) & Varies.THREAD:
                    found[op.attribute.tensor] = op
        return list(found.values())

    def _at(self, value: Value, inside: set[Value], known: dict[Value, Value]) -> Value:
        if value not in known and value in inside and value.op:
            operands = [self._at(operand, inside, known) for operand in value.op.operands]
            known[value] = self.builder.value(value.op.kind, *operands, attribute=value.op.attribute)
        return known.get(value) or self.get(value)


def _may_be_long(loop: Op) -> bool:
    return not isinstance(stop := loop.operands[1], Constant) or stop.number > 2 * WARP
