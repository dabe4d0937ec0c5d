"""Groupshared memory, barriers and waves."""

import operator

import pytest
import torch
from backends.harness import nvcc

import kbuild


@pytest.fixture(scope="module")
def module(kernels, target):
    return target.build((kernels / "cooperation.slang").read_text())


@pytest.fixture
def device(target):
    return target.device


def launch(call, block, grid=(1, 1, 1)):
    call.launchRaw(blockSize=block, gridSize=grid)


@pytest.mark.parametrize("block", [(256, 1, 1), (7, 5, 1), (3, 4, 5), (1, 1, 1)])
def test_barriers_in_loops_in_helpers(module, device, block):
    count = block[0] * block[1] * block[2]
    x = torch.randint(100, (60, count), generator=torch.Generator().manual_seed(0)).float().to(device)
    y = torch.zeros_like(x)
    launch(module.centre(x=x, y=y), block, (3, 4, 5))
    assert torch.equal(y, x * count - x.sum(1, keepdim=True))


def test_threads_that_returned_do_not_count_at_a_barrier(module, device):
    y = torch.arange(41.0, device=device)
    launch(module.reverse(y=y), (128, 1, 1))
    assert y.tolist() == list(range(40, -1, -1))


def test_threads_may_return_from_a_loop_of_barriers_and_waves(module, device):
    y = torch.full((70, 4), -1, dtype=torch.int32, device=device)
    launch(module.dropOut(y=y), (70, 1, 1))
    assert y.tolist() == [[56 - 14 * round if round < t % 5 else 0 for round in range(4)] for t in range(70)]


def test_lanes_that_skip_a_barrier_are_back_for_the_next_wave_operation(module, device):
    y = torch.zeros(64, 3, dtype=torch.int32, device=device)
    launch(module.skipBarriers(y=y), (64, 1, 1))
    assert y.tolist() == [[2432 if (t + round) % 4 else 32 for round in range(3)] for t in range(64)]


def test_a_barrier_that_only_some_threads_reach_does_not_hang_the_cpu(kernels, cpu):
    module = cpu.build((kernels / "cooperation.slang").read_text())
    y = torch.zeros(40, dtype=torch.int32)
    launch(module.divergentBarriers(y=y), (40, 1, 1))
    assert y.tolist() == [10, 11, 11, 12] * 10


def test_pointers_to_locals_outlive_a_barrier(module, device):
    y = torch.arange(50.0, device=device)
    launch(module.pointerAcrossBarriers(y=y), (50, 1, 1))
    assert y.tolist() == [2 * t + (t + 1) % 50 for t in range(50)]


def tree(combine, lanes):
    """Combines the lanes that are not None, in the order that both back ends promise."""
    if len(lanes) == 1:
        return lanes[0]
    low, high = tree(combine, lanes[: len(lanes) // 2]), tree(combine, lanes[len(lanes) // 2 :])
    return high if low is None else low if high is None else combine(low, high)


def prefix_sum(lanes, own):
    total = torch.zeros_like(lanes[own])
    for width in (1, 2, 4, 8, 16):
        start = own & -2 * width
        below = tree(operator.add, lanes[start : start + width]) if own & width else None
        total = total if below is None else below + total
    return total


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int8", "int32", "int64"])
def test_wave_results_are_fixed_to_the_bit(module, device, dtype):
    generator = torch.Generator().manual_seed(1)
    x = (torch.randn(110, generator=generator, dtype=torch.float64) * (40 if "int" in dtype else 1.3)).to(
        getattr(torch, dtype)
    )
    # A full warp, a dense one, a sparse one, and one that the block cuts short.
    present = torch.rand(110, generator=generator) < torch.tensor([1, 0.7, 0.15, 1]).repeat_interleave(32)[:110]
    y = torch.zeros(5, 110, dtype=x.dtype, device=device)
    launch(getattr(module, f"sums_{dtype}")(x=x.to(device), present=present.to(device), y=y), (11, 10, 1))
    wanted = torch.zeros(5, 110, dtype=x.dtype)
    for t in present.nonzero().flatten().tolist():
        lanes = [x[each] if each < 110 and present[each] else None for each in range(t & -32, (t & -32) + 32)]
        wanted[0, t] = tree(operator.add, [None if each is None else each * each for each in lanes])
        wanted[1, t] = prefix_sum(lanes, t % 32)
        wanted[2, t] = tree(torch.minimum, lanes)
        wanted[3, t] = tree(operator.mul, lanes)
        wanted[4, t] = tree(lambda first, _: first, lanes)
    assert torch.equal(y.cpu(), wanted)


def test_wave_masks_and_waves_in_divergent_loops(module, device):
    y = torch.zeros(6, 40, dtype=torch.int32, device=device)
    launch(module.masks(y=y), (40, 1, 1))
    for t, found in enumerate(y.T.tolist()):
        warp = range(32) if t < 32 else range(32, 40)
        alike = [each for each in warp if each % 3 == t % 3]
        lanes = 0
        for i in range(t % 4 if t % 8 >= 4 else 0):
            lanes = lanes * 100 + sum(each % 8 >= 4 and each % 4 > i for each in warp)
        assert found == [sum(alike), alike.index(t), len(warp), t ^ 1, lanes, len(warp)]


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_cuda_text_compiles(emit, kernels, tmp_path, arch):
    text = emit(kernels / "cooperation.slang")
    assert "__activemask" not in text
    assert nvcc(text, tmp_path, arch=arch)


BIG_SHARED = """
groupshared float tile[COUNT];
[AutoPyBindCUDA][CUDAKernel]
void stage(TensorView<float> y)
{
    tile[COUNT - 1 - cudaThreadIdx().x] = y[cudaThreadIdx().x];
    GroupMemoryBarrierWithGroupSync();
    y[cudaThreadIdx().x] = tile[COUNT - 2 + cudaThreadIdx().x];
}
"""


def test_groupshared_memory_is_static_up_to_48_kb_and_dynamic_up_to_227(emit, tmp_path):
    static, dynamic, largest = (emit(BIG_SHARED, defines=(("COUNT", str(count)),)) for count in (12288, 12289, 58112))
    assert "dynamic_shared" not in static
    assert "__shared__" not in dynamic
    assert nvcc(static, tmp_path)
    assert nvcc(largest, tmp_path)
    with pytest.raises(kbuild.UserError, match=r"source.slang:4:\d+: error: `stage` uses 232,452 bytes(.|\n)*`tile`"):
        emit(BIG_SHARED, defines=(("COUNT", "58113"),))


def test_groupshared_memory_is_not_on_the_cpus_stack(load_text):
    y = torch.tensor([1.0, 2.0])
    launch(load_text(BIG_SHARED, defines={"COUNT": 4 << 20}, backends=["cpu"]).stage(y=y), (2, 1, 1))
    assert y.tolist() == [2, 1]


def test_parameters_past_cudas_limit_are_rejected(emit):
    source = "[AutoPyBindCUDA][CUDAKernel]\nvoid wide(float weights[9000], TensorView<float> y) { y[0] = weights[1]; }"
    with pytest.raises(kbuild.UserError, match=r"source.slang:2:\d+: error: `wide`'s parameters take 36,112"):
        emit(source)


@pytest.mark.parametrize("target", ["cuda", "cpu"])
def test_locals_that_would_overflow_a_stack_are_rejected(emit, target):
    source = """[AutoPyBindCUDA][CUDAKernel]
    void deep(TensorView<int> y) { int big[200000]; big[y[0]] = 1; y[1] = big[y[2]]; }"""
    with pytest.raises(kbuild.UserError, match=r"source.slang:2:\d+: error: `deep` has 800,0\d\d bytes of local"):
        emit(source, target)


@pytest.mark.parametrize("target", ["cuda", "cpu"])
def test_many_exits_around_wave_ops_do_not_nest(emit, target):
    returns = "".join(f"if (x > {limit}) return x; x = WaveActiveSum(x);\n" for limit in range(300))
    source = f"""float grow(float x) {{ {returns} return x; }}
    [AutoPyBindCUDA][CUDAKernel] void k(TensorView<float> y) {{ y[0] = grow(y[0]); }}"""
    assert " " * 24 not in emit(source, target)


BLOCKS = """
[AutoPyBindCUDA] [CUDAKernel] void across(TensorView<int> x, TensorView<int> y, TensorView<float2> pairs)
{
    uint t = cudaThreadIdx().x + cudaBlockDim().x * cudaThreadIdx().y;
    int v = x[t];
    if (v % 5 == 0) return;
    y[t, 0] = BlockSum(v);
    y[t, 1] = BlockPrefixSum(v);
    if (v % 2 == 0) y[t, 2] = BlockMin(v); else y[t, 2] = BlockMax(v);
    pairs[t] = BlockSum(float2(v, 1));
}
"""


@pytest.mark.parametrize("block", [(1, 1, 1), (11, 3, 1), (993, 1, 1), (32, 32, 1)])
def test_block_operations_act_among_the_threads_that_reach_them(target, block):
    count = block[0] * block[1]
    x = ((torch.arange(count) * 37 + 1) % 1001 - 500).int()
    y, pairs = (
        torch.zeros(count, 3, dtype=torch.int32, device=target.device),
        torch.zeros(count, 2, device=target.device),
    )
    target.build(BLOCKS).across(x=x.to(target.device), y=y, pairs=pairs).launchRaw(blockSize=block, gridSize=(1, 1, 1))
    present = x % 5 != 0
    v = x[present]
    extremes = [v[v % 2 == 0].min() if each % 2 == 0 else v[v % 2 != 0].max() for each in v]
    assert y.cpu()[present].tolist() == [
        [v.sum(), before, extreme] for before, extreme in zip(v.cumsum(0) - v, extremes, strict=True)
    ]
    assert pairs.cpu()[present].tolist() == [[v.sum(), len(v)]] * len(v)


def test_a_function_of_the_same_name_wins_over_a_block_operation(load_text):
    source = """
        float BlockSum(float v) { return 7; }
        [AutoPyBindCUDA] [CUDAKernel] void run(TensorView<float2> y) { y[0] = float2(BlockSum(1.0), BlockSum(2)); }
    """
    y = torch.zeros(1, 2)
    load_text(source, optimise=False).run(y=y).launchRaw(blockSize=(1, 1, 1), gridSize=(1, 1, 1))
    assert y.tolist() == [[7, 7]]
