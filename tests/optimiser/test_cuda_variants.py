"""The CUDA variants give what the kernel as written gives, whatever the tensors' layout."""

import math
from pathlib import Path

import pytest
import torch
from emulator.targets import FOLD

import kbuild
from kbuild.compiler.files import Files
from kbuild.compiler.optimise import budget
from kbuild.compiler.options import Options
from kbuild.compiler.pipeline import compile_source, emit_stage

SOURCE = Path(__file__).with_name("cuda_kernels.slang")
LAYOUTS = ["dense", "shifted", "padded", "transposed", "overlapping"]


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def whole(high, *shape, dtype=torch.int32):
    return torch.randint(high, shape, dtype=dtype)


def differentiable(x, y):
    return {"x": normal(*x), "weights": normal(5, 2), "y": normal(*y)}


def image(n):
    """At the middle sizes it is wide and high enough for some warps to touch no edge."""
    shape = (14, n // 12 + 2)
    return differentiable(shape, shape), [*shape[::-1]]


# For a size, the arguments and the launch's extent.
CASES = {
    "bytes": lambda n: (
        {"a": whole(256, n, dtype=torch.uint8), "b": whole(99, n, dtype=torch.int16), "y": normal(n).double()},
        [n],
    ),
    "halves": lambda n: ({"x": normal(n).half(), "y": normal(n).half()}, [n]),
    "decoded": lambda n: ({"codes": whole(256, n, dtype=torch.uint8), "levels": normal(16), "y": normal(2 * n)}, [n]),
    "rereads": lambda n: ({"x": normal(n, 3), "y": normal(n, 3)}, [n]),
    "reorders": lambda n: ({"x": normal(n, 1), "y": normal(n, 4)}, [n]),
    "vectors": lambda n: ({"x": normal(n, 3), "y": normal(n, 4)}, [n]),
    "flatRows": lambda n: ({"x": normal(3 * n), "y": normal(3 * n)}, [n]),
    "differences": lambda n: ({"x": normal(n), "y": normal(n)}, [n]),
    "histogram": lambda n: ({"keys": whole(n // 40 + 1, n), "counts": whole(5, n // 40 + 1), "total": normal(1)}, [n]),
    "strides": lambda n: ({"x": normal(n), "y": normal(n)}, [n // 7 + 1]),
    "escapeTime": lambda n: ({"x": normal(n), "y": normal(n)}, [n]),
    "tiles": lambda n: ({"x": normal(n), "keys": whole(9, 50), "sums": normal(9)}, [n]),
    "affine": lambda n: (differentiable((n, 2), (n, 5)), [n]),
    "laplacian": image,
    "transposedImage": lambda n: (differentiable((11, n // 11 + 1, 3), (11, n // 11 + 1, 3)), [11, n // 11 + 1]),
    "volume": lambda n: (differentiable((3, 6, n // 18 + 1), (3, 6, n // 18 + 1)), [n // 18 + 1, 6, 3]),
    "clamped": image,
    "rowSums": lambda n: (differentiable((n, 8 + n % 7), (n,)), [n]),
    "normalised": lambda n: (differentiable((n, 8 + n % 7), (n, 8 + n % 7)), [n]),
    "filtered": lambda n: (differentiable((n + 8 + n % 7,), (n,)), [n]),
    "lookup": lambda n: (differentiable((n // 3 + 1, 4), (n, 2)), [n]),
    "product": lambda n: (
        {"x": normal(37, 14), "w": normal(14, n // 37 + 1), "y": normal(37, n // 37 + 1)},
        [n // 37 + 1, 37],
    ),
    "rectify": lambda n: (differentiable((n,), (n,)), [n]),
    "flattened": lambda n: (differentiable((37, n // 37 + 1), (37, n // 37 + 1)), [37 * (n // 37 + 1)]),
    "flattenedTwice": lambda n: (differentiable((3, 6, n // 18 + 3), (3, 6, n // 18 + 3)), [18 * (n // 18 + 3)]),
    "spotted": lambda n: ({"x": normal(n), "keys": whole(9, 50), "sums": normal(9, 3)}, [n]),
    "series": lambda n: (differentiable((n,), (n,)), [n]),
    "census": lambda n: ({"x": normal(n), "y": normal(n), "count": whole(5, 1), "tickets": whole(5, 2)}, [n]),
    "scan": lambda n: (differentiable((n, 8 + n % 7), (n, 8 + n % 7)), [n]),
    "overwritten": lambda n: (differentiable((n,), (n,)), [n]),
}
# These are operators too, with their output's shape and their threads.
OPERATORS = {
    "affine": (["x.shape[0]", 5], "x.shape[0]"),
    "transposedImage": ("x.shape", ["x.shape[0]", "x.shape[1]"]),
    "volume": ("x.shape", ["x.shape[2]", "x.shape[1]", "x.shape[0]"]),
    "rowSums": (["x.shape[0]"], "x.shape[0]"),
    "normalised": ("x.shape", "x.shape[0]"),
    "rectify": ("x.shape", "x.shape[0]"),
    "flattened": ("x.shape", "x.numel()"),
    "overwritten": ("x.shape", "x.shape[0]"),
}
# Their tiled variants wait for this many threads. Those beyond a small tensor return at once, and so cost little.
CROWDS = dict.fromkeys(["series", "rowSums", "filtered"], 1 << 18) | {
    "laplacian": 2 << 18,
    "clamped": 2 << 18,
    "product": 3 << 18,
}
KERNELS = [
    (name, mode)
    for name, case in CASES.items()
    for mode in (["", "fwd", "bwd", "bwd of x"] if "weights" in case(1)[0] else [""])
]


@pytest.fixture(scope="module")
def modules(gpu):
    entry_points = "".join(
        f"{name} = {{ outputs = {{ y = {shape!r} }}, threads = {threads!r} }}\n"
        for name, (shape, threads) in OPERATORS.items()
    )
    return [gpu.build(SOURCE.read_text(), entry_points, optimise) for optimise in (True, False)]


def laid_out(tensor, layout, device):
    """The same values, in a buffer whose other elements must stay as they are."""
    shape = list(tensor.shape)
    if layout == "transposed" and tensor.ndim > 1 and shape[-1] > 4:
        buffer = tensor.transpose(0, -1).contiguous().to(device)
        return buffer.transpose(0, -1), buffer
    padding = [2 * (layout == "padded") + (layout == "transposed" and tensor.ndim == 1)] * tensor.ndim
    padded = [size + extra for size, extra in zip(shape, padding, strict=True)]
    start = 64 + (layout == "shifted")
    buffer = torch.ones(math.prod(padded) + 200, dtype=tensor.dtype, device=device)
    view = buffer[start : start + math.prod(padded)].view(padded)[tuple(map(slice, shape))]
    return view.copy_(tensor), buffer


def run(module, device, name, mode, size, layout, grid="exact"):
    torch.manual_seed(size)
    tensors, extent = CASES[name](size)
    arguments, buffers = {}, []
    for key, tensor in tensors.items():
        wants_gradient = mode and (mode != "bwd of x" or key != "weights")
        placed = [
            laid_out(each, layout, device)
            for each in [tensor, *[torch.randn_like(tensor.float())] * bool(wants_gradient)]
        ]
        views = [view for view, _ in placed]
        arguments[key] = tuple(views) if wants_gradient else views[0]
        buffers += [buffer for _, buffer in placed]
    if layout == "overlapping" and name in ("halves", "rereads", "escapeTime"):
        arguments["x"] = arguments["y"]
    block = [(96, 1, 1), (16, 6, 1), (8, 4, 2)][len(extent) - 1]
    if grid == "short":
        extent = [math.ceil(0.4 * count) for count in extent]
    if grid == "crowded":
        extent[-1] = math.ceil(CROWDS[name] / math.prod(extent[:-1]))
    kernel = getattr(getattr(module.kernels, name), mode[:3]) if mode else getattr(module.kernels, name)
    kernel(**arguments).launchTotal(block, (*extent, 1, 1)[:3])
    return buffers


def run_operator(module, device, name, size, layout):
    torch.manual_seed(size)
    x, weights, incoming = (laid_out(each, layout, device)[0] for each in CASES[name](size)[0].values())
    leaves = [x.requires_grad_(), weights.requires_grad_()]
    y = getattr(module, name)(*leaves)
    return [y.detach(), *torch.autograd.grad(y, leaves, incoming)]


def assert_agree(results, launch, has_long_sums=False):
    for fast, plain in zip(*results, strict=True):
        # Sums of many terms come out in another order.
        tolerance = 1e-5 * (1 + float(plain.double().abs().max())) * (30 if has_long_sums or plain.numel() < 300 else 1)
        assert float((fast.double() - plain.double()).abs().max()) <= tolerance, launch


@pytest.mark.parametrize(("name", "mode"), KERNELS)
def test_variants_agree_with_the_kernel_as_written(gpu, modules, name, mode):
    launches = [(size, layout) for size in (5, 5003) for layout in LAYOUTS]
    launches += [(4925, "dense"), (5003, "dense", "short")]
    if name in CROWDS and mode != "fwd":
        launches += [(size, "dense", "crowded") for size in (4925, 5003)]
    if gpu.device == "cuda":
        launches += [*((37 * 1021, layout) for layout in LAYOUTS), (600_011, "dense"), (37 * 1021, "dense", "short")]
    with gpu.watching() as ran:
        for launch in launches:
            results = [run(module, gpu.device, name, mode, *launch) for module in modules]
            assert_agree(results, launch, has_long_sums=name == "filtered" and "bwd" in mode)
    if ran is not None:
        kernel = f"{name}_{mode[:3]}".rstrip("_")
        possible = {each for each in gpu.possible_launches(modules[0]) if each.kernel == kernel}
        # These blocks are of no size to merge, and these rows are short. test_cuda_rows.py has the others.
        unused = {("strides", "streaming"), ("normalised", "ragged"), ("normalised_bwd", "ragged")}
        assert set(ran) - {FOLD} == possible - unused


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operators_second_backward_form_agrees_with_the_first(gpu, modules, name):
    with gpu.watching() as ran:
        for launch in [(5, "dense"), (4925, "dense"), *((5003, layout) for layout in LAYOUTS[:-1])]:
            assert_agree([run_operator(module, gpu.device, name, *launch) for module in modules], launch)
    if ran is not None:
        kernel = f"{name}_backward"
        variants = {each for each in gpu.possible_launches(modules[0]) if each.kernel == kernel}
        assert (kernel, "kept_ragged" if name == "normalised" else "tiled") in ran
        assert {each.variant for each in variants - set(ran)} <= {"plain", *["ragged"] * (name == "normalised")}


def test_variants_compile():
    assert kbuild.load(SOURCE, backends=["cuda"], cuda_archs=["7.5"]).bytes


def test_only_what_is_safe_is_rearranged():
    text = emit_stage(SOURCE, "cuda", Options(), Files())
    tiled = {name for name in CASES if f"tiled_kb_cuda_{name}(" in text}
    assert tiled == CASES.keys() - {"strides", "tiles", "spotted", "normalised"}
    assert {name for name in CASES if f"gathering_kb_cuda_{name}(" in text} == {"lookup", "spotted"}
    assert "tiled_" not in emit_stage(SOURCE, "cuda", Options(optimise=False), Files())


def test_stores_move_together_past_a_check():
    remarks = compile_source(SOURCE, Options(backends=("cuda",)), Files(), "kb").remarks
    assert any(each.kernel == "decoded" and each.note.message.startswith("`y` ") for each in remarks)


def test_a_file_past_its_budget_optimises_its_smallest_kernels(monkeypatch):
    monkeypatch.setattr(budget, "MAX_OPS_A_FILE", 200)
    unit = compile_source(SOURCE, Options(backends=("cuda",)), Files(), "kb")
    assert "tiled_kb_cuda_bytes(" in unit.cuda
    assert "tiled_kb_cuda_laplacian(" not in unit.cuda
    assert any(each.kernel == "laplacian" and "split the file" in each.note.message for each in unit.remarks)
