"""Makes each iteration of a plain function's outer loops a thread of its own, where they do not depend on each other.

    for %r in 0..%h { for %c in 0..%w { ... } }      ->      %c = global_index % %w;  %r = global_index / %w % %h;  ...

A function has no launch of its own to say this with, and one position may be a whole image. What comes before the loops
is worked out again in each thread. An innermost loop over a row stays, since a team shares that with no divisions.
"""

from __future__ import annotations

from functools import reduce
from operator import mul

from kbuild.compiler.analysis.pointers import origin_of
from kbuild.compiler.indices.accesses import MEMORY_OPS
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.loops import LoopRange, range_of
from kbuild.compiler.indices.terms import FALSE, ONE, Term, all_of
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import carried
from kbuild.compiler.ir.nodes import Op, Value, constant
from kbuild.compiler.ir.positions import COUNT
from kbuild.compiler.ir.types import INT, UINT
from kbuild.compiler.optimise.form import Form
from kbuild.compiler.optimise.row_loops import SHORTEST_ROW, find_row_loops, iterations_are_apart, outermost_loops
from kbuild.compiler.optimise.spreading import Spreader, wider_form, work_around
from kbuild.compiler.passes.device_ops import CHECK_INDEX
from kbuild.compiler.passes.tidy import tidy


def with_loops_as_threads(form: Form, may_reorder: bool) -> Form:
    """The same form if it has no such loop. If it `may_reorder`, the iterations may add to one element."""
    found = find_row_loops(form, SHORTEST_ROW)
    rows = [loop for loop in (found.reductions if found else ()) if not any(outermost_loops(loop.regions[0]))]
    # A team already keeps the GPU busy, and its adds need no atomics.
    is_reordering = may_reorder and not rows
    loops, conditions, reorders = list[LoopRange](), list[Term](), False
    region = form.kernel.body
    while len(inner := list(outermost_loops(region))) == 1 and inner[0] not in rows:
        loop = range_of(inner[0])
        if not (loop and _counts_by_one(form, loop) and _has_all_work(form, [*loops, loop])):
            break
        is_apart = iterations_are_apart(form, loop)
        needs_atomics = is_apart == FALSE and is_reordering
        condition = iterations_are_apart(form._replace(private=frozenset()), loop) if needs_atomics else is_apart
        if condition == FALSE:
            break
        reorders |= needs_atomics
        conditions.append(condition)
        loops.append(loop)
        region = loop.op.regions[0]
    if not loops:
        return form
    return _spread(form.assuming(all_of(conditions)), loops, reorders) or form


def _counts_by_one(form: Form, loop: LoopRange) -> bool:
    """Whether it does so between bounds that the host knows, and carries nothing else."""
    is_plain = loop.op.kind is ops.FOR and loop.ascends and not carried(loop.op) and loop.counter.type in (INT, UINT)
    return is_plain and loop.step is constant(loop.step.type, 1) and _length(form.facts, loop) is not None


def _length(facts: Facts, loop: LoopRange) -> Term | None:
    start, stop = facts.terms.of(loop.start), facts.terms.of(loop.stop)
    return stop + start * -1 if start and stop else None


def _has_all_work(form: Form, nest: list[LoopRange]) -> bool:
    """Whether whatever lies outside the innermost loop may run once for each of its iterations."""
    is_ordered = any(op.kind in (ops.PRINT, ops.TEXT) for op in form.facts.sites)
    return not is_ordered and all(map(_is_repeatable, work_around(form, nest)))


def _is_repeatable(op: Op) -> bool:
    if op.kind in MEMORY_OPS:
        return origin_of(op.operands[0]) is ops.VARIABLE
    return op.kind.is_pure or op.kind in (ops.VARIABLE, CHECK_INDEX)


def _spread(form: Form, loops: list[LoopRange], reorders: bool) -> Form | None:
    facts = form.facts
    lengths = [length for loop in loops if (length := _length(facts, loop))]
    threads = reduce(mul, lengths, facts.terms.at((len(form.kernel.parameters) - 1, COUNT)))
    conditions = [form.condition, *(ONE.at_most(each) for each in lengths)]
    spread = wider_form(facts, tidy(_ParallelSpreader(facts, loops).run()), {0: threads}, conditions)
    return spread and spread._replace(reorders=reorders)


class _ParallelSpreader(Spreader):
    def __init__(self, facts: Facts, loops: list[LoopRange]) -> None:
        super().__init__(facts, loops)
        builder = self.builder
        self.position = builder.value(ops.GLOBAL_INDEX, attribute=0)
        for loop in reversed(loops):
            start, stop = (builder.cast(self.early(each), UINT) for each in (loop.start, loop.stop))
            length = builder.sub(stop, start)
            counter = builder.add(start, builder.mod(self.position, length))
            self.values[loop.counter] = builder.cast(counter, loop.counter.type)
            self.position = builder.div(self.position, length)

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op.kind is ops.GLOBAL_INDEX:
            return (self.position,)
        return super().rewrite(op)
