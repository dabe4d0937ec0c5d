"""Cuts a row of threads wherever a flat index starts a new row of a tensor, so that no lane needs a division.

    %t[%i / %n, %i % %n]      ->      %t[%segment[1], %i + %segment[2]]

A second function works out each segment once, from its first thread: its length, and those values.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from kbuild.compiler.analysis.effects import may_run_early
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.launch import launch_index
from kbuild.compiler.indices.terms import FALSE, MAX_INDEX, Term, all_of, number
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Function, FunctionKind, Op, Value, constant, is_constant
from kbuild.compiler.ir.types import INT, UINT
from kbuild.compiler.optimise.canonical import CanonicalSums
from kbuild.compiler.passes.tidy import tidy


class Segments(NamedTuple):
    kernel: Function  # it takes the segment after its own parameters
    start: Function  # gives the segment that starts at this thread
    are_long: Term  # the condition under which they are worth having


def in_segments(facts: Facts, shortest: int) -> Segments | None:
    """Lanes lie along x. None if it splits no flat index into rows that may have `shortest` elements or more."""
    level, rising = set(facts.function.parameters), set[Value]()  # the same throughout a segment; or one more each lane
    splits: dict[Op, Term] = {}
    hoisted: list[Op] = []  # the divisions that are done once for a segment
    for op in filter(may_run_early, facts.function.body.walk()):
        is_division = op.kind in (ops.DIV, ops.MOD) and op.result.type in (INT, UINT)
        if launch_index(op.result) in ((ops.THREAD_INDEX, 0), (ops.GLOBAL_INDEX, 0)):
            rising.add(op.result)
        elif all(each in level or is_constant(each) for each in op.operands):
            level.add(op.result)
            hoisted += [op] if is_division else []
        elif is_division and (divisor := facts.terms.of(op.operands[1])):
            moving = [term for term in facts.affines.of(op.operands[0]).terms if term[0] not in level]
            is_long = number(shortest).at_most(divisor)
            if len(moving) == 1 and moving[0][0] in rising and moving[0][1] == 1 and is_long != FALSE:
                splits[op] = is_long
                hoisted.append(op)
                (level if op.kind is ops.DIV else rising).add(op.result)
    if not splits:
        return None
    start = _start(facts.function, hoisted, splits)
    kernel = tidy(_InSegment(facts.function, hoisted, splits, Value(start.result, "segment")).run())
    return Segments(kernel, start, all_of(splits.values()))


def _start(kernel: Function, hoisted: list[Op], splits: dict[Op, Term]) -> Function:
    copier = CanonicalSums(kernel, {})
    builder, lengths, values = copier.builder, [], []
    for op in hoisted:
        result, dividend, divisor = (builder.cast(copier.early(each), UINT) for each in (op.result, *op.operands))
        values.append(builder.sub(result, dividend) if op in splits and op.kind is ops.MOD else result)
        if op in splits:
            # Where signs or a zero could matter, a segment has one thread.
            is_plain = builder.and_(builder.lt(dividend, MAX_INDEX), builder.lt(0, builder.cast(divisor, INT)))
            rest_of_row = builder.sub(divisor, builder.mod(dividend, divisor))
            left = builder.value(ops.MIN, rest_of_row, builder.sub(MAX_INDEX, dividend))
            lengths.append(builder.select(is_plain, left, constant(UINT, 1)))
    length = reduce(lambda one, other: builder.value(ops.MIN, one, other), lengths)
    segment = builder.make(types.array(UINT, 1 + len(values)), [length, *values])
    builder.op(ops.RETURN, segment)
    name = f"{kernel.name} segment"
    return tidy(replace(builder.function, name=name, result=segment.type, kind=FunctionKind.HELPER, inline=True))


class _InSegment(CanonicalSums):
    def __init__(self, kernel: Function, hoisted: list[Op], splits: dict[Op, Term], segment: Value) -> None:
        super().__init__(kernel, {})
        self.positions = {op: at for at, op in enumerate(hoisted, 1)}
        self.splits, self.segment = splits, segment
        self.builder.function.body.arguments += (segment,)

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op not in self.positions:
            return super().rewrite(op)
        builder = self.builder
        value = builder.extract(self.segment, self.positions[op])
        if op in self.splits and op.kind is ops.MOD:
            value = builder.add(builder.cast(self.get(op.operands[0]), UINT), value)
        return (builder.cast(value, op.result.type),)
