"""The launches in which a kernel is sure to write all of a tensor, so that an output need not be zeroed first.

    i = global_index
    if i >= size(x, 0) { return }        =>      y is written if size(y, 0) <= grid_size * block_size
    y[i] = ...                                   and size(y, 0) <= size(x, 0)

Whatever is not understood proves nothing.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.indices.accesses import access_of
from kbuild.compiler.indices.affine import WORDS, Affine
from kbuild.compiler.indices.bands import Bands, bands_of
from kbuild.compiler.indices.digits import Digit, digit_of, lowest_digits
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.guards import Guard, Less, conjuncts, orderings
from kbuild.compiler.indices.launch import AXES, SMALL_LAUNCH, extent_of, launch_index, parts_of
from kbuild.compiler.indices.loops import range_of
from kbuild.compiler.indices.terms import (
    FALSE,
    MAX_INDEX,
    ONE,
    ZERO,
    Product,
    Term,
    all_of,
    any_of,
    elements_spanned,
    number,
    part_of,
)
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import exits_by, is_loop
from kbuild.compiler.ir.nodes import Op
from kbuild.compiler.ir.positions import positions_of
from kbuild.compiler.ir.types import MAX_RANK, Tensor, Vector

_MAX_PLACES = 256
_MAX_COVERS = 4  # of one tensor, that a call tries


class _Bound(NamedTuple):
    """`form < limit`, or else `form >= limit`."""

    form: Affine
    limit: Term
    is_upper: bool


class _Place(NamedTuple):
    path: TensorPath
    subscripts: tuple[Affine, ...]
    is_flat: bool


_Needs = tuple[_Bound | Term, ...]
# The stores that a thread is sure to make from some point on, each provided that its needs are met.
_Stores = dict[_Place, _Needs]


def find_covers(facts: Facts) -> dict[TensorPath, Term]:
    """For each tensor that a canonical kernel may write whole, the condition under which it does."""
    groups: dict[object, _Stores] = {}
    for place, needs in _Walk(facts).stores(facts.function.body.ops, {}).items():
        groups.setdefault((place.path, place.is_flat, *(each.terms for each in place.subscripts)), {})[place] = needs
        varying = [tuple(term for term in each.terms if not facts.terms.of(term[0])) for each in place.subscripts]
        groups.setdefault((place.path, place.is_flat, *varying, "in bands"), {})[place] = needs
    covers: dict[TensorPath, list[Term]] = {}
    for group in {tuple(group): group for group in groups.values()}.values():
        if (condition := _cover(facts, group)) != FALSE:
            covers.setdefault(next(iter(group)).path, []).append(condition)
    # A plain function may have no positions, and so write nothing to a view that they share.
    positions = positions_of(facts.function)
    own = [path for path in covers if not (positions and positions.is_shared(path))]
    return {path: any_of(covers[path][:_MAX_COVERS]) for path in own}


def _cover(facts: Facts, group: _Stores) -> Term:
    """The condition for stores whose subscripts differ only in their constants or bands, which must fill a box."""
    path, _, is_flat = next(iter(group))
    columns = [_column(facts, each) for each in zip(*(place.subscripts for place in group), strict=True)]
    widths = [max(column.numbers) + 1 for column in columns if column]
    if None in columns or math.prod(widths) != len(group):
        return FALSE
    tensor = facts.terms.at(path)
    assert isinstance(tensor.type, Tensor)
    sizes, element = [part_of(tensor, at, ops.TENSOR_SIZE) for at in range(MAX_RANK)], tensor.type.element
    conditions = [SMALL_LAUNCH, facts.condition, *(ONE.at_most(extent_of((ops.BLOCK_INDEX, axis))) for axis in AXES)]
    if is_flat:
        sizes = [elements_spanned(tensor)]
    else:
        rest = reduce(Term.__mul__, sizes[len(widths) :], ONE)
        conditions.append(rest.at_most(element.length if isinstance(element, Vector) else 1))
    for at, (place, needs) in enumerate(group.items()):
        proof = _Proof(facts, needs)
        for subscript, size, column, width in zip(place.subscripts, sizes, filter(None, columns), widths, strict=False):
            if column.pitch == Product():
                proof.demand(subscript, size, column.numbers[at], width)
            else:
                proof.demand(column.lowest, column.pitch.term)
                conditions += [column.pitch.is_exact, size.at_most(column.pitch.term * width)]
        conditions.append(proof.finish())
    return all_of(conditions)


def _column(facts: Facts, subscripts: Sequence[Affine]) -> Bands | None:
    """Neighbours are bands with a pitch of one, and so is a subscript that all the stores have."""
    if len(set(subscripts)) == 1:
        return Bands(subscripts[0], Product(), [0] * len(subscripts))
    return bands_of(facts, subscripts)


class _Proof:
    """Collects the conditions under which forms take all the values demanded of them, in every combination."""

    def __init__(self, facts: Facts, needs: _Needs) -> None:
        self.facts = facts
        self.conditions = [each for each in needs if isinstance(each, Term)]
        self.bounds = [each for each in needs if isinstance(each, _Bound)]  # that are still to be met
        self.digits: dict[Affine, list[tuple[Digit, Term]]] = {}  # by their numbers, each with its count
        self.taken: set[object] = set()  # launch indices and loops, each of which can serve one demand

    def demand(self, form: Affine, count: Term, first: int = 0, width: int = 1) -> None:
        """It is to take each value below `count`. With a `width`, it is store `first` of that many that share them."""
        for bound in [each for each in self.bounds if each.form.terms == form.terms]:
            self.bounds.remove(bound)
            lowest, end = (
                number(first + bound.form.constant - form.constant),
                count + (bound.form.constant - form.constant),
            )
            self.conditions += [ZERO.at_most(lowest), end.at_most(MAX_INDEX)]
            self.conditions.append(end.at_most(bound.limit) if bound.is_upper else bound.limit.at_most(lowest))
        self.conditions.append(count.at_most(MAX_INDEX))
        digit, index = digit_of(self.facts, form), launch_index(form.atom)
        if width > 1 or (digit.whole == form and not index and form.atom not in self.facts.loops):
            self._demand_sum(form.plus(-first), count, width)
        elif digit.whole != form:
            self.digits.setdefault(digit.whole, []).append((digit, count))
        elif index:
            self._take(parts_of(index))
            self.conditions.append(count.at_most(extent_of(index)))
        else:
            self._demand_counter(form)

    def _take(self, sources: set[Any]) -> None:
        self.conditions += [FALSE] if sources & self.taken else []
        self.taken |= sources

    def _demand_counter(self, form: Affine) -> None:
        """A loop leaves no gap if its starts, over all threads, fill a whole step. Its stop is among the bounds."""
        loop = self.facts.loops[next(form.atoms)]
        step = self.facts.terms.of(loop.step)
        self._take({loop.op})
        if step and loop.counter.type in WORDS and self.facts.is_exact(loop.start):
            self.conditions.append(ONE.at_most(step))
            self.demand(self.facts.affines.of(loop.start), step)
        else:
            self.conditions.append(FALSE)

    def _demand_sum(self, form: Affine, count: Term, width: int) -> None:
        """Each variable must fill the next one's stride. The lowest also makes up for an offset, and may descend."""
        parts, offset = self.facts.delinearise(form)
        if not parts:
            self.conditions += [count.at_most(width), offset.at_most(0), ZERO.at_most(offset)]
            return
        ends = [*(stride.term for _, stride in parts[1:]), count]
        for position, ((variable, stride), end) in enumerate(zip(parts, ends, strict=True)):
            if variable == form and width == 1:
                self.conditions.append(FALSE)
            elif position == 0 and width == 1 and stride == Product(-1):
                self.conditions.append(end.at_most(offset + 1))
                self.demand(variable, offset + 1)
            elif position == 0 and width == 1 and stride == Product():
                self.conditions.append(offset.at_most(0))
                self.demand(variable, end + offset * -1)
            else:
                self.conditions += [ONE.at_most(stride.term), stride.is_exact]
                if position == 0:
                    self.conditions += [stride.term.at_most(width), offset.at_most(0), ZERO.at_most(offset)]
                self.demand(variable, end.ceildiv(stride.term))

    def _demand_whole(self, whole: Affine) -> None:
        counted = self.digits.pop(whole)
        digits = lowest_digits(digit for digit, _ in counted)
        if len(digits) < len(counted):
            self.conditions.append(FALSE)
            return
        for digit, count in counted:
            self.conditions.append(digit.is_exact)
            if digit.modulus:
                self.conditions.append(count.at_most(digit.modulus.term))
        self.demand(whole, dict(counted)[digits[-1]] * digits[-1].divisor.term)

    def finish(self) -> Term:
        """What is bounded but is no subscript can be zero."""
        while (self.bounds or self.digits) and FALSE not in self.conditions:
            idle = [each.form for each in self.bounds if digit_of(self.facts, each.form).whole != each.form]
            if self.digits and not idle:
                self._demand_whole(next(iter(self.digits)))
            else:
                self.demand(idle[0] if idle else self.bounds[0].form._replace(constant=0), ONE)
        return all_of(self.conditions)


class _Walk:
    """Goes backwards through the kernel, to find the stores that a thread is sure to make."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.returns = OpSearch(lambda op: op.kind is ops.RETURN)

    def stores(self, body: Sequence[Op], afterwards: _Stores) -> _Stores:
        found = afterwards
        for op in reversed(body):
            if op.kind.terminates:
                found = afterwards if op.kind is ops.YIELD else {}
            elif op.kind is ops.STORE:
                access = access_of(self.facts, op)
                if access and access.component is None and len(found) < _MAX_PLACES:
                    found = {**found, _Place(access.path, access.subscripts, access.is_flat): ()}
            elif is_loop(op):
                found = {} if self.returns(op) else _either(self.in_loop(op), found)
            elif op.regions:
                found = self.in_branch(op, found)
        return found

    def in_branch(self, op: Op, afterwards: _Stores) -> _Stores:
        taken, other = (self.stores(arm.ops, afterwards) for arm in op.regions)
        if taken is other:
            return taken
        found = {place: _joined(needs, other[place]) for place, needs in taken.items() if place in other}
        for stores, truth in ((taken, True), (other, False)) if op.kind is ops.IF else ():
            guards = conjuncts(Guard(op.operands[0], truth)) if stores else []
            found = _either(found, _provided(stores, [need for guard in guards for need in self.needs(guard)]))
        return found

    def in_loop(self, op: Op) -> _Stores:
        """A `loop`'s own test is among its branches."""
        loop = range_of(op)
        if loop is None or (op.kind is ops.FOR and exits_by(op, ops.BREAK)):
            return {}
        return _provided(self.stores(op.regions[0].ops, {}), [self.bound(Less(loop.counter, loop.stop, loop.slack))])

    def needs(self, guard: Guard) -> list[_Bound | Term]:
        if term := self.facts.terms.of(guard.condition):
            return [term if guard.truth else ~term]
        return [self.bound(less) for less in orderings(guard)] or [FALSE]

    def bound(self, less: Less) -> _Bound | Term:
        for (value, other, slack), is_upper in ((less, True), (less.negated(), False)):
            if value.type in WORDS and self.facts.is_exact(value) and (limit := self.facts.terms.of(other)):
                return _Bound(self.facts.affines.of(value), limit + slack, is_upper)
        return FALSE


def _joined(one: Sequence[_Bound | Term], other: _Needs) -> _Needs:
    return tuple(dict.fromkeys((*one, *other)))


def _provided(stores: _Stores, needs: list[_Bound | Term]) -> _Stores:
    return {} if FALSE in needs else {place: _joined(needs, own) for place, own in stores.items()}


def _either(one: _Stores, other: _Stores) -> _Stores:
    """Both are true, so of two answers for one place the one with fewer needs is kept."""
    found = dict(one)
    for place, needs in other.items():
        if len(needs) < len(found[place]) if place in found else len(found) < _MAX_PLACES:
            found[place] = needs
    return found if one and other else one or other
