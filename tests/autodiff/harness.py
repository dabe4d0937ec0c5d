"""Jacobians of the kernels in kernels/, which map `x` to `y` and may use `s` for scratch."""

import re
from pathlib import Path

import torch

KERNELS = Path(__file__).parent / "kernels"
POINT = [0.6, 1.4, -1.3, 0.35, -0.8, 0.9]
OUTPUTS, SCRATCH = 4, 16


def cases_in(file):
    return re.findall(r"^CASE\((\w+)\)", (KERNELS / file).read_text(), re.MULTILINE)


def launch(kernel, threads=1, **arguments):
    kernel(**arguments).launchRaw(blockSize=(threads, 1, 1), gridSize=(1, 1, 1))


def run(kernel, x, threads=1):
    y, s = x.new_zeros(OUTPUTS), x.new_zeros(SCRATCH)
    launch(kernel, threads, x=x, y=y, s=s)
    return y, s


def point(device):
    return torch.tensor(POINT, dtype=torch.float64, device=device)


def _with_gradient(tensor):
    return tensor, torch.zeros_like(tensor, dtype=torch.float32)


def by_differences(kernel, x, threads=1, step=1e-6):
    shifts = step * torch.eye(len(x), dtype=x.dtype, device=x.device)
    columns = [run(kernel, x + shift, threads)[0] - run(kernel, x - shift, threads)[0] for shift in shifts]
    return (torch.stack(columns, 1) / (2 * step)).float()


def by_forward(kernel, x, threads=1):
    columns = []
    for seed in torch.eye(len(x), device=x.device):
        y, s = _with_gradient(x.new_zeros(OUTPUTS)), _with_gradient(x.new_zeros(SCRATCH))
        launch(kernel.fwd, threads, x=(x, seed), y=y, s=s)
        columns.append(y[1])
    torch.testing.assert_close(y[0], run(kernel, x, threads)[0])
    return torch.stack(columns, 1)


def by_backward(kernel, x, threads=1):
    primals = (x, *run(kernel, x, threads))
    given_x, y, s = (each.clone() for each in primals)
    rows = torch.zeros(OUTPUTS, len(x), device=x.device)
    for row, seed in zip(rows, torch.eye(OUTPUTS, device=x.device), strict=True):
        launch(kernel.bwd, threads, x=(given_x, row), y=(y, seed), s=_with_gradient(s))
    assert all(map(torch.equal, (given_x, y, s), primals)), "the backward pass changed a primal"
    return rows


def check_both_modes(kernel, x, threads=1, expected=None):
    expected = by_differences(kernel, x, threads) if expected is None else expected.float()
    assert expected.abs().max() > 0.01, "the kernel hardly depends on its input"
    for mode in (by_forward, by_backward):
        torch.testing.assert_close(mode(kernel, x, threads), expected, rtol=1e-4, atol=1e-5)


def check_workload(kernel, case):
    """Its values and both its derivatives, against the reference in float64."""
    exact = {
        key: value.double() if torch.is_tensor(value) and value.is_floating_point() else value
        for key, value in case.args.items()
    }

    def launch(kernel, **pairs):
        kernel(**case.args | pairs).launchRaw(blockSize=case.block, gridSize=case.grid)

    def check(got, expected):
        assert (got - expected).norm() < (2e-3 if got.dtype is torch.half else 1e-4) * expected.norm()

    launch(kernel)
    for key, expected in case.reference(**exact).items():
        check(case.args[key], expected)
    if not case.gradients:
        return

    def reference(*inputs):
        return case.reference(**exact | dict(zip(case.gradients, inputs, strict=True)))["result"]

    def pairs(make):
        return {key: (case.args[key], make(case.args[key])) for key in case.gradients}

    inputs, result = tuple(exact[key] for key in case.gradients), case.args["result"]
    result.zero_()  # a scatter adds to it
    pushed, tangent = pairs(torch.randn_like), torch.zeros_like(result)
    launch(kernel.fwd, **pushed, result=(result, tangent))
    check(tangent, torch.autograd.functional.jvp(reference, inputs, tuple(d.double() for _, d in pushed.values()))[1])
    pulled, seed = pairs(torch.zeros_like), torch.randn_like(result)
    _, gradients = torch.autograd.functional.vjp(reference, inputs, seed.double())
    launch(kernel.bwd, **pulled, result=(result, seed))
    for (_, got), expected in zip(pulled.values(), gradients, strict=True):
        check(got, expected)
