import compileall
import gc
import os
from pathlib import Path

import pytest

# Idle OpenMP threads spin by default, and so take the processors from the other workers' compilers.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import torch

from kbuild.toolchain.processors import own_instruction_sets

pytest.register_assert_rewrite("project.scratch")

from emulator.targets import Emulator, Hardware  # noqa: E402  (it imports project.scratch)

HERE = Path(__file__).parent

# A second set of vectors would only take time to compile. NEON is for the wheels that are built for Arm.
os.environ.setdefault("KBUILD_CPU_VECTORS", " ".join([*own_instruction_sets(), "neon"]))

# These tests are about what kbuild generates, and not about what the C++ compiler makes of it. The rest use the real
# flags, as do all of them on a machine that has a GPU or sets CXX.
UNOPTIMISED = ("autodiff/", "block/", "calls/", "crossings/", "language/", "operators/", "plain/", "tiles/")
UNOPTIMISED += ("optimiser/test_cuda_", "optimiser/test_row_gradients.py")
OPTIMISED_EVEN_SO = ("autodiff/test_workloads.py", "language/test_library.py")
MAY_CHOOSE_CXX = "CXX" not in os.environ and not torch.cuda.is_available()


def pytest_addoption(parser):
    parser.addoption("--update-cases", action="store_true", help="Rewrite the IR that tests/passes/*.cases expect.")


def pytest_sessionstart():
    """Under PYTHONDONTWRITEBYTECODE, each of the tests' many runs of kbuild would compile its modules again."""
    compileall.compile_dir(HERE.parent / "kbuild", quiet=2)


def pytest_collection_finish():
    """The compiler makes many objects, and each full collection would otherwise go through all of torch's too."""
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """One cache for the whole run, shared by its workers, and never the user's own."""
    folder = tmp_path_factory.getbasetemp()
    os.environ["KBUILD_CACHE_DIR"] = str((folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "cache")
    os.environ["KBUILD_VERIFY_IR"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if MAY_CHOOSE_CXX:  # here rather than in a fixture, since builds that a whole session shares come before those
        name = item.path.relative_to(HERE).as_posix()
        if name.startswith(UNOPTIMISED) and name not in OPTIMISED_EVEN_SO:
            os.environ["CXX"] = str(HERE / "quick_cxx")
        else:
            os.environ.pop("CXX", None)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def load_text(tmp_path_factory):
    """Builds Slang text with `kbuild.load`."""
    import kbuild

    def load(text, **options):
        path = tmp_path_factory.mktemp("source") / "kernels.slang"
        path.write_text(text, encoding="utf-8")
        return kbuild.load(path, **options)

    return load


@pytest.fixture(scope="session")
def cpu(tmp_path_factory):
    return Hardware("cpu", tmp_path_factory.mktemp("cpu"))


@pytest.fixture(scope="session")
def cuda(tmp_path_factory):
    return Hardware("cuda", tmp_path_factory.mktemp("cuda"))


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    return Emulator(tmp_path_factory.mktemp("emulator"))


@pytest.fixture(scope="module", params=["emulator", pytest.param("cuda", marks=pytest.mark.cuda)])
def gpu(request):
    """Builds and runs CUDA code."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module", params=["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.cuda)])
def target(request):
    return request.getfixturevalue(request.param)
