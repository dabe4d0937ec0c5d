"""Adds that many threads make to a few addresses: summed in registers, over the warp, and in a block's own table."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Region, SharedVariable, Value, constant, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import BOOL, UINT, VOID, Scalar
from kbuild.compiler.optimise.cuda.gpu_ops import ACTING, PURE, WARP, Scalars, address, helper
from kbuild.compiler.optimise.cuda.grouping import Group
from kbuild.compiler.optimise.cuda.layouts import Layout

TABLE_BYTES = 4096  # a tensor that spans more is added to directly

_Getter = Callable[[Value], Value]


class Terms(NamedTuple):
    access: Scalars
    enabled: Value
    tensor: Value
    base: Value
    values: dict[int, Value]  # by their offsets from `base`


class _Tally(NamedTuple):
    group: Group
    tensor: Value
    base: Callable[[_Getter], Value]
    variables: dict[int, Value]


class _Table(NamedTuple):
    memory: Value
    tensor: Value
    in_use: Value


class Sums:
    def __init__(
        self, rewriter: Rewriter, layouts: dict[TensorPath, Layout], tables: list[TensorPath], tiled: bool
    ) -> None:
        self.rewriter = rewriter
        self.builder = builder = rewriter.builder
        self.tiled = tiled
        self.posted: dict[tuple[tuple[Value, ...], Scalar], list[Terms]] = {}
        self.tallies: dict[Hashable, _Tally] = {}
        self.tables: dict[TensorPath, _Table] = {}
        for path in tables:
            use = layouts[path].use
            scalar, tensor = types.scalar_of(use.type.element), builder.function.parameters[path[0]]
            assert scalar
            for index in path[1:]:
                tensor = builder.extract(tensor, index)
            table = SharedVariable(f"{use.name}_sums", types.array(scalar, TABLE_BYTES // types.layout(scalar).size))
            memory = builder.value(ops.SHARED, attribute=table)
            self.tables[path] = _Table(memory, tensor, *helper(builder, ACTING, "open_table", (), UINT, memory, tensor))

    def tally(self, group: Group, tensor: Value, values: dict[int, Value], base: Callable[[_Getter], Value]) -> None:
        builder = self.builder
        key = (
            group.access.tensor,
            self._shape(group.enabled),
            tuple((self._shape(atom), factor) for atom, factor in group.base.terms),
        )
        variables = self.tallies.setdefault(key, _Tally(group, tensor, base, {})).variables
        for offset, value in values.items():
            if offset not in variables:
                with builder.inside(builder.function.body):
                    variables[offset] = builder.variable(value.type, "sum", zero(value.type))
            builder.store(variables[offset], builder.add(builder.load(variables[offset]), value))

    def _shape(self, value: Value) -> Hashable:
        """Equal for values that are computed alike in different regions."""
        return (value.op.kind, value.op.attribute, *map(self._shape, value.op.operands)) if value.op else value

    def _again(self, value: Value) -> Value:
        """A value that never varies, computed here."""
        if value.op is None:
            return self.rewriter.get(value)
        return self.builder.value(value.op.kind, *map(self._again, value.op.operands), attribute=value.op.attribute)

    def flush(self) -> None:
        """At the kernel's end, which all threads reach, since a kernel with tables has no other `return`."""
        builder = self.builder
        for group, tensor, base, variables in self.tallies.values():
            totals = {offset: builder.load(variable) for offset, variable in variables.items()}
            terms = Terms(group.access, self._again(group.enabled), self._again(tensor), base(self._again), totals)
            self.post(terms, () if self.tiled else (zero(UINT),))
        self.send()
        for table in self.tables.values():
            helper(builder, ACTING, "close_table", (), VOID, *table)

    def post(self, terms: Terms, keys: tuple[Value, ...]) -> None:
        """To be summed with the lanes that have the same `keys`; with none, the whole warp is known to be here."""
        self.posted.setdefault((keys, terms.access.type), []).append(terms)

    def send(self) -> None:
        """All that was posted in one go, since finding the other lanes costs more than adding a term."""
        builder, posted, self.posted = self.builder, self.posted, {}
        for (keys, type), batch in posted.items():
            peers = (
                helper(builder, ACTING, "peers_with", (), UINT, *keys)[0] if keys else constant(UINT, (1 << WARP) - 1)
            )
            values = [value for terms in batch for value in terms.values.values()]
            array = builder.make(types.array(type, len(values)), values)
            totals = iter(builder.members(helper(builder, ACTING, "sum_over", (), array.type, peers, array)[0]))
            with builder.when(helper(builder, PURE, "leads", (), BOOL, peers)[0]):
                for terms in batch:
                    self._add(terms._replace(values=dict(zip(terms.values, totals, strict=False))))

    def _add(self, terms: Terms) -> None:
        builder = self.builder
        with builder.when(terms.enabled), self.unless_in_table(terms.access, lambda: terms.base, terms.values):
            for offset, total in terms.values.items():
                helper(
                    builder,
                    ACTING,
                    "add_unless_zero",
                    (),
                    VOID,
                    address(builder, terms.tensor, terms.base, offset, total.type),
                    total,
                )

    @contextmanager
    def unless_in_table(self, access: Scalars, base: Callable[[], Value], values: dict[int, Value]) -> Iterator[None]:
        """Adds the values to the block's table, or else does what the `with` block adds."""
        builder, table = self.builder, self.tables.get(access.tensor)
        if table is None:
            yield
            return
        with builder.inside(Region()) as private:
            for offset, value in values.items():
                (place,) = helper(builder, PURE, "table_at", (offset,), types.pointer(value.type), table.memory, base())
                helper(builder, ACTING, "add_unless_zero", (), VOID, place, value)
        with builder.inside(Region()) as direct:
            yield
        builder.if_(builder.ne(table.in_use, 0), private, direct)
