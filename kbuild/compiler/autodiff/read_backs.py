"""Works out again the values that a function reads back from a tensor, where a backward pass cannot load them.

for j { y[j] = exp(x[j]) }                 for j { y[j] = exp(x[j]) }
for j { y[j] = y[j] / sum }        ->      for j { y[j] = recomputed(y[j], exp(x[j])) / sum }
"""

from __future__ import annotations

from collections.abc import Callable, Hashable

from kbuild.compiler.analysis.paths import Path, may_overlap
from kbuild.compiler.autodiff.activity import Activity
from kbuild.compiler.autodiff.gradient_effects import STORES
from kbuild.compiler.autodiff.needed_values import dependencies_in, needed_in, sources_of
from kbuild.compiler.autodiff.overwrites import Order, Overwrites
from kbuild.compiler.autodiff.stored_values import FirstValue, StoredValues
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, Op, Region, Value, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import UINT64
from kbuild.compiler.passes.tidy import tidied
from kbuild.diagnostics import Diagnostic, Note


def recover_read_backs(
    activity: Activity, overwrites: Overwrites, repeatable: Callable[[Op], Function | None]
) -> tuple[Function, set[Path]]:
    """The new function, and the tensors that its backward pass must see as they were before it ran."""
    needed = _needed(activity, overwrites)
    # A replay itself marks what an atomic operation gives.
    loads = [(each, each.load.site.op) for each in overwrites.orders]
    orders = [each for each, op in loads if op.result in needed and op.kind not in STORES]
    as_they_were = {load.tensor for load, earlier, later in orders if later and not earlier}
    while True:
        unseen = [
            each
            for each in orders
            if each.earlier and (each.later or any(may_overlap(each.load.tensor, other) for other in as_they_were))
        ]
        if not unseen:
            return activity.prepared, as_they_were
        function = tidied(_Recovery(activity.prepared, overwrites, unseen, repeatable).run())
        firsts = {op.attribute.tensor for op in function.body.walk() if isinstance(op.attribute, FirstValue)}
        if firsts <= as_they_were:
            return function, as_they_were
        as_they_were |= firsts


def _needed(activity: Activity, overwrites: Overwrites) -> set[Hashable]:
    """What the backward pass needs. For a value that it reads back, that includes all that may have been stored."""
    code = list(overwrites.sites)
    dependencies = dependencies_in(code)
    for store in (each for each in overwrites.accesses if each.stores):
        dependencies[store.tensor] += store.site.op.operands
    for load, earlier, _ in overwrites.orders:
        dependencies[load.site.op.result] += [load.tensor] if earlier else []
    return sources_of(needed_in(code, activity), dependencies)


class _Recovery(Rewriter):
    def __init__(
        self,
        function: Function,
        overwrites: Overwrites,
        unseen: list[Order],
        repeatable: Callable[[Op], Function | None],
    ) -> None:
        super().__init__(function, {})
        self.unseen = {each.load.site.op: each for each in unseen}
        self.stored = StoredValues(function, self.builder, overwrites, repeatable)
        self.counters: dict[Region, Value] = {}

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op.kind is ops.LOOP:
            self.counters[op.regions[0]] = self.builder.variable(UINT64, "iterations", zero(UINT64))
        results = super().rewrite(op)
        if op not in self.unseen:
            return results
        load, earlier, later = self.unseen[op]
        assert earlier
        reason = Diagnostic(
            "reverse mode cannot recover this value, since the function also writes it",
            op.span,
            "keep the value in a local or `groupshared` variable, or give each pass an output of its own",
            (Note("it may be written here", (later or earlier).site.op.span),),
        )
        value = self.stored.value_of(load, self.values, reason, 0)
        return (self.builder.value(ops.RECOMPUTED, results[0], value),)

    def enter_region(self, old: Region) -> None:
        if old in self.counters:
            count = self.values[self.stored.counts[old]] = self.builder.load(self.counters[old])
            self.builder.store(self.counters[old], self.builder.add(count, 1))
