"""Building for Arm on x86-64. `make compatibility` runs such wheels in an emulator."""

import json
import os
import platform
import shutil
import sys
import zipfile

import pytest
from project.scratch import CPU_ONLY, OPS, kernel, value_of

from kbuild.toolchain.archs import choose_archs

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 machine")

ELF_MACHINE_OFFSET, AARCH64 = 18, 183
SUMS = """
    [AutoPyBindCUDA][CUDAKernel][Differentiable]
    void gathers(DiffTensorView x, TensorView<int> rows, DiffTensorView y)
    {
        uint i = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x;
        y[i] = exp(x[rows[i], 0]) * floor(x[rows[i], 1]) + rsqrt(x[rows[i], 2]);
    }
"""


@pytest.fixture
def cross_compiler():
    """`make tools` puts conda-forge's beside the venv's own programs."""
    path = f"{sys.prefix}/tools/bin:{os.environ['PATH']}"
    found = shutil.which("aarch64-linux-gnu-g++") or shutil.which("aarch64-conda-linux-gnu-g++", path=path)
    return found or pytest.skip("needs a C++ compiler for aarch64")


def test_an_arm_wheel_is_built_beside_this_machines(project, cross_compiler):
    project.build()
    project.write({"kernels/sums.slang": SUMS, "kbuild.toml": CPU_ONLY + OPS})
    options = ["--target", "aarch64", "--backend", "cpu", "--backend", "cuda", "--arch", "8.7", "--json"]
    result = json.loads(project.run("build", *options, CXX=cross_compiler).stdout)
    assert result["wheel"].endswith("-cp310-abi3-manylinux_2_17_aarch64.whl")
    with zipfile.ZipFile(result["wheel"]) as wheel:
        assert wheel.read("my_kernels/lib-ops.abi3.so")[ELF_MACHINE_OFFSET] == AARCH64
    assert "ops: compile kernels/sums.slang for CUDA" in result["ran"]
    assert len(project.wheels) == 2

    (project.root / "kernels/sums.slang").unlink()
    assert "up to date" in project.run("build").stdout
    project.write({"kernels/fill.slang": kernel(value="nope")}).fail("build", *options, CXX=cross_compiler)
    assert value_of(project.import_wheel().fill) == 1, "the failure set only the Arm wheel aside"


def test_what_cannot_be_built_for_a_target_says_why(project, cross_compiler, tools):
    assert "apt install g++-aarch64-linux-gnu" in project.fail(
        "build", "--target", "aarch64", PATH=tools.root, CXX=None
    )
    assert "`--target aarch64`" in project.fail("build", CXX=cross_compiler)
    project.write({"kbuild.toml": CPU_ONLY + OPS + 'abi = "torch"\n'})
    assert "must be built on aarch64" in project.fail("build", "--target", "aarch64")


def test_an_arm_wheel_serves_jetsons_by_default(nvcc, monkeypatch):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    nvcc = nvcc._replace(architectures=("110", "120", "80", "87", "90"))
    assert list(map(str, choose_archs([], nvcc, "aarch64"))) == ["8.0", "8.7", "9.0", "11.0", "12.0+PTX"]
