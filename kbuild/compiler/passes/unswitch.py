"""Tests a condition that a loop cannot change before the loop, and not in it.

for { if %mode { a } else { b } }      ->      if %mode { for { a } } else { for { b } }
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache

from kbuild.compiler.analysis.effects import may_run_early
from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.reductions import possible_reductions
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import alternatives, carried, exits_by, is_loop
from kbuild.compiler.ir.nodes import FALSE, TRUE, Function, Op, Region, Value, is_constant
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import BOOL, Role, has_role
from kbuild.compiler.passes.tidy import tidy

_MAX_OPS = 400

# Gives the conditions that are worth a copy of the loop, where some are already decided.
_Chooser = Callable[[Op, dict[Value, Value]], Iterator[Value]]


def unswitch_optionals(kernel: Function) -> Function:
    """For whether an optional parameter is there."""

    def flags(loop: Op, decided: dict[Value, Value]) -> Iterator[Value]:
        return (each for op in loop.regions[0].walk() for each in op.operands if _is_presence(each))

    return _Unswitcher(kernel, flags, most_flags=2).run_if_needed()


def unswitch_reductions(function: Function) -> Function:
    """For what chooses how a running value is updated, as between a sum and a maximum. Each copy may then be one."""

    @cache
    def updates(loop: Op) -> list[Value]:
        """What an iteration passes on for each value that may become a reduction. A scan would gain nothing."""
        if loop.kind is not ops.FOR or OpSearch(lambda op: op.kind.cooperates)(loop):
            return []
        positions = [carried(loop).index(each) for each in possible_reductions(loop)]
        return [end.operands[at] for end in exits_by(loop, ops.CONTINUE) for at in positions]

    def modes(loop: Op, decided: dict[Value, Value]) -> Iterator[Value]:
        inside, pending = set(loop.regions[0].walk()), list(updates(loop))
        for value in pending:
            if (op := value.made_by(ops.IF, ops.SELECT)) and op in inside:
                yield op.operands[0]
                ways = list(alternatives(value))
                if op.operands[0] in decided and len(ways) == 2:
                    ways = ways[:1] if decided[op.operands[0]] is TRUE else ways[1:]
                pending += [each for each in ways if each not in pending]

    return _Unswitcher(function, modes, most_flags=3).run_if_needed()


def _is_presence(value: Value) -> bool:
    extract = value.made_by(ops.EXTRACT)
    return value.type is BOOL and extract is not None and has_role(extract.operands[0].type, Role.OPTIONAL)


class _Unswitcher(Rewriter):
    def __init__(self, function: Function, chooser: _Chooser, most_flags: int) -> None:
        """Each flag may double a loop."""
        super().__init__(function, {})
        self.chooser, self.most_flags = chooser, most_flags
        self.decided: dict[Value, Value] = {}
        self.fixed = set(function.parameters)  # and what is computed from those alone
        for op in function.body.walk():
            has_fixed_operands = all(is_constant(each) or each in self.fixed for each in op.operands)
            if op.operands and has_fixed_operands and may_run_early(op):
                self.fixed.update(op.results)

    def run_if_needed(self) -> Function:
        return tidy(self.run()) if any(map(self._next_flag, self.original.body.walk())) else self.original

    def _next_flag(self, op: Op) -> Value | None:
        if not is_loop(op) or len(self.decided) == self.most_flags:
            return None
        inner = list(op.regions[0].walk())
        if len(inner) > _MAX_OPS or any(map(is_loop, inner)):
            return None
        flags = self.chooser(op, self.decided)
        return next((each for each in flags if each in self.fixed and each not in self.decided), None)

    def operands(self, op: Op) -> list[Value]:
        return [self.decided.get(each) or self.get(each) for each in op.operands]

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        flag = self._next_flag(op)
        if flag is None:
            return super().rewrite(op)
        builder, arms = self.builder, []
        for way in (TRUE, FALSE):
            self.decided[flag] = way
            with builder.inside(Region()) as arm:
                results = self.rewrite(op)
                if not builder.terminated:
                    builder.op(ops.YIELD, *results)
            arms.append(arm)
        del self.decided[flag]
        return builder.if_(self.recompute(flag, {}), *arms)
