"""The products of `CoopVec` and `CoopMat`, and their methods that take subscripts or functions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

from kbuild.compiler.analysis.pointers import origin_of
from kbuild.compiler.check.built_ins import tensors
from kbuild.compiler.check.built_ins.built_in_types import MAX_TILE_SIDE, matrix_tile
from kbuild.compiler.check.context import Context
from kbuild.compiler.check.entities import NO_VALUE, Address, Argument, Intrinsic, Invocation, Place, argument, describe
from kbuild.compiler.check.expressions import calls, conversions, expressions, members
from kbuild.compiler.ir import ops, tiles, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.collectives import own_lane
from kbuild.compiler.ir.nodes import Constant, Value, constant, zero
from kbuild.compiler.ir.numbers import integer_range
from kbuild.compiler.ir.tiles import BLOCK, SQUARE, sheet_of, tile_of
from kbuild.compiler.ir.types import (
    FLOAT,
    HALF,
    INT,
    INT64,
    MAX_RANK,
    UINT,
    Array,
    Scalar,
    Sheet,
    Tensor,
    Tile,
    Type,
    Use,
)
from kbuild.diagnostics import error

_Base = Value | Place | Type
_ROW_LANES, _COLUMN_LANES = (1, 2), (4, 8, 16)  # the bits in which the lanes of a row differ, and of a column


def _element_of(view: Argument) -> Scalar:
    tensor = (
        types.member_type(view.type, 0)
        if view.type and types.has_role(view.type, types.Role.DIFF_TENSOR)
        else view.type
    )
    if not (isinstance(tensor, Tensor) and isinstance(tensor.element, Scalar)):
        help = (
            "give its leading subscripts as further arguments"
            if isinstance(view.entity, Place) and "[" in view.span.text
            else None
        )
        raise error(f"expected a tensor view of scalars, found {describe(view.entity)}", view.span, help)
    return tensor.element


def _subscripts(cx: Context, given: list[Argument], call: Invocation) -> list[Value]:
    return tensors.subscripts_of(cx, given, call.span) if given else []


def _corner(cx: Context, view: Argument, leading: list[Value], *last: int) -> Value:
    if len(leading) + len(last) > MAX_RANK:
        raise error(f"this would take more than the {MAX_RANK} dimensions that a tensor may have", view.span)
    kind = ops.TENSOR_ELEMENT if isinstance(view.type, Tensor) else ops.DIFF_ELEMENT
    return cx.builder.value(kind, expressions.loaded(cx, view), *leading, *(constant(UINT, each) for each in last))


def _numbers(call: Invocation, count: int, example: str) -> list[int]:
    numbers = [int(each.number) for each in call.generic_arguments if isinstance(each, Constant)]
    if len(numbers) != count or len(call.generic_arguments) != count:
        raise error(f"`{call.name}` needs its generic arguments", call.span, f"write `{call.name}<{example}>`")
    return numbers


# A thread's own vectors.


def _layer(has_bias: bool, cx: Context, call: Invocation) -> Value:
    builder, names = cx.builder, ["weights", "bias"] if has_bias else ["weights"]
    usage = f"write `{call.name}<T, M>(x, {', '.join(names)})`"
    match call.generic_arguments, call.arguments:
        case (Scalar() as element, Constant(number=length), *_), [x, *rest] if len(rest) >= len(names):
            views, given = rest[: len(names)], rest[len(names) :]
        case _:
            raise error(f"`{call.name}` needs the result's type and length, a vector and its tensors", call.span, usage)
    if given and given[0].type and tensors.method_names(given[0].type) and not has_bias:
        raise error(f"`{call.name}` takes no bias", given[0].span, "use `coopVecMatMulAdd`")
    leading = _subscripts(cx, given, call)
    if not 1 <= length <= MAX_TILE_SIDE:
        raise error(f"a `CoopVec` has 1 to {MAX_TILE_SIDE} elements, not {length}", call.span)
    if not isinstance(x.type, Tile) or x.type.sheet or not x.type.element.is_float or x.type.element.bits < HALF.bits:
        raise error(f"expected a `CoopVec` of half, BFloat16, float or double, found {describe(x.entity)}", x.span)
    stored, last = list(map(_element_of, views)), int(length) - 1
    weights = _corner(cx, views[0], leading, last, x.type.length - 1)
    total = tiles.layer(builder, weights, expressions.loaded(cx, x), last + 1)
    if not has_bias:
        return tiles.as_elements(builder, total, element)
    read = ops.TileOp(types.tile(stored[1], last + 1))
    bias = builder.value(ops.BIAS, _corner(cx, views[1], leading, last), attribute=read)
    return builder.lift(lambda one, other: builder.cast(builder.add(one, other), element), total, bias)


def _row(cx: Context, type: Tile, call: Invocation) -> list[Place]:
    if not call.arguments:
        raise error(f"`{call.name}` takes a tensor view, and all of a row's subscripts but the last", call.span)
    given, *leading = call.arguments
    _element_of(given)
    view, lasts = expressions.loaded(cx, given), [argument(constant(UINT, at), call.span) for at in range(type.length)]
    held = [argument(each, call.span) for each in _subscripts(cx, leading, call)]
    return [tensors.element(cx, view, [*held, last], call.span) for last in lasts]


def _load_row(cx: Context, base: _Base, call: Invocation) -> Value:
    builder, type = cx.builder, _type_of(base)
    return builder.make(type, [builder.cast(each.load(builder), type.element) for each in _row(cx, type, call)])


def _store_row(cx: Context, base: _Base, call: Invocation) -> Value:
    builder, value = cx.builder, _object(cx, base, call)
    for place, member in zip(_row(cx, tile_of(value), call), builder.members(value), strict=True):
        place.store(builder, builder.cast(member, place.type))
    return NO_VALUE


# A warp's matrices.


def multiply(cx: Context, call: Invocation) -> Value:
    builder, (element, saturates) = cx.builder, call.generic_arguments
    a, b, c = (expressions.loaded(cx, each) for each in call.arguments)
    assert isinstance(element, Scalar) and isinstance(saturates, Constant)
    if any(side % SQUARE for each in (a, b) for side in sheet_of(each.type)[:2]):
        raise error(f"the sides of a product's matrices must be multiples of {SQUARE}", builder.span)
    factors = [tile_of(each).element for each in (a, b)]
    if all(each.is_float for each in (*factors, element)):
        factor = types.promote(*(HALF if each.bits < HALF.bits else each for each in factors))
        a, b = (tiles.as_elements(builder, each, factor) for each in (a, b))
        total = tiles.multiply(builder, a, b, tiles.as_elements(builder, c, tiles.sum_type(factor)))
        return tiles.as_elements(builder, total, element)
    if not (all(each.is_integer and each.bits == 8 for each in factors) and element in (INT, UINT)):
        help = "it takes floats, or else 8-bit integers with a 32-bit result"
        raise error(f"`{factors[0]}` and `{factors[1]}` cannot be multiplied into `{element}`", builder.span, help)
    # Halves hold these exactly, and a float holds the sum of the longest row of their products.
    a, b = (tiles.as_elements(builder, each, HALF) for each in (a, b))
    products = tiles.multiply(builder, a, b, zero(types.with_scalar(c.type, FLOAT)))
    limits = integer_range(element)

    def added(product: Value, start: Value) -> Value:
        total = builder.add(builder.cast(product, INT64), builder.cast(start, INT64))
        return builder.cast(
            builder.arithmetic(ops.CLAMP, total, limits[0], limits[-1]) if saturates.number else total, element
        )

    return builder.lift(added, products, c)


def _window(cx: Context, type: Tile, call: Invocation) -> tuple[list[Value], Scalar, bool]:
    """The operands that say where a matrix lies, the type of the elements there, and whether they are transposed."""
    builder, sheet = cx.builder, sheet_of(type)
    (layout,) = _numbers(call, 1, "CoopMatMatrixLayout.RowMajor") if call.generic_arguments else [0]
    if len(call.arguments) < 2:
        raise error(f"`{call.name}` takes a tensor view and subscripts, or an array, an index and a stride", call.span)
    (memory, *given), is_transposed = call.arguments, bool(layout) != (sheet.use is Use.MatrixB)
    if not isinstance(memory.type, Array):
        element, (*leading, row) = _element_of(memory), _subscripts(cx, given, call)
        if not leading:
            raise error(f"`{call.name}` needs at least a row and a column", call.span)
        corner, place = _corner(cx, memory, leading[:-1], 0, 0), map(partial(_signed, builder), (leading[-1], row))
        return [corner, own_lane(builder), *place], element, is_transposed
    array = memory.entity.pointer if isinstance(memory.entity, Address) else None
    if not (array and origin_of(array) is ops.SHARED and isinstance(memory.type.element, Scalar)):
        raise error("expected a `groupshared` array of scalars, by its own name", memory.span)
    start, stride = (conversions.convert(cx, each, UINT) for each in call.exactly(3)[1:])
    lines, length = (sheet.columns, sheet.rows) if layout else (sheet.rows, sheet.columns)
    last = builder.add(builder.add(builder.mul(builder.cast(stride, INT64), lines - 1), length - 1), start)
    operands = [builder.member(array, start), own_lane(builder), stride, builder.member(array, last)]
    return operands, memory.type.element, is_transposed


def _signed(builder: Builder, subscript: Value) -> Value:
    """A tile may start before its tensor does, at what became a large `uint`."""
    return subscript if subscript.type is INT64 else builder.cast(subscript, INT)


def _load(cx: Context, base: _Base, call: Invocation) -> Value:
    type = _type_of(base)
    operands, element, is_transposed = _window(cx, type, call)
    read = ops.TileOp(types.with_scalar(type, element), is_transposed)
    return tiles.as_elements(cx.builder, cx.builder.value(ops.READ_TILE, *operands, attribute=read), type.element)


def _store(cx: Context, base: _Base, call: Invocation) -> Value:
    value = _object(cx, base, call)
    operands, element, is_transposed = _window(cx, tile_of(value), call)
    stored = tiles.as_elements(cx.builder, value, element)
    cx.builder.op(ops.WRITE_TILE, *operands, stored, attribute=ops.TileOp(types.VOID, is_transposed))
    return NO_VALUE


def _transpose(cx: Context, base: _Base, call: Invocation) -> Value:
    call.exactly(0)
    return tiles.rearranged(cx.builder, _object(cx, base, call), Use.MatrixB, transposes=True)


def _convert_use(cx: Context, base: _Base, call: Invocation) -> Value:
    call.exactly(0)
    (use,) = _numbers(call, 1, "CoopMatMatrixUse.MatrixA")
    if use not in range(len(Use)):
        raise error("expected a `CoopMatMatrixUse`", call.span)
    return tiles.rearranged(cx.builder, _object(cx, base, call), Use(use))


def _applied(cx: Context, function: Argument, result: Type, *values: Value) -> Value:
    found = calls.apply(cx, function.entity, [argument(each, function.span) for each in values], function.span)
    return conversions.convert(cx, expressions.held(cx, found, function.span), result)


def _map_element(cx: Context, base: _Base, call: Invocation) -> Value:
    builder, value, (function,) = cx.builder, _object(cx, base, call), call.exactly(1)
    sheet, lane, results = sheet_of(value.type), own_lane(builder), []
    for index, member in enumerate(builder.members(value)):
        row, column = tiles.place_of_element(builder, sheet.stored[1], lane, index)
        if sheet.use is Use.MatrixB:
            row, column = column, row
        results.append(_applied(cx, function, member.type, row, column, member))
    return builder.make(value.type, results)


def _swapped(builder: Builder, value: Value, distance: int) -> Value:
    lane = builder.arithmetic(ops.XOR, own_lane(builder), distance)
    return builder.value(ops.WAVE_READ, builder.value(ops.ACTIVE_MASK), value, lane)


def _spread(
    cx: Context, along_rows: bool, summarise: Callable[[list[Value]], Value], base: _Base, call: Invocation
) -> Value:
    """A matrix in which each row, or each column, has one value throughout, which comes from a lane's part of it."""
    builder = cx.builder
    value = tiles.rearranged(builder, _object(cx, base, call), Use.MatrixAccumulator)
    (length,), old = _numbers(call, 1, str(BLOCK)), sheet_of(value.type)
    new = old._replace(columns=length) if along_rows else old._replace(rows=length)
    type = matrix_tile(tile_of(value).element, new, call.span)

    def line(sheet: Sheet, index: int) -> int:
        row, column = divmod(index, 2 * sheet.columns // BLOCK)
        return row if along_rows else column

    lines: dict[int, list[Value]] = {}
    for index, member in enumerate(builder.members(value)):
        lines.setdefault(line(old, index), []).append(member)
    found = {number: summarise(each) for number, each in lines.items()}
    return builder.make(type, [found[line(new, index)] for index in range(type.length)])


def _reduce(along_rows: bool, cx: Context, base: _Base, call: Invocation) -> Value:
    combine = partial(_applied, cx, call.exactly(1)[0], _type_of(base).element)

    def total_of(line: list[Value]) -> Value:
        total = reduce(combine, line)
        for distance in _ROW_LANES if along_rows else _COLUMN_LANES:
            total = combine(total, _swapped(cx.builder, total, distance))
        return total

    return _spread(cx, along_rows, total_of, base, call)


def _broadcast(along_rows: bool, cx: Context, base: _Base, call: Invocation) -> Value:
    call.exactly(0)

    def first_of(line: list[Value]) -> Value:
        builder, first = cx.builder, line[0]
        for distance in _ROW_LANES if along_rows else _COLUMN_LANES:
            is_lower = builder.eq(builder.arithmetic(ops.AND, own_lane(builder), distance), 0)
            first = builder.select(is_lower, first, _swapped(builder, first, distance))
        return first

    return _spread(cx, along_rows, first_of, base, call)


def _type_of(base: _Base) -> Tile:
    type = base if isinstance(base, Type) else base.type
    assert isinstance(type, Tile)
    return type


def _object(cx: Context, base: _Base, call: Invocation) -> Value:
    if isinstance(base, Type):
        raise error(f"`{call.name}` is a method, so it needs an object", call.span)
    return members.loaded(cx, base)


_Method = Callable[[Context, _Base, Invocation], Value]
_OF_VECTORS: dict[str, _Method] = {"load": _load_row, "store": _store_row}
_OF_MATRICES: dict[str, _Method] = {
    "Load": _load,
    "Store": _store,
    "Transpose": _transpose,
    "convertUse": _convert_use,
    "MapElement": _map_element,
    "ReduceRow": partial(_reduce, True),
    "ReduceColumn": partial(_reduce, False),
    "BroadcastRow": partial(_broadcast, True),
    "BroadcastColumn": partial(_broadcast, False),
}
INTRINSICS = {"coopVecMatMul": partial(_layer, False), "coopVecMatMulAdd": partial(_layer, True)}


def method_names(type: Type) -> dict[str, _Method]:
    return {} if not isinstance(type, Tile) else _OF_MATRICES if type.sheet else _OF_VECTORS


def method(base: _Base, name: str) -> Intrinsic | None:
    apply = method_names(base if isinstance(base, Type) else base.type).get(name)
    return apply and Intrinsic(name, lambda cx, call: apply(cx, base, call))
