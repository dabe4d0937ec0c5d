"""Runs several of the user's threads in one, op by op, so that their accesses come together and they share work.

if %i < %n { write %y, %i, f(read %x, %i) }

->  if the whole warp has (4 * %t + 3 < %n) { read, read, read, read; f, f, f, f; write, write, write, write }
    else { the kernel as it was, four times }
"""

from __future__ import annotations

from collections.abc import Sequence

from kbuild.compiler.analysis.pointers import origin_of
from kbuild.compiler.analysis.uniformity import Uniformity, Varies
from kbuild.compiler.indices.accesses import MEMORY_OPS
from kbuild.compiler.indices.affine import materialise
from kbuild.compiler.indices.ranges import is_integer
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Effect, Function, Op, OpKind, Region, Value
from kbuild.compiler.optimise.canonical import CanonicalSums
from kbuild.compiler.optimise.scalar_accesses import READ, is_access
from kbuild.compiler.passes.device_ops import CHECK_INDEX


class Lane(CanonicalSums):
    """Copies the kernel's ops for one of the user's threads."""

    def __init__(self, kernel: Function, builder: Builder, index: dict[int, Value], like: Lane | None = None) -> None:
        super().__init__(kernel, {})
        self.builder = builder
        self.index = index
        self.affines = like.affines if like else self.affines
        self.values = dict(zip(kernel.parameters, builder.function.parameters, strict=False))

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op.kind is ops.GROUP_START:
            return (self._group_start(self.get(op.operands[0]), op.attribute),)
        return (self.index[op.attribute],) if op.kind is ops.GLOBAL_INDEX else super().rewrite(op)

    def _group_start(self, index: Value, group: int) -> Value:
        form = self.affines.of(index)
        if any(step % group for _, step in form.terms):
            return self.builder.mul(self.builder.div(index, group), group)
        return materialise(self.builder, form._replace(constant=form.constant // group * group))


def guards(region: Region, threads: Uniformity) -> dict[Op, bool]:
    """The branches that look like tests of bounds, each with the way that it goes for threads in the interior."""
    found: dict[Op, bool] = {}
    for op in region.ops:
        if op.kind is not ops.IF or Varies.TIME in threads.paths(op) or not threads.paths(op) & Varies.THREAD:
            continue
        busy = [any(is_access(inner) or inner.kind in MEMORY_OPS for inner in arm.walk()) for arm in op.regions]
        if busy[0] != busy[1] and _compares_integers(op.operands[0], threads):
            found |= {op: busy[0]} | guards(op.regions[busy[1]], threads)
    return found


def _compares_integers(condition: Value, threads: Uniformity) -> bool:
    op = condition.op
    if op is None or not threads.of(condition):
        return True
    if op.kind in (ops.AND, ops.OR, ops.NOT):
        return all(_compares_integers(operand, threads) for operand in op.operands)
    return op.kind in ops.ORDERINGS and is_integer(op.operands[0].type)


class Jam:
    """`apart` is what the lanes differ by. A branch or loop that depends on it is copied whole for each lane."""

    def __init__(self, lanes: Sequence[Lane], threads: Uniformity, apart: Varies, assumed: dict[Op, bool]) -> None:
        self.lanes = lanes
        self.builder = lanes[0].builder
        self.threads = threads
        self.apart = apart
        self.assumed = assumed

    def _differs(self, *values: Value) -> bool:
        return bool(self.threads.of(*values) & self.apart)

    def _copies(self, value: Value) -> Sequence[Lane]:
        return self.lanes if self._differs(value) else self.lanes[:1]

    def _gather(self, values: Sequence[Value], receivers: Sequence[Value]) -> list[Value]:
        return [
            lane.get(value)
            for value, receiver in zip(values, receivers, strict=True)
            for lane in self._copies(receiver)
        ]

    def _scatter(self, receivers: Sequence[Value], values: Sequence[Value]) -> None:
        remaining = iter(values)
        for receiver in receivers:
            copies = [self.builder.named(next(remaining), receiver.name) for _ in self._copies(receiver)]
            for position, lane in enumerate(self.lanes):
                lane.values[receiver] = copies[position % len(copies)]

    def ops(self, old_ops: Sequence[Op], exits: dict[OpKind, Sequence[Value]]) -> None:
        """`exits` has, for each kind of terminator, the values that it passes its operands to."""
        builder, first = self.builder, self.lanes[0]
        for op in old_ops:
            builder.span = op.span
            if op in self.assumed:
                *body, end = op.regions[not self.assumed[op]].ops
                self.ops(body, exits)
                for lane in self.lanes:
                    lane.values.update(zip(op.results, lane.operands(end), strict=True))
            elif op.kind.terminates:
                builder.op(op.kind, *self._gather(op.operands, exits.get(op.kind, ())))
            elif op.regions and not self.threads.paths(op) & self.apart:
                self._together(op, exits)
            elif op.kind is READ or op.kind is CHECK_INDEX:
                self._once_for_equals(op)
            elif op.regions or self._differs(*op.results, *op.operands) or _acts_outside(op):
                for lane in self.lanes:
                    lane.rewrite_all([op])
            else:
                first.rewrite_all([op])
                self._scatter(op.results, [first.get(result) for result in op.results])

    def _once_for_equals(self, op: Op) -> None:
        """What lanes go on to work out from a shared load is then shared too, as a looked-up row's address is."""
        done: dict[tuple[Value, ...], Lane] = {}
        for lane in self.lanes:
            first = done.setdefault(tuple(lane.operands(op)), lane)
            if first is lane:
                lane.rewrite_all([op])
            lane.values.update({result: first.get(result) for result in op.results})

    def _together(self, op: Op, exits: dict[OpKind, Sequence[Value]]) -> None:
        builder, first = self.builder, self.lanes[0]
        if op.kind is ops.IF:
            arms = []
            for old in op.regions:
                with builder.inside(Region()) as arm:
                    self.ops(old.ops, exits | {ops.YIELD: op.results})
                arms.append(arm)
            results = builder.if_(first.get(op.operands[0]), *arms)
        else:
            (old,), counted = op.regions, op.kind is ops.FOR
            carried = old.arguments[counted:]
            body = Region(*(Value(each.type, each.name) for each in old.arguments for _ in self._copies(each)))
            operands = first.operands(op)[: 3 * counted] + self._gather(op.operands[3 * counted :], carried)
            self._scatter(old.arguments, body.arguments)
            with builder.inside(body):
                self.ops(old.ops, {ops.CONTINUE: carried, ops.BREAK: op.results})
            results = (builder.for_ if counted else builder.loop)(body, *operands, hints=op.attribute)
        if not builder.terminated:
            self._scatter(op.results, results)


def _acts_outside(op: Op) -> bool:
    """A store to a variable that all lanes share is done once; any other effect, once for each."""
    return Effect.WRITES in op.kind.effects and not (op.kind is ops.STORE and origin_of(op.operands[0]) is ops.VARIABLE)
