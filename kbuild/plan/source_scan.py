"""Tells from the text of hand-written sources what they need, before any compiler has run."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kbuild.plan.extension import Uses

_COMMENT = re.compile(rb"//[^\n]*|/\*.*?\*/", re.S)
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*[<"]([^>"\n\0]+)', re.M)
_TORCH_HEADER = re.compile(rb"(torch|ATen|c10|THC|pybind11)/|Python\.h$")
_STABLE_HEADER = re.compile(rb"torch/(headeronly|csrc/stable|csrc/inductor/aoti_torch)/|Python\.h$")
_MODULE = re.compile(rb"PYBIND11_MODULE|TORCH_LIBRARY|RegisterOperators|PyInit_")
# What a source may get through torch's headers, from others that are slow to read.
_COMPLEX_NUMBERS = re.compile(rb"complex|Complex|COMPLEX|thrust|cuda::std")
_FROM_LARGE_HEADERS = re.compile(
    rb"(?<!<)(?:chrono|fstream)|_distribution|mt19937|random_(?:device|engine)|set(?:w|fill|precision)\b"
    rb"|std::(?:deque|list|queue|priority_queue|stack|thread|this_thread)|namespace std\b"
)
_HEAVY_LIBRARY = re.compile(rb"(?:cub|thrust|cutlass|cute)/")


class _File(NamedTuple):
    text: bytes  # without comments
    own_includes: list[Path]
    other_includes: list[bytes]  # which lead out of the project


def scan_sources(sources: Sequence[Path], include_dirs: Sequence[str]) -> Uses:
    """What the sources and the project's headers mention. It follows every `#include`, whatever `#if` says."""
    files = _files(sources, include_dirs)
    of_torch = [name for file in files.values() for name in file.other_includes if _TORCH_HEADER.match(name)]
    if not of_torch:
        return Uses()
    return Uses(
        torch=True,
        libtorch=not all(map(_STABLE_HEADER.match, of_torch)),
        own_module=any(_MODULE.search(file.text) for file in files.values()),
        complex_numbers=frozenset(sources) & _mentioning(_COMPLEX_NUMBERS, files),
        large_headers=frozenset(sources) & _mentioning(_FROM_LARGE_HEADERS, files),
        heavy=frozenset(sources) & _mentioning(_HEAVY_LIBRARY, files),
    )


def first_mention(pattern: re.Pattern[bytes], sources: Sequence[Path], include_dirs: Sequence[str]) -> str | None:
    """The first match in the sources and the project's headers."""
    matches = (pattern.search(file.text) for file in _files(sources, include_dirs).values())
    return next((found[0].decode() for found in matches if found), None)


def _mentioning(pattern: re.Pattern[bytes], files: Mapping[Path, _File]) -> set[Path]:
    """The files that have a match, or include one that has."""
    found = {path for path, file in files.items() if pattern.search(file.text)}
    while more := {path for path in files.keys() - found if not found.isdisjoint(files[path].own_includes)}:
        found |= more
    return found


def _files(sources: Sequence[Path], include_dirs: Sequence[str]) -> dict[Path, _File]:
    files: dict[Path, _File] = {}
    waiting = list(sources)
    while waiting:
        path = waiting.pop()
        if path not in files:
            files[path] = _read(path, [path.parent, *map(Path, include_dirs)])
            waiting += files[path].own_includes
    return files


def _read(path: Path, folders: Sequence[Path]) -> _File:
    text = b""
    with suppress(OSError):  # the compiler will say so
        text = _COMMENT.sub(b" ", path.read_bytes().removeprefix(b"\xef\xbb\xbf"))
    places = {name: _find(name.decode(errors="surrogateescape"), folders) for name in _INCLUDE.findall(text)}
    return _File(text, list(filter(None, places.values())), [name for name, place in places.items() if not place])


def _find(name: str, folders: Sequence[Path]) -> Path | None:
    for folder in folders:
        with suppress(OSError):
            if (folder / name).is_file():
                return (folder / name).resolve()
    return None
