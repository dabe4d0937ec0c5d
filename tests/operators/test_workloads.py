"""Every workload as an operator, through `kbuild.testing`; and that `kbuild.testing` notices what is wrong."""

import importlib
import runpy
from functools import partial

import pytest
import torch
from project.scratch import CHECKOUT
from torch.autograd.function import once_differentiable

from kbuild.testing import check

CASES = runpy.run_path(str(CHECKOUT / "benchmarks/workloads/cases.py"))["CASES"]


@pytest.mark.parametrize("name", CASES)
def test_a_workload_matches_its_reference_and_passes_opcheck(site, device, name):
    torch.manual_seed(0)
    case = CASES[name](1024)
    names = [name for name in case.args if name != "result"]

    def reference(*values):
        given = dict(zip(names, values, strict=True))
        written = case.reference(**(case.args | given))
        for key in written.keys() & given.keys():
            given[key].copy_(written[key])
        return written.get("result")

    function = getattr(importlib.import_module("operated.workloads"), name)
    check(function, reference, *(case.args[name] for name in names), devices=[device], rtol=2e-3, atol=2e-3)


class Doubled(torch.autograd.Function):
    """The identity, with the wrong gradient."""

    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


@pytest.mark.parametrize(
    ("reference", "said"),
    [
        (lambda x, by: x * by, "square on cpu, output `y`: Tensor-likes are not close"),
        (lambda x, by: (x * x * by).double(), "output `y`: .*dtype"),
        (lambda x, by: x.square_() * by, "`x` after the call"),
        (lambda x, by: Doubled.apply(x * x * by), "gradient of `x`"),
        (lambda x, by: (x, x), "has 1 outputs, but the reference gave 2"),
    ],
)
def test_check_says_what_differs(ops, reference, said):
    x = torch.arange(10.0)[1::2]
    with pytest.raises(AssertionError, match=said):
        check(ops.square, reference, x, 2.0)
    assert (x.tolist(), x.requires_grad) == ([1, 3, 5, 7, 9], False)


def test_check_runs_on_each_device_with_the_strides_given(ops):
    seen = set()

    def reference(a, b):
        seen.add((a.device.type, a.stride()))
        return a + 2 * b

    a = torch.arange(10.0)[1::2]
    check(ops.total, reference, a, a, opcheck=False)
    assert seen == {(device, (2,)) for device in ["cpu", *["cuda"] * torch.cuda.is_available()]}


def test_check_leaves_out_derivatives_that_the_operator_rejects(ops):
    x, calls = torch.rand(3), torch.zeros(1, dtype=torch.int32)
    check(ops.counting, lambda x, calls: (calls.add_(3), x.exp())[1], x, calls)
    check(ops.in_place, lambda x, target: (target.copy_(3 * x), None)[1], x, x)


def test_check_takes_keywords_and_broadcast_inputs(ops, device):
    for x in (torch.randn(1).expand(8), torch.randn(8)):
        check(ops.square, lambda x, by: x * x * by, x, by=3.0, devices=[device])
    check(ops.any_rank, lambda x: 3 * x, x=torch.randn(6).unfold(0, 3, 1), devices=[device])


class Gain(torch.nn.Module):
    def __init__(self, multiply):
        super().__init__()
        self.multiply, self.weight = multiply, torch.nn.Parameter(torch.randn(5))

    def forward(self, x):
        return self.multiply(x, self.weight)


def test_check_takes_any_callable(ops, x):
    check(torch.vmap(lambda x: ops.square(x, 2.0)), lambda x: 2 * x * x, torch.randn(2, 8))

    class Raw(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, by):
            ctx.save_for_backward(x), setattr(ctx, "by", by)
            ops.kernels.square(x=x, by=by, y=(y := torch.empty_like(x))).launchRaw((8, 1, 1), (1, 1, 1))
            return y

        @staticmethod
        def backward(ctx, gradient):
            (x,) = ctx.saved_tensors
            pairs = {"x": (x, found := torch.zeros_like(x)), "y": (torch.empty_like(x), gradient.clone())}
            ops.kernels.square.bwd(**pairs, by=ctx.by).launchRaw((8, 1, 1), (1, 1, 1))
            return found, None

    check(Raw.apply, lambda x, by: x * x * by, x, 2.0)
    check(partial(ops.square, by=1.0), torch.square, x)
    # Its second input can have no gradient.
    check(lambda x, w: {"a": ops.several(x, w)[0]}, lambda x, w: {"a": x.sin() * w}, x, x + 1, opcheck=False)
    layer = Gain(ops.product)
    for reference in (Gain(torch.mul), lambda x: x * layer.weight):
        check(layer, reference, x, opcheck=False)
    assert layer.weight.grad is None
    with pytest.raises(AssertionError, match=r"Gain on .*gradient of `weight`"):
        check(layer, lambda x: x * Doubled.apply(layer.weight), x)
    with pytest.raises(AssertionError, match="no output requires grad"):
        check(lambda x: ops.square(x.detach(), 1.0), torch.square, x)
    with pytest.raises(RuntimeError, match="`weight` requires grad, but"):
        check(lambda x, w: ops.several(x, w)[0], lambda x, w: x.sin() * w, x, x.clone().requires_grad_())


@pytest.mark.parametrize(("fault", "said"), [("frozen", "`.*0.*` with `.*1.*` frozen"), ("unused", "output 1 unused")])
def test_check_freezes_each_input_and_leaves_out_each_output(fault, said):
    class Mixed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.set_materialize_grads(False)
            return a + b, a - b

        @staticmethod
        def backward(ctx, total, gap):
            total, gap = 0 if total is None else total, int(fault == "unused") if gap is None else gap
            return (total + gap) * (fault != "frozen" or ctx.needs_input_grad[1]), total - gap

    with pytest.raises(AssertionError, match=f"gradient of .*{said}"):
        check(Mixed.apply, lambda a, b: (a + b, a - b), *torch.randn(2, 4))


@pytest.mark.parametrize("first_order", [once_differentiable, torch.no_grad()])
def test_check_needs_no_second_derivative_of_the_reference(ops, first_order):
    class Squared(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: (ctx.save_for_backward(x), ctx.save_for_forward(x), x * x)[-1])
        backward = staticmethod(first_order(lambda ctx, gradient: 2 * ctx.saved_tensors[0] * gradient))
        jvp = staticmethod(lambda ctx, tangent: 2.1 * ctx.saved_tensors[0] * tangent)

    x = torch.linspace(-1, 2, 1000)
    check(ops.square, lambda x, by: Squared.apply(x) * by, x, 2.0, opcheck=False)
    for reference, said in ((Squared.apply, "tangents: along"), (torch.square, "tangent of output 0")):
        with pytest.raises(AssertionError, match=said):
            check(Squared.apply, reference, x)


def test_check_rejects_what_it_cannot_check(ops):
    with pytest.raises(TypeError, match="takes an entry point"):
        check(ops.kernels.square, torch.square)
    with pytest.raises(AssertionError, match="on no device"):
        check(ops.square, torch.square, torch.ones(1), 1.0, devices=[])
