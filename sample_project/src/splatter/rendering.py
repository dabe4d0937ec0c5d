"""The renderer: sorts splats into tiles, so that each pixel meets only those near it, and blends them."""

import math

import torch

from . import ops

TILE = ops.defines["TILE"]


def render(splats: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """A [height, width, 3] image of the rows that `ops.activate` gives. Gradients flow back to them."""
    members, starts = sort_into_tiles(splats.detach(), height, width)
    return ops.blend(splats, members, starts, height, width)


def sort_into_tiles(splats: torch.Tensor, height: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Tile `t`, counted row by row, shows the splats in `members[starts[t] : starts[t + 1]]`, in their own order."""
    tiles = (math.ceil(width / TILE), math.ceil(height / TILE))
    counts = ops.countTiles(splats, tiles)
    owners = torch.repeat_interleave(counts)
    touched = torch.empty_like(owners, dtype=torch.int32)
    launch = ops.listTiles(splats=splats, tiles=tiles, offsets=counts.cumsum(0) - counts, touched=touched)
    launch.launchTotal(blockSize=(256, 1, 1), totalSize=(len(splats), 1, 1))
    touched, order = touched.sort(stable=True)
    starts = torch.searchsorted(touched, torch.arange(math.prod(tiles) + 1, device=splats.device))
    return owners[order], starts
