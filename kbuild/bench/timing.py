"""How long work takes on a device, with cold caches on CUDA and without the host's part."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch

_WARM_UPS, _REPEATS = 2, 9
_COPIED_BYTES = 1 << 27
_EVICTING_BYTES, _EVICTING_PASSES = 1 << 28, 32  # a few milliseconds on the fastest GPUs


def median_seconds(device: str, prepare: Callable[[], object], work: Callable[[], object]) -> float:
    """The median time of `work`. `prepare` runs before each, and is not timed."""
    times = []
    for _ in range(_WARM_UPS + _REPEATS):
        prepare()
        times.append(_on_cuda(work) if device == "cuda" else _on_cpu(work))
    return statistics.median(times[_WARM_UPS:])


def _on_cpu(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _on_cuda(work: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    ballast = torch.empty(_EVICTING_BYTES // 4, dtype=torch.float32, device="cuda")
    for _ in range(_EVICTING_PASSES):  # evicts L2, and keeps the GPU busy while the work is queued
        ballast.sum()
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def copy_rate(device: str) -> float:
    """The bytes that a plain copy reads and writes in a second."""
    source, target = torch.ones(2, _COPIED_BYTES // 4, dtype=torch.float32, device=device)
    return 2 * _COPIED_BYTES / median_seconds(device, lambda: None, lambda: target.copy_(source))
