"""An operator's derivatives, from its kernel's `.bwd` and `.fwd`.

Each is an operator too, so that whatever traces or transforms the primal can follow it. Both launch from a Record: the
extension's copy of the primal's launch, with its grid, its numbers and its tensors' shapes.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from . import torch_internals
from .batches import Roles, batch_of, trailing
from .descriptions import TANGENT, Slot
from .instances import Instances, each_output
from .nodes import Rules, has_tangent, is_tracked
from .registration import Registrar

Tensors = Sequence[torch.Tensor | None]
_SAVED, _INCOMING, _SOURCE = 1, 2, 3  # kb::host::Route::Origin
_NO_SECOND = "second derivative: set `second-derivative = true` in its entry point"
_NO_THIRD = (
    "third derivative. In place of `torch.autograd.functional.hvp`, which makes three backward passes, use `vhp`"
)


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

    def prepare_to_trace(self) -> None:
        pass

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

    def run_backward(self, *given: Any) -> Any:
        operator = self.operator
        *rest, needed = given
        count = len(operator.description.arguments)
        flat, outputs = operator.from_operator(rest[:count], reads_floats=True), rest[count : -len(self.results)]
        dense = [None if gradient is None else gradient.to_dense() for gradient in rest[-len(self.results) :]]
        instance = operator.choose(flat)
        record = self.extension.dry_run(operator.entry_points[instance], *operator.nest(flat))
        saved = (*(rest[slot.position] for slot in self.saved_inputs), *outputs)
        incoming, wanted = _placed(self.results, dense, len(operator.outputs)), _placed(self.sources, needed, count)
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
        return _placed(self.results, result, count)

    def push_forward(self, given: Sequence[Any], tangents: Tensors) -> Tensors:
        """The tangent of each result, given the operator's arguments and the tangent of each source."""
        return each_output(self.jvp_op(*given, *tangents))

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


class Final:
    """The rules of a derivative that has none of its own. They fail only once something asks for one."""

    name, is_derivative = "Final", True

    def __init__(self, message: str) -> None:
        self.message = message

    def needs_node(self, flat: Sequence[Any]) -> bool:
        return any(map(is_tracked, flat))

    def prepare_to_trace(self) -> None:
        pass

    def reject_gradients(self, flat: Sequence[Any]) -> None:
        pass

    def setup_context(self, ctx: Any, flat: Sequence[Any], result: Any) -> None:
        pass

    def backward(self, ctx: Any, *derivatives: Any) -> Any:
        raise RuntimeError(self.message)

    def jvp(self, ctx: Any, *derivatives: Any) -> Any:
        raise RuntimeError(self.message)


def primal_of(tensor: torch.Tensor) -> Any:
    return forward_ad.unpack_dual(tensor, level=0).primal  # type: ignore[no-untyped-call]


def _requires_grad(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _summed(gradient: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """The gradient of a source that may have been broadcast."""
    if gradient.shape != source.shape:
        gradient = gradient.sum_to_size(source.shape).contiguous()
    return gradient.to(source.dtype)


def _placed(slots: Sequence[Slot], values: Sequence[Any], count: int) -> tuple[Any, ...]:
    """Each value at its slot's position, and None at the others."""
    by_position = {slot.position: value for slot, value in zip(slots, values, strict=True)}
    return tuple(map(by_position.get, range(count)))
