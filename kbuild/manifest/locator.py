"""Where each key and value of a valid TOML document stands, which tomli does not tell."""

from __future__ import annotations

import re
from collections import Counter

import tomli

from kbuild.diagnostics import Source, Span

KeyPath = tuple[str | int, ...]

_TOKEN = re.compile(
    r"""
      \#[^\n]*
    | \"\"\"(?:[^"\\]|\\.|"(?!""))*"{3,5} | '''(?:[^']|'(?!''))*'{3,5}
    | "(?:[^"\\]|\\.)*" | '[^']*'
    | [^\s\#"'\[\]{},=.]+ | \S
    """,
    re.VERBOSE | re.DOTALL,
)


class Locator:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.keys: dict[KeyPath, Span] = {}
        self.values: dict[KeyPath, Span] = {}  # a string's span leaves out its quotes
        self._tokens = [Span(source, *found.span()) for found in _TOKEN.finditer(source.text) if found[0][0] != "#"]
        self._position = 0
        self._document()

    def key(self, path: KeyPath) -> Span:
        return self.keys.get(path) or Span(self.source, 0, 0)

    def value(self, path: KeyPath) -> Span:
        """The span of a value; or, where it is absent, of the nearest enclosing value or table."""
        while path and path not in self.values and path not in self.keys:
            path = path[:-1]
        return self.values.get(path) or self.key(path)

    def _peek(self) -> str:
        return self._tokens[self._position].text if self._position < len(self._tokens) else ""

    def _take(self) -> Span:
        self._position += 1
        return self._tokens[self._position - 1]

    def _accept(self, text: str) -> bool:
        found = self._peek() == text
        if found:
            self._position += 1
        return found

    # document = ("[" key "]" | "[[" key "]]" | pair)*
    def _document(self) -> None:
        table: KeyPath = ()
        lengths: Counter[KeyPath] = Counter()  # of arrays of tables
        while self._peek():
            if not self._accept("["):
                self._pair(table)
                continue
            in_array = self._accept("[")
            table = self._key(())
            if in_array:
                lengths[table] += 1
                table = (*table, lengths[table] - 1)
            self.keys[table] = self._tokens[self._position - 1]
            self._position += 2 if in_array else 1

    # pair = key "=" value
    def _pair(self, table: KeyPath) -> None:
        path = self._key(table)
        self._take()
        self._value(path)

    # key = part ("." part)*
    def _key(self, path: KeyPath) -> KeyPath:
        while True:
            part = self._take()
            path = (*path, tomli.loads(f"key = {part.text}")["key"] if part.text[0] in "\"'" else part.text)
            self.keys.setdefault(path, part)
            if not self._accept("."):
                return path

    # value = "[" value,* "]" | "{" pair,* "}" | string | number, date or boolean
    def _value(self, path: KeyPath) -> None:
        span = self._take()
        if span.text in ("[", "{"):
            index = 0
            while self._peek() not in ("]", "}"):
                if span.text == "[":
                    self._value((*path, index))
                else:
                    self._pair(path)
                index += 1
                self._accept(",")
            span = span.to(self._take())
        elif span.text[0] in "\"'":
            quotes = 3 if span.text[:3] in ('"""', "'''") else 1
            span = Span(self.source, span.start + quotes, span.end - quotes)
        else:
            while self._peek() not in ("", ",", "]", "}") and self._tokens[self._position].line == span.line:
                span = span.to(self._take())
        self.values[path] = span
