"""A wheel's platform tag, from what its libraries really need."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from kbuild.toolchain.cxx import Compiler, readelf

ELF = b"\x7fELF"

_GLIBC = re.compile(r"lib(c|m|mvec|dl|rt|pthread)\.so\.\d+|ld-linux.*")
_POLICIES = (17, 24, 26, 27, 28, 31, 34)  # auditwheel's, from manylinux2014 on; past these, each glibc has one


def platform_tag(libraries: Sequence[Path], cxx: Compiler, machine: str) -> str:
    """The oldest manylinux tag that the libraries allow; plain `linux` if one needs more than glibc, as torch's do."""
    said = readelf(cxx, "--dynamic", "--version-info", *map(str, libraries))
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", said)
    versions = re.findall(r"Name: GLIBC_(\S+)", said)
    if not versions or not all(map(_GLIBC.fullmatch, needed)) or not all(name[:2] == "2." for name in versions):
        return f"linux_{machine}"
    newest = max(int(version.split(".")[1]) for version in versions)
    return f"manylinux_2_{next((minor for minor in _POLICIES if minor >= newest), newest)}_{machine}"
