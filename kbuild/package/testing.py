"""`kbuild test`: the project's pytest suite, against the contents of its wheel."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from kbuild.diagnostics import UserError
from kbuild.engine.atomic_files import write_atomically
from kbuild.engine.steps import Observer
from kbuild.package.building import Overrides
from kbuild.package.extras import require_installed
from kbuild.package.wheel.unpacking import unpacked_wheel

_PLUGIN = "_kbuild_wheel_first"
_PYTEST_USAGE_ERROR = 4


def run_tests(
    root: Path, overrides: Overrides, observer: Observer, pytest_arguments: Sequence[str], junit_xml: Path | None
) -> int:
    """Builds the project, runs pytest against its wheel, and returns the exit status."""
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
    require_installed("test", "pytest", "torch")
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
