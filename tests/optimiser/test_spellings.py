"""Each way of saying which element is a thread's own gives the same result, from the same kind of variant."""

import pytest
import torch

WIDE = "int64_t(cudaBlockIdx().x) * cudaBlockDim().x + cudaThreadIdx().x"
NARROW = "cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x"
# Each finds the row `r` and the column `c` of a tensor with `n` columns, for a launch with blocks of `n` threads.
SPELLINGS = {
    "plain": f"uint i = {NARROW}, r = i / n, c = i % n",
    "wide": f"int64_t i = {WIDE}, r = i / n, c = i % n",
    "unsignedWide": f"size_t i = {WIDE}, r = i / n, c = i - r * n",
    "widened": f"int64_t i = {NARROW}, r = i / n, c = i % n",
    "byBlocks": "uint r = cudaBlockIdx().x, c = cudaThreadIdx().x",
    "backwards": "int r = cudaGridDim().x - 1 - cudaBlockIdx().x, c = cudaThreadIdx().x",
    "reversed": f"uint i = {NARROW}, r = i / n, c = n - 1 - i % n",
    "bySize": f"uint i = {NARROW}, r = i / cudaBlockDim().x, c = i % cudaBlockDim().x",
}
SOURCE = "".join(
    f"""[AutoPyBindCUDA] [CUDAKernel] void {name}(TensorView<float> x, TensorView<float> y)
    {{
        uint n = y.size(1);
        {spelling};
        if (r < y.size(0) && c < n) y[r, c] = 2 * x[r, c] + r - c;
    }}
    """
    for name, spelling in SPELLINGS.items()
)
SOURCE += """[AutoPyBindCUDA] [CUDAKernel]
void literal(TensorView<float> x, TensorView<float> y, TensorView<float> sums)
{
    uint i = cudaBlockIdx().x * 64 + cudaThreadIdx().x;
    if (i >= y.size(0)) return;
    float before;
    y[i] = 2 * x[i];
    sums.InterlockedAdd(cudaBlockIdx().x, x[i], before);
}
"""
STEP = "cudaBlockDim().x * cudaGridDim().x"
# Each runs `AT(i)` once for each `i` below `n`, in a launch of blocks of 64. One with a loop needs fewer threads.
LINES = {
    "guarded": f"uint i = {NARROW}; if (i < n) AT(i);",
    "shifted": f"uint i = {NARROW}; if (i + 1 > n) return; AT(i);",
    "mirrored": f"uint i = {NARROW}; if (i < n) AT(n - 1 - i);",
    "wideLiteral": "size_t i = size_t(cudaBlockIdx().x) * 64 + cudaThreadIdx().x; if (i < n) AT(i);",
    "masked": f"uint i = {NARROW}; if (i < n) AT((i >> 5) * 32 + (i & 31));",
    "gridLoop": f"for (uint i = {NARROW}; i < n; i += {STEP}) AT(i);",
    "wideLoop": f"for (int64_t i = {WIDE}; i < n; i += int64_t(cudaBlockDim().x) * cudaGridDim().x) AT(i);",
    "literalLoop": "int i = cudaBlockIdx().x * 64 + cudaThreadIdx().x;"
    "while (i < n) { AT(i); i += 64 * cudaGridDim().x; }",
}
KERNEL = (
    "[AutoPyBindCUDA] [CUDAKernel] void {}(TensorView<float> x, TensorView<float> y) {{ uint n = y.size(0); {} }}\n"
)
for way, at in (("Subscripts", "y[i] = 2 * x[i] + 1"), ("Pointers", "y.data_ptr()[i] = 2 * *(x.data_ptr() + (i)) + 1")):
    SOURCE += (
        f"#define AT(i) {at}\n{''.join(KERNEL.format(name + way, body) for name, body in LINES.items())}#undef AT\n"
    )
SOURCE += KERNEL.format(
    "rowLoop", "for (uint c = cudaThreadIdx().x; c < y.size(1); c += cudaBlockDim().x) y[cudaBlockIdx().x, c] = x[c];"
)
SOURCE += KERNEL.format(
    "literalRowLoop", "for (uint c = cudaThreadIdx().x; c < y.size(1); c += 64) y[cudaBlockIdx().x, c] = x[c];"
)
SOURCE += KERNEL.format("carried", f"for (uint i = {NARROW}; i < n - 1; i += {STEP}) y[i + 1] = x[i] + 1;")
SOURCE += KERNEL.replace("float", "half").format(
    "halves", f"uint i = {NARROW}, w = y.size(1); if (i < n * w) y[i / w, i % w] = x[i % w];"
)


@pytest.mark.parametrize(("columns", "variant"), [(40, "wide"), (36, "tiled"), (35, "tiled")])
def test_eight_halves_share_a_division_if_rows_allow(target, columns, variant):
    x, y = torch.arange(columns, device=target.device).half(), torch.zeros(70, columns, device=target.device).half()
    with target.watching() as ran:
        target.build(SOURCE).halves(x=x, y=y).launchTotal((64, 1, 1), (y.numel(), 1, 1))
    assert y.equal(x.expand_as(y))
    assert ran is None or [each.variant for each in ran] == [variant]


@pytest.mark.parametrize("size", [2048, 1001])
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("way", ["Subscripts", "Pointers"])
def test_a_line_of_elements(target, way, in_place, size):
    for name in LINES:
        x = torch.arange(size + 8.0, device=target.device)
        y, expected = x.clone(), torch.cat([2 * x[:size] + 1, x[size:]])
        call = getattr(target.build(SOURCE), name + way)(x=(y if in_place else x)[:size], y=y[:size])
        with target.watching() as ran:
            call.launchRaw((64, 1, 1), (3 if "Loop" in name else 32, 1, 1))
        assert y.equal(expected), name
        assert ran is None or [each.variant for each in ran] == ["tiled"], name


@pytest.mark.parametrize(("columns", "variant"), [(200, "tiled"), (201, "strided"), (4, "tiled"), (3, "strided")])
def test_a_block_strides_through_its_row(target, columns, variant):
    x, y = torch.arange(float(columns), device=target.device), torch.zeros(50, columns, device=target.device)
    with target.watching() as ran:
        target.build(SOURCE).rowLoop(x=x, y=y).launchRaw((32, 1, 1), (49, 1, 1))
    assert y[:49].equal(x.expand(49, columns)) and not y[49].any()
    assert ran is None or [each.variant for each in ran] == [variant]


def test_a_loop_whose_step_is_not_the_launchs_stays_a_loop(target):
    x, y = torch.arange(1024.0, device=target.device), torch.zeros(1024, device=target.device)
    target.build(SOURCE).literalLoopSubscripts(x=x, y=y).launchRaw((32, 1, 1), (4, 1, 1))
    assert y.equal((2 * x + 1) * (x % 64 < 32))


@pytest.mark.parametrize(("block", "variant"), [(64, "tiled"), (32, "strided")])
def test_a_literal_step_through_a_row_may_not_be_the_blocks_size(target, block, variant):
    x, y = torch.arange(200.0, device=target.device), torch.zeros(50, 200, device=target.device)
    with target.watching() as ran:
        target.build(SOURCE).literalRowLoop(x=x, y=y).launchRaw((block, 1, 1), (50, 1, 1))
    assert y.equal((x * (x % 64 < block)).expand_as(y))
    assert ran is None or [each.variant for each in ran] == [variant]


def test_one_threads_iterations_keep_their_order_in_place(target):
    y = torch.zeros(600, device=target.device)
    target.build(SOURCE).carried(x=y, y=y).launchRaw((1, 1, 1), (1, 1, 1))
    assert y.equal(torch.arange(600.0, device=target.device))


@pytest.mark.parametrize("columns", [64, 100, 37])
@pytest.mark.parametrize("name", SPELLINGS)
def test_rows_and_columns(target, name, columns):
    x = torch.arange(50.0 * columns, device=target.device).view(50, columns)
    y = torch.zeros_like(x)
    with target.watching() as ran:
        getattr(target.build(SOURCE), name)(x=x, y=y).launchRaw((columns, 1, 1), (53, 1, 1))
    assert y.equal(2 * x + torch.arange(50, device=x.device)[:, None] - torch.arange(columns, device=x.device))
    assert ran is None or [each.variant for each in ran] == ["tiled"]


@pytest.mark.parametrize("block", [64, 32, 18])
def test_a_literal_that_may_not_be_the_blocks_size(target, block):
    x = torch.arange(64.0 * 50, device=target.device)
    y, sums = torch.zeros_like(x), x.new_zeros(50)
    with target.watching() as ran:
        target.build(SOURCE).literal(x=x, y=y, sums=sums).launchRaw((block, 1, 1), (50, 1, 1))
    reached = x.view(50, 64) * (torch.arange(64, device=x.device) < block)
    assert y.equal(2 * reached.flatten()) and sums.equal(reached.sum(1))
    assert ran is None or [each.variant for each in ran] == ["tiled"]


def test_digits_that_do_not_give_back_their_number_leave_a_gradient_summed(target):
    source = f"""[CUDAKernel] [Differentiable] void mixedSigns(DiffTensorView x, DiffTensorView y)
    {{
        uint at = {NARROW}, n = x.size(1);
        int i = int(at) - 3;
        if (i < 4) y[at] = x[i / int(n), i % n];
    }}
    [CUDAKernel] [Differentiable] void zeroModulus(DiffTensorView x, DiffTensorView y, uint rows)
    {{
        uint i = {NARROW}, n = x.size(1);
        if (i < y.size(0)) y[i] = x[i / n, i % (rows * n) % n];
    }}
    """
    entry_points = """
    mixedSigns = { outputs = { y = ["7"] }, threads = "7" }
    zeroModulus = { outputs = { y = ["4"] }, threads = "4" }
    """
    ops = target.build(source, entry_points)
    x = torch.zeros(1, 4, device=target.device, requires_grad=True)
    assert torch.autograd.grad(ops.mixedSigns(x).sum(), x)[0].tolist() == [[1, 2, 2, 2]]
    assert torch.autograd.grad(ops.zeroModulus(x, 0).sum(), x)[0].tolist() == [[0, 0, 0, 4]]


def test_a_narrow_integer_has_wrapped_before_it_is_widened(target):
    source = f"""[AutoPyBindCUDA] [CUDAKernel] void widen(TensorView<int64_t> y, int n)
    {{
        int i = {NARROW};
        y[i, 0] = int64_t(uint8_t(i + n));
        y[i, 1] = int64_t(int16_t(i * n)) + 1;
    }}"""
    y, i = torch.zeros(256, 2, dtype=torch.int64, device=target.device), torch.arange(256, device=target.device)
    target.build(source).widen(y=y, n=257).launchRaw((256, 1, 1), (1, 1, 1))
    assert y[:, 0].equal((i + 257) % 256) and y[:, 1].equal((i * 257).short().long() + 1)
