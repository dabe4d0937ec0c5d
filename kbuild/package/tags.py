"""A wheel's platform tag, from what its libraries really need."""

from __future__ import annotations

import platform
import re
from collections.abc import Sequence
from pathlib import Path

from kbuild.build.toolchain import Compiler, ask, which

_GLIBC = re.compile(r"lib(c|m|dl|rt|pthread)\.so\.\d+|ld-linux.*")
_OLDEST_MINOR = 17  # manylinux2014, the oldest that every supported Python runs on


def platform_tag(libraries: Sequence[Path], cxx: Compiler) -> str:
    """A library that needs more than glibc, as the torch ABI's do, makes no promise: its tag is plain `linux`."""
    readelf = which("readelf") or ask(*cxx.command, "-print-prog-name=readelf").strip()
    said = ask(readelf, "--wide", "--dynamic", "--version-info", *map(str, libraries))
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", said)
    versions = re.findall(r"Name: GLIBC_(\S+)", said)
    if not versions or not all(map(_GLIBC.fullmatch, needed)) or not all(name[:2] == "2." for name in versions):
        return f"linux_{platform.machine()}"
    newest = max(_OLDEST_MINOR, *(int(version.split(".")[1]) for version in versions))
    return f"manylinux_2_{newest}_{platform.machine()}"
