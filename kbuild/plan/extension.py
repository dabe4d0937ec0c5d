"""What the user asked to have built: the extensions, and the settings that hold for all of them."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from kbuild.compiler.options import BACKENDS, Backend, EntryPoint, Options
from kbuild.diagnostics import error
from kbuild.engine.digests import digest_of
from kbuild.toolchain.archs import Arch

Abi = Literal["stable", "torch"]
ABIS: tuple[Abi, ...] = ("stable", "torch")
MEMORY_PER_JOB: dict[Abi, int] = {"stable": 1 << 30, "torch": 3 << 30}
MATRIX_LAYOUTS = ("column-major", "row-major")
NATIVE_SUFFIXES = (".cu", ".cpp", ".cc", ".cxx", ".c")


class Config(NamedTuple):
    """What holds for every extension of a build."""

    backends: tuple[Backend, ...] = BACKENDS
    cuda_archs: tuple[Arch, ...] = ()
    gpus: tuple[Arch, ...] = ()  # built for when no architecture is named
    cuda_version: str | None = None  # of the toolkit, such as "12"
    fast_math: bool = False
    checked: bool = False
    line_info: bool = False
    optimise: bool = True
    matrix_layout: str = MATRIX_LAYOUTS[0]
    instruction_sets: tuple[str, ...] | None = None  # for vectorised CPU kernels; None for all
    target: str | None = None  # the machine, if it is not this one
    launcher: tuple[str, ...] = ()
    nvcc_flags: tuple[str, ...] = ()


class Native(NamedTuple):
    """A module's hand-written CUDA and C++."""

    sources: tuple[Path, ...] = ()
    cxx_flags: tuple[str, ...] = ()
    nvcc_flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    library_dirs: tuple[str, ...] = ()
    relocatable: bool = False  # its device code


class Extension(NamedTuple):
    """One library: a module, or one variant of it."""

    name: str  # dotted, as Python knows it
    label: str  # as steps are named
    sources: tuple[Path, ...]  # those in Slang
    defines: tuple[tuple[str, str], ...] = ()
    include_dirs: tuple[str, ...] = ()
    abi: Abi = "stable"
    entry_points: tuple[EntryPoint, ...] = ()
    varied: tuple[str, ...] = ()  # the defines that its module's variants differ in
    native: Native = Native()

    @property
    def has_own_module(self) -> bool:
        """Whether its sources may define a Python module or operators by themselves."""
        return self.abi == "torch" and bool(self.native.sources)

    @property
    def memory_per_job(self) -> int:
        """The memory to allow each compiler. Hand-written CUDA may be as heavy with templates as torch's headers."""
        return MEMORY_PER_JOB["torch" if any(path.suffix == ".cu" for path in self.native.sources) else self.abi]

    @property
    def is_bound(self) -> bool:
        """Whether kbuild has anything to export from it."""
        return bool(self.sources or self.entry_points) or not self.has_own_module

    @property
    def folder(self) -> str:
        return f"modules/{plain_name(self.label)}"

    @property
    def library(self) -> str:
        return f"{self.folder}/library.so"

    @property
    def operators(self) -> str:
        return f"{self.folder}/operators.py"

    @property
    def stub(self) -> str:
        return f"{self.folder}/stub.pyi"

    def options(self, config: Config) -> Options:
        instances = sorted({(each.kernel.text, dtype.text) for each in self.entry_points for dtype in each.dtypes})
        return Options(
            self.defines,
            self.include_dirs,
            config.backends,
            config.checked,
            config.line_info,
            config.optimise,
            tuple(instances),
            tuple(sorted({each.kernel.text for each in self.entry_points})),
            config.matrix_layout == "row-major",
        )


def require_slang(source: Path) -> None:
    if source.suffix in NATIVE_SUFFIXES:
        message = f"{source.name}: CUDA and C++ sources are not supported here"
        raise error(message, help="list it in a manifest's `sources`, and run `kbuild build`")


@cache
def plain_name(text: str) -> str:
    """A name made from `text` that is valid for a file and a C identifier, and differs for different texts."""
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', Path(text).stem)[:40].strip('_')}_{digest_of(text)[:10]}".lstrip("_")
