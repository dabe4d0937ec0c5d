"""The benchmarks' workloads give PyTorch's values and gradients."""

import runpy
from pathlib import Path

import pytest
import torch

FOLDER = Path(__file__).parents[2] / "benchmarks" / "workloads"
CASES = runpy.run_path(str(FOLDER / "cases.py"))["CASES"]


@pytest.fixture(scope="module")
def workloads(load_text):
    return load_text("\n".join(f"import {name};" for name in CASES), include_dirs=[FOLDER])


@pytest.mark.parametrize("name", CASES)
def test_a_workload(workloads, name, device):
    torch.manual_seed(0)
    with torch.device(device):
        case = CASES[name](4096)
    kernel = getattr(workloads, name)
    exact = {key: value.double() if torch.is_tensor(value) else value for key, value in case.args.items()}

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
    pushed, tangent = pairs(torch.randn_like), torch.zeros_like(result)
    launch(kernel.fwd, **pushed, result=(result, tangent))
    check(tangent, torch.autograd.functional.jvp(reference, inputs, tuple(d.double() for _, d in pushed.values()))[1])
    pulled, seed = pairs(torch.zeros_like), torch.randn_like(result)
    _, gradients = torch.autograd.functional.vjp(reference, inputs, seed.double())
    launch(kernel.bwd, **pulled, result=(result, seed))
    for (_, got), expected in zip(pulled.values(), gradients, strict=True):
        check(got, expected)
