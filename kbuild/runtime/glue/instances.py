"""An entry point's code for each of its dtypes, and the conversion of arguments on the way to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from . import arguments, unsigned
from .descriptions import Description


class Instances:
    """What an operator and its derivatives share. `entry_points` has the extension's function for each instance."""

    def __init__(self, description: Description, extension: Any, entry_points: list[Any]) -> None:
        self.description, self.extension, self.entry_points = description, extension, entry_points
        self.name, self.parameters = description.name, description.parameters
        self.inputs, self.outputs = description.inputs, description.outputs
        self.unsigned = [instance.unsigned for instance in description.instances]
        self.always_unsigned = min(self.unsigned, key=len)
        self.has_unsigned = any(self.unsigned)
        # Whether the operator's arguments differ from the function's.
        self.nests = self.has_unsigned or any(layout.form in ("struct", "sequence") for layout in self.parameters)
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

    def _unsigned_in(self, flat: Sequence[Any]) -> Sequence[unsigned.Unsigned]:
        """Where the unsigned 64-bit arguments are, which for a generic kernel depends on the tensors' dtypes.

        Autocast may not have made those fit an instance yet.
        """
        if len(self.dtypes) > 1:
            given = [flat[slot.position].dtype for slot in self.inputs]
            for places, dtypes in zip(self.unsigned, self.dtypes, strict=True):
                if all(one is other for one, other in zip(given, dtypes, strict=True)):
                    return places
        return self.always_unsigned

    def choose(self, flat: Sequence[Any]) -> int:
        """The instance whose dtypes the arguments have."""
        given = [flat[slot.position].dtype for slot in self.inputs]
        if given in self.dtypes:
            return self.dtypes.index(given)
        remaining = self.dtypes
        for index, slot in enumerate(self.inputs):
            allowed = dict.fromkeys(str(dtypes[index]) for dtypes in remaining)
            remaining = [dtypes for dtypes in remaining if dtypes[index] == given[index]]
            if not remaining:
                raise RuntimeError(
                    f"{self.name}: `{slot.name}` must have dtype {' or '.join(allowed)}, but has {given[index]}"
                )
        raise AssertionError("an instance fits after all")

    def empty_outputs(self, flat: Sequence[Any], device: str) -> list[torch.Tensor]:
        try:
            return self.description.instances[self.choose(flat)].outputs(device, *self.nest(flat))
        except (IndexError, ZeroDivisionError) as problem:
            reason = "an index out of range" if isinstance(problem, IndexError) else "division by zero"
            raise RuntimeError(f"{self.name}: {reason} in an expression of its manifest") from None

    def result(self, outputs: Sequence[torch.Tensor]) -> Any:
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None
