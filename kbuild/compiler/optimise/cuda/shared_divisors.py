"""Divides several floats by one divisor together, as the threads that were merged divide by their row's sum.

    %a = div %x, %s;  %b = div %y, %s;  ...      ->      %a, %b, ... = quotients [%x, %y, ...], %s

They then share a reciprocal and a test of their range, and are still rounded correctly.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby

from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Function, Op, Value
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import FLOAT
from kbuild.compiler.optimise.cuda.gpu_ops import PURE, helper

_FEWEST = 4


def with_shared_divisors(kernel: Function) -> Function:
    return _Divider(kernel, {}).run() if any(map(_divisor, kernel.body.walk())) else kernel


def _divisor(op: Op) -> Value | None:
    return op.operands[1] if op.kind is ops.DIV and op.result.type is FLOAT else None


class _Divider(Rewriter):
    def rewrite_all(self, old_ops: Iterable[Op]) -> None:
        builder = self.builder
        for divisor, members in groupby(old_ops, _divisor):
            run = list(members)
            results = {op.result for op in run} if divisor else set()
            if not divisor or len(run) < _FEWEST or any(op.operands[0] in results for op in run):
                super().rewrite_all(run)
                continue
            builder.span, type = run[0].span, types.array(FLOAT, len(run))
            dividends = builder.make(type, [self.get(op.operands[0]) for op in run])
            quotients = builder.members(*helper(builder, PURE, "quotients", (), type, dividends, self.get(divisor)))
            self.values.update(zip((op.result for op in run), quotients, strict=True))
