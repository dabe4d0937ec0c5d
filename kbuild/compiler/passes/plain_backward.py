"""Returns an entry point a backward kernel that takes `loadOnce` and `storeOnce` for `load` and `store`.

    kernel @f.bwd { if trusts_once { store ... } else { accumulate ... } }   ->   kernel @f.plain_bwd { accumulate ... }

An operator's gradient is then right wherever they stand. The optimiser still drops the atomics where it has a proof.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import FALSE, Function, FunctionKind, Module, Op, Value
from kbuild.compiler.ir.rewriter import Rewriter, reachable


def operator_backwards(module: Module, entry_kernels: Collection[str]) -> dict[str, Function]:
    """The kernel that gives each entry point its gradients, by the name of its primal."""
    found = {}
    for function in module.functions:  # a `.plain_bwd` comes after its `.bwd`
        primal, _, mode = function.name.rpartition(".")
        is_backward = function.kind is FunctionKind.KERNEL and mode in ("bwd", "plain_bwd")
        if is_backward and primal.partition("[")[0] in entry_kernels:
            found[primal] = function
    return found


def add_plain_backwards(module: Module, entry_kernels: Collection[str]) -> Module:
    trusts = OpSearch(lambda op: op.kind is ops.TRUSTS_ONCE)
    copies: dict[Function, Function] = {}
    for primal, kernel in operator_backwards(module, entry_kernels).items():
        for function in filter(trusts, reachable([kernel])):
            if function not in copies:
                copies[function] = _Distrust(function, copies).run()
        if kernel in copies:
            copies[kernel].name = f"{primal}.plain_bwd"
    return replace(module, functions=[*module.functions, *copies.values()])


class _Distrust(Rewriter):
    def rewrite(self, op: Op) -> tuple[Value, ...]:
        return (FALSE,) if op.kind is ops.TRUSTS_ONCE else super().rewrite(op)
