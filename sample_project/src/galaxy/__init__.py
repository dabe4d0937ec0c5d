"""Stars under each other's gravity. kbuild adds the module `ops` to this package."""

import math

import torch

from . import ops

_BLOCK = 256


class Stars:
    def __init__(self, bodies: torch.Tensor, velocities: torch.Tensor) -> None:
        """A row of `bodies` is x, y, z and mass."""
        self.bodies = bodies
        self.velocities = velocities

    def step(self, duration: float) -> None:
        """One step of the leapfrog method."""
        _advance(self.bodies, self.velocities, duration / 2)
        _advance(self.velocities, ops.accelerations(self.bodies), duration)
        _advance(self.bodies, self.velocities, duration / 2)

    def energy(self) -> float:
        per_mass = self.velocities.square().sum(1) + ops.potentials(self.bodies)
        return (self.bodies[:, 3] * per_mass).sum().item() / 2


def _advance(state: torch.Tensor, rate: torch.Tensor, duration: float) -> None:
    blocks = math.ceil(len(state) / _BLOCK)
    ops.advance(state=state, rate=rate, duration=duration).launchRaw(blockSize=(_BLOCK, 1, 1), gridSize=(blocks, 1, 1))


def colliding_discs(stars_each: int, device: str) -> Stars:
    """Two spinning discs, each around a heavy core, on course for a near miss."""
    random = torch.Generator().manual_seed(0)
    bodies, velocities = [], []
    for side in (-1, 1):
        radius = 0.2 + 0.6 * torch.rand(stars_each, generator=random)
        angle = 2 * math.pi * torch.rand(stars_each, generator=random)
        mass, speed, flat = torch.full_like(radius, 0.05 / stars_each), radius.rsqrt(), torch.zeros_like(radius)
        radius[0], speed[0], mass[0] = 0, 0, 1
        x, y = radius * angle.cos() + 1.6 * side, radius * angle.sin() + 0.9 * side
        bodies.append(torch.stack([x, y, flat, mass], 1))
        velocities.append(torch.stack([-speed * angle.sin() - 0.45 * side, speed * angle.cos(), flat], 1))
    return Stars(torch.cat(bodies).to(device), torch.cat(velocities).to(device))
