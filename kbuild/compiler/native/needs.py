"""Reads from unoptimised PTX what a bare kernel needs of its launch."""

from __future__ import annotations

import re

from kbuild.compiler.native.signatures import Needs

_FUNCTION = re.compile(r"\.(?:entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)[^;{]*\{(.*?)^\}", re.S | re.M)
_DYNAMIC_SHARED = re.compile(r"^\.extern \.shared .* ([\w$]+)\[\];", re.M)
_UNSET_CONSTANT = re.compile(r"^(?:\.visible |\.weak )?\.const .* ([\w$]+)(?:\[\d+\])?;", re.M)
_GRID_WORKSPACE = re.compile(r"%envreg[12]\b")
_DEVICE_LAUNCH = re.compile(r"(?:__cudaCDP2|cuda)LaunchDevice\w*")


class Ptx:
    def __init__(self, text: str) -> None:
        self.text = text
        self._bodies: dict[str, str] = dict(_FUNCTION.findall(text))

    def mentioned_by(self, symbol: str) -> set[str]:
        """The names in a function, and in all that it calls."""
        found, pending = {symbol}, [symbol]
        while pending:
            new = set(re.findall(r"[\w$]+", self._bodies.get(pending.pop(), ""))) - found
            found |= new
            pending += new
        return found

    def needs_of(self, kernel: str) -> Needs:
        names = self.mentioned_by(kernel)
        # Every use of a grid group reads the address of its workspace, but only a barrier traps if there is none.
        reads_workspace = any(_GRID_WORKSPACE.search(self._bodies.get(name, "")) for name in names)
        return Needs(
            cooperative=reads_workspace and "trap" in names,
            dynamic_shared=not names.isdisjoint(_DYNAMIC_SHARED.findall(self.text)),
            device_launches=any(map(_DEVICE_LAUNCH.fullmatch, names)),
            unset_constants=tuple(sorted(names.intersection(_UNSET_CONSTANT.findall(self.text)))),
        )

    def constant_bytes(self, symbol: str) -> int | None:
        """The size of a `__constant__` variable, or None if the symbol is no such thing."""
        declared = rf"^[.\w ]*\.const .*\.[a-z](\d+) {re.escape(symbol)}(?:\[(\d+)\])?[ ;]"
        found = re.search(declared, self.text, re.M)
        return int(found[1]) // 8 * int(found[2] or 1) if found else None


def source_name(symbol: str) -> str:
    """The last part of a variable's mangled name."""
    name, rest = symbol, re.sub(r"^_ZN?L?", "", symbol)
    while rest != symbol and (found := re.match(r"L?(\d+)", rest)):
        end = found.end() + int(found[1])
        name, rest = rest[found.end() : end], rest[end:]
    return name
