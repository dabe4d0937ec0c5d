"""Moves all of a thread's adds to a row of a gradient into one last loop, where each element's can become one store.

    for %j { add g[%j], a(%j);  %s += b(%j) }            for %j { %s += b(%j) }
    add g[%k], %c                                 ->
    for %j { add g[%j], d(%j, %s) }                      for %j { add g[%j], a(%j) + d(%j, %s) + (%j == %k ? %c : 0) }

The terms are worked out again there, from tensors that the kernel does not change. The loop also leaves any branch on
data, so that a row which gets no terms is still stored.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kbuild.compiler.analysis.uniformity import Uniformity, Varies, inputs_of
from kbuild.compiler.indices.accesses import Access, TensorUse, Uses
from kbuild.compiler.indices.affine import materialise
from kbuild.compiler.indices.dependence import Dependence
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.launch import extent_of, launch_index
from kbuild.compiler.indices.loops import LoopRange, range_of
from kbuild.compiler.indices.terms import FALSE, ONE, Term, all_of, part_of
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import exits_by, loop_exits
from kbuild.compiler.ir.nodes import Function, Op, Region, Value, constant, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import BOOL, UINT, Scalar
from kbuild.compiler.passes.exits import Exits
from kbuild.compiler.passes.primal import is_present
from kbuild.compiler.passes.tidy import tidy

_MAX_STRAYS = 4
_OWN_THREAD = (ops.THREAD_INDEX, 0)


class _Row(NamedTuple):
    """One gradient's adds, which lie in the ops from `first` to `last` of one region."""

    loops: list[LoopRange]  # that count alike
    adds: list[Access]  # in those
    strays: list[Access]  # to single elements of the row
    first: Op
    last: Op
    condition: Term


def with_late_adds(
    facts: Facts, uses: Uses, gradients: Iterable[TensorUse], reads: Collection[Op]
) -> tuple[Function, Term] | None:
    """The kernel, and the condition under which it is right. None if nothing moves. `reads` are made plain loads."""
    repeatable = {*reads, *(access.op for use in uses.values() if not use.written for access in use.accesses)}
    finder = _Finder(facts, repeatable)
    rows = [row for use in gradients if (row := finder.row_of(use))]
    if not rows:
        return None
    return tidy(_Mover(facts, rows, repeatable, reads).run()), all_of(row.condition for row in rows)


def _counting(facts: Facts, loop: LoopRange) -> object:
    """Equal for loops whose counters take the same values."""
    bounds = (facts.terms.of(each) or facts.affines.of(each) for each in (loop.start, loop.stop, loop.step))
    return loop.op.kind, loop.counter.type, loop.stop.type, loop.slack, *bounds


class _Finder:
    def __init__(self, facts: Facts, repeatable: set[Op]) -> None:
        self.facts, self.sites, self.repeatable, self.exits = facts, facts.sites, repeatable, Exits()

    def row_of(self, use: TensorUse) -> _Row | None:
        facts, sites = self.facts, self.sites
        nesting = max(len(sites[each.op].loops) for each in use.accesses)
        adds = [each for each in use.accesses if len(sites[each.op].loops) == nesting]
        strays = [each for each in use.accesses if each not in adds]
        holders = list(dict.fromkeys(loop for each in adds for loop in sites[each.op].loops[-1:]))
        loops = [loop for loop in map(range_of, holders) if loop and self._can_repeat(loop, adds)]
        if not loops or len(loops) < len(holders) or len({_counting(facts, each) for each in loops}) > 1:
            return None
        outer = sites[loops[0].op].loops
        siblings = [*holders, *(each.op for each in strays)]
        if any(sites[op].loops != outer for op in siblings) or len(strays) > _MAX_STRAYS:
            return None
        own = [each for each in adds if loops[0].op in sites[each.op].around]
        if not Dependence(facts, own).tells_threads_apart or (depth := self._depth(loops[0], own, use)) is None:
            return None
        statements = sites[loops[0].op].regions[depth].ops
        first, last = (sites[use.accesses[at].op].chain[depth] for at in (0, -1))
        if first is loops[0].op is last:
            return None
        condition = all_of(self._reaches(loops[0], own[0], stray, last) for stray in strays)
        leaves = self.exits.of_all(statements[statements.index(first) : statements.index(last) + 1])
        return None if leaves or condition == FALSE else _Row(loops, adds, strays, first, last, condition)

    def _can_repeat(self, loop: LoopRange, adds: list[Access]) -> bool:
        """Whether the adds in it need nothing but its counter, what comes before it, and repeatable loads."""
        (body,) = loop.op.regions
        breaks = exits_by(loop.op, ops.BREAK)
        if not loop.ascends or len(breaks) > (loop.op.kind is ops.LOOP) or self.exits.of(loop.op):
            return False
        if [end for end in loop_exits(body) if end not in breaks] != body.ops[-1:]:
            return False
        lost, moving = set(body.arguments) - {loop.counter}, {each.op for each in adds}

        def survey(region: Region, is_lost: bool) -> bool:
            for op in region.ops:
                needs_lost = is_lost or not lost.isdisjoint(op.operands)
                if op.kind is ops.IF:
                    if not all(survey(arm, needs_lost) for arm in op.regions):
                        return False
                    yielded = zip(op.results, *(arm.ops[-1].operands for arm in op.regions), strict=False)
                    lost.update(result for result, *each in yielded if needs_lost or not lost.isdisjoint(each))
                elif op in moving and needs_lost:
                    return False
                elif needs_lost or not (op.kind.is_pure or op in self.repeatable):
                    lost.update(op.results)
            return True

        return survey(body, False)

    def _depth(self, loop: LoopRange, own: list[Access], use: TensorUse) -> int | None:
        """Of the region for the last loop: outside each branch on data that its bounds and the subscripts allow."""
        facts, site = self.facts, self.sites[loop.op]
        needed = inputs_of([loop.start, loop.stop, loop.step, *(atom for each in own for atom in each.atoms)])
        depths = [len(self.sites[each.op].around) for each in needed if each.op and not launch_index(each)]
        depth = max([0, *depths, *(site.around.index(each) + 1 for each in site.loops)])

        def holds_all(depth: int) -> bool:
            return depth < len(site.regions) and all(
                site.regions[depth] in self.sites[each.op].regions for each in use.accesses
            )

        while holds_all(depth + 1) and facts.is_free_of_data(site.around[depth].operands[0]):
            depth += 1
        return depth if holds_all(depth) else None

    def _reaches(self, loop: LoopRange, add: Access, stray: Access, last: Op) -> Term:
        """The condition under which the loop comes to the stray add's element once, in its thread or in its block."""
        facts, (*row, column) = self.facts, add.subscripts
        is_in_row = [*stray.subscripts[:-1]] == row and column == facts.affines.of(loop.counter)
        stop, step, never_wraps = facts.terms.of(loop.stop), facts.terms.of(loop.step), facts.never_wraps(loop)
        if not (is_in_row and stop and step and never_wraps) or add.component is not None or add.is_flat:
            return FALSE
        primal = facts.terms.at((*add.path[:-2], 0))
        covers = never_wraps & part_of(primal, len(row), ops.TENSOR_SIZE).at_most(stop + loop.slack)
        if loop.start is zero(loop.start.type):
            return covers & step.equals(ONE)
        threads = Uniformity(facts.function, self.repeatable.__contains__)
        differs = (threads.of(*stray.atoms) | threads.reached(last)) & Varies.THREAD
        if differs or launch_index(facts.affines.of(loop.start).atom) != _OWN_THREAD:
            return FALSE
        is_flat = all_of(extent_of((ops.THREAD_INDEX, axis)).at_most(1) for axis in (1, 2))
        return covers & step.equals(extent_of(_OWN_THREAD)) & is_flat


class _Mover(Rewriter):
    """Values reach the last loop through variables, since a branch may lie between."""

    def __init__(self, facts: Facts, rows: list[_Row], repeatable: set[Op], reads: Collection[Op]) -> None:
        super().__init__(facts.function, {})
        self.facts, self.rows, self.repeatable, self.reads = facts, rows, repeatable, reads
        self.moved = {each.op for row in rows for each in row.adds}
        self.strays = {each.op: each for row in rows for each in row.strays}
        self.kept: dict[Value | Op, list[Value]] = {}  # the variables for a value, a loop or a stray add
        self.repeated: set[Op] | None = None  # the adds to make, while a loop is being repeated

    def rewrite_all(self, old_ops: Iterable[Op]) -> None:
        if self.repeated is not None:
            return super().rewrite_all(old_ops)
        for op in old_ops:
            for row in (row for row in self.rows if row.first is op):
                self._declare(row)
            super().rewrite_all([op])
            for result in filter(self.kept.__contains__, op.results):
                self.builder.store(self.kept[result][0], self.get(result))
            alike: dict[object, list[_Row]] = {}
            for row in (row for row in self.rows if row.last is op):
                alike.setdefault(_counting(self.facts, row.loops[0]), []).append(row)
            for rows in alike.values():
                self._last_loop(rows)
        return None

    def _borrowed(self, loop: LoopRange, row: _Row) -> list[Value]:
        """What the loop uses from the branches around it that the last loop lies outside of."""
        sites, depth = self.facts.sites, len(self.facts.sites[row.last].around)
        pending = [operand for op in loop.op.regions[0].walk() for operand in op.operands]
        found: dict[Value, None] = {}
        for value in pending:
            site = sites.get(value.op) if value.op else None
            if site and value not in found and len(site.around) > depth and loop.op not in site.around:
                found[value] = None
                pending += site.op.operands if _is_recomputed(value) else ()
        return sorted(found, key=lambda value: sites[value.op].position if value.op else 0)

    def _declare(self, row: _Row) -> None:
        def declare(key: Value | Op, *initial: Value) -> None:
            self.kept[key] = self.kept.get(key) or [self.builder.variable(each.type, None, each) for each in initial]

        for loop in row.loops:
            declare(loop.op, zero(BOOL))
            for value in self._borrowed(loop, row):
                if not _is_recomputed(value):
                    declare(value, zero(value.type))
        for stray in row.strays:
            declare(stray.op, constant(UINT, -1), zero(stray.op.result.type))

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        builder, nothing = self.builder, tuple(zero(result.type) for result in op.results)
        if op in self.reads:
            return (builder.load(self.get(op.operands[0])),)
        if self.repeated is not None:
            is_needed = op.kind.is_pure or op.kind in (ops.IF, ops.YIELD, ops.UNREACHABLE) or op in self.repeatable
            return super().rewrite(op) if is_needed or op in self.repeated else nothing
        if stray := self.strays.get(op):
            builder.store(self.kept[op][0], materialise(builder, stray.subscripts[-1].substitute(self.get)))
            builder.store(self.kept[op][1], self.get(op.operands[1]))
        elif op in self.kept:
            builder.store(self.kept[op][0], constant(BOOL, True))
        return nothing if stray or op in self.moved else super().rewrite(op)

    def _last_loop(self, rows: list[_Row]) -> None:
        builder, model, before = self.builder, rows[0].loops[0], dict(self.values)
        strays = [(stray, *self._passed_on(stray, model)) for row in rows for stray in row.strays]
        self.repeated = {each.op for row in rows for each in row.adds}
        with self._counting_like(model) as counter:
            for loop in dict.fromkeys(loop for row in rows for loop in row.loops):
                self._repeat(loop, rows[0], counter)
            for stray, column, term in strays:
                tensor = self._afresh(stray.tensor)
                row = [materialise(builder, each.substitute(self._afresh)) for each in stray.subscripts[:-1]]
                own = builder.cast(counter, UINT)
                with builder.when(builder.eq(own, column)), builder.when(is_present(builder, tensor)):
                    element = builder.value(ops.TENSOR_ELEMENT, tensor, *row, own, attribute=ops.IF_PRESENT)
                    builder.op(ops.ATOMIC, element, term, attribute=ops.ADD)
        self.repeated, self.values = None, before

    def _afresh(self, value: Value) -> Value:
        return self.recompute(value, {})

    def _passed_on(self, stray: Access, loop: LoopRange) -> tuple[Value, Value]:
        """Its column and its term, in the thread that will come to that column."""
        builder = self.builder
        column, term = map(builder.load, self.kept[stray.op])
        if loop.start is zero(loop.start.type):
            return column, term
        return (
            builder.value(ops.BLOCK_REDUCE, column, attribute=ops.MIN),
            builder.value(ops.BLOCK_REDUCE, term, attribute=ops.ADD),
        )

    def _repeat(self, loop: LoopRange, row: _Row, counter: Value) -> None:
        builder, (body,) = self.builder, loop.op.regions
        for value in self._borrowed(loop, row):
            if value.op and _is_recomputed(value):
                self.rewrite_all([value.op])
            else:
                self.values[value] = builder.load(self.kept[value][0])
        self.values |= {each: zero(each.type) for each in body.arguments} | {loop.counter: counter}
        with builder.when(builder.load(self.kept[loop.op][0])):
            self.rewrite_all(body.ops[:-1])

    @contextmanager
    def _counting_like(self, loop: LoopRange) -> Iterator[Value]:
        builder, counter = self.builder, Value(loop.counter.type, loop.counter.name)
        start, stop, step = map(self._afresh, (loop.start, loop.stop, loop.step))
        is_counted = loop.op.kind is ops.FOR
        with builder.inside(Region(counter)) as body:
            if not is_counted:
                goes_on = builder.value(ops.LE if loop.slack else ops.LT, builder.cast(counter, stop.type), stop)
                with builder.when(builder.not_(goes_on)):
                    builder.op(ops.BREAK)
            yield counter
            if not is_counted:
                builder.op(ops.CONTINUE, builder.add(counter, builder.cast(step, counter.type)))
        if is_counted:
            builder.for_(body, start, stop, step)
        else:
            builder.loop(body, start, hints=ops.Loop(max_iterations=loop.op.attribute.max_iterations))


def _is_recomputed(value: Value) -> bool:
    """Integers and tensors are, so that the analyses still see what they are."""
    is_number = isinstance(value.type, Scalar) and value.type.is_float
    return value.op is not None and value.op.kind.is_pure and not is_number
