"""The derivative of an entry point that names its own `backward`: a Slang kernel, or a Python function."""

from __future__ import annotations

import hashlib
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from .autograd import Autograd, Tensors
from .descriptions import Slot
from .instances import Instances, each_output
from .registration import Registrar

GRADIENT = "grad_"


class _Callee(NamedTuple):
    call: Callable[..., dict[str, Any]]  # takes `names` as keywords, and returns gradients by their inputs' names
    names: Sequence[str]
    unread: Sequence[str] = ()  # the tensors of which it needs only the shapes


class OwnAutograd(Autograd):
    def __init__(self, operator: Instances, kernel: Any) -> None:
        """`kernel` is the backward kernel's operator, or None for a Python function."""
        super().__init__(operator, {})
        self.kernel = kernel

    def register_derivatives(self, registrar: Registrar, name: str) -> None:
        self.registrar = registrar

    @cached_property
    def callee(self) -> _Callee:
        """Found on first use, since its module may import this one."""
        return self._python_function() if self.kernel is None else self._kernel()

    def _kernel(self) -> _Callee:
        kernel, names = self.kernel, [layout.name for layout in self.kernel.parameters]
        given = {slot.name: slot for slot in kernel.inputs if slot.name in names}

        def call(**values: Any) -> dict[str, Any]:
            for name in names:
                if name.startswith(GRADIENT) and name in given and given[name].slice_rank is None:
                    values[name] = values[name].contiguous()  # the kernel may use a pointer
            results = each_output(kernel.eager(*(values[name] for name in names)))
            return {slot.name.removeprefix(GRADIENT): results[slot.position] for slot in kernel.outputs}

        return _Callee(call, names, [name for name, slot in given.items() if not slot.is_read])

    def _python_function(self) -> _Callee:
        own = self.operator.description.own_backward
        assert own
        try:
            function = pkgutil.resolve_name(own.name)
        except (ImportError, AttributeError) as problem:
            raise RuntimeError(f"{self.name}: its backward, {own.name}, cannot be imported: {problem}") from problem
        outputs = [slot.name for slot in self.operator.outputs]
        known = [*(layout.name for layout in self.operator.parameters), *outputs, *own.bound]
        known += [GRADIENT + slot.name for slot in self.results]
        parameters = inspect.signature(function).parameters.values()
        for each in parameters:
            if each.name not in known and each.kind is not each.VAR_KEYWORD and each.default is each.empty:
                raise RuntimeError(
                    f"{self.name}: nothing gives a value to `{each.name}` of {own.name}; there are {known}"
                )
        # torch.compile's caches hold what the function did when it was traced.
        source = inspect.getmodule(function)
        try:
            text = inspect.getsource(source or function)
        except (OSError, TypeError):  # as in a notebook
            text = repr(function)
        self.registrar.cache_tags.append(hashlib.sha256(text.encode()).hexdigest()[:16])
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        return _Callee(function, known if takes_all else [each.name for each in parameters if each.name in known])

    def prepare_to_trace(self) -> None:
        self.callee  # noqa: B018

    def _is_saved(self, slot: Slot) -> bool:
        parameter = slot.name.partition(".")[0].partition("[")[0]
        return parameter in self.callee.names and slot.name not in self.callee.unread

    def setup_context(self, ctx: Any, flat: Sequence[Any], result: Any) -> None:
        operator, outputs = self.operator, each_output(result)
        self.saved_inputs = list(filter(self._is_saved, operator.inputs))
        self.saved_outputs = [slot for slot in operator.outputs if slot.name in self.callee.names]
        ctx.instance = operator.choose(flat)
        self.save_for_backward(ctx, flat, outputs)
        constant = [slot for slot in operator.outputs if GRADIENT + slot.name not in self.callee.names]
        ctx.mark_non_differentiable(*(outputs[slot.position] for slot in constant))

    def dispatch_backward(self, ctx: Any, saved: Tensors, of_outputs: Tensors) -> tuple[torch.Tensor | None, ...]:
        operator, own, wanted = self.operator, self.operator.description.own_backward, ctx.needs_input_grad
        assert own
        flat = operator.from_operator(self.restored_arguments(ctx, saved, of_outputs))
        values = dict(zip([layout.name for layout in operator.parameters], operator.nest(flat), strict=True))
        values |= zip([slot.name for slot in self.saved_outputs], saved[len(self.saved_inputs) :], strict=True)
        values |= {GRADIENT + slot.name: of_outputs[slot.position] for slot in operator.outputs}
        if any(name in self.callee.names for name in own.bound):
            values |= zip(own.bound, operator.expression_values(flat, "meta")[len(operator.outputs) :], strict=True)
        gradients = self.callee.call(**{name: values[name] for name in self.callee.names})
        self._check(gradients, [slot.name for slot in self.sources if wanted[slot.position]])
        answer: list[torch.Tensor | None] = [None] * len(wanted)
        for slot in self.sources:
            answer[slot.position] = gradients[slot.name] if wanted[slot.position] else None
        return tuple(answer)

    def _check(self, gradients: Any, wanted: list[str]) -> None:
        start, inputs = f"{self.name}: its backward", [slot.name for slot in self.sources]
        if not isinstance(gradients, dict):
            raise TypeError(f"{start} must return a dict of gradients by input name, not a {type(gradients).__name__}")
        for name in gradients:
            if name not in inputs:
                raise RuntimeError(f"{start} returned a gradient for `{name}`, but the float inputs are {inputs}")
        for name in wanted:
            if name not in gradients:
                raise RuntimeError(f"{start} returned no gradient for `{name}`, which requires one: give None for zero")
