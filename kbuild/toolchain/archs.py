"""GPU architectures, in TORCH_CUDA_ARCH_LIST's spellings."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kbuild.diagnostics import Span, error, suggest
from kbuild.toolchain.cuda import Nvcc
from kbuild.toolchain.processors import own_machine

# One for each family from Turing on: code for 8.0 runs on 8.6 and 8.9. The last that nvcc knows also gets PTX.
_DEFAULT = "7.5 8.0 9.0 10.0 12.0"
_JETSONS = "8.7 11.0"  # Orin and Thor, which run only code that was built for them
_OLDEST_MAJOR = 7  # generated kernels use __grid_constant__
_NAMED = {
    "Maxwell": "5.0 5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
    "Rubin": "10.7+PTX",
}


class Arch(NamedTuple):
    major: int
    minor: int
    suffix: str = ""
    ptx: bool = False
    span: Span | None = None

    @property
    def code(self) -> str:
        return f"{self.major}{self.minor}{self.suffix}"

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}{self.suffix}{'+PTX' if self.ptx else ''}"


def parse_archs(text: str, span: Span | None = None) -> list[Arch]:
    archs = []
    for word in re.findall(r"[^\s;,]+", text):
        found = re.fullmatch(r"([0-9]{1,2})\.([0-9])([af]?)(\+PTX)?", word)
        if word in _NAMED:
            archs += parse_archs(_NAMED[word], span)
        elif found:
            archs.append(Arch(int(found[1]), int(found[2]), found[3], bool(found[4]), span))
        else:
            number = re.fullmatch(r"(?:sm_|compute_)?([0-9]+)([0-9][af]?)", word)
            near = f"did you mean `{number[1]}.{number[2]}`?" if number else suggest(word, _NAMED)
            raise error(f"`{word}` is not a GPU architecture", span, near or "write one as 8.0, 9.0a or 12.0+PTX")
    return archs


def known_archs(nvcc: Nvcc) -> list[Arch]:
    return sorted(parse_archs(" ".join(re.sub(r"([0-9][a-z]?)$", r".\1", code) for code in nvcc.architectures)))


def choose_archs(asked: Sequence[Arch], nvcc: Nvcc, machine: str | None = None) -> list[Arch]:
    """The architectures to build for `machine`, by default this one: checked against nvcc, sorted, and each once."""
    machine = machine or own_machine()
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if not asked and listed == "native":
        return archs_for_gpus(visible_gpus(), nvcc) or _default(nvcc, machine)
    chosen: dict[str, Arch] = {}
    for arch in asked or parse_archs(listed) or _default(nvcc, machine):
        if arch.code not in nvcc.architectures:
            known = ", ".join(map(str, known_archs(nvcc)))
            raise error(f"nvcc {nvcc.version} cannot build for architecture {arch}", arch.span, f"it knows {known}")
        if arch.major < _OLDEST_MAJOR:
            raise error(f"architecture {arch} is too old: kernels need {_OLDEST_MAJOR}.0 or later", arch.span)
        if arch.ptx or arch.code not in chosen:
            chosen[arch.code] = arch._replace(span=None)
    return sorted(chosen.values())


def _default(nvcc: Nvcc, machine: str) -> list[Arch]:
    usual = parse_archs(f"{_DEFAULT} {_JETSONS}" if machine == "aarch64" else _DEFAULT)
    *older, newest = sorted(arch for arch in usual if arch.code in nvcc.architectures)
    return [*older, newest._replace(ptx=True)]


def visible_gpus() -> list[Arch]:
    import torch

    count = torch.cuda.device_count() if torch.version.cuda and torch.cuda.is_available() else 0
    return sorted({Arch(*torch.cuda.get_device_capability(index)) for index in range(count)})


def archs_for_gpus(gpus: Iterable[Arch], nvcc: Nvcc) -> list[Arch]:
    """The architectures that serve these GPUs. One that is newer than nvcc gets the newest PTX that it can run."""
    general = [arch for arch in known_archs(nvcc) if not arch.suffix]
    chosen = []
    for gpu in gpus:
        older = [arch._replace(ptx=True) for arch in general if arch < gpu]
        chosen.append(gpu if gpu in general or not older else older[-1])
    return chosen


def gencode_flags(archs: Iterable[Arch]) -> list[str]:
    flags = []
    for arch in archs:
        flags.append(f"-gencode=arch=compute_{arch.code},code=sm_{arch.code}")
        if arch.ptx:
            flags.append(f"-gencode=arch=compute_{arch.code},code=compute_{arch.code}")
    return flags
