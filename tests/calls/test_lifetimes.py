"""Calls leave nothing behind, and are safe from many threads, in a forked child and while Python shuts down."""

import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from leaks import assert_no_leak, failing
from project.scratch import environment

from kbuild.runtime import glue

ONE = (1, 1, 1)


def test_calls_leak_nothing(ops, run, device):
    x, y, wrong, number = *torch.ones(2, 2, device=device), torch.ones(2, 2, device=device), 1234.5
    layers = [(x, number), {"weights": x, "bias": number}]
    model, again = (1, layers, [0, 0, number], ((0, 0), (0, 0)), 0), ops.add(a=x, b=x, c=y)
    computed = torch.ones(2, device=device, requires_grad=True) * 2
    calls = {
        "a raw launch": lambda: run(ops.add, a=x, b=x, c=y),
        "a launch again": lambda: again.launchTotal(ONE, totalSize=ONE),
        "a kernel with a loop": lambda: run(ops.total, x=wrong, y=y),
        "a struct": lambda: run(ops.evaluate, model=model, y=y),
        "a pair": lambda: run(ops.square, x=(x, x), y=y),
        "a tensor with a history": lambda: run(ops.add, a=x, b=x, c=computed),
        "a host function": lambda: ops.scaled.__call__(x, by=number),
        "a struct of results": lambda: ops.answer([x, 2]),
        "a wrong rank": failing(run, ops.add, a=x, b=wrong, c=y),
        "a wrong dtype": failing(run, ops.copy_int8, x=x, y=y, last=0),
        "a number for a tensor": failing(run, ops.add, a=x, b=number, c=y),
        "a wrong struct": failing(run, ops.evaluate, model=(1, layers, [number], (), 0), y=y),
        "a missing argument": failing(ops.add, a=x),
        "a block too large": failing(again.launchRaw, (2000, 1, 1), ONE),
        "a failure after allocating": failing(ops.scaled, wrong, number),
    }
    assert_no_leak(calls, x, y, wrong, number, layers, model, computed, ops.add, type(again))


def test_a_kernel_can_be_referred_to_weakly(ops):
    assert weakref.ref(ops.add)() is ops.add


@pytest.fixture
def eager_switching():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(usual)


def test_many_new_threads_make_the_first_calls(ops, device, tmp_path, eager_switching):
    library, count = shutil.copy(ops.__file__, tmp_path), 8
    counter, together = torch.zeros(1, dtype=torch.int32, device=device), threading.Barrier(count)

    def open_copy(_):
        together.wait(60)
        return glue.open_module("copy", library)

    def work(seed):
        x = torch.full((20000,), float(seed), device=device)
        together.wait(60)
        for _ in range(10):
            shared.launchRaw((256, 1, 1), (80, 1, 1))
            assert torch.equal(modules[seed].scaled(x, 2), 2 * x)
            with pytest.raises(RuntimeError, match=rf"shape \(2, {seed + 2}\)"):
                modules[seed].scaled(x.new_ones(2, seed + 2), 2)

    with ThreadPoolExecutor(count) as pool:
        modules = list(pool.map(open_copy, range(count)))
        assert len({module.count for module in modules}) == 1
        shared = modules[0].count(counter=counter)
        list(pool.map(work, range(count)))
    assert counter.item() == count * 10 * 256 * 80


def test_a_thread_that_has_never_used_the_device(ops, device):
    counter = torch.zeros(1, dtype=torch.int32, device=device)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ops.count(counter=counter).launchRaw, ONE, ONE).result()
    assert counter.item() == 1


def test_forked_children_and_an_exit_during_calls(ops, tmp_path):
    script = """if True:
        import atexit, os, signal, sys, threading, torch
        from kbuild.runtime.glue import open_module
        torch.set_num_threads(2)
        ops, x = open_module("ops", sys.argv[1]), torch.ones(100_000)
        ops.scaled(x, 2)  # which starts the pool
        def forked(work, *arguments):
            if not os.fork():
                signal.alarm(30)
                os._exit(int(work(*arguments)))
            return os.waitstatus_to_exitcode(os.wait()[1])
        def child(ops, threads, depth=0):
            torch.set_num_threads(threads)
            y = torch.empty(600, 3)
            ops.copy2(x=x[:1800].view(600, 3), y=y).launchRaw((32, 1, 1), (19, 1, 1))
            assert y.sum() == 1800 and ops.answer((x, 100_000))[2][-1] == 0
            return forked(child, ops, 2) if depth else ops.scaled(x, 7)[-1]
        opening_late = lambda: child(open_module("new", sys.argv[2]), 2)
        print(forked(child, ops, 1), forked(child, ops, 2, 1), forked(opening_late))
        launch = ops.total(x=x.view(-1, 1), y=torch.zeros(1))
        def forever():
            while True:
                launch.launchRaw((1, 1, 1), (1, 1, 1))
        threading.Thread(target=forever, daemon=True).start()
        atexit.register(lambda: print(ops.scaled(x, 3)[0].item()))
    """
    command = [sys.executable, "-c", script, ops.__file__, shutil.copy(ops.__file__, tmp_path)]
    done = subprocess.run(command, env=environment(), capture_output=True, timeout=200)
    assert (done.returncode, done.stdout) == (0, b"7 7 7\n3.0\n"), done.stderr
