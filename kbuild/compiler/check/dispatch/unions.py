"""Tagged unions. A value is taken apart into leaves, and leaves of one type share slots with other types' leaves.

Slots are typed, so derivatives and the optimiser see through them. They are only ever appended, so code that uses
them is right whichever types come later. Tag 0 is a union that holds nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from kbuild.compiler.check.built_ins import differentials
from kbuild.compiler.check.context import Context
from kbuild.compiler.check.declarations import interfaces
from kbuild.compiler.check.dispatch import branches
from kbuild.compiler.check.entities import Existential, Silent
from kbuild.compiler.check.expressions import members
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.aggregates import converted
from kbuild.compiler.ir.calculus import derivative_type
from kbuild.compiler.ir.nodes import FALSE, Value, constant, is_aggregate, zero
from kbuild.compiler.ir.types import BOOL, UINT, Array, Derivative, Field, Pointer, Role, Struct, Tensor, Tile, Type
from kbuild.diagnostics import Span, error

MAX_VARIANTS = 256
FROM_DATA = "keep a number and plain data in memory, and make the value with `createDynamicObject`"
_LONGEST_SPLIT_ARRAY = 16


class _Leaf(NamedTuple):
    path: tuple[int, ...]
    type: Type
    fate: Derivative  # that of the first field on its path that carries none


def reject(type: Type, what: str, span: Span, help: str | None = None) -> None:
    """Refuses what needs a fixed layout."""
    held = list(types.contained_types(type))
    pointed_to = [inner for each in held if isinstance(each, Pointer) for inner in types.contained_types(each.pointee)]
    for each in held + pointed_to:
        if isinstance(each, Existential):
            raise error(
                f"{what} is not possible, since a value of the interface `{each}` has no fixed layout", span, help
            )


def _is_split(type: Type) -> bool:
    if isinstance(type, Struct):
        return not isinstance(type, Existential) and type.role in (Role.PLAIN, Role.ENUM, Role.OPTIONAL)
    is_long = isinstance(type, Array) and type.length > _LONGEST_SPLIT_ARRAY
    return is_aggregate(type) and not (is_long or isinstance(type, Tile))


def _leaves(type: Type, fate: Derivative = Derivative.CARRIED, path: tuple[int, ...] = ()) -> Iterator[_Leaf]:
    if not _is_split(type):
        yield _Leaf(path, type, fate)
        return
    for index, member in enumerate(types.member_types(type)):
        own = type.fields[index].derivative if isinstance(type, Struct) and fate is Derivative.CARRIED else fate
        yield from _leaves(member, own, (*path, index))


def _slots(cx: Context, union: Existential, variant: Type) -> list[int]:
    if variant in union.variants:
        return union.variants[variant]
    info = cx.program.structs.get(variant)
    if info and not info.complete:
        raise Silent
    if union in types.contained_types(variant):
        message = f"`{variant}` holds a value of the interface `{union}`, so it cannot be stored as one itself"
        raise error(message, cx.builder.span, "make that field's type a generic parameter, or hold an index instead")
    if len(union.variants) == MAX_VARIANTS:
        raise error(f"more than {MAX_VARIANTS} types are stored as `{union}`", cx.builder.span)
    fields, taken = list(union.fields), []
    free: dict[tuple[Type, Derivative], list[int]] = {}
    for index, field in reversed(list(enumerate(fields))[1:]):
        # Passes tell tensors apart by where they are held.
        if not any(isinstance(each, Tensor) for each in types.contained_types(field.type)):
            free.setdefault((field.type, field.derivative), []).append(index)
    for leaf in _leaves(variant):
        carries = union.is_differentiable and leaf.fate is Derivative.CARRIED and types.has_floats(leaf.type)
        # Narrow floats are widened, so that a union is its own derivative.
        kind = derivative_type(leaf.type), Derivative.CARRIED if carries else Derivative.LOST
        taken.append(free[kind].pop() if free.get(kind) else len(fields))
        if taken[-1] == len(fields):
            fields.append(Field(f"slot{len(fields)}", *kind))
    cx.builder.budget.spend(len(fields), cx.builder.span)
    union.fields, union.variants[variant] = tuple(fields), taken
    return taken


def _tag(cx: Context, union: Existential, variant: Type) -> Value:
    _slots(cx, union, variant)
    return constant(UINT, list(union.variants).index(variant) + 1)


def pack(cx: Context, value: Value, union: Existential) -> Value:
    if cx.checking_generic:
        return Value(union)
    if isinstance(value.type, Existential):
        return branches.call_made(cx, ("upcast",), [value], union, _define_upcast)
    builder = cx.builder
    packed = builder.variable(union, None, zero(union))
    builder.store(builder.member(packed, 0), _tag(cx, union, value.type))
    for leaf, slot in zip(_leaves(value.type), _slots(cx, union, value.type), strict=True):
        part, field = value, union.fields[slot]
        for index in leaf.path:
            part = builder.extract(part, index)
        if cx.differentiable and field.derivative is Derivative.LOST and types.has_floats(leaf.type):
            kind = ops.DETACH if leaf.fate is Derivative.DROPPED else ops.UNTRACKED
            culprit = value.type if union.is_differentiable else union
            part = builder.value(kind, part, attribute=culprit.name if kind is ops.UNTRACKED else None)
        builder.store(builder.member(packed, slot), converted(builder, part, field.type))
    return builder.load(packed)


def unpack(cx: Context, packed: Value, variant: Type) -> Value:
    """What a union holds, which must be of this type."""
    assert isinstance(packed.type, Existential)
    builder, slots = cx.builder, iter(_slots(cx, packed.type, variant))

    def assembled(type: Type) -> Value:
        if not _is_split(type):
            return converted(builder, builder.extract(packed, next(slots)), type)
        return builder.make(type, [assembled(member) for member in types.member_types(type)])

    return assembled(variant)


def _define_upcast(cx: Context, packed: Value) -> None:
    target = cx.builder.function.result
    assert isinstance(target, Existential)

    def arm(variant: Type) -> Value:
        fits = interfaces.conforms(cx, variant, target.bound)
        return pack(cx, unpack(cx, packed, variant), target) if fits else zero(target)

    branches.branch(cx, packed, arm)


def holds(cx: Context, packed: Value, type: Type) -> Value:
    """Whether what a union holds is of this type, or conforms to this interface."""

    def define(cx: Context, packed: Value) -> None:
        branches.branch(cx, packed, lambda variant: constant(BOOL, interfaces.is_a(cx, variant, type)))

    return branches.call_made(cx, ("holds", type), [packed], BOOL, define)


def narrowed(cx: Context, packed: Value, type: Type) -> Value:
    """What a union holds as a value of this type, or else zero."""
    if isinstance(type, Existential):
        return pack(cx, packed, type)

    def define(cx: Context, packed: Value) -> None:
        def arm(variant: Type) -> Value:
            if not interfaces.is_a(cx, variant, type):
                return zero(type)
            return members.loaded(cx, members.upcast(cx, unpack(cx, packed, variant), type))

        branches.branch(cx, packed, arm)

    return branches.call_made(cx, ("narrow",), [packed], type, define)


def fail_if(cx: Context, condition: Value, message: str) -> None:
    """Adds a check at run time that the types in a dynamic call agree."""
    if cx.program.options.checks_bounds:
        with cx.builder.when(condition):
            cx.builder.op(ops.REQUIRE, FALSE, attribute=message)


def _require_held(cx: Context, packed: Value, type: Type, subject: str) -> None:
    """Fails unless the union holds that type, or was never set and so stands for zero."""

    def is_other(variant: Type) -> Value:
        fits = interfaces.conforms(cx, variant, type.bound) if isinstance(type, Existential) else variant is type
        return constant(BOOL, not fits)

    def define(cx: Context, packed: Value) -> None:
        branches.branch(cx, packed, is_other)

    holds_other = branches.call_made(cx, ("holds_other", type), [packed], BOOL, define)
    fail_if(cx, holds_other, f"{subject} holds another type than the `{type}` that this dynamic call needs")


def reshaped(cx: Context, value: Value, type: Type, span: Span, subject: str | None = None) -> Value:
    """The value as a type that differs only in where it has unions, as `Optional<Lambert>` and `Optional<IBrdf>` do.

    `subject` names an argument, whose unions may hold other types than the wanted ones.
    """
    builder = cx.builder
    if value.type is type:
        return value
    if isinstance(value.type, Existential):
        if subject:
            _require_held(cx, value, type, subject)
        return narrowed(cx, value, type)
    if isinstance(type, Existential):
        return pack(cx, value, type)
    if not (is_aggregate(type) and is_aggregate(value.type)) or types.member_count(type) != len(builder.members(value)):
        raise error(f"`{value.type}` cannot stand for `{type}` in a call that is dispatched at run time", span)
    parts, targets = builder.members(value), types.member_types(type)
    if cx.is_instance(type, "DifferentialPair"):  # a derivative lies in the slots of its primal
        tangent = reshaped(cx, differentials.as_primal(cx, parts[1], parts[0].type, span), targets[0], span, subject)
        parts[1] = differentials.as_differential(cx, tangent, span)
    return builder.make(
        type, [reshaped(cx, part, target, span, subject) for part, target in zip(parts, targets, strict=True)]
    )
