"""Finds nvcc, and a host compiler that it accepts."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kbuild.build.plain_paths import is_plain
from kbuild.build.toolchain import Compiler, Remember, ask, inspect_cxx, installation, which, words_of
from kbuild.build.workspace import Probe
from kbuild.diagnostics import Note, error

USUAL_HOME = Path("/usr/local/cuda")
PIP_TOOLKIT = "cuda-toolkit[nvcc,cccl]==13.0.*"  # as in the `cuda` extra

_OLDEST_GCC = 7  # the first with C++17
_INSTALL = "install a CUDA toolkit (kbuild's `cuda` extra brings one from pip) or point CUDA_HOME at one"


class Candidate(NamedTuple):
    program: str
    reason: str


class Nvcc(NamedTuple):
    program: str
    reason: str
    version: str
    toolkit: str  # the folder that holds the real bin/nvcc
    architectures: tuple[str, ...]  # "80", "90a"
    identity: str
    host: Compiler


def candidates() -> Iterator[Candidate]:
    """Every nvcc in sight, the preferred one first."""
    yield from _installed([(Path(os.environ[name]), f"{name} names it") for name in _homes()])
    if on_path := which("nvcc"):
        yield Candidate(on_path, "it is on PATH")
    places = [(Path(sys.prefix), "it is in this conda environment")]
    for folder in filter(None, sys.path):
        places += [(home, "pip installed it here") for home in sorted(Path(folder).glob("nvidia/cu[0-9]*"))[::-1]]
    if conda := os.environ.get("CONDA_PREFIX"):
        places += [(Path(conda), "it is in the active conda environment")]
    yield from _installed([*places, (USUAL_HOME, "it is in the usual place")])


def _homes() -> list[str]:
    return [name for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)][:1]


def _installed(places: list[tuple[Path, str]]) -> Iterator[Candidate]:
    for home, reason in places:
        if program := which(str(home / "bin" / "nvcc")):
            yield Candidate(program, reason)


def find_nvcc(cxx: Compiler, remember: Remember, without_cuda: str) -> Nvcc:
    """`without_cuda` is how the caller's user asks for the CPU back end alone."""
    chosen = next(candidates(), None)
    advice = f"{_INSTALL}; or build for the CPU alone with `{without_cuda}`"
    for name in _homes():
        if not which(str(Path(os.environ[name], "bin", "nvcc"))):
            notes = [Note(f"without {name}, kbuild would use {chosen.program}")] if chosen else []
            raise error(f"{name} is {os.environ[name]}, which has no bin/nvcc", None, advice, *notes)
    if chosen is None:
        raise error("the CUDA back end needs nvcc, and none was found", help=advice)
    named = _named_host(remember)
    host = named or cxx
    facts = remember(chosen.program, partial(_probe, chosen.program, host))
    newest = facts["newest_gcc"]
    unchecked = "allow-unsupported-compiler" in " ".join(words_of("NVCC_PREPEND_FLAGS") + words_of("NVCC_APPEND_FLAGS"))
    if host.gcc_major and newest and not unchecked and not _OLDEST_GCC <= host.gcc_major <= newest:
        other = None if named else _accepted_gcc(newest, remember)
        if other is None:
            raise error(
                f"nvcc {facts['version']} takes gcc {_OLDEST_GCC} to {newest}, but {host.program} is {host.version}",
                help=f"install g++-{newest}, or name another compiler in CUDAHOSTCXX; or use `{without_cuda}`",
            )
        host = other
    return Nvcc(*chosen, facts["version"], facts["toolkit"], tuple(facts["architectures"]), facts["identity"], host)


def _named_host(remember: Remember) -> Compiler | None:
    for variable in ("CUDAHOSTCXX", "NVCC_CCBIN"):
        if name := os.environ.get(variable):
            if program := which(name) or which(f"{name}/g++"):
                return inspect_cxx((program,), f"{variable} names it", remember)
            raise error(f"{variable} names `{name}`, which is not a program")
    return None


def _accepted_gcc(newest: int, remember: Remember) -> Compiler | None:
    for major in range(newest, _OLDEST_GCC - 1, -1):
        if program := which(f"g++-{major}"):
            return inspect_cxx((program,), "it is the newest gcc on PATH that nvcc takes", remember)
    return None


def _probe(program: str, host: Compiler) -> Probe:
    version = re.search(r"release \S+ V(\S+)", ask(program, "--version"))
    if version is None:
        raise error(f"{program} does not answer like nvcc")
    real = Path(program).resolve()
    if not real.with_name("nvcc.profile").exists():  # a wrapper script, so ask where it leads
        ccbin = ["-ccbin", host.program] if is_plain(host.program) else []
        found = re.search(r"^#\$ _HERE_=(.*)$", ask(program, *ccbin, "--dryrun", "-E", "probe.cu"), re.M)
        real = Path(found[1], "nvcc").resolve() if found else real
    toolkit = real.parent.parent
    configs = [*toolkit.glob("include/crt/host_config.h"), *toolkit.glob("targets/*/include/crt/host_config.h")]
    newest = re.search(rb"#if __GNUC__ > (\d+)", configs[0].read_bytes()) if configs else None
    watched = [program, str(real), *map(str, configs[:1]), *map(str, toolkit.glob("nvvm/bin/cicc"))]
    facts = {
        "version": version[1],
        "toolkit": str(toolkit),
        "architectures": sorted(set(re.findall(r"'sm_(\d+[a-z]?)'", ask(program, "--help")))),
        "newest_gcc": int(newest[1]) if newest else None,
        "identity": installation(watched),
    }
    return Probe(facts, watched)
