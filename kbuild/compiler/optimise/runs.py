"""Runs a loop that walks along a tensor's row several iterations at a time, so that its accesses can move together.

for 0, %n (%j) { %t[%i, %j] }     ->     for 0, %n / 4 (%k) { %t[%i, 4 * %k]; ... %t[%i, 4 * %k + 3] };  for the rest
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kbuild.compiler.indices.accesses import Access
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.control import is_loop, loop_exits
from kbuild.compiler.ir.nodes import Constant, Function, Op, Region, Value, constant, zero
from kbuild.compiler.ir.types import INT, UINT
from kbuild.compiler.optimise.canonical import CanonicalSums
from kbuild.compiler.optimise.form import Form
from kbuild.compiler.passes.tidy import tidy

RUN, LONGEST_RUN = 4, 16
_MAX_BODY = 128


def runs_iterations_whole(loop: Op) -> bool:
    body = loop.regions[0]
    returns = any(op.kind is ops.RETURN for op in body.walk())
    return body.ops[-1].kind is ops.CONTINUE and list(loop_exits(body)) == body.ops[-1:] and not returns


def counts_by_one(loop: Op) -> bool:
    """Whether it is a `for` with a step of one, whose iterations all run to their ends."""
    step = loop.operands[2] if loop.kind is ops.FOR else None
    return step in (constant(INT, 1), constant(UINT, 1)) and runs_iterations_whole(loop)


def iterations_between(builder: Builder, start: Value, stop: Value) -> Value:
    """The number of iterations of a loop that counts by one."""
    return builder.select(builder.lt(start, stop), builder.cast(builder.sub(stop, start), UINT), zero(UINT))


def in_runs(form: Form, is_wanted: Callable[[Op, Access], bool]) -> Function:
    """`is_wanted` gets a short innermost loop, and an access in it."""
    steps: dict[Op, set[int]] = {}
    for access in (access for use in form.uses.values() for access in use.accesses):
        for loop in form.facts.sites[access.op].loops[-1:]:
            if loop.kind is ops.FOR and is_wanted(loop, access):
                last = next((each for each in access.subscripts[::-1] if each.terms), access.subscripts[-1])
                steps.setdefault(loop, set()).add(last.coefficient(loop.regions[0].arguments[0]))
    backwards = {
        loop: 1 not in own for loop, own in steps.items() if own & {1, -1} and counts_by_one(loop) and is_short(loop)
    }
    return tidy(_InRuns(form.kernel, backwards).run()) if backwards else form.kernel


def periodic_start(loop: Op) -> Op | None:
    """The `if counter % n == 0` that the loop starts with, if only the first of each `LONGEST_RUN` can take it."""
    branch = next(op for op in loop.regions[0].ops if not op.kind.is_pure)
    period = _period(branch, loop)
    return branch if period > 0 and period % LONGEST_RUN == 0 else None


def _period(branch: Op, loop: Op) -> int:
    test = branch.operands[0].op if branch.kind is ops.IF and len(branch.regions[1].ops) == 1 else None
    remainder = test.operands[0].op if test and test.kind is ops.EQ and test.operands[1] is zero(UINT) else None
    if not remainder or remainder.kind is not ops.MOD or not isinstance(period := remainder.operands[1], Constant):
        return 0
    is_own = counts_by_one(loop) and remainder.operands[0] is loop.regions[0].arguments[0]
    return int(period.number) if is_own and loop.operands[0] is zero(UINT) else 0


def usual_ops(loop: Op) -> list[Op]:
    """Those of its body, less what it does only periodically."""
    rare = set(branch.regions[0].walk() if (branch := periodic_start(loop)) else ())
    return [op for op in loop.regions[0].walk() if op not in rare]


def is_short(loop: Op) -> bool:
    """Whether it is a short innermost loop with no barrier."""
    body = usual_ops(loop)
    return len(body) <= _MAX_BODY and not any(is_loop(op) or op.kind is ops.BARRIER for op in body)


class _InRuns(CanonicalSums):
    def __init__(self, kernel: Function, backwards: dict[Op, bool]) -> None:
        super().__init__(kernel, {})
        self.backwards = backwards

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op not in self.backwards:
            return super().rewrite(op)
        builder, (start, stop, step, *carried) = self.builder, self.operands(op)
        runs = builder.div(iterations_between(builder, start, stop), RUN)
        if periodic_start(op) and self.backwards[op]:  # each period must start with a run
            runs = builder.select(builder.eq(builder.mod(stop, RUN), 0), runs, zero(UINT))
        length = builder.cast(builder.mul(runs, RUN), start.type)

        def singly(first: Value, end: Value, carried: Sequence[Value]) -> tuple[Value, ...]:
            return builder.for_(
                self.rewrite_region(op.regions[0]), first, end, step, *carried, hints=ops.Loop(unroll=1)
            )

        # As in reverse mode; the odd iterations go first, so that the runs end at the row's start.
        if self.backwards[op]:
            middle = builder.sub(stop, length)
            return self._runs(op, middle, runs, singly(start, middle, carried))
        return singly(builder.add(start, length), stop, self._runs(op, start, runs, carried))

    def _runs(self, loop: Op, first: Value, runs: Value, initial: Sequence[Value]) -> tuple[Value, ...]:
        builder, (old,), periodic = self.builder, loop.regions, periodic_start(loop)
        run, carried = Value(UINT, "run"), [Value(each.type, each.name) for each in old.arguments[1:]]
        with builder.inside(Region(run, *carried)) as body:
            for iteration in range(RUN):
                counter = builder.add(first, builder.cast(builder.add(builder.mul(run, RUN), iteration), first.type))
                self.values.update(zip(old.arguments, [counter, *carried], strict=True))
                for op in old.ops[:-1]:
                    if op is periodic and not iteration:  # spelled so that it is still seen to be periodic
                        self.values[op.operands[0]] = builder.eq(builder.mod(run, _period(op, loop) // RUN), 0)
                    if op is periodic and iteration:
                        self.values.update(zip(op.results, self.operands(op.regions[1].ops[-1]), strict=True))
                    else:
                        self.rewrite_all([op])
                carried = self.operands(old.ops[-1])
            builder.op(ops.CONTINUE, *carried)
        return builder.for_(
            body, zero(UINT), runs, constant(UINT, 1), *initial, hints=ops.Loop(unroll=1 if periodic else 2)
        )
