"""Builds the block's collectives, and the transposes of wave ops, from what every back end has.

    %s = block_reduce.add %v      =>      %w = wave_reduce.add %v;  barrier;  if lane == 0 { partials[warp] = %w }
                                          barrier;  %s = the sum of the partials, in order

Both back ends then combine in one order.
"""

from __future__ import annotations

from functools import cache

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.collectives import (
    highest_lane,
    identity,
    own_lane,
    place_in_block,
    present_lanes,
    scan_lanes,
)
from kbuild.compiler.ir.nodes import Constant, Function, Op, Region, SharedVariable, Value, constant, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import UINT, WARP, Type
from kbuild.compiler.passes.exits import remove_returns
from kbuild.compiler.passes.inline import Inliner
from kbuild.compiler.passes.predicate import any_thread, converge
from kbuild.compiler.passes.tidy import tidy

_MAX_WARPS = 32
_LOWERED = (*ops.BLOCK_COLLECTIVES, ops.WAVE_SUFFIX, ops.WAVE_SEND)


def lower_collectives(kernel: Function, is_called: bool) -> Function:
    """The kernel without those ops; the same object if it has none. `is_called` is as in `divergent_ops`."""
    if not OpSearch(lambda op: op.kind in _LOWERED)(kernel):
        return kernel
    spans_block = OpSearch(lambda op: op.kind in ops.BLOCK_COLLECTIVES)
    # Threads that only wait for a collective must pass the same barriers on their way to it.
    kinds = (*_LOWERED, ops.BARRIER) if spans_block(kernel) else _LOWERED
    is_wanted = OpSearch(lambda op: op.kind in kinds)
    flat = Inliner(lambda callee, arguments: is_wanted(callee)).inline(kernel)
    if spans_block(kernel):
        flat = converge(tidy(remove_returns(flat)), lambda op: op.kind in ops.BARRIERS, any_thread, is_called)
    return tidy(_Lowering(flat).run())


class _Lowering(Rewriter):
    def __init__(self, kernel: Function) -> None:
        super().__init__(kernel, {})
        self.partials = cache(self._partials)

    def _partials(self, type: Type) -> SharedVariable:
        return SharedVariable("partials", types.array(type, _MAX_WARPS), self.original.span)

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op.kind is ops.WAVE_SUFFIX:
            mask, value = self.operands(op)
            return (scan_lanes(self.builder, mask, value, ops.ADD).above,)
        if op.kind is ops.WAVE_SEND:
            return (self._send(*self.operands(op)),)
        return (self._across_block(op),) if op.kind in ops.BLOCK_COLLECTIVES else super().rewrite(op)

    def _across_block(self, op: Op) -> Value:
        builder, combiner, value = self.builder, op.attribute, self.get(op.operands[0])
        rank, threads = place_in_block(builder)
        warp, warps = builder.div(rank, WARP), builder.div(builder.add(threads, WARP - 1), WARP)
        first: Value = constant(UINT, 0)
        own = identity(combiner, value.type)
        total = builder.value(ops.WAVE_REDUCE, builder.value(ops.ACTIVE_MASK), value, attribute=combiner)
        if op.kind is ops.BLOCK_PREFIX:
            own, warps = builder.value(ops.WAVE_PREFIX, builder.value(ops.ACTIVE_MASK), value, attribute=combiner), warp
        elif op.kind is ops.BLOCK_SUFFIX:
            own = scan_lanes(builder, builder.value(ops.ACTIVE_MASK), value, combiner).above
            first = builder.add(warp, 1)
        partials = builder.value(ops.SHARED, attribute=self.partials(value.type))

        def partial(index: Value) -> Value:
            return builder.member(partials, builder.mod(index, _MAX_WARPS))  # which shows that it needs no check

        builder.op(ops.BARRIER)  # other threads may still be reading the last collective's partials
        with builder.when(builder.eq(own_lane(builder), 0)):
            builder.store(partial(warp), total)
        builder.op(ops.BARRIER)
        result = builder.variable(value.type, op.result.name, own)
        with builder.counting(warps, "warp", first) as index:
            builder.store(result, builder.value(combiner, builder.load(result), builder.load(partial(index))))
        return builder.load(result)

    def _send(self, mask: Value, value: Value, target: Value) -> Value:
        builder = self.builder
        lane, swap = own_lane(builder), target.made_by(ops.XOR)
        if swap and swap.operands[0] is lane and isinstance(swap.operands[1], Constant):
            return builder.value(ops.WAVE_READ, mask, value, target)  # each lane names the one that names it
        present = present_lanes(builder, mask)

        def has_bit(bits: Value, index: Value | int) -> Value:
            shifted = builder.value(ops.SHR, bits, builder.cast(index, UINT))
            return builder.ne(builder.arithmetic(ops.AND, shifted, 1), 0)

        def ballot(condition: Value) -> Value:
            return builder.value(ops.WAVE_BALLOT, mask, condition)

        target = builder.mod(target, WARP)
        target = builder.select(has_bit(present, target), target, lane)  # as `wave_read` takes an absent lane
        senders = present
        for bit in range(5):
            ones = ballot(has_bit(target, bit))
            agreeing = builder.select(has_bit(lane, bit), ones, builder.value(ops.INVERT, ones))
            senders = builder.value(ops.AND, senders, agreeing)
        gets_all = builder.eq(senders, present)
        with builder.inside(Region()) as to_one:
            total = builder.value(ops.WAVE_REDUCE, mask, value, attribute=ops.ADD)
            builder.op(ops.YIELD, builder.select(gets_all, total, zero(value.type)))
        with builder.inside(Region()) as to_several:
            builder.op(ops.YIELD, self._collect(mask, value, senders))
        return builder.if_(builder.ne(ballot(gets_all), 0), to_one, to_several)[0]

    def _collect(self, mask: Value, value: Value, senders: Value) -> Value:
        """The sum over each lane's senders, in as many steps as any lane has of them."""
        builder, remaining, total = self.builder, Value(UINT, "senders"), Value(value.type, "total")
        with builder.inside(Region(remaining, total)) as body:
            has_more = builder.ne(remaining, 0)
            with builder.when(builder.eq(builder.value(ops.WAVE_BALLOT, mask, has_more), 0)):
                builder.op(ops.BREAK, total)
            sender = builder.select(has_more, highest_lane(builder, remaining), own_lane(builder))
            added = builder.add(total, builder.value(ops.WAVE_READ, mask, value, sender))
            others = builder.value(ops.INVERT, builder.value(ops.SHL, constant(UINT, 1), sender))
            builder.op(ops.CONTINUE, builder.value(ops.AND, remaining, others), builder.select(has_more, added, total))
        return builder.loop(body, senders, zero(value.type))[0]
