"""Where compilers and linkers look for files, as their flags and the environment say."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kbuild.engine.probes import Probe, Remember, ask, words_of

HEADER_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH")

_LONG_NAMES = {
    "--include-path": "-I",
    "--include-directory": "-I",
    "--include-directory-after": "-idirafter",
    "--system-include": "-isystem",
    "--pre-include": "-include",
    "--include": "-include",
    "--library-path": "-L",
    "--library": "-l",
}
_HEADER_OPTIONS = ("-iquote", "-I", "-isystem", "-idirafter", "-include", "-imacros")
_FORWARDING = ("-Xcompiler", "--compiler-options", "-Xpreprocessor", "-Xlinker")
_FILES_OF_OPTIONS = ("--options-file", "-optf")


class Flags(NamedTuple):
    words: list[str]  # with what is passed on to another tool first, as nvcc orders them
    files: list[str]  # that held some of them
    has_lists: bool  # a value may be several, with commas between

    @staticmethod
    def of(command: Sequence[str], folder: Path, is_nvcc: bool = False) -> Flags:
        """Parses a command line that runs in `folder`."""
        if is_nvcc:
            command = [*words_of("NVCC_PREPEND_FLAGS"), *command, *words_of("NVCC_APPEND_FLAGS")]
        own, forwarded, files = list[str](), list[str](), list[str]()
        pending = list(reversed(command))
        while pending:
            word = pending.pop()
            option, equals, value = word.partition("=")
            if option in (*_FORWARDING, *_FILES_OF_OPTIONS) and not equals and pending:
                value = pending.pop()
            if option in _FORWARDING or word.startswith(("-Wp,", "-Wl,")):
                passed = value if option in _FORWARDING else word[4:]
                (forwarded if is_nvcc else own).extend(re.findall(r"[^, ]+" if is_nvcc else r"[^,]+", passed))
            elif option in _FILES_OF_OPTIONS or word.startswith("@"):
                name = value if option in _FILES_OF_OPTIONS else word[1:]
                if name not in files:
                    files.append(name)
                    with suppress(OSError, ValueError):  # the compiler will say what is wrong
                        pending += reversed(shlex.split((folder / name).read_text()))
            else:
                own += [_LONG_NAMES[option], *[value] * len(equals)] if option in _LONG_NAMES else [word]
        return Flags(forwarded + own, files, is_nvcc)

    def values(self, option: str) -> Iterator[str]:
        words = iter(self.words)
        for word in words:
            if word.startswith(option):
                value = word.removeprefix(option).removeprefix("=") or next(words, "")
                yield from filter(None, value.split(",") if self.has_lists else [value])

    @property
    def leads_to_headers(self) -> bool:
        """Whether these, or the environment, let the user's headers into code that names none."""
        in_flags = self.files or any(word.startswith(_HEADER_OPTIONS) for word in self.words)
        return bool(in_flags) or any(map(os.environ.get, HEADER_VARIABLES))

    def header_folders(self, built_in: Sequence[str]) -> list[str]:
        """The folders searched for `<name>`, in order. For `"name"`, those of `-iquote` come first."""
        is_c = "c" in self.values("-x")
        system = [*self.values("-isystem"), *_listed("C_INCLUDE_PATH" if is_c else "CPLUS_INCLUDE_PATH"), *built_in]
        system = _distinct([*system, *self.values("-idirafter")])
        # A system folder keeps its place, whatever else names it.
        return [each for each in _distinct([*self.values("-I"), *_listed("CPATH")]) if each not in system] + system

    def library_folders(self, compiler: Sequence[str]) -> list[str]:
        """The folders searched for libraries, in order. The compiler knows where those of LIBRARY_PATH stand."""
        found = re.search(r"^libraries: =?(.*)$", ask(*compiler, "-print-search-dirs"), re.M)
        folders = _distinct([*self.values("-L"), *(found[1].split(":") if found else ()), *_listed("LIBRARY_PATH")])
        return list(dict.fromkeys(map(os.path.normpath, [*folders, "/usr/local/lib"])))


def built_in_folders(compiler: tuple[str, ...], remember: Remember) -> list[str]:
    """The folders of the compiler's own headers and the system's, in order."""
    return list(remember(f"header folders of {shlex.join(compiler)}", partial(_probe, compiler))["folders"])


def _probe(compiler: tuple[str, ...]) -> Probe:
    unset = [word for variable in HEADER_VARIABLES for word in ("-u", variable)]
    said = ask("env", *unset, *compiler, "-v", "-E", "-x", "c++", os.devnull)
    listed = said.partition("#include <...> search starts here:")[2].partition("End of search list.")[0]
    named = _distinct(Flags.of(compiler, Path()).values("-I"))  # CXX may hold flags
    folders = _distinct(filter(None, map(str.strip, listed.splitlines())))
    return Probe({"folders": [folder for folder in folders if folder not in named]}, compiler[:1])


def _listed(variable: str) -> list[str]:
    return [folder for folder in os.environ.get(variable, "").split(os.pathsep) if folder]


def _distinct(folders: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(folder.rstrip("/") or "/" for folder in folders))
