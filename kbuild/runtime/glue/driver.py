"""Loading kernels through the CUDA driver, and explaining its failures."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NoReturn

import torch

from .bridge import address_of
from .checks import checks_at

_NO_BINARY_FOR_GPU, _UNSUPPORTED_PTX_VERSION, _OUT_OF_RESOURCES = 209, 222, 701
_TOO_LARGE_TO_COOPERATE = 720
_RELAXED_CAPTURE = 2
_MAX_THREADS_PER_BLOCK, _STATIC_SHARED_BYTES, _MAX_DYNAMIC_SHARED_BYTES = 0, 1, 8  # attributes of a kernel
_MAX_SHARED_BYTES_ON_REQUEST = 97  # and of a device
_TOOLKIT = struct.Struct("<3I4x")  # before each fatbin: the major and minor version of its CUDA, and the oldest driver
_PORTABLE_AND_MAPPED = 3
_SITE_TEXT = struct.Struct("<QQIB3x")  # kb::SiteText
_DRIVER_RELEASE = Path("/sys/module/nvidia/version")

_loading = threading.RLock()  # a library that was loaded twice would have two of each `__device__` variable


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
    status = getattr(_driver(), function)(*arguments)
    if status:
        raise _DriverError(status)


def _cuda_result(result_type: Any, function: str, *arguments: object) -> Any:
    result = result_type()
    _cuda(function, ctypes.byref(result), *arguments)
    return result


@cache
def _primary_context(device: int) -> Any:
    _cuda("cuInit", 0)
    return _cuda_result(ctypes.c_void_p, "cuDevicePrimaryCtxRetain", device)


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
def _library(fatbin: int) -> Any:
    """Loads a fatbin as a CUDA library, which belongs to no context: the driver loads it into each that uses it."""
    return _cuda_result(ctypes.c_void_p, "cuLibraryLoadData", ctypes.c_void_p(fatbin), None, None, 0, None, None, 0)


@cache
def _site_texts(checks: int) -> int:
    """The address of a source's `kb::SiteText`s, in memory that every GPU can read when a check fails."""
    sites = checks_at(checks).sites
    texts = [f"{text}\0".encode(errors="surrogateescape") for site in sites for text in (site.file, site.fact)]
    starts = list(accumulate(map(len, texts), initial=len(sites) * _SITE_TEXT.size))
    size = ctypes.c_size_t(starts[-1] + 1)
    base: int = _cuda_result(ctypes.c_void_p, "cuMemHostAlloc", size, _PORTABLE_AND_MAPPED).value
    rows = [
        _SITE_TEXT.pack(base + starts[2 * at], base + starts[2 * at + 1], site.line, site.is_about_types)
        for at, site in enumerate(sites)
    ]
    ctypes.memmove(base, b"".join(rows + texts), starts[-1])
    return base


def _attribute(attribute: int, handle: ctypes.c_void_p, device: int) -> int:
    return int(_cuda_result(ctypes.c_int, "cuKernelGetAttribute", attribute, handle, device).value)


def _allow_all_shared_memory(kernel: str, handle: ctypes.c_void_p, device: int, dynamic_bytes: int) -> int:
    """Lets a kernel use all of the device's shared memory, and gives the dynamic part. Raises if it needs more."""
    most = _cuda_result(ctypes.c_int, "cuDeviceGetAttribute", _MAX_SHARED_BYTES_ON_REQUEST, device).value
    static_bytes = _attribute(_STATIC_SHARED_BYTES, handle, device)
    if (needed := static_bytes + dynamic_bytes) > most:
        raise RuntimeError(
            f"{kernel} cannot run on cuda:{device}: it uses {needed:,} bytes of groupshared memory, "
            f"and {torch.cuda.get_device_name(device)} allows {most:,}"
        )
    _cuda("cuKernelSetAttribute", _MAX_DYNAMIC_SHARED_BYTES, most - static_bytes, handle, device)
    return int(most - static_bytes)


def load_kernel(
    kernel: str,
    fatbin: int,
    symbol: str,
    device: int,
    shared_bytes: int,
    wanted_bytes: int,
    may_want_more: int,
    checks: int,
) -> tuple[int, ...]:
    """The driver's functions that a launch needs, the device's primary context, and the kernel's handles and limits."""
    try:
        context = _primary_context(device)
        with _loading, _inside(context):
            handle = _cuda_result(ctypes.c_void_p, "cuLibraryGetKernel", _library(fatbin), symbol.encode())
            function = _cuda_result(ctypes.c_void_p, "cuKernelGetFunction", handle)
            room = _allow_all_shared_memory(kernel, handle, device, shared_bytes) if may_want_more else 0
            shared_bytes += min(wanted_bytes, room)
            site_texts = _site_texts(checks) if checks else 0
            most = _attribute(_MAX_THREADS_PER_BLOCK, handle, device)
            occupancy = "cuOccupancyMaxActiveBlocksPerMultiprocessor", function, 128, ctypes.c_size_t(shared_bytes)
            blocks = max(_cuda_result(ctypes.c_int, *occupancy).value, 1)
    except _DriverError as problem:
        raise RuntimeError(f"{kernel} cannot be loaded: {_why_not_loaded(problem, fatbin, device)}") from None
    needed = ["cuLaunchKernel", "cuLaunchCooperativeKernel", "cuCtxGetCurrent", "cuCtxGetDevice"]
    needed += ["cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2"]
    resident = 128 * blocks * torch.cuda.get_device_properties(device).multi_processor_count
    addresses = (address_of(getattr(_driver(), name, None)) for name in needed)
    return *addresses, context.value, function.value, handle.value, site_texts, resident, most, room


def set_constant(fatbin: int, symbol: str, device: int, stream: int, source: int, count: int) -> None:
    """Queues a copy of `count` bytes to a `__constant__` variable, and zeros for the rest of it."""
    queue, size = ctypes.c_void_p(stream), ctypes.c_size_t()
    with _inside(_primary_context(device)):
        start = _cuda_result(
            ctypes.c_uint64, "cuLibraryGetGlobal", ctypes.byref(size), _library(fatbin), symbol.encode()
        )
        if count:
            _cuda("cuMemcpyDtoDAsync_v2", start, ctypes.c_uint64(source), ctypes.c_size_t(count), queue)
        if count < size.value:
            _cuda(
                "cuMemsetD8Async", ctypes.c_uint64(start.value + count), 0, ctypes.c_size_t(size.value - count), queue
            )


def _why_not_loaded(problem: _DriverError, fatbin: int, device: int) -> str:
    *cuda, oldest_driver = _TOOLKIT.unpack(ctypes.string_at(fatbin - _TOOLKIT.size, _TOOLKIT.size))
    shortfall = driver_shortfall(cuda[0], cuda[1], oldest_driver)
    if shortfall:
        return f"it was built with {shortfall}"
    architecture = "{}.{}".format(*torch.cuda.get_device_capability(device))
    advice = str(problem)
    if problem.status == _NO_BINARY_FOR_GPU:
        advice = f'add "{architecture}" to cuda-archs'
    elif problem.status == _UNSUPPORTED_PTX_VERSION:
        advice = (
            f"its PTX needs a driver for CUDA {cuda[0]}.{cuda[1]}, but {_describe_driver()}; "
            f'update the driver, or add "{architecture}" to cuda-archs'
        )
    return (
        f"it was built for CUDA architectures {', '.join(architectures(fatbin))}, and "
        f"cuda:{device} is {torch.cuda.get_device_name(device)}, of architecture {architecture}: {advice}"
    )


def driver_shortfall(major: int, minor: int, oldest_driver: int | None) -> str | None:
    """Why this driver cannot run code from that CUDA, and the advice; or None if it can."""
    own_major = _driver_cuda_version()[0]
    if own_major >= major:
        return None
    needed = f"driver {oldest_driver} or later" if oldest_driver else f"a driver for CUDA {major}"
    return (
        f"CUDA {major}.{minor}, whose code needs {needed}, but {_describe_driver()}. Update the driver, or build with "
        f'CUDA {own_major}: set cuda-version = "{own_major}" under [build], or KBUILD_CUDA_VERSION={own_major}'
    )


def _driver_cuda_version() -> tuple[int, int]:
    number = _cuda_result(ctypes.c_int, "cuDriverGetVersion").value
    return number // 1000, number % 1000 // 10


def _describe_driver() -> str:
    release = ""
    with suppress(OSError):
        release = f", {_DRIVER_RELEASE.read_text().strip()},"
    return "this machine's driver{} is for CUDA {}.{}".format(release, *_driver_cuda_version())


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
    return [f"{name}+PTX" if ptx else name for name, ptx in has_ptx.items()]


def launch_failed(kernel: str, status: int, device: int, handle: int, threads: int, shared_bytes: int) -> NoReturn:
    message = f"{kernel} could not be launched: {_DriverError(status)}"
    if status == _TOO_LARGE_TO_COOPERATE:
        message += "; all its blocks must be on the GPU at once, so launch fewer and give each a loop"
    if status in (1, _OUT_OF_RESOURCES):
        with _inside(_primary_context(device)):
            limit = _attribute(_MAX_THREADS_PER_BLOCK, ctypes.c_void_p(handle), device)
            room = _attribute(_MAX_DYNAMIC_SHARED_BYTES, ctypes.c_void_p(handle), device)
        if shared_bytes > room:
            message += f"; it asks for {shared_bytes} bytes of dynamic shared memory, and the limit is {room}"
        if threads > limit:
            message += f"; a block has {threads} threads, and this kernel's registers limit it to {limit}"
    raise RuntimeError(message)
