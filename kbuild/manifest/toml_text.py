"""Writes tables as TOML."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

_WIDTH = 100


def table_text(path: Sequence[str], table: Mapping[str, Any], is_item: bool = False) -> str:
    """A table under its heading. Its `groups` follow it as an array of tables."""
    heading = ".".join(map(_key, path))
    lines = [f"[[{heading}]]" if is_item else f"[{heading}]"]
    for key, value in table.items():
        if key == "groups":
            continue
        line = f"{_key(key)} = {_value(value)}"
        if len(line) > _WIDTH and isinstance(value, list):
            line = "\n".join([f"{_key(key)} = [", *(f"    {_value(item)}," for item in value), "]"])
        lines.append(line)
    groups = [table_text([*path, "groups"], group, is_item=True) for group in table.get("groups", ())]
    return "\n".join(["\n".join(lines) + "\n", *groups])


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else _value(name)


def _value(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_key(key)} = {_value(each)}" for key, each in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_value, value))}]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
