"""Finds a plain read, change and write of one element, which loses updates if several threads make it."""

from __future__ import annotations

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from kbuild.compiler.analysis.element_updates import are_alike, split_members
from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.analysis.pointers import base_of, origin_of
from kbuild.compiler.analysis.slices import operands_in
from kbuild.compiler.analysis.uniformity import Uniformity, Varies, inputs_of
from kbuild.compiler.indices.accesses import Access, Uses, tensor_uses
from kbuild.compiler.indices.dependence import Dependence
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.launch import launch_index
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
    is_likely_shared: bool = False  # its element is looked up, or is the same for all of a block's threads
    depends_on_data: bool = False  # for its element or its guard, so that no check before a launch can see it


def find_updates(facts: Facts, uses: Uses) -> list[Update]:
    """A kernel that may hold a lock has none."""
    used = {operand for op in facts.sites for operand in op.operands}
    locks = (op for op in facts.sites if op.kind in (*ops.ATOMICS, ops.TEXT) and op.attribute != ops.RETRIED)
    return [] if any(not used.isdisjoint(op.results) for op in locks) else list(_Finder(facts, uses).updates())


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
    finder = _Finder(facts, uses)
    reads = {path: {each.span for each in loads} for path, loads in finder.loads.items()}
    for store, name, _, is_chosen_by_data, is_scatter in finder.updates():
        if positions.is_shared(store.path) if positions else is_scatter:
            scatter = found.setdefault(store.op.span, Scatter(name))
            deciding = finder.makers([*store.atoms, *finder.conditions(store)])
            scatter.paths.add(store.path)
            scatter.reads |= reads[store.path]
            scatter.tests |= {each.span for each in finder.loads_of(store, deciding)}
            scatter.is_chosen_by_data |= is_chosen_by_data
            is_looked_up = is_chosen_by_data and any(
                each.op and not launch_index(each) for each in inputs_of(store.atoms)
            )
            scatter.is_likely_shared |= is_looked_up or not finder.threads.of(*store.atoms) & Varies.THREAD
            scatter.depends_on_data |= any(each.kind is ops.LOAD for each in deciding)
    return found


class _Finder:
    def __init__(self, facts: Facts, uses: Uses) -> None:
        self.facts, self.uses, sites = facts, uses, facts.sites
        self.loads = {
            path: {each.op: each for each in use.accesses if each.kind == "read"} for path, use in uses.items()
        }
        self.meetings = [site.position for op, site in sites.items() if op.kind.cooperates]
        self.owners = {argument: op for op in sites for region in op.regions for argument in region.arguments}
        self.stored: defaultdict[Value, list[Value]] = defaultdict(list)  # in each variable that stays in memory
        for op in (op for op in sites if op.kind is ops.STORE and origin_of(op.operands[0]) is ops.VARIABLE):
            self.stored[base_of(op.operands[0])].append(op.operands[1])

    @cached_property
    def threads(self) -> Uniformity:
        return Uniformity(self.facts.function, lambda op: op.kind is ops.LOAD)

    def updates(self) -> Iterator[Update]:
        for use in (use for use in self.uses.values() if self.loads[use.path]):
            # A flag that every thread may set, as in `if (!seen[k]) seen[k] = true`, comes out right.
            for store in (
                each for each in use.accesses if each.kind == "write" and not is_constant(each.op.operands[1])
            ):
                value = store.op.operands[1]
                makers = self.makers([value, *self.conditions(store)])
                makers |= self.makers(
                    each for op in makers if op.kind is ops.VARIABLE for each in self.stored[op.result]
                )
                if olds := {load.result for load in self.loads_of(store, makers)}:
                    dependence, is_sure = Dependence(self.facts, [store]), not olds.isdisjoint(inputs_of([value]))
                    update = Update(store, use.name, dependence.threads_never_meet if is_sure else TRUE)
                    may_meet = bool(self.facts.indices) and not dependence.tells_threads_apart
                    yield self._examined(update) if may_meet else update

    def conditions(self, store: Access) -> list[Value]:
        return [guard.condition for guard in self.facts.paths[store.op].guards]

    def makers(self, values: Iterable[Value]) -> set[Op]:
        """The ops that the values may depend on. What a branch or a loop gives may depend on whatever it uses."""
        pending, found = list(values), set[Op]()
        for value in pending:
            if (op := value.op or self.owners.get(value)) and op not in found:
                found.add(op)
                pending += operands_in([op])
        return found

    def loads_of(self, store: Access, among: set[Op]) -> list[Op]:
        """Those that load the stored scalar, but for one that all threads make before a barrier."""
        loads, element = self.loads[store.path], split_members(store.op.operands[0])[0]

        def stretch(op: Op) -> int:
            return bisect(self.meetings, self.facts.sites[op].position)

        def is_same(load: Access) -> bool:
            own = split_members(load.op.operands[0])[0]
            is_same_element = load.subscripts == store.subscripts or are_alike([own], [element], [])
            return is_same_element and load.component in (None, store.component)

        return [op for op in among if op in loads and is_same(loads[op]) and stretch(op) >= stretch(store.op)]

    def _examined(self, update: Update) -> Update:
        """Threads that all add one value, such as their warp's sum, may mean it to count once. A leader does not."""
        store, facts, threads = update.store, self.facts, self.threads

        def has_data(values: Iterable[Value], differs: Varies) -> bool:
            return any(op.kind is ops.LOAD and threads.of(op.result) & differs for op in self.makers(values))

        has_lanes = any(kind is not ops.BLOCK_INDEX for kind, _ in facts.indices)
        own, value = Varies.THREAD if has_lanes else Varies.BLOCK, store.op.operands[1]
        is_shared = any(op.kind.cooperates or op.kind is ops.SHARED for op in self.makers([value]))
        has_own_term = has_data([value, *self.conditions(store)], own) and not is_shared
        is_by_leader = any(threads.of(*pair) & Varies.THREAD for pair in facts.paths[store.op].equalities)
        return update._replace(
            is_chosen_by_data=has_data(store.atoms, Varies.THREAD | Varies.BLOCK),
            is_scatter=has_own_term or is_by_leader or has_data(store.atoms, own),
        )
