"""Which of the user's threads each thread of the GPU runs. The kernel still sees the launch that the user asked for.

A variant takes one more parameter: the launch's extent along each axis, in threads if it is tiled, else in blocks.
A tiled one that asks for the size of the user's block or grid takes the block's after that.
One with teams takes the extent in threads, the user's block, and the address where a team's blocks meet.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from itertools import product

from kbuild.compiler.analysis.uniformity import Uniformity, Varies, axis, inputs_of
from kbuild.compiler.indices.launch import global_axis
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Function, Op, Region, Value, constant
from kbuild.compiler.ir.types import UINT, UINT64, VOID, WARP
from kbuild.compiler.optimise.cuda.coarsen import Jam, Lane, guards
from kbuild.compiler.optimise.cuda.gpu_ops import ACTING, helper
from kbuild.compiler.optimise.cuda.schedule import WARPS, Team, Tiling
from kbuild.compiler.optimise.cuda.teams import EXTENT, TEAM_BARRIER, USER_BLOCK_SIZE
from kbuild.compiler.optimise.row_loops import OVER_TEAM


def _with_extent(kernel: Function, *more: Value) -> tuple[Builder, list[Value]]:
    parameters = [Value(each.type, each.name) for each in kernel.parameters]
    extent = Value(types.vector(UINT, 3), "extent")
    builder = Builder(replace(kernel, body=Region(*parameters, extent, *more)))
    return builder, builder.members(extent)


@contextmanager
def _blocks(builder: Builder, counts: list[Value], persistent: bool) -> Iterator[list[Value]]:
    """Gives the block's place among `counts`. A persistent block takes many, and so keeps its sums longer."""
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


def tiled(kernel: Function, interior: tuple[Function, Uniformity] | None, tiling: Tiling, persistent: bool) -> Function:
    """A warp whose threads all pass the guards of `interior`, if there is one, runs that without them."""
    asks_for_sizes = any(op.kind in (ops.BLOCK_SIZE, ops.GRID_SIZE) for op in kernel.body.walk())
    block = [Value(types.vector(UINT, 3), "block_size")] if asks_for_sizes else []
    builder, extent = _with_extent(kernel, *block)
    counts = [builder.div(builder.add(extent[each], size - 1), size) for each, size in tiling.tile.items()]
    with _blocks(builder, counts, persistent) as place:
        warp = _Warp(kernel, builder, tiling, extent, place)
        if interior:
            warp.interior_or_edge(*interior)
        else:
            warp.one_by_one(constant(UINT, 0))
    builder.op(ops.RETURN)
    return builder.function


def _is_threshold(condition: Value) -> bool:
    """Whether it compares a global index with what no index changes, so that it holds between two lanes that pass."""
    op = condition.op
    if not op or op.kind not in ops.ORDERINGS:
        return False
    indices = [each for each in op.operands if global_axis(each) is not None]
    others = inputs_of(each for each in op.operands if each not in indices)
    return len(indices) == 1 and not any(each.op for each in others)


class _Tiled(Lane):
    """Finds the sizes of the user's launch in the variant's last two parameters."""

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op.kind is not ops.BLOCK_SIZE and op.kind is not ops.GRID_SIZE:
            return super().rewrite(op)
        extent, size = (self.builder.extract(each, op.attribute) for each in self.builder.function.parameters[-2:])
        return (size if op.kind is ops.BLOCK_SIZE else self.builder.div(extent, size),)


class _Warp:
    def __init__(
        self, kernel: Function, builder: Builder, tiling: Tiling, extent: list[Value], block: list[Value]
    ) -> None:
        self.kernel = kernel
        self.builder = builder
        self.tiling = tiling
        self.extent = extent
        self.lane, warp = (builder.value(ops.THREAD_INDEX, attribute=number) for number in (0, 1))
        # The first of the user's threads that it runs.
        self.corner = {each: builder.mul(at, size) for at, (each, size) in zip(block, tiling.tile.items(), strict=True)}
        spread = tiling.axes[:2][-1]
        self.corner[spread] = builder.add(self.corner[spread], builder.mul(warp, tiling.tile[spread] // WARPS))

    def _thread(
        self, kernel: Function, along: Value, across: Value | int, like: Lane | None = None
    ) -> tuple[Lane, Value]:
        """One of the user's, this far from the corner; and whether the launch has it."""
        builder, steps = self.builder, dict(zip(self.tiling.axes, (along, across), strict=False))
        index = {each: builder.add(start, steps.get(each, 0)) for each, start in self.corner.items()}
        exists = reduce(builder.and_, [builder.lt(index[each], self.extent[each]) for each in index])
        return _Tiled(kernel, builder, index, like), exists

    def one_by_one(self, number: Value) -> None:
        builder, width = self.builder, self.tiling.lanes[0]
        along = builder.add(builder.mul(builder.mod(number, width), WARP), self.lane)
        thread, exists = self._thread(self.kernel, along, builder.div(number, width))
        with builder.when(exists):
            thread.rewrite_all(self.kernel.body.ops[:-1])

    def interior_or_edge(self, kernel: Function, threads: Uniformity) -> None:
        builder, (width, height) = self.builder, self.tiling.lanes
        assumed, holds = guards(kernel.body, threads), []
        lanes: list[Lane] = []
        for across, along in product(range(height), range(width)):
            thread, exists = self._thread(kernel, builder.add(builder.mul(self.lane, width), along), across, *lanes[:1])
            lanes.append(thread)
            for guard, way in assumed.items():
                if 0 < along < width - 1 and _is_threshold(guard.operands[0]):
                    continue
                condition = thread.early(guard.operands[0])
                holds.append(condition if way else builder.not_(condition))
        inside = builder.value(ops.WHOLE_WARP, reduce(builder.and_, dict.fromkeys(holds), exists))
        apart = sum(axis(each) for each, count in zip(self.tiling.axes, self.tiling.lanes, strict=False) if count > 1)
        with builder.inside(Region()) as interior:
            Jam(lanes, threads, Varies(apart), assumed).ops(kernel.body.ops[:-1], {})
        with builder.inside(Region()) as edge:
            with builder.inside(Region(Value(UINT, "thread"))) as repeated:
                self.one_by_one(repeated.arguments[0])
            builder.for_(repeated, *(constant(UINT, each) for each in (0, len(lanes), 1)), hints=ops.Loop(unroll=1))
        builder.if_(inside, interior, edge)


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
    """With the user's own blocks, or narrower ones that stand for them."""
    builder, extent = _with_extent(kernel)
    if not persistent:
        own = {number: builder.value(ops.BLOCK_INDEX, attribute=number) for number in range(3)}
        _InBlock(kernel, builder, own).rewrite_all(kernel.body.ops)
        return builder.function
    with _blocks(builder, extent, persistent) as place:
        copier = _InBlock(kernel, builder, dict(enumerate(place)))
        copier.grid = extent
        copier.rewrite_all(kernel.body.ops[:-1])
        if any(op.kind is ops.SHARED for op in kernel.body.walk()):
            builder.op(ops.BARRIER)  # the next of the user's blocks uses the same memory
    builder.op(ops.RETURN)
    return builder.function


class _InTeam(Lane):
    """`index` has the row at 1. Its team's size and the lane's rank count all the blocks that it spans."""

    may_span_blocks: bool

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        builder, (extent, block, meetings) = self.builder, self.builder.function.parameters[-3:]
        if op.kind is EXTENT or op.kind is USER_BLOCK_SIZE:
            return (builder.extract(extent if op.kind is EXTENT else block, op.attribute),)
        if op.kind is TEAM_BARRIER:
            return helper(builder, ACTING, "team_barrier", (), VOID)
        if op.kind is OVER_TEAM:
            operands = [*self.operands(op), *[meetings] * self.may_span_blocks]
            return helper(builder, ACTING, "over_team", (op.attribute,), op.result.type, *operands)
        if op.kind in (ops.THREAD_INDEX, ops.BLOCK_SIZE) and self.may_span_blocks:
            size, rank = (builder.value(kind, attribute=0) for kind in (ops.BLOCK_SIZE, ops.THREAD_INDEX))
            if op.kind is ops.BLOCK_SIZE:
                return (builder.mul(size, builder.value(ops.GRID_SIZE, attribute=1)),)
            return (builder.add(builder.mul(size, builder.value(ops.BLOCK_INDEX, attribute=1)), rank),)
        return super().rewrite(op)


def by_teams(kernel: Function, team: Team, persistent: bool) -> Function:
    """A block has teams side by side along y. The blocks of one team lie along the grid's y."""
    builder, extent = _with_extent(kernel, Value(types.vector(UINT, 3), "block_size"), Value(UINT64, "meetings"))
    teams = builder.value(ops.BLOCK_SIZE, attribute=1)
    first = builder.mul(builder.value(ops.BLOCK_INDEX, attribute=0), teams)
    first, rows = builder.add(first, builder.value(ops.THREAD_INDEX, attribute=1)), reduce(builder.mul, extent)
    row = Value(UINT, "row") if persistent else first
    copier = _InTeam(kernel, builder, {1: row})
    copier.may_span_blocks = team.may_span_blocks
    with builder.inside(Region(*[row] * persistent)) as body:
        copier.rewrite_all(kernel.body.ops[:-1])
    if persistent:
        stride = builder.mul(builder.value(ops.GRID_SIZE, attribute=0), teams)
        builder.for_(body, first, rows, stride, hints=ops.Loop(unroll=1))
    else:
        builder.if_(builder.lt(row, rows), body)
    builder.op(ops.RETURN)
    return builder.function
