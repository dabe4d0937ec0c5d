"""The runtime's C++ files, copied into the workspace.

Commands then never say where kbuild is installed, so caches serve every environment and isolated build alike.
"""

from __future__ import annotations

import shutil
from functools import partial
from pathlib import Path

from kbuild import runtime
from kbuild.engine.steps import Step
from kbuild.plan.context import Context
from kbuild.toolchain.cxx import Compiler

_COPY = "runtime/files"

INCLUDE_DIR = f"{_COPY}/include"
GLIBC_HEADER = f"{_COPY}/glibc.h"


def copy_of(path: Path) -> str:
    return f"{_COPY}/{path.relative_to(runtime.FOLDER)}"


def copy_step(context: Context) -> Step:
    action = partial(_copy, context.workspace.folder, context.cxx)
    settings = {"kbuild": context.workspace.kbuild_version, **context.cxx_settings}
    return Step("copy the runtime", _COPY, (GLIBC_HEADER,), (), settings, action=action)


def _copy(folder: Path, cxx: Compiler) -> list[str]:
    from kbuild.toolchain.glibc import baseline_header

    shutil.rmtree(folder / _COPY, ignore_errors=True)
    paths = [path for path in runtime.FOLDER.rglob("*") if path.suffix in (".h", ".cpp", ".c")]
    files = {copy_of(path): path.read_bytes() for path in paths if not path.is_relative_to(runtime.PORTABLE)}
    files[GLIBC_HEADER] = baseline_header(cxx).encode()
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return sorted(files)
