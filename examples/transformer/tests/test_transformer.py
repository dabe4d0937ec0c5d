import subprocess
import sys
from functools import partial

import pytest
import torch
from transformer_kernels import ops, training
from transformer_kernels.model import TORCH

from kbuild.testing import check

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def x(request):
    torch.manual_seed(0)
    return torch.randn(2, 5, 24).to(request.param)


def tolerances(x):
    return {"rtol": 3e-2, "atol": 3e-2} if x.dtype is torch.bfloat16 else {}


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "softmax", "cross_entropy", "rope", "swiglu"])
def test_operator(name, x):
    others = {
        "layer_norm": torch.randn(2, 24),
        "rms_norm": [torch.randn(24)],
        "cross_entropy": [torch.tensor([[3, -100, 0, 23, 7]] * 2)],
        "rope": torch.randn(2, 5, 12),
        "swiglu": [x.flip(0)[0]],
    }
    check(getattr(ops, name), getattr(TORCH, name), x, *others.get(name, ()), **tolerances(x))


def test_quantise(x):
    check(ops.quantise, TORCH.quantise, x)


def test_dropout(x):
    def seeded(x):
        torch.manual_seed(1)
        return ops.dropout(x, 0.25)

    for device in DEVICES:
        kept = seeded(torch.ones_like(x, device=device)) != 0
        assert 0.6 < kept.float().mean() < 0.9
        check(seeded, lambda x, kept=kept: x * kept / 0.75, x.to(device), **tolerances(x))


def test_adamw(x):
    def reference(weight, grad, mean, square, step, lr):
        optimiser = torch.optim.AdamW([weight], lr)
        weight.grad = grad
        optimiser.state[weight] = {"step": torch.tensor(step - 1.0), "exp_avg": mean, "exp_avg_sq": square}
        optimiser.step()

    check(ops.adamw, reference, x, x.flip(0), x.flip(1), x.abs(), 3, lr=0.1, **tolerances(x))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["eager", "compiled", "autocast"])
def test_training_follows_torchs_curve(device, mode):
    options = {"context": partial(torch.autocast, device, torch.bfloat16)} if mode == "autocast" else {}
    expected = training.loss_curve(TORCH, device, **options)
    if mode == "compiled":  # Inductor would spend a minute on the CPU's C++
        options["prepare"] = partial(
            torch.compile, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager"
        )
    assert expected[-1] < expected[0] / 4
    torch.testing.assert_close(
        training.loss_curve(ops, device, **options), expected, rtol=5e-2 if mode == "autocast" else 2e-3, atol=0
    )


def test_training_with_tensor_parallelism(tmp_path):
    command = [sys.executable, "-m", training.__name__, tmp_path / "store"]
    ranks = [subprocess.Popen([*command, str(rank)], cwd=tmp_path) for rank in range(2)]
    assert [rank.wait(300) for rank in ranks] == [0, 0]
