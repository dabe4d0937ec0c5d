"""The benchmarks' workloads give PyTorch's values and gradients."""

import runpy
from pathlib import Path

import pytest
import torch
from autodiff.harness import check_workload

FOLDER = Path(__file__).parents[2] / "benchmarks" / "workloads"
CASES = runpy.run_path(str(FOLDER / "cases.py"))["CASES"]


@pytest.fixture(scope="module")
def workloads(load_text):
    return load_text("\n".join(f"import {name};" for name in CASES), include_dirs=[FOLDER])


@pytest.mark.parametrize("name", CASES)
def test_a_workload(workloads, name, device):
    torch.manual_seed(0)
    with torch.device(device):
        check_workload(getattr(workloads, name), CASES[name](4096))
