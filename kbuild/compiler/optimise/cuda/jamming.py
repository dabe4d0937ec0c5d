"""Gives each slot of a thread its own copy of what differs between them, and runs the rest once.

    %s = wave_reduce %v      ->      %s = group_reduce (%v0 + %v1) + (%v2 + %v3), over 8 lanes

A user's warp becomes a run of lanes, whose values are combined in the same order as before.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache

from kbuild.compiler.analysis.uniformity import Uniformity, Varies
from kbuild.compiler.ir import ops, rules
from kbuild.compiler.ir.collectives import ALL_LANES, is_active_mask, own_lane
from kbuild.compiler.ir.nodes import FALSE, Effect, Function, Op, OpKind, Value, constant
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import UINT, WARP
from kbuild.compiler.optimise.canonical import CanonicalSums
from kbuild.compiler.optimise.cuda.coarsen import Jam, Lane
from kbuild.compiler.optimise.cuda.gpu_ops import PURE, helper
from kbuild.compiler.optimise.cuda.slots import SLOT
from kbuild.compiler.optimise.row_loops import OVER_TEAM
from kbuild.compiler.optimise.scalar_accesses import READ
from kbuild.compiler.passes.tidy import tidy

# (mask, scalar, uint width): as `wave_reduce`, within each run of that many lanes.
GROUP_REDUCE = OpKind("group_reduce", rules.wave(1), Effect.COOPERATES)

_ALIKE = Varies.ALWAYS & ~Varies.SLOT
_ACROSS_SLOTS = {SLOT: Varies.SLOT, OVER_TEAM: _ALIKE, ops.WAVE_REDUCE: _ALIKE, ops.ACTIVE_MASK: _ALIKE}


def across_slots(kernel: Function) -> Uniformity:
    """Slots that load from one address may as well get one value."""
    return Uniformity(kernel, lambda op: op.kind in (READ, ops.LOAD), known=_ACROSS_SLOTS)


def can_be_jammed(kernel: Function, threads: Uniformity) -> bool:
    for op in kernel.body.walk():
        if op.kind in (ops.TEXT, ops.FENCE, ops.PRINT):  # they may wait for another slot, or show the order
            return False
        if (op.kind.cooperates or op.kind in (ops.RETURN, OVER_TEAM)) and Varies.SLOT in threads.reached(op):
            return False
        if op.kind.cooperates and op.operands:
            is_whole = is_active_mask(op.operands[0]) or op.operands[0] is ALL_LANES
            if not is_whole or op.kind not in (ops.WAVE_REDUCE, ops.WAVE_SYNC, ops.WAVE_READ):
                return False
        if any(map(is_active_mask, op.operands[op.kind.cooperates :])):
            return False
    return True


def jammed(kernel: Function, count: int) -> Function:
    builder = Rewriter(kernel, {}).builder
    slots: list[Lane] = []
    for number in range(count):
        slots.append(_Slot(kernel, builder, {0: constant(UINT, number)}, *slots[:1]))
    _Together(slots, across_slots(kernel), Varies.SLOT, {}).ops(kernel.body.ops, {})
    return tidy(builder.function)


class _Slot(Lane):
    def rewrite(self, op: Op) -> tuple[Value, ...]:
        return (self.index[0],) if op.kind is SLOT else CanonicalSums.rewrite(self, op)


class _Together(Jam):
    def ops(self, old_ops: Sequence[Op], exits: dict[OpKind, Sequence[Value]]) -> None:
        for op in old_ops:
            if not (op.kind.cooperates or op.kind is OVER_TEAM):
                super().ops([op], exits)
                continue
            self.builder.span = op.span
            for lane, results in zip(self.lanes, self._once(op), strict=True):
                lane.values.update(zip(op.results, results, strict=True))

    def _once(self, op: Op) -> Sequence[Sequence[Value]]:
        """Each slot's results."""
        builder, first, width = self.builder, self.lanes[0], constant(UINT, WARP // len(self.lanes))
        if op.kind is ops.WAVE_READ:
            return [[each] for each in self._read(op, width)]
        if op.kind is ops.WAVE_REDUCE:
            mask, total = first.get(op.operands[0]), self._combined(op.attribute, op.operands[1])
            results = builder.op(GROUP_REDUCE, mask, total, width, attribute=op.attribute)
        elif op.kind is OVER_TEAM:
            results = builder.op(OVER_TEAM, self._combined(op.attribute, op.operands[0]), attribute=op.attribute)
        else:
            results = first.rewrite(op)
        return [results] * len(self.lanes)

    def _combined(self, combiner: OpKind, old: Value) -> Value:
        values = [lane.get(old) for lane in self.lanes]
        while len(values) > 1:
            pairs = zip(values[::2], values[1::2], strict=True)
            values = [helper(self.builder, PURE, "combine", (combiner,), old.type, *pair)[0] for pair in pairs]
        return values[0]

    def _read(self, op: Op, width: Value) -> Iterator[Value]:
        """Each slot fetches all of another lane's, and picks one."""
        builder, count, mask = self.builder, len(self.lanes), self.lanes[0].get(op.operands[0])
        first, present = builder.mul(builder.div(own_lane(builder), width), width), builder.value(ops.ACTIVE_MASK)
        values = [lane.get(op.operands[1]) for lane in self.lanes]
        fetch = cache(lambda value, source: builder.value(ops.WAVE_READ, mask, value, source))
        for lane, own in zip(self.lanes, values, strict=True):
            wanted = builder.mod(lane.get(op.operands[2]), WARP)
            source, found = builder.add(first, builder.div(wanted, count)), own
            is_there = builder.ne(builder.arithmetic(ops.AND, builder.value(ops.SHR, present, source), 1), 0)
            for number, value in enumerate(values):
                if (is_wanted := builder.eq(builder.mod(wanted, count), number)) is not FALSE:
                    found = builder.select(builder.and_(is_there, is_wanted), fetch(value, source), found)
            yield found
