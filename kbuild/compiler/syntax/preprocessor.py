"""Directives: includes, definitions and conditionals."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

from kbuild.compiler.files import Files
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.types import INT64
from kbuild.compiler.options import Options
from kbuild.compiler.syntax import tree
from kbuild.compiler.syntax.cursor import Cursor
from kbuild.compiler.syntax.expressions import ExpressionParser
from kbuild.compiler.syntax.lexer import MAX_TOKENS, Token, spell, tokenize, too_many_tokens
from kbuild.compiler.syntax.macros import Expander, Macro, checked_body, parse_definition
from kbuild.diagnostics import MAX_ERRORS, Diagnostic, LimitExceeded, Source, Span, UserError, error, suggest

MAX_INCLUDE_DEPTH = 64

_TOKENS_PER_INCLUDE = 100  # what finding a file costs, even an empty one
_PREDEFINED = (("__SLANG__", "1"), ("__SLANG_COMPILER__", "1"), ("__HLSL__", "0"), ("__KBUILD__", "1"))
_OTHER_DIRECTIVES = ("define", "undef", "include", "pragma", "error", "warning", "line", "language", "lang", "version")
_CONDITIONALS = ("if", "ifdef", "ifndef", "elif", "else", "endif")
_NOT_AN_INTEGER = "a preprocessor condition must be an integer expression"


@dataclass
class _Conditional:
    opener: Span
    active: bool
    settled: bool  # no later branch can be taken
    seen_else: bool = False


def search(names: list[str], beside: Path, options: Options, files: Files) -> Path | None:
    """The first of `names` in the folder of the file that names it, or else in an include folder."""
    folders = [beside.parent, *(files.root / folder for folder in options.include_dirs)]
    return files.find(Path(os.path.normpath(folder / name.replace("\\", "/"))) for folder in folders for name in names)


class Preprocessor:
    """Preprocesses one file and what it `#include`s. Macros do not cross an `import`."""

    def __init__(self, options: Options, files: Files) -> None:
        self.options = options
        self.files = files
        self.diagnostics: list[Diagnostic] = []
        self.paths: dict[Source, Path] = {}
        self.language = 0  # 2026 if `#language` asks for that version or a later one
        self._output: list[Token] = []
        self._expander = Expander()
        self._once: set[Path] = set()
        self._tokens: dict[Source, list[Token]] = {}
        self._tokens_left = MAX_TOKENS
        for name, value in (*_PREDEFINED, *options.defines):
            self._expander.macros[name] = Macro(checked_body(tokenize(Source(name, value))))

    def run(self, path: Path, named_at: Span | None = None) -> list[Token]:
        self._file(path, named_at, 0)
        return self._output

    def _file(self, path: Path, named_at: Span | None, depth: int) -> None:
        source = self.files.source(path, named_at)
        self.paths[source] = path
        source.require_text("\0")  # a comment may be in any encoding
        tokens = self._tokens.get(source) or self._tokens.setdefault(source, tokenize(source))
        self._tokens_left -= len(tokens) + (_TOKENS_PER_INCLUDE if depth > 0 else 0)
        if self._tokens_left < 0:
            raise too_many_tokens(named_at)
        if depth > MAX_INCLUDE_DEPTH:
            message = f"includes go more than {MAX_INCLUDE_DEPTH} deep"
            raise LimitExceeded(Diagnostic(message, named_at, "a file that includes itself needs `#pragma once`"))
        conditionals: list[_Conditional] = []
        start = 0
        while start < len(tokens):
            is_directive = tokens[start].text == "#"
            end = start + 1
            while end < len(tokens) and not (tokens[end].starts_line and (is_directive or tokens[end].text == "#")):
                end += 1
            try:
                if is_directive:
                    self._directive(tokens[start + 1 : end], conditionals, path, depth)
                elif not conditionals or conditionals[-1].active:
                    self._output += self._expander.expand(tokens[start:end])
            except LimitExceeded:
                raise
            except UserError as problem:
                self.diagnostics += problem.diagnostics
            if sum(each.severity == "error" for each in self.diagnostics) >= MAX_ERRORS:
                return
            start = end
        self.diagnostics += [Diagnostic("this conditional has no `#endif`", each.opener) for each in conditionals]

    def _directive(self, line: list[Token], conditionals: list[_Conditional], path: Path, depth: int) -> None:
        if not line:
            return
        name, rest = line[0], line[1:]
        cursor = Cursor(rest, line[-1].span)
        if name.text in _CONDITIONALS:
            self._conditional(name, rest, conditionals)
        elif conditionals and not conditionals[-1].active:
            return
        elif name.text == "define":
            self._expander.macros.update([parse_definition(cursor)])
        elif name.text == "undef":
            self._expander.macros.pop(cursor.name().text, None)
        elif name.text == "include":
            self._include(name, rest, path, depth)
        elif name.text == "pragma" and spell(rest) == "once":
            self._once.add(path.resolve())
        elif name.text in ("language", "lang"):
            self.language = 2026 if re.search(r"202[6-9a-z]|latest", spell(rest)) else 0
        elif name.text in ("error", "warning"):
            said = Diagnostic(f"#{name.text} {spell(rest)}", name.span.to(line[-1].span))
            if name.text == "error":
                raise UserError(said)
            if len(self.diagnostics) < MAX_ERRORS:
                self.diagnostics.append(said._replace(severity="warning"))
        elif name.text not in _OTHER_DIRECTIVES:
            raise error(
                f"unknown directive `#{name.text}`", name.span, suggest(name.text, _OTHER_DIRECTIVES + _CONDITIONALS)
            )

    def _include(self, keyword: Token, rest: list[Token], path: Path, depth: int) -> None:
        text = spell(rest if rest and rest[0].text == "<" else self._expander.expand(rest))
        if len(text) < 3 or text[0] + text[-1] not in ('""', "<>"):
            raise error("expected a file name in quotes after `#include`", keyword.span)
        span = rest[0].span.to(rest[-1].span)
        found = search([text[1:-1]], path, self.options, self.files)
        if found is None:
            raise error(
                f"cannot find `{text[1:-1]}`", span, "kbuild looks beside this file, then in the include folders"
            )
        if found.resolve() not in self._once:
            self._file(found, span, depth + 1)

    def _conditional(self, keyword: Token, rest: list[Token], conditionals: list[_Conditional]) -> None:
        if keyword.text in ("if", "ifdef", "ifndef"):
            skipped = bool(conditionals) and not conditionals[-1].active
            conditionals.append(_Conditional(keyword.span, False, skipped))
        elif not conditionals:
            raise error(f"`#{keyword.text}` has no `#if`", keyword.span)
        if keyword.text == "endif":
            conditionals.pop()
            return
        current = conditionals[-1]
        if current.seen_else:
            raise error(f"`#{keyword.text}` follows `#else`", keyword.span)
        current.seen_else = keyword.text == "else"
        current.active = False
        if not current.settled:
            current.active = current.settled = current.seen_else or self._holds(keyword, rest)

    def _holds(self, keyword: Token, rest: list[Token]) -> bool:
        end = (rest or [keyword])[-1].span
        cursor = Cursor(rest, end)
        if keyword.text in ("ifdef", "ifndef"):
            return (cursor.name().text in self._expander.macros) == (keyword.text == "ifdef")
        tokens = []
        while cursor.token.kind != "end":
            token = cursor.advance()
            if token.text == "defined":
                parenthesised = cursor.accept("(")
                token = Token("number", str(int(cursor.name().text in self._expander.macros)), token.span)
                if parenthesised:
                    cursor.expect(")")
            tokens.append(token)
        # Names that are left count as zero. Python's True and False come in through defines.
        tokens = [
            Token("number", str(int(token.text in ("true", "True"))), token.span) if token.kind == "name" else token
            for token in self._expander.expand(tokens)
        ]
        parser = ExpressionParser(tokens, end)
        condition = parser.expression()
        if parser.token.kind != "end":
            raise parser.unexpected("the end of the line")
        return bool(_evaluate(condition))


def _evaluate(node: tree.Expression) -> int:
    if isinstance(node, tree.Literal) and node.type and not node.type.is_float:
        return int(node.number)
    if isinstance(node, tree.Conditional):
        return _evaluate(node.if_true if _evaluate(node.condition) else node.if_false)
    if isinstance(node, tree.Unary) and node.operator in ("+", "-", "!", "~"):
        operand = _evaluate(node.operand)
        return {"+": operand, "-": -operand, "!": int(not operand), "~": ~operand}[node.operator]
    if isinstance(node, tree.Binary):
        chain = node.chain()
        return reduce(_combine, chain, _evaluate(chain[0].left))
    raise error(_NOT_AN_INTEGER, node.span)


def _combine(left: int, node: tree.Binary) -> int:
    if node.operator in ("&&", "||"):
        settled = bool(left) == (node.operator == "||")
        return int(bool(left if settled else _evaluate(node.right)))
    kind = ops.OPERATORS.get(node.operator)
    try:
        result = ops.fold(kind, [left, _evaluate(node.right)], INT64, INT64) if kind else None
    except ZeroDivisionError:
        raise error("division by zero", node.span) from None
    if result is None:
        raise error(_NOT_AN_INTEGER, node.span)
    return int(result)
