"""Groupshared memory past 48 KiB, which on CUDA is dynamic. The emulator has 99 KiB, and every GPU at least 64."""

import sys

import pytest
import torch

from kbuild import UserError
from kbuild.compiler.files import Files
from kbuild.compiler.optimise.cuda import shared_memory
from kbuild.compiler.options import Options
from kbuild.compiler.pipeline import compile_header, compile_source

# `small`, `large` and `largest` each keep `notes` in another place.
SOURCE = """
groupshared bool started;
groupshared double notes[33];
groupshared float tile[15000], vast[58000];
groupshared float beyond[1 << 18];

[noinline] double swapped(uint t, double value)
{
    notes[t] = value;
    GroupMemoryBarrierWithGroupSync();
    return notes[31 - t];
}

[AutoPyBindCUDA][CUDAKernel] void small(TensorView<float> y)
{
    uint t = cudaThreadIdx().x;
    y[t] = float(swapped(t, y[t]));
}

[AutoPyBindCUDA][CUDAKernel] void large(TensorView<float> x, TensorView<int> places, TensorView<float> y)
{
    uint t = cudaThreadIdx().x, row = cudaBlockIdx().x;
    if (t == 0) started = true;
    for (uint i = t; i < 15000; i += 32) tile[i] = x[row, i];
    float other = float(swapped(t, t));
    y[row, t] = started ? tile[places[t]] + other : 0;
}

[AutoPyBindCUDA][CUDAKernel] void largest(TensorView<float> y)
{
    uint t = cudaThreadIdx().x;
    vast[57999 - t] = y[t];
    float other = float(swapped(t, t));
    y[t] = vast[57968 + t] + other;
}

// One test launches it, and so sees it loaded.
[AutoPyBindCUDA][CUDAKernel] void unloaded(TensorView<float> y) { tile[cudaThreadIdx().x] = y[0]; }

void reversedBackward(DiffTensorView x, DiffTensorView y)
{
    uint t = cudaThreadIdx().x;
    beyond[(1 << 18) - 1 - t] = y.diff.diff[t];
    GroupMemoryBarrierWithGroupSync();
    x.diff.diff[t] = beyond[(1 << 18) - 32 + t];
}

[BackwardDerivative(reversedBackward)] void reversed(DiffTensorView x, DiffTensorView y)
{
    y.primal[cudaThreadIdx().x] = x.primal[31 - cudaThreadIdx().x];
}

[AutoPyBindCUDA][CUDAKernel][Differentiable] void reverse(DiffTensorView x, DiffTensorView y) { reversed(x, y); }
"""
BLOCK, ONE = (32, 1, 1), (1, 1, 1)


def run_large(module, device, last_place=14999):
    x = torch.arange(30000.0, device=device).view(2, 15000)
    places, y = torch.arange(32, dtype=torch.int32, device=device) * 400, torch.zeros(2, 32, device=device)
    places[-1:].fill_(last_place)
    module.large(x=x, places=places, y=y).launchRaw(BLOCK, (2, 1, 1))
    return y, x[:, places] + torch.arange(32, device=device).flip(0)


def compiled(folder, source):
    (folder / "source.slang").write_text(source)
    return compile_source(folder / "source.slang", Options(backends=("cuda",)), Files(folder), "kb")


def test_large_and_small_kernels_share_a_helper(target):
    module, y = target.build(SOURCE), torch.arange(32.0, device=target.device)
    assert torch.equal(*run_large(module, target.device))
    module.small(y=y).launchRaw(BLOCK, ONE)
    assert y.tolist() == list(range(32))[::-1]


def test_a_variant_and_the_plain_kernel_both_get_their_memory(emulator):
    module = emulator.build(SOURCE)
    x, places, y = torch.ones(1, 15000), torch.zeros(32, dtype=torch.int32), torch.zeros(1, 32)
    with emulator.watching() as ran:
        module.large(x=x, places=places, y=y).launchRaw(BLOCK, ONE)
        module.large(x=x, places=places, y=x[:, :32]).launchRaw(BLOCK, ONE)  # no variant takes an overlap
    assert ran == [("large", "strided"), ("large", "plain")]
    assert y[0].tolist() == x[0, :32].tolist() == list(range(32, 0, -1))


def test_subscripts_are_still_checked(emulator):
    with pytest.raises(RuntimeError, match=r"kernels.slang:\d+: .*`tile`"):
        run_large(emulator.build(SOURCE), "cpu", last_place=15000)


def test_a_gpu_with_too_little_says_so(gpu):
    module, y = gpu.build(SOURCE), torch.zeros(32, device=gpu.device)
    if gpu.device == "cuda" and torch.cuda.get_device_properties(0).shared_memory_per_block_optin >= 232264:
        module.largest(y=y).launchRaw(BLOCK, ONE)
        assert y.tolist() == list(range(32))[::-1]
        return
    for _ in range(2):
        with pytest.raises(
            RuntimeError, match=r"largest cannot run on cuda:0: it uses 232,264 bytes .* allows \d+,\d+"
        ):
            module.largest(y=y).launchRaw(BLOCK, ONE)


def test_the_emulator_refuses_a_kernel_that_has_not_opted_in(emulator, monkeypatch):
    module = emulator.build(SOURCE)
    driver = sys.modules[f"{module.__package__}._kbuild"].driver
    monkeypatch.setattr(driver, "_allow_all_shared_memory", lambda *arguments: 0)
    with pytest.raises(RuntimeError, match="asks for 60000 bytes of dynamic shared memory, and the limit is 49152"):
        module.unloaded(y=torch.zeros(32)).launchRaw(BLOCK, ONE)


def reverse_backward(target):
    x, y, x_grad = (torch.zeros(32, device=target.device) for _ in range(3))
    module = target.build(SOURCE)
    module.reverse(x=x, y=y).launchRaw(BLOCK, ONE)
    module.reverse.bwd(x=(x, x_grad), y=(y, torch.arange(32.0, device=target.device))).launchRaw(BLOCK, ONE)
    return x_grad


def test_a_derivative_that_fits_no_gpu_raises_at_its_launch(gpu):
    with pytest.raises(RuntimeError, match=r"reverse.bwd cannot run on cuda:0: it uses 1,048,576 bytes"):
        reverse_backward(gpu)


def test_the_cpu_runs_it(cpu):
    assert reverse_backward(cpu).tolist() == list(range(32))[::-1]


def test_the_build_only_warns_of_it(tmp_path):
    (warning,) = (each for each in compiled(tmp_path, SOURCE).warnings if "groupshared" in each.message)
    assert "warning: `reverse.bwd` cannot run on CUDA: it uses 1,048,576 bytes" in str(warning)
    assert "`beyond` takes 1,048,576" in str(warning)


def test_a_variant_that_needs_more_than_its_kernel_is_left_out(tmp_path, monkeypatch):
    source = """[AutoPyBindCUDA][CUDAKernel] void count(TensorView<int> x, TensorView<int> bins)
    { InterlockedAdd(bins[x[cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x]], 1); }"""
    assert "bins_sums" in compiled(tmp_path, source).cuda
    monkeypatch.setattr(shared_memory, "MAX_STATIC_BYTES", 1024)
    assert compiled(tmp_path, source).cuda.count("__global__") == 1


def test_a_header_keeps_to_48_kb(tmp_path):
    source = """groupshared float tile[13000];
    float staged(float x) { tile[cudaThreadIdx().x] = x; return tile[0]; }
    void backward(inout DifferentialPair<float> x, float d) { x = diffPair(x.p, staged(d)); }
    [BackwardDerivative(backward)] float same(float x) { return x; }
    [CudaDeviceExport][Differentiable] float f(float x) { return CALL; }"""
    path = tmp_path / "source.slang"
    path.write_text(source.replace("CALL", "same(x)"))
    header = compile_header(path, Options(), Files(tmp_path))
    assert "void f(float x, float& d_x, float d_result) = delete;" in header.text
    assert any("`f.bwd` cannot run on CUDA: it uses 52,000 bytes" in each.message for each in header.warnings)
    path.write_text(source.replace("CALL", "no_diff staged(x)"))
    with pytest.raises(UserError, match=r"source.slang:5:\d+: error: `f` uses 52,000 bytes .* a header allows 49,152"):
        compile_header(path, Options(), Files(tmp_path))


@pytest.mark.cuda
def test_the_first_launch_may_be_captured(load_text):
    module, graph = load_text(SOURCE, backends=["cuda"]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y, expected = run_large(module, "cuda")
    graph.replay()
    assert torch.equal(y, expected)


@pytest.mark.cuda
def test_a_checked_build(load_text):
    assert torch.equal(*run_large(load_text(SOURCE, backends=["cuda"], checked=True), "cuda"))
