"""Works out again the values that a function reads back from a tensor, where a backward pass cannot load them.

    for j { y[j] = exp(x[j]) }                 for j { y[j] = exp(x[j]) }
    for j { y[j] = y[j] / sum }        ->      for j { y[j] = recomputed(y[j], exp(x[j])) / sum }

The stores that come before the load run again for its one element, and write to a variable. Where the element tells
which iteration of a loop stored it, only that one runs. What cannot run again is marked `unrepeatable`.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, MutableMapping, Sequence
from functools import cache, cached_property, reduce

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.paths import Path, may_overlap
from kbuild.compiler.analysis.pointers import base_of, origin_of
from kbuild.compiler.analysis.sites import Site
from kbuild.compiler.autodiff.activity import Activity
from kbuild.compiler.autodiff.footprints import Footprint, Footprints, Trends, direction, synchronises
from kbuild.compiler.autodiff.independence import Iterations
from kbuild.compiler.autodiff.needed_values import dependencies_in, needed_in, sources_of
from kbuild.compiler.autodiff.overwrites import Order, Overwrites, TensorSite
from kbuild.compiler.autodiff.shared_accesses import shared_accesses, variable_of
from kbuild.compiler.indices.affine import Affines
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import carried, is_loop
from kbuild.compiler.ir.nodes import FALSE, TRUE, Function, Op, Value, is_constant, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import Pointer, Type, has_floats
from kbuild.compiler.passes.primal import plain_access
from kbuild.compiler.passes.tidy import tidied
from kbuild.diagnostics import Diagnostic, Note

_MAX_NESTING = 2  # of values that are worked out again for the sake of others


def recover_read_backs(
    activity: Activity, overwrites: Overwrites, repeatable: Callable[[Op], Function | None]
) -> tuple[Function, set[Path]]:
    """The new function, and the tensors that its backward pass must see as they were before it ran.

    `repeatable` gives what to call in the place of a call that changes nothing, with no derivative.
    """
    needed = needed_in(list(overwrites.sites), activity)
    orders = [each for each in overwrites.orders if each.load.site.op.result in needed]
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
        firsts = {op.attribute.tensor for op in function.body.walk() if isinstance(op.attribute, _FirstValue)}
        if firsts <= as_they_were:
            return function, as_they_were
        as_they_were |= firsts


class _FirstValue:
    """The attribute of a `detach` of an element as it was before the function ran."""

    def __init__(self, tensor: Path) -> None:
        self.tensor = tensor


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
        self.repeatable, self.sites = repeatable, overwrites.sites
        self.accesses = {each.site.op: each for each in overwrites.accesses}
        self.stores = [each for each in overwrites.accesses if each.stores]
        self.synchronises = OpSearch(synchronises)
        self.footprints = Footprints(self.sites)
        self.dependencies = dependencies_in(list(self.sites))
        self.affines = Affines()
        self.iterations = cache(Iterations)

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        results = super().rewrite(op)
        if op not in self.unseen:
            return results
        load, earlier, later = self.unseen[op]
        assert earlier
        reason = Diagnostic(
            "reverse mode cannot recover this value, since the function also writes it",
            op.span,
            "keep the value in a local or `groupshared` variable, and store it once",
            (Note("it may be written here", (later or earlier).site.op.span),),
        )
        value = self.value_of(load, self.values, reason, 0)
        return (self.builder.value(ops.RECOMPUTED, results[0], value),)

    def value_of(
        self, load: TensorSite, values: MutableMapping[Value, Value], reason: Diagnostic, nesting: int
    ) -> Value:
        """`values` has what stands for the values that are in scope at the load."""
        stores = self.stores_to(load)
        is_plain = all(each.tensor == load.tensor and len(each.indices) == len(load.indices) for each in stores)
        if nesting > _MAX_NESTING or not (load.indices and is_plain and self._is_private(load, stores)):
            return self.builder.value(ops.UNREPEATABLE, zero(load.site.op.result.type), attribute=reason)
        return _Element(self, load, values, reason, nesting).value()

    def stores_to(self, load: TensorSite) -> list[TensorSite]:
        return [each for each in self.stores if may_overlap(each.tensor, load.tensor)]

    def _is_private(self, load: TensorSite, stores: list[TensorSite]) -> bool:
        """Whether only the loading thread stores to the element.

        Between two barriers that holds in any kernel with no race. Across them, it holds if every access stays within
        the footprint of a store, and those stores are all written alike.
        """
        if None in load.tensor or not self.synchronises(self.original):
            return None not in load.tensor
        every = [load, *stores]
        footprints = [self.footprint(each) for each in every]
        widest = [one for one in footprints[1:] if all(not other.covers(one) or other == one for other in footprints)]
        loops = {loop for each in every for loop in each.site.loops if self.synchronises(loop)}
        return (
            all(any(one.covers(other) for one in widest) for other in footprints)
            and len({one.conditions for one in widest}) == 1
            and all(self._keeps_its_elements(loop, every) for loop in loops)
        )

    def _keeps_its_elements(self, loop: Op, accesses: list[TensorSite]) -> bool:
        """Whether no element passes from one thread to another as the loop goes on."""
        inside = [each for each in accesses if loop in each.site.around]
        trends = Trends(loop, self.sites)
        return all(trends.never_grows(each.site, each.indices, len(self.sites[loop].chain)) for each in inside) or (
            self.are_apart(loop, inside)
        )

    def footprint(self, access: TensorSite) -> Footprint:
        return self.footprints.of(access.site, access.indices)

    def are_apart(self, loop: Op, accesses: Sequence[TensorSite]) -> bool:
        """Whether these accesses only reach one element in one iteration."""
        if loop.kind is not ops.FOR:
            return False
        iterations = self.iterations(loop)
        return iterations.never_share([iterations.access(each.site.op, each.indices) for each in accesses], [loop])

    @cached_property
    def last_writes(self) -> dict[Hashable, int]:
        """The position of the last op that may change each local or shared variable."""
        found: dict[Hashable, int] = {
            base_of(operand): site.position
            for op, site in self.sites.items()
            if op.kind not in (ops.LOAD, ops.MEMBER, ops.OFFSET)
            for operand in op.operands
            if isinstance(operand.type, Pointer)
        }
        for variable, accesses in shared_accesses(self.original).items():
            found[variable] = max((each.site.position for each in accesses if each.stores), default=0)
        return found


class _Element(Rewriter):
    """Adds the code that follows one element up to a load of it."""

    def __init__(
        self,
        recovery: _Recovery,
        load: TensorSite,
        values: MutableMapping[Value, Value],
        reason: Diagnostic,
        nesting: int,
    ) -> None:
        self.recovery, self.load, self.reason, self.nesting = recovery, load, reason, nesting
        self.builder, self.callees, self.outer = recovery.builder, {}, values
        self.values = {}
        self.stores = {each.site.op: each for each in recovery.stores_to(load)}
        self.has_store = OpSearch(self.stores.__contains__)
        self.wanted = [self.get(each) for each in load.indices]
        site = load.site
        branches = [(op, arm) for op, arm in zip(site.around, site.regions[1:], strict=True) if op.kind is ops.IF]
        self.known = {self.get(op.operands[0]): TRUE if arm is op.regions[0] else FALSE for op, arm in branches}
        self.ranges = {self.get(op.regions[0].arguments[0]): self._range(op) for op in site.loops if op.kind is ops.FOR}
        self.is_storing = True  # false in a loop that is copied only for its results
        self.crossing: set[Hashable] = set()  # what passes from one iteration to another, and so between elements
        self.start = 0  # the position of the outermost op that is being copied

    def value(self) -> Value:
        builder, site = self.builder, self.load.site
        first = builder.value(ops.DETACH, self._loaded(site.op), attribute=_FirstValue(self.load.tensor))
        self.held = builder.variable(first.type, "element", first)
        for region, own in zip(site.regions, site.chain, strict=True):
            for op in filter(self.has_store, region.ops[: region.ops.index(own)]):
                self._afresh(op, self.rewrite)
            inside = [each for each in self.stores.values() if own in each.site.around]
            if is_loop(own) and inside and not self.recovery.are_apart(own, [self.load, *inside]):
                self._afresh(own, self._earlier_iterations)
        builder.span = site.op.span
        return builder.load(self.held)

    def _afresh(self, op: Op, copy: Callable[[Op], object]) -> None:
        """Later code takes the op's results from the original, which worked on every element."""
        self.start, self.values = self.recovery.sites[op].position, {}
        copy(op)
        self.values = {}

    def get(self, old: Value) -> Value:
        if old in self.values or is_constant(old):
            return super().get(old)
        value = self.outer[old]
        return self.builder.value(ops.DETACH, value) if has_floats(value.type) else value

    def operands(self, op: Op) -> list[Value]:
        return [self.get(each) for each in op.operands]

    def _unknown(self, type: Type) -> Value:
        return self.builder.value(ops.UNREPEATABLE, zero(type), attribute=self.reason)

    def _loaded(self, op: Op) -> Value:
        is_view = op.kind is ops.DIFF_LOAD
        return (
            plain_access(self.builder, op, self.operands(op))[0] if is_view else self.builder.load(*self.operands(op))
        )

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        kind = op.kind
        if op in self.stores:
            return self._store(op) if self.is_storing else ()
        if is_loop(op) and self.is_storing:
            self._storing_loop(op, self.get(op.operands[1]) if kind is ops.FOR else None)
            self.is_storing = False
            results = super().rewrite(op)
            self.is_storing = True
            return results
        if kind is ops.LOAD or kind is ops.DIFF_LOAD:
            return (self._load(op),)
        if kind is ops.CALL and (callee := self.recovery.repeatable(op)):
            return self.builder.call(callee, *self.operands(op))
        if (
            kind.is_pure
            or kind.terminates
            or op.regions
            or kind is ops.VARIABLE
            or (kind is ops.STORE and self._is_own(op.operands[0]))
        ):
            return tuple(self.known.get(each, each) for each in super().rewrite(op))
        for pointer in op.operands:
            if isinstance(pointer.type, Pointer) and self._is_own(pointer):
                self.builder.store(self.get(pointer), self._unknown(pointer.type.pointee))
        return tuple(self._unknown(each.type) for each in op.results)

    def _is_own(self, pointer: Value) -> bool:
        """Whether it leads into a variable that was declared in the copied code."""
        return origin_of(pointer) is ops.VARIABLE and base_of(pointer) in self.values

    def _store(self, op: Op) -> tuple[Value, ...]:
        builder, pairs = self.builder, zip(map(self.get, self.stores[op].indices), self.wanted, strict=True)
        with builder.when(reduce(builder.and_, (self._equals(*pair) for pair in pairs))):
            builder.store(self.held, self.get(op.operands[1]))
        return ()

    def _equals(self, first: Value, second: Value) -> Value:
        one, other = map(self.recovery.affines.of, (first, second))
        return (TRUE if one == other else FALSE) if one.terms == other.terms else self.builder.eq(first, second)

    def _load(self, op: Op) -> Value:
        recovery, pointer = self.recovery, op.operands[0]
        access = recovery.accesses.get(op)
        if access is None:
            changed = recovery.last_writes.get(variable_of(pointer) or base_of(pointer), 0)
            is_same = self._is_own(pointer) or changed < self.start
            return self.builder.value(ops.DETACH, self._loaded(op)) if is_same else self._unknown(op.result.type)
        if not recovery.stores_to(access):
            return self._loaded(op)
        if self._is_of_the_element(access):
            return self.builder.load(self.held)
        return recovery.value_of(access, ChainMap(self.values, self.outer), self.reason, self.nesting + 1)

    def _is_of_the_element(self, load: TensorSite) -> bool:
        """Whether the load's value only matters where it is of the element that is being followed."""
        result, address = load.site.op.result, self.recovery.footprint(load).address
        users = [each for each in self.stores.values() if result in self._sources([each.site])]
        return (
            self.is_storing
            and load.tensor == self.load.tensor
            and result not in self.crossing
            and all(self.recovery.footprint(each).address == address for each in users)
            and all(each.site.loops[: len(load.site.loops)] == load.site.loops for each in users)
        )

    def _sources(self, stores: Iterable[Site]) -> set[Hashable]:
        """What decides whether these stores run, where they go and what they store."""
        roots = [
            each
            for site in stores
            for op in site.chain
            for each in (
                self.stores[op].indices + op.operands[1:2]
                if op is site.op
                else op.operands[: 3 if op.kind is ops.FOR else 1]
            )
        ]
        return sources_of(roots, self.recovery.dependencies)

    # Loops.

    def _range(self, loop: Op) -> Hashable:
        return loop.attribute.test or ops.LT, *map(self.recovery.affines.of, self.operands(loop)[:3])

    def _earlier_iterations(self, loop: Op) -> None:
        if loop.kind is ops.FOR:
            self._storing_loop(loop, self.get(loop.regions[0].arguments[0]), is_cut_short=True)
        else:
            self.builder.store(self.held, self._unknown(self.load.site.op.result.type))

    def _storing_loop(self, loop: Op, stop: Value | None, is_cut_short: bool = False) -> None:
        stores = [each for each in self.stores.values() if loop in each.site.around]
        if not stores:
            return
        builder, (body,) = self.builder, loop.regions
        state = self._sources(each.site for each in stores).intersection(carried(loop))
        if stop is None:
            state = set(carried(loop))
        self.crossing |= sources_of(state, self.recovery.dependencies)
        if stop is None:
            super().rewrite(loop)
            return
        start, _, step, *initial = self.operands(loop)
        test = ops.NE if is_cut_short and loop.attribute.test else loop.attribute.test
        counter = None if state or not direction(loop) else self._counter_that_stores(loop, stores)
        if counter is None:
            hints = loop.attribute._replace(test=test)
            builder.for_(self.rewrite_region(body), start, stop, step, *initial, hints=hints)
            return
        is_run = not is_cut_short and self.ranges.get(counter) == self._range(loop)
        with builder.when(TRUE if is_run else self._is_iteration(loop, counter, stop, is_cut_short)):
            self.values |= {each: self._unknown(each.type) for each in carried(loop)} | {body.arguments[0]: counter}
            self.rewrite_all(body.ops[:-1])

    def _counter_that_stores(self, loop: Op, stores: list[TensorSite]) -> Value | None:
        """The counter in the only iteration that can store to the element, if a subscript tells it."""
        builder, iterations, counter = self.builder, self.recovery.iterations(loop), loop.regions[0].arguments[0]
        for at, wanted in enumerate(self.wanted):
            form, *others = {iterations.facts.affines.of(each.indices[at]) for each in stores}
            rest = [(atom, factor) for atom, factor in form.terms if atom is not counter]
            if (
                others
                or abs(form.coefficient(counter)) != 1
                or not all(iterations.is_invariant(atom) for atom, _ in rest)
            ):
                continue
            found = builder.sub(builder.cast(wanted, counter.type), form.constant)
            for atom, factor in rest:
                found = builder.sub(found, builder.mul(builder.cast(self._invariant(atom, loop), counter.type), factor))
            found = builder.mul(found, form.coefficient(counter))
            plain = self.recovery.affines.of(found).atom
            return plain if plain and plain.type is counter.type else found
        return None

    def _invariant(self, value: Value, loop: Op) -> Value:
        op = value.op
        if op is None or loop not in self.recovery.sites[op].around:
            return self.get(value)
        operands = [self._invariant(each, loop) for each in op.operands]
        return self.builder.value(op.kind, *operands, attribute=op.attribute)

    def _is_iteration(self, loop: Op, counter: Value, stop: Value, is_cut_short: bool) -> Value:
        builder, (start, _, step, *_) = self.builder, self.operands(loop)
        rises = direction(loop) > 0
        strictly = ops.LT if rises else ops.GT
        test = strictly if is_cut_short or loop.attribute.test in (None, ops.NE) else loop.attribute.test
        low, high, stride = (start, counter, step) if rises else (counter, start, builder.value(ops.NEG, step))
        is_reached = builder.and_(
            builder.value(ops.LE, low, high), builder.eq(builder.mod(builder.sub(high, low), stride), 0)
        )
        return builder.and_(is_reached, builder.value(test, counter, stop))
