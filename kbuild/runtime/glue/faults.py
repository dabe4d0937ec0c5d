"""Raises the errors that a kernel found while it ran, mostly in checked builds."""

from __future__ import annotations

import json
import struct
from typing import NoReturn

import torch

from .bridge import torch_device

_FAULT = struct.Struct("<iii4xqq3I3I3Ii")  # kb::Fault
_OUT_OF_BOUNDS, _RACE = 1, 2


def fault_buffer(kernel: str, device: int) -> torch.Tensor:
    with torch.cuda.device(device):
        is_capturing = torch.cuda.is_current_stream_capturing()
    if is_capturing:
        raise RuntimeError(f"{kernel} is a checked build, which waits for each launch, so no CUDA graph can capture it")
    return torch.zeros(_FAULT.size, dtype=torch.uint8, device=torch_device(device))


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
