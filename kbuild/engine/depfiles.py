"""What a C++ compiler or a linker read, and the places where a new file would hide some of that."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from kbuild.engine.plain_paths import LINKS
from kbuild.engine.search_paths import Flags, built_in_folders
from kbuild.engine.steps import Report, Search, Step, depfile, flags_file
from kbuild.engine.workspace import Workspace

_NAMED = re.compile(
    rb"""(?: ^[ \t]*\#[ \t]*include[ \t]* | (?P<test>__has_include)[ \t]*\([ \t]* )
    (?: <(?P<system>[^>\n\0]+)> | "(?P<own>[^"\n\0]+)" | [A-Z] )""",
    re.VERBOSE | re.M,
)


def headers_of(workspace: Workspace, step: Step, search: Search) -> Report:
    folder = workspace.folder
    if not (folder / depfile(step.stem)).exists():
        return Report()
    read = _prerequisites(folder / depfile(step.stem))
    late_flags = (folder / flags_file(step.source)).read_text().split() if step.source else []
    flags = Flags.of([*search.command, *late_flags], folder, search.is_nvcc)
    built_in = built_in_folders(search.compiler, workspace.remember)
    # Of the system's folders, users install only into those under /usr/local.
    fixed = _starts([*search.fixed, *(each for each in built_in if "/local/" not in each)])
    quoted, folders = list(flags.values("-iquote")), [*flags.header_folders(built_in), *search.fixed]

    tried, tested = list[str](), list[str]()
    for path in (path for path in read if not os.path.normpath(path).startswith(fixed)):
        beside = str(Path(path).parent)
        for found in _NAMED.finditer(_contents(folder / path)):
            name = os.fsdecode(found["system"] or found["own"] or b"")
            if name:
                places = [beside, *quoted, *folders] if found["own"] else folders
                for place in [name] if name.startswith("/") else (f"{place}/{name}" for place in places):
                    tried.append(place)
                    if os.path.isfile(folder / place):  # noqa: PTH113 - Path.is_file raises on a name that is too long
                        if found["test"]:
                            tested.append(place)
                        break
            elif beside not in quoted:  # a macro gives the name, which may then be any
                quoted.insert(0, beside)
    tried += _ahead_of(read, [*quoted, *folders], fixed)
    tried = [path for path in tried if not os.path.normpath(path).startswith(fixed)]
    return _report(folder, [*read, *tested, *flags.files], tried, step, search)


def libraries_of(workspace: Workspace, step: Step, search: Search) -> Report:
    folder = workspace.folder
    flags = Flags.of(search.command, folder)
    folders = flags.library_folders(search.compiler)
    read = [word for word in flags.words if not word.startswith("-") and (folder / word).is_file()]
    tried = []
    for name in flags.values("-l"):
        names = [name[1:]] if name.startswith(":") else [f"lib{name}.so", f"lib{name}.a"]
        for place in folders:
            paths = [f"{place}/{each}" for each in names]
            found = [path for path in paths if (folder / path).is_file()]
            tried += paths
            read += found
            if found and (paths[-1] in found or "-Bstatic" not in flags.words):
                break
    return _report(folder, [*read, *flags.files], tried, step, search)


def _prerequisites(listing: Path) -> list[str]:
    # Only the first rule, since -MP adds one for each header. Other white space is part of a name.
    rule = os.fsdecode(listing.read_bytes()).replace("\\\n", " ").partition("\n")[0]
    words = re.findall(r"(?:\\ |[^ ])+", rule.partition(":")[2])
    paths = [re.sub(r"\\([ \t#])", r"\1", word).replace("$$", "$").removeprefix("./") for word in words]
    return [path for path in paths if path != os.devnull]


def _ahead_of(read: Sequence[str], folders: Sequence[str], fixed: tuple[str, ...]) -> Iterator[str]:
    """Each header's name in the folders that are searched before its own."""
    paths, earlier = list(map(os.path.normpath, read)), list[str]()
    for folder in dict.fromkeys(folders):
        for start in _starts([folder]) if earlier else ():
            names = [path.removeprefix(start) for path in paths if path.startswith(start)]
            yield from (f"{place}/{name}" for place in earlier for name in names)
        if not f"{os.path.normpath(folder)}/".startswith(fixed):
            earlier.append(folder)


def _starts(folders: Iterable[str]) -> tuple[str, ...]:
    """The prefixes that the paths of files in these folders may have, since a compiler resolves some links."""
    plain = list(map(os.path.normpath, folders))
    real = (os.path.realpath(folder) for folder in plain if folder.startswith("/"))
    return tuple(dict.fromkeys(f"{folder}/" for folder in (*plain, *real)))


def _report(folder: Path, read: Iterable[str], tried: Iterable[str], step: Step, search: Search) -> Report:
    def outside(paths: Iterable[str]) -> Iterator[str]:
        """The paths outside the workspace. Its own files are inputs already, or follow from the step's settings."""
        for path in dict.fromkeys(paths):
            if path.startswith("../"):
                path = os.path.normpath(os.path.realpath(folder) + f"/{path}")
            if (path.startswith(("/", f"{LINKS}/")) or path in step.after) and not path.startswith(search.ignored):
                yield path

    found = dict.fromkeys(outside(read))
    absent = dict.fromkeys(_first_missing(folder, path) for path in outside(tried) if path not in found)
    return Report(read=tuple(found), absent=tuple(absent))


def _first_missing(folder: Path, path: str) -> str:
    """The outermost part of a path that is missing. It stands for all below it, so a no-op has few files to seek."""
    parent = path.rpartition("/")[0]
    return path if not parent or os.path.exists(folder / parent) else _first_missing(folder, parent)  # noqa: PTH110


def _contents(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""
