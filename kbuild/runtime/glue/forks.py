"""Tells an extension when its process is a fork, in which one thread has lost torch's thread pool."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_FORKED_WITHOUT_EXEC = 0x40  # among the flags that Linux keeps for a process


def report_to(note_fork: Callable[[int | None], None]) -> None:
    os.register_at_fork(after_in_child=lambda: note_fork(threading.get_ident()))
    if _is_fork():
        note_fork(threading.main_thread().ident)


def _is_fork() -> bool:
    """Whether this process is a fork, which it may have become before this module was imported."""
    with suppress(OSError, IndexError, ValueError):
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        return bool(int(flags) & _FORKED_WITHOUT_EXEC)
    return False
