"""Runs a loop several iterations at a time, with all of their loads first, so that those are in flight together.

    for %j { %s += f(read %t, %j) }      ->      for each batch { %a = read (%j < %n) %t, %j;  %b = read ...
                                                                  if %j < %n { %s += f(%a) };  if ... }

Where one batch is the whole loop, the row stays in registers. Later loops then use the same loads, and the same results
of math functions, and their own loads start with the first loop's.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kbuild.compiler.analysis.effects import may_run_early
from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.analysis.pointers import base_of, origin_of, tensor_of
from kbuild.compiler.analysis.uniformity import Uniformity, Varies, inputs_of
from kbuild.compiler.indices.accesses import MEMORY_OPS
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import is_loop, max_trip_count
from kbuild.compiler.ir.nodes import FALSE, TRUE, Function, Op, Region, Value, constant, is_constant, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import UINT
from kbuild.compiler.optimise.cuda.layouts import Layouts
from kbuild.compiler.optimise.runs import LONGEST_RUN, RUN, counts_by_one, iterations_between, periodic_start, usual_ops
from kbuild.compiler.optimise.scalar_accesses import READ, WRITE, place_of
from kbuild.compiler.passes.device_ops import CHECK_INDEX
from kbuild.compiler.passes.exits import Exits
from kbuild.compiler.passes.tidy import tidy

_LOADS_IN_FLIGHT, _LOADS_OF_A_ROW, _SHORTEST_BATCH, _MAX_OPS = 48, 160, 4, 2000

_Branches = tuple[tuple[Value, bool], ...]  # the conditions around an op, and how each turns out there


class Batch(NamedTuple):
    """Marks a `for` whose iterations all run to their ends, and whose step times a batch's size does not wrap."""

    is_apart: bool = False  # no iteration reads what another of the thread's writes
    may_turn: bool = False  # they may run in any order


def in_batches(kernel: Function, threads: Uniformity, layouts: Layouts, size: int, kept: bool) -> Function:
    """If rows are `kept`, no marked loop has more than `size` iterations."""
    return tidy(_Batcher(kernel, threads, layouts, size, kept).run())


def with_loads_ahead(kernel: Function, threads: Uniformity, layouts: Layouts, in_runs: bool) -> Function:
    """Batches the short loops that load a thread's own elements and store as they go, as a scan does.

    Loops that go `in_runs` along a thread's own row get far more loads, since memory is slow to serve short pieces.
    """
    sizes, in_flight = {}, _LOADS_OF_A_ROW if in_runs else _LOADS_IN_FLIGHT
    for loop in filter(counts_by_one, kernel.body.walk()):
        body = usual_ops(loop)
        if any(is_loop(op) or op.kind.cooperates for op in body) or max_trip_count(loop) <= _LOADS_IN_FLIGHT:
            continue
        reads = [op for op in body if op.kind is READ and not layouts[op.attribute.tensor].use.written]
        moving = [op for op in reads if loop.regions[0].arguments[0] in inputs_of(op.operands)]
        own = [op for op in moving if threads.of(op.result) & Varies.THREAD]
        if in_runs:
            is_wanted = len(own) >= RUN and all(layouts[op.attribute.tensor].is_in_runs for op in own)
        else:
            is_wanted = bool(own) and any(op.kind.is_observable for op in body)
        if is_wanted:
            sizes[loop] = min(in_flight // len(reads), _MAX_OPS // len(body), LONGEST_RUN)
    sizes = {loop: size for loop, size in sizes.items() if size >= _SHORTEST_BATCH}
    if not sizes:
        return kernel
    for loop in sizes:
        loop.attribute = loop.attribute._replace(batch=Batch())
    return in_batches(kernel, threads, layouts, 1 << min(sizes.values()).bit_length() - 1, kept=False)


def is_marked(op: Op) -> bool:
    return op.kind is ops.FOR and op.attribute.batch is not None


@dataclass
class _Iteration:
    exists: Value
    values: dict[Value, Value]  # those that have been worked out ahead of it
    inside: set[Value]  # all that its loop's body makes
    checks: set[Op] = field(default_factory=set)  # that have run ahead of it


class _Batcher(Rewriter):
    def __init__(self, kernel: Function, threads: Uniformity, layouts: Layouts, size: int, kept: bool) -> None:
        super().__init__(kernel, {})
        self.threads, self.layouts, self.size, self.kept = threads, layouts, size, kept
        self.loaded: dict[tuple[object, ...], Value] = {}  # on the way here
        self.iteration = _Iteration(TRUE, {}, set())  # that is being copied
        self.following: Sequence[Op] = ()  # the ops after a marked loop, in its region
        self.steady: set[Op] = set()  # the loads from arrays that stay as they are for a whole batch
        self.periodic: set[Op] = set()  # the branches that run before their batches
        self.turns = False
        self.may_stop = OpSearch(lambda op: op.kind in (CHECK_INDEX, ops.RETURN))
        kinds = [{op.kind for op in loop.regions[0].walk()} for loop in filter(is_marked, kernel.body.walk())]
        self.math = Counter(kind for own in kinds for kind in own if kind.libm)

    def rewrite_region(self, old: Region) -> Region:
        outer = dict(self.loaded)
        new = super().rewrite_region(old)
        self.loaded = outer
        return new

    def rewrite_all(self, old_ops: Iterable[Op]) -> None:
        old_ops = list(old_ops)
        for position, op in enumerate(old_ops):
            self.following = old_ops[position + 1 :] if is_marked(op) else ()
            if not self.builder.terminated:
                super().rewrite_all([op])

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op in self.iteration.checks or (op.results and op.results[0] in self.iteration.values):
            return tuple(self.iteration.values[each] for each in op.results)
        if op.kind is ops.IF and self.get(op.operands[0]) is FALSE:
            self.rewrite_all(op.regions[1].ops[:-1] if op.regions[1].ops[-1].kind is ops.YIELD else op.regions[1].ops)
            return tuple(self.operands(op.regions[1].ops[-1]))
        if not is_marked(op):
            return super().rewrite(op)
        builder, (start, stop, step, *initial) = self.builder, self.operands(op)
        length = iterations_between(builder, start, stop)
        if self.kept:
            return self._batch(op, start, length, initial)
        span = builder.mul(builder.cast(step, UINT), self.size)
        count, outer = builder.ceildiv(length, span), dict(self.loaded)
        # Every second loop over a long row goes backwards, and so starts with what the caches still hold.
        is_turned = self.turns and op.attribute.batch.may_turn
        self.turns = not is_turned
        with builder.inside(Region(Value(UINT, "batch"), *(Value(each.type, each.name) for each in initial))) as body:
            number, *carried = body.arguments
            skipped = builder.mul(builder.sub(builder.sub(count, 1), number) if is_turned else number, span)
            first = builder.add(start, builder.cast(skipped, start.type))
            builder.op(ops.CONTINUE, *self._batch(op, first, builder.sub(length, skipped), carried))
        self.loaded, builder.span = outer, op.span
        return builder.for_(body, zero(UINT), count, constant(UINT, 1), *initial, hints=ops.Loop(unroll=1))

    def _batch(self, loop: Op, first: Value, left: Value, carried: Sequence[Value]) -> tuple[Value, ...]:
        builder, (old,), outer = self.builder, loop.regions, self.iteration
        iterations = self._iterations(loop, first, self.get(loop.operands[2]), left)
        done = self._run_periodic_start(loop, iterations[0], carried)
        self._run_ahead(loop, iterations, set() if loop.attribute.batch.is_apart else None)
        if self.kept and not self.may_stop(loop):
            self._start_later_loops()
        for op in (op for op in old.ops if self.kept and self.math[op.kind] > 1):
            for iteration in iterations:
                self._early(op.result, iteration)
        for iteration in iterations:
            self.iteration, loaded = iteration, dict(self.loaded)
            if iteration is not iterations[0]:
                iteration.values |= {op.operands[0]: FALSE for op in old.ops if op in self.periodic}
            self.values.update(zip(old.arguments, [iteration.values[old.arguments[0]], *carried], strict=True))
            with builder.inside(Region()) as run:
                self.rewrite_all(old.ops[done if iteration is iterations[0] else 0 : -1])
                builder.op(ops.YIELD, *self.operands(old.ops[-1]))
            with builder.inside(Region()) as skip:
                builder.op(ops.YIELD, *carried)
            carried, self.loaded = builder.if_(iteration.exists, run, skip), loaded
        self.iteration = outer
        return tuple(carried)

    def _run_periodic_start(self, loop: Op, first: _Iteration, carried: Sequence[Value]) -> int:
        """Runs the first iteration as far as a periodic branch, which may fill an array. Returns the number of ops."""
        (old,) = loop.regions
        count = old.ops.index(branch) + 1 if (branch := periodic_start(loop)) else 0
        self.values.update(zip(old.arguments, [first.values[old.arguments[0]], *carried], strict=True))
        self.rewrite_all(old.ops[:count])
        self.periodic.update(old.ops[:count][-1:])
        first.values |= {result: self.get(result) for op in old.ops[:count] for result in op.results}
        rest = [inner for op in old.ops[count:] for inner in (op, *(each for arm in op.regions for each in arm.walk()))]
        changed = {base_of(op.operands[0]) for op in rest if op.kind in MEMORY_OPS and op.kind is not ops.LOAD}
        loads = [op for op in old.ops[count:] if op.kind is ops.LOAD and origin_of(op.operands[0]) is ops.VARIABLE]
        self.steady.update(op for op in loads if count and base_of(op.operands[0]) not in changed)
        return count

    def _iterations(self, loop: Op, first: Value, step: Value, left: Value) -> list[_Iteration]:
        builder, (old,) = self.builder, loop.regions
        inside = {*old.arguments, *(result for op in old.walk() for result in op.results)}
        found = []
        for number in range(self.size):
            distance = builder.mul(builder.cast(step, UINT), number)
            counter = builder.add(first, builder.cast(distance, first.type))
            found.append(_Iteration(builder.lt(distance, left), {old.arguments[0]: counter}, inside))
        return found

    def _start_later_loops(self) -> None:
        outside = _Iteration(TRUE, {}, set())
        for op in self.following:
            if self.may_stop(op) or Exits().of(op):
                return
            bounds = [self._early(each, outside) for each in op.operands[:3]] if is_marked(op) else [None]
            if all(bounds):
                start, stop, step = filter(None, bounds)
                left = iterations_between(self.builder, start, stop)
                self._run_ahead(op, self._iterations(op, start, step, left), None)

    def _run_ahead(self, loop: Op, iterations: list[_Iteration], written: set[TensorPath] | None) -> None:
        """Each op goes through all iterations before the next, which may wait for it."""
        builder = self.builder
        for op, branches in self._candidates(loop.regions[0], (), written):
            if op.kind not in (READ, CHECK_INDEX) and op not in self.steady:
                return
            builder.span = op.span
            for iteration in iterations:
                needed = [self._early(each, iteration) for each in (*op.operands, *(each for each, _ in branches))]
                if not all(needed):
                    if op.kind is CHECK_INDEX:  # later loads may rely on it
                        return
                    break
                known, runs = list(filter(None, needed)), iteration.exists
                operands, conditions = known[: len(op.operands)], known[len(op.operands) :]
                for (_, way), condition in zip(branches, conditions, strict=True):
                    runs = builder.and_(runs, condition if way else builder.not_(condition))
                if op.kind is READ:
                    iteration.values[op.result] = self._read(op, operands, iteration.exists, runs)
                    continue
                with builder.inside(Region()) as run:
                    builder.op(ops.YIELD, *builder.op(op.kind, *operands, attribute=op.attribute))
                with builder.inside(Region()) as skip:
                    builder.op(ops.YIELD, *(zero(each.type) for each in op.results))
                iteration.values.update(zip(op.results, builder.if_(runs, run, skip), strict=True))
                iteration.checks.add(op)

    def _candidates(
        self, region: Region, branches: _Branches, written: set[TensorPath] | None
    ) -> Iterator[tuple[Op, _Branches]]:
        """The reads that may move, the checks, and the ops that nothing moves past.

        `written` has the tensors that the iteration has stored to so far; it is None if others may have.
        """
        for op in region.ops:
            if op in self.periodic:
                continue
            if op.kind is ops.IF:
                for arm, way in zip(op.regions, (True, False), strict=True):
                    yield from self._candidates(arm, (*branches, (op.operands[0], way)), written)
            elif op.kind is WRITE and written is not None:
                written.add(op.attribute.tensor)
            elif op.kind is READ:
                yield from [(op, branches)] if self._may_move(op, written) else []
            elif op.kind in MEMORY_OPS:
                yield from [(op, branches)] if op in self.steady or tensor_of(op.operands[0]) else []
            elif op.regions or op.kind is CHECK_INDEX:
                yield op, branches

    def _may_move(self, read: Op, written: set[TensorPath] | None) -> bool:
        layout = self.layouts[read.attribute.tensor]
        if self.kept and not self.threads.of(place_of(read).offset) & (Varies.BLOCK | Varies.Y | Varies.Z):
            return False  # all rows share it, so the cache has it, and registers are scarce
        is_unchanged = written is not None and layout.use.path not in written and not layout.aliases
        return is_unchanged or not layout.use.written

    def _read(self, op: Op, operands: list[Value], exists: Value, runs: Value) -> Value:
        enabled, *place = operands
        keys = [(op.attribute, *operands, condition) for condition in (exists, runs)]
        if known := next(filter(None, map(self.loaded.get, keys)), None):
            return known
        value = self.builder.value(READ, self.builder.and_(runs, enabled), *place, attribute=op.attribute)
        if not self.layouts[op.attribute.tensor].use.written:
            self.loaded[keys[1]] = value
        return value

    def _early(self, value: Value, iteration: _Iteration) -> Value | None:
        """What stands for it here, worked out now if need be; None if it cannot be known yet."""
        if is_constant(value) or value in iteration.values:
            return iteration.values.get(value, value)
        if value in self.values and value not in iteration.inside:
            return self.values[value]
        if not (value.op and may_run_early(value.op)):
            return None
        operands = []
        for operand in value.op.operands:
            if not (found := self._early(operand, iteration)):
                return None
            operands.append(found)
        iteration.values[value] = self.builder.value(value.op.kind, *operands, attribute=value.op.attribute)
        return iteration.values[value]
