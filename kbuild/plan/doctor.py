"""`kbuild doctor`: what a build would use, and why."""

from __future__ import annotations

import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from kbuild.diagnostics import UserError
from kbuild.engine.cache import cache_folder, size_limit
from kbuild.engine.jobs import available_memory, job_count
from kbuild.engine.ninja import find_ninja
from kbuild.engine.probes import ask, probe_afresh, which
from kbuild.plan.extension import MEMORY_PER_JOB, Config
from kbuild.toolchain.archs import choose_archs
from kbuild.toolchain.conda import find_installer
from kbuild.toolchain.cuda import NoToolkit, Nvcc, candidates, find_nvcc
from kbuild.toolchain.cuda_versions import OLDEST_MAJOR, drivers_for, major_of, oldest_driver, wanted_cuda_version
from kbuild.toolchain.cxx import find_cxx_for, find_launcher, python_headers
from kbuild.toolchain.processors import own_machine
from kbuild.toolchain.torch_install import find_torch, torch_cuda_version


class Finding(NamedTuple):
    subject: str
    lines: list[str]
    blocking: bool = False  # a build would fail


def examine(config: Config, needs_torch: bool) -> Iterator[Finding]:
    checks = [
        ("Python", _python, True),
        ("C++", _cxx, True),
        ("nvcc", lambda: _nvcc(config), "cuda" in config.backends),
        ("ninja", _ninja, True),
        ("launcher", lambda: [" ".join(find_launcher(config.launcher)) or "none"], True),
        ("torch", _torch, needs_torch),
        ("GPUs", lambda: _gpus(config), False),
        ("jobs", _jobs, False),
        ("cache", lambda: [f"{cache_folder()}, up to {size_limit() / (1 << 30):.3g} GiB"], True),
    ]
    for subject, check, needed in checks:
        try:
            yield Finding(subject, check())
        except UserError as problem:
            lines = str(problem).splitlines()
            yield Finding(subject, lines if needed else [f"not needed here ({problem.diagnostics[0].message})"], needed)


def _python() -> list[str]:
    return [f"{platform.python_version()} at {sys.executable}", f"headers in {python_headers()}"]


def _cxx() -> list[str]:
    cxx = find_cxx_for(own_machine(), probe_afresh)
    return [f"{cxx.version} at {cxx.program}, because {cxx.reason}"]


def _find_nvcc(config: Config) -> Nvcc:
    return find_nvcc(probe_afresh, "--backend cpu", config.cuda_version)


def _nvcc(config: Config) -> list[str]:
    try:
        nvcc = _find_nvcc(config)
    except NoToolkit:
        wanted, installer = wanted_cuda_version(config.cuda_version), find_installer()
        if wanted is None or installer is None:
            raise
        return [f"a build will install CUDA {wanted} from conda-forge, with {installer}", _driver_needs(wanted)]
    origin = "TORCH_CUDA_ARCH_LIST" if os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip() else "the default"
    archs = ", ".join(map(str, choose_archs(config.cuda_archs, nvcc)))
    others = {os.path.realpath(each.program): each for each in reversed(list(candidates()))}
    for program in (nvcc.program, f"{nvcc.toolkit}/bin/nvcc"):
        others.pop(os.path.realpath(program), None)
    return [
        f"{nvcc.version} at {nvcc.program}, because {nvcc.reason}",
        f"toolkit in {nvcc.toolkit}",
        f"host compiler {nvcc.host.version} at {nvcc.host.program}, because {nvcc.host.reason}",
        f"architectures {archs}, from {'the manifest' if config.cuda_archs else origin}",
        _driver_needs(nvcc.version),
        *(f"passed over {each.program}, though {each.reason}" for each in reversed(others.values())),
    ]


def _driver_needs(version: str) -> str:
    needs = f"its code needs {drivers_for(version)}"
    if major_of(version) == OLDEST_MAJOR:
        return needs
    return f'{needs}; with cuda-version = "{OLDEST_MAJOR}" in [build], {drivers_for(str(OLDEST_MAJOR))}'


def _ninja() -> list[str]:
    program = find_ninja()
    return [f"{ask(program, '--version').strip()} at {program}"]


def _torch() -> list[str]:
    torch = find_torch(probe_afresh)
    lines = [f"{torch.version} in {torch.folder}"]
    if torch_cuda_version("hip"):
        lines.append("it is built for ROCm: kernels take its CPU tensors, but cannot run on AMD GPUs")
    return lines


def _gpus(config: Config) -> list[str]:
    if not which("nvidia-smi"):
        return ["none of NVIDIA's found; a build needs none"]
    lines = ask("nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader").splitlines()
    driver = re.search(r", ([0-9]+)[0-9.]*$", lines[0]) if lines else None
    with suppress(UserError):  # the finding on nvcc tells of it
        version = _find_nvcc(config).version
        if driver and int(driver[1]) < (oldest_driver(version) or 0):
            lines.append(f"driver {driver[1]} is too old for code from nvcc {version}")
    return lines


def _jobs() -> list[str]:
    jobs, cores = job_count(MEMORY_PER_JOB["stable"]), len(os.sched_getaffinity(0))
    return [f"{jobs}, with {cores} cores and {available_memory() / (1 << 30):.1f} GiB of memory available"]
