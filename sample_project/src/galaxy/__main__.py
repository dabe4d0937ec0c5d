"""Runs the collision and draws it."""

import torch

from . import Stars, colliding_discs, ops

SHADES = " .:+*#@"
STARS_EACH, STEPS, DURATION = 500, 1000, 0.005


def draw(stars: Stars) -> str:
    counts = ops.density(stars.bodies, 3.0, 24, 72) / stars.bodies[:, 3].min()
    shades = (counts + 1).log2().round().clamp(max=len(SHADES) - 1).int()
    return "\n".join("".join(SHADES[shade] for shade in row).rstrip() for row in shades.tolist()).strip("\n")


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    stars = colliding_discs(STARS_EACH, device)
    before = stars.energy()
    print(f"Before:\n{draw(stars)}\n")
    for _ in range(STEPS):
        stars.step(DURATION)
    print(f"After:\n{draw(stars)}\n")
    print(f"{2 * STARS_EACH} stars, {STEPS} steps on {device}; energy changed by {stars.energy() / before - 1:+.3%}")


main()
