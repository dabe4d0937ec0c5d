"""Fits an image with 2-D Gaussians, and writes pictures from before and after."""

import argparse
import math
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from .model import Splats, fit
from .sunset import sunset


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="splatter", description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, help="the image to fit (default: a sunset)")
    parser.add_argument("--size", type=positive, default=288, help="its longer side, once scaled (%(default)s)")
    parser.add_argument("--splats", type=positive, default=2000, help="how many Gaussians (%(default)s)")
    parser.add_argument("--steps", type=positive, default=150, help="how many optimizer steps (%(default)s)")
    parser.add_argument("--output", type=Path, default="pictures", help="the folder to write to (%(default)s)")
    options = parser.parse_args(arguments)
    try:
        picture = ImageOps.exif_transpose(Image.open(options.image)).convert("RGB") if options.image else sunset()
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as problem:
        parser.error(str(problem))
    picture.thumbnail((options.size, options.size))

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    target = torch.from_numpy(np.array(picture)).to(device) / 255
    model = Splats(options.splats, picture.height, picture.width).to(device)
    before = model().detach()
    print(f"Fitting {options.splats} splats to {picture.width} x {picture.height} pixels on {device}")
    show_progress(fit(model, target, options.steps), options.steps)
    after = model().detach()

    pictures = {"target": target, "before": before, "after": after}
    pictures["comparison"] = torch.cat([target, before, after], dim=1)
    for name, pixels in pictures.items():
        Image.fromarray((255 * pixels).round().clamp(0, 255).byte().cpu().numpy()).save(options.output / f"{name}.png")
    print(f"Wrote {', '.join(f'{name}.png' for name in pictures)} to {options.output}")


def show_progress(errors: Iterable[float], steps: int) -> None:
    began = time.perf_counter()
    for step, error in enumerate(errors, 1):
        if step in (1, steps) or step % math.ceil(steps / 10) == 0:
            bar, decibels = "#" * (20 * step // steps), -10 * math.log10(max(error, 1e-10))
            print(
                f"[{bar:20}] step {step:4}  PSNR {decibels:4.1f} dB  {time.perf_counter() - began:4.1f} s", flush=True
            )


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)
