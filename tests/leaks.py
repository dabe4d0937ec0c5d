"""Finds what repeated calls leave behind. Set KBUILD_TEST_CALLS=1000000 for a long run, and -s to see the figures."""

import ctypes
import gc
import os
import sys
from pathlib import Path

import torch

CALLS = int(os.environ.get("KBUILD_TEST_CALLS", "1000"))

# One reference, object or allocation for each call is well past these.
_COUNTS = {"references": 20, "references to constants": 300}
_MOST_GROWTH = _COUNTS | {
    "objects": 300,
    "bytes from malloc": 16_000,
    "resident bytes": 16 << 20,
    "bytes on the GPU": 16_000,
}


class _MallocInfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_int * 7), ("in_use", ctypes.c_uint), ("after", ctypes.c_int * 2))


_mallinfo = ctypes.CDLL(None).mallinfo
_mallinfo.restype = _MallocInfo


def _usage(watched):
    gc.collect()
    return {
        "references": sum(map(sys.getrefcount, watched)),
        "references to constants": sum(map(sys.getrefcount, (None, True, False, ()))),
        "objects": sys.getallocatedblocks(),
        "bytes from malloc": _mallinfo().in_use,
        "resident bytes": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"),
        "bytes on the GPU": torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0,
    }


def assert_no_leak(calls, *watched):
    """`calls` is a dict of functions."""
    gc.collect()
    gc.freeze()  # so that collecting is quick
    try:
        for name, call in calls.items():
            for _ in range(3):  # a cache may grow once, but a leak grows each time
                before = _usage(watched)
                for _ in range(CALLS):
                    call()
                growth = {key: value - before[key] for key, value in _usage(watched).items()}
                excess = [key for key, most in _MOST_GROWTH.items() if growth[key] > most]
                excess += [key for key in _COUNTS if growth[key] < -_MOST_GROWTH[key]]  # released too often
                if not excess:
                    break
            print(name, growth)
            assert not excess, f"{name}: {growth}"
    finally:
        gc.unfreeze()


def failing(function, *arguments, **named):
    def call():
        try:
            function(*arguments, **named)
        except (RuntimeError, TypeError, ValueError):
            return
        raise AssertionError("the call did not fail")

    return call
