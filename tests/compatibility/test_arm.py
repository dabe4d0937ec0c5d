"""Arm's own Python and torch, in an emulator. Debian and Ubuntu: `apt install g++-aarch64-linux-gnu qemu-user`."""

import platform
import shlex
import shutil
import zipfile

import pytest
from compatibility.tools import own_tests, run
from project.scratch import CHECKOUT, Scratch
from uv import find_uv_bin

from kbuild.engine.ninja import find_ninja

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the other tests run on Arm itself")

CXX, EMULATOR, SYSTEM_ROOT = "aarch64-linux-gnu-g++", "qemu-aarch64", "/usr/aarch64-linux-gnu"
PYTHON = "3.12"


@pytest.fixture(scope="session")
def arm(install):
    """A script that stands for the Python, also as `sys.executable`; and its packages."""
    assert shutil.which(CXX) and shutil.which(EMULATOR), __doc__
    base = install.conda("python-arm", f"python={PYTHON}", CONDA_SUBDIR="linux-aarch64")
    packages = base / f"lib/python{PYTHON}/site-packages"
    target = ["--target", packages, "--python-version", PYTHON, "--python-platform", "aarch64-manylinux_2_28"]
    # This torch has no CUDA libraries on Arm, which spares gigabytes.
    run(find_uv_bin(), "pip", "install", *target, f"{CHECKOUT}[test]", "torch==2.10.*")
    (base / "bin/ninja").symlink_to(find_ninja())  # the emulator starts only this machine's programs
    script = base / "bin/emulated"
    command = [EMULATOR, "-L", SYSTEM_ROOT, "-0", str(script), str(base / f"bin/python{PYTHON}")]
    return Scratch(base).script("bin/emulated", f'exec {shlex.join(command)} "$@"'), packages


@pytest.mark.parametrize("template", ["slang", "cuda"])
def test_a_cross_built_wheel_passes_its_tests(arm, template, tmp_path):
    (python, packages), project = arm, Scratch(tmp_path / f"from_{template}")
    project.run("init", ".", "--template", template)
    project.build("--target", "aarch64")
    with zipfile.ZipFile(project.wheel) as wheel:
        wheel.extractall(packages)
    run(python, "-m", "pytest", "-q", cwd=project.root)


def test_cpu_kernels(arm):
    """Vectors against plain code, bit for bit. kbuild itself runs in the emulator, as it would on Arm."""
    vectorised = sorted(CHECKOUT.glob("tests/optimiser/test_cpu_*.py"))
    without_cuda = ["-k", "not emulator"]  # that of GPUs is built for this machine
    own_tests(*vectorised, "tests/backends/test_cooperation.py", *without_cuda, python=arm[0], CXX=CXX)
