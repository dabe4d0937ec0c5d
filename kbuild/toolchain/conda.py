"""Installs a CUDA toolkit from conda-forge into the cache. PyPI has no nvcc before CUDA 13."""

from __future__ import annotations

import os
from pathlib import Path

from kbuild.diagnostics import UserError, error
from kbuild.engine.cache import cache_folder, private_folder
from kbuild.engine.lock import locked
from kbuild.engine.probes import ask, which
from kbuild.engine.steps import Observer
from kbuild.toolchain.cuda_versions import version_in

_TOOLKITS = "toolkits"
_PREFIX = "prefix"
_COMPLETE = "complete"  # beside the prefix, once the installer has succeeded


def find_installer() -> str | None:
    """micromamba, mamba or conda. A shell that has them only as functions names the program in a variable."""
    names = ["micromamba", "mamba", os.environ.get("MAMBA_EXE"), "conda", os.environ.get("CONDA_EXE")]
    return next(filter(None, (which(name) for name in names if name)), None)


def installed_toolkits() -> list[Path]:
    folder = cache_folder() / _TOOLKITS
    if not os.path.isdir(folder) or folder.stat().st_uid != os.geteuid():  # noqa: PTH112 - the cache may be unreadable
        return []
    markers = sorted(folder.glob(f"*/{_COMPLETE}"), key=_version_rank, reverse=True)
    return [marker.with_name(_PREFIX) for marker in markers]


def _version_rank(marker: Path) -> list[float]:
    """A toolkit's sort key. `cuda-12` was the newest 12 when it was installed, so it ranks above `cuda-12.4`."""
    return [*version_in(marker.parent), float("inf")]


def install_toolkit(version: str, installer: str, observer: Observer) -> None:
    import shutil

    folder = private_folder(_TOOLKITS) / f"cuda-{version}"
    with locked(folder, observer):
        if (folder / _COMPLETE).exists() and (folder / _PREFIX / "bin/nvcc").exists():
            return  # another build was quicker
        observer.installing(f"CUDA {version} from conda-forge in {folder}")
        (folder / _COMPLETE).unlink(missing_ok=True)
        shutil.rmtree(folder / _PREFIX, ignore_errors=True)
        source = ["--override-channels", "--channel", "conda-forge", f"cuda-nvcc={version}"]
        try:
            ask(installer, "create", "--yes", "--prefix", str(folder / _PREFIX), *source)
        except UserError as problem:
            advice = f"check the version and the network, or install CUDA {version} yourself and set CUDA_HOME"
            raise error(f"cannot install CUDA {version}: {problem.diagnostics[0].message}", help=advice) from None
        (folder / _COMPLETE).touch()
