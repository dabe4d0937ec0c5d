"""Operators leave nothing behind, are safe from many threads, and get no stale graph once rebuilt."""

import importlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from leaks import assert_no_leak, failing
from project.scratch import CPU_ONLY, OPS, Scratch
from torch.autograd import forward_ad


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_calls_leak_nothing(ops, x):
    leaf, seed, number, half = x.clone().requires_grad_(), torch.ones_like(x), 1234.5, x.half()
    model = ([(leaf, number), (x, number)], (1, 2), False)

    def with_tangent():
        with forward_ad.dual_level():
            ops.square(forward_ad.make_dual(x, seed), number)

    def with_no_derivative():
        with torch.autograd.set_multithreading_enabled(False):  # leaves out torch's hand-over between its threads
            ops.one_way(leaf).backward(seed)

    calls = {
        "an entry point": lambda: ops.square(x, number),
        "a later dtype": lambda: ops.product(half, half),
        "the dispatcher": lambda: ops.square.op(x, number),
        "a graph that is dropped": lambda: ops.several(leaf, x),
        "a saved output": lambda: ops.running_product(leaf),
        "a backward pass": lambda: ops.square(leaf, number).backward(seed),
        "a backward pass through a struct": lambda: ops.nested(x, model, ((1, 2), (3, 4)), number).backward(seed),
        "a backward pass through the dispatcher": lambda: ops.square.op(leaf, number).backward(seed),
        "a tangent": with_tangent,
        "an unmet requirement": failing(ops.square, leaf, -number),
        "a wrong dtype": failing(ops.square, half, number),
        "a gradient that would be lost": failing(ops.unmarked, leaf),
        "a backward pass that fails": failing(with_no_derivative),
    }
    assert_no_leak(calls, x, leaf, seed, number, half, model, ops.square)


@pytest.mark.filterwarnings("ignore:.*is taken")
def test_many_threads_make_the_first_calls(site, tmp_path, monkeypatch, device):
    package, count = f"operated_on_{device}", 8
    importlib.import_module("operated.scaled").variant(FACTOR=100)  # so that the copy does not take its names
    shutil.copytree(site / "operated", tmp_path / package)
    monkeypatch.syspath_prepend(tmp_path)
    together = threading.Barrier(count)

    def work(seed):
        together.wait(60)
        square = importlib.import_module(f"{package}.scaled").variant(FACTOR=100).square
        for function in [square, square.op] * 10:
            x = torch.full((9,), float(seed), device=device, requires_grad=True)
            function(x).sum().backward()
            assert x.grad.tolist() == [200 * seed] * 9
        return square

    with ThreadPoolExecutor(count) as pool:
        assert len(set(pool.map(work, range(count)))) == 1


@pytest.mark.filterwarnings("ignore:.*is taken")
def test_a_rebuilt_operator_changes_the_key_of_torch_compiles_caches(tmp_path):
    project, tags = Scratch(tmp_path / "project"), []
    for value in ("2 * x[0]", "x[0] * x[0]"):  # only the second's derivative needs `x`
        source = f"[CUDAKernel] [Differentiable] void f(DiffTensorView x, DiffTensorView y) {{ y[0] = {value}; }}"
        table = "[modules.ops.entry-points.f]\noutputs = { y = [1] }\nthreads = 1\n"
        project.write({"kbuild.toml": CPU_ONLY + OPS + table, "kernels/f.slang": source}).build(KBUILD_CPU_VECTORS="")
        with torch.compiler.config.patch(cache_key_tag="mine"):
            torch.compile(project.import_wheel().f, backend="eager", fullgraph=True)(torch.ones(1))
            tags.append(torch.compiler.config.cache_key_tag)
    assert tags[0] != tags[1]
    assert all(tag.startswith("mine+") and tag.count("+") == 1 for tag in tags)
