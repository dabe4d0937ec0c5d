"""Gathers a finished build's files into its wheel."""

from __future__ import annotations

import os
import pickle
import re
from pathlib import Path

from kbuild.diagnostics import error
from kbuild.engine.atomic_files import write_atomically
from kbuild.manifest.project import Project
from kbuild.package.secrets import holds_private_key
from kbuild.package.wheel.archive import Member, wheel_bytes
from kbuild.package.wheel.contents import Contents, is_program
from kbuild.package.wheel.tags import ELF, platform_tag
from kbuild.plan.context import Context


def write_wheel(context: Context, project: Project, contents: Contents, metadata: Path, destination: Path) -> Path:
    """Writes the wheel into `destination`, and returns its path. `metadata` is a pickle of a `Metadata`'s fields."""
    folder = context.workspace.folder
    stem, python_tag, dist_info = pickle.loads(metadata.read_bytes())
    members = {name: Member(text.encode()) for name, text in contents.generated.items()}
    members |= {name: Member(Path(path).read_bytes(), is_program(path)) for name, path in contents.copied.items()}
    members |= {name: Member((folder / path).read_bytes(), True) for name, path in contents.libraries.items()}
    members |= {name: Member((folder / path).read_bytes()) for name, path in contents.bound.items()}
    built, copied = [folder / path for path in contents.libraries.values()], []
    for name, path in contents.copied.items():
        _require_shippable(os.path.relpath(path, project.root), members[name].data, python_tag)
        if members[name].data.startswith(ELF):
            copied.append(Path(path))
    tag = f"{python_tag}-{platform_tag(built, copied, context.cxx, context.machine, project.is_pinned)}"
    packaged = {os.path.normpath(f"{project.import_name}/{name}"): member for name, member in members.items()}
    wheel = destination / f"{stem}-{tag}.whl"
    write_atomically(wheel, wheel_bytes(stem, tag, packaged, dist_info))
    return wheel


def _require_shippable(name: str, data: bytes, python_tag: str) -> None:
    if holds_private_key(data):
        raise error(f"{name} holds a private key, and would go into the wheel", help="move it out of the package")
    if python_tag.endswith("abi3") and re.search(r"\.cpython-[^/]*\.so$", name):
        raise error(f"{name} serves one version of Python, but the wheel is for all", help="move it out of the package")
