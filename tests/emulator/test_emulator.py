"""The emulator refuses what a GPU would get wrong, whether or not this order of threads happens to hide it."""

import pytest
import torch

BARRIER, WAVE_BARRIER = "GroupMemoryBarrierWithGroupSync();", "GroupMemoryBarrierWithWaveSync();"
HELPERS = """
groupshared float cells[64];
void loadFour(Ptr<float> p)
{
    __requirePrelude("#include <kbuild/cuda/spans.h>");
    __intrinsic_asm "kb::move<kb::Read, 4, true>($0)";
}
void addFour(Ptr<float> p) { __intrinsic_asm "kb::move<kb::Add, 4, true>($0, kb::Array<float, 4>{{1, 1, 1, 1}})"; }
void loadReadOnly(Ptr<float> p) { __intrinsic_asm "__ldg($0)"; }
float shuffle(uint mask, float value, uint lane) { __intrinsic_asm "__shfl_sync($0, $1, $2)"; }
uint lanesHere() { __intrinsic_asm "__activemask()"; }
"""
# Each runs in blocks of 64 threads, on a tensor of 128 floats.
REFUSED = {
    "y[i + 1] = 1;": "out of bounds: a 4-byte write",
    "y[i] = y.data_ptr()[i == 0 ? -1 : int(i)];": "out of bounds: a 4-byte read",
    "cells[t + 1] = 1;": "out of bounds",
    "loadFour(y.data_ptr() + 2);": "misaligned address: a 16-byte read",
    "addFour(y.data_ptr() + 2);": "misaligned address: a 16-byte atomic",
    "y[i] = 1; loadReadOnly(y.data_ptr() + i);": "read-only load of memory that the launch changes",
    "y[t] += 1;": "race in global memory.*another block",
    "y[i] = 1; InterlockedAdd(y[i ^ 1], 1.0);": "race in global memory.*the same block",
    "cells[t] = 1; y[i] = cells[t ^ 1];": "race in shared memory",
    f"cells[t] = 1; {WAVE_BARRIER} y[i] = cells[t ^ 32];": "race in shared memory",
    f"cells[t] = 1; {BARRIER} y[i] = cells[t ^ 32]; cells[t] = 2;": "race in shared memory",
    "y[i] = shuffle(1, 1, 0);": "leaves out its own lane",
    "y[i] = shuffle(t == 0 ? 3 : ~0u, 1, 0);": "deadlock",
}
OTHERS = {
    "fill": "y[i] = 1;",
    "gaps": "y.data_ptr()[i * y.stride(0) / 8] = 1;",
    "stale": "y[i] = cells[t]; cells[t] = 1;",
    "absent": "if (t % 32 < 16) y[i] = shuffle(0xffff, 1, 20);",
    "tickets": f"if (t == 0) cells[0] = 0; {BARRIER} float old; InterlockedAdd(cells[0], 1.0, old); y[i] = old;",
    "together": "if (t % 4 == 0) y[i] = countbits(lanesHere()); else y[i] = -float(countbits(lanesHere()));",
}


@pytest.fixture(scope="module")
def run(emulator):
    bodies = {f"refused{index}": body for index, body in enumerate(REFUSED)} | OTHERS
    start = "uint t = cudaThreadIdx().x, i = 64 * cudaBlockIdx().x + t;"
    kernels = [
        f"[AutoPyBindCUDA][CUDAKernel] void {name}(TensorView<float> y) {{ {start} {body} }}\n"
        for name, body in bodies.items()
    ]
    module = emulator.build(HELPERS + "".join(kernels), optimise=False, bounds_checks=False)

    def run(name, seed=0, y=None):
        y = torch.zeros(128) if y is None else y
        with emulator.watching(seed):
            getattr(module, name)(y=y).launchRaw((64, 1, 1), (2, 1, 1))
        return y

    return run


@pytest.mark.parametrize("body", REFUSED)
def test_faults_end_the_launch_in_any_order(run, body):
    for seed in range(12):
        with pytest.raises(RuntimeError, match=REFUSED[body]):
            run(f"refused{list(REFUSED).index(body)}", seed)
    assert run("fill").eq(1).all()


def test_the_gaps_of_a_strided_tensor_are_out_of_bounds(run):
    y = torch.zeros(256)[::2]
    assert run("fill", y=y).eq(1).all()
    with pytest.raises(RuntimeError, match="between a tensor's elements"):
        run("gaps", y=y)


def test_undefined_values_are_nans(run):
    assert run("stale").isnan().all()
    assert run("absent").view(4, 32)[:, :16].isnan().all()


def test_the_seed_decides_the_order_of_threads(run):
    orders = [tuple(run("tickets", seed)[:64].tolist()) for seed in range(40)]
    assert all(sorted(order) == list(range(64)) for order in orders)
    assert len(set(orders)) > 10
    assert tuple(run("tickets", 7)[:64].tolist()) == orders[7]


def test_active_lanes_are_some_or_all_of_those_at_one_place(run):
    counts = torch.stack([run("together", seed) for seed in range(12)])
    assert (counts.max(), counts.min()) == (8, -24)
    assert counts.abs().min() < 8
