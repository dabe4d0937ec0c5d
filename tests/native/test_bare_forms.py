"""Bare kernels as extensions write them: torch's types, optional pointers, strides, constants and grid barriers."""

import shutil
from pathlib import Path

import pytest
import torch
from project.scratch import Scratch
from torch.testing import assert_close

from kbuild.testing import check


@pytest.fixture(scope="module")
def project(tmp_path_factory, arch):
    scratch = Scratch(shutil.copytree(Path(__file__).with_name("forms"), tmp_path_factory.mktemp("forms") / "project"))
    scratch.build(*arch)
    return scratch


@pytest.fixture(scope="module")
def ops(project):
    return project.import_wheel("forms")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_an_optional_pointer_takes_none(ops, device, dtype):
    x = torch.arange(5, device=device, dtype=dtype)
    assert_close(ops.shift(x, x[2:]), x + 2)
    for shift in (ops.shift, torch.compile(ops.shift, backend="aot_eager", fullgraph=True)):
        assert_close(shift(x, None), x)
    assert_close(ops.shift(x, bias=x[2:2]), x)
    with pytest.raises(TypeError, match="`x`"):
        ops.shift(None, None)


def test_strides_and_gradients_under_any_name(ops, device):
    whole, weight = torch.randn(2, 4, 6, device=device, requires_grad=True), torch.randn(4, 3, device=device)
    for given in (None, weight.requires_grad_()):
        wanted = [whole] if given is None else [whole, given]
        expected = whole[0, :, 1:4] ** 2 * (1 if given is None else given)
        # A saved tensor comes back contiguous here, so the backward kernel needs another stride.
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda saved: saved):
            repacked = ops.weigh(whole[0, :, 1:4], given)
        gradients = torch.autograd.grad(expected.sum(), wanted)
        for found in (repacked, ops.weigh(whole[0, :, 1:4], given)):
            assert_close((found, torch.autograd.grad(found.sum(), wanted)), (expected, gradients))
    with pytest.raises(RuntimeError, match="`x` must be contiguous in dimension 1"):
        ops.weigh(weight.t(), None)
    with pytest.raises(RuntimeError, match=r"weight is None or weight\.shape == x\.shape"):
        ops.weigh(weight, weight[:2])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.uint8])
def test_packed_accessors_take_any_strides(ops, device, dtype):
    x = torch.arange(24, device=device).to(dtype).view(4, 6)
    for view in (x, x.t(), x[1:, ::2], x[:1].expand(3, 6)):
        assert_close(ops.transpose(view), view.t())
    assert "(Tensor x) -> Tensor" in str(ops.transpose.op._schema)
    with pytest.raises(RuntimeError, match="`x`"):
        ops.transpose(x.view(2, 2, 6))


def test_a_32_bit_accessor_refuses_what_it_cannot_reach(ops):
    with pytest.raises(RuntimeError, match="too large for a 32-bit accessor"):
        ops.transpose(torch.empty(2**31 + 1, dtype=torch.uint8).as_strided([2, 1], [2**31, 1]))


def test_they_are_sound_operators(ops):
    check(ops.weigh, lambda x, weight: x * x * weight, torch.randn(3, 4), torch.randn(3, 4))


@pytest.mark.cuda
def test_constants_are_set_for_each_launch(ops):
    x, taps = torch.arange(300.0, device="cuda"), torch.tensor([1.0, 2, 0, 3], device="cuda")
    whole, short = ops.polynomial(x, taps), ops.polynomial(x, taps[:2])
    assert_close((whole, short), (1 + 2 * x + 3 * x * x, 1 + 2 * x))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ops.polynomial(x, taps)
    taps.zero_()
    graph.replay()
    assert not y.any()
    with pytest.raises(RuntimeError, match="`taps` has 1200 bytes, but its `__constant__` variable holds 16"):
        ops.polynomial(x, x)


@pytest.mark.cuda
def test_only_a_kernel_with_a_grid_barrier_is_launched_cooperatively(ops):
    x, many = torch.arange(20_000.0, device="cuda"), torch.zeros(1 << 24, device="cuda")
    assert_close(ops.reverse(x)[1], x.flip(0))
    with pytest.raises(RuntimeError, match="all its blocks must be on the GPU at once"):
        ops.reverse(many)
    ops.count(many)
    assert many.all()


def test_a_launch_that_would_not_serve_the_kernel_is_an_error(project, ops, arch):
    manifest = (project.root / "kbuild.toml").read_text()
    manifest = manifest.replace('constants = ["filters::taps"]', "").replace('["bias"]', '["biass"]')
    manifest = manifest.replace('y = "dy"', 'y = "dz"') + "[modules.ops.entry-points.staged]\nthreads = 1"
    said = project.write({"kbuild.toml": manifest}).fail("build", *arch)
    assert "`polynomial` reads `__constant__` variable `taps`, which nothing sets" in said
    assert "`staged` has an `extern __shared__` array" in said
    assert "`biass` is not one of the kernel's input pointers" in said
    assert "the backward kernel has no pointer `dz`" in said
