"""The keys of a module that concern its CUDA and C++ sources, and its `[[groups]]` of them."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

from kbuild.manifest.conditions import read_condition
from kbuild.manifest.defines import read_defines
from kbuild.manifest.document import Node
from kbuild.manifest.paths import read_folders, read_sources
from kbuild.plan.defines import define_text
from kbuild.plan.extension import NATIVE_SUFFIXES, Native, PackagedHeaders
from kbuild.toolchain.archs import Arch, parse_archs

_SHARED_KEYS = ("cxx-flags", "nvcc-flags", "link-flags", "libraries", "library-dirs", "include-packages")
NATIVE_KEYS = (*_SHARED_KEYS, "relocatable-device-code", "groups")
_GROUP_KEYS = (*_SHARED_KEYS, "when", "sources", "defines", "include-dirs", "cuda-archs")
# Flags that a key stands for. A relative path would be taken from the build folder.
_KEYED_FLAGS = {
    r"-I[^/].*|-I": "list the folder in `include-dirs`",
    r"-L[^/].*|-L": "list the folder in `library-dirs`",
    r"(-gencode|--generate-code|-arch|--gpu-architecture|-code)(=.*)?": "list architectures in `cuda-archs` of [build]",
    r"(-rdc|--relocatable-device-code|-dc|--device-c)(=.*)?": "set `relocatable-device-code = true`",
}


def read_native(
    table: Node, sources: tuple[Path, ...], root: Path, features: Collection[str], matches: dict[str, list[str]]
) -> Native:
    """Reads those keys of a module's table. `matches` gains what each pattern of a group found."""
    groups = tuple(_group(item, root, features, matches) for item in table.child("groups").items() if item.has(dict))
    sources = tuple(dict.fromkeys((*sources, *(source for group in groups for source in group.sources))))
    for key in NATIVE_KEYS:
        if table.child(key).value is not None and not sources:
            message = f"`{key}` is for CUDA and C++ sources, and the module has none"
            table.add_error(message, span=table.child(key).key.span)
    relocatable = table.child("relocatable-device-code").get(False)
    return _shared_settings(table, root)._replace(sources=sources, groups=groups, relocatable=relocatable)


def read_archs(node: Node) -> tuple[Arch, ...]:
    archs: list[Arch] = []
    for item in node.strings():
        with item.collecting_errors():
            archs += parse_archs(item.value, item.span)
    return tuple(archs)


def _group(table: Node, root: Path, features: Collection[str], matches: dict[str, list[str]]) -> Native:
    table.allow(_GROUP_KEYS)
    sources, found = read_sources(table.child("sources"), root)
    matches |= found
    for source in sources:
        if source.suffix not in NATIVE_SUFFIXES:
            help = "list a Slang file in the module's own `sources`"
            table.child("sources").add_error(f"a group has only CUDA and C++ sources, not {source.name}", help)
    return _shared_settings(table, root)._replace(
        sources=sources,
        when=read_condition(table.child("when"), features),
        defines=tuple((name, define_text(value)) for name, value in read_defines(table.child("defines")).items()),
        include_dirs=read_folders(table.child("include-dirs"), root),
        cuda_archs=read_archs(table.child("cuda-archs")),
    )


def _shared_settings(table: Node, root: Path) -> Native:
    return Native(
        cxx_flags=_flags(table.child("cxx-flags")),
        nvcc_flags=_flags(table.child("nvcc-flags")),
        link_flags=_flags(table.child("link-flags")),
        libraries=_flags(table.child("libraries")),
        library_dirs=read_folders(table.child("library-dirs"), root),
        packaged_headers=_packaged_headers(table.child("include-packages")),
    )


def _flags(node: Node) -> tuple[str, ...]:
    items = node.words()
    for item in items:
        if not item.value:
            item.add_error(f"each item of `{node.name}` must be one line of text")
        for pattern, help in _KEYED_FLAGS.items():
            if re.fullmatch(pattern, item.value):
                item.add_error(f"`{node.name}` cannot have `{item.value}`", help)
    return tuple(item.value for item in items)


def _packaged_headers(table: Node) -> tuple[PackagedHeaders, ...]:
    found = []
    for entry in table.entries():
        from packaging.requirements import InvalidRequirement, Requirement  # slow, and few manifests need it

        try:
            Requirement(entry.name)
        except InvalidRequirement:
            entry.add_error(f"`{entry.name}` is not a requirement", 'write it as "nvidia-cutlass>=4"', entry.key.span)
        found += [PackagedHeaders(entry.key, item.value) for item in entry.words()]
    return tuple(found)
