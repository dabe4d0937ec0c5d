"""Parses expressions and types."""

from __future__ import annotations

import re
from itertools import pairwise

from kbuild.compiler.ir.types import BOOL, MATRIX_LAYOUTS
from kbuild.compiler.syntax import literals, tree
from kbuild.compiler.syntax.cursor import RESERVED, Cursor, unsupported
from kbuild.compiler.syntax.lexer import Token
from kbuild.diagnostics import Span, error

_LEVELS = ["||", "&&", "|", "^", "&", "== !=", "< <= > >= is as", "<< >>", "+ -", "* / %"]
_PRECEDENCE = {operator: level for level, operators in enumerate(_LEVELS) for operator in operators.split()}
_ASSIGNMENTS = frozenset(["=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>="])
_PREFIXES = frozenset(["-", "+", "!", "~", "++", "--", "*", "&", "no_diff"])
_POSTFIXES = frozenset(["(", "[", ".", "::", "->", "++", "--", "<"])
_AFTER_GENERIC_ARGUMENTS = frozenset(["(", ")", ".", "::", ",", ";", "[", "]", "}", "?", ":", "==", "!=", ""])
_BUILT_IN_TYPE = re.compile(r"(bool|half|float|double|u?int)(\d+_t)?([1-4](x[1-4])?)?")
_PACK_OPERATORS = {"expand": tree.Expand, "each": tree.Each}
_C_INTEGERS = {"char": "int8_t", "short": "int16_t", "int": "int", "long": "int64_t"}


def _lambda_starts(tokens: list[Token]) -> set[int]:
    """The position of each `(` whose `)` stands before a `=>`."""
    found, opened = set(), []
    for position, token in enumerate(tokens[:-1]):
        if token.text == "(":
            opened.append(position)
        elif token.text == ")" and opened:
            start = opened.pop()
            if tokens[position + 1].text == "=>":
                found.add(start)
    return found


class ExpressionParser(Cursor):
    def __init__(self, tokens: list[Token], end: Span, language: int = 0) -> None:
        """`language` is the version that a `#language` directive asked for."""
        super().__init__(tokens, end)
        self.language = language
        # Only to settle `(a) - b`, `f(a < b, c > (d))` and `a < b && c > (d)`.
        self.type_names = {name.text for keyword, name in pairwise(tokens) if keyword.text in ("struct", "enum")}
        self.generic_names = {"Conditional"}
        self.variable_names: set[str] = set()
        # The positions at which trial parses failed, which keep parsing linear.
        self._not_generic: set[int] = set()
        self._not_type: set[int] = set()
        self.constant_names: set[str] = set()
        self.has_packs = False
        self._lambdas = _lambda_starts(tokens)

    def expression(self) -> tree.Expression:
        """assignment ("," assignment)*"""
        left = self.assignment()
        while self.accept(","):
            right = self.assignment()
            left = tree.Binary(self.since(left.span), ",", left, right)
        return left

    def assignment(self) -> tree.Expression:
        """binary ("?" expression ":" assignment | assignment-operator assignment)?"""
        depth = self.depth
        self.descend()
        result = self.lambda_() if self.position in self._lambdas else self.binary(0)
        operator = self.operator()
        if self.accept("?"):
            if_true = self.expression()
            self.expect(":")
            if_false = self.assignment()
            result = tree.Conditional(self.since(result.span), result, if_true, if_false)
        elif operator in _ASSIGNMENTS:
            self.skip_operator(operator)
            value = self.assignment()
            result = tree.Assign(self.since(result.span), operator[:-1], result, value)
        elif operator == "=>":
            raise error("a lambda's parameters need brackets and types", result.span, "write `(float x) => ...`")
        self.depth = depth
        return result

    def lambda_(self) -> tree.Expression:
        raise NotImplementedError

    def operator(self) -> str:
        text = self.token.text
        if text == ">":
            for part in (">", "="):
                following = self.peek(len(text))
                if following.text == part and not following.spaced:
                    text += part
        return text

    def skip_operator(self, operator: str) -> None:
        self.seek(self.position + (len(operator) if operator[0] == ">" else 1))

    def binary(self, lowest: int, in_generic: bool = False) -> tree.Expression:
        """unary (binary-operator unary)*"""
        left = self.unary()
        while True:
            operator = self.operator()
            if _PRECEDENCE.get(operator, -1) < lowest or (in_generic and operator[0] == ">"):
                return left
            self.skip_operator(operator)
            right = self.type() if operator in ("is", "as") else self.binary(_PRECEDENCE[operator] + 1, in_generic)
            left = tree.Binary(self.since(left.span), operator, left, right)

    def unary(self) -> tree.Expression:
        """prefix-operator unary | "(" type ")" unary | postfix"""
        token, depth = self.token, self.depth
        result: tree.Expression
        if token.text in _PREFIXES:
            self.descend()
            self.advance()
            operand = self.unary()
            result = tree.Unary(self.since(token.span), token.text, operand)
        elif self._at_pack_operator():
            self.descend()
            self.advance()
            operand = self.assignment() if token.text == "expand" else self.unary()
            result = _PACK_OPERATORS[token.text](self.since(token.span), operand)
        elif token.text == "(" and self.peek().kind == "name" and (type := self.attempt(self._cast_prefix)):
            self.descend()
            operand = self.unary()
            result = tree.Cast(self.since(token.span), type, operand)
        else:
            result = self.primary()
            if self.token.text in _POSTFIXES:
                result = self._postfix(result)
        self.depth = depth
        return result

    def _at_pack_operator(self) -> bool:
        """Whether `expand` or `each` is a keyword here. A program may also have a function of either name."""
        if self.token.text not in _PACK_OPERATORS or self.token.text in self.variable_names:
            return False
        return self.peek().kind == "name" or (self.peek().text == "(" and self.has_packs)

    def _cast_prefix(self) -> tree.Expression:
        self.advance()
        type = self.type(arrays=self.is_type_name(self.token.text))
        self.expect(")")
        following = self.token
        starts_operand = following.kind in ("name", "number", "char") or following.text in ("(", "!", "~", "{")
        certain = isinstance(type, tree.PointerTo | tree.Generic | tree.WithLayout) or (
            isinstance(type, tree.Name | tree.Member) and self.is_type_name(type.name)
        )
        if following.text in ("is", "as") or not (starts_operand or (certain and following.text in _PREFIXES)):
            raise self.unexpected("an operand")
        return type

    def is_type_name(self, name: str) -> bool:
        return name not in self.variable_names and (name in self.type_names or bool(_BUILT_IN_TYPE.fullmatch(name)))

    def _postfix(self, base: tree.Expression) -> tree.Expression:
        """primary ("(" arguments ")" | "[" arguments "]" | ("." | "::" | "->") name | "++" | "--" | generics)*"""
        while self.token.text in _POSTFIXES:
            text = self.token.text
            self.descend()
            if text == "<":
                arguments = self._generic_arguments_of(base)
                if arguments is None:
                    break
                base = tree.Generic(self.since(base.span), base, arguments)
                continue
            self.advance()
            if text == "(":
                arguments = self.separated(self.assignment, ")")
                base = tree.Call(self.since(base.span), base, arguments)
            elif text == "[":
                arguments = self.separated(self.assignment, "]")
                base = tree.Index(self.since(base.span), base, arguments)
            elif text in ("++", "--"):
                base = tree.Unary(self.since(base.span), text, base, postfix=True)
            else:
                base = self._member(tree.Unary(base.span, "*", base) if text == "->" else base)
        return base

    def _member(self, base: tree.Expression | None) -> tree.Member:
        name = self.function_name() if self.peek().text == "(" and self.peek(2).text == ")" else self.name()
        return tree.Member(self.since((base or name).span), base, name.text, name.span)

    def function_name(self) -> Token:
        """name | "operator" (operator | "(" ")" | "[" "]")"""
        name = self.name()
        if name.text != "operator":
            return name
        symbol = self.operator()
        if self.token.kind != "symbol":
            raise self.unexpected("an operator")
        self.skip_operator(symbol)
        if symbol in ("(", "["):
            symbol += self.expect(")" if symbol == "(" else "]").text
        return Token("name", f"operator{symbol}", self.since(name.span))

    def _generic_arguments_of(self, base: tree.Expression) -> list[tree.Expression] | None:
        position = self.position
        named = isinstance(base, tree.Member) or (isinstance(base, tree.Name) and base.name not in self.variable_names)
        if not named or position in self._not_generic:
            return None
        arguments = self.attempt(lambda: self.generic_arguments(base))
        if arguments is None or self.token.text not in _AFTER_GENERIC_ARGUMENTS:
            self._not_generic.add(position)
            self.seek(position)
            return None
        return arguments

    def generic_arguments(self, base: tree.Expression) -> list[tree.Expression]:
        """ "<" (type | binary),* ">"; unless `base` is known to be generic, no operator looser than a shift."""
        known = isinstance(base, tree.Name | tree.Member) and base.name in self.generic_names
        depth = self.depth
        self.descend()
        self.expect("<")
        arguments = self.separated(lambda: self.generic_argument("||" if known else "<<"), ">")
        self.depth = depth
        return arguments

    def generic_argument(self, loosest: str = "<<") -> tree.Expression:
        position = self.position
        if self.token.kind == "name" and position not in self._not_type:
            type = self.attempt(self.type)
            if type is not None and self.token.text in (",", ">"):
                return type
            self._not_type.add(position)
            self.seek(position)
        return self.binary(_PRECEDENCE[loosest], in_generic=True)

    def primary(self) -> tree.Expression:
        """name | "::" name | literal | "(" expression ")" | "{" assignment,* "}" """
        token = self.token
        if token.kind == "name" and token.text not in RESERVED:
            if token.text == "new" and self.peek().kind == "name":
                self.advance()  # with no classes, it can only make a value
                token = self.token
            if token.text == "try" and self.peek().kind == "name":
                raise unsupported("`try`", token.span, "return an `Optional`")
            self.advance()
            if token.text == "spirv_asm" and self.token.text == "{":
                self._skip_braces()  # it stands in another target's case, which is never checked
            if token.text in ("true", "false"):
                return tree.Literal(token.span, token.text == "true", BOOL)
            return tree.Name(token.span, token.text)
        if token.kind in ("number", "char"):
            return tree.Literal(token.span, *literals.number(self.advance()))
        if token.kind == "string":
            text = self.string()
            return tree.String(self.since(token.span), text)
        if self.accept("("):
            if self.language >= 2026:
                return self._tuple(token.span)
            inner = self.expression()
            self.expect(")")
            inner.span = inner.span if isinstance(inner, tree.Name) else self.since(token.span)
            return inner
        if self.accept("{"):
            items = self.separated(self.assignment, "}")
            return tree.Braces(self.since(token.span), items)
        if self.accept("::"):
            return self._member(None)
        if token.text == "[" and self.peek().text in ("&", "=", "]"):
            raise error("a lambda has no list of captures", token.span, "write `(float x) => ...`")
        raise self.unexpected("an expression")

    def _tuple(self, start: Span) -> tree.Expression:
        """The rest of a parenthesised list. Since Slang 2026, its commas make a tuple and are not operators."""
        items = self.separated(self.assignment, ")")
        return items[0] if len(items) == 1 else tree.Call(self.since(start), tree.Name(start, "makeTuple"), items)

    def _skip_braces(self) -> None:
        self.expect("{")
        depth = 1
        while depth and self.token.kind != "end":
            depth += {"{": 1, "}": -1}.get(self.advance().text, 0)

    def string(self) -> str:
        """string+"""
        if self.token.kind != "string":
            raise self.unexpected("a string")
        parts = []
        while self.token.kind == "string":
            parts.append(literals.string(self.advance()))
        return "".join(parts)

    def type(self, arrays: bool = True) -> tree.Expression:
        """name (generic-arguments | ("." | "::") name)* ("*" | "[" expression? "]")*"""
        depth = self.depth
        if self._at_pack_operator():
            self.descend()
            keyword, pattern = self.advance(), self.type(arrays)
            self.depth = depth
            return _PACK_OPERATORS[keyword.text](self.since(keyword.span), pattern)
        modifiers = set()
        while self.token.text in ("const", "volatile", "no_diff", *MATRIX_LAYOUTS):
            modifiers.add(self.advance().text)
        type = self._type_name()
        while True:
            self.descend()
            if self.token.text == "<" and not isinstance(type, tree.Generic):
                arguments = self.generic_arguments(type)
                type = tree.Generic(self.since(type.span), type, arguments)
            elif self.accept(".") or self.accept("::"):
                type = self._member(type)
            elif self.accept("*"):
                type = tree.PointerTo(self.since(type.span), type)
            elif arrays and self.accept("["):  # unlike after a name, the last is the outermost
                lengths = self.separated(self.assignment, "]")
                type = tree.Index(self.since(type.span), type, lengths)
            else:
                self.depth = depth
                return self.with_layout(type, modifiers)

    def with_layout(self, type: tree.Expression, modifiers: set[str]) -> tree.Expression:
        layouts = [layout for layout in MATRIX_LAYOUTS if layout in modifiers]
        if len(layouts) > 1:
            raise error("a matrix cannot be both `row_major` and `column_major`", type.span)
        return tree.WithLayout(type.span, layouts[0], type) if layouts else type

    def _type_name(self) -> tree.Expression:
        if self.accept("::"):
            return self._member(None)
        if self.token.text == "functype":
            return self._function_type()
        if self.token.text == "(" and self.peek().text == "each":
            self.advance()
            member = self.type()
            self.expect(")")
            return member
        if self.token.text == "struct" and self.peek().text == "{":
            raise unsupported("anonymous structs", self.token.span, "give it a name")
        if not self.at_name() or self.token.text in ("true", "false"):
            raise self.unexpected("a type")
        name = self.advance()
        if name.text == "unsigned":
            signed = _C_INTEGERS[self.advance().text] if self.token.text in _C_INTEGERS else "int"
            return tree.Name(self.since(name.span), f"u{signed}")
        return tree.Name(name.span, name.text)

    def _function_type(self) -> tree.Expression:
        """ "functype" "(" type,* ")" "->" type, which is an `IFunc`."""
        self.descend()
        keyword = self.advance()
        self.expect("(")
        parameters = self.separated(self._parameter_type, ")")
        self.expect("->")
        result = self.type()
        return tree.Generic(self.since(keyword.span), tree.Name(keyword.span, "IFunc"), [result, *parameters])

    def _parameter_type(self) -> tree.Expression:
        if self.token.text in ("in", "out", "inout"):  # the function that is passed has its own modes
            self.advance()
        return self.type()

    def conjunction(self) -> tree.Expression:
        """type ("&" type)*"""
        type = self.type()
        while self.accept("&"):
            other = self.type()
            type = tree.Binary(self.since(type.span), "&", type, other)
        return type

    def array_suffixes(self, element: tree.Expression) -> tree.Expression:
        """("[" expression? "]")*, where the first is the outermost."""
        depth, lengths = self.depth, []
        while self.accept("["):
            self.descend()
            lengths.append(self.separated(self.assignment, "]"))
        for length in reversed(lengths):
            element = tree.Index(self.since(element.span), element, length)
        self.depth = depth
        return element
