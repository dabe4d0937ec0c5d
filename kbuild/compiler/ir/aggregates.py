"""Work on every scalar of an aggregate, in code that stays small however long its arrays are."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial

from kbuild.compiler.ir import types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Value, constant, is_aggregate, zero
from kbuild.compiler.ir.types import INT, Array, Struct, Type

MAX_PARTS = 64  # past this many scalars, an aggregate stays in memory and is walked by a loop


@cache
def part_count(type: Type) -> int:
    if isinstance(type, types.Sequence):
        return type.length * part_count(type.element)
    return sum(part_count(field.type) for field in type.fields) if isinstance(type, Struct) else 1


def is_long_array(type: Type) -> bool:
    return isinstance(type, Array) and part_count(type) > MAX_PARTS


def mapped(builder: Builder, whole: Value, target: Type, convert: Callable[[Value, Type], Value]) -> Value:
    """A `target` made of `convert` of each member, which also gets the type that the member is to have."""
    if not is_long_array(target):
        return builder.make(target, list(map(convert, builder.members(whole), types.member_types(target))))
    result = builder.variable(target)
    with builder.counting(constant(INT, types.member_count(target)), "index") as index:
        member = convert(builder.extract(whole, index), types.member_type(target, 0))
        builder.store(builder.member(result, index), member)
    return builder.load(result)


def converted(builder: Builder, value: Value, target: Type) -> Value:
    """The value as a type of the same shape, with each scalar cast."""
    if value.type is target or not is_aggregate(target):
        return builder.cast(value, target)
    if value is zero(value.type):
        return zero(target)
    if isinstance(target, types.Tile):
        return builder.map(target, partial(builder.cast, type=target.element), value)
    return mapped(builder, value, target, lambda member, type: converted(builder, member, type))


def scalars_in(builder: Builder, value: Value) -> list[Value]:
    """The scalars in a value, row by row or field by field."""
    if not isinstance(value.type, types.Sequence | Struct):
        return [value]
    return [scalar for member in builder.members(value) for scalar in scalars_in(builder, member)]


def floats_in(builder: Builder, values: Iterable[Value]) -> Iterator[Value]:
    """The floats among their scalars. Parts that hold none are not taken apart."""
    for value in values:
        if types.has_floats(value.type):
            yield from floats_in(builder, builder.members(value)) if is_aggregate(value.type) else [value]
