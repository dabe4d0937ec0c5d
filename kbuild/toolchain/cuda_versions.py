"""Releases of CUDA: which ones kbuild builds with, and which drivers their code needs."""

from __future__ import annotations

import os
import re
from pathlib import Path

from kbuild.diagnostics import Span, error

OLDEST_MAJOR = 12
VARIABLE = "KBUILD_CUDA_VERSION"

# A driver runs the machine code of every toolkit of its own major version, and of earlier ones.
_OLDEST_DRIVERS = {12: 525, 13: 580}


def parse_cuda_version(text: str, span: Span | None = None) -> str:
    """A major version, or a major and a minor one."""
    if not re.fullmatch(r"[1-9][0-9]?(\.(0|[1-9][0-9]?))?", text):
        raise error(f"`{text}` is not a version of CUDA", span, "write one as 12 or 12.8")
    if major_of(text) < OLDEST_MAJOR:
        raise error(f"CUDA {text} is too old", span, f"kbuild needs CUDA {OLDEST_MAJOR}.0 or later")
    return text


def wanted_cuda_version(asked: str | None) -> str | None:
    """The version that the command or the manifest asks for, or else the environment."""
    if asked or not os.environ.get(VARIABLE):
        return asked
    return parse_cuda_version(os.environ[VARIABLE])


def major_of(version: str) -> int:
    return int(version.partition(".")[0])


def version_in(folder: Path) -> list[int]:
    """The numbers in the name of a toolkit's folder, such as `cuda-12.8`."""
    return list(map(int, re.findall("[0-9]+", folder.name)))


def is_release_of(version: str, wanted: str) -> bool:
    """Whether a toolkit's version, such as 12.8.93, is one that `wanted` names."""
    return f"{version}.".startswith(f"{wanted}.")


def oldest_driver(version: str) -> int | None:
    """The first driver that runs a toolkit's code, or None for a toolkit that is newer than this kbuild."""
    return _OLDEST_DRIVERS.get(major_of(version))


def served_majors(version: str) -> list[int]:
    """The major versions of CUDA whose drivers run a toolkit's code."""
    return sorted({major_of(version), *(major for major in _OLDEST_DRIVERS if major > major_of(version))})


def drivers_for(version: str) -> str:
    """The drivers that run a toolkit's code, in words."""
    oldest = oldest_driver(version)
    return f"driver {oldest} or later" if oldest else f"a driver for CUDA {major_of(version)}"
