"""Tests whether an optional parameter is there before an innermost loop, and not in it.

for { if %bias.hasValue { a } else { b } }      ->      if %bias.hasValue { for { a } } else { for { b } }
"""

from __future__ import annotations

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import is_loop
from kbuild.compiler.ir.nodes import FALSE, TRUE, Constant, Function, Op, Region, Value
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import BOOL, Role, has_role
from kbuild.compiler.passes.tidy import tidy

_MAX_FLAGS = 2  # for one loop, since each doubles it
_MAX_OPS = 400


def unswitch_optionals(kernel: Function) -> Function:
    unswitcher = _Unswitcher(kernel)
    return tidy(unswitcher.run()) if unswitcher.flags else kernel


class _Unswitcher(Rewriter):
    def __init__(self, kernel: Function) -> None:
        super().__init__(kernel, {})
        self.flags = {loop: found for loop in filter(is_loop, kernel.body.walk()) if (found := self._flags_in(loop))}
        self.decided: dict[Value, Value] = {}

    def _flags_in(self, loop: Op) -> list[Value]:
        inner = list(loop.regions[0].walk())
        if len(inner) > _MAX_OPS or any(map(is_loop, inner)):
            return []
        return list(dict.fromkeys(each for op in inner for each in op.operands if self._is_flag(each)))[:_MAX_FLAGS]

    def _is_flag(self, value: Value) -> bool:
        if not (value.type is BOOL and value.op and value.op.kind is ops.EXTRACT):
            return False
        is_optional = has_role(value.op.operands[0].type, Role.OPTIONAL)
        while value.op and value.op.kind is ops.EXTRACT and isinstance(value.op.operands[1], Constant):
            value = value.op.operands[0]
        return is_optional and value in self.original.parameters

    def operands(self, op: Op) -> list[Value]:
        return [self.decided.get(each) or self.get(each) for each in op.operands]

    def _before_loop(self, member: Value) -> Value:
        if member.op is None:
            return self.get(member)
        return self.builder.value(ops.EXTRACT, *map(self._before_loop, member.op.operands))

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        flag = next((each for each in self.flags.get(op, ()) if each not in self.decided), None)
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
        return builder.if_(self._before_loop(flag), *arms)
