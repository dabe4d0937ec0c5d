"""Pieces from which passes build operations across threads."""

from __future__ import annotations

import math
from typing import NamedTuple

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import TRUE, OpKind, Value, constant
from kbuild.compiler.ir.numbers import integer_range
from kbuild.compiler.ir.types import UINT, WARP, Scalar, Type

ALL_LANES = constant(UINT, (1 << WARP) - 1)


class Place(NamedTuple):
    """Where a thread is among those that work together."""

    rank: Value
    threads: Value


def place_in_block(builder: Builder) -> Place:
    """Threads are counted x first."""
    rank: Value = constant(UINT, 0)
    count: Value = constant(UINT, 1)
    for axis in (2, 1, 0):
        size = builder.value(ops.BLOCK_SIZE, attribute=axis)
        rank = builder.add(builder.mul(rank, size), builder.value(ops.THREAD_INDEX, attribute=axis))
        count = builder.mul(count, size)
    return Place(rank, count)


def own_lane(builder: Builder) -> Value:
    return builder.mod(place_in_block(builder).rank, WARP)


def identity(combiner: OpKind, type: Type) -> Value:
    """The value that leaves any other as it is."""
    assert isinstance(type, Scalar)
    if combiner is ops.ADD or combiner is ops.MUL:
        return constant(type, combiner is ops.MUL)
    if type.is_float:
        return constant(type, math.inf if combiner is ops.MIN else -math.inf)
    return constant(type, integer_range(type)[-1 if combiner is ops.MIN else 0])


def is_active_mask(value: Value) -> bool:
    return value.made_by(ops.ACTIVE_MASK) is not None


def present_lanes(builder: Builder, mask: Value) -> Value:
    """Those of a wave op's mask that take part."""
    if is_active_mask(mask):
        return builder.value(ops.ACTIVE_MASK)
    return builder.value(ops.WAVE_BALLOT, mask, TRUE)


def highest_lane(builder: Builder, lanes: Value) -> Value:
    return builder.sub(builder.value(ops.BIT_LENGTH, lanes), 1)


class Scan(NamedTuple):
    total: Value
    below: Value
    above: Value


def scan_lanes(builder: Builder, mask: Value, value: Value, combiner: OpKind) -> Scan:
    """Combines a wave's values with `wave_read` alone, in the order of `kb::combine_lanes`."""
    lane, present = own_lane(builder), present_lanes(builder, mask)
    nothing = identity(combiner, value.type)
    total, below, above = value, nothing, nothing
    for width in (1, 2, 4, 8, 16):
        # Each lane of the neighbouring run holds that run's total, so any that is present will do.
        start = builder.arithmetic(ops.AND, builder.arithmetic(ops.XOR, lane, width), -width)
        neighbours = builder.value(ops.AND, present, builder.value(ops.SHL, constant(UINT, (1 << width) - 1), start))
        are_there = builder.ne(neighbours, 0)
        source = builder.select(are_there, highest_lane(builder, neighbours), lane)
        other = builder.select(are_there, builder.value(ops.WAVE_READ, mask, total, source), nothing)
        is_upper = builder.ne(builder.arithmetic(ops.AND, lane, width), 0)
        below = builder.select(is_upper, builder.value(combiner, other, below), below)
        above = builder.select(is_upper, above, builder.value(combiner, above, other))
        total = builder.value(combiner, total, other)
    return Scan(total, below, above)
