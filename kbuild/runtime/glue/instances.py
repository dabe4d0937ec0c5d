"""An entry point's code for each of its dtypes, and the conversion of arguments on the way to it.

A call's values become `flat` ones, in which no struct is left. Those become the operator's arguments, which have the
tensors in the same positions, but may keep numbers in further ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from . import arguments, batches, unsigned
from .descriptions import Description


def each_output(result: Any) -> tuple[Any, ...]:
    if result is None:
        return ()
    return result if isinstance(result, tuple) else (result,)


class Instances:
    """What an operator and its derivatives share. `entry_points` has the extension's function for each instance."""

    def __init__(self, description: Description, extension: Any, entry_points: list[Any]) -> None:
        self.description, self.extension, self.entry_points = description, extension, entry_points
        self.name, self.parameters = description.name, description.parameters
        self.inputs, self.outputs = description.inputs, description.outputs
        self.flat_count = len(description.arguments) - len(description.numbers) - bool(description.floats)
        self.unsigned = [instance.unsigned for instance in description.instances]
        self.always_unsigned = min(self.unsigned, key=len)
        self.has_unsigned = any(self.unsigned)
        # Whether the flat values differ from the function's.
        self.nests = self.has_unsigned or any(layout.nests for layout in self.parameters)
        self.dtypes = [
            [getattr(torch, slot.dtypes[instance]) for slot in self.inputs] for instance in range(len(entry_points))
        ]

    def flatten(self, *values: Any) -> tuple[Any, ...]:
        flat = arguments.flatten(self.name, self.parameters, values)
        return tuple(unsigned.to_signed(self.name, self._unsigned_in(flat), flat) if self.has_unsigned else flat)

    def nest(self, flat: Sequence[Any]) -> Sequence[Any]:
        if not self.nests:
            return flat
        if self.has_unsigned:
            flat = unsigned.from_signed(self._unsigned_in(flat), flat)
        return arguments.nest(self.name, self.parameters, flat)

    def to_operator(self, flat: Sequence[Any]) -> list[Any]:
        """All of the operator's arguments. torch.compile traces this."""
        given, further = list(flat), []
        deferred: list[torch.Tensor] = []
        if is_dynamo_compiling():
            self._change_floats(given, lambda number: _deferred(number, deferred))
        for position in self.description.numbers:
            is_number = not isinstance(given[position], (torch.Tensor, torch.fx.Proxy))
            further.append(given[position] if is_number else None)
            given[position] = None if is_number else given[position]
        return [*given, *further, *([deferred or None] if self.description.floats else [])]

    def from_operator(self, given: Sequence[Any], reads_floats: bool = False) -> Sequence[Any]:
        """The flat values. A deferred float stays NaN, unless its tensor is real and may be read."""
        if len(given) == self.flat_count:
            return given
        flat, further = list(given[: self.flat_count]), given[self.flat_count :]
        for position, number in zip(self.description.numbers, further, strict=False):
            flat[position] = number if flat[position] is None else flat[position]
        if reads_floats and self.description.floats and further[-1]:
            on_cuda = any(each is not None and each.is_cuda for each in self.tensors(flat))
            if on_cuda and torch.cuda.is_current_stream_capturing():
                raise RuntimeError(f"{self.name}: a CUDA graph would freeze a float that changes: pass it in a tensor")
            deferred = iter(further[-1])
            self._change_floats(flat, lambda number: next(deferred).item() if math.isnan(number) else number)
        return flat

    def _change_floats(self, flat: list[Any], change: Callable[[float], float]) -> None:
        for position in self.description.floats:
            if isinstance(flat[position], list):
                flat[position] = [change(each) if isinstance(each, float) else each for each in flat[position]]
            elif isinstance(flat[position], float):
                flat[position] = change(flat[position])

    def tensors(self, flat: Sequence[Any]) -> list[torch.Tensor | None]:
        """Each input, or None where it is absent or a number."""
        return [flat[slot.position] if isinstance(flat[slot.position], torch.Tensor) else None for slot in self.inputs]

    def _unsigned_in(self, flat: Sequence[Any]) -> Sequence[unsigned.Unsigned]:
        """Where the unsigned 64-bit arguments are, which for a generic kernel depends on the tensors' dtypes.

        Autocast may not have made those fit an instance yet.
        """
        if len(self.dtypes) > 1:
            given = self.tensors(flat)
            for places, dtypes in zip(self.unsigned, self.dtypes, strict=True):
                if all(one is None or one.dtype is other for one, other in zip(given, dtypes, strict=True)):
                    return places
        return self.always_unsigned

    def choose(self, flat: Sequence[Any]) -> int:
        """The first instance whose dtypes the tensors have."""
        remaining: Sequence[int] = range(len(self.dtypes))
        for index, tensor in enumerate(self.tensors(flat)):
            fitting = [each for each in remaining if tensor is None or self.dtypes[each][index] is tensor.dtype]
            if tensor is not None and not fitting:
                allowed = " or ".join(dict.fromkeys(str(self.dtypes[each][index]) for each in remaining))
                raise RuntimeError(
                    f"{self.name}: `{self.inputs[index].name}` must have dtype {allowed}, but has {tensor.dtype}"
                )
            remaining = fitting
        return remaining[0]

    def expression_values(self, flat: Sequence[Any], device: str) -> list[Any]:
        """The outputs, as one position sees them if it is a plain function; then any bound parameters."""
        instance = self.description.instances[self.choose(flat)]
        try:
            return instance.outputs(device, *self.nest(batches.slices_of(self.inputs, flat)))
        except (IndexError, ZeroDivisionError) as problem:
            reason = "an index out of range" if isinstance(problem, IndexError) else "division by zero"
            raise RuntimeError(f"{self.name}: {reason} in an expression of its manifest") from None

    def empty_outputs(self, flat: Sequence[Any], device: str) -> list[torch.Tensor]:
        if not self.description.is_plain:
            return self.expression_values(flat, device)[: len(self.outputs)]
        batch = batches.batch_of(self.name, self.inputs, flat)
        return [
            each if slot.slice_rank is None else batch.empty(each.shape, each.dtype, device)
            for slot, each in zip(self.outputs, self.expression_values(flat, device), strict=False)
        ]

    def result(self, outputs: Sequence[torch.Tensor]) -> Any:
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None


def _deferred(number: float, tensors: list[torch.Tensor]) -> float:
    """Hides a float that varies in a tensor, since torch.compile would compile an operator again for each value."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    if has_static_value(number) and not math.isnan(number):
        return number
    tensors.append(torch.ones((), dtype=torch.float64, device="cpu") * number)
    return math.nan
