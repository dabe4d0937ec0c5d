"""A plain function whose outer loops run as threads gives what it gives as written."""

import random

import pytest
import torch
from optimiser.test_cuda_rows import variants
from optimiser.test_random_kernels import batches

SOURCE = """
[Differentiable] void kron(DiffTensorView x, DiffTensorView weight, DiffTensorView y) {
    uint h = weight.size(0), w = weight.size(1);
    for (uint r = 0; r < y.size(0); r++)
        for (uint c = 0; c < y.size(1); c++) y[r, c] = x[r / h, c / w] * weight[r % h, c % w];
}
[Differentiable] void windows(DiffTensorView x, uniform DiffTensorView weight, DiffTensorView y) {
    float gain = exp(detach(x[0, 0]));
    for (int r = -1; r < int(y.size(0)) - 2; r++) {
        if (r == 2) continue;
        for (int c = 1; c < y.size(1); c++) {
            if (x[r + 1, c] > 1) continue;
            float sum = 0;
            for (int k = 0; k < weight.size(0); k++) sum += weight[k, 0] * x[min(r + 1 + k, int(x.size(0)) - 1), c - 1];
            y[r + 1, c] = gain * sum;
        }
    }
}
"""
ENTRY_POINTS = """
kron = { outputs = { y = ["x.shape[0] * weight.shape[0]", "x.shape[1] * weight.shape[1]"] } }
windows = { outputs = { y = "x.shape" } }
"""


def results(module, name, device, x, weight):
    leaves = [each.to(device).detach().requires_grad_() for each in (x, weight)]
    y = getattr(module, name)(*leaves)
    seed = torch.arange(y.numel(), device=device).view(y.shape).float().sin()
    return [each.cpu() for each in (y, *torch.autograd.grad(y, leaves, seed))]


@pytest.mark.parametrize("name", ["kron", "windows"])
def test_loops_as_threads(name, target, cpu):
    fast, plain = target.build(SOURCE, ENTRY_POINTS), cpu.build(SOURCE, ENTRY_POINTS, optimise=False)
    torch.manual_seed(0)
    inputs = [torch.randn(shape) for shape in [(1, 1), (37, 64), (3, 9, 41), (2, 70, 4, 3)]]
    for x in [*inputs, torch.randn(40, 33, 2).permute(2, 1, 0), torch.randn(12, 16).expand(3, 12, 16)]:
        weight = torch.randn(3, 4)
        found, expected = results(fast, name, target.device, x, weight), results(plain, name, "cpu", x, weight)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-4)


def test_deterministic_mode_keeps_the_order_of_a_threads_adds(gpu):
    module, given = gpu.build(SOURCE, ENTRY_POINTS), (torch.randn(20, 32), torch.randn(3, 4))
    with gpu.watching() as ran:
        results(module, "kron", gpu.device, *given)
    assert ran is None or "plain" not in variants(each for each in ran if each.kernel.startswith("kron"))
    torch.use_deterministic_algorithms(True)
    try:
        runs = []
        for seed in range(3):
            with gpu.watching(seed):
                runs.append(results(module, "kron", gpu.device, *given))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(*pair) for run in runs[1:] for pair in zip(runs[0], run, strict=True))


BATCH = 4
# Integers make every order exact. Some of these tie an iteration to others.
STATEMENTS = [
    *["y[r, c] = {v};"] * 4,
    "y[r, c] += {v};",
    "y[r, w - 1 - c] = {v};",
    "if ({v} % 3 == 0) continue;",
    "InterlockedAdd(sums[uint({v}) % 5], {v});",
    "for (int k = 0; k < x[r, c] % 4; k++) y[r, c] += k * {v};",
    "y[r / 2, c] += {v};",
    "y[r, c] = y[max(int(r) - 1, 0), max(int(c) - 1, 0)] + 1;",
    "u += {v} % 2;",
    "if ({v} % 41 == 0) break;",
    "if ({v} % 97 == 0) return;",
]
BETWEEN = ["", "", "", "if (r % 3 == 1) continue;", "int u = x[r, 0];", "y[r, 0] = 7;", "if (x[r, 0] % 2 == 0)"]


def random_function(seed):
    pick = random.Random(seed).choice

    def statement():
        return pick(STATEMENTS).format(v=pick(["x[r, c]", "(x[r / 2, c % 3] + u)", "(x[h - 1 - r, c] * int(r))"]))

    def loop(counter, stop):
        return f"for ({pick(['int', 'uint', 'int64_t'])} {counter} = {pick('0002')}; {counter} < {stop}; {counter}++)"

    body = " ".join(statement() for _ in range(pick([1, 2, 3])))
    return f"""void f{seed}(TensorView<int> x, TensorView<int> y, {pick(["", "uniform "])}TensorView<int> sums) {{
        int h = x.size(0), w = x.size(1), u = x[0, 0];
        if (y.size(1) != w || sums.size(0) != 5) return;
        {pick(["", "", "if (u % 4 == 0) return;"])}
        {loop("r", "h")} {{ {pick(BETWEEN)} {loop("c", "w")} {{ {body} }} }}
    }}
    """


@pytest.mark.parametrize("batch", batches(usual=1))
def test_random_nests(batch, target, cpu):
    sources = {f"f{seed}": random_function(seed) for seed in range(batch * BATCH, (batch + 1) * BATCH)}
    project = "".join(sources.values()), "".join(f"{name} = {{}}\n" for name in sources)
    fast, plain = target.build(*project), cpu.build(*project, optimise=False)
    torch.manual_seed(batch)
    for name, source in sources.items():
        for shape in [(2, 3), (37, 64), (3, 9, 41), (70, 4, 5)]:
            x, outputs = torch.randint(1000, shape, dtype=torch.int32), []
            for module, device in ((fast, target.device), (plain, "cpu")):
                y = (x + 1).to(device)
                sums = y.new_zeros(5 if "uniform" in source else (*shape[:-2], 5))
                getattr(module, name)(x.to(device), y, sums)
                outputs.append([y.cpu(), sums.cpu()])
            assert all(map(torch.equal, *outputs)), f"{shape}\n{source}"
