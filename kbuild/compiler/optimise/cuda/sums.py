"""Adds that many threads make to a few addresses: summed over the warp, and in a block's own table."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.indices.affine import Affine, materialise
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.collectives import ALL_LANES
from kbuild.compiler.ir.nodes import FALSE, OpKind, Region, SharedVariable, Value, constant, zero
from kbuild.compiler.ir.types import BOOL, UINT, VOID, WARP, Scalar
from kbuild.compiler.optimise.cuda.gpu_ops import ACTING, PURE, READING, address, helper
from kbuild.compiler.optimise.cuda.lane_choices import by_lane, offset_by_lane
from kbuild.compiler.optimise.cuda.layouts import Layout
from kbuild.compiler.optimise.grouping import Group
from kbuild.compiler.optimise.scalar_accesses import Scalars

TABLE_BYTES = 4096  # a tensor that spans more is added to directly

Span = Group[Affine, int]  # accesses at constant offsets in bytes from one base


class Terms(NamedTuple):
    access: Scalars
    enabled: Value
    tensor: Value
    base: Value
    values: dict[int, Value]  # by their offsets from `base`

    @staticmethod
    def of(group: Span, builder: Builder, get: Callable[[Value], Value], values: dict[int, Value]) -> Terms:
        """`get` gives what stands here for one of the group's values."""
        offset = materialise(builder, group.base.substitute(get))
        return Terms(group.access, get(group.place.enabled), get(group.place.memory), offset, values)


class _Table(NamedTuple):
    memory: Value
    tensor: Value
    in_use: Value


class Sums:
    def __init__(
        self,
        builder: Builder,
        layouts: dict[TensorPath, Layout],
        tables: list[TensorPath],
        replicated: Iterable[TensorPath],
    ) -> None:
        self.builder = builder
        self.replicated = set(replicated)
        self.long_runs: set[TensorPath] = set()  # to one element of which a block may add many times
        self.posted: dict[tuple[tuple[Value, ...] | None, Scalar], list[Terms]] = {}  # each of one value
        self.tables: dict[TensorPath, _Table] = {}
        for path in tables:
            use = layouts[path].use
            scalar, tensor = use.scalar, self.parameter(path)
            sums = types.array(scalar, TABLE_BYTES // types.layout(scalar).size)
            memory = builder.value(ops.SHARED, attribute=SharedVariable(f"{use.name}_sums", sums))
            (in_use,) = helper(builder, ACTING, "open_table", (), UINT, memory, tensor)
            self.tables[path] = _Table(memory, tensor, in_use)

    def parameter(self, path: TensorPath) -> Value:
        return reduce(self.builder.extract, path[1:], self.builder.function.parameters[path[0]])

    def target(self, path: TensorPath, tensor: Value, kind: OpKind = READING) -> Value:
        """The tensor, or the block's replica of it. Unless pure, that is found anew at each use, to spare registers."""
        if path not in self.replicated:
            return tensor
        return helper(self.builder, kind, "own_replica", (), tensor.type, tensor)[0]

    def close_tables(self) -> None:
        """At the kernel's end, which all threads reach, since a kernel with tables has no other `return`."""
        for path, (memory, tensor, in_use) in self.tables.items():
            helper(self.builder, ACTING, "close_table", (), VOID, memory, self.target(path, tensor), in_use)

    def post(self, terms: Terms, keys: tuple[Value, ...] | None) -> None:
        """To be summed with the lanes that have the same `keys`. None promises the whole warp, and one address."""
        for offset, value in terms.values.items():
            self.posted.setdefault((keys, terms.access.type), []).append(terms._replace(values={offset: value}))

    def send(self) -> None:
        """All that was posted in one go, since finding the other lanes costs more than adding a term."""
        builder, posted, self.posted = self.builder, self.posted, {}
        for (keys, _), batch in posted.items():
            peers = ALL_LANES if keys is None else helper(builder, ACTING, "peers_with", (), UINT, *keys)[0]
            with builder.inside(Region()) as whole:
                for start in range(0, len(batch), WARP):
                    self._through_all_lanes(batch[start : start + WARP])
            with builder.inside(Region()) as partial:
                self._through_one_lane(peers, batch)
            builder.if_(builder.eq(peers, ALL_LANES), whole, partial)

    def _array(self, batch: list[Terms]) -> Value:
        values = [value for terms in batch for value in terms.values.values()]
        return self.builder.make(types.array(values[0].type, len(values)), values)

    def _through_all_lanes(self, batch: list[Terms]) -> None:
        """Lane n gets the total of the nth term, and adds it. One instruction serves all the tensors with no table."""
        builder = self.builder
        (total,) = helper(builder, ACTING, "sum_each", (), batch[0].access.type, self._array(batch))
        offsets = [builder.add(each.base, constant(UINT, min(each.values) % (1 << 32))) for each in batch]
        offset, has_one = offset_by_lane(builder, offsets), by_lane(builder, [*(each.enabled for each in batch), FALSE])
        for path in dict.fromkeys(each.access.tensor for each in batch if each.access.tensor in self.tables):
            table, is_own = self.tables[path], [constant(BOOL, each.access.tensor == path) for each in batch]
            is_in_table = builder.and_(builder.ne(table.in_use, 0), by_lane(builder, is_own))
            with builder.when(builder.ne(table.in_use, 0)), builder.when(builder.and_(has_one, is_in_table)):
                self._add_to_table(path, offset, {0: total})
            has_one = builder.and_(has_one, builder.not_(is_in_table))
        tensors = [self.target(each.access.tensor, each.tensor, PURE) for each in batch]
        starts = [address(builder, each, zero(UINT), 0, total.type) for each in tensors]
        with builder.when(has_one):
            (place,) = helper(builder, READING, "in_tensor", (), starts[0].type, by_lane(builder, starts), offset)
            helper(builder, ACTING, "add_unless_zero", (), VOID, place, total)

    def _through_one_lane(self, peers: Value, batch: list[Terms]) -> None:
        builder, array = self.builder, self._array(batch)
        totals = builder.members(*helper(builder, ACTING, "sum_over", (), array.type, peers, array))
        with builder.when(*helper(builder, PURE, "leads", (), BOOL, peers)):
            for terms, total in zip(batch, totals, strict=True):
                self._add(terms._replace(values=dict.fromkeys(terms.values, total)))

    def _add(self, terms: Terms) -> None:
        builder = self.builder
        with builder.when(terms.enabled), self.unless_in_table(terms.access, lambda: terms.base, terms.values):
            for offset, total in terms.values.items():
                place = address(builder, self.target(terms.access.tensor, terms.tensor), terms.base, offset, total.type)
                helper(builder, ACTING, "add_unless_zero", (), VOID, place, total)

    def _add_to_table(self, path: TensorPath, base: Value, values: dict[int, Value]) -> None:
        for offset, value in values.items():
            arguments = offset, int(path in self.long_runs)
            helper(self.builder, ACTING, "add_to_table", arguments, VOID, self.tables[path].memory, base, value)

    @contextmanager
    def unless_in_table(self, access: Scalars, base: Callable[[], Value], values: dict[int, Value]) -> Iterator[None]:
        """Adds the values to the block's table, or else does what the `with` block adds."""
        builder, table = self.builder, self.tables.get(access.tensor)
        if table is None:
            yield
            return
        with builder.inside(Region()) as private:
            self._add_to_table(access.tensor, base(), values)
        with builder.inside(Region()) as direct:
            yield
        builder.if_(builder.ne(table.in_use, 0), private, direct)
