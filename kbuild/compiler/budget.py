"""Keeps the compiler's work in proportion to its source.

A few lines can stand for a vast program: defaults that call each other twice, generics that fan out, `$for` around
large matrices. Rather than guard each way, the stages that expand things count their steps here.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from kbuild.diagnostics import Diagnostic, LimitExceeded, Span

STEPS, STEPS_PER_TOKEN = 1_000_000, 20
DERIVATIVE_STEPS, DERIVATIVE_STEPS_PER_OP = 2_000_000, 200
EXPRESSION_STEPS = 5  # an op costs one, and one for each operand


class Budget:
    def __init__(self, steps: float, subject: str = "this") -> None:
        self.allowed = self.left = steps
        self.subject = subject

    def grant(self, steps: int) -> None:
        self.allowed += steps
        self.left += steps

    def spend(self, steps: int, span: Span | None) -> None:
        self.left -= steps
        if self.left < 0 and span:
            message = f"{self.subject} expands past the limit of {self.allowed:,} steps for a source of this size"
            raise LimitExceeded(Diagnostic(message, span, "use loops over arrays or tensors, rather than expansion"))


_current: ContextVar[Budget | None] = ContextVar("budget", default=None)


def current_budget() -> Budget:
    return _current.get() or Budget(math.inf)


@contextmanager
def spending(budget: Budget) -> Iterator[Budget]:
    token = _current.set(budget)
    try:
        yield budget
    finally:
        _current.reset(token)
