"""Adds that many threads make to a few addresses: summed in registers, over the warp, and in a block's own table."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Region, SharedVariable, Value, constant, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import BOOL, UINT, VOID
from kbuild.compiler.optimise.cuda.gpu_ops import ACTING, PURE, WARP, Scalars, address, helper
from kbuild.compiler.optimise.cuda.grouping import Group
from kbuild.compiler.optimise.cuda.layouts import Layout
from kbuild.compiler.optimise.tensors import TensorPath

TABLE_BYTES = 4096  # a tensor that spans more is added to directly

_Getter = Callable[[Value], Value]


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
        self.keeps_tallies = bool(tables)  # then the kernel returns only at its end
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
        builder = self.builder
        for group, tensor, base, variables in self.tallies.values():
            with builder.when(self._again(group.enabled)):
                totals = {offset: builder.load(variable) for offset, variable in variables.items()}
                self.over_warp(group.access, self._again(tensor), base(self._again), totals, self.tiled)
        for table in self.tables.values():
            helper(builder, ACTING, "close_table", (), VOID, *table)

    def over_warp(self, access: Scalars, tensor: Value, base: Value, values: dict[int, Value], converged: bool) -> None:
        """Unless the warp is known to be all here, the lanes that are check that they have the same address."""
        builder = self.builder
        peers = constant(UINT, (1 << WARP) - 1) if converged else helper(builder, ACTING, "peers_at", (), UINT, base)[0]
        terms = builder.make(types.array(access.type, len(values)), [*values.values()])
        with builder.when(helper(builder, ACTING, "any_nonzero", (), BOOL, peers, terms)[0]):
            totals = {
                offset: helper(builder, ACTING, "sum_over", (), value.type, peers, value)[0]
                for offset, value in values.items()
            }
            with (
                builder.when(helper(builder, PURE, "leads", (), BOOL, peers)[0]),
                self.unless_in_table(access, lambda: base, totals),
            ):
                for offset, total in totals.items():
                    helper(
                        builder,
                        ACTING,
                        "add_unless_zero",
                        (),
                        VOID,
                        address(builder, tensor, base, offset, total.type),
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
