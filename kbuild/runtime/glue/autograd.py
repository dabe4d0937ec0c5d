"""An operator's derivatives, from its kernel's `.bwd` and `.fwd`.

Each is an operator too, so that whatever traces or transforms the primal can follow it. Both launch from a Record: the
extension's copy of the primal's launch, with its grid, its numbers and its tensors' shapes.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.compiler import is_dynamo_compiling

from . import arguments
from .registration import Registrar, below_autograd, returns

if TYPE_CHECKING:
    from .operators import Operator

Tensors = Sequence[torch.Tensor | None]
GRADIENT_DTYPE = torch.float32  # of every DiffTensorView


class Autograd:
    def __init__(self, operator: Operator, kernels: dict[str, Any]) -> None:
        self.operator, self.extension = operator, operator.extension
        inputs, outputs, instances = operator.inputs, operator.outputs, operator.description.instances
        self.backward_kernels = [kernels.get(f"{instance.kernel}.bwd") for instance in instances]
        self.forward_kernels = [kernels.get(f"{instance.kernel}.fwd") for instance in instances]
        self.sources = [slot for slot in inputs if slot.differentiable]
        self.results = [slot for slot in outputs if slot.differentiable]
        self.saved_inputs = [slot for slot in inputs if slot.saved]
        self.saved_outputs = [slot for slot in outputs if slot.saved]
        self.constant_outputs = [slot for slot in outputs if not slot.differentiable]
        self.refusing = [slot for slot in inputs if slot.no_gradient]
        self.has_derivatives = bool(self.sources and self.results)
        # For `launch_backward`: places in its lists, each with the index among the kernel's tensors.
        self.slot_count = operator.description.slot_count
        self.saved_indices = list(enumerate(slot.index_in_kernel for slot in self.saved_inputs + self.saved_outputs))
        self.incoming_indices = list(enumerate(slot.index_in_kernel + 1 for slot in self.results))
        self.gradient_indices = list(enumerate(slot.index_in_kernel + 1 for slot in self.sources))
        self.scratch_indices = [slot.index_in_kernel for slot in outputs if slot.scratch]

    def register_derivatives(self, registrar: Registrar, name: str) -> None:
        if not self.has_derivatives:
            return
        types = ["Tensor" if type.startswith("Tensor") else type for type, _ in self.operator.description.arguments]
        jvp_schema = _schema([*types, *["Tensor?"] * len(self.sources)], len(self.results))
        self.jvp_op = registrar.define(f"{name}__jvp", jvp_schema, self.run_jvp, self.allocate_tangents, _first_order)
        for slot in self.operator.inputs:
            types[slot.position] = "Tensor" if slot.saved else "SymInt[]"
        types += [*["Tensor"] * len(self.saved_outputs), *["Tensor?"] * len(self.results), "bool[]", "int"]
        schema = _schema(types, len(self.sources))
        self.backward_op = registrar.define(
            f"{name}__backward", schema, self.run_backward, self.allocate_gradients, _first_order
        )

    # The primal.

    @cached_property
    def function(self) -> Any:
        """A class for each operator, since it names the nodes of autograd's graph."""
        return type(self.operator.name, (_Differentiated,), {})

    def call(self, instance: int, *values: Any) -> Any:
        """From the extension, for plain tensors of which one requires grad."""
        operator = self.operator
        flat = arguments.flatten(operator.name, operator.parameters, values) if operator.nests else values
        if self.refusing:
            self.refuse_gradients(flat)
        if not self.has_derivatives:
            return operator.entry_points[instance](*values)
        return self.function.apply(self, instance, None, *flat)

    def differentiate(self, op: Any, keys: Any, *flat: Any) -> Any:
        """From the dispatcher."""
        inputs = self.operator.inputs
        needs_gradient = torch.is_grad_enabled() and any(flat[slot.position].requires_grad for slot in inputs)
        if needs_gradient:
            self.refuse_gradients(flat)
        duals = [slot for slot in inputs if _has_tangent(flat[slot.position])]
        for slot in duals:
            if slot.no_tangent:
                raise RuntimeError(f"{self.operator.name}: `{slot.name}` has a tangent, but {slot.no_tangent}")
        for slot in inputs:
            if slot.mutated:  # the launch does so too, but sees neither a subclass nor a tensor that is being traced
                torch.autograd.graph.increment_version(flat[slot.position])
        if not (self.has_derivatives and (needs_gradient or duals)):
            return below_autograd(op, keys, flat)
        return _apply(self.function, self, self.operator.choose(flat), _Redispatch.here(op, keys), *flat)

    def refuse_gradients(self, flat: Sequence[Any]) -> None:
        for slot in self.refusing:
            if flat[slot.position].requires_grad:
                raise RuntimeError(f"{self.operator.name}: `{slot.name}` requires grad, but {slot.no_gradient}")

    # Reverse mode.

    def launch_backward(
        self, instance: int, record: Any, saved: Tensors, incoming: Tensors, needed: Sequence[bool]
    ) -> list[torch.Tensor | None]:
        """Gives the gradient of each source that is needed."""
        slots: list[Any] = [None] * self.slot_count
        for at, index in self.saved_indices:
            slots[index] = saved[at]
        for index in self.scratch_indices:
            slots[index] = record.empty(index) if slots[index] is None else slots[index].clone()
        for at, index in self.incoming_indices:
            if incoming[at] is not None:  # the kernel clears what it reads
                slots[index] = record.empty(index).copy_(incoming[at])
        gradients = []
        for at, index in self.gradient_indices:
            if needed[at]:  # the kernel adds
                slots[index] = record.empty(index).zero_()
            gradients.append(slots[index])
        record.launch(self.backward_kernels[instance], slots)
        return gradients

    def dispatch_backward(self, ctx: Any, saved: Tensors, incoming: Tensors, needed: list[bool]) -> Tensors:
        flat = list(ctx.outline)
        for slot, tensor in zip(self.saved_inputs, saved, strict=False):
            flat[slot.position] = tensor
        gradients = _each(self.backward_op(*flat, *saved[len(self.saved_inputs) :], *incoming, needed, ctx.instance))
        return [gradient if is_needed else None for gradient, is_needed in zip(gradients, needed, strict=True)]

    def run_backward(self, *given: Any) -> Any:
        operator = self.operator
        *rest, needed, instance = given
        count = len(operator.description.arguments)
        flat, outputs, incoming = rest[:count], rest[count : -len(self.results)], rest[-len(self.results) :]
        incoming = [None if gradient is None else gradient.to_dense() for gradient in incoming]
        device = next(gradient.device for gradient in incoming if gradient is not None)
        for slot, dtype in zip(operator.inputs, operator.dtypes[instance], strict=True):
            if not slot.saved:  # only its shape is looked at
                shape = flat[slot.position]
                flat[slot.position] = torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)
        record = self.extension.rehearse(operator.entry_points[instance], *operator.nest(flat))
        saved = [*(flat[slot.position] for slot in self.saved_inputs), *outputs]
        gradients = self.launch_backward(instance, record, saved, incoming, needed)
        return operator.result([_gradient_like([0], device) if each is None else each for each in gradients])

    def allocate_gradients(self, *given: Any) -> Any:
        shapes = [given[slot.position].shape if slot.saved else given[slot.position] for slot in self.sources]
        wanted = [shape if is_needed else [0] for shape, is_needed in zip(shapes, given[-2], strict=True)]
        return self.operator.result([_gradient_like(shape, "meta") for shape in wanted])

    # Forward mode.

    def run_jvp(self, *given: Any) -> Any:
        operator = self.operator
        flat, tangents = given[: -len(self.sources)], given[-len(self.sources) :]
        instance = operator.choose(flat)
        record = self.extension.rehearse(operator.entry_points[instance], *operator.nest(flat))
        slots: list[Any] = [None] * self.slot_count
        for slot in operator.inputs:
            slots[slot.index_in_kernel] = flat[slot.position].clone() if slot.mutated else flat[slot.position]
        for slot, tangent in zip(self.sources, tangents, strict=True):
            if tangent is not None:
                slots[slot.index_in_kernel + 1] = record.empty(slot.index_in_kernel + 1).copy_(tangent)
        for slot in operator.outputs:  # the kernel computes them again
            for index in range(slot.index_in_kernel, slot.index_in_kernel + 1 + slot.differentiable):
                slots[index] = record.empty(index).zero_()
        record.launch(self.forward_kernels[instance], slots)
        pairs = [slots[slot.index_in_kernel : slot.index_in_kernel + 2] for slot in self.results]
        return operator.result([tangent.to(output.dtype) for output, tangent in pairs])

    def allocate_tangents(self, *given: Any) -> Any:
        outputs = self.operator.empty_outputs(given[: -len(self.sources)], "meta")
        return self.operator.result([outputs[slot.position] for slot in self.results])


class _Redispatch(NamedTuple):
    """The rest of a call. Functions switch autograd off, but the transforms around this one need it as it was."""

    op: Any
    keys: Any
    reverse_mode: bool
    forward_mode: bool

    @staticmethod
    def here(op: Any, keys: Any) -> _Redispatch:
        return _Redispatch(op, keys, torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled())

    def __call__(self, flat: Sequence[Any]) -> Any:
        with torch.set_grad_enabled(self.reverse_mode), forward_ad._set_fwd_grad_enabled(self.forward_mode):
            return below_autograd(self.op, self.keys, flat)


_LEADING = 3  # arguments of `_Differentiated` before the operator's


class _Differentiated(_SingleLevelFunction):
    """Like torch's own derivatives, it serves one level of `torch.func`, and so works beneath the dispatcher."""

    @staticmethod
    def forward(ctx: Any, autograd: Autograd, instance: int, redispatch: _Redispatch | None, *flat: Any) -> Any:
        operator = autograd.operator
        if redispatch is None:
            result, ctx.record = autograd.extension.record(operator.entry_points[instance], *operator.nest(flat))
        else:
            result, ctx.record = redispatch(flat), None
            ctx.save_for_forward(*(flat[slot.position] for slot in operator.inputs))
        outputs = _each(result)
        ctx.autograd, ctx.instance = autograd, instance
        ctx.outline = outline = list(flat)  # the arguments, with shapes for tensors
        saved = []
        for slot in operator.inputs:
            outline[slot.position] = flat[slot.position].shape
            if slot.saved:
                saved.append(flat[slot.position])
        for slot in autograd.saved_outputs:
            saved.append(outputs[slot.position])
        ctx.save_for_backward(*saved)
        if len(outputs) > 1 or redispatch is not None:
            ctx.set_materialize_grads(False)
            ctx.mark_non_differentiable(*(outputs[slot.position] for slot in autograd.constant_outputs))
        return result

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        autograd: Autograd = ctx.autograd
        if autograd.constant_outputs:
            incoming = tuple([incoming[slot.position] for slot in autograd.results])
        wanted, saved = ctx.needs_input_grad, ctx.saved_tensors
        needed = [wanted[_LEADING + slot.position] for slot in autograd.sources]
        answer: list[torch.Tensor | None] = [None] * len(wanted)
        if not any(needed):
            return tuple(answer)
        gradients: Tensors = ()
        if not is_dynamo_compiling() and ctx.record and autograd.extension.is_unobserved(*saved, *incoming):
            gradients = autograd.launch_backward(ctx.instance, ctx.record, saved, incoming, needed)
        elif any(gradient is not None for gradient in incoming):
            gradients = autograd.dispatch_backward(ctx, saved, incoming, needed)
        for at, gradient in enumerate(gradients):
            answer[_LEADING + autograd.sources[at].position] = gradient
        return tuple(answer)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        autograd: Autograd = ctx.autograd
        flat, answer = list(ctx.outline), [None] * len(autograd.operator.outputs)
        # With forward mode off, as it is here, a `torch.func.jvp` around this one would take the answer for a constant.
        with forward_ad._set_fwd_grad_enabled(True):
            for slot, tensor in zip(autograd.operator.inputs, ctx.saved_tensors, strict=True):
                flat[slot.position] = forward_ad.unpack_dual(tensor).primal  # type: ignore[no-untyped-call]
            result = autograd.jvp_op(*flat, *(tangents[_LEADING + slot.position] for slot in autograd.sources))
        for slot, tangent in zip(autograd.results, _each(result), strict=True):
            answer[slot.position] = tangent
        return tuple(answer)


class _FirstOrder(_SingleLevelFunction):
    """Around a derivative. It fails only once something asks for a derivative of that."""

    @staticmethod
    def forward(ctx: Any, redispatch: _Redispatch, *flat: Any) -> Any:
        ctx.operator = redispatch.op.name().rpartition("__")[0]
        return redispatch(flat)

    @staticmethod
    def backward(ctx: Any, *derivatives: Any) -> NoReturn:
        raise RuntimeError(
            f"{ctx.operator} has no second derivative: write its derivative as a [Differentiable] kernel of its own"
        )

    jvp = backward


def _first_order(op: Any, keys: Any, *flat: Any) -> Any:
    tensors = [value for value in flat if isinstance(value, torch.Tensor)]
    if any(_has_tangent(tensor) or (tensor.requires_grad and torch.is_grad_enabled()) for tensor in tensors):
        return _apply(_FirstOrder, _Redispatch.here(op, keys), *flat)
    return below_autograd(op, keys, flat)


def _apply(function: Any, *given: Any) -> Any:
    with enable_single_level_autograd_function() if torch._C._are_functorch_transforms_active() else nullcontext():
        return function.apply(*given)


def _has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def _each(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _gradient_like(shape: Sequence[int], device: torch.device | str) -> torch.Tensor:
    return torch.empty(shape, dtype=GRADIENT_DTYPE, device=device)


def _schema(types: list[str], results: int) -> str:
    return f"({', '.join(f'{type} a{index}' for index, type in enumerate(types))}) -> {returns(results)}"
