"""One of two ranks that call plain functions on DTensors: `two_ranks.py MODULE STORE RANK`."""

import datetime
import importlib
import sys

import pytest
import torch
from torch.testing import assert_close

ops = importlib.import_module(sys.argv[1])

from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, init_device_mesh  # noqa: E402
from torch.distributed.tensor.debug import CommDebugMode  # noqa: E402

rank, timeout = int(sys.argv[3]), datetime.timedelta(seconds=120)
torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", timeout, world_size=2, rank=rank)
mesh = init_device_mesh("cpu", (2,))


def compare(function, placed, expected, communicates=False):
    """Calls it on whole tensors and on DTensors. Returns the gradients' placements."""
    whole = [tensor.clone().requires_grad_(tensor.is_floating_point()) for tensor, _ in placed]
    shards = [distribute_tensor(each, mesh, [placement]) for each, (_, placement) in zip(whole, placed, strict=True)]
    torch.manual_seed(0)
    reference = function(*whole)
    torch.manual_seed(rank)  # the first rank's draws are those of all
    with CommDebugMode() as mode:
        result = function(*shards)
        gradients = torch.autograd.grad(result, [each for each in shards if each.requires_grad], result.detach())
    assert result.placements == (expected,) and (mode.get_total_counts() > 0) == communicates
    assert_close(result.full_tensor(), reference)
    wanted = torch.autograd.grad(reference, [each for each in whole if each.requires_grad], reference.detach())
    assert_close([each.full_tensor() for each in gradients], list(wanted), rtol=1e-4, atol=1e-3)
    return [each.placements[0] for each in gradients]


torch.manual_seed(1)
x, weight, rows = torch.randn(3, 5, 4), torch.randn(4), torch.randint(4, (7,)).int()
assert compare(ops.scale_rows, [(x, Shard(1)), (weight, Replicate())], Shard(1)) == [Shard(1), Partial()]
assert compare(ops.blend, [(x, Shard(2)), (weight, Shard(0))], Shard(2)) == [Shard(2), Shard(0)]
compare(lambda a: ops.blend(a, 2.0), [(x, Shard(0))], Shard(0))
compare(ops.scale_rows, [(x, Shard(2)), (weight, Shard(0))], Replicate(), communicates=True)
compare(lambda *given: ops.look_up_shared(*given)[0], [(weight, Replicate()), (rows, Shard(0))], Replicate(), True)
for placement in (Replicate(), Shard(0), Shard(1), Shard(2)):
    compare(lambda x: ops.noisy(x)[0], [(x, placement)], placement, communicates=True)

sharded = distribute_tensor(x.clone(), mesh, [Shard(1)])
ops.step.foreach([sharded], [distribute_tensor(x, mesh, [Replicate()])], 0.5)
assert_close(sharded.full_tensor(), x / 2)
compiled = torch.compile(lambda x: ops.scale_rows(x, None), backend="aot_eager", fullgraph=True)
leaf = sharded.clone().requires_grad_()
assert_close(
    *(
        torch.autograd.grad(each(leaf).sum(), leaf)[0].full_tensor()
        for each in (compiled, lambda x: ops.scale_rows(x, None))
    )
)
with pytest.raises(RuntimeError, match="both DTensors and plain tensors"):
    ops.blend(sharded, x)
torch.distributed.destroy_process_group()
