"""Proves that a kernel has one thread for each element, and takes away its bounds guard.

A thread's position along an axis is `block_index * block_size + thread_index`. It is one subscript, or is split into
several by dividing by sizes, which is how three axes cover four dimensions.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kbuild.compiler.analysis.integers import axis_of, either_way, is_number, is_wide, operands_of, uncast
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Constant, Op, Value, constant
from kbuild.compiler.ir.types import BOOL, Scalar
from kbuild.compiler.targets.block.dataflow import Dataflow, refusal

MAX_DIMENSIONS = 4

_MIRRORED = {ops.LT: ops.GT, ops.GT: ops.LT, ops.LE: ops.GE, ops.GE: ops.LE}
_OWN_INDEX = "each subscript must be a component of `cudaBlockIdx() * cudaBlockDim() + cudaThreadIdx()`"
_BOUNDS = "the index may be compared only with the size of its own dimension, to skip the threads that lie outside"

# A product of dimensions' sizes, each by its number, and of integer parameters.
_Extent = Counter[int | Value]


class _Index(NamedTuple):
    """`position / divisor % modulus`."""

    axis: int
    divisor: _Extent
    modulus: _Extent | None = None


class Elementwise(NamedTuple):
    flow: Dataflow  # of a thread that is within bounds
    rank: int
    extents: dict[int, Value]  # the dimensions whose size a parameter gives


def as_elementwise(flow: Dataflow, block_size: Sequence[int] | None) -> Elementwise:
    """`block_size` is the kernel's, if that is constant."""
    if not flow.stores:
        raise refusal(flow.kernel, "it stores to no tensor", flow.kernel.span)
    domain = _Domain(flow, block_size)
    within = flow.assuming(domain.guards())
    _require_no_position(within)
    for op in within.body:
        if op.kind is ops.TENSOR_SIZE and domain.dimension_of(op) is None:
            raise refusal(flow.kernel, "this is not the size of a dimension that it subscripts", op.span)
        if op.kind is not ops.TENSOR_SIZE and not all(isinstance(each.type, Scalar) for each in op.operands):
            raise refusal(flow.kernel, "this uses an address as a value", op.span)
    return Elementwise(within, domain.rank, domain.extents)


class _Domain:
    def __init__(self, flow: Dataflow, block_size: Sequence[int] | None) -> None:
        self.flow = flow
        self.block_size = block_size
        self.accessed = {element.operands[0] for element in flow.elements}
        self.extents: dict[int, Value] = {}
        self.dimensions: dict[int, list[int]] = defaultdict(list)  # for each axis, the fastest first
        first = flow.elements[0]
        self.rank = len(first.operands) - 1
        if self.rank > MAX_DIMENSIONS:
            raise refusal(flow.kernel, f"it has {self.rank} dimensions, and the limit is {MAX_DIMENSIONS}", first.span)
        own = self._subscripts(first)
        if not self._claim_dimensions(own):
            why = "these subscripts do not give each thread an element of its own"
            raise refusal(flow.kernel, why, first.span, _OWN_INDEX)
        for element in flow.elements:
            if self._subscripts(element) != own:
                why = f"`{self._name(element)}` is subscripted here unlike `{self._name(first)}` before"
                raise refusal(flow.kernel, why, element.span, "all accesses must have the same subscripts")

    def _name(self, element: Op) -> str:
        return self.flow.tensors[element.operands[0]].name

    def _subscripts(self, element: Op) -> list[_Index]:
        indices = [index for index in map(self._index, element.operands[1:]) if index]
        if len(indices) < len(element.operands) - 1:
            why = f"`{self._name(element)}` is not accessed at the thread's own index"
            raise refusal(self.flow.kernel, why, element.span, _OWN_INDEX)
        return indices

    def _claim_dimensions(self, subscripts: list[_Index]) -> bool:
        """Whether the subscripts from each axis are the digits of its position."""
        for dimension in sorted(range(self.rank), key=lambda each: subscripts[each].divisor.total()):
            axis, divisor, modulus = subscripts[dimension]
            faster = self.dimensions[axis]
            if (faster and not subscripts[faster[-1]].modulus) or not self._is_size_of(divisor, faster):
                return False
            if modulus and not self._is_size_of(modulus, [dimension]):
                return False
            faster.append(dimension)
        return True

    def _is_size_of(self, extent: _Extent, dimensions: list[int]) -> bool:
        """A parameter that stands where one dimension's size belongs gives that size from then on."""
        left, unmatched = extent.copy(), []
        for dimension in dimensions:
            factor = dimension if left[dimension] else self.extents.get(dimension, dimension)
            if left[factor]:
                left[factor] -= 1
            else:
                unmatched.append(dimension)
        spare = list(left.elements())
        if len(spare) == len(unmatched) == 1 and isinstance(spare[0], Value):
            return self.extents.setdefault(unmatched[0], spare[0]) is spare[0]
        return not spare and not unmatched

    def dimension_of(self, size: Op) -> int | None:
        tensor, dimension = size.operands
        known = tensor in self.accessed and isinstance(dimension, Constant) and dimension.number < self.rank
        return int(dimension.number) if known and isinstance(dimension, Constant) else None

    def _extent(self, value: Value, most: int = MAX_DIMENSIONS) -> _Extent | None:
        value = uncast(value)
        if value.op and value.op.kind is ops.TENSOR_SIZE:
            return None if (dimension := self.dimension_of(value.op)) is None else Counter([dimension])
        if most > 1 and (factors := operands_of(value, ops.MUL)):
            left, right = (self._extent(factor, most - 1) for factor in factors)
            return left + right if left and right else None
        return Counter([value]) if value in self.flow.scalars and is_wide(value) else None

    def _index(self, value: Value) -> _Index | None:
        value = uncast(value)
        if (axis := self._position_axis(value)) is not None:
            return _Index(axis, Counter())
        quotient = operands_of(value, ops.DIV)
        operands = quotient or operands_of(value, ops.MOD) or _spelled_remainder(value)
        whole, by = (self._index(operands[0]), self._extent(operands[1])) if operands else (None, None)
        if whole is None or by is None or (whole.modulus and not by <= whole.modulus):
            return None
        if not quotient:
            return whole._replace(modulus=by)
        return (
            None
            if by == whole.modulus
            else _Index(whole.axis, whole.divisor + by, whole.modulus and whole.modulus - by)
        )

    def _position_axis(self, value: Value) -> int | None:
        for start, thread in either_way(value, ops.ADD):
            axis = axis_of(thread, ops.THREAD_INDEX)
            for block, size in either_way(start, ops.MUL):
                if axis is None or axis_of(block, ops.BLOCK_INDEX) != axis:
                    continue
                if axis_of(size, ops.BLOCK_SIZE) == axis or (
                    self.block_size and is_number(size, self.block_size[axis])
                ):
                    return axis
        return None

    def guards(self) -> dict[Value, Value]:
        """What each test of the bounds gives for a thread that is within them."""
        within: dict[Value, Value] = {}
        by_limit: dict[tuple[Value, Value], list[Op]] = defaultdict(list)
        for op in self.flow.body:
            if op.kind not in _MIRRORED:
                continue
            left, right = map(uncast, op.operands)
            kind, position, limit = (op.kind, left, right) if self._index(left) else (_MIRRORED[op.kind], right, left)
            if kind in (ops.LE, ops.GT):  # as in `i <= size - 1`
                difference = operands_of(limit, ops.SUB)
                if not difference or not is_number(difference[1], 1):
                    continue
                limit = difference[0]
            index, extent, below = self._index(position), self._extent(limit), kind in (ops.LT, ops.LE)
            if index and kind in (ops.LT, ops.GE) and is_number(limit, 0):
                within[op.result] = constant(BOOL, not below)
            elif index and extent and extent == index.modulus:
                within[op.result] = constant(BOOL, below)
            elif index and extent and self._is_bound(index, extent):
                within[op.result] = constant(BOOL, below)
                by_limit[position, limit].append(op)
        for tests in by_limit.values():
            self._require_idle_outside(tests, within)
        return within

    def _is_bound(self, index: _Index, extent: _Extent) -> bool:
        dimensions, skipped = self.dimensions[index.axis], index.divisor.total()
        faster, slower = dimensions[:skipped], dimensions[skipped:]
        return not index.modulus and self._is_size_of(index.divisor, faster) and self._is_size_of(extent, slower)

    def _require_idle_outside(self, tests: list[Op], within: dict[Value, Value]) -> None:
        """Else the tensors may well differ in size, as when one is padded."""
        failed = {op.result: constant(BOOL, not is_number(within[op.result], True)) for op in tests}
        if not is_number(self.flow.assuming(within | failed).storing, False):
            why = "a thread that is outside this bound still stores"
            raise refusal(self.flow.kernel, why, tests[0].span, "in Block, all of a kernel's tensors have one shape")


def _spelled_remainder(value: Value) -> list[Value]:
    """`a` and `b` of `a - a / b * b`."""
    if difference := operands_of(value, ops.SUB):
        for quotient, by in either_way(difference[1], ops.MUL):
            if operands_of(quotient, ops.DIV) == [difference[0], by]:
                return [difference[0], by]
    return []


def _require_no_position(flow: Dataflow) -> None:
    """Reports where a position first becomes a condition or a float, or else where it is stored."""
    why, positional = "this value depends on the thread's index or the launch's size", set[Value]()
    for op in flow.body:
        if op.kind in ops.LAUNCH or not positional.isdisjoint(op.operands):
            positional.add(op.result)
            if op.result.type is BOOL:
                raise refusal(flow.kernel, "this test of the index is not the bounds guard", op.span, _BOUNDS)
            if isinstance(op.result.type, Scalar) and op.result.type.is_float:
                raise refusal(flow.kernel, why, op.span)
    for lane, value in flow.after.items():
        if value in positional:
            raise refusal(flow.kernel, why, flow.stores[lane])
