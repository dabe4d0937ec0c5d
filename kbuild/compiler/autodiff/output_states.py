"""The state of a loop that stores it to an output in each iteration, which an operator's backward pass can just load.

    for %t { %h = a[%t] * %h + x[%t];  y[%t] = %h }      ->      in reverse:  %h = %t > 0 ? y[%t - 1] : its first value

That is right only if no element is stored twice, which is what `keeps_order` answers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

from kbuild.compiler.analysis.access import Access
from kbuild.compiler.analysis.paths import may_overlap, path_of
from kbuild.compiler.analysis.pointers import subscripts_of
from kbuild.compiler.analysis.uniformity import inputs_of
from kbuild.compiler.autodiff.overwrites import Overwrites
from kbuild.compiler.ir import control, ops
from kbuild.compiler.ir.nodes import Function, FunctionKind, Op, Value


class OutputState(NamedTuple):
    view: Value
    subscripts: tuple[Value, ...]  # of those values that change in the loop, they need only its counter
    is_late: bool  # whether an iteration stores the value that it passes on, and not the one that it was given


class OutputStates:
    def __init__(self, function: Function, access_of: Callable[[Function], Access]) -> None:
        self.function, self.access_of = function, access_of

    @cached_property
    def overwrites(self) -> Overwrites:
        return Overwrites(self.function, self.access_of)

    def of(self, loop: Op) -> dict[Value, OutputState]:
        """By the values that a counted loop carries. Only a kernel is sure to have run before its derivative does."""
        *iteration, end = loop.regions[0].ops
        if self.function.kind is not FunctionKind.KERNEL or end.kind is not ops.CONTINUE:
            return {}
        stores = {op.operands[1]: op for op in self._plain_stores(loop, iteration)}
        found = {}
        for given, passed_on in zip(control.carried(loop), end.operands, strict=True):
            if store := stores.get(given) or stores.get(passed_on):
                found[given] = OutputState(store.operands[0], subscripts_of(store), given not in stores)
        return found

    def _plain_stores(self, loop: Op, iteration: list[Op]) -> Iterator[Op]:
        """Those that the counter places, in tensors to which nothing is done but to store with a derivative."""
        changing = {*control.carried(loop), *(each for op in iteration if not op.kind.is_pure for each in op.results)}
        for op in iteration:
            if op.kind is ops.DIFF_STORE and changing.isdisjoint(inputs_of([op.operands[0], *subscripts_of(op)])):
                tensor = (*path_of(op.operands[0]), 0)
                others = (each.site.op for each in self.overwrites.accesses if may_overlap(each.tensor, tensor))
                if all(other.kind is ops.DIFF_STORE for other in others):
                    yield op
