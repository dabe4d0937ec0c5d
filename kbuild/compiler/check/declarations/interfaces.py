"""What a type gains from its extensions and interfaces."""

from __future__ import annotations

from kbuild.compiler.check import names
from kbuild.compiler.check.built_ins.built_in_types import DIFFERENTIABLE, Tuple
from kbuild.compiler.check.context import Context, Members, Program
from kbuild.compiler.check.declarations import functions, generics, structs
from kbuild.compiler.check.dispatch import methods
from kbuild.compiler.check.entities import EmptyArray, Existential, Interface, Silent, describe
from kbuild.compiler.check.expressions import closures, expressions, members
from kbuild.compiler.check.scopes import Scope, Symbol
from kbuild.compiler.ir.types import Array, Struct, Type, member_types
from kbuild.compiler.syntax import tree
from kbuild.diagnostics import Note, Span, UserError, error


def named(cx: Context, node: tree.Expression) -> Interface:
    entity = expressions.evaluate(cx, node)
    if not isinstance(entity, Interface):
        raise error(f"expected an interface, found {describe(entity)}", node.span)
    return entity


def conjunction(cx: Context, parts: list[Interface]) -> Interface:
    """`A & B`, to which a type conforms if it conforms to each."""
    if len(parts) == 1:
        return parts[0]
    made = Interface(" & ".join(each.name for each in parts) or "any type", tuple(parts))
    return cx.program.conjunctions.setdefault(frozenset(parts), made)


def associated(cx: Context, requirement: Symbol, span: Span) -> Type:
    """An associated type. A union's is a union too, and each of a type's conformances may have its own."""
    declaration, owner = requirement.declaration, requirement.scope.owner
    if isinstance(owner, Existential):
        inner = cx.within(requirement.scope)
        bounds = [each.bound for each in declaration.prefix.constraints if isinstance(each.subject, tree.Name)]
        return cx.union_of(conjunction(cx, [named(inner, each) for each in bounds]))
    provided = members.find(cx, owner, declaration.name) if owner else []
    for scope, container in members_of(cx, owner).conforming if owner and len(provided) > 1 else ():
        if any(each.scope and each.scope.parent is requirement.scope.parent for each in _bases(cx, scope, container)):
            provided = [each for each in provided if each.scope is scope] or provided
    if not provided:
        raise Silent  # the struct that lacks it is reported
    return expressions.as_type(cx, names.entity_of(cx, provided[:1], span), span)


def add_extension(program: Program, extension: Symbol) -> list[tree.Container]:
    """Records an extension, and returns the declarations of its type that are known so far.

    It is filed by name alone, since evaluating its target would ask what extensions that has.
    """
    declaration = extension.declaration
    assert isinstance(declaration, tree.Extension)
    head = declaration.target.base if isinstance(declaration.target, tree.Generic) else declaration.target
    key: Type | tree.Declaration | None = None
    if isinstance(head, tree.Name) and all(head.name != each.name for each in declaration.prefix.generics):
        scopes = [each for scope in extension.scope.chain() for each in (scope, *scope.peers())]
        entries = [entry for scope in scopes for entry in scope.find(head.name)]
        entry = entries[0] if len(entries) == 1 and not any(scope.usings for scope in scopes) else None
        if isinstance(entry, Symbol) and isinstance(entry.declaration, tree.Struct | tree.Enum):
            key = entry.declaration
        elif isinstance(entry, Type) and not isinstance(entry, Interface):
            key = entry
    program.extensions.setdefault(key, []).append(extension)
    program.extension_members.update(tree.written_name(member.name) for member in declaration.members)
    related = [key, *(each.declaration for each in program.extensions[key])] if key else [declaration]
    return [each for each in related if isinstance(each, tree.Container)]


def members_of(cx: Context, type: Type) -> Members:
    if type not in cx.program.members:
        # Published before it is full, since an extension's constraints may ask about this very type.
        found = cx.program.members[type] = Members()
        info = cx.program.structs.get(type)
        declaration = info.symbol.declaration if info and info.symbol else None
        if info:
            found.add(info.scope, declaration)
        extensions = [each for key in (declaration or type, None) for each in cx.program.extensions.get(key, ())]
        for extension in sorted(extensions, key=lambda each: bool(each.declaration.prefix.constraints)):
            scope = extend(cx, extension, type)
            if scope:
                found.add(scope, extension.declaration)
    return cx.program.members[type]


def extend(cx: Context, extension: Symbol, type: Type) -> Scope | None:
    """The extension's members for `type`, if it applies."""
    declaration = extension.declaration
    assert isinstance(declaration, tree.Extension)

    def apply() -> Scope | None:
        cx.program.settle((extension, type), None)
        try:
            arguments = generics.infer(cx, extension, (), [(declaration.target, type, True)], declaration.span)
            scope = generics.bind(cx, extension, arguments)
            target = expressions.type_of(Context(cx.program, scope), declaration.target)
        except UserError:
            return None  # an error in the extension itself is reported where it is checked
        if target is not type and not (isinstance(target, Interface) and conforms(cx, type, target)):
            return None
        added = Scope(scope, type).declare_all(declaration.members)
        vague = target is not type or (bool(arguments) and isinstance(declaration.target, tree.Name))
        added.remoteness = 1, vague, bool(arguments), -generics.strictness(cx.within(scope), declaration)
        return added

    return cx.program.once((extension, type), declaration, apply)


def declared_interfaces(cx: Context, type: Type) -> list[Interface]:
    conforming = list(members_of(cx, type).conforming)
    own = [base for scope, declaration in conforming for base in _bases(cx, scope, declaration)]
    return list(dict.fromkeys(own + _inherited_interfaces(cx, type)))


def _inherited_interfaces(cx: Context, type: Type) -> list[Interface]:
    if isinstance(type, Existential):
        return type.bound.with_bases() + [DIFFERENTIABLE] * type.is_differentiable
    base = structs.base_of(cx, type)
    return declared_interfaces(cx, base) if base else []


def requires(cx: Context, type: Type, name: str) -> bool:
    """Whether one of the type's interfaces declares a member of this name."""
    spellings = name, f"get {name}", f"set {name}"
    scopes = [each.scope for each in declared_interfaces(cx, type) if each.scope]
    return any(spelling in scope.names for scope in scopes for spelling in spellings)


def _bases(cx: Context, scope: Scope, declaration: tree.Container) -> list[Interface]:
    def resolve() -> list[Interface]:
        found: list[Interface] = []
        cx.program.settle((scope, "bases"), found)
        inner = Context(cx.program, Scope(scope.parent))
        inner.scope.names["This"] = [scope.owner] if scope.owner else []
        for base in declaration.bases:
            with inner.recovering():
                entity = expressions.evaluate(inner, base)
                if not isinstance(entity, Struct):
                    found += named(inner, base).with_bases()
        return found

    return cx.program.once((scope, "bases"), declaration, resolve)


def conforms(cx: Context, type: Type, interface: Interface) -> bool:
    if interface.admits and interface.admits(type):
        return True
    if isinstance(type, Interface):
        return interface in type.with_bases()
    if interface.is_functor:
        return closures.functions_of(cx, type) is not None
    if interface.scope is None and interface.admits is None:
        return all(conforms(cx, type, part) for part in interface.bases)
    if interface is DIFFERENTIABLE:
        if isinstance(type, Array | EmptyArray):
            return conforms(cx, type.element, interface)
        if isinstance(type, Tuple):
            return all(conforms(cx, member, interface) for member in member_types(type))
        if cx.is_instance(type, "Optional") or cx.is_instance(type, "Conditional"):
            return conforms(cx, member_types(type)[0], interface)
        info = cx.program.structs.get(type)
        if info and info.symbol is None:
            return True
    return interface in declared_interfaces(cx, type)


def is_a(cx: Context, type: Type, other: Type) -> bool:
    """The answer to `is`."""
    if isinstance(other, Interface):
        return conforms(cx, type, other)
    return type is other or structs.inherits(cx, type, other)


def default_members(cx: Context, type: Type, interface: Interface) -> Scope | None:
    """The interface's members, with `This` standing for `type`."""
    declared = interface.scope
    if declared is None:
        return None
    if (type, interface) not in cx.program.default_scopes:
        scope = cx.program.default_scopes[type, interface] = Scope(declared.parent, type)
        written = [symbol.declaration for symbol in declared.symbols]
        scope.declare_all(map(methods.as_member, written) if isinstance(type, Existential) else written)
        scope.remoteness = 2, -len(interface.with_bases())
    return cx.program.default_scopes[type, interface]


def check_conformances(cx: Context, type: Type, declaration: tree.Container) -> None:
    for interface in declared_interfaces(cx, type) if declaration.bases else ():
        is_met = interface.is_functor or interface in _inherited_interfaces(cx, type)
        required = None if is_met else default_members(cx, type, interface)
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
    needed = [_as_written(each.type) for each in expected.parameters]
    extra = found.parameters[len(needed) :]
    result = _as_written(expected.result)
    return (
        (conforms(cx, found.result, result) if isinstance(result, Interface) else found.result is result)
        and [_as_written(each.type) for each in found.parameters[: len(needed)]] == needed
        and all(each.declaration.initial for each in extra)
    )


def _as_written(type: Type) -> Type:
    return type.bound if isinstance(type, Existential) else type
