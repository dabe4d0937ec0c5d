"""Runs the compiler on a thread with a large stack, since its nesting limits are deeper than Python's own."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from kbuild.diagnostics import error

_FRAMES = 200_000
_STACK_BYTES = 256 << 20  # reserved, not touched

_P = ParamSpec("_P")
_T = TypeVar("_T")


def on_deep_stack(function: Callable[_P, _T]) -> Callable[_P, _T]:
    @wraps(function)
    def wrapper(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
        results: list[_T] = []
        problems: list[BaseException] = []

        def work() -> None:
            try:
                results.append(function(*arguments, **keywords))
            except BaseException as problem:
                problems.append(problem)

        sys.setrecursionlimit(max(sys.getrecursionlimit(), _FRAMES))
        thread = threading.Thread(target=work, daemon=True)  # a daemon, so that Ctrl-C need not wait for it
        usual = threading.stack_size(_STACK_BYTES)
        thread.start()
        threading.stack_size(usual)
        thread.join()
        if problems and isinstance(problems[0], MemoryError):
            raise error("the compiler ran out of memory", help="split the source, or run fewer jobs at once")
        if problems:
            raise problems[0]
        return results[0]

    return wrapper
