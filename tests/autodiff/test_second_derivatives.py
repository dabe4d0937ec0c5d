"""Entry points with `second-derivative = true`, against torch's own derivatives of the same functions."""

from functools import partial

import pytest
import torch
from torch.autograd import gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.utils._python_dispatch import TorchDispatchMode

import kbuild
import kbuild.testing

SOURCE = """
[Differentiable] T wave<T : __BuiltinFloatingPointType>(T x, T scale, uniform float shift = 0.5)
{
    return sin(x * scale + T(shift)) * x;
}

struct Layer : IDifferentiable { double gain; double2 point; }
[Differentiable] double distance(Layer layer, Optional<double> bias, out double2 pull)
{
    pull = layer.point * layer.gain * layer.gain;
    return length(layer.point) * layer.gain + (bias.hasValue ? bias.value * bias.value * layer.gain : 0.0);
}

typealias View = DiffTensorView<double>;
[Differentiable] void softmax(View x, View y)
{
    double sum = 0;
    for (uint j = 0; j < x.size(0); j++) { y[j] = exp(x[j]); sum += y[j]; }
    for (uint j = 0; j < x.size(0); j++) y[j] /= sum;
}

[Differentiable] double lookup(int64_t row, uniform DiffTensorView<double2> table, double x)
{
    return length(table[row] * x + 1);
}

[CUDAKernel] [Differentiable] void energy(View x, TensorView<int64_t> bin, View sums)
{
    uint i = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x;
    if (i >= x.size(0)) return;
    double v = x[i];
    sums.InterlockedAdd(bin[i], v * BlockSum(v * v));
}

[Differentiable] void through(inout DifferentialPair<double> v, double d) { v = diffPair(v.p, d); }
[Differentiable] [BackwardDerivative(through)] double snap(double v) { return floor(v); }
[Differentiable] double snapped_cube(double x) { double s = snap(x); return s * s * s; }

[Differentiable] DifferentialPair<double> up(DifferentialPair<double> v) { return diffPair(exp(v.p), v.d * exp(v.p)); }
[ForwardDerivative(up)] double grow(double v) { return exp(v); }
[Differentiable] double grown(double x) { return x * grow(x); }
"""
ENTRY_POINTS = """
wave = { dtypes = ["float64", "bfloat16"], second-derivative = true }
once = { kernel = "wave", dtypes = ["float64"] }
distance = { second-derivative = true }
softmax = { outputs = { y = "x.shape" }, second-derivative = true }
lookup = { second-derivative = true }
energy = { outputs = { sums = [3] }, threads = "x.shape[0]", block = 4, second-derivative = true }
snapped_cube = { second-derivative = true }
grown = { second-derivative = true }
"""


@pytest.fixture(scope="module")
def ops(target):
    return target.build(SOURCE, ENTRY_POINTS, optimise=target.device == "cuda")


@pytest.fixture
def randn(target):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, dtype=torch.float64).to(target.device).requires_grad_()


def check(function, *inputs):
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, check_undefined_grad=True, nondet_tol=1e-12)


def wave(x, scale):
    return (x * scale + 0.5).sin() * x


def test_a_plain_function_with_broadcasts_and_numbers(ops, randn):
    check(ops.wave, randn(2, 3), randn(3))
    check(lambda x: ops.wave(x, 2.0, shift=0.25), randn(3))


def test_structs_optionals_and_several_results(ops, randn):
    check(lambda gain, point, bias: ops.distance((gain, point), bias), randn(3), randn(3, 2), randn())
    check(lambda gain, point: ops.distance((gain, point), None)[0], randn(3), randn(2))


def test_an_output_that_is_read_back(ops, randn):
    check(ops.softmax, randn(2, 4))


def test_a_kernel_with_a_block_sum_and_a_scatter(ops, randn, target):
    check(lambda x: ops.energy(x, torch.arange(7, device=target.device) % 3), randn(7))


@pytest.mark.parametrize("outer", [jacfwd, jacrev])
@pytest.mark.parametrize("inner", [jacfwd, jacrev])
def test_either_mode_over_either(ops, randn, outer, inner):
    x, scale = randn(3).detach(), randn(3).detach()
    got, expected = (outer(inner(f, (0, 1)), (0, 1))(x, scale) for f in (ops.wave, wave))
    torch.testing.assert_close(got, expected)


def test_hessians_under_vmap(ops, randn):
    x = randn(2, 4).detach()
    got, expected = (vmap(hessian(lambda row, f=f: f(row)[0].log()))(x) for f in (ops.softmax, lambda v: v.softmax(0)))
    torch.testing.assert_close(got, expected)


def test_a_first_pass_skips_the_gradients_that_nothing_asked_for(ops, randn):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments, keywords=None):
            needed.extend(arguments[-1] if "backward" in op.name() else ())
            return op(*arguments, **keywords or {})

    x, scale, needed = randn(3), randn(3), []
    total = ops.wave(x, scale).sum()
    with Watch():
        torch.autograd.grad(total, x, create_graph=True)
    assert needed == [True, False]


def test_views_of_vectors(ops, randn, target):
    check(partial(ops.lookup, torch.tensor([2, 0, 2], device=target.device)), randn(3, 2), randn(3))


def test_a_gradient_penalty_in_bfloat16(ops, randn):
    x, scale = randn(50).detach().bfloat16(), randn(50).detach().bfloat16()

    def penalty(f, x, scale):
        return grad(lambda scale: grad(lambda x: f(x, scale).sum())(x).square().sum())(scale)

    got = penalty(ops.wave, x, scale)
    assert got.dtype is torch.bfloat16
    torch.testing.assert_close(got.double(), penalty(wave, x.double(), scale.double()), atol=0.1, rtol=0.1)


def test_it_traces_under_torch_compile(cpu):
    ops, (x, scale) = cpu.build(SOURCE, ENTRY_POINTS, optimise=False), torch.randn(2, 5, dtype=torch.float64)

    def step(f):
        return grad(lambda scale: grad(lambda x: f(x, scale).sum())(x).square().sum())(scale)

    torch.testing.assert_close(torch.compile(step, backend="aot_eager", fullgraph=True)(ops.wave), step(wave))


def test_a_hand_written_backward_is_differentiated_as_it_is_written(ops, randn):
    x = 3 * randn(5)
    (slope,) = torch.autograd.grad(ops.snapped_cube(x).sum(), x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(slope.sum(), x)[0], 6 * x.floor())


def test_the_orders_that_were_not_built_raise(ops, randn):
    x = randn(3)
    with pytest.raises(RuntimeError, match="once has no second derivative: set `second-derivative = true`"):
        hessian(lambda x: ops.once(x, 2.0).sum())(x)
    with pytest.raises(RuntimeError, match="wave has no third derivative"):
        jacrev(jacrev(jacrev(lambda x: ops.wave(x, 2.0))))(x)
    assert not [name for name in dir(ops) + dir(ops.kernels) if "tangent" in name]


BACKWARD = "void back(inout DifferentialPair<float> v, float d) { v = diffPair(v.p, %s); }\n"
USES_IT = (
    "[BackwardDerivative(back)] float g(float v) { return v; }\n[Differentiable] float f(float x) { return g(x) * x; }"
)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("float f(float x) { return x; }", "`f` has no derivative"),
        ("[Differentiable] float f(float x, inout int calls) { calls++; return x; }", "would write to `calls` again"),
        (BACKWARD % "d * v.p" + USES_IT, r"mark `back` `\[Differentiable\]`"),
        ("[Differentiable] " + BACKWARD % "clamp(d, -1, 1)" + USES_IT, "`g`'s backward, which is not linear"),
        (
            "void back(DiffTensorView x, float d) { x.diff.diff.InterlockedAdd(0, d); }\n"
            "[BackwardDerivative(back)] float first(DiffTensorView x) { return x[0]; }\n"
            "[Differentiable] float f(DiffTensorView x) { return first(x); }",
            "`first` takes a `DiffTensorView`",
        ),
    ],
)
def test_what_has_no_second_derivative_is_refused(source, message):
    with pytest.raises(kbuild.UserError, match=message):
        kbuild.load(source=source, entry_points={"f": {"second-derivative": True}})


def test_a_hand_written_forward_derivative_is_differentiated(ops, randn):
    assert gradgradcheck(ops.grown, randn(5))


def test_check_compares_second_derivatives(ops, randn):
    def right_only_once(x):
        point = x.detach()
        return point * point.exp() + (x - point) * (1 + point) * point.exp()

    x = randn(5)
    kbuild.testing.check(ops.grown, lambda x: x * x.exp(), x, devices=[x.device], opcheck=False)
    with pytest.raises(AssertionError, match="second derivative in `x`"):
        kbuild.testing.check(ops.grown, right_only_once, x, devices=[x.device], opcheck=False)
