"""The operators `NAME__backward` and `NAME__jvp`, which launch an entry point's `.bwd` and `.fwd`.

They are operators so that whatever traces or transforms the primal can follow them. Both launch from a Record: the
extension's copy of the primal's launch, with its grid, its numbers and its tensors' shapes.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from .batches import Roles, batch_of, trailing
from .descriptions import TANGENT, Slot
from .instances import Instances
from .nodes import Final, Rules
from .registration import Registrar

_SAVED, _INCOMING, _SOURCE = 1, 2, 3  # kb::host::Route::Origin
_NO_SECOND = "second derivative: set `second-derivative = true` in its entry point"
_NO_THIRD = (
    "third derivative. In place of `torch.autograd.functional.hvp`, which makes three backward passes, use `vhp`"
)


class Derivatives:
    """The part that each of an operator's tensors plays in its derivatives, and the dispatcher's kernels for those."""

    def __init__(self, operator: Instances, kernels: dict[str, Any]) -> None:
        self.operator, self.extension, self.name = operator, operator.extension, operator.name
        inputs, outputs, instances = operator.inputs, operator.outputs, operator.description.instances
        self.backward_kernels = [
            kernels.get(f"{instance.kernel}.plain_bwd") or kernels.get(f"{instance.kernel}.bwd")
            for instance in instances
        ]
        self.forward_kernels = [kernels.get(f"{instance.kernel}.fwd") for instance in instances]
        self.sources = [slot for slot in inputs if slot.differentiable]
        self.results = [slot for slot in outputs if slot.differentiable]
        self.saved_inputs = [slot for slot in inputs if slot.saved]
        self.saved_outputs = [slot for slot in outputs if slot.saved]
        self.mutated = [slot for slot in inputs if slot.mutated]
        self.has_derivatives = bool(self.sources and self.results)

    def roles(self) -> Roles:
        operator, description = self.operator, self.operator.description
        ranks = {slot.position: slot.slice_rank for slot in operator.inputs if slot.slice_rank is not None}
        mutated = {slot.position: description.arguments[slot.position][1] for slot in self.mutated}
        return Roles(ranks, [slot.slice_rank for slot in operator.outputs], mutated, seed=description.seed)

    def register_derivatives(self, registrar: Registrar, name: str) -> None:
        if not self.has_derivatives:
            return
        primal_name, is_tangent, _ = f"{self.operator.description.namespace}::{name}".partition(TANGENT)
        final = Final(f"{primal_name} has no {_NO_THIRD if is_tangent else _NO_SECOND}")
        own = [re.sub(r"\(.*\)", "", type) for type, _ in self.operator.description.arguments]  # nothing is written

        def define(
            suffix: str,
            further: list[Slot],
            last: list[str],
            outputs: list[Slot],
            run: Any,
            allocate: Any,
            rules: Rules,
        ) -> Any:
            """Its arguments are the primal's, a tensor that is shaped like each of `further`, and `last`."""
            ranks = {at: slot.slice_rank for at, slot in enumerate(further, len(own)) if slot.slice_rank is not None}
            primal, sources = self.roles(), [slot.position for slot in self.sources]
            output_ranks = [slot.slice_rank for slot in outputs]
            roles = Roles({**primal.slice_ranks, **ranks}, output_ranks, {}, sources, bool(last), primal.seed)
            arguments = [f"{type} a{at}" for at, type in enumerate([*own, *["Tensor?"] * len(further), *last])]
            return registrar.define(name + suffix, arguments, run, allocate, rules, roles)

        self.jvp_op = define("__jvp", self.sources, [], self.results, self.run_jvp, self.allocate_tangents, final)
        further = self.saved_outputs + self.results
        self.backward_op = define(
            "__backward",
            further,
            ["bool[]"],
            self.sources,
            self.run_backward,
            self.allocate_gradients,
            self.backward_rules() or final,
        )

    def backward_rules(self) -> Rules | None:
        """The derivatives of the backward pass, if it has any."""
        return None

    # Reverse mode.

    @cached_property
    def routes(self) -> bytes:
        """Where `Record.backward` finds each of the kernel's tensors."""
        saved = self.saved_inputs + self.saved_outputs
        found = {slot.index_in_kernel: (_SAVED, position) for position, slot in enumerate(saved)}
        found |= {slot.index_in_kernel + 1: (_INCOMING, slot.position) for slot in self.results}
        found |= {slot.index_in_kernel + 1: (_SOURCE, slot.position) for slot in self.sources}
        return b"".join(bytes(found.get(index, (0, 0))) for index in range(self.operator.description.slot_count))

    def run_backward(self, *given: Any) -> Any:
        operator = self.operator
        *rest, needed = given
        count = len(operator.description.arguments)
        flat, outputs = operator.from_operator(rest[:count], reads_floats=True), rest[count : -len(self.results)]
        dense = [None if gradient is None else gradient.to_dense() for gradient in rest[-len(self.results) :]]
        instance = operator.choose(flat)
        record = self.extension.dry_run(operator.entry_points[instance], *operator.nest(flat))
        saved = (*(rest[slot.position] for slot in self.saved_inputs), *outputs)
        incoming, wanted = placed(self.results, dense, len(operator.outputs)), placed(self.sources, needed, count)
        found = record.backward(self.backward_kernels[instance], self.routes, saved, incoming, wanted)
        model = next(gradient for gradient in dense if gradient is not None)
        pairs = [(found[slot.position], flat[slot.position]) for slot in self.sources]
        return operator.result(
            [
                model.new_empty(0, dtype=torch.float32) if each is None else _summed(each, source)
                for each, source in pairs
            ]
        )

    def allocate_gradients(self, *given: Any) -> Any:
        operator, gradients = self.operator, []
        batch = batch_of(self.name, operator.inputs, given) if operator.description.is_plain else None
        for slot, is_needed in zip(self.sources, given[-1], strict=True):
            source, rank = given[slot.position], slot.slice_rank
            if not is_needed:
                gradients.append(torch.empty(0, dtype=torch.float32, device="meta"))
            elif batch and rank is not None and source.shape == (*batch.shape, *trailing(source.shape, rank)):
                gradients.append(batch.empty(trailing(source.shape, rank), source.dtype, "meta"))
            else:
                gradients.append(torch.empty(source.shape, dtype=source.dtype, device="meta"))
        return operator.result(gradients)

    # Forward mode.

    def run_jvp(self, *given: Any) -> Any:
        operator = self.operator
        flat, tangents = (
            operator.from_operator(given[: -len(self.sources)], reads_floats=True),
            given[-len(self.sources) :],
        )
        instance = operator.choose(flat)
        record = self.extension.dry_run(operator.entry_points[instance], *operator.nest(flat))
        slots: list[Any] = [None] * operator.description.slot_count
        for slot, tensor in zip(operator.inputs, operator.tensors(flat), strict=True):
            slots[slot.index_in_kernel] = tensor.clone() if slot.mutated and tensor is not None else tensor
        for slot, tangent in zip(self.sources, tangents, strict=True):
            if tangent is not None:
                slots[slot.index_in_kernel + 1] = record.empty(slot.index_in_kernel + 1).copy_(tangent)
        for slot in operator.outputs:  # the kernel computes them again
            index = slot.index_in_kernel
            slots[index] = record.empty(index).zero_()
            if slot.differentiable:
                slots[index + 1] = record.empty(index + 1).zero_()
        record.launch(self.forward_kernels[instance], slots)
        pairs = [slots[slot.index_in_kernel : slot.index_in_kernel + 2] for slot in self.results]
        return operator.result([tangent.to(output.dtype) for output, tangent in pairs])

    def allocate_tangents(self, *given: Any) -> Any:
        outputs = self.operator.empty_outputs(self.operator.from_operator(given[: -len(self.sources)]), "meta")
        return self.operator.result([outputs[slot.position] for slot in self.results])


def _summed(gradient: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """The gradient of a source that may have been broadcast."""
    if gradient.shape != source.shape:
        gradient = gradient.sum_to_size(source.shape).contiguous()
    return gradient.to(source.dtype)


def placed(slots: Sequence[Slot], values: Sequence[Any], count: int) -> tuple[Any, ...]:
    """Each value at its slot's position, and None at the others."""
    by_position = {slot.position: value for slot, value in zip(slots, values, strict=True)}
    return tuple(map(by_position.get, range(count)))
