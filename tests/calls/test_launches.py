"""Launch objects, limits, threads, streams and graphs."""

import contextlib
import ctypes
import faulthandler
import gc
import subprocess
import sys
import threading
import weakref

import pytest
import torch
from project.scratch import environment

ONE = (1, 1, 1)


@pytest.fixture
def counter(device):
    return torch.zeros(1, dtype=torch.int32, device=device)


@pytest.mark.parametrize(("block", "grid"), [((4, 3, 2), (2, 3, 5)), ((1024, 1, 1), (37, 1, 3)), (ONE, (70000, 1, 1))])
def test_every_thread_runs_once(ops, counter, block, grid):
    ops.count(counter=counter).launchRaw(block, grid)
    assert counter.item() == torch.Size(block + grid).numel()


def test_launch_total_rounds_up(ops, counter):
    ops.count(counter=counter).launchTotal(blockSize=(4, 2, 1), totalSize=(9, 2, 1))
    assert counter.item() == 24


@pytest.mark.parametrize("grid", [(0, 1, 1), (5, 0, 1), (1, 1, 0)])
def test_a_grid_of_no_blocks_is_a_no_op(ops, counter, grid):
    ops.count(counter=counter).launchRaw(ONE, grid)
    assert (counter.item(), counter._version) == (0, 0)


@pytest.mark.parametrize(
    ("block", "grid", "message"),
    [
        ((2048, 1, 1), ONE, "2048 threads, and the limit is 1024"),
        ((64, 32, 1), ONE, "2048 threads, and the limit is 1024"),
        ((2**32 + 1, 1, 1), ONE, "the limit is 1024"),
        ((1, 1, 65), ONE, "64"),
        ((0, 1, 1), ONE, "empty block"),
        (ONE, (1, 65536, 1), "65535"),
        (ONE, (2**31, 1, 1), "2147483647"),
    ],
)
def test_limits_are_named(ops, counter, block, grid, message):
    with pytest.raises(RuntimeError, match=f"count cannot be launched: .*{message}"):
        ops.count(counter=counter).launchRaw(block, grid)
    assert counter.item() == 0


@pytest.mark.parametrize("size", [(1, 1), 4, (1.0, 1, 1), (-1, 1, 1), (2**70, 1, 1)])
def test_sizes_are_three_integers(ops, size):
    with pytest.raises(ValueError, match="gridSize must be a tuple of 3 integers"):
        ops.nothing().launchRaw(blockSize=ONE, gridSize=size)


def test_a_launch_sees_its_tensors_as_they_are_each_time(ops, device):
    a, c = torch.ones(2, device=device), torch.zeros(2, device=device)
    launch = ops.add(a=a, b=a, c=c)
    launch.launchRaw((64, 1, 1), ONE)
    assert c.tolist() == [2, 2]
    a.set_(torch.full((50,), 3.0, device=device))
    c.resize_(50)
    launch.launchRaw((64, 1, 1), ONE)
    assert c.tolist() == [6] * 50


def test_a_launch_keeps_its_tensors_alive_and_no_longer(ops):
    a = torch.ones(1)
    launch, reference = ops.add(a=a, b=a, c=a), weakref.ref(a)
    a.launch = launch  # a cycle
    del a
    gc.collect()
    launch.launchRaw(ONE, ONE)
    assert reference().item() == 2
    del launch
    gc.collect()
    assert reference() is None


def test_a_forgotten_launch_warns(ops):
    with pytest.warns(RuntimeWarning, match="nothing .* never launched"):
        ops.nothing()


def test_a_kernel_that_needs_cuda_says_so_on_the_cpu(ops, run):
    with pytest.raises(RuntimeError, match=r"on_cuda_only cannot run on cpu: .*kernels.slang:\d+"):
        run(ops.on_cuda_only, y=torch.zeros(1))


@pytest.mark.cuda
def test_launches_follow_the_current_stream(ops, run):
    a, c, side = torch.zeros(4, device="cuda"), torch.zeros(4, device="cuda"), torch.cuda.Stream()
    run(ops.add, a=a, b=a, c=c)  # loading a kernel would synchronise
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)
        a.fill_(1)
        run(ops.add, a=a, b=a, c=c)
    torch.cuda.synchronize()
    assert c.tolist() == [2] * 4


@pytest.mark.cuda
def test_graph_capture_and_replay(ops, run):
    a, c, graph = torch.zeros(4, device="cuda"), torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run(ops.add, a=a, b=a, c=c)
        result = ops.scaled(c, 10)
    a.fill_(3)
    graph.replay()
    assert result.tolist() == [60] * 4


@pytest.mark.cuda
@pytest.mark.parametrize("how", ["context", "stream"])
def test_launches_follow_a_green_context(ops, run, how):
    contexts = pytest.importorskip("torch.cuda.green_contexts")
    a, c = torch.zeros(2, 4, device="cuda")
    run(ops.add, a=a, b=a, c=c)
    green = contexts.GreenContext.create(num_sms=16, device_id=0)
    with contextlib.ExitStack() as stack:
        if how == "context":
            green.set_context()
            stack.callback(green.pop_context)
        else:
            stack.enter_context(torch.cuda.stream(green.Stream()))
        for value in (1, 2):  # the first may wait while the driver loads kernels
            torch.cuda._sleep(100_000_000)
            a.fill_(value)
            run(ops.add, a=a, b=a, c=c)
            assert c.tolist() == [2 * value] * 4


@pytest.mark.cuda
def test_launches_follow_a_context_that_is_not_the_primary_one(ops):
    script = """if True:
        import ctypes, sys, torch
        from kbuild.runtime.glue import open_module
        ops, driver, context = open_module("ops", sys.argv[1]), ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        torch.cuda.init()
        assert not driver.cuCtxCreate_v2(ctypes.byref(context), 0, 0)
        a = torch.zeros(2, device="cuda")
        for value in (1, 2):
            torch.cuda._sleep(100_000_000)
            print(ops.scaled(a.fill_(value), 3).tolist())
    """
    done = subprocess.run([sys.executable, "-c", script, ops.__file__], env=environment(), capture_output=True)
    assert done.stdout == b"[3.0, 3.0]\n[6.0, 6.0]\n", done.stderr


@pytest.mark.cuda
def test_other_threads_run_while_the_drivers_queue_is_full(ops):
    counter, driver = torch.zeros(1, dtype=torch.int32, device="cuda"), ctypes.CDLL("libcuda.so.1")
    launch, gate = ops.count(counter=counter), torch.zeros(1, dtype=torch.int32, device="cpu").pin_memory()
    launch.launchRaw(ONE, ONE)
    # The stream waits for a word that only another Python thread sets.
    assert not driver.cuStreamWaitValue32_v2(None, ctypes.c_void_p(gate.data_ptr()), 1, 0)
    threading.Timer(0.5, gate.fill_, [1]).start()
    faulthandler.dump_traceback_later(30, exit=True, file=sys.__stderr__)  # or holding the GIL would hang the tests
    for _ in range(20_000):
        launch.launchRaw(ONE, ONE)
    faulthandler.cancel_dump_traceback_later()
    assert counter.item() == 20_001


ONE_KERNEL = "[CUDAKernel] [AutoPyBindCUDA] void put(TensorView<float> y) { y[0] = 5; }"


@pytest.mark.cuda
def test_the_first_launch_may_be_captured(load_text, run):
    module, y, graph = load_text(ONE_KERNEL + "// new"), torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run(module.put, y=y)
    assert y.item() == 0
    graph.replay()
    assert y.item() == 5


@pytest.mark.cuda
def test_a_gpu_that_was_not_built_for(load_text, run):
    major, minor = torch.cuda.get_device_capability()
    other = "7.5" if major != 7 else "8.0"
    module = load_text(ONE_KERNEL, cuda_archs=[other])
    with pytest.raises(RuntimeError, match=f"built for CUDA architectures {other}, .* architecture {major}.{minor}"):
        run(module.put, y=torch.zeros(1, device="cuda"))


@pytest.mark.cuda
@pytest.mark.parametrize(("built", "used"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_back_end_that_was_not_built(load_text, run, built, used):
    with pytest.raises(RuntimeError, match=f"put cannot run on {used}.* without the {used} back end"):
        run(load_text(ONE_KERNEL, backends=[built]).put, y=torch.zeros(1, device=used))


@pytest.mark.cuda
def test_a_launch_uses_its_tensors_gpu(ops, run):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    a = torch.ones(1, device="cuda:1")
    run(ops.add, a=a, b=a, c=a)
    assert (a.item(), ops.scaled(a, 1).device.index, torch.cuda.current_device()) == (2, 1, 0)
