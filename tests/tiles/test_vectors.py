"""`CoopVec` and its layers give torch's results and derivatives, on the CPU, the emulated GPU and a real one."""

import pytest
import torch
import torch.nn.functional as F
from emulator.targets import Emulator

NETWORK = """
[Differentiable] CoopVec<T, 5> network<T : __BuiltinFloatingPointType>(
    CoopVec<T, 3> x, float gain, uniform DiffTensorView<T> w0, uniform DiffTensorView<T> b0,
    uniform DiffTensorView w1, uniform DiffTensorView<T> w2)
{
    var h = tanh(coopVecMatMulAdd<T, 72>(x, w0, b0) * gain);
    h = log(1 + exp(coopVecMatMul<T, 72>(h, w1))) + h;
    return coopVecMatMul<T, 5>(min(max(h, -2), 40), w2);
}
"""
TOLERANCES = {torch.float32: 2e-5, torch.half: 4e-3, torch.bfloat16: 3e-2}


def network(x, gain, w0, b0, w1, w2):
    h = torch.tanh(F.linear(x, w0, b0) * gain[:, None])
    return F.linear((F.softplus(F.linear(h, w1)) + h).clamp(-2, 40), w2)


def network_inputs(rows, dtype):
    torch.manual_seed(rows)
    x, w0, b0, w2 = (each.to(dtype) for each in map(torch.randn, [(rows, 3), (72, 3), (72,), (5, 72)]))
    return [x, torch.rand(rows), w0, b0, torch.randn(72, 72) / 8, w2]


def assert_near(found, expected, tolerance):
    for one, other in zip(found, expected, strict=True):
        assert (one.cpu().double() - other).norm() <= tolerance * other.norm()


def leaves_of(inputs, *place):
    return [each.to(*place).requires_grad_() if each.is_floating_point() else each for each in map(torch.clone, inputs)]


def with_gradients(function, inputs):
    result = function(*inputs)
    seed = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(result)
    return [result, *torch.autograd.grad(result, [each for each in inputs if each.requires_grad], seed)]


def compare(function, reference, inputs, device, tolerance):
    found = with_gradients(function, [each.to(device) for each in leaves_of(inputs, device)])
    assert_near(found, with_gradients(reference, leaves_of(inputs, torch.double)), tolerance)


def variants(ran):
    return {each.variant for each in ran}


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_a_network_of_odd_widths(dtype, target):
    ops = target.build(NETWORK, f'network = {{ dtypes = ["{str(dtype).removeprefix("torch.")}"] }}')
    with target.watching(seed=1) as ran:
        for rows in (1, 165) if isinstance(target, Emulator) else (1, 165, 40_001 if target.device == "cuda" else 999):
            compare(ops.network, network, network_inputs(rows, dtype), target.device, TOLERANCES[dtype])
    assert ran is None or variants(ran) == {"fused"}


def test_a_network_on_the_oldest_gpu(emulator):
    ops = emulator.build(NETWORK, 'network = { dtypes = ["float16"] }', architecture="7.5")
    compare(ops.network, network, network_inputs(40, torch.half), "cpu", TOLERANCES[torch.half])


SMALL = """
[Differentiable] CoopVec<float, 2> small(
    CoopVec<float, 3> x, DiffTensorView w0, DiffTensorView b0, uniform DiffTensorView w1)
{
    return coopVecMatMul<float, 2>(sin(coopVecMatMulAdd<float, 9>(x, w0, b0)), w1);
}
"""


def small(x, w0, b0, w1):
    return F.linear(torch.sin((w0 @ x[..., None])[..., 0] + b0), w1)


@pytest.fixture(scope="module")
def smalls(target):
    return target.build(SMALL, "small = { second-derivative = true }")


def small_inputs(*leading):
    torch.manual_seed(0)
    return [torch.randn(shape) for shape in [(3, 21, 3), (*leading, 9, 3), (*leading, 9), (2, 9)]]


@pytest.mark.parametrize("leading", [(), (3, 1)], ids=["broadcast", "ensemble"])
def test_weights_with_leading_dimensions(leading, smalls, target):
    compare(smalls.small, small, small_inputs(*leading), target.device, 2e-5)


def test_forward_mode_and_second_derivatives(smalls, target):
    def derivatives(function, inputs):
        tangent = torch.func.jvp(function, tuple(inputs), tuple(map(torch.cos, inputs)))[1]
        (slope,) = torch.autograd.grad(function(*inputs).square().sum(), inputs[0], create_graph=True)
        return [tangent, *torch.autograd.grad(slope.square().sum(), inputs)]

    found = derivatives(smalls.small, leaves_of(small_inputs(), target.device))
    assert_near(found, derivatives(small, leaves_of(small_inputs(), torch.double)), 1e-4)


def test_small_weights_are_refused_with_their_line(smalls, target):
    x, w0, b0, w1 = (each.to(target.device) for each in small_inputs())
    with pytest.raises(IndexError, match=r"kernels.slang:5:.*index 8 is out of bounds for dimension 0 of `w0`"):
        smalls.small(x, w0[:8], b0, w1)


def test_large_weights_are_refused_with_their_line(smalls, target):
    x, w0, b0, w1 = (each.to(target.device) for each in small_inputs(3, 1))
    wide, long = torch.cat([w1, w1], 1), torch.cat([b0, b0], -1)
    with pytest.raises(RuntimeError, match=r"slang:5:.*dimension 1 of `w1` has size 18, but this layer takes 9"):
        smalls.small(x, w0, b0, wide)
    with pytest.raises(RuntimeError, match="dimension 0 of `b0` has size 18"):
        smalls.small(x, w0, long, w1)
    torch.testing.assert_close(smalls.small(x, w0, long[..., :9], wide[:, :9]), smalls.small(x, w0, b0, w1))


def test_gradients_repeat_in_deterministic_mode(smalls, target):
    inputs = leaves_of(small_inputs(), target.device)
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (with_gradients(smalls.small, inputs) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))
    assert_near(first, with_gradients(small, leaves_of(small_inputs(), torch.double)), 2e-5)


DIVERGENT = """
typealias Vector = CoopVec<half, 16>;

[Differentiable] Vector routed(Vector h, DiffTensorView<half> w, DiffTensorView<half> b, int expert)
{
    return tanh(coopVecMatMulAdd<half, 16>(h, w, b, expert));
}

[CUDAKernel] [Differentiable]
void experts(DiffTensorView<half> x, TensorView<int> route,
    DiffTensorView<half> w, DiffTensorView<half> b, DiffTensorView<half> y)
{
    uint i = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x;
    if (i >= x.size(0) || route[i] < 0) return;
    var h = Vector.load(x, i);
    if (route[i] % 2 == 1)
        h = routed(h, w, b, 0);
    [MaxIters(3)]
    for (int turn = 0; turn < route[i]; turn++)
        h = routed(h, w, b, route[i]);
    h[2] = h[0] * h[1];
    h.store(y, i);
}

[CUDAKernel] [Differentiable]
void centred(DiffTensorView<half> x, DiffTensorView<half> w, DiffTensorView<half> b, DiffTensorView<half> y)
{
    uint i = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x;
    if (i >= x.size(0)) return;
    let h = routed(Vector.load(x, i), w, b, 1);
    routed(h - BlockSum(float(h[3])) / 64, w, b, cudaBlockIdx().x).store(y, i);
}
"""
TABLES = """
experts = { outputs = { y = "x.shape" }, threads = "x.shape[0]" }
centred = { outputs = { y = "x.shape" }, threads = "x.shape[0]", block = 64 }
"""


def routed(h, w, b):
    return torch.tanh((w @ h[..., None])[..., 0] + b)


def experts(x, route, w, b):
    h = torch.where((route % 2 == 1)[:, None], routed(x, w[0], b[0]), x)
    for turn in range(3):
        h = torch.where((turn < route)[:, None], routed(h, w[route], b[route]), h)
    return torch.cat([h[:, :2], h[:, :1] * h[:, 1:2], h[:, 3:]], 1) * (route >= 0)[:, None]


def centred(x, w, b):
    blocks = routed(x, w[1], b[1]).split(64)
    return torch.cat([routed(h - h[:, 3].sum() / 64, w[at], b[at]) for at, h in enumerate(blocks)])


def test_lanes_that_leave_branch_and_use_other_weights(target):
    ops = target.build(DIVERGENT, TABLES)
    torch.manual_seed(0)
    x, w, b = torch.randn(150, 16).half(), (torch.randn(4, 16, 16) / 4).half(), torch.randn(4, 16).half()
    route = torch.randint(-1, 4, (150,), dtype=torch.int32)
    with target.watching(seed=2) as ran:
        compare(
            lambda x, route, *rest: ops.experts(x, route.to(x.device), *rest),
            experts,
            [x, route, w, b],
            target.device,
            4e-3,
        )
        compare(ops.centred, centred, [x, w, b], target.device, 4e-3)
        with pytest.raises(RuntimeError, match="dimension 1 of `w` has size 32"):
            ops.experts(*(each.to(target.device) for each in (x, route, torch.cat([w, w], 1), b)))
        # What one row or one expert holds reaches no other.
        x[route == -1], x[7], w[3] = torch.nan, torch.inf, torch.nan
        found = ops.experts(*(each.to(target.device) for each in (x, route, w, b))).cpu()
    clean = (route != 3) & (torch.arange(150) != 7)
    assert found[clean].isfinite().all()
    assert ran is None or variants(ran) == {"fused"}


WIDE = """
[Differentiable] CoopVec<half, 8> wide(CoopVec<half, 8> x,
    uniform DiffTensorView<half> w0, uniform DiffTensorView<half> w1, uniform DiffTensorView<half> w2)
{
    return coopVecMatMul<half, 8>(sin(coopVecMatMul<half, 72>(sin(coopVecMatMul<half, 256>(x, w0)), w1)), w2);
}
"""


def test_weights_that_shared_memory_cannot_hold(gpu):
    torch.manual_seed(0)
    inputs = [(torch.randn(shape) / shape[1] ** 0.5).half() for shape in [(33, 8), (256, 8), (72, 256), (8, 72)]]
    inputs[2] = inputs[2].T.contiguous().T
    wide = gpu.build(WIDE, "wide = {}").wide
    compare(wide, lambda x, w0, w1, w2: ((x @ w0.T).sin() @ w1.T).sin() @ w2.T, inputs, gpu.device, 4e-3)
