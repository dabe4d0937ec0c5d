"""torch's headers, precompiled once for each toolchain and kept in the cache for every project.

What is precompiled is the run of system headers that a source starts with, so including that first changes nothing.
gcc checks a precompiled header against the flags and macros of each use, and reads the text if they do not agree.
"""

from __future__ import annotations

import fcntl
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kbuild.engine.cache import private_folder
from kbuild.engine.digests import digest_of
from kbuild.engine.probes import Probe
from kbuild.engine.search_paths import Flags, built_in_folders
from kbuild.engine.steps import Step
from kbuild.plan import runtime_copy
from kbuild.plan.compile_flags import is_for_system_headers
from kbuild.plan.context import RUNTIME_SETTING, Context
from kbuild.plan.requests import Precompile
from kbuild.toolchain.cxx import python_headers

MOST_KEPT = 4  # each takes most of a gigabyte

_FOLDER = "precompiled"  # in the cache and in the workspace
_DIRECTIVE = re.compile(
    r"""(?: \s | //[^\n\\]*\n | /\*(?:[^*]|\*(?!/))*\*/ )*
    \#[ \t]* (?: include[ \t]* (?: <(?P<system>[^>\n]+)> | "(?P<own>[^"\n]+)" )
               | pragma[ \t]+once | (?P<guard>ifndef)[ \t]+(?P<macro>\w+)\s+\#[ \t]*define[ \t]+(?P=macro)[ \t]*$ )""",
    re.VERBOSE | re.M,
)
_HEAVY = re.compile(r"(torch|ATen|c10|pybind11)/.*")
_LIGHT = re.compile(r"[a-z_]+|(Python|cuda|cuda_runtime|cuda_runtime_api|std[a-z]+|math|string|assert)\.h")
_MAX_INCLUDE_DEPTH = 8


class Header(NamedTuple):
    name: str
    text: str
    command: tuple[str, ...]  # that precompiles it
    cache: Path

    @property
    def flags(self) -> tuple[str, ...]:
        """The flags that use it. gcc looks for `NAME.gch` wherever it looks for `NAME`."""
        return ("-iquote", str(self.cache), "-iquote", _FOLDER, "-include", self.name)

    @property
    def files(self) -> dict[str, str]:
        return {f"{_FOLDER}/{self.name}": self.text}


class PrecompiledHeaders:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.users: dict[str, Header] = {}  # by the stem of each step that would use one

    def header_for(self, source: Path, flags: Sequence[str]) -> Header | None:
        context = self.context
        if context.cxx.gcc_major is None or context.launcher or "-include" in flags:  # launchers cannot cache its users
            return None
        includes = context.workspace.remember(f"includes of {source}", partial(_probe, source))["includes"]
        if not includes or self._may_be_shadowed(tuple(flags)):
            return None
        text = "".join(f"#include <{name}>\n" for name in includes)
        command = (*context.cxx.command, *_shared_flags(flags))
        settings = {name: value for name, value in context.cxx_settings.items() if name != RUNTIME_SETTING}
        key = digest_of(text, command, settings, context.torch_settings)
        with suppress(OSError):  # a project builds without a cache
            return Header(f"kbuild-{key}.h", text, command, private_folder(_FOLDER))
        return None

    def _may_be_shadowed(self, flags: tuple[str, ...]) -> bool:
        """Whether a header of the user's has the name of a precompiled one, which gcc would not notice."""
        context, workspace = self.context, self.context.workspace
        built_in = built_in_folders(context.cxx.command, workspace.remember)
        homes = [str(context.torch.include_dirs[0]), *(folder for folder in built_in if "c++" in folder)]
        systems = (*built_in, str(python_headers()), runtime_copy.INCLUDE_DIR)
        systems += (f"{context.torch.folder}/", f"{context.torch.folder.parent}/nvidia/")
        systems += (context.nvcc.toolkit,) if context.nvcc else ()
        searched = Flags.of([*context.cxx.command, *flags], workspace.folder).header_folders([])
        own = [str(workspace.folder / each) for each in searched if each != "." and not each.startswith(systems)]
        if not own:
            return False
        return bool(workspace.remember(f"shadowing in {own}", partial(_shadowing_headers, own, homes))["names"])

    def scheduled(self, steps: Sequence[Step], jobs: int) -> list[Step]:
        """The steps, after the precompilations that are worth their time.

        Precompiling takes as long as compiling one source without it. So a header with more users than there are jobs
        is waited for. Any other is precompiled alongside its users, for later builds, and only if a core is free.
        """
        workspace = self.context.workspace
        slow = [step for step in steps if step.headers and "torch" in step.settings]
        stale = [step.stem for step in slow if workspace.why_stale(step, workspace.digests.file)]
        user_counts = Counter(self.users[stem] for stem in stale if stem in self.users)
        added: list[Step] = []
        awaited: dict[Header, str] = {}
        for header, count in user_counts.items():
            compiled, stamp = header.cache / f"{header.name}.gch", f"{_FOLDER}/{header.name}.done"
            with suppress(OSError):
                os.utime(compiled)  # so it is among the last to be dropped
                continue
            if count > jobs:
                awaited[header] = stamp
            elif len(stale) + len(added) >= jobs:
                continue
            workspace.records.pop(stamp, None)
            request = Precompile(header.text, header.command, str(compiled), stamp)
            added.append(self.context.worker(Step("precompile torch's headers", stamp, (stamp,), (), {}), request))
        stamps = {stem: awaited[header] for stem, header in self.users.items() if header in awaited}
        waiting = (
            step._replace(after=(*step.after, stamps[step.stem])) if step.stem in stamps else step for step in steps
        )
        return [*added, *waiting]


def _shared_flags(flags: Sequence[str]) -> list[str]:
    """The flags, without those that differ between projects and mean nothing to system headers."""
    level = [flag for flag in flags if flag.startswith("-O")][-1:]
    unneeded = ("-I", "-O", "-W", "-ffile-prefix-map", "-fdiagnostics")
    return level + [
        flag
        for flag in flags
        if not flag.startswith(unneeded) and (flag[:2] != "-D" or flag == "-D" or is_for_system_headers(flag[2:]))
    ]


def _shadowing_headers(own: list[str], homes: list[str]) -> Probe:
    def names_in(folders: list[str]) -> set[str]:
        return {path.name for folder in map(Path, folders) if folder.is_dir() for path in folder.iterdir()}

    known = names_in(homes)
    found = [name for name in names_in(own) if name in known or (name.endswith(".h") and _LIGHT.fullmatch(name))]
    return Probe({"names": sorted(found)}, [*own, *homes])


def _probe(source: Path) -> Probe:
    read: list[str] = []
    includes = list(_leading_includes(source, read))
    while includes and not _HEAVY.fullmatch(includes[-1]):
        includes.pop()
    return Probe({"includes": includes}, read)


def _leading_includes(path: Path, read: list[str]) -> Iterator[str]:
    """The system headers that a file includes before anything else, following the project's own headers."""
    read.append(str(path))
    text, position = path.read_text(encoding="utf-8-sig", errors="replace"), 0
    while found := _DIRECTIVE.match(text, position):
        position, name = found.end(), found["system"] or found["own"]
        if found["own"] and (path.parent / name).is_file():
            if len(read) < _MAX_INCLUDE_DEPTH:
                yield from _leading_includes(path.parent / name, read)
            return
        if name and (_HEAVY.fullmatch(name) or _LIGHT.fullmatch(name)):
            yield name
        elif name or (found["guard"] and len(read) == 1):
            return


def precompile(request: Precompile) -> None:
    """Precompiles a header, in a worker. After a failure the compiler just reads the text, and reports the fault."""
    import subprocess

    compiled = Path(request.compiled)
    text, partial_file = compiled.with_suffix(".text"), compiled.with_suffix(".partial")
    with suppress(OSError), text.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # another project may be at it
        try:
            if not compiled.exists():
                text.write_text(request.text)
                if subprocess.call([*request.command, "-x", "c++-header", str(text), "-o", str(partial_file)]) == 0:
                    partial_file.replace(compiled)
        finally:
            partial_file.unlink(missing_ok=True)
        for old in sorted(compiled.parent.glob("*.gch"), key=os.path.getmtime)[:-MOST_KEPT]:
            old.unlink()
            old.with_suffix(".text").unlink()
    Path(request.stamp).touch()
