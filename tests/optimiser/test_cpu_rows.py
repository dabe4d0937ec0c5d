"""Loops over a thread's own row give the same results with the lanes along the row as one element at a time."""

import os

import pytest
import torch
from optimiser.cpu_harness import VECTORS, Forms, fenced, from_slang, needs_vectors
from optimiser.random_rows import random_kernel

pytestmark = needs_vectors
# For a longer search, set KBUILD_RANDOM_KERNELS to a number of batches.
BATCHES, BATCH = range(int(os.environ.get("KBUILD_RANDOM_KERNELS", "1"))), 8


def forms_of(text, folder):
    (folder / "rows.slang").write_text(text)
    return Forms(from_slang(folder / "rows.slang"), folder)


@pytest.mark.parametrize("batch", BATCHES)
def test_random_loops(batch, tmp_path):
    seeds = range(batch * BATCH, (batch + 1) * BATCH)
    forms = forms_of("".join(map(random_kernel, seeds)), tmp_path)
    assert forms.code.text.count("each_thread(") >= 2
    for seed in seeds:
        for width, in_place in ((24, False), (61, False), (64, True)):
            torch.manual_seed(width)
            shapes = (13, width), (width,), (13, width), (13, 4), (7,)
            given = [torch.randint(-50, 1000, shape, dtype=torch.int32) for shape in shapes]
            results = {}
            for form in ("scalar", *VECTORS):
                tensors = [fenced(each, at_end=True) for each in given]
                tensors[2] = tensors[0 if in_place else 2]
                if forms.launch(form, f"k{seed}", tensors, (8, 1, 1), (2, 1, 1)):
                    results[form] = [each.tolist() for each in tensors]
            assert in_place or len(results) == 1 + len(VECTORS)
            assert all(each == results["scalar"] for each in results.values()), random_kernel(seed)


SUMMARY = """
[AutoPyBindCUDA] [CUDAKernel] void summary(TensorView<float> x, TensorView<float> y)
{
    uint i = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x;
    if (i >= x.size(0)) return;
    float sum = 0, top = -1e30;
    for (uint j = 0; j < x.size(1); j++) { sum += x[i, j]; if (x[i, j] > top) top = x[i, j]; }
    y[i, 0] = sum;
    y[i, 1] = top;
}
"""


def test_a_sum_is_regrouped_repeatably_and_gains_accuracy(tmp_path):
    forms, x = forms_of(SUMMARY, tmp_path), torch.ones(6, 1003)
    x[:5, 0], x[5, 17], x[5, 40] = 2.0**24, float("nan"), 2.0

    def summary(form, block, workers=1):
        y = torch.zeros(6, 2)
        assert forms.launch(form, "summary", [x, y], (block, 1, 1), (6 // block, 1, 1), workers)
        assert y[5, 0].isnan() and y[5, 1] == 2
        return y[:5, 0]

    def error(sums):
        return (sums - x[0].double().sum()).abs().max()

    for form in VECTORS:
        assert error(summary(form, 6)) < error(summary("scalar", 6)) / 2
        assert torch.equal(summary(form, 6), summary(form, 1, workers=3))
