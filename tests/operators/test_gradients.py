"""The backward pass skips a copy or a fill only where that is proved needless; so does the test for repeatability."""

import json
import warnings
from contextlib import contextmanager

import pytest
import torch
from operators.test_filling import dirty_with_gaps
from project.scratch import Scratch
from torch.testing import assert_close

KERNEL = """
[CUDAKernel] [Differentiable] void {name}(DiffTensorView x, int n, DiffTensorView y) {{
    uint3 id = cudaBlockIdx() * cudaBlockDim() + cudaThreadIdx();
    uint i = id.x, j = id.y, t = cudaThreadIdx().x, b = cudaBlockIdx().x, rows = x.size(0), columns = x.size(1);
    {body}
}}
"""
ROWS = {"threads": "x.shape[0]"}
PLANE = {"threads": ["x.shape[0]", "x.shape[1]"], "block": [4, 2]}
FLAT = {"threads": "x.numel()"}
LOOP = "for (uint c = 0; c < columns; c++)"
THREE = "for (int c = 0; c < 3; c++)"
BLOCK, GRID = "cudaBlockDim().x", "cudaBlockDim().x * cudaGridDim().x"

# Each with its launch; then, for 10 rows of 3 and n = 10, whether y's gradient is copied and whether x's is filled.
CASES = [
    ("if (i < rows && j < columns) y[i, j] = x[i, j] * x[i, j] + sin(x[i, j]);", PLANE, False, False),
    (f"if (i >= rows) return; {THREE} y[i, c] = x[i, c] * x[i, 2 - c];", ROWS, False, False),
    (f"if (i < rows) {THREE} {{ if (x[i, c] > 0) y[i, c] = x[i, c] * 3; else y[i, c] = 0; }}", ROWS, False, False),
    (f"if (i < rows && n > 3) {LOOP} y[i, c] = exp(x[i, c]);", ROWS, False, False),
    (f"if (i >= rows) return; float s = 0; {LOOP} s += x[i, c]; {LOOP} y[i, c] = x[i, c] * s;", ROWS, False, False),
    (f"if (i < rows) {LOOP} y[i, c] = c * x[i, 0] + x[i, 1] * x[i, 2];", ROWS, False, False),
    ("if (b * 4 + t < rows && j < columns) y[b * 4 + t, j] = 2 * x[b * 4 + t, j];", PLANE, False, False),
    ("if (i < rows * 3) y[i / 3, i % 3] = exp(x[i / 3, i % 3]);", FLAT, False, False),
    ("if (i < rows) y[i, 0] = x[i, 0] * x[i, 2];", ROWS, False, True),
    ("if (i + 1 < rows && j < columns) y[i, j] = x[i, j] * x[i + 1, j];", PLANE, False, True),
    ("if (i < rows && j < columns) y[i, j] = x[i, j] * x[i, 0];", PLANE, False, True),
    (f"if (i < rows) {LOOP} y[i, c] = x[i, c] * x[i, 0];", ROWS, False, True),
    ("if (i < rows) for (uint c = 1; c < columns; c++) y[i, c] = x[i, c] * x[i, c - 1];", ROWS, False, True),
    (f"if (i < rows) {LOOP} {{ if (x[i, c] < 0) break; y[i, c] = x[i, c] * 2; }}", ROWS, None, True),
    (f"if (t == 0) {THREE} y[b, c] = exp(x[b, c]);", {"grid": "x.shape[0]"}, False, False),
    ("if (i < rows && j < columns) { y[i, j] = 5 * x[i, j]; if (n > 3) y[i, j] = exp(x[i, j]); }", PLANE, True, False),
    ("if (i < rows && j < columns) for (int k = 0; k < n; k++) y[i, j] = k * x[i, j];", PLANE, True, False),
    (f"if (i < rows) {LOOP} y[i, c] = x[i, c] * (c > 0 ? y[i, c - 1] : 1.0);", ROWS, True, False),
    (f"for (uint r = i; r < rows; r += {GRID}) {THREE} y[r, c] = exp(x[r, c]);", {"threads": 8}, False, False),
    (
        f"float s = 0; for (int c = t; c < columns; c += {BLOCK}) s += x[b, c] * x[b, c]; "
        f"for (int c = t; c < columns; c += {BLOCK}) y[b, c] = x[b, c] * s;",
        {"grid": "x.shape[0]"},
        False,
        False,
    ),
    # The second loop gives a thread other elements than the first did.
    (
        f"float s = 0; for (int c = t; c < columns; c += {BLOCK}) s += x[b, c] * x[b, c]; "
        f"for (int c = {BLOCK} - 1 - t; c < columns; c += {BLOCK}) y[b, c] = x[b, c] * s;",
        {"grid": "x.shape[0]"},
        None,
        True,
    ),
    # Two threads share some elements, since the step is not their number.
    (f"for (uint r = i; r < rows; r += {BLOCK}) {THREE} y[r, c] = exp(x[r, c]);", {"threads": 8}, True, True),
    # Threads along y repeat each other's work, which only the launch tells.
    (f"if (i < rows) {THREE} y[i, c] = exp(x[i, c]);", {"threads": ["x.shape[0]", 2]}, True, True),
    # A barrier keeps the returns, which must not skip a sum's store.
    (
        "if (i >= rows) return; GroupMemoryBarrierWithGroupSync(); y[i, 0] = 2 * x[i, 0]; "
        "if (x[i, 1] < 0) return; y[i, 1] = exp(x[i, 0]);",
        ROWS,
        None,
        True,
    ),
]

SCATTER = """
[CUDAKernel] void scatter(TensorView<float> x, TensorView<float> y) {
    uint i = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x;
    float old;
    if (i < x.size(0)) y.InterlockedAdd(i % y.size(0), x[i], old);
}
[CUDAKernel] [Differentiable] void scaled(DiffTensorView<half> x, DiffTensorView by, DiffTensorView<half> y) {
    uint i = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x;
    if (i < x.size(0)) y[i] = x[i] * half(by[0]);
}
"""
MANIFEST = """
[package]
name = "shortened"
version = "1"
[modules.ops]
sources = "cases.slang"
[modules.ops.entry-points]
scatter = { outputs = { y = [3] }, threads = "x.shape[0]" }
scaled = { outputs = { y = "x.shape" }, threads = "x.shape[0]" }
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    manifest, source = MANIFEST, SCATTER
    for index, (body, launch, *_) in enumerate(CASES):
        source += KERNEL.format(name=f"case_{index}", body=body)
        keys = "".join(f", {key} = {json.dumps(value)}" for key, value in ({"block": 4} | launch).items())
        manifest += f'case_{index} = {{ outputs = {{ y = "x.shape" }}{keys} }}\n'
    project = Scratch(tmp_path_factory.mktemp("gradients") / "project")
    on_gpu = torch.cuda.is_available()
    targets = ["--arch", "{}.{}".format(*torch.cuda.get_device_capability())] if on_gpu else ["--backend", "cpu"]
    project.write({"kbuild.toml": manifest, "cases.slang": source}).build(*targets)
    return project


@pytest.fixture(scope="module")
def allocated():
    return []


@pytest.fixture(scope="module")
def cases(project, allocated):
    def allocate(shape, strides, dtype):
        allocated.append(dirty_with_gaps(shape, strides, dtype))
        return allocated[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch._C._dynamo.guards, "_empty_strided_cpu", allocate)
        return project.import_wheel("shortened")


def by_raw_kernel(cases, index, x, n, incoming):
    launch = CASES[index][1]
    block = (*launch.get("block", [4, 1]), 1)
    listed = launch.get("threads", "4 * x.shape[0]")
    total = [eval(str(each), {"x": x}) for each in (listed if isinstance(listed, list) else [listed, 1])]
    gradient, y = torch.zeros_like(x), getattr(cases, f"case_{index}")(x, n).contiguous()
    kernel = getattr(cases.kernels, f"case_{index}").bwd
    kernel(x=(x, gradient), n=n, y=(y, incoming.contiguous().clone())).launchTotal(block, (*total, 1))
    return gradient


@pytest.mark.parametrize("index", range(len(CASES)), ids=[body for body, *_ in CASES])
def test_the_operators_gradient_is_the_raw_kernels(cases, device, index):
    torch.manual_seed(0)
    for rows, n in [(10, 10), (1, 3), (0, 10), (7, 0), (1000, 5)]:
        x, dense = torch.randn(rows, 3, device=device), torch.randn(rows, 6, device=device)
        for incoming in (dense[:, :3].contiguous(), dense[:, ::2], dense.sum().expand(rows, 3)):
            before, leaf = incoming.clone(), x.clone().requires_grad_()
            y = getattr(cases, f"case_{index}")(leaf, n)
            torch.full_like(x, torch.nan)  # what CUDA's allocator will hand out next
            (gradient,) = torch.autograd.grad(y, leaf, incoming)
            assert_close(gradient, by_raw_kernel(cases, index, x, n, incoming))
            assert torch.equal(incoming, before)


@pytest.mark.parametrize("index", range(len(CASES)), ids=[body for body, *_ in CASES])
def test_what_is_copied_and_what_is_filled(cases, allocated, index):
    x = torch.arange(30.0).cos().view(10, 3).requires_grad_()
    y = getattr(cases, f"case_{index}")(x, 10)
    allocated.clear()
    torch.autograd.grad(y, x, torch.ones(10, 3))
    copied, filled = CASES[index][2:]
    assert copied in (None, len(allocated) > 1)
    assert allocated[0]._base[..., 1].isnan().all() != filled


def test_half_gradients_need_no_float32_copies(cases, allocated):
    x, by = torch.arange(6.0).half().requires_grad_(), torch.tensor([2.0])
    y = cases.scaled(x, by)
    allocated.clear()
    assert torch.autograd.grad(y, x, x.detach())[0].tolist() == (2 * x).tolist()
    assert [tensor.dtype for tensor in allocated] == [torch.float16]


def test_a_large_broadcast_gradient(cases, device):
    x = torch.rand(50_003, 3, device=device, requires_grad=True)
    cases.case_0(x, 0).sum().backward()
    assert_close(x.grad, 2 * x + x.cos())


@contextmanager
def deterministic(**options):
    torch.use_deterministic_algorithms(True, **options)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def test_contended_sums_repeat_on_the_cpu(cases):
    x = torch.randn(1 << 20, generator=torch.Generator().manual_seed(0))
    with deterministic():
        assert len({tuple(cases.scatter(x).tolist()) for _ in range(8)}) == 1


@pytest.mark.cuda
def test_contended_sums_raise_or_warn_on_cuda(cases):
    x = torch.ones(3000, device="cuda")
    said = r"scatter does not have a deterministic implementation.* add floats to one element of `y`"
    with deterministic(), pytest.raises(RuntimeError, match=said):
        cases.scatter(x)
    with deterministic(), pytest.raises(RuntimeError, match=said):
        cases.kernels.scatter(x=x, y=x[:3].clone()).launchRaw((32, 1, 1), (2, 1, 1))
    with deterministic(warn_only=True), pytest.warns(UserWarning, match=said):
        assert cases.scatter(x).tolist() == [1000] * 3


@pytest.mark.cuda
def test_a_shared_gradient_is_repeatable_whether_or_not_it_is_wanted(cases):
    x, by = torch.ones(3000, device="cuda").half().requires_grad_(), torch.ones(1, device="cuda")
    with deterministic(), warnings.catch_warnings():
        warnings.simplefilter("error")
        cases.scaled(x, by).sum().backward()
        assert x.grad.eq(1).all()
        cases.scaled(x, by.requires_grad_()).sum().backward()
        assert by.grad.item() == 3000


@pytest.mark.cuda
def test_a_raw_launch_is_repeatable_only_if_threads_own_their_elements(ops):
    a, first, second, incoming = torch.ones(4, 64, device="cuda").unbind()
    with deterministic():
        launch = ops.kernels.total.bwd(a=(a, first), b=(a, second), y=(a, incoming))
        launch.launchRaw((32, 1, 1), (2, 1, 1))
        with pytest.raises(RuntimeError, match="several threads may"):
            launch.launchRaw((32, 2, 1), (2, 1, 1))
        with pytest.raises(RuntimeError, match="may share memory"):
            ops.kernels.total.bwd(a=(a, first), b=(a, first), y=(a, incoming)).launchRaw((32, 1, 1), (2, 1, 1))
