"""Entry points as PyTorch operators. A plain eager call never comes here: the extension answers it."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from . import torch_internals
from .autograd import Autograd
from .bridge import has_cuda
from .descriptions import Description, Slot
from .errors import mixed_devices
from .instances import Instances
from .origins import Origin
from .registration import Registrar, returns

_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}


def replace_entry_points(
    origin: Origin, extension: Any, generated: Any, functions: dict[str, Any], kernels: dict[str, Any]
) -> None:
    """Puts the functions that users call in the place of the extension's own."""
    descriptions: Sequence[Description] = generated.OPERATORS
    registrar = Registrar(descriptions[0].namespace, Path(generated.__file__))
    for description in descriptions:
        entry_points = [functions.pop(instance.entry_point) for instance in description.instances]
        # A library is loaded once, so a second import of it finds the operators that the first one registered.
        if not hasattr(entry_points[0], "_operator"):
            entry_points[0]._operator = Operator(description, extension, entry_points, kernels, registrar)
        operator = entry_points[0]._operator
        function = functions[description.name] = description.define(operator.eager, operator.dispatch)
        origin.adopt(function, description.name)
        function.op, function.arguments, function._operator = operator.op, operator.arguments_of, operator


class Operator(Instances):
    """An entry point, registered with torch's dispatcher."""

    def __init__(
        self,
        description: Description,
        extension: Any,
        entry_points: list[Any],
        kernels: dict[str, Any],
        registrar: Registrar,
    ) -> None:
        super().__init__(description, extension, entry_points)
        name = _free_name(description)
        self.autograd = Autograd(self, kernels)
        schema = f"({', '.join(map(' '.join, description.arguments))}) -> {returns(len(self.outputs))}"
        mutated = {slot.position: description.arguments[slot.position][1] for slot in self.autograd.mutated}
        self.op = registrar.define(name, schema, self.run, self.allocate, self.autograd, mutated)
        self.autograd.register_derivatives(registrar, name)
        if self.inputs:
            for device_type, key in _AUTOCAST_KEYS.items():
                registrar.library.impl(name, partial(self.autocast, device_type), key)
        choices = (
            (each, partial(self.autograd.call, instance) if torch_internals.HAS_LEVELS else self.dispatch)
            for instance, each in enumerate(entry_points)
        )
        self.eager = extension.make_eager(self.dispatch, *itertools.chain(*choices))

    def __repr__(self) -> str:
        return f"<operator {self.op}>"

    def dispatch(self, *values: Any) -> Any:
        """Calls the operator through the dispatcher. torch.compile traces this."""
        return self.op(*self.flatten(*values))

    def arguments_of(self, *values: Any, **named: Any) -> tuple[Any, ...]:
        """The operator's arguments for a call of the function."""
        take: Callable[..., tuple[Any, ...]] = self.description.define(self.flatten, self.flatten)
        return take(*values, **named)

    def device_types(self) -> list[str]:
        """The types of device that it can run on here."""
        built = self.extension.runs_on(self.entry_points[0])
        return [kind for kind in ("cpu", "cuda") if built[kind] and (kind == "cpu" or has_cuda())]

    # The dispatcher's kernels.

    def run(self, *flat: Any) -> Any:
        return self.entry_points[self.choose(flat) if len(self.entry_points) > 1 else 0](*self.nest(flat))

    def allocate(self, *flat: Any) -> Any:
        for slot in self.inputs[1:]:
            tensor, first = flat[slot.position], flat[self.inputs[0].position]
            if tensor.device != first.device:
                mixed_devices(self.name, slot.name, tensor, self.inputs[0].name, first)
        return self.result(self.empty_outputs(flat, "meta" if self.inputs else ["cpu", *self.device_types()][-1]))

    def autocast(self, device_type: str, *flat: Any) -> Any:
        """Casts floating inputs to the narrowest instance that loses nothing of them, or else to the widest."""
        given = [flat[slot.position] for slot in self.inputs]
        free = [_may_be_cast(slot, tensor, device_type) for slot, tensor in zip(self.inputs, given, strict=True)]

        def rank(dtypes: list[torch.dtype]) -> tuple[int, int, int]:
            changes = [
                (may_change and dtype.is_floating_point, tensor.dtype, dtype)
                for may_change, tensor, dtype in zip(free, given, dtypes, strict=True)
                if tensor.dtype != dtype
            ]
            lossy = sum(allowed and torch.promote_types(old, new) != new for allowed, old, new in changes)
            width = sum(dtype.itemsize for dtype in dtypes)
            return sum(not allowed for allowed, _, _ in changes), lossy, -width if lossy else width

        cast = list(flat)
        torch.set_autocast_enabled(device_type, False)
        try:
            for slot, may_change, dtype in zip(self.inputs, free, min(self.dtypes, key=rank), strict=True):
                if may_change and dtype.is_floating_point:
                    cast[slot.position] = flat[slot.position].to(dtype)
            return self.op(*cast)
        finally:
            torch.set_autocast_enabled(device_type, True)


def _may_be_cast(slot: Slot, tensor: torch.Tensor, device_type: str) -> bool:
    """Whether autocast may cast an input, by torch's own rule, which leaves doubles alone."""
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64 and tensor.device.type == device_type
    return eligible and not slot.mutated


def _free_name(description: Description) -> str:
    """An unused name for the operator. torch cannot safely replace one, so a second build gets other names."""
    wanted, namespace = description.registered_as, getattr(torch.ops, description.namespace)
    names = itertools.chain([wanted], (f"{wanted}__{count}" for count in itertools.count(2)))
    name = next(name for name in names if not hasattr(namespace, name))
    if name != wanted:
        qualified = f"torch.ops.{description.namespace}"
        warnings.warn(f"{qualified}.{wanted} is taken, so this one is {qualified}.{name}", RuntimeWarning, stacklevel=1)
    return name
