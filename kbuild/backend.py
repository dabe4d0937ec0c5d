"""The build back end that pip, uv and `build` call: PEP 517 and PEP 660."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from kbuild.build.archs import parse_archs
from kbuild.build.cuda import PIP_TOOLKIT, candidates
from kbuild.build.toolchain import probe_afresh
from kbuild.build.torch_install import find_torch
from kbuild.build.writing import write_atomically
from kbuild.compiler.options import BACKENDS
from kbuild.diagnostics import UserError, error, suggest
from kbuild.manifest.package import PYPROJECT
from kbuild.manifest.project import MANIFEST, Project, read_project
from kbuild.package.building import Overrides, built_project
from kbuild.package.editable import write_editable_wheel
from kbuild.package.metadata import read_metadata, wheel_metadata
from kbuild.package.sdist import write_sdist
from kbuild.report import BuildReport, diagnostics_of, show

Settings = Mapping[str, str | list[str]] | None

_CHOICES = {"backend": BACKENDS, "checked": ("false", "true")}
_SETTINGS = ("arch", "jobs", *_CHOICES)


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    with _project() as project:
        required = []
        if "cuda" in _overrides(config_settings).applied_to(project.config).backends and not any(candidates()):
            required.append(PIP_TOOLKIT)
        if project.needs_torch:
            required += [str(each) for each in read_metadata(project).dependencies if each.name == "torch"] or ["torch"]
        return required


def prepare_metadata_for_build_wheel(metadata_directory: str, config_settings: Settings = None) -> str:
    with _project() as project:
        torch_version = find_torch(probe_afresh).version if project.needs_torch else None
        metadata = wheel_metadata(project, torch_version, _overrides(config_settings).checked)
        folder = Path(metadata_directory, f"{metadata.stem}.dist-info")
        for name, data in metadata.files.items():
            write_atomically(folder / name, data)
        return folder.name


def build_wheel(wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None) -> str:
    with (
        _project() as project,
        built_project(project.root, _overrides(config_settings), BuildReport(), in_dist=False) as built,
    ):
        write_atomically(Path(wheel_directory, built.wheel.name), built.wheel.read_bytes())
        return built.wheel.name


get_requires_for_build_editable = get_requires_for_build_wheel
prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    with _project() as project:
        return write_editable_wheel(
            project.root, Path(wheel_directory), _overrides(config_settings), BuildReport()
        ).name


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    with _project() as project:
        return write_sdist(project.root, Path(sdist_directory), BuildReport()).name


@contextmanager
def _project() -> Iterator[Project]:
    """A hook runs in the project's folder, in a process of its own, which a fault ends without a traceback."""
    try:
        if not Path(MANIFEST).is_file():
            raise error(f"kbuild is the build back end of {Path.cwd()}, but there is no {MANIFEST} beside {PYPROJECT}")
        yield read_project(Path.cwd())
    except (UserError, OSError) as problem:
        show(diagnostics_of(problem))
        sys.exit(1)


def _overrides(settings: Settings) -> Overrides:
    values = {key: [value] if isinstance(value, str) else value for key, value in (settings or {}).items()}
    for key, given in values.items():
        if key not in _SETTINGS:
            raise error(f"unknown setting `{key}`", help=suggest(key, _SETTINGS) or f"there are {', '.join(_SETTINGS)}")
        for value in given:
            if key in _CHOICES and value not in _CHOICES[key]:
                raise error(f"the setting `{key}` takes {' or '.join(_CHOICES[key])}, not `{value}`")
            if key == "jobs" and not (value.isdecimal() and int(value)):
                raise error(f"the setting `jobs` takes a positive integer, not `{value}`")
    return Overrides(
        backends=values.get("backend", ()),
        cuda_archs=parse_archs(" ".join(values.get("arch", ()))),
        checked=values.get("checked", [])[-1:] == ["true"],
        jobs=int(values["jobs"][-1]) if values.get("jobs") else None,
    )
