"""Keeps a library that is built on a new system loadable on an old one."""

from __future__ import annotations

import re
from collections import defaultdict
from pathlib import Path

from kbuild.engine.probes import ask
from kbuild.toolchain.cxx import Compiler, readelf

BASELINE = (2, 28)  # what torch's own wheels need

_RETYPED = re.compile("totalorder|u?fromfp")  # their old versions have other signatures


def baseline_header(cxx: Compiler) -> str:
    """The text of a header that binds each function of libm to the newest version that the baseline has.

    glibc gives a function a new version when it rewrites it (`exp` in 2.29), and the linker would pick that one.
    """
    libm = ask(*cxx.command, "-print-file-name=libm.so.6").strip()
    symbols = readelf(cxx, "--dyn-syms", libm) if Path(libm).is_absolute() else ""
    versions: dict[str, list[tuple[int, ...]]] = defaultdict(list)
    for name, version in re.findall(r" \d+ (\w+)@@?GLIBC_([\d.]+)$", symbols, re.M):
        versions[name].append(tuple(map(int, version.split("."))))
    lines = []
    for name, known in sorted(versions.items()):
        if min(known) <= BASELINE < max(known) and not _RETYPED.match(name):
            chosen = max(version for version in known if version <= BASELINE)
            lines.append(f'__asm__(".symver {name}, {name}@GLIBC_{".".join(map(str, chosen))}");\n')
    return "".join(lines)
