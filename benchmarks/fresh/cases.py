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


def distil_loss(n: int) -> Case:
    def reference(student, teacher, temperature):
        s, t = (F.log_softmax(each.float() / temperature, 1) for each in (student, teacher))
        return {"result": F.kl_div(s, t, reduction="none", log_target=True).sum(1) * temperature**2}

    shape = (max(2 * n // 150, 1), 150)
    args = {"student": (3 * torch.randn(shape)).bfloat16(), "teacher": (3 * torch.randn(shape)).bfloat16()}
    table = {"require": "student.shape == teacher.shape"}
    return operator(args | {"temperature": 2.0}, table, reference, ("student",))


def focal_loss(n: int) -> Case:
    def reference(logit, target, alpha, gamma):
        p = logit.sigmoid()
        entropy = F.binary_cross_entropy_with_logits(logit, target, reduction="none")
        miss = p * (1 - target) + (1 - p) * target
        return {"result": (alpha * target + (1 - alpha) * (1 - target)) * entropy * miss**gamma}

    shape = (max(2 * n // 91, 1), 91)
    args = {"logit": 2 * torch.randn(shape) - 2, "target": (torch.rand(shape) < 0.02).float()}
    return operator(args | {"alpha": 0.25, "gamma": 2.0}, {}, reference, ("logit",))


def lion(n: int) -> Case:
    def reference(param, momentum, grad, rate, beta1, beta2, decay):
        g = grad.to(param.dtype)
        param.mul_(1 - rate * decay).sub_(torch.sign(beta1 * momentum + (1 - beta1) * g), alpha=rate)
        momentum.mul_(beta2).add_(g, alpha=1 - beta2)
        return {"param": param, "momentum": momentum}

    shape = (max(n // 2048, 1), 4096)
    args = {"param": 0.02 * torch.randn(shape), "momentum": torch.randn(shape), "grad": torch.randn(shape).bfloat16()}
    return operator(args | {"rate": 3e-3, "beta1": 0.9, "beta2": 0.99, "decay": 0.1}, {}, reference)


def giou_loss(n: int) -> Case:
    def area(low, high):
        side = (high - low).clamp(min=0)
        return side[:, 0] * side[:, 1]

    def reference(box, target):
        (low, high), (target_low, target_high) = box.chunk(2, 1), target.chunk(2, 1)
        overlap = area(torch.maximum(low, target_low), torch.minimum(high, target_high))
        together = area(low, high) + area(target_low, target_high) - overlap
        hull = area(torch.minimum(low, target_low), torch.maximum(high, target_high))
        return {"result": 1 - overlap / (together + 1e-7) + (hull - together) / (hull + 1e-7)}

    def boxes():
        low = 0.5 * torch.rand(n // 2, 2)
        return torch.cat([low, low + 0.1 + 0.4 * torch.rand_like(low)], 1)

    return operator({"box": boxes(), "target": boxes()}, {}, reference, ("box",))


def rgb_to_lab(n: int) -> Case:
    def compress(t):
        return torch.where(t > 0.008856, t.clamp(min=0.008856) ** (1 / 3), 7.787 * t + 4 / 29)

    def reference(rgb):
        r, g, b = torch.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92).unbind(-1)
        x = compress((0.412453 * r + 0.357580 * g + 0.180423 * b) / 0.95047)
        y = compress(0.212671 * r + 0.715160 * g + 0.072169 * b)
        z = compress((0.019334 * r + 0.119193 * g + 0.950227 * b) / 1.08883)
        return {"result": torch.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], -1)}

    side = int((n / 12) ** 0.5)
    return operator({"rgb": torch.rand(8, side, side + 3, 3)}, {}, reference, ("rgb",))


def embedding_bag(n: int) -> Case:
    def reference(table, indices, offsets, weights):
        options = {"mode": "sum", "per_sample_weights": weights, "include_last_offset": True}
        return {"result": F.embedding_bag(indices, table, offsets, **options)}

    rows, bags = max(n // 64, 8), max(n // 512, 2)
    offsets = F.pad(torch.randint(0, 25, (bags,)).cumsum(0), (1, 0))
    count = int(offsets[-1])
    indices = (rows * torch.rand(count) ** 3).long().clamp(max=rows - 1)  # A few rows are far more popular.
    args = {"table": torch.randn(rows, 128), "indices": indices, "offsets": offsets, "weights": torch.rand(count)}
    table = {
        "outputs": {"result": ["offsets.shape[0] - 1", "table.shape[1]"]},
        "grid": "ceildiv(offsets.shape[0] - 1, 8)",
        "block": [32, 8],
    }
    return operator(args, table, reference, ("table", "weights"))


def interact(n: int) -> Case:
    def reference(features):
        a, b = torch.tril_indices(27, 27, -1, device=features.device)
        return {"result": torch.cat([features[:, 0], (features @ features.mT)[:, a, b]], 1)}

    args = {"features": torch.randn(max(2 * n // (27 * 64), 1), 27, 64).bfloat16()}
    table = {
        "outputs": {"result": ["features.shape[0]", 64 + 27 * 26 // 2]},
        "grid": "features.shape[0]",
        "block": 128,
        "require": "features.shape[1:] == (27, 64)",
    }
    return operator(args, table, reference, ("features",))


def jensen_shannon(n: int) -> Case:
    def reference(student, teacher, beta):
        log_q, log_p = student.float(), teacher.float()
        q, p = (1 - beta) * log_q.exp(), beta * log_p.exp()
        log_mix = torch.log(p + q)
        return {"result": (p * (log_p - log_mix) + q * (log_q - log_mix)).sum(1)}

    shape = (max(4 * n // 50257, 2), 50257)
    args = {name: (2 * torch.randn(shape)).log_softmax(1).bfloat16() for name in ("student", "teacher")}
    table = {"outputs": {"result": ["student.shape[0]"]}, "grid": "student.shape[0]", "block": 512}
    return operator(args | {"beta": 0.5}, table, reference, ("student",))


def unpack_weights(n: int) -> Case:
    def reference(packed, scales, levels):
        codes = torch.stack([packed >> 4, packed & 15], 1).view(-1, 64).long()
        return {"result": (levels[codes] * scales[:, None]).flatten().bfloat16()}

    groups = max(n // 16, 1)
    levels = torch.erfinv(torch.linspace(-0.94, 0.94, 16))
    packed = torch.randint(256, (32 * groups,), dtype=torch.uint8)
    args = {"packed": packed, "scales": torch.rand(groups), "levels": levels / levels.max()}
    return operator(args, {"outputs": {"result": ["2 * packed.shape[0]"]}, "threads": "packed.shape[0]"}, reference)


def ssim(n: int) -> Case:
    def reference(image, target, window):
        moments = torch.stack([image, target, image * image, target * target, image * target], 1)
        moments = F.conv2d(moments, window.expand(5, 1, 1, 11), padding=(0, 5), groups=5)
        moments = F.conv2d(moments, window[:, None].expand(5, 1, 11, 1), padding=(5, 0), groups=5)
        a, b, aa, bb, ab = moments.unbind(1)
        product, squares = a * b, a * a + b * b
        above = (2 * product + 1e-4) * (2 * (ab - product) + 9e-4)
        return {"result": above / ((squares + 1e-4) * (aa + bb - squares + 9e-4))}

    height = int((n / 9) ** 0.5)
    image = torch.rand(6, height, height * 3 // 2)
    window = torch.softmax(-((torch.arange(11.0) - 5) ** 2) / 4.5, 0)
    args = {"image": image, "target": 0.7 * image + 0.3 * torch.rand_like(image), "window": window}
    table = {"outputs": {"result": "image.shape"}, "threads": ["image.shape[2]", "image.shape[1]", "image.shape[0]"]}
    return operator(args, table | {"block": [16, 16, 1]}, reference, ("image",))


FUNCTIONS = (covariance, snake, composite, dynamic_tanh, quantise_rows)
FUNCTIONS += (distil_loss, focal_loss, lion, giou_loss, rgb_to_lab)
KERNELS = (state_update, roi_align, route_experts, causal_conv, shifted_windows)
KERNELS += (embedding_bag, interact, jensen_shannon, unpack_weights, ssim)
CASES = {make.__name__: make for make in FUNCTIONS + KERNELS}
