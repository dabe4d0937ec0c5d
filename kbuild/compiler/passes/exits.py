"""Turns `return`, `break` and `continue` into flags, for passes that need code to run to its end.

    if %c { return %a }                     if %c { store %result, %a; store %returned, true }
    %b = call @f                     =>     if !(load %returned) { store %result, (call @f) }
    return %b                               return (load %result)

The flags and the values that exits pass are variables, which `tidy` can promote afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kbuild.compiler.analysis.effects import may_run_early
from kbuild.compiler.analysis.slices import operands_in
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import carried, is_loop
from kbuild.compiler.ir.nodes import FALSE, TRUE, Function, Op, OpKind, Region, Value, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import BOOL, VOID, Type, has_floats

_LOOP_EXITS = frozenset([ops.BREAK, ops.CONTINUE])


def remove_exits(function: Function) -> Function:
    """The function, rewritten to return only at its end, with each loop's exits as `remove_loop_exits` leaves them."""
    return remove_loop_exits(remove_returns(function), lambda loop: True)


def remove_loop_exits(function: Function, chosen: Callable[[Op], bool]) -> Function:
    """Rewrites each chosen loop to continue only at its end, and to break only there or by a last `if (...) break`."""
    return _LoopExits(function, chosen, early_breaks=False).run()


def remove_returns(function: Function) -> Function:
    """The function, rewritten to return only at its end. A `return` in a loop becomes a `break`."""
    exits = Exits()
    return _Returns(function).run() if any(exits.of(op) for op in function.body.ops[:-1]) else function


def hoist_loop_exits(function: Function, chosen: Callable[[Op], bool]) -> Function:
    """Rewrites each chosen loop to continue only at its end, and to break only there or from a top-level arm."""
    return _LoopExits(function, chosen, early_breaks=True).run()


def open_counted_loops(function: Function, chosen: Callable[[Op], bool]) -> Function:
    """Rewrites each chosen `for` as a `loop`, so that its test is a `break` like any other."""
    return _CountedLoops(function, chosen).run()


class Exits:
    """The kinds of terminator by which control can leave an op for somewhere other than the next op."""

    def __init__(self) -> None:
        self._known: dict[Op, frozenset[OpKind]] = {}

    def of(self, op: Op) -> frozenset[OpKind]:
        if not op.regions:
            return frozenset([op.kind] if op.kind is ops.RETURN or op.kind in _LOOP_EXITS else [])
        if op not in self._known:
            found = self.of_all([inner for region in op.regions for inner in region.ops])
            self._known[op] = found - _LOOP_EXITS if is_loop(op) else found
        return self._known[op]

    def of_all(self, several: Sequence[Op]) -> frozenset[OpKind]:
        return frozenset().union(*map(self.of, several))


def _types(values: Sequence[Value]) -> list[Type]:
    return [value.type for value in values]


class _Flags(NamedTuple):
    """The variables that stand for the exits from one function or loop."""

    left: Value
    passed: dict[OpKind, list[Value]]  # for each kind of exit, where its operands go
    broke: Value | None = None


class _Flagging(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function, {})
        self.exits = Exits()

    def record(self, exit: Op, flags: _Flags) -> None:
        for variable, value in zip(flags.passed[exit.kind], self.operands(exit), strict=True):
            self.builder.store(variable, value)
        self.builder.store(flags.left, TRUE)
        if flags.broke and exit.kind is ops.BREAK:
            self.builder.store(flags.broke, TRUE)

    def recorded(self, kind: OpKind, flags: _Flags) -> list[Value]:
        return [self.builder.load(variable) for variable in flags.passed[kind]]

    def leaves(self, op: Op, flags: _Flags) -> bool:
        return not self.exits.of(op).isdisjoint(flags.passed)

    def flag_inside(self, op: Op, flags: _Flags) -> None:
        """Copy an op that holds exits, so that control always reaches its end."""
        if is_loop(op):
            self.rewrite_all([op])
            return
        arms = tuple(self.flagged(arm.ops, _types(op.results), flags) for arm in op.regions)
        self.builder.span = op.span
        if op.kind is ops.IF:
            self.values.update(zip(op.results, self.builder.if_(self.get(op.operands[0]), *arms), strict=False))
        else:
            self.builder.op(op.kind, regions=arms)

    def flagged(self, old_ops: Sequence[Op], yields: list[Type], flags: _Flags) -> Region:
        """An arm that runs `old_ops` until one of them leaves. It then yields zeros, which nothing reads.

        The guards stand side by side, so that a thousand exits do not nest a thousand deep.
        """
        builder, end = self.builder, old_ops[-1]
        falls_through = end.kind is ops.YIELD or end.kind is ops.UNREACHABLE
        runs: list[list[Op]] = [[]]  # only the last op of each may leave
        variables: list[Op] = []  # declared before the guards, which they may outlive
        for op in old_ops[:-1] if falls_through else old_ops:
            if op.kind is ops.VARIABLE:
                variables.append(op)
            else:
                runs[-1].append(op)
            if self.leaves(op, flags):
                runs.append([])
        last_use = {value: index for index, run in enumerate([*runs, [end]]) for value in operands_in(run)}
        with builder.inside(Region()) as arm:
            self.rewrite_all(variables)
            self._copy_run(runs[0], flags)
            for index, run in enumerate(runs[1:], 1):
                if run and not builder.terminated:
                    outliving = {result for op in run for result in op.results if last_use.get(result, 0) > index}
                    self._copy_guarded(run, outliving, flags)
            builder.op(ops.YIELD, *(self.operands(end) if end.kind is ops.YIELD else map(zero, yields)))
        return arm

    def _copy_run(self, run: list[Op], flags: _Flags) -> None:
        if not run or not self.leaves(run[-1], flags):
            self.rewrite_all(run)
            return
        self.rewrite_all(run[:-1])
        if not self.builder.terminated:
            self.builder.span = run[-1].span
            if run[-1].regions:
                self.flag_inside(run[-1], flags)
            else:
                self.record(run[-1], flags)

    def _copy_guarded(self, run: list[Op], wanted: set[Value], flags: _Flags) -> None:
        """Copies ops under a test that no exit has been taken.

        Addresses and subscripts that are `wanted` later are worked out again, so that analyses can follow them.
        """
        builder, repeated = self.builder, []
        for op in reversed(run):
            if may_run_early(op) and not has_floats(op.result.type) and op.result in wanted:
                repeated.append(op)
                wanted.remove(op.result)
                wanted.update(op.operands)
        outliving = [result for op in run for result in op.results if result in wanted]
        left = builder.load(flags.left)
        with builder.inside(Region()) as skipped:
            builder.op(ops.YIELD, *map(zero, _types(outliving)))
        with builder.inside(Region()) as taken:
            self._copy_run(run, flags)
            builder.op(ops.YIELD, *map(self.get, outliving))
        for old, new in zip(outliving, builder.if_(left, skipped, taken), strict=True):
            self.values[old] = builder.named(new, old.name)
        self.rewrite_all(reversed(repeated))


class _Returns(_Flagging):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        result = [] if function.result is VOID else [self.builder.variable(function.result, "result")]
        self.flags = _Flags(self.builder.variable(BOOL, "returned", FALSE), {ops.RETURN: result})
        self.loops: list[Op] = []

    def run(self) -> Function:
        self.builder.splice(self.flagged(self.original.body.ops, [], self.flags))
        self.builder.op(ops.RETURN, *self.recorded(ops.RETURN, self.flags))
        return self.builder.function

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op.kind is ops.RETURN:  # in a loop: `flagged` takes the others
            self.record(op, self.flags)
            self._break()
            return ()
        if not is_loop(op):
            return super().rewrite(op)
        self.loops.append(op)
        results = super().rewrite(op)
        self.loops.pop()
        if self.loops and self.leaves(op, self.flags):
            with self.builder.when(self.builder.load(self.flags.left)):
                self._break()
        return results

    def _break(self) -> None:
        self.builder.op(ops.BREAK, *map(zero, _types(self.loops[-1].results)))


class _LoopExits(_Flagging):
    def __init__(self, function: Function, chosen: Callable[[Op], bool], early_breaks: bool) -> None:
        super().__init__(function)
        self.early_breaks = early_breaks
        self.loops = {op.regions[0]: op for op in function.body.walk() if is_loop(op) and chosen(op)}

    def rewrite_region(self, old: Region) -> Region:
        if old not in self.loops or _LOOP_EXITS.isdisjoint(self.exits.of_all(old.ops[:-1])):
            return super().rewrite_region(old)
        builder, loop = self.builder, self.loops[old]
        with builder.inside(self.region_like(old)) as body:
            self._flag_body(loop)
        builder.span = loop.span
        return body

    def _flag_body(self, loop: Op) -> None:
        builder, (old,) = self.builder, loop.regions
        passed = {
            ops.CONTINUE: [builder.variable(each.type, each.name, self.get(each)) for each in carried(loop)],
            ops.BREAK: [builder.variable(each.type, each.name) for each in loop.results],
        }
        flags = _Flags(builder.variable(BOOL, "left", FALSE), passed, builder.variable(BOOL, "broke", FALSE))
        start = 0
        while self.early_breaks and start < len(old.ops):
            op = old.ops[start]
            if op.regions and ops.CONTINUE in self.exits.of(op):
                break
            if op.regions and self.leaves(op, flags) and not self._breaks_plainly(op):
                self.flag_inside(op, flags)
                self._break_if_flagged(flags)
            else:
                self.rewrite_all([op])
            start += 1
        if not builder.terminated:
            builder.splice(self.flagged(old.ops[start:], [], flags))
            if ops.BREAK in self.exits.of_all(old.ops[start:]):
                self._break_if_flagged(flags)
            builder.op(ops.CONTINUE, *self.recorded(ops.CONTINUE, flags))

    def _breaks_plainly(self, op: Op) -> bool:
        return op.kind is ops.IF and not any(ops.BREAK in self.exits.of_all(arm.ops[:-1]) for arm in op.regions)

    def _break_if_flagged(self, flags: _Flags) -> None:
        assert flags.broke
        with self.builder.when(self.builder.load(flags.broke)):
            self.builder.op(ops.BREAK, *self.recorded(ops.BREAK, flags))


class _CountedLoops(Rewriter):
    def __init__(self, function: Function, chosen: Callable[[Op], bool]) -> None:
        super().__init__(function, {})
        self.chosen = chosen
        self.opened: Op | None = None  # the nearest loop, if it is a chosen one

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op.kind is ops.CONTINUE and self.opened:
            counter, step = self.get(self.opened.regions[0].arguments[0]), self.get(self.opened.operands[2])
            return self.builder.op(ops.CONTINUE, self.builder.add(counter, step), *self.operands(op))
        if not is_loop(op):
            return super().rewrite(op)
        outer, self.opened = self.opened, op if op.kind is ops.FOR and self.chosen(op) else None
        results = self._open(op) if self.opened else super().rewrite(op)
        self.opened = outer
        return results

    def _open(self, op: Op) -> tuple[Value, ...]:
        builder, (start, stop, _, *initial) = self.builder, self.operands(op)
        with builder.inside(self.region_like(op.regions[0])) as body:
            with builder.when(builder.not_(builder.value(op.attribute.test or ops.LT, body.arguments[0], stop))):
                builder.op(ops.BREAK, *body.arguments[1:])
            self.rewrite_all(op.regions[0].ops)
        builder.span = op.span
        return builder.loop(body, start, *initial, hints=op.attribute._replace(test=None))
