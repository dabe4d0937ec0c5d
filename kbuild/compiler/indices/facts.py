"""The index facts of one function: what every analysis of subscripts starts from."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

from kbuild.compiler.analysis.sites import Site, sites_in
from kbuild.compiler.analysis.uniformity import inputs_of, is_fixed_in
from kbuild.compiler.indices.affine import Affine, Affines
from kbuild.compiler.indices.guards import Path, paths_in
from kbuild.compiler.indices.launch import Index, extent_of, launch_index
from kbuild.compiler.indices.loops import LoopRange, range_of
from kbuild.compiler.indices.ranges import Ranges
from kbuild.compiler.indices.terms import FALSE, MAX_INDEX, ONE, TRUE, ZERO, HostTerms, Product, Term, choice, number
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import handovers
from kbuild.compiler.ir.nodes import Function, Op, Region, Value
from kbuild.compiler.ir.types import INT, UINT

_NO_LIMIT = number(1 << 32)


class Scaled(NamedTuple):
    variable: Affine
    stride: Product


class Position(NamedTuple):
    """`block_index * width + thread_index` along an axis. It is the global index if the width is the block's size."""

    axis: int
    width: Product


class Facts:
    """It remembers its answers, so use one only while the function stays as it is."""

    def __init__(self, function: Function, condition: Term = TRUE, threads: dict[int, Term] | None = None) -> None:
        self.function = function
        self.condition = condition  # under which it stands for the kernel that the user wrote
        self.threads = threads or {}  # how many run along each axis where that differs from the user's launch
        self.affines = Affines()
        self.terms = HostTerms(function)

    @cached_property
    def sites(self) -> dict[Op, Site]:
        return sites_in(self.function)

    @cached_property
    def ranges(self) -> Ranges:
        return Ranges(self.function)

    @cached_property
    def paths(self) -> dict[Op, Path]:
        return paths_in(self.function)

    @cached_property
    def loops(self) -> dict[Value, LoopRange]:
        """The loops that count, by their counters."""
        return {found.counter: found for op in self.sites if op.regions and (found := range_of(op))}

    @cached_property
    def indices(self) -> set[Index]:
        return {(op.kind, op.attribute) for op in self.function.body.walk() if op.kind in ops.LAUNCH_INDICES}

    @cached_property
    def intended_indices(self) -> set[Index]:
        """Those that its launch is likely to vary. Any thread's rank has y and z, so they count only in a subscript."""
        sources: defaultdict[Value, list[Value]] = defaultdict(list)
        for op in self.sites:
            for source, target in handovers(op) if op.regions else ():
                sources[target].append(source)
            if op.kind is ops.FOR:
                sources[op.regions[0].arguments[0]] += op.operands[:3]
        pending = [each for op in self.sites if op.kind in (ops.TENSOR_ELEMENT, ops.OFFSET) for each in op.operands]
        seen = set(pending)
        for value in pending:
            found = {*sources[value], *(value.op.operands if value.op else ())} - seen
            seen |= found
            pending += found
        addressing = {
            (each.op.kind, each.op.attribute) for each in seen if each.op and each.op.kind is ops.THREAD_INDEX
        }
        return self.indices - ({(ops.THREAD_INDEX, 1), (ops.THREAD_INDEX, 2)} - addressing)

    @property
    def axes(self) -> set[int]:
        """Those along which its threads can tell themselves apart."""
        return {axis for _, axis in self.indices}

    @cached_property
    def _first_counters(self) -> dict[Value, Value]:
        firsts: dict[tuple[Region, Affine, Affine], Value] = {}
        return {
            counter: firsts.setdefault(
                (self.sites[loop.op].region, self.affines.of(loop.start), self.affines.of(loop.step)), counter
            )
            for counter, loop in self.loops.items()
        }

    def by_first_counters(self, form: Affine) -> Affine:
        """Loops side by side that count alike give a thread the same values, so the first one's counter stands in."""
        return form.substitute(lambda atom: self._first_counters.get(atom, atom))

    def by_own_counters(self, form: Affine, site: Site) -> Affine:
        """The inverse of `by_first_counters`, for the loops around a site."""
        own = {self._first_counters.get(each): each for loop in site.loops for each in loop.regions[0].arguments}
        return form.substitute(lambda atom: own.get(atom, atom))

    def is_fixed(self, value: Value) -> bool:
        """Whether it is the same in every thread, and all the time."""
        return is_fixed_in(self.function, value)

    def is_free_of_data(self, value: Value) -> bool:
        """Whether it follows from the launch, the arguments and the counters of loops."""
        return all(launch_index(each) or each in self.loops or self.is_fixed(each) for each in inputs_of([value]))

    def is_exact(self, value: Value) -> bool:
        """Whether it equals its form wherever that is from 0 to `MAX_INDEX`, as a 64-bit sum need not."""
        return self.affines.of(value).atom is value or any(map(self.ranges.of(value).fits, (INT, UINT)))

    def is_natural(self, value: Value, op: Op) -> bool:
        """Whether it is not negative where the op runs. For a loop's counter, provided that `never_wraps` holds."""
        if self.ranges.of(value).low >= 0:
            return True
        if (loop := self.loops.get(value)) and loop.ascends and self.never_wraps(loop):
            return self.is_natural(loop.start, loop.op)
        return any(
            right is value and self.ranges.of(left).low >= slack - 1 for left, right, slack in self.paths[op].orderings
        )

    def never_wraps(self, loop: LoopRange) -> Term | None:
        """A condition under which an ascending counter only grows; None if the host cannot tell."""
        if loop.op.kind is ops.FOR:
            return TRUE
        stop, step = self.terms.of(loop.stop), self.terms.of(loop.step)
        condition = (stop + step).at_most(MAX_INDEX) & ONE.at_most(step) if stop and step else FALSE
        return None if condition == FALSE else condition

    def limits(self, form: Affine, op: Op) -> list[Term]:
        """The symbolic sizes that it is below wherever the op runs, if it is also known not to be negative."""
        found, maker = [], form.atom.op if form.atom else None
        if not form.terms and form.constant >= 0:
            return [number(form.constant + 1)]
        if index := launch_index(form.atom):
            found.append(self.threads.get(index[1]) or extent_of(index))
        if maker and maker.kind in (ops.DIV, ops.MOD) and self.is_natural(maker.operands[0], maker):
            if divisor := self.terms.of(maker.operands[1]):
                wholes = self.limits(self.affines.of(maker.operands[0]), op) if maker.kind is ops.DIV else []
                limits = [divisor] if maker.kind is ops.MOD else [whole.ceildiv(divisor) for whole in wholes]
                found += [choice(ONE.at_most(divisor), limit, _NO_LIMIT) for limit in limits]
                # Where the divisor cancels, as in `i / n` under `i < m * n`, what is left can be compared with strides.
                for whole in wholes:
                    if rest := Product.of(whole.unclamped()).over(Product.of(divisor)):
                        cancels = ONE.at_most(divisor) & whole.at_most(rest.term * divisor)
                        found.append(choice(cancels, rest.term, _NO_LIMIT))
        for left, right, slack in self.paths[op].orderings:
            own = self.affines.of(left)
            # A loop that a derivative runs backwards has the subscript `stop - 1 - counter`.
            mirrored = self.affines.sum((self.affines.of(right), 1), (own, -1)).plus(slack - 1)
            if form in (own, mirrored) and (limit := self.terms.of(right)) and self.is_natural(left, op):
                found.append(limit + slack)
        return found

    def delinearise(self, form: Affine) -> tuple[list[Scaled], Term]:
        """The form as variables times symbolic strides, the likely smallest stride first, plus a symbolic offset."""
        parts, offset = [], number(form.constant)
        for atom, coefficient in form.terms:
            if term := self.terms.of(atom):
                offset += term * coefficient
                continue
            variable, stride = self._scaled(atom)
            parts.append(Scaled(variable, stride.times(Product(coefficient))))
        return sorted(parts, key=lambda part: (len(part.stride.factors), abs(part.stride.coefficient))), offset

    def _scaled(self, atom: Value) -> Scaled:
        operands = atom.op.operands if atom.op and atom.op.kind is ops.MUL else ()
        for variable, factor in zip(operands, operands[::-1], strict=True):
            if term := self.terms.of(factor):
                form = self.affines.of(variable)
                is_product = len(form.terms) == 1 and not form.constant  # as `b * h` is in `b * h * w`
                parts = self.delinearise(form)[0] if is_product else []
                inner = parts[0] if parts else Scaled(form, Product())
                return Scaled(inner.variable, inner.stride.times(Product.of(term)))
        return Scaled(Affine(((atom, 1),)), Product())

    def position(self, form: Affine) -> Position | None:
        """The thread's position that the form is, in any spelling."""
        parts, offset = self.delinearise(form)
        indices = [launch_index(part.variable.atom) for part in parts]
        if offset != ZERO or not parts or not indices[0] or parts[0].stride != Product():
            return None
        axis = indices[0][1]
        if indices == [(ops.GLOBAL_INDEX, axis)]:
            return Position(axis, Product.of(extent_of((ops.THREAD_INDEX, axis))))
        return (
            Position(axis, parts[1].stride) if indices == [(ops.THREAD_INDEX, axis), (ops.BLOCK_INDEX, axis)] else None
        )
