"""Preprocessor definitions, wherever they come from."""

from __future__ import annotations

from kbuild.diagnostics import Span, error

DefineValue = str | int | float | bool | None


def require_define_name(name: str, span: Span | None = None) -> None:
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise error(f"`{name}` cannot be the name of a define", span, "use letters, digits and underscores")


def define_text(value: DefineValue) -> str:
    if value is None or isinstance(value, bool):
        return "0" if value is False else "1"
    return str(value)


def parse_define(text: str) -> tuple[str, str]:
    """The name and value in `NAME=VALUE`. A bare `NAME` has the value 1."""
    name, equals, value = text.partition("=")
    require_define_name(name)
    return name, value if equals else define_text(None)
