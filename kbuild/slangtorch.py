"""slangtorch's interface: `import kbuild.slangtorch as slangtorch`."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from kbuild import loading
from kbuild.diagnostics import error
from kbuild.loading import StrPath
from kbuild.plan.defines import parse_define
from kbuild.plan.extension import MATRIX_LAYOUTS

__all__ = ["clearPersistentShaderCache", "clearSessionShaderCache", "clearShaderCaches", "loadModule"]

# These choose how hard slangc works or what it says, and never what a kernel computes.
_IGNORED_FLAGS = ("-O", "-g", "-W", "-verbose-paths")
_IGNORED_FLAGS_WITH_VALUE = ("-warnings-disable",)
_LAYOUT_FLAGS = {f"-matrix-layout-{layout}": layout for layout in MATRIX_LAYOUTS}


class _SlangFlags(NamedTuple):
    defines: dict[str, str]
    include_dirs: list[str]
    line_directives: bool
    matrix_layout: str


def loadModule(
    fileName: StrPath,
    skipSlang: bool | None = None,
    verbose: bool = False,
    defines: Mapping[str, object] | None = {},
    includePaths: Iterable[StrPath] | None = [],
    skipNinjaCheck: bool = False,
    slangGenLineInfo: bool = True,
    cudaFastMath: bool = True,
    cudaGenLineInfo: bool = True,
    extraSlangFlags: Sequence[str] | None = [],
    extraCudaFlags: Sequence[str] | None = [],
) -> ModuleType:
    """Builds and imports a Slang file. `skipSlang` and `skipNinjaCheck` do nothing: the check is always made."""
    if skipSlang is not None:
        print("Warning: skipSlang has no effect, since only what changed is rebuilt.", file=sys.stderr)
    flags = _read_slang_flags(extraSlangFlags or [])
    return loading.load(
        fileName,
        defines={name: str(value) for name, value in dict(defines or {}).items()} | flags.defines,
        include_dirs=[*(includePaths or []), *flags.include_dirs],
        fast_math=cudaFastMath,
        line_info=slangGenLineInfo and cudaGenLineInfo and flags.line_directives,
        matrix_layout=flags.matrix_layout,
        nvcc_flags=_nvcc_flags(extraCudaFlags or []),
        checked=os.environ.get("KBUILD_CHECKED") == "1",  # slangtorch has no such argument
        bounds_checks="warn",
        verbose=verbose,
    )


def _read_slang_flags(flags: Sequence[str]) -> _SlangFlags:
    defines, include_dirs, line_directives = [], [], True
    matrix_layout = MATRIX_LAYOUTS[0]
    words = iter(map(os.fspath, flags))
    for flag in words:
        if flag.startswith("-D"):
            defines.append(parse_define(flag[2:].strip() or next(words, "")))
        elif flag.startswith("-I"):
            include_dirs.append(flag[2:].strip() or next(words, ""))
        elif flag == "-line-directive-mode":
            line_directives = next(words, "") != "none"
        elif flag in _LAYOUT_FLAGS:
            matrix_layout = _LAYOUT_FLAGS[flag]
        elif flag in _IGNORED_FLAGS_WITH_VALUE:
            next(words, "")
        elif not flag.startswith(_IGNORED_FLAGS):
            raise error(
                f"kbuild cannot honour `{flag}` in extraSlangFlags, since it does not run slangc",
                help="it takes -D, -I, -line-directive-mode and -matrix-layout-..., "
                "and ignores optimisation, debug and warning levels",
            )
    return _SlangFlags(dict(defines), include_dirs, line_directives, matrix_layout)


def _nvcc_flags(flags: Sequence[str]) -> list[str]:
    """The flags as separate words. slangtorch pastes them into a shell command, so one string may hold several."""
    words = shlex.split(" ".join(flags))
    for index, word in enumerate(words):  # nvcc runs in the cache, not in the caller's folder
        if word.startswith("-I") and word != "-I":
            words[index] = f"-I{Path(word[2:]).absolute()}"
        elif index and words[index - 1] in ("-I", "-isystem"):
            words[index] = str(Path(word).absolute())
    return words


def clearSessionShaderCache() -> None:
    loading.forget_modules()


def clearPersistentShaderCache() -> None:
    loading.clear_cache()


def clearShaderCaches() -> None:
    clearSessionShaderCache()
    clearPersistentShaderCache()
