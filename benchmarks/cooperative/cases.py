"""Kernels whose threads work together, with generated derivatives. `measure.py --folder` checks and times them."""

import runpy
from pathlib import Path

import torch
import torch.nn.functional as F

_COMMON = runpy.run_path(str(Path(__file__).parents[1] / "workloads" / "cases.py"))
Case, line, poison = _COMMON["Case"], _COMMON["line"], _COMMON["poison"]


def layernorm(n: int) -> Case:
    def reference(x, weight, bias, result):
        return {"result": F.layer_norm(x, x.shape[1:], weight, bias)}

    rows = max(n // 1024, 1)
    args = {
        "x": torch.randn(rows, 2048),
        "weight": torch.randn(2048),
        "bias": torch.randn(2048),
        "result": poison(rows, 2048),
    }
    return Case(args, (256, 1, 1), (rows, 1, 1), reference, ("x", "weight", "bias"))


def crossentropy(n: int) -> Case:
    def reference(logits, labels, ignore, result):
        return {"result": F.cross_entropy(logits, labels, ignore_index=ignore, reduction="none")}

    rows, classes = max(n // 8192, 4), 32000
    labels = torch.randint(classes, (rows,))
    labels[1::16] = -100
    args = {"logits": 2 * torch.randn(rows, classes), "labels": labels, "ignore": -100, "result": poison(rows)}
    return Case(args, (512, 1, 1), (rows, 1, 1), reference, ("logits",))


def groupnorm(n: int) -> Case:
    def reference(x, gain, result):
        return {"result": F.group_norm(x, 32, gain)}

    images = max(n // 65536, 1)
    args = {"x": torch.randn(images, 128, 1024), "gain": torch.randn(128), "result": poison(images, 128, 1024)}
    return Case(args, (256, 1, 1), (32, images, 1), reference, ("x", "gain"))


def matmul(n: int) -> Case:
    def reference(a, b, result):
        return {"result": a @ b}

    side = int(n**0.5)
    args = {"a": torch.randn(side, side // 2), "b": torch.randn(side // 2, side), "result": poison(side, side)}
    return Case(args, (16, 16, 1), (-(-side // 64), -(-side // 64), 1), reference, ("a", "b"))


def scatter(n: int) -> Case:
    def reference(features, index, counts, result):
        return {"result": result.index_add(0, index, features / counts[index, None])}

    points = n // 16
    voxels = max(points // 8, 1)
    index = torch.randint(voxels, (points,))
    counts = torch.bincount(index, minlength=voxels).clamp(min=1).float()
    args = {"features": torch.randn(points, 32), "index": index, "counts": counts, "result": torch.zeros(voxels, 32)}
    return Case(args, *line(points * 32), reference, ("features",))


def softmax(n: int) -> Case:
    def reference(x, result):
        return {"result": x.softmax(1)}

    rows = max(n // 1024, 1)
    return Case(
        {"x": torch.randn(rows, 2000), "result": poison(rows, 2000)}, (256, 1, 1), (rows, 1, 1), reference, ("x",)
    )


def attention(n: int) -> Case:
    def reference(q, k, v, result):
        scores = (q @ k.mT / 4).masked_fill(torch.ones_like(q[0] @ k[0].T, dtype=torch.bool).triu(1), -torch.inf)
        return {"result": scores.softmax(-1) @ v}

    heads, length = max(n // 65536, 2), min(n // 48, 1000)
    args = {name: torch.randn(heads, length, 16) for name in "qkv"} | {"result": poison(heads, length, 16)}
    return Case(args, (32, 1, 1), (-(-length // 32), heads, 1), reference, ("q", "k", "v"))


CASES = dict.fromkeys(["layernorm", "layernorm_by_hand", "layernorm_built_in"], layernorm)
CASES |= {make.__name__: make for make in (crossentropy, groupnorm, matmul, scatter, softmax, attention)}
