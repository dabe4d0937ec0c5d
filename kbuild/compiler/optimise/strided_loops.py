"""Makes each iteration of a grid-stride or block-stride loop a thread of its own, in a wider launch.

    for (%i = global_index; %i < %n; %i += threads) { ... }      ->      if global_index < %n { ... },  with %n threads

The kernel then looks like one that was written an element a thread. A block-stride loop's counter becomes
`global_index % n`, and its block's index `global_index / n`.
"""

from __future__ import annotations

from kbuild.compiler.indices.dependence import Dependence
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.launch import Index, extent_of, launch_index
from kbuild.compiler.indices.loops import LoopRange
from kbuild.compiler.indices.terms import ONE, TRUE, Product, Term
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import exits_by
from kbuild.compiler.ir.nodes import Op, Value, constant
from kbuild.compiler.ir.types import BOOL, UINT
from kbuild.compiler.optimise.canonical import cooperates
from kbuild.compiler.optimise.form import Form
from kbuild.compiler.optimise.spreading import Spreader, wider_form, work_around
from kbuild.compiler.passes.tidy import tidy

_SMALLEST_LITERAL_BLOCK = 32


def spread_loops(form: Form, keep_returns: bool) -> Form | None:
    """None if it has no such loop, or the loop's iterations depend on each other."""
    facts, loops, conditions = form.facts, dict[Index, LoopRange](), []
    for loop in facts.loops.values():
        if found := _strided_by(facts, loop):
            loops[found[0]] = loop
            conditions.append(found[1])
    threads = _threads(facts, loops)
    if not threads or not _is_all_work_in(form, list(loops.values())):
        return None
    for use in (use for use in form.uses.values() if use.written):
        dependence = None if use.escapes else Dependence(facts, use.accesses)
        if not (
            dependence
            and dependence.tells_threads_apart
            and all(dependence.gives(each.counter) for each in loops.values())
        ):
            return None
        conditions.append(dependence.condition)
    spreader = _StridedSpreader(facts, loops)
    kernel = tidy(spreader.run())
    if any(spreader.lost in op.operands for op in kernel.body.walk()):
        return None
    return wider_form(facts, kernel, threads, conditions, keep_returns)


def _strided_by(facts: Facts, loop: LoopRange) -> tuple[Index, Term] | None:
    """The index that it starts at, and the condition under which it steps by that index's extent."""
    start, step, never_wraps = facts.affines.of(loop.start), facts.terms.of(loop.step), facts.never_wraps(loop)
    position = facts.position(start)
    index = (ops.GLOBAL_INDEX, position.axis) if position else launch_index(start.atom)
    stop = facts.terms.of(loop.stop)
    if not (index and step and stop and never_wraps and facts.is_exact(loop.start)):
        return None
    extent, stride, condition = Product.of(extent_of(index)), Product.of(step), TRUE
    if position:  # it may have a literal for the block's size
        extent = position.width.times(Product.of(extent_of((ops.BLOCK_INDEX, position.axis))))
        condition = position.width.term.equals(extent_of((ops.THREAD_INDEX, position.axis)))
    is_literal = index[0] is ops.THREAD_INDEX and not stride.factors and stride.coefficient >= _SMALLEST_LITERAL_BLOCK
    if not (stride.equals(extent) or stride.equals(Product.of(extent_of(index))) or is_literal):
        return None
    return index, condition & never_wraps & ONE.at_most(stop + loop.slack) & step.equals(extent_of(index))


def _threads(facts: Facts, loops: dict[Index, LoopRange]) -> dict[int, Term]:
    """The wider launch's extents; none unless each axis has a global loop, or a thread's and maybe a block's."""
    stops = {index: stop + loop.slack for index, loop in loops.items() if (stop := facts.terms.of(loop.stop))}
    threads = {}
    for axis in sorted({axis for _, axis in stops}):
        whole, within, blocks = (
            stops.get((kind, axis)) for kind in (ops.GLOBAL_INDEX, ops.THREAD_INDEX, ops.BLOCK_INDEX)
        )
        if whole and not within and not blocks:
            threads[axis] = whole
        elif within and not whole:
            threads[axis] = within * (blocks or extent_of((ops.BLOCK_INDEX, axis)))
        else:
            return {}
    return threads


def _is_all_work_in(form: Form, loops: list[LoopRange]) -> bool:
    """Whether the loops are nested, carry nothing, run to their ends, and have only cheap and pure work around them."""
    sites, holders = form.facts.sites, {loop.op for loop in loops}
    nest = sorted(loops, key=lambda loop: len(sites[loop.op].around))
    if not holders.issubset(sites[nest[-1].op].chain) or work_around(form, nest):
        return False
    for op, site in sites.items():
        if op.kind is ops.PRINT or (op.kind is ops.RETURN and not holders.isdisjoint(site.around)):
            return False
    is_whole = all(
        len(op.regions[0].arguments) == 1 and not (op.kind is ops.FOR and exits_by(op, ops.BREAK)) for op in holders
    )
    return is_whole and not cooperates(form.kernel)


class _StridedSpreader(Spreader):
    def __init__(self, facts: Facts, loops: dict[Index, LoopRange]) -> None:
        super().__init__(facts, loops.values())
        self.ranges = loops
        self.indices = {loop.op: index for index, loop in loops.items()}
        self.tests = {facts.sites[end].around[-1] for end in self.exits if end.kind is ops.BREAK}
        self.lost = Value(UINT)  # stands for what the wider launch no longer tells
        builder, stops = self.builder, {index: self.early(loop.stop) for index, loop in loops.items()}
        self.stops = {index: builder.add(builder.cast(stop, UINT), loops[index].slack) for index, stop in stops.items()}

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        builder = self.builder
        if op in self.tests:
            return ()
        if index := self.indices.get(op):
            loop, counter = self.ranges[index], self._part(index)
            self.values[loop.counter] = builder.cast(counter, loop.counter.type)
            is_remainder = index[0] is ops.THREAD_INDEX
            with builder.when(constant(BOOL, True) if is_remainder else builder.lt(counter, self.stops[index])):
                return super().rewrite(op)
        if op.kind in (*ops.LAUNCH, ops.GLOBAL_INDEX) and any(axis == op.attribute for _, axis in self.ranges):
            index = (op.kind, op.attribute)
            is_row = op.kind is ops.BLOCK_INDEX and (ops.THREAD_INDEX, op.attribute) in self.ranges
            return (self._part(index) if is_row and index not in self.ranges else self.lost,)
        return super().rewrite(op)

    def _part(self, index: Index) -> Value:
        kind, axis = index
        whole = self.builder.value(ops.GLOBAL_INDEX, attribute=axis)
        if kind is ops.GLOBAL_INDEX:
            return whole
        return self.builder.value(
            ops.MOD if kind is ops.THREAD_INDEX else ops.DIV, whole, self.stops[ops.THREAD_INDEX, axis]
        )
