"""How a checked build's faults reach Python."""

import pytest
import torch

SOURCE = """\
[CUDAKernel] [AutoPyBindCUDA]
void gather(TensorView<float> table, TensorView<float> y, uint row)
{
    uint i = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x;
    y[i] = table[row, i];
}

groupshared float tile[2];

[CUDAKernel] [AutoPyBindCUDA]
void racy(TensorView<float> y)
{
    tile[cudaThreadIdx().x] = 1;
    y[cudaThreadIdx().x] = tile[1 - cudaThreadIdx().x];
}
"""


@pytest.fixture(scope="module")
def checked(load_text):
    return load_text(SOURCE, checked=True)


def test_an_index_out_of_bounds(checked, device):
    table, y = torch.ones(2, 7, device=device), torch.zeros(8, device=device)
    with pytest.raises(IndexError) as caught:
        checked.gather(table=table, y=y, row=1).launchRaw((4, 1, 1), (2, 1, 1))
    for part in (
        "kernels.slang:5",
        "index 7",
        "dimension 1 of `table`",
        "size is 7",
        "thread (3, 0, 0)",
        "block (1, 0, 0)",
    ):
        assert part in str(caught.value)
    checked.gather(table=table, y=y.zero_(), row=1).launchRaw((7, 1, 1), (1, 1, 1))
    assert y.sum() == 7


def test_a_race_on_the_cpu(checked, run):
    with pytest.raises(RuntimeError, match=r"kernels.slang:1[34].*race on `tile`.*kernels.slang:1[34]"):
        run(checked.racy, 2, y=torch.zeros(2))


@pytest.mark.cuda
def test_a_checked_kernel_cannot_be_captured(checked, run):
    table, y = torch.ones(1, 1, device="cuda"), torch.zeros(1, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="checked build"):
        y.zero_()
        run(checked.gather, 1, table=table, y=y, row=0)
