"""`kbuild build` and `kbuild clean`."""

from __future__ import annotations

import glob
import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kbuild.build.archs import Arch
from kbuild.build.digests import digest_of
from kbuild.build.extension import Config
from kbuild.build.lock import locked
from kbuild.build.plan import Plan
from kbuild.build.steps import Observer, Step
from kbuild.build.workspace import Workspace, open_workspace
from kbuild.build.writing import PARTIAL, write_atomically, write_if_changed
from kbuild.compiler.options import BACKENDS
from kbuild.diagnostics import UserError, error
from kbuild.manifest.project import Project, read_project
from kbuild.package.contents import Contents, wheel_contents

WORKSPACE, DIST = ".kbuild", "dist"

_METADATA, _WHEEL_NAME = "package/metadata.pickle", "package/wheel-name"
_UNLISTED_NAME = "package/unlisted/wheel-name"


class Overrides(NamedTuple):
    """What the command line says, over the manifest."""

    backends: Sequence[str] = ()
    cuda_archs: Sequence[Arch] = ()
    checked: bool = False
    jobs: int | None = None

    def applied_to(self, config: Config) -> Config:
        return config._replace(
            backends=tuple(backend for backend in BACKENDS if backend in (self.backends or config.backends)),
            cuda_archs=tuple(self.cuda_archs or config.cuda_archs),
            checked=self.checked,
        )


class Built(NamedTuple):
    project: Project
    wheel: Path
    plan: Plan


@contextmanager
def built_project(root: Path, overrides: Overrides, observer: Observer, in_dist: bool = True) -> Iterator[Built]:
    """No other build touches the wheel until the block ends. An installer's wheel is kept out of dist/."""
    with open_workspace(root / WORKSPACE, root, observer) as workspace:
        write_if_changed(workspace.folder / ".gitignore", b"*\n")
        project = None
        try:
            project = read_project(root)
            built = _build(workspace, project, overrides, in_dist)
        except BaseException:
            # An older wheel must not pass for the result of this build.
            with suppress(OSError):
                _remove(_wheels(root, project, any_version=False) if in_dist else [])
            raise
        yield built


def _build(workspace: Workspace, project: Project, overrides: Overrides, in_dist: bool) -> Built:
    plan = Plan(workspace, overrides.applied_to(project.config), "--backend cpu")
    torch_version = plan.torch.version if project.needs_torch else None
    contents = wheel_contents(project, torch_version)
    plan.build(project.extensions, overrides.jobs, _metadata_step(plan, project, torch_version))
    settings = {
        "kbuild": workspace.kbuild_version,
        "the project's folder": str(project.root),
        "the list of the package's files": ascii(contents.copied),
        "the list of executable files": ascii([name for name, path in contents.copied.items() if _is_program(path)]),
        "the list of modules and variants": ascii(
            (contents.libraries, contents.bound, contents.generated, contents.top_level)
        ),
    }
    inputs = (_METADATA, *contents.libraries.values(), *contents.bound.values(), *contents.copied.values())
    name_file = _WHEEL_NAME if in_dist else _UNLISTED_NAME
    destination = project.root / DIST if in_dist else (workspace.folder / name_file).parent
    action = partial(_write_wheel, plan, project, contents, destination, name_file)
    workspace.update([Step("package the wheel", name_file, (name_file,), inputs, settings, action=action)])
    return Built(project, destination / (workspace.folder / name_file).read_text(), plan)


def _is_program(path: str) -> bool:
    return bool(Path(path).stat().st_mode & 0o100)


def _metadata_step(plan: Plan, project: Project, torch_version: str | None) -> Step:
    def write() -> list[str]:
        import pickle

        from kbuild.package.metadata import wheel_metadata

        metadata = wheel_metadata(project, torch_version, plan.config.checked)
        write_atomically(plan.workspace.folder / _METADATA, pickle.dumps(tuple(metadata)))
        return []

    files = metadata_files(project)
    settings = {
        "kbuild": plan.workspace.kbuild_version,
        "the package's metadata": digest_of(project.package.value, files),
        "torch": f"{torch_version} for {sys.version}" if torch_version else "",
        "checked": str(plan.config.checked).lower(),
    }
    return Step("write the metadata", "package/metadata", (_METADATA,), files, settings, action=write)


def metadata_files(project: Project) -> tuple[str, ...]:
    table = project.package
    named = [table.child("readme"), table.child("readme").child("file"), table.child("license").child("file")]
    names = [node.value for node in named if isinstance(node.value, str)]
    patterns = table.child("license-files").value
    for pattern in patterns if isinstance(patterns, list) else ():
        names += sorted(glob.glob(str(pattern), root_dir=project.root, recursive=True))  # noqa: PTH207
    return tuple(path for name in names if os.path.isfile(path := str(project.root / name)))  # noqa: PTH113


def _write_wheel(plan: Plan, project: Project, contents: Contents, destination: Path, name_file: str) -> list[str]:
    import pickle

    from kbuild.package.tags import ELF, platform_tag
    from kbuild.package.wheel import Member, wheel_bytes

    folder = plan.workspace.folder
    stem, python_tag, dist_info = pickle.loads((folder / _METADATA).read_bytes())
    members = {name: Member(text.encode()) for name, text in contents.generated.items()}
    members |= {name: Member(Path(path).read_bytes(), _is_program(path)) for name, path in contents.copied.items()}
    members |= {name: Member((folder / path).read_bytes(), True) for name, path in contents.libraries.items()}
    members |= {name: Member((folder / path).read_bytes()) for name, path in contents.bound.items()}
    libraries = [folder / path for path in contents.libraries.values()]
    for name, path in contents.copied.items():
        _require_shippable(os.path.relpath(path, project.root), members[name].data, python_tag)
        libraries += [Path(path)] * members[name].data.startswith(ELF)
    tag = f"{python_tag}-{platform_tag(libraries, plan.cxx)}"
    packaged = {f"{project.import_name}/{name}": member for name, member in members.items()}
    packaged |= {name: Member(text.encode()) for name, text in contents.top_level.items()}
    wheel = destination / f"{stem}-{tag}.whl"
    write_atomically(wheel, wheel_bytes(stem, tag, packaged, dist_info))
    _remove([other for other in _wheels_like(wheel, any_version=name_file == _UNLISTED_NAME) if other != wheel])
    _remove(list(destination.glob(f".*{PARTIAL}")))  # a killed build's
    write_atomically(folder / name_file, wheel.name.encode())
    return [str(wheel)]


def _require_shippable(name: str, data: bytes, python_tag: str) -> None:
    from kbuild.package.secrets import holds_private_key

    if holds_private_key(data):
        raise error(f"{name} holds a private key, and would go into the wheel", help="move it out of the package")
    if python_tag.endswith("abi3") and re.search(r"\.cpython-[^/]*\.so$", name):
        raise error(f"{name} serves one version of Python, but the wheel is for all", help="move it out of the package")


def _wheels_like(wheel: Path, any_version: bool = False) -> list[Path]:
    """kbuild's wheels beside it of the same package and, but for what follows a `+`, the same version."""
    from kbuild.package.wheel import made_by_kbuild

    def identity(path: Path) -> list[str]:
        return re.split(r"[-+]", path.name)[: 1 if any_version else 2]

    return [path for path in wheel.parent.glob("*.whl") if identity(path) == identity(wheel) and made_by_kbuild(path)]


def _wheels(root: Path, project: Project | None, any_version: bool) -> list[Path]:
    """A manifest that cannot be read leaves only the last build to say which wheels are the project's."""
    from packaging.utils import canonicalize_name
    from packaging.version import InvalidVersion, Version

    names = []
    if any_version or project is None:
        with suppress(OSError, ValueError):
            names.append(Path((root / WORKSPACE / _WHEEL_NAME).read_text()).name)
    if project:
        with suppress(InvalidVersion):
            name, version = (project.package.value[key] for key in ("name", "version"))
            names.append(f"{canonicalize_name(name).replace('-', '_')}-{Version(version)}")
    return sorted({path for name in names for path in _wheels_like(root / DIST / name, any_version)})


def _remove(paths: Sequence[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)


def clean(root: Path, observer: Observer) -> list[Path]:
    """Gives what it removed."""
    project = None
    with suppress(UserError):
        project = read_project(root)
    removed = [*_wheels(root, project, any_version=True), *(root / DIST).glob(f".*{PARTIAL}")]
    _remove(removed)
    if removed:
        with suppress(OSError):  # it holds the user's own files
            (root / DIST).rmdir()
    folder = root / WORKSPACE
    if folder.is_symlink():
        folder.unlink()
        removed.append(folder)
    elif folder.is_dir():
        with locked(folder, observer):
            shutil.rmtree(folder)
        removed.append(folder)
    return removed
