"""The host's side of the toolchain: the C++ compiler, Python's headers, and a launcher."""

from __future__ import annotations

import os
import re
import shlex
import sys
import sysconfig
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kbuild.diagnostics import error
from kbuild.engine.digests import digest, digest_of
from kbuild.engine.probes import Probe, Remember, ask, which, words_of
from kbuild.toolchain.processors import MACHINES, own_machine

# Such a Python has no stable ABI, so what is built for it serves its version alone.
FREE_THREADED = "t" in sys.abiflags
LIMITED_API = "0x030A0000"  # Python 3.10's
LIMITED_API_FLAGS = () if FREE_THREADED else (f"-DPy_LIMITED_API={LIMITED_API}",)

_WRAPPERS = ("ccache", "sccache", "distcc")
_HEAD_BYTES = 1 << 16


class Compiler(NamedTuple):
    command: tuple[str, ...]
    version: str
    gcc_major: int | None  # None for clang
    identity: str  # differs between installations of one version
    reason: str
    machine: str | None = None  # that it compiles for, if kbuild knows it

    @property
    def program(self) -> str:
        """The compiler's path, without the launcher that CXX may start with."""
        return next((word for word in self.command if Path(word).name not in _WRAPPERS), self.command[0])


def installation(paths: Sequence[str]) -> str:
    """A digest that tells installations apart by their programs' sizes and first bytes, which hold the build id.

    Times play no part, since CI installs the same toolchain afresh for each run.
    """
    found = []
    for path in paths:
        with Path(path).open("rb") as file:
            found.append((os.fstat(file.fileno()).st_size, digest(file.read(_HEAD_BYTES))))
    return digest_of(found)[:8]


def readelf(cxx: Compiler, *arguments: str) -> str:
    return ask(which("readelf") or ask(*cxx.command, "-print-prog-name=readelf").strip(), "--wide", *arguments)


def find_cxx(remember: Remember) -> Compiler:
    """The compiler for this machine."""
    named = _named_cxx(remember)
    if named and named.machine in (None, own_machine()):
        return named
    for name in ("g++", "c++", "clang++"):
        program = which(name)
        if program:
            return inspect_cxx((program,), "it is on PATH", remember)
    raise error("no C++ compiler was found", help="install g++ (`apt install g++`), or name a compiler in CXX")


def find_cxx_for(machine: str, remember: Remember) -> Compiler:
    """The compiler for a machine, which may be this one."""
    named = _named_cxx(remember)
    if machine == own_machine():
        if named and named.machine not in (None, machine):
            raise error(f"CXX compiles for {named.machine}", help=f"unset it, or build with `--target {named.machine}`")
        return find_cxx(remember)
    if named and named.machine == machine:
        return named
    for name in (f"{machine}-linux-gnu-g++", f"{machine}-conda-linux-gnu-g++"):
        program = which(name)
        if program:
            return inspect_cxx((program,), "it is on PATH", remember)
    package = f"g++-{machine.replace('_', '-')}-linux-gnu"
    advice = f"install one (`apt install {package}`), or name it in CXX"
    raise error(f"no C++ compiler for {machine} was found", help=advice)


def _named_cxx(remember: Remember) -> Compiler | None:
    words = words_of("CXX")
    if not words:
        return None
    program = which(words[0])
    if program:
        return inspect_cxx((program, *words[1:]), "CXX names it", remember)
    raise error(f"CXX names `{words[0]}`, which is not a program")


def inspect_cxx(command: tuple[str, ...], reason: str, remember: Remember) -> Compiler:
    facts = remember(f"C++ {shlex.join(command)}", partial(_probe_cxx, command))
    return Compiler(command, facts["version"], facts["gcc_major"], facts["identity"], reason, facts["machine"])


def _probe_cxx(command: tuple[str, ...]) -> Probe:
    said = ask(*command, "-v", "-dM", "-E", "-x", "c++", os.devnull)
    macros = dict(re.findall(r"^#define (\w+) (.*)$", said, re.M))
    if "__GNUC__" not in macros:
        raise error(f"{command[0]} is neither gcc nor clang")
    if "__clang__" in macros:
        version, gcc_major = f"clang {macros['__clang_major__']}.{macros['__clang_minor__']}", None
    else:
        version, gcc_major = f"gcc {macros['__GNUC__']}.{macros['__GNUC_MINOR__']}", int(macros["__GNUC__"])
    # The program that does the work, which a wrapper script hides.
    behind = re.findall(r'^ "?(/.*?)"? (?:-E|-cc1) ', said, re.M)
    watched = [command[0], *filter(os.path.isfile, behind)]
    machine = next((name for name in MACHINES if f"__{name}__" in macros), None)
    facts = {"version": version, "gcc_major": gcc_major, "identity": installation(watched), "machine": machine}
    return Probe(facts, watched)


def find_launcher(words: Sequence[str]) -> tuple[str, ...]:
    if not words:
        return ()
    program = which(words[0])
    if program:
        return (program, *words[1:])
    raise error(f"the launcher `{words[0]}` is not on PATH", help="install it, or remove `launcher` from [build]")


def python_headers() -> Path:
    folder = Path(sysconfig.get_path("include"))
    if not (folder / "Python.h").is_file():
        package = f"python{sysconfig.get_python_version()}-dev"
        raise error(f"Python's headers are not in {folder}", help=f"install them: `apt install {package}`")
    return folder


def python_config_for(machine: str) -> tuple[str, bytes]:
    """The name and the text of a header that lets this Python's headers serve another machine.

    What the stable ABI takes from pyconfig.h is the same on x86-64 and AArch64, but Debian's includes one by machine.
    """
    name = f"python{sysconfig.get_python_version()}/pyconfig.h"
    own = Path(sys.base_prefix, f"include/{own_machine()}-linux-gnu", name)
    return f"{machine}-linux-gnu/{name}", os.fsencode(f'#include "{own}"\n')
