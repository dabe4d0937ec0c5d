"""The rule for `torch.vmap` that every operator shares."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from .batches import Roles
from .instances import each_output


def map_over_batch(op: Any, roles: Roles, info: Any, dimensions: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
    mapped = {
        at: arguments[at].movedim(dimension, 0) for at, dimension in enumerate(dimensions) if isinstance(dimension, int)
    }
    for position, name in roles.mutated.items():
        if position not in mapped and arguments[position] is not None:
            raise RuntimeError(f"{op.name()} writes to `{name}`, so vmap must map over that too")
    # Each member of the batch has its own derivatives, and numbers its positions from its seed.
    spanning = [at for at in (*roles.sources, roles.seed) if at is not None and arguments[at] is not None]
    is_plain = None not in roles.output_ranks and all(at in roles.slice_ranks for at in (*mapped, *spanning))
    # A member whose rank is too low must be refused, and must not take the batch for a dimension of its own.
    if is_plain and all(tensor.dim() > roles.slice_ranks[at] for at, tensor in mapped.items()):
        expanded = {
            at: arguments[at].expand(info.batch_size, *arguments[at].shape) for at in spanning if at not in mapped
        }
        outputs = _at_once(op, roles, mapped | expanded, arguments)
    else:
        outputs = _one_by_one(op, roles, info.batch_size, mapped, arguments)
    if not outputs:
        return None, None
    return (outputs[0], 0) if len(outputs) == 1 else (outputs, (0,) * len(outputs))


def _at_once(op: Any, roles: Roles, mapped: dict[int, torch.Tensor], arguments: Sequence[Any]) -> tuple[Any, ...]:
    """One call of a plain function, with the mapped dimension before all the other leading ones."""
    given = [mapped.get(at, value) for at, value in enumerate(arguments)]
    ranks = {
        at: given[at].dim() - (at in mapped) - rank for at, rank in roles.slice_ranks.items() if given[at] is not None
    }
    for at, tensor in mapped.items():
        ones = [None] * (max(ranks.values()) - max(ranks[at], 0))
        given[at] = tensor[(slice(None), *ones)]
    outputs = each_output(op(*given))
    if not roles.gives_gradients:
        return outputs
    count = len(next(iter(mapped.values())))
    return tuple(
        gradient.reshape(mapped[at].shape) if is_needed else gradient.expand(count, 0)
        for gradient, at, is_needed in zip(outputs, roles.sources, arguments[-1], strict=True)
    )


def _one_by_one(
    op: Any, roles: Roles, count: int, mapped: dict[int, torch.Tensor], arguments: Sequence[Any]
) -> tuple[Any, ...]:
    """A call for each member of the batch, since a kernel does its own subscripting."""
    batches = {at: batch if at in roles.mutated else batch.contiguous() for at, batch in mapped.items()}

    def call(member: Callable[[torch.Tensor], torch.Tensor], given: Sequence[Any]) -> tuple[torch.Tensor, ...]:
        return each_output(op(*(member(batches[at]) if at in batches else value for at, value in enumerate(given))))

    if count:
        results = [call(partial(torch.select, dim=0, index=index), arguments) for index in range(count)]
        return tuple(map(torch.stack, zip(*results, strict=True)))
    on_meta = [value.to("meta") if isinstance(value, torch.Tensor) else value for value in arguments]
    models = call(lambda batch: batch.new_empty(batch.shape[1:], device="meta"), on_meta)
    device = next(iter(batches.values())).device
    return tuple(torch.empty((0, *model.shape), dtype=model.dtype, device=device) for model in models)
