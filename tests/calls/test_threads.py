"""Many threads at once, from a module's first use on. `make compatibility` runs these with no GIL too."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from project.scratch import Scratch, environment

THREADS, ITERATIONS = 8, 300

MANIFEST = """
[package]
name = "threaded"
version = "1"

[modules.ops]
sources = ["ops.slang"]
variants = { FACTOR = [2, 3] }

[modules.ops.entry-points.scale]
outputs = { y = "x.shape" }
threads = "x.shape[0]"
"""
SOURCE = """
struct Options { float by; }

[CUDAKernel] [Differentiable]
void scale(DiffTensorView x, no_diff Options options, DiffTensorView y)
{
    uint i = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x;
    if (i < x.size(0)) y[i] = x[i] * options.by * FACTOR;
}
"""


@pytest.fixture(scope="module")
def threaded(tmp_path_factory):
    project = Scratch(tmp_path_factory.mktemp("threaded")).write({"kbuild.toml": MANIFEST, "ops.slang": SOURCE})
    on_gpu = torch.cuda.is_available()
    project.build(*["--arch", "{}.{}".format(*torch.cuda.get_device_capability())] if on_gpu else ["--backend", "cpu"])
    return project.import_wheel("threaded")


def together(work):
    start = threading.Barrier(THREADS)

    def run(number):
        start.wait()
        return work(number)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(run, range(THREADS)))


def test_a_variant_is_opened_once_and_its_derivatives_are_right(threaded, device):
    def work(number):
        variant = threaded.variant(FACTOR=3)
        for iteration in range(ITERATIONS):
            x = torch.ones(20_000 if iteration % 50 == 0 else 5, device=device, requires_grad=True)
            y = (variant.scale if iteration % 2 else variant.scale.op)(x, (number,))
            y.sum().backward()
            assert y.eq(3 * number).all() and x.grad.eq(3 * number).all()
        return variant

    assert len(set(together(work))) == 1


def test_threads_share_a_launch_and_a_dict_that_changes(threaded, device):
    x, y, options = torch.ones(4, device=device), torch.zeros(4, device=device), {"by": 1.0}
    shared = threaded.kernels.scale(x=x, options=(5,), y=y)

    def work(number):
        for iteration in range(10 * ITERATIONS):
            options["by"] = float(iteration % 2 + 1)
            assert threaded.scale(x, options).tolist() in ([2] * 4, [4] * 4)
            shared.launchRaw((4, 1, 1), (1, 1, 1))

    together(work)
    assert y.tolist() == [10] * 4


@pytest.mark.skipif("t" not in sys.abiflags, reason="needs free-threaded Python")
def test_the_gil_stays_off(threaded):
    """In a new process, since torch.compile imports Triton, which turns it on."""
    program = "import sys, torch, threaded.ops as ops; print(ops.scale(torch.ones(1), [1]), sys._is_gil_enabled())"
    variables = environment(PYTHONPATH=Path(threaded.__file__).parents[1], PYTHON_GIL=None)
    assert subprocess.check_output([sys.executable, "-c", program], env=variables, text=True) == "tensor([2.]) False\n"
