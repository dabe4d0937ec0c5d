"""Derivatives of kernels whose threads work together, and of outputs that are read back."""

import runpy
from pathlib import Path

import pytest
import torch
from autodiff import harness

THREADS = 40
MODELS = Path(__file__).parents[2] / "benchmarks" / "cooperative"
CASES = runpy.run_path(str(MODELS / "cases.py"))["CASES"]


@pytest.fixture(scope="module")
def kernels(target):
    header, text = ((harness.KERNELS / name).read_text() for name in ("case.slang", "threads.slang"))
    return target.build(text.replace('#include "case.slang"', header), optimise=target.device == "cuda")


@pytest.mark.parametrize("name", harness.cases_in("threads.slang"))
def test_both_modes(kernels, target, name):
    harness.check_both_modes(getattr(kernels, name), harness.point(target.device), THREADS)


def test_the_derivatives_of_a_function_that_a_kernel_asks_for(kernels, target):
    x, forward, backward = torch.randn(3, THREADS, dtype=torch.float64, device=target.device)
    harness.launch(kernels.by_hand, THREADS, x=x, forward=forward, backward=backward)
    torch.testing.assert_close(forward, x.roll(-1) ** 2 + 2 * x.roll(-1) * x)
    torch.testing.assert_close(backward, x.roll(-1) ** 2 + 2 * x.roll(1) * x)


def test_extremes_split_a_tie_and_ignore_an_infinite_slope(kernels, target):
    x = torch.zeros(THREADS, dtype=torch.float64, device=target.device)
    x[[1, 35]] = 2
    y, dx = torch.empty_like(x), torch.zeros_like(x)
    harness.launch(kernels.extremes.bwd, THREADS, x=(x, dx), y=(y, torch.ones_like(x)))
    assert dx[[1, 35]].tolist() == [(20 + 32) / 2, (20 + 8) / 2] and dx.count_nonzero() == 2


@pytest.fixture(scope="module")
def models(load_text):
    return load_text(
        "\n".join(f"import {name};" for name in CASES), include_dirs=[MODELS], optimise=torch.cuda.is_available()
    )


@pytest.mark.parametrize("name", CASES)
def test_a_model_kernel(models, name, device):
    torch.manual_seed(0)
    with torch.device(device):
        harness.check_workload(getattr(models, name), CASES[name](4096))
