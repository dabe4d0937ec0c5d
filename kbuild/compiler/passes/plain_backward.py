"""Gives an entry point backward kernels of its own, which answer the questions that `.bwd` asks in another way.

    kernel @f.bwd { if trusts_once { store ... } else { accumulate ... } }   ->   kernel @f.plain_bwd { accumulate ... }

An operator's gradient is then right wherever `loadOnce` and `storeOnce` stand. The optimiser still drops the atomics
where it has a proof. `.ordered_bwd` also runs loops forwards or loads their state from outputs. It is only for the
optimiser, which must prove it right.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import FALSE, TRUE, Function, FunctionKind, Module, Op, OpKind, Value
from kbuild.compiler.ir.rewriter import Rewriter, reachable

ORDERED = "ordered_bwd"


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
    return _with_answer(module, entry_kernels, "plain_bwd", ops.TRUSTS_ONCE, FALSE)


def add_ordered_backwards(module: Module, entry_kernels: Collection[str]) -> Module:
    return _with_answer(module, entry_kernels, ORDERED, ops.KEEPS_ORDER, TRUE)


def _with_answer(module: Module, entry_kernels: Collection[str], mode: str, question: OpKind, answer: Value) -> Module:
    class Answering(Rewriter):
        def rewrite(self, op: Op) -> tuple[Value, ...]:
            return (answer,) if op.kind is question else super().rewrite(op)

    asks = OpSearch(lambda op: op.kind is question)
    copies: dict[Function, Function] = {}
    for primal, kernel in operator_backwards(module, entry_kernels).items():
        for function in filter(asks, reachable([kernel])):
            if function not in copies:
                copies[function] = Answering(function, copies).run()
        if kernel in copies:
            copies[kernel].name = f"{primal}.{mode}"
    return replace(module, functions=[*module.functions, *copies.values()])
