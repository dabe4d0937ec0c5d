"""Makes every lane reach the end of each iteration of a loop that adds atomically, where their terms are summed.

    for { if %c { continue %a };  ...;  continue %b }    ->    for { continue (if %c { %a } else { ...; %b }) }

The rest of the iteration is nested, not put behind a flag, so that what was the same in all lanes is still seen to be.
"""

from __future__ import annotations

from collections.abc import Sequence

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, Op, Region, Value
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.passes.exits import Exits

_MAX_CONTINUES = 16


def reconverge_loops(kernel: Function) -> Function:
    exits = Exits()

    def can_nest(region: Region) -> bool:
        leaving = [op for op in region.ops if op.regions and exits.of(op)]
        arms = [arm for op in leaving for arm in op.regions]
        once = all(any(arm.ops[-1].kind is ops.CONTINUE for arm in op.regions) for op in leaving)
        ends = region.ops[-1].kind in (ops.CONTINUE, ops.YIELD)
        return once and ends and len(leaving) <= _MAX_CONTINUES and all(map(can_nest, arms))

    skipping = [
        op.regions[0]
        for op in kernel.body.walk()
        if op.kind is ops.FOR and exits.of_all(op.regions[0].ops[:-1]) == {ops.CONTINUE}
    ]
    bodies = {body for body in skipping if can_nest(body) and any(op.kind is ops.ATOMIC for op in body.walk())}
    return _Nest(kernel, bodies, exits).run() if bodies else kernel


class _Nest(Rewriter):
    def __init__(self, kernel: Function, bodies: set[Region], exits: Exits) -> None:
        super().__init__(kernel, {})
        self.bodies = bodies
        self.exits = exits

    def rewrite_region(self, old: Region) -> Region:
        if old not in self.bodies:
            return super().rewrite_region(old)
        with self.builder.inside(self.region_like(old)) as new:
            self.builder.op(ops.CONTINUE, *self._rest(old.ops, ()))
        return new

    def _rest(self, old_ops: Sequence[Op], around: tuple[tuple[Op, Sequence[Op]], ...]) -> Sequence[Value]:
        """What the iteration passes on. `around` has each branch that holds these ops, and what follows it."""
        builder = self.builder
        at, op = next((at, op) for at, op in enumerate(old_ops) if op.kind.terminates or self.exits.of(op))
        self.rewrite_all(old_ops[:at])
        if op.kind is ops.CONTINUE:
            return self.operands(op)
        if op.kind is ops.YIELD:
            branch, following = around[-1]
            self.values.update(zip(branch.results, self.operands(op), strict=True))
            return self._rest(following, around[:-1])
        arms = []
        for old in op.regions:
            with builder.inside(Region()) as arm:
                builder.op(ops.YIELD, *self._rest(old.ops, (*around, (op, old_ops[at + 1 :]))))
            arms.append(arm)
        return builder.if_(self.get(op.operands[0]), *arms)
