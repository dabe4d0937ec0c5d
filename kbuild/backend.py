"""The build back end that pip, uv and `build` call: PEP 517 and PEP 660."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kbuild.diagnostics import UserError, error
from kbuild.engine.atomic_files import write_atomically
from kbuild.engine.probes import probe_afresh
from kbuild.manifest.package import PYPROJECT
from kbuild.manifest.project import MANIFEST, Project, read_project
from kbuild.package import uv
from kbuild.package.building import Built, Overrides, built_project
from kbuild.package.editable.install import write_editable_wheel
from kbuild.package.sdist import write_sdist
from kbuild.package.settings import Settings, read_settings
from kbuild.package.wheel.contents import metadata_files, package_files
from kbuild.package.wheel.metadata import read_metadata, wheel_metadata
from kbuild.package.wheel.pin import Pin
from kbuild.plan.extension import Config
from kbuild.report import BuildReport, diagnostics_of, show
from kbuild.toolchain.cuda import NoToolkit, find_nvcc
from kbuild.toolchain.cuda_versions import major_of, wanted_cuda_version
from kbuild.toolchain.torch_install import find_torch

_FIRST_NVCC_ON_PYPI = 13
_SYSTEM_HEADERS = ("/usr/include/", "/usr/lib/")


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    with _project() as project:
        required = _pip_toolkit(project, read_settings(config_settings).applied_to(project.config))
        if project.needs_torch:
            required += [str(each) for each in read_metadata(project).dependencies if each.name == "torch"] or ["torch"]
            version = uv.locked_torch(project.root)
            if version and project.is_pinned:  # the wheel will pin the torch that it is built with
                required.append(f"torch=={version}")
            if any(extension.is_portable for extension in project.extensions):
                required.append("torch>={}.{}".format(*project.oldest_torch))
        natives = [extension.native.for_source(None) for extension in project.extensions]
        required += dict.fromkeys(each.requirement.text for native in natives for each in native.packaged_headers)
        return required


def prepare_metadata_for_build_wheel(metadata_directory: str, config_settings: Settings = None) -> str:
    with _project() as project:
        return _write_metadata(project, metadata_directory, read_settings(config_settings))


def build_wheel(wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None) -> str:
    with (
        _project() as project,
        built_project(project.root, read_settings(config_settings), BuildReport(), in_dist=False) as built,
    ):
        write_atomically(Path(wheel_directory, built.wheel.name), built.wheel.read_bytes())
        if uv.running_uv():
            uv.expire_cached_wheel(project.root, _inputs(built))
        return built.wheel.name


get_requires_for_build_editable = get_requires_for_build_wheel


def prepare_metadata_for_build_editable(metadata_directory: str, config_settings: Settings = None) -> str:
    with _project() as project:
        return _write_metadata(project, metadata_directory, _editable(config_settings))


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    with _project() as project:
        return write_editable_wheel(project.root, Path(wheel_directory), _editable(config_settings), BuildReport()).name


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    with _project() as project:
        return write_sdist(project.root, Path(sdist_directory), BuildReport()).name


def _pip_toolkit(project: Project, config: Config) -> list[str]:
    """The requirement that brings nvcc, if the build needs one that this machine lacks and PyPI has."""
    if "cuda" not in config.backends:
        return []
    with suppress(NoToolkit):
        find_nvcc(probe_afresh, "-C backend=cpu", config.cuda_version)
        return []
    # torch pins the release that it brings. Without torch, the first release's PTX runs on the most drivers.
    version = wanted_cuda_version(config.cuda_version) or ("13" if project.needs_torch else "13.0")
    return [f"cuda-toolkit[nvcc,cccl]=={version}.*"] if major_of(version) >= _FIRST_NVCC_ON_PYPI else []


def _editable(settings: Settings) -> Overrides:
    """The settings of an editable build. Under uv its version has no label, or uv would reinstall it at every run."""
    return read_settings(settings)._replace(labels_version=not uv.running_uv())


def _write_metadata(project: Project, directory: str, overrides: Overrides) -> str:
    pin = Pin.to(find_torch(probe_afresh), overrides.applied_to(project.config)) if project.is_pinned else None
    metadata = wheel_metadata(project, pin, overrides.checked, overrides.labels_version)
    folder = Path(directory, f"{metadata.stem}.dist-info")
    for name, data in metadata.files.items():
        write_atomically(folder / name, data)
    return folder.name


def _inputs(built: Built) -> list[Path]:
    """The user's files that decide what the wheel holds."""
    project = built.project
    paths = [project.root / MANIFEST, project.root / PYPROJECT, *package_files(project)]
    paths += map(Path, metadata_files(project))
    paths += [Path(path) for path, digest in built.sources().items() if digest and not path.startswith(_SYSTEM_HEADERS)]
    lock = uv.find_lock(project.root) if project.is_pinned else None
    if lock:
        paths.append(lock)
    return paths


@contextmanager
def _project() -> Iterator[Project]:
    """Yields the project in the current folder. An error ends the hook's process without a traceback."""
    try:
        if not Path(MANIFEST).is_file():
            raise error(f"kbuild is the build back end of {Path.cwd()}, but there is no {MANIFEST} beside {PYPROJECT}")
        yield read_project(Path.cwd())
    except (UserError, OSError) as problem:
        show(diagnostics_of(problem))
        sys.exit(1)
