"""What the extension asks of torch."""

from __future__ import annotations

import ctypes
import math
from functools import cache
from typing import Any, NamedTuple, NoReturn

import torch

from . import torch_internals

CPU = -1  # other devices are CUDA's ordinals


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def stable_entry_points() -> tuple[Any, ...]:
    return (
        torch.Tensor.__dlpack_c_exchange_api__,
        address_of(torch_internals.libtorch().torch_parallel_for),
        _bump_version,
        _hidden_fields,
        torch_internals.native_functions(),
    )


def _bump_version(tensor: torch.Tensor) -> bool:
    """Increments a tensor's version, and returns whether it has one."""
    torch.autograd.graph.increment_version(tensor)
    return not tensor.is_inference()


def _hidden_fields(tensor: torch.Tensor) -> tuple[Any, ...]:
    """The fields of a tensor that DLPack leaves out."""
    return tensor.is_neg(), tensor.requires_grad, tensor.storage_offset()


def is_rocm() -> bool:
    """Whether torch is built for ROCm, where AMD's GPUs are called `cuda`."""
    return bool(getattr(torch.version, "hip", None))


def has_cuda() -> bool:
    return not is_rocm() and torch.cuda.is_available()


def raw_stream_getter() -> object:
    """The function that returns a device's current stream, or None if this torch's `cuda` is not CUDA."""
    return None if is_rocm() else torch_internals.raw_stream


def added_keys() -> tuple[int, int, str, int]:
    return torch_internals.added_keys()


def thread_count() -> int:
    return torch.get_num_threads()


def eager_tests() -> tuple[Any, ...]:
    """The tests of whether a call may skip the dispatcher. Autocast needs none, as it spares tensors that fit."""
    interceptors = torch_internals.has_function_mode, torch_internals.is_profiling
    with_keys = torch_internals.has_dispatch_mode, torch_internals.has_transform, torch_internals.is_jit_tracing
    settings = torch.is_grad_enabled, torch.is_inference_mode_enabled, torch_internals.is_jit_tracing
    return interceptors, with_keys, *settings, torch_internals.is_deterministic, *torch_internals.dual_level


# By `kb::host::DType`.
DTYPES: dict[int, torch.dtype] = {
    bits << 8 | code: dtype
    for code, kind in ((0, "int"), (1, "uint"), (2, "float"), (4, "bfloat"))
    for bits in (8, 16, 32, 64)
    if (dtype := getattr(torch, f"{kind}{bits}", None))
} | {0x0806: torch.bool, 0x080A: torch.float8_e4m3fn, 0x080C: torch.float8_e5m2}


def allocators() -> tuple[Any, ...]:
    """torch's quick allocators, and what they need. `allocate` serves in place of one that is None."""
    return torch_internals.empty_on_cpu, torch_internals.empty_on_cuda, torch_internals.current_device, DTYPES


@cache
def torch_device(ordinal: int) -> torch.device:
    return torch.device("cpu") if ordinal == CPU else torch.device("cuda", ordinal)


def default_device(has_cuda_code: int) -> int:
    return torch.cuda.current_device() if has_cuda_code and has_cuda() else CPU


def allocate(function: str, shape: tuple[int, ...], strides: tuple[int, ...], dtype: int, device: int) -> torch.Tensor:
    try:
        options: dict[str, Any] = {"dtype": DTYPES[dtype], "device": torch_device(device)}
        # A trace follows sizes but not strides, and torch words a shape that is too large better without them.
        is_contiguous = list(strides) == sorted(strides, reverse=True) or math.prod(shape) >= 2**63
        tensor = torch.empty(shape, **options) if is_contiguous else torch.empty_strided(shape, strides, **options)
        # A `torch.func` transform wraps each new tensor, and a wrapper has no data.
        return torch.func.debug_unwrap(tensor)
    except RuntimeError as problem:
        raise type(problem)(f"{function}: cannot allocate a tensor of shape {shape}: {problem}") from None


def zero(tensor: torch.Tensor) -> None:
    """Zeroes a tensor, out of sight of `torch.func`, which forbids changing one that it did not see allocated."""
    if torch_internals.without_transforms:
        with torch_internals.without_transforms():
            tensor.zero_()
    else:
        tensor.untyped_storage().fill_(0)  # type: ignore[attr-defined]


class _Widened(NamedTuple):
    narrow: torch.Tensor
    wide: torch.Tensor
    only_read: bool


def widen(made: list[_Widened], gradient: torch.Tensor, only_read: bool) -> torch.Tensor:
    """A float64 copy with the same strides. Copies share memory where the gradients do."""
    storage = gradient.untyped_storage()
    shared = (each.wide for each in made if each.narrow.untyped_storage().data_ptr() == storage.data_ptr())
    memory = next(shared, None)
    if memory is None:
        memory = torch.empty(storage.nbytes() // gradient.element_size(), dtype=torch.float64, device=gradient.device)
    # torch copies into no tensor that is broadcast.
    once = [
        min(size, 1) if stride == 0 else size for size, stride in zip(gradient.shape, gradient.stride(), strict=True)
    ]
    place = gradient.stride(), gradient.storage_offset()
    narrow, wide = (each.data.as_strided(once, *place) for each in (gradient, memory))
    made.append(_Widened(narrow, wide.copy_(narrow), only_read))
    return memory.as_strided(gradient.shape, *place)


def write_back(made: list[_Widened]) -> None:
    for narrow, wide, only_read in made:
        if not only_read:
            narrow.copy_(wide)


class _Overwritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, kernel: str, path: str) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        ctx.overwritten_by = kernel, path
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> NoReturn:
        kernel, path = ctx.overwritten_by
        raise RuntimeError(
            f"{kernel} wrote to `{path}` after autograd had recorded how it was computed, so its gradient would be "
            "wrong: call an entry point, or give the kernel a detached tensor if that is meant"
        )


def cut_history(kernel: str, path: str, tensor: torch.Tensor) -> None:
    """Makes a backward pass fail if it gets to a tensor that no longer holds what its history computed."""
    whole = torch_internals.base_of(tensor)
    if whole.grad_fn and not hasattr(whole.grad_fn, "overwritten_by"):
        try:
            _Overwritten.apply(whole, kernel, path)
        except RuntimeError as problem:
            if "view of a leaf" not in str(problem):  # which has no history to cut
                raise
