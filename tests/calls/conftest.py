from pathlib import Path

import pytest
import torch

import kbuild


@pytest.fixture(scope="session", params=["stable", "torch"])
def ops(request):
    """kernels.slang, under each ABI. Named back ends are all in the one library, which some tests copy."""
    backends = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    return kbuild.load(Path(__file__).with_name("kernels.slang"), abi=request.param, backends=backends)


@pytest.fixture(scope="session")
def run():
    def launch(kernel, threads=32, **arguments):
        kernel(**arguments).launchRaw(blockSize=(threads, 1, 1), gridSize=(1, 1, 1))

    return launch
