"""Sums a row's exponentials in the loop that finds its maximum, for rows that are too long to keep.

    for %j { %top = max %top, x[%j] };  %c = ...;  for %j { %sum += exp(x[%j] - %c) }
    ->  for %j { %top = ...;  %own = the maximum so far;  %part = the sum of exp(x - %own) so far }
        %c = ...;  %sum += %part * exp(%own - %c)

That holds for any `%c`, so it need not be known how the threads combine their maxima.
"""

from __future__ import annotations

import sys
from itertools import pairwise
from typing import NamedTuple

from kbuild.compiler.analysis.reductions import reductions_of
from kbuild.compiler.analysis.uniformity import inputs_of
from kbuild.compiler.indices.accesses import Access
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import carried
from kbuild.compiler.ir.nodes import Function, Op, Region, Value, constant, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import DOUBLE, FLOAT, Type
from kbuild.compiler.optimise.cuda.batches import is_marked
from kbuild.compiler.optimise.form import Form
from kbuild.compiler.passes.tidy import tidy

_LOWEST: dict[Type, float] = {FLOAT: -float.fromhex("0x1.fffffep127"), DOUBLE: -sys.float_info.max}


class _Exponentials(NamedTuple):
    loop: Op
    term: Value
    shift: Value


def with_running_maxima(form: Form) -> Function:
    merged: dict[Op, _Exponentials] = {}
    reads = form.constant_reads
    for region in dict.fromkeys(site.region for site in form.facts.sites.values()):
        for first, second in pairwise(filter(is_marked, region.ops)):
            if (found := _exponentials(second, reads)) and _can_take(form, first, found, reads):
                merged[first] = found
    return tidy(_Merger(form.kernel, merged).run()) if merged else form.kernel


def _only_reads(loop: Op, reads: dict[Op, Access]) -> bool:
    return all(op.kind.is_pure or op in reads for op in loop.regions[0].ops[:-1])


def _exponentials(loop: Op, reads: dict[Op, Access]) -> _Exponentials | None:
    (body,) = loop.regions
    if len(carried(loop)) != 1 or not _only_reads(loop, reads):
        return None
    (before,), total = carried(loop), body.ops[-1].operands[0].op
    if not (total and total.kind is ops.ADD and total.operands[0] is before and before.type in _LOWEST):
        return None
    power = total.operands[1].op
    difference = power.operands[0].op if power and power.kind is ops.EXP else None
    if not difference or difference.kind is not ops.SUB or before in inputs_of(difference.operands):
        return None
    term, shift = difference.operands
    return None if shift.op in body.ops or shift in body.arguments else _Exponentials(loop, term, shift)


def _can_take(form: Form, loop: Op, later: _Exponentials, reads: dict[Op, Access]) -> bool:
    """Whether the loop takes a maximum, and has all that the later one's terms are made of."""

    def elements(holder: Op) -> set[tuple[object, ...]]:
        own = [reads[op] for op in holder.regions[0].ops if op in reads]
        return {(each.path, each.component, *map(form.facts.by_first_counters, each.subscripts)) for each in own}

    sites, (body,) = form.facts.sites, later.loop.regions
    is_alike = loop.operands[:3] == later.loop.operands[:3] and elements(later.loop) <= elements(loop)
    inputs = inputs_of([later.term, *(op.operands[0] for op in body.ops if op in reads)])
    makers = [each.op for each in inputs if each.op and not each.op.kind.is_pure and each.op not in body.ops]
    are_known = all(sites[op].position < sites[loop].position for op in makers)
    return is_alike and are_known and _only_reads(loop, reads) and ops.MAX in (reductions_of(loop) or {}).values()


class _Merger(Rewriter):
    def __init__(self, kernel: Function, merged: dict[Op, _Exponentials]) -> None:
        super().__init__(kernel, {})
        self.merged = merged
        self.parts: dict[Op, tuple[_Exponentials, Value, Value]] = {}

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        builder = self.builder
        if op in self.parts:
            (later, own, part), (start, stop, _, before) = self.parts[op], self.operands(op)
            scale = builder.value(ops.EXP, builder.sub(own, self.get(later.shift)))
            return (builder.select(builder.lt(start, stop), builder.add(before, builder.mul(part, scale)), before),)
        if op not in self.merged:
            return super().rewrite(op)
        later, (old,) = self.merged[op], op.regions
        type = later.term.type
        own, part = Value(type, "own_maximum"), Value(type, "part")
        with builder.inside(Region(*self.region_like(old).arguments, own, part)) as body:
            self.rewrite_all(old.ops[:-1])
            term = self._term(later, body.arguments[0])
            rise = builder.sub(term, own)
            power = builder.value(ops.EXP, builder.value(ops.NEG, builder.value(ops.ABS, rise)))
            rescaled = builder.add(builder.mul(part, power), 1)
            following = builder.select(builder.lt(0, rise), rescaled, builder.add(part, power))
            builder.op(ops.CONTINUE, *self.operands(old.ops[-1]), builder.value(ops.MAX, own, term), following)
        initial = constant(type, _LOWEST[type]), zero(type)
        *results, own, part = builder.for_(body, *self.operands(op), *initial, hints=op.attribute)
        self.parts[later.loop] = later, own, part
        return tuple(results)

    def _term(self, later: _Exponentials, counter: Value) -> Value:
        (body,) = later.loop.regions
        known = {body.arguments[0]: counter}
        for op in (op for op in body.ops if op.kind is ops.LOAD):
            known[op.result] = self.builder.load(self.recompute(op.operands[0], known))
        return self.recompute(later.term, known)
