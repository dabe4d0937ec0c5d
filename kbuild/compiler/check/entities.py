"""The entities that a name or an expression can stand for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Constant, Direction, Value
from kbuild.compiler.ir.types import FLOAT, UINT, VOID, Derivative, Field, Pointer, Scalar, Struct, Type
from kbuild.diagnostics import Span, UserError, error

if TYPE_CHECKING:
    from kbuild.compiler.check.context import Context
    from kbuild.compiler.check.scopes import Scope, Symbol

GenericArgument = Type | Constant

NO_VALUE = Value(VOID)


class Silent(UserError):
    """Abandons a statement with no message: the cause was reported already, or is a generic parameter."""


class Place:
    """Something that holds a value. `read_only` is the help line that says why it cannot be assigned."""

    type: Type
    read_only: str | None = None

    def load(self, builder: Builder) -> Value:
        raise NotImplementedError

    def store(self, builder: Builder, value: Value) -> None:
        raise NotImplementedError

    @contextmanager
    def addressed(self, builder: Builder, read: bool = True) -> Iterator[Value]:
        """A pointer through which the `with` block may change it."""
        temporary = builder.variable(self.type, None, self.load(builder) if read else None)
        yield temporary
        self.store(builder, builder.load(temporary))


class Address(Place):
    def __init__(self, pointer: Value, read_only: str | None = None) -> None:
        assert isinstance(pointer.type, Pointer)
        self.type = pointer.type.pointee
        self.pointer = pointer
        self.read_only = read_only

    def load(self, builder: Builder) -> Value:
        return builder.load(self.pointer)

    def store(self, builder: Builder, value: Value) -> None:
        builder.store(self.pointer, value)

    @contextmanager
    def addressed(self, builder: Builder, read: bool = True) -> Iterator[Value]:
        yield self.pointer


class Underived(Address):
    """In a differentiable function, memory that holds no derivative: `no_diff`, or else a plain struct's field."""

    def __init__(self, pointer: Value, read_only: str | None, plain_struct: str | None) -> None:
        super().__init__(pointer, read_only)
        self.plain_struct = plain_struct

    def load(self, builder: Builder) -> Value:
        value = builder.load(self.pointer)
        return value if self.plain_struct else builder.value(ops.DETACH, value)

    def store(self, builder: Builder, value: Value) -> None:
        kind = ops.UNTRACKED if self.plain_struct else ops.DETACH
        builder.store(self.pointer, builder.value(kind, value, attribute=self.plain_struct))

    addressed = Place.addressed


class Computed(Place):
    """A swizzle, a property, an element of a DiffTensorView, or a part of one of those."""

    def __init__(
        self, type: Type, load: Callable[[], Value], store: Callable[[Value], object], read_only: str | None = None
    ) -> None:
        self.type = type
        self._load = load
        self._store = store
        self.read_only = read_only

    def load(self, builder: Builder) -> Value:
        return self._load()

    def store(self, builder: Builder, value: Value) -> None:
        self._store(value)


class Scattered(Place):
    """Memory in another order than its type's. Its parts are places of their own, so a store writes nothing else."""

    def load(self, builder: Builder) -> Value:
        parts = range(types.member_count(self.type))
        return builder.make(self.type, [self.part(builder, index).load(builder) for index in parts])

    def store(self, builder: Builder, value: Value) -> None:
        for index, member in enumerate(builder.members(value)):
            self.part(builder, index).store(builder, member)

    def part(self, builder: Builder, index: Value | int) -> Place:
        raise NotImplementedError


class Promoted(Place):
    """Arithmetic on 8- or 16-bit integers. It has their type, but is an `int` until it must be one of them."""

    read_only = "it is a temporary, not a variable"

    def __init__(self, type: Scalar, wide: Value) -> None:
        self.type = self._narrow = type
        self.wide = wide

    def load(self, builder: Builder) -> Value:
        return builder.cast(self.wide, self._narrow)


class Literal(Place):
    """A float with no suffix, or arithmetic on those and integers. It is a `float` that has a double's digits too."""

    read_only = "it is a constant or a temporary, not a variable"

    def __init__(self, narrow: Value, wide: Value) -> None:
        self.type = narrow.type
        self._narrow = narrow
        self.wide = wide

    def load(self, builder: Builder) -> Value:
        return self._narrow


class Argument(NamedTuple):
    """An evaluated operand. `value` is what a variable held at that moment, since later operands may change it."""

    entity: Entity
    span: Span
    value: Value | None = None

    @property
    def type(self) -> Type | None:
        if isinstance(self.entity, Value | Place):
            return self.entity.type
        return self.value.type if self.value else None  # a function's name has a closure for its value


def argument(value: Value, span: Span) -> Argument:
    return Argument(value, span, value)


class Braces(NamedTuple):
    """An initialiser list, which has no type until it is converted."""

    items: list[Argument]


class Keyword(NamedTuple):
    """`none` or `nullptr`."""

    name: str


class Intrinsic(NamedTuple):
    """A function that the checker itself implements."""

    name: str
    apply: Callable[[Context, Invocation], Entity]
    generic_arguments: tuple[GenericArgument, ...] = ()


class Invocation(NamedTuple):
    name: str
    arguments: list[Argument]
    span: Span
    generic_arguments: tuple[GenericArgument, ...] = ()

    def exactly(self, count: int) -> list[Argument]:
        if len(self.arguments) != count:
            raise error(
                f"`{self.name}` takes {counted(count, 'argument')}, but was given {len(self.arguments)}", self.span
            )
        return self.arguments


class Overloads(NamedTuple):
    """The functions of one name, nearest scope first, and the object that methods among them would act on."""

    name: str
    levels: list[list[Symbol]]
    this: Value | Place | None = None
    generic_arguments: tuple[GenericArgument, ...] = ()
    built_in: Intrinsic | None = None
    derivation: tuple[Direction, ...] = ()  # from `fwd_diff` and `bwd_diff`, innermost first


class Template(NamedTuple):
    """A generic type that lacks its arguments."""

    name: str
    apply: Callable[[Context, tuple[GenericArgument, ...], Span], Type]
    arguments_of: Callable[[Type], tuple[GenericArgument, ...] | None]
    symbol: Symbol | None = None


class Namespace(NamedTuple):
    name: str
    scope: Scope
    others: tuple[Scope, ...] = ()  # its parts in further modules


class Interface(Type):
    """An interface type. `scope` holds the members of a user's; a built-in one has `admits` instead."""

    def __init__(
        self,
        name: str,
        bases: tuple[Interface, ...] = (),
        scope: Scope | None = None,
        admits: Callable[[Type], bool] | None = None,
        symbol: Symbol | None = None,
        arguments: tuple[GenericArgument, ...] = (),
    ) -> None:
        self.name = name
        self.bases = bases
        self.scope = scope
        self.admits = admits
        self.symbol = symbol
        self.arguments = arguments

    @property
    def is_functor(self) -> bool:
        """Whether it is `IFunc` or one of its kin, the only interfaces that the standard library declares."""
        return self.symbol is not None and self.symbol.scope.module.is_library

    def with_bases(self) -> list[Interface]:
        found = [self]
        for interface in found:
            found += [base for base in interface.bases if base not in found]
        return found


class _MadeStruct(Struct):
    """A struct of which the checker knows more than the IR does."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Struct, (self.name, self.fields)


class Existential(_MadeStruct):
    """A value of any type that conforms to `bound`: a tag, and slots that the types share. See dispatch/unions.py."""

    def __init__(self, bound: Interface) -> None:
        # Whether a type has floats is asked, and remembered, before any value is put in.
        self.is_differentiable = bound.is_functor or any(
            each.name == "IDifferentiable" and each.admits for each in bound.with_bases()
        )
        first = Field("slot1", FLOAT, Derivative.CARRIED if self.is_differentiable else Derivative.LOST)
        super().__init__(bound.name, (Field("tag", UINT), first))
        self.bound = bound
        self.variants: dict[Type, list[int]] = {}  # in the order of their tags, each with the slots of its leaves


class Closure(_MadeStruct):
    """A lambda or a function's name, as a value. Its fields are the variables that it captures."""

    function: Overloads | None = None  # unless it is a lambda


class EmptyArray(_MadeStruct):
    """`T[0]`, which generic code uses for a field that some instances lack."""

    def __init__(self, element: Type) -> None:
        super().__init__(f"{element}[0]")
        self.element = element


class Pack(Type):
    """What a variadic generic parameter, a parameter of its type or an `expand` stands for. Lists take it apart."""

    def __init__(self, items: Iterable[Entity]) -> None:
        self.items = tuple(items)
        self.name = ", ".join(_spell(each) for each in self.items if isinstance(each, Type | Constant))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pack) and self.items == other.items

    def __hash__(self) -> int:
        return hash(self.items)


class Inferred(Type):
    """The result of a lambda, until its `return`s have been seen."""

    name = "?"

    def __init__(self) -> None:
        self.returned: list[Argument] = []


class Unsized(Type):
    """`T[]`, which takes its length from an initialiser or an argument."""

    def __init__(self, element: Type) -> None:
        self.name = f"{element}[]"
        self.element = element


class Unknown(Type):
    """Stands for what failed to check, or for a generic parameter and its values while their owner is checked."""

    def __init__(self, name: str = "?", bounds: list[Interface] | None = None) -> None:
        self.name = name
        self.bounds = bounds  # None unless it is a type parameter


Entity: TypeAlias = Value | Place | Type | Braces | Keyword | Intrinsic | Overloads | Template | Namespace | str


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def describe(entity: Entity) -> str:
    if isinstance(entity, Pack):
        return "a pack"
    if isinstance(entity, Value | Place):
        return f"`{entity.type}`"
    if isinstance(entity, Type | Template):
        return f"the type `{entity.name}`"
    if isinstance(entity, Overloads | Intrinsic):
        return f"the function `{entity.name}`"
    if isinstance(entity, Namespace):
        return f"the namespace `{entity.name}`"
    if isinstance(entity, Keyword):
        return f"`{entity.name}`"
    return "a string" if isinstance(entity, str) else "an initialiser list"


def _spell(argument: GenericArgument) -> str:
    return str(argument.number).lower() if isinstance(argument, Constant) else argument.name


def spell_generic(name: str, arguments: tuple[GenericArgument, ...]) -> str:
    return f"{name}<{', '.join(filter(None, map(_spell, arguments)))}>" if arguments else name
