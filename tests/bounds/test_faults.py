"""What a user sees of a subscript that is out of range."""

import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from project.scratch import CPU_ONLY, OPS, Scratch, environment

import kbuild
from kbuild import slangtorch

FILE = Path(__file__).with_name("kernels.slang")
SOURCE = FILE.read_text()
ENTRY_POINTS = """
scale = { outputs = { y = "x.shape" }, threads = "x.shape[0]" }
gather = { outputs = { y = "labels.shape" }, threads = "labels.shape[0]" }
scatter = { outputs = { y = [7], counts = [7], last = [7] }, threads = "x.shape[0]" }
"""
ONE = (1, 1, 1)


def fault(comment, index, subject):
    line = next(number for number, text in enumerate(SOURCE.splitlines(), 1) if text.endswith(f"// {comment}"))
    return rf"kernels\.slang:{line}\b.*index {index} is out of bounds for .*`{subject}"


@pytest.fixture(scope="module")
def ops(target):
    return target.build(SOURCE, ENTRY_POINTS)


@pytest.fixture
def ones(target):
    return lambda *shape: torch.ones(shape, device=target.device)


@pytest.fixture
def from_data(target, cpu):
    """The exception for what only the kernel can find."""
    if target.device == "cuda":
        pytest.skip("an assertion spoils the process, so another test has one of its own")
    return IndexError if target is cpu else RuntimeError


def test_a_short_tensor_is_refused_before_the_launch(ops, ones):
    with pytest.raises(IndexError, match=fault("weight", r"4\d\d\d", "w") + "`, whose size is 10"):
        ops.scale(ones(5000), ones(10))
    assert ops.scale(ones(5000), ones(5001)).sum() == 5000


def test_an_absent_gradient_is_no_fault(ops, ones):
    x, w, y = ones(8), ones(8), ones(8)
    ops.kernels.scale.bwd(x=(x, gradient := 0 * x), w=w, y=(y, y + 1)).launchRaw((8, 1, 1), ONE)
    assert gradient.eq(2).all()


def test_a_missing_guard_is_refused_and_nothing_is_written(ops, ones):
    y = 0 * ones(100)
    with pytest.raises(IndexError, match=fault("unguarded", r"1\d\d", "y")):
        ops.unguarded(y=y).launchRaw((64, 1, 1), (2, 1, 1))
    assert not y.any()
    ops.unguarded(y=y).launchRaw((50, 1, 1), (2, 1, 1))
    assert y.all()


@pytest.mark.parametrize("direction", ["fwd", "bwd"])
def test_derivatives_are_refused_too(ops, ones, direction):
    x, w, y = ((ones(size), ones(size)) for size in (8, 7, 8))
    with pytest.raises(IndexError, match=fault("weight", 7, "w")):
        getattr(ops.kernels.scale, direction)(x=x, w=w, y=y).launchRaw((8, 1, 1), ONE)


@pytest.mark.parametrize("label", [-1, 50, 2**32 + 3, -(2**32)])
def test_a_label_is_judged_by_its_true_value(ops, ones, from_data, label):
    labels = torch.arange(1000) % 50
    assert ops.gather(ones(50), labels).sum() == 2000
    labels[777] = label
    with pytest.raises(from_data, match=fault("label", label, "table")):
        ops.gather(ones(50), labels)
    with pytest.raises(from_data, match=fault("label", label, "table")):
        call = ops.kernels.gather.bwd(table=(ones(50), ones(50)), labels=labels, y=(ones(1000), ones(1000)))
        call.launchRaw((250, 1, 1), (4, 1, 1))


def test_a_dynamic_call_needs_one_type(ops, ones, from_data):
    def launch(kinds):
        y = ones(1)
        ops.dynamic(kinds=torch.tensor(kinds).int(), y=y).launchRaw(ONE, ONE)
        return y.item()

    assert [launch([0, 0, 1]), launch([1, 1, 0])] == [4, 6]
    message = "`other` of `meet` holds another type than the `Ring` that this dynamic call needs"
    with pytest.raises(RuntimeError, match=rf"kernels\.slang:\d+.*{message}") as caught:
        launch([1, 0, 0])
    assert "index" not in str(caught.value)


OTHERS = [("local", "history", 3), ("vector", "colour", 3), ("matrix", "turn", 2), ("shared", "tile", 4)]
OTHERS += [("pointer", "x", 5), ("atomic", "y", 2), ("store", "y", 2)]


@pytest.mark.parametrize("what", range(len(OTHERS)), ids=[each[0] for each in OTHERS])
def test_every_kind_of_subscript_is_checked(ops, ones, from_data, what):
    comment, subject, size = OTHERS[what]
    memory = 0 * ones(6)

    def launch(at):
        ops.other(request=torch.tensor([what, at]).int(), x=ones(5), y=memory[2:4]).launchRaw(ONE, ONE)

    for at in (-1, size):
        with pytest.raises(from_data, match=fault(comment, at, subject)):
            launch(at)
    assert not memory.any()
    launch(1)
    assert memory.sum() == 1


@pytest.mark.filterwarnings("ignore:.*out of bounds")
@pytest.mark.parametrize("what", range(6))
def test_no_roundabout_way_leaves_a_tensor(cpu, what):
    memory, empty = torch.zeros(6), {"points": torch.empty(0), "either": torch.empty(3, 0)}
    arguments = {"request": torch.tensor([what, 2]).int(), "y": memory[2:4], **empty}
    with pytest.raises(IndexError):
        cpu.build(SOURCE, ENTRY_POINTS).roundabout(**arguments).launchRaw(ONE, ONE)
    slangtorch.loadModule(str(FILE)).roundabout(**arguments).launchRaw(ONE, ONE)
    assert not memory.any()


def test_a_short_tensor_is_fine_where_the_data_keeps_threads_from_its_end(ops, ones):
    x, y = ones(1000), ones(1000)
    x[10:] = -1
    ops.rarely(x=x, w=3 * ones(10), y=y).launchRaw((250, 1, 1), (4, 1, 1))
    assert y.sum() == 30


def test_a_subscript_past_the_rank_may_be_zero(ops, ones):
    y = 0 * ones(4)
    ops.column(x=ones(4), y=y, at=0).launchRaw((4, 1, 1), ONE)
    assert y.all()
    with pytest.raises(IndexError, match=fault("column", 1, "x")):
        ops.column(x=ones(4), y=y, at=1).launchRaw((4, 1, 1), ONE)


def test_updates_that_would_get_lost_are_refused(ops, ones):
    y = 0 * ones(1)
    with pytest.raises(RuntimeError, match=r"kernels\.slang:\d+.*`y`.*InterlockedAdd"):
        ops.total(x=ones(37), y=y).launchRaw((64, 1, 1), ONE)
    ops.total(x=ones(1), y=y).launchRaw((64, 1, 1), ONE)
    assert y.item() == 1


def test_updates_of_elements_that_data_chooses_are_atomic(ops, target):
    bins = torch.arange(7000, device=target.device, dtype=torch.int32) % 7
    x = torch.full((7000,), 2.0, device=target.device, requires_grad=True)
    y, counts, last = ops.scatter(bins, x)
    assert (y.tolist(), counts.tolist(), last.tolist()) == ([-4000] * 7, [1000] * 7, list(range(6993, 7000)))
    y.backward(torch.arange(7.0, device=target.device))
    assert torch.equal(x.grad, -4.0 * bins)


def test_scatters_of_vectors_and_counts_and_in_derivatives(ops, ones):
    x, y, vectors = (ones(64), 0 * ones(64)), (ones(2), 5 * ones(2)), 0 * ones(2, 3)
    counts, slots = 0 * ones(2).short(), ones(64).int()
    ops.scatters(x=x, y=y, vectors=vectors, counts=counts, slots=slots).launchRaw((64, 1, 1), ONE)
    assert x[1].tolist() == [5] * 64 and vectors.tolist() == [[0, -64, -64], [64, 128, 192]]
    assert counts.tolist() == [0, 64] and sorted(slots.tolist()) == list(range(64))


def test_more_threads_than_the_index_can_count(ops, ones):
    with pytest.raises(RuntimeError, match=r"kernels\.slang:1:.*int64_t"):
        ops.rarely(x=ones(1), w=ones(1), y=ones(1)).launchRaw((1024, 1, 1), (2**22 + 1, 1, 1))


def test_proved_launches_run_variants(emulator):
    ops = emulator.build(SOURCE, ENTRY_POINTS)
    with emulator.watching() as ran:
        ops.scale(torch.ones(1000), torch.ones(2000))
        ops.gather(torch.ones(5), torch.arange(1000) % 5)
    assert ran == [("scale", "tiled"), ("gather", "tiled")]


def test_torch_compile_raises_the_same(cpu):
    scale = cpu.build(SOURCE, ENTRY_POINTS).scale
    with pytest.raises(IndexError, match=fault("weight", 7, "w")):
        torch.compile(lambda x, w: scale(x, w) + 1, backend="aot_eager", fullgraph=True)(torch.ones(8), torch.ones(7))


def test_slangtorch_programs_go_on_and_hear_of_each_line_once(device, capfd):
    module = slangtorch.loadModule(str(FILE))
    memory, labels = torch.ones(9, device=device), torch.tensor([0, -1, 3, 2], device=device)
    y = torch.full((4,), 9.0, device=device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            module.gather(table=memory[3:6], labels=labels, y=y).launchRaw((4, 1, 1), ONE)
            module.unguarded(y=memory.zero_()[3:6]).launchRaw((32, 1, 1), ONE)
        assert memory.tolist() == [0, 0, 0, 1, 1, 1, 0, 0, 0] and y.tolist() == [2, 0, 0, 2]
        module.total(x=y, y=memory).launchRaw((4, 1, 1), ONE)
    told = "\n".join(str(each.message) for each in caught) + capfd.readouterr().out
    assert [told.count(part) for part in ("of `table`", "dimension 0 of `y`", "InterlockedAdd")] == [1, 1, 1]


def test_checks_can_be_turned_off():
    memory = torch.zeros(8)
    kbuild.load(FILE, backends=["cpu"], bounds_checks=False).unguarded(y=memory[:4]).launchRaw((8, 1, 1), ONE)
    assert memory.all()


def test_a_build_tells_of_checks_and_of_updates_by_data(tmp_path):
    source = """[AutoPyBindCUDA] [CUDAKernel] void count(TensorView<int> bins, TensorView<float> y)
    {
        uint i = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x;
        if (i < bins.size(0)) { float old = y[bins[i]]; y[bins[i]] = old * 2; }
    }"""
    project = Scratch(tmp_path).write({"kbuild.toml": CPU_ONLY + OPS, "kernels/k.slang": source})
    done = project.run("build", "--explain")
    told = " ".join((done.stdout + done.stderr).split())
    assert "k.slang:4" in told and "InterlockedAdd" in told
    assert "`y` is checked in the kernel: it comes from data" in told and "`bins` is checked" not in told


ASSERTING = """
import sys, torch, kbuild
module = kbuild.load(sys.argv[1], backends=["cuda"])
table, y = torch.ones(50, device="cuda"), torch.zeros(1000, device="cuda")
labels = torch.arange(1000, device="cuda") % 50
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    module.gather(table=table, labels=labels, y=y).launchRaw((250, 1, 1), (4, 1, 1))
graph.replay()
print(y.sum().item(), flush=True)
labels[777] = -1
graph.replay()
torch.cuda.synchronize()
"""


@pytest.mark.cuda
def test_bad_data_is_a_device_side_assertion_even_in_a_graph():
    done = subprocess.run([sys.executable, "-c", ASSERTING, FILE], env=environment(), capture_output=True, text=True)
    assert done.stdout.startswith("2000.0") and "device-side assert" in done.stderr
    assert re.search(fault("label", -1, "table"), done.stdout + done.stderr)
