"""`[features]`, and the `when` tables that test them and the rest of a build."""

from __future__ import annotations

import re
from collections.abc import Collection

from kbuild.compiler.options import BACKENDS
from kbuild.diagnostics import suggest
from kbuild.manifest.document import Node
from kbuild.plan.conditions import Condition, Test

_EXAMPLES = {"arch": '"9.0", ">=8.0" or "!>=10.0"', "cuda-version": '"13" or ">=12.8"'}


def read_features(table: Node) -> dict[str, bool]:
    """Whether each feature is on by default."""
    for entry in table.entries():
        if not re.fullmatch(r"[A-Za-z0-9][\w-]*", entry.name, re.ASCII):
            entry.add_error(f"`{entry.name}` cannot be the name of a feature", "use letters, digits, `-` and `_`")
    return {entry.name: entry.get(False) for entry in table.entries()}


def read_condition(table: Node, features: Collection[str]) -> Condition:
    names = {"backend": BACKENDS, "feature": features}
    table.allow((*names, *_EXAMPLES))
    tests = []
    for key in (*names, *_EXAMPLES):
        for item in table.child(key).strings():
            text, is_negated = item.value.removeprefix("!"), item.value.startswith("!")
            if key in names:
                if text not in names[key]:
                    known = f"there are {', '.join(names[key])}" if names[key] else "declare it in [features]"
                    item.add_error(f"there is no {key} `{text}`", suggest(text, names[key]) or known)
                tests.append(Test(key, text, "", is_negated))
            elif found := re.fullmatch(r"([<>]=?|) ?([0-9]{1,3}(?:\.[0-9]{1,3})?)", text):
                tests.append(Test(key, tuple(map(int, found[2].split("."))), found[1], is_negated))
            else:
                item.add_error(f"`{key}` cannot be compared with `{item.value}`", f"write it as {_EXAMPLES[key]}")
    return tuple(tests)
