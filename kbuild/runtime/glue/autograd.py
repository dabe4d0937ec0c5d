"""An operator's derivatives, from its kernel's `.bwd` and `.fwd`.

Each is an operator too, so that whatever traces or transforms the primal can follow it. Both launch from a Record: the
extension's copy of the primal's launch, with its grid, its numbers and its tensors' shapes.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from . import torch_internals
from .descriptions import Slot
from .instances import Instances
from .nodes import has_tangent, is_tracked
from .registration import Registrar, returns

Tensors = Sequence[torch.Tensor | None]
_SAVED, _INCOMING, _SOURCE = 1, 2, 3  # kb::host::Route::Origin


class Autograd:
    is_derivative = False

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
        self.constant_outputs = [slot for slot in outputs if not (slot.differentiable and self.sources)]
        self.mutated = [slot for slot in inputs if slot.mutated]
        self.without_gradient = [slot for slot in inputs if slot.no_gradient]
        self.has_derivatives = bool(self.sources and self.results)

    def register_derivatives(self, registrar: Registrar, name: str) -> None:
        if not self.has_derivatives:
            return
        first_order = _FirstOrder(f"{self.operator.description.namespace}::{name}")
        types = ["Tensor" if type.startswith("Tensor") else type for type, _ in self.operator.description.arguments]
        jvp_schema = _schema([*types, *["Tensor?"] * len(self.sources)], len(self.results))
        self.jvp_op = registrar.define(f"{name}__jvp", jvp_schema, self.run_jvp, self.allocate_tangents, first_order)
        for slot in self.operator.inputs:
            types[slot.position] = "Tensor" if slot.saved else "SymInt[]"
        types += [*["Tensor"] * len(self.saved_outputs), *["Tensor?"] * len(self.results), "bool[]", "int"]
        schema = _schema(types, len(self.sources))
        self.backward_op = registrar.define(
            f"{name}__backward", schema, self.run_backward, self.allocate_gradients, first_order
        )

    # The primal.

    @cached_property
    def eager_functions(self) -> list[Any]:
        """An autograd Function for each instance, which names its nodes. They are made late, to keep imports quick."""
        functions = []
        for instance, entry_point in enumerate(self.operator.entry_points):
            functions.append(torch_internals.single_level_function(self.name, forward=_forward, backward=_backward))
            context = torch_internals.context_class(functions[-1])
            context.autograd, context.instance, context.entry_point = self, instance, entry_point
            context.apply = _backward  # torch's own would look for it on every call
        return functions

    def call(self, instance: int, *values: Any) -> Any:
        """Runs the operator for the extension, on plain tensors of which one requires grad."""
        operator = self.operator
        flat = operator.flatten(*values) if operator.nests else values
        if self.without_gradient:
            self.reject_gradients(flat)
        if self.mutated:
            self.mark_written(flat, self.has_derivatives)
        if not self.has_derivatives:
            return operator.entry_points[instance](*values)
        return self.eager_functions[instance].apply(*flat)

    def needs_node(self, flat: Sequence[Any]) -> bool:
        """Whether a call through the dispatcher needs a node in the graph. It raises if a derivative would be lost."""
        inputs = self.operator.inputs
        needs_gradient = torch.is_grad_enabled() and any(flat[slot.position].requires_grad for slot in inputs)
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
        self.save_for_backward(ctx, flat, _each(result))
        self.mark_outputs(ctx, _each(result))

    def reject_tangents(self, duals: Sequence[Slot]) -> None:
        for slot in duals:
            if slot.no_tangent:
                raise RuntimeError(f"{self.name}: `{slot.name}` has a tangent, but {slot.no_tangent}")

    def reject_gradients(self, flat: Sequence[Any]) -> None:
        for slot in self.without_gradient:
            if flat[slot.position].requires_grad:
                raise RuntimeError(f"{self.operator.name}: `{slot.name}` requires grad, but {slot.no_gradient}")

    def mark_written(self, flat: Sequence[Any], will_save: bool) -> None:
        """Increments the written inputs' versions. The launch does too, but sees no subclass and no traced tensor."""
        saved = self.saved_inputs if will_save else []
        for slot in self.mutated:
            changes = torch_internals.increment_version(flat[slot.position], [flat[each.position] for each in saved])
            for each, has_changed in zip(saved, changes, strict=True):
                if has_changed:
                    raise RuntimeError(
                        f"{self.operator.name}: the kernel writes to `{slot.name}`, which is a view of the same tensor "
                        f"as `{each.name}`, whose values its derivative needs: clone one of them"
                    )

    # Reverse mode.

    @cached_property
    def routes(self) -> bytes:
        """Where `Record.backward` finds each of the kernel's tensors."""
        saved = self.saved_inputs + self.saved_outputs
        found = {slot.index_in_kernel: (_SAVED, position) for position, slot in enumerate(saved)}
        found |= {slot.index_in_kernel + 1: (_INCOMING, slot.position) for slot in self.results}
        found |= {slot.index_in_kernel + 1: (_SOURCE, slot.position) for slot in self.sources}
        return b"".join(bytes(found.get(index, (0, 0))) for index in range(self.operator.description.slot_count))

    def save_for_backward(self, ctx: Any, flat: Sequence[Any], outputs: Tensors) -> None:
        """Saves in `ctx` what the backward pass needs."""
        ctx.saved_arguments = saved_arguments = list(flat)  # with shapes for the tensors that are not saved
        saved = []
        for slot in self.operator.inputs:
            if slot.saved:
                saved.append(flat[slot.position])
                saved_arguments[slot.position] = None
            else:
                saved_arguments[slot.position] = flat[slot.position].shape
        for slot in self.saved_outputs:
            output: Any = outputs[slot.position]
            saved.append(torch.zeros_like(output) if slot.saved_as_zeros else output)
        ctx.save_for_backward(*saved)

    def mark_outputs(self, ctx: Any, outputs: Tensors) -> None:
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(outputs[slot.position] for slot in self.constant_outputs))

    def backward(self, ctx: Any, *incoming: Any) -> Any:
        return self.dispatch_backward(ctx, ctx.saved_tensors, incoming)

    def dispatch_backward(self, ctx: Any, saved: Tensors, of_outputs: Tensors) -> tuple[torch.Tensor | None, ...]:
        wanted = ctx.needs_input_grad
        needed = [wanted[slot.position] for slot in self.sources]
        incoming = [of_outputs[slot.position] for slot in self.results]
        answer: list[torch.Tensor | None] = [None] * len(wanted)
        if any(needed) and any(gradient is not None for gradient in incoming):
            flat = list(ctx.saved_arguments)
            for slot, tensor in zip(self.saved_inputs, saved, strict=False):
                flat[slot.position] = tensor
            gradients = self.backward_op(*flat, *saved[len(self.saved_inputs) :], *incoming, needed, ctx.instance)
            for slot, gradient in zip(self.sources, _each(gradients), strict=True):
                answer[slot.position] = gradient if wanted[slot.position] else None
        return tuple(answer)

    def run_backward(self, *given: Any) -> Any:
        operator = self.operator
        *rest, needed, instance = given
        count = len(operator.description.arguments)
        flat, outputs = rest[:count], rest[count : -len(self.results)]
        dense = [None if gradient is None else gradient.to_dense() for gradient in rest[-len(self.results) :]]
        device = next(gradient.device for gradient in dense if gradient is not None)
        for slot, dtype in zip(operator.inputs, operator.dtypes[instance], strict=True):
            if not slot.saved:  # only its shape is looked at
                shape = flat[slot.position]
                flat[slot.position] = torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)
        record = self.extension.dry_run(operator.entry_points[instance], *operator.nest(flat))
        saved = (*(flat[slot.position] for slot in self.saved_inputs), *outputs)
        incoming, wanted = _placed(self.results, dense, len(operator.outputs)), _placed(self.sources, needed, count)
        found = record.backward(self.backward_kernels[instance], self.routes, saved, incoming, wanted)
        pairs = [(found[slot.position], flat[slot.position]) for slot in self.sources]
        return operator.result(
            [source.new_empty(0) if each is None else each.to(source.dtype) for each, source in pairs]
        )

    def allocate_gradients(self, *given: Any) -> Any:
        *_, needed, instance = given
        gradients = []
        for slot, is_needed in zip(self.sources, needed, strict=True):
            shape = given[slot.position].shape if slot.saved else given[slot.position]
            dtype = getattr(torch, slot.dtypes[instance])
            gradients.append(torch.empty(shape if is_needed else [0], dtype=dtype, device="meta"))
        return self.operator.result(gradients)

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
                flat[slot.position] = forward_ad.unpack_dual(tensor).primal  # type: ignore[no-untyped-call]
            result = self.jvp_op(*flat, *(tangents[slot.position] for slot in self.sources))
        return _placed(self.results, _each(result), count)

    def run_jvp(self, *given: Any) -> Any:
        operator = self.operator
        flat, tangents = given[: -len(self.sources)], given[-len(self.sources) :]
        instance = operator.choose(flat)
        record = self.extension.dry_run(operator.entry_points[instance], *operator.nest(flat))
        slots: list[Any] = [None] * operator.description.slot_count
        for slot in operator.inputs:
            slots[slot.index_in_kernel] = flat[slot.position].clone() if slot.mutated else flat[slot.position]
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
        outputs = self.operator.empty_outputs(given[: -len(self.sources)], "meta")
        return self.operator.result([outputs[slot.position] for slot in self.results])


def _forward(ctx: Any, *flat: Any) -> Any:
    """The forward pass of a call that skips the dispatcher."""
    autograd: Autograd = ctx.autograd
    result, ctx.record = autograd.extension.record(ctx.entry_point, *autograd.operator.nest(flat))
    if isinstance(result, tuple):
        autograd.save_for_backward(ctx, flat, result)
        autograd.mark_outputs(ctx, result)
    else:
        autograd.save_for_backward(ctx, flat, (result,))
    return result


def _backward(ctx: Any, *incoming: Any) -> Any:
    """The backward pass of such a call. It skips the dispatcher too, unless a tracer or a mode is now active."""
    autograd: Autograd = ctx.autograd
    saved = ctx.saved_tensors
    if is_dynamo_compiling() or not autograd.extension.is_unobserved(*saved, *incoming):
        return autograd.dispatch_backward(ctx, saved, incoming)
    kernel = autograd.backward_kernels[ctx.instance]
    return ctx.record.backward(kernel, autograd.routes, saved, incoming, ctx.needs_input_grad)


class _FirstOrder:
    """The rules of a derivative. They fail only once something asks for a derivative of that."""

    name, is_derivative = "FirstOrder", True

    def __init__(self, operator: str) -> None:
        self.operator = operator

    def needs_node(self, flat: Sequence[Any]) -> bool:
        return any(map(is_tracked, flat))

    def reject_gradients(self, flat: Sequence[Any]) -> None:
        pass

    def setup_context(self, ctx: Any, flat: Sequence[Any], result: Any) -> None:
        pass

    def backward(self, ctx: Any, *derivatives: Any) -> NoReturn:
        raise RuntimeError(
            f"{self.operator} has no second derivative: write its derivative as a [Differentiable] kernel of its own"
        )

    jvp = backward


def _each(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _placed(slots: Sequence[Slot], values: Sequence[Any], count: int) -> tuple[Any, ...]:
    """Each value at its slot's position, and None at the others."""
    by_position = {slot.position: value for slot, value in zip(slots, values, strict=True)}
    return tuple(map(by_position.get, range(count)))


def _schema(types: list[str], results: int) -> str:
    return f"({', '.join(f'{type} a{index}' for index, type in enumerate(types))}) -> {returns(results)}"
