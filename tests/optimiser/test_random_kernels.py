"""Random kernels give the same bits in every variant, on every target, as the CPU's plain code does."""

import itertools
import os

import pytest
import torch
from optimiser.random_kernels import Kernel, Launch

BATCH = 16
ALL = "x table y w z near few traces"
DENSE = [Launch(400, 9), Launch(391, 9, n=5, length=11)]
LAUNCHES = [
    *DENSE,
    Launch(6, 3, block=18),
    Launch(3, 2, n=5, shifted=ALL),
    Launch(130, 3, strided=ALL, block=78),
    Launch(130, 3, n=5, strided="y z", block=192),
    Launch(398, 5, n=0, length=3),
    Launch(400, 5, covered=0.45),
    Launch(400, 3, n=5, shifted="x w"),
    Launch(400, 3, length=13, shifted="y z near table"),
    Launch(398, 3, padded=ALL),
]
ALONG_ROWS = ("kept", "streaming")  # variants that test_cuda_rows.py has the launches for
CROWD = 3 << 18  # no variant waits for more threads


def batches(usual):
    """For a longer search, set KBUILD_RANDOM_KERNELS to a number of batches, or to a range such as 10:50."""
    return range(*map(int, os.environ.get("KBUILD_RANDOM_KERNELS", str(usual)).split(":")))


def compare(kernel, target, fast, plain, launch, fewest_threads=0):
    try:
        found = kernel.run(fast, target.device, launch, fewest_threads)
    except RuntimeError as problem:
        pytest.fail(f"{problem}\n{launch}\n{kernel.text}")
    assert all(map(torch.equal, found, kernel.run(plain, "cpu", launch, fewest_threads))), f"{launch}\n{kernel.text}"


def build(batch, target, cpu):
    kernels = [Kernel(seed) for seed in range(batch * BATCH, (batch + 1) * BATCH)]
    source = "".join(kernel.text for kernel in kernels), "".join(kernel.entry_point for kernel in kernels)
    # The oldest architecture has no vector atomics, prefetches or bfloat16 instructions.
    return (
        kernels,
        target.build(*source, architecture=["9.0", "9.0", "7.5"][batch % 3]),
        cpu.build(*source, optimise=False),
    )


@pytest.mark.parametrize("batch", batches(usual=1))
def test_random_kernels_in_vectors(batch, cpu):
    kernels, fast, plain = build(batch, cpu, cpu)
    for kernel, launch in itertools.product(kernels, LAUNCHES):
        compare(kernel, cpu, fast, plain, launch)


@pytest.mark.cuda
@pytest.mark.parametrize("batch", batches(usual=2))
def test_random_kernels_on_a_gpu(batch, cuda, cpu):
    kernels, fast, plain = build(batch, cuda, cpu)
    for kernel, launch in itertools.product(kernels, [*LAUNCHES, Launch(1028, 520)]):
        compare(kernel, cuda, fast, plain, launch)
        compare(kernel, cuda, fast, plain, launch, CROWD)


@pytest.mark.parametrize("batch", batches(usual=1))
def test_random_kernels_on_the_emulator(batch, emulator, cpu):
    kernels, fast, plain = build(batch, emulator, cpu)
    variants = {each for each in emulator.possible_launches(fast) if each.variant not in ("plain", *ALONG_ROWS)}
    with emulator.watching(seed=batch) as ran:
        for kernel, launch in itertools.product(kernels, LAUNCHES):
            compare(kernel, emulator, fast, plain, launch)
    waiting = {each.kernel.partition("_")[0] for each in variants - set(ran) if each.variant in ("tiled", "wide")}
    with emulator.watching(seed=batch) as ran_in_crowds:
        for kernel, launch in itertools.product((each for each in kernels if each.name in waiting), DENSE):
            compare(kernel, emulator, fast, plain, launch, CROWD)
    # A few are left with no launch that an earlier variant does not take.
    assert len(unused := variants - {*ran, *ran_in_crowds}) <= len(variants) / 8, sorted(unused)
