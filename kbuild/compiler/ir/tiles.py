"""Builds ops on tiles.

A warp's matrix is stored in blocks of 8 x 8, row by row. Each lane has two neighbours of each block, at row `lane / 4`
and column `lane % 4 * 2`, as the tensor cores want them.
"""

from __future__ import annotations

from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.aggregates import converted
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.collectives import own_lane
from kbuild.compiler.ir.nodes import Op, Value
from kbuild.compiler.ir.types import FLOAT, INT, Scalar, Sheet, Tile, Type, Use

BLOCK = 8
SQUARE = 16  # the side of what the tensor cores multiply


def tile_of(value: Value) -> Tile:
    assert isinstance(value.type, Tile), f"{value} is not a tile"
    return value.type


def sheet_of(type: Type) -> Sheet:
    assert isinstance(type, Tile) and type.sheet, f"{type} is not a warp's matrix"
    return type.sheet


def moved_by(access: Op) -> Tile:
    """The type of what a `read_tile` or a `write_tile` moves."""
    return tile_of(access.result if access.results else access.operands[-1])


def corner_of(access: Op) -> Op:
    corner = access.operands[0].op
    assert corner, "an access to a tile has its address made beside it"
    return corner


def sum_type(factor: Scalar) -> Scalar:
    """The type in which products of that one are summed."""
    return types.promote(factor, FLOAT if factor.is_float else INT)


def as_elements(builder: Builder, tile: Value, element: Scalar) -> Value:
    return converted(builder, tile, types.with_scalar(tile.type, element))


def place_of_element(builder: Builder, columns: int, lane: Value, index: Value | int) -> tuple[Value, Value]:
    """The row and column of one of a lane's elements, in a matrix that is stored with that many columns."""
    index = builder.cast(index, lane.type)
    block, across = builder.div(index, 2), columns // BLOCK
    row = builder.add(builder.mul(builder.div(block, across), BLOCK), builder.div(lane, 4))
    within = builder.add(builder.mul(builder.mod(lane, 4), 2), builder.mod(index, 2))
    return row, builder.add(builder.mul(builder.mod(block, across), BLOCK), within)


def layer(builder: Builder, corner: Value, x: Value, length: int, is_transposed: bool = False) -> Value:
    result = types.tile(sum_type(tile_of(x).element), length)
    return builder.value(ops.LAYER, corner, x, attribute=ops.TileOp(result, is_transposed))


def multiply(builder: Builder, a: Value, b: Value, c: Value) -> Value:
    return builder.value(ops.MULTIPLY, own_lane(builder), a, b, c, attribute=ops.TileOp(c.type))


def flip(builder: Builder, matrix: Value, result: Type) -> Value:
    return builder.value(ops.FLIP, own_lane(builder), matrix, attribute=ops.TileOp(result))


def rearranged(builder: Builder, matrix: Value, use: Use, transposes: bool = False) -> Value:
    """The matrix, or its transpose, for another use."""
    rows, columns, old = sheet_of(matrix.type)
    sheet = Sheet(columns, rows, use) if transposes else Sheet(rows, columns, use)
    result = types.tile(tile_of(matrix).element, sheet)
    if ((old is Use.MatrixB) != (use is Use.MatrixB)) != transposes:
        return flip(builder, matrix, result)
    return builder.map(result, lambda each: each, matrix)
