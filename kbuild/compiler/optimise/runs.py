"""Runs a loop that walks along a tensor's row several turns at a time, so that its accesses can move together.

for 0, %n (%j) { %t[%i, %j] }     ->     for 0, %n / 4 (%k) { %t[%i, 4 * %k]; ... %t[%i, 4 * %k + 3] };  for the rest
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kbuild.compiler.indices.affine import Affine, Affines, subscript_form
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.control import is_loop, loop_exits
from kbuild.compiler.ir.nodes import Function, Op, Region, Value, constant, zero
from kbuild.compiler.ir.types import INT, UINT
from kbuild.compiler.optimise.canonical import CanonicalSums

RUN = 4
_MAX_BODY = 100


def runs_each_turn_out(loop: Op) -> bool:
    body = loop.regions[0]
    returns = any(op.kind is ops.RETURN for op in body.walk())
    return body.ops[-1].kind is ops.CONTINUE and list(loop_exits(body)) == body.ops[-1:] and not returns


def counts_by_one(loop: Op) -> bool:
    """And runs every turn to its end."""
    step = loop.operands[2] if loop.kind is ops.FOR else None
    return step in (constant(INT, 1), constant(UINT, 1)) and runs_each_turn_out(loop)


def turns_between(builder: Builder, start: Value, stop: Value) -> Value:
    """Of a loop that counts by one."""
    return builder.select(builder.lt(start, stop), builder.cast(builder.sub(stop, start), UINT), zero(UINT))


def in_runs(kernel: Function, is_wanted: Callable[[Op, Op, Affine], bool]) -> Function:
    """`is_wanted` gets a short innermost loop, a `tensor_element` in it, and the last subscript of that."""
    affines, backwards = Affines(), {}
    for loop in filter(counts_by_one, kernel.body.walk()):
        counter, body = loop.regions[0].arguments[0], list(loop.regions[0].walk())
        if len(body) > _MAX_BODY or any(is_loop(op) or op.kind is ops.BARRIER for op in body):
            continue
        last = {op: subscript_form(affines, op.operands[-1]) for op in body if op.kind is ops.TENSOR_ELEMENT}
        steps = {form.coefficient(counter) for op, form in last.items() if is_wanted(loop, op, form)}
        if steps & {1, -1}:
            backwards[loop] = 1 not in steps
    return _InRuns(kernel, backwards).run() if backwards else kernel


class _InRuns(CanonicalSums):
    def __init__(self, kernel: Function, backwards: dict[Op, bool]) -> None:
        super().__init__(kernel, {})
        self.backwards = backwards

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op not in self.backwards:
            return super().rewrite(op)
        builder, (start, stop, step, *carried) = self.builder, self.operands(op)
        runs = builder.div(turns_between(builder, start, stop), RUN)
        length = builder.cast(builder.mul(runs, RUN), start.type)

        def singly(first: Value, end: Value, carried: Sequence[Value]) -> tuple[Value, ...]:
            return builder.for_(
                self.rewrite_region(op.regions[0]), first, end, step, *carried, hints=ops.Loop(unroll=1)
            )

        if self.backwards[op]:  # as in reverse mode; the odd turns go first, so that the runs end at the row's start
            middle = builder.sub(stop, length)
            return self._runs(op, middle, runs, singly(start, middle, carried))
        return singly(builder.add(start, length), stop, self._runs(op, start, runs, carried))

    def _runs(self, loop: Op, first: Value, runs: Value, initial: Sequence[Value]) -> tuple[Value, ...]:
        builder, (old,) = self.builder, loop.regions
        run, carried = Value(UINT, "run"), [Value(each.type, each.name) for each in old.arguments[1:]]
        with builder.inside(Region(run, *carried)) as body:
            for turn in range(RUN):
                counter = builder.add(first, builder.cast(builder.add(builder.mul(run, RUN), turn), first.type))
                self.values.update(zip(old.arguments, [counter, *carried], strict=True))
                self.rewrite_all(old.ops[:-1])
                carried = self.operands(old.ops[-1])
            builder.op(ops.CONTINUE, *carried)
        return builder.for_(body, zero(UINT), runs, constant(UINT, 1), *initial, hints=ops.Loop(unroll=2))
