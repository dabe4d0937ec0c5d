"""Kernels written with no knowledge of the optimiser. `measure.py --operator --folder` checks and times them."""

import runpy
from pathlib import Path

import torch
import torch.nn.functional as F

_COMMON = runpy.run_path(str(Path(__file__).parents[1] / "workloads" / "cases.py"))
Case, operator = _COMMON["Case"], _COMMON["operator"]


def covariance(n: int) -> Case:
    def reference(rotation, log_scale):
        w, x, y, z = F.normalize(rotation, dim=1).unbind(1)
        rows = [
            [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)],
            [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)],
            [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)],
        ]
        m = torch.stack([each for row in rows for each in row], 1).view(-1, 3, 3) * log_scale.exp()[:, None]
        return {"result": (m[:, :, None] * m[:, None]).sum(3)}

    args = {"rotation": torch.randn(n // 4, 4), "log_scale": 0.5 * torch.randn(n // 4, 3)}
    return operator(args, {}, reference, ("rotation", "log_scale"))


def snake(n: int) -> Case:
    def reference(x, log_alpha, log_beta):
        return {"result": x + torch.sin(x * log_alpha.exp()).square() / (log_beta.exp() + 1e-9)}

    x = torch.randn(4, 192, max(n // 384, 8))
    args = {"x": x, "log_alpha": 0.3 * torch.randn(192, 1), "log_beta": 0.3 * torch.randn(192, 1)}
    return operator(args, {}, reference, ("x", "log_alpha", "log_beta"))


def composite(n: int) -> Case:
    def reference(density, colour, spacing):
        depth = density * spacing
        through = depth.cumsum(1)
        weight = torch.exp(depth - through) * (1 - torch.exp(-depth))
        return {"result": (weight[:, :, None] * colour).sum(1) + torch.exp(-through[:, -1:])}

    shape = (max(n // 48, 1), 48)
    args = {"density": 4 * torch.rand(shape), "colour": torch.rand(*shape, 3), "spacing": 0.05 * torch.rand(shape)}
    table = {"require": ["spacing.shape == density.shape", "colour.shape == (density.shape[0], 3)"]}
    return operator(args, table, reference, ("density", "colour"))


def dynamic_tanh(n: int) -> Case:
    def reference(x, alpha, weight, bias):
        return {"result": (weight * torch.tanh(alpha * x) + bias).to(x.dtype)}

    args = {
        "x": torch.randn(4, max(n // 2304, 2), 1152).bfloat16(),
        "alpha": torch.full((1,), 0.5),
        "weight": torch.randn(1152).bfloat16(),
        "bias": torch.randn(1152).bfloat16(),
    }
    return operator(args, {"dtypes": ["bfloat16"]}, reference, ("x", "alpha", "weight", "bias"))


def quantise_rows(n: int) -> Case:
    def reference(row):
        low, high = row.amin(1, keepdim=True), row.amax(1, keepdim=True)
        codes = ((row - low) * (255 / (high - low + 1e-8))).round().to(torch.uint8)
        return {"scale": (high - low)[:, 0] / 255, "offset": low[:, 0], "codes": codes}

    args, table = {"row": torch.randn(max(n // 48, 1), 96)}, {"outputs": {"codes": "row.shape"}}
    return operator(args, table, reference, returns=("scale", "offset", "codes"))


def state_update(n: int) -> Case:
    def reference(state, x, dt, a, b, c, skip, gate):
        delta = F.softplus(dt.float())[:, :, None]
        state.copy_(state * torch.exp(delta * a) + delta * b[:, None] * x[:, :, None])
        y = (state * c[:, None]).sum(2) + skip * x
        return {"result": (y * F.silu(gate.float())).to(x.dtype), "state": state}

    batch, channels, width = max(2 * n // (1536 * 64), 2), 1536, 64
    args = {"state": torch.randn(batch, channels, width), "a": -torch.rand(channels, width) - 0.1}
    args |= {name: torch.randn(batch, channels).bfloat16() for name in ("x", "dt", "gate")}
    args |= {name: torch.randn(batch, width).bfloat16() for name in ("b", "c")}
    table = {"outputs": {"result": "x.shape"}, "grid": ["ceildiv(x.shape[1], 4)", "x.shape[0]"], "block": [32, 4]}
    return operator(args | {"skip": torch.randn(channels)}, table, reference)


def roi_align(n: int) -> Case:
    def neighbours(low, high, size):
        steps = (torch.arange(14, device=low.device, dtype=low.dtype) + 0.5) / 14
        where = (low[:, None] - 0.5 + steps * (high - low)[:, None]).clamp(0, size - 1)
        cell = where.long()
        return cell, (cell + 1).clamp(max=size - 1), where - cell

    def reference(features, boxes, images):
        _, channels, height, width = features.shape
        y0, y1, fy = (each[:, None, :, None] for each in neighbours(boxes[:, 1], boxes[:, 3], height))
        x0, x1, fx = (each[:, None, None, :] for each in neighbours(boxes[:, 0], boxes[:, 2], width))
        image, channel = images[:, None, None, None], torch.arange(channels, device=boxes.device)[:, None, None]
        top = torch.lerp(features[image, channel, y0, x0], features[image, channel, y0, x1], fx)
        bottom = torch.lerp(features[image, channel, y1, x0], features[image, channel, y1, x1], fx)
        return {"result": torch.lerp(top, bottom, fy).view(-1, channels, 7, 2, 7, 2).mean((3, 5))}

    side, count = max(int((n / 512) ** 0.5), 4), max(n // (256 * 49), 2)
    low = 0.6 * side * torch.rand(count, 2)
    boxes = torch.cat([low, low + side * (0.05 + 0.35 * torch.rand(count, 2))], 1)
    args = {"features": torch.randn(2, 256, side, side * 3 // 2), "boxes": boxes, "images": torch.randint(2, (count,))}
    table = {"outputs": {"result": ["boxes.shape[0]", "features.shape[1]", 7, 7]}, "threads": "result.numel()"}
    return operator(args, table, reference, ("features",))


def route_experts(n: int) -> Case:
    def reference(logits):
        best, experts = logits.topk(4, 1)
        scores = best.sigmoid()
        return {"result": scores / scores.sum(1, keepdim=True), "experts": experts}

    table = {
        "outputs": {"result": ["logits.shape[0]", 4], "experts": ["logits.shape[0]", 4]},
        "grid": "ceildiv(logits.shape[0], 8)",
        "block": [32, 8],
        "require": "4 <= logits.shape[1] <= 64",
    }
    args = {"logits": torch.randn(max(n // 60, 1), 60)}
    return operator(args, table, reference, ("logits",), returns=("result", "experts"))


def causal_conv(n: int) -> Case:
    def reference(x, weight, bias):
        padded, length = F.pad(x.float(), (3, 0)), x.shape[2]
        total = bias[:, None] + sum(weight[:, k, None] * padded[:, :, k : k + length] for k in range(4))
        return {"result": F.silu(total).to(x.dtype)}

    x = torch.randn(2, 768, max(n // 768, 8)).bfloat16()
    args = {"x": x, "weight": 0.5 * torch.randn(768, 4), "bias": torch.randn(768)}
    table = {"outputs": {"result": "x.shape"}, "threads": ["x.shape[2]", "x.shape[1]", "x.shape[0]"]}
    return operator(args, table | {"block": [128, 1, 1]}, reference, ("x", "weight", "bias"))


def shifted_windows(n: int) -> Case:
    def reference(x, side, shift):
        batch, height, width, channels = x.shape
        cut = x.roll((-shift, -shift), (1, 2)).view(batch, height // side, side, width // side, side, channels)
        return {"result": cut.transpose(2, 3).reshape(-1, side * side, channels)}

    args = {"x": torch.randn(max(2 * n // (56 * 56 * 96), 2), 56, 56, 96).bfloat16(), "side": 7, "shift": 3}
    table = {
        "outputs": {
            "result": ["x.shape[0] * (x.shape[1] // side) * (x.shape[2] // side)", "side * side", "x.shape[3]"]
        },
        "threads": "x.numel()",
        "require": "x.shape[1] % side == 0 and x.shape[2] % side == 0",
    }
    return operator(args, table, reference, ("x",))


FUNCTIONS = (covariance, snake, composite, dynamic_tanh, quantise_rows)
KERNELS = (state_update, roi_align, route_experts, causal_conv, shifted_windows)
CASES = {make.__name__: make for make in FUNCTIONS + KERNELS}
