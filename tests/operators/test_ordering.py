"""Which launches of a kernel give the same result in any order of its threads."""

import pytest
from indices.interpreter import Tensor, evaluate
from project.scratch import CHECKOUT

from kbuild.compiler.files import Files
from kbuild.compiler.ir.types import UINT
from kbuild.compiler.optimise.ordering import find_hazards
from kbuild.compiler.options import Options
from kbuild.compiler.pipeline import kernels_of

KERNEL = """
groupshared float sums[4];
groupshared int counts[4];
[AutoPyBindCUDA] [CUDAKernel] void k(TensorView<float> f, TensorView<int> c, uint n) {{
    uint t = cudaThreadIdx().x, b = cudaBlockIdx().x, w = cudaBlockDim().x, i = b * w + t;
    float real; int whole;
    {}
}}
"""
# Each with whether 8 blocks of 64 threads are repeatable.
CASES = {
    "f[i] = 1;": True,
    "c.InterlockedAdd(0, 1, whole);": True,
    "f.InterlockedMax(0, f[1], real);": True,
    "InterlockedAdd(counts[t % 4], 1); c[i] = counts[0];": True,
    "f.InterlockedAdd(i, 1.0, real);": True,
    "f.InterlockedAdd(2 * i, 1.0, real); f.InterlockedAdd(2 * i + 1, real, real);": True,
    "f.InterlockedAdd(uint2(b, t), 1.0, real);": True,
    "f.InterlockedAdd(uint2(i / n, i % n), 1.0, real);": True,
    "f.InterlockedAdd(b * 64 + t, 1.0, real);": True,
    "if (t == 0) f.InterlockedAdd(b, 1.0, real);": True,
    "for (uint j = t; j < f.size(1); j += w) f.InterlockedAdd(uint2(b, j), 1.0, real);": True,
    "for (uint j = t; j < f.size(1); j += 64) f.InterlockedAdd(uint2(b, j), 1.0, real);": True,
    "for (uint j = i; j < f.size(0); j += w * cudaGridDim().x) f.InterlockedAdd(j, 1.0, real);": True,
    "f.InterlockedAdd(0, 1.0, real);": False,
    "f.InterlockedAdd(t, 1.0, real);": False,
    "f.InterlockedAdd(i / 2, 1.0, real);": False,
    "f.InterlockedAdd(c[i], 1.0, real);": False,
    "f.InterlockedAdd(i + c[i], 1.0, real);": False,
    "f.InterlockedAdd(i, 1.0, real); f.InterlockedAdd(i + 1, 1.0, real);": False,
    "f.InterlockedAdd(uint2(i / n, i % (n - 1)), 1.0, real);": False,
    "f.InterlockedAdd(b * 32 + t, 1.0, real);": False,
    "if (t == 0) f.InterlockedAdd(b, 1.0, real); if (t == 1) f.InterlockedAdd(b, 2.0, real);": False,
    "if (t == 0 || n == 0) f.InterlockedAdd(b, 1.0, real);": False,
    "for (uint j = t; j < f.size(1); j += 32) f.InterlockedAdd(uint2(b, j), 1.0, real);": False,
    "for (uint j = i; j < f.size(0); j += w) f.InterlockedAdd(j, 1.0, real);": False,
    "c.InterlockedAdd(0, 1, whole); f[whole] = i;": False,
    "c.InterlockedExchange(0, int(i), whole);": False,
    "c.InterlockedAdd(0, 1, whole); c.InterlockedMax(0, 9, whole);": False,
    "InterlockedAdd(sums[t % 4], f[i]); f[i] = sums[0];": False,
    "InterlockedAdd(f.data_ptr()[i % 2], 1.0);": False,
}


def is_repeatable(kernel, block=(64, 1, 1), grid=(8, 1, 1)):
    arguments = [7 if each.type is UINT else Tensor(each.name, (512, 100)) for each in kernel.parameters]
    return all(evaluate(hazard.is_safe, kernel, grid, block, arguments) for hazard in find_hazards(kernel))


@pytest.mark.parametrize("body", CASES)
def test_a_kernel_is_repeatable_unless_the_order_of_its_atomics_can_matter(tmp_path, body):
    (tmp_path / "k.slang").write_text(KERNEL.format(body))
    (kernel,) = kernels_of(tmp_path / "k.slang", Options(), Files(tmp_path))
    assert is_repeatable(kernel) == CASES[body]
    assert is_repeatable(kernel, (1, 1, 1), (1, 1, 1))


@pytest.mark.parametrize(("name", "expected"), [("gelu", True), ("harmonics", True), ("project", False)])
def test_derivatives(name, expected):
    kernels = kernels_of(CHECKOUT / f"benchmarks/workloads/{name}.slang", Options(), Files())
    (backward,) = [kernel for kernel in kernels if kernel.name.endswith(".bwd")]
    assert is_repeatable(backward) == expected
    assert not is_repeatable(backward, block=(64, 2, 1))
