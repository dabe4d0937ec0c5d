"""Random control flow around wave ops, against an interpreter of the IR."""

from functools import cache

import pytest
import torch
from backends.harness import DEVICES, Compiled, code_for, module_of, nvcc
from backends.interpreter import run_as_cuda, run_together
from backends.random_programs import random_kernel

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import loop_exits
from kbuild.compiler.ir.nodes import Module
from kbuild.compiler.ir.rewriter import reachable
from kbuild.compiler.ir.verifier import verify
from kbuild.compiler.passes.exits import remove_exits
from kbuild.compiler.passes.inline import Inliner
from kbuild.compiler.passes.lane_masks import add_lane_masks

SEEDS = range(16)
BLOCK = (13, 3, 1)  # a full warp and a partial one, neither in line with the rows


@cache
def kernel(seed, barriers=False):
    return module_of(random_kernel(seed, barriers)).functions[-1]


@cache
def expected(seed, barriers=False):
    return run_together(kernel(seed, barriers), BLOCK)


def inlined(seed, barriers=False):
    return Inliner(lambda callee, arguments: True).inline(kernel(seed, barriers))


def has_barriers(seed, device):
    return device == "cpu" and seed % 2 == 1


@pytest.fixture(scope="module", params=DEVICES)
def compiled(request, tmp_path_factory):
    kernels = [kernel(seed, has_barriers(seed, request.param)) for seed in SEEDS]
    return Compiled(Module(reachable(kernels)), request.param, tmp_path_factory.mktemp("random"), cpu_level="-O0")


@pytest.mark.parametrize("seed", SEEDS)
def test_compiled_code_matches_the_interpreter(compiled, seed):
    barriers = has_barriers(seed, compiled.device)
    (found,) = compiled.launch(kernel(seed, barriers).name, torch.zeros(39, dtype=torch.int32), block=BLOCK)
    assert [each % 2**32 for each in found.tolist()] == expected(seed, barriers)


@pytest.mark.parametrize("barriers", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_lane_masks_are_exact_and_never_deadlock(seed, barriers):
    masked = add_lane_masks(inlined(seed, barriers))
    verify(Module([masked]))
    assert run_as_cuda(masked, BLOCK) == expected(seed, barriers)


@pytest.mark.parametrize("seed", SEEDS)
def test_removing_exits_keeps_the_meaning(seed):
    plain = remove_exits(inlined(seed))
    verify(Module([plain]))
    assert [op for op in plain.body.walk() if op.kind is ops.RETURN] == plain.body.ops[-1:]
    for (body,) in (op.regions for op in plain.body.walk() if op.kind in (ops.FOR, ops.LOOP)):
        last_break = [op.regions[0].ops[-1] for op in body.ops if op.regions][-1:]
        assert set(loop_exits(body)) <= {*last_break, body.ops[-1]}
    assert run_together(plain, BLOCK) == expected(seed, False)


def test_cuda_text_compiles(tmp_path):
    module = Module(reachable(kernel(seed, seed % 2 == 1) for seed in SEEDS[:6]))
    assert nvcc(code_for("cuda", module).text, tmp_path)
