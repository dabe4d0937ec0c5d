"""The outermost scope. The standard library is indexed by name, and each part is parsed on first use."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from kbuild.compiler.check.built_ins.built_in_types import numeric_type
from kbuild.compiler.check.entities import Entity
from kbuild.compiler.check.scopes import Entry, ModuleScope, Symbol
from kbuild.compiler.ir import ops, rules
from kbuild.compiler.syntax import tree
from kbuild.compiler.syntax.declarations import DeclarationParser
from kbuild.compiler.syntax.lexer import tokenize
from kbuild.diagnostics import Source, Span

_FOLDER = Path(__file__).parents[2] / "stdlib"
# A declaration starts in the first column, and goes on through indented lines and lone braces.
_DECLARATION = re.compile(r"^[\w\[].*\n(?:[ {}].*\n|\n(?= ))*", re.MULTILINE)
_NAME = re.compile(r"\b(?:struct|enum|interface|typealias|namespace) (\w+)|(\w+)(?:<[^<>]*>)?\(|(\w+) =")
_ATTRIBUTES = re.compile(r"(?:\[[^]]*] ?)*")
_MEMBER = re.compile(r"^    (?=[\w\[])", re.MULTILINE)


def _name_after(source: Source, start: int) -> str:
    attributes = _ATTRIBUTES.match(source.text, start)
    name = _NAME.search(source.text, attributes.end() if attributes else start)
    assert name and name.lastindex
    return name[name.lastindex]


def _op_declarations() -> str:
    """A function for each of the op table's built-ins."""
    lines = []
    for name, kind in ops.BUILT_INS.items():
        assert isinstance(kind.rule, rules.Uniform)
        bound = "__BuiltinFloatingPointType" if kind.rule.domain == rules.FLOATS else "__BuiltinArithmeticType"
        operands = "xyz"[: kind.rule.arity]
        parameters = ", ".join(f"T {operand}" for operand in operands)
        body = f'return __op("{name}", {", ".join(operands)});'
        lines.append(f"[__elementwise] T {name}<T : {bound}>({parameters}) {{ {body} }}\n")
    return "".join(lines)


class Library(ModuleScope):
    def __init__(self, built_ins: dict[str, Entity], internals: dict[str, Entity]) -> None:
        super().__init__(None)
        self.names = {name: [entity] for name, entity in built_ins.items()}
        self.internals = internals  # found only from its own text
        self._unparsed: dict[str, list[Span]] = {}
        self._extensions_declaring: dict[str, list[Span]] = {}
        self._extensions: dict[Span, Symbol] = {}
        texts = {path.name: path.read_text(encoding="utf-8") for path in sorted(_FOLDER.glob("*.slang"))}
        self.sources = [
            Source(f"<kbuild>/{name}", text) for name, text in (texts | {"ops": _op_declarations()}).items()
        ]
        for source in self.sources:
            for match in _DECLARATION.finditer(source.text):
                self._index(Span(source, *match.span()))

    def _index(self, span: Span) -> None:
        if span.source.text.startswith("extension", span.start):
            for member in _MEMBER.finditer(span.source.text, span.start, span.end):
                self._extensions_declaring.setdefault(_name_after(span.source, member.end()), []).append(span)
        else:
            self._unparsed.setdefault(_name_after(span.source, span.start), []).append(span)

    def _parse(self, span: Span) -> Symbol:
        parser = DeclarationParser(tokenize(span.source, span.start, span.end), span)
        declarations = parser.declarations()
        assert not parser.errors, parser.errors[0]
        return self.declare(declarations[0])

    def find(self, name: str) -> list[Entry]:
        for span in self._unparsed.pop(name, ()):
            self._parse(span)
        if name not in self.names:
            type = numeric_type(name)
            self.names[name] = [type] if type else []
        return self.names[name]

    def whole(self, symbol: Symbol) -> Symbol | None:
        """The overload of an elementwise function for vectors and matrices, whose derivative takes whole pairs."""
        declaration = symbol.declaration
        if not isinstance(declaration, tree.Function) or "__elementwise" not in declaration.prefix.attributes:
            return None
        written = [declaration.result, *(each.type for each in declaration.parameters)]
        if not all(isinstance(each, tree.Name) and each.name == "T" for each in written):
            return None
        name, operands = f"__whole_{declaration.name}", [each.name for each in declaration.parameters]
        if name not in self.names:
            parameters = ", ".join(f"T {operand}" for operand in operands)
            text = f"T {name}<T : IFloat>({parameters}) {{ return {declaration.name}({', '.join(operands)}); }}"
            self._parse(Span(Source("<kbuild>/whole", text), 0, len(text)))
        (found,) = self.names[name]
        assert isinstance(found, Symbol)
        return found

    def extensions(self, member: str) -> list[Symbol]:
        """The standard library's extensions that declare `member`."""
        spans = dict.fromkeys(self._extensions_declaring.get(member, ()))
        self._extensions |= {span: self._parse(span) for span in spans if span not in self._extensions}
        return [self._extensions[span] for span in spans]

    def known_names(self) -> Iterable[str]:
        vectors = [
            f"{scalar}{length}" for scalar in ("float", "int", "uint", "half", "bool") for length in ("", 2, 3, 4)
        ]
        return [*(name for name, entries in self.names.items() if entries), *self._unparsed, *vectors]
