"""Takes the derivative of a loop's running maximum or minimum from the terms that equal its result.

    for %j { %m = max %m, x[%j] }      ->      for %j { %m = max %m, detach x[%j] }
                                               for %j { if x[%j] == %m { %total += x[%j];  %ties += 1 } }
                                               %m, with the derivative of %total / %ties

No loop then has a state to reverse, so a team can share each of them.
"""

from __future__ import annotations

from collections.abc import Iterator

from kbuild.compiler.analysis.pointers import tensor_of
from kbuild.compiler.analysis.reductions import extremes_of
from kbuild.compiler.autodiff.activity import Activity
from kbuild.compiler.autodiff.needed_values import dependencies_in, sources_of
from kbuild.compiler.ir import control, ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Function, Op, Value, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import DOUBLE, FLOAT, UINT, has_floats

_SHORT_LOOP = 8
_SUMS, _PRODUCTS = {ops.ADD, ops.SUB}, {ops.MUL, ops.DIV}
_EXACT = {ops.DIFF_LOAD, ops.LOAD, ops.TENSOR_ELEMENT, ops.EXTRACT, ops.IF, ops.SELECT, ops.CAST, ops.DETACH}
_EXACT |= {ops.ABS, ops.NEG, ops.MIN, ops.MAX, *_SUMS, *_PRODUCTS}

_Extremes = dict[Value, dict[Op, Value]]  # for a carried value, the ops that take it further, and their terms


def with_stateless_extremes(activity: Activity) -> Function | None:
    """None if there is no such loop. The function must load from no tensor that it stores to."""
    loops = {op: found for op in activity.prepared.body.walk() if (found := dict(_extremes(op, activity)))}
    return _FromTies(activity.prepared, loops).run() if loops else None


def _extremes(loop: Op, activity: Activity) -> Iterator[tuple[Value, dict[Op, Value]]]:
    if not is_worth_running_again(loop):
        return
    body = list(loop.regions[0].walk())
    if not any(op.kind in (ops.MIN, ops.MAX) for op in body):
        return
    for value, steps in extremes_of(loop).items():
        first = control.initial(loop)[control.carried(loop).index(value)]
        is_outermost = first.op is not None or first not in activity.varied  # or an outer loop keeps a state anyway
        if value in activity.varied and value.type in (FLOAT, DOUBLE) and is_outermost and _is_exact(loop, body, value):
            yield value, steps


def is_worth_running_again(loop: Op) -> bool:
    """Whether it is a long counted loop that only reads tensors and computes."""
    is_long = loop.kind is ops.FOR and control.max_trip_count(loop) > _SHORT_LOOP
    return is_long and all(map(_can_run_again, loop.regions[0].walk()))


def detached_for_now(builder: Builder, value: Value) -> Value:
    return builder.value(ops.DETACH, value, attribute=ops.RECOMPUTED_LATER)


def _can_run_again(op: Op) -> bool:
    if op.kind is ops.DIFF_LOAD or op.kind is ops.LOAD:
        return not op.attribute and (op.kind is ops.DIFF_LOAD or bool(tensor_of(op.operands[0])))
    return op.kind.is_pure or op.kind in (ops.IF, ops.YIELD, ops.CONTINUE)


def _is_exact(loop: Op, body: list[Op], value: Value) -> bool:
    """Whether its terms have the same bits in each loop. A compiler may fuse a product and a sum in only one."""
    sources = sources_of([value], dependencies_in([loop, *body]))
    makers = {each.op for each in sources if isinstance(each, Value) and each.op and has_floats(each.type)}
    kinds = {op.kind for op in makers.intersection(body)}
    fuses = not kinds.isdisjoint(_SUMS) and any(op.kind in _PRODUCTS for op in makers)
    return kinds <= _EXACT and not fuses


class _FromTies(Rewriter):
    def __init__(self, function: Function, loops: dict[Op, _Extremes]) -> None:
        super().__init__(function, {})
        self.loops = loops
        self.terms = {op: term for found in loops.values() for steps in found.values() for op, term in steps.items()}
        self.tallies: dict[Op, tuple[Value, Value, Value]] = {}  # for each step: the extreme, its total and its ties

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op in self.loops:
            return self._twice(op)
        if op not in self.terms:
            return super().rewrite(op)
        if op in self.tallies:
            self._tally(self.get(self.terms[op]), *self.tallies[op])
        return self.builder.op(op.kind, *(detached_for_now(self.builder, each) for each in self.operands(op)))

    def _twice(self, loop: Op) -> tuple[Value, ...]:
        builder, carried, operands = self.builder, control.carried(loop), self.operands(loop)
        places = {carried.index(value): steps for value, steps in self.loops[loop].items()}
        bounds, firsts = operands[:3], operands[3:]
        initial = [detached_for_now(builder, each) if at in places else each for at, each in enumerate(firsts)]

        def copy() -> tuple[Value, ...]:
            return builder.for_(self.rewrite_region(loop.regions[0]), *bounds, *initial, hints=loop.attribute)

        results, tallies = list(copy()), {}
        for at, steps in places.items():
            total, ties = (builder.variable(type, None, zero(type)) for type in (results[at].type, UINT))
            tallies[at] = results[at], total, ties
            self.tallies |= dict.fromkeys(steps, tallies[at])
            self._tally(firsts[at], *tallies[at])
        copy()
        for at, (extreme, total, ties) in tallies.items():
            count = builder.cast(builder.arithmetic(ops.MAX, builder.load(ties), 1), extreme.type)
            results[at] = builder.value(ops.RECOMPUTED, builder.div(builder.load(total), count), extreme)
        return tuple(results)

    def _tally(self, term: Value, extreme: Value, total: Value, ties: Value) -> None:
        builder, is_tie = self.builder, self.builder.eq(term, extreme)
        builder.store(total, builder.add(builder.load(total), builder.select(is_tie, term, zero(term.type))))
        builder.store(ties, builder.add(builder.load(ties), builder.cast(is_tie, UINT)))
