"""How a call on plain tensors gets its node in autograd's graph without the cost of the dispatcher."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from torch.compiler import is_dynamo_compiling

from . import torch_internals
from .autograd import Autograd


class DirectCall:
    """One instance of an operator, as the extension calls it when some input requires grad."""

    def __init__(self, autograd: Autograd, instance: int) -> None:
        self.autograd, self.instance, self.entry_point = autograd, instance, autograd.operator.entry_points[instance]

    @cached_property
    def function(self) -> Any:
        """The autograd Function, which names the nodes. It is made on first use to keep imports quick."""
        function = torch_internals.single_level_function(self.autograd.name, forward=_forward, backward=_backward)
        context = torch_internals.context_class(function)
        context.autograd, context.instance, context.entry_point = self.autograd, self.instance, self.entry_point
        context.apply = _backward  # torch's own would look for it on every call
        return function

    def run(self, *values: Any) -> Any:
        autograd = self.autograd
        operator = autograd.operator
        flat = operator.flatten(*values) if operator.nests else values
        if autograd.without_gradient:
            autograd.reject_gradients(flat)
        if autograd.mutated:
            autograd.mark_written(flat, autograd.has_derivatives)
        if not autograd.has_derivatives:
            return self.entry_point(*values)
        return self.function.apply(*flat)


def _forward(ctx: Any, *flat: Any) -> Any:
    autograd: Autograd = ctx.autograd
    result, ctx.record = autograd.extension.record(ctx.entry_point, *autograd.operator.nest(flat))
    if isinstance(result, tuple):
        autograd.save_for_backward(ctx, flat, result)
        autograd.mark_outputs(ctx, result)
    else:
        autograd.save_for_backward(ctx, flat, (result,))
    return result


def _backward(ctx: Any, *incoming: Any) -> Any:
    """The backward pass skips the dispatcher too, unless a tracer or a mode is now active."""
    autograd: Autograd = ctx.autograd
    saved = ctx.saved_tensors
    if is_dynamo_compiling() or not autograd.extension.is_unobserved(*saved, *incoming):
        return autograd.dispatch_backward(ctx, saved, incoming)
    kernel = autograd.backward_kernels[ctx.instance]
    return ctx.record.backward(kernel, autograd.routes, saved, incoming, ctx.needs_input_grad)
