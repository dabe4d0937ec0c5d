"""A kernel as one straight run of scalar arithmetic, from what its elements held to what they hold in the end.

    %v = load %x[%i]                                    %c = lt %x, 0
    if (lt %v, 0) { store %y[%i], 0; return }    =>     %y = select %c, 0, %x
    store %y[%i], %v

Every access is taken to be at one index, which domain.py then proves.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kbuild.compiler.analysis.access import Access, TensorAccess
from kbuild.compiler.analysis.paths import name_at
from kbuild.compiler.analysis.slices import backward_slice, operands_in
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.control import is_loop
from kbuild.compiler.ir.nodes import FALSE, TRUE, Constant, Function, Op, Region, Value, is_aggregate
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import Scalar, Tensor, Type, Vector
from kbuild.compiler.passes.counted_loops import FindCountedLoops
from kbuild.compiler.passes.exits import remove_exits
from kbuild.compiler.passes.inline import Inliner
from kbuild.compiler.passes.tidy import tidied
from kbuild.compiler.passes.unroll import Unroll, mark_single_iterations
from kbuild.diagnostics import Span, UserError, error

_LOOP = "this loop cannot be unrolled: it is long, its length is not constant, or it can end early"
_OBSTACLES = {
    ops.FOR: _LOOP,
    ops.LOOP: _LOOP,
    ops.BARRIER: "a barrier makes threads wait for each other",
    ops.FENCE: "a memory barrier orders accesses between threads",
    ops.SHARED: "`groupshared` memory is shared between threads",
    ops.ATOMIC: "an atomic operation combines the work of several threads",
    ops.COMPARE_EXCHANGE: "an atomic operation combines the work of several threads",
    ops.VARIABLE: "this variable needs memory: it is large, or is changed and indexed at run time",
    ops.TENSOR_STRIDE: "a flat view has no strides to ask for",
    ops.TENSOR_RANK: "the number of dimensions is fixed, and cannot be asked for",
    ops.TEXT: "`__intrinsic_asm` is code for another target",
    ops.UNAVAILABLE: "this is code for another target",
    ops.PRINT: "it cannot print",
    ops.REQUIRE: "it cannot check the types in a dynamic call",
}
_POINTERS = "memory is reached here through a pointer, not by a tensor's subscripts"


def inexpressible(kernel: Function, why: str, span: Span | None, help: str | None = None) -> UserError:
    return error(f"Block cannot express `{kernel.name}`: {why}", span, help)


class Lane(NamedTuple):
    """A scalar in a tensor's element."""

    tensor: Value
    component: int | None  # of a vector


@dataclass
class Dataflow:
    kernel: Function
    body: list[Op] = field(default_factory=list)  # pure, with no regions
    tensors: dict[Value, TensorAccess] = field(default_factory=dict)
    scalars: dict[Value, str] = field(default_factory=dict)  # among the parameters, with their names
    before: dict[Lane, Value] = field(default_factory=dict)
    after: dict[Lane, Value] = field(default_factory=dict)
    elements: list[Op] = field(default_factory=list)  # the `tensor_element` of each access
    stores: dict[Lane, Span | None] = field(default_factory=dict)
    storing: Value = FALSE  # whether a thread stores anything

    def assuming(self, known: dict[Value, Value]) -> Dataflow:
        """With constants for some values, and without the ops that are then of no use."""
        copier = _Assuming(Function(self.kernel.name, Region()), {})
        copier.values.update(known)
        copier.rewrite_all(self.body)
        after = {lane: copier.get(value) for lane, value in self.after.items()}
        body = backward_slice(after.values(), copier.builder.region.ops)
        needed = {*after.values(), *operands_in(body)}
        before = {lane: value for lane, value in self.before.items() if value in needed}
        return replace(self, body=body, before=before, after=after, storing=copier.get(self.storing))


class _Assuming(Rewriter):
    def rewrite(self, op: Op) -> tuple[Value, ...]:
        return (self.values[op.result],) if op.result in self.values else super().rewrite(op)


def dataflow_of(kernel: Function, access: Access) -> Dataflow:
    """`kernel` has been simplified."""
    flat = tidied(Inliner(lambda callee, arguments: True).inline(kernel))
    if any(map(is_loop, flat.body.walk())):
        flat = _unrolled(FindCountedLoops(flat, {}).run())
    return _Flattener(flat, access).flatten()


def _unrolled(function: Function) -> Function:
    mark_single_iterations(function)
    return tidied(Unroll(tidied(remove_exits(function)), {}).run())


class _State(NamedTuple):
    stored: dict[Lane, Value]
    storing: Value


class _Flattener(Rewriter):
    """Copies both arms of each `if`, and chooses between what they gave. Aggregates are always `make`s."""

    def __init__(self, kernel: Function, access: Access) -> None:
        super().__init__(kernel, {})
        self.flow = Dataflow(kernel)
        self.accesses = {tensor.path: tensor for tensor in access.tensors}
        self.state = _State({}, FALSE)
        self.reached: Value = TRUE  # by a thread that has not returned
        self.returns: list[tuple[Value, _State]] = []

    def flatten(self) -> Dataflow:
        for index, parameter in enumerate(self.original.parameters):
            self.values[parameter] = self._parameter(parameter.type, (index,))
        self._copy(self.original.body)
        state = self.returns.pop()[1] if self.returns else self.state
        for condition, earlier in reversed(self.returns):
            state = self._merge(condition, earlier, state)
        return replace(self.flow, body=self.builder.region.ops, after=state.stored, storing=state.storing)

    def _parameter(self, type: Type, path: tuple[int, ...]) -> Value:
        if is_aggregate(type):
            members = enumerate(types.member_types(type))
            parts = [self._parameter(member, (*path, at)) for at, member in members]
            return self.builder.make(type, parts) if parts else Value(type)
        leaf = Value(type)
        if isinstance(type, Tensor):
            self.flow.tensors[leaf] = self.accesses[path]
        elif isinstance(type, Scalar):
            self.flow.scalars[leaf] = name_at(self.original, path)
        return leaf

    def _copy(self, region: Region) -> list[Value] | None:
        """What it yields; None if it returns."""
        for op in region.ops[:-1]:
            self.builder.span = op.span
            results = self._branch(op) if op.kind is ops.IF else self.rewrite(op)
            if results is None:
                return None
            self.values.update(zip(op.results, results, strict=True))
        end = region.ops[-1]
        if end.kind is ops.RETURN:
            self.returns.append((self.reached, self.state))
        return self.operands(end) if end.kind is ops.YIELD else None

    def _branch(self, op: Op) -> tuple[Value, ...] | None:
        builder, condition, state, reached = self.builder, self.get(op.operands[0]), self.state, self.reached
        ends = []
        for arm, taken in zip(op.regions, (condition, builder.not_(condition)), strict=True):
            self.state, self.reached = state._replace(stored=dict(state.stored)), builder.and_(reached, taken)
            if (yielded := self._copy(arm)) is not None:
                ends.append((self.state, yielded))
            builder.span = op.span
        if not ends:
            return None
        (first, ones), (last, others) = ends[0], ends[-1]
        self.state, self.reached = self._merge(condition, first, last), reached
        return tuple(self._select(condition, *pair) for pair in zip(ones, others, strict=True))

    def _merge(self, condition: Value, first: _State, second: _State) -> _State:
        stored = {
            lane: self._select(condition, self._held(lane, first), self._held(lane, second))
            for lane in first.stored | second.stored
        }
        return _State(stored, self._select(condition, first.storing, second.storing))

    def _select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        builder = self.builder
        if if_true is if_false or not is_aggregate(if_true.type):
            return builder.select(condition, if_true, if_false)
        pairs = zip(builder.members(if_true), builder.members(if_false), strict=True)
        return builder.make(if_true.type, [self._select(condition, *pair) for pair in pairs])

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        kind, operands = op.kind, self.operands(op)
        if kind in _OBSTACLES:
            raise inexpressible(self.original, _OBSTACLES[kind], op.span)
        if kind.cooperates:
            raise inexpressible(self.original, "a wave operation passes values between threads", op.span)
        if kind is ops.LOAD:
            held = [self._held(lane, self.state) for lane in self._lanes(operands[0], op.span)]
            return (self.builder.make(op.result.type, held) if is_aggregate(op.result.type) else held[0],)
        if kind is ops.STORE:
            self._store(operands[0], operands[1], op.span)
            return ()
        if kind is ops.SELECT:
            return (self._select(*operands),)
        if kind is ops.EXTRACT:
            return (self._extract(*operands),)
        if kind is ops.TENSOR_DATA or not kind.is_pure:
            raise inexpressible(self.original, _POINTERS, op.span)
        return super().rewrite(op)

    def _extract(self, aggregate: Value, index: Value) -> Value:
        if isinstance(index, Constant) and 0 <= index.number < types.member_count(aggregate.type):
            return self.builder.extract(aggregate, index)
        chosen, *others = self.builder.members(aggregate)
        for position, member in enumerate(others, 1):
            chosen = self._select(self.builder.eq(self.builder.cast(index, types.INT64), position), member, chosen)
        return chosen

    def _store(self, address: Value, value: Value, span: Span | None) -> None:
        parts = self.builder.members(value) if is_aggregate(value.type) else [value]
        for lane, part in zip(self._lanes(address, span), parts, strict=True):
            self.state.stored[lane] = part
            self.flow.stores[lane] = span
        self.state = self.state._replace(storing=TRUE)

    def _held(self, lane: Lane, state: _State) -> Value:
        if lane not in self.flow.before:
            element = self.flow.tensors[lane.tensor].element
            self.flow.before[lane] = Value(element.element if isinstance(element, Vector) else element)
        return state.stored.get(lane, self.flow.before[lane])

    def _lanes(self, address: Value, span: Span | None) -> list[Lane]:
        source = address.op
        if source and source.kind is ops.MEMBER:
            lanes, index = self._lanes(source.operands[0], span), source.operands[1]
            if not isinstance(index, Constant) or not 0 <= index.number < len(lanes):
                raise inexpressible(self.original, "this component of an element is chosen at run time", span)
            return [lanes[int(index.number)]]
        if source is None or source.kind is not ops.TENSOR_ELEMENT:
            raise inexpressible(self.original, _POINTERS, span)
        tensor = source.operands[0]
        if tensor not in self.flow.tensors:
            raise inexpressible(self.original, "this tensor is chosen at run time", span)
        self.flow.elements.append(source)
        element = self.flow.tensors[tensor].element
        return [Lane(tensor, at) for at in (range(element.length) if isinstance(element, Vector) else [None])]
