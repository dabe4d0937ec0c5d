"""Keeps one target's arm of each `target_switch`.

target_switch { text "__expf($0)" %x } else { exp %x }      for the CPU:      exp %x
"""

from __future__ import annotations

from dataclasses import replace

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, Module, Op, Value
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.options import BACKENDS, Backend


def pick_target(module: Module, target: Backend) -> Module:
    """The module for one target. The functions keep their order, and those that reach no switch are not copied."""
    switches = OpSearch(lambda op: op.kind is ops.TARGET_SWITCH)
    done: dict[Function, Function] = {}
    for function in module.functions:
        done[function] = _Picker(function, done, target).run() if switches(function) else function
    return replace(module, functions=list(done.values()))


class _Picker(Rewriter):
    def __init__(self, function: Function, callees: dict[Function, Function], target: Backend) -> None:
        super().__init__(function, callees)
        self.arm = BACKENDS.index(target)

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op.kind is ops.TARGET_SWITCH:
            return self.builder.splice(self.rewrite_region(op.regions[self.arm]))
        return super().rewrite(op)


class Obstacles:
    """Why functions, their arms picked, cannot run on a target."""

    def __init__(self, target: Backend) -> None:
        self._obstacles = OpSearch(
            lambda op: op.kind is ops.UNAVAILABLE or (op.kind is ops.TEXT and op.attribute.target != target)
        )

    def reason(self, function: Function) -> str | None:
        op = self._obstacles.first(function)
        if op is None:
            return None
        why = op.attribute if op.kind is ops.UNAVAILABLE else f"`__intrinsic_asm` is {op.attribute.target.upper()} code"
        return f"{op.span.source.name}:{op.span.line}: {why}" if op.span else str(why)
