"""Proves that a kernel has one thread for each element, and takes away its bounds guard.

A thread's position along an axis is `block_index * block_size + thread_index`. It is one subscript, or is split into
several by dividing by sizes, which is how three axes cover four dimensions.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kbuild.compiler.indices.affine import WORDS, Affine
from kbuild.compiler.indices.digits import Digit, digit_of
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.guards import Guard, orderings
from kbuild.compiler.indices.terms import Product, Term, launch_size
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import FALSE, Constant, Function, Op, Region, Value, constant
from kbuild.compiler.ir.types import BOOL, INT64, Scalar
from kbuild.compiler.targets.block.dataflow import Dataflow, inexpressible

MAX_DIMENSIONS = 4

_OWN_INDEX = "each subscript must be a component of `cudaBlockIdx() * cudaBlockDim() + cudaThreadIdx()`"
_BOUNDS = "the index may be compared only with the size of its own dimension, to skip the threads that lie outside"
# All of a kernel's tensors have one shape, so one term stands for a dimension's size in any of them.
_SIZES = [Term("dimension", INT64, attribute=dimension) for dimension in range(MAX_DIMENSIONS)]


class Elementwise(NamedTuple):
    flow: Dataflow  # of a thread that is within bounds
    rank: int
    extents: dict[int, Value]  # the dimensions whose size a parameter gives


def as_elementwise(flow: Dataflow, block_size: Sequence[int] | None) -> Elementwise:
    """`block_size` is the kernel's, if that is constant."""
    if not flow.stores:
        raise inexpressible(flow.kernel, "it stores to no tensor", flow.kernel.span)
    domain = _Domain(flow, block_size)
    within = flow.assuming(domain.guards())
    _require_no_position(within)
    for op in within.body:
        if op.kind is ops.TENSOR_SIZE and domain.dimension_of(op) is None:
            raise inexpressible(flow.kernel, "this is not the size of a dimension that it subscripts", op.span)
        if op.kind is not ops.TENSOR_SIZE and not all(isinstance(each.type, Scalar) for each in op.operands):
            raise inexpressible(flow.kernel, "this uses an address as a value", op.span)
    return Elementwise(within, domain.rank, domain.extents)


class _Domain:
    def __init__(self, flow: Dataflow, block_size: Sequence[int] | None) -> None:
        self.flow = flow
        self.block_size = block_size
        self.accessed = {element.operands[0] for element in flow.elements}
        self.extents: dict[int, Value] = {}
        self.dimensions: dict[Affine, list[int]] = defaultdict(list)  # for each position, the fastest first
        first = flow.elements[0]
        self.rank = len(first.operands) - 1
        if self.rank > MAX_DIMENSIONS:
            why = f"it has {self.rank} dimensions, and the limit is {MAX_DIMENSIONS}"
            raise inexpressible(flow.kernel, why, first.span)
        function = Function(flow.kernel.name, Region(*flow.scalars))
        function.body.ops = flow.body
        self.facts = Facts(function)
        self.parameters = {self.facts.terms.of(each): each for each in flow.scalars if each.type in WORDS}
        for op in flow.body:
            if op.kind is ops.TENSOR_SIZE and (dimension := self.dimension_of(op)) is not None:
                self.facts.terms.known[op.result] = _SIZES[dimension]
        self.positions: dict[int, Affine] = {}  # the first spelling of each axis's
        own = self._subscripts(first)
        if not self._claim_dimensions(own):
            why = "these subscripts do not give each thread an element of its own"
            raise inexpressible(flow.kernel, why, first.span, _OWN_INDEX)
        for element in flow.elements:
            if not all(map(_is_same, self._subscripts(element), own)) or len(element.operands) != self.rank + 1:
                why = f"`{self._name(element)}` is subscripted here unlike `{self._name(first)}` before"
                raise inexpressible(flow.kernel, why, element.span, "all accesses must have the same subscripts")

    def _name(self, element: Op) -> str:
        return self.flow.tensors[element.operands[0]].name

    def _subscripts(self, element: Op) -> list[Digit]:
        indices = [index for index in map(self._index, map(self.facts.affines.of, element.operands[1:])) if index]
        if len(indices) < len(element.operands) - 1:
            why = f"`{self._name(element)}` is not accessed at the thread's own index"
            raise inexpressible(self.flow.kernel, why, element.span, _OWN_INDEX)
        return indices

    def _claim_dimensions(self, subscripts: list[Digit]) -> bool:
        """Whether the subscripts from each axis are the digits of its position."""
        for dimension in sorted(range(self.rank), key=lambda each: len(subscripts[each].divisor.factors)):
            position, divisor, modulus, *_ = subscripts[dimension]
            faster = self.dimensions[position]
            if (faster and not subscripts[faster[-1]].modulus) or not self._is_size_of(divisor, faster):
                return False
            if modulus and not self._is_size_of(modulus, [dimension]):
                return False
            faster.append(dimension)
        return True

    def _is_size_of(self, extent: Product, dimensions: list[int]) -> bool:
        """A parameter that stands where one dimension's size belongs gives that size from then on."""
        unmatched = []
        for dimension in dimensions:
            names = [
                _SIZES[dimension],
                *(term for term, value in self.parameters.items() if value is self.extents.get(dimension)),
            ]
            if rest := next(filter(None, (extent.over(Product(1, (name,))) for name in names if name)), None):
                extent = rest
            else:
                unmatched.append(dimension)
        if len(unmatched) == 1 and (spare := self.parameters.get(extent.term)):
            return self.extents.setdefault(unmatched[0], spare) is spare
        return extent == Product() and not unmatched

    def dimension_of(self, size: Op) -> int | None:
        tensor, dimension = size.operands
        if tensor in self.accessed and isinstance(dimension, Constant) and dimension.number < self.rank:
            return int(dimension.number)
        return None

    def _index(self, form: Affine) -> Digit | None:
        """The digit of a thread's position that it is."""
        digit = digit_of(self.facts, form)
        if (position := self.facts.position(digit.whole)) is None:
            return None
        widths = [Product.of(launch_size(ops.BLOCK_SIZE, position.axis))]
        widths += [Product(self.block_size[position.axis])] if self.block_size else []
        if position.width not in widths:
            return None
        return digit._replace(whole=self.positions.setdefault(position.axis, digit.whole))

    def guards(self) -> dict[Value, Value]:
        """What each test of the bounds gives for a thread that is within them."""
        within: dict[Value, Value] = {}
        by_limit: dict[tuple[Affine, Affine], list[Op]] = defaultdict(list)
        affines = self.facts.affines
        for op, truth in ((op, truth) for op in self.flow.body if op.kind in ops.ORDERINGS for truth in (True, False)):
            for left, right, slack in orderings(Guard(op.result, truth)):
                position = affines.of(left)
                limit = affines.of(right).plus(slack - position.constant)
                index = self._index(position._replace(constant=0)) if position.constant >= 0 else None
                size = self.facts.terms.of(limit.atom) if limit.atom else None
                if index and limit == Affine(()):
                    within[op.result] = constant(BOOL, not truth)
                elif index and size and index.modulus and index.modulus.equals(Product.of(size)):
                    within[op.result] = constant(BOOL, truth)
                elif index and size and self._is_bound(index, Product.of(size)):
                    within[op.result] = constant(BOOL, truth)
                    by_limit[position._replace(constant=0), limit].append(op)
        for tests in by_limit.values():
            self._require_idle_outside(tests, within)
        return within

    def _is_bound(self, index: Digit, extent: Product) -> bool:
        dimensions, skipped = self.dimensions[index.whole], len(index.divisor.factors)
        faster, slower = dimensions[:skipped], dimensions[skipped:]
        return not index.modulus and self._is_size_of(index.divisor, faster) and self._is_size_of(extent, slower)

    def _require_idle_outside(self, tests: list[Op], within: dict[Value, Value]) -> None:
        """Else the tensors may well differ in size, as when one is padded."""
        failed = {op.result: constant(BOOL, within[op.result] is FALSE) for op in tests}
        if self.flow.assuming(within | failed).storing is not FALSE:
            why = "a thread that is outside this bound still stores"
            help = "in Block, all of a kernel's tensors have one shape"
            raise inexpressible(self.flow.kernel, why, tests[0].span, help)


def _is_same(one: Digit, other: Digit) -> bool:
    moduli = (one.modulus or Product()).equals(other.modulus or Product())
    return one.whole == other.whole and one.divisor.equals(other.divisor) and moduli


def _require_no_position(flow: Dataflow) -> None:
    """Reports where a position first becomes a condition or a float, or else where it is stored."""
    why, positional = "this value depends on the thread's index or the launch's size", set[Value]()
    for op in flow.body:
        if op.kind in ops.LAUNCH or not positional.isdisjoint(op.operands):
            positional.add(op.result)
            if op.result.type is BOOL:
                raise inexpressible(flow.kernel, "this test of the index is not the bounds guard", op.span, _BOUNDS)
            if isinstance(op.result.type, Scalar) and op.result.type.is_float:
                raise inexpressible(flow.kernel, why, op.span)
    for lane, value in flow.after.items():
        if value in positional:
            raise inexpressible(flow.kernel, why, flow.stores[lane])
