"""Plans how reverse mode gets back what shared memory held in each iteration of a loop.

Code outside of loops keeps what it loaded. A loop runs its iterations again, last first, and for each variable:

| Its derivative                             | Then                                                        |
|--------------------------------------------|-------------------------------------------------------------|
| needs none of the values, as in a tree sum | the stores are skipped                                      |
| reads what the iteration stored, or older  | the stores run again, from what the loop left               |
| reads elements, then updates them in place | the stores are skipped, and a copy brings back the first    |
| reads what other iterations stored         | the variable is part of the loop's state, and checkpointed  |
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.sites import Site, sites_in
from kbuild.compiler.analysis.uniformity import divergent_ops
from kbuild.compiler.autodiff.activity import Activity
from kbuild.compiler.autodiff.checkpoints import shared_stack_depth
from kbuild.compiler.autodiff.footprints import Footprint, Footprints, Trends, synchronises
from kbuild.compiler.autodiff.independence import Iterations, subscripted
from kbuild.compiler.autodiff.needed_values import needed_in
from kbuild.compiler.autodiff.shared_accesses import SharedAccess, shared_accesses
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.control import is_loop, max_trip_count
from kbuild.compiler.ir.nodes import Function, Op, SharedVariable, Value
from kbuild.compiler.ir.rewriter import Rewriter

_MAX_COMPARED = 256  # accesses to one variable in one loop, whose pairs are compared


class Replay(NamedTuple):
    """What a loop's iterations do with shared memory when they run again."""

    skipped: frozenset[SharedVariable] = frozenset()  # they store to none of these
    stacks: tuple[tuple[SharedVariable, SharedVariable], ...] = ()  # each checkpointed variable, and its stack
    refills: bool = False  # they store to some
    may_keep_order: bool = True  # no value or adjoint passes between them that way


def plan_shared_state(activity: Activity, is_called: bool) -> Function:
    """The prepared function, with a `Replay` on its loops, and `save_shared` and `restore_shared` around them."""
    accesses = shared_accesses(activity.prepared)
    if not accesses or not any(is_loop(op) and activity.is_active(op) for op in activity.prepared.body.walk()):
        return activity.prepared
    return _Planner(activity, accesses, is_called).run()


class _Planner(Rewriter):
    def __init__(self, activity: Activity, accesses: dict[SharedVariable, list[SharedAccess]], is_called: bool) -> None:
        super().__init__(activity.prepared, {})
        self.activity, self.accesses, self.is_called = activity, accesses, is_called
        self.sites = sites_in(activity.prepared)
        self.footprints = Footprints(self.sites)
        self.synchronises = OpSearch(synchronises)
        self.skipped: frozenset[SharedVariable] = frozenset()  # by the loop around the op that is being copied

    @cached_property
    def divergent(self) -> set[Op]:
        return divergent_ops(self.original, self.is_called)

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if not (is_loop(op) and self.activity.is_active(op)):
            return super().rewrite(op)
        builder, plan = self.builder, _LoopPlan(self, op)
        copies = {each: (each, SharedVariable(f"saved_{each.name}", each.type, each.span)) for each in plan.restored}
        for variable in plan.as_on_entry:
            builder.op(ops.SAVE_SHARED, attribute=copies[variable])
        outer, self.skipped = self.skipped, frozenset(plan.skipped)
        results = super().rewrite(op)
        self.skipped = outer
        if is_loop(copy := builder.region.ops[-1]):  # or else it never ends
            copy.attribute = copy.attribute._replace(replay=plan.replay())
        for variable, pair in copies.items():
            if variable not in plan.as_on_entry:
                builder.op(ops.SAVE_SHARED, attribute=pair)
            builder.op(ops.RESTORE_SHARED, attribute=pair)
        return results


class _LoopPlan:
    def __init__(self, planner: _Planner, loop: Op) -> None:
        self.planner, self.loop, self.site = planner, loop, planner.sites[loop]
        self.depth = len(self.site.around) + 1  # how many ops are around those of its body
        self.skipped = set(planner.skipped)
        self.carried: list[SharedVariable] = []
        self.restored: list[SharedVariable] = []  # before the loop is reversed
        self.as_on_entry: list[SharedVariable] = []  # those of them that are not restored as the loop left them
        self.refills, self.may_keep_order = False, True
        needed = needed_in(list(loop.walk()), planner.activity)
        for variable, every in planner.accesses.items():
            inside = [each for each in every if loop in each.site.around]
            is_needed = any(each.loads and (each.pointer is None or variable in needed) for each in inside)
            self._choose(variable, inside, is_needed)

    def replay(self) -> Replay:
        size = sum(types.layout(each.type).size for each in self.carried)
        depth = shared_stack_depth(max(size, 1), max_trip_count(self.loop))
        stacks = [
            (each, SharedVariable(f"{each.name}_stack", types.array(each.type, depth), each.span))
            for each in self.carried
        ]
        return Replay(frozenset(self.skipped), tuple(stacks), self.refills, self.may_keep_order)

    def _choose(self, variable: SharedVariable, inside: list[SharedAccess], is_needed: bool) -> None:
        stores = [each for each in inside if each.stores]
        is_plain = all(each.pointer for each in inside) and len(inside) <= _MAX_COMPARED
        is_apart = bool(stores) and is_plain and self._iterations_are_apart(inside, [self.loop])
        if stores and not is_apart and (is_needed or variable in self.planner.activity.varied_shared):
            self.may_keep_order = False
        if variable in self.skipped:
            return
        if not is_needed:
            self.skipped.add(variable)
            self.refills |= not all(each.pointer for each in stores)
        elif is_plain and self._loads_own_stores(inside):
            self.refills = True
        elif not stores or (is_plain and self._is_refilled(inside)):
            self.refills |= bool(stores)
            self.restored += [variable] if self._is_overwritten_later(variable) else []
        elif is_apart and self._loads_only_old_values(inside):
            self.skipped.add(variable)
            self.restored.append(variable)
            self.as_on_entry.append(variable)
        else:
            self.carried.append(variable)
            self.may_keep_order = False

    def _footprint(self, access: SharedAccess) -> Footprint:
        assert access.pointer
        return self.planner.footprints.of(access.site, [access.pointer])

    def _is_covered(self, access: SharedAccess, earlier: Sequence[SharedAccess]) -> bool:
        """Whether the thread has stored the element earlier in the iteration, by one of these."""
        assert access.pointer
        wholes = [access.pointer]
        while step := wholes[-1].made_by(ops.MEMBER):
            wholes.append(step.operands[0])
        footprints = [self._footprint(access._replace(pointer=whole)) for whole in wholes]
        return any(
            not store.loads and store.site.position < access.site.position and self._footprint(store).covers(footprint)
            for store in earlier
            for footprint in footprints
        )

    def _loads_own_stores(self, inside: list[SharedAccess]) -> bool:
        return all(self._is_covered(each, inside) for each in inside if each.loads)

    def _is_refilled(self, inside: list[SharedAccess]) -> bool:
        """Whether each iteration first stores to elements that all earlier ones did, and then to no others."""
        first_load = next(each for each in inside if each.loads)
        fills = [each for each in inside if each.stores and self._ends_before(each, first_load)]
        trends, depth = Trends(self.loop, self.planner.sites), self._depth_around_all(inside)
        return all(
            trends.never_grows(self._place_of(each, fills), [each.pointer], depth)
            if each in fills
            else self._is_covered(each, fills)
            for each in inside
            if each.stores and each.pointer
        )

    def _depth_around_all(self, inside: list[SharedAccess]) -> int:
        """The body's depth, plus the branches that the whole block takes around every access.

        Those only leave out whole iterations.
        """
        depth, first = self.depth, inside[0].site
        for branch, arm in zip(first.around[depth:], first.regions[depth + 1 :], strict=True):
            holds_all = all(arm in each.site.regions for each in inside)
            if is_loop(branch) or branch in self.planner.divergent or not holds_all:
                break
            depth += 1
        return depth

    def _place_of(self, store: SharedAccess, fills: list[SharedAccess]) -> Site:
        """Its own, or that of the `if` around it if the other arm stores to the same element."""
        site, address = store.site, self._footprint(store).address
        others = [each for each in fills if each.site.regions[:-1] == site.regions[:-1] and each.site.excludes(site)]
        is_either_way = any(self._footprint(each).address == address for each in others)
        return self.planner.sites[site.around[-1]] if is_either_way else site

    def _ends_before(self, first: SharedAccess, second: SharedAccess) -> bool:
        """Whether, in one iteration, every run of the first comes before any of the second."""
        return first.site.position < second.site.position and not self._inner_loops(first) & self._inner_loops(second)

    def _inner_loops(self, access: SharedAccess) -> set[Op]:
        return set(filter(is_loop, access.site.around[self.depth :]))

    def _iterations_are_apart(self, inside: list[SharedAccess], loops: Sequence[Op]) -> bool:
        if self.planner.synchronises(self.loop) or any(loop.kind is not ops.FOR for loop in loops):
            return False
        routes = [_route(each.pointer) for each in inside if each.pointer]
        if None in routes:
            return False
        iterations = Iterations(self.loop)
        accesses = [
            subscripted(iterations.facts, each.site.op, route or ()) for each, route in zip(inside, routes, strict=True)
        ]
        return iterations.never_share(accesses, loops)

    def _loads_only_old_values(self, inside: list[SharedAccess]) -> bool:
        """Whether no load finds what the loop stored, given that its own iterations are apart."""
        loads, stores = [each for each in inside if each.loads], [each for each in inside if each.stores]
        for load in loads:
            for store in stores:
                common = list(self._inner_loops(load) & self._inner_loops(store))
                is_later = store.site.position > load.site.position
                if common and not self._iterations_are_apart([load, store], common):
                    return False
                if not (is_later or _differ_by_a_constant(self.planner.footprints, load, store)):
                    return False
        return True

    def _is_overwritten_later(self, variable: SharedVariable) -> bool:
        """Whether it is stored to after the loop, in the same iteration of any loop around that."""
        outer = self.site.loops[-1:]
        return any(
            each.stores
            and each.site.position > self.site.position
            and self.loop not in each.site.around
            and all(loop in each.site.around for loop in outer)
            for each in self.planner.accesses[variable]
        )


def _route(pointer: Value) -> list[Value] | None:
    """The indices that lead to a place in a variable; None if there is pointer arithmetic."""
    step = pointer.op
    assert step
    if step.kind is not ops.MEMBER:
        return [] if step.kind is ops.SHARED else None
    outer = _route(step.operands[0])
    return None if outer is None else [*outer, step.operands[1]]


def _differ_by_a_constant(footprints: Footprints, first: SharedAccess, second: SharedAccess) -> bool:
    """Whether they reach different elements in any one iteration, as the parts of a vector are."""
    assert first.pointer and second.pointer
    forms = [map(footprints.affines.of, _route(each) or ()) for each in (first.pointer, second.pointer)]
    pairs = zip(*forms, strict=False)
    differ = any(one.terms == other.terms and one.constant != other.constant for one, other in pairs)
    return differ and first.site.loops == second.site.loops
