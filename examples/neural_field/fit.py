"""Fits a picture with a hash grid and a fused network, and writes what the field shows as it learns."""

import argparse
import math
import time
from pathlib import Path

import numpy
import torch
from PIL import Image
from rich.progress import track

import kbuild

LEVELS, WIDTH = 16, 64  # as in field.slang


class Field(torch.nn.Module):
    def __init__(self, resolution: int, entries: int) -> None:
        super().__init__()
        self.table = torch.nn.Parameter(torch.empty(LEVELS, entries, 2).uniform_(-1e-4, 1e-4))
        self.register_buffer("sides", torch.logspace(3, math.log2(resolution), LEVELS, base=2).int())
        widths = [(2 * LEVELS, WIDTH), (WIDTH, WIDTH), (WIDTH, 3)]
        self.layers = torch.nn.ModuleList(torch.nn.Linear(*each) for each in widths)
        self.field = kbuild.load(Path(__file__).parent).ops.field

    def forward(self, positions: torch.Tensor) -> torch.Tensor:
        layers = [{"weight": each.weight, "bias": each.bias} for each in self.layers]
        return self.field(positions, self.table, self.sides, *layers)


def pixel_centres(height: int, width: int) -> torch.Tensor:
    across, down = ((torch.arange(length) + 0.5) / length for length in (width, height))
    return torch.stack(torch.meshgrid(across, down, indexing="xy"), -1)


def julia_set(size: int) -> torch.Tensor:
    z, steps = torch.view_as_complex(3 * pixel_centres(size, size) - 1.5), torch.zeros(size, size)
    for _ in range(60):
        is_inside = z.abs() < 2
        z, steps = torch.where(is_inside, z * z + (-0.8 + 0.156j), z), steps + is_inside
    return 0.5 - 0.5 * torch.cos(steps.sqrt()[..., None] * torch.tensor([0.5, 0.7, 1.1]))


def train_step(model, optimiser: torch.optim.Optimizer, positions: torch.Tensor, colours: torch.Tensor) -> None:
    optimiser.zero_grad()
    torch.nn.functional.mse_loss(model(positions), colours).backward()
    optimiser.step()


def optimiser_for(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), lr=1e-2, betas=(0.9, 0.99), eps=1e-15, fused=True)


def save(picture: torch.Tensor, path: Path) -> None:
    Image.fromarray((255 * picture.clamp(0, 1)).round().byte().cpu().numpy()).save(path)


def main() -> None:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", type=Path, help="the default is a Julia set")
    parser.add_argument("--size", type=int, default=1024 if has_gpu else 192, help="of the Julia set")
    parser.add_argument("--steps", type=int, default=1000 if has_gpu else 200)
    parser.add_argument("--batch", type=int, default=1 << 18 if has_gpu else 1 << 13)
    parser.add_argument("--output", type=Path, default=Path("pictures"))
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_default_device("cuda" if has_gpu else "cpu")
    if options.picture:
        target = torch.tensor(numpy.array(Image.open(options.picture).convert("RGB"))) / 255
    else:
        target = julia_set(options.size)
    options.output.mkdir(parents=True, exist_ok=True)
    save(target, options.output / "target.png")

    positions = pixel_centres(*target.shape[:2])
    model = Field(max(target.shape), entries=1 << 18 if has_gpu else 1 << 14)
    optimiser, began = optimiser_for(model), time.perf_counter()
    for step in track(range(1, options.steps + 1), "Fitting"):
        chosen = torch.randint(positions[..., 0].numel(), (options.batch,))
        train_step(model, optimiser, positions.flatten(0, 1)[chosen], target.flatten(0, 1)[chosen])
        if step in (10, 30, 100, 300, options.steps):
            with torch.no_grad():
                picture = model(positions)
            save(picture, options.output / f"step-{step}.png")
            decibels = -10 * (picture - target).square().mean().log10().item()
            print(f"step {step}: {decibels:.1f} dB after {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    main()
