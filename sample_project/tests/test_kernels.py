"""The kernels against the same sums in plain PyTorch. `check` runs on each device, and compares gradients too."""

import math

import pytest
import torch
from splatter import Splats, ops, render
from splatter.rendering import sort_into_tiles

from kbuild.testing import check

BLUR, REACH = 0.1, 2.5
HEIGHT, WIDTH = 21, 30  # not whole tiles


def activate(centres, log_scales, angles, colour_logits):
    rotations = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], 1).view(-1, 2, 2)
    covariances = rotations @ torch.diag_embed(log_scales.exp().square() + BLUR) @ rotations.mT
    conics = covariances.inverse().flatten(1)[:, [0, 1, 3]]
    return torch.cat([centres, conics, colour_logits.sigmoid()], 1)


def blend(splats, members, starts, height, width):
    """With no tiles: every pixel meets every splat."""
    y, x = (torch.arange(size, device=splats.device) + 0.5 for size in (height, width))
    image, light = splats.new_zeros(height, width, 3), splats.new_ones(height, width)
    for splat in splats:
        dx, dy = x - splat[0], y[:, None] - splat[1]
        distance_squared = splat[2] * dx * dx + 2 * splat[3] * dx * dy + splat[4] * dy * dy
        alpha = splat[8] * (torch.exp(-distance_squared / 2) - math.exp(-(REACH**2) / 2)).relu()
        image = image + (light * alpha)[..., None] * splat[5:8]
        light = light * (1 - alpha)
    return image


@pytest.fixture
def parameters():
    return [parameter.detach() for parameter in Splats(40, HEIGHT, WIDTH).parameters()]


def test_activate(parameters):
    check(ops.activate, activate, *parameters)


def test_blend(parameters):
    splats = activate(*parameters)
    check(ops.blend, blend, splats, *sort_into_tiles(splats, HEIGHT, WIDTH), HEIGHT, WIDTH)


def test_a_splat_is_listed_only_in_the_tiles_that_it_touches(device):
    centres = torch.tensor([[8.0, 4.0], [-50.0, 4.0], [12.0, 4.0], [12.0, 12.0]])
    splats = activate(centres, torch.zeros(4, 2), torch.zeros(4), torch.zeros(4, 4)).to(device)
    members, starts = sort_into_tiles(splats, 16, 16)
    assert [tile.tolist() for tile in members.split(starts.diff().tolist())] == [[0], [0, 2], [], [3]]


def test_splats_outside_the_image_leave_it_black(parameters, device):
    splats = activate(*parameters).to(device)
    splats[:, 0] += 1000
    assert render(splats, HEIGHT, WIDTH).count_nonzero() == 0


def test_a_wrong_shape_is_refused(parameters):
    with pytest.raises(RuntimeError, match=r"angles\.shape"):
        ops.activate(*parameters[:2], torch.zeros(3), parameters[3])
