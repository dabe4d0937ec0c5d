"""Scopes and their symbols. A declaration is resolved on first use, so it may follow that use."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from kbuild.compiler.check.entities import Entity, Namespace, Unknown
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.types import Type
from kbuild.compiler.syntax import tree

Entry: TypeAlias = "Symbol | Entity"


class Symbol:
    """A declaration in one scope: each instance of a generic struct has its own symbols for its members."""

    __slots__ = ("declaration", "scope")

    def __init__(self, declaration: tree.Declaration, scope: Scope) -> None:
        self.declaration = declaration
        self.scope = scope

    @property
    def qualified_name(self) -> str:
        owner = self.scope.owner
        return f"{owner}.{self.declaration.name}" if owner else self.declaration.name

    def visible_from(self, scope: Scope) -> bool:
        modifiers = self.declaration.prefix.modifiers
        if "private" in modifiers and self.scope.owner:
            return any(enclosing.owner is self.scope.owner for enclosing in scope.chain())
        if self.scope.module is scope.module or "public" in modifiers:
            return True
        return not (self.scope.module.hides_by_default or "internal" in modifiers or "private" in modifiers)


class OverloadSet(list[Symbol]):
    """Functions of one name that are looked up often enough to be worth an index."""

    by_struct: dict[tuple[int, Type] | None, list[Symbol]] | None = None  # a parameter's position and type


class Scope:
    """The names declared in one place. `owner` is the type, and `builder` the function, that they belong to."""

    module: ModuleScope
    binds_generics = False
    remoteness: tuple[int, ...] = (0,)  # among a type's members, those with the least win a tie

    def __init__(self, parent: Scope | None, owner: Type | None = None, builder: Builder | None = None) -> None:
        self.parent = parent
        if parent:
            self.module = parent.module
        self.owner = owner
        self.builder = builder
        self.names: dict[str, list[Entry]] = {}
        self.symbols: list[Symbol] = []  # in order, nameless ones too
        self.constants: dict[str, tree.Variable] = {}  # the local ones' declarations, for errors
        self.usings: list[Symbol] = []
        self.unscoped_enums: dict[str, list[Symbol]] = {}  # by the names of their cases

    def chain(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent

    def find(self, name: str) -> list[Entry]:
        return self.names.get(name, [])

    def nearest(self, name: str) -> Entry | None:
        """What the closest scope itself declares, ignoring imports and extensions."""
        return next((scope.names[name][0] for scope in self.chain() if scope.names.get(name)), None)

    @property
    def is_placeholder(self) -> bool:
        """Whether it binds generic parameters to stand-ins."""
        return self.binds_generics and any(isinstance(entries[0], Unknown) for entries in self.names.values())

    def fields(self) -> list[tree.Variable]:
        variables = [symbol.declaration for symbol in self.symbols if isinstance(symbol.declaration, tree.Variable)]
        return [variable for variable in variables if "static" not in variable.prefix.modifiers]

    def known_names(self) -> Iterable[str]:
        return self.names

    def peers(self) -> list[Scope]:
        """The same namespace in the modules that this one imports."""
        return []

    def declare(self, declaration: tree.Declaration) -> Symbol:
        symbol = Symbol(declaration, self)
        self.symbols.append(symbol)
        if isinstance(declaration, tree.Using):
            self.usings.append(symbol)
        elif isinstance(declaration, tree.Namespace):
            inner = self.namespace(declaration.name)
            if inner is None:
                inner = NamespaceScope(self, declaration.name)
                self.names.setdefault(declaration.name, []).append(Namespace(declaration.name, inner))
            inner.declare_all(declaration.members)
        elif declaration.name and not isinstance(declaration, tree.Import):
            self.names.setdefault(declaration.name, []).append(symbol)
        if isinstance(declaration, tree.Enum) and "unscopedenum" in declaration.prefix.attributes:
            for case in declaration.members:
                self.unscoped_enums.setdefault(case.name, []).append(symbol)
        return symbol

    def declare_all(self, declarations: Iterable[tree.Declaration]) -> Scope:
        for declaration in declarations:
            self.declare(declaration)
        return self

    def namespace(self, name: str) -> Scope | None:
        return next((entry.scope for entry in self.names.get(name, []) if isinstance(entry, Namespace)), None)


class GlobalScope(Scope):
    """Complete before anything is checked, so that what a name finds in it can be kept."""

    def __init__(self, parent: Scope | None) -> None:
        super().__init__(parent)
        self.found: dict[str, list[Sequence[Entry]]] = {}


class NamespaceScope(GlobalScope):
    def __init__(self, parent: Scope, name: str) -> None:
        super().__init__(parent)
        self.name = name

    def peers(self) -> list[Scope]:
        assert self.parent
        return [inner for outer in self.parent.peers() if (inner := outer.namespace(self.name))]


class ModuleScope(GlobalScope):
    def __init__(self, library: Scope | None) -> None:
        super().__init__(library)
        self.module = self
        self.is_library = library is None
        self.hides_by_default = False  # a file that says `module` shows only what is `public`
        self.imports: list[ModuleScope] = []
        self.exports: list[ModuleScope] = []  # `__exported import`
        self._peers: list[Scope] | None = None

    def peers(self) -> list[Scope]:
        if self._peers is None:
            found = list(dict.fromkeys(self.imports))
            for module in found:
                found += [exported for exported in module.exports if exported not in found]
            self._peers = [module for module in found if module is not self]
        return self._peers
