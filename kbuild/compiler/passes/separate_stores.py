"""Prepares a copy of a function, which never runs, so that its canonical form shows each store to a tensor.

    store (member %y[%k], %c), %v      ->      store (member %y[%k, %c], 0), %v;  after_store

That form would merge stores that end both arms of a branch, and cannot place a component that is chosen at run time.
"""

from __future__ import annotations

from kbuild.compiler.analysis.pointers import tensor_of
from kbuild.compiler.ir import ops, rules
from kbuild.compiler.ir.nodes import Constant, Op, OpKind, Value
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import MAX_RANK, UINT

_AFTER_STORE = OpKind("after_store", rules.fixed([]), ops.WRITES)


class SeparateStores(Rewriter):
    def rewrite(self, op: Op) -> tuple[Value, ...]:
        builder = self.builder
        if op.kind is ops.MEMBER and not isinstance(op.operands[1], Constant):
            whole, component = self.operands(op)
            if (element := whole.made_by(ops.TENSOR_ELEMENT)) and len(element.operands) <= MAX_RANK:
                whole = builder.value(ops.TENSOR_ELEMENT, *element.operands, builder.cast(component, UINT))
                return (builder.member(whole, 0),)
        results = super().rewrite(op)
        if op.kind is ops.STORE and tensor_of(op.operands[0]):
            builder.op(_AFTER_STORE)
        return results
