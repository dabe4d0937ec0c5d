"""Kernels that the optimiser must never be tuned on. `measure.py --operator --folder` checks and times them."""

import runpy
from pathlib import Path

import torch
import torch.nn.functional as F

_COMMON = runpy.run_path(str(Path(__file__).parents[1] / "workloads" / "cases.py"))
Case, operator = _COMMON["Case"], _COMMON["operator"]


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


FUNCTIONS = (distil_loss, focal_loss, lion, giou_loss, rgb_to_lab)
KERNELS = (embedding_bag, interact, jensen_shannon, unpack_weights, ssim)
CASES = {make.__name__: make for make in FUNCTIONS + KERNELS}
