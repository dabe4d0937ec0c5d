"""Gradients that many positions add to: summed by the kernel itself, and in a fixed order when that is asked for."""

import pytest
import torch
from emulator.targets import Emulator

SOURCE = """
[Differentiable] BFloat16 affine(BFloat16 x, float gain, BFloat16 shift)
{
    return BFloat16(float(x) * gain + float(shift));
}
[Differentiable] float3 moved(float3 point, float3 offset) { return point * offset; }
[Differentiable] float weighed(DiffTensorView x, uniform DiffTensorView weight)
{
    float sum = 0;
    for (uint j = 0; j < x.size(0); j++) sum += x[j] * weight[j];
    return sum;
}
[CUDAKernel] [Differentiable] void biased(DiffTensorView x, DiffTensorView bias, DiffTensorView y)
{
    uint3 at = cudaBlockIdx() * cudaBlockDim() + cudaThreadIdx();
    if (at.x < x.size(1) && at.y < x.size(0)) y[at.y, at.x] = x[at.y, at.x] * bias[at.x % bias.size(0)];
}
"""
ENTRY_POINTS = """
affine = {}
moved = {}
weighed = {}
biased = { outputs = { y = "x.shape" }, threads = ["x.shape[1]", "x.shape[0]"] }
"""


@pytest.fixture(scope="module")
def ops(gpu):
    return gpu.build(SOURCE, ENTRY_POINTS)


def gradients(function, inputs, seed, device):
    leaves = [each.detach().to(device).requires_grad_() for each in inputs]
    return [each.cpu() for each in torch.autograd.grad(function(*leaves), leaves, seed.to(device))]


def small(*shape):
    """Whole numbers, whose sums are exact in any order."""
    return torch.randint(-2, 3, shape).float()


@pytest.mark.parametrize(
    ("shape", "gain", "shift", "is_summed"),
    [
        ((256, 1152), (1,), (1152,), True),
        ((4, 16, 4099), (16, 1), (4, 1, 1), True),
        ((40, 7001), (7001,), (40, 7001), False),
        ((40, 7001), (7001,), (40, 1), True),
        ((1100, 8 * 31), (8 * 31,), (8 * 31,), True),  # more blocks than the emulator's GPU holds
        ((3, 1400, 64), (3, 1, 64), (1400, 1), True),
        ((90000, 3), (3,), (1,), False),
    ],
)
def test_a_broadcast_gradient_is_summed_in_the_kernel(shape, gain, shift, is_summed, ops, gpu):
    torch.manual_seed(0)
    inputs, seed = [small(*shape).bfloat16(), small(*gain), small(*shift).bfloat16()], small(*shape).bfloat16()
    with gpu.watching(seed=1) as ran:
        found = gradients(ops.affine, inputs, seed, gpu.device)
    expected = gradients(
        lambda x, gain, shift: x * gain + shift, [each.float() for each in inputs], seed.float(), "cpu"
    )
    assert all(one.equal(other.to(one.dtype)) for one, other in zip(found, expected, strict=True))
    assert ran is None or (("affine_backward_summing", "tiled") in ran) == is_summed


@pytest.mark.parametrize("shape", [(4100, 4099), (600, 50264), (2000, 8200)], ids=str)
def test_the_gradient_of_a_wide_row_that_many_share(shape, ops, gpu):
    if isinstance(gpu, Emulator):
        pytest.skip("the emulator takes long over so many positions")
    inputs, seed = [small(*shape).bfloat16(), small(shape[1]), small(*shape).bfloat16()], small(*shape).bfloat16()
    assert gradients(ops.affine, inputs, seed, gpu.device)[1].equal((inputs[0].float() * seed.float()).sum(0))


@pytest.mark.parametrize("offset", [(3,), (2048, 1, 3), (128, 3)])
def test_a_broadcast_vector_s_gradient(offset, ops, gpu):
    inputs, seed = [small(2048, 128, 3), small(*offset)], small(2048, 128, 3)
    found, expected = gradients(ops.moved, inputs, seed, gpu.device), gradients(torch.mul, inputs, seed, "cpu")
    assert all(map(torch.equal, found, expected))


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize(
    ("name", "reference", "shapes"),
    [
        ("weighed", lambda x, weight: x @ weight, [(700, 40), (40,), (700,)]),
        ("biased", lambda x, bias: x * bias.repeat(10), [(90, 70), (7,), (90, 70)]),
        ("biased", lambda x, bias: x * bias, [(5, 9000), (9000,), (5, 9000)]),  # which takes several windows
    ],
)
def test_a_shared_gradient_gets_a_fixed_order(name, reference, shapes, ops, gpu):
    if isinstance(gpu, Emulator) and shapes[1] == (9000,):
        pytest.skip("the emulator takes long over so many replicas")
    *inputs, seed = (torch.randn(shape) for shape in shapes)
    runs = []
    for order in range(2):
        with gpu.watching(seed=order):
            runs.append(gradients(getattr(ops, name), inputs, seed, gpu.device))
    assert all(map(torch.equal, *runs))
    torch.testing.assert_close(runs[0], gradients(reference, inputs, seed, "cpu"), rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("deterministic")
def test_a_gradient_too_large_for_replicas_still_raises(ops, gpu):
    x, bias = torch.randn(2, 300_000), torch.randn(300_000)
    with pytest.raises(RuntimeError, match=r"several threads may add floats to one element of `bias\.grad`"):
        gradients(ops.biased, [x, bias], x, gpu.device)
