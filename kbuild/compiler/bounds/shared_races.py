"""Has a checked build on the CPU watch each access that may be to groupshared memory.

%v = load %p        =>      check_race [read] %p;  %v = load %p
"""

from __future__ import annotations

from kbuild.compiler.analysis.pointers import origin_of
from kbuild.compiler.bounds.names import FaultSites, site_of
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, Op, Value
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.passes.device_ops import CHECK_RACE

_KINDS = {ops.LOAD: "read", ops.STORE: "write", ops.ATOMIC: "atomic", ops.COMPARE_EXCHANGE: "atomic"}
_NEVER_SHARED = (ops.VARIABLE, ops.TENSOR_ELEMENT, ops.TENSOR_DATA)


def may_access_shared_memory(op: Op) -> bool:
    return op.kind in _KINDS and origin_of(op.operands[0]) not in _NEVER_SHARED


class WatchRaces(Rewriter):
    """The accesses must all be in the kernel's own body."""

    def __init__(self, kernel: Function, sites: FaultSites) -> None:
        super().__init__(kernel, {})
        self.sites = sites

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if may_access_shared_memory(op):
            site = self.sites.number(site_of(op.operands[0], op.span, 0))
            self.builder.op(CHECK_RACE, self.get(op.operands[0]), attribute=(site, _KINDS[op.kind]))
        return super().rewrite(op)
