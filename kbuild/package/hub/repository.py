"""`kbuild build --format kernels`: a wheel's package in the layout of Hugging Face's `kernels` library."""

from __future__ import annotations

import base64
import hashlib
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name
from pyproject_metadata import StandardMetadata

from kbuild.diagnostics import Diagnostic, error
from kbuild.engine.atomic_files import partial_beside
from kbuild.engine.digests import digest, digest_of
from kbuild.engine.steps import Observer
from kbuild.manifest.project import Project, read_project
from kbuild.package.building import Built, Overrides, built_project
from kbuild.package.hub.relative_imports import with_relative_imports
from kbuild.package.outputs import HUB_REPOSITORY, hub_variants
from kbuild.package.wheel.archive import Member, dist_info_of, members_in, members_of, write_members
from kbuild.package.wheel.contents import wheel_contents
from kbuild.package.wheel.metadata import read_metadata
from kbuild.toolchain.cuda_versions import served_majors
from kbuild.toolchain.cxx import FREE_THREADED

_METADATA = "metadata.json"
# The only packages that `kernels` lets a kernel depend on, and its names for them.
_DEPENDENCIES = {"einops": "einops", "helion": "helion", "apache-tvm-ffi": "tvm-ffi"}


class Repository(NamedTuple):
    built: Built
    folder: Path
    variants: list[str]
    changed: bool


def build_repository(root: Path, overrides: Overrides, observer: Observer) -> Repository:
    """Builds the project, and writes a folder for each build of torch that it serves."""
    try:
        _require_loadable(read_project(root))
        with built_project(root, overrides, observer, in_dist=False) as built:
            return _write(built, observer)
    except Exception:
        for outdated in hub_variants(root, overrides.machine):  # they must not pass for this build's
            shutil.rmtree(outdated, ignore_errors=True)
        raise


def _require_loadable(project: Project) -> None:
    if FREE_THREADED:
        message = "`kernels` loads one build in every Python, but this Python is free-threaded"
        raise error(message, help="use a Python that has the GIL, or build a wheel")
    for module in project.modules:
        if module.default.abi != "stable":
            message = f"`kernels` loads one build in every Python, but `{module.name.text}` uses the torch ABI"
            raise error(message, module.name.span, "use the stable ABI, or build a wheel")
        if module.default.has_own_module:
            message = f"`kernels` may load a package twice under other names, which `{module.name.text}` cannot be"
            raise error(
                message, module.name.span, "give it entry points in place of its own bindings, or build a wheel"
            )
    for name in project.python.places.keys() - {project.import_name}:
        raise error(f"`kernels` imports one package, but `{name}` lies outside it", help="build a wheel")
    if len(project.import_name) < 2:
        raise error("`kernels` needs a name of two characters or more", project.package.child("name").span)


def _write(built: Built, observer: Observer) -> Repository:
    root, metadata = built.project.root, read_metadata(built.project)
    files = _package_files(built)
    description = _description(built, metadata, files, observer)
    variants, changed = _variants(built), False
    for outdated in hub_variants(root, built.context.machine):
        if outdated.name not in variants:
            shutil.rmtree(outdated)
            changed = True
    for name, backend in variants.items():
        text = json.dumps({**description, "backend": backend}, indent=2) + "\n"
        changed |= _replace_folder(root / HUB_REPOSITORY / "build" / name, {**files, _METADATA: Member(text.encode())})
    return Repository(built, root / HUB_REPOSITORY, list(variants), changed)


def _variants(built: Built) -> dict[str, dict[str, object]]:
    """The back end of each folder. Its name says which builds of torch may load it.

    The code uses nothing of CUDA but the driver, so it suits every minor version, and later major ones.
    """
    context, backends = built.context, dict[str, dict[str, object]]()
    for major in served_majors(context.nvcc.version) if context.nvcc else ():
        backends[f"cu{major}0"] = {"type": "cuda", "archs": list(map(str, context.archs))}
    if "cpu" in context.config.backends:
        backends["cpu"] = {"type": "cpu"}
    framework = "torch-stable-abi{}{}".format(*built.project.oldest_torch)
    return {f"{framework}-{name}-{context.machine}-linux": backend for name, backend in backends.items()}


def _package_files(built: Built) -> dict[str, Member]:
    package, whole = built.project.import_name, members_of(built.wheel)
    files = members_in(package, whole)
    for name, member in files.items():
        if name.endswith(".py") and package.encode() in member.data:
            files[name] = member._replace(data=with_relative_imports(member.data, package, name.count("/")))
    if _METADATA in files:
        raise error(f"{package}/{_METADATA} has a name that `kernels` needs", help="rename it")
    if not files["__init__.py"].data.strip():
        files["__init__.py"] = Member(_exports(built.project).encode())
    _name_libraries_by_content(files, built.project)
    licences = {name: Member(data) for name, data in dist_info_of(whole).items() if name.startswith("licenses/")}
    return licences | files


def _name_libraries_by_content(files: dict[str, Member], project: Project) -> None:
    """Puts a digest into each library's name, or a process that loads a rebuild would get the old one by its path."""
    contents = wheel_contents(project, None)
    for old in contents.libraries:
        new = old.replace(".", f"-{digest(files[old].data)[:8]}.", 1)
        files[new] = files.pop(old)
        for name in contents.generated:
            files[name] = Member(files[name].data.replace(ascii(old).encode(), ascii(new).encode()))


def _exports(project: Project) -> str:
    """An `__init__.py` for a package that has none. Its users get no name to import its modules by."""
    names = [module.name.text for module in project.modules]
    lines = ["# Generated by kbuild."]
    lines += [f"from .{parent} import {name}" for parent, _, name in (each.rpartition(".") for each in names)]
    if len(names) == 1:
        lines.append(f"from .{names[0]} import *")
    return "\n".join([*lines, ""])


def _description(
    built: Built, metadata: StandardMetadata, files: Mapping[str, Member], observer: Observer
) -> dict[str, object]:
    assert metadata.version
    name = metadata.canonical_name
    hashes = {path: base64.b64encode(hashlib.sha256(files[path].data).digest()).decode() for path in sorted(files)}
    needed = {str(canonicalize_name(each.name)) for each in metadata.dependencies} - {"torch"}
    unlisted = sorted(needed - _DEPENDENCIES.keys())
    if unlisted:
        message = f"`kernels` neither installs nor checks for {', '.join(unlisted)}, so users must have that already"
        observer.warning(Diagnostic(message, built.project.package.child("dependencies").span, severity="warning"))
    return {
        "name": name,
        "id": f"_{name.replace('-', '_')}_{digest_of(hashes)[:16]}",  # the name that the package is imported under
        "version": metadata.version.major,
        "license": _licence(metadata),
        "python-depends": sorted(_DEPENDENCIES[each] for each in needed & _DEPENDENCIES.keys()),
        "digest": {"algorithm": "sha256", "files": hashes},
    }


def _licence(metadata: StandardMetadata) -> str:
    """The SPDX expression, or else the hub's word for having none."""
    if isinstance(metadata.license, str):
        return metadata.license
    return "other" if metadata.license or metadata.license_files else "unknown"


def _replace_folder(folder: Path, files: Mapping[str, Member]) -> bool:
    """Makes the folder hold these files, and returns whether it differed.

    Files are replaced and not overwritten, since a process may have loaded them.
    """
    paths = [path for path in folder.rglob("*") if path.is_file() and path.parent.name != "__pycache__"]
    present = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    if present == {name: member.data for name, member in files.items()}:
        return False
    fresh = partial_beside(folder)
    try:
        write_members(fresh, files)
        shutil.rmtree(folder, ignore_errors=True)
        fresh.rename(folder)
    finally:
        shutil.rmtree(fresh, ignore_errors=True)
    return True
