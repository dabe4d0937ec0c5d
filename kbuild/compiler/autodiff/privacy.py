"""Whether the element that a thread reads back is one that no other thread stores to.

Between two barriers that holds in any kernel with no race. Across them it follows from a store's having no race:
threads whose elements differ there also differ in the accesses that are written like it.
"""

from __future__ import annotations

from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.uniformity import Uniformity, Varies, among_threads, inputs_of
from kbuild.compiler.autodiff.footprints import Footprint, Footprints, Trends, synchronises
from kbuild.compiler.autodiff.independence import Iterations, subscripted
from kbuild.compiler.autodiff.overwrites import Overwrites, TensorSite
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, FunctionKind, Op, is_constant


class Privacy:
    def __init__(self, function: Function, overwrites: Overwrites) -> None:
        self.function, self.overwrites, self.sites = function, overwrites, overwrites.sites
        self.synchronises = OpSearch(synchronises)
        self.barriers = [site.position for op, site in self.sites.items() if synchronises(op)]
        self.footprints = Footprints(self.sites)
        self.iterations = cache(Iterations)

    @cached_property
    def threads(self) -> Uniformity:
        return among_threads(self.function, is_called=self.function.kind is not FunctionKind.KERNEL)

    def holds(self, load: TensorSite, stores: list[TensorSite]) -> bool:
        """`stores` are all those to the load's tensor, and have as many subscripts."""
        every = [load, *stores]
        starts, ends = zip(*(self.overwrites.extent(each.site) for each in every), strict=True)
        if None in load.tensor or not any(min(starts) <= barrier <= max(ends) for barrier in self.barriers):
            return None not in load.tensor
        return any(self._tells_the_thread(store, every) for store in stores) or self._are_alike(every)

    def footprint(self, access: TensorSite) -> Footprint:
        return self.footprints.of(access.site, access.indices)

    def are_apart(self, loop: Op, accesses: Sequence[TensorSite]) -> bool:
        """Whether these accesses only reach one element in one iteration."""
        if loop.kind is not ops.FOR:
            return False
        iterations = self.iterations(loop)
        forms = [subscripted(iterations.facts, each.site.op, each.indices) for each in accesses]
        return iterations.never_share(forms, [loop])

    def _tells_the_thread(self, store: TensorSite, every: list[TensorSite]) -> bool:
        """Whether threads differ at the store only in fixed subscripts and in guards that every access has."""
        shape, site = self.footprints.shape, store.site
        for at, index in enumerate(store.indices):
            is_common = all(shape(each.indices[at]) == shape(index) for each in every)
            inputs = [each for each in inputs_of([index]) if not each.made_by(*ops.LAUNCH)]
            is_fixed = not any(map(self.overwrites.depths.get, inputs))
            if self.threads.of(index) & Varies.THREAD and not (is_common and is_fixed):
                return False
        return all(
            self.footprints.condition(holder, region) in self.footprint(each).conditions
            for holder, region in zip(site.around, site.regions[1:], strict=True)
            if self.threads.paths(holder) & Varies.THREAD
            for each in every
        )

    def _are_alike(self, every: list[TensorSite]) -> bool:
        """Whether each access stays within the footprint of a store, and no two threads share an element of those."""
        footprints = [self.footprint(each) for each in every]
        widest = [one for one in footprints[1:] if all(not other.covers(one) or other == one for other in footprints)]
        loops = {loop for each in every for loop in each.site.loops if self.synchronises(loop)}
        are_components = len({one.conditions for one in widest}) == 1 and self._differ_by_constants(every)
        return (
            all(any(one.covers(other) for one in widest) for other in footprints)
            and (are_components or any(each.issuperset(widest) for each in self._between_barriers(every[1:])))
            and all(self._keeps_its_elements(loop, every) for loop in loops)
        )

    def _between_barriers(self, stores: list[TensorSite]) -> list[set[Footprint]]:
        """The footprints that are stored to with no barrier between, and so by one thread to an element."""
        by_region: defaultdict[int, set[Footprint]] = defaultdict(set)
        for store in stores:
            first, last = (bisect(self.barriers, each) for each in self.overwrites.extent(store.site))
            by_region[first].update([self.footprint(store)] if first == last else [])
        return list(by_region.values())

    def _differ_by_constants(self, every: list[TensorSite]) -> bool:
        """Whether each subscript is written alike in all, or is a constant in all, as a vector's component is."""
        columns = zip(*(each.indices for each in every), strict=True)
        return all(
            len(set(map(self.footprints.shape, column))) == 1 or all(map(is_constant, column)) for column in columns
        )

    def _keeps_its_elements(self, loop: Op, accesses: list[TensorSite]) -> bool:
        """Whether no element passes from one thread to another as the loop goes on."""
        inside = [each for each in accesses if loop in each.site.around]
        trends, depth = Trends(loop, self.sites), len(self.sites[loop].chain)
        never_grow = all(trends.never_grows(each.site, each.indices, depth) for each in inside)
        return never_grow or self.are_apart(loop, inside)
