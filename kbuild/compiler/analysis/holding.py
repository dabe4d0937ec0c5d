"""Whether code holds some sort of op, in its regions or in what it calls."""

from __future__ import annotations

from collections.abc import Callable

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, Op, Region


class Holding:
    """Remembers its answers, so use one only while the IR stays as it is."""

    def __init__(self, wanted: Callable[[Op], bool]) -> None:
        self._wanted = wanted
        self._regions: dict[Region, Op | None] = {}

    def __call__(self, code: Op | Region | Function) -> bool:
        return self.first(code) is not None

    def first(self, code: Op | Region | Function) -> Op | None:
        if isinstance(code, Function):
            return self.first(code.body)
        if isinstance(code, Region):
            if code not in self._regions:
                self._regions[code] = next(filter(None, map(self.first, code.ops)), None)
            return self._regions[code]
        if self._wanted(code):
            return code
        if code.kind is ops.CALL:
            return self.first(code.attribute.body)
        return next(filter(None, map(self.first, code.regions)), None) if code.regions else None
