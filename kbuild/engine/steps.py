"""The steps that a build is made of, and the observer that is told of their progress."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from kbuild.diagnostics import Diagnostic, Remark


class Search(NamedTuple):
    """How a step's compiler or linker looks for files that the plan does not know of."""

    command: tuple[str, ...]  # or those of its words that lead to them
    compiler: tuple[str, ...]  # the C++ compiler behind it
    is_nvcc: bool = False
    fixed: tuple[str, ...] = ()  # the toolchain's folders, where no new file is expected
    ignored: tuple[str, ...] = ()  # prefixes of paths that the step's settings stand for


class Step(NamedTuple):
    """One command or action of a build, with all that decides its outputs.

    Paths are absolute, or relative to the workspace. Those of a command's outputs need no quoting.
    """

    name: str  # as people see it
    stem: str  # unique: the step's log, depfile and report are named after it
    outputs: tuple[str, ...]
    inputs: tuple[str, ...]
    settings: Mapping[str, str]  # whatever else decides the outputs, under the name that `--explain` gives it
    command: tuple[str, ...] = ()  # run by ninja, in the workspace
    action: Callable[[], Sequence[str]] | None = None  # or run in this process; returns any further outputs
    files: Callable[[], Mapping[str, bytes]] = dict  # written before the command runs
    launcher: tuple[str, ...] = ()
    source: str | None = None  # a generated file: empty if there is nothing to compile; see `flags_file`
    parts: int = 1  # how many threads nvcc could use
    weight: int = 0  # heavier steps start first, so that no core waits at the end for one long compile
    shared: bool = False  # its one output depends on no project, so the cache keeps it for all
    after: tuple[str, ...] = ()  # outputs that must be there first, but are inputs only if it reads them
    headers: Search | None = None  # those that it read are in its `depfile`, if it wrote one
    libraries: Search | None = None
    help: str | None = None  # for an error that the compiler finds

    @property
    def log(self) -> str:
        return f"{self.stem}.log"

    @property
    def report(self) -> str:
        return f"{self.stem}.report"


def flags_file(source: str) -> str:
    """The file that holds those flags for a generated source that only the front end can know."""
    return f"{source}.flags"


def depfile(stem: str) -> str:
    return f"{stem}.d"


def tracking_flags(stem: str) -> tuple[str, ...]:
    return "-MD", "-MF", depfile(stem)


class Report(NamedTuple):
    """What a step found out by running: its diagnostics, the files that it read or missed, and its remarks."""

    diagnostics: tuple[Diagnostic, ...] = ()
    read: tuple[str, ...] = ()
    absent: tuple[str, ...] = ()  # looked for, in vain unless it was there before the build
    remarks: tuple[Remark, ...] = ()


class Ran(NamedTuple):
    name: str
    reason: str
    cached: bool = False


class Observer:
    """Receives a build's progress. This base class ignores it."""

    explains = False  # only then does it hear of remarks

    def waiting(self, folder: str) -> None:
        pass

    def installing(self, what: str) -> None:
        pass

    def starting(self, most_steps: int) -> None:
        pass

    def finished(self, ran: Ran) -> None:
        pass

    def optimised(self, module: str, remarks: Sequence[Remark]) -> None:
        pass

    def ended(self) -> None:
        pass

    def looked_at(self, files: Callable[[], Mapping[str, str | None]]) -> None:
        """Called when a build ends, even in failure, with a function that lists the user's files and their digests."""

    def warning(self, diagnostic: Diagnostic) -> None:
        pass
