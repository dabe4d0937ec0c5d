import os

import pytest
import torch

pytest.register_assert_rewrite("project.scratch")

from emulator.targets import Emulator, Hardware  # noqa: E402  (it imports project.scratch)


def pytest_addoption(parser):
    parser.addoption("--update-cases", action="store_true", help="Rewrite the IR that tests/passes/*.cases expect.")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """One cache for the whole run, shared by its workers, and never the user's own."""
    folder = tmp_path_factory.getbasetemp()
    os.environ["KBUILD_CACHE_DIR"] = str((folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "cache")
    os.environ["KBUILD_VERIFY_IR"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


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
