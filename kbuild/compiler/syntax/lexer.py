"""Text to tokens. The lexer never fails: what it cannot read is a token that the parser rejects."""

from __future__ import annotations

import re

from kbuild.diagnostics import Diagnostic, LimitExceeded, Source, Span

MAX_TOKENS = 2_000_000

# `>` always stands alone, since it may close generic arguments; the parser joins `>>`, `>=` and `>>=`.
# An open string takes in every quote that it has looked past, so that no text is searched again and again.
_TOKEN = re.compile(
    r"""
    (?P<space>   [^\S\n]+ | \\[ \t]*\n | //[^\n]* (?: (?<=\\)\n[^\n]* )* | /\*[\s\S]*?\*/ )
  | (?P<newline> \n )
  | (?P<string>  R"(?P<delimiter>\w{0,16})\([\s\S]*?\)(?P=delimiter)" | "[^"\\\n]* (?: \\[\s\S][^"\\\n]* )* " )
  | (?P<open_string> R"\w{0,16}\([\s\S]* | " (?: [^\\\n]*\\[\s\S] )* )
  | (?P<name>    [^\W\d]\w* )
  | (?P<number>  0[xX][\da-fA-F]*\.?[\da-fA-F]*[pP][+-]?\d+\w*
               | (?: \d[\d_]* (?:\.(?![xr])\d*)? | \.\d+ ) (?:\#INF|[eE][+-]?\d+)? \w* )
  | (?P<char>    '(?:[^'\\\n]|\\.[\w{}]*)' )
  | (?P<open_comment> /\*[\s\S]* )
  | (?P<symbol>  <<= | \.\.\. | [-+*/%&|^<=!]= | \+\+ | -- | && | \|\| | << | -> | => | :: | \#\#
               | [-+*/%&|^<>=!~?:;,.(){}\[\]\#$] )
  | (?P<invalid> [\s\S] )
    """,
    re.VERBOSE,
)


class Token:
    __slots__ = ("hidden", "kind", "spaced", "span", "starts_line", "text")

    def __init__(
        self,
        kind: str,
        text: str,
        span: Span,
        spaced: bool = True,
        starts_line: bool = False,
        hidden: frozenset[str] = frozenset(),
    ) -> None:
        self.kind = kind  # a group of _TOKEN, or "end"
        self.text = text
        self.span = span
        self.spaced = spaced
        self.starts_line = starts_line
        self.hidden = hidden  # the macros that it came from, which it cannot start again


def tokenize(source: Source, start: int = 0, end: int | None = None) -> list[Token]:
    tokens = []
    spaced = starts_line = True
    for match in _TOKEN.finditer(source.text, start, len(source.text) if end is None else end):
        kind = match.lastgroup
        if kind == "space":
            spaced = True
        elif kind == "newline":
            spaced = starts_line = True
        elif kind is not None:
            tokens.append(Token(kind, match[0], Span(source, *match.span()), spaced, starts_line))
            spaced = starts_line = False
            if len(tokens) > MAX_TOKENS:
                raise too_many_tokens(tokens[-1].span)
    return tokens


def too_many_tokens(span: Span | None) -> LimitExceeded:
    message = f"this source and what it includes pass the limit of {MAX_TOKENS:,} tokens"
    return LimitExceeded(Diagnostic(message, span, "pass large tables as tensors"))


def spell(tokens: list[Token]) -> str:
    return "".join(f" {token.text}" if token.spaced else token.text for token in tokens).strip()
