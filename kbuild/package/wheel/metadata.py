"""A wheel's metadata, from PEP 621's table."""

from __future__ import annotations

import re
import sys
import sysconfig
import warnings
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from pyproject_metadata import ConfigurationError, StandardMetadata
from pyproject_metadata.errors import ExceptionGroup

from kbuild.diagnostics import Diagnostic, UserError, error
from kbuild.manifest.document import Node
from kbuild.manifest.paths import is_output
from kbuild.manifest.project import Project
from kbuild.package.wheel.pin import Pin
from kbuild.toolchain.cxx import FREE_THREADED

_STABLE_PYTHON = "3.10"


class Metadata(NamedTuple):
    stem: str  # name-version, as file names spell it
    python_tag: str  # with the ABI's tag
    files: dict[str, bytes]  # of the dist-info folder


def read_metadata(project: Project) -> StandardMetadata:
    table = project.package
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            metadata = StandardMetadata.from_pyproject({"project": table.value}, project.root, all_errors=True)
    except ExceptionGroup as group:
        raise UserError(*(_located(table, problem) for problem in group.exceptions)) from None
    except UnicodeDecodeError:
        named = table.child("readme" if table.child("readme").value else "license")
        raise error("the readme or license file is not UTF-8 text", named.span, "save it as UTF-8") from None
    except (ConfigurationError, ValueError, OSError) as problem:
        raise UserError(_located(table, problem)) from None
    if metadata.license_files:
        metadata.license_files = [path for path in metadata.license_files if not is_output(path)]
    for path in metadata.license_files or ():
        if path.is_absolute() or ".." in path.parts or not str(path).isprintable():
            message = "license files must lie inside the project, and have printable names"
            raise error(message, table.child("license-files").span)
    if metadata.readme:
        metadata.readme = replace(metadata.readme, text=metadata.readme.text.removeprefix("\ufeff"))
    if metadata.auto_metadata_version == "2.1":
        metadata.metadata_version = "2.2"  # the least that an sdist may have
    return metadata


def _located(table: Node, problem: Exception) -> Diagnostic:
    named = re.search(r"project((?:[.\[][\w\]-]+)*)", f"{getattr(problem, 'key', None) or ''} {problem}")
    parts = re.findall(r"[\w-]+", named[1]) if named else []
    span = table.locator.value((*table.path, *(int(part) if part.isdecimal() else part for part in parts)))
    return Diagnostic(str(problem).replace('"project.', '"').partition("\n")[0], span)


def wheel_metadata(project: Project, pin: Pin | None, checked: bool, labels_version: bool = True) -> Metadata:
    """The metadata of the project's wheel. `pin` is None under the stable ABI."""
    metadata = read_metadata(project)
    assert metadata.version
    local = [metadata.version.local] if metadata.version.local else []
    interpreter = f"cp{sys.version_info.major}{sys.version_info.minor}"
    own_tag = f"{interpreter}-{interpreter}{sys.abiflags}"
    if pin:
        public = Version(pin.torch).public
        python, torch = f"=={sysconfig.get_python_version()}.*", f"torch=={public}"
        python_tag = own_tag
        # An sdist's wheel must have its version, or pip discards it.
        if not (project.root / "PKG-INFO").exists():
            local.append(f"torch{public}")
            local += [f"cu{pin.cuda.replace('.', '')}"] if pin.cuda else []
    else:
        # The free-threaded wheel says the same, since uv reads one wheel's metadata for all those of a version.
        python, torch = f">={_STABLE_PYTHON}", "torch>={}.{}".format(*project.oldest_torch)
        python_tag = own_tag if FREE_THREADED else f"cp{_STABLE_PYTHON.replace('.', '')}-abi3"
    if checked:
        local.append("checked")
    if labels_version and local:
        metadata.version = Version(f"{metadata.version.public}+{'.'.join(local)}")
    metadata.requires_python = (metadata.requires_python or SpecifierSet()) & python
    if Requirement(torch) not in metadata.dependencies:
        metadata.dependencies.append(Requirement(torch))

    files = {"METADATA": bytes(metadata.as_rfc822())}
    groups = {"console_scripts": metadata.scripts, "gui_scripts": metadata.gui_scripts, **metadata.entrypoints}
    sections = [
        "\n".join([f"[{group}]", *(f"{name} = {target}" for name, target in entries.items()), ""])
        for group, entries in groups.items()
        if entries
    ]
    if sections:
        files["entry_points.txt"] = "\n".join(sections).encode()
    for path in metadata.license_files or ():
        files[f"licenses/{path.as_posix()}"] = Path(project.root, path).read_bytes()
    return Metadata(_stem(metadata), python_tag, files)


def sdist_metadata(project: Project) -> tuple[str, bytes]:
    """The stem of the sdist's name, and its PKG-INFO."""
    if not project.is_pinned:
        stem, _, files = wheel_metadata(project, None, checked=False)
        return stem, files["METADATA"]
    metadata = read_metadata(project)
    metadata.dynamic_metadata = ["Requires-Dist", "Requires-Python"]  # a wheel pins what built it
    return _stem(metadata), bytes(metadata.as_rfc822())


def _stem(metadata: StandardMetadata) -> str:
    return f"{metadata.canonical_name.replace('-', '_')}-{metadata.version}"
