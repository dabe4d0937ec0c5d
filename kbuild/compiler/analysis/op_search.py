"""Whether code holds some sort of op, in its regions or in what it calls."""

from __future__ import annotations

from collections.abc import Callable

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, Op, Region


def applied_by(op: Op) -> Function | None:
    """The function that the op runs in its own thread, as a call or a map does."""
    return op.attribute if type(op.attribute) is Function and op.kind is not ops.DISPATCH else None


class OpSearch:
    """Remembers its answers, so use one only while the IR stays as it is."""

    def __init__(self, wanted: Callable[[Op], bool]) -> None:
        self._wanted = wanted
        self._regions: dict[Region, Op | None] = {}

    def __call__(self, code: Op | Region | Function) -> bool:
        return self.first(code) is not None

    def first(self, code: Op | Region | Function) -> Op | None:
        if isinstance(code, Op):
            return self._first_of([code])
        region = code.body if isinstance(code, Function) else code
        if region not in self._regions:
            self._regions[region] = self._first_of(region.ops)
        return self._regions[region]

    def _first_of(self, several: list[Op]) -> Op | None:
        for op in several:
            if self._wanted(op):
                return op
            for inner in (op.attribute,) if applied_by(op) else op.regions:
                if found := self.first(inner):
                    return found
        return None
