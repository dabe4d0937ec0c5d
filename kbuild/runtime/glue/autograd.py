"""An operator's rules for autograd: what a call saves or rejects, and how its node calls the derivatives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from . import torch_internals
from .derivatives import Derivatives, placed
from .descriptions import Slot
from .instances import Instances, each_output
from .nodes import has_tangent, primal_of

Tensors = Sequence[torch.Tensor | None]


class Autograd(Derivatives):
    is_derivative = False

    def __init__(self, operator: Instances, kernels: dict[str, Any]) -> None:
        super().__init__(operator, kernels)
        self.constant_outputs = [slot for slot in operator.outputs if not (slot.differentiable and self.sources)]
        self.without_gradient = [slot for slot in operator.inputs if slot.no_gradient]

    def prepare_to_trace(self) -> None:
        pass

    # The primal.

    def needs_node(self, flat: Sequence[Any]) -> bool:
        """Whether a call through the dispatcher needs a node in the graph. It raises if a derivative would be lost."""
        inputs = [slot for slot in self.operator.inputs if flat[slot.position] is not None]
        needs_gradient = torch.is_grad_enabled() and any(_requires_grad(flat[slot.position]) for slot in inputs)
        if needs_gradient:
            self.reject_gradients(flat)
        duals = [slot for slot in inputs if has_tangent(flat[slot.position])]
        if duals:
            self.reject_tangents(duals)
        self.mark_written(flat, self.has_derivatives and needs_gradient)
        return self.has_derivatives and (needs_gradient or bool(duals))

    def setup_context(self, ctx: Any, flat: Sequence[Any], result: Any) -> None:
        ctx.instance = self.operator.choose(flat)
        ctx.save_for_forward(*(flat[slot.position] for slot in self.operator.inputs))
        self.save_for_backward(ctx, flat, each_output(result))
        self.mark_outputs(ctx, each_output(result))

    def reject_tangents(self, duals: Sequence[Slot]) -> None:
        for slot in duals:
            if slot.no_tangent:
                raise RuntimeError(f"{self.name}: `{slot.name}` has a tangent, but {slot.no_tangent}")

    def reject_gradients(self, flat: Sequence[Any]) -> None:
        for slot in self.without_gradient:
            if _requires_grad(flat[slot.position]):
                raise RuntimeError(f"{self.operator.name}: `{slot.name}` requires grad, but {slot.no_gradient}")

    def mark_written(self, flat: Sequence[Any], will_save: bool) -> None:
        """Increments the written inputs' versions. The launch does too, but sees no subclass and no traced tensor."""
        saved = [slot for slot in self.saved_inputs if will_save and isinstance(flat[slot.position], torch.Tensor)]
        for slot in (slot for slot in self.mutated if flat[slot.position] is not None):
            changes = torch_internals.increment_version(flat[slot.position], [flat[each.position] for each in saved])
            for each, has_changed in zip(saved, changes, strict=True):
                if has_changed:
                    raise RuntimeError(
                        f"{self.operator.name}: the kernel writes to `{slot.name}`, which is a view of the same tensor "
                        f"as `{each.name}`, whose values its derivative needs: clone one of them"
                    )

    # Reverse mode.

    def save_for_backward(self, ctx: Any, flat: Sequence[Any], outputs: Tensors) -> None:
        """Saves in `ctx` what the backward pass needs."""
        ctx.saved_arguments = saved_arguments = list(flat)  # with shapes for the tensors
        saved = []
        for slot in self.saved_inputs:
            saved.append(flat[slot.position] if isinstance(flat[slot.position], torch.Tensor) else None)
        for slot in self.operator.inputs:
            if isinstance(flat[slot.position], torch.Tensor):
                saved_arguments[slot.position] = flat[slot.position].shape
        if self.saved_outputs:
            saved += self.outputs_to_save(outputs)
        ctx.save_for_backward(*saved)

    def outputs_to_save(self, outputs: Sequence[Any]) -> list[torch.Tensor]:
        pairs = [(slot, outputs[slot.position]) for slot in self.saved_outputs]
        return [torch.zeros_like(output) if slot.saved_as_zeros else output for slot, output in pairs]

    def mark_outputs(self, ctx: Any, outputs: Tensors) -> None:
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(outputs[slot.position] for slot in self.constant_outputs))

    def backward(self, ctx: Any, *incoming: Any) -> Any:
        return self.dispatch_backward(ctx, ctx.saved_tensors, incoming)

    def dispatch_backward(self, ctx: Any, saved: Tensors, of_outputs: Tensors) -> tuple[torch.Tensor | None, ...]:
        needed = self.needed_gradients(ctx)
        incoming = [of_outputs[slot.position] for slot in self.results]
        answer: list[torch.Tensor | None] = [None] * len(ctx.needs_input_grad)
        if any(needed) and any(gradient is not None for gradient in incoming):
            given = self.restored_arguments(ctx, saved, incoming)
            gradients = self.backward_op(*given, *saved[len(self.saved_inputs) :], *incoming, needed)
            for slot, gradient, is_needed in zip(self.sources, each_output(gradients), needed, strict=True):
                answer[slot.position] = gradient if is_needed else None
        return tuple(answer)

    def needed_gradients(self, ctx: Any) -> list[bool]:
        """Whether each source needs one."""
        return [ctx.needs_input_grad[slot.position] for slot in self.sources]

    def restored_arguments(self, ctx: Any, saved: Tensors, incoming: Tensors) -> list[Any]:
        """The operator's arguments, in which a tensor that was not saved has only its shape and dtype."""
        operator, flat = self.operator, list(ctx.saved_arguments)
        for slot, tensor in zip(self.saved_inputs, saved, strict=False):
            if tensor is not None:
                flat[slot.position] = tensor
        model = next(gradient for gradient in incoming if gradient is not None)
        for slot, dtype in zip(operator.inputs, operator.dtypes[ctx.instance], strict=True):
            if isinstance(flat[slot.position], tuple):
                flat[slot.position] = model.new_empty((), dtype=dtype, layout=torch.strided).expand(flat[slot.position])
        return operator.to_operator(flat) if len(flat) == operator.flat_count else flat

    # Forward mode.

    def jvp(self, ctx: Any, *tangents: Any) -> Any:
        inputs, count = self.operator.inputs, len(self.operator.outputs)
        self.reject_tangents([slot for slot in inputs if tangents[slot.position] is not None])
        if not self.has_derivatives:
            return (None,) * max(count, 1)
        flat = list(ctx.saved_arguments)
        # With forward mode off, as it is here, a `torch.func.jvp` around this one would take the answer for a constant.
        with torch_internals.forward_mode(True):
            for slot, tensor in zip(inputs, ctx.saved_tensors, strict=True):
                if tensor is not None:
                    flat[slot.position] = primal_of(tensor)
            result = self.push_forward(flat, [tangents[slot.position] for slot in self.sources])
        return placed(self.results, result, count)

    def push_forward(self, given: Sequence[Any], tangents: Tensors) -> Tensors:
        """The tangent of each result, given the operator's arguments and the tangent of each source."""
        return each_output(self.jvp_op(*given, *tangents))


def _requires_grad(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad
