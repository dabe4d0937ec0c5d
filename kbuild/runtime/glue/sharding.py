"""Operators on DTensors. A plain function runs on each shard of its leading dimensions, and a kernel on replicas.

Importing DTensor takes long, so the rules wait until the program itself has done that.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from . import torch_internals
from .batches import Roles, leading
from .instances import each_output

_MODULE = "torch.distributed.tensor"
_waiting: list[Callable[[Any], None]] = []


def add_rule(library: Any, op: Any, roles: Roles, allocate: Callable[..., Any], filled: Callable[..., Any]) -> None:
    """`filled` gives a function the defaults of the operator's arguments."""

    def register(module: Any) -> None:
        run = filled(partial(_run_on_shards, module, op, roles, allocate))

        def rule(subclass: Any, function: Any, types: Any, arguments: Sequence[Any], named: Any) -> Any:
            return run(*arguments)

        torch.library.register_torch_dispatch(op, module.DTensor, rule, lib=library)

    _waiting.append(register)
    register_rules()


def register_rules() -> bool:
    """Each way into an operator calls this."""
    while _waiting and hasattr(sys.modules.get(_MODULE), "DTensor"):
        _waiting.pop()(sys.modules[_MODULE])
    return True


torch_internals.mark_constant(register_rules)


def _run_on_shards(module: Any, op: Any, roles: Roles, allocate: Callable[..., Any], *arguments: Any) -> Any:
    call = _Call(module, roles, op.name(), arguments)
    models = each_output(allocate(*map(_on_meta, arguments)))
    results = each_output(op(*call.local_arguments()))
    outputs = []
    for index, (local, model) in enumerate(zip(results, models, strict=True)):
        placements = call.output_placements(index, model)
        outputs.append(
            module.DTensor.from_local(local, call.mesh, placements, shape=model.shape, stride=model.stride())
        )
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None


def _on_meta(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")


class _Call:
    """One call's plan. A leading dimension is counted from the end of the leading ones, so it is negative."""

    def __init__(self, module: Any, roles: Roles, name: str, arguments: Sequence[Any]) -> None:
        self.module, self.roles, self.name, self.arguments = module, roles, name, arguments
        self.distributed = {at: each for at, each in enumerate(arguments) if isinstance(each, module.DTensor)}
        self.mesh = next(iter(self.distributed.values())).device_mesh
        for at, each in enumerate(arguments):
            if isinstance(each, torch.Tensor) and at not in self.distributed and at != roles.seed and each.dim():
                raise RuntimeError(f"{name} got both DTensors and plain tensors: distribute them all")
        if any(each.device_mesh != self.mesh for each in self.distributed.values()):
            raise RuntimeError(f"{name} got DTensors on different meshes")
        self.splits = [self._split(axis) for axis in range(self.mesh.ndim)]

    def _split(self, axis: int) -> tuple[int, Any] | None:
        """The leading dimension to shard along that axis of the mesh, and a placement that already does so."""
        ranks, mutated = self.roles.slice_ranks, [at for at in self.roles.mutated if at in self.distributed]
        has_shared_output = None in self.roles.output_ranks and not self.roles.gives_gradients
        if has_shared_output or not all(at in ranks for at in mutated):
            return None
        # What is written cannot move, and the largest tensor costs most to move.
        for at in mutated or sorted(self.distributed, key=lambda at: -self.distributed[at].numel()):
            tensor = self.distributed[at]
            placement, shape = tensor.placements[axis], leading(tensor.shape, ranks.get(at, tensor.dim()))
            dimension = getattr(placement, "dim", len(shape))
            # Only a plain `Shard` tells another tensor, or a random number, which rows are where.
            is_usable = type(placement) is self.module.Shard or (self._are_alike() and self.roles.seed is None)
            if dimension < len(shape) and shape[dimension] != 1 and is_usable:
                return dimension - len(shape), placement
        return None

    def _are_alike(self) -> bool:
        return len({(each.shape, each.placements) for each in self.distributed.values()}) == 1

    def _placements(self, shape: Sequence[Any], slice_rank: int | None, otherwise: Any) -> list[Any]:
        """`otherwise` is for an axis along which the work is split, and the tensor is not."""
        own, found = leading(shape, len(shape) if slice_rank is None else slice_rank), []
        for split in self.splits:
            if split is None:
                found.append(self.module.Replicate())
            elif len(own) < -split[0] or own[split[0]] == 1:
                found.append(otherwise)
            else:
                dimension = len(own) + split[0]
                found.append(split[1] if split[1].dim == dimension else self.module.Shard(dimension))
        return found

    def local_arguments(self) -> list[Any]:
        local = list(self.arguments)
        for at, tensor in self.distributed.items():
            wanted = self._placements(tensor.shape, self.roles.slice_ranks.get(at), self.module.Replicate())
            if at in self.roles.mutated and tuple(wanted) != tuple(tensor.placements):
                raise RuntimeError(
                    f"{self.name} writes to `{self.roles.mutated[at]}`, so that must be placed as {tuple(wanted)}, "
                    f"but is {tensor.placements}"
                )
            local[at] = tensor.detach().redistribute(self.mesh, wanted).to_local()
        if self.roles.seed is not None:
            local[self.roles.seed] = self._local_seed(local[self.roles.seed])
        return local

    def _local_seed(self, seed: torch.Tensor) -> torch.Tensor:
        """Seeds that give this shard the draws that the first rank would have made for the whole tensor."""
        module, mesh, ranks = self.module, self.mesh, self.roles.slice_ranks
        seeds: torch.Tensor = module.DTensor.from_local(seed[None], mesh, [module.Shard(0)] * mesh.ndim).full_tensor()
        seed = seeds[0]
        if not any(self.splits):
            return seed
        shape = torch.broadcast_shapes(  # type: ignore[no-untyped-call]
            *(leading(each.shape, ranks[at]) for at, each in self.distributed.items() if at in ranks)
        )
        innermost = max(split[0] for split in self.splits if split)
        first, step = seed[..., 1], torch.Size(shape[len(shape) + innermost + 1 :]).numel()
        for dimension in range(innermost, -len(shape) - 1, -1):
            numbers = torch.arange(shape[dimension], device=seed.device) * step
            whole = module.DTensor.from_local(numbers, mesh, [module.Replicate()] * mesh.ndim)
            own = [module.Shard(0) if split and split[0] == dimension else module.Replicate() for split in self.splits]
            numbers = whole.redistribute(mesh, own).to_local()
            # Along the innermost, the kernel's own count goes on from the shard's start.
            numbers = numbers[:1].sum(0, keepdim=True) if dimension == innermost else numbers
            first = first + numbers.view(-1, *[1] * (-dimension - 1))
            step *= shape[dimension]
        return torch.stack([seed[..., 0].expand_as(first), first], -1)

    def output_placements(self, index: int, model: torch.Tensor) -> list[Any]:
        if not self.roles.gives_gradients:
            return self._placements(model.shape, self.roles.output_ranks[index], self.module.Replicate())
        if not self.arguments[-1][index]:  # this gradient is not needed
            return [self.module.Replicate()] * self.mesh.ndim
        return self._placements(
            model.shape, self.roles.slice_ranks.get(self.roles.sources[index]), self.module.Partial()
        )
