"""Calls of a manifest's entry points and variants, from real wheels."""

import ast
import contextlib
import importlib.util
import itertools
import json
import math
import shutil
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import pytest
import torch

NUMBER_EXPRESSIONS = [
    "a / b",
    "a // b",
    "a % b",
    "f // b + f % b",
    "a % f",
    "ceildiv(a, b)",
    "-a ** 3 + +b * 2 - a ** 0",
    "b ** -2 + f ** 2",
    "a < b <= f != 3",
    "b != 0 and a // b or f",
    "not a or 1 < 0 < 1 // b",
    "a // b if b else TILE",
    "min(a, b, f) + max(a, True)",
    "int(f * 1.5) + float(a > b)",
]
UNSIGNED_EXPRESSIONS = [
    "u - v + a",
    "u * a // -3",
    "u % a + 7",
    "ceildiv(u, a) + a % v",
    "max(u - v, a, 0) if u > a else min(v, 0xF000000000000000)",
    "(u <= a) + 2 * (a - v < -u) + 4 * (u == v) + 8 * (u and v != 0 or not a) ** 2 % 5",
    "int(float(-u) / -4) + int(a // v != 0)",
]
SHAPE_EXPRESSIONS = [
    "x.shape[i]",
    "x.shape[-1] * x.ndim + z.numel()",
    "x.shape == z.shape",
    "x.shape != (2, i)",
    "x.ndim > 1 and x.shape[1]",
]

MANIFEST = """
[package]
name = "called"
version = "1.0"

[modules.ops]
sources = ["entry_points.slang"]
defines = { FACTOR = 1, TILE = 8 }

[modules.ops.entry-points.scale]
outputs = { y = "x.shape" }
bind = { n = "y.numel()" }
threads = "n"
require = ["x.ndim == 1", "0 <= by < 100 or x.shape[0] == 1"]

[modules.ops.entry-points.outer]
outputs = { count = [1], product = ["a.shape[0]", "b.shape[0]"] }
threads = ["product.shape[1]", "product.shape[0]"]

[modules.ops.entry-points.dimensions]
outputs = { seen = ["grid.like.shape[0] - 1", 3] }
block = ["grid.size.x", "TILE"]
grid = "grid.size[1] * block.y"

[modules.ops.entry-points.wipe]
kernel = "clear"
threads = "x.shape[0]"

[modules.ops.entry-points.huge]
kernel = "report"
outputs = { y = [1] }
bind = { value = "a * b + a - b" }
threads = 1

[modules.tiled]
sources = ["tiled.slang"]
defines = { TILE = 16 }
variants = { TILE = [8, 16], WIDE = [false, true] }
"""
CALCULATION = """
[modules.ops.entry-points.{name}]
kernel = "{kernel}"
outputs = {{ y = ["201 + int(max(min(16.0 * value, 200), -200))"] }}
bind = {{ value = "{expression}" }}
threads = 1
block = 1
"""


@pytest.fixture(scope="module")
def package_folder(tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    shutil.copy(Path(__file__).with_name("entry_points.slang"), project)
    (project / "tiled.slang").write_text("[TorchEntryPoint] int2 built_with() { return int2(TILE, WIDE); }")
    tables = [
        CALCULATION.format(name=f"{kernel}_{index}", kernel=kernel, expression=expression)
        for kernel, expressions in (
            ("report", NUMBER_EXPRESSIONS),
            ("report_shapes", SHAPE_EXPRESSIONS),
            ("report_unsigned", UNSIGNED_EXPRESSIONS),
        )
        for index, expression in enumerate(expressions)
    ]
    (project / "kbuild.toml").write_text(MANIFEST + "".join(tables))
    options = ["--backend", "cpu"]
    if torch.cuda.is_available():
        options = ["--arch", "{}.{}".format(*torch.cuda.get_device_capability())]
    built = subprocess.run(
        [sys.executable, "-m", "kbuild", "build", "--json", *options], cwd=project, capture_output=True, text=True
    )
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(project / json.loads(built.stdout)["wheel"]) as wheel:
        wheel.extractall(project / "site")
    return project / "site" / "called"


def import_from(folder, package, module):
    if package not in sys.modules:
        spec = importlib.util.spec_from_file_location(package, folder / "__init__.py")
        sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{package}.{module}")


@pytest.fixture(scope="module")
def called(package_folder):
    return import_from(package_folder, "called", "ops")


def test_a_call_allocates_binds_and_launches(called, device):
    x = torch.arange(1000.0, device=device)
    for y in (called.scale(x, 2), called.scale(by=2, x=x), called.scale(x, by=2.0)):
        assert torch.equal(y, 2 * x)
    assert y.resize_(5000).numel() == 5000
    assert called.scale(x[:0], 2).shape == (0,)
    assert "scale(x: TensorView<float>, by: float)" in called.scale.__doc__
    assert "Multiplies by a number." in called.scale.__doc__


def test_the_raw_kernel_stays_reachable(called, run):
    x, y = torch.ones(1), torch.zeros(1)
    run(called.kernels.scale, x=x, y=y, by=3, n=1)
    assert y.item() == 3


def test_several_outputs_start_at_zero_and_come_in_the_manifests_order(called, device):
    a, b = torch.arange(20.0, device=device), torch.arange(37.0, device=device)
    for _ in range(3):  # later calls reuse dirty memory
        count, product = called.outer(a, b)
        assert (count.item(), count.dtype) == (20 * 37, torch.int32)
        assert torch.equal(product, torch.outer(a, b))
    assert called.outer(a[:0], b)[0].item() == 0


def test_no_outputs(called, device):
    x = torch.ones(300, device=device)
    assert called.wipe(x) is None
    assert (x.any().item(), x._version) == (False, 1)


def test_the_launch_comes_from_fields_and_defines(called, device):
    like = torch.empty(3, device=device)
    assert called.dimensions((like, (4, 2))).tolist() == [[4, 8, 1], [16, 0, 0]]
    for settings, message in (
        ((like[:0], (4, 2)), r"`seen`'s size `grid.like.shape\[0\] - 1` must not be negative, but is -1"),
        ((like, (4, -2)), "grid size .* must not be negative, but is -16"),
        ((like, (0, 2)), "block size `grid.size.x` must be positive, but is 0"),
        ((like, (200, 2)), "1600 threads, and the limit is 1024"),
    ):
        with pytest.raises(RuntimeError, match=message):
            called.dimensions(settings)


def test_a_failed_require_quotes_the_condition_and_the_values(called):
    with pytest.raises(RuntimeError, match=r"scale: `x.ndim == 1` is required, but x.ndim = 2"):
        called.scale(torch.ones(2, 1), 1)
    with pytest.raises(RuntimeError, match=r"`0 <= by < 100 or .*` is required, but by = -0.5, x.shape = \(2,\)"):
        called.scale(torch.ones(2), -0.5)


def test_a_bound_value_must_fit(called):
    with pytest.raises(RuntimeError, match=r"`n` is bound to `y.numel\(\)`, which is 32768 and does not fit int16_t"):
        called.scale(torch.ones(2**15), 1)


def test_integers_never_wrap(called):
    assert called.huge(2**31, 2**31, 0).item() == 2**62
    for a, b in ((2**32, 2**31), (2**62, 1), (-(2**62), 2), (0, -(2**63))):
        with pytest.raises(RuntimeError, match="does not fit 64 bits"):
            called.huge(a, b, 0)


def assert_as_python(function, expression, arguments):
    """Both in the extension, and in the Python that gives shapes to meta tensors."""
    flat = [value.to("meta") if isinstance(value, torch.Tensor) else value for value in function.arguments(**arguments)]
    on_meta = partial(function.op.redispatch, torch.DispatchKeySet(torch.DispatchKey.Meta), *flat)
    try:
        expected = eval(expression, {"ceildiv": lambda a, b: math.ceil(a / b), "TILE": 8}, arguments)
    except (ZeroDivisionError, IndexError) as problem:
        for call in (partial(function, **arguments), on_meta):
            with pytest.raises(RuntimeError, match="out of range" if isinstance(problem, IndexError) else "by zero"):
                call()
    else:
        y = function(**arguments)
        assert y[0].item() == pytest.approx(float(expected), rel=1e-14), arguments
        assert on_meta().shape == y.shape, arguments


@pytest.mark.parametrize(("index", "expression"), list(enumerate(NUMBER_EXPRESSIONS)))
def test_arithmetic_is_pythons(called, index, expression):
    for a, b, f in itertools.product([-7, -6, 0, 1, 7], [-3, -1, 0, 2], [-2.5, 0.0, 0.1, 3.0]):
        assert_as_python(getattr(called, f"report_{index}"), expression, {"a": a, "b": b, "f": f})


@pytest.mark.parametrize(("index", "expression"), list(enumerate(UNSIGNED_EXPRESSIONS)))
def test_unsigned_arithmetic_is_exact_or_rejected(called, index, expression):
    function, naturals = getattr(called, f"report_unsigned_{index}"), [0, 1, 10, 2**63 - 1, 2**63 + 5, 2**64 - 1]
    parts = [node for node in ast.walk(ast.parse(expression)) if isinstance(node, ast.BinOp)]
    answered = 0
    for u, v, a in itertools.product(naturals, naturals, [-(2**63), -7, -1, 0, 1, 3]):
        names = {"u": u, "v": v, "a": a, "ceildiv": lambda a, b: -(-a // b)}
        try:
            y = function(u, v, a)
        except RuntimeError as problem:
            with pytest.raises(ZeroDivisionError) if "by zero" in str(problem) else contextlib.nullcontext():
                assert eval(expression, names) < 0 or any(abs(eval(ast.unparse(p), names)) >= 2**64 for p in parts)
        else:
            assert y[0].item() == eval(expression, names), (u, v, a)
            flat = function.arguments(u, v, a)
            assert function.op(*flat).equal(y)
            assert function.op.redispatch(torch.DispatchKeySet(torch.DispatchKey.Meta), *flat).shape == y.shape
            answered += 1
    assert answered > 50


@pytest.mark.parametrize(("index", "expression"), list(enumerate(SHAPE_EXPRESSIONS)))
def test_shapes_are_pythons(called, index, expression):
    tensors = [torch.empty(shape) for shape in [(), (1,), (2,), (2, 1), (2, 3), (0, 3, 5)]]
    for x, z, i in itertools.product(tensors, tensors, [-3, -1, 0, 1, 3]):
        assert_as_python(getattr(called, f"report_shapes_{index}"), expression, {"x": x, "z": z, "i": i})


@pytest.mark.cuda
def test_an_entry_point_in_a_cuda_graph(called):
    x, graph = torch.zeros(3, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        count, product = called.outer(x, x)
    x.fill_(2)
    graph.replay()
    graph.replay()
    assert (count.item(), product.sum().item()) == (9, 36)


def test_variants(package_folder):
    tiled = import_from(package_folder, "called", "tiled")
    assert tiled.built_with() == tiled.variant().built_with() == (16, 0)
    assert tiled.variant(WIDE=True, TILE=8).built_with() == (8, 1)
    assert tiled.variant(TILE="8") is tiled.variant(TILE=8, WIDE=0)
    for wrong in ({"TILE": 4}, {"TILES": 8}):
        with pytest.raises(ValueError, match=r"no variant .* built for .*\(TILE=8, WIDE=0\)"):
            tiled.variant(**wrong)


def test_equal_names_in_one_process_run_their_own_code(called, load_text, run):
    source = Path(__file__).with_name("entry_points.slang").read_text()
    other = load_text(source, defines={"FACTOR": 10, "TILE": 4})
    x, y = torch.ones(1), torch.zeros(1)
    run(other.scale, x=x, y=y, by=1, n=1)
    assert (y.item(), called.scale(x, 1).item(), other.tile(), called.tile()) == (10, 1, 4, 8)


def test_import_before_torch_and_without_kbuild(package_folder):
    script = "import sys; sys.modules['kbuild'] = None; from called import ops; print(ops.tile())"
    done = subprocess.run([sys.executable, "-c", script], cwd=package_folder.parent, capture_output=True, text=True)
    assert done.stdout == "8\n", done.stderr


def test_too_old_a_torch(package_folder, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    with pytest.raises(ImportError, match=r"built for torch 2.10 or later, but this is torch 2.9.1"):
        import_from(package_folder, "called_again", "ops")
