"""Arguments for `kbuild bench`, where shapes alone would not do."""

import torch

from . import ops
from .model import Splats
from .rendering import sort_into_tiles


def blend() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int, int]:
    height, width = 384, 512
    model = Splats(4000, height, width)
    splats = ops.activate(model.centres, model.log_scales, model.angles, model.colour_logits).detach()
    return splats, *sort_into_tiles(splats, height, width), height, width
