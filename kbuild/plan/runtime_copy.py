"""The runtime's C++ files, copied into the workspace.

Commands then never say where kbuild is installed, so caches serve every environment and isolated build alike.
"""

from __future__ import annotations

import shutil
from functools import partial
from pathlib import Path

from kbuild import runtime
from kbuild.engine.steps import Step
from kbuild.engine.workspace import Workspace
from kbuild.toolchain.cxx import Compiler

_ORIGINAL, _COPY = runtime.INCLUDE_DIR.parent, "runtime/files"

INCLUDE_DIR = f"{_COPY}/include"
GLIBC_HEADER = f"{_COPY}/glibc.h"


def copy_of(path: Path) -> str:
    return f"{_COPY}/{path.relative_to(_ORIGINAL)}"


def copy_step(workspace: Workspace, cxx: Compiler, settings: dict[str, str]) -> Step:
    action = partial(_copy, workspace.folder, cxx)
    settings = {"kbuild": workspace.kbuild_version, **settings}
    return Step("copy the runtime", _COPY, (GLIBC_HEADER,), (), settings, action=action)


def _copy(folder: Path, cxx: Compiler) -> list[str]:
    from kbuild.toolchain.glibc import baseline_header

    shutil.rmtree(folder / _COPY, ignore_errors=True)
    paths = [path for path in _ORIGINAL.rglob("*") if path.suffix in (".h", ".cpp", ".c")]
    files = {copy_of(path): path.read_bytes() for path in paths if not path.is_relative_to(runtime.PORTABLE)}
    files[GLIBC_HEADER] = baseline_header(cxx).encode()
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return sorted(files)
