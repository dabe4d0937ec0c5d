"""A plain function whose outer loops run as threads gives what it gives as written."""

import pytest
import torch
from optimiser.test_cuda_rows import variants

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
void rows(TensorView<float> x, TensorView<float> weight, TensorView<float> y) {
    for (int r = 0; r < x.size(0); r++) {
        float sum = 0;
        for (int c = 0; c < x.size(1); c++) sum += x[r, c];
        for (int c = 0; c < x.size(1); c++) y[r, c] = x[r, c] * weight[0, 1] - sum;
    }
}
void dependent(TensorView<float> x, TensorView<float> weight, TensorView<float> y) {
    for (int r = 1; r < x.size(0); r++)
        for (int c = 1; c < x.size(1); c++) y[r, c] = x[r, c] + 0.5 * y[r - 1, c - 1] + weight[0, 0];
}
"""
ENTRY_POINTS = """
kron = { outputs = { y = ["x.shape[0] * weight.shape[0]", "x.shape[1] * weight.shape[1]"] } }
windows = { outputs = { y = "x.shape" } }
rows = { outputs = { y = "x.shape" } }
dependent = { outputs = { y = "x.shape" } }
"""


def results(module, name, device, x, weight):
    is_differentiable = name in ("kron", "windows")
    leaves = [each.to(device).detach().requires_grad_(is_differentiable) for each in (x, weight)]
    y = getattr(module, name)(*leaves)
    seed = torch.arange(y.numel(), device=device).view(y.shape).float().sin()
    return [each.cpu() for each in (y, *(torch.autograd.grad(y, leaves, seed) if is_differentiable else ()))]


@pytest.mark.parametrize("name", ["kron", "windows", "rows", "dependent"])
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
