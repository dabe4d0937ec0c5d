"""Converts between a call's arguments, which may nest, and an operator's: tensors, numbers and lists of numbers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch

from .errors import bad_sequence, bad_struct, check_tensor_type
from .torch_internals import is_jit_tracing


class Layout(NamedTuple):
    """The structure of a parameter, or of a member of one."""

    name: str
    type_name: str
    form: Literal["tensor", "number", "struct", "sequence"]
    members: tuple[Layout, ...] = ()  # a sequence has one, for all of them
    length: int = 0  # of a sequence
    listed: int = 0  # if it passes as one list, of how many numbers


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
    elif layout.form == "number":
        if isinstance(value, torch.Tensor) and not is_jit_tracing():  # where sizes are tensors
            raise TypeError(f"{function}: `{path}` must be a number that fits {layout.type_name}, but got Tensor")
        flat.append(value)
    else:
        if layout.listed:
            flat.append([])
        destination = flat[-1] if layout.listed else flat
        for suffix, member, part in _members(function, path, layout, value):
            _flatten(function, path + suffix, member, part, destination)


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
    if layout.form in ("tensor", "number"):
        return next(remaining)
    if layout.listed:
        numbers = next(remaining)
        if len(numbers) != layout.listed:
            bad_sequence(function, path, numbers, layout.type_name, layout.listed)
        remaining = iter(numbers)
    if layout.form == "sequence":
        return [_nest(function, f"{path}[{index}]", layout.members[0], remaining) for index in range(layout.length)]
    return [_nest(function, f"{path}.{member.name}", member, remaining) for member in layout.members]
