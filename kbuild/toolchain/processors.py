"""The machines that code is built for, and their instruction sets. A kernel picks the best set at run time."""

from __future__ import annotations

import os
from pathlib import Path

from kbuild.diagnostics import error

MACHINES: dict[str, tuple[str, ...]] = {"x86_64": ("avx2", "avx512"), "aarch64": ("neon",)}
# Narrowest first, as they must be linked: of the copies of an inline function, the linker keeps the first.
INSTRUCTION_SETS = {
    "avx2": ("-DKB_LANES=8", "-mavx2", "-mfma", "-mf16c"),
    "avx512": ("-DKB_LANES=16", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c"),
    "neon": ("-DKB_LANES=4",),
}
VECTOR_FLAGS = ("-O2", "-ffp-contract=fast", "-fno-tree-vectorize", "-Wno-psabi")
_VARIABLE = "KBUILD_CPU_VECTORS"


def own_machine() -> str:
    return os.uname().machine


def machine_flags(machine: str) -> tuple[str, ...]:
    """The flags that make C++ mean what it does on x86-64, where `char` is signed and plain code has no fused add."""
    return ("-fsigned-char", "-ffp-contract=off") if machine == "aarch64" else ()


def portable_instruction_sets(machine: str | None = None) -> tuple[str, ...]:
    """The instruction sets that go into a wheel for `machine`, by default this one."""
    names = os.environ.get(_VARIABLE, " ".join(INSTRUCTION_SETS)).replace(",", " ").split()
    unknown = [name for name in names if name not in INSTRUCTION_SETS]
    if unknown:
        raise error(f"{_VARIABLE} names `{unknown[0]}`", help=f"list any of {', '.join(INSTRUCTION_SETS)}")
    return tuple(name for name in MACHINES.get(machine or own_machine(), ()) if name in names)


def runnable_instruction_sets() -> tuple[str, ...]:
    """The instruction sets that this processor has, narrowest first."""
    if own_machine() != "x86_64":
        return MACHINES.get(own_machine(), ())
    with Path("/proc/cpuinfo").open() as info:
        flags = next((line.split() for line in info if line.startswith("flags")), [])
    return tuple(name for name, flag in (("avx2", "avx2"), ("avx512", "avx512bw")) if flag in flags)


def own_instruction_sets() -> tuple[str, ...]:
    """The best instruction set that this processor has, if any, for code that stays on this machine."""
    runnable = runnable_instruction_sets()
    return tuple(name for name in portable_instruction_sets() if name in runnable)[-1:]
