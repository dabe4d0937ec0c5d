"""Gradients whose elements each belong to one thread, although their subscripts are far from plain."""

import pytest
import torch
import torch.nn.functional as F
from optimiser.test_cuda_rows import compare

SOURCE = """
[CUDAKernel] [Differentiable] void centred(DiffTensorView x, uint channels, DiffTensorView y)
{
    uint first = cudaBlockIdx().x * channels, pixels = x.size(1);
    float sum = 0;
    for (uint k = cudaThreadIdx().x; k < channels * pixels; k += cudaBlockDim().x)
        sum += x[first + k / pixels, k % pixels];
    float mean = BlockSum(sum) / (channels * pixels);
    for (uint k = cudaThreadIdx().x; k < channels * pixels; k += cudaBlockDim().x)
        y[first + k / pixels, k % pixels] = sin(x[first + k / pixels, k % pixels] - mean);
}
[CUDAKernel] [Differentiable] void rolled(DiffTensorView x, uint side, uint count, uint shift, DiffTensorView y)
{
    uint i = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x;
    uint place = i % side, window = i / side % count, row = i / (side * count);
    if (row < x.size(0)) y[row, window, place] = sin(x[row, (window * side + place + shift) % x.size(1)]);
}
"""
ENTRY_POINTS = """
centred = { outputs = { y = "x.shape" }, grid = "x.shape[0] // channels", block = 128 }
rolled = { outputs = { y = ["x.shape[0]", "count", "side"] }, threads = "x.shape[0] * count * side" }
"""


@pytest.fixture(scope="module")
def ops(target):
    return target.build(SOURCE, ENTRY_POINTS)


def kernels_in(ran):
    return {each.kernel for each in ran}


@pytest.mark.parametrize(("rows", "channels", "pixels"), [(12, 3, 100), (13, 4, 37), (5, 1, 1), (1024, 2, 256)])
def test_a_block_that_splits_a_flat_index_over_its_channels(rows, channels, pixels, ops, target):
    def reference(x):
        groups = x[: rows // channels * channels].view(-1, channels * pixels)
        return F.pad((groups - groups.mean(1, keepdim=True)).sin().view(-1, pixels), (0, 0, 0, rows % channels))

    with target.watching(seed=1) as ran:
        compare(lambda x: ops.centred(x, channels), reference, [torch.randn(rows, pixels)], target.device)
    assert ran is None or "centred_backward" in kernels_in(ran)


@pytest.mark.parametrize(
    ("count", "shift", "is_permutation"), [(6, 3, True), (4, 1000, True), (7, 3, False), (6, 2**32 - 5, False)]
)
def test_a_rotation_needs_no_atomics_unless_it_comes_round_again(count, shift, is_permutation, ops, target):
    def reference(x):
        return x[:, (torch.arange(count * 8) + shift) % 2**32 % 48].sin().view(-1, count, 8)

    with target.watching(seed=1) as ran:
        compare(lambda x: ops.rolled(x, 8, count, shift), reference, [torch.randn(30, 48)], target.device)
    assert ran is None or ("rolled_backward" in kernels_in(ran)) == is_permutation
