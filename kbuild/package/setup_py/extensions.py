"""Turns setuptools' extensions into the manifest's modules."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from importlib.metadata import packages_distributions
from itertools import takewhile
from pathlib import Path
from typing import Any

from kbuild.plan.extension import NATIVE_SUFFIXES
from kbuild.toolchain.torch_install import Torch

Table = dict[str, Any]

_LISTS = ("sources", "include-dirs", "cxx-flags", "nvcc-flags", "link-flags", "libraries", "library-dirs")
_TAKES_VALUE = re.compile(
    r"-[ILDU]|-(gencode|arch|code|std|rdc|ccbin|t|isystem|include)"
    r"|--(generate-code|gpu-architecture|gpu-code|std|relocatable-device-code|compiler-bindir|threads)"
)
_ARCH_FLAGS = ("-gencode", "--generate-code", "-arch", "--gpu-architecture", "-code", "--gpu-code")
# kbuild decides these itself.
_DROPPED = re.compile(r"(-ccbin|--compiler-bindir|--threads|-t|-D_GLIBCXX_USE_CXX11_ABI|-DTORCH_EXTENSION_NAME)(=.*)?")


class Translator:
    """Reads extensions one by one, and gathers what concerns the whole manifest."""

    def __init__(self, root: Path, torch: Torch, toolkit: str | None, notes: list[str]) -> None:
        self.root, self.torch, self.notes = root, torch, notes
        self.archs: dict[str, bool] = {}  # whether each has PTX
        self._added_anyway = [torch.folder, torch.folder.parent / "nvidia", Path(toolkit or "/usr/local/cuda")]

    def module(self, extension: Table) -> Table:
        table: Table = {key: [] for key in _LISTS} | {"defines": {}, "include-packages": {}}
        for source in extension["sources"]:
            if Path(source).suffix in NATIVE_SUFFIXES:
                table["sources"].append(self._path(source))
            else:
                self.notes.append(f"{source} is neither CUDA nor C++, so it is left out")
        table["sources"].sort()
        for folder in extension["include_dirs"]:
            self._add_folder(table, "include-dirs", folder)
        for folder in extension["library_dirs"]:
            self._add_folder(table, "library-dirs", folder)
        table["defines"] = {name: True if value is None else str(value) for name, value in extension["define_macros"]}
        table["libraries"] = [*extension["libraries"], *(extension.get("dlink_libraries") or ())]
        if extension.get("dlink") or extension.get("dlink_libraries"):
            table["relocatable-device-code"] = True
        given = extension["extra_compile_args"]
        undefined = [f"-U{name}" for name in extension["undef_macros"]]
        has_cuda = any(source.endswith(".cu") for source in table["sources"])
        for tool in ("cxx", "nvcc") if has_cuda else ("cxx",):
            flags = given.get(tool, ()) if isinstance(given, dict) else given
            self._add_flags(table, f"{tool}-flags", [*flags, *undefined])
        self._add_flags(table, "link-flags", extension["extra_link_args"])
        table["link-flags"] += [f"-Wl,-rpath,{folder}" for folder in extension["runtime_library_dirs"]]
        for name in extension["extra_objects"]:
            table["link-flags"].append(str(self.root / name))
            self.notes.append(f"{name} is in `link-flags` by its absolute path, which serves only this machine")
        return {key: value for key, value in table.items() if value}

    def _path(self, text: str) -> str:
        path = Path(os.path.normpath(self.root / text))
        return os.path.relpath(path, self.root) if path.is_relative_to(self.root.parent) else str(path)

    def _add_folder(self, table: Table, key: str, text: str) -> None:
        path = Path(os.path.normpath(self.root / text))
        site, _, inside = str(path).rpartition("/site-packages/")
        owners = packages_distributions().get(inside.partition("/")[0]) if site else None
        if any(map(path.is_relative_to, self._added_anyway)):
            return
        if not path.is_dir():
            self.notes.append(f"{self._path(text)} is not in `{key}`, since there is no such folder (a submodule?)")
        elif owners and key == "include-dirs":
            table["include-packages"].setdefault(owners[0], []).append(inside)
        elif self._path(text) not in table[key]:
            table[key].append(self._path(text))

    def _add_flags(self, table: Table, key: str, flags: Sequence[str]) -> None:
        for flag in _joined(flags):
            name, _, value = flag.partition("=")
            if flag[:2] in ("-I", "-L"):
                self._add_folder(table, "include-dirs" if flag[1] == "I" else "library-dirs", flag[2:])
            elif name == "-isystem":
                self._add_folder(table, "include-dirs", value)
            elif name == "-include":
                table[key] += [name, str(self.root / value) if (self.root / value).is_file() else value]
            elif name in _ARCH_FLAGS:
                self._add_archs(name, value)
            elif name in ("-rdc", "--relocatable-device-code", "-dc", "--device-c"):
                table["relocatable-device-code"] = value != "false"
            elif name in ("-std", "--std") and self._is_too_old(value):
                self.notes.append(f"{flag} is dropped, since torch {self.torch.version} needs C++{self.torch.standard}")
            elif flag and not _DROPPED.fullmatch(flag):
                table[key].append(flag)

    def _is_too_old(self, standard: str) -> bool:
        found = re.fullmatch(r"(?:c|gnu)\+\+(\w\w)", standard)
        drafts = {"98": "03", "0x": "11", "1y": "14", "1z": "17", "2a": "20"}
        return bool(found and drafts.get(found[1], found[1]) < str(self.torch.standard))

    def _add_archs(self, flag: str, value: str) -> None:
        for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d[a-z]?)", value.rpartition("code=")[2]):
            has_ptx = kind == "compute" or flag in ("-arch", "--gpu-architecture")
            self.archs[f"{major}.{minor}"] = self.archs.get(f"{major}.{minor}", False) or has_ptx


def _joined(flags: Sequence[str]) -> Iterator[str]:
    """The flags, with each one whose value is a word of its own joined to it."""
    words = iter(flags)
    for word in words:
        if _TAKES_VALUE.fullmatch(word):
            yield word + ("" if word in ("-I", "-L", "-D", "-U") else "=") + next(words, "")
        else:
            yield word


def by_backend(with_gpu: Table | None, without_gpu: Table | None) -> Table:
    """One module's table, from those that setup.py gives with a GPU and without. It may give only one."""
    if with_gpu is None or without_gpu is None:
        return {"when": {"backend": "cuda" if with_gpu else "!cuda"}, **(with_gpu or without_gpu or {})}
    common: Table = {}
    groups = []
    for backend, own, other in (("cuda", with_gpu, without_gpu), ("!cuda", without_gpu, with_gpu)):
        different: Table = {}
        for key, value in own.items():
            shared, extra = _split(key, value, other.get(key))
            if shared:
                common.setdefault(key, shared)
            different |= {key: extra} if extra else {}
        # A group's settings would apply to its own sources alone.
        parts = [{"sources": different.pop("sources")}] if "sources" in different else []
        groups += [{"when": {"backend": backend}, **part} for part in (*parts, different) if part]
    return common | ({"groups": groups} if groups else {})


def _split(key: str, own: Any, other: Any) -> tuple[Any, Any]:
    """What of a value holds for both back ends, and the rest. CUDA's sources and flags need no condition."""
    if key in ("nvcc-flags", "relocatable-device-code") or own == other:
        return own, None
    if isinstance(own, dict):
        shared = {name: value for name, value in own.items() if (other or {}).get(name) == value}
        return shared, {name: value for name, value in own.items() if name not in shared}
    if key.endswith("-flags"):  # whose words may belong together, so only the same start is shared
        pairs = zip(own, other or (), strict=False)
        count = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        return own[:count], own[count:]
    kept = [each for each in own if each in (other or ()) or each.endswith(".cu")]
    return kept, [each for each in own if each not in kept]
