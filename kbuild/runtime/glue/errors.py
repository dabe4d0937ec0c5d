"""The error for each kind of bad call. The extension finds the problem, and these functions word it."""

from __future__ import annotations

import inspect
import re
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from .bridge import DTYPES, is_rocm, torch_device
from .tracers import ADVICE, blind_tracer

MAX_RANK = 6
MAX_BATCH_RANK = 63
MAX_AXIS_THREADS = 2**31 - 2**21
MAX_BLOCK_THREADS = 1024
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = (2**31 - 1, 65535, 65535)


class RangeError(OverflowError, TypeError):
    """An integer that does not fit. It is a TypeError too, as in bindings that pybind11 makes."""


# Arguments.


def _shown(value: object) -> str:
    if isinstance(value, tuple | list | dict):
        return f"a {type(value).__name__} of {len(value)}"
    return repr(value) if value is None or isinstance(value, float) else type(value).__name__


def bad_arguments(
    function: str, names: tuple[str, ...], keywords_only: int, positional: int, keywords: tuple[str, ...] | None
) -> NoReturn:
    given = [*names[:positional], *(keywords or ())]
    unexpected = [name for name in given if name not in names]
    repeated = [name for name in names if given.count(name) > 1]
    if keywords_only and positional:
        problem = "takes keyword arguments only, not positional ones"
    elif positional > len(names):
        problem = f"takes {len(names)} arguments, but got {positional}"
    elif unexpected:
        problem = f"got unexpected arguments {unexpected}"
    elif repeated:
        problem = f"got more than one value for {repeated}"
    else:
        problem = f"is missing required arguments {[name for name in names if name not in given]}"
    raise (ValueError if keywords_only else TypeError)(f"{function} {problem}; its parameters are {list(names)}")


def bad_scalar(function: str, path: str, value: Any, type_name: str, dtype: int) -> NoReturn:
    is_integer = dtype & 0xFF in (0, 1)
    if is_integer and hasattr(value, "__index__") and not isinstance(value, torch.Tensor):
        bits = dtype >> 8
        lowest = 0 if dtype & 1 else -(1 << bits - 1)
        raise RangeError(
            f"{function}: `{path}` is {value}, which does not fit {type_name} ({lowest} to {lowest + (1 << bits) - 1})"
        )
    expected = "an integer" if is_integer else "a number"
    raise TypeError(f"{function}: `{path}` must be {expected} that fits {type_name}, but got {_shown(value)}")


def bad_tensor_or_number(function: str, path: str, value: Any, type_name: str, dtype: int | None) -> NoReturn:
    if dtype and isinstance(value, int):
        bad_scalar(function, path, value, type_name, dtype)
    raise TypeError(f"{function}: `{path}` must be a tensor or a number that fits {type_name}, but got {_shown(value)}")


def bad_pointer(function: str, path: str, value: object, type_name: str, alignment: int) -> NoReturn:
    start = f"{function}: `{path}` is a {type_name}, so it takes an address"
    if isinstance(value, int):
        raise ValueError(f"{start} of 64 bits that is a multiple of {alignment}, but got {value:#x}")
    raise TypeError(f"{start}, such as t.data_ptr(), but got {_shown(value)}")


def bad_sequence(function: str, path: str, value: object, type_name: str, length: int) -> NoReturn:
    raise ValueError(
        f"{function}: `{path}` is a {type_name}, so it takes a tuple or list of {length}, but got {_shown(value)}"
    )


def bad_struct(function: str, path: str, value: object, type_name: str, fields: tuple[str, ...]) -> NoReturn:
    start = f"{function}: `{path}` is a {type_name} with the fields {list(fields)}"
    if not isinstance(value, tuple | list | dict):
        raise ValueError(f"{start}, so it takes that class, a dict or a tuple, but got {_shown(value)}")
    raise TypeError(f"{start}, but got {list(value) if isinstance(value, dict) else _shown(value)}")


def bad_pair(function: str, path: str, value: object, type_name: str, _: int) -> NoReturn:
    if isinstance(value, torch.fx.Proxy):
        check_tensor_type(function, path, value)
    raise ValueError(
        f"{function}: `{path}` is a {type_name}, so it takes a tensor, (tensor,) or (tensor, grad), "
        f"but got {_shown(value)}"
    )


def check_tensor_type(function: str, path: str, value: object) -> None:
    if not issubclass(type(value), torch.Tensor):  # `isinstance` believes a proxy
        advice = f"; for a tracer to see the call, {ADVICE}" if isinstance(value, torch.fx.Proxy) else ""
        raise TypeError(f"{function}: `{path}` must be a tensor, but got {_shown(value)}{advice}")
    hook = _overridden_hook(type(value))
    if hook:
        raise RuntimeError(
            f"{function}: `{path}` must be a plain tensor, but got a {type(value).__name__}, "
            f"whose {hook} a kernel would bypass: {ADVICE}"
        )


def _overridden_hook(subclass: type) -> str | None:
    for hook in ("__torch_dispatch__", "__torch_function__"):
        own, *harmless = (inspect.getattr_static(each, hook) for each in (subclass, torch.Tensor, torch.nn.Parameter))
        if own not in harmless:
            return hook
    return None


def bad_tensor(function: str, path: str | None, tensor: torch.Tensor, dtype: int, is_whole: int) -> NoReturn:
    if torch.func.debug_unwrap(tensor, recurse=False) is not tensor:
        problem = f"has no data of its own inside a torch.func transform: {ADVICE}"
    elif tensor.layout != torch.strided or tensor.is_nested:
        problem = f"must be a dense tensor, but is {'nested' if tensor.is_nested else tensor.layout}"
    elif tensor.is_cuda and is_rocm():
        problem = (
            f"is on an AMD GPU, which ROCm's torch calls {tensor.device}, and kernels run only on NVIDIA GPUs and on "
            "the CPU: call .cpu() on it"
        )
    elif tensor.device.type not in ("cpu", "cuda"):
        problem = f"must be on the CPU or a CUDA device, but is on {tensor.device}"
        if tensor.is_meta:
            problem += f": to work out shapes, {ADVICE}"
    elif tensor.dtype != DTYPES[dtype]:
        problem = f"must have dtype {DTYPES[dtype]}, but has {tensor.dtype}"
    elif is_whole and tensor.dim() > MAX_RANK:
        problem = f"has {tensor.dim()} dimensions, and the limit is {MAX_RANK}"
    elif tensor.is_neg():
        problem = "has its negative bit set, which a kernel cannot see: call .resolve_neg() on it"
    elif _is_misaligned(tensor):
        problem = f"must be aligned to {tensor.element_size()} bytes, but is at {tensor.data_ptr():#x}"
    else:
        problem = "has no data of its own, like a fake, zero or freed tensor"
    raise RuntimeError(f"{function}: {f'`{path}`' if path else 'a tensor that it allocates'} {problem}")


def _is_misaligned(tensor: torch.Tensor) -> bool:
    try:
        return tensor.data_ptr() % tensor.element_size() != 0
    except RuntimeError:  # it has no storage
        return False


def mixed_devices(function: str, path: str, tensor: torch.Tensor, first_path: str, first: torch.Tensor) -> NoReturn:
    raise RuntimeError(
        f"{function}: all tensors must be on one device, but `{path}` is on {tensor.device} "
        f"and `{first_path}` is on {first.device}"
    )


def bad_layout(
    function: str,
    path: str | None,
    kernel: str,
    parameter: str,
    rule: str,
    tensor: torch.Tensor,
    primal: torch.Tensor | None,
    lanes: int,
    subscripts: int,
) -> NoReturn:
    """Raises for a tensor that breaks a layout rule.

    `path` is the caller's name for what `kernel` knows as `parameter`; None if the call allocated it.
    """
    count = subscripts.bit_length() - 1
    plural = "" if count == 1 else "s"
    rank = count + 1 if lanes else count
    vector = f", then a last one of {lanes}" if lanes else ""
    expected = {
        "size": "its sizes must be below 2^32, since size() gives a uint",
        "stride": "its strides must be below 2^32 bytes, since stride() gives a uint",
        "gradient": f"it must have the shape of its tensor, {None if primal is None else tuple(primal.shape)}",
        "vector": f"its elements are vectors, so its last dimension must have size {lanes} and stride 1",
        "rank": f"it is used with {count} subscript{plural}, so it must have rank {rank} at most "
        f"({count} dimension{plural}, then any of size 1{vector})",
        "contiguous": "it is used through a pointer, so it must be contiguous: call .contiguous() on it",
        "overlap": "it is written to, so it must not overlap itself, as a broadcast tensor does",
    }[rule]
    subject = f"`{path or parameter}`"
    if path not in (None, parameter) or kernel != function:
        subject += f" ({kernel}'s `{parameter}`)"
    raise RuntimeError(
        f"{function}: {subject} has shape {tuple(tensor.shape)} and strides {tensor.stride()}, but {expected}"
    )


def bad_batch(function: str, given: Sequence[tuple[str, torch.Tensor | None, int]]) -> NoReturn:
    """Raises for a plain function's tensors, each of which comes with the rank that one position sees."""
    shapes = {}
    for path, tensor, rank in given:
        if tensor is None or rank < 0:
            continue
        if not rank <= tensor.dim() <= rank + MAX_BATCH_RANK:
            limit = f"at least {rank}" if tensor.dim() < rank else f"at most {rank + MAX_BATCH_RANK}"
            raise RuntimeError(f"{function}: `{path}` has shape {tuple(tensor.shape)}, but its rank must be {limit}")
        shapes[path] = tuple(tensor.shape[: tensor.dim() - rank])
    listed = ", ".join(f"{shape} of `{path}`" for path, shape in shapes.items())
    raise RuntimeError(f"{function}: these leading dimensions do not broadcast: {listed}")


def too_many_positions(function: str) -> NoReturn:
    raise RuntimeError(f"{function}: its leading dimensions broadcast to more than 2^63 positions")


def shared_write(function: str, path: str, tensor: torch.Tensor) -> NoReturn:
    raise RuntimeError(
        f"{function}: `{path}` has shape {tuple(tensor.shape)} and strides {tensor.stride()}, but it is written to, so "
        "each position needs a part of its own: it must not be broadcast"
    )


def partial_overlap(function: str, path: str, other: str) -> NoReturn:
    raise RuntimeError(
        f"{function}: `{path}` is written to, and other positions see some of its memory as `{other}`: clone that one"
    )


def bad_address(kernel: str, path: str, address: int, alignment: int) -> NoReturn:
    if not address:
        raise ValueError(f"{kernel}: `{path}` must be given, since the kernel takes a pointer to it")
    raise RuntimeError(f"{kernel}: `{path}` must be aligned to {alignment} bytes, but is at {address:#x}")


def unknown_stride(kernel: str, path: str, dimension: int) -> NoReturn:
    raise RuntimeError(
        f"{kernel}: `{path}` must be contiguous in dimension {dimension}, since the kernel is not told that stride"
    )


def too_far_for_accessor(kernel: str, path: str) -> NoReturn:
    raise RuntimeError(f"{kernel}: `{path}` is too large for a 32-bit accessor: use PackedTensorAccessor64")


def too_large_for_constant(kernel: str, path: str, size: int, room: int) -> NoReturn:
    raise RuntimeError(f"{kernel}: `{path}` has {size} bytes, but its `__constant__` variable holds {room}")


def inference_write(function: str, path: str) -> NoReturn:
    """Raises for a write to an inference tensor, in torch's own words."""
    raise RuntimeError(
        f"{function} writes to `{path}`. Inplace update to inference tensor outside InferenceMode is not allowed: "
        "clone it first"
    )


# Launches.


def check_untraced(function: str) -> None:
    tracer = blind_tracer()
    if tracer:
        raise RuntimeError(f"{function} is not an operator, so {tracer} cannot see it: {ADVICE}")


def no_derivative(kernel: str, mode: str, /, *arguments: object, **named: object) -> NoReturn:
    raise ValueError(f"{kernel} has no {mode}-mode derivative")


def bad_extent(kernel: str, name: str, value: object) -> NoReturn:
    raise ValueError(f"{kernel}: {name} must be a tuple of 3 integers, none negative, but got {value!r}")


def bad_launch(kernel: str, grid: tuple[int, int, int], block: tuple[int, int, int], slides: int) -> NoReturn:
    threads = block[0] * block[1] * block[2]
    if min(grid) < 0 or min(block) < 1:
        problem = f"a grid of {grid} blocks of {block} threads has a negative size or an empty block"
    elif threads > MAX_BLOCK_THREADS:
        problem = f"a block of {block} has {threads} threads, and the limit is {MAX_BLOCK_THREADS}"
    elif block[2] > MAX_BLOCK[2]:
        problem = f"a block of {block} is past the limit of {MAX_BLOCK}"
    elif slides and grid[0] <= MAX_GRID[0]:
        problem = f"a grid of {grid} is past the limit of {MAX_AXIS_THREADS:,} threads in y and in z, or 2^62 blocks"
    else:
        problem = f"a grid of {grid} is past the limit of {MAX_GRID}"
    raise RuntimeError(f"{kernel} cannot be launched: {problem}")


def cannot_run(kernel: str, device: int, reason: str) -> NoReturn:
    raise RuntimeError(f"{kernel} cannot run on {torch_device(device)}: {reason}")


def not_deterministic(kernel: str, reason: str) -> None:
    """Raises or warns for a nondeterministic kernel. The message starts as torch's does, which users filter by."""
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    message = (
        f"{kernel} does not have a deterministic implementation on CUDA, but you set "
        f"'torch.use_deterministic_algorithms(True{', warn_only=True' if warn_only else ''})': {reason}"
    )
    if not warn_only:
        raise RuntimeError(message)
    warnings.warn(message, stacklevel=2)


def unmet(function: str, message: str, numbers: tuple[Any, ...]) -> NoReturn:
    remaining = iter(numbers)

    def fill(found: re.Match[str]) -> str:
        if found[0] == "{shape}":
            rank, *sizes = (next(remaining) for _ in range(1 + MAX_RANK))
            return str(tuple(sizes[:rank]))
        return str(next(remaining)) if found[0] == "{}" else found[0][0]

    raise RuntimeError(f"{function}: " + re.sub(r"\{\{|\}\}|\{\}|\{shape\}", fill, message))
