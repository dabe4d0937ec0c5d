"""The checker's state: for the whole program, and for the function at hand."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from kbuild.compiler.budget import EXPRESSION_STEPS
from kbuild.compiler.check.entities import Closure, Existential, GenericArgument, Interface, Place, Silent
from kbuild.compiler.check.scopes import Scope, Symbol
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Function, Region, Value
from kbuild.compiler.ir.types import VOID, MatrixLayout, Scalar, Struct, Type
from kbuild.compiler.options import Options
from kbuild.compiler.syntax import tree
from kbuild.diagnostics import MAX_ERRORS, Diagnostic, LimitExceeded, Note, Span, UserError, error, too_many_errors

if TYPE_CHECKING:
    from kbuild.compiler.check.built_ins.library import Library
    from kbuild.compiler.check.declarations.functions import Signature
    from kbuild.compiler.check.dispatch.branches import Branches
    from kbuild.compiler.check.statements.statements import Breakable, Deferred

MAX_DEPENDENCY_DEPTH = 200

_T = TypeVar("_T")
_IN_PROGRESS, _FAILED = object(), object()


class BitField(NamedTuple):
    word: int  # of the field that holds it
    offset: int
    width: int
    type: Scalar


@dataclass
class StructInfo:
    """What the checker knows of a struct. `symbol` is None for one that the checker made up."""

    symbol: Symbol | None
    arguments: tuple[GenericArgument, ...]
    scope: Scope
    complete: bool = True  # False if a field's type is unknown
    depth: int = 0  # of the structs that it holds
    named_early: bool = False  # it was asked for before its fields were known

    base: Struct | None = None  # what it inherits from, which is its first field
    bit_fields: dict[str, BitField] = field(default_factory=dict)

    @cached_property
    def fields(self) -> list[tree.Variable]:
        return self.scope.fields()

    def unused_name(self, name: str) -> str:
        """A name for a field that the checker adds."""
        while name in self.scope.names:
            name += "_"
        return name


@dataclass
class Members:
    """What a type has from its own declaration and from users' extensions."""

    by_name: dict[str, list[Symbol]] = field(default_factory=dict)
    conforming: list[tuple[Scope, tree.Container]] = field(default_factory=list)  # those that name interfaces

    def add(self, scope: Scope, declaration: tree.Declaration | None) -> None:
        for symbol in scope.symbols:
            self.by_name.setdefault(symbol.declaration.name, []).append(symbol)
        if isinstance(declaration, tree.Struct | tree.Extension) and declaration.bases:
            self.conforming.append((scope, declaration))


class Origin(NamedTuple):
    """Why a function or struct is being checked: the generic instances that led to it, nearest first."""

    notes: tuple[Note, ...] = ()
    depth: int = 0


class Program:
    def __init__(self, library: Library, options: Options) -> None:
        self.library = library
        self.options = options
        self.matrix_layout: MatrixLayout = "row_major" if options.row_major else "column_major"  # unless marked
        self.diagnostics: dict[tuple[Span | None, str], Diagnostic] = {}
        self.errors = 0
        # By the one type or struct declaration that they name; under None, those that may apply to any type.
        self.extensions: dict[Type | tree.Declaration | None, list[Symbol]] = {}
        self.extension_members: set[str] = set()
        self.used_namespaces: set[Symbol] = set()  # the `using`s that are resolved
        self.operators: set[str] = set()  # the names of those that users overload
        self.derivatives_of: list[Symbol] = []  # functions that name the one whose derivative they are
        self.structs: dict[Type, StructInfo] = {}
        self.members: dict[Type, Members] = {}
        self.unset_types: set[Type] = set()  # those known to have no initial value
        self.definitions: dict[Hashable, Symbol] = {}  # the first of each name and parameter list in each scope
        self.default_scopes: dict[tuple[Type, Type], Scope] = {}  # by type and interface
        self.functions: list[Function] = []  # every one, in no useful order
        self.instances: dict[Hashable, Function] = {}
        self.generic_instances = 0
        self.generic_signatures: dict[Hashable, Signature] = {}
        self.differentials: dict[Struct, Struct] = {}
        self.device_exports: list[Function] = []
        self.exported_structs: list[Struct] = []
        self.detached: dict[Function, Function] = {}
        # By the primal and by the attribute that it would have had, the functions that name it in a `...Of`.
        self.named_primals: dict[tree.Declaration, dict[str, list[Symbol]]] = {}
        self.unclaimed: dict[Symbol, Span] = {}  # those of them that no primal has taken up
        self.opaque_arguments: dict[tree.Call, list[int]] = {}  # those whose type is a generic parameter
        self.pending: deque[Callable[[], object]] = deque()  # put off, so that long call chains need no deep stack
        self.finishing: list[Callable[[], object]] = []  # put off until every union has all of its types
        self.unions: dict[Interface, Existential] = {}
        self.conjunctions: dict[frozenset[Interface], Interface] = {}
        self.branches: list[Branches] = []
        self.plain_structs: list[Symbol] = []  # those outside functions and types that are not generic, in order
        self.written_parameters: set[tuple[str, int]] = set()  # `out` and `inout` ones, by function name and position
        self.rebound: dict[tree.Node, set[str]] = {}  # by function body, the variables that it may assign whole
        self.closures: dict[Hashable, Closure] = {}  # of functions' names
        self._entities: dict[Hashable, Any] = {}
        self._depth = 0
        self._expanding: set[tuple[Scope, tree.Variable]] = set()

    def report(self, diagnostic: Diagnostic) -> None:
        key = diagnostic.span, diagnostic.message
        is_surplus = diagnostic.severity == "warning" and len(self.diagnostics) - self.errors >= MAX_ERRORS
        if key not in self.diagnostics and not is_surplus:
            self.diagnostics[key] = diagnostic
            if diagnostic.severity == "error":
                self.errors += 1
        if self.errors >= MAX_ERRORS:
            raise too_many_errors()

    def recover(self, problem: UserError, origin: Origin | None = None) -> None:
        if isinstance(problem, LimitExceeded):
            raise problem
        for diagnostic in problem.diagnostics:
            self.report(diagnostic._replace(notes=diagnostic.notes + origin.notes) if origin else diagnostic)

    def once(self, key: Hashable, declaration: tree.Declaration, compute: Callable[[], _T]) -> _T:
        """Resolves a declaration at most once, and reports its errors at most once."""
        if key not in self._entities:
            if self._depth > MAX_DEPENDENCY_DEPTH:
                message = f"declarations depend on each other more than {MAX_DEPENDENCY_DEPTH} deep"
                raise LimitExceeded(Diagnostic(message, declaration.span))
            self._entities[key] = _IN_PROGRESS
            self._depth += 1
            try:
                self._entities[key] = compute()
            except UserError as problem:
                self._entities[key] = _FAILED
                if declaration.span.source in self.library.sources:
                    del self._entities[key]  # the error is in the user's arguments, wherever they stand
                    raise
                self.recover(problem)
            finally:
                self._depth -= 1
        found: _T = self._entities[key]
        if found is _IN_PROGRESS:
            raise error(f"`{declaration.name}` is defined in terms of itself", declaration.span)
        if found is _FAILED:
            raise Silent
        return found

    def settle(self, key: Hashable, entity: object) -> None:
        """Records an entity from within `compute`, so that it may refer to itself."""
        self._entities[key] = entity

    @contextmanager
    def expanding(self, scope: Scope, variable: tree.Variable) -> Iterator[None]:
        """Guards against recursion while a parameter's or a field's default is worked out, afresh at each use."""
        if (scope, variable) in self._expanding or len(self._expanding) > MAX_DEPENDENCY_DEPTH:
            raise error(f"the default of `{variable.name}` needs itself, or too long a chain of others", variable.span)
        self._expanding.add((scope, variable))
        try:
            yield
        finally:
            self._expanding.remove((scope, variable))


@dataclass
class Context:
    program: Program
    scope: Scope
    builder: Builder = field(default_factory=lambda: Builder(Function("", Region())))
    origin: Origin = field(default_factory=Origin)
    result: Type = VOID
    this: Value | Place | None = None
    parameters: list[Value | Place] = field(default_factory=list)
    generic_arguments: tuple[GenericArgument, ...] = ()
    returns_address: bool = False  # in a `ref` accessor
    initialises: bool = False  # in an `__init`, where `return` gives `this`
    breakables: list[Breakable] = field(default_factory=list)
    target: Literal["cuda", "cpu"] = "cuda"  # of `__intrinsic_asm` text
    unreachable: bool = False  # under a condition that is constant and false
    detached: bool = False  # under `no_diff`
    checking_generic: bool = False  # for errors only, with its parameters unknown
    failed: bool = False
    unrolled: int = 0
    body: tree.Block | None = None
    deferred: list[Deferred] = field(default_factory=list)
    is_deferred: bool = False
    is_converting: bool = False  # while an implicit constructor is chosen
    pack_index: int | None = None  # in an `expand`

    @property
    def differentiable(self) -> bool:
        calculus = self.builder.function.calculus
        return calculus is not None and calculus.automatic

    def at(self, span: Span) -> None:
        """Sets the span of new ops. Those from the standard library keep the span of the user's call."""
        if not self.scope.module.is_library:
            self.builder.span = span

    def within(self, scope: Scope) -> Context:
        """A context for an expression that was written in `scope`, and is evaluated here."""
        return Context(self.program, scope, self.builder, self.origin)

    @contextmanager
    def nested(self) -> Iterator[Scope]:
        outer, self.scope = self.scope, Scope(self.scope, builder=self.builder)
        try:
            yield self.scope
        finally:
            self.scope = outer

    @contextmanager
    def arm(self, unreachable: bool) -> Iterator[Region]:
        """Yields the region for one arm of a branch."""
        outer = self.unreachable
        self.unreachable |= unreachable
        try:
            with self.builder.inside(Region()) as region:
                yield region
        finally:
            self.unreachable = outer

    @contextmanager
    def detaching(self) -> Iterator[None]:
        outer, self.detached = self.detached, True
        try:
            yield
        finally:
            self.detached = outer

    @contextmanager
    def recovering(self) -> Iterator[None]:
        try:
            yield
        except UserError as problem:
            self.failed = True
            problem.diagnostics = tuple(map(self._at_users_call, problem.diagnostics))
            self.program.recover(problem, self.origin)

    def _at_users_call(self, diagnostic: Diagnostic) -> Diagnostic:
        in_library = diagnostic.span and diagnostic.span.source in self.program.library.sources
        return diagnostic._replace(span=self.builder.span) if in_library and self.builder.span else diagnostic

    def succeeds(self, action: Callable[[], object]) -> bool:
        """Whether an action succeeds. Neither its ops nor its errors are kept."""
        self.builder.budget.spend(4 * EXPRESSION_STEPS, self.builder.span)
        try:
            with self.builder.inside(Region()):
                action()
        except (Silent, LimitExceeded):
            raise
        except UserError:
            return False
        return True

    def warn(self, message: str, span: Span, help: str | None = None) -> None:
        if not self.unreachable and not self.scope.module.is_library:
            self.program.report(Diagnostic(message, span, help, severity="warning"))

    def union_of(self, interface: Interface) -> Existential:
        """The type of a stored value of an interface's type."""
        return self.program.unions.setdefault(interface, Existential(interface))

    def is_instance(self, type: Type | None, library_struct: str) -> bool:
        info = self.program.structs.get(type) if isinstance(type, Struct) else None
        symbol = info.symbol if info else None
        return symbol is not None and symbol.scope.module.is_library and symbol.declaration.name == library_struct
