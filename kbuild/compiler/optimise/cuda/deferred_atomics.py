"""Terms that a thread keeps in registers until its warp is together again, and can sum them.

    for { if %hit { add %t[%k], %v } }    ->    for { %sum = %hit ? %v : 0;  if any lane hit { add %t[%k], %sum } }

Those whose address never varies are kept until the kernel ends.
"""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

from kbuild.compiler.ir.nodes import Region, Value, constant
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import BOOL, DOUBLE, FLOAT, UINT, Type
from kbuild.compiler.optimise.cuda.gpu_ops import ACTING, PURE, helper
from kbuild.compiler.optimise.cuda.sums import Span, Sums, Terms

Keys = tuple[Value, ...]  # all that an address is worked out from, but for what never varies


class _Pending(NamedTuple):
    group: Span
    variables: dict[int, Value]  # by their offsets from the group's base


class _Batch(NamedTuple):
    pending: dict[Hashable, _Pending]
    used: Value  # a variable, like the keys
    keys: list[Value]


class DeferredAtomics:
    """`scope` is the region being built, at whose end they are sent. Groups and keys are those of the old function."""

    def __init__(self, rewriter: Rewriter, scope: Region) -> None:
        self.rewriter = rewriter
        self.builder = rewriter.builder
        self.scope = scope
        self.batches: dict[Keys, _Batch] = {}

    def _variable(self, type: Type, name: str) -> Value:
        with self.builder.inside(self.scope):
            return self.builder.variable(type, name, constant(type, -0.0))  # adding to +0.0 would not fold away

    def add(self, group: Span, values: dict[int, Value], keys: Keys = (), many: bool = False) -> None:
        """If it may run `many` times, each add passes what it lost to rounding on to the next, as in Kahan's sum."""
        builder = self.builder
        if keys not in self.batches:
            self.batches[keys] = _Batch({}, self._variable(BOOL, "used"), [self._variable(UINT, "key") for _ in keys])
        batch = self.batches[keys]
        builder.store(batch.used, constant(BOOL, True))
        for variable, key in zip(batch.keys, keys, strict=True):
            builder.store(variable, builder.cast(self.rewriter.get(key), UINT))

        def shape(value: Value) -> Hashable:
            """Equal for values that are computed alike in different regions."""
            op = None if value in keys else value.op
            return (op.kind, op.attribute, *map(shape, op.operands)) if op else value

        place = (
            group.access.tensor,
            shape(group.place.enabled),
            *((shape(atom), step) for atom, step in group.base.terms),
        )
        variables = batch.pending.setdefault((group.base.constant, *place), _Pending(group, {})).variables
        for offset, value in values.items():
            if offset not in variables:
                variables[offset] = self._variable(value.type, "sum")
            before = builder.load(variables[offset])
            lost = self._variable(value.type, "lost") if many and value.type in (FLOAT, DOUBLE) else None
            term = builder.add(value, builder.load(lost)) if lost else value
            builder.store(variables[offset], total := builder.add(before, term))
            if lost:
                builder.store(lost, *helper(builder, PURE, "lost_in", (), value.type, total, before, term))

    def send(self, sums: Sums, whole_warp: bool) -> None:
        """`whole_warp` promises that all of its lanes are here."""
        builder = self.builder
        for keys, batch in self.batches.items():
            if not keys:
                self._post(sums, batch, {}, None if whole_warp else ())
                continue
            (here,) = helper(builder, ACTING, "lanes_here", (), UINT)
            users = helper(builder, ACTING, "lanes_with", (), UINT, here, builder.load(batch.used))[0]
            with builder.when(builder.ne(users, 0)):
                adopted = [
                    helper(builder, ACTING, "adopt", (), UINT, here, users, builder.load(each))[0]
                    for each in batch.keys
                ]
                known = {key: builder.cast(value, key.type) for key, value in zip(keys, adopted, strict=True)}
                self._post(sums, batch, known, tuple(adopted))

    def _post(self, sums: Sums, batch: _Batch, known: dict[Value, Value], keys: Keys | None) -> None:
        builder, again = self.builder, partial(self.rewriter.recompute, known=known)
        for group, variables in batch.pending.values():
            sums.post(Terms.of(group, builder, again, {at: builder.load(each) for at, each in variables.items()}), keys)
        sums.send()
