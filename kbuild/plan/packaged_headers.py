"""Finds the header folders that `include-packages` names, inside installed Python packages."""

from __future__ import annotations

from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from packaging.requirements import Requirement

from kbuild.diagnostics import error
from kbuild.plan.extension import PackagedHeaders


def find_packaged_headers(headers: PackagedHeaders) -> str:
    text, span = headers.requirement
    requirement, help = Requirement(text), f'run `pip install "{text}"`'
    try:
        installed = distribution(requirement.name)
    except PackageNotFoundError:
        raise error(f"the headers of {requirement.name} are needed, but it is not installed", span, help) from None
    if not requirement.specifier.contains(installed.version, prereleases=True):
        raise error(f"{text} is needed, but {installed.version} is installed", span, help)
    folder = Path(str(installed.locate_file(headers.folder))).absolute()
    if not folder.is_dir():
        help = f"give the folder's path from site-packages, as `pip show --files {requirement.name}` lists it"
        raise error(f"{requirement.name} {installed.version} has no folder `{headers.folder}`", span, help)
    return str(folder)
