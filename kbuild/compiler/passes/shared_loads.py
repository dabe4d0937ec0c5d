"""Loads an element of shared memory once where nothing can change it, since each load's derivative is an atomic add.

%a = load %p;  %b = load %q;  %c = load %p      ->      %a = load %p;  %b = load %q;  (%c is %a)
"""

from __future__ import annotations

from kbuild.compiler.analysis.pointers import origin_of
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, Op, Region, Value
from kbuild.compiler.ir.rewriter import Rewriter


class MergeSharedLoads(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function, {})
        self.loaded: dict[Value, tuple[Value, ...]] = {}  # by their addresses

    def rewrite_region(self, old: Region) -> Region:
        self.loaded = {}
        return super().rewrite_region(old)

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        origin = origin_of(op.operands[0]) if op.kind is ops.LOAD or op.kind is ops.STORE else None
        if op.kind is ops.LOAD and origin is ops.SHARED:
            address = self.get(op.operands[0])
            return self.loaded.get(address) or self.loaded.setdefault(address, super().rewrite(op))
        results = super().rewrite(op)
        if not (op.kind.is_pure or op.kind in (ops.LOAD, ops.DIFF_LOAD) or origin is ops.VARIABLE):
            self.loaded = {}
        return results
