"""Tables of macros."""

from __future__ import annotations

import math

from kbuild.manifest.document import Node
from kbuild.plan.defines import DefineValue, require_define_name

DEFINE_KINDS = (str, int, float, bool)


def read_defines(table: Node) -> dict[str, DefineValue]:
    return {entry.name: entry.value for entry in define_entries(table) if is_define_value(entry)}


def define_entries(table: Node) -> list[Node]:
    entries = table.entries()
    for entry in entries:
        with entry.collecting_errors():
            require_define_name(*entry.key)
    return entries


def is_define_value(node: Node) -> bool:
    if isinstance(node.value, float) and not math.isfinite(node.value):
        node.add_error(f"`{node.name}` must be finite")
    if isinstance(node.value, str) and "\0" in node.value:
        node.add_error("a define cannot hold a null character")
    return node.has(*DEFINE_KINDS)
