"""Kernels with random mistakes in their subscripts and guards, against an interpreter that sees every access."""

import math
import random
from collections import Counter

import pytest
import torch
from indices.interpreter import TooLong, evaluate, run
from indices.spellings import BATCHES, SPELLINGS, compiled, launches, mutated, source_of

from kbuild.compiler.bounds.proof import prove
from kbuild.compiler.ir import ops
from kbuild.compiler.optimise.canonical import canonical

BAND = 64
# The other analyses find nothing in these.
SPELLINGS = [*SPELLINGS, (1, "if (i / n < m) y[i] = 1;"), (1, "if (i / 2 < m / 2) y[i / 2 * 2 + i % 2] = 1;")]


def cases_from(pick, spellings):
    return [(rank, pick.choice(["uint", "int", "int64_t"]), mutated(pick, body)) for rank, body in spellings]


def shapes_of(launch, body):
    y, data, _ = launch[2]
    return {"y": (math.prod(y.shape),) if "data_ptr" in body else y.shape, "data": data.shape}


def is_in_range(access, shapes):
    return all(0 <= at < size for at, size in zip(access.element, shapes[access.tensor], strict=True))


def accesses_in(kernel, launch):
    try:
        return run(kernel, *launch)
    except TooLong:
        return None


@pytest.mark.parametrize("batch", BATCHES)
def test_a_subscript_that_is_proved_is_in_range(tmp_path, batch):
    pick, seen = random.Random(batch), Counter()
    cases = cases_from(pick, [each for each in SPELLINGS if "data_ptr" not in each[1]] * 3)
    for (rank, _, body), kernel in zip(cases, compiled(tmp_path, cases), strict=True):
        facts = canonical(kernel, keep_returns=True)
        proof = prove(facts, tolerant=False)
        for launch in launches(pick, rank, 10):
            accesses, shapes = accesses_in(facts.function, launch) or [], shapes_of(launch, body)
            holds = evaluate(proof.condition, facts.function, *launch)
            for access in accesses if holds else []:
                checked = {each.site.dimension for each in proof.unproved.get(access.op, ())}
                for dimension in set(range(len(access.element))) - checked:
                    assert 0 <= access.element[dimension] < shapes[access.tensor][dimension], (body, launch)
                    seen["proved"] += 1
            seen["refuted"] += not holds
    assert seen["proved"] > 500 and seen["refuted"] > 50


def between_bands(values, device):
    memory = torch.full((2 * BAND + values.numel(),), -7, dtype=torch.int32, device=device)
    return memory, memory[BAND:-BAND].view(values.shape).copy_(values)


@pytest.mark.parametrize("batch", BATCHES[: max(len(BATCHES) - 1, 1)])
def test_a_launch_fails_if_and_only_if_it_leaves_its_tensors(target, tmp_path, batch):
    pick, seen = random.Random(batch), Counter()
    cases = cases_from(pick, SPELLINGS)
    module = target.build(source_of(cases))
    for number, ((rank, _, body), kernel) in enumerate(zip(cases, compiled(tmp_path, cases), strict=True)):
        for launch in launches(pick, rank, 30):
            (grid, block, (y, _, p)), shapes = launch, shapes_of(launch, body)
            if (accesses := accesses_in(kernel, launch)) is None:
                continue
            stores = {(each.element, each.thread) for each in accesses if each.op.kind is ops.STORE}
            is_safe = all(is_in_range(each, shapes) for each in accesses)
            # The emulator refuses a race, and an assertion on a real GPU spoils the whole process.
            if len(dict(stores)) < len(stores) or (target.device == "cuda" and not is_safe):
                continue
            memory, y = between_bands(torch.zeros(y.shape), target.device)
            _, data = between_bands(torch.arange(9) % 3, target.device)
            call = getattr(module, f"k{number}")(y=y, data=data, p=p)
            if is_safe:
                call.launchRaw(block, grid)
                assert set(map(tuple, y.view(shapes["y"]).nonzero().tolist())) == set(dict(stores)), (body, launch)
            else:
                with pytest.raises((IndexError, RuntimeError), match=r"kernels\.slang:\d+.*index -?\d+ is out of"):
                    call.launchRaw(block, grid)
                    pytest.fail(f"{body} in {launch}")
            assert memory[:BAND].eq(-7).all() and memory[-BAND:].eq(-7).all(), (body, launch)
            seen[is_safe] += 1
    assert seen[True] > 100 and (seen[False] > 20 or target.device == "cuda")
