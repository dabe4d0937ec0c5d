"""Works out what a launch must satisfy for a canonical kernel's subscripts to stay in range.

    if %i < size(%x, 0) { load %w[%i + 1] }      =>      min(threads, size(x, 0)) < size(w, 0)

A subscript whose limits may well be loose is left to a check in the kernel, as is one that comes from data.
"""

from __future__ import annotations

from typing import NamedTuple

from kbuild.compiler.bounds.names import LANES, TYPES
from kbuild.compiler.bounds.subscripts import Subscript, Subscripts
from kbuild.compiler.indices.digits import digit_of
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.guards import Less, Path, orderings
from kbuild.compiler.indices.intervals import Intervals, Trust
from kbuild.compiler.indices.launch import SMALL_LAUNCH, launch_index
from kbuild.compiler.indices.terms import CONSTANT, FALSE, MAX_INDEX, ONE, TRUE, Term, all_of, any_of
from kbuild.compiler.ir.nodes import Op, Value
from kbuild.compiler.ir.types import BOOL, INT64
from kbuild.diagnostics import Note


class Proof(NamedTuple):
    condition: Term  # under which only the `unproved` subscripts need checks, in 32 bits
    unproved: dict[Op, list[Subscript]]
    free_of_data: dict[Op, list[Subscript]]  # those that the host could work out for any one thread
    all_in_range: Term  # a condition under which none of those is out of range, given the first
    remarks: list[Note]


def prove(facts: Facts, tolerant: bool) -> Proof:
    provers: dict[Path, _Prover] = {}
    unproved, free_of_data = dict[Op, list[Subscript]](), dict[Op, list[Subscript]]()
    conditions, remarks = [SMALL_LAUNCH, facts.condition], dict[str, Note]()
    for op, subscripts in Subscripts(facts).find().items():
        path = facts.paths[op]
        prover = provers[path] = provers.get(path) or _Prover(facts, path)
        for subscript in subscripts:
            in_range, is_trusted = prover.prove(subscript)
            from_data = prover.is_data(subscript.index)
            if not from_data and in_range != TRUE:
                free_of_data.setdefault(op, []).append(subscript)
                prover.doubted += [] if is_trusted else [in_range]
            if is_trusted:
                prover.trusted.append(in_range)
                continue
            unproved.setdefault(op, []).append(subscript)
            if size := facts.terms.of(subscript.size):
                # A tolerant kernel sends a bad access to element 0.
                prover.trusted += [size.at_most(MAX_INDEX), ONE.at_most(size) if tolerant else TRUE]
            why = "it comes from data" if from_data else "the guards and loops are not seen to limit it"
            message = f"a subscript of `{subscript.site.subject}` is checked in the kernel: {why}"
            if subscript.site.dimension not in (LANES, TYPES):
                remarks.setdefault(f"{subscript.site.span} {message}", Note(message, subscript.site.span))
    condition = all_of([*conditions, *(each.where_reached(each.trusted) for each in provers.values())])
    all_in_range = all_of(each.where_reached(each.doubted) for each in provers.values())
    return Proof(condition, unproved, free_of_data, all_in_range, list(remarks.values()))


class _Prover:
    """It proves the subscripts on one path."""

    def __init__(self, facts: Facts, path: Path) -> None:
        self.facts, self.path = facts, path
        self.intervals = Intervals(facts, path)
        self.trusted: list[Term] = []
        self.doubted: list[Term] = []

    def where_reached(self, conditions: list[Term]) -> Term:
        """A launch that fails a test of its arguments never comes here."""
        tests = [(self.facts.terms.of(condition), truth) for condition, truth in self.path.guards]
        return any_of([all_of(conditions), *(~term if truth else term for term, truth in tests if term)])

    def is_data(self, value: Value) -> bool:
        return not all(launch_index(each) or each in self.facts.loops for each in self.intervals.sources(value))

    def prove(self, subscript: Subscript) -> tuple[Term, bool]:
        """The condition under which it is in range, and whether a launch that stays in range is likely to meet it."""
        index, size, intervals = subscript.index, self.facts.terms.of(subscript.size), self.intervals
        if size is None:
            return FALSE, False
        low, high = intervals.of(index) if index.type is INT64 else intervals.signed(self.facts.affines.of(index))
        below = high.at_most(size.attribute - 1) if size.kind == CONSTANT else (high.term + 1).at_most(size)
        in_range, needed = low.at_least(0) & below, self._trust_needed(index)
        is_trusted = (low.extreme >= 0 or low.trust >= needed) and (below == TRUE or high.trust >= needed)
        return in_range, in_range == TRUE or (is_trusted and in_range != FALSE)

    def _trust_needed(self, index: Value) -> Trust:
        """A test that the intervals made no use of may be what keeps the index in range."""
        own, needed = self.intervals.sources(index), Trust.LAUNCH if self.path.is_whole else Trust.TESTED
        for guard in self.path.guards if own else ():
            sources, known = self.intervals.sources(guard.condition), orderings(guard)
            if sources & own and self.intervals.used.isdisjoint(known) and not self._tests_other_digit(known, index):
                return Trust.TESTED
            if any(each.type is BOOL and each.op and each.op.regions for each in sources):  # it may hide any test
                needed = max(needed, Trust.DERIVED)
        return needed if own else Trust.LAUNCH

    def _tests_other_digit(self, known: list[Less], index: Value) -> bool:
        """A test of `t % 32` does not limit `t / 32`."""
        own = digit_of(self.facts, self.facts.affines.of(index))
        tested = (digit_of(self.facts, self.facts.affines.of(less.left)) for less in known)
        return any(each.whole == own.whole and each.modulus and own.divisor.over(each.modulus) for each in tested)
