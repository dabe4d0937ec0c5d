"""A TOML file whose values know their source spans. Reading it collects the errors and goes on."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import tomli

from kbuild.compiler.options import Located
from kbuild.diagnostics import (
    MAX_ERRORS,
    Diagnostic,
    LimitExceeded,
    Source,
    Span,
    UserError,
    error,
    suggest,
    too_many_errors,
)
from kbuild.manifest.locator import KeyPath, Locator

MAX_BYTES = 1 << 20
MAX_NESTING = 100
MAX_KEYS = 2000  # of one table

T = TypeVar("T")
_KINDS = {str: "a string", int: "an integer", float: "a float", bool: "a boolean", list: "an array", dict: "a table"}


class Node(NamedTuple):
    """One value of the document, with its path. `value` is None where the key is absent."""

    value: Any
    path: KeyPath
    locator: Locator
    errors: list[Diagnostic]  # shared by all nodes of a reading

    @property
    def span(self) -> Span:
        return self.locator.value(self.path)

    @property
    def key(self) -> Located:
        return Located(str(self.path[-1]), self.locator.key(self.path))

    @property
    def name(self) -> str:
        return next(part for part in reversed(self.path) if isinstance(part, str))

    def child(self, key: str) -> Node:
        return self._replace(value=self.value.get(key) if type(self.value) is dict else None, path=(*self.path, key))

    def add_error(self, message: str, help: str | None = None, span: Span | None = None) -> None:
        self.errors.append(Diagnostic(message, span or self.span, help))
        if len(self.errors) >= MAX_ERRORS:
            raise LimitExceeded(*in_order(self.errors), *too_many_errors().diagnostics)

    @contextmanager
    def collecting_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError as problem:
            self.errors.extend(problem.diagnostics)

    def has(self, *kinds: type) -> bool:
        """Whether it is present and of one of the kinds. Another kind is an error."""
        if self.value is not None and type(self.value) not in kinds:
            subject = f"each item of `{self.name}`" if isinstance(self.path[-1], int) else f"`{self.name}`"
            expected = " or ".join(_KINDS[kind] for kind in kinds)
            self.add_error(f"{subject} must be {expected}, not {_KINDS.get(type(self.value), 'a date or time')}")
        return type(self.value) in kinds

    def get(self, default: T) -> T:
        value: T = self.value if self.has(type(default)) else default
        return value

    def choice(self, choices: tuple[T, ...]) -> T:
        """The value, which must be one of `choices`. The first is the default."""
        if self.has(str):
            if self.value in choices:
                return choices[choices.index(self.value)]
            listed = " or ".join(f'"{each}"' for each in choices)
            self.add_error(f'`{self.name}` takes {listed}, not "{self.value}"', suggest(self.value, map(str, choices)))
        return choices[0]

    def entries(self) -> list[Node]:
        if type(self.value) is dict and len(self.value) > MAX_KEYS:
            raise error(f"this table has more than the limit of {MAX_KEYS:,} keys", self.locator.key(self.path))
        return [self.child(key) for key in self.value] if self.has(dict) else []

    def items(self) -> list[Node]:
        values = self.value if self.has(list) else []
        return [self._replace(value=value, path=(*self.path, index)) for index, value in enumerate(values)]

    def one_or_more(self) -> list[Node]:
        """An array's items; a lone value stands for an array of one."""
        return self.items() if self.value is None or type(self.value) is list else [self]

    def strings(self) -> list[Node]:
        return [item for item in self.one_or_more() if item.has(str)]

    def words(self) -> list[Node]:
        """The strings, checked as arguments for a command line."""
        items = self.strings()
        for item in items:
            if not item.value.isprintable():
                item.add_error(f"each item of `{self.name}` must be one line of text")
        return items

    def allow(self, keys: Collection[str]) -> None:
        for entry in self.entries():
            if entry.key.text not in keys:
                place = f" in [{'.'.join(map(str, self.path))}]" if self.path else ""
                near = suggest(entry.key.text, keys) or f"the keys here are {', '.join(sorted(keys))}"
                self.add_error(f"unknown key `{entry.key.text}`{place}", near, entry.key.span)

    def require(self, key: str, help: str | None = None) -> Node:
        if self.child(key).value is None and type(self.value) is dict:
            self.add_error(f"[{'.'.join(map(str, self.path))}] needs `{key}`", help, self.key.span)
        return self.child(key)


def in_order(errors: list[Diagnostic]) -> list[Diagnostic]:
    return sorted(errors, key=lambda each: (each.span.source.name, each.span.start) if each.span else ("", 0))


def read_document(path: Path, errors: list[Diagnostic]) -> Node:
    if path.stat().st_size > MAX_BYTES:
        raise error(f"{path.name} is larger than the limit of {MAX_BYTES >> 20} MiB")
    return parse_document(Source(path.name, path.read_text(encoding="utf-8-sig", errors="replace")), errors)


def parse_document(source: Source, errors: list[Diagnostic]) -> Node:
    source.require_text("\0\ufffd")
    too_deep = error(f"values are nested more than {MAX_NESTING} deep", Span(source, 0, 0))
    try:
        data = tomli.loads(source.text)
    except tomli.TOMLDecodeError as problem:
        raise _syntax_error(source, str(problem)) from None
    except RecursionError:
        raise too_deep from None
    except ValueError:
        raise error("a number has too many digits", Span(source, 0, 0)) from None
    if _is_deeper(data, MAX_NESTING):
        raise too_deep
    return Node(data, (), Locator(source), errors)


def _syntax_error(source: Source, said: str) -> UserError:
    place = re.search(r" \(at line (\d+), column (\d+)\)$", said)
    offset = source.line_starts[int(place[1]) - 1] + int(place[2]) - 1 if place else len(source.text.rstrip("\n"))
    message = said.rpartition(" (at ")[0]
    span = Span(source, offset, offset + 1)
    help = None if span.text.isascii() else f"this is U+{ord(span.text):04X} {unicodedata.name(span.text, '')}"
    return error(f"invalid TOML: {message[:1].lower()}{message[1:]}", span, help)


def _is_deeper(value: object, limit: int) -> bool:
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(limit == 0 or _is_deeper(member, limit - 1) for member in members)
