"""Functions that branch on a union's tag. They gain an arm for each type, so they are finished last of all."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from kbuild.compiler.check.context import Context, Program
from kbuild.compiler.check.entities import Existential
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Calculus, Function, Region, Value, zero
from kbuild.compiler.ir.types import VOID, Type


@dataclass
class Branches:
    """The body of the function that `cx` builds. `arm` gives the result for a type that `subject` may hold."""

    cx: Context
    subject: Value
    arm: Callable[[Type], Value]
    arms: list[Region] = field(default_factory=list)

    def extend(self) -> bool:
        """Adds the arms that it lacks, and says whether there were any."""
        assert isinstance(self.subject.type, Existential)
        builder, variants = self.cx.builder, self.subject.type.variants
        new = list(variants)[len(self.arms) :]
        for variant in new:
            with builder.inside(Region()) as region, self.cx.recovering():
                self.arms.append(region)
                _return(builder, self.arm(variant))
        return bool(new)

    def finish(self) -> None:
        builder = self.cx.builder
        for tag, region in enumerate(self.arms, 1):
            builder.if_(builder.eq(builder.extract(self.subject, 0), tag), region)
        _return(builder, zero(builder.function.result))


def _return(builder: Builder, value: Value) -> None:
    builder.op(ops.RETURN, *([] if builder.function.result is VOID else [value]))


def branch(cx: Context, subject: Value, arm: Callable[[Type], Value]) -> None:
    branches = Branches(cx, subject, arm)
    cx.program.branches.append(branches)
    cx.program.finishing.append(branches.finish)


def call_made(
    cx: Context, key: tuple[Hashable, ...], operands: list[Value], result: Type, define: Callable[..., object]
) -> Value:
    """Calls a function that the checker makes. `define` gets its context and its parameters, once for each key."""
    key = *key, result, *(each.type for each in operands)
    if key not in cx.program.instances:
        parameters = [Value(each.type) for each in operands]
        calculus = Calculus.of_helper(parameters, result)
        function = Function(str(key[0]), Region(*parameters), result, span=cx.builder.span, calculus=calculus)
        cx.program.instances[key] = function
        cx.program.functions.append(function)
        define(Context(cx.program, cx.scope, Builder(function), cx.origin), *parameters)
    return cx.builder.call(cx.program.instances[key], *operands)[0]


def complete(program: Program) -> None:
    """Checks what was put off. An arm may call functions that put further types into unions, and so on."""
    is_growing = True
    while is_growing:
        while program.pending:
            program.pending.popleft()()
        is_growing = sum(each.extend() for each in program.branches) > 0
    for finish in program.finishing:
        finish()
    if program.unions:
        types.layout.cache_clear()  # of what was measured while they grew
