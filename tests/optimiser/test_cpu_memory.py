"""Vectorised kernels give what scalar ones do, and touch nothing else, whatever the tensors' layout and the launch."""

import math
from pathlib import Path

import pytest
import torch
from backends.harness import code_for
from optimiser.cpu_harness import VECTORS, Forms, fenced, from_slang, needs_vectors

import kbuild

pytestmark = needs_vectors
SOURCE = Path(__file__).with_name("cpu_kernels.slang")
LAYOUTS = ["at a page's start", "at a page's end", "padded", "strided", "transposed", "broadcast"]
BLOCKS = {1: [(96, 1, 1), (5, 1, 1), (1, 1, 1)], 2: [(16, 6, 1), (3, 7, 1)]}


def whole(*shape, high=5, dtype=torch.float32):
    """Sums of these are exact in any order."""
    return torch.randint(high, shape).to(dtype)


def differentiable(*shapes):
    return [whole(*shape) for shape in shapes for _ in ("primal", "gradient")]


# For a size, the arguments and the launch's extent. The first argument is only read.
CASES = {
    "narrow": lambda n: ([whole(n, 3, dtype=torch.uint8), whole(n, 2).half(), whole(n).bool(), whole(n).double()], [n]),
    "rereads": lambda n: ([whole(n, 3), whole(n, 3)], [n]),
    "reverses": lambda n: ([whole(n, 3), whole(n, 3)], [n]),
    "vectors": lambda n: ([whole(n, 3), whole(n, 4)], [n]),
    "pointers": lambda n: ([whole(n, 3), whole(n, 3)], [n]),
    "flat": lambda n: ([whole(5 * n), whole(5 * n)], [n]),
    "differences": lambda n: ([whole(n), whole(n)], [n]),
    "strides": lambda n: ([whole(n), whole(n)], [n // 7 + 1]),
    "alongRows": lambda n: ([whole(n, n % 13 + 1), whole(n, n % 13 + 1)], [n]),
    "histogram": lambda n: (
        [whole(n, high=n, dtype=torch.int64), whole(n, dtype=torch.int32), whole(n).double(), whole(2), whole(3).int()],
        [n],
    ),
    "tiles": lambda n: ([whole(n), whole(n), whole(3000)], [n]),
    "stencil.bwd": lambda n: (differentiable((9, n // 9 + 2), (3,), (9, n // 9 + 2)), [n // 9 + 2, 9]),
    "columns.bwd": lambda n: (differentiable((7, n // 7 + 1, 3), (7, 3), (7, n // 7 + 1, 3)), [7, n // 7 + 1]),
    "lookUp.bwd": lambda n: ([whole(n, high=n, dtype=torch.int32), *differentiable((n + 1, 3), (n, 3))], [n]),
}


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    module = from_slang(SOURCE)
    module.functions = [each for each in module.functions if not each.exported or each.name in CASES]
    return Forms(module, tmp_path_factory.mktemp("memory"))


def laid_out(tensor, layout, is_first):
    """The same values, and a buffer around them whose other elements must stay as they are."""
    if layout == "broadcast" and is_first:
        return tensor[:1].clone().expand(tensor.shape), tensor
    if layout == "transposed":
        buffer = fenced(tensor.transpose(0, -1), at_end=True)
        return buffer.transpose(0, -1), buffer
    if layout == "strided":
        buffer = torch.stack([tensor, torch.ones_like(tensor)], -1)
        return buffer[..., 0], buffer
    if layout == "padded":
        buffer = torch.ones([size + 2 for size in tensor.shape], dtype=tensor.dtype)
        return buffer[tuple(slice(1, -1) for _ in tensor.shape)].copy_(tensor), buffer
    return (fenced(tensor, at_end=layout != LAYOUTS[0]),) * 2


def run(forms, form, name, size, layout, block, workers=1, change=list):
    torch.manual_seed(size)
    tensors, extent = CASES[name](size)
    views, buffers = zip(*(laid_out(each, layout, not index) for index, each in enumerate(tensors)), strict=True)
    grid = tuple(math.ceil(count / along) for count, along in zip([*extent, 1, 1], block, strict=False))
    return forms.launch(form, name, change(views), block, grid, workers), buffers


def agrees(forms, form, *launch, **how):
    """Whether the form took the launch."""
    ran, found = run(forms, form, *launch, **how)
    assert not ran or all(map(torch.equal, found, run(forms, "scalar", *launch, **how)[1])), (launch, how)
    return ran


@pytest.mark.parametrize("form", VECTORS)
@pytest.mark.parametrize("name", CASES)
def test_layouts_and_launches(forms, form, name):
    blocks = BLOCKS[len(CASES[name](1)[1])][: 2 if name in ("tiles", "strides") else 3]
    for layout in LAYOUTS[: {"vectors": 3, "pointers": 2}.get(name)]:  # a launch would refuse the rest
        for size, block, workers in [(3, blocks[0], 1), (1021, blocks[0], 3), *((190, each, 2) for each in blocks)]:
            assert agrees(forms, form, name, size, layout, block, workers)


@pytest.mark.parametrize("form", VECTORS)
@pytest.mark.parametrize("name", ["stencil.bwd", "lookUp.bwd", "histogram"])
def test_sums_larger_than_a_workers_window(forms, form, name):
    block = BLOCKS[len(CASES[name](1)[1])][0]
    assert agrees(forms, form, name, 400_003, "strided", block, workers=2)
    assert agrees(forms, form, name, 150_001, LAYOUTS[1], block, workers=24)


@pytest.mark.parametrize("form", VECTORS)
@pytest.mark.parametrize("absent", [1, 3, 5])
def test_absent_gradients(forms, form, absent):
    def without(views):
        return [None if index == absent else view for index, view in enumerate(views)]

    for name in ("stencil.bwd", "columns.bwd"):
        assert agrees(forms, form, name, 500, LAYOUTS[1], (16, 4, 1), workers=2, change=without)


@pytest.mark.parametrize("form", VECTORS)
def test_overlap_is_declined_only_where_accesses_were_reordered(forms, form):
    def in_place(name):
        return agrees(forms, form, name, 100, LAYOUTS[1], (32, 1, 1), change=lambda views: [views[1]] * 2)

    assert in_place("strides") and in_place("alongRows")
    assert not in_place("reverses")
    assert not agrees(
        forms, form, "stencil.bwd", 100, LAYOUTS[1], (16, 4, 1), change=lambda views: [*views[:5], views[1]]
    )


@pytest.mark.parametrize("form", VECTORS)
def test_threads_that_share_an_owned_element_are_declined(forms, form):
    assert not agrees(forms, form, "lookUp.bwd", 100, LAYOUTS[1], (32, 2, 1))


@pytest.mark.parametrize("vectors", ["", *VECTORS])
def test_a_build_runs_what_it_was_given(vectors, monkeypatch, load_text):
    """Threads that race show the order in which they ran: only lanes in step all read before any writes."""
    monkeypatch.setenv("KBUILD_CPU_VECTORS", vectors)
    source = """[AutoPyBindCUDA][CUDAKernel]
        void chain(TensorView<int> x) { uint i = cudaThreadIdx().x; x[i + 1] = x[i] + 1; }"""
    x = torch.zeros(33, dtype=torch.int32)
    load_text(source, backends=["cpu"]).chain(x=x).launchRaw((32, 1, 1), (1, 1, 1))
    assert x.tolist().count(1) == {"": 1, "neon": 25, "avx2": 29, "avx512": 31}[vectors]


def test_an_unknown_instruction_set_is_an_error(monkeypatch):
    monkeypatch.setenv("KBUILD_CPU_VECTORS", "sse9")
    with pytest.raises(kbuild.UserError, match="KBUILD_CPU_VECTORS names `sse9`"):
        kbuild.load(SOURCE)


def test_remarks_say_what_was_done_and_what_prevented_it(forms):
    said = {(each.kernel, each.note.message): each.note.span for each in forms.code.remarks}
    assert said["columns.bwd", "vectorised across threads along y"].text == "columns"
    assert said["histogram", "adds to `counts` are summed privately by each worker, with no atomics"]
    module = from_slang(SOURCE)
    module.functions = [each for each in module.functions if not each.exported or each.name == "locks"]
    ((_, _, note),) = code_for("cpu", module).remarks
    assert note.message.startswith("not vectorised: a thread may wait here")
    assert "InterlockedCompareExchange" in note.span.source.line_text(note.span.line)
    for options in ({"optimise": False}, {"checked": True}):
        assert "simd" not in code_for("cpu", from_slang(SOURCE), **options).text
