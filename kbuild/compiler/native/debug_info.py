"""DWARF as readelf prints it, and what else a compiler's assembly text says about it."""

from __future__ import annotations

import re
from collections.abc import Iterator

from kbuild.compiler.native.wrappers import DESCRIBED

_LINE = re.compile(
    r"^ <(\d+)><([0-9a-f]+)>: Abbrev Number: \d+ \(DW_TAG_(\w+)\)|^ +<[0-9a-f]+> +DW_AT_(?:MIPS_)?(\w+) *: ?(.*)", re.M
)
_FORM = re.compile(r"^(\(\w+\) )?(\((indirect|indexed|offset)[^)]*\): )?")  # how a value is stored
_PTX_SECTION = re.compile(r"\.section\s+(\.debug_(?:abbrev|info))\s*\{(.*?)\}", re.S)
_PTX_WIDTHS = {"8": ".byte", "16": ".short", "32": ".long", "64": ".quad"}


class Entry:
    """One of DWARF's debugging information entries."""

    def __init__(self, tag: str, entries: dict[int, Entry]) -> None:
        self.tag = tag
        self.attributes: dict[str, str] = {}
        self.children: list[Entry] = []
        self._entries = entries

    def text(self, attribute: str) -> str:
        """An attribute's text: the entry's own, or else that of the declaration that it completes; empty if absent."""
        if attribute in self.attributes:
            return _FORM.sub("", self.attributes[attribute]).strip()
        declaration = self.link("specification") or self.link("abstract_origin")
        return declaration.text(attribute) if declaration else ""

    def number(self, attribute: str) -> int | None:
        # DWARF 2 gives a member's offset as an expression.
        found = re.search(r"(?:DW_OP_plus_uconst: |^(?!\d+ byte block))(-?(?:0x[0-9a-f]+|\d+))", self.text(attribute))
        return int(found[1], 0) if found else None

    def link(self, attribute: str) -> Entry | None:
        found = re.search(r"<0x([0-9a-f]+)>", self.attributes.get(attribute, ""))
        return self._entries[int(found[1], 16)] if found else None

    def each(self, *tags: str) -> Iterator[Entry]:
        return (child for child in self.children if child.tag in tags)


def read_entries(dump: str) -> list[Entry]:
    entries: dict[int, Entry] = {}
    parents: list[Entry] = []
    for depth, offset, tag, attribute, value in _LINE.findall(dump):
        if tag:
            entries[int(offset, 16)] = entry = Entry(tag, entries)
            parents[int(depth) :] = [entry]
            if len(parents) > 1:
                parents[-2].children.append(entry)
        else:
            parents[-1].attributes[attribute] = value
    return list(entries.values())


def described_symbols(assembly: str) -> dict[int, str]:
    """What each of a wrapper's variables points to, by its index."""
    found = re.findall(rf"\b{DESCRIBED}(\d+)(?: = (?:generic\()?|:.*\s+\.(?:quad|xword)\s+)([\w$.]+)", assembly)
    return {int(index): symbol for index, symbol in found}


def file_names(assembly: str) -> dict[int, str]:
    """The source files' names, by the numbers that DWARF has for them."""
    return {int(number): name for number, name in re.findall(r'^\s*\.file\s+(\d+) .*"([^"\n]*)"', assembly, re.M)}


def is_kernel(ptx: str, symbol: str) -> bool:
    return f".entry {symbol}" in ptx


def ptx_debug_sections(ptx: str) -> str:
    """The debug sections of PTX as text for the host's assembler, without addresses.

    ptxas would take longer, and may reject unoptimised code.
    """
    lines = []
    for name, body in _PTX_SECTION.findall(ptx):
        lines.append(f".section {name}")
        for width, values in re.findall(r"^\s*\.b(\d+) (.*)", body, re.M):
            lines.append(f"{_PTX_WIDTHS[width]} {values if values[0].isdigit() else 0}")
    return "\n".join([*lines, ""])
