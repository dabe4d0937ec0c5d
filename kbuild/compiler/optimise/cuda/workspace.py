"""The shared memory of a variant that runs layers on the tensor cores, as cuda/layers.h uses it.

One or two panels of rows come first, then the slots' keys and the biases' sums. The slots of the weights and then of
their gradients follow, and a launch has as many of those as the GPU has room for.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Op, pointee
from kbuild.compiler.ir.tiles import SQUARE, sum_type, tile_of

_PANEL_BYTES, _PANEL_PITCH, _PANEL_ROWS = 128, 144, 64
_KEY_BYTES = 48
_MOST_BYTES = 112 << 10  # two blocks then fit where there is the most, as two do by their registers


class Slot(NamedTuple):
    """`kb::Slot`."""

    key: int
    start: int
    end: int


class Workspace:
    def __init__(self, accesses: Sequence[Op], threads: int) -> None:
        layers, sums, biases = (
            [op for op in accesses if op.kind is kind] for kind in (ops.LAYER, ops.ADD_TO_LAYER, ops.ADD_TO_BIAS)
        )
        sizes = {_identity(op): _slot_bytes(op) for op in (*layers, *sums)}
        self.first_key = max(threads * (2 if sums else 1), _PANEL_ROWS) * _PANEL_PITCH
        bias_bytes = (
            _padded(tile_of(op.operands[1]).length) * types.layout(pointee(op.operands[0])).size for op in biases
        )
        *offsets, self.needed = accumulate(bias_bytes, initial=self.first_key + _KEY_BYTES * len(sizes))
        self.biases = dict(zip(biases, offsets, strict=True))
        ends = list(accumulate(sizes.values(), initial=self.needed))
        keys = range(self.first_key, self.needed, _KEY_BYTES)
        self._slots = dict(zip(sizes, map(Slot, keys, ends, ends[1:]), strict=True))
        self.wanted = max((end for end in ends if end <= _MOST_BYTES), default=self.needed)

    def slot(self, op: Op) -> Slot:
        return self._slots[_identity(op)]


def _padded(length: int) -> int:
    return length + -length % SQUARE


def _shape(op: Op) -> tuple[int, int]:
    rows, columns = (tile_of(each).length for each in (*op.results, *op.operands[1:]))
    return (columns, rows) if op.attribute.is_transposed else (rows, columns)


def _identity(op: Op) -> object:
    """A product and its transpose share their slot."""
    return op.kind, op.operands[0], _shape(op), tile_of(op.operands[1]).element


def _slot_bytes(op: Op) -> int:
    (rows, columns), factor = map(_padded, _shape(op)), tile_of(op.operands[1]).element
    if op.kind is ops.ADD_TO_LAYER:
        return rows * columns * types.layout(sum_type(factor)).size
    return rows * -(-columns * types.layout(factor).size // _PANEL_BYTES) * _PANEL_PITCH
