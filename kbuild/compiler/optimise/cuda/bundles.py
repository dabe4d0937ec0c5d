"""A tiled variant that runs many calls of a plain function in one launch, for `foreach`.

    %x, block_index      ->      %item = the last whose first block is at most block_index
                                 %x with the item's address, block_index - %item.first_block

The calls differ only in their tensors' addresses and in their number of positions.
"""

from __future__ import annotations

from typing import NamedTuple

from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Function, Op, Value, constant
from kbuild.compiler.ir.positions import COUNT
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import UINT, UINT64, Field, Struct
from kbuild.compiler.optimise.cuda.gpu_ops import PURE, helper
from kbuild.compiler.passes.tidy import tidy

MAX_PARAMETER_BYTES = 4096  # that every toolkit and driver allows
_FEWEST_ITEMS = 4


class Bundle(NamedTuple):
    kernel: Function  # it takes the items in the place of the variant's extent
    capacity: int


def bundled(variant: Function, tensors: list[TensorPath]) -> Bundle | None:
    """None if the variant's own parameters leave no room. An item is a `kb::host::Item`, and an address a tensor."""
    addresses = Field("addresses", types.array(UINT64, len(tensors)))
    item = Struct("Item", (Field("first_block", UINT), Field("count", UINT), addresses))
    own = [*(each.type for each in variant.parameters[:-1]), UINT64]  # with the pointer for its faults
    capacity = (MAX_PARAMETER_BYTES - types.record_layout(own).size) // types.layout(item).size
    if capacity < _FEWEST_ITEMS:
        return None
    return Bundle(tidy(_Bundler(variant, tensors, types.array(item, capacity)).run()), capacity)


class _Bundler(Rewriter):
    def __init__(self, variant: Function, tensors: list[TensorPath], items_type: types.Array) -> None:
        super().__init__(variant, {})
        builder, items = self.builder, Value(items_type, "items")
        builder.function.body.arguments = (*builder.function.parameters[:-1], items)
        block = builder.value(ops.BLOCK_INDEX, attribute=0)
        first_block, count, addresses = builder.members(builder.extract(items, self._search(items, block)))
        self.block = builder.sub(block, first_block)
        for index, (position, *path) in enumerate(tensors):
            parameter = variant.parameters[position]
            self.values[parameter] = self._replaced(self.get(parameter), path, builder.extract(addresses, index))
        *_, positions, extent = variant.parameters
        self.values[positions] = self._replaced(self.get(positions), [COUNT], count)
        self.values[extent] = builder.make(extent.type, [count, constant(UINT, 1), constant(UINT, 1)])

    def _search(self, items: Value, block: Value) -> Value:
        """A binary search. The items that a launch does not use start past its last block."""
        builder, found, left = self.builder, constant(UINT, 0), types.member_count(items.type)
        index: Value = found
        while left > 1:
            middle = builder.add(index, left // 2)
            is_later = builder.lt(block, builder.extract(builder.extract(items, middle), 0))
            index, left = builder.select(is_later, index, middle), left - left // 2
        return index

    def _replaced(self, whole: Value, path: list[int], new: Value) -> Value:
        """The value with `new` at the path; or where a tensor is there, with `new` as its address."""
        if path:
            members = self.builder.members(whole)
            members[path[0]] = self._replaced(members[path[0]], path[1:], new)
            return self.builder.make(whole.type, members)
        is_tensor = isinstance(whole.type, types.Tensor)
        return helper(self.builder, PURE, "moved_to", (), whole.type, whole, new)[0] if is_tensor else new

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        return (self.block,) if op.kind is ops.BLOCK_INDEX else super().rewrite(op)
