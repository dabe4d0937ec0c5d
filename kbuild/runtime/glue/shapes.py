"""What generated shape functions call. Each of these keeps a symbolic size symbolic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from . import torch_internals

truncate, to_float, negation = torch.sym_int, torch.sym_float, torch.sym_not
require = torch_internals.check


def smallest(*numbers: Any) -> Any:
    return reduce(torch.sym_min, numbers)


def largest(*numbers: Any) -> Any:
    return reduce(torch.sym_max, numbers)


def ceildiv(dividend: Any, divisor: Any) -> Any:
    return (dividend + divisor - 1) // divisor if divisor > 0 else -(-dividend // divisor)


def rounded(number: Any, dtype: str) -> Any:
    """A number, rounded to the precision of a narrow floating type."""
    number = float(number)
    if not math.isfinite(number):
        return number
    fraction, exponent = math.frexp(number)
    steps = 2 / torch.finfo(getattr(torch, dtype)).eps
    return math.ldexp(round(fraction * steps) / steps, exponent)


def same_shape(left: Sequence[Any], right: Sequence[Any]) -> Any:
    if len(left) != len(right):
        return False
    same: Any = True
    for one, other in zip(left, right, strict=True):
        same = same & (one == other)
    return same


def next_power_of_2(number: Any) -> Any:
    """A symbolic number is guarded to lie between two powers, and so is compiled again only past one."""
    power = 1
    while power < number:
        power *= 2
    return power


def is_empty(tensor: torch.Tensor | None) -> Any:
    return tensor is None or tensor.numel() == 0


def or_zeros(value: Any, is_tensor: bool) -> Any:
    """An optional's value."""
    if value is not None:
        return value
    return torch.empty(0, device="meta") if is_tensor else 0


def is_deferred(value: Any) -> bool:
    """Whether it holds a float whose value only the real call will have."""
    if isinstance(value, (list, tuple)):
        return any(map(is_deferred, value))
    return isinstance(value, float) and math.isnan(value)


def output(sizes: Sequence[Any], dtype: str, device: torch.device | str) -> torch.Tensor:
    return torch.empty(sizes, dtype=getattr(torch, dtype), device=device)
