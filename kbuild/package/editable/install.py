"""Editable installs: `pip install -e` and `kbuild develop`."""

from __future__ import annotations

import json
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from kbuild.diagnostics import error
from kbuild.engine.atomic_files import write_atomically
from kbuild.engine.digests import digest_of
from kbuild.engine.probes import which
from kbuild.engine.steps import Observer
from kbuild.manifest.paths import WORKSPACE
from kbuild.package.building import Overrides
from kbuild.package.editable.rebuilding import built_into
from kbuild.package.settings import setting_flags
from kbuild.package.uv import running_uv
from kbuild.package.wheel.archive import Member, dist_info_of, members_of, wheel_bytes


def write_editable_wheel(root: Path, destination: Path, overrides: Overrides, observer: Observer) -> Path:
    options = {
        "backends": list(overrides.backends),
        "cuda_archs": " ".join(map(str, overrides.cuda_archs)),
        "checked": overrides.checked,
        "cuda_version": overrides.cuda_version,
        "features": list(overrides.features),
    }
    uv_program = running_uv()
    uv = [uv_program, *setting_flags(overrides)] if uv_program else []
    folder = root / WORKSPACE / "editable" / digest_of(options, sys.version_info[:2], sys.abiflags)[:12]
    with built_into(folder, root, overrides, observer) as built:
        package = built.project.import_name
        name = f"_kbuild_editable_{package}"
        places = {each: str(place) for each, place in built.project.python.places.items()}
        start = f"import {name}; {name}.install{(package, str(root), str(folder), options, uv, places)!a}\n"
        members = {
            f"{name}.py": Member(Path(__file__).with_name("hook.py").read_bytes()),
            f"{name}.pth": Member(start.encode()),
        }
        whole = members_of(built.wheel)
        # The loaders of top-level modules find their libraries through the hook.
        members |= {each: whole[each] for each in whole if "/" not in each and each.endswith(".so")}
        distribution, version, tag = built.wheel.stem.split("-", 2)
        wheel = destination / built.wheel.name
        write_atomically(wheel, wheel_bytes(f"{distribution}-{version}", tag, members, dist_info_of(whole)))
    return wheel


def develop(root: Path, overrides: Overrides, observer: Observer, with_dependencies: bool) -> str:
    """Installs the project in the Python that runs kbuild. Returns the distribution's name."""
    uv = which("uv")
    if find_spec("pip"):
        install = [sys.executable, "-m", "pip", "install", "--disable-pip-version-check"]
    elif uv:
        install = [uv, "pip", "install", "--python", sys.executable]
    else:
        raise error(f"{sys.executable} has no pip, and uv is not on PATH", help="run `python -m ensurepip`")
    with tempfile.TemporaryDirectory() as scratch:
        wheel = write_editable_wheel(root, Path(scratch), overrides, observer)
        runs = [["--force-reinstall", "--no-deps"]]
        if with_dependencies:
            runs.append([])
        for flags in runs:
            status = subprocess.call([*install, "--quiet", *flags, wheel], stdout=sys.stderr)
            if status:
                raise error(f"the installer failed with status {status}")
    name = wheel.name.partition("-")[0]
    _record_origin(name, root)
    return name


def _record_origin(name: str, root: Path) -> None:
    """Records the project as the install's origin, for `pip freeze`. The installer noted the temporary wheel."""
    from importlib.metadata import distributions

    origin = {"url": root.as_uri(), "dir_info": {"editable": True}}
    for installed in distributions(name=name):
        for file in installed.files or ():
            if file.name == "direct_url.json":
                write_atomically(Path(file.locate()), json.dumps(origin).encode())
                record = Path(file.locate()).with_name("RECORD")  # where a file need not have a hash and a size
                write_atomically(record, re.sub(rb"(/direct_url\.json),\S*", rb"\1,,", record.read_bytes()))
        return
