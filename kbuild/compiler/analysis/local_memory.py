"""The limit on a thread's variables, for kernels and host code alike."""

from __future__ import annotations

from functools import cache

from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Function
from kbuild.diagnostics import error

# CUDA's limit, which also fits the stack of any CPU thread.
MAX_LOCAL_BYTES = 512 << 10


class LocalMemory:
    def __init__(self) -> None:
        self._bytes = cache(self._count_bytes)

    def _count_bytes(self, function: Function) -> int:
        own = sum(types.layout(op.attribute).size for op in function.body.walk() if op.kind is ops.VARIABLE)
        return own + max((self._bytes(op.attribute) for op in function.body.walk() if op.kind is ops.CALL), default=0)

    def check(self, function: Function) -> None:
        if (needed := self._bytes(function)) > MAX_LOCAL_BYTES:
            raise error(
                f"`{function.name}` has {needed:,} bytes of local variables, and a thread may have {MAX_LOCAL_BYTES:,}",
                function.span,
                "keep large arrays in a tensor",
            )
