"""What the plan asks of a worker process."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from kbuild.compiler.options import EntryPoint, Options

if TYPE_CHECKING:
    from kbuild.toolchain.cxx import Compiler


class Translate(NamedTuple):
    """A request to translate one Slang source into CUDA, CPU and host code."""

    source: str
    root: str  # messages name files relative to it
    options: Options
    symbol: str
    stem: str  # of the files below

    @property
    def cuda(self) -> str:
        return f"{self.stem}.cu"

    @property
    def cpu(self) -> str:
        return f"{self.stem}.cpu.cpp"

    @property
    def host(self) -> str:
        return f"{self.stem}.host.cpp"

    @property
    def checks(self) -> str:
        return f"{self.stem}.checks.cpp"

    @property
    def interface(self) -> str:
        return f"{self.stem}.interface"


class Bind(NamedTuple):
    """A request to write a module's table of exports and its entry points."""

    name: str
    interfaces: tuple[str, ...]
    entry_points: tuple[EntryPoint, ...]
    defines: tuple[tuple[str, str], ...]
    varied: tuple[str, ...]
    outputs: tuple[str, str, str]  # as in `Binding`
    descriptions: tuple[str, ...] | None  # of its CUDA and C++ sources; None if it has none
    backends: tuple[str, ...]
    has_own_module: bool  # its sources may define a Python module too


class Export(NamedTuple):
    """A request to write a Slang source's header."""

    source: str
    root: str
    options: Options
    header: str


class ListKernels(NamedTuple):
    """A request to find which of some names are those of Slang kernels."""

    interfaces: tuple[str, ...]
    names: tuple[str, ...]
    output: str


class Describe(NamedTuple):
    """A request for the signatures of the entry points in one CUDA or C++ source, and a wrapper that builds them."""

    source: str  # as the compiler can reach it
    shown: str
    root: str
    symbol: str
    stem: str  # of the files below
    is_cuda: bool
    is_needed_anyway: bool  # or else the wrapper is empty if the source has none of them
    defines: tuple[tuple[str, str], ...]
    wanted: tuple[tuple[str, str], ...]  # as `wanted_names` gives them
    slang_kernels: str | None  # the output of a `ListKernels`
    command: tuple[str, ...]  # the compiler and its flags
    cxx: Compiler

    @property
    def signatures(self) -> str:
        return f"{self.stem}.signatures"

    @property
    def wrapper(self) -> str:
        return f"{self.stem}.wrapper.{'cu' if self.is_cuda else 'cpp'}"


class Precompile(NamedTuple):
    text: str
    command: tuple[str, ...]
    compiled: str  # in the cache
    stamp: str


class WriteBaseline(NamedTuple):
    cxx: Compiler
    folder: str


class WriteDriverStub(NamedTuple):
    cxx: Compiler
    path: str
    toolkit: str


Request = Translate | Bind | Export | ListKernels | Describe | Precompile | WriteBaseline | WriteDriverStub
