"""Works out again the values that a function reads back from a tensor, where a backward pass cannot load them.

    for j { y[j] = exp(x[j]) }                 for j { y[j] = exp(x[j]) }
    for j { y[j] = y[j] / sum }        ->      for j { y[j] = recomputed(y[j], exp(x[j])) / sum }

The stores that come before the load run again for its one element, and write to a variable. Where the element tells
which iteration of a loop stored it, only that one runs. What cannot run again is marked `unrepeatable`.
"""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Callable, Hashable, Iterator, MutableMapping, Sequence
from functools import cached_property, reduce

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.paths import Path, may_overlap
from kbuild.compiler.analysis.pointers import base_of, origin_of
from kbuild.compiler.analysis.sites import Site
from kbuild.compiler.autodiff.activity import Activity
from kbuild.compiler.autodiff.footprints import direction
from kbuild.compiler.autodiff.gradient_effects import STORES
from kbuild.compiler.autodiff.needed_values import dependencies_in, needed_in, sources_of
from kbuild.compiler.autodiff.overwrites import Order, Overwrites, TensorSite
from kbuild.compiler.autodiff.privacy import Privacy
from kbuild.compiler.autodiff.shared_accesses import shared_accesses, variable_of
from kbuild.compiler.indices.affine import Affines
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import carried, is_loop, steering_operands
from kbuild.compiler.ir.nodes import FALSE, TRUE, Function, Op, Region, Value, constant, is_constant, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import UINT64, Pointer, Type, has_floats
from kbuild.compiler.passes.exits import Exits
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
    needed = _needed(activity, overwrites)
    orders = [each for each in overwrites.orders if each.load.site.op.result in needed]
    orders = [
        each for each in orders if each.load.site.op.kind not in STORES
    ]  # a replay marks an atomic's result itself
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


def _needed(activity: Activity, overwrites: Overwrites) -> set[Hashable]:
    """What the backward pass needs. For a value that it reads back, that includes all that may have been stored."""
    code = list(overwrites.sites)
    dependencies = dependencies_in(code)
    for store in (each for each in overwrites.accesses if each.stores):
        dependencies[store.tensor] += store.site.op.operands
    for load, earlier, _ in overwrites.orders:
        dependencies[load.site.op.result] += [load.tensor] if earlier else []
    return sources_of(needed_in(code, activity), dependencies)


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
        self.repeatable, self.sites, self.extent = repeatable, overwrites.sites, overwrites.extent
        self.accesses = {each.site.op: each for each in overwrites.accesses}
        self.stores = [each for each in overwrites.accesses if each.stores]
        self.privacy = Privacy(function, overwrites)
        self.dependencies = dependencies_in(list(self.sites))
        self.affines = Affines()
        # For each general loop, a stand-in for the number of its iterations so far.
        self.counts = {op.regions[0]: Value(UINT64) for op in self.sites if op.kind is ops.LOOP}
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
        value = self.value_of(load, self.values, reason, 0)
        return (self.builder.value(ops.RECOMPUTED, results[0], value),)

    def rewrite_region(self, old: Region) -> Region:
        if old not in self.counters:
            return super().rewrite_region(old)
        builder, span = self.builder, self.builder.span
        with builder.inside(self.region_like(old)) as body:
            count = self.values[self.counts[old]] = builder.load(self.counters[old])
            builder.store(self.counters[old], builder.add(count, 1))
            self.rewrite_all(old.ops)
        builder.span = span
        return body

    def value_of(
        self, load: TensorSite, values: MutableMapping[Value, Value], reason: Diagnostic, nesting: int
    ) -> Value:
        """`values` has what stands for the values that are in scope at the load."""
        stores = self.stores_to(load)
        is_plain = all(each.tensor == load.tensor and len(each.indices) == len(load.indices) for each in stores)
        if nesting > _MAX_NESTING or not (load.indices and is_plain and self.privacy.holds(load, stores)):
            return self.builder.value(ops.UNREPEATABLE, zero(load.site.op.result.type), attribute=reason)
        return _Element(self, load, values, reason, nesting).value()

    def stores_to(self, load: TensorSite) -> list[TensorSite]:
        return [each for each in self.stores if may_overlap(each.tensor, load.tensor)]

    def differ(self, first: TensorSite, second: TensorSite) -> bool:
        """Whether some subscript is one constant in the first, and another in the second."""
        pairs = zip(first.indices, second.indices, strict=True)
        return any(
            is_constant(one) and is_constant(other) and self.affines.of(one) != self.affines.of(other)
            for one, other in pairs
        )

    @cached_property
    def writes(self) -> dict[Hashable, list[int]]:
        """The positions of the ops that may change each local or shared variable."""
        found: defaultdict[Hashable, list[int]] = defaultdict(list)
        for op, site in self.sites.items():
            for operand in op.operands if op.kind not in (ops.LOAD, ops.MEMBER, ops.OFFSET) else ():
                if isinstance(operand.type, Pointer):
                    found[base_of(operand)].append(site.position)
        for variable, accesses in shared_accesses(self.original).items():
            found[variable] = [each.site.position for each in accesses if each.stores]
        return found

    def window(self, first: Op, last: Op) -> range:
        """The positions of the stores that could change what an op reads, if it ran again within a later one.

        Until the next barrier, another thread's store could come first.
        """
        site = self.sites[first]
        later = site.region.ops[site.region.ops.index(last) + 1 :]
        barrier = next((op for op in later if op.kind in ops.BARRIERS), None)
        if barrier:
            return range(site.position, self.sites[barrier].position)
        return range(self.extent(site)[0], len(self.sites))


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
        self.stores = {each.site.op: each for each in recovery.stores_to(load) if not recovery.differ(each, load)}
        self.has_store = OpSearch(self.stores.__contains__)
        self.wanted = [self.get(each) for each in load.indices]
        site = load.site
        branches = [(op, arm) for op, arm in zip(site.around, site.regions[1:], strict=True) if op.kind is ops.IF]
        self.known = {self.get(op.operands[0]): TRUE if arm is op.regions[0] else FALSE for op, arm in branches}
        self.ranges = {self.get(op.regions[0].arguments[0]): self._range(op) for op in site.loops if op.kind is ops.FOR}
        self.is_storing = True  # false in a loop that is copied only for its results
        self.crossing: set[Hashable] = set()  # what passes from one iteration to another, and so between elements
        # For the outermost op that is being copied: its `_Recovery.window`, and what its stores need.
        self.window = range(0)
        self.needed: set[Hashable] = set()

    def value(self) -> Value:
        builder, site = self.builder, self.load.site
        first = builder.value(ops.DETACH, self._loaded(site.op), attribute=_FirstValue(self.load.tensor))
        self.held = builder.variable(first.type, "element", first)
        steps = list(self._steps())
        start = max(
            (at for at, (op, own) in enumerate(steps) if op is not own and self._sets_the_element(op)), default=0
        )
        for op, own in steps[start:]:
            self._afresh(op, own, self._earlier_iterations if op is own else self.rewrite)
        builder.span = site.op.span
        return builder.load(self.held)

    def _steps(self) -> Iterator[tuple[Op, Op]]:
        """Each op that may store to the element before the load, with the op of its region that holds the load."""
        site = self.load.site
        for region, own in zip(site.regions, site.chain, strict=True):
            yield from ((op, own) for op in region.ops[: region.ops.index(own)] if self.has_store(op))
            inside = [each for each in self.stores.values() if own in each.site.around]
            if is_loop(own) and inside and not self.recovery.privacy.are_apart(own, [self.load, *inside]):
                yield own, own

    def _sets_the_element(self, op: Op) -> bool:
        """Whether it surely stores to the element, with no need of what that held."""
        footprint, accesses = self.recovery.privacy.footprint, self.recovery.accesses
        stores = [each for each in self.stores.values() if op in each.site.chain]
        sources = [each.op for each in self._sources([each.site for each in stores]) if isinstance(each, Value)]
        loads = [accesses[each] for each in sources if each in accesses and op in accesses[each].site.around]
        is_afresh = not any(each.tensor == self.load.tensor for each in loads)
        return is_afresh and any(footprint(each).covers(footprint(self.load)) for each in stores)

    def _afresh(self, op: Op, last: Op, copy: Callable[[Op], object]) -> None:
        """Later code takes the op's results from the original, which worked on every element."""
        self.window, self.values = self.recovery.window(op, last), {}
        inside = [inner for region in op.regions for inner in region.walk()]
        steering = [each for inner in inside if inner.regions for each in steering_operands(inner)]
        stores = [self.stores[each].site for each in (op, *inside) if each in self.stores]
        self.needed = self._sources(stores) | sources_of(steering, self.recovery.dependencies)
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
            if self.needed.isdisjoint([*op.results, *map(base_of, _stored_pointers(op))]):
                return tuple(self._unknown(each.type) for each in op.results)
            self.is_storing = False
            results = super().rewrite(op)
            self.is_storing = True
            return results
        if kind is ops.LOAD or kind is ops.DIFF_LOAD:
            return (self._load(op) if op.result in self.needed else self._unknown(op.result.type),)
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
            writes = recovery.writes.get(variable_of(pointer) or base_of(pointer), ())
            # A nested element is worked out further on than its own window knows.
            is_changed = any(each in self.window or (self.nesting and each >= self.window.start) for each in writes)
            is_same = self._is_own(pointer) or not is_changed
            return self.builder.value(ops.DETACH, self._loaded(op)) if is_same else self._unknown(op.result.type)
        if not recovery.stores_to(access):
            return self._loaded(op)
        if self._is_of_the_element(access):
            return self.builder.load(self.held)
        return recovery.value_of(access, ChainMap(self.values, self.outer), self.reason, self.nesting + 1)

    def _is_of_the_element(self, load: TensorSite) -> bool:
        """Whether the load's value only matters where it is of the element that is being followed."""
        result, address = load.site.op.result, self.recovery.privacy.footprint(load).address
        users = [each for each in self.stores.values() if result in self._sources([each.site])]
        return (
            self.is_storing
            and load.tensor == self.load.tensor
            and result not in self.crossing
            and all(self.recovery.privacy.footprint(each).address == address for each in users)
            and all(each.site.loops[: len(load.site.loops)] == load.site.loops for each in users)
        )

    def _sources(self, stores: Sequence[Site]) -> set[Hashable]:
        """What decides whether these stores run, where they go and what they store."""
        roots = [each for site in stores for holder in site.around for each in steering_operands(holder)]
        roots += [each for site in stores for each in (*self.stores[site.op].indices, site.op.operands[1])]
        return sources_of(roots, self.recovery.dependencies)

    # Loops.

    def _range(self, loop: Op) -> Hashable:
        return loop.attribute.test or ops.LT, *map(self.recovery.affines.of, self.operands(loop)[:3])

    def _earlier_iterations(self, loop: Op) -> None:
        builder, (body,) = self.builder, loop.regions
        if self.nesting or body.ops[-1].kind is not ops.CONTINUE:  # the code would grow with each loop around it
            builder.store(self.held, self._unknown(self.load.site.op.result.type))
            return
        if loop.kind is ops.FOR:
            self._storing_loop(loop, self.get(body.arguments[0]), is_cut_short=True)
            return
        count = self.get(self.recovery.counts[body])
        self.crossing |= sources_of(carried(loop), self.recovery.dependencies)
        number = Value(count.type, "iteration")
        with builder.inside(Region(number, *self.region_like(body).arguments)) as counted:
            self.rewrite_all(op for op in body.ops if not Exits().of(op) or op.kind is ops.CONTINUE)
        builder.for_(counted, zero(count.type), count, constant(count.type, 1), *self.operands(loop))

    def _storing_loop(self, loop: Op, stop: Value | None, is_cut_short: bool = False) -> None:
        stores = [each for each in self.stores.values() if loop in each.site.around]
        if not stores:
            return
        builder, (body,) = self.builder, loop.regions
        state = self._sources([each.site for each in stores]).intersection(carried(loop))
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
        builder, iterations, counter = (
            self.builder,
            self.recovery.privacy.iterations(loop),
            loop.regions[0].arguments[0],
        )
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


def _stored_pointers(loop: Op) -> list[Value]:
    return [op.operands[0] for op in loop.regions[0].walk() if op.kind is ops.STORE]
