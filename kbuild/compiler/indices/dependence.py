"""Whether an element's position tells which thread accesses it, and in which turn of a loop.

Subscripts are solved like equations: `t[3 * i + 2, j]` gives `i` and `j`, and so does `t[i / n, i % n, j]`.
Whatever the subscripts do not give away must have one value, which the host checks against the launch.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.indices.accesses import Access, TensorUse
from kbuild.compiler.indices.affine import Affine, Affines
from kbuild.compiler.indices.loops import count_of
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import exits_by, is_loop
from kbuild.compiler.ir.nodes import Constant, Effect, Function, Op, OpKind, Region, Value, is_constant

_MOST = (1 << 31) - 1  # so that no subscript wraps
_AXES = range(3)
# The sizes whose product each index stays below.
_SPANS = {
    ops.THREAD_INDEX: [ops.BLOCK_SIZE],
    ops.BLOCK_INDEX: [ops.GRID_SIZE],
    ops.GLOBAL_INDEX: [ops.BLOCK_SIZE, ops.GRID_SIZE],
}

Index = tuple[OpKind, int]  # and its axis


class LaunchLimits(NamedTuple):
    """As in the runtime's common/host.h: the most along each axis."""

    block: tuple[int, ...] = (_MOST,) * 3
    grid: tuple[int, ...] = (_MOST,) * 3
    threads: tuple[int, ...] = (_MOST,) * 3

    def __and__(self, other: LaunchLimits) -> LaunchLimits:
        return LaunchLimits(*(tuple(map(min, mine, theirs)) for mine, theirs in zip(self, other, strict=True)))


ONE_THREAD_A_BLOCK = LaunchLimits(block=(1, 1, 1))
ONE_THREAD = LaunchLimits(threads=(1, 1, 1))


def _index(value: Value) -> Index | None:
    return (value.op.kind, value.op.attribute) if value.op and value.op.kind in _SPANS else None


def _parts(indices: Iterable[Index]) -> set[Index]:
    whole = (ops.THREAD_INDEX, ops.BLOCK_INDEX)
    return {(part, axis) for kind, axis in indices for part in (whole if kind is ops.GLOBAL_INDEX else [kind])}


class _Counting(NamedTuple):
    loop: Op
    start: Value
    step: Value


class Nesting:
    """Where the ops and values of a flattened kernel lie."""

    def __init__(self, kernel: Function, affines: Affines) -> None:
        self.kernel, self.affines = kernel, affines
        self.home: dict[Op | Value, Region] = {}
        self.loops: dict[Value, _Counting] = {}  # by their counters
        self._owners: dict[Region, Op] = {}
        self._survey(kernel.body)
        firsts: dict[tuple[Region, Affine, Affine], Value] = {}
        # Loops side by side that count alike give each thread the same values, so one counter stands for them all.
        self.namesakes = {
            counter: firsts.setdefault((self.home[loop], affines.of(start), affines.of(step)), counter)
            for counter, (loop, start, step) in self.loops.items()
        }
        self.indices = _parts((op.kind, op.attribute) for op in kernel.body.walk() if op.kind in _SPANS)
        self.is_fixed = cache(self._is_fixed)
        self.is_free_of_data = cache(self._is_free_of_data)

    def _survey(self, region: Region) -> None:
        self.home.update(dict.fromkeys(region.arguments, region))
        for op in region.ops:
            self.home.update(dict.fromkeys((op, *op.results), region))
            if op.kind is ops.FOR:
                self.loops[op.regions[0].arguments[0]] = _Counting(op, op.operands[0], op.operands[2])
            elif (count := count_of(op)) and count.ascends and len(exits_by(op, ops.BREAK)) == 1:
                counter = op.regions[0].arguments[count.position]
                self.loops[counter] = _Counting(op, op.operands[count.position], count.step)
            for inner in op.regions:
                self._owners[inner] = op
                self._survey(inner)

    def by_namesakes(self, form: Affine) -> Affine:
        return form._replace(terms=tuple((self.namesakes.get(atom, atom), step) for atom, step in form.terms))

    def chain(self, op: Op) -> list[Op]:
        """The ops that hold it, outermost first, and then itself."""
        found = [op]
        while owner := self._owners.get(self.home[found[-1]]):
            found.append(owner)
        return found[::-1]

    def exclude_each_other(self, one: Op, other: Op) -> bool:
        """Whether they lie in different arms of one branch."""
        pairs = zip(self.chain(one), self.chain(other), strict=False)
        return next((self.home[mine] is not self.home[theirs] for mine, theirs in pairs if mine is not theirs), False)

    def _is_fixed(self, value: Value) -> bool:
        """The same in every thread, and all the time."""
        if value.op is None:
            return is_constant(value) or value in self.kernel.parameters
        return value.op.kind.effects is Effect.NONE and not _index(value) and all(map(self.is_fixed, value.op.operands))

    def _is_free_of_data(self, value: Value) -> bool:
        if value.op is None:
            return value in self.loops or self.is_fixed(value)
        return value.op.kind.effects is Effect.NONE and all(map(self.is_free_of_data, value.op.operands))

    def facts(self, op: Op) -> Iterator[tuple[Op, bool]]:
        """The tests whose outcome is known wherever the op runs."""
        branches = [(outer, inner) for outer, inner in pairwise(self.chain(op)) if outer.kind is ops.IF]
        pending = [(branch.operands[0], self.home[inner] is branch.regions[0]) for branch, inner in branches]
        seen = set()
        for condition, truth in pending:
            if (test := condition.op) is None or (condition, truth) in seen:
                continue
            seen.add((condition, truth))
            if test.kind is ops.NOT or test.kind is (ops.AND if truth else ops.OR):
                pending += [(operand, truth != (test.kind is ops.NOT)) for operand in test.operands]
            else:
                yield test, truth

    def pinned(self, op: Op) -> list[tuple[Value, ...]]:
        """Values, each with the fixed one that it equals wherever the op runs, as under `if (thread == 0)`."""
        equal = [test.operands for test, truth in self.facts(op) if test.kind is (ops.EQ if truth else ops.NE)]
        return [pair for sides in equal for pair in (sides, sides[::-1]) if self.is_fixed(pair[1])]


class Dependence:
    """What any two runs of these accesses have in common, if they access one element."""

    def __init__(self, nesting: Nesting, accesses: Sequence[Access], heed_branches: bool = True) -> None:
        self._nesting = nesting
        self._known: set[Value] = set()
        self._bounds: dict[Index, int] = {}
        self._is_narrowed = False  # by more than that no subscript wraps
        columns = list(zip(*(map(nesting.by_namesakes, access.subscripts) for access in accesses), strict=False))
        self._alike = [at for at, column in enumerate(columns) if len({each.terms for each in column}) == 1]
        # Each is a sum whose value is known, and how far its constant may differ from one access to another.
        self._equations = {columns[at][0]: _spread(columns[at]) for at in self._alike[::-1]}
        if heed_branches:
            first, *others = (nesting.pinned(access.op) for access in accesses)
            shared = [pair for pair in first if all(pair in pairs for pairs in others)]
            self._equations |= {nesting.affines.of(value): 0 for value, _ in shared}
        progress = None
        while progress != (progress := (len(self._known), len(self._equations))):
            for form, spread in sorted(self._equations.items(), key=lambda equation: len(equation[0].terms)):
                self._solve(form, spread)
        self._indices = _parts(filter(None, map(_index, self._known)))

    @property
    def limits(self) -> LaunchLimits:
        """Within these, no two threads access one element."""

        def most(kind: OpKind, axis: int) -> int:
            is_known = kind is ops.GLOBAL_INDEX or (kind, axis) in self._indices
            return self._bounds.get((kind, axis), _MOST) if is_known else 1

        return LaunchLimits(*(tuple(most(kind, axis) for axis in _AXES) for kind in _SPANS))

    @property
    def tells_threads_apart(self) -> bool:
        """By every index that the kernel uses, so that the launch that it was written for is within the limits."""
        return self._nesting.indices <= self._indices

    @property
    def holds_in_any_launch(self) -> bool:
        """That extends only along the axes that the kernel uses."""
        used = _parts((ops.GLOBAL_INDEX, axis) for _, axis in self._nesting.indices)
        return used <= self._indices and not self._is_narrowed

    def tells_turns_apart(self, around: Iterable[Op]) -> bool:
        nesting = self._nesting
        known = {
            nesting.loops[counter].loop
            for counter, first in nesting.namesakes.items()
            if {counter, first} & self._known
        }
        return all(op in known for op in around if is_loop(op))

    def place(self, access: Access) -> tuple[int, ...]:
        """In one turn of one thread, accesses whose places differ access different elements."""
        return tuple(access.subscripts[at].constant for at in self._alike)

    def _solve(self, form: Affine, spread: int) -> None:
        unknown = [term for term in form.terms if not (self._is_known(term[0]) or self._nesting.is_fixed(term[0]))]
        unknown.sort(key=lambda term: (abs(term[1]), _index(term[0]) is None))
        if not 1 <= len(unknown) <= 2 or spread >= abs(unknown[0][1]):
            return
        (low, low_step), (high, high_step) = unknown[0], unknown[-1]
        if len(unknown) == 2:  # they are two digits of a number, if the lower stays below the base
            if (index := _index(low)) is None:
                return
            if high_step == low_step and (rest := self._beside_span(high, index)) and len(rest) == 1:
                self._equations.setdefault(self._nesting.affines.of(rest[0]), 0)
            elif abs(high_step) > abs(low_step):
                self._narrow(low, abs(high_step) // abs(low_step))
            else:
                return
        for atom, step in unknown:
            self._bound(atom, _MOST // abs(step))
            self._learn(atom)

    def _narrow(self, atom: Value, most: int) -> None:
        self._is_narrowed = True
        self._bound(atom, most)

    def _is_known(self, atom: Value) -> bool:
        """Or is the product of two that are, as in `i - row * n`."""
        factors = self._factors(atom, depth=1)
        return atom in self._known or all(each in self._known or self._nesting.is_fixed(each) for each in factors)

    def _bound(self, atom: Value, most: int) -> None:
        if index := _index(atom):
            self._bounds[index] = min(most, self._bounds.get(index, _MOST))

    def _beside_span(self, product: Value, index: Index) -> list[Value] | None:
        """The other factors, if it is a multiple of the size that the index stays below."""
        factors, wanted = self._factors(product), [(kind, index[1]) for kind in _SPANS[index[0]]]
        rest = [each for each in factors if not each.op or (each.op.kind, each.op.attribute) not in wanted]
        sizes = {(each.op.kind, each.op.attribute) for each in factors if each.op and each not in rest}
        return rest if len(factors) == len(wanted) + len(rest) and sizes == set(wanted) else None

    def _factors(self, value: Value, depth: int = 2) -> list[Value]:
        value = self._nesting.affines.plain(value)
        if not depth or value.op is None or value.op.kind is not ops.MUL:
            return [value]
        return [factor for operand in value.op.operands for factor in self._factors(operand, depth - 1)]

    def _learn(self, atom: Value) -> None:
        nesting = self._nesting
        self._known.add(atom)
        if counting := nesting.loops.get(atom):
            start, step = nesting.affines.of(counting.start).atom, counting.step
            if start is None or start in self._known or (index := _index(start)) is None:
                return
            if isinstance(step, Constant):
                self._narrow(start, int(step.number))
            if isinstance(step, Constant) or self._beside_span(step, index) == []:
                self._known.add(start)
        elif (op := atom.op) and op.kind in (ops.DIV, ops.MOD) and nesting.is_fixed(op.operands[1]):
            halves = {each.op.kind for each in self._known if each.op and each.op.operands == op.operands}
            if halves >= {ops.DIV, ops.MOD}:
                self._equations.setdefault(nesting.affines.of(op.operands[0]), 0)


def owned_tensors(kernel: Function, uses: Iterable[TensorUse], affines: Affines) -> set[TensorPath]:
    """Those with no element that two threads access, in a launch that extends only along the kernel's axes."""
    plain = [use for use in uses if use.accesses and not use.escapes]
    if not plain:
        return set()
    nesting = Nesting(kernel, affines)
    return {use.path for use in plain if Dependence(nesting, use.accesses).holds_in_any_launch}


def _spread(column: Sequence[Affine]) -> int:
    return max(each.constant for each in column) - min(each.constant for each in column)
