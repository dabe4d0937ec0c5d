"""Fetches a loop's tiles into shared memory an iteration ahead, and once for the block if all its warps read the same.

for %k { %a = read_tile %x, %k }      ->      fetch %x, first;  for %k { wait;  fetch %x, next;  %a = fetched }
"""

from __future__ import annotations

from typing import NamedTuple

from kbuild.compiler.analysis.paths import tensor_path
from kbuild.compiler.analysis.uniformity import Uniformity, Varies, inputs_of
from kbuild.compiler.indices.loops import count_of, range_of
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.collectives import place_in_block
from kbuild.compiler.ir.control import is_loop, loop_exits
from kbuild.compiler.ir.nodes import Function, Op, Value, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.tiles import SQUARE, corner_of, moved_by, sheet_of
from kbuild.compiler.ir.types import UINT, VOID, WARP
from kbuild.compiler.optimise.cuda.gpu_ops import ACTING, helper
from kbuild.compiler.optimise.cuda.matrices import is_second, matrix_of
from kbuild.compiler.optimise.form import Form
from kbuild.compiler.optimise.runs import iterations_between, runs_iterations_whole
from kbuild.compiler.passes.device_ops import CHECK_INDEX
from kbuild.compiler.passes.tidy import tidy

_PADDING = 16  # bytes after each row, as in `kb::staged_pitch`


class Pipelined(NamedTuple):
    kernel: Function
    shared_bytes: int
    warp_bytes: int  # more for each of the block's warps


def reads_to_pipeline(form: Form) -> dict[Op, list[Op]]:
    """By their loops, which all of a block's threads run together."""
    sites, found = form.facts.sites, dict[Op, list[Op]]()
    threads = _among_threads(form.kernel)
    unchanged = {use.path for use in form.uses.values() if not use.written}
    for read in (op for op in sites if op.kind is ops.READ_TILE and corner_of(op).kind is ops.TENSOR_ELEMENT):
        loop = next(reversed(sites[read].around), None)
        counted = range_of(loop) if loop and is_loop(loop) else None
        if not (loop and counted and _runs_whole(loop)) or threads.reached(read) & Varies.THREAD:
            continue
        (body,), is_checked = loop.regions, any(op.kind is CHECK_INDEX for op in loop.regions[0].walk())
        inside = {*body.arguments, *(result for op in body.walk() for result in op.results)} - {counted.counter}
        place = inputs_of([read.operands[0], *read.operands[2:]])
        is_known = all(each not in inside or (each.op and each.op.kind in ops.LAUNCH_INDICES) for each in place)
        is_safe = not is_checked and tensor_path(form.kernel, corner_of(read).operands[0]) in unchanged
        if is_known and is_safe and not any(side % SQUARE for side in sheet_of(read.result.type).stored):
            found.setdefault(loop, []).append(read)
    return {loop: reads for loop, reads in found.items() if found.keys().isdisjoint(loop.regions[0].walk())}


def _runs_whole(loop: Op) -> bool:
    """Whether it ends only by the test of its counter, and does nothing before that."""
    if not (count := count_of(loop)):
        return runs_iterations_whole(loop)
    (body,) = loop.regions
    ends = [op for op in body.walk() if op.kind is ops.RETURN] + list(loop_exits(body))
    return (
        len(ends) == 2 and all(op.kind.is_pure for op in body.ops[: body.ops.index(count.test)]) and not count.subtracts
    )


def _among_threads(kernel: Function) -> Uniformity:
    return Uniformity(kernel, lambda op: op.kind is ops.LOAD)


def pipelined(form: Form) -> Pipelined:
    pipeliner = _Pipeliner(form.kernel, reads_to_pipeline(form))
    return Pipelined(tidy(pipeliner.run()), pipeliner.sizes[True], pipeliner.sizes[False])


def _first_work(loop: Op) -> Op:
    body, count = loop.regions[0].ops, count_of(loop)
    return body[body.index(count.test) + 1 if count else 0]


def _shape_in_memory(read: Op) -> tuple[int, int]:
    rows, columns = sheet_of(read.result.type).stored
    return (columns, rows) if read.attribute.is_transposed else (rows, columns)


def _bytes_of(read: Op) -> int:
    rows, columns = _shape_in_memory(read)
    return rows * (columns * types.layout(moved_by(read).element).size + _PADDING)


class _Pipeliner(Rewriter):
    def __init__(self, kernel: Function, reads: dict[Op, list[Op]]) -> None:
        super().__init__(kernel, {})
        self.reads, threads = reads, _among_threads(kernel)
        self.is_shared = {
            read: not threads.of(read.operands[0], *read.operands[2:]) & Varies.THREAD
            for each in reads.values()
            for read in each
        }
        self.offsets: dict[Op, int] = {}  # of the first of each tile's two buffers
        self.sizes = {True: 0, False: 0}  # for the block, and for each warp; one loop's memory serves the next
        for each in reads.values():
            used = {True: 0, False: 0}
            for read in each:
                self.offsets[read] = used[self.is_shared[read]]
                used[self.is_shared[read]] += 2 * _bytes_of(read)
            self.sizes = {kind: max(size, used[kind]) for kind, size in self.sizes.items()}
        self.turn = self.builder.variable(UINT, "turn", zero(UINT))  # which buffers the present iteration reads
        self.starts = {_first_work(loop): loop for loop in reads}

    def _buffer(self, read: Op, turn: Value) -> Value:
        builder = self.builder
        offset = builder.add(builder.mul(turn, _bytes_of(read)), self.offsets[read])
        warp = builder.div(place_in_block(builder).rank, WARP)
        own = builder.add(builder.mul(warp, self.sizes[False]), self.sizes[True])
        return offset if self.is_shared[read] else builder.add(own, offset)

    def _fetch(self, loop: Op, is_first: bool) -> None:
        """Starts on the tiles of the first iteration or the next, if there will be one."""
        builder, counted, count = self.builder, range_of(loop), count_of(loop)
        assert counted
        start, stop, step = (self.recompute(each, {}) for each in (counted.start, counted.stop, counted.step))
        present = self.get(counted.counter)
        counter = builder.cast(start if is_first else builder.add(present, step), present.type)
        if count or is_first:
            will_run = builder.arithmetic(count.relation if count else ops.LT, builder.cast(counter, stop.type), stop)
        else:
            will_run = builder.lt(builder.cast(step, UINT), iterations_between(builder, present, stop))
        other, known = builder.arithmetic(ops.XOR, builder.load(self.turn), 1), {counted.counter: counter}
        with builder.when(will_run):
            for read in self.reads[loop]:
                corner = corner_of(read)
                matrix = matrix_of(builder, corner, [self.recompute(each, known) for each in corner.operands])
                place = [self.recompute(each, known) for each in read.operands[2:]]
                arguments = *_shape_in_memory(read), self.is_shared[read]
                helper(builder, ACTING, "fetch_tile", arguments, VOID, self._buffer(read, other), matrix, *place)

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        builder = self.builder
        if loop := self.starts.get(op):
            helper(builder, ACTING, "await_tiles", (), VOID)
            builder.store(self.turn, builder.arithmetic(ops.XOR, builder.load(self.turn), 1))
            self._fetch(loop, is_first=False)
        if op in self.offsets:
            arguments = (
                moved_by(op).element,
                *sheet_of(op.result.type).stored,
                op.attribute.is_transposed,
                is_second(op),
            )
            buffer = self._buffer(op, builder.load(self.turn))
            return helper(builder, ACTING, "fetched_tile", arguments, op.result.type, buffer)
        if op in self.reads:
            builder.op(ops.BARRIER)  # an earlier loop may have had this memory
            self._fetch(op, is_first=True)
        return super().rewrite(op)
