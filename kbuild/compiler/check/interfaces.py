"""What a type gains from its extensions and interfaces."""

from __future__ import annotations

from kbuild.compiler.check import expressions, functions, generics, members
from kbuild.compiler.check.built_in_types import DIFFERENTIABLE, Tuple, is_enum
from kbuild.compiler.check.context import Context
from kbuild.compiler.check.meanings import Interface, Silent, describe
from kbuild.compiler.check.scopes import Scope, Symbol
from kbuild.compiler.ir.types import Array, Type, member_types
from kbuild.compiler.syntax import tree
from kbuild.diagnostics import Note, UserError, error


def named(cx: Context, node: tree.Expression) -> Interface:
    meaning = expressions.evaluate(cx, node)
    if not isinstance(meaning, Interface):
        raise error(f"expected an interface, found {describe(meaning)}", node.span)
    return meaning


def member_scopes(cx: Context, type: Type) -> list[Scope]:
    """Those of its own declaration and of users' extensions."""
    scopes = cx.program.member_scopes.get(type)
    if scopes is None:
        info = cx.program.structs.get(type)
        # Published before it is full, since an extension's constraints may ask about this very type.
        scopes = cx.program.member_scopes[type] = [info.scope] if info else []
        for extension in sorted(cx.program.extensions, key=lambda each: bool(each.declaration.prefix.constraints)):
            if scope := extend(cx, extension, type):
                scopes.append(scope)
    return scopes


class ExtensionScope(Scope):
    def __init__(self, parent: Scope, owner: Type, declaration: tree.Extension) -> None:
        super().__init__(parent, owner)
        self.declaration = declaration
        self.declare_all(declaration.members)


def extend(cx: Context, extension: Symbol, type: Type) -> ExtensionScope | None:
    """The extension's members for `type`, if it applies."""
    declaration = extension.declaration
    assert isinstance(declaration, tree.Extension)

    def apply() -> ExtensionScope | None:
        cx.program.settle((extension, type), None)
        try:
            arguments = generics.infer(cx, extension, (), [(declaration.target, type, True)], declaration.span)
            scope = generics.bind(cx, extension, arguments)
            target = expressions.type_of(Context(cx.program, scope), declaration.target)
        except UserError:
            return None  # a fault in the extension itself is reported where it is checked
        applies = target is type or (isinstance(target, Interface) and conforms(cx, type, target))
        return ExtensionScope(scope, type, declaration) if applies else None

    return cx.program.once((extension, type), declaration, apply)


def declared_interfaces(cx: Context, type: Type) -> list[Interface]:
    found: dict[Interface, None] = {}
    info = cx.program.structs.get(type)
    for scope in list(member_scopes(cx, type)):
        declaration = (
            scope.declaration if isinstance(scope, ExtensionScope) else info and info.symbol and info.symbol.declaration
        )
        if isinstance(declaration, tree.Struct | tree.Extension):
            found |= dict.fromkeys(_bases(cx, scope, declaration))
    return list(found)


def _bases(cx: Context, scope: Scope, declaration: tree.Container) -> list[Interface]:
    def resolve() -> list[Interface]:
        found: list[Interface] = []
        cx.program.settle((scope, "bases"), found)
        inner = Context(cx.program, Scope(scope.parent))
        inner.scope.names["This"] = [scope.owner] if scope.owner else []
        for base in declaration.bases:
            with inner.recovering():
                meaning = expressions.evaluate(inner, base)
                if meaning not in cx.program.structs:  # inheritance has its own message
                    found += named(inner, base).with_bases()
        return found

    return cx.program.once((scope, "bases"), declaration, resolve)


def conforms(cx: Context, type: Type, interface: Interface) -> bool:
    if interface.admits and interface.admits(type):
        return True
    if interface is DIFFERENTIABLE:
        if isinstance(type, Array):
            return conforms(cx, type.element, interface)
        if isinstance(type, Tuple):
            return all(conforms(cx, member, interface) for member in member_types(type))
        if cx.is_instance(type, "Optional"):
            return conforms(cx, member_types(type)[0], interface)
        if (info := cx.program.structs.get(type)) and info.symbol is None:
            return True
    return not is_enum(type) and interface in declared_interfaces(cx, type)


def default_members(cx: Context, type: Type, interface: Interface) -> Scope | None:
    """The interface's members, with `This` standing for `type`."""
    declared = interface.scope
    if declared is None:
        return None
    if (type, interface) not in cx.program.default_scopes:
        members = (symbol.declaration for symbol in declared.symbols)
        cx.program.default_scopes[type, interface] = Scope(declared.parent, type).declare_all(members)
    return cx.program.default_scopes[type, interface]


def check_conformances(cx: Context, type: Type, declaration: tree.Container) -> None:
    for interface in declared_interfaces(cx, type):
        required = default_members(cx, type, interface)
        for requirement in required.symbols if required else ():
            with cx.recovering():
                _check_requirement(cx, type, requirement, interface, declaration)


def _check_requirement(
    cx: Context, type: Type, requirement: Symbol, interface: Interface, declaration: tree.Container
) -> None:
    wanted = requirement.declaration
    if is_default(wanted) or not wanted.name:
        return
    info = cx.program.structs.get(type)
    accessor, _, name = wanted.name.rpartition(" ")
    provided = members.find(cx, type, wanted.name)
    if accessor:
        provided = provided or members.find(cx, type, f"ref {name}") or members.find(cx, type, name)
    if any(isinstance(symbol.declaration, tree.Broken) for symbol in provided):
        raise Silent
    if isinstance(wanted, tree.Function) and not accessor:
        provided = [symbol for symbol in provided if _same_signature(cx, symbol, requirement)]
    if isinstance(wanted, tree.Alias) and provided:
        generics.check_constraints(Context(cx.program, requirement.scope), wanted, provided[0].declaration.span)
    if not provided and not (name == "__init" and info and not members.find(cx, type, name)):
        note = Note(f"`{interface}` requires it here", wanted.span)
        raise error(f"`{type}` does not implement `{name}` as `{interface}` declares it", declaration.span, None, note)


def is_default(member: tree.Declaration) -> bool:
    """Whether an interface's member is a definition, and not only a requirement."""
    if isinstance(member, tree.Function):
        return member.body is not None
    return isinstance(member, tree.Variable) and member.initial is not None


def _same_signature(cx: Context, provided: Symbol, required: Symbol) -> bool:
    own, wanted = provided.declaration, required.declaration
    if not isinstance(own, tree.Function) or not isinstance(wanted, tree.Function):
        return False
    if own.prefix.generics or wanted.prefix.generics:
        return len(own.parameters) == len(wanted.parameters)
    found, expected = (functions.signature(cx, symbol, ()) for symbol in (provided, required))
    return found.result is expected.result and [each.type for each in found.parameters] == [
        each.type for each in expected.parameters
    ]
