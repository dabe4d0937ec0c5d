"""Where many threads add to each element, a CUDA variant adds to replicas of the tensor, which are then folded."""

import pytest
import torch
from emulator.targets import FOLD

SOURCE = """
uint3 threads() { return cudaBlockIdx() * cudaBlockDim() + cudaThreadIdx(); }

[AutoPyBindCUDA] [CUDAKernel]
void columns(TensorView<float> x, TensorView<float> sums, TensorView<double> squares)
{
    uint3 at = threads();
    if (at.y >= x.size(0) || at.x >= x.size(1)) return;
    float value = x[at.y, at.x], before;
    double square_before;
    sums.InterlockedAdd(at.x, value, before);
    squares.InterlockedAdd(at.x, double(value) * value, square_before);
}

[AutoPyBindCUDA] [CUDAKernel]
void rows_by_blocks(TensorView<float> x, TensorView<float> sums, TensorView<double> squares)
{
    float before;
    for (uint column = cudaThreadIdx().x; column < x.size(1); column += cudaBlockDim().x)
        sums.InterlockedAdd(column, x[cudaBlockIdx().x, column], before);
}

[AutoPyBindCUDA] [CUDAKernel]
void remainders(TensorView<float> x, TensorView<float> sums)
{
    uint i = threads().x;
    float before;
    if (i < x.size(0)) sums.InterlockedAdd(i % sums.size(0), x[i], before);
}
"""


@pytest.fixture(scope="module")
def ops(gpu):
    return gpu.build(SOURCE)


def assert_sums(found, expected):
    torch.testing.assert_close(found.double(), expected, rtol=4e-6, atol=0)


@pytest.mark.parametrize(("rows", "folds"), [(100, 0), (3000, 2)])
@pytest.mark.parametrize("step", [1, 2], ids=["dense", "with gaps"])
def test_sums_of_columns(gpu, ops, rows, folds, step):
    x = (0.1 + torch.arange(128.0, device=gpu.device)).repeat(rows, 1)
    sums, squares = x.new_ones(128, step), x.new_ones(128, step, dtype=torch.double)
    with gpu.watching() as ran:
        ops.columns(x=x, sums=sums[:, 0], squares=squares[:, 0]).launchTotal((32, 2, 1), (128, rows, 1))
    assert_sums(sums[:, 0], 1 + x.double().sum(0))
    assert_sums(squares[:, 0], 1 + x.double().square().sum(0))
    assert sums[:, 1:].eq(1).all() and squares[:, 1:].eq(1).all()
    assert ran is None or ran.count(FOLD) == folds


def test_a_block_for_each_row(gpu, ops):
    x, sums = torch.full((1500, 1100), 0.1, device=gpu.device), torch.zeros(1100, device=gpu.device)
    with gpu.watching() as ran:
        ops.rows_by_blocks(x=x, sums=sums, squares=sums.double()).launchRaw((32, 1, 1), (1500, 1, 1))
    assert_sums(sums, x.double().sum(0))
    assert ran is None or ran.count(FOLD) == 1


def test_a_blocks_own_copy_of_a_small_tensor_does_not_drift(gpu, ops):
    x, sums = torch.full((600_000,), 0.1, device=gpu.device), torch.zeros(3, device=gpu.device)
    with gpu.watching() as ran:
        ops.remainders(x=x, sums=sums).launchTotal((128, 1, 1), (len(x), 1, 1))
    assert_sums(sums, x.double().view(-1, 3).sum(0))
    assert ran is None or FOLD not in ran
