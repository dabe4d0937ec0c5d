"""Small programs and what they compute. Where slangc takes a case, the values are its own, but for the
differences that docs/language.md lists.
"""

import math
import re

import pytest
import torch
from language.cases import read_cases, value_files, write_files

import kbuild

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*every bit")

CASES = read_cases("values")


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    """Each case is a module of its own, and all are in one build."""
    folder = tmp_path_factory.mktemp("values")
    for name, case in CASES.items():
        write_files(folder, value_files(name, case))
    write_files(folder, {"all.slang": "".join(f"import {name};\n" for name in CASES)})
    return kbuild.load(folder / "all.slang")


def stated(case, key):
    return [float(word) for line in re.findall(rf"^// {key}: (.*)", case, re.MULTILINE) for word in line.split()]


@pytest.mark.parametrize("name", CASES)
def test_value(kernels, name, device):
    (threads,) = stated(CASES[name], "threads") or [1]
    y = torch.full((64,), math.nan, dtype=torch.float64, device=device)
    getattr(kernels, f"case_{name}")(y=y, zero=0).launchRaw(blockSize=(int(threads), 1, 1), gridSize=(1, 1, 1))
    expected = [*stated(CASES[name], "expect"), math.nan]
    assert y[: len(expected)].tolist() == pytest.approx(expected, rel=2e-7, nan_ok=True)


def test_host_code_passes_a_union_to_a_kernel(device):
    module = kbuild.load(
        source="""
        interface IGain { float of(float x); }
        struct Scale : IGain { float by; float of(float x) { return by * x; } }
        struct Shift : IGain { int by; float of(float x) { return by + x; } }
        [CUDAKernel] void apply(IGain gain, TensorView<float> x) { x[0] = gain.of(x[0]); }
        [TorchEntryPoint] void run(TorchTensor<float> x, bool scales)
        {
            __dispatch_kernel(apply, uint3(1), uint3(1))(scales ? Scale(3) : Shift(4), x);
        }
        """
    )
    x = torch.ones(1, device=device)
    module.run(x, True)
    module.run(x, False)
    assert x.item() == 7
