"""Copies the bodies of chosen callees into their callers.

helper @twice(%x) { return (add %x, %x) }
%y = call @twice %a                             =>     %y = add %a, %a
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, Op, Value
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.passes.exits import remove_returns
from kbuild.diagnostics import error

MAX_INLINED_OPS = 200_000

# Given the callee and the arguments of one call.
Choice = Callable[[Function, Sequence[Value]], bool]


def inlined_sizes() -> Callable[[Function], int]:
    """A memoised function that tells how many ops a function would have with every call inlined."""

    @cache
    def size(function: Function) -> int:
        return sum(size(op.attribute) if op.kind is ops.CALL else 1 for op in function.body.walk())

    return size


class Inliner:
    """Inlines the calls that `chosen` picks, which also sees those in copied code, with their new arguments."""

    def __init__(self, chosen: Choice) -> None:
        self.chosen = chosen
        self.without_returns = cache(remove_returns)

    def inline(self, function: Function, callees: dict[Function, Function] | None = None) -> Function:
        """A copy of the function with the chosen calls inlined. `callees` has new versions of the other callees."""
        return _Copier(function, callees or {}, self).run()


class _Copier(Rewriter):
    def __init__(self, function: Function, callees: dict[Function, Function], inliner: Inliner) -> None:
        super().__init__(function, callees)
        self.inliner = inliner
        self.depth = 0
        self.copied = 0

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if self.depth > 0:
            self.copied += 1
        if self.copied > MAX_INLINED_OPS:
            raise error(
                f"`{self.original.name}` passes the limit of {MAX_INLINED_OPS:,} operations once calls are inlined",
                self.original.span,
                "functions with barriers, wave operations or `__intrinsic_asm` are copied at each "
                "call; call them from a loop rather than from many places",
            )
        if op.kind is not ops.CALL or not self.inliner.chosen(op.attribute, self.operands(op)):
            return super().rewrite(op)
        self.depth += 1
        results = self.rewrite_in_place_of(op, self.inliner.without_returns(op.attribute))
        self.depth -= 1
        return results
