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
