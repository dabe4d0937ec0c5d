"""Converts between a call's arguments, which may nest, and an operator's: tensors, numbers and lists of numbers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, Literal, NamedTuple

import torch

from .errors import bad_sequence, bad_struct, bad_tensor_or_number, check_tensor_type
from .torch_internals import is_jit_tracing


class Layout(NamedTuple):
    """The structure of a parameter, or of a member of one."""

    name: str
    type_name: str
    form: Literal["tensor", "scalar", "tensor_or_number", "record", "sequence", "optional"]
    members: tuple[Layout, ...] = ()  # a sequence has one, for all of them
    length: int = 0  # of a sequence; of an optional, how many arguments it is
    listed: int = 0  # if it passes as one list, of how many numbers

    @property
    def nests(self) -> bool:
        """Whether its value differs from its argument."""
        return self.members[0].nests if self.form == "optional" else self.form in ("record", "sequence")


def flatten(function: str, layouts: Sequence[Layout], values: Sequence[Any]) -> list[Any]:
    """The operator's arguments for a call's values. torch.compile traces this."""
    flat: list[Any] = []
    for layout, value in zip(layouts, values, strict=True):
        _flatten(function, layout.name, layout, value, flat)
    return flat


def _flatten(function: str, path: str, layout: Layout, value: Any, flat: list[Any]) -> None:
    if layout.form == "tensor":
        if not isinstance(value, (torch.Tensor, torch.fx.Proxy)):
            check_tensor_type(function, path, value)
        flat.append(value)
    elif layout.form == "tensor_or_number":
        if not isinstance(value, (torch.Tensor, torch.fx.Proxy, int, float, torch.SymInt, torch.SymFloat)):
            value = _as_number(function, path, layout, value)
        flat.append(value)
    elif layout.form == "optional":
        if value is None:
            flat += [None] * layout.length
        else:
            _flatten(function, path, layout.members[0], value, flat)
    elif layout.form == "scalar":
        if isinstance(value, torch.Tensor) and not is_jit_tracing():  # where sizes are tensors
            raise TypeError(f"{function}: `{path}` must be a number that fits {layout.type_name}, but got Tensor")
        flat.append(value)
    else:
        if layout.listed:
            flat.append([])
        destination = flat[-1] if layout.listed else flat
        for suffix, member, part in _members(function, path, layout, value):
            _flatten(function, path + suffix, member, part, destination)


def _as_number(function: str, path: str, layout: Layout, value: Any) -> Any:
    if not (hasattr(value, "__index__") or hasattr(value, "__float__")):  # NumPy's numbers have these.
        bad_tensor_or_number(function, path, value, layout.type_name, None)
    return value.__index__() if hasattr(value, "__index__") else float(value)


def _members(function: str, path: str, layout: Layout, value: Any) -> list[tuple[str, Layout, Any]]:
    if layout.form == "sequence":
        if not isinstance(value, (tuple, list)) or len(value) != layout.length:
            bad_sequence(function, path, value, layout.type_name, layout.length)
        return [(f"[{index}]", layout.members[0], part) for index, part in enumerate(value)]
    names = tuple([member.name for member in layout.members])
    if isinstance(value, dict) and set(value) == set(names):
        value = [value[name] for name in names]
    if not isinstance(value, (tuple, list)) or len(value) != len(names):
        bad_struct(function, path, value, layout.type_name, names)
    return [(f".{member.name}", member, part) for member, part in zip(layout.members, value, strict=True)]


def nest(function: str, layouts: Sequence[Layout], flat: Sequence[Any]) -> list[Any]:
    remaining = iter(flat)
    return [_nest(function, layout.name, layout, remaining) for layout in layouts]


def _nest(function: str, path: str, layout: Layout, remaining: Iterator[Any]) -> Any:
    if layout.form == "optional":
        own = list(islice(remaining, layout.length))
        return None if all(each is None for each in own) else _nest(function, path, layout.members[0], iter(own))
    if layout.form not in ("record", "sequence"):
        return next(remaining)
    if layout.listed:
        numbers = next(remaining)
        if len(numbers) != layout.listed:
            bad_sequence(function, path, numbers, layout.type_name, layout.listed)
        remaining = iter(numbers)
    if layout.form == "sequence":
        return [_nest(function, f"{path}[{index}]", layout.members[0], remaining) for index in range(layout.length)]
    return [_nest(function, f"{path}.{member.name}", member, remaining) for member in layout.members]
