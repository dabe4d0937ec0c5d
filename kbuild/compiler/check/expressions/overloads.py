"""Chooses among functions of one name, by Slang's ranking."""

from __future__ import annotations

from functools import reduce
from typing import Any, NamedTuple

from kbuild.compiler.check.built_ins import derivatives
from kbuild.compiler.check.context import Context
from kbuild.compiler.check.declarations import functions, generics, packs, structs
from kbuild.compiler.check.entities import Argument, Overloads, Pack, Silent, argument, counted, describe
from kbuild.compiler.check.expressions import conversions
from kbuild.compiler.check.scopes import OverloadSet, Symbol
from kbuild.compiler.ir import types
from kbuild.compiler.ir.nodes import Value
from kbuild.compiler.ir.types import BOOL, Matrix, Struct, Type, Vector
from kbuild.compiler.syntax import tree
from kbuild.diagnostics import LimitExceeded, Note, Span, UserError, error

CLOSE_FIT = 100  # below the cost of any conversion that changes a value's scalar type
_UNCONSTRAINED = 20
_MISFITS_SHOWN = 8


class Match(NamedTuple):
    signature: functions.Signature
    cost: int
    lifted: bool = False  # a function of scalars, to be mapped over vectors or matrices


def resolve(cx: Context, overloads: Overloads, arguments: list[Argument], span: Span) -> Match:
    """The overload that fits best. If there is none, this raises the reasons."""
    misfits: list[tuple[Symbol, UserError]] = []
    match = best(cx, overloads, arguments, span, misfits)
    if match is None:
        raise _none_fits(overloads.name, arguments, misfits, span)
    return match


def best(
    cx: Context,
    overloads: Overloads,
    arguments: list[Argument],
    span: Span,
    misfits: list[tuple[Symbol, UserError]] | None = None,
) -> Match | None:
    """The overload that fits best, if any does. `misfits` gains the reasons why others do not."""
    fitting: list[tuple[Match, int]] = []
    for distance, level in enumerate(overloads.levels):
        plausible = level if overloads.derivation else _plausible(cx, level, arguments)
        if misfits is not None and not plausible:
            plausible = level[:_MISFITS_SHOWN]
        for symbol in plausible:
            try:
                match = _match(cx, symbol, overloads, arguments, span)
            except (Silent, LimitExceeded):
                raise
            except UserError as misfit:
                if misfits is not None:
                    misfits.append((symbol, misfit))
            else:
                fitting.append((match, distance))
    if len(fitting) == 1:
        return fitting[0][0]
    if not fitting:
        return None
    ranked = [(_rank(cx, match, distance, len(arguments)), match) for match, distance in fitting]
    ranked.sort(key=lambda entry: entry[0])
    tied = [match.signature for rank, match in ranked if rank == ranked[0][0]]
    if len(tied) > 1 and not tied[0].symbol.scope.module.is_library:
        if functions.same_parameters(*tied[:2]) and tied[0].symbol.scope is tied[1].symbol.scope:
            return ranked[0][1]  # reported as a redefinition, or merely declared twice
        notes = [Note("this one fits", signature.declaration.span) for signature in tied]
        raise error(f"the call to `{overloads.name}` is ambiguous", span, "convert the arguments", *notes)
    return ranked[0][1]


def _plausible(cx: Context, level: list[Symbol], arguments: list[Argument]) -> list[Symbol]:
    """The overloads that may fit. Nothing converts to a plain struct, so those for other structs are skipped."""
    if not isinstance(level, OverloadSet) or len(level) == 1 or not all(each.type for each in arguments):
        return level
    if level.by_struct is None:
        index: dict[tuple[int, Type] | None, list[Symbol]] = {}
        for symbol in level:
            index.setdefault(_first_struct(cx, symbol), []).append(symbol)
        level.by_struct = index
    if any(structs.base_of(cx, each.type) for each in arguments):
        return level
    keys = [(position, each.type) for position, each in enumerate(arguments) if each.type]
    return [symbol for key in (*keys, None) for symbol in level.by_struct.get(key, ())]


def _first_struct(cx: Context, symbol: Symbol) -> tuple[int, Type] | None:
    declaration = symbol.declaration
    if declaration.prefix.generics:
        return None
    for position, parameter in enumerate(functions.signature(cx, symbol, ()).parameters):
        if isinstance(parameter.type, Struct) and not parameter.declaration.initial:
            return None if conversions.takes_other_types(cx, parameter.type) else (position, parameter.type)
    return None


def _rank(cx: Context, match: Match, distance: int, given: int) -> tuple[Any, ...]:
    declaration, scope = match.signature.declaration, match.signature.symbol.scope
    generic_names = {parameter.name for parameter in declaration.prefix.generics}
    bare = sum(isinstance(each.type, tree.Name) and each.type.name in generic_names for each in declaration.parameters)
    in_library = scope.module.is_library
    return (
        match.cost,
        any(each.is_pack for each in declaration.prefix.generics),
        bool(generic_names),
        bool(generic_names) and in_library,
        bare,
        0 if in_library else -generics.strictness(cx.within(match.signature.scope), declaration),
        distance,
        scope.remoteness,
        bool(scope.owner) and scope.module is not cx.scope.module,
        len(declaration.parameters) - given,
        declaration.body is None,
    )


def _match(cx: Context, symbol: Symbol, overloads: Overloads, arguments: list[Argument], span: Span) -> Match:
    """How one overload fits the arguments. If it does not, this raises the reason."""
    declaration = symbol.declaration
    assert isinstance(declaration, tree.Function)
    parameters = declaration.parameters
    depth = len(overloads.derivation)
    is_variadic = bool(parameters) and packs.is_variadic(symbol, parameters[-1])
    if not depth and not is_variadic:
        _check_count(overloads.name, sum(each.initial is None for each in parameters), len(parameters), arguments, span)
    cost, lifted = 0, False
    if "__elementwise" in declaration.prefix.attributes and any(
        isinstance(each.type, Vector | Matrix) for each in arguments
    ):
        cost, lifted = _broadcast_cost(arguments, span), True
        overloads = overloads._replace(generic_arguments=overloads.generic_arguments[:1])  # without the lengths
        arguments = [argument(Value(_scalar_among(each, arguments)), each.span) for each in arguments]
    generic_arguments: generics.Arguments = ()
    if declaration.prefix.generics or overloads.generic_arguments:
        given_types = [given.type and derivatives.unpaired(cx, given.type, depth) for given in arguments]
        if is_variadic:
            given_types = _with_packs(symbol, parameters, given_types, span)
        evidence = [
            (parameter.type, type, functions.mode_of(parameter) != "in")
            for parameter, type in zip(parameters, given_types, strict=False)
            if parameter.type and type
        ]
        generic_arguments = generics.infer(cx, symbol, overloads.generic_arguments, evidence, span)
        if not declaration.prefix.constraints and any(not each.value_type for each in declaration.prefix.generics):
            cost += _UNCONSTRAINED
    signature = functions.signature(cx, symbol, generic_arguments)
    if depth:
        signature = derivatives.call_signature(cx, signature, overloads, arguments, span)
        name = f"{overloads.derivation[-1]}_diff({overloads.name})"
        _check_count(name, len(signature.parameters), len(signature.parameters), arguments, span)
    elif is_variadic:
        _check_count(overloads.name, len(signature.parameters), len(signature.parameters), arguments, span)
    for parameter, given in zip(signature.parameters, arguments, strict=False):
        cost += _argument_cost(cx, parameter, given)
    return Match(signature, cost, lifted)


def _with_packs(
    symbol: Symbol, parameters: list[tree.Variable], given: list[Type | None], span: Span
) -> list[Type | None]:
    """The arguments' types, with those for each variadic parameter as one."""
    count = sum(packs.is_variadic(symbol, each) for each in parameters)
    first = len(parameters) - count
    return [*given[:first], *(Pack(filter(None, each)) for each in packs.shared_out(given[first:], count, span))]


def _scalar_among(given: Argument, arguments: list[Argument]) -> Type:
    """The scalar that stands for an argument of an elementwise function."""
    tiles = [each.type for each in arguments if given.type is not BOOL and conversions.absorbs(each.type, given.type)]
    return types.scalar_of(next(filter(None, [*tiles, given.type]))) or BOOL


def _check_count(name: str, least: int, most: int, arguments: list[Argument], span: Span) -> None:
    if not least <= len(arguments) <= most:
        wanted = (f"{least} to " if least < most else "") + counted(most, "argument")
        raise error(f"`{name}` takes {wanted}, but was given {len(arguments)}", span)


def _broadcast_cost(arguments: list[Argument], span: Span) -> int:
    shapes = [types.with_scalar(each.type, BOOL) for each in arguments if each.type and types.scalar_of(each.type)]
    if len(shapes) < len(arguments) or len(set(shapes) - {BOOL}) > 1:
        raise error("the arguments must be scalars, or vectors or matrices of one shape", span)
    widest = reduce(lambda first, second: second if first is BOOL else first, shapes)
    return sum(conversions.numeric_cost(shape, widest) or 0 for shape in shapes)


def _argument_cost(cx: Context, parameter: functions.Parameter, given: Argument) -> int:
    cost = conversions.cost(cx, given, parameter.type)
    is_direct = given.type and (
        conversions.fills(cx, given.type, parameter.type) or structs.inherits(cx, given.type, parameter.type)
    )
    if cost and parameter.mode != "in" and given.type and not is_direct:
        round_trip = parameter.mode != "ref" and _same_shape(given.type, parameter.type)
        cost = cost + conversions.THROUGH_COPY if round_trip else None
    if cost is None:
        name = parameter.declaration.name
        raise error(f"expected `{parameter.type}` for `{name}`, found {describe(given.entity)}", given.span)
    return cost


def _same_shape(first: Type, second: Type) -> bool:
    return None not in (conversions.numeric_cost(first, second), conversions.numeric_cost(second, first))


def _none_fits(name: str, arguments: list[Argument], misfits: list[tuple[Symbol, UserError]], span: Span) -> UserError:
    def declared(symbol: Symbol, message: str) -> Note:
        if not symbol.scope.module.is_library:
            return Note(message, symbol.declaration.span)
        return Note(f"`{functions.heading(symbol)}`: {message}")

    if len(misfits) == 1:
        symbol, misfit = misfits[0]
        reason = misfit.diagnostics[0]
        where = reason.span if reason.span and not reason.span.source.name.startswith("<kbuild>") else span
        return UserError(reason._replace(span=where, notes=(declared(symbol, "the function that is called"),)))
    given = ", ".join(str(each.type or describe(each.entity)) for each in arguments)
    notes = [declared(symbol, misfit.diagnostics[0].message) for symbol, misfit in misfits[:_MISFITS_SHOWN]]
    return error(f"no form of `{name}` takes ({given})", span, None, *notes)
