"""The runtime and generated CPU code under AddressSanitizer and UndefinedBehaviorSanitizer.

Other tests can run so too: set CXX as below, and preload the two libraries into pytest.
"""

import shutil
import subprocess
import sys

import pytest
from optimiser.cpu_harness import VECTORS
from project.scratch import CPU_ONLY, OPS, Scratch, environment

CXX = "g++ -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"

SOURCE = """
uint thread() { return cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x; }
struct Shift { float by[2]; int8_t times; };

[CUDAKernel] [Differentiable]
void spread(DiffTensorView x, TensorView<uint8_t> mask, no_diff Shift shift, DiffTensorView y)
{
    uint i = thread();
    if (i < x.size(0)) y[i] = x[i, 0] * x[i, 2] * mask[i] + shift.by[1] * shift.times;
}

[AutoPyBindCUDA] [CUDAKernel] void past_the_end(TensorView<float> y) { y[y.size(0)] = 1; }
[AutoPyBindCUDA] [CUDAKernel] void jump(TensorView<float> y) { y[thread()] = y[int(y[thread()])]; }
[AutoPyBindCUDA] [CUDAKernel] void by_address(Ptr<float> address) { *address = 1; }
"""
ENTRY_POINT = '[modules.ops.entry-points.spread]\noutputs = { y = ["x.shape[0]"] }\nthreads = "x.shape[0]"\n'

SCRIPT = """
import contextlib, importlib, sys, torch

for package in sys.argv[1:]:
    ops = importlib.import_module(f"{package}.my_kernels.ops")
    for rows in (0, 1, 7, 17, 63, 257, 20001):
        for x in (torch.rand(rows, 3), torch.rand(3, rows).T, torch.rand(2 * rows, 5)[1::2, 2:]):
            mask, expected = torch.full((rows,), 2, dtype=torch.uint8), 2 * x[:, 0] * x[:, 2] + 6
            for function in (ops.spread, lambda *given: ops.spread.op(*ops.spread.arguments(*given))):
                y = function(leaf := x.detach().requires_grad_(), mask, {"by": [0, 2], "times": 3})
                y.sum().backward()
                assert torch.allclose(y, expected) and torch.allclose(leaf.grad[:, 0], 2 * x[:, 2])
    for wrong in ((x, x, ([0, 0], 1)), (x, mask, ([0], 1)), (x, mask, ([0, 0], 999)), (mask, None, {})):
        with contextlib.suppress(RuntimeError, TypeError, ValueError):
            ops.spread(*wrong)
    for threads in (1, 64):
        with contextlib.suppress(IndexError):
            ops.past_the_end(y=torch.zeros(3)).launchRaw((threads, 1, 1), (1, 1, 1))
        with contextlib.suppress(IndexError):
            ops.jump(y=torch.arange(64.0) + 64).launchRaw((threads, 1, 1), (1, 1, 1))
print("clean", flush=True)
ops.by_address(address=y.data_ptr() + 4 * len(y)).launchRaw((1, 1, 1), (1, 1, 1))
"""


def test_only_a_bare_address_can_go_wrong(tmp_path):
    libraries = [subprocess.getoutput(f"g++ -print-file-name=lib{name}.so") for name in ("asan", "ubsan")]
    if not all(library.startswith("/") for library in libraries):
        pytest.skip("needs g++'s sanitizers")
    project = Scratch(tmp_path / "project").write(
        {"kbuild.toml": CPU_ONLY + OPS + ENTRY_POINT, "kernels/k.slang": SOURCE}
    )
    for vectors in VECTORS or [""]:
        project.build(CXX=CXX, KBUILD_CPU_VECTORS=vectors)
        shutil.unpack_archive(project.wheel, tmp_path / f"with_{vectors}", "zip")
    command = [sys.executable, "-c", SCRIPT, *(path.name for path in tmp_path.glob("with_*"))]
    # g++ 13 misaligns AVX-512 vectors on the stack that it makes for finding uses after a return.
    options = "detect_leaks=0:symbolize=0:detect_stack_use_after_return=0"
    variables = environment(LD_PRELOAD=" ".join(libraries), ASAN_OPTIONS=options)
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.stdout == "clean\n", done.stderr
    assert "heap-buffer-overflow" in done.stderr
