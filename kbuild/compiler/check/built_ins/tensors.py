"""The subscripts and methods of `TensorView` and `DiffTensorView`, which take any number of indices."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from kbuild.compiler.check.context import Context
from kbuild.compiler.check.entities import (
    NO_VALUE,
    Address,
    Argument,
    Intrinsic,
    Invocation,
    Place,
    Scattered,
    argument,
)
from kbuild.compiler.check.expressions import assignments, conversions, members
from kbuild.compiler.ir import ops, rules, types
from kbuild.compiler.ir.aggregates import scalars_in
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Constant, OpKind, Value
from kbuild.compiler.ir.types import INT64, MAX_RANK, UINT, Role, Sequence, Struct, Tensor, Type, Vector
from kbuild.diagnostics import Span, error

_Method = Callable[[Context, Value, Invocation], Value]


def _primal(cx: Context, view: Value) -> Value:
    return view if isinstance(view.type, Tensor) else cx.builder.extract(view, 0)


def subscripts_of(cx: Context, indices: list[Argument], span: Span) -> list[Value]:
    """The subscripts as `uint`, as in Slang, except that a 64-bit one stays whole."""
    found = []
    for given in indices:
        shape = given.type if isinstance(given.type, Vector) else UINT
        wide = given.type is not None and types.scalar_of(given.type) in (INT64, types.UINT64)
        index = conversions.convert(cx, given, types.with_scalar(shape, INT64 if wide else UINT))
        found += scalars_in(cx.builder, index)
    if not 1 <= len(found) <= MAX_RANK:
        raise error(f"a tensor takes 1 to {MAX_RANK} subscripts, not {len(found)}", span)
    return found


def element(cx: Context, view: Value, indices: list[Argument], span: Span, once: bool = False) -> Place:
    builder, subscripts = cx.builder, subscripts_of(cx, indices, span)
    if isinstance(view.type, Tensor):
        return Address(builder.value(ops.TENSOR_ELEMENT, view, *subscripts))
    primal = types.member_type(view.type, 0)
    assert isinstance(primal, Tensor)
    if isinstance(primal.element, Vector):
        return _Components(view, primal.element, subscripts, once)
    return _Scalar(view, primal.element, subscripts, once)


class _Scalar(Place):
    """A scalar in a `DiffTensorView`."""

    def __init__(self, view: Value, type: Type, subscripts: list[Value], once: bool) -> None:
        self.view, self.type, self.subscripts, self.once = view, type, subscripts, once

    def load(self, builder: Builder) -> Value:
        return builder.value(ops.DIFF_LOAD, self.view, *self.subscripts, attribute=self.once)

    def store(self, builder: Builder, value: Value) -> None:
        builder.op(ops.DIFF_STORE, self.view, value, *self.subscripts, attribute=self.once)

    def add(self, builder: Builder, value: Value) -> Value:
        return builder.value(ops.DIFF_ADD, self.view, value, *self.subscripts)


class _Components(Scattered):
    """A vector in a `DiffTensorView`. Threads may store different components of it."""

    type: Vector

    def __init__(self, view: Value, type: Vector, subscripts: list[Value], once: bool) -> None:
        self.view, self.type, self.subscripts, self.once = view, type, subscripts, once

    def add(self, builder: Builder, value: Value) -> Value:
        olds = [self.part(builder, index).add(builder, each) for index, each in enumerate(builder.members(value))]
        return builder.make(self.type, olds)

    def part(self, builder: Builder, index: Value | int) -> _Scalar:
        is_wide = isinstance(index, Value) and index.type in (INT64, types.UINT64)
        subscripts = [*self.subscripts, builder.cast(index, INT64 if is_wide else UINT)]
        return _Scalar(self.view, self.type.element, subscripts, self.once)


def _load(once: bool, cx: Context, view: Value, call: Invocation) -> Value:
    return element(cx, view, call.arguments, call.span, once).load(cx.builder)


def _store(once: bool, cx: Context, view: Value, call: Invocation) -> Value:
    place = element(cx, view, call.arguments[:-1], call.span, once)
    place.store(cx.builder, conversions.convert(cx, call.arguments[-1], place.type))
    return NO_VALUE


def _extent(kind: OpKind, cx: Context, view: Value, call: Invocation) -> Value:
    (given,) = call.exactly(1)
    dimension = conversions.convert(cx, given, UINT)
    if isinstance(dimension, Constant) and dimension.number >= MAX_RANK:
        raise error(f"a tensor's dimensions are 0 to {MAX_RANK - 1}", given.span)
    return cx.builder.cast(cx.builder.value(kind, _primal(cx, view), dimension), UINT)


def _query(kind: OpKind, cx: Context, view: Value, call: Invocation) -> Value:
    call.exactly(0)
    return cx.builder.value(kind, _primal(cx, view))


def _address(cx: Context, view: Value, call: Invocation) -> Value:
    return cx.builder.value(ops.TENSOR_ELEMENT, view, *subscripts_of(cx, call.arguments, call.span))


def update_atomically(builder: Builder, kind: OpKind, combiner: object, address: Value, operands: list[Value]) -> Value:
    """Adds an atomic update, and returns the old value. Each component of a vector is atomic on its own."""
    type = operands[0].type
    if not isinstance(type, Sequence):
        return builder.value(kind, address, *operands, attribute=combiner)
    components = enumerate(zip(*map(builder.members, operands), strict=True))
    olds = [update_atomically(builder, kind, combiner, builder.member(address, at), [*each]) for at, each in components]
    return builder.make(type, olds)


def _atomic(kind: OpKind, combiner: OpKind | None, cx: Context, view: Value, call: Invocation) -> Value:
    """Checks an atomic method, which takes (index, value, out old?); a comparison's expected value precedes `value`."""
    assert isinstance(view.type, Tensor)
    builder, type = cx.builder, view.type.element
    count = 3 if kind is ops.COMPARE_EXCHANGE else 2
    index, *given = call.arguments[:count] if len(call.arguments) == count + 1 else call.exactly(count)
    domain = rules.INTEGERS if combiner in (ops.AND, ops.OR, ops.XOR) else rules.NUMBERS
    if types.scalar_of(type) not in domain:
        raise error(f"`{call.name}` does not apply to `{view.type}`", call.span)
    address = builder.value(ops.TENSOR_ELEMENT, view, *subscripts_of(cx, [index], call.span))
    operands = [conversions.convert(cx, each, type) for each in given]
    return _with_old(cx, update_atomically(builder, kind, combiner, address, operands), call.arguments[count:])


def _with_old(cx: Context, old: Value, outs: list[Argument]) -> Value:
    for out in outs:
        place = assignments.writable(cx, out.entity, out.span)
        place.store(cx.builder, conversions.convert(cx, argument(old, out.span), place.type))
    return old


def is_differentiable_element(entity: object) -> bool:
    return isinstance(entity, _Scalar | _Components)


def scatter_add(cx: Context, place: object, value: Argument, *outs: Argument) -> Value:
    """`InterlockedAdd` on an element of a `DiffTensorView`."""
    assert isinstance(place, _Scalar | _Components)
    return _with_old(cx, place.add(cx.builder, conversions.convert(cx, value, place.type)), list(outs))


def _add(cx: Context, view: Value, call: Invocation) -> Value:
    index, *rest = call.arguments if len(call.arguments) == 3 else call.exactly(2)
    return scatter_add(cx, element(cx, view, [index], call.span), *rest)


_SHARED: dict[str, _Method] = {
    "load": partial(_load, False),
    "store": partial(_store, False),
    "size": partial(_extent, ops.TENSOR_SIZE),
    "stride": partial(_extent, ops.TENSOR_STRIDE),
    "dims": partial(_query, ops.TENSOR_RANK),
}
_PLAIN: dict[str, _Method] = _SHARED | {
    "data_ptr": partial(_query, ops.TENSOR_DATA),
    "data_ptr_at": _address,
    "InterlockedExchange": partial(_atomic, ops.ATOMIC, None),
    "InterlockedCompareExchange": partial(_atomic, ops.COMPARE_EXCHANGE, None),
}
_PLAIN |= {
    f"Interlocked{combiner.name.title()}": partial(_atomic, ops.ATOMIC, combiner)
    for combiner in (ops.ADD, ops.MIN, ops.MAX, ops.AND, ops.OR, ops.XOR)
}
_DIFFERENTIABLE: dict[str, _Method] = _SHARED | {"loadOnce": partial(_load, True), "storeOnce": partial(_store, True)}
_DIFFERENTIABLE["InterlockedAdd"] = _add


def method_names(type: Type) -> dict[str, _Method]:
    """The methods of a tensor view, by name; none for any other type."""
    if isinstance(type, Tensor):
        return _PLAIN
    return _DIFFERENTIABLE if isinstance(type, Struct) and type.role is Role.DIFF_TENSOR else {}


def method(this: Value | Place, name: str) -> Intrinsic | None:
    apply = method_names(this.type).get(name)
    return apply and Intrinsic(name, lambda cx, call: apply(cx, members.loaded(cx, this), call))
