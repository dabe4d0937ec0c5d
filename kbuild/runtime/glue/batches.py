"""The leading dimensions of a plain function's tensors, where no real launch works them out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .descriptions import Slot
from .errors import bad_batch


class Roles(NamedTuple):
    """What each of an operator's tensors is to `vmap` and to sharding. Arguments go by their positions."""

    slice_ranks: Mapping[int, int]  # of the arguments that have leading dimensions, so none for a kernel
    output_ranks: Sequence[int | None]
    mutated: Mapping[int, str]  # with their names
    sources: Sequence[int] = ()  # the arguments that a derivative is taken by
    gives_gradients: bool = False  # whether each output has the shape of a source
    seed: int | None = None


class Batch(NamedTuple):
    shape: Sequence[Any]
    order: Sequence[int]  # of its dimensions in memory, the outermost first

    def empty(self, slice_shape: Sequence[Any], dtype: torch.dtype, device: Any) -> torch.Tensor:
        shape = [*self.shape, *slice_shape]
        return torch.empty_permuted(
            shape, [*self.order, *range(len(self.order), len(shape))], dtype=dtype, device=device
        )


def leading(sizes: Sequence[Any], slice_rank: int) -> Sequence[Any]:
    return sizes[: len(sizes) - slice_rank]


def trailing(sizes: Sequence[Any], slice_rank: int) -> Sequence[Any]:
    return sizes[len(sizes) - slice_rank :]


def batch_of(function: str, inputs: Sequence[Slot], flat: Sequence[Any]) -> Batch:
    given = [
        (slot.name, flat[slot.position], slot.slice_rank)
        for slot in inputs
        if slot.slice_rank is not None and isinstance(flat[slot.position], torch.Tensor)
    ]
    if any(tensor.dim() < rank for _, tensor, rank in given):
        bad_batch(function, given)
    try:
        shape = torch.broadcast_shapes(*(leading(tensor.shape, rank) for _, tensor, rank in given))  # type: ignore[no-untyped-call]
    except RuntimeError:
        bad_batch(function, given)
    return Batch(shape, memory_order(shape, [(tensor, rank) for _, tensor, rank in given]))


def memory_order(shape: Sequence[Any], tensors: Sequence[tuple[torch.Tensor, int]]) -> list[int]:
    """The order that `arrange_batch` in the extension chooses: that of the first tensor that is not broadcast."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    moving = [dimension for dimension, size in enumerate(shape) if not guard_or_false(size == 1)]
    for tensor, rank in tensors if len(moving) > 1 else ():
        own = zip(leading(tensor.shape, rank), leading(tensor.stride(), rank), strict=True)
        strides = [0 if guard_or_false(size == 1) else stride for size, stride in own]
        strides = [0] * (len(shape) - len(strides)) + strides
        if any(guard_or_false(strides[dimension] == 0) for dimension in moving):
            continue
        order: list[int] = []
        for dimension in moving:
            at = len(order)
            while at and guard_or_false(strides[order[at - 1]] < strides[dimension]):
                at -= 1
            order.insert(at, dimension)
        return [dimension for dimension in range(len(shape)) if dimension not in moving] + order
    return list(range(len(shape)))


def slices_of(inputs: Sequence[Slot], flat: Sequence[Any]) -> list[Any]:
    """The arguments as one position sees them, but with no values."""
    seen = list(flat)
    for slot in inputs:
        tensor, rank = flat[slot.position], slot.slice_rank
        if rank is not None and isinstance(tensor, torch.Tensor):
            layout = trailing(tensor.shape, rank), trailing(tensor.stride(), rank)
            seen[slot.position] = torch.empty_strided(*layout, dtype=tensor.dtype, device="meta")
    return seen


def draw_seed(values: Sequence[Any]) -> torch.Tensor:
    """A key, and the key plus the first position's number. So one draw on the call's device makes both."""
    devices = [tensor.device for tensor in _tensors_in(values)]
    return torch.randint(1 << 62, (1,), device=devices[0] if devices else None).expand(2)


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (tuple, list, dict)):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(member)
