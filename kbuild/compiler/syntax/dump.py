"""The syntax tree as text, for people."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kbuild.compiler.syntax import tree
from kbuild.diagnostics import Span

_Branch = tree.Node | tree.Prefix


def dump(declarations: Sequence[tree.Node]) -> str:
    return "".join(f"{line}\n" for declaration in declarations for line in _lines(declaration, "", ""))


def _lines(node: _Branch, label: str, indent: str) -> Iterator[str]:
    words, children = [type(node).__name__], []
    for name, value in vars(node).items():
        items = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else [value]
        if any(isinstance(item, _Branch) for item in items):
            children += [(name, item) for item in items]
        elif isinstance(value, set):
            words += sorted(value)
        elif name == "number" or (value and not isinstance(value, Span)):
            words.append(f"{name}={value!r}")
    if isinstance(node, tree.Node):
        words.append(f"@{node.span.line}:{node.span.column}")
    elif len(words) == 1 and not children:
        return
    yield indent + label + " ".join(words)
    for name, child in children:
        yield from _lines(child, f"{name}: ", indent + "  ") if child else [f"{indent}  {name}: default"]
