"""Functions that Slang cannot express."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, reduce

from kbuild.compiler.check.built_ins import bit_casts, derivatives, escapes, matrix_layout, tensors, tiles
from kbuild.compiler.check.built_ins.built_in_types import COOPERATIVE_MATRIX, DERIVATIVE, Tuple, storable, tuple_of
from kbuild.compiler.check.context import Context
from kbuild.compiler.check.declarations import functions
from kbuild.compiler.check.dispatch import methods, unions
from kbuild.compiler.check.entities import (
    NO_VALUE,
    Address,
    Entity,
    Existential,
    Intrinsic,
    Invocation,
    Keyword,
    Overloads,
    Pack,
    argument,
    describe,
)
from kbuild.compiler.check.expressions import calls, conversions, expressions, overloads
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.aggregates import scalars_in
from kbuild.compiler.ir.nodes import FunctionKind, OpKind, Value, constant, is_aggregate, zero
from kbuild.compiler.ir.types import INT, INT64, UINT, Scalar, Type
from kbuild.diagnostics import error

_Apply = Callable[[Context, Invocation], Entity]


def _op_named(call: Invocation) -> tuple[OpKind, object]:
    """The op and the attribute that a string names, such as `"sin"`, `"wave_reduce.add"` or `"thread_index.0"`."""
    assert isinstance(call.arguments[0].entity, str)
    kind, _, attribute = call.arguments[0].entity.partition(".")
    named = getattr(ops, kind.upper())
    if attribute.isdigit():
        return named, int(attribute)
    return named, getattr(ops, attribute.upper(), attribute or None)


def _op(cx: Context, call: Invocation) -> Value:
    """The op, mapped over vectors and matrices."""
    kind, attribute = _op_named(call)

    def on_scalars(*operands: Value) -> Value:
        results = cx.builder.op(kind, *operands, attribute=attribute)
        return results[0] if results else NO_VALUE

    return cx.builder.lift(on_scalars, *(expressions.loaded(cx, each) for each in call.arguments[1:]))


def _fold(cx: Context, call: Invocation) -> Value:
    """The op between all the components, from the left."""
    scalars = scalars_in(cx.builder, expressions.loaded(cx, call.arguments[1]))
    return reduce(partial(cx.builder.value, _op_named(call)[0]), scalars)


def _atomic(cx: Context, call: Invocation) -> Value:
    kind, combiner = _op_named(call)
    place, *operands = call.arguments[1:]
    assert isinstance(place.entity, Address)
    root = place.entity.pointer.op
    while root and root.kind is ops.MEMBER:
        root = root.operands[0].op
    if root and root.kind in (ops.VARIABLE, ops.STATIC):
        raise error("an atomic operation needs `groupshared` memory or a tensor's element", cx.builder.span)
    values = [expressions.loaded(cx, each) for each in operands]
    return tensors.update_atomically(cx.builder, kind, combiner, place.entity.pointer, values)


def _word(cx: Context, call: Invocation) -> Value:
    """An integer's bits, zero-extended to 32 or 64."""
    bits = bit_casts.bits_of(cx.builder, expressions.loaded(cx, call.arguments[0]))
    assert isinstance(bits.type, Scalar)
    return cx.builder.cast(bits, types.promote(bits.type, UINT))


def _measure(measure: Callable[[Type], int], cx: Context, call: Invocation) -> Value:
    if call.generic_arguments and not call.arguments:
        type = storable(cx, call.generic_arguments[0], call.span)
    else:
        (given,) = call.exactly(1)
        if isinstance(given.entity, Pack):
            return constant(INT, len(given.entity.items))
        if given.entity == Keyword("nullptr"):
            given = argument(zero(types.pointer(UINT)), given.span)
        type = storable(cx, given.type or expressions.as_type(cx, given.entity, given.span), given.span)
    if measure is not _count:
        unions.reject(type, f"`{call.name}`", call.span)
    return constant(INT, measure(type))


def _count(type: Type) -> int:
    return types.member_count(type) if is_aggregate(type) and not isinstance(type, Existential) else 1


def _make_tuple(cx: Context, call: Invocation) -> Value:
    values = [expressions.loaded(cx, each) for each in call.arguments]
    for index, stated in enumerate(call.generic_arguments[: len(values)]):
        values[index] = conversions.convert(cx, call.arguments[index], storable(cx, stated, call.span))
    return _tuple(cx, values, call)


def _concat(cx: Context, call: Invocation) -> Value:
    if not all(isinstance(each.type, Tuple) for each in call.exactly(2)):
        raise error("`concat` takes two tuples", call.span)
    return _tuple(
        cx, [member for each in call.arguments for member in cx.builder.members(expressions.loaded(cx, each))], call
    )


def _tuple(cx: Context, values: list[Value], call: Invocation) -> Value:
    return cx.builder.make(storable(cx, tuple_of(*(value.type for value in values)), call.span), values)


def _address(cx: Context, call: Invocation) -> Value:
    (given,) = call.exactly(1)
    return matrix_layout.address_of(cx, given.entity, given.span)


def _static_assert(cx: Context, call: Invocation) -> Value:
    condition, message = call.exactly(2)
    if not cx.unreachable and not expressions.constant_of(cx, condition.entity, condition.span).number:
        raise error(f"static assertion failed: {message.entity}", call.span)
    return NO_VALUE


def _allocate(kind: OpKind, cx: Context, call: Invocation) -> Value:
    """A new tensor. It is always zeroed, so that a kernel that writes only part of it never shows stale memory."""
    (element,) = call.generic_arguments
    assert isinstance(element, Type)
    given = [expressions.loaded(cx, each) for each in call.arguments]
    operands = given if kind is ops.ALLOCATE_LIKE else [cx.builder.cast(size, INT64) for size in given]
    return cx.builder.value(kind, *operands, attribute=ops.Allocation(element, zeroed=True))


def _dispatch_kernel(cx: Context, call: Invocation) -> Intrinsic:
    kernel, *dimensions = call.exactly(3)
    callee = kernel.entity
    if not isinstance(callee, Overloads):
        raise error(f"expected a kernel, found {describe(callee)}", kernel.span)
    triples = [conversions.convert(cx, each, types.vector(UINT, 3)) for each in dimensions]

    def launch(cx: Context, call: Invocation) -> Value:
        match = overloads.resolve(cx, callee, call.arguments, call.span)
        if functions.kind_of(match.signature.declaration) is not FunctionKind.KERNEL:
            raise error(f"`{callee.name}` is not a kernel", kernel.span, "mark it `[CUDAKernel]`")
        signature = calls.specialised(cx, match.signature, call.arguments)
        function = functions.instantiate(cx, signature, call.span)
        with ExitStack() as unused:
            passed = calls.pass_arguments(cx, signature, None, call.arguments, call.span, unused)
        sizes = [cx.builder.cast(size, INT64) for triple in triples for size in cx.builder.members(triple)]
        cx.builder.op(ops.DISPATCH, *sizes, *passed, attribute=function)
        return NO_VALUE

    return Intrinsic(callee.name, launch)


def library_names() -> dict[str, Entity]:
    """The intrinsics that only the standard library sees, since they trust their arguments."""
    return {each.name: each for each in (DERIVATIVE, COOPERATIVE_MATRIX)} | _intrinsics(
        {
            "__op": _op,
            "__fold": _fold,
            "__atomic": _atomic,
            "__word": _word,
            "__multiply": tiles.multiply,
            "__allocate": partial(_allocate, ops.ALLOCATE),
            "__allocate_like": partial(_allocate, ops.ALLOCATE_LIKE),
        }
    )


def names() -> dict[str, Entity]:
    table: dict[str, _Apply] = {
        "__dispatch_kernel": _dispatch_kernel,
        "__requirePrelude": escapes.require_prelude,
        "__getAddress": _address,
        "printf": escapes.printf,
        "bit_cast": bit_casts.bit_cast,
        "reinterpret": bit_casts.reinterpret,
        **dict.fromkeys(["sizeof", "__sizeOf"], partial(_measure, lambda type: types.layout(type).size)),
        **dict.fromkeys(["alignof", "__alignOf"], partial(_measure, lambda type: types.layout(type).alignment)),
        "countof": partial(_measure, _count),
        "createDynamicObject": methods.create_dynamic_object,
        "makeTuple": _make_tuple,
        "concat": _concat,
        "static_assert": _static_assert,
        **derivatives.INTRINSICS,
        **tiles.INTRINSICS,
    }
    keywords: dict[str, Entity] = {name: Keyword(name) for name in ("none", "nullptr")}
    return keywords | _intrinsics(table)


def _intrinsics(table: dict[str, _Apply]) -> dict[str, Entity]:
    return {name: Intrinsic(name, apply) for name, apply in table.items()}
