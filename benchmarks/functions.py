"""Times plain functions: elementwise ones beside the memory floor, `foreach` beside fused AdamW, and one small call."""

import argparse
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

import calls
import torch

import kbuild
from kbuild.bench.timing import copy_rate, median_seconds

SOURCE = Path(__file__).parents[1] / "examples/transformer/kernels/elements.slang"
FURTHER = """
[Differentiable] T add<T : __BuiltinFloatingPointType>(T a, T b) { return a + b; }
[Differentiable] T affine<T : __BuiltinFloatingPointType>(T x, T scale, Optional<T> shift = none)
{
    return T(float(x) * float(scale) + (shift.hasValue ? float(shift.value) : 0.0));
}
[Differentiable] float3 unit(float3 v) { return normalize(v); }
"""
GENERIC = ("add", "affine", "swiglu", "dropout", "adamw")
TENSORS = 300
Row = tuple[str, Callable[..., torch.Tensor], Callable[..., torch.Tensor], tuple[torch.Tensor, ...]]


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.silu(gate) * up


def affine(x: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
    return torch.addcmul(shift, x, scale)


def rows(ops: ModuleType, randn: Callable[..., torch.Tensor], side: int) -> Iterator[Row]:
    x, y = randn(side, side), randn(side, side)
    images, channels = randn(side // 128, 128, side // 64, 64), randn(128, 1, 1)
    last = images.contiguous(memory_format=torch.channels_last)
    yield "contiguous", ops.swiglu, swiglu, (x, y)
    yield "odd length", ops.swiglu, swiglu, (x.flatten()[:-3], y.flatten()[:-3])
    yield "halves of rows", ops.swiglu, swiglu, randn(side, 2 * side).chunk(2, -1)
    yield "a row", ops.affine, affine, (x, y[0], y[1])
    yield "a column", ops.affine, affine, (x, randn(side, 1), randn(side, 1))
    yield "odd rows", ops.affine, affine, (randn(side, side - 1), randn(side - 1), randn(side, 1))
    yield "channels", ops.affine, affine, (images, channels, -channels)
    yield "channels last", ops.affine, affine, (last, channels, -channels)
    yield "both transposed", ops.swiglu, swiglu, (x.T, y.T)
    yield "one transposed", ops.swiglu, swiglu, (x, y.T)
    yield "dropout", ops.dropout, torch.nn.functional.dropout, (x,)
    if x.dtype == torch.float32:
        yield "float3", ops.unit, lambda v: v / v.norm(dim=-1, keepdim=True), (randn(side * side // 4, 3),)


def forward_and_backward(device: str, function: Callable[..., torch.Tensor], given: tuple[torch.Tensor, ...]) -> str:
    leaves, made = [each.detach().requires_grad_() for each in given], []
    incoming = torch.ones_like(function(*given))
    forward = median_seconds(device, lambda: None, lambda: function(*given))
    backward = median_seconds(
        device, lambda: made.append(function(*leaves)), lambda: torch.autograd.grad(made.pop(), leaves, incoming)
    )
    return f"{forward * 1e6:9.0f}{backward * 1e6:9.0f}"


def time_elementwise(ops: ModuleType, device: str, side: int) -> None:
    rate = copy_rate(device)
    print(f"{'us':28}{'floor':>9}{'kbuild':>9}{'backward':>9}{'torch':>9}{'backward':>9}")
    for dtype in (torch.float32, torch.bfloat16):
        for name, ours, theirs, given in rows(
            ops, lambda *shape, dtype=dtype: torch.randn(shape, dtype=dtype, device=device), side
        ):
            result = ours(*given)
            if name != "dropout":
                torch.testing.assert_close(result, theirs(*given), rtol=2e-2, atol=2e-2)
            floor = sum(each.numel() * each.element_size() for each in (*given, result)) / rate
            times = "".join(forward_and_backward(device, each, given) for each in (ours, theirs))
            print(f"{name:18}{str(dtype)[6:]:10}{floor * 1e6:9.0f}{times}", flush=True)


def time_foreach(ops: ModuleType, device: str, largest: int) -> None:
    sizes = [int(largest ** random.Random(seed).uniform(0.2, 1)) for seed in range(TENSORS)]
    weights, gradients, means, squares = ([torch.rand(size, device=device) for size in sizes] for _ in range(4))
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient
    steps = {
        "kbuild": lambda: ops.adamw.foreach(weights, gradients, means, squares, 10),
        "fused": torch.optim.AdamW(weights, fused=True).step,
    }
    host = calls.microseconds(steps, device, 5)
    for name, step in steps.items():
        whole = median_seconds(device, lambda: None, step) * 1e6
        print(f"AdamW, {sum(sizes):,} elements, {name}: {whole:.0f} us, and {host[name]:.0f} us to start it")


def time_call(ops: ModuleType, device: str) -> None:
    a, b = torch.randn(2, calls.SIZE, device=device)
    times = calls.microseconds({"kbuild": lambda: ops.add(a, b), "torch.add": lambda: torch.add(a, b)}, device)
    print("one call: " + ", ".join(f"{name} {cost:.2f} us" for name, cost in times.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    entry_points = {name: {"dtypes": ["float32", "bfloat16"]} for name in GENERIC} | {"unit": {}}
    ops = kbuild.load(source=SOURCE.read_text() + FURTHER, entry_points=entry_points, backends=[device])
    print(f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, torch {torch.__version__}")
    time_elementwise(ops, device, 8192 if device == "cuda" else 2048)
    for largest in (1 << 16, 1 << 24) if device == "cuda" else (1 << 18,):
        time_foreach(ops, device, largest)
    time_call(ops, device)


if __name__ == "__main__":
    main()
