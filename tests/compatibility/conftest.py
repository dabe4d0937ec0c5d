"""The Pythons, torches and compilers of `make compatibility`. Each run installs them afresh, so `newest` stays so."""

import shutil
import sys

import pytest
from compatibility.tools import Installer
from project.scratch import CHECKOUT

RUNTIMES = {"oldest": ("python=3.10", "torch==2.10.*"), "newest": ("python", "torch")}


@pytest.fixture(scope="session")
def install(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    yield Installer(folder)
    shutil.rmtree(folder)  # many gigabytes


@pytest.fixture(scope="session", params=RUNTIMES)
def python(request, install):
    """The oldest or the newest Python, with its torch and with kbuild."""
    interpreter, torch = RUNTIMES[request.param]
    base = install.conda(f"python-{request.param}", interpreter)
    # torch.compile needs setuptools, which torch 2.10 does not ask for under Python 3.10.
    venv = install.venv(request.param, base / "bin/python", f"{CHECKOUT}[test]", torch, "pillow", "setuptools")
    return venv / "bin/python"


@pytest.fixture(scope="session", params=["12.0", "newest"])
def toolkit(request, install):
    """The variables that choose the oldest nvcc, or the newest, which pip has first."""
    if request.param == "newest":
        venv = install.venv("nvcc-newest", sys.executable, "cuda-toolkit[nvcc,cccl]")
        (home,) = venv.glob("lib/*/site-packages/nvidia/cu[0-9]*")
    else:
        home = install.conda("nvcc-oldest", f"cuda-nvcc={request.param}")
    return {"CUDA_HOME": home}


@pytest.fixture(scope="session")
def clang(install):
    return {"CXX": install.conda("clang", "clangxx") / "bin/clang++"}
