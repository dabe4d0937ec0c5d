"""`[modules.NAME]`: sources, defines and variants."""

from __future__ import annotations

import itertools
import keyword
import math
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from kbuild.compiler.options import Located
from kbuild.engine.digests import digest_of
from kbuild.manifest.conditions import read_condition
from kbuild.manifest.defines import DEFINE_KINDS, define_entries, is_define_value, read_defines
from kbuild.manifest.document import Node
from kbuild.manifest.entry_points import read_entry_point
from kbuild.manifest.native import NATIVE_KEYS, read_native
from kbuild.manifest.paths import read_folders, read_sources
from kbuild.plan.conditions import Choices, Condition
from kbuild.plan.defines import DefineValue, define_text
from kbuild.plan.extension import ABIS, NATIVE_SUFFIXES, Extension, Uses

MAX_VARIANTS = 256

_KEYS = ("sources", "include-dirs", "defines", "abi", "entry-points", "variants", "top-level", "when")


class Variant(NamedTuple):
    values: dict[str, DefineValue]  # of the defines that vary
    extension: Extension


class Module(NamedTuple):
    name: Located
    variants: tuple[Variant, ...]  # the default first; a module that declares none has just that one
    matches: dict[str, list[str]]  # what each pattern in `sources` found
    is_top_level: bool = False  # imported by its own name, outside the package
    when: Condition = ()

    @property
    def default(self) -> Extension:
        """The extension of its default variant. The others differ from it only in their defines."""
        return self.variants[0].extension

    @property
    def subpackages(self) -> list[str]:
        """The subpackages that it lies in: `a` and `a.b` for `a.b.ops`."""
        return list(itertools.accumulate(self.name.text.split(".")[:-1], "{}.{}".format))

    @property
    def needs_cuda(self) -> bool:
        """Whether nothing would be left of it in a build with no CUDA."""
        extension = self.default
        sources = extension.native.sources
        is_all_cuda = bool(sources) and all(source.suffix == ".cu" for source in sources)
        return is_all_cuda and not (extension.sources or extension.entry_points)

    def selected(self, choices: Choices) -> Module:
        variants = [
            Variant(values, extension._replace(native=extension.native.selected(choices)))
            for values, extension in self.variants
        ]
        return self._replace(variants=tuple(variants))


def is_importable(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


def read_module(table: Node, package: str, root: Path, operators: set[str], features: Collection[str]) -> Module:
    """Reads one module's table. `operators` has the names of earlier modules' entry points, and gains this one's."""
    name = table.key
    parts = name.text.split(".")
    if len(name.text) > 100 or any(not is_importable(part) or part.startswith(("__", "_kbuild")) for part in parts):
        table.add_error(f"`{name.text}` cannot be the name of a module", "use a name that Python can import", name.span)
    table.allow((*_KEYS, *NATIVE_KEYS))
    defines = read_defines(table.child("defines"))
    sources, matches = read_sources(table.require("sources", 'such as sources = ["kernels/*.slang"]'), root)
    common = Extension(
        name=f"{package}.{name.text}",
        label=name.text,
        sources=tuple(path for path in sources if path.suffix not in NATIVE_SUFFIXES),
        include_dirs=read_folders(table.child("include-dirs"), root),
        abi=table.child("abi").choice(ABIS),
        entry_points=tuple(read_entry_point(entry) for entry in table.child("entry-points").entries()),
        native=read_native(
            table, tuple(path for path in sources if path.suffix in NATIVE_SUFFIXES), root, features, matches
        ),
    )
    if common.native.sources:
        common = common._replace(native=common.native._replace(uses=_uses(common)))
    variants = _variants(table, common, defines, operators)
    operators.update(each.name.text for each in common.entry_points)
    top_level = table.child("top-level")
    if top_level.get(False) and (common.is_bound or len(variants) > 1 or len(parts) > 1 or name.text == package):
        help = "it needs a name of its own, and no Slang, entry points or variants"
        top_level.add_error("only a hand-written extension can be a top-level module", help)
    return Module(name, variants, matches, top_level.value is True, read_condition(table.child("when"), features))


def _variants(
    table: Node, common: Extension, defines: dict[str, DefineValue], operators: Collection[str]
) -> tuple[Variant, ...]:
    """A module's variants, the default first. `operators` has the names that earlier modules have taken."""
    variants: list[Variant] = []
    for values in _combinations(table.child("variants"), table.child("defines")):
        chosen = ", ".join(f"{define}={define_text(value)}" for define, value in values.items())
        texts = tuple(sorted((define, define_text(value)) for define, value in (defines | values).items()))
        label = f"{common.label}[{chosen}]" if values else common.label
        # All operators of a package share one namespace in `torch.ops`.
        suffix = f"__{digest_of(chosen)[:8]}" if variants else ""
        entry_points = []
        for each in common.entry_points:
            prefix = f"{common.label.replace('.', '_')}__" if each.name.text in operators else ""
            entry_points.append(each._replace(operator=prefix + each.name.text + suffix))
        extension = common._replace(label=label, defines=texts, entry_points=tuple(entry_points), varied=tuple(values))
        variants.append(Variant(values, extension))
    return tuple(variants)


def _uses(extension: Extension) -> Uses:
    if extension.abi == "torch":
        return Uses(torch=True, libtorch=True, own_module=True)
    from kbuild.plan.source_scan import scan_sources

    native = extension.native.for_source(None)
    flagged = [flag[2:] for flag in native.cxx_flags + native.nvcc_flags if flag.startswith("-I")]
    uses = scan_sources(native.sources, [*extension.include_dirs, *native.include_dirs, *flagged])
    # With nothing for kbuild to export, the sources can only be meant as a module of their own.
    return uses._replace(own_module=True) if uses.torch and not (extension.sources or extension.entry_points) else uses


def _combinations(table: Node, defines: Node) -> list[dict[str, DefineValue]]:
    if table.has(dict, list) and isinstance(table.value, list):
        return _listed_combinations(table, defines)
    axes: dict[str, list[DefineValue]] = {}
    for entry in define_entries(table) if isinstance(table.value, dict) else ():
        values: dict[str, DefineValue] = {}
        for item in filter(is_define_value, entry.items()):
            if define_text(item.value) in values:
                item.add_error(f"`{entry.name}` lists {define_text(item.value)} twice")
            values[define_text(item.value)] = item.value
        if entry.value == []:
            entry.add_error(f"`{entry.name}` needs at least one value")
        default = defines.child(entry.name)
        if values and type(default.value) in DEFINE_KINDS:
            text = define_text(default.value)
            if text in values:
                values = {text: values[text]} | values
            else:
                default.add_error(f"`{entry.name}` is {text}, which is not among its variants: {', '.join(values)}")
        axes[entry.name] = list(values.values())
    count = math.prod(map(len, axes.values()))
    if count > MAX_VARIANTS:
        shown = count if count < 10**9 else "over a billion"
        table.add_error(f"these variants make {shown} combinations, and the limit is {MAX_VARIANTS}")
        return []
    return [dict(zip(axes, chosen, strict=True)) for chosen in itertools.product(*axes.values())]


def _listed_combinations(array: Node, defines: Node) -> list[dict[str, DefineValue]]:
    """The variants that an array lists. Those that agree with `defines` come first."""
    listed: dict[tuple[str, ...], dict[str, DefineValue]] = {}
    names: list[str] = []
    for item in array.items()[:MAX_VARIANTS]:
        values = read_defines(item)
        names = names or list(values)
        if not values or values.keys() != set(names):
            item.add_error(f"each variant needs a value for {', '.join(names) or 'some define'}, and no other")
            continue
        texts = tuple(define_text(values[name]) for name in names)
        if texts in listed:
            item.add_error("this variant is listed twice")
        else:
            listed[texts] = {name: values[name] for name in names}
    if not 1 <= len(array.value) <= MAX_VARIANTS:
        array.add_error(f"`variants` takes 1 to {MAX_VARIANTS} combinations")
    defaults = {name: defines.child(name).value for name in names}
    stated = {name: define_text(value) for name, value in defaults.items() if type(value) in DEFINE_KINDS}
    agreeing = {texts: each for texts, each in listed.items() if stated.items() <= set(zip(names, texts, strict=True))}
    if listed and not agreeing:
        defines.add_error("these values are not among the variants")
    return list((agreeing | listed).values())
