"""What the user asked to have built: the extensions, and the settings that hold for all of them."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from kbuild import runtime
from kbuild.compiler.options import BACKENDS, Backend, BoundsChecks, EntryPoint, Located, Options, tangent_name
from kbuild.diagnostics import error
from kbuild.engine.digests import digest_of
from kbuild.plan.conditions import Choices, Condition, holds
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
    bounds_checks: BoundsChecks = True
    matrix_layout: str = MATRIX_LAYOUTS[0]
    instruction_sets: tuple[str, ...] | None = None  # for vectorised CPU kernels; None for all
    target: str | None = None  # the machine, if it is not this one
    launcher: tuple[str, ...] = ()
    nvcc_flags: tuple[str, ...] = ()


class Uses(NamedTuple):
    """What hand-written sources need, as far as their text tells."""

    torch: bool = False  # any header of torch's, pybind11's or Python's
    libtorch: bool = False  # one that is neither stable nor header-only
    own_module: bool = False  # they may define a Python module or operators
    # The sources that may expect torch's headers to bring these, which are slow to read.
    complex_numbers: frozenset[Path] = frozenset()
    large_headers: frozenset[Path] = frozenset()  # of the standard library
    heavy: frozenset[Path] = frozenset()  # the sources that include a large library of templates


class PackagedHeaders(NamedTuple):
    requirement: Located
    folder: str  # from site-packages


class Native(NamedTuple):
    """A module's hand-written CUDA and C++, or one group of it. A group with no sources stands for all of them."""

    sources: tuple[Path, ...] = ()  # a module's include those of its groups
    cxx_flags: tuple[str, ...] = ()
    nvcc_flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    library_dirs: tuple[str, ...] = ()
    packaged_headers: tuple[PackagedHeaders, ...] = ()
    # A module has these three only from its groups, since its own are for Slang too.
    defines: tuple[tuple[str, str], ...] = ()
    include_dirs: tuple[str, ...] = ()
    cuda_archs: tuple[Arch, ...] = ()  # in place of the build's
    when: Condition = ()
    groups: tuple[Native, ...] = ()
    relocatable: bool = False  # its device code
    uses: Uses = Uses()

    def selected(self, choices: Choices) -> Native:
        """What is left of it in one build. A source stays if it is in no group, or in one whose condition holds."""
        groups = tuple(group for group in self.groups if holds(group.when, choices))
        dropped = {source for group in self.groups for source in group.sources}
        dropped -= {source for group in groups for source in group.sources}
        return self._replace(sources=tuple(each for each in self.sources if each not in dropped), groups=groups)

    def for_source(self, source: Path | None) -> Native:
        """It with the settings of the source's groups added; or for None, as for the link, those of all groups."""
        whole = self._replace(groups=())
        for group in self.groups:
            if source is None or source in group.sources or not group.sources:
                whole = whole._replace(
                    **{name: getattr(whole, name) + getattr(group, name) for name in _ADDED_BY_GROUPS},
                    cuda_archs=group.cuda_archs or whole.cuda_archs,
                )
        return whole

    @property
    def has_cuda(self) -> bool:
        return any(source.suffix == ".cu" for source in self.sources)

    @property
    def is_for_debugging(self) -> bool:
        whole = self.for_source(None)
        return any(flag.startswith("-g") for flag in whole.cxx_flags + whole.nvcc_flags)


_ADDED_BY_GROUPS = (
    *("cxx_flags", "nvcc_flags", "link_flags", "libraries", "library_dirs"),
    *("packaged_headers", "defines", "include_dirs"),
)
_TARGET_VERSION = re.compile(r"-DTORCH_TARGET_VERSION=\(?0[xX]([0-9a-fA-F]{15,16})")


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
        return self.native.uses.own_module

    @property
    def has_host_code(self) -> bool:
        """Whether any hand-written code in it runs on the host."""
        return self.has_own_module or any(source.suffix != ".cu" for source in self.native.sources)

    @property
    def needs_torch(self) -> bool:
        """Whether building it needs torch to be installed."""
        return self.abi == "torch" or self.native.uses.torch

    @property
    def is_portable(self) -> bool:
        """Whether its sources include torch's headers under the stable ABI, and so get the portable ones."""
        return self.abi == "stable" and self.native.uses.torch

    @property
    def oldest_torch(self) -> tuple[int, int]:
        """The release that it needs under the stable ABI, which its own `TORCH_TARGET_VERSION` can raise."""
        native = self.native.for_source(None)
        defines = (f"-D{name}={value}" for name, value in self.defines + native.defines)
        targets = filter(None, map(_TARGET_VERSION.match, (*defines, *native.cxx_flags, *native.nvcc_flags)))
        return max([runtime.OLDEST_TORCH, *(divmod(int(each[1], 16) >> 48, 256) for each in targets)])

    @property
    def memory_per_job(self) -> int:
        """The memory to allow each compiler. Hand-written CUDA may be as heavy with templates as torch's headers."""
        return MEMORY_PER_JOB["torch" if self.native.has_cuda else self.abi]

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
    def loader(self) -> str:
        return f"{self.folder}/loader.so"

    @property
    def operators(self) -> str:
        return f"{self.folder}/operators.py"

    @property
    def stub(self) -> str:
        return f"{self.folder}/stub.pyi"

    def options(self, config: Config) -> Options:
        """The compiler's options for each of its Slang sources."""
        parts = [(part, each.dtypes) for each in self.entry_points for part in (each, each.backward) if part]
        second_order = sorted({each.kernel.text for each in self.entry_points if each.needs_tangent})
        derived = {each.kernel.text for each in self.entry_points if not each.has_own_backward}
        return Options(
            defines=self.defines,
            include_dirs=self.include_dirs,
            backends=config.backends,
            checked=config.checked,
            line_info=config.line_info,
            optimise=config.optimise,
            instances=tuple(sorted({(part.kernel.text, dtype.text) for part, dtypes in parts for dtype in dtypes})),
            entry_kernels=tuple(sorted({*(part.kernel.text for part, _ in parts), *map(tangent_name, second_order)})),
            plain_functions=tuple(sorted({part.kernel.text for part, _ in parts if not part.has_launch})),
            row_major=config.matrix_layout == "row-major",
            bounds_checks=config.bounds_checks,
            hand_derived=tuple(sorted({each.kernel.text for each in self.entry_points} - derived)),
            second_order=tuple(second_order),
        )


def require_slang(source: Path) -> None:
    if source.suffix in NATIVE_SUFFIXES:
        message = f"{source.name}: CUDA and C++ sources are not supported here"
        raise error(message, help="list it in a manifest's `sources`, and run `kbuild build`")


@cache
def plain_name(text: str) -> str:
    """A name made from `text` that is valid for a file and a C identifier, and differs for different texts."""
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', Path(text).stem)[:40].strip('_')}_{digest_of(text)[:10]}".lstrip("_")
