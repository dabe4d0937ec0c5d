"""An output starts at zero unless the kernel is proved to write all of it."""

import itertools
import json

import pytest
import torch
from project.scratch import Scratch

HEAD = """
uint3 id() { return cudaBlockIdx() * cudaBlockDim() + cudaThreadIdx(); }
bool outside(TensorView<float> x, uint i) { return i >= x.size(0); }
void put(TensorView<float> y, uint i) { if (i >= y.size(0)) return; y[i] = 1; }
"""
KERNEL = """
[CUDAKernel] void {name}(TensorView<float> x, int n, TensorView<float> y) {{
    uint i = id().x, j = id().y, k = id().z, t = cudaThreadIdx().x, b = cudaBlockIdx().x, w = cudaBlockDim().x;
    uint rows = y.size(0), columns = y.size(1);
    {body}
}}
"""
LINE = {"outputs": ["x.shape[0]"], "threads": "x.shape[0]"}
PLANE = {"outputs": ["x.shape[0]", 3], "threads": ["x.shape[0]", 3], "block": [4, 2]}
ROWS = LINE | {"outputs": ["x.shape[0]", 3]}
BLOCKS = {"outputs": ["x.shape[0]"], "grid": 2}

# Each with the launch, and whether it is proved for 10 rows with n = 10. Blocks have 4 threads unless it says.
CASES = [
    ("if (i >= x.size(0)) return; y[i] = 1;", LINE, True),
    ("if (int(i) < n && rows > i) y[int(i)] = 1;", LINE, True),
    ("if (outside(x, i)) return; y[i] = 1;", LINE, True),
    ("put(y, i);", LINE, True),
    ("if (i > int(rows) - 1 || rows == 0) return; if (x[i] < 0) { y[i] = 1; return; } y[i] = 2;", LINE, True),
    ("if (i < rows) { if (x[i] < 0) y[i] = 1; else y[i] = 2; }", LINE, True),
    ("if (n == 10 && i < rows) y[i] = 1;", LINE, True),
    ("if (b * 4 + t < rows) y[b * 4 + t] = 1;", LINE, True),
    ("for (uint r = i; r < rows; r += 2 * w) y[r] = 1;", BLOCKS, True),
    ("if (t == 0) y[b] = 1;", {"outputs": ["x.shape[0]"], "grid": "x.shape[0]"}, True),
    ("for (uint c = t; c < columns; c += w) y[b, c] = 1;", {"outputs": ["x.shape[0]", 9], "grid": "x.shape[0]"}, True),
    ("if (i >= rows || j >= columns) return; y[i, j] = 1;", PLANE, True),
    ("if (all(id() < uint3(rows, 3, 2))) y[i, j, k] = 1;", PLANE | {"outputs": ["x.shape[0]", 3, 1]}, True),
    ("if (i < rows) { y[i, 0] = 1; y[i, 2] = 1; y[i, 1] = 1; }", ROWS, True),
    ("if (i < rows) for (int c = 0; c < columns; c++) y[i, c] = 1;", ROWS, True),
    ("if (i < rows) y[i] += 1;", LINE, False),
    ("float old; if (i < rows) y.InterlockedAdd(i, 1.0, old);", LINE, False),
    ("if (i < rows && x[i] > 0) y[i] = 1;", LINE, False),
    ("if (i >= rows || x[i] < 0) return; y[i] = 1;", LINE, False),
    ("if (i > 0 && i < rows) y[i] = 1;", LINE, False),
    ("if (i + 1 < rows) y[i + 1] = 1;", LINE, False),
    ("if (i < rows) y[i] = 1;", BLOCKS, False),
    ("if (i < rows) y[i] = 1;", LINE | {"threads": ["x.shape[0]", "max(n - 10, 0)"]}, False),
    ("if (i < rows && t < 3) y[i] = 1;", LINE, False),
    ("if (i < rows && j < n - 10) y[i] = 1;", LINE | {"require": "n >= 10"}, False),
    ("if (b * 5 + t < rows) y[b * 5 + t] = 1;", LINE, False),
    ("if (uint8_t(i) < 4 && i < rows) y[i] = 1;", LINE, False),
    ("for (uint r = i; r < rows; r += 3 * w) y[r] = 1;", BLOCKS, False),
    ("for (uint r = 0; r < rows; r += 2) y[r] = 1;", LINE, False),
    ("for (uint r = 0; r < rows; r++) { if (x[r] < 0) break; y[r] = 1; }", LINE, False),
    ("for (uint r = 0; r < rows; r++) { if (x[r] < 0) continue; y[r] = 1; }", LINE, False),
    ("for (uint r = 0; r < rows; r++) { if (x[r] < 0) return; } put(y, i);", LINE, False),
    ("for (int r = 10; r < n; r++) put(y, i);", LINE, False),
    ("if (i < rows && i < 3) y[i, i] = 1;", ROWS, False),
    ("if (i < rows) { y[i, 0] = 1; y[i, 2] = 1; }", ROWS, False),
    ("if (i < rows) { y[i, 0] = 1; y[i, 1] = 1; }", ROWS, False),
]


def dirty_with_gaps(shape, strides, dtype):
    """A fill covers the gaps too, and a kernel does not."""
    return torch.full((*shape, 2), torch.nan, dtype=dtype)[..., 0]


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    manifest = '[package]\nname = "filled"\nversion = "1"\n[modules.ops]\nsources = "cases.slang"\n'
    source = HEAD
    for index, (body, launch, _) in enumerate(CASES):
        source += KERNEL.format(name=f"case_{index}", body=body)
        keys = {key: json.dumps(value) for key, value in ({"block": 4} | launch).items()}
        keys["outputs"] = f"{{ y = {keys['outputs']} }}"
        manifest += f"[modules.ops.entry-points.case_{index}]\n" + "".join(f"{k} = {v}\n" for k, v in keys.items())
    project = Scratch(tmp_path_factory.mktemp("filling") / "project")
    project.write({"kbuild.toml": manifest, "cases.slang": source}).build("--backend", "cpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch._C._dynamo.guards, "_empty_strided_cpu", dirty_with_gaps)
        return project.import_wheel("filled")


@pytest.mark.parametrize("index", range(len(CASES)), ids=[body for body, *_ in CASES])
def test_an_output_is_filled_unless_all_of_it_is_written(cases, index):
    function = getattr(cases, f"case_{index}")
    assert function(torch.arange(10).cos(), 10)._base[..., 1].isnan().all() == CASES[index][2]
    for rows, n in itertools.product([0, 1, 4, 10], [0, 3, 10, 11]):
        if n >= 10 or "require" not in CASES[index][1]:
            assert not function(torch.arange(rows).cos(), n).isnan().any(), (rows, n)


def test_the_rest_of_an_output_is_zero_in_reused_memory(ops, device):
    for size in (3, 100_000):  # which are filled in different ways
        x = torch.ones(size, device=device)
        for _ in range(3):
            assert ops.padded(x, 1.0)[-3:].tolist() == [1, 0, 0]
            ops.padded(x, 1.0).fill_(7)


def test_the_manifest_can_promise_that_all_is_written(ops):
    x = torch.ones(100_000)
    assert (ops.padded(x, 1.0)._version, ops.promised(x, 1.0)._version) == (1, 0)
