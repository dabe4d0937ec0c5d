"""What the torch ABI needs to know about the installed torch, read from its files: importing it takes seconds."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

from kbuild.diagnostics import error
from kbuild.engine.probes import Probe, Remember
from kbuild.toolchain.cxx import installation

LIBRARIES = ("c10", "torch", "torch_cpu", "torch_python")


class Torch(NamedTuple):
    folder: Path
    version: str
    standard: int  # of C++
    cxx11_abi: bool
    identity: str
    cuda: str | None = None  # the version that it was built with

    @property
    def include_dirs(self) -> list[Path]:
        """The folders of torch's headers. Its own pybind11 is preferred, since its libraries were built with that."""
        include = self.folder / "include"
        folders = [include, include / "torch/csrc/api/include"]
        prefix = (self.folder / "lib/libc10.so").resolve().parent.parent
        if (prefix / "conda-meta").is_dir():  # conda keeps the libraries and their headers outside the package
            include = prefix / "include"
            folders += [include, include / "torch/csrc/api/include"]
        if not (include / "pybind11").is_dir():
            import pybind11

            folders.append(Path(pybind11.get_include()))
        return folders


def find_torch(remember: Remember) -> Torch:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        raise error("building for the torch ABI needs torch", help="install torch, or use the stable ABI")
    folder = Path(spec.origin).parent
    return Torch(folder, **remember(str(folder), partial(_probe, folder)))


def torch_cuda_version(toolkit: Literal["cuda", "hip"] = "cuda") -> str | None:
    """The CUDA, or ROCm's HIP, that the installed torch was built with; None if there is no such torch."""
    with suppress(OSError, ValueError):
        spec = find_spec("torch")
        if spec and spec.origin:
            return _cuda_version(Path(spec.origin).parent, toolkit)
    return None


def _cuda_version(folder: Path, toolkit: str = "cuda") -> str | None:
    found = re.search(rf"^{toolkit}\b.*= ['\"]([0-9][0-9.]*)", (folder / "version.py").read_text(), re.M)
    return found[1] if found else None


def _probe(folder: Path) -> Probe:
    watched = [folder / "version.py", *(folder / "lib" / f"lib{name}.so" for name in LIBRARIES)]
    version = re.search(r"^__version__ = ['\"](.+)['\"]", watched[0].read_text(), re.M)
    if version is None:
        raise error(f"cannot tell torch's version from {watched[0]}")
    config = folder / "share/cmake/Torch/TorchConfig.cmake"
    standard = re.search(r"CXX_STANDARD (\d+)", config.read_text()) if config.exists() else None
    paths = list(map(str, watched))
    facts = {
        "version": version[1],
        "standard": int(standard[1]) if standard else 20,
        "cxx11_abi": b"NSt7__cxx1112basic_string" in (folder / "lib/libc10.so").read_bytes(),
        "identity": installation(paths),
        "cuda": _cuda_version(folder),
    }
    return Probe(facts, paths)
