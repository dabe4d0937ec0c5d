"""Stub libraries, which have the names of a real library's symbols and none of its code. They serve only to link."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from kbuild.engine.probes import ask
from kbuild.toolchain.cuda import header_folders
from kbuild.toolchain.cxx import Compiler, readelf

_SECTIONS = {"function": ".text", "object": ".data", "tls_object": '.section .tdata,"awT"'}
_KINDS = {"FUNC": "function", "IFUNC": "function", "OBJECT": "object", "TLS": "tls_object"}
_DEFINED = re.compile(
    r" (FUNC|IFUNC|OBJECT|TLS) +\w+ +\w+ +(?:\[\w+\] +)?\d+ (\w+)@@?([A-Z]+(?:_[A-Z]+)?_[\d.]+)$", re.M
)


class Symbol(NamedTuple):
    name: str
    kind: str = "function"
    version: str | None = None  # such as "GLIBC_2.17"


def versioned_symbols(cxx: Compiler, library: str) -> list[Symbol]:
    """Every public version of every symbol in the compiler's own copy of a library; none if it has no such library."""
    path = ask(*cxx.command, f"-print-file-name={library}").strip()
    listing = readelf(cxx, "--dyn-syms", path) if Path(path).is_absolute() else ""
    return [Symbol(name, _KINDS[kind], version) for kind, name, version in _DEFINED.findall(listing)]


def write_stub(cxx: Compiler, path: Path, soname: str, symbols: Iterable[Symbol]) -> None:
    lines, versions = ['.section .note.GNU-stack,"",%progbits'], defaultdict(list)
    for name, kind, version in symbols:
        lines.append(f"{_SECTIONS[kind]}\n.globl {name}\n.type {name}, %{kind}\n.size {name}, 1\n{name}: .byte 0")
        if version:
            versions[version].append(name)
    source, script = path.with_suffix(".s"), path.with_suffix(".map")
    path.parent.mkdir(parents=True, exist_ok=True)
    source.write_text("\n".join([*lines, ""]))
    script.write_text("".join(f"{version} {{ global: {'; '.join(names)}; }};\n" for version, names in versions.items()))
    flags = [f"-Wl,--version-script={script}"] if versions else []
    ask(*cxx.command, "-shared", "-nostdlib", f"-Wl,-soname,{soname}", *flags, str(source), "-o", str(path))


def write_driver_stub(cxx: Compiler, path: Path, toolkit: Path) -> None:
    """Writes a stub of libcuda with the functions that the toolkit's headers name."""
    folders = header_folders(toolkit)
    folder = next((each for each in folders if (each / "cuda.h").is_file()), folders[0])
    text = "".join(header.read_text(errors="replace") for header in [folder / "cuda.h", *folder.glob("cuda[A-Z]*.h")])
    names = sorted(set(re.findall(r"\bcu[A-Z]\w+", text)))
    # With a default stream for each thread, macros paste these endings on.
    whole = dict.fromkeys(name + ending for name in names for ending in ("", "_ptds", "_ptsz"))
    write_stub(cxx, path, "libcuda.so.1", map(Symbol, whole))
