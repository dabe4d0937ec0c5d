"""How many compilers this machine can run at once."""

from __future__ import annotations

import os
import re
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Jobs(NamedTuple):
    most: int
    jobserver: str | None = None  # a pipe of make's, from which each job but the first needs a token


def available_memory() -> int:
    found = re.search(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text())
    limits = [int(found[1]) << 10 if found else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # no such controller, or "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)


def job_count(memory_per_job: int) -> int:
    """How many compilers to run: MAX_JOBS, as in torch's own builder, or else what the cores and the memory allow."""
    chosen = os.environ.get("MAX_JOBS", "")
    if chosen.isdecimal() and int(chosen):
        return int(chosen)
    return max(1, min(len(os.sched_getaffinity(0)), available_memory() // memory_per_job))


def default_jobs(memory_per_job: int) -> Jobs:
    options = os.environ.get("MAKEFLAGS", "").partition(" -- ")[0]  # the rest sets variables
    return Jobs(1 if "-j1" in options.split() else job_count(memory_per_job), _jobserver(options))


def _jobserver(options: str) -> str | None:
    """The path of make's jobserver pipe, if there is one.

    make 4.4 names its pipe. Older ones pass descriptors, which ninja cannot take but can open through /proc.
    """
    for name, descriptor in re.findall(r"--jobserver-(?:auth|fds)=(?:fifo:(\S+)|([0-9]+),)", options)[-1:]:
        path = name or f"/proc/{os.getpid()}/fd/{descriptor}"
        with suppress(OSError):
            # A recipe that does not start with `+` is told the descriptors, but not given them.
            if stat.S_ISFIFO(Path(path).stat().st_mode) and (name or os.get_inheritable(int(descriptor))):
                return path
    return None
