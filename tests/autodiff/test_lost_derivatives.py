"""A gradient that would be lost, or that reverse mode cannot find, is reported with its line and a cure."""

import re

import pytest
import torch
from autodiff.harness import KERNELS, launch

from kbuild import UserError
from kbuild.compiler.files import Files
from kbuild.compiler.options import Options
from kbuild.compiler.pipeline import compile_source

PARAMETERS = "DiffTensorView x, DiffTensorView y, TensorView<float> plain"
KERNEL = f"[AutoPyBindCUDA] [CUDAKernel] [Differentiable] void run({PARAMETERS})"
SECTIONS = re.split(
    r"^=== (.*)\n", (KERNELS / "lost_derivatives.txt").read_text().replace("KERNEL", KERNEL), flags=re.MULTILINE
)
CASES = dict(zip(SECTIONS[1::2], SECTIONS[2::2], strict=True))


@pytest.mark.parametrize("name", CASES)
def test_what_is_reported(name, tmp_path):
    (path := tmp_path / "case.slang").write_text(CASES[name])
    try:
        found = compile_source(path, Options(entry_kernels=("run",)), Files(tmp_path), "kb").warnings
    except UserError as problem:
        found = problem.diagnostics
    marks = [re.search(r"// (error|warning): (.*?)(?: ~ (.*))?$", line) for line in CASES[name].splitlines()]
    expected = {number: mark.groups("") for number, mark in enumerate(marks, 1) if mark}
    assert {each.span.line for each in found} == set(expected), found
    for line, (severity, message, cure) in expected.items():
        on_line = [each for each in found if each.span.line == line and each.severity == severity]
        assert any(message in each.message and cure in (each.help or "") for each in on_line), found


def test_only_the_launch_of_a_rejected_derivative_fails(load_text, device):
    with pytest.warns(UserWarning, match="cannot recover"):
        kernel = load_text(CASES["an element that another thread overwrites"]).run
    x, y, dy = (torch.tensor(each, device=device) for each in ([2.0], [1.0, 3], [0.0, 1]))
    arguments = {"x": (x, torch.ones_like(x)), "y": (y, dy), "plain": x}
    launch(kernel.fwd, **arguments)
    assert (y.tolist(), dy.tolist()) == ([9, 3], [6, 1])
    with pytest.raises(RuntimeError, match=r"kernels.slang:6: reverse mode cannot recover.*local or"):
        launch(kernel.bwd, **arguments)


def test_a_gradient_that_no_entry_point_uses_fails_only_its_own_launch(load_text, device):
    with pytest.warns(UserWarning, match="`plain` is not differentiable"):
        kernel = load_text(CASES["a call"]).run
    x, y = torch.full((1,), 3.0, device=device), torch.zeros(1, device=device)
    launch(kernel, x=x, y=y, plain=x)
    assert y.item() == 9
    for derivative in (kernel.fwd, kernel.bwd):
        with pytest.raises(RuntimeError, match=r"kernels.slang:2: a derivative is lost"):
            launch(derivative, x=(x, x.clone()), y=(y, y.clone()), plain=x)
