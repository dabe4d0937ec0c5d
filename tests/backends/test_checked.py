"""Checked builds name the access that went wrong, and do no harm on the way."""

import re
import resource
from pathlib import Path

import pytest
import torch
from backends.harness import nvcc

import kbuild


@pytest.fixture(scope="module")
def module(kernels):
    return kbuild.load(kernels / "checked.slang", checked=True)


@pytest.fixture(scope="module")
def place(kernels):
    """A pattern for the line that ends in a given comment."""
    lines = (kernels / "checked.slang").read_text().splitlines()
    numbers = {line.rpartition("  // ")[2]: number for number, line in enumerate(lines, 1)}
    return lambda comment: rf"checked.slang:{numbers[comment]}:\d+"


def access(module, device, what, i, j=0):
    """Gives `y`, which lies in the middle of zeros that must stay so."""
    memory = torch.zeros(9, device=device)
    x, row = torch.arange(6.0, device=device).view(2, 3), torch.arange(10.0, 15.0, device=device)
    call = module.access(what=what, i=i, j=j, x=x, layer={"weights": row}, d=row, y=memory[3:6])
    try:
        call.launchRaw(blockSize=(4, 2, 1), gridSize=(3, 1, 1))
    finally:
        assert memory[:3].tolist() == memory[6:].tolist() == [0, 0, 0]
    return memory[3:6].tolist()


@pytest.mark.parametrize(
    ("what", "indices", "comment", "subject", "dimension", "size"),
    [
        (0, (2, 0), "fetch", "x", 0, 2),
        (0, (0, 3), "fetch", "x", 1, 3),
        (0, (1, -1), "fetch", "x", 1, 3),
        (1, (3,), "store", "y", 0, 3),
        (1, (-2,), "store", "y", 0, 3),
        (1, (2_000_000_000,), "store", "y", 0, 3),
        (2, (4,), "atomic", "y", 0, 3),
        (3, (5,), "field", "layer.weights", 0, 5),
        (4, (5,), "differentiable", "d", 0, 5),
        (5, (3,), "local", "history", 0, 3),
        (6, (-1,), "vector", "colour", 0, 3),
        (7, (4,), "constant", "kPrimes", 0, 4),
        (8, (1_000_000, 0), "groupshared", "tile", 0, 4),
        (8, (0, 16), "groupshared", "tile", 1, 16),
    ],
)
def test_out_of_bounds(module, place, device, what, indices, comment, subject, dimension, size):
    told = f"index {indices[dimension]} is out of bounds for dimension {dimension} of `{subject}`, whose size is {size}"
    pattern = f"{place(comment)}: {re.escape(told)}.*{re.escape('thread (2, 1, 0), block (1, 0, 0)')}"
    with pytest.raises(IndexError, match=pattern):
        access(module, device, what, *indices)
    assert access(module, device, 0, 1, 2) == [5, 0, 0]


def test_accesses_in_bounds_are_unchanged(module, device):
    assert [sum(access(module, device, what, 1, 2)) for what in range(9)] == [5, 9, 9, 11, 11, 3, 5, 3, 8]


def share(module, what, distance, device="cpu"):
    y = torch.zeros(64, device=device)
    module.share(what=what, distance=distance, y=y).launchRaw(blockSize=(64, 1, 1), gridSize=(1, 1, 1))
    return y.tolist()


@pytest.mark.parametrize(("what", "distance"), [(0, 0), (1, 31), (2, 32), (3, 0), (4, 33)])
def test_ordered_accesses_are_no_race(module, device, what, distance):
    assert share(module, what, distance, device) == [t ^ distance for t in range(64)]


@pytest.mark.parametrize(
    ("what", "distance", "subject", "comments", "threads"),
    [
        (0, 1, "tile", {"fill", "swap"}, {0, 1}),
        (1, 32, "tile", {"fill", "swap"}, {0, 32}),
        (3, 5, "tile", {"swap", "put"}, {1, 4}),
        (5, 0, "count", {"count", "peek"}, {0, 1}),
    ],
)
def test_races(module, place, what, distance, subject, comments, threads):
    with pytest.raises(RuntimeError, match=f"race on `{subject}`") as raised:
        share(module, what, distance)
    message = str(raised.value)
    assert all(re.search(place(comment), message) for comment in comments)
    assert set(map(int, re.findall(r"thread \((\d+), 0, 0\)", message))) == threads


def test_cuda_text_compiles_and_profilers_see_the_users_lines(emit, kernels, tmp_path):
    text = emit(kernels / "checked.slang", checked=True, line_info=True)
    assert set(re.findall(r'#line \d+ "(.*)"', text)) == {"checked.slang"}
    assert b"checked.slang" in nvcc(text, tmp_path, "-lineinfo", "--no-compress")


def test_a_build_that_turns_checks_off_has_neither_checks_nor_lines(emit, kernels):
    for target in ("cuda", "cpu"):
        assert not re.search(
            "_index\\(faults|check_|#line", emit(kernels / "checked.slang", target, bounds_checks=False)
        )


def test_running_out_of_memory_for_a_block_raises(load_text):
    source = """groupshared float big[4000000];
    [AutoPyBindCUDA][CUDAKernel] void k(TensorView<float> y) { big[cudaThreadIdx().x] = 1; y[0] = big[0]; }"""
    call = load_text(source, backends=["cpu"], checked=True).k(y=torch.zeros(1))
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (in_use + (500 << 20), limits[1]))  # watching for races takes 1.5 GB
    try:
        with pytest.raises(MemoryError, match="k: no memory"):
            call.launchRaw(blockSize=(1, 1, 1), gridSize=(1, 1, 1))
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
