"""The workloads: inputs, launch shape and a plain PyTorch reference for each kernel."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F

Dim3 = tuple[int, int, int]


@dataclass
class Case:
    """One launch. `reference` maps the arguments to the new value of each tensor written.

    A case with an entry point's `table` has no raw launch, and its `args` are only the inputs.
    `returns` names the operator's results in order. Gradients are those of "result".
    """

    args: dict[str, Any]
    block: Dim3 | None
    grid: Dim3 | None
    reference: Callable[..., dict[str, torch.Tensor]]
    gradients: tuple[str, ...] = field(default=())
    table: dict[str, Any] | None = None
    returns: tuple[str, ...] = ("result",)


def operator(args, table, reference, gradients=(), returns=("result",)) -> Case:
    return Case(args, None, None, reference, gradients, table, returns)


def line(n: int, block: int = 256) -> tuple[Dim3, Dim3]:
    return (block, 1, 1), (-(-n // block), 1, 1)


def plane(height: int, width: int) -> tuple[Dim3, Dim3]:
    return (16, 16, 1), (-(-width // 16), -(-height // 16), 1)


def poison(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.full(shape, float("nan"), dtype=dtype)


def swiglu(n: int) -> Case:
    def reference(gate, up, result):
        return {"result": F.silu(gate) * up}

    n *= 4
    args = {"gate": torch.randn(n).half(), "up": torch.randn(n).half(), "result": poison(n, dtype=torch.half)}
    return Case(args, *line(n), reference)


def adam(n: int) -> Case:
    def reference(param, grad, mean, variance, hyper):
        rate, beta1, beta2, epsilon = hyper
        m = beta1 * mean + (1 - beta1) * grad
        v = beta2 * variance + (1 - beta2) * grad * grad
        return {"mean": m, "variance": v, "param": param - rate * m / (v.sqrt() + epsilon)}

    args = {"param": torch.randn(n), "grad": torch.randn(n), "mean": torch.randn(n), "variance": torch.rand(n) + 0.1}
    return Case(args | {"hyper": (0.1, 0.9, 0.99, 1e-8)}, *line(n), reference)


def gelu(n: int) -> Case:
    def reference(x, result):
        return {"result": F.gelu(x, approximate="tanh")}

    return Case({"x": torch.randn(2 * n), "result": poison(2 * n)}, *line(2 * n), reference, ("x",))


def blur(n: int) -> Case:
    def reference(image, weights, result):
        padded = F.pad(image, (1, 1, 1, 1))
        h, w = image.shape
        return {"result": sum(padded[y : y + h, x : x + w] * weights[y, x] for y in range(3) for x in range(3))}

    h = int(n**0.5)
    args = {"image": torch.randn(h, h + 8), "weights": torch.randn(3, 3), "result": poison(h, h + 8)}
    return Case(args, *plane(h, h + 8), reference, ("image", "weights"))


def harmonics(n: int) -> Case:
    def reference(direction, coefficients, result):
        x, y, z = F.normalize(direction, dim=1).unbind(1)
        basis = [
            torch.full_like(x, 0.282095),
            -0.488603 * y,
            0.488603 * z,
            -0.488603 * x,
            1.092548 * x * y,
            -1.092548 * y * z,
            0.315392 * (3 * z * z - 1),
            -1.092548 * x * z,
            0.546274 * (x * x - y * y),
        ]
        return {"result": 0.5 + (torch.stack(basis, 1)[:, :, None] * coefficients).sum(1)}

    n //= 8
    args = {"direction": torch.randn(n, 3) + 2, "coefficients": torch.randn(n, 9, 3), "result": poison(n, 3)}
    return Case(args, *line(n), reference, ("direction", "coefficients"))


def project(n: int) -> Case:
    def reference(points, camera, result):
        clip = (F.pad(points, (0, 1), value=1.0)[:, None, :] * camera).sum(2)
        return {"result": clip[:, :2] / clip[:, 3:]}

    n //= 2
    args = {"points": torch.rand(n, 3), "camera": torch.rand(4, 4) + 0.5, "result": poison(n, 2)}
    return Case(args, *line(n), reference, ("points", "camera"))


def splat(n: int) -> Case:
    def reference(blobs, result):
        h, w = result.shape
        y = (torch.arange(h, device=blobs.device, dtype=blobs.dtype) / h)[None, :, None]
        x = (torch.arange(w, device=blobs.device, dtype=blobs.dtype) / w)[None, None, :]
        cx, cy, radius, opacity, shade = blobs[:, :, None, None].unbind(1)
        alpha = opacity * torch.exp(-0.5 * ((x - cx) ** 2 + (y - cy) ** 2) / radius**2)
        light = torch.cat([torch.ones_like(alpha[:1]), torch.cumprod(1 - alpha, 0)[:-1]])
        return {"result": (light * alpha * shade).sum(0)}

    side = int(n**0.5) // 4
    blobs = torch.rand(48, 5) * torch.tensor([1, 1, 0.2, 0.8, 1]) + torch.tensor([0, 0, 0.1, 0, 0])
    return Case({"blobs": blobs, "result": poison(side, side)}, *plane(side, side), reference, ("blobs",))


def sample(n: int) -> Case:
    def reference(grid, where, result):
        cell = where.detach().floor()
        (x, y), (fx, fy) = cell.long().unbind(1), (where - cell)[:, :, None].unbind(1)
        top = torch.lerp(grid[y, x], grid[y, x + 1], fx)
        return {"result": torch.lerp(top, torch.lerp(grid[y + 1, x], grid[y + 1, x + 1], fx), fy)}

    side, n = int(n**0.5) // 4, n // 4
    args = {"grid": torch.randn(side, side, 4), "where": torch.rand(n, 2) * (side - 1.01), "result": poison(n, 4)}
    return Case(args, *line(n), reference, ("grid", "where"))


def rmsnorm(n: int) -> Case:
    def reference(x, gain, result):
        return {"result": x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-6) * gain}

    rows = max(n // 1024, 1)
    args = {"x": torch.randn(rows, 2048), "gain": torch.randn(2048), "result": poison(rows, 2048)}
    return Case(args, (256, 1, 1), (rows, 1, 1), reference)


def nbody(n: int) -> Case:
    def reference(bodies, result):
        d = bodies[None, :, :3] - bodies[:, None, :3]
        return {"result": (d * (bodies[:, 3] * (d.square().sum(2) + 0.01) ** -1.5)[:, :, None]).sum(1)}

    count = 8 * int(n**0.5)
    return Case({"bodies": torch.rand(count, 4), "result": poison(count, 3)}, *line(count), reference)


CASES = {make.__name__: make for make in (swiglu, adam, gelu, blur, harmonics, project, splat, sample, rmsnorm, nbody)}
