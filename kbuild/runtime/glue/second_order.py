"""Second derivatives, from the operator of a tangent kernel.

That takes x and v, and gives f(x) and J v. So for a backward pass g = J^T u whose result has the gradient v, it gives
the gradient of u, and its own backward pass gives that of x.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from . import torch_internals
from .autograd import Autograd, Tensors
from .descriptions import TANGENT
from .instances import Instances, each_output
from .nodes import Final, Rules, primal_of


class SecondOrderAutograd(Autograd):
    def __init__(self, operator: Instances, kernels: dict[str, Any], tangent: Any) -> None:
        super().__init__(operator, kernels)
        self.tangent = tangent
        twins = {layout.name for layout in tangent.parameters}
        self.twinned = [at for at, layout in enumerate(operator.parameters) if layout.name + TANGENT in twins]

    def backward_rules(self) -> Rules:
        return _BackwardRules(self)

    def needed_gradients(self, ctx: Any) -> list[bool]:
        """A loss that holds a gradient seldom needs that of the weights too, but a Function's context asks for all."""
        needed = super().needed_gradients(ctx)
        if is_dynamo_compiling() or not torch.is_grad_enabled():
            return needed
        positions = [slot.position for slot in self.operator.inputs]
        tensors = [at for at in positions if isinstance(ctx.saved_arguments[at], torch.Size)]
        nodes = dict(zip(tensors, (node for node, _ in ctx.next_functions), strict=True))
        pairs = zip(self.sources, needed, strict=True)
        return [is_needed and torch_internals.is_wanted(nodes[slot.position]) for slot, is_needed in pairs]

    def tangent_arguments(self, given: Sequence[Any], tangents: Tensors) -> list[Any]:
        """The tangent operator's arguments, given the primal's and the tangent of each source."""
        operator, tangent = self.operator, self.tangent
        flat = operator.from_operator(given)
        twins = list(flat)
        for slot, direction in zip(self.sources, tangents, strict=True):
            if isinstance(source := flat[slot.position], torch.Tensor):
                twins[slot.position] = _twin(source, direction)
        values, twin_values = operator.nest(flat), operator.nest(twins)
        arguments: list[Any] = tangent.to_operator(tangent.flatten(*values, *(twin_values[at] for at in self.twinned)))
        return arguments

    def push_forward(self, given: Sequence[Any], tangents: Tensors) -> Tensors:
        return each_output(self.tangent.op(*self.tangent_arguments(given, tangents)))[len(self.operator.outputs) :]

    def pull_back(
        self, arguments: list[Any], outputs: Tensors, incoming: Tensors, needed: Sequence[bool]
    ) -> list[torch.Tensor | None]:
        """The tangent operator's backward pass, for each of the primal's sources. `outputs` may be left empty."""
        autograd = self.tangent.autograd
        if autograd.saved_outputs and not outputs:
            outputs = each_output(self.tangent.op(*arguments))
        wanted = [*needed, *[False] * (len(autograd.sources) - len(needed))]
        gradients = each_output(autograd.backward_op(*arguments, *autograd.outputs_to_save(outputs), *incoming, wanted))
        return [each if is_needed else None for each, is_needed in zip(gradients, needed, strict=False)]


class _BackwardRules(Final):
    """The derivatives of a backward pass, whose arguments are the primal's, its saved outputs, and the gradients."""

    name = "SecondOrder"

    def __init__(self, autograd: SecondOrderAutograd) -> None:
        self.autograd = autograd
        self.count = len(autograd.operator.description.arguments)
        first = self.count + len(autograd.saved_outputs)
        self.incoming = slice(first, first + len(autograd.results))

    def setup_context(self, ctx: Any, flat: Sequence[Any], result: Any) -> None:
        # The saved outputs are functions of the inputs, through which the tangent kernel follows them.
        kept = [*flat[: self.count], *flat[self.incoming]]
        tensors = [each if isinstance(each, torch.Tensor) else None for each in kept]
        ctx.others, ctx.needed = [None if isinstance(each, torch.Tensor) else each for each in kept], flat[-1]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(each for each, is_needed in zip(each_output(result), ctx.needed, strict=True) if not is_needed)
        )

    def _restored(self, ctx: Any, tensors: Tensors) -> tuple[list[Any], list[Any]]:
        """The primal's arguments, and the gradients of its results."""
        kept = [other if tensor is None else tensor for tensor, other in zip(tensors, ctx.others, strict=True)]
        return kept[: self.count], kept[self.count :]

    def backward(self, ctx: Any, *directions: Any) -> Any:
        autograd, wanted = self.autograd, ctx.needs_input_grad
        answer: list[torch.Tensor | None] = [None] * len(wanted)
        if all(each is None for each in directions):
            return tuple(answer)
        given, incoming = self._restored(ctx, ctx.saved_tensors)
        arguments = autograd.tangent_arguments(given, directions)
        outputs: Tensors = ()
        if any(wanted[self.incoming]):
            outputs = each_output(autograd.tangent.op(*arguments))
            tangents = zip(outputs[len(autograd.operator.outputs) :], wanted[self.incoming], strict=True)
            answer[self.incoming] = [each if is_wanted else None for each, is_wanted in tangents]
        needed = [wanted[slot.position] for slot in autograd.sources]
        if any(needed):
            gradients = autograd.pull_back(arguments, outputs, [*[None] * len(incoming), *incoming], needed)
            for slot, gradient in zip(autograd.sources, gradients, strict=True):
                answer[slot.position] = gradient
        return tuple(answer)

    def jvp(self, ctx: Any, *tangents: Any) -> Any:
        autograd = self.autograd
        with torch_internals.forward_mode(True):
            primals = [None if each is None else primal_of(each) for each in ctx.saved_tensors]
            given, incoming = self._restored(ctx, primals)
            arguments = autograd.tangent_arguments(given, [tangents[slot.position] for slot in autograd.sources])
            return tuple(autograd.pull_back(arguments, (), [*tangents[self.incoming], *incoming], ctx.needed))


def _twin(source: torch.Tensor, tangent: torch.Tensor | None) -> torch.Tensor:
    """The tangent, or one row of zeros for every row. Its last dimension is dense, since that may hold vectors."""
    if tangent is None:
        return torch.zeros(source.shape[-1:], dtype=source.dtype, device=source.device).expand(source.shape)
    return tangent if tangent.stride()[-1:] == source.stride()[-1:] else tangent.contiguous()
