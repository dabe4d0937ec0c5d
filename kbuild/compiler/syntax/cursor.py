"""A position in a list of tokens, for the parsers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from kbuild.compiler.budget import EXPRESSION_STEPS, STEPS, STEPS_PER_TOKEN, Budget
from kbuild.compiler.syntax.lexer import Token
from kbuild.diagnostics import Diagnostic, LimitExceeded, Span, UserError, error, not_utf8

MAX_NESTING = 500

_T = TypeVar("_T")

# Slang's other keywords are contextual, and do name variables.
RESERVED = frozenset(
    ["if", "else", "for", "while", "do", "switch", "case", "default", "break", "continue", "return", "struct"]
)


class Cursor:
    def __init__(self, tokens: list[Token], end: Span) -> None:
        self.tokens = [*tokens, *[Token("end", "", end)] * 3]
        self.position, self.end = 0, len(tokens)
        self.token = self.tokens[0]
        self.depth = 0
        self.budget = Budget(STEPS + STEPS_PER_TOKEN * len(tokens))

    def seek(self, position: int) -> None:
        if position < self.position:  # trial parses can nest
            self.budget.spend(EXPRESSION_STEPS + self.position - position, self.token.span)
        self.position = position
        self.token = self.tokens[position]

    def peek(self, ahead: int = 1) -> Token:
        return self.tokens[self.position + ahead]

    def advance(self) -> Token:
        token = self.token
        if token.kind != "end":
            self.position += 1
            self.token = self.tokens[self.position]
        return token

    def accept(self, text: str) -> bool:
        if self.token.text != text:
            return False
        self.advance()
        return True

    def expect(self, text: str) -> Token:
        if self.token.text != text:
            raise self.unexpected(f"`{text}`", after_previous=text in (";", ")", "]"))
        return self.advance()

    def at_name(self) -> bool:
        return self.token.kind == "name" and self.token.text not in RESERVED

    def name(self) -> Token:
        if not self.at_name():
            raise self.unexpected("a name")
        return self.advance()

    def since(self, start: Span) -> Span:
        return start.to(self.tokens[self.position - 1].span)

    def separated(self, item: Callable[[], _T], closer: str) -> list[_T]:
        """(item ("," item)* ","?)? closer"""
        items = []
        while self.token.text != closer:
            items.append(item())
            if not self.accept(","):
                break
        self.expect(closer)
        return items

    def attempt(self, parse: Callable[[], _T]) -> _T | None:
        """Parses speculatively: returns what `parse` does, or None with the position unchanged."""
        position, depth = self.position, self.depth
        try:
            return parse()
        except LimitExceeded:
            raise
        except UserError:
            self.seek(position)
            self.depth = depth
            return None

    def descend(self) -> None:
        """Enters one more level of nesting, up to the limit. The caller restores `depth`."""
        self.depth += 1
        if self.depth > MAX_NESTING:
            message = f"this is nested more than {MAX_NESTING} levels deep"
            raise LimitExceeded(Diagnostic(message, self.token.span))

    def unexpected(self, wanted: str, after_previous: bool = False) -> UserError:
        token = self.token
        if token.kind == "open_comment":
            return error("this comment is never closed", token.span._replace(end=token.span.start + 2))
        if token.kind == "open_string":
            return error("this string is never closed", token.span._replace(end=token.span.start + 1))
        if token.kind == "invalid":
            if token.text in "\0\ufffd":
                return not_utf8(token.span)
            return error(f"unexpected character {token.text!r} (U+{ord(token.text):04X})", token.span)
        span = token.span
        if self.position and (token.kind == "end" or (after_previous and token.starts_line)):
            previous = self.tokens[self.position - 1].span
            span = previous._replace(start=previous.end)
        found = "the end of the input" if token.kind == "end" else f"`{token.text}`"
        return error(f"expected {wanted}, found {found}", span)


def unsupported(feature: str, span: Span, help: str | None = None) -> UserError:
    return error(f"kbuild does not support {feature}", span, help)
