"""Finds a plain read, change and write of one element, which loses updates if several threads make it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from kbuild.compiler.analysis.slices import all_sources
from kbuild.compiler.analysis.uniformity import Uniformity, Varies, inputs_of
from kbuild.compiler.indices.accesses import Access, Uses, tensor_uses
from kbuild.compiler.indices.dependence import Dependence
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.terms import TRUE, Term
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Op, Value, is_constant
from kbuild.diagnostics import Diagnostic, Span

CURE = "use an atomic operation, such as `InterlockedAdd`"


class Update(NamedTuple):
    store: Access
    name: str
    is_private: Term  # the condition under which no two threads make it to one element
    is_chosen_by_data: bool = False  # so that only the data can tell whether they do
    is_scatter: bool = False  # they may, and each has a change of its own to make

    @property
    def warning(self) -> Diagnostic:
        message = f"threads that choose the same element of `{self.name}` lose each other's updates"
        return Diagnostic(
            message, self.store.op.span, f"{CURE}, unless the subscripts never repeat", severity="warning"
        )


def find_updates(facts: Facts, uses: Uses) -> list[Update]:
    """A kernel that may hold a lock has none."""
    updates = []
    used = {operand for op in facts.sites for operand in op.operands}
    if any(
        op.kind in (ops.ATOMIC, ops.COMPARE_EXCHANGE, ops.TEXT) and not used.isdisjoint(op.results)
        for op in facts.sites
    ):
        return []
    for use in uses.values():
        loads = {access.op.result: access for access in use.accesses if access.kind == "read"}
        for store in (access for access in use.accesses if access.kind == "write" and loads):
            conditions = [guard.condition for guard in facts.paths[store.op].guards]
            is_changed, is_tested = (
                any(_is_same_place(facts, loads[each], store) for each in inputs_of(values) if each in loads)
                for values in (store.op.operands[1:], conditions)
            )
            # A flag that every thread may set, as in `if (!seen[k]) seen[k] = true`, comes out right.
            if is_changed or (is_tested and not is_constant(store.op.operands[1])):
                dependence = Dependence(facts, [store])
                update = Update(store, use.name, dependence.threads_never_meet if is_changed else TRUE)
                may_meet = bool(facts.indices) and not dependence.tells_threads_apart
                updates.append(_examined(facts, update, conditions) if may_meet else update)
    return updates


def find_scatters(facts: Facts) -> dict[Span | None, set[Span | None]]:
    """Where each scatter stores, with all the places where the kernel reads that tensor."""
    uses = tensor_uses(facts) or {}
    stores = [each.store for each in find_updates(facts, uses) if each.is_scatter]
    return {
        store.op.span: {each.op.span for each in uses[store.path].accesses if each.kind == "read"} for store in stores
    }


def _examined(facts: Facts, update: Update, conditions: list[Value]) -> Update:
    """Threads that all add one value, such as their warp's sum, may well mean it to count once."""
    store, threads = update.store, Uniformity(facts.function, lambda op: op.kind is ops.LOAD)
    has_lanes = any(kind is not ops.BLOCK_INDEX for kind, _ in facts.indices)

    def makers(values: Iterable[Value]) -> list[Op]:
        return [each.op for each in all_sources(values, facts.sites) if each.op]

    def has_data(values: Iterable[Value], differs: Varies) -> bool:
        loads = (op for op in makers(values) if op.kind is ops.LOAD)
        return any(threads.of(op.result) & differs for op in loads)

    def is_shared(op: Op) -> bool:
        return op.kind.cooperates or op.kind is ops.SHARED

    own, value = Varies.THREAD if has_lanes else Varies.BLOCK, store.op.operands[1]
    has_own_term = has_data([value, *conditions], own) and not any(map(is_shared, makers([value])))
    return update._replace(
        is_chosen_by_data=has_data(store.atoms, Varies.THREAD | Varies.BLOCK),
        is_scatter=has_own_term or has_data(store.atoms, own),
    )


def _is_same_place(facts: Facts, load: Access, store: Access) -> bool:
    """Whether the load is of the stored scalar, and not a value that all threads read before a barrier."""
    first, last = facts.sites[load.op].position, facts.sites[store.op].position
    is_parted = any(op.kind.cooperates and first < site.position < last for op, site in facts.sites.items())
    return load.subscripts == store.subscripts and load.component in (None, store.component) and not is_parted
