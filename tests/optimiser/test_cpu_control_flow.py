"""Random branches, loops and exits give the same results in lanes as one thread at a time."""

import os
import random

import pytest
import torch
from backends.harness import module_of
from backends.random_programs import random_kernel
from optimiser.cpu_harness import VECTORS, Forms, fenced, from_slang, needs_vectors

from kbuild.compiler.ir.nodes import Module
from kbuild.compiler.ir.rewriter import reachable

pytestmark = needs_vectors
# For a longer search, set KBUILD_RANDOM_KERNELS to a number of batches.
BATCHES, BATCH = range(int(os.environ.get("KBUILD_RANDOM_KERNELS", "1"))), 10


class Program:
    """Variables start uniform (u, w), rising with the thread (r) or varying (v), and may become anything."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.cooperates = seed % 3 == 0
        self.name = f"k{seed}"

    def value(self, counters):
        pick = self.random
        uniform = ["u", "w", "n", *counters, "table[u % 7]", "steady[w % 5]", str(pick.randrange(9))]
        anything = [*uniform, "r", "r", "i", "v", "table[v % 7]", "own[u % 5]", "own[r % 5]", "steady[i % 5]", "x[i]"]
        rising = pick.choice(["r", "i", "cudaThreadIdx().x", "int(cudaThreadIdx().x - 32)", "int(i - 50)", *counters])
        anything += [f"uint({rising} {by} {pick.choice(['16', '32', 'int(n + 34)', 'int(u)'])})" for by in "/%"]
        first, second = pick.choices(pick.choice([uniform, anything]), k=2)
        return pick.choice(["{}", "{} + {}", "{} - {}", "{} * 3 + {}", "{} * {}", "({} >> 1) ^ {}"]).format(
            first, second
        )

    def condition(self, counters):
        return f"({self.value(counters)}) % {self.random.choice([2, 3, 11])} {self.random.choice(['==', '!='])} 0"

    def block(self, depth, counters):
        return " ".join(self.statement(depth, counters) for _ in range(self.random.randint(1, 3)))

    def statement(self, depth, counters):
        pick, value, condition = self.random, self.value(counters), self.condition(counters)
        if depth and pick.random() < 0.55:
            k, bound = f"k{depth}", pick.choice(["n", f"({value}) % 4"])
            if pick.random() < 0.5:
                otherwise = f" else {{ {self.block(depth - 1, counters)} }}" * pick.randrange(2)
                return f"if ({condition}) {{ {self.block(depth - 1, counters)} }}{otherwise}"
            head = pick.choice([f"{k} = 0; {k} < {bound}; {k}++", f"{k} = i; {k} < i / 2 + 30; {k} += 9"])
            return f"for (uint {head}) {{ {self.block(depth - 1, [*counters, k])} }}"
        exits = [f"if ({condition}) {{ {pick.choice('uwrv')} += 1; {exit}; }}" for exit in ("break", "continue")]
        return pick.choice(
            [
                *(f"{name} += {pick.choice(['1', 'n', value])};" for name in "uwrv"),
                f"{pick.choice('uwrv')} = {value};",
                f"own[({self.value(counters)}) % 5] = {value};",
                f"steady[u % 5] = {pick.choice(['n', 'w', value])};",
                f"y[i, {pick.randrange(4)}] += {value};",
                f"InterlockedAdd(sums[({self.value(counters)}) % 7], {value});",
                f"if (({value}) % 13 == 1) return;",
                *exits * (3 * bool(counters)),
                *[f"v += WaveActiveSum({value});", f"v += WaveActiveCountBits({condition});"] * self.cooperates,
            ]
        )

    def text(self):
        exchange = "cells[cudaThreadIdx().x] = v; GroupMemoryBarrierWithGroupSync(); v ^= cells[(u + 3) % 24];"
        return f"""[AutoPyBindCUDA] [CUDAKernel]
void {self.name}(TensorView<uint> x, TensorView<uint> table, TensorView<uint> y, TensorView<uint> sums)
{{
    uint i = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x, n = table.size(0) - 4;
    if (i >= y.size(0)) return;
    uint u = 1, w = n, r = i, v = x[i], own[5] = {{ 1, 2, 3, 4, v }}, steady[5] = {{ 5, 6, 7, 8, n }};
    {exchange * self.cooperates}
    {self.block(3, [])} {self.block(2, [])}
    y[i, 0] += u; y[i, 1] += w + steady[n]; y[i, 2] += r; y[i, 3] += v + own[n];
}}
"""


@pytest.mark.parametrize("batch", BATCHES)
def test_random_slang(batch, tmp_path):
    programs = [Program(seed) for seed in range(batch * BATCH, (batch + 1) * BATCH)]
    path = tmp_path / "random.slang"
    path.write_text("groupshared uint cells[64];\n" + "".join(program.text() for program in programs))
    forms = Forms(from_slang(path), tmp_path)
    for program in programs:
        for count, width in ((64, 64), (141, 37)):
            torch.manual_seed(count)
            given = [torch.randint(99, shape, dtype=torch.int32) for shape in ([count], [7], [count, 4], [7])]
            results = {form: [fenced(each, at_end=True) for each in given] for form in ("scalar", *VECTORS)}
            for form, tensors in results.items():
                assert forms.launch(form, program.name, tensors, (width, 1, 1), (-(-count // width), 1, 1), workers=2)
                assert all(map(torch.equal, tensors, results["scalar"])), (form, program.text())


@pytest.mark.parametrize("batch", BATCHES)
def test_random_wave_ops_and_barriers(batch, tmp_path):
    kernels = [module_of(random_kernel(seed, seed % 2 == 1)).functions[-1] for seed in range(4 * batch, 4 * batch + 4)]
    forms = Forms(Module(reachable(kernels)), tmp_path)
    for kernel in kernels:
        for block in ((39, 1, 1), (16, 3, 1)):
            results = {form: torch.zeros(48, dtype=torch.int32) for form in ("scalar", *VECTORS)}
            for form, y in results.items():
                assert forms.launch(form, kernel.name, [y], block)
                assert torch.equal(y, results["scalar"]), (form, kernel.name, block)
