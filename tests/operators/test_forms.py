"""What every entry point can take: defaults, None, several dtypes, views of vectors, shapes, and its own backward."""

import inspect
import sys
from types import ModuleType

import pytest
import torch
from torch.testing import assert_close

from kbuild.testing import check

SOURCE = """
uint thread() { return cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x; }

[CUDAKernel] [Differentiable] void affine<T : __BuiltinFloatingPointType, W : __BuiltinFloatingPointType>(
    DiffTensorView<T> x, DiffTensorView<T> y, Optional<DiffTensorView<W>> bias = none,
    float by = 0.1, Optional<int2> range = none)
{
    uint i = thread();
    if (i >= x.size(0)) return;
    float value = float(x[i]) * by + (bias.hasValue ? float(bias.value[i]) : 0.0);
    y[i] = T(range.hasValue ? clamp(value, range.value.x, range.value.y) : value);
}

[CUDAKernel] [Differentiable]
void directions(DiffTensorView<float3> points, DiffTensorView<float3> unit, DiffTensorView<float3> squares)
{
    uint i = thread();
    if (i < points.size(0)) unit[i] = normalize(points[i]);
    if (i < 3 * points.size(0)) squares[i / 3][i % 3] = points[i / 3][i % 3] * points[i / 3].x;
}

[CUDAKernel]
void shaped(TensorView<float> x, TensorView<int> a, TensorView<int> b, TensorView<int> c, TensorView<int> d, int n) {}

uint2 place() { return cudaBlockIdx().yz * cudaBlockDim().yz + cudaThreadIdx().yz; }

[CUDAKernel] void tall(TensorView<int> y, uint rows, uint planes)
{
    GroupMemoryBarrierWithGroupSync();  // so that it keeps its blocks
    y[place().x, place().y] = place().x + place().y + cudaGridDim().y - cudaGridDim().z;
}

[CUDAKernel] void cube(TensorView<float> x, TensorView<float> unused, TensorView<float> y, float by, int n)
{
    if (thread() < n) y[thread()] = x[thread()] * x[thread()] * x[thread()] * by;
}

[CUDAKernel]
void cube_backward(TensorView<float> x, TensorView<float> grad_y, TensorView<float> grad_x, float by, int n, int step)
{
    for (int i = thread(); i < n; i += step)
        grad_x[i] = 3 * x[i] * x[i] * by * grad_y[i];
}

float product(float a, float b) { return a * b; }
void product_backward(float a, float b, float grad_result, out float grad_a, out float grad_b)
{
    grad_a = b * grad_result;
    grad_b = a * grad_result;
}
"""
ENTRY_POINTS = """
affine = { dtypes = [["float32", "float32"], ["bfloat16", "float32"]], outputs = { y = "x.shape" }, threads = "x.shape[0]", require = "bias is None or bias.shape == x.shape" }
directions = { outputs = { unit = "points.shape", squares = "points.shape" }, threads = "points.numel()" }
shaped = { outputs = { a = "x.shape[:-1]", b = "[*x.shape[1:], n, *x.shape[:1]]", c = ["*x.shape[-2:]", "next_power_of_2(n)"], d = "x.shape[1:2] + (x.shape[1:][-1], x.stride(0))" }, threads = 1, require = "x.shape[:1] == (2,)" }
tall = { outputs = { y = ["rows", "planes"] }, threads = [1, "rows", "planes"], block = 1 }
cube = { outputs = { y = "x.shape" }, bind = { n = "x.numel()" }, threads = "n", backward = { kernel = "cube_backward", grid = 2, block = 32, bind = { step = "grid.x * block.x" } } }
python_cube = { kernel = "cube", outputs = { y = "x.shape" }, bind = { n = "x.numel()" }, threads = "n", backward = "own_backwards:cube" }
product = { backward = "product_backward" }
forgetful = { kernel = "product", backward = "own_backwards:forgetful" }
"""  # noqa: E501

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def hardware(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def ops(hardware):
    ops = hardware.build(SOURCE, ENTRY_POINTS)

    def cube(x, y, grad_y, n):
        assert n == x.numel()
        return {"x": ops.product(3 * y / x, grad_y), "unused": None}

    module = sys.modules["own_backwards"] = ModuleType("own_backwards")
    module.cube, module.forgetful = cube, lambda b, grad_result: {"a": b * grad_result}
    return ops


def affine(x, bias=None, by=0.1, range=None):
    y = x.float() * by + (0 if bias is None else bias)
    return (y if range is None else y.clamp(*range)).to(x.dtype)


def test_defaults_none_and_several_dtypes(ops, hardware):
    x, bias = torch.randn(2, 300, device=hardware.device)
    assert str(inspect.signature(ops.affine)) == "(x, bias=None, by=0.1, range=None)"
    check(ops.affine, affine, x)
    check(ops.affine, affine, x.bfloat16(), bias, range=(-1, 1), opcheck=False)
    with pytest.raises(RuntimeError, match=r"`bias is None or bias\.shape == x\.shape` is required"):
        ops.affine(x, bias[:5])
    with pytest.raises(RuntimeError, match=r"`bias` must have dtype torch\.float32"):
        ops.affine(x.bfloat16(), bias.bfloat16())
    y = torch.empty_like(x)
    ops.kernels.affine[torch.float32, torch.float32](x=x, y=y, bias=None, by=2, range=None).launchTotal(
        (64, 1, 1), (300, 1, 1)
    )
    assert_close(y, 2 * x)


def test_views_of_vectors_have_derivatives(ops, hardware):
    def reference(points):
        return torch.nn.functional.normalize(points, dim=1), points * points[:, :1]

    check(ops.directions, reference, torch.randn(300, 3), opcheck=False)


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 4, 5)])
def test_shapes_can_be_sliced_and_joined(ops, hardware, shape):
    for device, n in [(hardware.device, 5), ("meta", 5), (hardware.device, 8), ("meta", 0), (hardware.device, 0)]:
        x, power = torch.empty(shape, device=device), 8 if n else 1
        expected = [shape[:-1], (*shape[1:], n, 2), (*shape[-2:], power), (3, shape[-1], x.stride(0))]
        assert [each.shape for each in ops.shaped(x, n)] == expected
    with pytest.raises(RuntimeError, match="has 7 dimensions, and the limit is 6"):
        ops.shaped(torch.empty([2] * 6, device=hardware.device), 1)


@pytest.mark.parametrize(("rows", "planes"), [(140_000, 2), (2, 70_000)])
def test_threads_may_pass_the_grids_limits(ops, hardware, rows, planes):
    expected = torch.arange(rows)[:, None] + torch.arange(planes) + rows - planes
    assert_close(ops.tall(rows, planes).cpu(), expected.int())


@pytest.mark.parametrize("name", ["cube", "python_cube"])
def test_a_backward_of_ones_own(ops, hardware, name):
    def reference(x, unused, by):
        return x**3 * by

    function, x = getattr(ops, name), torch.rand(200, device=hardware.device) + 1
    check(function, reference, x, x, 0.5)
    leaf = x.clone().requires_grad_()
    torch.compile(lambda x: function(x, x.detach(), 2.0).sum(), backend="aot_eager", fullgraph=True)(leaf).backward()
    assert_close(leaf.grad, 6 * x * x)
    assert_close(torch.func.grad(lambda x: function(x, x.detach(), 2.0).sum())(x), leaf.grad)


def test_an_own_backward_fails_only_when_it_is_differentiated(ops, hardware):
    a = torch.ones(3, device=hardware.device, requires_grad=True)
    (gradient,) = torch.autograd.grad(ops.product(a, a).sum(), a, create_graph=True)
    assert gradient.tolist() == [2] * 3
    with pytest.raises(RuntimeError, match=r"no derivative: mark its kernel \[Differentiable\]"):
        gradient.sum().backward()


def test_a_plain_function_is_the_backward_of_another(ops):
    check(ops.product, torch.mul, torch.randn(5, 1), torch.randn(4), opcheck=False)


def test_an_own_backward_loses_no_gradient(ops, hardware):
    a, b = (torch.ones(3, device=hardware.device, requires_grad=True) for _ in range(2))
    ops.forgetful(a, b.detach()).sum().backward()
    with pytest.raises(RuntimeError, match="returned no gradient for `b`"):
        ops.forgetful(a, b).sum().backward()
    assert a.grad.tolist() == [1] * 3
