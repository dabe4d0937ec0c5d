"""A wheel's platform tag, from what its libraries really need."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from kbuild.toolchain.cxx import Compiler, readelf
from kbuild.toolchain.glibc import BASELINE, is_in_baseline

ELF = b"\x7fELF"

_GLIBC = re.compile(r"lib(c|m|mvec|dl|rt|pthread)\.so\.\d+|ld-linux.*")
# manylinux_2_28 has the first two, torch brings the next four, and the last is the driver's.
_AS_OLD_AS_TORCH = re.compile(r"lib(stdc\+\+|gcc_s|torch_cpu|torch_cuda|c10|gomp|cuda)\.so[.\d]*")
_POLICIES = (17, 24, 26, 27, 28, 31, 34)  # auditwheel's, from manylinux2014 on; past these, each glibc has one


def platform_tag(built: Sequence[Path], copied: Sequence[Path], cxx: Compiler, machine: str, is_pinned: bool) -> str:
    """The oldest manylinux tag that the libraries allow; plain `linux` if they need what such a system may lack.

    Those that are copied from the user's package were not linked against the baseline, so they may need only glibc.
    """
    of_built, of_copied = (_needs(paths, cxx) for paths in (built, copied))
    said, others = of_built + of_copied, _beyond_glibc(of_built)
    versions = re.findall(r"Name: GLIBC_(\S+)", said)
    is_portable = not is_pinned and not _beyond_glibc(of_copied) and all(map(_AS_OLD_AS_TORCH.fullmatch, others))
    is_old_enough = all(map(is_in_baseline, re.findall(r"Name: ((?:GLIBCXX|CXXABI|GCC)_\S+)", said)))
    if not (is_portable and is_old_enough and all(name[:2] == "2." for name in versions)):
        return f"linux_{machine}"
    newest = max([BASELINE["GLIBC"][1] if others else 0, *(int(version.split(".")[1]) for version in versions)])
    return f"manylinux_2_{next((minor for minor in _POLICIES if minor >= newest), newest)}_{machine}"


def _needs(libraries: Sequence[Path], cxx: Compiler) -> str:
    return readelf(cxx, "--dynamic", "--version-info", *map(str, libraries)) if libraries else ""


def _beyond_glibc(needs: str) -> list[str]:
    return [name for name in re.findall(r"\(NEEDED\).*\[(.*)\]", needs) if not _GLIBC.fullmatch(name)]
