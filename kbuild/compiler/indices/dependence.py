"""Whether two accesses can meet: what an element's position tells about the thread and the iteration that reach it.

Subscripts are solved like equations. `t[3 * i + 2, j]` gives `i` and `j`, and so do `t[i / n, i % n, j]`, and
`t[i * n + j]` under `j < n`. What that takes for granted becomes a condition for the host to test.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import combinations, pairwise
from typing import Protocol

from kbuild.compiler.indices.accesses import Access, TensorUse
from kbuild.compiler.indices.affine import Affine
from kbuild.compiler.indices.bands import Bands, bands_of
from kbuild.compiler.indices.digits import Digit, digit_of, lowest_digits
from kbuild.compiler.indices.facts import Facts, Scaled
from kbuild.compiler.indices.launch import AXES, SMALL_LAUNCH, Index, extent_of, launch_index, parts_of
from kbuild.compiler.indices.terms import FALSE, MAX_INDEX, ONE, TRUE, ZERO, Product, Term, all_of, least, number
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Op, Value


class Subscripted(Protocol):
    @property
    def op(self) -> Op: ...
    @property
    def subscripts(self) -> tuple[Affine, ...]: ...


class Dependence:
    """What any two runs of these accesses have in common, if they reach one element and `condition` holds.

    `is_invariant` tells the values that they have in common anyway: by default, those that are fixed for the launch.
    If it `tries_rotations`, `t[(i + shift) % n]` gives `i`. Many a right kernel then fails the condition.
    """

    def __init__(
        self,
        facts: Facts,
        accesses: Sequence[Subscripted],
        is_invariant: Callable[[Value], bool] | None = None,
        tries_rotations: bool = False,
    ) -> None:
        self.condition = TRUE
        self.is_guess = False  # the condition may well be false, as nothing in the kernel suggests it
        self._facts, self._is_invariant = facts, is_invariant or facts.is_fixed
        self._tries_rotations = tries_rotations
        self._sites = [facts.sites[op] for op in dict.fromkeys(each.op for each in accesses)]
        self._known: dict[Affine, Digit] = {}
        columns = list(zip(*(map(facts.by_first_counters, each.subscripts) for each in accesses), strict=False))
        self._alike = [at for at, column in enumerate(columns) if len({each.terms for each in column}) == 1]
        self._banded = {at: bands for at, column in enumerate(columns) if (bands := self._disjoint_bands(column))}
        # Each is a sum whose value is known, and how far its constant may differ from one access to another.
        self._equations = {columns[at][0]: _spread(columns[at]) for at in self._alike[::-1] if at not in self._banded}
        self._equations |= {bands.lowest: 0 for bands in self._banded.values()}
        self._equations |= {facts.affines.of(value): 0 for value in self._pinned()}
        progress = None
        while progress != (progress := (len(self._known), len(self._equations))):
            for form, spread in sorted(self._equations.items(), key=lambda equation: len(equation[0].terms)):
                if spread == 0 and digit_of(facts, form).whole != form:
                    self._learn(form)
                self._solve(self._unknown(form), spread)
        self._indices = {part for form in self._known if (index := launch_index(form.atom)) for part in parts_of(index)}

    @property
    def threads_never_meet(self) -> Term:
        """The condition under which no two threads reach one element."""
        unknown = [index for axis in AXES for index in _both_parts(axis) if index not in self._indices]
        return all_of(
            [self.condition, SMALL_LAUNCH, self._facts.condition, *(extent_of(index).at_most(1) for index in unknown)]
        )

    @property
    def tells_threads_apart(self) -> bool:
        """Whether it gives every index that the kernel uses, so that its intended launch meets the condition."""
        return all(parts_of(index) <= self._indices for index in self._facts.intended_indices)

    @property
    def is_private(self) -> bool:
        """Whether no two threads meet in any launch that extends only along the axes that the kernel uses."""
        used = {index for _, axis in self._facts.intended_indices for index in _both_parts(axis)}
        return used <= self._indices and not self.is_guess

    def tells_iterations_apart(self, accesses: Iterable[Subscripted]) -> bool:
        """Whether it gives the counter of every loop around these."""
        facts = self._facts
        known = {loop.op for counter, loop in facts.loops.items() if self.gives(counter)}
        return all(known.issuperset(facts.sites[access.op].loops) for access in accesses)

    def gives(self, value: Value) -> bool:
        return self._facts.by_first_counters(self._facts.affines.of(value)) in self._known

    def place(self, access: Subscripted) -> tuple[int | Affine, ...]:
        """In one iteration of one thread, accesses whose places differ reach different elements."""
        bands = [self._facts.by_first_counters(access.subscripts[at]) for at in self._banded]
        return (*(access.subscripts[at].constant for at in self._alike), *bands)

    def _disjoint_bands(self, column: Sequence[Affine]) -> Bands | None:
        """Its bands, if the lowest is likely to end before the next starts. That then joins the condition."""
        bands = bands_of(self._facts, column)
        limits = [each for each in self._limits(bands.lowest) if _likely_at_most(each, bands.pitch)] if bands else []
        if not (bands and limits):
            return None
        reach = bands.pitch.times(Product(max(bands.numbers) + 1))
        self.condition &= least(limits).at_most(bands.pitch.term) & reach.is_exact
        return bands

    def _pinned(self) -> list[Value]:
        """The values that equal one invariant value at every access, as under `if (thread == 0)`."""
        first, *others = (self._facts.paths[site.op].equalities for site in self._sites)
        shared = [pair for pair in first if all(pair in known for known in others)]
        return [left for left, right in shared if self._is_invariant(right)]

    def _unknown(self, form: Affine) -> list[Scaled]:
        """Its variables that are not yet known, with the signs of their strides dropped."""
        of = self._facts.affines.of
        return [
            Scaled(variable, stride._replace(coefficient=abs(stride.coefficient)))
            for variable, stride in self._facts.delinearise(form)[0]
            if variable not in self._known
            and not all(of(atom) in self._known or self._is_invariant(atom) for atom in variable.atoms)
        ]

    def _limits(self, variable: Affine) -> list[Term]:
        """Those that hold at every access."""
        first, *others = (
            self._facts.limits(self._facts.by_own_counters(variable, site), site.op) for site in self._sites
        )
        return [limit for limit in first if all(limit in limits for limits in others)]

    def _solve(self, unknown: list[Scaled], spread: int, may_wrap: bool = True) -> None:
        """A sum gives its variables if each, times its stride, stays below the next stride."""
        if not unknown or (spread >= unknown[0].stride.coefficient and not unknown[0].stride.factors):
            return
        (_, lowest), (top, highest) = unknown[0], unknown[-1]
        conditions, is_guess = [number(spread + 1).at_most(lowest.term)], bool(lowest.factors)
        for (variable, stride), (_, following) in pairwise(unknown):
            limits, ratio = self._limits(variable), following.over(stride)
            is_likely = ratio and any(_likely_at_most(limit, ratio) for limit in limits)
            if not is_likely and (not launch_index(variable.atom) or ratio == Product()):
                return
            conditions += [(least(limits) * stride.term).at_most(following.term), ONE.at_most(following.term)]
            is_guess |= not is_likely
        # A variable with no known limit is taken not to wrap when it is multiplied by a constant or a launch size.
        if may_wrap and highest != Product() and (limits := self._limits(top)):
            conditions.append((least(limits) * highest.term).at_most(1 << 32))
        elif may_wrap and highest.term.uses_arguments:
            return
        if all_of(conditions) == FALSE:
            return
        self.condition &= all_of(conditions)
        self.is_guess |= is_guess
        for variable, _ in unknown:
            self._learn(variable)

    def _learn(self, form: Affine) -> None:
        if form in self._known:
            return
        facts = self._facts
        digit = self._known[form] = digit_of(facts, form)
        self._equations[form] = 0
        if digit.whole != form:
            self._join_digits(digit.whole)
        elif form.atom and (loop := facts.loops.get(form.atom)) and loop.ascends:
            step, never_wraps = facts.terms.of(loop.step), facts.never_wraps(loop)
            if step and never_wraps:
                self.condition &= never_wraps
                if starts := self._unknown(facts.affines.of(loop.start)):  # the counter is `start + step * iteration`
                    iteration = Scaled(facts.affines.of(Value(loop.counter.type)), Product.of(step))
                    self._solve([*starts, iteration], 0, may_wrap=False)

    def _join_digits(self, whole: Affine) -> None:
        digits = lowest_digits(each for each in self._known.values() if each.whole == whole)
        conditions = [each.is_exact for each in digits]
        if len({sign for each in digits for sign in each.signs}) > 1:  # they agree only on a natural number
            limits = self._limits(whole)
            digits, conditions = (digits, [*conditions, least(limits).at_most(MAX_INDEX)]) if limits else ([], [])
        if digits and digits[-1].modulus:  # they give only a remainder, unless the number is below its divisor
            reach = digits[-1].divisor.times(digits[-1].modulus)
            limits = [limit for limit in self._limits(whole) if _likely_at_most(limit, reach)]
            fitting = [each.at_most(reach.term) for each in limits]
            if self._tries_rotations and not fitting:
                fitting = self._as_rotation(whole, reach)
            digits, conditions = digits if fitting else [], [*conditions, *fitting]
        if digits:
            self.condition = all_of([self.condition, *conditions])
            self._learn(self._facts.by_first_counters(whole))

    def _as_rotation(self, whole: Affine, reach: Product) -> list[Term]:
        """The conditions under which it is shifted, and its values lie among `reach` neighbours; or else none."""
        parts, shift = self._facts.delinearise(whole)
        limits = [self._limits(variable) for variable, _ in parts]
        if shift == ZERO or not (parts and all(limits)) or parts[0].stride != Product():
            return []
        if len(parts) == 1 and not any(_likely_at_most(limit, reach) for limit in limits[0]):
            return []
        count, conditions = ONE, [ZERO.at_most(shift)]
        for (_, stride), own in zip(parts, limits, strict=True):
            count += (least(own) + -1) * stride.term
            conditions.append(stride.is_exact)
        conditions += [count.at_most(reach.term), (shift + count).at_most(MAX_INDEX)]
        return [] if FALSE in conditions else conditions


def may_be_one_tensor(facts: Facts, one: TensorUse, other: TensorUse) -> Term | None:
    """The condition under which two tensors may be the same view, although their loads move up and their stores down.

    None if there is none.
    """
    accesses = sorted([*one.accesses, *other.accesses], key=lambda access: facts.sites[access.op].position)
    accesses = [each._replace(subscripts=tuple(map(facts.by_first_counters, each.subscripts))) for each in accesses]
    shapes = {(each.is_flat, *(subscript.terms for subscript in each.subscripts)) for each in accesses}
    is_plain = all(each.kind in ("read", "write") for each in accesses) and not (one.escapes or other.escapes)
    if len(shapes) != 1 or not is_plain or one.type is not other.type:
        return None
    by_element: dict[tuple[Affine, ...], list[Access]] = {}
    for access in accesses:
        by_element.setdefault(access.subscripts, []).append(access)
    for first, then in (pair for same in by_element.values() for pair in combinations(same, 2)):
        overlap = first.component == then.component or None in (first.component, then.component)
        if first.kind == "write" and first.path != then.path and overlap:
            return None
    across_threads = bool(facts.threads)  # they were iterations, and so had an order
    if not across_threads and not any(facts.sites[access.op].loops for access in accesses):
        return TRUE
    dependence = Dependence(facts, accesses)
    is_apart = dependence.tells_iterations_apart(accesses) and (dependence.tells_threads_apart or not across_threads)
    return dependence.condition if is_apart and not dependence.is_guess else None


def _both_parts(axis: int) -> list[Index]:
    return [(ops.THREAD_INDEX, axis), (ops.BLOCK_INDEX, axis)]


def _spread(column: Sequence[Affine]) -> int:
    return max(each.constant for each in column) - min(each.constant for each in column)


def _likely_at_most(limit: Term, most: Product) -> bool:
    """Whether they agree in their symbolic factors, but for clamps. It only chooses which conditions to state."""
    own = Product.of(limit.unclamped())
    return most.over(own._replace(coefficient=1)) is not None and own.coefficient <= most.coefficient
