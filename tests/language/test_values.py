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
