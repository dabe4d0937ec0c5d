"""Code in which a block's threads copy or clear a whole `groupshared` variable together."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from math import prod

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.collectives import Place, place_in_block
from kbuild.compiler.ir.nodes import Region, Value, constant, pointee, zero
from kbuild.compiler.ir.types import UINT, Array


class BlockCopies:
    """Unless the function has the `whole_block`, the threads that are there first count themselves."""

    def __init__(self, builder: Builder, whole_block: bool) -> None:
        self.builder, self.whole_block = builder, whole_block

    def copy(self, source: Value, target: Value) -> None:
        """It waits for the block before and after."""
        self.builder.op(ops.BARRIER)
        with self._each_element(source, target) as (original, copy):
            self.builder.store(copy, self.builder.load(original))
        self.builder.op(ops.BARRIER)

    def clear(self, target: Value) -> None:
        with self._each_element(target) as (element,):
            self.builder.store(element, zero(pointee(element)))

    def _place(self) -> Place:
        if self.whole_block:
            return place_in_block(self.builder)
        kinds = ops.BLOCK_PREFIX, ops.BLOCK_REDUCE
        return Place(*(self.builder.value(kind, constant(UINT, 1), attribute=ops.ADD) for kind in kinds))

    @contextmanager
    def _each_element(self, *variables: Value) -> Iterator[list[Value]]:
        """A loop over this thread's share of the elements. Yields the element's address in each variable."""
        builder, type, lengths = self.builder, pointee(variables[0]), []
        while isinstance(type, Array):
            lengths.append(type.length)
            type = type.element
        rank, threads = self._place()
        with builder.inside(Region(Value(UINT, "element"))) as body:
            strides = [prod(lengths[at + 1 :]) for at in range(len(lengths))]
            indices = [
                builder.mod(builder.div(body.arguments[0], by), n) for by, n in zip(strides, lengths, strict=True)
            ]
            yield [reduce(builder.member, indices, variable) for variable in variables]
        builder.for_(body, rank, constant(UINT, prod(lengths)), threads, hints=ops.Loop(test=ops.LT))
