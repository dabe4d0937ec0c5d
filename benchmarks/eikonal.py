"""Times a step whose loss holds a gradient, beside eager torch: a hash grid's distance field with an eikonal term."""

import argparse
import itertools
import time
from functools import partial

import torch

import kbuild
from kbuild.bench.timing import median_seconds

SOURCE = """
[Differentiable] void encode(float3 point, uniform DiffTensorView<float2> table, DiffTensorView<float2> features)
{
    for (uint level = 0; level < table.size(0); level++)
    {
        float3 scaled = point * float(4 << level), within = frac(scaled);
        float3 weight = within * within * (3 - 2 * within);
        uint3 cell = uint3(scaled);
        float2 sum = 0;
        [ForceUnroll] for (uint corner = 0; corner < 8; corner++)
        {
            uint3 side = uint3(corner & 1, corner >> 1 & 1, corner >> 2), at = cell + side;
            float3 share = select(side == 1, weight, 1 - weight);
            uint hash = at.x ^ at.y * 2654435761u ^ at.z * 805459861u;
            sum += share.x * share.y * share.z * table[level, hash % table.size(1)];
        }
        features[level] = sum;
    }
}
"""
ENTRY_POINT = {"outputs": {"features": ["table.shape[0]", 2]}}
LEVELS, ENTRIES = 8, 1 << 16


def encode(point: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """The same, with one gather for all the levels and corners."""
    levels = torch.arange(len(table), device=point.device)
    sides = torch.tensor([each[::-1] for each in itertools.product((0, 1), repeat=3)], device=point.device)
    scaled = point[:, None] * (4 << levels)[:, None]
    within = scaled.frac()
    weight = (within * within * (3 - 2 * within))[:, :, None]
    x, y, z = (scaled.long()[:, :, None] + sides).unbind(-1)
    rows = levels[:, None] * table.shape[1] + (x ^ y * 2654435761 ^ z * 805459861) % table.shape[1]
    a, b, c = torch.where(sides == 1, weight, 1 - weight).unbind(-1)
    corners = table.flatten(0, 1).index_select(0, rows.flatten()).view(*rows.shape, 2)
    return ((a * b * c)[..., None] * corners).sum(2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--points", type=int, nargs="+", default=[1 << 10, 1 << 16, 1 << 18])
    options = parser.parse_args()
    for is_twice in (False, True):
        start = time.perf_counter()
        ops = kbuild.load(source=SOURCE, entry_points={"encode": ENTRY_POINT | {"second-derivative": is_twice}})
        print(f"built with second-derivative = {str(is_twice).lower()} in {time.perf_counter() - start:.1f} s")
    table = (0.1 * torch.randn(LEVELS, ENTRIES, 2, device=options.device)).requires_grad_()
    head = torch.randn(2 * LEVELS, device=options.device).requires_grad_()
    print(f"{'points':>8}{'kbuild, ms':>12}{'torch, ms':>12}{'ratio':>8}")
    for count in options.points:
        points = torch.rand(count, 3, device=options.device).requires_grad_()

        def step(encoder, points=points):
            distance = encoder(points, table).flatten(1) @ head
            (slope,) = torch.autograd.grad(distance.sum(), points, create_graph=True)
            loss = distance.abs().mean() + (slope.norm(dim=1) - 1).square().mean()
            return torch.autograd.grad(loss, (table, head))

        for got, expected in zip(step(ops.encode), step(encode), strict=True):
            assert (got - expected).norm() < 1e-3 * expected.norm()
        ours, theirs = (
            median_seconds(options.device, lambda: None, partial(step, each)) for each in (ops.encode, encode)
        )
        print(f"{count:8}{1e3 * ours:12.2f}{1e3 * theirs:12.2f}{theirs / ours:8.1f}")


if __name__ == "__main__":
    main()
