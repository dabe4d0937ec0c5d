"""Names in `torch.ops`, stubs, and manifests that do not fit."""

import copy
import importlib
import inspect
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from project.scratch import PACKAGE

from kbuild.diagnostics import UserError
from kbuild.package.checking import Additions, check_project


def test_importing_registers_and_needs_neither_kbuild_nor_dynamo(site):
    script = """if True:
        import sys, torch
        sys.modules["kbuild"] = None
        from operated import ops
        x = torch.ones(1, requires_grad=True)
        torch.ops.operated.square(x, 3).backward()
        print(x.grad.item(), "torch._dynamo" in sys.modules)
    """
    done = subprocess.run([sys.executable, "-Werror::RuntimeWarning", "-c", script], cwd=site, capture_output=True)
    assert done.stdout == b"6.0 False\n", done.stderr


def test_modules_and_variants_with_one_name_each_run_their_own_code(ops):
    scaled, x = importlib.import_module("operated.scaled"), torch.ones(1)
    functions = [scaled.square, scaled.variant(FACTOR=10).square, scaled.variant(FACTOR=100).square]
    assert [function.op(x).item() for function in functions] == [10, 10, 100]
    assert (scaled.square.op, ops.square.op) == (
        torch.ops.operated.scaled__square.default,
        torch.ops.operated.square.default,
    )


def test_importing_again(ops, site, tmp_path, monkeypatch):
    def import_afresh(folder):
        with monkeypatch.context() as patch:
            for name in [name for name in sys.modules if name.partition(".")[0] == "operated"]:
                patch.delitem(sys.modules, name)
            patch.syspath_prepend(folder)
            return importlib.import_module("operated.ops")

    assert import_afresh(site).square.op is importlib.reload(ops).square.op is torch.ops.operated.square.default
    with pytest.warns(RuntimeWarning, match=r"torch.ops.operated.\w+ is taken"):
        other = import_afresh(shutil.copytree(site, tmp_path / "copy"))
    assert other.square.op is torch.ops.operated.square__2.default
    assert torch.func.grad(lambda x: other.square(x, 1.0).sum())(torch.ones(1)).item() == 2


def test_an_entry_point_is_an_ordinary_function(ops):
    assert ops.square.__doc__.startswith('Squares each element,\nand multiplies it by "by" \\ nothing else.\n')
    assert str(inspect.signature(ops.nested)) == "(x, model, mix, lambda_)"
    assert pickle.loads(pickle.dumps(ops.square)) is ops.square


def test_every_member_is_pickled_and_copied_as_itself(ops, site):
    scaled = importlib.import_module("operated.scaled")
    variant, pinned = scaled.variant(FACTOR=100), importlib.import_module("operated.pinned")
    kernels = [variant.kernels.square, ops.kernels.square, ops.kernels.product[torch.float16], pinned.kernels.square]
    members = [variant.square, variant, ops, scaled.variant, ops.Model, pinned.pinned_square, *kernels]
    members += [derivative for kernel in kernels for derivative in (kernel.fwd, kernel.bwd)]
    for copies in (copy.deepcopy(members), *(pickle.loads(pickle.dumps(members, protocol)) for protocol in (2, 5))):
        assert list(map(id, copies)) == list(map(id, members))
    script = """if True:
        import pickle, sys, torch
        sys.modules["kbuild"] = None
        square, variant, *others = pickle.load(sys.stdin.buffer)
        print(square(torch.ones(1)).item(), square is variant.square, others[-1].__name__)
    """
    done = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(members), cwd=site, capture_output=True)
    assert done.stdout == b"100.0 True square.bwd\n", done.stderr


def test_stubs(site, tmp_path):
    api = pytest.importorskip("mypy.api")
    assert (site / "operated/py.typed").exists()
    shutil.copytree(site / "operated", tmp_path / "operated", ignore=shutil.ignore_patterns("_kbuild*", "*.so"))
    (tmp_path / "torch.pyi").write_text("class Tensor: ...\nclass dtype: ...\n")  # the real one takes a minute
    (tmp_path / "user.py").write_text(
        """if True:
    import torch
    from operated import ops, scaled, workloads
    x = torch.Tensor()
    sine, sign, cube = ops.several(x, weight=ops.square(x, 2))
    ops.nested(x, ops.Model([ops.Layer(x, bias=1)], (1, 2), True), [[1, 2], [3, 4]], 0)
    workloads.kernels.gelu.bwd(x=(x, x), result=x).launchRaw((1, 1, 1), gridSize=(1, 1, 1))
    scaled.variant(FACTOR=100)
    ops.square(x, "two")
    ops.sqaure(x, 2)
    workloads.kernels.gelu(x, x)
"""
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        said = api.run(["user.py", "--no-site-packages", "--no-error-summary", "--config-file="])[0]
    assert {":".join(line.split(":")[:2]) for line in said.splitlines() if "error" in line} == {
        f"user.py:{line}" for line in (9, 10, 11)
    }, said


@pytest.mark.parametrize(
    ("name", "keys", "at", "said"),
    [
        ("square", 'dtypes = ["float32"]', '"float32"', "is not generic"),
        ("product", 'dtypes = ["flaot32"]', '"flaot32"', "did you mean `float32`"),
        ("product", "dtypes = []", "[]", "at least one"),
        ("product", "", "product", "a generic one counts only with `dtypes`"),
        ("product", 'dtypes = ["int32"]', "product", "`int` does not conform to"),
        ("square", 'fully-written = ["x"]', '"x"', "not one of this entry point's outputs"),
        ("f", 'kernel = "shaped"\noutputs = { y = [1] }\nfully-written = "y"', '"y"', "never stores to `y`"),
        ("lambda", 'kernel = "square"', "lambda", "cannot be the name of an operator"),
        ("square__backward", 'kernel = "square"', "square__backward", "cannot be the name of an operator"),
        ("many", "", "many", "more than the 64 arguments"),
        ("pointing", "", "pointing", "`to` holds a pointer"),
    ],
)
def test_a_manifest_that_does_not_fit(tmp_path, name, keys, at, said):
    source = Path(__file__).with_name("project").joinpath("kernels.slang").read_text().replace("[AutoPyBindCUDA]", "")
    source += "[CUDAKernel] void many(TensorView<float> all[65]) {} [CUDAKernel] void pointing(float* to[2]) {}"
    (tmp_path / "k.slang").write_text(source)
    table = f"[modules.ops.entry-points.{name}]\nthreads = 1\n{keys}\n"
    (tmp_path / "kbuild.toml").write_text(f'{PACKAGE}[modules.ops]\nsources = "k.slang"\n{table}')
    try:
        found = check_project(tmp_path, Additions())
    except UserError as problem:
        found = problem.diagnostics
    (fault,) = [each for each in found if each.severity == "error"]
    assert said in str(fault)
    assert fault.span.text.strip('"') == at.strip('"')
