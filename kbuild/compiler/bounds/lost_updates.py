"""Finds a plain read, change and write of one element, which loses updates if several threads make it."""

from __future__ import annotations

from typing import NamedTuple

from kbuild.compiler.analysis.uniformity import inputs_of
from kbuild.compiler.indices.accesses import Access, Uses
from kbuild.compiler.indices.dependence import Dependence
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.launch import launch_index
from kbuild.compiler.indices.ranges import is_integer
from kbuild.compiler.indices.terms import Term
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Value
from kbuild.diagnostics import Diagnostic

CURE = "use an atomic operation, such as `InterlockedAdd`"


class Update(NamedTuple):
    store: Access
    name: str
    is_private: Term  # the condition under which no two threads make it to one element
    is_chosen_by_data: bool  # so that only the data can tell whether they do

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
            sources = [loads[each] for each in inputs_of(store.op.operands[1:]) if each in loads]
            if not any(_is_same_place(facts, load, store) for load in sources):
                continue
            dependence = Dependence(facts, [store])
            may_meet = bool(facts.indices) and not dependence.tells_threads_apart
            is_chosen_by_data = may_meet and any(map(_is_loaded_by_thread, store.atoms))
            updates.append(Update(store, use.name, dependence.threads_never_meet, is_chosen_by_data))
    return updates


def _is_same_place(facts: Facts, load: Access, store: Access) -> bool:
    """Whether the load is of the stored scalar, and not a value that all threads read before a barrier."""
    first, last = facts.sites[load.op].position, facts.sites[store.op].position
    is_parted = any(op.kind.cooperates and first < site.position < last for op, site in facts.sites.items())
    return (load.subscripts, load.component) == (store.subscripts, store.component) and not is_parted


def _is_loaded_by_thread(value: Value) -> bool:
    """Whether it comes from memory that different threads read at different places."""
    loads = [each.op for each in inputs_of([value]) if each.op and each.op.kind is ops.LOAD]
    return any(
        launch_index(each) or each.op is None or _is_loaded_by_thread(each)
        for load in loads
        for each in inputs_of(load.operands)
        if is_integer(each.type)
    )
