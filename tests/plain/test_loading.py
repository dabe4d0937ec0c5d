"""`kbuild.load` with entry points, source text, or a project's folder."""

import pickle
import warnings

import pytest
import torch
from project.scratch import Scratch

import kbuild

CUBE = "[Differentiable] float cube(float x, uniform float by = %d) { return x * x * x * by; }"


def test_loading_again_replaces_the_operator(device):
    x = torch.tensor([2.0], device=device, requires_grad=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        first = kbuild.load(source=CUBE % 1, entry_points={"cube": {}})
        compiled = torch.compile(first.cube, backend="aot_eager", fullgraph=True)
        second = kbuild.load(source=CUBE % 10, entry_points={"cube": {}})
    assert torch.ops.kbuild.cube.default is second.cube.op
    assert [each(x).item() for each in (first.cube, compiled, second.cube)] == [8, 8, 80]
    assert torch.autograd.grad(second.cube(x), x)[0].item() == 120
    assert second.cube(x.cpu()).item() == 80
    assert kbuild.load(source=CUBE % 1, entry_points={"cube": {}}) is first
    assert torch.ops.kbuild.cube.default is first.cube.op
    assert pickle.loads(pickle.dumps(second)) is second


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({}, TypeError, "either a path or `source`"),
        ({"source": "", "entry_points": ["cube"]}, TypeError, "a dict for each name"),
        ({"source": "", "entry_points": {"cube": {"dtypes": [None]}}}, TypeError, "not None"),
        (
            {"source": "", "entry_points": {"cube": {"output": {}}}},
            kbuild.UserError,
            "<entry_points>:2.*unknown key `output`",
        ),
        ({"path": ".", "fast_math": True}, TypeError, "manifest has its settings"),
    ],
)
def test_bad_arguments(options, kind, message):
    with pytest.raises(kind, match=message):
        kbuild.load(**options)


def test_a_project_is_imported_as_it_now_stands(tmp_path):
    manifest = (
        'package = { name = "loaded", version = "1" }\nmodules.ops = { sources = "k.slang", entry-points.cube = {} }'
    )
    project = Scratch(tmp_path).write({"kbuild.toml": manifest, "k.slang": CUBE % 1, "loaded/__init__.py": "WORD = 1"})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        first = kbuild.load(tmp_path, backends=["cpu"])
        assert kbuild.load(tmp_path, backends=["cpu"]) is first
        project.write({"k.slang": CUBE % 10, "loaded/__init__.py": "WORD = 2"})
        second = kbuild.load(tmp_path, backends=["cpu"])
    x = torch.tensor(2.0)
    assert [(each.WORD, each.ops.cube(x).item()) for each in (first, second)] == [(1, 8), (2, 80)]
    assert torch.ops.loaded.cube(x, 3).item() == 24 and not (tmp_path / "dist").exists()


def test_under_the_torch_abi(device):
    source = "[Differentiable] float scaled(float x, FloatE4M3 by) { return x * float(by); }"
    ops = kbuild.load(source=source, entry_points={"scaled": {}}, abi="torch", backends=[device])
    x = torch.ones(2, 1, 1, 1, 1, 1, 1, device=device, requires_grad=True)
    y = ops.scaled(x, torch.tensor([0.5, 1, 2], device=device).to(torch.float8_e4m3fn))
    assert y.flatten().tolist() == [0.5, 1, 2] * 2
    assert torch.autograd.grad(y.sum(), x)[0].flatten().tolist() == [3.5] * 2
