"""`CoopMat` gives torch's results and derivatives, on the CPU, the emulated GPU and a real one."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from tiles.test_vectors import assert_near, compare, variants

BENCHMARKS = Path(__file__).parents[2] / "benchmarks" / "tiles"
MATMUL = """
outputs = { result = ["a.shape[0]", "b.shape[1]"] }
grid = ["ceildiv(b.shape[1], 128)", "ceildiv(a.shape[0], 64)"]
block = [32, 2]
"""
ATTENTION = """
outputs = { result = "q.shape" }
grid = ["q.shape[1]", "q.shape[0]", "ceildiv(q.shape[2], 64)"]
block = [32, 2]
"""


def built(target, name, table, **options):
    source = (BENCHMARKS / f"{name}.slang").read_text()
    return getattr(target.build(source, f"[modules.ops.entry-points.{name}]{table}", **options), name)


def test_a_product_with_ragged_edges_and_any_strides(target):
    matmul = built(target, "matmul", MATMUL)
    torch.manual_seed(0)
    with target.watching(seed=1) as ran:
        for rows, depth, columns, transposes in [(64, 136, 128, False), (37, 67, 131, False), (5, 16, 9, True)]:
            a, b = torch.randn(rows, depth).bfloat16(), torch.randn(depth, columns).bfloat16()
            b = b.T.contiguous().T if transposes else b
            assert_near([matmul(a.to(target.device), b.to(target.device))], [a.double() @ b.double()], 3e-3)
    assert ran is None or variants(ran) == {"pipelined"}


def test_causal_attention(target):
    torch.manual_seed(0)
    packed = torch.randn(1, 2, 100, 3, 64).bfloat16()
    with target.watching(seed=1) as ran:
        found = built(target, "attention", ATTENTION)(*packed.to(target.device).unbind(3))
    assert_near([found], [F.scaled_dot_product_attention(*packed.double().unbind(3), is_causal=True)], 5e-3)
    assert ran is None or variants(ran) == {"pipelined"}


def test_bfloat16_on_the_oldest_gpu(emulator):
    a, b = torch.randn(20, 70).bfloat16(), torch.randn(70, 24).bfloat16()
    assert_near([built(emulator, "matmul", MATMUL, architecture="7.5")(a, b)], [a.double() @ b.double()], 3e-3)


SOURCE = """
using namespace linalg;
typealias A<T, let M : int, let N : int> = CoopMat<T, MemoryScope.Subgroup, M, N, CoopMatMatrixUse.MatrixA>;
typealias B<T, let M : int, let N : int> = CoopMat<T, MemoryScope.Subgroup, M, N, CoopMatMatrixUse.MatrixB>;
typealias C<T, let M : int, let N : int> = CoopMat<T, MemoryScope.Subgroup, M, N, CoopMatMatrixUse.MatrixAccumulator>;

[Differentiable] float add(float a, float b) { return a + b; }
[Differentiable] float placed(uint row, uint column, float value) { return value * (1 + row) + column; }

groupshared half staged[16 * 40];

[CUDAKernel] [Differentiable]
void mixed(DiffTensorView<half> a, DiffTensorView<half> b, DiffTensorView y)
{
    A<half, 16, 32>.Load(a, 0, -2).Store(staged, 8, 40);
    GroupMemoryBarrierWithGroupSync();
    let left = A<half, 16, 32>.Load<CoopMatMatrixLayout.RowMajor>(staged, 8, 40);
    let right = A<half, 16, 32>.Load<CoopMatMatrixLayout.ColumnMajor>(b, 1, 0, 0).Transpose();
    var c = coopMatMulAdd<float, false>(left, right, C<float, 16, 16>(1));
    c = tanh(c / 8) - c.ReduceColumn<16>(add) / 16 + c.ReduceRow<8>(max).BroadcastRow<16>();
    let again = c.convertUse<CoopMatMatrixUse.MatrixB>().MapElement(placed);
    (again + B<float, 16, 16>(c.BroadcastColumn<16>())).Store<CoopMatMatrixLayout.ColumnMajor>(y, 0, 0);
}

[CUDAKernel]
void integers(TensorView<int8_t> a, TensorView<uint8_t> b, int start, uint lanes, TensorView<int> y)
{
    if (cudaThreadIdx().x >= lanes) return;
    let left = A<int8_t, 16, 32>.Load(a, 0, 0);
    coopMatMulAdd<int, true>(left, B<uint8_t, 32, 16>.Load(b, 0, 0), C<int, 16, 16>(start)).Store(y, 0, 0);
}
"""
TABLES = """
mixed = { outputs = { y = [13, 16] }, grid = 1, block = 32 }
integers = { outputs = { y = [16, 16] }, grid = 1, block = 32 }
"""


def mixed(a, b):
    c = F.pad(a, (2, 0)) @ b[1] + 1
    c = torch.tanh(c / 8) - c.mean(0) + c.amax(1, keepdim=True)
    return (c * torch.arange(1, 17)[:, None] + torch.arange(16) + c[:1]).T[:13]


def test_layouts_uses_reductions_and_their_derivatives(target):
    torch.manual_seed(0)
    inputs = [torch.randn(16, 30).half(), torch.randn(2, 32, 16).half()]
    compare(target.build(SOURCE, TABLES).mixed, mixed, inputs, target.device, 2e-3)


def integer_inputs(device):
    torch.manual_seed(0)
    return torch.randint(-128, 128, (16, 32), dtype=torch.int8).to(device), torch.randint(
        256, (32, 16), dtype=torch.uint8
    ).to(device)


def test_integers_are_exact_and_saturate(target):
    a, b = integer_inputs(target.device)
    for start in (5, 2**31 - 1000):
        expected = (a.cpu().long() @ b.cpu().long() + start).clamp(max=2**31 - 1)
        assert torch.equal(target.build(SOURCE, TABLES).integers(a, b, start, 32).cpu().long(), expected)


def test_a_matrix_needs_its_whole_warp(cpu):
    with pytest.raises(IndexError, match=r"kernels.slang:29:.*a `CoopMat` needs all 32 lanes of its warp, but has 20"):
        cpu.build(SOURCE, TABLES).integers(*integer_inputs("cpu"), 0, 20)
