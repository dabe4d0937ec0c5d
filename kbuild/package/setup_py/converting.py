"""Writes a manifest from what a project's setup.py passes to `setup()`."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from kbuild.diagnostics import UserError, error
from kbuild.engine.probes import probe_afresh
from kbuild.manifest.project import MANIFEST
from kbuild.manifest.toml_text import table_text
from kbuild.package.extras import require_installed
from kbuild.package.setup_py.extensions import Table, Translator, by_backend
from kbuild.package.setup_py.metadata import CARRIED, package_tables
from kbuild.plan.source_scan import first_mention
from kbuild.toolchain.cuda import Nvcc, find_nvcc
from kbuild.toolchain.torch_install import find_torch

# These say what kbuild does anyway, or concern only setuptools.
_NEEDLESS = (
    *("ext_modules", "cmdclass", "zip_safe", "include_package_data", "package_data", "long_description_content_type"),
    *("options", "setup_requires", "tests_require", "test_suite", "download_url", "platforms"),
)
# What the portable headers lack, and no `#if` is likely to hide.
_NEEDS_LIBTORCH = re.compile(rb"autograd::Function\b|CustomClassHolder|getCurrentCUDABlasHandle|CUDAGeneratorImpl\b")
_VARIABLE = re.compile(r"""(?:getenv\(|environ\.get\(|environ\[)\s*["'](\w+)""")


def convert_setup_py(folder: Path) -> list[str]:
    """Writes the folder's manifest, and returns what it could not carry over."""
    root = folder.resolve()
    if not (root / "setup.py").is_file():
        raise error(f"there is no setup.py in {folder}")
    if os.path.lexists(root / MANIFEST):
        raise error(f"{folder} already has {MANIFEST}", help="kbuild init never overwrites a file")
    require_installed("init --from-setup-py", "setuptools", "torch")
    nvcc = None
    with suppress(UserError):
        nvcc = find_nvcc(probe_afresh, "")
    with ThreadPoolExecutor() as pool:
        with_gpu, without_gpu = pool.map(partial(_record, root, nvcc), ("with-gpu", "without-gpu"))
    recorded = with_gpu if "arguments" in with_gpu else without_gpu
    if "arguments" not in recorded:
        raise error(f"setup.py failed: {with_gpu['failure']}", help="it must run in the Python that runs kbuild")
    notes = [f"with a GPU, setup.py failed: {with_gpu['failure']}"] if "failure" in with_gpu else []
    text = _manifest(root, nvcc, recorded, without_gpu, notes)
    with (root / MANIFEST).open("x", encoding="utf-8") as file:
        file.write(text)
    return list(dict.fromkeys([*notes, *_other_notes(root, recorded["arguments"])]))


def _record(root: Path, nvcc: Nvcc | None, machine: str) -> Table:
    """What the recorder writes; or `failure`, with the last line that setup.py printed."""
    variables = {"PYTHONDONTWRITEBYTECODE": "1", **({"CUDA_HOME": nvcc.toolkit} if nvcc else {})}
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "arguments.json")
        # Running it this way keeps its own folder, whose files have common names, off the path.
        command = [sys.executable, "-c", "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"]
        command += [str(Path(__file__).with_name("recorder.py")), str(output), machine]
        done = subprocess.run(
            command, cwd=root, env=os.environ | variables, stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
        if output.exists():
            return dict(json.loads(output.read_text()))
    return {"failure": (done.stderr or done.stdout).decode(errors="replace").strip().rpartition("\n")[2]}


def _manifest(root: Path, nvcc: Nvcc | None, recorded: Table, without_gpu: Table, notes: list[str]) -> str:
    translator = Translator(root, find_torch(probe_afresh), nvcc.toolkit if nvcc else None, notes)
    extensions = recorded["arguments"]["ext_modules"]
    if not extensions:
        raise error("setup.py builds no extension, so there is nothing for kbuild to do")
    modules = {each["name"]: translator.module(each) for each in extensions}
    needs_cuda = [each["name"] for each in extensions if each.get("uses_cuda") or _has_cuda(modules[each["name"]])]
    build = (
        _build_table(translator.archs, nvcc, recorded["asked_for_gpu"], notes) if needs_cuda else {"backends": ["cpu"]}
    )
    others = {each["name"]: translator.module(each) for each in without_gpu.get("arguments", {}).get("ext_modules", ())}
    if needs_cuda and others and not any(map(_has_cuda, others.values())):
        modules = {name: by_backend(modules.get(name), others.get(name)) for name in sorted(modules | others)}
    tables = package_tables(root, recorded["arguments"], list(modules), notes) | {"build": build}
    parts = [table_text([name], table) for name, table in tables.items() if table]
    package = next((name.partition(".")[0] for name in modules if "." in name), None)
    abi = _abi(root, modules, notes)
    for name, table in modules.items():
        home, _, inner = name.partition(".")
        if inner and home != package:
            notes.append(f"{name} is left out: a wheel has compiled modules in one package, here {package}")
            continue
        kind = abi | ({} if inner else {"top-level": True})
        parts.append(table_text(["modules", inner or name], kind | table))
    return "\n".join(parts)


def _has_cuda(table: Table) -> bool:
    return any(source.endswith(".cu") for source in table.get("sources", ()))


def _build_table(archs: dict[str, bool], nvcc: Nvcc | None, asked_for_gpu: bool, notes: list[str]) -> Table:
    if asked_for_gpu and archs:
        notes.append("setup.py builds for the machine's own GPU, so the wheel gets kbuild's usual architectures")
        return {}
    known = [arch for arch in archs if not nvcc or arch.replace(".", "") in nvcc.architectures]
    known = [arch for arch in known if int(arch.partition(".")[0]) >= 7]
    notes += [
        f"architecture {arch} is dropped, since it is too old or nvcc lacks it" for arch in archs if arch not in known
    ]
    return {"cuda-archs": [arch + ("+PTX" if archs[arch] else "") for arch in known]} if known else {}


def _abi(root: Path, modules: dict[str, Table], notes: list[str]) -> Table:
    """The key that pins the modules, if one of them is sure to need it. The wheel is then pinned as a whole."""
    for name, table in modules.items():
        parts = (table, *table.get("groups", ()))
        sources = [root / source for part in parts for source in part.get("sources", ())]
        needed = first_mention(_NEEDS_LIBTORCH, sources, [str(root / each) for each in table.get("include-dirs", ())])
        if needed:
            notes.append(f'{name} uses {needed}, which needs abi = "torch": the wheel serves one Python and one torch')
            return {"abi": "torch"}
    return {}


def _other_notes(root: Path, arguments: Table) -> list[str]:
    notes = [f"`{key}` has no counterpart" for key in arguments if key not in (*CARRIED, *_NEEDLESS)]
    notes += [f"the command `{name}` of `cmdclass` is not run" for name in arguments["cmdclass"]]
    variables = sorted(set(_VARIABLE.findall((root / "setup.py").read_text(errors="replace"))))
    if variables:
        notes.append(f"setup.py reads {', '.join(variables)}: the manifest is for their present values; see [features]")
    return notes
