"""The build of torch that a wheel of the torch ABI is tied to."""

from __future__ import annotations

from typing import NamedTuple

from kbuild.plan.extension import Config
from kbuild.toolchain.torch_install import Torch


class Pin(NamedTuple):
    torch: str
    cuda: str | None  # torch's, if the wheel has the CUDA back end

    @classmethod
    def to(cls, torch: Torch, config: Config) -> Pin:
        return cls(torch.version, torch.cuda if "cuda" in config.backends else None)
