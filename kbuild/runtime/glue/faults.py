"""Raises the faults that a launch is sure to have, and those that a kernel found while it ran."""

from __future__ import annotations

import struct
import warnings

import torch

from .bridge import torch_device
from .checks import Site, checks_at
from .probes import Point, Search

_FAULT = struct.Struct("<iiqq3I3I3Ii")  # kb::Fault
_OUT_OF_BOUNDS, _RACE = 1, 2

_warned: set[tuple[int, str, int]] = set()  # each source's checks, with a file and a line


def fault_buffer(kernel: str, device: int) -> torch.Tensor:
    with torch.cuda.device(device):
        is_capturing = torch.cuda.is_current_stream_capturing()
    if is_capturing:
        raise RuntimeError(f"{kernel} is a checked build, which waits for each launch, so no CUDA graph can capture it")
    return torch.zeros(_FAULT.size, dtype=torch.uint8, device=torch_device(device))


def check_fault_buffer(kernel: str, address: int, buffer: torch.Tensor) -> None:
    record = bytes(buffer.tolist())  # waits for the kernel
    if any(record):
        fault(kernel, address, record)


def fault(kernel: str, address: int, record: bytes) -> None:
    """`address` is that of the source's checks."""
    kind, number, index, size, *places, other_site = _FAULT.unpack(record)
    if kind not in (_OUT_OF_BOUNDS, _RACE):
        raise MemoryError(f"{kernel}: no memory was left for the threads of a block")
    checks = checks_at(address)
    site, point = checks.sites[number], tuple(places[:6])
    if kind == _RACE:
        raise RuntimeError(
            f"{site}: race on `{site.subject}`: thread {point[3:]} here and thread {tuple(places[6:])} at "
            f"{checks.sites[other_site]} use the same memory, one of them to write, with no barrier between "
            f"(kernel {kernel}, block {point[:3]})"
        )
    # Only a checked build runs each thread by itself, and so knows which one it was.
    problem = _failed_check(kernel, site, index, size, point if checks.checked else None)
    if not checks.tolerant:
        raise problem
    outcome = "it reads as zero" if site.is_about_types else "the load gives zero, or the store is dropped"
    _warn_once(address, site, f"{problem}; {outcome}")


def inquire(kernel: str, address: int, number: int, grid: Point, block: Point, arguments: bytes) -> None:
    """Raises if some thread of the launch is sure to go wrong."""
    checks = checks_at(address)
    inquiry = checks.inquiries[number]
    most, site = inquiry.get("count", (None, None))
    if most and grid[0] * block[0] > most:
        raise RuntimeError(
            f"{checks.sites[site]}: {kernel} is launched with {grid[0] * block[0]:,} threads along x, but its index "
            f"can count only {most:,}; compute it in `int64_t`"
        )
    for source, loops, used, site in inquiry.get("layers", ()):
        _, size = Search(source, loops, arguments, grid, block).probe(())
        if size > used:
            place = checks.sites[site]
            raise RuntimeError(
                f"{place}: dimension {place.dimension} of `{place.subject}` has size {size}, but this layer takes "
                f"{used}; to use only a part of the tensor, pass a slice (kernel {kernel})"
            )
    for source, loops, sites in inquiry.get("subscripts", ()):
        search = Search(source, loops, arguments, grid, block)
        for point in search.extremes():
            _, *values = search.probe(point)
            for site, index, size in zip(sites, values[::2], values[1::2], strict=True):
                if not 0 <= index < size:
                    raise _failed_check(kernel, checks.sites[site], index, size, point)
    for source, loops, site in inquiry.get("updates", ()):
        if threads := Search(source, loops, arguments, grid, block).two_threads_alike():
            message = (
                f"{checks.sites[site]}: several threads read, change and write one element of "
                f"`{checks.sites[site].subject}`, so updates get lost; use an atomic operation, such as "
                f"`InterlockedAdd` (kernel {kernel}: {_thread_at(threads[0])}, and {_thread_at(threads[1])})"
            )
            if not checks.tolerant:
                raise RuntimeError(message)
            _warn_once(address, checks.sites[site], message)


def _thread_at(point: Point) -> str:
    return f"thread {point[3:6]}, block {point[:3]}"


def _failed_check(kernel: str, site: Site, index: int, size: int, point: Point | None) -> Exception:
    where = f"(kernel {kernel}{f', {_thread_at(point)}' if point else ''})"
    if site.is_about_types:
        return RuntimeError(f"{site}: {site.subject} {where}")
    return IndexError(f"{site}: index {index}{site.fact}{size} {where}")


def _warn_once(address: int, site: Site, message: str) -> None:
    if (address, site.file, site.line) not in _warned:
        _warned.add((address, site.file, site.line))
        warnings.warn(message, RuntimeWarning, stacklevel=3)
