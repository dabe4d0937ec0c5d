"""How many compilers this machine can run at once."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available_memory() -> int:
    found = re.search(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text())
    limits = [int(found[1]) << 10 if found else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # no such controller, or "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)


def job_count(memory_per_job: int) -> int:
    """MAX_JOBS is the variable that torch's own extension builder obeys."""
    if (chosen := os.environ.get("MAX_JOBS", "")).isdecimal() and int(chosen):
        return int(chosen)
    return max(1, min(len(os.sched_getaffinity(0)), available_memory() // memory_per_job))
