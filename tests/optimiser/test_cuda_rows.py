"""Kernels that walk along rows give the same results in teams, and in merged blocks, as they do as written."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from emulator.targets import Emulator
from optimiser.random_rows import BLOCK_PRELUDE, random_block_kernel, random_kernel
from optimiser.test_random_kernels import batches
from philox import philox

BATCH = 6
ROWS = Path(__file__).parents[2] / "benchmarks" / "rows"


def after_launch(kernel, given, device, block, grid, in_place=False):
    tensors = {name: each.clone().to(device) for name, each in given.items()}
    tensors["y"] = tensors["x" if in_place else "y"]
    kernel(**tensors).launchRaw(blockSize=(block, 1, 1), gridSize=(grid, 1, 1))
    return [each.cpu() for each in tensors.values()]


def integers(**shapes):
    return {name: torch.randint(-50, 1000, shape, dtype=torch.int32) for name, shape in shapes.items()}


def variants(ran):
    return {each.variant for each in ran}


@pytest.mark.parametrize("batch", batches(usual=1))
def test_random_loops_in_teams(batch, gpu, cpu):
    seeds = range(batch * BATCH, (batch + 1) * BATCH)
    source = "".join(map(random_kernel, seeds))
    fast, plain = gpu.build(source), cpu.build(source, optimise=False)
    with gpu.watching(seed=batch) as ran:
        for seed in seeds:
            for rows, width, in_place in [(13, 8, 0), (45, 24, 0), (13, 61, 0), (7, 64, 1), (3, 600, 0), (2, 16400, 0)]:
                torch.manual_seed(width)
                given = integers(x=(rows, width), table=(width,), y=(rows, width), totals=(rows, 4), sums=(7,))
                found, expected = (
                    after_launch(getattr(module, f"k{seed}"), given, device, 8, 6, in_place)
                    for module, device in ((fast, gpu.device), (plain, "cpu"))
                )
                assert all(map(torch.equal, found, expected)), f"{width=}\n{random_kernel(seed)}"
    assert ran is None or batch or "kept_ragged" in variants(ran)


@pytest.mark.parametrize("batch", batches(usual=1))
def test_random_blocks_with_merged_threads(batch, gpu, cpu):
    seeds, rows = range(batch * BATCH, (batch + 1) * BATCH), 512  # no variant waits for more
    source = BLOCK_PRELUDE + "".join(map(random_block_kernel, seeds))
    fast, plain = gpu.build(source), cpu.build(source, optimise=False)
    with gpu.watching(seed=batch) as ran:
        for seed in seeds:
            for width in (40, 304) if isinstance(gpu, Emulator) and seed % BATCH else (304, 2052):
                torch.manual_seed(width)
                given = integers(x=(rows, width), table=(width,), y=(rows, width), totals=(rows, 128))
                given["columns"] = torch.zeros(width)
                found, expected = (
                    after_launch(getattr(module, f"b{seed}"), given, device, 128, rows)
                    for module, device in ((fast, gpu.device), (plain, "cpu"))
                )
                assert all(map(torch.equal, found, expected)), f"{width=}\n{random_block_kernel(seed)}"
    assert ran is None or batch or {"kept", "streaming"} <= variants(ran)


@pytest.fixture(scope="module")
def functions(gpu):
    source = "".join(path.read_text().replace("BFloat16", "float") for path in sorted(ROWS.glob("*.slang")))
    shaped = '{ outputs = { result = "x.shape" } }'
    return gpu.build(source, f"layer_norm = {shaped}\nsoftmax = {shaped}\ncross_entropy = {{}}")


def compare(function, reference, inputs, device):
    leaves = [each.to(device).requires_grad_(each.is_floating_point()) for each in (x.detach() for x in inputs)]
    exact = [each.double().requires_grad_() if each.is_floating_point() else each for each in inputs]
    found, expected = function(*leaves), reference(*exact)
    seed = torch.randn(found.shape)
    found.backward(seed.to(device))
    expected.backward(seed.double())
    pairs = [(found, expected), *((one.grad, other.grad) for one, other in zip(leaves, exact, strict=True))]
    for one, other in pairs:
        if other is not None:
            torch.testing.assert_close(one.cpu().double(), other, rtol=1e-4, atol=2e-5 * other.abs().max().item())


@pytest.mark.parametrize(
    ("rows", "width", "expected"),
    [
        (700, 12, {"kept"}),
        (5, 1032, {"kept"}),
        (2, 20000, {"streaming"}),
        (9, 1001, {"kept_ragged"}),
        (3, 17001, {"peeled", "ragged"}),
    ],
)
def test_functions_of_rows(rows, width, expected, functions, gpu):
    torch.manual_seed(width)
    x, weight, bias = 3 * torch.randn(rows, width), torch.randn(width), torch.randn(width)
    labels = torch.randint(width, (rows,))
    with gpu.watching(seed=width) as ran:
        compare(functions.layer_norm, lambda x, w, b: F.layer_norm(x, [width], w, b), [x, weight, bias], gpu.device)
        compare(functions.softmax, lambda x: x.softmax(1), [x], gpu.device)
        compare(
            functions.cross_entropy, lambda *both: F.cross_entropy(*both, reduction="none"), [x, labels], gpu.device
        )
    assert ran is None or variants(each for each in ran if each.kernel != "fold_replicas") == expected


def test_rows_that_start_anywhere(functions, gpu):
    wide = torch.randn(6, 90).to(gpu.device)
    for start, width in [(1, 8), (2, 9), (3, 64), (0, 87)]:
        x = wide[:, start : start + width]
        torch.testing.assert_close(functions.softmax(x), x.softmax(1))


def test_a_running_maximum_keeps_what_is_not_finite(functions, gpu):
    x = torch.randn(5, 9001)
    x[0, :8990], x[1, 5], x[2, 7], x[3], x[4] = -torch.inf, torch.inf, torch.nan, -torch.inf, 90 * torch.arange(9001)
    torch.testing.assert_close(functions.softmax(x.to(gpu.device)).cpu(), x.softmax(1), equal_nan=True)


@pytest.mark.cuda
@pytest.mark.parametrize(("rows", "width"), [(1, 3_000_000), (7, 400_001), (30, 131_072)])
def test_few_long_rows_span_blocks_in_a_repeatable_order(rows, width, cuda):
    source = (ROWS / "softmax.slang").read_text().replace("BFloat16", "float")
    softmax, x = cuda.build(source, 'softmax = { outputs = { result = "x.shape" } }').softmax, torch.randn(rows, width)
    compare(softmax, lambda x: x.softmax(1), [x], "cuda")
    assert all(softmax(x.cuda()).equal(softmax(x.cuda())) for _ in range(5))


def test_quotients_by_one_divisor_are_rounded_correctly(gpu):
    source = """
    void scaled(TensorView<float> x, float divisor, TensorView<float> y)
    {
        for (uint j = 0; j < x.size(0); j++) y[j] = x[j] / divisor;
    }"""
    scaled = gpu.build(source, 'scaled = { outputs = { y = "x.shape" } }').scaled
    rows = 200 if isinstance(gpu, Emulator) else 100_000
    generator = torch.Generator().manual_seed(0)
    for spread in (3, 30, 140):
        x, divisor = (
            torch.randn(shape, generator=generator) * 2.0 ** torch.randint(-spread, spread, shape, generator=generator)
            for shape in ((rows, 128), (rows,))
        )
        x[0, :4], x[1::2, 8:10] = torch.tensor([0.0, -0.0, torch.inf, torch.nan]), torch.tensor([0.0, -0.0])
        found, expected = scaled(x.to(gpu.device), divisor.to(gpu.device)).cpu(), x / divisor[:, None]
        assert torch.equal(found.nan_to_num(7).view(torch.int32), expected.nan_to_num(7).view(torch.int32))


SAMPLING = """
int64_t likeliest(TensorView<float> x)
{
    float best = -INFINITY, least = 0;
    int64_t place = -1;
    for (int64_t j = 0; j < x.size(0); j++) least = min(least, max(x[j], -1));
    for (int64_t j = 0; j < x.size(0); j++)
        if (x[j] - least > best) { best = x[j] - least; place = j; }
    return place;
}
uint draws(TensorView<int> y, Random rng)
{
    for (uint j = 0; j < y.size(0); j++) y[j] = rng.nextUint();
    return rng.nextUint();
}"""


@pytest.mark.parametrize("shape", [(9, 40), (5, 301), (3, 40_000)])
def test_an_argmax_and_a_row_of_draws_are_shared(shape, target):
    ops = target.build(SAMPLING, "likeliest = {}\ndraws = {}")
    torch.manual_seed(0)
    x, y = torch.randint(9, shape).float(), torch.zeros(shape, dtype=torch.int32, device=target.device)
    x[0], x[1, ::3] = -torch.inf, torch.nan
    expected = x.nan_to_num(-1).argmax(1).index_fill(0, torch.tensor(0), -1)
    torch.manual_seed(1)
    key = int(ops.draws.arguments(y)[1][0])
    torch.manual_seed(1)
    with target.watching(seed=1) as ran:
        assert ops.likeliest(x.to(target.device)).cpu().equal(expected)
        last = ops.draws(y)
    drawn = [*y[1, [0, 37]].view(torch.uint32).tolist(), last.tolist()[1]]
    assert drawn == [philox(key, [at, 0, 0, 0])[1] for at in (0, 37, shape[1])]
    assert ran is None or variants(ran) <= {"kept", "streaming", "kept_ragged", "peeled", "ragged"}


def test_lanes_that_add_to_one_row_of_shared_memory(gpu):
    source = """
    groupshared float totals[5][40];
    [AutoPyBindCUDA] [CUDAKernel] void add_rows(TensorView<float> y)
    {
        uint thread = cudaThreadIdx().x, row = 0;
        for (uint i = thread; i < 200; i += 64) totals[i / 40][i % 40] = 0;
        GroupMemoryBarrierWithGroupSync();
        while (row * row < thread % 17) row++;
        for (int j = 0; j < 40; j++) InterlockedAdd(totals[row][j], float(j));
        GroupMemoryBarrierWithGroupSync();
        for (uint i = thread; i < 200; i += 64) y[i / 40, i % 40] = totals[i / 40][i % 40];
    }"""
    y = torch.zeros(5, 40, device=gpu.device)
    gpu.build(source).add_rows(y=y).launchRaw((64, 1, 1), (1, 1, 1))
    counts = (torch.arange(64) % 17).sqrt().ceil().long().bincount()
    assert torch.equal(y.cpu(), counts[:, None] * torch.arange(40.0))
