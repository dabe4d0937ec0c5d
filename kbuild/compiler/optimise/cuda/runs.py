"""Runs a loop that walks along a tensor's row several turns at a time, so that its accesses can move together.

for 0, %n (%j) { %t[%i, %j] }     ->     for 0, %n / 4 (%k) { %t[%i, 4 * %k]; ... %t[%i, 4 * %k + 3] };  for the rest
"""

from __future__ import annotations

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import loop_exits
from kbuild.compiler.ir.nodes import Constant, Function, Op, Region, Value, constant, zero
from kbuild.compiler.ir.types import INT, UINT
from kbuild.compiler.optimise.flatten import CanonicalSums
from kbuild.compiler.optimise.tensors import TensorUse

RUN = 4
_MAX_BODY = 60


def runs_each_turn_out(loop: Op) -> bool:
    body = loop.regions[0]
    returns = any(op.kind is ops.RETURN for op in body.walk())
    return body.ops[-1].kind is ops.CONTINUE and list(loop_exits(body)) == body.ops[-1:] and not returns


def counts_by_one(loop: Op) -> bool:
    """And runs every turn to its end."""
    step = loop.operands[2] if loop.kind is ops.FOR else None
    return step in (constant(INT, 1), constant(UINT, 1)) and runs_each_turn_out(loop)


def walking_loops(kernel: Function, uses: list[TensorUse]) -> dict[Value, Op]:
    """By their counters, the short innermost loops whose counter is some access's last subscript."""
    last = {touch.subscripts[-1].atom for use in uses for touch in use.touches}
    found = {}
    for loop in filter(counts_by_one, kernel.body.walk()):
        body = list(loop.regions[0].walk())
        simple = len(body) <= _MAX_BODY and not any(op.kind in (ops.FOR, ops.LOOP, ops.VARIABLE) for op in body)
        if simple and isinstance(loop.operands[0], Constant) and loop.regions[0].arguments[0] in last:
            found[loop.regions[0].arguments[0]] = loop
    return found


class InRuns(CanonicalSums):
    def __init__(self, kernel: Function, loops: dict[Value, Op]) -> None:
        super().__init__(kernel, {})
        self.loops = set(loops.values())

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op not in self.loops:
            return super().rewrite(op)
        builder, (old,), (start, stop, step, *initial) = self.builder, op.regions, self.operands(op)
        runs = builder.select(
            builder.lt(start, stop), builder.div(builder.cast(builder.sub(stop, start), UINT), RUN), zero(UINT)
        )
        run, carried = Value(UINT, "run"), [Value(each.type, each.name) for each in old.arguments[1:]]

        def counter(run: Value, turn: int) -> Value:
            return builder.add(start, builder.cast(builder.add(builder.mul(run, RUN), turn), start.type))

        with builder.inside(Region(run, *carried)) as body:
            for turn in range(RUN):
                self.values.update(zip(old.arguments, [counter(run, turn), *carried], strict=True))
                self.rewrite_all(old.ops[:-1])
                carried = self.operands(old.ops[-1])
            builder.op(ops.CONTINUE, *carried)
        done = builder.for_(body, zero(UINT), runs, constant(UINT, 1), *initial, hints=ops.Loop(unroll=2))
        return builder.for_(self.rewrite_region(old), counter(runs, 0), stop, step, *done, hints=ops.Loop(unroll=1))
