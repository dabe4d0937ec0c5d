import pytest
from project.scratch import CPU_ONLY, OPS, Scratch, kernel


@pytest.fixture
def empty(tmp_path):
    return Scratch(tmp_path / "project")


@pytest.fixture
def project(empty):
    """One kernel, for the CPU."""
    return empty.write({"kbuild.toml": CPU_ONLY + OPS, "kernels/fill.slang": kernel()})


@pytest.fixture
def tools(tmp_path):
    return Scratch(tmp_path / "tools")


@pytest.fixture(scope="session")
def nvcc():
    from kbuild.build.cuda import find_nvcc
    from kbuild.build.toolchain import find_cxx, probe_afresh

    return find_nvcc(find_cxx(probe_afresh), probe_afresh, "")
