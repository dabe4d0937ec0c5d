"""Inlines the helpers that store to a tensor or may work out a subscript, as far as a budget goes.

%i = call @index;  call @put %y, %i      ->      %i = ...;  store (tensor_element %y, %i), ...
"""

from __future__ import annotations

from collections.abc import Sequence

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.pointers import stored_element
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, Value
from kbuild.compiler.ir.types import has_floats
from kbuild.compiler.passes.inline import Inliner, inlined_sizes
from kbuild.compiler.passes.promote import Promote

_MAX_INLINED_OPS = 2000


class StoreExposer:
    def __init__(self) -> None:
        self._stores = OpSearch(lambda op: stored_element(op) is not None)
        self._size = inlined_sizes()

    def exposed(self, kernel: Function) -> Function:
        budget = _MAX_INLINED_OPS

        def matters(callee: Function) -> bool:
            return (self._stores(callee) or not has_floats(callee.result)) and self._size(callee) <= budget

        def chosen(callee: Function, _: Sequence[Value]) -> bool:
            nonlocal budget
            if is_chosen := matters(callee):
                budget -= callee.size()
            return is_chosen

        calls = (op.attribute for op in kernel.body.walk() if op.kind is ops.CALL)
        if not (self._stores(kernel) and any(map(matters, calls))):
            return kernel
        return Promote(Inliner(chosen).inline(kernel), {}).run()
