"""Editable installs: `pip install -e` and `kbuild develop`."""

from __future__ import annotations

import json
import re
import subprocess
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kbuild.diagnostics import UserError, error
from kbuild.engine.atomic_files import write_atomically, write_if_changed
from kbuild.engine.digests import digest_of
from kbuild.engine.messages import Messages
from kbuild.engine.probes import which
from kbuild.engine.steps import Observer
from kbuild.manifest.paths import WORKSPACE
from kbuild.manifest.project import MANIFEST
from kbuild.package.building import Built, Overrides, built_project
from kbuild.package.editable import hook
from kbuild.package.settings import setting_flags
from kbuild.package.uv import running_uv
from kbuild.package.wheel.archive import Member, dist_info_of, wheel_bytes
from kbuild.package.wheel.contents import package_files
from kbuild.toolchain.archs import parse_archs


def write_editable_wheel(root: Path, destination: Path, overrides: Overrides, observer: Observer) -> Path:
    options = {
        "backends": list(overrides.backends),
        "cuda_archs": " ".join(map(str, overrides.cuda_archs)),
        "checked": overrides.checked,
        "cuda_version": overrides.cuda_version,
    }
    uv = [program, *setting_flags(overrides)] if (program := running_uv()) else []
    folder = root / WORKSPACE / "editable" / digest_of(options, sys.version_info[:2], sys.abiflags)[:12]
    with _built_into(folder, root, overrides, observer) as built:
        package = built.project.import_name
        name = f"_kbuild_editable_{package}"
        start = f"import {name}; {name}.install{(package, str(root), str(folder), options, uv)!a}\n"
        members = {
            f"{name}.py": Member(Path(hook.__file__).read_bytes()),
            f"{name}.pth": Member(start.encode()),
        }
        with zipfile.ZipFile(built.wheel) as whole:  # top-level modules find their libraries through the hook
            members |= {each: Member(whole.read(each)) for each in whole.namelist() if "/" not in each}
        distribution, version, tag = built.wheel.stem.split("-", 2)
        wheel = destination / built.wheel.name
        write_atomically(wheel, wheel_bytes(f"{distribution}-{version}", tag, members, dist_info_of(built.wheel)))
    return wheel


def rebuild(package: str, root: str, folder: str, options: Mapping[str, Any]) -> None:
    """The hook calls this from `import`."""
    overrides = Overrides(
        options["backends"],
        parse_archs(options["cuda_archs"]),
        options["checked"],
        cuda_version=options.get("cuda_version"),
    )
    messages = Messages(verbose=False)
    try:
        with _built_into(Path(folder), Path(root), overrides, messages) as built:
            if built.project.import_name != package:
                (Path(folder) / hook.STAMP).unlink()
                raise error(f"the package is now named {built.project.import_name}", help="install it again")
    except (UserError, OSError) as problem:
        raise ImportError(f"{package} is out of date, and did not build:\n{problem}", name=package) from None
    for diagnostic in messages.warnings:
        warnings.warn(str(diagnostic), stacklevel=1)


@contextmanager
def _built_into(folder: Path, root: Path, overrides: Overrides, observer: Observer) -> Iterator[Built]:
    """Leaves what the wheel adds to the user's package in `folder`, and a stamp that says what it was made from."""
    manifest = hook.file_digest(root / MANIFEST)  # before it is read, so that an edit meanwhile counts
    with built_project(root, overrides, observer, in_dist=False) as built:
        stamp = folder / hook.STAMP
        stamp.unlink(missing_ok=True)
        _unpack(built, folder)
        files = {MANIFEST: manifest}
        files |= {built.context.workspace.shown(path): digest for path, digest in built.sources().items()}
        torch = built.context.torch.version.partition("+")[0] if built.project.needs_torch else None
        patterns = {pattern: names for module in built.project.modules for pattern, names in module.matches.items()}
        write_atomically(stamp, json.dumps({"files": files, "patterns": patterns, "torch": torch}).encode())
        yield built


def _unpack(built: Built, folder: Path) -> None:
    project = built.project
    own = {path.relative_to(project.python_package or "") for path in package_files(project)}
    files = {Path("__init__.py"): b""}
    with zipfile.ZipFile(built.wheel) as wheel:
        for member in map(Path, wheel.namelist()):
            if member.parts[0] == project.import_name and (name := Path(*member.parts[1:])) not in own:
                files[name] = wheel.read(str(member))
    for name, data in files.items():
        write_if_changed(folder / name, data)
    for path in sorted(folder.rglob("*"), reverse=True):  # `__pycache__` too, which goes by seconds and sizes
        if path.is_file() and path.relative_to(folder) not in files:
            path.unlink()
        elif path.is_dir() and not any(path.iterdir()):
            path.rmdir()


def develop(root: Path, overrides: Overrides, observer: Observer, with_dependencies: bool) -> str:
    """Installs the project in the Python that runs kbuild. Gives the distribution's name."""
    if find_spec("pip"):
        install = [sys.executable, "-m", "pip", "install", "--disable-pip-version-check"]
    elif uv := which("uv"):
        install = [uv, "pip", "install", "--python", sys.executable]
    else:
        raise error(f"{sys.executable} has no pip, and uv is not on PATH", help="run `python -m ensurepip`")
    with tempfile.TemporaryDirectory() as scratch:
        wheel = write_editable_wheel(root, Path(scratch), overrides, observer)
        for flags in [["--force-reinstall", "--no-deps"], []][: 1 + with_dependencies]:
            if status := subprocess.call([*install, "--quiet", *flags, wheel], stdout=sys.stderr):
                raise error(f"the installer failed with status {status}")
    name = wheel.name.partition("-")[0]
    _record_origin(name, root)
    return name


def _record_origin(name: str, root: Path) -> None:
    """The installer noted the temporary wheel; `pip list` and `pip freeze` should show the project."""
    from importlib.metadata import distributions

    origin = {"url": root.as_uri(), "dir_info": {"editable": True}}
    for installed in distributions(name=name):
        for file in installed.files or ():
            if file.name == "direct_url.json":
                write_atomically(Path(file.locate()), json.dumps(origin).encode())
                record = Path(file.locate()).with_name("RECORD")  # where a file need not have a hash and a size
                write_atomically(record, re.sub(rb"(/direct_url\.json),\S*", rb"\1,,", record.read_bytes()))
        return
