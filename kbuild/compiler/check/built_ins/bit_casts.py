"""`reinterpret` and `bit_cast`, which take a value's bytes as another type.

They pack values as Slang does, which is not how they lie in memory: nothing is padded at its end, and a `bool` takes
four bytes.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

from kbuild.compiler.check.built_ins.built_in_types import storable
from kbuild.compiler.check.built_ins.matrix_layout import is_in_columns
from kbuild.compiler.check.context import Context
from kbuild.compiler.check.dispatch import unions
from kbuild.compiler.check.entities import Invocation
from kbuild.compiler.check.expressions import conversions, expressions
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.aggregates import scalars_in
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Value, constant, is_aggregate
from kbuild.compiler.ir.types import BOOL, UINT, Layout, Matrix, MatrixLayout, Tensor, Type
from kbuild.diagnostics import error

_UNSIGNED = {scalar.bits: scalar for scalar in types.SCALARS if scalar.kind == "uint"}


def bit_cast(cx: Context, call: Invocation) -> Value:
    """Checks `bit_cast`, which needs equal sizes, and takes every matrix row by row."""
    value, target = _operands(cx, call)
    given, wanted = _packing(value.type).size, _packing(target).size
    if given != wanted:
        raise error(f"`{value.type}` has {given} bytes and `{target}` has {wanted}", call.span, "use `reinterpret`")
    return _repacked(cx.builder, value, target, None)


def reinterpret(cx: Context, call: Invocation) -> Value:
    """Checks `reinterpret`, which pads with zeros or cuts, and takes each matrix in the order of its layout."""
    value, target = _operands(cx, call)
    return _repacked(cx.builder, value, target, cx.program.matrix_layout)


def bits_of(builder: Builder, scalar: Value) -> Value:
    if scalar.type is BOOL:
        return builder.cast(scalar, UINT)
    return builder.value(ops.BITCAST, scalar, attribute=_UNSIGNED[8 * types.layout(scalar.type).size])


def _operands(cx: Context, call: Invocation) -> tuple[Value, Type]:
    (given,) = call.exactly(1)
    if not call.generic_arguments:
        raise error(f"`{call.name}` needs the new type", call.span, f"write `{call.name}<T>(value)`")
    target, *stated = (storable(cx, each, call.span) for each in call.generic_arguments)
    value = conversions.convert(cx, given, stated[0]) if stated else expressions.loaded(cx, given)
    parts = [*types.contained_types(value.type), *types.contained_types(target)]
    if value.type is not target and any(isinstance(part, Tensor) for part in parts):
        raise error("a tensor cannot be reinterpreted", call.span, "cast its `data_ptr()`")
    for type in (value.type, target):
        unions.reject(type, f"`{call.name}`", call.span, unions.FROM_DATA)
    return value, target


@cache
def _packing(type: Type) -> Layout:
    if not is_aggregate(type):
        return types.layout(UINT if type is BOOL else type)
    end, alignment, offsets = 0, 1, []
    for member in map(_packing, types.member_types(type)):
        offsets.append(end + -end % member.alignment)
        end = offsets[-1] + member.size
        alignment = max(alignment, member.alignment)
    return Layout(end, alignment, tuple(offsets))


def _leaves(type: Type, start: int, default: MatrixLayout | None) -> Iterator[tuple[int, Type]]:
    """Each scalar or pointer in it, member by member, with its offset. With no `default`, matrices are in rows."""
    if default and isinstance(type, Matrix) and is_in_columns(type, default):
        scalar = type.element.element
        for row in range(type.length):
            for column in range(type.element.length):
                yield start + (column * type.length + row) * _packing(scalar).size, scalar
    elif is_aggregate(type):
        for member, offset in zip(types.member_types(type), _packing(type).offsets, strict=True):
            yield from _leaves(member, start + offset, default)
    else:
        yield start, type


def _repacked(builder: Builder, value: Value, target: Type, default: MatrixLayout | None) -> Value:
    if value.type is target:
        return value
    scalars = dict(zip(_leaves(value.type, 0, default), scalars_in(builder, value), strict=True))
    pieces = {offset: bits_of(builder, scalar) for (offset, _), scalar in scalars.items()}
    # A scalar that stays what it was keeps its derivative.
    rebuilt = iter([scalars.get(leaf) or _gather(builder, pieces, *leaf) for leaf in _leaves(target, 0, default)])

    def assemble(type: Type) -> Value:
        if not is_aggregate(type):
            return next(rebuilt)
        return builder.make(type, [assemble(member) for member in types.member_types(type)])

    return assemble(target)


def _gather(builder: Builder, pieces: dict[int, Value], start: int, type: Type) -> Value:
    size = _packing(type).size
    word = _UNSIGNED[8 * size]
    bits: Value = constant(word, 0)
    for offset in range(start - 7, start + size):
        piece = pieces.get(offset)
        if piece and offset + types.layout(piece.type).size > start:
            low = builder.value(ops.SHR, piece, constant(UINT, 8 * max(start - offset, 0)))
            placed = builder.value(ops.SHL, builder.cast(low, word), constant(UINT, 8 * max(offset - start, 0)))
            bits = builder.value(ops.OR, bits, placed)
    return builder.cast(bits, BOOL) if type is BOOL else builder.value(ops.BITCAST, bits, attribute=type)
