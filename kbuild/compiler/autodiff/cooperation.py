"""Finds the cooperation between threads that reverse mode cannot repeat.

It runs the iterations of a differentiated loop again, after later code has run, and passes barriers in the opposite
order.
"""

from __future__ import annotations

from collections import defaultdict

from kbuild.compiler.analysis.effects import Effects
from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.pointers import base_of
from kbuild.compiler.analysis.sites import Site, sites_in
from kbuild.compiler.analysis.uniformity import divergent_ops
from kbuild.compiler.autodiff.activity import Activity
from kbuild.compiler.autodiff.gradient_effects import STORES, memory_of
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Effect, Function, Op, SharedVariable, Value
from kbuild.compiler.ir.rewriter import reachable
from kbuild.compiler.ir.types import Pointer
from kbuild.diagnostics import Diagnostic

_BY_HAND = "write a `[BackwardDerivative]` for this function"

_Uses = tuple[list[SharedVariable], list[SharedVariable]]


class Cooperation:
    """The barriers, wave ops and shared memory of a prepared function.

    Only its calls with hand-written derivatives may hide barriers or shared memory.
    """

    def __init__(self, activity: Activity) -> None:
        self.activity = activity
        self.sites = sites_in(activity.prepared)
        self.divergent = divergent_ops(activity.prepared)
        self.replayed_from_start: set[Op] = set()  # loops that refill shared memory, which no checkpoint holds
        self.hazards = self._stale_loads() | self._divergent_waves()  # ops whose results a replay would get wrong

    def _replayed(self, site: Site) -> list[Op]:
        return [loop for loop in site.loops if self.activity.is_active(loop)]

    def _stale_loads(self) -> dict[Op, Diagnostic]:
        loads: defaultdict[SharedVariable, list[Site]] = defaultdict(list)
        stores: defaultdict[SharedVariable, list[Site]] = defaultdict(list)
        uses = _SharedUses(self.activity.prepared)
        for op, site in self.sites.items():
            loaded, stored = uses.of(op)
            for variable in loaded:
                loads[variable].append(site)
            for variable in stored:
                stores[variable].append(site)
        found = {}
        for variable, sites in loads.items():
            message = f"reverse mode cannot recover this value of `{variable.name}`, which is overwritten"
            for load in sites:
                if stores[variable] and not self._survives(load, stores[variable][0], stores[variable][-1]):
                    found[load.op] = Diagnostic(message, load.op.span, f"{_BY_HAND}, or read the value from its tensor")
        return found

    def _survives(self, load: Site, first_store: Site, last_store: Site) -> bool:
        """Whether a replay finds what the first run found."""
        loops = self._replayed(load)
        if not loops or last_store.position < self.sites[loops[0]].position:
            return True
        refills = loops[0] in first_store.around and loops[0] in last_store.around
        if refills and all(last_store.position < self.sites[inner].position for inner in loops[1:2]):
            self.replayed_from_start.add(loops[0])
            return True
        return False

    def _divergent_waves(self) -> dict[Op, Diagnostic]:
        """The wave ops in loops whose length may differ between threads, which would pair up wrongly on the way
        back.
        """
        message = "reverse mode cannot repeat this wave operation, in a loop whose length may differ between threads"
        return {
            op: Diagnostic(message, op.span, _BY_HAND)
            for op, site in self.sites.items()
            if op.results and op.kind.cooperates and self.divergent.intersection(self._replayed(site))
        }

    def mismatched_barrier(self) -> Diagnostic | None:
        """The error for a barrier that some threads may skip, if there is one.

        A thread that returns early misses the last barriers, and on the way back would pass the first too soon.
        """
        has_barrier = OpSearch(lambda op: op.kind is ops.BARRIER)
        barriers = [site for op, site in self.sites.items() if not op.regions and has_barrier(op)]
        guards = [[op for op in site.around if op.kind is ops.IF and op in self.divergent] for site in barriers]
        for site, guard in zip(barriers, guards, strict=True):
            if guard != guards[0] or self.divergent.intersection(self._replayed(site)):
                message = "reverse mode cannot undo this barrier, since threads may pass different numbers of them"
                return Diagnostic(message, site.op.span, f"let every thread reach each barrier, or {_BY_HAND}")
        return None


class _SharedUses:
    def __init__(self, function: Function) -> None:
        self.effects = Effects()
        # A pointer that cannot be followed may be into any variable whose address was kept.
        kept = [
            memory_of(operand)
            for each in reachable([function])
            for op in each.body.walk()
            if op.kind not in (ops.MEMBER, ops.OFFSET, ops.BITCAST, ops.CALL, ops.TEXT)
            for operand in (op.operands[1:] if op.kind is ops.LOAD or op.kind in STORES else op.operands)
            if isinstance(operand.type, Pointer)
        ]
        self.escaped = [memory for memory in dict.fromkeys(kept) if isinstance(memory, SharedVariable)]

    def of(self, op: Op) -> _Uses:
        """The shared variables that an op loads, and those that it stores. A callee that fills one does not load it."""
        loaded, stored = self._through_operands(op, ())
        if op.kind is ops.CALL:
            inner = [
                (each, function.parameters) for function in reachable([op.attribute]) for each in function.body.walk()
            ]
            uses = [self._through_operands(*each) for each in inner]
            filled = [variable for _, variables in uses for variable in variables]
            loaded += [variable for variables, _ in uses for variable in variables if variable not in filled]
            stored += filled
        return loaded if op.results else [], stored

    def _through_operands(self, op: Op, parameters: tuple[Value, ...]) -> _Uses:
        """Those uses that go through the op's operands, except `parameters`, which the caller accounts for."""
        if op.kind not in (ops.LOAD, ops.TEXT, ops.CALL, *STORES):
            return [], []
        pointers = [each for each in op.operands if isinstance(each.type, Pointer) and base_of(each) not in parameters]
        memories = list(map(memory_of, pointers))
        variables = [each for each in memories if isinstance(each, SharedVariable)]
        if "unknown" in memories:
            variables += self.escaped
        effects = self.effects.of(op)
        loaded = list(variables) if Effect.READS in effects else []
        stored = list(variables) if Effect.WRITES in effects else []
        return loaded, stored
