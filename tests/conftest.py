import os

import pytest
import torch

pytest.register_assert_rewrite("project.scratch")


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
