"""Kernels written with no knowledge of the optimiser, to judge it by. Move one to `fresh` before tuning with it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F


@dataclass
class Case:
    """This holds what measure.py needs of an operator, so the folder works from any place."""

    args: dict
    table: dict
    reference: Callable
    gradients: tuple[str, ...] = ()
    returns: tuple[str, ...] = ("result",)


def modulate(n: int) -> Case:
    def reference(x, scale, shift):
        return {"result": x * (1 + scale) + shift}

    args = {"x": torch.randn(16, max(4 * n // (16 * 1152), 1), 1152).bfloat16()}
    args |= {name: (0.3 * torch.randn(16, 1, 1152)).bfloat16() for name in ("scale", "shift")}
    return Case(args, {}, reference, ("x", "scale", "shift"))


def grpo_loss(n: int) -> Case:
    def reference(log_prob, old_log_prob, frozen_log_prob, advantage, mask, epsilon, beta):
        ratio = (log_prob - old_log_prob).exp()
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - epsilon, 1 + epsilon) * advantage)
        gap = frozen_log_prob - log_prob
        return {"result": (beta * (gap.exp() - gap - 1) - gain) * mask}

    rows, tokens = max(n // 3000, 1), 3000
    log_prob = -1 - 4 * torch.rand(rows, tokens)
    args = {
        "log_prob": log_prob,
        "old_log_prob": log_prob + 0.15 * torch.randn_like(log_prob),
        "frozen_log_prob": log_prob + 0.3 * torch.randn_like(log_prob),
        "advantage": torch.randn(rows, 1),
        "mask": torch.arange(tokens) < torch.randint(tokens // 2, tokens + 1, (rows, 1)),
    }
    return Case(args | {"epsilon": 0.2, "beta": 0.04}, {}, reference, ("log_prob",))


def poly_norm(n: int) -> Case:
    def reference(x, weight, bias, eps):
        def norm(u):
            return u * torch.rsqrt(u.square().mean(-1, keepdim=True) + eps)

        v = x.float()
        return {"result": (weight[0] * norm(v**3) + weight[1] * norm(v**2) + weight[2] * norm(v) + bias).to(x.dtype)}

    x = torch.randn(max(4 * n // 2048, 1), 2048).bfloat16()
    args = {"x": x, "weight": torch.tensor([0.3, 0.35, 0.4]), "bias": torch.tensor(0.1), "eps": 1e-6}
    return Case(args, {"outputs": {"result": "x.shape"}}, reference, ("x", "weight", "bias"))


def merge_attention(n: int) -> Case:
    def reference(prefix, prefix_lse, suffix, suffix_lse):
        lse = torch.logaddexp(prefix_lse, suffix_lse)
        result = prefix * (prefix_lse - lse).exp()[..., None] + suffix * (suffix_lse - lse).exp()[..., None]
        return {"lse": lse, "result": result.to(prefix.dtype)}

    shape = (max(3 * n // (32 * 128), 1), 32)
    args = {name: torch.randn(*shape, 128).half() for name in ("prefix", "suffix")}
    args |= {name: 5 + 2 * torch.randn(shape) for name in ("prefix_lse", "suffix_lse")}
    table = {"outputs": {"result": "prefix.shape"}, "require": "prefix.shape == suffix.shape"}
    return Case(args, table, reference, returns=("lse", "result"))


def face_normals(n: int) -> Case:
    def reference(vertices, face):
        a, b, c = vertices[face].unbind(1)
        normal = torch.linalg.cross(b - a, c - a)
        return {"result": F.normalize(normal, dim=1, eps=1e-6), "area": 0.5 * normal.norm(dim=1)}

    # The mesh is a rough terrain with two triangles in each cell.
    side = int((n / 6) ** 0.5)
    steps = torch.arange(float(side))
    vertices = F.pad(torch.cartesian_prod(steps, steps), (0, 1)) + 0.4 * torch.rand(side * side, 3)
    cells = torch.arange(side * side).view(side, side)[:-1, :-1].reshape(-1, 1)
    face = (cells + torch.tensor([0, side, 1, 1, side, side + 1])).view(-1, 3)
    return Case({"vertices": vertices, "face": face}, {}, reference, ("vertices",), ("result", "area"))


def bilateral(n: int) -> Case:
    def reference(image, sigma_colour, sigma_space):
        patches = F.pad(image, (2, 2, 2, 2), mode="reflect").unfold(2, 5, 1).unfold(3, 5, 1)
        colour = (patches - image[..., None, None]).square().sum(1, keepdim=True) / sigma_colour**2
        steps = torch.arange(-2, 3, device=image.device, dtype=image.dtype).square()
        weight = torch.exp(-0.5 * (colour + (steps[:, None] + steps) / sigma_space**2))
        return {"result": (patches * weight).sum((-2, -1)) / weight.sum((-2, -1))}

    height = int((n / 12) ** 0.5)
    args = {"image": torch.rand(4, 3, height, height * 4 // 3), "sigma_colour": 0.4, "sigma_space": 1.5}
    table = {
        "outputs": {"result": "image.shape"},
        "threads": ["image.shape[3]", "image.shape[2]", "image.shape[0]"],
        "require": ["image.ndim == 4", "image.shape[1] == 3"],
    }
    return Case(args, table, reference, ("image",))


def upfirdn(n: int) -> Case:
    def reference(image, taps, up, down, pad):
        batch, channels, height, width = image.shape
        spread = F.pad(image[:, :, :, None, :, None], (0, up - 1, 0, 0, 0, up - 1))
        spread = spread.reshape(batch, channels, height * up, width * up)
        after = taps.shape[0] - 1 - pad
        weight = taps.flip(0, 1).to(image.dtype).expand(channels, 1, -1, -1)
        return {"result": F.conv2d(F.pad(spread, (pad, after, pad, after)), weight, stride=down, groups=channels)}

    side = int((1.5 * n / (4 * 64)) ** 0.5)
    line = torch.tensor([1.0, 3.0, 3.0, 1.0]) / 4
    args = {"image": torch.randn(4, 64, side, side).half(), "taps": torch.outer(line, line)}
    sides = [f"ceildiv(image.shape[{axis}] * up, down)" for axis in (2, 3)]
    table = {"outputs": {"result": ["image.shape[0]", "image.shape[1]", *sides]}, "threads": "result.numel()"}
    return Case(args | {"up": 2, "down": 1, "pad": 2}, table, reference, ("image",))


def edge_softmax(n: int) -> Case:
    def reference(scores, offsets):
        node = torch.repeat_interleave(offsets.diff(), output_size=scores.shape[0])
        zeros = scores.new_zeros(offsets.shape[0] - 1, scores.shape[1])
        top = zeros.scatter_reduce(0, node[:, None].expand_as(scores), scores.detach(), "amax", include_self=False)
        weight = (scores - top[node]).exp()
        return {"result": weight / zeros.index_add(0, node, weight)[node]}

    # Degrees vary widely around a mean of 16, and some nodes have no edges.
    edges = n // 4
    cuts = torch.randint(edges + 1, (edges // 16,)).sort().values
    offsets = torch.cat([torch.tensor([0]), cuts, torch.tensor([edges])])
    table = {"outputs": {"result": "scores.shape"}, "threads": "(offsets.shape[0] - 1) * scores.shape[1]"}
    return Case({"scores": 2 * torch.randn(edges, 8), "offsets": offsets}, table, reference, ("scores",))


def paged_cache(n: int) -> Case:
    def reference(key, value, slots, key_cache, value_cache):
        page, place = slots // key_cache.shape[1], slots % key_cache.shape[1]
        key_cache[page, place] = key
        value_cache[page, place] = value
        return {"key_cache": key_cache, "value_cache": value_cache}

    tokens = max(2 * n // (8 * 128), 1)
    pages = tokens // 8 + 2
    args = {name: torch.randn(tokens, 8, 128).bfloat16() for name in ("key", "value")}
    args["slots"] = (16 * torch.randperm(pages)[:, None] + torch.arange(16)).flatten()[:tokens]
    args |= {name: torch.randn(pages, 16, 8, 128).bfloat16() for name in ("key_cache", "value_cache")}
    return Case(args, {"grid": "key.shape[0]", "block": 512, "require": "key.shape == value.shape"}, reference)


def ray_boxes(n: int) -> Case:
    def reference(origins, directions, boxes, near, far):
        a = (boxes[:, :3] - origins[:, None]) / directions[:, None]
        b = (boxes[:, 3:] - origins[:, None]) / directions[:, None]
        enter = torch.minimum(a, b).amax(-1).clamp(min=near)
        leave = torch.maximum(a, b).amin(-1).clamp(max=far)
        hit = enter < leave
        return {"enter": torch.where(hit, enter, far), "leave": torch.where(hit, leave, far), "hit": hit}

    # The boxes are the nested levels of an occupancy grid.
    boxes = 2.0 ** torch.arange(4.0)[:, None] * torch.tensor([-1.0, -1.0, -1.0, 1.0, 1.0, 1.0])
    origins = 3 * torch.randn(n // 4, 3)
    directions = F.normalize(2 * torch.randn_like(origins) - origins, dim=1)
    args = {"origins": origins, "directions": directions, "boxes": boxes, "near": 0.05, "far": 20.0}
    returns = ("enter", "leave", "hit")
    outputs = {name: ["origins.shape[0]", "boxes.shape[0]"] for name in returns}
    return Case(args, {"outputs": outputs, "threads": "origins.shape[0] * boxes.shape[0]"}, reference, returns=returns)


FUNCTIONS = (modulate, grpo_loss, poly_norm, merge_attention, face_normals)
KERNELS = (bilateral, upfirdn, edge_softmax, paged_cache, ray_boxes)
CASES = {make.__name__: make for make in FUNCTIONS + KERNELS}
