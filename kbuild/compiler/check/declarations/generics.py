"""Generic arguments: inferring them, completing them and checking their constraints."""

from __future__ import annotations

from collections.abc import Sequence

from kbuild.compiler.check import names
from kbuild.compiler.check.built_ins import built_in_types, matrix_layout
from kbuild.compiler.check.context import Context
from kbuild.compiler.check.declarations import interfaces, packs
from kbuild.compiler.check.entities import (
    GenericArgument,
    Interface,
    Pack,
    Template,
    Unknown,
    counted,
)
from kbuild.compiler.check.expressions import conversions, expressions
from kbuild.compiler.check.scopes import Scope, Symbol
from kbuild.compiler.ir import types
from kbuild.compiler.ir.nodes import Constant, Value, constant
from kbuild.compiler.ir.types import INT, Array, Pointer, Scalar, Struct, Type
from kbuild.compiler.syntax import tree
from kbuild.diagnostics import Span, error

Arguments = tuple[GenericArgument, ...]
# A parameter's type as written, the argument's type, and whether they must be equal, as for `inout`.
Evidence = tuple[tree.Expression, Type, bool]

_NARROWER_THAN_ANY_INTERFACE = 100  # an exact type, or a family such as `__BuiltinFloatingPointType`


def bind(cx: Context, symbol: Symbol, arguments: Sequence[GenericArgument]) -> Scope:
    """The scope in which the declaration's own text is read."""
    if not arguments:
        return symbol.scope
    scope = Scope(symbol.scope)
    scope.binds_generics = True
    for parameter, argument in zip(symbol.declaration.prefix.generics, arguments, strict=False):
        entity: Value | Type = argument
        if parameter.value_type and isinstance(argument, Constant):
            type = expressions.type_of(cx.within(scope), parameter.value_type)
            if built_in_types.is_enum(type):
                entity = cx.builder.make(type, [cx.builder.cast(argument, types.member_type(type, 0))])
        scope.names[parameter.name] = [entity]
    return scope


def placeholders(cx: Context, symbol: Symbol) -> Arguments:
    """Arguments under which a generic declaration is checked once, whether or not it is used."""
    prefix = symbol.declaration.prefix
    unknowns = {each.name: Unknown(each.name, None if each.value_type else []) for each in prefix.generics}
    inner = Context(cx.program, bind(cx, symbol, tuple(unknowns.values())))
    for constraint in prefix.constraints:
        subject = unknowns.get(constraint.subject.name) if isinstance(constraint.subject, tree.Name) else None
        bounds = subject.bounds if subject else None
        if subject:
            subject.bounds = None  # unless the bound is understood
        with inner.recovering():
            bound = expressions.evaluate(inner, constraint.bound)
            if subject and bounds is not None and isinstance(bound, Interface):
                subject.bounds = bounds + bound.with_bases()
    return tuple(unknowns.values())


def complete(cx: Context, symbol: Symbol, given: Arguments, span: Span) -> Arguments:
    return infer(cx, symbol, given, [], span)


def infer(cx: Context, symbol: Symbol, given: Arguments, evidence: list[Evidence], span: Span) -> Arguments:
    """All of a declaration's generic arguments, from those given, then the evidence, then the defaults."""
    declaration = symbol.declaration
    parameters, given = declaration.prefix.generics, packs.gathered(declaration, given, span)
    if len(given) > len(parameters):
        raise error(f"`{declaration.name}` takes {counted(len(parameters), 'generic argument')}", span)
    if not parameters:
        return ()
    unknown, variadic = (
        [each.name for each in parameters[len(given) :]],
        [each.name for each in parameters if each.is_pack],
    )
    solver = _Solver(Context(cx.program, symbol.scope, cx.builder), unknown, variadic)
    for pattern, type, exact in evidence:
        solver.match(pattern, type, exact)
    known = dict(zip([each.name for each in parameters], given, strict=False))
    for constraint in reversed(declaration.prefix.constraints):  # `S : ISized<N>` tells N, once S is known
        if isinstance(constraint.subject, tree.Name) and isinstance(constraint.bound, tree.Generic):
            subject = (known | solver.found).get(constraint.subject.name)
            if subject:
                solver.match(constraint.bound, subject, True)
    arguments: list[GenericArgument] = []
    for index, parameter in enumerate(parameters):
        inner = cx.within(bind(cx, symbol, arguments))
        found = given[index] if index < len(given) else solver.solution(parameter.name)
        if found is None and parameter.default:
            found = expressions.generic_argument(inner, parameter.default)
        if found is None and parameter.is_pack:
            found = Pack([])
        if found is None:
            help = f"give it, as in `{declaration.name}<...>`"
            raise error(f"cannot infer `{parameter.name}` of `{declaration.name}`", span, help)
        if index >= len(given) and parameter.name not in solver.exact and isinstance(found, Type):
            found = _as_float_if_needed(cx, symbol, parameter.name, found)
        arguments.append(_fitted(inner, parameter, found, span))
    check_constraints(cx.within(bind(cx, symbol, arguments)), declaration, span)
    return tuple(arguments)


def _as_float_if_needed(cx: Context, symbol: Symbol, name: str, type: Type) -> Type:
    """The inferred type, or `float` if the parameter takes only floats, as in `sqrt(2)`."""
    scalar = types.scalar_of(type)
    if scalar is None or scalar.is_float:
        return type
    inner = cx.within(symbol.scope)
    for constraint in symbol.declaration.prefix.constraints:
        if (
            isinstance(constraint.subject, tree.Name)
            and constraint.subject.name == name
            and isinstance(constraint.bound, tree.Name)
        ):
            bound = names.lookup(inner, constraint.bound.name, constraint.bound.span)
            if isinstance(bound, Interface) and bound.admits and not bound.admits(type):
                wider = (
                    types.with_scalar(type, each) for each in (INT, types.FLOAT) if types.promote(each, scalar) is each
                )
                return next(filter(bound.admits, wider), type)
    return type


def _fitted(cx: Context, parameter: tree.GenericParameter, argument: GenericArgument, span: Span) -> GenericArgument:
    if isinstance(argument, Pack) and parameter.is_pack:
        return Pack(_fitted(cx, parameter, each, span) for each in packs.spread_arguments([argument]))
    if parameter.value_type is None:
        if argument is types.VOID and cx.scope.module.is_library and parameter.name == "R":  # an `IFunc`'s result
            return argument
        if isinstance(argument, Constant):
            raise error(f"`{parameter.name}` is a type, but was given {argument.number}", span)
        return built_in_types.storable(cx, argument, span)
    if not isinstance(argument, Constant):
        raise error(f"`{parameter.name}` is a number, but was given the type `{argument}`", span)
    type = expressions.type_of(cx, parameter.value_type)
    if built_in_types.is_enum(type):
        type = types.member_type(type, 0)
    if not isinstance(type, Scalar):
        raise error("a generic value must be a number, a bool or an enum", parameter.span)
    return constant(type, argument.number)


def check_constraints(cx: Context, declaration: tree.Declaration, span: Span) -> None:
    for constraint in declaration.prefix.constraints:
        if constraint.relation == "?":
            continue
        subjects, bound = (expressions.type_of(cx, each) for each in (constraint.subject, constraint.bound))
        for subject in [subjects] if isinstance(bound, Pack) else packs.spread_arguments([subjects]):
            assert isinstance(subject, Type)
            if constraint.relation == "(":
                _check_conversion(cx, subject, bound, declaration, span)
            elif isinstance(bound, Interface) and constraint.relation == ":":
                if not interfaces.conforms(cx, subject, bound):
                    raise error(f"`{subject}` does not conform to `{bound}`, as `{declaration.name}` requires", span)
            elif subject != bound and not (constraint.relation == ":" and interfaces.is_a(cx, subject, bound)):
                raise error(f"`{declaration.name}` requires `{bound}`, not `{subject}`", span)


def _check_conversion(cx: Context, source: Type, target: Type, declaration: tree.Declaration, span: Span) -> None:
    if not cx.succeeds(lambda: conversions.cast(cx, expressions.held(cx, Value(source), span), target)):
        raise error(f"`{source}` does not convert to `{target}`, as `{declaration.name}` requires", span)


def strictness(cx: Context, declaration: tree.Declaration) -> int:
    """How much its constraints ask for, so that `T : IDerived` beats `T : IBase`."""
    bounds = [expressions.type_of(cx, constraint.bound) for constraint in declaration.prefix.constraints]
    return sum(_strictness(bound) for bound in bounds)


def _strictness(bound: Type) -> int:
    if isinstance(bound, Interface) and not bound.name.startswith("__"):
        return len(bound.with_bases())
    return _NARROWER_THAN_ANY_INTERFACE


class _Solver:
    """Matches parameters' types, as written, against arguments' types. Conversions catch what does not fit."""

    def __init__(self, cx: Context, unknown: list[str], packs: Sequence[str] = ()) -> None:
        self.cx = cx
        self.packs = packs
        self.unknown = unknown
        self.found: dict[str, GenericArgument] = {}
        self.exact: set[str] = set()
        self.lengths_of_scalars: set[str] = set()

    def solution(self, name: str) -> GenericArgument | None:
        return self.found.get(name, constant(INT, 1) if name in self.lengths_of_scalars else None)

    def match(self, pattern: tree.Expression, actual: GenericArgument, exact: bool) -> None:
        if isinstance(pattern, tree.WithLayout):
            self.match(pattern.type, actual, exact)
        elif isinstance(pattern, tree.Each):
            self.match(pattern.pack, actual, exact)
        elif isinstance(pattern, tree.Expand) and isinstance(actual, Pack):
            self._match_each(pattern.pattern, actual, exact)
        elif isinstance(pattern, tree.Name):
            if pattern.name in self.unknown:
                self._learn(pattern.name, actual, exact)
        elif isinstance(pattern, tree.Index) and isinstance(actual, Array):
            self.match(pattern.base, actual.element, True)
            for length in pattern.indices:
                self.match(length, constant(INT, actual.length), True)
        elif isinstance(pattern, tree.PointerTo) and isinstance(actual, Pointer):
            self.match(pattern.pointee, matrix_layout.target_of(actual), True)
        elif isinstance(pattern, tree.Generic) and pattern.arguments and isinstance(actual, Type) and self.unknown:
            self._match_generic(pattern, actual, exact)

    def _match_each(self, pattern: tree.Expression, actual: Pack, exact: bool) -> None:
        learnt: dict[str, list[GenericArgument]] = {}
        for item in packs.spread_arguments([actual]):
            inner = _Solver(self.cx, self.unknown, self.packs)
            inner.match(pattern, item, exact)
            for name, found in inner.found.items():
                learnt.setdefault(name, []).append(found)
        for name, items in learnt.items():
            self._learn(name, Pack(items) if name in self.packs else items[0], exact)

    def _is_pack(self, pattern: tree.Expression) -> bool:
        return isinstance(pattern, tree.Expand) or (isinstance(pattern, tree.Name) and pattern.name in self.packs)

    def _match_generic(self, pattern: tree.Generic, actual: Type, exact: bool) -> None:
        template = expressions.evaluate(self.cx, pattern.base)
        if isinstance(template, Interface) and built_in_types.SEQUENCE in template.with_bases():
            if isinstance(actual, types.Sequence):
                self.match(pattern.arguments[0], actual.element, True)
        if not isinstance(template, Template):
            return
        numeric = template is built_in_types.VECTOR or template is built_in_types.MATRIX
        if numeric and isinstance(actual, Scalar):
            self.match(pattern.arguments[0], actual, exact)
            self.lengths_of_scalars |= {each.name for each in pattern.arguments[1:] if isinstance(each, tree.Name)}
            return
        if isinstance(actual, Struct) and actual.role is types.Role.TORCH_TENSOR and template.name == "TensorView":
            actual = actual.fields[0].type
        alias = template.symbol.declaration if template.symbol else None
        if isinstance(alias, tree.Alias) and alias.type and template.symbol:
            inner = _Solver(self.cx.within(template.symbol.scope), [each.name for each in alias.prefix.generics])
            inner.match(alias.type, actual, True)
            arguments = [inner.solution(name) for name in inner.unknown]
        else:
            arguments = list(template.arguments_of(actual) or ())
        if not arguments and template.name == "Optional":
            arguments = [actual]
        count = sum(map(self._is_pack, pattern.arguments))
        if count and not any(isinstance(each, Pack) for each in arguments):
            first = len(pattern.arguments) - count
            arguments[first:] = [
                Pack(filter(None, each)) for each in packs.shared_out(arguments[first:], count, pattern.span)
            ]
        for written, argument in zip(pattern.arguments, arguments, strict=False):
            if argument is not None:
                self.match(written, argument, exact or not numeric)

    def _learn(self, name: str, actual: GenericArgument, exact: bool) -> None:
        known = self.found.get(name)
        if name in self.exact:
            return
        if exact:
            self.exact.add(name)
        if exact or known is None:
            self.found[name] = actual
        elif isinstance(known, Type) and isinstance(actual, Type):
            self.found[name] = conversions.join(known, actual) or known
