"""What the plan asks of a worker process."""

from __future__ import annotations

from typing import NamedTuple

from kbuild.compiler.options import EntryPoint, Options


class Translate(NamedTuple):
    """One Slang source into CUDA, CPU and host code."""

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
    def interface(self) -> str:
        return f"{self.stem}.interface"


class Bind(NamedTuple):
    """A module's table of exports and its entry points."""

    name: str
    interfaces: tuple[str, ...]
    entry_points: tuple[EntryPoint, ...]
    defines: tuple[tuple[str, str], ...]
    varied: tuple[str, ...]
    outputs: tuple[str, str, str]  # as in `Binding`
