"""Tensor atomics at every element type, and the other methods of the tensor types."""

import operator
from functools import reduce

import pytest
import torch

INTEGERS = {f"{name}_t": getattr(torch, name) for name in ("int8", "uint8", "int16", "int32", "int64")}
FLOATS = {"half": torch.float16, "BFloat16": torch.bfloat16, "float": torch.float32, "double": torch.float64}
TYPES = INTEGERS | FLOATS
ARITHMETIC = {"Add": operator.add, "Min": min, "Max": max}
BITWISE = {"And": operator.and_, "Or": operator.or_, "Xor": operator.xor}
THREADS = 24

METHODS = """
[AutoPyBindCUDA] [CUDAKernel] void vectors(TensorView<float2> sums)
{
    float2 old;
    sums.InterlockedAdd(0, float2(1, 2), old);
    __atomic_sub(*sums.data_ptr_at(1), float2(3, 4), MemoryOrder.AcquireRelease);
}

[AutoPyBindCUDA] [CUDAKernel] void gradient(DiffTensorView x, TensorView<float> seen)
{
    x.diff.load_backward(0, 2.0);
    seen[0] = x.diff.store_backward<float>(1);
    seen[1] = x.diff.load_forward<float>(2);
    x.diff.storeOnce_forward(2, x.primal[2] + x.loadOnce(0));
}

[AutoPyBindCUDA] [CUDAKernel] void shape(TensorView<float> x, TensorView<float> seen)
{
    float answers[] = { x.dims(), x.size(1), x.stride(0), x.load(1, 2), x[uint2(0, 1)], x.load(int2(1, 0)) };
    for (int i = 0; i < answers.getCount(); i++)
        seen.store(i, answers[i]);
}

[TorchEntryPoint] TorchTensor<float3> filled(TorchTensor<int> cleared)
{
    cleared.fillZero();
    var made = TorchTensor<float3>.alloc(cleared.size(0), 2);
    made.fillValue(float3(1, 2, 3));
    return made;
}
"""


def combiners(type):
    return ARITHMETIC | (BITWISE if type in INTEGERS else {})


def kernel(type):
    updates = [f"cells.Interlocked{name}(uint2(0, {at}), values[t], old);" for at, name in enumerate(combiners(type))]
    return f"""[AutoPyBindCUDA] [CUDAKernel]
    void of_{type}(TensorView<{type}> values, TensorView<{type}> cells, TensorView<{type}> olds)
    {{
        uint t = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x;
        {type} old;
        {" ".join(updates)}
        cells.InterlockedAdd(uint2(1, 0), 1, olds[0, t]);
        cells.InterlockedExchange(uint2(1, 1), values[t], olds[1, t]);
        cells.InterlockedCompareExchange(uint2(1, 2), 7, 100 + t, olds[2, t]);
    }}
    """


@pytest.fixture(scope="module")
def kernels(load_text):
    return load_text(METHODS + "".join(map(kernel, TYPES)))


def once(launch):
    launch.launchRaw(blockSize=(1, 1, 1), gridSize=(1, 1, 1))


@pytest.mark.parametrize("type", TYPES)
def test_atomics(kernels, type, device):
    values = [5 + 2 * (t % 3) for t in range(THREADS)] if type == "uint8_t" else [t % 13 - 3 for t in range(THREADS)]
    like = {"dtype": TYPES[type], "device": device}
    cells, olds = torch.full((2, 6), 7, **like), torch.zeros(3, THREADS, **like)
    launch = getattr(kernels, f"of_{type}")(values=torch.tensor(values, **like), cells=cells, olds=olds)
    launch.launchRaw(blockSize=(THREADS // 4, 1, 1), gridSize=(4, 1, 1))
    (combined, (_, last, winner, *_)), (tickets, exchanged, compared) = cells.tolist(), olds.tolist()
    assert combined[: len(combiners(type))] == [reduce(each, values, 7) for each in combiners(type).values()]
    assert sorted(tickets) == list(range(7, 7 + THREADS))
    assert sorted([*exchanged, last]) == sorted([7, *values])
    assert compared == [7 if 100 + t == winner else winner for t in range(THREADS)]
    assert 7 in compared


def test_atomics_on_vectors(kernels, device):
    sums = torch.zeros(2, 2, device=device)
    kernels.vectors(sums=sums).launchRaw(blockSize=(5, 1, 1), gridSize=(2, 1, 1))
    assert sums.tolist() == [[10, 20], [-30, -40]]


def test_a_gradient_can_be_reached_by_hand(kernels, device):
    x, gradient, seen = (torch.tensor(each, device=device) for each in ([1.0, 2, 3], [10.0, 20, 30], [0.0, 0]))
    once(kernels.gradient(x=(x, gradient), seen=seen))
    assert (gradient.tolist(), seen.tolist()) == ([12, 0, 4], [20, 30])


def test_shape_and_elements_of_a_transpose(kernels, device):
    x, seen = torch.arange(6.0, device=device).reshape(3, 2).T, torch.zeros(6, device=device)
    once(kernels.shape(x=x, seen=seen))
    assert seen.tolist() == [2, 3, 4, 5, 2, 1]


def test_filling_follows_strides(kernels, device):
    whole = torch.ones(3, 4, dtype=torch.int32, device=device)
    assert kernels.filled(whole[:, 1::2]).tolist() == [[[1, 2, 3]] * 2] * 3
    assert whole.tolist() == [[1, 0, 1, 0]] * 3


def test_an_unmarked_matrix_lies_in_rows_if_the_build_says_so(load_text, device):
    source = """[AutoPyBindCUDA] [CUDAKernel] void corners(TensorView<float> x, TensorView<float> y)
    {
        y[0] = (*(float2x2*)x.data_ptr())[0][1];
        y[1] = (*(column_major float2x2*)x.data_ptr())[0][1];
    }"""
    x, y = torch.arange(1.0, 5, device=device), torch.zeros(2, device=device)
    load_text(source, matrix_layout="row-major").corners(x=x, y=y).launchRaw((1, 1, 1), (1, 1, 1))
    assert y.tolist() == [2, 3]
