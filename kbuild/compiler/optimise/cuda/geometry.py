"""Which of the user's threads each thread of the GPU runs. The kernel still sees the launch that the user asked for.

A variant takes one more parameter: the launch's extent along each axis, in threads if it is tiled, else in blocks.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from itertools import product
from typing import NamedTuple

from kbuild.compiler.analysis.threads import Threads, Varies, axis
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Function, Op, Region, Value, constant
from kbuild.compiler.ir.types import UINT
from kbuild.compiler.optimise.cuda.coarsen import Jam, Lane, guards
from kbuild.compiler.optimise.cuda.gpu_ops import WARP

WARPS = 4  # in a block of a tiled variant, whose shape is (WARP, WARPS)


class Tiling(NamedTuple):
    axes: tuple[int, ...]  # of the launch that the kernel uses; a warp lies along the first
    lanes: tuple[int, int]  # how many of the user's threads each thread runs, along the first two

    @property
    def tile(self) -> dict[int, int]:
        """How many of the user's threads a block runs, along each axis."""
        along, across = WARP * self.lanes[0], WARPS * self.lanes[1]
        return dict(zip(self.axes, (along, across, 1) if self.axes[1:] else (along * WARPS,), strict=False))


def _with_extent(kernel: Function) -> tuple[Builder, list[Value]]:
    parameters = [Value(each.type, each.name) for each in kernel.parameters]
    extent = Value(types.vector(UINT, 3), "extent")
    builder = Builder(replace(kernel, body=Region(*parameters, extent)))
    return builder, builder.members(extent)


@contextmanager
def _blocks(builder: Builder, counts: list[Value], persistent: bool) -> Iterator[list[Value]]:
    """Gives the block's place among `counts`. A persistent block takes many in turn, and so keeps its sums longer."""
    own = builder.value(ops.BLOCK_INDEX, attribute=0)
    flat = Value(UINT, "block") if persistent else own
    with builder.inside(Region(*[flat] * persistent)) as body:
        place, rest = [], flat
        for count in counts[:-1]:
            place.append(builder.mod(rest, count))
            rest = builder.div(rest, count)
        yield [*place, rest]
    if persistent:
        stride = builder.value(ops.GRID_SIZE, attribute=0)
        builder.for_(body, own, reduce(builder.mul, counts), stride, hints=ops.Loop(unroll=1))
    else:
        builder.splice(body)


def tiled(kernel: Function, tiling: Tiling, threads: Threads, persistent: bool) -> Function:
    builder, extent = _with_extent(kernel)
    lane, warp = (builder.value(ops.THREAD_INDEX, attribute=number) for number in (0, 1))
    along, *others = tiling.axes
    counts = [builder.div(builder.add(extent[each], size - 1), size) for each, size in tiling.tile.items()]
    with _blocks(builder, counts, persistent) as place:
        # The first of the user's threads that this warp runs.
        corner = {each: builder.mul(at, size) for at, (each, size) in zip(place, tiling.tile.items(), strict=True)}
        spread = others[0] if others else along
        corner[spread] = builder.add(corner[spread], builder.mul(warp, tiling.tile[spread] // WARPS))

        def copy(step_along: Value | int, step_across: Value | int, like: Lane | None = None) -> tuple[Lane, Value]:
            """For one of the user's threads; and whether the launch has it."""
            steps = dict(zip(tiling.axes, (step_along, step_across), strict=False))
            index = {each: builder.add(start, steps.get(each, 0)) for each, start in corner.items()}
            return Lane(kernel, builder, index, like), reduce(
                builder.and_, [builder.lt(index[each], extent[each]) for each in index]
            )

        assumed, holds = guards(kernel.body, threads), []
        lanes: list[Lane] = []
        for across, step in product(range(tiling.lanes[1]), range(tiling.lanes[0])):
            one, exists = copy(
                builder.add(builder.mul(lane, tiling.lanes[0]), step), across, lanes[0] if lanes else None
            )
            lanes.append(one)
            for guard, way in assumed.items():
                condition = one.early(guard.operands[0])
                holds.append(condition if way else builder.not_(condition))
        interior = builder.value(ops.WHOLE_WARP, reduce(builder.and_, dict.fromkeys(holds), exists))
        apart = reduce(
            Varies.__or__,
            [axis(each) for each, count in zip(tiling.axes, tiling.lanes, strict=False) if count > 1],
            Varies.NEVER,
        )
        with builder.inside(Region()) as fast:
            Jam(lanes, threads, apart, assumed).ops(kernel.body.ops[:-1], {})
        turn = Value(UINT, "turn")
        with builder.inside(Region()) as edge:
            with builder.inside(Region(turn)) as one_by_one:
                place_in_row = builder.add(builder.mul(builder.mod(turn, tiling.lanes[0]), WARP), lane)
                one, exists = copy(place_in_row, builder.div(turn, tiling.lanes[0]))
                with builder.when(exists):
                    one.rewrite_all(kernel.body.ops[:-1])
            builder.for_(one_by_one, *(constant(UINT, each) for each in (0, len(lanes), 1)), hints=ops.Loop(unroll=1))
        builder.if_(interior, fast, edge)
    builder.op(ops.RETURN)
    return builder.function


class _InBlock(Lane):
    """`index` is the block's."""

    grid: list[Value] | None = None

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        builder = self.builder
        if op.kind is ops.GLOBAL_INDEX:
            size, thread = (builder.value(kind, attribute=op.attribute) for kind in (ops.BLOCK_SIZE, ops.THREAD_INDEX))
            return (builder.add(builder.mul(self.index[op.attribute], size), thread),)
        if op.kind is ops.BLOCK_INDEX:
            return (self.index[op.attribute],)
        return (self.grid[op.attribute],) if op.kind is ops.GRID_SIZE and self.grid else super().rewrite(op)


def in_blocks(kernel: Function, persistent: bool) -> Function:
    """With the user's own blocks."""
    builder, extent = _with_extent(kernel)
    if not persistent:
        own = {number: builder.value(ops.BLOCK_INDEX, attribute=number) for number in range(3)}
        _InBlock(kernel, builder, own).rewrite_all(kernel.body.ops)
        return builder.function
    with _blocks(builder, extent, persistent) as place:
        copier = _InBlock(kernel, builder, dict(enumerate(place)))
        copier.grid = extent
        copier.rewrite_all(kernel.body.ops[:-1])
    builder.op(ops.RETURN)
    return builder.function
