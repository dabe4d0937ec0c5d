"""Entry points as PyTorch operators. A plain eager call never comes here: the extension answers it."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from . import sharding, torch_internals
from .autograd import Autograd
from .bridge import has_cuda
from .descriptions import Description, Slot
from .direct_calls import DirectCall
from .errors import mixed_devices
from .foreach import make_foreach
from .instances import Instances
from .nodes import Final
from .origins import Origin
from .own_backward import OwnAutograd
from .registration import Registrar, with_defaults
from .second_order import SecondOrderAutograd

_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}


def replace_entry_points(
    origin: Origin, extension: Any, generated: Any, functions: dict[str, Any], kernels: dict[str, Any], is_loaded: bool
) -> None:
    """Puts the functions that users call in the place of the extension's own.

    If the module `is_loaded`, and not imported, its operators take their names from any that were loaded before.
    """
    descriptions: Sequence[Description] = generated.OPERATORS
    registrar = Registrar(descriptions[0].namespace, Path(generated.__file__))
    for description in descriptions:
        entry_points = [functions.pop(instance.entry_point) for instance in description.instances]
        # Each of these is hidden, and came just before.
        helper = functions.pop(
            description.own_backward.name if description.own_backward else description.tangent or "", None
        )
        # A library is loaded once, so a second import of it finds the operators that the first one registered.
        if not hasattr(entry_points[0], "_operator"):
            name = _free_name(description, registrar.cache_tags[0] if is_loaded else None)
            entry_points[0]._operator = Operator(description, extension, entry_points)
            entry_points[0]._operator.register(registrar, name, kernels, helper and helper._operator)
        operator = entry_points[0]._operator
        function = functions[description.name] = description.define(operator.eager, operator.dispatch)
        origin.adopt(function, description.name)
        function.op, function.arguments, function._operator = operator.op, operator.arguments_of, operator
        if description.is_plain:
            function.foreach = make_foreach(operator)
        if is_loaded:
            operator.take_name()


class Operator(Instances):
    """An entry point, registered with torch's dispatcher."""

    def register(self, registrar: Registrar, name: str, kernels: dict[str, Any], helper: Operator | None) -> None:
        """`helper` is the operator of its backward kernel or its tangent kernel."""
        description = self.description
        self.autograd: Autograd
        if description.own_backward:
            self.autograd = OwnAutograd(self, helper)
        else:
            self.autograd = SecondOrderAutograd(self, kernels, helper) if helper else Autograd(self, kernels)
        self.seed_name = next((slot.name for slot in self.inputs if slot.position == description.seed), None)
        arguments = [
            f"{type} {argument}{'=None' if at >= self.flat_count else ''}"
            for at, (type, argument) in enumerate(description.arguments)
        ]
        # Someone's own backward runs on tensors that require grad under `create_graph=True`, which alone is no fault.
        is_final = description.name.endswith("__backward") and not self.autograd.has_derivatives
        rules = (
            Final(f"{description.namespace}::{name} has no derivative: mark its kernel [Differentiable]")
            if is_final
            else self.autograd
        )
        self.op = registrar.define(name, arguments, self.run, self.allocate, rules, self.autograd.roles())
        self.autograd.register_derivatives(registrar, name)
        for device_type, key in _AUTOCAST_KEYS.items() if self.inputs else ():
            registrar.library.impl(name, with_defaults(arguments, partial(self.autocast, device_type)), key)
        skips_dispatcher = torch_internals.HAS_LEVELS and not (description.own_backward or is_final)
        choices = (
            (each, DirectCall(self.autograd, instance).run if skips_dispatcher else self.dispatch)
            for instance, each in enumerate(self.entry_points)
        )
        self.choices = (self.dispatch, *itertools.chain(*choices))
        self.eager = self.extension.make_eager(*self.choices)

    def take_name(self) -> None:
        """Makes the name that it wanted in `torch.ops` stand for it. Graphs go by the one that it got."""
        namespace = getattr(torch.ops, self.description.namespace)
        earlier = vars(namespace).get(self.description.registered_as)
        if earlier is None or earlier.__name__ != self.description.registered_as:  # or else a wheel has it
            setattr(namespace, self.description.registered_as, self.op.overloadpacket)

    def __repr__(self) -> str:
        return f"<operator {self.op}>"

    def dispatch(self, *values: Any) -> Any:
        """Calls the operator through the dispatcher. torch.compile traces this."""
        sharding.register_rules()
        return self.op(*self._arguments(*values))

    def _arguments(self, *values: Any) -> tuple[Any, ...]:
        given = self.to_operator(self.flatten(*values))
        while len(given) > self.flat_count and given[-1] is None:
            given.pop()
        return tuple(given)

    def arguments_of(self, *values: Any, **named: Any) -> tuple[Any, ...]:
        """The operator's arguments for a call of the function."""
        take: Callable[..., tuple[Any, ...]] = self.description.define(self._arguments, self._arguments)
        return take(*values, **named)

    def device_types(self) -> list[str]:
        """The types of device that it can run on here."""
        built = self.extension.runs_on(self.entry_points[0])
        return [kind for kind in ("cpu", "cuda") if built[kind] and (kind == "cpu" or has_cuda())]

    # The dispatcher's kernels.

    def run(self, *given: Any) -> Any:
        flat = self.from_operator(given, reads_floats=True)
        return self.entry_points[self.choose(flat) if len(self.entry_points) > 1 else 0](*self.nest(flat))

    def allocate(self, *given: Any) -> Any:
        present = [(slot.name, given[slot.position]) for slot in self.inputs if given[slot.position] is not None]
        for name, tensor in present[1:]:
            if tensor.device != present[0][1].device:
                mixed_devices(self.name, name, tensor, *present[0])
        device = "meta" if self.inputs else ["cpu", *self.device_types()][-1]
        return self.result(self.empty_outputs(self.from_operator(given), device))

    def autocast(self, device_type: str, *flat: Any) -> Any:
        """Casts floating inputs to the narrowest instance that loses nothing of them, or else to the widest."""
        given = [flat[slot.position] for slot in self.inputs]
        free = [_may_be_cast(slot, tensor, device_type) for slot, tensor in zip(self.inputs, given, strict=True)]

        def rank(dtypes: list[torch.dtype]) -> tuple[int, int, int]:
            changes = [
                (may_change and _is_wide_float(dtype), tensor.dtype, dtype)
                for may_change, tensor, dtype in zip(free, given, dtypes, strict=True)
                if tensor is not None and tensor.dtype != dtype
            ]
            lossy = sum(allowed and torch.promote_types(old, new) != new for allowed, old, new in changes)
            width = sum(dtype.itemsize for dtype in dtypes)
            return sum(not allowed for allowed, _, _ in changes), lossy, -width if lossy else width

        cast = list(flat)
        torch.set_autocast_enabled(device_type, False)
        try:
            for slot, may_change, dtype in zip(self.inputs, free, min(self.dtypes, key=rank), strict=True):
                if may_change and _is_wide_float(dtype):
                    cast[slot.position] = flat[slot.position].to(dtype)
            return self.op(*cast)
        finally:
            torch.set_autocast_enabled(device_type, True)


def _is_wide_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1  # torch promotes no 8-bit float


def _may_be_cast(slot: Slot, tensor: torch.Tensor | None, device_type: str) -> bool:
    """Whether autocast may cast an input, by torch's own rule, which leaves doubles alone."""
    if tensor is None:
        return False
    eligible = _is_wide_float(tensor.dtype) and tensor.dtype != torch.float64 and tensor.device.type == device_type
    return eligible and not slot.mutated


def _free_name(description: Description, digest: str | None) -> str:
    """An unused name for the operator. torch cannot safely replace one, so a second build gets other names."""
    wanted, namespace = description.registered_as, getattr(torch.ops, description.namespace)
    wanted += f"__{digest[:8]}" if digest else ""
    names = itertools.chain([wanted], (f"{wanted}__{count}" for count in itertools.count(2)))
    name = next(name for name in names if not hasattr(namespace, name))
    if name != wanted and not digest:
        qualified = f"torch.ops.{description.namespace}"
        warnings.warn(f"{qualified}.{wanted} is taken, so this one is {qualified}.{name}", RuntimeWarning, stacklevel=1)
    return name
