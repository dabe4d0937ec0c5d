"""What the extension asks of torch."""

from __future__ import annotations

import ctypes
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, NoReturn

import torch

CPU = -1  # other devices are CUDA's ordinals


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def stable_entry_points() -> tuple[Any, ...]:
    libtorch = ctypes.CDLL(torch._C.__file__)
    return (
        torch.Tensor.__dlpack_c_exchange_api__,
        address_of(libtorch.torch_parallel_for),
        _bump_version,
        _hidden_fields,
        native_functions(libtorch),
    )


def _bump_version(tensor: torch.Tensor) -> bool:
    """False if it has none."""
    torch._C._increment_version((tensor,))
    return not tensor.is_inference()


def _hidden_fields(tensor: torch.Tensor) -> tuple[Any, ...]:
    """What DLPack leaves out."""
    return tensor.is_neg(), tensor.requires_grad, tensor.storage_offset()


def native_functions(libtorch: ctypes.CDLL) -> list[int]:
    """The addresses of what gives the `_hidden_fields` and bumps a version, and which word holds a version counter.

    Python's ways would double a call's time. These are no part of the stable ABI, so all are null unless each exists,
    and a tensor's object starts with the `at::Tensor` that they take.
    """
    names = (
        "_ZN2at6native6is_negERKNS_6TensorE",
        "_ZNK3c1010TensorImpl13requires_gradEv",
        "aoti_torch_get_storage_offset",
        "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE",
    )
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        probe = torch.empty(0, device="cpu")
        reachable = ctypes.c_void_p.from_address(id(probe) + object.__basicsize__).value == probe._cdata
        words = _counter_words()
    if not (reachable and len(words) == 1 and all(hasattr(libtorch, name) for name in names)):
        return [0] * (len(names) + 1)
    return [*(address_of(getattr(libtorch, name)) for name in names), *words]


def _counter_words() -> list[int]:
    """Where a TensorImpl points to its version counter: an alias shares it, `.data` has its own, inference none."""
    with torch.inference_mode(False):
        base = torch.empty(1, device="cpu")
        tensors = [base, base.detach(), base.data]
    with torch.inference_mode():
        tensors.append(torch.empty(1, device="cpu"))
    columns = zip(*((ctypes.c_void_p * 12).from_address(tensor._cdata) for tensor in tensors), strict=True)
    return [at for at, (own, alias, data, none) in enumerate(columns) if own and own == alias != data and not none]


def is_rocm() -> bool:
    """Such a torch calls AMD's GPUs `cuda`."""
    return bool(getattr(torch.version, "hip", None))


def has_cuda() -> bool:
    return not is_rocm() and torch.cuda.is_available()


def raw_stream_getter() -> object:
    """None if this torch's `cuda` tensors are not CUDA's, or it has none."""
    return None if is_rocm() else getattr(torch._C, "_cuda_getCurrentRawStream", None)


def added_keys() -> tuple[int, int, str, int]:
    """How a thread finds the word that holds the dispatch keys that it has switched, and those that mean no tracer.

    That is `dlsym`, a library and a symbol. They are no part of the stable ABI, so the first is null unless the word
    is seen to follow a change.
    """
    libtorch, symbol = ctypes.CDLL(torch._C.__file__), "_ZN3c104impl26raw_local_dispatch_key_setE"
    of_inference = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView).raw_repr()
    probe, follows = torch._C.DispatchKey.FuncTorchVmapMode, False
    with suppress(ValueError):
        word = ctypes.c_uint64.in_dll(libtorch, symbol)
        expected = word.value | torch._C.DispatchKeySet(probe).raw_repr()
        with torch._C._IncludeDispatchKeyGuard(probe):
            follows = word.value == expected
    return address_of(libtorch.dlsym) if follows else 0, libtorch._handle, symbol, of_inference


def thread_count() -> int:
    return torch.get_num_threads()


def eager_tests() -> tuple[Any, ...]:
    """What tells whether a call may skip the dispatcher. Autocast is absent, as it spares tensors that already fit."""
    interceptors = torch._C._is_torch_function_mode_enabled, torch._C._autograd._profiler_enabled
    with_keys = torch._C._len_torch_dispatch_stack, torch._C._are_functorch_transforms_active, torch._C._is_tracing
    settings = torch.is_grad_enabled, torch.is_inference_mode_enabled, torch._C._is_tracing
    return interceptors, with_keys, *settings, torch._C._get_deterministic_algorithms, torch.autograd.forward_ad


# By `kb::host::DType`.
DTYPES: dict[int, torch.dtype] = {
    bits << 8 | code: dtype
    for code, kind in ((0, "int"), (1, "uint"), (2, "float"), (4, "bfloat"))
    for bits in (8, 16, 32, 64)
    if (dtype := getattr(torch, f"{kind}{bits}", None))
} | {0x0806: torch.bool}


def allocators() -> tuple[Any, ...]:
    """Those that torch.compile's own code calls, at half the cost of `torch.empty`. `allocate` serves without them."""
    guards = torch._C._dynamo.guards
    current_device = getattr(torch._C, "_cuda_getDevice", None)
    on_cuda = getattr(guards, "_empty_strided_cuda", None) if current_device else None
    return getattr(guards, "_empty_strided_cpu", None), on_cuda, current_device, DTYPES


@cache
def torch_device(ordinal: int) -> torch.device:
    return torch.device("cpu") if ordinal == CPU else torch.device("cuda", ordinal)


def default_device(has_cuda_code: int) -> int:
    return torch.cuda.current_device() if has_cuda_code and has_cuda() else CPU


def allocate(function: str, shape: tuple[int, ...], dtype: int, device: int) -> torch.Tensor:
    try:
        return torch.empty(shape, dtype=DTYPES[dtype], device=torch_device(device))
    except RuntimeError as problem:
        raise type(problem)(f"{function}: cannot allocate a tensor of shape {shape}: {problem}") from None


def zero(tensor: torch.Tensor) -> None:
    """A `torch.func` transform would refuse to change a tensor that it did not see allocated."""
    with torch._C._DisableFuncTorch():
        tensor.zero_()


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
    whole = tensor if tensor._base is None else tensor._base
    if whole.grad_fn and not hasattr(whole.grad_fn, "overwritten_by"):
        _Overwritten.apply(whole, kernel, path)
