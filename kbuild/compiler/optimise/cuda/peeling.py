"""Slots for rows of any width and alignment: the loop covers the aligned middle of the row, and a second one its ends.

    for %j in 0..%n      ->      for %k in thread_index .. (%n - %head) / 4 { %j = %head + 4 * %k + slot }
                                 in slot 0: for the other %j, one to a thread

`%head` is how far the row of one tensor is from a boundary. The others are nearly always as far, and each access tests.
"""

from __future__ import annotations

from collections.abc import Sequence

from kbuild.compiler.analysis.uniformity import inputs_of
from kbuild.compiler.indices.accesses import Access
from kbuild.compiler.indices.affine import materialise
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.launch import launch_index
from kbuild.compiler.indices.loops import LoopRange
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.control import carried
from kbuild.compiler.ir.nodes import Op, Region, Value, constant, zero
from kbuild.compiler.ir.types import INT, UINT
from kbuild.compiler.optimise.cuda.batches import Batch
from kbuild.compiler.optimise.cuda.gpu_ops import PURE, helper
from kbuild.compiler.optimise.cuda.slots import Slotted, Splitter
from kbuild.compiler.optimise.form import Form
from kbuild.compiler.optimise.runs import runs_iterations_whole
from kbuild.compiler.passes.tidy import tidy


def in_peeled_slots(form: Form, count: int, batches: dict[Op, Batch]) -> Slotted | None:
    """For a kernel with teams. None unless its loops all cover one range in any order, as their lanes then agree."""
    facts = form.facts
    loops = [facts.loops[loop.regions[0].arguments[0]] for loop in batches]
    ranges = {(facts.affines.of(loop.start), facts.affines.of(loop.stop)) for loop in loops}
    is_whole = all(launch_index(start.atom) == (ops.THREAD_INDEX, 0) for start, _ in ranges)
    is_order_free = all(runs_iterations_whole(loop) and batch.may_turn for loop, batch in batches.items())
    if len(ranges) > 1 or not (is_whole and is_order_free):
        return None
    counters = {loop.counter for loop in loops}
    # A misaligned store costs the most.
    uses = sorted(form.uses.values(), key=lambda use: not use.written)
    guide = next((each for use in uses for each in use.accesses if _walks_own_row(facts, each, counters)), None)
    if guide is None:
        return None
    peeler = _Peeler(facts, count, batches, guide, counters)
    return Slotted(tidy(peeler.run()), peeler.condition, peeler.loops)


def _walks_own_row(facts: Facts, access: Access, counters: set[Value]) -> bool:
    """Whether it steps through a row that is known from the kernel's start, and differs from team to team."""
    inputs = inputs_of(atom for atom in access.atoms if atom not in counters) - {*facts.function.parameters}
    steps = [factor for atom, factor in access.subscripts[-1].terms if atom in counters]
    return steps == [1] and not access.is_flat and set(map(launch_index, inputs)) == {(ops.GLOBAL_INDEX, 1)}


class _Peeler(Splitter):
    def __init__(self, facts: Facts, count: int, batches: dict[Op, Batch], guide: Access, counters: set[Value]) -> None:
        super().__init__(facts, count, batches)
        builder, tensor = self.builder, self.early(guide.tensor)
        (address,) = helper(builder, PURE, "address_bits", (), UINT, tensor)
        for dimension, subscript in enumerate(guide.subscripts):
            first = subscript.substitute(lambda atom: zero(UINT) if atom in counters else self.early(atom))
            stride = builder.cast(builder.value(ops.TENSOR_STRIDE, tensor, constant(INT, dimension)), UINT)
            address = builder.add(address, builder.mul(materialise(builder, first), stride))
        assert isinstance(tensor.type, types.Tensor)
        elements = builder.div(address, types.layout(tensor.type.element).size)
        self.head = builder.mod(builder.sub(0, elements), count)

    def loop(self, loop: LoopRange) -> tuple[Value, ...] | None:
        """The row is longer than any head, since a team's is."""
        builder, head = self.builder, self.head
        rank, size = (builder.value(kind, attribute=0) for kind in (ops.THREAD_INDEX, ops.BLOCK_SIZE))
        width = builder.cast(self.get(loop.stop), UINT)
        groups = builder.div(builder.sub(width, head), self.count)
        middle = builder.mul(groups, self.count)
        self.loops.append(loop)

        body = self._region(loop)
        with builder.inside(body):
            parts = (head, 1), (body.arguments[0], self.count), (self.slot, 1)
            column = self.affines.sum(*((self.affines.of(value), factor) for value, factor in parts))
            self._copy_body(loop, materialise(builder, column, loop.counter.type), body.arguments[1:])
        hints = ops.Loop(batch=self.batches[loop.op])
        results = builder.for_(body, rank, groups, size, *self.operands(loop.op)[3:], hints=hints)

        with builder.inside(Region()) as first_slot:
            with builder.inside(ends := self._region(loop)):
                number = ends.arguments[0]
                index = builder.select(builder.lt(number, head), number, builder.add(number, middle))
                self._copy_body(loop, builder.cast(index, loop.counter.type), ends.arguments[1:])
            others = builder.sub(width, middle)
            builder.op(ops.YIELD, *builder.for_(ends, rank, others, size, *results, hints=ops.Loop(unroll=1)))
        with builder.inside(Region()) as other_slots:
            builder.op(ops.YIELD, *results)
        return builder.if_(builder.eq(self.slot, 0), first_slot, other_slots)

    def _region(self, loop: LoopRange) -> Region:
        return Region(Value(UINT, "group"), *(Value(each.type, each.name) for each in carried(loop.op)))

    def _copy_body(self, loop: LoopRange, counter: Value, values: Sequence[Value]) -> None:
        (old,) = loop.op.regions
        self.values.update(zip(old.arguments, [counter, *values], strict=True))
        self.rewrite_all(old.ops)
        self.builder.span = loop.op.span
