"""Tests for a project's operators: `check(ops.gelu, reference, x)`."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

__all__ = ["check"]

_GRADIENT_TOLERANCE = 1e-4  # gradients are float32 sums in no fixed order, whatever the tensor's dtype


def check(
    function: Callable[..., Any],
    reference: Callable[..., Any],
    /,
    *arguments: Any,
    devices: Sequence[str | torch.device] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    gradients: bool = True,
    opcheck: bool = True,
) -> None:
    """Raises AssertionError unless an entry point agrees with `reference`, which takes the same arguments.

    On each device that it was built for and that is present, this compares the results and whatever is changed in
    place, then the reverse and forward derivatives for each DiffTensorView input, and runs `torch.library.opcheck`.
    Each call gets its own copies of the tensors. Tolerances are those of `torch.testing.assert_close` unless given.
    """
    if not hasattr(function, "_operator"):
        raise TypeError(f"check takes an entry point of a manifest, such as ops.gelu, but got {function!r}")
    inspect.signature(function).bind(*arguments)
    operator = function._operator
    chosen = operator.device_types() if devices is None else devices
    if not chosen:
        raise AssertionError(f"{operator.name} was checked on no device: none that it was built for is present")
    with warnings.catch_warnings():
        # torch's forward mode and compiler use what torch itself has deprecated.
        warnings.filterwarnings("ignore", r"`torch\.jit\.script\w*` is (deprecated|not supported)")
        for device in chosen:
            trial = _Trial(function, reference, arguments, torch.device(device), rtol, atol)
            trial.compare_values()
            if gradients and trial.sources:
                trial.compare_gradients()
                if trial.has_forward_mode():
                    trial.compare_tangents()
            if opcheck:
                trial.run_opcheck(gradients)


class _Trial:
    def __init__(
        self,
        function: Any,
        reference: Callable[..., Any],
        arguments: tuple[Any, ...],
        device: torch.device,
        rtol: float | None,
        atol: float | None,
    ) -> None:
        self.function, self.reference, self.device, self.rtol, self.atol = function, reference, device, rtol, atol
        self.operator = operator = function._operator
        leaves, self.structure = pytree.tree_flatten(arguments)
        # Distinct objects, even where one tensor is given twice.
        self.leaves = [leaf.detach() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        flat = function.arguments(*pytree.tree_unflatten(self.leaves, self.structure))
        places = {id(leaf): place for place, leaf in enumerate(self.leaves)}
        self.inputs = {places[id(flat[slot.position])]: slot for slot in operator.inputs}
        self.sources = [place for place, slot in self.inputs.items() if slot.differentiable and not slot.no_gradient]
        self.results = [slot for slot in operator.outputs if slot.differentiable]
        self.generator = torch.Generator().manual_seed(0)

    def copies(self, requiring_grad: Sequence[int] = ()) -> list[Any]:
        leaves = [_copy(leaf, self.device) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        for place in requiring_grad:
            leaves[place].requires_grad_()
        return leaves

    def call(self, function: Callable[..., Any], leaves: list[Any]) -> list[torch.Tensor]:
        result = function(*pytree.tree_unflatten(leaves, self.structure))
        outputs = list(result) if isinstance(result, tuple | list) else [] if result is None else [result]
        if len(outputs) != len(self.operator.outputs):
            raise AssertionError(
                f"{self.operator.name} has {len(self.operator.outputs)} outputs, but the reference gave {len(outputs)}"
            )
        return outputs

    def random_like(self, model: torch.Tensor) -> torch.Tensor:
        return torch.randn(model.shape, generator=self.generator, device="cpu").to(self.device, model.dtype)

    def compare(self, subject: str, actual: torch.Tensor, expected: torch.Tensor, least: float = 0) -> None:
        rtol, atol = torch.testing._comparison.default_tolerances(actual)
        rtol = max(rtol, least) if self.rtol is None else self.rtol
        atol = max(atol, least) if self.atol is None else self.atol
        try:
            torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
        except AssertionError as problem:
            raise AssertionError(f"{self.operator.name} on {self.device}, {subject}: {problem}") from None

    def compare_values(self) -> None:
        ours, theirs = self.copies(), self.copies()
        with torch.no_grad():
            actual, expected = self.call(self.function, ours), self.call(self.reference, theirs)
        for slot in self.operator.outputs:
            self.compare(f"output `{slot.name}`", actual[slot.position], expected[slot.position])
        for place, slot in self.inputs.items():
            self.compare(f"`{slot.name}` after the call", ours[place], theirs[place])

    def compare_gradients(self) -> None:
        ours, theirs = self.copies(self.sources), self.copies(self.sources)
        with torch.enable_grad():
            actual, expected = self.call(self.function, ours), self.call(self.reference, theirs)
        seeds = {slot.position: self.random_like(actual[slot.position]) for slot in self.results}
        for outputs in (actual, expected):
            live = [position for position in seeds if outputs[position].requires_grad]
            torch.autograd.backward([outputs[position] for position in live], [seeds[position] for position in live])
        for place in self.sources:
            gradients = [_or_zeros(leaves[place].grad, leaves[place]) for leaves in (ours, theirs)]
            self.compare(f"gradient of `{self.inputs[place].name}`", gradients[0], gradients[1], _GRADIENT_TOLERANCE)

    def has_forward_mode(self) -> bool:
        """A kernel whose backward derivative is written by hand often has none."""
        kernel = self.operator.autograd.forward_kernels[0]
        is_built = kernel is not None and self.operator.extension.runs_on(kernel)[self.device.type]
        return is_built and not any(self.inputs[place].no_tangent for place in self.sources)

    def compare_tangents(self) -> None:
        """The reference's come from reverse mode twice, for which torch has more formulas than for forward mode."""
        ours, theirs = self.copies(), self.copies()
        tangents = tuple(self.random_like(ours[place]) for place in self.sources)

        def of_sources(*sources: torch.Tensor) -> tuple[torch.Tensor, ...]:
            replaced = dict(zip(self.sources, sources, strict=True))
            outputs = self.call(self.reference, [replaced.get(place, leaf) for place, leaf in enumerate(theirs)])
            return tuple(outputs[slot.position] for slot in self.results)

        primals = tuple(theirs[place] for place in self.sources)
        _, expected = torch.autograd.functional.jvp(of_sources, primals, tangents)  # type: ignore[no-untyped-call]
        with forward_ad.dual_level():
            for place, tangent in zip(self.sources, tangents, strict=True):
                ours[place] = forward_ad.make_dual(ours[place], tangent)  # type: ignore[no-untyped-call]
            outputs = self.call(self.function, ours)
            for slot, wanted in zip(self.results, expected, strict=True):
                dual = forward_ad.unpack_dual(outputs[slot.position])  # type: ignore[no-untyped-call]
                tangent = _or_zeros(dual.tangent, wanted)
                self.compare(f"tangent of `{slot.name}`", tangent, wanted, _GRADIENT_TOLERANCE)

    def run_opcheck(self, gradients: bool) -> None:
        leaves = self.copies(self.sources if gradients else ())
        flat = self.function.arguments(*pytree.tree_unflatten(leaves, self.structure))
        dtypes = [leaf.dtype for leaf in leaves if isinstance(leaf, torch.Tensor)]
        rtol, atol = torch.testing._comparison.default_tolerances(*dtypes, torch.float32)
        rtol, atol = max(rtol, self.rtol or _GRADIENT_TOLERANCE), max(atol, self.atol or _GRADIENT_TOLERANCE)
        outcomes = torch.library.opcheck(self.function.op, flat, raise_exception=False, rtol=rtol, atol=atol)
        for test, outcome in outcomes.items():
            if isinstance(outcome, Exception):
                raise AssertionError(f"{self.operator.name} on {self.device}, opcheck's {test}: {outcome}") from outcome


def _copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """With the same strides, which `to` keeps only where there are no gaps."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = tensor.as_strided([extent if tensor.numel() else 0], [1]).to(device, copy=True)
    return memory.as_strided(tensor.shape, tensor.stride()).detach()


def _or_zeros(derivative: torch.Tensor | None, model: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(model) if derivative is None else derivative
