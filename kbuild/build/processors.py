"""The instruction sets that vectorised CPU kernels are compiled for. Each kernel picks the best at run time."""

from __future__ import annotations

import os
from pathlib import Path

from kbuild.diagnostics import error

# Narrowest first, as they must be linked: of the copies of an inline function, the linker keeps the first.
INSTRUCTION_SETS = {
    "avx2": ("-DKB_LANES=8", "-mavx2", "-mfma", "-mf16c"),
    "avx512": ("-DKB_LANES=16", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c"),
}
VECTOR_FLAGS = ("-O2", "-ffp-contract=fast", "-fno-tree-vectorize", "-Wno-psabi")
_VARIABLE = "KBUILD_CPU_VECTORS"


def portable_instruction_sets() -> tuple[str, ...]:
    """For a wheel."""
    if os.uname().machine != "x86_64":
        return ()
    names = os.environ.get(_VARIABLE, " ".join(INSTRUCTION_SETS)).replace(",", " ").split()
    if unknown := [name for name in names if name not in INSTRUCTION_SETS]:
        raise error(f"{_VARIABLE} names `{unknown[0]}`", help="list avx2, avx512, both or neither")
    return tuple(name for name in INSTRUCTION_SETS if name in names)


def own_instruction_sets() -> tuple[str, ...]:
    """For code that stays on this machine: only the best of those that it has."""
    with Path("/proc/cpuinfo").open() as info:
        flags = next((line.split() for line in info if line.startswith("flags")), [])
    return tuple(name for name in portable_instruction_sets() if {"avx512": "avx512bw"}.get(name, name) in flags)[-1:]
