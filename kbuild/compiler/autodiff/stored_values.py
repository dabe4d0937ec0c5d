"""Code that works out what one element of a tensor holds at a load, without loading it.

The stores that come before the load run again for its one element, and write to a variable. Where the element tells
which iteration of a loop stored it, only that one runs. What cannot run again is marked `unrepeatable`.
"""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Callable, Hashable, Iterator, MutableMapping, Sequence
from functools import cached_property, reduce
from typing import NamedTuple

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.paths import Path, may_overlap
from kbuild.compiler.analysis.pointers import base_of, bases_written_by, origin_of
from kbuild.compiler.analysis.sites import Site
from kbuild.compiler.autodiff.footprints import direction
from kbuild.compiler.autodiff.needed_values import contents_of, dependencies_in, sources_of
from kbuild.compiler.autodiff.overwrites import Overwrites, TensorSite
from kbuild.compiler.autodiff.privacy import Privacy
from kbuild.compiler.autodiff.shared_accesses import shared_accesses
from kbuild.compiler.indices.affine import Affines
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.control import carried, is_loop, steering_operands
from kbuild.compiler.ir.nodes import FALSE, TRUE, Function, Op, Region, Value, constant, is_constant, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import UINT64, Pointer, Type, has_floats
from kbuild.compiler.passes.exits import Exits
from kbuild.compiler.passes.primal import plain_access
from kbuild.diagnostics import Diagnostic

_MAX_NESTING = 2  # of values that are worked out again for the sake of others


class FirstValue(NamedTuple):
    """The attribute of a `detach` of an element as it was before the function ran."""

    tensor: Path


class StoredValues:
    """`repeatable` gives what to call in the place of a call that changes nothing, with no derivative."""

    def __init__(
        self, function: Function, builder: Builder, overwrites: Overwrites, repeatable: Callable[[Op], Function | None]
    ) -> None:
        self.original, self.builder = function, builder
        self.repeatable, self.sites, self.extent = repeatable, overwrites.sites, overwrites.extent
        self.accesses = {each.site.op: each for each in overwrites.accesses}
        self.stores = [each for each in overwrites.accesses if each.stores]
        self.privacy = Privacy(function, overwrites)
        self.dependencies = dependencies_in(list(self.sites))
        self.affines = Affines()
        # For each general loop, a stand-in for the number of its iterations so far.
        self.counts = {op.regions[0]: Value(UINT64) for op in self.sites if op.kind is ops.LOOP}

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
            for base in bases_written_by(op):
                found[base].append(site.position)
        for variable, accesses in shared_accesses(self.original).items():
            found[variable] = [each.site.position for each in accesses if each.stores]
        return found

    def window(self, first: Op, last: Op, is_nested: bool) -> range:
        """The positions of the stores that could change what an op reads, if it ran again within a later one.

        Until the next barrier, another thread's store could come first. A nested element runs later still.
        """
        site = self.sites[first]
        later = site.region.ops[site.region.ops.index(last) + 1 :]
        barrier = next((op for op in later if op.kind in ops.BARRIERS), None)
        if barrier and not is_nested:
            return range(site.position, self.sites[barrier].position)
        return range(self.extent(site)[0], len(self.sites))


class _Element(Rewriter):
    """Adds the code that follows one element up to a load of it."""

    def __init__(
        self,
        stored: StoredValues,
        load: TensorSite,
        values: MutableMapping[Value, Value],
        reason: Diagnostic,
        nesting: int,
    ) -> None:
        self.stored, self.load, self.reason, self.nesting = stored, load, reason, nesting
        self.builder, self.callees, self.outer = stored.builder, {}, values
        self.values = {}
        self.stores = {each.site.op: each for each in stored.stores_to(load) if not stored.differ(each, load)}
        self.has_store = OpSearch(self.stores.__contains__)
        self.wanted = [self.get(each) for each in load.indices]
        site = load.site
        branches = [(op, arm) for op, arm in zip(site.around, site.regions[1:], strict=True) if op.kind is ops.IF]
        self.known = {self.get(op.operands[0]): TRUE if arm is op.regions[0] else FALSE for op, arm in branches}
        self.ranges = {self.get(op.regions[0].arguments[0]): self._range(op) for op in site.loops if op.kind is ops.FOR}
        self.is_storing = True  # false in a loop that is copied only for its results
        self.crossing: set[Hashable] = set()  # what passes from one iteration to another, and so between elements
        # For the outermost op that is being copied: its `StoredValues.window`, and what its stores need.
        self.window = range(0)
        self.needed: set[Hashable] = set()

    def value(self) -> Value:
        builder, site = self.builder, self.load.site
        first = builder.value(ops.DETACH, self._loaded(site.op), attribute=FirstValue(self.load.tensor))
        self.held = builder.variable(first.type, "element", first)
        steps = list(self._steps())
        sure = [at for at, (op, own) in enumerate(steps) if op is not own and self._sets_the_element(op)]
        for op, own in steps[max(sure, default=0) :]:
            self._afresh(op, own, self._earlier_iterations if op is own else self.rewrite)
        builder.span = site.op.span
        return builder.load(self.held)

    def _steps(self) -> Iterator[tuple[Op, Op]]:
        """Each op that may store to the element before the load, with the op of its region that holds the load."""
        site = self.load.site
        for region, own in zip(site.regions, site.chain, strict=True):
            yield from ((op, own) for op in region.ops[: region.ops.index(own)] if self.has_store(op))
            inside = [each for each in self.stores.values() if own in each.site.around]
            if is_loop(own) and inside and not self.stored.privacy.are_apart(own, [self.load, *inside]):
                yield own, own

    def _sets_the_element(self, op: Op) -> bool:
        """Whether it surely stores to the element, with no need of what that held."""
        footprint, accesses = self.stored.privacy.footprint, self.stored.accesses
        stores = [each for each in self.stores.values() if op in each.site.chain]
        sources = [each.op for each in self._sources([each.site for each in stores]) if isinstance(each, Value)]
        loads = [accesses[each] for each in sources if each in accesses and op in accesses[each].site.around]
        is_afresh = not any(each.tensor == self.load.tensor for each in loads)
        return is_afresh and any(footprint(each).covers(footprint(self.load)) for each in stores)

    def _afresh(self, op: Op, last: Op, copy: Callable[[Op], object]) -> None:
        """Later code takes the op's results from the original, which worked on every element."""
        self.window, self.values = self.stored.window(op, last, self.nesting > 0), {}
        _, *inside = op.walk()
        steering = [each for inner in inside if inner.regions for each in steering_operands(inner)]
        stores = [self.stores[each].site for each in (op, *inside) if each in self.stores]
        self.needed = self._sources(stores) | sources_of(steering, self.stored.dependencies)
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
        if op.kind is ops.DIFF_LOAD:
            return plain_access(self.builder, op, self.operands(op))[0]
        return self.builder.load(self.get(op.operands[0]))

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        kind = op.kind
        if op in self.stores:
            return self._store(op) if self.is_storing else ()
        if is_loop(op) and self.is_storing:
            return self._loop(op)
        if kind is ops.LOAD or kind is ops.DIFF_LOAD:
            return (self._load(op) if op.result in self.needed else self._unknown(op.result.type),)
        if kind is ops.CALL and (callee := self.stored.repeatable(op)):
            return self.builder.call(callee, *self.operands(op))
        is_harmless = kind.is_pure or kind.terminates or op.regions or kind is ops.VARIABLE
        if is_harmless or (kind is ops.STORE and self._is_own(op.operands[0])):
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
        one, other = map(self.stored.affines.of, (first, second))
        return (TRUE if one == other else FALSE) if one.terms == other.terms else self.builder.eq(first, second)

    def _load(self, op: Op) -> Value:
        stored, pointer = self.stored, op.operands[0]
        access = stored.accesses.get(op)
        if access is None:
            writes = stored.writes.get(contents_of(pointer), ())
            is_same = self._is_own(pointer) or not any(each in self.window for each in writes)
            return self.builder.value(ops.DETACH, self._loaded(op)) if is_same else self._unknown(op.result.type)
        if not stored.stores_to(access):
            return self._loaded(op)
        if self._is_of_the_element(access):
            return self.builder.load(self.held)
        return stored.value_of(access, ChainMap(self.values, self.outer), self.reason, self.nesting + 1)

    def _is_of_the_element(self, load: TensorSite) -> bool:
        """Whether the load's value only matters where it is of the element that is being followed."""
        result, address = load.site.op.result, self.stored.privacy.footprint(load).address
        users = [each for each in self.stores.values() if result in self._sources([each.site])]
        return (
            self.is_storing
            and load.tensor == self.load.tensor
            and result not in self.crossing
            and all(self.stored.privacy.footprint(each).address == address for each in users)
            and all(each.site.loops[: len(load.site.loops)] == load.site.loops for each in users)
        )

    def _sources(self, stores: Sequence[Site]) -> set[Hashable]:
        """What decides whether these stores run, where they go and what they store."""
        roots = [each for site in stores for holder in site.around for each in steering_operands(holder)]
        roots += [each for site in stores for each in (*self.stores[site.op].indices, site.op.operands[1])]
        return sources_of(roots, self.stored.dependencies)

    # Loops.

    def _loop(self, loop: Op) -> tuple[Value, ...]:
        """Copies it once for its stores to the element, and again for its results, which all the elements go into."""
        builder, variables = self.builder, self._variables_changed(loop)
        before = {variable: builder.load(variable) for variable in map(self.get, variables)}
        self._storing_loop(loop, self.get(loop.operands[1]) if loop.kind is ops.FOR else None)
        for variable, value in before.items():
            builder.store(variable, value)
        if self.needed.isdisjoint([*loop.results, *variables]):
            return tuple(self._unknown(each.type) for each in loop.results)
        self.is_storing = False
        results = super().rewrite(loop)
        self.is_storing = True
        return results

    def _variables_changed(self, loop: Op) -> list[Value]:
        """Those of the copied code's variables, from outside the loop, that it may change."""
        written = [base for op in loop.regions[0].walk() for base in bases_written_by(op)]
        bases = dict.fromkeys(filter(self._is_own, written))
        return [each for each in bases if each.op and loop not in self.stored.sites[each.op].around]

    def _range(self, loop: Op) -> Hashable:
        return loop.attribute.test or ops.LT, *map(self.stored.affines.of, self.operands(loop)[:3])

    def _earlier_iterations(self, loop: Op) -> None:
        builder, (body,) = self.builder, loop.regions
        if self.nesting or body.ops[-1].kind is not ops.CONTINUE:  # the code would grow with each loop around it
            builder.store(self.held, self._unknown(self.load.site.op.result.type))
            return
        if loop.kind is ops.FOR:
            self._storing_loop(loop, self.get(body.arguments[0]), is_cut_short=True)
            return
        count = self.get(self.stored.counts[body])
        self.crossing |= sources_of(carried(loop), self.stored.dependencies)
        number = Value(count.type, "iteration")
        with builder.inside(Region(number, *self.region_like(body).arguments)) as counted:
            self.rewrite_all(op for op in body.ops if not Exits().of(op) or op.kind is ops.CONTINUE)
        builder.for_(counted, zero(count.type), count, constant(count.type, 1), *self.operands(loop))

    def _storing_loop(self, loop: Op, stop: Value | None, is_cut_short: bool = False) -> None:
        stores = [each for each in self.stores.values() if loop in each.site.around]
        if not stores:
            return
        builder, (body,) = self.builder, loop.regions
        state: set[Hashable] = {*carried(loop), *self._variables_changed(loop)}
        if stop is not None:
            state &= self._sources([each.site for each in stores])
        self.crossing |= sources_of(state, self.stored.dependencies)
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
        builder, counter = self.builder, loop.regions[0].arguments[0]
        iterations = self.stored.privacy.iterations(loop)
        for at, wanted in enumerate(self.wanted):
            form, *others = {iterations.facts.affines.of(each.indices[at]) for each in stores}
            rest = [(atom, factor) for atom, factor in form.terms if atom is not counter]
            is_fixed = all(iterations.is_invariant(atom) for atom, _ in rest)
            if others or abs(form.coefficient(counter)) != 1 or not is_fixed:
                continue
            found = builder.sub(builder.cast(wanted, counter.type), form.constant)
            for atom, factor in rest:
                found = builder.sub(found, builder.mul(builder.cast(self._invariant(atom, loop), counter.type), factor))
            found = builder.mul(found, form.coefficient(counter))
            plain = self.stored.affines.of(found).atom
            return plain if plain and plain.type is counter.type else found
        return None

    def _invariant(self, value: Value, loop: Op) -> Value:
        op = value.op
        if op is None or loop not in self.stored.sites[op].around:
            return self.get(value)
        operands = [self._invariant(each, loop) for each in op.operands]
        return self.builder.value(op.kind, *operands, attribute=op.attribute)

    def _is_iteration(self, loop: Op, counter: Value, stop: Value, is_cut_short: bool) -> Value:
        builder, (start, _, step, *_) = self.builder, self.operands(loop)
        rises = direction(loop) > 0
        strictly = ops.LT if rises else ops.GT
        test = strictly if is_cut_short or loop.attribute.test in (None, ops.NE) else loop.attribute.test
        low, high, stride = (start, counter, step) if rises else (counter, start, builder.value(ops.NEG, step))
        has_started = builder.value(ops.LE, low, high)
        is_reached = builder.and_(has_started, builder.eq(builder.mod(builder.sub(high, low), stride), 0))
        return builder.and_(is_reached, builder.value(test, counter, stop))
