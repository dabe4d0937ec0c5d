"""Finds nvcc, and a host compiler that it accepts."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from kbuild.diagnostics import Diagnostic, Note, UserError, error
from kbuild.engine.plain_paths import is_plain
from kbuild.engine.probes import Probe, Remember, ask, which, words_of
from kbuild.engine.steps import Observer
from kbuild.toolchain.cuda_versions import OLDEST_MAJOR, is_release_of, major_of, version_in, wanted_cuda_version
from kbuild.toolchain.cxx import Compiler, find_cxx, inspect_cxx, installation
from kbuild.toolchain.torch_install import torch_cuda_version

USUAL_HOME = Path("/usr/local/cuda")
DISTRIBUTION_HEADERS = Path("/usr/include")  # where Debian and Ubuntu put those of their toolkit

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

    @property
    def release(self) -> tuple[int, int]:
        major, minor = self.version.split(".")[:2]
        return int(major), int(minor)


class NoToolkit(UserError):
    """No toolkit on this machine will do, so installing one would help."""


def candidates() -> Iterator[Candidate]:
    """Every nvcc that can be found, in order of preference."""
    yield from _installed([(Path(os.environ[name]), f"{name} names it") for name in _home_variables()])
    on_path = which("nvcc")
    if on_path:
        yield Candidate(on_path, "it is on PATH")
    places = [(Path(sys.prefix), "it is in this conda environment")]
    for folder in filter(None, sys.path):
        places += [(home, "pip installed it here") for home in sorted(Path(folder).glob("nvidia/cu[0-9]*"))[::-1]]
    conda = os.environ.get("CONDA_PREFIX")
    if conda:
        places += [(Path(conda), "it is in the active conda environment")]
    numbered = sorted(USUAL_HOME.parent.glob(f"{USUAL_HOME.name}-[0-9]*"), key=version_in, reverse=True)
    yield from _installed([*places, *((home, "it is in the usual place") for home in (USUAL_HOME, *numbered))])

    from kbuild.toolchain.conda import installed_toolkits

    yield from _installed([(home, "kbuild installed it") for home in installed_toolkits()])


def _home_variables() -> list[str]:
    return [name for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)][:1]


def _installed(places: list[tuple[Path, str]]) -> Iterator[Candidate]:
    for home, reason in places:
        program = which(str(home / "bin" / "nvcc"))
        if program:
            yield Candidate(program, reason)


def find_nvcc(remember: Remember, without_cuda: str, version: str | None = None) -> Nvcc:
    """The nvcc to build with.

    `without_cuda` is how the caller's user asks for the CPU back end alone, and `version` is their `cuda-version`.
    """
    named = _named_host(remember)
    # A fatbin holds no code for the host, so one from this machine's compiler serves every target.
    host = named or find_cxx(remember)
    chosen, facts = _choose(host, remember, without_cuda, wanted_cuda_version(version))
    if not _accepts(facts, host):
        other = None if named else _accepted_gcc(facts, remember)
        if other is None:
            newest = facts["newest_gcc"]
            takes = f"gcc {_OLDEST_GCC} to {newest}" if host.gcc_major else f"clang up to {facts['newest_clang']}"
            raise error(
                f"nvcc {facts['version']} takes {takes}, but {host.program} is {host.version}",
                help=f"install g++-{newest}, or name another compiler in CUDAHOSTCXX; or use `{without_cuda}`",
            )
        host = other
    return Nvcc(*chosen, facts["version"], facts["toolkit"], tuple(facts["architectures"]), facts["identity"], host)


def find_or_install_nvcc(remember: Remember, without_cuda: str, version: str | None, observer: Observer) -> Nvcc:
    """Like `find_nvcc`, but a version that was asked for and is not on this machine comes from conda-forge."""
    try:
        return find_nvcc(remember, without_cuda, version)
    except NoToolkit:
        from kbuild.toolchain.conda import find_installer, install_toolkit

        wanted, installer = wanted_cuda_version(version), find_installer()
        if wanted is None or installer is None:
            raise
    install_toolkit(wanted, installer, observer)
    return find_nvcc(remember, without_cuda, version)


def _choose(
    host: Compiler, remember: Remember, without_cuda: str, wanted: str | None
) -> tuple[Candidate, dict[str, Any]]:
    """The first toolkit of the wanted version; or else CUDA_HOME's, the first of torch's major version, or the first.

    Code from torch's major version runs on every driver that torch does.
    """
    or_cpu = f"; or build for the CPU alone with `{without_cuda}`"
    for name in _home_variables():
        if not which(str(Path(os.environ[name], "bin", "nvcc"))):
            notes = [Note(f"without {name}, kbuild would use {each.program}") for each in list(candidates())[:1]]
            raise error(f"{name} is {os.environ[name]}, which has no bin/nvcc", None, _INSTALL + or_cpu, *notes)
    torch_cuda = None if wanted or _home_variables() else torch_cuda_version()
    preferred = wanted or (torch_cuda and str(major_of(torch_cuda)))
    why = f"CUDA {wanted} was asked for" if wanted else f"torch is built for CUDA {preferred} too"
    passed_over: list[tuple[Candidate, dict[str, Any]]] = []
    for candidate, facts in _probed(host, remember):
        if major_of(facts["version"]) >= OLDEST_MAJOR and (not preferred or is_release_of(facts["version"], preferred)):
            reason = f"{candidate.reason}, and {why}" if preferred and passed_over else candidate.reason
            return candidate._replace(reason=reason), facts
        passed_over.append((candidate, facts))
        if _home_variables() and not wanted:
            break
    if wanted:
        seen = {facts["toolkit"]: Note(f"{facts['toolkit']} has CUDA {facts['version']}") for _, facts in passed_over}
        advice = "install it, or put micromamba, mamba or conda on PATH, and a build gets it from conda-forge"
        message = f"CUDA {wanted} was asked for, and no such toolkit was found"
        raise NoToolkit(Diagnostic(message, None, advice + or_cpu, tuple(seen.values())))
    for candidate, facts in passed_over:
        if major_of(facts["version"]) >= OLDEST_MAJOR:
            return candidate, facts
    message = "the CUDA back end needs nvcc, and none was found"
    if passed_over:
        candidate, facts = passed_over[0]
        message = f"{candidate.program} is nvcc {facts['version']}, and kbuild needs {OLDEST_MAJOR}.0 or later"
    raise NoToolkit(Diagnostic(message, None, _INSTALL + or_cpu))


def _probed(host: Compiler, remember: Remember) -> Iterator[tuple[Candidate, dict[str, Any]]]:
    """The candidates, each with what it says of itself. Only the first one must work."""
    for position, candidate in enumerate(candidates()):
        try:
            yield candidate, remember(f"nvcc {candidate.program}", partial(_probe, candidate.program, host))
        except UserError:
            if position == 0:
                raise


def _named_host(remember: Remember) -> Compiler | None:
    for variable in ("CUDAHOSTCXX", "NVCC_CCBIN"):
        name = os.environ.get(variable)
        if name:
            program = which(name) or which(f"{name}/g++")
            if program:
                return inspect_cxx((program,), f"{variable} names it", remember)
            raise error(f"{variable} names `{name}`, which is not a program")
    return None


def _accepts(facts: dict[str, Any], host: Compiler) -> bool:
    if "allow-unsupported-compiler" in " ".join(words_of("NVCC_PREPEND_FLAGS") + words_of("NVCC_APPEND_FLAGS")):
        return True
    if host.gcc_major is None:
        return not facts["newest_clang"] or major_of(host.version.removeprefix("clang ")) <= facts["newest_clang"]
    return not facts["newest_gcc"] or _OLDEST_GCC <= host.gcc_major <= facts["newest_gcc"]


def _accepted_gcc(facts: dict[str, Any], remember: Remember) -> Compiler | None:
    names = [*(f"g++-{major}" for major in range(facts["newest_gcc"] or 0, _OLDEST_GCC - 1, -1)), "g++"]
    found = [(program, "it is the newest gcc on PATH that nvcc takes") for program in map(which, names) if program]
    found += [(str(path), "it came with nvcc") for path in sorted(Path(facts["toolkit"]).glob("bin/*g++"))]
    compilers = (inspect_cxx((program,), reason, remember) for program, reason in found)
    return next((each for each in compilers if each.gcc_major and _accepts(facts, each)), None)


def header_folders(toolkit: Path) -> list[Path]:
    """The folders in which a toolkit may keep its headers."""
    return [toolkit / "include", *toolkit.glob("targets/*/include"), DISTRIBUTION_HEADERS]


def _probe(program: str, host: Compiler) -> Probe:
    version = re.search(r"release \S+ V([0-9]+\S*)", ask(program, "--version"))
    if version is None:
        raise error(f"{program} does not answer like nvcc")
    real = Path(program).resolve()
    if not real.with_name("nvcc.profile").exists():  # a wrapper script, so ask where it leads
        ccbin = ["-ccbin", host.program] if is_plain(host.program) else []
        found = re.search(r"^#\$ _HERE_=(.*)$", ask(program, *ccbin, "--dryrun", "-E", "probe.cu"), re.M)
        real = Path(found[1], "nvcc").resolve() if found else real
    toolkit = real.parent.parent
    configs = list(filter(Path.is_file, (folder / "crt/host_config.h" for folder in header_folders(toolkit))))[:1]
    config = configs[0].read_bytes() if configs else b""
    newest_gcc = re.search(rb"#if __GNUC__ > (\d+)", config)
    rejected_clang = re.search(rb"#if \(__clang_major__ >= +(\d+)", config)
    watched = [program, str(real), *map(str, configs), *map(str, toolkit.glob("nvvm/bin/cicc"))]
    facts = {
        "version": version[1],
        "toolkit": str(toolkit),
        "architectures": sorted(set(re.findall(r"'sm_(\d+[a-z]?)'", ask(program, "--help")))),
        "newest_gcc": int(newest_gcc[1]) if newest_gcc else None,
        "newest_clang": int(rejected_clang[1]) - 1 if rejected_clang else None,
        "identity": installation(watched),
    }
    return Probe(facts, watched)
