"""Where all threads walk through one tensor together, a warp's lanes fetch the next chunk of it ahead of time.

    for (%j) { read %t[%j] }   ->   for (%s) { prefetch %t[32 * (%s + 1) + lane]; for (32 %j) { read %t[%j] } }

Otherwise each cache miss stalls every warp, since they all want the same line.
"""

from __future__ import annotations

from kbuild.compiler.analysis.uniformity import Uniformity, Varies, inputs_of
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import TRUE, Constant, Function, Op, Region, Value, constant, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import UINT, VOID, WARP
from kbuild.compiler.optimise.cuda.gpu_ops import ACTING, address, helper, lane_number
from kbuild.compiler.optimise.runs import counts_by_one, iterations_between
from kbuild.compiler.optimise.scalar_accesses import READ, place_of
from kbuild.compiler.passes.device_ops import CHECK_INDEX

_MAX_STREAMS = 2  # each takes 4 kB of shared memory


class Prefetch(Rewriter):
    def __init__(self, kernel: Function, threads: Uniformity) -> None:
        super().__init__(kernel, {})
        self.threads = threads

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        # A read that is checked in the loop may be out of range ahead of its check.
        if not (counts_by_one(op) and _may_be_long(op)) or any(each.kind is CHECK_INDEX for each in op.regions[0].ops):
            return super().rewrite(op)
        builder, (old,) = self.builder, op.regions
        streams = self._streams(old)
        if not streams:
            return super().rewrite(op)
        start, stop, step, *initial = self.operands(op)
        iterations = iterations_between(builder, start, stop)
        chunk, carried = Value(UINT, "chunk"), [Value(each.type, each.name) for each in old.arguments[1:]]
        with builder.inside(Region(chunk, *carried)) as outer:
            done = builder.mul(chunk, WARP)
            left = builder.sub(iterations, done)
            first = builder.add(start, builder.cast(done, start.type))

            def within(distance: Value, last: Value) -> Value:
                return builder.add(first, builder.cast(builder.value(ops.MIN, distance, last), start.type))

            lane = lane_number(builder)
            known = {old.arguments[0]: within(builder.add(lane, WARP), builder.sub(left, 1))}
            for slot, read in enumerate(streams[:_MAX_STREAMS]):
                tensor, offset = (self.recompute(each, known) for each in read.operands[1:])
                helper(
                    builder, ACTING, "prefetch", (slot,), VOID, address(builder, tensor, offset, 0, read.attribute.type)
                )
            end = within(constant(UINT, WARP), left)
            builder.op(
                ops.CONTINUE, *builder.for_(self.rewrite_region(old), first, end, step, *carried, hints=op.attribute)
            )
        return builder.for_(
            outer, zero(UINT), builder.ceildiv(iterations, WARP), constant(UINT, 1), *initial, hints=ops.Loop(unroll=1)
        )

    def _streams(self, body: Region) -> list[Op]:
        """For each tensor, one read that every iteration does, at a place that only the counter moves."""
        inside = {
            *body.arguments,
            *(result for op in body.ops for result in op.results if op.kind not in ops.LAUNCH_INDICES),
        }
        return list(
            {
                op.attribute.tensor: op
                for op in body.ops
                if op.kind is READ
                and place_of(op).enabled is TRUE
                and inputs_of(op.operands) & inside == {body.arguments[0]}
                and not self.threads.of(op.result) & Varies.THREAD
            }.values()
        )


def _may_be_long(loop: Op) -> bool:
    return not isinstance(stop := loop.operands[1], Constant) or stop.number > 2 * WARP
