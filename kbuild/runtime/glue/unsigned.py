"""Unsigned 64-bit arguments, which pass through torch's dispatcher as the signed integers with the same bits.

A schema's Scalar takes the unsigned number too, but lists and some tracers do not.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from .errors import bad_scalar

_UINT64 = 0x4001  # kb::host::DType


class Unsigned(NamedTuple):
    """Where an unsigned 64-bit number is among an operator's arguments."""

    path: str
    position: int
    index_in_list: int | None = None


def to_signed(function: str, places: Sequence[Unsigned], flat: Sequence[Any]) -> list[Any]:
    """The arguments, with each unsigned number as the signed one of the same bits. torch.compile traces this."""

    def convert(path: str, value: Any) -> Any:
        if not isinstance(value, (int, torch.SymInt)):
            if isinstance(value, (torch.fx.Proxy, torch.Tensor)) or not hasattr(value, "__index__"):
                return value  # a tracer's stand-in, or something that the call will reject
            value = operator.index(value)
        if _is_known(value < 0) or _is_known(value >= 2**64):
            bad_scalar(function, path, value, "uint64_t", _UINT64)
        return value - 2**64 if _is_known(value >= 2**63) else value

    return _converted(places, flat, convert)


def from_signed(places: Sequence[Unsigned], flat: Sequence[Any]) -> list[Any]:
    return _converted(places, flat, _as_unsigned)


def _as_unsigned(path: str, value: Any) -> Any:
    is_number = value is not None and not isinstance(value, torch.Tensor)
    return value + 2**64 if is_number and _is_known(value < 0) else value


def _converted(places: Sequence[Unsigned], flat: Sequence[Any], convert: Callable[[str, Any], Any]) -> list[Any]:
    converted = list(flat)
    for path, position, index in places:
        if index is None:
            converted[position] = convert(path, converted[position])
        elif index < len(converted[position] or ()):  # a wrong length is rejected later
            converted[position] = list(converted[position])
            converted[position][index] = convert(path, converted[position][index])
    return converted


def _is_known(condition: Any) -> bool:
    """Whether a condition surely holds. A traced number from a tensor has no value, but is within int64."""
    if is_dynamo_compiling() or isinstance(condition, torch.SymBool):
        from torch.fx.experimental.symbolic_shapes import guard_or_false

        return guard_or_false(condition)
    return bool(condition)
