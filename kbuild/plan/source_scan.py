"""Tells from the text of hand-written sources what they need, before any compiler has run."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from kbuild.plan.extension import Uses

_COMMENT = re.compile(rb"//[^\n]*|/\*.*?\*/", re.S)
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*[<"]([^>"\n\0]+)', re.M)
_TORCH_HEADER = re.compile(rb"(torch|ATen|c10|THC|pybind11)/|Python\.h$")
_STABLE_HEADER = re.compile(rb"torch/(headeronly|csrc/stable|csrc/inductor/aoti_torch)/|Python\.h$")
_MODULE = re.compile(rb"PYBIND11_MODULE|TORCH_LIBRARY|RegisterOperators|PyInit_")
# What a source may get through torch's headers, from others that are slow to read.
_FROM_SLOW_HEADERS = re.compile(
    rb"complex|Complex|COMPLEX|thrust|cuda::std|chrono|fstream|_distribution|mt19937|random_device|setw|setprecision"
    rb"|std::(deque|list|queue|priority_queue|stack|thread|this_thread)|namespace std\b"
)


def scan_sources(sources: Sequence[Path], include_dirs: Sequence[str]) -> Uses:
    """What the sources and the project's headers mention. It follows every `#include`, whatever `#if` says."""
    uses_torch = uses_libtorch = defines_module = uses_slow_headers = False
    for text, unresolved in _files(sources, include_dirs):
        of_torch = list(filter(_TORCH_HEADER.match, unresolved))
        uses_torch |= bool(of_torch)
        uses_libtorch |= not all(map(_STABLE_HEADER.match, of_torch))
        defines_module = defines_module or bool(_MODULE.search(text))
        uses_slow_headers = uses_slow_headers or bool(_FROM_SLOW_HEADERS.search(text))
    return Uses(uses_torch, uses_libtorch, uses_torch and defines_module, uses_slow_headers)


def first_mention(pattern: re.Pattern[bytes], sources: Sequence[Path], include_dirs: Sequence[str]) -> str | None:
    """The first match in the sources and the project's headers."""
    matches = (pattern.search(text) for text, _ in _files(sources, include_dirs))
    return next((found[0].decode() for found in matches if found), None)


def _files(sources: Sequence[Path], include_dirs: Sequence[str]) -> Iterator[tuple[bytes, list[bytes]]]:
    """The text of each file, and those of its includes that lead out of the project."""
    waiting, seen = list(sources), set(sources)
    while waiting:
        path = waiting.pop()
        with suppress(OSError):  # the compiler will say so
            text, unresolved = _COMMENT.sub(b" ", path.read_bytes().removeprefix(b"\xef\xbb\xbf")), []
            for name in _INCLUDE.findall(text):
                header = _find(name.decode(errors="surrogateescape"), [path.parent, *map(Path, include_dirs)])
                if header is None:
                    unresolved.append(name)
                elif header not in seen:
                    seen.add(header)
                    waiting.append(header)
            yield text, unresolved


def _find(name: str, folders: Sequence[Path]) -> Path | None:
    for folder in folders:
        with suppress(OSError):
            if (folder / name).is_file():
                return (folder / name).resolve()
    return None
