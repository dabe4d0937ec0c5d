"""Lets a team of lanes share each of a thread's loops over a row.

    for %j in 0..%n { %s += load x[%i, %j] }      ->      for %j in %rank..%n by %size { %s += load x[%i, %j] }
                                                          %s = over_team.add %s

Every lane runs the code between such loops, and the first makes its atomic operations. The lanes must run in step.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from kbuild.compiler.analysis.pointers import base_of, origin_of
from kbuild.compiler.analysis.reductions import FirstPlace, reductions_of
from kbuild.compiler.analysis.uniformity import Uniformity, Varies, inputs_of
from kbuild.compiler.indices.accesses import MEMORY_OPS, Access
from kbuild.compiler.indices.affine import Affine
from kbuild.compiler.indices.dependence import Dependence
from kbuild.compiler.indices.launch import MAX_THREADS, launch_index
from kbuild.compiler.indices.loops import LoopRange
from kbuild.compiler.indices.terms import FALSE, ZERO, Term, all_of
from kbuild.compiler.ir import ops, rules, types
from kbuild.compiler.ir.control import carried, exits_by, is_loop, max_trip_count
from kbuild.compiler.ir.nodes import Effect, Op, OpKind, Region, Value, constant, zero
from kbuild.compiler.ir.numbers import integer_range
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import INT, UINT, Scalar
from kbuild.compiler.optimise.form import Form
from kbuild.compiler.passes.exits import Exits

SHORTEST_ROW = 8  # that is worth a team on CUDA

# The same in every lane: the lanes' values, combined by the attribute.
OVER_TEAM = OpKind("over_team", rules.Uniform(rules.NUMBERS, 1), Effect.READS)
# What each lane starts from, where the initial value must count only once. Adding to +0.0 would not fold away.
_IDENTITIES: dict[object, float] = {ops.ADD: -0.0, ops.MUL: 1}


class RowLoops(NamedTuple):
    reductions: dict[Op, dict[Value, OpKind | FirstPlace]]  # of each loop to share
    descending: set[Op]  # those of them that walk their rows backwards, which any order of iterations may undo
    condition: Term  # under which that is right, and the rows are long enough for it to pay


def find_row_loops(form: Form, shortest: int) -> RowLoops | None:
    """None unless every loop that walks through a tensor can be shared, or lies in or around one that can."""
    if any(use.escapes for use in form.uses.values()):
        return None
    finder = _Finder(form, shortest)
    if not all(map(finder.is_served, outermost_loops(form.kernel.body))) or not finder.reductions:
        return None
    return RowLoops(finder.reductions, finder.descending, all_of(finder.conditions))


def recurrences(form: Form) -> list[Op]:
    """The loops over a row that cannot be shared, because of what they carry from one iteration to the next."""
    finder = _Finder(form, SHORTEST_ROW)
    return [op for op in form.facts.sites if finder.walks_a_row(op) and reductions_of(op) is None]


def needs_order(reductions: dict[Value, OpKind | FirstPlace]) -> bool:
    """Whether each lane must run its iterations of the loop first to last."""
    return any(isinstance(each, FirstPlace) for each in reductions.values())


def outermost_loops(region: Region) -> Iterator[Op]:
    for op in region.ops:
        yield from [op] if is_loop(op) else (loop for inner in op.regions for loop in outermost_loops(inner))


class _Finder:
    def __init__(self, form: Form, shortest: int) -> None:
        self.form, self.facts, self.shortest = form, form.facts, shortest
        self.accesses = [each for use in form.uses.values() for each in use.accesses]
        self.threads = Uniformity(form.kernel, lambda op: op.kind is ops.LOAD)
        self.reductions: dict[Op, dict[Value, OpKind | FirstPlace]] = {}
        self.descending: set[Op] = set()
        self.conditions: list[Term] = []

    def is_served(self, loop: Op) -> bool:
        if self.walks_a_row(loop) and (reductions := reductions_of(loop)) is not None:
            counter = loop.regions[0].arguments[0]
            if (condition := self._is_long(loop) & iterations_are_apart(self.form, self.facts.loops[counter])) != FALSE:
                self.reductions[loop] = reductions
                self.conditions.append(condition)
                if sum(each.subscripts[-1].coefficient(counter) for each in self._inside(loop)) < 0 and not needs_order(
                    reductions
                ):
                    self.descending.add(loop)
                return True
        inner = list(outermost_loops(loop.regions[0]))
        return all(map(self.is_served, inner)) if inner else max_trip_count(loop) < self.shortest

    def _inside(self, loop: Op) -> list[Access]:
        return [each for each in self.accesses if loop in self.facts.sites[each.op].around]

    def walks_a_row(self, loop: Op) -> bool:
        """Whether most accesses are next to the last iteration's, and some of those are far from the next thread's."""
        if loop.kind is not ops.FOR or loop.operands[2] is not constant(loop.operands[2].type, 1):
            return False
        counter = loop.regions[0].arguments[0]
        moving = [each for each in self._inside(loop) if counter in inputs_of(each.atoms)]
        along = [each for each in moving if self._steps_by_one(each, counter)]
        is_own_row = any(
            self.threads.of(*(atom for atom in each.atoms if atom is not counter)) & Varies.X for each in along
        )
        return counter.type in (INT, UINT) and is_own_row and 2 * len(along) > len(moving)

    def _steps_by_one(self, access: Access, counter: Value) -> bool:
        *outer, last = access.subscripts
        others = [atom for atom in last.atoms if atom is not counter]
        is_only_there = counter not in inputs_of([*others, *(atom for each in outer for atom in each.atoms)])
        # In `x[i + k]` neighbouring threads are next to each other as well, which serves as it is.
        is_window = any(abs(factor) == 1 and launch_index(atom) for atom, factor in last.terms)
        return abs(last.coefficient(counter)) == 1 and is_only_there and not is_window

    def _is_long(self, loop: Op) -> Term:
        """The counter must also have room to pass its stop by a team's size."""
        start, stop = map(self.facts.terms.of, loop.operands[:2])
        if stop is None:
            return FALSE
        return stop.at_most(MAX_THREADS) & ((start or ZERO) + self.shortest).at_most(stop)


def iterations_are_apart(form: Form, counted: LoopRange) -> Term:
    """The condition under which nothing passes from one of a thread's iterations to another through memory."""
    facts, loop = form.facts, counted.op
    body = list(loop.regions[0].walk())
    if len(exits_by(loop, ops.BREAK)) > (loop.kind is ops.LOOP) or Exits().of(loop):
        return FALSE
    changed = [op.operands[0] for op in body if op.kind in MEMORY_OPS and op.kind is not ops.LOAD]
    variables = [base_of(each).op for each in changed if origin_of(each) in (ops.VARIABLE, ops.SHARED)]
    if any(maker and (maker.kind is ops.SHARED or loop not in facts.sites[maker].around) for maker in variables):
        return FALSE
    inside = {value for op in (loop, *body) for region in op.regions for value in region.arguments}
    # `Dependence` names a counter after the first loop that counts alike.
    inside.update([atom for each in inside for atom in facts.by_first_counters(Affine(((each, 1),))).atoms])
    inside.update(result for op in body for result in op.results if op.kind not in ops.LAUNCH_INDICES)
    is_invariant, conditions = cache(lambda value: inside.isdisjoint(inputs_of([value]))), []
    for path, use in form.uses.items():
        own = [each for each in use.accesses if loop in facts.sites[each.op].around]
        if any(each.kind != "read" for each in own) and (path in form.private or not use.only_added):
            dependence = Dependence(facts, own, is_invariant)
            is_apart = dependence.gives(counted.counter) and not (dependence.is_guess or use.escapes)
            conditions.append(dependence.condition if is_apart else FALSE)
    return all_of(conditions)


class ShareRows(Rewriter):
    """A subclass says what stands for the launch's indices, and sets the lane's `rank` and the team's `size`."""

    rank: Value
    size: Value

    def __init__(self, form: Form, loops: RowLoops) -> None:
        super().__init__(form.kernel, {})
        self.reductions, self.descending = loops.reductions, loops.descending
        self.is_shared = False  # whether the op that is being copied is in such a loop

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op in self.reductions:
            return self._shared(op)
        if op.kind in (ops.ATOMIC, ops.COMPARE_EXCHANGE) and not self.is_shared:
            return (self._by_first_lane(op),)
        return super().rewrite(op)

    def hints(self, loop: Op) -> ops.Loop:
        hints: ops.Loop = loop.attribute
        return hints

    def _over_team(self, value: Value, combiner: OpKind) -> Value:
        builder, type = self.builder, value.type
        assert isinstance(type, Scalar)
        wide = type if type.bits >= 32 else types.FLOAT if type.is_float else INT
        return builder.cast(builder.value(OVER_TEAM, builder.cast(value, wide), attribute=combiner), type)

    def _by_first_lane(self, op: Op) -> Value:
        builder = self.builder
        with builder.inside(Region()) as first:
            builder.op(ops.YIELD, *super().rewrite(op))
        with builder.inside(Region()) as others:
            builder.op(ops.YIELD, zero(op.result.type))
        (found,) = builder.if_(builder.eq(self.rank, 0), first, others)
        return self._over_team(found, ops.ADD)

    def _shared(self, loop: Op) -> tuple[Value, ...]:
        builder, (start, stop, _, *given) = self.builder, self.operands(loop)
        combiners = list(map(self.reductions[loop].get, carried(loop)))
        initial = [
            constant(each.type, _IDENTITIES[by]) if by in _IDENTITIES else each
            for each, by in zip(given, combiners, strict=True)
        ]
        self.is_shared = True
        with builder.inside(self.region_like(loop.regions[0])) as body:
            if loop in self.descending:
                last = builder.sub(builder.add(start, stop), 1)
                self.values[loop.regions[0].arguments[0]] = builder.sub(last, body.arguments[0])
            self.rewrite_all(loop.regions[0].ops)
        self.is_shared, builder.span = False, loop.span
        first = builder.add(start, builder.cast(self.rank, start.type))
        parts = builder.for_(body, first, stop, builder.cast(self.size, start.type), *initial, hints=self.hints(loop))
        own = dict(zip(carried(loop), parts, strict=True))
        results = dict(zip(carried(loop), given, strict=True))
        for value, combiner in self.reductions[loop].items():
            if not isinstance(combiner, FirstPlace):
                total = self._over_team(own[value], combiner)
                results[value] = builder.value(combiner, results[value], total) if combiner in _IDENTITIES else total
        for value, place in self.reductions[loop].items():
            if isinstance(place, FirstPlace):
                results[value] = self._first_place(own[value], own[place.extreme], results[place.extreme])
        return tuple(results.values())

    def _first_place(self, place: Value, own_extreme: Value, extreme: Value) -> Value:
        """The least place among the lanes that have the extreme. If that is a NaN, no lane has moved."""
        builder = self.builder
        assert isinstance(place.type, Scalar)
        is_beaten = builder.or_(builder.lt(own_extreme, extreme), builder.lt(extreme, own_extreme))
        last = constant(place.type, integer_range(place.type)[-1])
        return self._over_team(builder.select(is_beaten, last, place), ops.MIN)
