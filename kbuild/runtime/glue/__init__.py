"""The Python half of kbuild's runtime. A copy ships in every wheel, so it imports nothing from kbuild.

The extension does what each call needs. It calls back here for what is rare: loading CUDA code and wording errors.
"""

from __future__ import annotations

import ctypes
import importlib
import inspect
import json
import os
import re
import struct
import sys
import threading
import warnings
from collections import namedtuple
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import torch

from . import hand_written

OLDEST_STABLE_TORCH = (2, 10)
MAX_RANK = 6
CPU = -1  # other devices are CUDA's ordinals

_EXTENSION = "_kbuild_extension"  # the name of the module in every library
_opening = threading.Lock()


class DiffTensorView(NamedTuple):
    """A tensor and its gradient."""

    value: torch.Tensor
    grad: torch.Tensor | None = None


class RangeError(OverflowError, TypeError):
    """An integer that does not fit. It is a TypeError too, as in bindings that pybind11 makes."""


# Making modules.


def open_module(name: str, path: str | os.PathLike[str], operators: str | None = None) -> ModuleType:
    """The extension at `path` as a module. A process can load only one version of each path."""
    module = ModuleType(name)
    vars(module).update(_exports(name, Path(path), operators), __file__=str(path))
    return module


def fill_module(
    namespace: dict[str, Any],
    extension: str,
    variants: Sequence[tuple[dict[str, Any], str]],
    torch_version: str | None,
    operators: dict[str, str],
) -> None:
    """Fill a wheel's module from the extension beside it."""
    name, folder = namespace["__name__"], Path(namespace["__file__"]).parent
    if torch_version:
        hand_written.require_torch(name, torch_version)

    def members(shown: str, imported_as: str, file_name: str) -> dict[str, Any]:
        path = folder / file_name
        own = hand_written.own_members(imported_as, path) if torch_version else {}
        if torch_version and not hand_written.has_module(_EXTENSION, path):
            return own
        exports = _exports(shown, path, operators.get(file_name))
        public = [key for key in own if not key.startswith("_")]
        return {**exports, **own, "__all__": sorted({*exports["__all__"], *public})}

    namespace.update(members(name, name, extension))
    if not variants:
        return
    default = next(defines for defines, file_name in variants if file_name == extension)
    files = {_spelled(default | defines): file_name for defines, file_name in variants}
    opened = SimpleNamespace()

    def open_variant(**defines: object) -> str:
        spelling = _spelled(default | defines)
        if spelling not in files:
            raise ValueError(f"{name} has no variant ({spelling}); it was built for ({'), ('.join(files)})")
        key, file_name = f"variant_{list(files).index(spelling)}", files[spelling]
        with _opening:
            if not hasattr(opened, key):
                module = ModuleType(f"{name}.variant({spelling})")
                imported_as = f"{name}.{key}.{name.rpartition('.')[2]}"  # pybind11 keeps one module for each name
                vars(module).update(members(module.__name__, imported_as, file_name), __file__=str(folder / file_name))
                setattr(opened, key, module)
        return key

    # As `torch.compiler.assume_constant_result` does, which would import the whole of the compiler.
    open_variant._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def variant(**defines: object) -> Any:
        """This module as built with other values of its defines. One that is left out keeps its default."""
        return getattr(opened, open_variant(**defines))

    namespace["variant"] = variant


def _spelled(defines: dict[str, Any]) -> str:
    return ", ".join(f"{name}={int(value) if isinstance(value, bool) else value}" for name, value in defines.items())


def _exports(name: str, path: Path, operators: str | None) -> dict[str, Any]:
    extension = hand_written.run_module(_EXTENSION, path)
    release = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
    if extension.abi == "stable" and release < OLDEST_STABLE_TORCH:
        raise ImportError(
            f"{name} was built for torch {'.'.join(map(str, OLDEST_STABLE_TORCH))} or later, but this is torch "
            f'{torch.__version__}: upgrade torch, or build it with abi = "torch"'
        )
    text, callables = extension.connect(sys.modules[__name__], torch.Tensor, torch.nn.Parameter)
    description = json.loads(text)
    kernels: dict[str, Any] = {}
    functions: dict[str, Any] = {}
    for callable, entry in zip(callables, description["callables"], strict=True):
        _describe(callable, name, entry)
        (kernels if entry["kernel"] else functions)[entry["name"]] = callable
    if operators:
        from .operators import replace_entry_points

        generated = importlib.import_module(f"..{operators}", __name__)
        replace_entry_points(name, extension, generated.OPERATORS, functions, kernels)
    raw = {kernel_name: kernel for kernel_name, kernel in kernels.items() if "." not in kernel_name}
    for kernel_name, kernel in raw.items():
        for mode in ("fwd", "bwd"):
            setattr(kernel, mode, kernels.get(f"{kernel_name}.{mode}") or partial(_no_derivative, kernel_name, mode))
            if kernel_name in functions:  # an entry point took its name
                setattr(functions[kernel_name], mode, getattr(kernel, mode))
    for kernel_name in list(raw):
        if instance := re.fullmatch(r"(.+)\[(\w+)\]", kernel_name):  # of a generic kernel
            raw.setdefault(instance[1], {})[getattr(torch, instance[2])] = raw.pop(kernel_name)
    structs = {struct_name: _struct_class(name, struct_name, fields) for struct_name, fields in description["structs"]}
    always = {"DiffTensorView": DiffTensorView, "kernels": SimpleNamespace(**raw), "defines": description["defines"]}
    exports = {**always, **structs, **raw, **functions}
    return {**exports, "__all__": sorted(exports)}


def _describe(callable: Any, module: str, entry: dict[str, Any]) -> None:
    parameters = [f"{name}: {type_name}" for name, type_name in entry["parameters"]]
    listed = ", ".join(["*", *parameters] if entry["kernel"] and parameters else parameters)
    callable.__name__ = callable.__qualname__ = entry["name"]
    callable.__module__ = module
    callable.__doc__ = f"{entry['name']}({listed}) -> {entry['result']}\n\n{entry['doc']}".strip()
    callable._entry = entry
    callable_type: Any = type(callable)
    callable_type.__repr__ = _callable_repr
    callable_type.__reduce__ = _callable_name  # so it is copied and pickled by name, as functions are
    callable_type.__signature__ = property(_callable_signature)


def _callable_name(self: Any) -> str:
    return str(self.__name__)


def _callable_repr(self: Any) -> str:
    return f"<{'kernel' if self._entry['kernel'] else 'function'} {self.__module__}.{self.__doc__.splitlines()[0]}>"


def _callable_signature(self: Any) -> inspect.Signature:
    kind = inspect.Parameter.KEYWORD_ONLY if self._entry["kernel"] else inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature([inspect.Parameter(name, kind) for name, _ in self._entry["parameters"]])


def _no_derivative(kernel: str, mode: str, /, *arguments: object, **named: object) -> NoReturn:
    raise ValueError(f"{kernel} has no {mode}-mode derivative")


def _struct_class(module: str, name: str, fields: list[str]) -> Any:
    """A named tuple that also takes the fields that Python's cannot, such as `_pad` and `lambda`."""
    base: Any = namedtuple("Struct", fields, rename=True)  # type: ignore[misc]
    kept_fields: tuple[str, ...] = base._fields
    renamed = {field: kept for field, kept in zip(fields, kept_fields, strict=True) if field != kept}
    members: dict[str, Any] = {field: getattr(base, kept) for field, kept in renamed.items()}
    members.update(__module__=module, __slots__=(), __doc__=f"{name}({', '.join(fields)})")

    def construct(cls: Any, /, *values: object, **named: object) -> Any:
        return base.__new__(cls, *values, **{renamed.get(field, field): value for field, value in named.items()})

    base.__new__.__qualname__ = name  # for TypeErrors
    return type(name, (base,), {**members, "__new__": construct} if renamed else members)


# What the extension asks of torch.


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def stable_entry_points() -> tuple[Any, ...]:
    libtorch = ctypes.CDLL(torch._C.__file__)
    # `Tensor.is_neg()` would be a third of a small call's time. `at::native::is_neg` does the same, but is no part of
    # the stable ABI, so it is used only if it exists and a tensor's object starts with the `at::Tensor` that it takes.
    probe = torch.empty(0, device="cpu")
    reachable = ctypes.c_void_p.from_address(id(probe) + object.__basicsize__).value == probe._cdata
    native_is_neg = getattr(libtorch, "_ZN2at6native6is_negERKNS_6TensorE", None) if reachable else None
    return (
        torch.Tensor.__dlpack_c_exchange_api__,
        _address(libtorch.torch_parallel_for),
        _address(native_is_neg),
        torch.Tensor.is_neg,
        torch._C._increment_version,
    )


def raw_stream_getter() -> object:
    return getattr(torch._C, "_cuda_getCurrentRawStream", None)  # a CPU-only torch has none, and needs none


def eager_tests() -> tuple[Any, ...]:
    """What tells whether a call may skip the dispatcher. Autocast is absent, as it spares tensors that already fit."""
    interceptors = (
        torch._C._is_torch_function_mode_enabled,
        torch._C._len_torch_dispatch_stack,
        torch._C._are_functorch_transforms_active,
        torch._C._is_tracing,
        torch._C._autograd._profiler_enabled,
    )
    return interceptors, torch.is_grad_enabled, torch._C._get_deterministic_algorithms, torch.autograd.forward_ad


# By `kb::host::DType`.
_DTYPES: dict[int, torch.dtype] = {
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
    return getattr(guards, "_empty_strided_cpu", None), on_cuda, current_device, _DTYPES


@cache
def _device(ordinal: int) -> torch.device:
    return torch.device("cpu") if ordinal == CPU else torch.device("cuda", ordinal)


def default_device(has_cuda_code: int) -> int:
    return torch.cuda.current_device() if has_cuda_code and torch.cuda.is_available() else CPU


def allocate(function: str, shape: tuple[int, ...], dtype: int, device: int) -> torch.Tensor:
    try:
        return torch.empty(shape, dtype=_DTYPES[dtype], device=_device(device))
    except RuntimeError as problem:
        raise type(problem)(f"{function}: cannot allocate a tensor of shape {shape}: {problem}") from None


# CUDA, through the driver.

_NO_BINARY_FOR_GPU, _OUT_OF_RESOURCES = 209, 701
_RELAXED_CAPTURE = 2
_MAX_THREADS_PER_BLOCK, _STATIC_SHARED_BYTES, _MAX_DYNAMIC_SHARED_BYTES = 0, 1, 8  # attributes of a function
_MAX_SHARED_BYTES_ON_REQUEST = 97  # and of a device


class _DriverError(RuntimeError):
    def __init__(self, status: int) -> None:
        name, text = ctypes.c_char_p(b"an unknown error"), ctypes.c_char_p()
        _driver().cuGetErrorName(status, ctypes.byref(name))
        _driver().cuGetErrorString(status, ctypes.byref(text))
        super().__init__(f"{(text.value or b'unknown').decode()} ({(name.value or b'error').decode()}, {status})")
        self.status = status


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _cuda(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        raise _DriverError(status)


def _cuda_result(result_type: Any, function: str, *arguments: object) -> Any:
    result = result_type()
    _cuda(function, ctypes.byref(result), *arguments)
    return result


@cache
def _primary_context(device: int) -> Any:
    _cuda("cuInit", 0)
    return _cuda_result(ctypes.c_void_p, "cuDevicePrimaryCtxRetain", _cuda_result(ctypes.c_int, "cuDeviceGet", device))


@contextmanager
def _inside(context: ctypes.c_void_p) -> Iterator[None]:
    """Makes the context current, and allows calls that a graph capture would otherwise forbid."""
    mode = ctypes.c_int(_RELAXED_CAPTURE)
    _cuda("cuCtxPushCurrent_v2", context)
    _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        yield
    finally:
        _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        _cuda_result(ctypes.c_void_p, "cuCtxPopCurrent_v2")


@cache
def _cuda_module(fatbin: int, device: int) -> Any:
    return _cuda_result(ctypes.c_void_p, "cuModuleLoadData", ctypes.c_void_p(fatbin))


def _allow_all_shared_memory(function: Any, device: int) -> None:
    """A kernel gets more than 48 kB only if it has asked for that."""
    handle = _cuda_result(ctypes.c_int, "cuDeviceGet", device)
    most = _cuda_result(ctypes.c_int, "cuDeviceGetAttribute", _MAX_SHARED_BYTES_ON_REQUEST, handle).value
    taken = _cuda_result(ctypes.c_int, "cuFuncGetAttribute", _STATIC_SHARED_BYTES, function).value
    _cuda("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, most - taken)


def load_kernel(
    kernel: str, fatbin: int, symbol: str, device: int, shared_bytes: int, may_want_more: int
) -> tuple[int, ...]:
    """The driver's functions that a launch needs, the device's context, and the kernel's handle and limits."""
    try:
        context = _primary_context(device)
        with _inside(context):
            function = _cuda_result(
                ctypes.c_void_p, "cuModuleGetFunction", _cuda_module(fatbin, device), symbol.encode()
            )
            if may_want_more:
                _allow_all_shared_memory(function, device)
            most = _cuda_result(ctypes.c_int, "cuFuncGetAttribute", _MAX_THREADS_PER_BLOCK, function).value
            occupancy = "cuOccupancyMaxActiveBlocksPerMultiprocessor", function, 128, ctypes.c_size_t(shared_bytes)
            blocks = max(_cuda_result(ctypes.c_int, *occupancy).value, 1)
    except _DriverError as problem:
        major, minor = torch.cuda.get_device_capability(device)
        advice = f'add "{major}.{minor}" to cuda-archs' if problem.status == _NO_BINARY_FOR_GPU else problem
        raise RuntimeError(
            f"{kernel} cannot be loaded: it was built for CUDA architectures {', '.join(architectures(fatbin))}, and "
            f"cuda:{device} is {torch.cuda.get_device_name(device)}, of architecture {major}.{minor}: {advice}"
        ) from None
    needed = ("cuLaunchKernel", "cuCtxGetCurrent", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2")
    resident = 128 * blocks * torch.cuda.get_device_properties(device).multi_processor_count
    return *(_address(getattr(_driver(), name)) for name in needed), context.value, function.value, resident, most


def architectures(fatbin: int) -> list[str]:
    """What the fatbin at this address holds, spelled as in `cuda-archs`."""
    header, entry = struct.Struct("<6xHQ"), struct.Struct("<H2xIQ12xI8xQ")
    offset, size = header.unpack(ctypes.string_at(fatbin, header.size))
    end, has_ptx = offset + size, dict[str, bool]()
    while offset < end:
        kind, header_size, size, number, flags = entry.unpack(ctypes.string_at(fatbin + offset, entry.size))
        name = f"{number // 10}.{number % 10}" + {1: "a", 2: "f"}.get(flags >> 20 & 3, "")
        has_ptx[name] = has_ptx.get(name, False) or kind == 1
        offset += header_size + size
    return [name + "+PTX" * ptx for name, ptx in has_ptx.items()]


def launch_failed(kernel: str, status: int, context: int, function: int, threads: int, shared_bytes: int) -> NoReturn:
    message = f"{kernel} could not be launched: {_DriverError(status)}"
    if status in (1, _OUT_OF_RESOURCES):
        with _inside(ctypes.c_void_p(context)):
            limit = _cuda_result(ctypes.c_int, "cuFuncGetAttribute", _MAX_THREADS_PER_BLOCK, ctypes.c_void_p(function))
            room = _cuda_result(
                ctypes.c_int, "cuFuncGetAttribute", _MAX_DYNAMIC_SHARED_BYTES, ctypes.c_void_p(function)
            )
        if shared_bytes > room.value:
            message += f"; it asks for {shared_bytes} bytes of dynamic shared memory, and the limit is {room.value}"
        if threads > limit.value:
            message += f"; a block has {threads} threads, and this kernel's registers limit it to {limit.value}"
    raise RuntimeError(message)


# Checked builds.

_FAULT = struct.Struct("<3i4x2q9Ii")  # kb::Fault
_OUT_OF_BOUNDS, _RACE = 1, 2


def fault_buffer(kernel: str, device: int) -> torch.Tensor:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"{kernel} is a checked build, which waits for each launch, so no CUDA graph can capture it")
    return torch.zeros(_FAULT.size, dtype=torch.uint8, device=_device(device))


def check_fault_buffer(kernel: str, sites: str, buffer: torch.Tensor) -> None:
    record = bytes(buffer.tolist())  # waits for the kernel
    if any(record):
        fault(kernel, sites, record)


def fault(kernel: str, sites: str | None, record: bytes) -> NoReturn:
    kind, site, dimension, index, size, *places, other_site = _FAULT.unpack(record)
    block, thread, other_thread = tuple(places[:3]), tuple(places[3:6]), tuple(places[6:])
    if kind not in (_OUT_OF_BOUNDS, _RACE):
        raise MemoryError(f"{kernel}: no memory was left for the threads of a block")
    listed = json.loads(sites or "[]")
    subject, location = listed[site]
    if kind == _OUT_OF_BOUNDS:
        raise IndexError(
            f"{location}: index {index} is out of bounds for dimension {dimension} of `{subject}`, whose size is "
            f"{size} (kernel {kernel}, thread {thread}, block {block})"
        )
    raise RuntimeError(
        f"{location}: race on `{subject}`: thread {thread} here and thread {other_thread} at {listed[other_site][1]} "
        f"use the same memory, one of them to write, with no barrier between (kernel {kernel}, block {block})"
    )


# Refused arguments.


def _shown(value: object) -> str:
    if isinstance(value, tuple | list | dict):
        return f"a {type(value).__name__} of {len(value)}"
    return repr(value) if value is None or isinstance(value, float) else type(value).__name__


def bad_arguments(
    function: str, names: tuple[str, ...], keywords_only: int, positional: int, keywords: tuple[str, ...] | None
) -> NoReturn:
    given = [*names[:positional], *(keywords or ())]
    if keywords_only and positional:
        problem = "takes keyword arguments only, not positional ones"
    elif positional > len(names):
        problem = f"takes {len(names)} arguments, but got {positional}"
    elif unexpected := [name for name in given if name not in names]:
        problem = f"got unexpected arguments {unexpected}"
    elif repeated := [name for name in names if given.count(name) > 1]:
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
    raise ValueError(
        f"{function}: `{path}` is a {type_name}, so it takes a tensor, (tensor,) or (tensor, grad), "
        f"but got {_shown(value)}"
    )


def check_tensor_type(function: str, path: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{function}: `{path}` must be a tensor, but got {_shown(value)}")
    if hook := _overridden_hook(type(value)):
        raise RuntimeError(
            f"{function}: `{path}` must be a plain tensor, but got a {type(value).__name__}, "
            f"whose {hook} a kernel would bypass"
        )


def _overridden_hook(subclass: type) -> str | None:
    harmless = {
        "__torch_dispatch__": [inspect.getattr_static(torch.Tensor, "__torch_dispatch__")],
        "__torch_function__": [vars(torch.Tensor)["__torch_function__"], torch._C._disabled_torch_function_impl],
    }
    return next((hook for hook, known in harmless.items() if inspect.getattr_static(subclass, hook) not in known), None)


def bad_tensor(function: str, path: str | None, tensor: torch.Tensor, dtype: int) -> NoReturn:
    if tensor.layout != torch.strided or tensor.is_nested:
        problem = f"must be a dense tensor, but is {'nested' if tensor.is_nested else tensor.layout}"
    elif tensor.device.type not in ("cpu", "cuda") or (tensor.is_cuda and torch.version.hip):
        problem = f"must be on the CPU or a CUDA device, but is on {tensor.device}"
    elif tensor.dtype != _DTYPES[dtype]:
        problem = f"must have dtype {_DTYPES[dtype]}, but has {tensor.dtype}"
    elif tensor.dim() > MAX_RANK:
        problem = f"has {tensor.dim()} dimensions, and the limit is {MAX_RANK}"
    elif tensor.is_neg():
        problem = "has its negative bit set, which a kernel cannot see: call .resolve_neg() on it"
    elif _is_misaligned(tensor):
        problem = f"must be aligned to {tensor.element_size()} bytes, but is at {tensor.data_ptr():#x}"
    else:
        problem = "has no data of its own, like a fake, zero or freed tensor, or one inside a torch.func transform"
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
    """`path` is the caller's name for what `kernel` knows as `parameter`; None if the call allocated it."""
    count = subscripts.bit_length() - 1
    vector = f", then a last one of {lanes}" if lanes else ""
    expected = {
        "size": "its sizes must be below 2^32, since size() gives a uint",
        "stride": "its strides must be below 2^32 bytes, since stride() gives a uint",
        "gradient": f"it must have the shape of its tensor, {None if primal is None else tuple(primal.shape)}",
        "vector": f"its elements are vectors, so its last dimension must have size {lanes} and stride 1",
        "rank": f"it is used with {count} subscript{'s' * (count != 1)}, so it must have rank {count + bool(lanes)} "
        f"({count} dimension{'s' * (count != 1)}, then any of size 1{vector})",
        "contiguous": "it is used through a pointer, so it must be contiguous: call .contiguous() on it",
        "overlap": "it is written to, so it must not overlap itself, as a broadcast tensor does",
    }[rule]
    subject = f"`{path or parameter}`"
    if path not in (None, parameter) or kernel != function:
        subject += f" ({kernel}'s `{parameter}`)"
    raise RuntimeError(
        f"{function}: {subject} has shape {tuple(tensor.shape)} and strides {tensor.stride()}, but {expected}"
    )


def bad_address(kernel: str, path: str, address: int, alignment: int) -> NoReturn:
    if not address:
        raise ValueError(f"{kernel}: `{path}` must be given, since the kernel takes a pointer to it")
    raise RuntimeError(f"{kernel}: `{path}` must be aligned to {alignment} bytes, but is at {address:#x}")


# Refused launches.


def bad_extent(kernel: str, name: str, value: object) -> NoReturn:
    raise ValueError(f"{kernel}: {name} must be a tuple of 3 integers, none negative, but got {value!r}")


def bad_launch(kernel: str, grid: tuple[int, int, int], block: tuple[int, int, int]) -> NoReturn:
    threads = block[0] * block[1] * block[2]
    if min(grid) < 0 or min(block) < 1:
        problem = f"a grid of {grid} blocks of {block} threads has a negative size or an empty block"
    elif threads > 1024:
        problem = f"a block of {block} has {threads} threads, and the limit is 1024"
    elif block[2] > 64:
        problem = f"a block of {block} is past the limit of (1024, 1024, 64)"
    else:
        problem = f"a grid of {grid} is past the limit of (2147483647, 65535, 65535)"
    raise RuntimeError(f"{kernel} cannot be launched: {problem}")


def cannot_run(kernel: str, device: int, reason: str) -> NoReturn:
    raise RuntimeError(f"{kernel} cannot run on {_device(device)}: {reason}")


def not_repeatable(kernel: str, reason: str) -> None:
    """The message starts as torch's own does, which users filter by."""
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    message = (
        f"{kernel} does not have a deterministic implementation on CUDA, but you set "
        f"'torch.use_deterministic_algorithms(True{', warn_only=True' * warn_only})': {reason}"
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
