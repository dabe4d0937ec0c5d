"""The toolchain and settings of one build, from which its steps take their commands."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path

from kbuild import runtime
from kbuild.engine.plain_paths import is_plain, plain_folder
from kbuild.engine.search_paths import HEADER_VARIABLES, Flags
from kbuild.engine.steps import Search, Step
from kbuild.engine.workspace import KBUILD_FOLDER, Workspace
from kbuild.plan.conditions import Choices
from kbuild.plan.extension import Config
from kbuild.plan.requests import Request
from kbuild.toolchain.archs import Arch, archs_for_gpus, choose_archs
from kbuild.toolchain.cuda import Nvcc, find_or_install_nvcc
from kbuild.toolchain.cxx import find_cxx_for, find_launcher
from kbuild.toolchain.processors import own_machine
from kbuild.toolchain.torch_install import Torch, find_torch

RUNTIME_SETTING = "kbuild's runtime"

_CXX_VARIABLES = (*HEADER_VARIABLES, "LIBRARY_PATH")
_NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_WORKER = "import gc, sys; gc.disable(); sys.path.append(sys.argv[1]); from kbuild.plan.worker import main; main()"


class Context:
    def __init__(self, workspace: Workspace, config: Config, without_cuda: str) -> None:
        """Finds the tools. `without_cuda` is how the user would ask for the CPU back end alone, for use in errors."""
        self.workspace = workspace
        self.config = config
        self.machine = config.target or own_machine()
        self.cxx = find_cxx_for(self.machine, workspace.remember)
        self.launcher = find_launcher(config.launcher)
        self.nvcc: Nvcc | None = None
        self.archs: list[Arch] = []
        if "cuda" in config.backends:
            self.nvcc = find_or_install_nvcc(workspace.remember, without_cuda, config.cuda_version, workspace.observer)
            asked = config.cuda_archs or archs_for_gpus(config.gpus, self.nvcc)
            self.archs = choose_archs(asked, self.nvcc, self.machine)
        self.math_flags = ("-DKB_FAST_MATH",) if config.fast_math else ()
        python = (os.path.realpath(sys.executable), "-I", "-S", "-X", f"utf8={sys.flags.utf8_mode}")
        self._worker_command = (*python, "-c", _WORKER, str(KBUILD_FOLDER.parent))
        self.cxx_settings = {
            "the C++ compiler": f"{self.cxx.version} ({self.cxx.identity})",
            RUNTIME_SETTING: workspace.digests.tree(runtime.FOLDER)[:12],
            **_variables(_CXX_VARIABLES),
        }

    def choices(self, features: Sequence[str]) -> Choices:
        versions = [self.nvcc.release] if self.nvcc else []
        return Choices(self.config.backends, features, [(arch.major, arch.minor) for arch in self.archs], versions)

    @cached_property
    def torch(self) -> Torch:
        return find_torch(self.workspace.remember)

    @property
    def torch_settings(self) -> dict[str, str]:
        return {"torch": f"{self.torch.version} ({self.torch.identity})"}

    def worker(self, step: Step, request: Request) -> Step:
        """The step, with a command that serves `request` in a new Python process."""
        request_file = f"{step.stem}.request"
        return step._replace(
            settings={"kbuild": self.workspace.kbuild_version, **step.settings},
            command=(*self._worker_command, request_file, step.report),
            files=partial(_pickled, request_file, request),
        )

    def reach(self, folder: str) -> str:
        """A path to `folder` that is safe to give nvcc: the folder's own, or that of a link to it."""
        return plain_folder(folder, self.workspace.folder)

    def reach_file(self, file: Path) -> str:
        return f"{self.reach(str(file.parent))}/{file.name}"

    @cached_property
    def cxx_tracks_headers(self) -> bool:
        """Whether even kbuild's own code may read the user's headers."""
        return Flags.of(self.cxx.command, self.workspace.folder).leads_to_headers

    @cached_property
    def nvcc_tracks_headers(self) -> bool:
        return Flags.of(self.config.nvcc_flags, self.workspace.folder, is_nvcc=True).leads_to_headers

    def nvcc_search(self, command: Sequence[str]) -> Search:
        assert self.nvcc
        return Search(tuple(command), self.nvcc.host.command, True, self._toolkit_headers)

    @cached_property
    def _toolkit_headers(self) -> tuple[str, ...]:
        assert self.nvcc
        toolkit = self.reach(self.nvcc.toolkit)
        roots = (f"{toolkit}/targets/{os.uname().machine.replace('aarch64', 'sbsa')}-linux", toolkit)
        return tuple(f"{root}/{name}" for root in roots for name in ("include", "include/cccl"))

    @cached_property
    def nvcc_program(self) -> tuple[str, ...]:
        """nvcc, with the flags that every use of it needs."""
        assert self.nvcc
        program, host = self.nvcc.program, Path(self.nvcc.host.program)
        if not is_plain(self.nvcc.toolkit) or Path(program).resolve() == Path(self.nvcc.toolkit, "bin/nvcc"):
            # nvcc finds its toolkit beside the path that it was called by.
            program = f"{self.reach(self.nvcc.toolkit)}/bin/nvcc"
        flags = []
        if self.launcher and Path(self.launcher[0]).name == "sccache":
            # It runs the architectures in any order, but nvcc has only the first one write a file that all read.
            flags += ["-Xcicc=--gen_module_id_file"]
        ccbin = self.reach_file(host) if host.is_absolute() else str(host)
        return (program, "-ccbin", ccbin, *flags)

    @property
    def line_info_flags(self) -> list[str]:
        """The flag for line numbers. They put the workspace's path into PTX, where ptxas rejects a quote."""
        if self.config.line_info and '"' not in os.path.realpath(self.workspace.folder):
            return ["-lineinfo"]
        return []

    @cached_property
    def nvcc_settings(self) -> dict[str, str]:
        assert self.nvcc
        return {
            **self.cxx_settings,
            "the C++ compiler": f"{self.nvcc.host.version} ({self.nvcc.host.identity})",
            "nvcc": f"{self.nvcc.version} ({self.nvcc.identity})",
            "cuda-archs": " ".join(map(str, self.archs)),
            "fast-math": str(self.config.fast_math).lower(),
            **_variables(_NVCC_VARIABLES),
        }


def _variables(names: Sequence[str]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}


def _pickled(name: str, request: Request) -> dict[str, bytes]:
    import pickle

    return {name: pickle.dumps(request)}
