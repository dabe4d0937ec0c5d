"""Which variant the host launches, and that it gives the right answer at the edge of what it is chosen for."""

import pytest
import torch

SOURCE = """
#define EACH(i, count) uint i = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x; if (i >= count) return

[AutoPyBindCUDA] [CUDAKernel] void add(TensorView<float> a, TensorView<float> y, TensorView<float> b)
{
    EACH(i, y.size(0));
    y[i] = a[i] + b[i];
}
[AutoPyBindCUDA] [CUDAKernel] void storeFirst(TensorView<float> x, TensorView<float> y)
{
    EACH(i, y.size(0));
    y[i, 0] = 1;
    y[i, 1] = x[i, 0] + x[i, 1] + 1;
}
[AutoPyBindCUDA] [CUDAKernel] void count(TensorView<float> y)
{
    EACH(i, y.size(0));
    for (int k = 0; k < 4; k++) InterlockedAdd(y[i, k], 1.0);
}
[AutoPyBindCUDA] [CUDAKernel] void lookup(TensorView<float> table, TensorView<int> keys, TensorView<float> y)
{
    EACH(i, y.size(0));
    float4 row = float4(table[keys[i], 0], table[keys[i], 1], table[keys[i], 2], table[keys[i], 3]);
    y[i] = dot(row, 1);
}
[AutoPyBindCUDA] [CUDAKernel] void total(TensorView<float> x, TensorView<float> y)
{
    EACH(i, y.size(0));
    float sum = 0;
    for (uint j = 0; j < x.size(0); j++) sum += x[j];
    y[i] = sum + i;
}
[AutoPyBindCUDA] [CUDAKernel] void reread(TensorView<float> t, TensorView<float> x)
{
    EACH(i, x.size(0));
    t[i, 1] = 7;
    t[i, 2] = t[i, 0] + 1;
    float other = t[i + x.size(0), 3];
    x[i] = t[i, 1] + other;
}
[AutoPyBindCUDA] [CUDAKernel] void totalOfVectors(TensorView<float4> x, TensorView<float> y)
{
    EACH(i, y.size(0));
    for (uint j = 0; j < x.size(0); j++) y[i] += dot(x[j], 1);
}
[AutoPyBindCUDA] [CUDAKernel] void tally(TensorView<int> keys, TensorView<int> sums)
{
    EACH(i, keys.size(0));
    InterlockedAdd(sums[keys[i]], int(cudaGridDim().x + cudaBlockIdx().x));
}
[AutoPyBindCUDA] [CUDAKernel] void unflatten(TensorView<float> x, TensorView<float> y)
{
    EACH(i, y.size(0));
    y[i] += x[(i + 2) / x.size(1), (i + 2) % x.size(1)];
}
[AutoPyBindCUDA] [CUDAKernel] void claim(TensorView<float> x, TensorView<float> t, TensorView<float> y)
{
    EACH(i, y.size(0));
    y[i] = x[i];
    if (x[i] != 5) return;
    InterlockedAdd(t[0], 2.0);
    y[i] = t[0];
}
[AutoPyBindCUDA] [CUDAKernel] void pick(TensorView<float> rows, TensorView<float> y)
{
    EACH(i, y.size(0));
    for (int k = 0; k < 7; k++) rows[i, k] = i + k;
    if (y[i] == 0) y[i] = rows[i, 5];
}
[AutoPyBindCUDA] [CUDAKernel] void moments(TensorView<float> x, TensorView<float> sum, TensorView<float> squares)
{
    EACH(i, x.size(0));
    InterlockedAdd(sum[0], x[i]);
    InterlockedAdd(squares[0], x[i] * x[i]);
}
[AutoPyBindCUDA] [CUDAKernel] void addTail(TensorView<float> x, uint start, TensorView<float4> y)
{
    EACH(i, y.size(0));
    float sum = 0;
    for (uint j = start; j < x.size(0); j++) sum += x[j];
    InterlockedAdd(y[i], float4(sum));
}
[AutoPyBindCUDA] [CUDAKernel] void wrap(TensorView<float> x, TensorView<float> y)
{
    EACH(i, x.size(0));
    x[i] += 1;
    uint row = i << 24;
    if (row < y.size(0))
        for (int k = 0; k < 4; k++) InterlockedAdd(y[row, k], 1.0);
}
[CUDAKernel] [Differentiable] void masked(DiffTensorView x, TensorView<int> mask, DiffTensorView y)
{
    EACH(i, y.size(0));
    if (mask[i] != 0) y[i] = 3 * x[i];
}
[CUDAKernel] [Differentiable] void square(DiffTensorView x, DiffTensorView y)
{
    EACH(i, y.size(0));
    y[i] = x[i] * x[i];
}
"""
ENTRY_POINTS = """
square = { outputs = { y = "x.shape" }, threads = "x.shape[0]" }
masked = { outputs = { y = "mask.shape" }, threads = "mask.shape[0]" }
"""


@pytest.fixture(scope="module")
def module(emulator):
    return emulator.build(SOURCE, ENTRY_POINTS)


@pytest.fixture
def variant(emulator):
    def variant(call, threads, block=(64, 1, 1)):
        with emulator.watching() as ran:
            call.launchTotal(block, (threads, *block[1:]))
        (launch,) = ran
        return launch.variant

    return variant


@pytest.mark.parametrize(
    ("starts", "step", "chosen"),
    [
        ((0, 1000, 2000), 1, "tiled"),
        ((2000, 1000, 0), 1, "tiled"),
        ((0, 1000, 0), 1, "tiled"),  # tensors that are only read may overlap
        ((0, 0, 2000), 1, "tiled"),  # a call in place
        ((0, 2000, 2000), 1, "tiled"),
        ((2, 1004, 2004), 1, "plain"),
        ((0, 1001, 2004), 1, "plain"),
        ((0, 2000, 4000), 2, "plain"),
    ],
)
def test_tensors_must_be_apart_aligned_and_dense(module, variant, starts, step, chosen):
    a, y, b = (memory[start::step][:1000] for memory in [torch.arange(6000.0)] for start in starts)
    expected = a + b
    assert variant(module.add(a=a, y=y, b=b), 1000) == chosen
    assert torch.equal(y, expected)


def test_a_call_in_place_keeps_a_load_after_its_store(module, variant):
    y = torch.zeros(1024, 2)
    assert variant(module.storeFirst(x=y, y=y), 1024) == "plain"
    assert y[0].tolist() == [1, 2]
    assert variant(module.storeFirst(x=y.clone(), y=y), 1024) == "tiled"


def test_a_call_in_place_needs_the_very_same_view(module, variant):
    memory = torch.ones(2000)
    assert variant(module.add(a=memory, y=memory[:1000], b=torch.ones(1000)), 1000) == "plain"


def test_one_element_in_common_is_an_overlap(module, variant):
    memory, b = torch.ones(2001), torch.ones(1001)
    assert variant(module.add(a=memory[:1001], y=memory[1000:], b=b), 960) == "plain"


@pytest.mark.parametrize(("threads", "chosen"), [(64, "plain"), (128, "tiled")])
def test_a_launch_must_fill_a_warp(module, variant, threads, chosen):
    a, y = torch.ones(1000), torch.zeros(1000)
    assert variant(module.add(a=a, y=y, b=a), threads) == chosen
    assert y.tolist() == [2] * threads + [0] * (1000 - threads)


@pytest.mark.parametrize(("block", "chosen"), [((64, 1, 1), "tiled"), ((64, 2, 1), "plain"), ((64, 1, 3), "plain")])
def test_threads_along_an_unused_axis_all_run(module, variant, block, chosen):
    y = torch.zeros(1000, 4)
    assert variant(module.count(y=y), 1000, block) == chosen
    assert y.eq(block[1] * block[2]).all()


@pytest.mark.parametrize(
    ("pitch", "step", "chosen"), [(4, 1, "gathering"), (5, 1, "gathering"), (8, 1, "gathering"), (8, 2, "plain")]
)
def test_gathered_rows_must_be_contiguous(module, variant, pitch, step, chosen):
    table, keys = torch.arange(7.0 * pitch).view(7, pitch)[:, ::step][:, :4], torch.arange(300).int() % 7
    y = torch.zeros(600)[::2]
    assert variant(module.lookup(table=table, keys=keys, y=y), 300) == chosen
    assert torch.equal(y, table[keys].sum(1))


@pytest.mark.parametrize(("threads", "chosen"), [((1 << 18) - 64, "strided"), (1 << 18, "tiled")])
def test_threads_with_a_loop_are_merged_only_if_there_are_many(module, variant, threads, chosen):
    x, y = torch.arange(101.0), torch.zeros(1000)
    assert variant(module.total(x=x, y=y), threads) == chosen
    assert torch.equal(y, 5050 + torch.arange(1000))


@pytest.mark.parametrize(("pitch", "chosen"), [(4, "strided"), (6, "plain"), (8, "strided")])
def test_vectors_must_all_be_aligned(module, variant, pitch, chosen):
    x, y = torch.arange(9.0 * pitch).view(9, pitch)[:, :4], torch.zeros(200)[::2]
    assert variant(module.totalOfVectors(x=x, y=y), 100) == chosen
    assert y.eq(x.sum()).all()


@pytest.mark.parametrize("size", [1023, 1024, 1025])
@pytest.mark.parametrize(("step", "expected"), [(1, "tiled"), (2, "strided")])
def test_sums_on_either_side_of_what_a_blocks_table_holds(step, expected, module, variant, size):
    keys, sums = torch.arange(64 * 50).int() % size, torch.zeros(size).int()
    spaced = keys.repeat_interleave(step)[::step]
    assert variant(module.tally(keys=spaced, sums=sums), len(keys)) == expected
    assert torch.equal(sums, torch.zeros_like(sums).index_add(0, keys, 50 + torch.arange(len(keys)).int() // 64))


def test_a_long_run_of_integer_adds_is_exact(module, variant):
    keys, sums = torch.arange(64 * 50).int() % 2, torch.full((4096,), -1).int()[::2048]  # too far apart for a table
    assert variant(module.tally(keys=keys, sums=sums), len(keys)) == "tiled"
    assert sums.eq(32 * sum(range(50, 100)) - 1).all()


@pytest.mark.parametrize(("step", "block", "chosen"), [(1, 64, "tiled"), (2, 64, "strided"), (2, 40, "strided")])
def test_two_tensors_are_summed_at_once_by_whole_and_partial_warps(module, variant, step, block, chosen):
    x, total, squares = (torch.arange(1000.0 * step) % 7)[::step], torch.zeros(1), torch.zeros(1)
    assert variant(module.moments(x=x, sum=total, squares=squares), 1000, (block, 1, 1)) == chosen
    assert (total, squares) == (x.sum(), x.square().sum())


@pytest.mark.parametrize(("height", "chosen"), [(1, "strided"), (2, "plain")])
def test_adds_stay_atomic_in_the_users_blocks_if_an_unused_axis_has_threads(module, variant, height, chosen):
    y = torch.zeros(100, 4)
    assert variant(module.addTail(x=torch.ones(50), start=10, y=y), 100, (64, height, 1)) == chosen
    assert y.eq(40 * height).all()


@pytest.mark.parametrize(("threads", "chosen"), [(256, "tiled"), (1024, "plain")])
def test_adds_stay_atomic_if_a_subscript_wraps_around(module, variant, threads, chosen):
    y = torch.zeros(1, 4)
    assert variant(module.wrap(x=torch.zeros(threads), y=y), threads) == chosen
    assert y.eq(threads // 256).all()


def test_a_loop_that_starts_past_its_end_does_not_run(module, variant):
    y = torch.zeros(100, 4)
    assert variant(module.addTail(x=torch.ones(50), start=200, y=y), 100) == "strided"
    assert not y.any()


def test_a_flat_index_that_starts_within_a_group_of_four(module, variant):
    x, y = torch.arange(130.0 * 10).view(130, 10)[:, :8], torch.zeros(1024)
    assert variant(module.unflatten(x=x, y=y), 1024) == "tiled"
    assert torch.equal(y, x.flatten()[2:1026])


def test_a_load_sees_the_row_that_its_warp_stored_for_it(module, variant):
    y = torch.zeros(1024)
    assert variant(module.pick(rows=torch.zeros(1024, 7), y=y), 1024) == "tiled"
    assert torch.equal(y, 5 + torch.arange(1024.0))


def test_a_load_sees_its_threads_add_to_an_element_that_others_might_share(module, variant):
    y = torch.zeros(1024)
    assert variant(module.claim(x=torch.arange(1024.0), t=torch.ones(1), y=y), 1024) == "tiled"
    assert y[4:7].tolist() == [4, 3, 6]


def test_a_load_sees_the_store_before_it(module, variant):
    x = torch.zeros(1024)
    assert variant(module.reread(t=torch.zeros(2048, 4), x=x), 1024) == "tiled"
    assert x.eq(7).all()


@pytest.mark.parametrize(("step", "chosen"), [(1, "tiled"), (2, "plain")])
def test_an_operator_runs_its_second_backward_form(emulator, module, step, chosen):
    x, incoming = torch.arange(1000.0, requires_grad=True), torch.arange(1000.0 * step)[::step]
    with emulator.watching() as ran:
        module.square(x).backward(incoming)
    assert ran == [("square", "tiled"), ("square_backward", chosen)]
    assert torch.equal(x.grad, 2 * x * incoming)


def test_a_gradient_is_stored_only_where_its_tensor_has_elements(emulator, module):
    x, mask = torch.ones(300, requires_grad=True), (torch.arange(1000) < 200).int()
    with emulator.watching() as ran:
        module.masked(x, mask).backward(torch.ones(1000))
    assert ran[-1].kernel == "masked_backward"
    assert torch.equal(x.grad, 3.0 * mask[:300])
