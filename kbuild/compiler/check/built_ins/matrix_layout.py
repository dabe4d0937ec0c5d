"""Matrices in the memory that a pointer leads to, where Slang keeps them column by column unless told otherwise.

Variables keep theirs in rows, as slangc's do. So a pointer to a variable that holds a matrix has a type of its own.
"""

from __future__ import annotations

from functools import cache

from kbuild.compiler.check.context import Context
from kbuild.compiler.check.entities import Address, Entity, Place, Scattered, Unsized
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.aggregates import mapped
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Value, pointee
from kbuild.compiler.ir.types import Array, Field, Matrix, MatrixLayout, Pointer, Struct, Type
from kbuild.diagnostics import Span, error


def with_layout(cx: Context, type: Type, layout: MatrixLayout) -> Type:
    """The type with that mark on its matrix, if it is one, or an array of them or a pointer to one."""
    if isinstance(type, Matrix):
        marked = None if layout == cx.program.matrix_layout else layout
        return types.matrix(type.element.element, type.length, type.element.length, marked)
    if isinstance(type, Array):
        return types.array(with_layout(cx, type.element, layout), type.length)
    if isinstance(type, Unsized):
        return Unsized(with_layout(cx, type.element, layout))
    return types.pointer(with_layout(cx, type.pointee, layout)) if isinstance(type, Pointer) else type


def is_in_columns(type: Type, default: MatrixLayout) -> bool:
    """Whether it is a matrix whose order in memory is not that of its rows."""
    if not isinstance(type, Matrix) or 1 in (type.length, type.element.length):
        return False
    return (type.layout or default) == "column_major"


@cache
def _has_columns(type: Type, default: MatrixLayout) -> bool:
    return any(is_in_columns(part, default) for part in types.contained_types(type))


@cache
def _stored_type(type: Type, default: MatrixLayout) -> Type:
    """The type whose rows lie where this one's columns do."""
    if not _has_columns(type, default):
        return type
    if isinstance(type, Matrix):
        return types.matrix(type.element.element, type.element.length, type.length)
    if isinstance(type, Array):
        return types.array(_stored_type(type.element, default), type.length)
    assert isinstance(type, Struct)
    return Struct(f"stored_{type}", tuple(each._replace(type=_stored_type(each.type, default)) for each in type.fields))


class InVariable(Struct):
    """What a pointer to a variable points to, if the variable's one field would lie otherwise in other memory."""


@cache
def _in_variable(type: Type) -> InVariable:
    return InVariable(f"{type} in a variable", (Field("value", type),))


def target_of(pointer: Pointer) -> Type:
    """The type that a pointer points to, as the source spells it."""
    return pointer.pointee.fields[0].type if isinstance(pointer.pointee, InVariable) else pointer.pointee


def is_to_variable(source: Type | None, target: Type) -> bool:
    """Whether `source` is the pointer `target`, but to a variable."""
    return isinstance(source, Pointer) and source is not target and types.pointer(target_of(source)) is target


def _pointing_to(builder: Builder, pointer: Value, type: Type) -> Value:
    return builder.value(ops.BITCAST, pointer, attribute=types.pointer(type))


def dereference(cx: Context, pointer: Value) -> Place:
    type, default = pointee(pointer), cx.program.matrix_layout
    if isinstance(type, InVariable):
        return Address(_pointing_to(cx.builder, pointer, type.fields[0].type))
    return _place(_pointing_to(cx.builder, pointer, _stored_type(type, default)), type, default)


def address_of(cx: Context, entity: Entity, span: Span) -> Value:
    if isinstance(entity, _InColumns):
        return _pointing_to(cx.builder, entity.pointer, entity.type)
    if isinstance(entity, _Row):
        raise error("this row has no address, since its matrix lies in columns", span, "mark the matrix `row_major`")
    if not isinstance(entity, Address):
        raise error("this has no address", span, "only variables and their parts do")
    if _has_columns(entity.type, cx.program.matrix_layout):
        return _pointing_to(cx.builder, entity.pointer, _in_variable(entity.type))
    return entity.pointer


def referent(cx: Context, owner: Type, pointer: Value) -> Place:
    """What a `ref` accessor refers to: a part of its object if it can be, and otherwise memory behind a pointer."""
    return Address(pointer) if pointee(pointer) in types.contained_types(owner) else dereference(cx, pointer)


def reference(cx: Context, owner: Type, place: Place, span: Span) -> Value:
    """The pointer that a `ref` accessor returns, from which `referent` finds the place again."""
    pointer = place.pointer if isinstance(place, Address) else address_of(cx, place, span)
    if type(referent(cx, owner, pointer)) is not (Address if isinstance(place, Address) else _InColumns):
        raise error("kbuild cannot tell a `ref` accessor's caller how this lies in memory", span, "use `get` and `set`")
    return pointer


def _place(pointer: Value, type: Type, default: MatrixLayout) -> Place:
    return _InColumns(pointer, type, default) if _has_columns(type, default) else Address(pointer)


class _InColumns(Scattered):
    """A column-major matrix in memory, or something that holds one. `pointer` is to its stored type."""

    def __init__(self, pointer: Value, type: Type, default: MatrixLayout) -> None:
        self.pointer, self.type, self.default = pointer, type, default

    def load(self, builder: Builder) -> Value:
        return self._transposed(builder, builder.load(self.pointer), self.type, loads=True)

    def store(self, builder: Builder, value: Value) -> None:
        builder.store(self.pointer, self._transposed(builder, value, pointee(self.pointer), loads=False))

    def part(self, builder: Builder, index: Value | int) -> Place:
        type = types.member_type(self.type, index if isinstance(index, int) else 0)
        if isinstance(self.type, Matrix):
            return _Row(self.pointer, type, index)
        return _place(builder.member(self.pointer, index), type, self.default)

    def _transposed(self, builder: Builder, value: Value, target: Type, loads: bool) -> Value:
        if not _has_columns(target if loads else value.type, self.default):
            return value
        if not isinstance(target, Matrix):
            return mapped(builder, value, target, lambda member, type: self._transposed(builder, member, type, loads))
        lines = zip(*map(builder.members, builder.members(value)), strict=True)
        return builder.make(target, [builder.make(target.element, line) for line in lines])


class _Row(Scattered):
    def __init__(self, columns: Value, type: Type, row: Value | int) -> None:
        self.columns, self.type, self.row = columns, type, row

    def part(self, builder: Builder, index: Value | int) -> Place:
        return Address(builder.member(builder.member(self.columns, index), self.row))
