"""Every workload as an operator, through `kbuild.testing`; and that `kbuild.testing` notices what is wrong."""

import importlib
import runpy

import pytest
import torch
from project.scratch import CHECKOUT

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


def test_check_leaves_out_derivatives_that_the_operator_refuses(ops):
    x, calls = torch.rand(3), torch.zeros(1, dtype=torch.int32)
    check(ops.counting, lambda x, calls: (calls.add_(3), x.exp())[1], x, calls)
    check(ops.in_place, lambda x, target: (target.copy_(3 * x), None)[1], x, x)


def test_check_refuses_what_it_cannot_check(ops):
    with pytest.raises(TypeError, match="takes an entry point"):
        check(ops.kernels.square, torch.square)
    with pytest.raises(AssertionError, match="on no device"):
        check(ops.square, torch.square, torch.ones(1), 1.0, devices=[])
