"""Macro definitions and their expansion, by C's rules."""

from __future__ import annotations

from typing import NamedTuple

from kbuild.compiler.syntax.cursor import MAX_NESTING, Cursor
from kbuild.compiler.syntax.lexer import Token, spell, tokenize
from kbuild.diagnostics import Diagnostic, LimitExceeded, Source, Span, error

MAX_EXPANDED_TOKENS = 1_000_000


class Macro(NamedTuple):
    body: list[Token]
    parameters: list[str] | None = None
    variadic: bool = False


def parse_definition(cursor: Cursor) -> tuple[str, Macro]:
    """name ("(" (name | "..." | name "..."),* ")")? token*"""
    if cursor.token.kind != "name":
        raise cursor.unexpected("a macro name")
    name = cursor.advance().text
    parameters, variadic = None, False
    if not cursor.token.spaced and cursor.accept("("):
        parameters = []
        while cursor.token.text != ")" and not variadic:
            parameters.append("__VA_ARGS__" if cursor.token.text == "..." else cursor.name().text)
            variadic = cursor.accept("...")
            if not cursor.accept(","):
                break
        cursor.expect(")")
    body = [token for token in cursor.tokens[cursor.position :] if token.kind != "end"]
    return name, Macro(checked_body(body), parameters, variadic)


def checked_body(body: list[Token]) -> list[Token]:
    if body and "##" in (body[0].text, body[-1].text):
        raise error("`##` needs a token on each side", body[0 if body[0].text == "##" else -1].span)
    return body


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _size(tokens: list[Token]) -> int:
    """What some tokens count for against the limit. Long strings count for more, since they may be joined."""
    return len(tokens) + sum([len(token.text) for token in tokens]) // 32


def _hiding(token: Token, hidden: frozenset[str]) -> Token:
    hidden = token.hidden | hidden if token.hidden else hidden
    return Token(token.kind, token.text, token.span, token.spaced, False, hidden)


class Expander:
    """Expands macros. Tokens from a macro's body take the span of its use, so that errors point at the user's line."""

    def __init__(self) -> None:
        self.macros: dict[str, Macro] = {}
        self._budget = MAX_EXPANDED_TOKENS

    def expand(self, tokens: list[Token], depth: int = 0) -> list[Token]:
        output, pending = [], tokens[::-1]
        while pending:
            token = pending.pop()
            macro = self.macros.get(token.text)
            if macro is None or token.text in token.hidden:
                output.append(self._built_in(token) if token.text in ("__LINE__", "__FILE__") else token)
            elif macro.parameters is None:
                pending += reversed(self._substitute(macro, token, {}, token.hidden, depth))
            elif pending and pending[-1].text == "(":
                arguments, closer = self._arguments(macro, macro.parameters, token, pending)
                pending += reversed(self._substitute(macro, token, arguments, token.hidden & closer.hidden, depth))
            else:
                output.append(token)
        return output

    def _built_in(self, token: Token) -> Token:
        if token.text == "__LINE__":
            return Token("number", str(token.span.line), token.span)
        return Token("string", _quoted(token.span.source.name), token.span)

    def _arguments(
        self, macro: Macro, parameters: list[str], use: Token, pending: list[Token]
    ) -> tuple[dict[str, list[Token]], Token]:
        pending.pop()
        arguments: list[list[Token]] = [[]]
        open_parentheses = 0
        while pending and (open_parentheses or pending[-1].text != ")"):
            token = pending.pop()
            if token.text == "(":
                open_parentheses += 1
            elif token.text == ")":
                open_parentheses -= 1
            if (
                token.text == ","
                and not open_parentheses
                and not (macro.variadic and len(arguments) == len(parameters))
            ):
                arguments.append([])
            else:
                arguments[-1].append(token)
        if not pending:
            raise error(f"the arguments of macro `{use.text}` are never closed", use.span)
        if not parameters and arguments == [[]]:
            arguments = []
        if macro.variadic and len(arguments) == len(parameters) - 1:
            arguments.append([])
        if len(arguments) != len(parameters):
            raise error(
                f"macro `{use.text}` takes {len(parameters)} arguments, but was given {len(arguments)}", use.span
            )
        self._spend(sum(map(len, arguments)), use.span, 0)
        return dict(zip(parameters, arguments, strict=True)), pending.pop()

    def _spend(self, tokens: int, span: Span, depth: int) -> None:
        self._budget -= tokens + 1
        if self._budget < 0 or depth > MAX_NESTING:
            message = f"macros expand to more than {MAX_EXPANDED_TOKENS:,} tokens or {MAX_NESTING} levels"
            raise LimitExceeded(Diagnostic(message, span))

    def _substitute(
        self, macro: Macro, use: Token, arguments: dict[str, list[Token]], hidden: frozenset[str], depth: int
    ) -> list[Token]:
        hidden |= {use.text}
        self._spend(_size(macro.body), use.span, depth + len(hidden))
        if macro.parameters is None and all(token.text != "##" for token in macro.body):
            return [Token(token.kind, token.text, use.span, token.spaced, False, hidden) for token in macro.body]
        body, expanded = macro.body, {}
        result: list[Token] = []
        index, pasting, left_is_empty = 0, False, False
        while index < len(body):
            token = body[index]
            index += 1
            following = body[index].text if index < len(body) else ""
            if token.text == "##":
                pasting = True
                continue
            if token.text == "#" and following in arguments:
                part = [Token("string", _quoted(spell(arguments[following])), use.span)]
                index += 1
            elif token.text not in arguments:
                part = [Token(token.kind, token.text, use.span)]
            elif pasting or following == "##":
                part = arguments[token.text]
            else:
                if token.text not in expanded:
                    expanded[token.text] = self.expand(arguments[token.text], depth + 1)
                part = expanded[token.text]
            self._spend(_size(part) - 1, use.span, depth)
            part = [_hiding(each, hidden) for each in part]
            if part:
                part[0].spaced = token.spaced or not result
            if pasting and not left_is_empty:
                if macro.variadic and result[-1].text == "," and token.text in arguments:
                    result = result if part else result[:-1]  # `, ## __VA_ARGS__`
                elif part:
                    part[:1] = self._paste(result.pop(), part[0], use.span, hidden)
            result += part
            pasting, left_is_empty = False, not part and (left_is_empty or not pasting)
        return result

    def _paste(self, left: Token, right: Token, span: Span, hidden: frozenset[str]) -> list[Token]:
        pasted = tokenize(Source("", left.text + right.text))
        return [Token(each.kind, each.text, span, left.spaced and each.spaced, False, hidden) for each in pasted]
