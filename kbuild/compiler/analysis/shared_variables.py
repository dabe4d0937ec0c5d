"""The `groupshared` variables that a kernel uses."""

from __future__ import annotations

from functools import cache

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, SharedVariable


class SharedVariables:
    def __init__(self) -> None:
        self.of = cache(self._find)

    def _find(self, function: Function) -> tuple[SharedVariable, ...]:
        """Those of the function and its callees, in order of first use."""
        found: list[SharedVariable] = []
        for op in function.body.walk():
            if op.kind is ops.SHARED:
                found.append(op.attribute)
            elif op.kind is ops.CALL:
                found += self.of(op.attribute)
        return tuple(dict.fromkeys(found))
