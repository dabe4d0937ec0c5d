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
    from kbuild.engine.probes import probe_afresh
    from kbuild.toolchain.cuda import find_nvcc

    return find_nvcc(probe_afresh, "")
