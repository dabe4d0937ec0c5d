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


def absent(model: Any, model_dtypes: Sequence[str], dtypes: Sequence[str]) -> Any:
    """The empty tensor that stands for None, on the model's device. The lists have a dtype for each instance."""
    if not isinstance(model, torch.Tensor):
        return None  # the call will say what is wrong
    fitting = [own for its, own in zip(model_dtypes, dtypes, strict=True) if getattr(torch, its) == model.dtype]
    return torch.empty(0, dtype=getattr(torch, [*fitting, *dtypes][0]), device=model.device)


def output(sizes: Sequence[Any], dtype: str, device: torch.device | str) -> torch.Tensor:
    return torch.empty(sizes, dtype=getattr(torch, dtype), device=device)
