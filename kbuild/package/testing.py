"""`kbuild test`: the project's pytest suite, against the contents of its wheel."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

from kbuild.build.steps import Observer
from kbuild.build.writing import write_atomically
from kbuild.diagnostics import UserError, error
from kbuild.manifest.project import Project
from kbuild.package.building import WORKSPACE, Overrides, built_project

_PLUGIN = "_kbuild_wheel_first"
_PYTEST_USAGE_ERROR = 4


@contextmanager
def unpacked_wheel(root: Path, overrides: Overrides, observer: Observer, prefix: str) -> Iterator[tuple[Project, str]]:
    """Builds the project, and gives it with a temporary folder from which its package can be imported."""
    (root / WORKSPACE).mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=root / WORKSPACE, ignore_cleanup_errors=True) as site:
        with built_project(root, overrides, observer) as built, zipfile.ZipFile(built.wheel) as wheel:
            for member in wheel.infolist():
                Path(wheel.extract(member, site)).chmod(member.external_attr >> 16 & 0o777)
        yield built.project, site


def run_tests(
    root: Path, overrides: Overrides, observer: Observer, pytest_arguments: Sequence[str], junit_xml: Path | None
) -> int:
    """Gives the exit status."""
    if junit_xml is None:
        return _run_pytest(root, overrides, observer, pytest_arguments)
    junit_xml.unlink(missing_ok=True)  # an older report must not pass for this run's
    try:
        return _run_pytest(root, overrides, observer, [f"--junitxml={junit_xml.absolute()}", *pytest_arguments])
    except UserError as problem:
        write_atomically(junit_xml, _failed_build_report(problem))
        raise


def _failed_build_report(problem: UserError) -> bytes:
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(suites, "testsuite", name="kbuild", tests="1", errors="1", failures="0")
    case = ElementTree.SubElement(suite, "testcase", classname="kbuild", name="build")
    text = "".join(each if each.isprintable() or each == "\n" else "\ufffd" for each in str(problem))
    ElementTree.SubElement(case, "error", message=text.partition("\n")[0]).text = text
    return bytes(ElementTree.tostring(suites, encoding="utf-8", xml_declaration=True))


def _run_pytest(root: Path, overrides: Overrides, observer: Observer, pytest_arguments: Sequence[str]) -> int:
    for package in ("pytest", "torch"):
        if find_spec(package) is None:
            raise error(f"`kbuild test` needs {package}", help=f"run `pip install {package}`")
    with unpacked_wheel(root, overrides, observer, "test-") as (_, site):
        shutil.copy(Path(__file__).with_name("wheel_first.py"), Path(site, f"{_PLUGIN}.py"))
        # PYTHONPATH cannot hold a colon, but pytest starts in the project.
        entry = os.path.relpath(site, root) if os.pathsep in site else site
        inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        paths = [entry, *(str(Path(path).absolute()) for path in inherited)]
        # Tests that lie inside the package are imported from the wheel too, which pytest would take for a mistake.
        variables = {"PYTHONPATH": os.pathsep.join(paths), "PY_IGNORE_IMPORTMISMATCH": "1"}
        command = [sys.executable, "-m", "pytest", "-p", _PLUGIN, *pytest_arguments]
        status = subprocess.call(command, cwd=root, env=os.environ | variables)
    return 2 if status == _PYTEST_USAGE_ERROR else int(status != 0)
