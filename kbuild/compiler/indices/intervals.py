"""The least and the greatest value that an integer takes at some op, as terms for the host to evaluate.

Every interval is sound. Each end also says how far it can be trusted to be tight, since a proof that fails in a launch
which stays in range costs that launch its variants.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from enum import IntEnum
from itertools import combinations
from typing import NamedTuple

from kbuild.compiler.analysis.uniformity import inputs_of
from kbuild.compiler.indices.affine import Affine
from kbuild.compiler.indices.digits import Division, division_of, subtracted_remainder
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.guards import Guard, Less, Path
from kbuild.compiler.indices.launch import extent_of, launch_index
from kbuild.compiler.indices.ranges import Range, is_integer
from kbuild.compiler.indices.terms import (
    CONSTANT,
    FALSE,
    MAX_INDEX,
    ONE,
    TRUE,
    Product,
    Term,
    any_of,
    choice,
    greatest,
    least,
    number,
)
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Constant, Op, Value
from kbuild.compiler.ir.types import INT, UINT, Scalar

_MAX_DEPTH = 16
_ARITHMETIC = (ops.ADD, ops.SUB, ops.MUL, ops.CAST, ops.MIN, ops.MAX, ops.CLAMP)

_Pick = Callable[[int, int], int]


class Trust(IntEnum):
    NONE = 0  # it comes from a type, or ignores how variables go together
    LAUNCH = 1  # the launch reaches it, unless some test stands in the way
    DERIVED = 2  # it follows from a test or a clamp of something else
    TESTED = 3  # the kernel tests or clamps this very value
    TESTED_WITH_GAPS = 4  # the same, but the value may stop short of it, so nothing follows for others


class End(NamedTuple):
    term: Term
    extreme: int  # which it does not pass in any launch
    trust: Trust

    @staticmethod
    def at(value: int, trust: Trust = Trust.NONE) -> End:
        return End(number(value), value, trust)

    def plus(self, other: End | int) -> End:
        other = End.at(other, Trust.TESTED) if isinstance(other, int) else other
        return End(self.term + other.term, self.extreme + other.extreme, min(self.trust, other.trust))

    def times(self, factor: int) -> End:
        return End(self.term * factor, self.extreme * factor, self.trust)

    def derived(self) -> End:
        return self._replace(
            trust=Trust.NONE if self.trust is Trust.TESTED_WITH_GAPS else min(self.trust, Trust.DERIVED)
        )

    def at_most(self, most: int) -> Term:
        return TRUE if self.extreme <= most else self.term.at_most(most)

    def at_least(self, fewest: int) -> Term:
        return TRUE if self.extreme >= fewest else number(fewest).at_most(self.term)


class Interval(NamedTuple):
    low: End
    high: End

    @staticmethod
    def of(known: Range, trust: Trust = Trust.NONE) -> Interval:
        return Interval(End.at(known.low, trust), End.at(known.high, trust))

    def plus(self, other: Interval) -> Interval:
        return Interval(self.low.plus(other.low), self.high.plus(other.high))

    def times(self, factor: int) -> Interval:
        low, high = self if factor >= 0 else self[::-1]
        return Interval(low.times(factor), high.times(factor))

    def derived(self) -> Interval:
        return Interval(self.low.derived(), self.high.derived())

    def within(self, other: Interval) -> Interval:
        return Interval(_extreme(max, self.low, other.low, max), _extreme(min, self.high, other.high, max))

    def provided(self, condition: Term, otherwise: Interval) -> Interval:
        """It holds where the condition does, which is likely."""
        if condition in (TRUE, FALSE):
            return self if condition == TRUE else otherwise
        (low, high), (other_low, other_high) = self, otherwise
        return Interval(
            End(choice(condition, low.term, other_low.term), min(low.extreme, other_low.extreme), low.trust),
            End(choice(condition, high.term, other_high.term), max(high.extreme, other_high.extreme), high.trust),
        )

    def fits(self, type: Scalar) -> Term:
        whole = Range.of_type(type)
        return self.low.at_least(whole.low) & self.high.at_most(whole.high)

    def wrapped(self, type: Scalar) -> Interval:
        whole = Range.of_type(type)
        low, high = self.provided(self.fits(type), Interval.of(whole))
        return Interval(
            low._replace(extreme=max(low.extreme, whole.low)), high._replace(extreme=min(high.extreme, whole.high))
        )


def _extreme(pick: _Pick, one: End, other: End, pick_trust: _Pick) -> End:
    """The lesser or the greater of two ends."""
    term = (least if pick is min else greatest)([one.term, other.term])
    for constant, rest in ((one, other), (other, one)):  # a constant that the other end never passes is of no use
        is_tighter = pick_trust is max and constant.term.kind == CONSTANT
        term = rest.term if is_tighter and pick(rest.extreme, constant.extreme) == rest.extreme else term
    return End(term, pick(one.extreme, other.extreme), Trust(pick_trust(one.trust, other.trust)))


class Intervals:
    """The intervals of values on one path. `used` collects the orderings that gave a trusted end."""

    def __init__(self, facts: Facts, path: Path, depth: int = 0) -> None:
        self.facts, self.path, self.depth = facts, path, depth
        self.used: set[Less] = set()
        self._known: dict[Value | Affine, Interval] = {}
        self._open: set[Value | Affine] = set()

    def of(self, value: Value) -> Interval:
        assert isinstance(value.type, Scalar)
        if term := self.facts.terms.of(value):
            low, high = self.facts.ranges.of(value)
            return Interval(End(term, low, Trust.TESTED), End(term, high, Trust.TESTED))
        if value.type in (INT, UINT):
            return self.signed(self.facts.affines.of(value)).wrapped(value.type)
        return self._once(value, lambda: self._tested(value, self._computed(value)), value.type)

    def signed(self, form: Affine) -> Interval:
        """The interval of the int that has a form's low 32 bits."""
        return self._once(form, lambda: self._through_similar(form), INT)

    def _once(self, key: Value | Affine, find: Callable[[], Interval], type: Scalar) -> Interval:
        """Tests may refer to each other in a circle, which is cut with the whole range."""
        if key in self._open or len(self._open) + self.depth > _MAX_DEPTH:
            return self._known.get(key) or Interval.of(Range.of_type(type))
        if key not in self._known:
            self._open.add(key)
            self._known[key] = find()
            self._open.remove(key)
        return self._known[key]

    def _varying(self, form: Affine) -> Affine:
        return Affine(tuple(term for term in form.terms if not self.facts.terms.of(term[0])))

    def _through_similar(self, form: Affine) -> Interval:
        """A test of `i + 2` also bounds `i + 1` and `n - i`."""
        affines, found, own = self.facts.affines, self._alone(form), self._varying(form)
        sides = (side for less in self.path.orderings for side in less[:2] if side.type in (INT, UINT))
        for other in dict.fromkeys(map(affines.of, sides)):
            for sign in (1, -1):
                if other != form and own.terms and affines.sum((self._varying(other), sign)) == own:
                    rest = self._sum(affines.sum((form, 1), (other, -sign)))
                    found = found.within(self._alone(other).times(sign).plus(rest).derived().wrapped(INT))
        return found

    def _alone(self, form: Affine) -> Interval:
        """From its atoms, and the tests of this very form."""
        remainder = subtracted_remainder(self.facts, form)
        total = self._divided(remainder, INT) if remainder else self._sum(form)
        found = self._tested(form, total.wrapped(INT))
        step = math.gcd(*(coefficient for _, coefficient in form.terms))
        if step > 1 and found.high.trust >= Trust.TESTED:  # `4 * i < n` says that `4 * i` is at most `n - 4`, or so
            last = _last_step(total.low.term, number(step), found.high.term)
            found = found._replace(high=found.high._replace(term=choice(total.fits(INT), last, found.high.term)))
        return found

    def _sum(self, form: Affine) -> Interval:
        facts, varying = self.facts, self._varying(form)
        total = Interval.of(Range(form.constant, form.constant), Trust.TESTED)
        if form.atom and varying.terms:
            return self._computed(form.atom) if form.atom.type in (INT, UINT) else self.of(form.atom)
        for atom, coefficient in form.terms:
            if atom.type not in (INT, UINT) or not varying.coefficient(atom):
                part = self.of(atom)
            else:  # with one variable, the similar tests are those that the caller goes through
                part = (self._alone if len(varying.terms) == 1 else self.signed)(facts.affines.of(atom))
            total = total.plus(part.times(coefficient).derived())
        for (one, first), (other, second) in combinations(varying.terms, 2):
            mine, theirs = self.sources(one), self.sources(other)
            is_opposed = first * second < 0 or self._goes_round(one) or self._goes_round(other)
            if mine & theirs and (is_opposed or not facts.loops.keys().isdisjoint(mine | theirs)):
                return Interval(*(end._replace(trust=Trust.NONE) for end in total))
        return total

    def _goes_round(self, value: Value) -> bool:
        """Whether it is the remainder by a constant, whose last round a launch may well cut short."""
        division = division_of(self.facts, value.op)
        return division is not None and division.kind is ops.MOD and isinstance(division.divisor, Constant)

    def sources(self, value: Value) -> set[Value]:
        """The varying inputs of a value, with those of the bounds of the loops whose counters are among them."""
        found = inputs_of([value]).difference(self.facts.function.parameters)
        loops = [self.facts.loops[each] for each in found if each in self.facts.loops]
        return found.union(*(self.sources(bound) for loop in loops for bound in (loop.start, loop.stop)))

    def _tested(self, key: Value | Affine, found: Interval) -> Interval:
        """Narrows a value, or the int that has a 32-bit form, by the orderings of just that."""
        for less in self.path.orderings:
            left, right = (self.facts.affines.of(each) if each.type in (INT, UINT) else each for each in less[:2])
            if key not in (left, right) or left == right:
                found = self._by_quotient(key, left, less, found) if isinstance(left, Affine) else found
                continue
            if key == left:
                end = self._as_test(self.of(less.right).high.plus(less.slack - 1), key)
                end = self._last_value(key, end)
                narrowed = found.within(Interval(End.at(0, Trust.TESTED) if less.left.type is UINT else found.low, end))
                is_valid = any_of([found.low.at_least(0), end.at_most(MAX_INDEX)])
            else:
                end = self._as_test(self.of(less.left).low.plus(1 - less.slack), key)
                narrowed, is_valid = found.within(Interval(end, found.high)), found.low.at_least(0)
            # As a uint, a negative int is large.
            found = narrowed.provided(is_valid if less.left.type is UINT else TRUE, found)
            self.used |= {less} if end.trust >= Trust.TESTED else set()
        return found

    def _by_quotient(self, key: Value | Affine, left: Affine, less: Less, found: Interval) -> Interval:
        """`i / n < m` says that `i < n * m`."""
        facts = self.facts
        division = division_of(facts, left.atom.op) if left.atom and left.atom.type in (INT, UINT) else None
        if not (division and division.kind is ops.DIV and facts.affines.of(division.dividend) == key):
            return found
        if not (facts.terms.of(division.divisor) and facts.terms.of(less.right)):
            return found
        (least_by, by), count = self.of(division.divisor), self.of(less.right).high.plus(less.slack)
        end = End(count.term * by.term, max(count.extreme, 0) * max(by.extreme, 0), Trust.TESTED).plus(-1)
        self.used.add(less)
        return found.within(Interval(found.low, end)).provided(found.low.at_least(0) & least_by.at_least(1), found)

    def _as_test(self, end: End, tested: Value | Affine) -> End:
        """A constant that data is tested against says little about the size of a tensor."""
        values = tested.atoms if isinstance(tested, Affine) else [tested]
        is_data = not all(
            launch_index(each) or each in self.facts.loops for value in values for each in self.sources(value)
        )
        return end._replace(trust=Trust.NONE) if is_data and end.term.kind == CONSTANT and end.extreme > 0 else end

    def _last_value(self, key: Value | Affine, end: End) -> End:
        """A counter that goes in steps may stop short of its limit."""
        facts, counter = self.facts, key.atom if isinstance(key, Affine) else key
        loop = facts.loops.get(counter) if counter else None
        if loop is None or not loop.ascends or end.trust < Trust.TESTED:
            return end
        start, step, never_wraps = facts.terms.of(loop.start), facts.terms.of(loop.step), facts.never_wraps(loop)
        # Where threads start at different places, those most likely fill a step.
        if (step and Product.of(step) == Product()) or any(map(launch_index, self.sources(loop.start))):
            return end
        if start and step and never_wraps:
            return end._replace(
                term=choice(never_wraps & ONE.at_most(step), _last_step(start, step, end.term), end.term)
            )
        return end._replace(trust=Trust.TESTED_WITH_GAPS)

    def _computed(self, value: Value) -> Interval:
        """From the op that makes it."""
        facts, op, type = self.facts, value.op, value.type
        assert isinstance(type, Scalar)
        known = Interval.of(facts.ranges.of(value))
        if index := launch_index(value):
            extent = facts.threads.get(index[1]) or extent_of(index)
            return Interval(End.at(0, Trust.TESTED), End(extent + -1, known.high.extreme, Trust.LAUNCH))
        if (loop := facts.loops.get(value)) and loop.ascends and (never_wraps := facts.never_wraps(loop)):
            return Interval(self.of(loop.start).low, known.high).provided(never_wraps, known)
        if op and op.kind is ops.SELECT:
            return known.within(self._either(op))
        if (
            op is None
            or not op.kind.is_pure
            or not op.operands
            or not all(is_integer(each.type) for each in op.operands)
        ):
            return known
        if division := division_of(facts, op):
            return known.within(self._divided(division, type))
        found = self._arithmetic(op) if op.kind in _ARITHMETIC else None
        return known.within(found.wrapped(type)) if found else known

    def _either(self, select: Op) -> Interval:
        condition, *values = select.operands
        arms = [
            Intervals(self.facts, self.path.under(Guard(condition, truth)), self.depth + _MAX_DEPTH // 3)
            for truth in (True, False)
        ]
        one, other = (arm.of(value) for arm, value in zip(arms, values, strict=True))
        found = Interval(_extreme(min, one.low, other.low, min), _extreme(max, one.high, other.high, min)).derived()
        self.used |= arms[0].used | arms[1].used
        is_understood = self.facts.terms.of(condition) is None and not self.used.issubset(self.path.orderings)
        return found if is_understood else Interval(*(end._replace(trust=Trust.NONE) for end in found))

    def _divided(self, division: Division, type: Scalar) -> Interval:
        whole, divisor = Interval.of(Range.of_type(type)), self.of(division.divisor)
        if divisor.low.term is not divisor.high.term:
            return whole
        (low, high), by = self.of(division.dividend), divisor.high
        if division.kind is ops.MOD:
            end = self._as_test(by.plus(-1), division.dividend)
            found = Interval(End.at(0, Trust.TESTED), _extreme(min, end, high.derived(), max))
        else:
            least_divisor = max(divisor.low.extreme, 1)
            found = Interval(
                End(low.term // by.term, 0, low.trust),
                End(high.term // by.term, max(high.extreme, 0) // least_divisor, high.trust),
            ).derived()
        is_valid = low.at_least(0) & divisor.low.at_least(1)
        return found.provided(is_valid, whole).wrapped(type)

    def _arithmetic(self, op: Op) -> Interval:
        """Before it wraps."""
        first, *rest = map(self.of, op.operands)
        if op.kind is ops.CAST:
            return first
        if op.kind in (ops.ADD, ops.SUB):
            found = first.derived().plus(rest[0].derived().times(1 if op.kind is ops.ADD else -1))
            is_related = self.sources(op.operands[0]) & self.sources(op.operands[1])
            return (
                Interval(*(end._replace(trust=Trust.NONE) for end in found))
                if is_related and op.kind is ops.SUB
                else found
            )
        if op.kind is ops.MUL:
            ends = [
                End(
                    one.term * other.term,
                    max(one.extreme, 0) * max(other.extreme, 0),
                    min(one.derived().trust, other.derived().trust),
                )
                for one, other in zip(first, rest[0], strict=True)
            ]
            assert isinstance(op.result.type, Scalar)
            return Interval(*ends).provided(
                first.low.at_least(0) & rest[0].low.at_least(0), Interval.of(Range.of_type(op.result.type))
            )
        steps = zip({ops.MIN: [min], ops.MAX: [max], ops.CLAMP: [max, min]}[op.kind], rest, strict=True)
        for pick, (low, high) in steps:
            # The end that is cut off is as good as its limit, and the other end as the worse of the two.
            low = _extreme(pick, first.low, self._as_test(low, op.result), max if pick is max else min)
            first = Interval(
                low, _extreme(pick, first.high, self._as_test(high, op.result), max if pick is min else min)
            )
        return first


def _last_step(start: Term, step: Term, limit: Term) -> Term:
    """The last of `start`, `start + step`... up to a limit. It is below `start` if the limit is."""
    return least([limit, start + (limit + start * -1) // step * step])
