"""Finds a plain read, change and write of one element, which loses updates if several threads make it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from kbuild.compiler.analysis.element_updates import are_alike, split_members
from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.analysis.pointers import base_of, origin_of
from kbuild.compiler.analysis.slices import all_sources
from kbuild.compiler.analysis.uniformity import Uniformity, Varies, inputs_of
from kbuild.compiler.indices.accesses import Access, Uses, tensor_uses
from kbuild.compiler.indices.dependence import Dependence
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.terms import TRUE, Term
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Op, Value, is_constant
from kbuild.compiler.ir.positions import positions_of
from kbuild.compiler.passes.separate_stores import SeparateStores
from kbuild.diagnostics import Diagnostic, Span

_CURE = "use an atomic operation, such as `InterlockedAdd`, unless the subscripts never repeat"


class Update(NamedTuple):
    store: Access
    name: str
    is_private: Term  # the condition under which no two threads make it to one element
    is_chosen_by_data: bool = False  # so that only the data can tell whether they do
    is_scatter: bool = False  # they may, and each has a change of its own to make


@dataclass
class Scatter:
    """The stores of one statement, which may go to several tensors."""

    name: str  # of the first
    paths: set[TensorPath] = field(default_factory=set)
    reads: set[Span | None] = field(default_factory=set)  # all the places where the kernel reads those tensors
    tests: set[Span | None] = field(default_factory=set)  # those where it reads the element to decide whether to store
    is_chosen_by_data: bool = False
    depends_on_data: bool = False  # for its element or its guard, so that no check before a launch can see it


def find_updates(facts: Facts, uses: Uses) -> list[Update]:
    """A kernel that may hold a lock has none."""
    used = {operand for op in facts.sites for operand in op.operands}
    locks = (op for op in facts.sites if op.kind in (*ops.ATOMICS, ops.TEXT) and op.attribute != ops.RETRIED)
    return [] if any(not used.isdisjoint(op.results) for op in locks) else _updates(facts, uses)


def warn_of_updates(facts: Facts, uses: Uses, updates: list[Update], warnings: list[Diagnostic]) -> None:
    """Adds a warning for each update of an element that data chooses, unless its place has one."""
    if any(use.changes_unseen for use in uses.values()):  # perhaps in a component that is chosen at run time
        facts = Facts(SeparateStores(facts.function, {}).run(), facts.condition)
        updates = find_updates(facts, tensor_uses(facts) or {})
    for update in (each for each in updates if each.is_chosen_by_data):
        span = update.store.op.span
        if not any(each.span == span and each.help == _CURE for each in warnings):
            message = f"threads that choose the same element of `{update.name}` lose each other's updates"
            warnings.append(Diagnostic(message, span, _CURE, severity="warning"))


def find_scatters(facts: Facts) -> dict[Span | None, Scatter]:
    """By where each stores. In a plain function, they are the updates of the views that all positions share."""
    uses, positions, found = tensor_uses(facts) or {}, positions_of(facts.function), dict[Span | None, Scatter]()
    for store, name, _, is_chosen_by_data, is_scatter in _updates(facts, uses):
        if positions.is_shared(store.path) if positions else is_scatter:
            scatter = found.setdefault(store.op.span, Scatter(name))
            sources = all_sources([*store.atoms, *_conditions(facts, store)], facts.sites)
            reads = [each for each in uses[store.path].accesses if each.kind == "read"]
            tests = [each for each in reads if each.op.result in sources and _is_same_place(facts, each, store)]
            scatter.paths.add(store.path)
            scatter.reads |= {each.op.span for each in reads}
            scatter.tests |= {each.op.span for each in tests}
            scatter.is_chosen_by_data |= is_chosen_by_data
            scatter.depends_on_data |= any(each.made_by(ops.LOAD) for each in sources)
    return found


def _updates(facts: Facts, uses: Uses) -> list[Update]:
    updates = []
    for use in uses.values():
        loads = [access for access in use.accesses if access.kind == "read"]
        for store in (access for access in use.accesses if access.kind == "write"):
            olds = {each.op.result for each in loads if _is_same_place(facts, each, store)}
            if not olds:
                continue
            value, conditions = store.op.operands[1], _conditions(facts, store)
            is_sure = not olds.isdisjoint(inputs_of([value]))
            # A flag that every thread may set, as in `if (!seen[k]) seen[k] = true`, comes out right.
            if is_sure or not (is_constant(value) or olds.isdisjoint(_sources(facts, [value, *conditions]))):
                dependence = Dependence(facts, [store])
                update = Update(store, use.name, dependence.threads_never_meet if is_sure else TRUE)
                may_meet = bool(facts.indices) and not dependence.tells_threads_apart
                updates.append(_examined(facts, update, conditions) if may_meet else update)
    return updates


def _sources(facts: Facts, values: list[Value]) -> set[Value]:
    """All that the values may depend on, also by way of a variable that stays in memory."""
    found = all_sources(values, facts.sites)
    stores = [op for op in facts.sites if op.kind is ops.STORE and origin_of(op.operands[0]) is ops.VARIABLE]
    stored = [op.operands[1] for op in stores if base_of(op.operands[0]) in found]
    return found | all_sources(stored, facts.sites) if stored else found


def _conditions(facts: Facts, store: Access) -> list[Value]:
    return [guard.condition for guard in facts.paths[store.op].guards]


def _examined(facts: Facts, update: Update, conditions: list[Value]) -> Update:
    """Threads that all add one value, such as their warp's sum, may well mean it to count once. A leader does not."""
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
    is_by_leader = any(threads.of(*pair) & Varies.THREAD for pair in facts.paths[store.op].equalities)
    return update._replace(
        is_chosen_by_data=has_data(store.atoms, Varies.THREAD | Varies.BLOCK),
        is_scatter=has_own_term or is_by_leader or has_data(store.atoms, own),
    )


def _is_same_place(facts: Facts, load: Access, store: Access) -> bool:
    """Whether the load is of the stored scalar, and not a value that all threads read before a barrier."""
    elements = [split_members(each.op.operands[0])[0] for each in (load, store)]
    is_same_element = load.subscripts == store.subscripts or are_alike(elements[:1], elements[1:], [])
    if not is_same_element or load.component not in (None, store.component):
        return False
    first, last = facts.sites[load.op].position, facts.sites[store.op].position
    return not any(op.kind.cooperates and first < site.position < last for op, site in facts.sites.items())
