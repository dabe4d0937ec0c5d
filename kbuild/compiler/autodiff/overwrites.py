"""Tensors that a function both writes and reads, where reverse mode might read the wrong generation of a value.

A backward pass changes no tensor, so it sees one either as it was before the kernel or as it was after. For a load that
needs neither, `read_backs.py` works the value out again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, cached_property
from itertools import takewhile
from typing import NamedTuple

from kbuild.compiler.analysis.access import Access
from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.paths import Path, may_overlap, path_of
from kbuild.compiler.analysis.pointers import source_of, subscripts_of
from kbuild.compiler.analysis.sites import Site, sites_in
from kbuild.compiler.autodiff.footprints import direction, synchronises
from kbuild.compiler.autodiff.gradient_effects import STORES
from kbuild.compiler.indices.affine import Affine, Affines
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import FALSE, TRUE, Function, Op, Value
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.tiles import corner_of
from kbuild.compiler.ir.types import BOOL, Pointer

_NOT_TENSORS = (ops.VARIABLE, ops.SHARED, ops.STATIC)


class _Subscript(NamedTuple):
    base: Hashable  # equal for values that are computed alike
    offset: int
    depth: int  # how many loops are around the innermost value that `base` is computed from


class TensorSite(NamedTuple):
    site: Site
    tensor: Path
    subscripts: tuple[_Subscript, ...]  # none where they are not known
    loads: bool
    stores: bool
    indices: tuple[Value, ...]  # of a plain load or store, as it has them

    @property
    def family(self) -> Hashable:
        """The key of its family. Two accesses in one family are to different elements unless their `offsets` agree."""
        return self.tensor, tuple(each.base if each.depth == 0 else ... for each in self.subscripts)

    @property
    def offsets(self) -> tuple[int, ...]:
        return tuple(each.offset for each in self.subscripts if each.depth == 0)


class Order(NamedTuple):
    """A load, with a store to its element that may come before it and one that may come after."""

    load: TensorSite
    earlier: TensorSite | None
    later: TensorSite | None


class _Family:
    """The stores of one family, in order."""

    def __init__(self) -> None:
        self.all: list[TensorSite] = []
        self.by_offsets: defaultdict[tuple[int, ...], list[TensorSite]] = defaultdict(list)


class Overwrites:
    """The tensor accesses of a prepared function. For `orders`, its calls with effects must all be hand-derived.

    If it is to be asked only `about` some ops, a barrier matters only where it may come between two of those.
    """

    def __init__(self, function: Function, access_of: Callable[[Function], Access], about: Sequence[Op] = ()) -> None:
        self.access_of = access_of
        self.sites = sites_in(function)
        self.depths: dict[Value, int] = {}
        self.ends: dict[Op, int] = {}  # the position of the last op in each loop
        for op, site in self.sites.items():
            self.depths |= dict.fromkeys(op.results, len(site.loops))
            self.depths |= {each: len(site.loops) + 1 for region in op.regions for each in region.arguments}
            self.ends |= dict.fromkeys(site.loops[:1], site.position)
        self.affines = Affines()
        self.shape = cache(self._shape)
        self._shapes: dict[Hashable, int] = {}
        # If they do, the element that one thread loads may be one that another stored, under any subscripts.
        self.threads_synchronise = any(map(OpSearch(synchronises), self._between(about) if about else [function]))
        self.accesses = [access for site in self.sites.values() for access in self._accesses_at(site)]

    def _between(self, several: Sequence[Op]) -> list[Op]:
        first, last = self.extent(self.sites[several[0]])[0], self.extent(self.sites[several[-1]])[1]
        return [op for op, site in self.sites.items() if first <= site.position <= last]

    def _shape(self, value: Value) -> tuple[Hashable, int]:
        op = value.op
        if op is None or not op.kind.is_pure:
            return value, self.depths.get(value, 0)
        shapes = [self.shape(operand) for operand in op.operands]
        key = self._shapes.setdefault((op.kind, op.attribute, *(shape for shape, _ in shapes)), len(self._shapes))
        return key, max((depth for _, depth in shapes), default=0)

    def _subscript(self, value: Value) -> _Subscript:
        form = self.affines.of(value)
        if abs(form.constant) >= 1 << 30:  # the distance to another such subscript could wrap
            form = Affine(((value, 1),))
        base = frozenset((self.shape(atom)[0], coefficient) for atom, coefficient in form.terms)
        return _Subscript(base, form.constant, max((self.shape(atom)[1] for atom in form.atoms), default=0))

    def _accesses_at(self, site: Site) -> Iterator[TensorSite]:
        op, kind = site.op, site.op.kind

        def access(tensor: Path, subscripts: tuple[Value, ...], loads: bool, stores: bool) -> TensorSite:
            known = not self.threads_synchronise and None not in tensor
            compared = tuple(map(self._subscript, subscripts)) if known else ()
            return TensorSite(site, tensor, compared, loads, stores, subscripts)

        if kind is ops.DIFF_ADD:
            yield access((*path_of(op.operands[0]), 0), (), False, True)
        elif kind is ops.DIFF_LOAD or kind is ops.DIFF_STORE:
            stores = kind is ops.DIFF_STORE
            yield access((*path_of(op.operands[0]), 0), subscripts_of(op), not stores, stores)
        elif kind in ops.TILE_ACCESSES:
            corner = corner_of(op)
            path = path_of(corner.operands[0])
            tensor = (*path, 0) if corner.kind is ops.DIFF_ELEMENT else path
            yield access(tensor, (), kind in ops.TILE_READS, kind in ops.TILE_WRITES)
        elif kind is ops.CALL:
            for each in self.access_of(op.attribute).tensors:
                position, *within = each.path
                if each.usage.loaded or each.usage.stored:
                    yield access((*path_of(op.operands[position]), *within), (), each.usage.loaded, each.usage.stored)
        elif kind is ops.LOAD or kind is ops.TEXT or kind in STORES:
            for pointer in op.operands if kind is ops.TEXT else op.operands[:1]:
                source = source_of(pointer) if isinstance(pointer.type, Pointer) else None
                uses = kind is not ops.STORE, kind is not ops.LOAD
                if source and source.kind in (ops.TENSOR_ELEMENT, ops.TENSOR_DATA):
                    whole = source is pointer.op and not all(uses)
                    yield access(path_of(source.operands[0]), source.operands[1:] if whole else (), *uses)
                elif isinstance(pointer.type, Pointer) and (source is None or source.kind not in _NOT_TENSORS):
                    yield access((None,), (), *uses)

    def extent(self, site: Site) -> tuple[int, int]:
        """The first and last positions of the outermost loop around it, or else its own."""
        loop = next(iter(site.loops), None)
        return (self.sites[loop].position, self.ends[loop]) if loop else (site.position, site.position)

    def last_load(self, tensor: Path) -> int:
        loads = [access for access in self.accesses if access.loads and may_overlap(access.tensor, tensor)]
        return loads[-1].site.position if loads else -1

    def cells(self) -> dict[Op, Hashable]:
        """Accesses to elements that stay the same throughout and that nothing else reaches, each with its element."""
        by_tensor: defaultdict[Path, list[TensorSite]] = defaultdict(list)
        for access in self.accesses:
            by_tensor[access.tensor].append(access)
        found: dict[Op, Hashable] = {}
        for tensor, accesses in by_tensor.items():
            first = accesses[0]
            if (
                any(access.stores for access in accesses)
                and 0 < len(first.offsets) == len(first.subscripts)
                and all(access.family == first.family for access in accesses)
                and not any(other != tensor and may_overlap(tensor, other) for other in by_tensor)
            ):
                found |= {access.site.op: (tensor, access.offsets) for access in accesses}
        return found

    @cached_property
    def _families(self) -> dict[Hashable, _Family]:
        families: defaultdict[Hashable, _Family] = defaultdict(_Family)
        for store in self.accesses:
            if store.stores:
                families[store.family].all.append(store)
                families[store.family].by_offsets[store.offsets].append(store)
        return families

    def is_overwritten(self, store: Op) -> bool:
        """Whether the thread may store to that element again."""
        return self._overwrites(next(self._accesses_at(self.sites[store])))[1] is not None

    @cached_property
    def orders(self) -> list[Order]:
        cells = self.cells()  # what is left of a forwarded load reads only its element's first value
        return [
            Order(load, None, load) if load.site.op in cells else Order(load, *self._overwrites(load))
            for load in self.accesses
            if load.loads and load.site.op.results
        ]

    def _overwrites(self, load: TensorSite) -> tuple[TensorSite | None, TensorSite | None]:
        """A store that may write the loaded element before the load, and one that may after."""
        start, end = self.extent(load.site)
        earlier = later = None
        for key, family in self._families.items():
            if may_overlap(load.tensor, family.all[0].tensor):
                stores = family.by_offsets[load.offsets] if key == load.family else family.all
                before = takewhile(lambda store: store.site.position <= end, stores)
                after = takewhile(lambda store: store.site.position >= start, reversed(stores))
                earlier = earlier or next((store for store in before if _order(load, store)[0]), None)
                later = later or next((store for store in after if _order(load, store)[1]), None)
            if earlier and later:
                break
        return earlier, later


def _order(load: TensorSite, store: TensorSite) -> tuple[bool, bool]:
    """Whether the store may write the loaded element before the load, and whether after."""
    shared = [one for one, other in zip(load.site.loops, store.site.loops, strict=False) if one is other]
    pairs = zip(load.subscripts, store.subscripts, strict=False) if load.tensor == store.tensor else ()
    gaps = [(one, one.offset - other.offset) for one, other in pairs if one.base == other.base]
    for depth in range(len(shared) + 1):
        if any(gap and subscript.depth <= depth for subscript, gap in gaps):
            return False, False
        if depth < len(shared):
            counter = shared[depth].regions[0].arguments[0] if shared[depth].kind is ops.FOR else None
            by_counter = frozenset([(counter, 1)])
            distance = next((gap for subscript, gap in gaps if subscript.base == by_counter), None)
            if distance != 0:
                ahead = distance * direction(shared[depth]) if distance else 0
                return ahead <= 0, ahead >= 0
    if store.site is load.site and not load.loads:
        return False, False  # it is one run of one store
    return store.site.position <= load.site.position, store.site.position >= load.site.position


class ForwardCells(Rewriter):
    """Forwards stores to loads: once an element has been stored, its loads read a variable instead."""

    def __init__(self, function: Function, cells: dict[Op, Hashable]) -> None:
        super().__init__(function, {})
        self.cells = cells
        self.variables: dict[Hashable, tuple[Value, Value]] = {}
        for op, cell in cells.items():
            if cell not in self.variables:
                held = op.result if op.results else op.operands[1]
                stored = self.builder.variable(BOOL, "stored", FALSE)
                self.variables[cell] = self.builder.variable(held.type), stored

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op not in self.cells:
            return super().rewrite(op)
        builder, (held, stored) = self.builder, self.variables[self.cells[op]]
        if not op.results:
            builder.store(held, self.get(op.operands[1]))
            builder.store(stored, TRUE)
            return super().rewrite(op)
        with builder.when(builder.not_(builder.load(stored))):
            builder.store(held, *super().rewrite(op))
        value = builder.load(held)
        return (value if op.kind is ops.DIFF_LOAD else builder.value(ops.DETACH, value),)
