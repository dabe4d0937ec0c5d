"""Free-threaded Python, which has no stable ABI."""

import sys
import zipfile

import pytest
from compatibility.tools import own_tests, run
from project.scratch import CHECKOUT, Scratch


@pytest.fixture(scope="session")
def free_threaded(install):
    base = install.conda("python-free-threaded", "python-freethreading=3.14")
    return install.venv("free-threaded", base / "bin/python", f"{CHECKOUT}[test]", "torch", "setuptools") / "bin/python"


@pytest.mark.parametrize("template", ["slang", "cuda"])
def test_one_manifest_gives_a_second_wheel(free_threaded, template, tmp_path):
    project = Scratch(tmp_path / "demo")
    project.run("init", ".", "--template", template)
    for python in (sys.executable, free_threaded, sys.executable):
        run(python, "-m", "kbuild", "test", project.root, "--arch", "8.0+PTX", PYTHONPATH=CHECKOUT)
    wheels = sorted((project.root / "dist").glob("*.whl"))
    assert [wheel.name.split("-")[2:4] for wheel in wheels] == [["cp310", "abi3"], ["cp314", "cp314t"]]
    assert all("-manylinux_" in wheel.name for wheel in wheels)
    assert len({zipfile.Path(wheel, "demo-0.1.0.dist-info/METADATA").read_text() for wheel in wheels}) == 1


def test_many_threads_with_no_gil(free_threaded):
    own_tests("tests/calls/test_threads.py", python=free_threaded, PYTHON_GIL="0")


def test_calls_and_operators(free_threaded):
    own_tests("tests/calls", "tests/operators", "-k", "not sanitisers", python=free_threaded)
