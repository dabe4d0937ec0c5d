"""Drops what only differentiation cares about.

%x = diff_load %view, %i      ->      %x = load (tensor_element (extract %view, 0), %i)
%y = detach %x                        (%y is %x)
"""

from __future__ import annotations

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Op, Value
from kbuild.compiler.ir.rewriter import Rewriter


def primal_element(builder: Builder, view: Value, subscripts: list[Value]) -> Value:
    return builder.value(ops.TENSOR_ELEMENT, builder.extract(view, 0), *subscripts)


class KeepPrimal(Rewriter):
    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op.kind is ops.DETACH or op.kind is ops.UNTRACKED:
            return tuple(self.operands(op))
        if op.kind is ops.DIFF_LOAD:
            view, *subscripts = self.operands(op)
            return (self.builder.load(primal_element(self.builder, view, subscripts)),)
        if op.kind is ops.DIFF_STORE:
            view, value, *subscripts = self.operands(op)
            self.builder.store(primal_element(self.builder, view, subscripts), value)
            return ()
        return super().rewrite(op)
