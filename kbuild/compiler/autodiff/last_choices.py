"""Takes the derivative of a value that a loop only replaces from the iteration that last did so.

    for %j { if x[%j] > %m { %m = x[%j] } }      ->      for %j { if x[%j] > %m { %m = detach x[%j];  %place = %j } }
                                                         %m, with the derivative of x[%place]

The loop then has no state to reverse, and a team can share it as an `argmax`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from kbuild.compiler.analysis.slices import backward_slice, operands_in
from kbuild.compiler.autodiff.activity import Activity
from kbuild.compiler.autodiff.extremes import detached_for_now, is_worth_running_again
from kbuild.compiler.ir import control, ops
from kbuild.compiler.ir.nodes import Function, Op, Region, Value, constant
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import DOUBLE, FLOAT


class _Choice(NamedTuple):
    position: int  # among the carried values
    op: Op  # the branch or `select` between the term and the value as it was
    takes_if_true: bool
    term: Value
    makers: list[Op]  # of the term, within the loop


def with_stateless_choices(activity: Activity) -> Function | None:
    """None if there is no such loop. The function must load from no tensor that it stores to."""
    loops = {op: found for op in activity.prepared.body.walk() if (found := list(_choices(op, activity)))}
    return _FromPlaces(activity.prepared, loops).run() if loops else None


def _choices(loop: Op, activity: Activity) -> Iterator[_Choice]:
    if not is_worth_running_again(loop) or loop.operands[2] is not constant(loop.operands[2].type, 1):
        return
    (body,), ends = loop.regions, control.exits_by(loop, ops.CONTINUE)
    if control.is_stepped(loop) or ends != [body.ops[-1]]:
        return
    for position, (value, following) in enumerate(zip(control.carried(loop), ends[0].operands, strict=True)):
        op = following.made_by(ops.IF, ops.SELECT)
        is_float = value in activity.varied and value.type in (FLOAT, DOUBLE)
        if not is_float or op is None or op not in body.ops:
            continue
        ways = list(control.alternatives(following))
        users = [user for user in body.walk() for each in user.operands if each in (value, following)]
        # Comparisons aside, only the choice keeps the value, and only the next iteration gets the choice.
        if len(ways) == 2 and ways.count(value) == 1 and sum(user.kind not in ops.ORDERINGS for user in users) == 2:
            taken = ways.index(value) ^ 1
            arm = op.regions[taken].ops[:-1] if op.regions else []
            makers = backward_slice([ways[taken]], [*body.ops[: body.ops.index(op)], *arm])
            if {ways[taken], *operands_in(makers)}.isdisjoint(control.carried(loop)):
                yield _Choice(position, op, taken == 0, ways[taken], makers)


class _FromPlaces(Rewriter):
    def __init__(self, function: Function, loops: dict[Op, list[_Choice]]) -> None:
        super().__init__(function, {})
        self.loops = loops
        self.places: dict[Op, list[tuple[_Choice, Value, Value]]] = {}  # each with its variable, and the loop's counter

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op in self.loops:
            return self._loop(op)
        builder, results = self.builder, super().rewrite(op)
        for choice, place, counter in self.places.get(op, ()):
            now, before = self.get(counter), builder.load(place)
            ways = (now, before) if choice.takes_if_true else (before, now)
            builder.store(place, builder.select(self.get(op.operands[0]), *ways))
        return results

    def _loop(self, loop: Op) -> tuple[Value, ...]:
        builder, (old,), (start, stop, step, *firsts) = self.builder, loop.regions, self.operands(loop)
        counter, choices = old.arguments[0], self.loops[loop]
        places = [builder.variable(stop.type, "place", stop) for _ in choices]  # no iteration has that number
        for choice, place in zip(choices, places, strict=True):
            self.places.setdefault(choice.op, []).append((choice, place, counter))
        chosen = {choice.position for choice in choices}

        def detached(values: list[Value]) -> list[Value]:
            return [detached_for_now(builder, each) if at in chosen else each for at, each in enumerate(values)]

        with builder.inside(self.region_like(old)) as body:
            self.rewrite_all(old.ops[:-1])
            builder.op(ops.CONTINUE, *detached(self.operands(old.ops[-1])))
        results = list(builder.for_(body, start, stop, step, *detached(firsts), hints=loop.attribute))
        self.places.clear()
        for choice, place in zip(choices, places, strict=True):
            self.values[counter] = builder.load(place)
            with builder.inside(Region()) as replaced:
                self.rewrite_all(choice.makers)
                builder.op(ops.YIELD, self.get(choice.term))
            with builder.inside(Region()) as kept:
                builder.op(ops.YIELD, firsts[choice.position])
            (again,) = builder.if_(builder.lt(self.get(counter), stop), replaced, kept)
            results[choice.position] = builder.value(ops.RECOMPUTED, again, results[choice.position])
        return tuple(results)
