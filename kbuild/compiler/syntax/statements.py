"""Parses statements, and recovers from errors at `;` and `}`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from kbuild.compiler.syntax import tree
from kbuild.compiler.syntax.cursor import unsupported
from kbuild.compiler.syntax.expressions import ExpressionParser
from kbuild.compiler.syntax.lexer import Token
from kbuild.diagnostics import MAX_ERRORS, Diagnostic, LimitExceeded, Span, UserError, error

_S = TypeVar("_S", bound=tree.Statement)

_DECLARATION_WORDS = frozenset(
    {"let", "var", "const", "constexpr", "static", "groupshared", "precise", "volatile", "dyn", "some"}
    | {"struct", "enum", "typedef", "typealias", "using"}
)


class StatementParser(ExpressionParser):
    def __init__(self, tokens: list[Token], end: Span, language: int = 0) -> None:
        super().__init__(tokens, end, language)
        self.errors: list[Diagnostic] = []

    def declaration(self, attributes: dict[str, tree.Attribute] | None = None) -> list[tree.Declaration]:
        raise NotImplementedError

    def until(self, item: Callable[[], Sequence[_S]], *closers: str) -> list[_S | tree.Broken]:
        """item*, up to one of `closers` or the end. An item with an error is reported and skipped."""
        items: list[_S | tree.Broken] = []
        while self.token.text not in closers and self.token.kind != "end":
            start, depth = self.position, self.depth
            try:
                items += item()
            except LimitExceeded:
                raise
            except UserError as problem:
                self.errors += problem.diagnostics
                if len(self.errors) >= MAX_ERRORS:
                    self.seek(self.end)
                    break
                self.depth = depth
                items += self._skip_broken(start)
        return items

    def _skip_broken(self, start: int) -> list[tree.Broken]:
        """Skip to the end of what began at `start`, and return the names that it seems to declare."""
        failed, braces, names = self.position, 0, []
        self.seek(start)
        while self.token.kind != "end" and (braces or self.token.text != "}" or self.position == start):
            token = self.advance()
            if token.text == "{":
                braces += 1
            elif token.text == "}" and braces > 0:
                braces -= 1
            if not braces and (token.kind == "name" or token.text in (">", "*")) and self.at_name():
                names.append(tree.Broken(self.token.span, self.token.text, tree.Prefix()))
            if not braces and self.position > failed and token.text in (";", "}"):
                break
            # A missing `;` at the end of a line should not cost the next line.
            if not braces and self.position == failed and self.token.starts_line and self.token.kind == "name":
                break
        return names or [tree.Broken(self.tokens[start].span, "", tree.Prefix())]

    def attributes(self) -> dict[str, tree.Attribute]:
        """("[" (attribute ","?)* "]" | "[[" (attribute ","?)* "]]")*"""
        found: dict[str, tree.Attribute] = {}
        while self.accept("["):
            doubled = self.accept("[")
            while not self.accept("]"):
                attribute = self._attribute()
                found[attribute.name] = attribute
                self.accept(",")
            if doubled:
                self.expect("]")
        return found

    def _attribute(self) -> tree.Attribute:
        name = self.name()
        while self.accept("::"):
            name = self.name()
        arguments = self.separated(self.assignment, ")") if self.accept("(") else []
        return tree.Attribute(name.span, name.text.lower(), arguments)

    def block(self) -> tree.Block:
        """ "{" statement* "}" """
        opener = self.expect("{")
        statements = self.until(self.statements, "}")
        return tree.Block(self.close(opener), statements)

    def close(self, opener: Token) -> Span:
        if self.token.kind == "end":
            raise error("this `{` is never closed", opener.span)
        return self.expect("}").span

    def statement(self) -> tree.Statement:
        start = self.token.span
        statements = self.statements()
        return statements[0] if len(statements) == 1 else tree.Block(start, statements)

    def statements(self) -> list[tree.Statement]:
        """One statement, which may declare several variables."""
        depth = self.depth
        self.descend()
        attributes = self.attributes()
        statement = self._keyword_statement(attributes)
        result = [statement] if statement else self._simple_statement(attributes)
        self.depth = depth
        return result

    def _keyword_statement(self, attributes: dict[str, tree.Attribute]) -> tree.Statement | None:
        token = self.token
        match token.text:
            case "{":
                return self.block()
            case "if":
                return self._if()
            case "for" | "while" | "do":
                return self._loop(attributes)
            case "switch" | "__target_switch":
                return self._switch()
            case "$":
                return self._unrolled()
            case "break" | "continue":
                self.advance()
                label = self.advance().text if token.text == "break" and self.at_name() else None
                self.expect(";")
                return tree.Jump(token.span, token.text, label)
            case "return":
                self.advance()
                value = None if self.token.text == ";" else self.expression()
                self.expect(";")
                return tree.Return(token.span, value)
            case "__intrinsic_asm":
                self.advance()
                text = self.string()
                self.accept(",")
                return tree.Asm(token.span, text, self.separated(self.assignment, ";"))
            case "defer" if self.peek().kind == "name" or self.peek().text in ("{", "++", "--"):
                self.advance()
                return tree.Defer(token.span, self.statement())
            case "throw" | "discard" | "goto" if self.peek().kind == "name" or self.peek().text in ("{", ";"):
                raise unsupported(f"`{token.text}`", token.span)
        if self.at_name() and self.peek().text == ":":
            self.seek(self.position + 2)
            labelled = self.statement()
            if not isinstance(labelled, tree.Loop | tree.Switch):
                raise unsupported("a label on anything but a loop or a `switch`", token.span)
            labelled.label = token.text
            return labelled
        return None

    def _simple_statement(self, attributes: dict[str, tree.Attribute] | None = None) -> list[tree.Statement]:
        """ ";" | declaration | expression ";" """
        if self.accept(";"):
            return []
        if self._at_declaration():
            return [*self.declaration(attributes)]
        expression = self.expression()
        self.expect(";")
        return [tree.Evaluate(expression.span, expression)]

    def _at_declaration(self) -> bool:
        if self.token.kind != "name":
            return False
        following = self.peek()
        if self.token.text in _DECLARATION_WORDS and following.kind == "name":
            return True
        if self.token.text in ("functype", "expand"):
            return self.token.text == "functype"
        if following.kind != "name" and following.text not in ("<", ".", "::", "*", "["):
            return False
        if self.token.text in self.variable_names and following.text == "[":
            return False
        start = self.position
        if self.token.text == "no_diff":
            self.advance()
        found = self.attempt(self.type) is not None and self.at_name()
        found = found and not (self.tokens[start].text == "no_diff" and self.peek().text == "(")
        self.seek(start)
        return found

    def _if(self) -> tree.If:
        """branch ("else" branch)* ("else" statement)?"""
        branches = [self._branch()]
        while self.token.text == "else" and self.peek().text == "if":
            self.advance()
            branches.append(self._branch())
        return tree.If(branches[0].span, branches, self.statement() if self.accept("else") else None)

    def _branch(self) -> tree.Branch:
        """ "if" "(" (expression | "let" name "=" expression) ")" statement"""
        keyword = self.advance()
        self.expect("(")
        condition: tree.Expression | tree.Variable
        if self.token.text == "let" and self.peek().kind == "name":
            self.advance()
            name = self.name()
            self.expect("=")
            condition = tree.Variable(name.span, name.text, tree.Prefix(), None, self.expression())
        else:
            condition = self.expression()
        self.expect(")")
        return tree.Branch(keyword.span, condition, self.statement())

    def _loop(self, attributes: dict[str, tree.Attribute]) -> tree.Loop:
        """ "for" "(" simple-statement expression? ";" expression? ")" statement
        | "while" "(" expression ")" statement | "do" statement "while" "(" expression ")" ";"
        """
        keyword = self.advance()
        if keyword.text == "while":
            return tree.Loop(keyword.span, [], self._parenthesised(), None, self.statement(), True, attributes)
        if keyword.text == "do":
            body = self.statement()
            self.expect("while")
            loop = tree.Loop(keyword.span, [], self._parenthesised(), None, body, False, attributes)
            self.expect(";")
            return loop
        self.expect("(")
        if self.peek().kind == "name" and self.peek(2).text == ":":
            raise unsupported(
                "a `for` over a range", keyword.span, "count, as in `for (uint i = 0; i < x.size(0); i++)`"
            )
        initial = self._simple_statement()
        condition = None if self.token.text == ";" else self.expression()
        self.expect(";")
        step = None if self.token.text == ")" else self.expression()
        self.expect(")")
        return tree.Loop(keyword.span, initial, condition, step, self.statement(), True, attributes)

    def _parenthesised(self) -> tree.Expression:
        self.expect("(")
        expression = self.expression()
        self.expect(")")
        return expression

    def _unrolled(self) -> tree.Unrolled:
        """ "$" "for" "(" name "in" "Range" "(" arguments ")" ")" statement"""
        start = self.advance()
        self.expect("for")
        self.expect("(")
        name = self.name()
        for text in ("in", "Range", "("):
            self.expect(text)
        bounds = self.separated(self.assignment, ")")
        self.expect(")")
        return tree.Unrolled(start.span, name.text, bounds, self.statement())

    def _switch(self) -> tree.Switch:
        """("switch" "(" expression ")" | "__target_switch") "{" (label+ statement*)* "}" """
        keyword = self.advance()
        subject = self._parenthesised() if keyword.text == "switch" else None
        opener = self.expect("{")
        cases = []
        while self.token.text != "}" and self.token.kind != "end":
            start = self.token.span
            labels = [self._label()]
            while self.token.text in ("case", "default"):
                labels.append(self._label())
            cases.append(tree.Case(start, labels, self.until(self.statements, "case", "default", "}")))
        self.close(opener)
        return tree.Switch(keyword.span, subject, cases)

    def _label(self) -> tree.Expression | None:
        """("case" expression | "default") ":" """
        label = None
        if not self.accept("default"):
            self.expect("case")
            label = self.binary(0)
        self.expect(":")
        return label
