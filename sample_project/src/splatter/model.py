"""The splats as a torch module, and the loop that fits them."""

import math
from collections.abc import Iterator

import torch
from torch import nn

from . import ops
from .rendering import render


class Splats(nn.Module):
    """Starts as confetti: random places, shapes and colours, with the small splats in front."""

    def __init__(self, count: int, height: int, width: int) -> None:
        super().__init__()
        self.height, self.width = height, width
        spacing = math.sqrt(height * width / count)
        scales = spacing * torch.linspace(0.2, 0.8, count)
        self.centres = nn.Parameter(torch.rand(count, 2) * torch.tensor([width, height]))
        self.log_scales = nn.Parameter(scales.log()[:, None] + 0.2 * torch.randn(count, 2))
        self.angles = nn.Parameter(math.pi * torch.rand(count))
        self.colour_logits = nn.Parameter(1.5 * torch.randn(count, 4))

    def forward(self) -> torch.Tensor:
        splats = ops.activate(self.centres, self.log_scales, self.angles, self.colour_logits)
        return render(splats, self.height, self.width)


def fit(model: Splats, target: torch.Tensor, steps: int) -> Iterator[float]:
    """Yields the mean squared error at each step."""
    optimizer = torch.optim.AdamW(
        [
            {"params": model.centres, "lr": 0.8},
            {"params": model.log_scales, "lr": 0.08, "weight_decay": 0.1},  # small splats are quick to draw
            {"params": model.angles, "lr": 0.1},
            {"params": model.colour_logits, "lr": 0.25},
        ],
        weight_decay=0,
        betas=(0.9, 0.95),
        eps=1e-15,  # a mean over all pixels gives each splat a tiny gradient
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(), target)
        loss.backward()
        optimizer.step()
        schedule.step()
        yield loss.item()
