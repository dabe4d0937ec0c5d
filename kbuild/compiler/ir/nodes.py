"""The IR's nodes. Only `Builder` makes ops; `ops.py` says what each kind means."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, Flag, auto
from functools import cached_property
from typing import Any, Literal

from kbuild.compiler.ir import numbers
from kbuild.compiler.ir.numbers import Number
from kbuild.compiler.ir.types import BOOL, VOID, Derivative, Pointer, Scalar, Sequence, Struct, Type, has_floats
from kbuild.diagnostics import Span


class Value:
    """An SSA value, defined by `op` or else as a region's argument. `name` is only a hint for printing."""

    __slots__ = ("name", "op", "type")

    def __init__(self, type: Type, name: str | None = None, op: Op | None = None) -> None:
        self.type = type
        self.name = name
        self.op = op

    def made_by(self, *kinds: OpKind) -> Op | None:
        """The op that defines it, if that is of one of these kinds."""
        return self.op if self.op and self.op.kind in kinds else None

    def __repr__(self) -> str:
        return f"%{self.name or '?'}: {self.type}"


class Constant(Value):
    """A scalar known when compiling. Interned: make one with `constant`."""

    __slots__ = ("number",)
    type: Scalar

    def __init__(self, type: Scalar, number: Number) -> None:
        super().__init__(type)
        self.number = number

    def __repr__(self) -> str:
        return f"{self.number}: {self.type}"


class ConstantAggregate(Value):
    """A vector, matrix, array or struct of constants."""

    __slots__ = ("leaves", "members")

    def __init__(self, type: Type, members: tuple[Value, ...]) -> None:
        super().__init__(type)
        self.members = members
        self.leaves: int = sum([each.leaves if isinstance(each, ConstantAggregate) else 1 for each in members])


class Zero(Value):
    """All bits zero, of any type but a scalar: a null pointer, an empty tensor, an aggregate of zeros."""

    __slots__ = ()


_constants: dict[tuple[Type, str], Constant] = {}
_zeros: dict[Type, Zero] = {}


def constant(type: Type, number: Number) -> Constant:
    assert isinstance(type, Scalar), f"{type} is not a scalar"
    key = type, repr(number)  # repr tells 0.0 from -0.0
    if key not in _constants:
        exact = numbers.convert(number, type)
        _constants[key] = _constants.setdefault((type, repr(exact)), Constant(type, exact))
    return _constants[key]


def zero(type: Type) -> Value:
    if isinstance(type, Scalar):
        return constant(type, 0)
    return _zeros.get(type) or _zeros.setdefault(type, Zero(type))


TRUE, FALSE = constant(BOOL, True), constant(BOOL, False)


def pointee(pointer: Value) -> Type:
    assert isinstance(pointer.type, Pointer), f"{pointer} is not a pointer"
    return pointer.type.pointee


def is_constant(value: Value) -> bool:
    return type(value) is not Value


def is_aggregate(type: Type) -> bool:
    return isinstance(type, (Sequence, Struct))


class Effect(Flag):
    NONE = 0
    READS = auto()  # memory
    WRITES = auto()  # memory, or anything else that can be observed
    ALLOCATES = auto()  # each execution gives a distinct result; removable if that is unused
    COOPERATES = auto()  # synchronises with other threads, so it matters which of them reach it
    TERMINATES = auto()  # ends its region
    NESTED = auto()  # has the effects of its regions or its callee


OBSERVABLE = Effect.WRITES | Effect.COOPERATES  # such an op stays, and in its place, even if its results are unused

# Checks the operands and the attribute, and gives the result types. Raises AssertionError on a misfit.
TypeRule = Callable[[tuple[Value, ...], Any], list[Type]]


@dataclass(frozen=True, eq=False)
class OpKind:
    name: str
    rule: TypeRule
    effects: Effect = Effect.NONE
    # Python numbers in, one out, which is then converted to the result's type.
    fold: Callable[..., Number] | None = None
    # A C++ expression over {0}, {1}..., the same for every target; None where emitters know better.
    spelling: str | None = None
    # The C math function that computes it for doubles; with `f` added, for floats.
    libm: str | None = None
    # Its derivative by each operand, in Python, over the operands x, y, z and the result r. Finite where none exists.
    partials: tuple[str, ...] = ()

    # Passes ask these of every op, and a test of a flag is slow.

    @cached_property
    def is_pure(self) -> bool:
        return self.effects is Effect.NONE

    @cached_property
    def cooperates(self) -> bool:
        return Effect.COOPERATES in self.effects

    @cached_property
    def is_observable(self) -> bool:
        return bool(self.effects & OBSERVABLE)

    @cached_property
    def terminates(self) -> bool:
        return Effect.TERMINATES in self.effects

    def __repr__(self) -> str:
        return self.name


class Op:
    __slots__ = ("attribute", "kind", "operands", "regions", "results", "span")

    def __init__(
        self,
        kind: OpKind,
        operands: tuple[Value, ...],
        attribute: Any,
        regions: tuple[Region, ...],
        result_types: list[Type],
        span: Span | None,
    ) -> None:
        self.kind = kind
        self.operands = operands
        self.attribute = attribute
        self.regions = regions
        self.results: tuple[Value, ...] = (
            (Value(result_types[0], None, self),)
            if len(result_types) == 1
            else tuple([Value(type, None, self) for type in result_types])
        )
        self.span = span

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only

    def walk(self) -> Iterator[Op]:
        """The op itself, and then all that it holds."""
        yield self
        for region in self.regions:
            yield from region.walk()


class Region:
    """Ops that run in order. They see the region's arguments and what enclosing regions defined earlier."""

    __slots__ = ("arguments", "ops")

    def __init__(self, *arguments: Value) -> None:
        self.arguments = arguments
        self.ops: list[Op] = []

    @property
    def terminator(self) -> Op | None:
        return self.ops[-1] if self.ops and self.ops[-1].kind.terminates else None

    def walk(self) -> Iterator[Op]:
        """Every op at any depth, each before those that it holds."""
        pending = self.ops[::-1]
        while pending:
            op = pending.pop()
            yield op
            if op.regions:
                for region in reversed(op.regions):
                    pending += reversed(region.ops)

    def walk_regions(self) -> list[Region]:
        """The region itself, and then those at any depth within it."""
        return [self, *(region for op in self.walk() for region in op.regions)]

    def definitions(self) -> list[Value]:
        """Its arguments and its ops' results, without those of inner regions."""
        return [*self.arguments, *(result for op in self.ops for result in op.results)]


class FunctionKind(Enum):
    HELPER = auto()  # runs wherever its caller runs
    KERNEL = auto()
    HOST = auto()  # a [TorchEntryPoint] or a manifest's entry point


Direction = Literal["fwd", "bwd"]


@dataclass(eq=False)
class Calculus:
    """What differentiation needs to know about a function; calculus.py has the convention."""

    modes: tuple[str, ...]  # "in", "out" or "inout"
    parameters: tuple[Derivative, ...]
    result: Derivative
    automatic: bool = False  # its body may be differentiated
    generated: bool = False  # a derivative itself: only an error in its own derivative is worth reporting
    constant: bool = False  # its derivative is zero, because the user says so
    seeded_with_zeros: bool = False  # a derivative whose callers may pass zeros for what they do not use
    recompute: bool | None = None  # True for [PreferRecompute], False for [PreferCheckpoint]
    custom: dict[Direction, Function] = field(default_factory=dict)
    substitute: Function | None = None  # stands for it in derivatives
    derivatives: dict[Direction, Function] = field(default_factory=dict)

    @staticmethod
    def of_helper(parameters: Iterable[Value], result: Type) -> Calculus:
        """That of a function that the compiler makes, which takes values and in which every float has a derivative."""

        def derivative(type: Type) -> Derivative:
            return Derivative.CARRIED if has_floats(type) else Derivative.LOST

        fates = tuple(derivative(each.type) for each in parameters)
        return Calculus(("in",) * len(fates), fates, derivative(result), automatic=True, generated=True)

    @property
    def differentiable(self) -> bool:
        return self.automatic or self.constant or bool(self.custom or self.substitute)


@dataclass(eq=False, repr=False)
class Function:
    """A function, which is never recursive. `out` and `inout` parameters are pointers; printers make names unique."""

    name: str
    body: Region
    result: Type = VOID
    kind: FunctionKind = FunctionKind.HELPER
    exported: bool = False  # Python calls it by `name`
    span: Span | None = None
    doc: str = ""
    inline: bool | None = None  # True for [ForceInline], False for [noinline]
    calculus: Calculus | None = None  # gone once derivatives are made
    derived_from: tuple[Function, Direction] | None = None
    # Of a backward derivative: the paths of the tensors that it must see as they were before the primal wrote them.
    first_values: tuple[tuple[int, ...], ...] = ()
    # Of one that an entry point may name: Python's value for each default, and the parameters marked `uniform`.
    defaults: dict[str, object] = field(default_factory=dict)
    uniform: frozenset[str] = frozenset()

    @property
    def parameters(self) -> tuple[Value, ...]:
        return self.body.arguments

    def size(self) -> int:
        """The number of its ops."""
        return sum(1 for _ in self.body.walk())

    def __repr__(self) -> str:
        return f"@{self.name}"


@dataclass(eq=False)
class SharedVariable:
    """`groupshared` memory: one for each block, with no initial value."""

    name: str
    type: Type
    span: Span | None = None


@dataclass(eq=False)
class StaticVariable:
    """A `static` variable that is not constant: one for each thread, set by `initial` when the kernel starts."""

    name: str
    type: Type
    initial: Function


@dataclass(eq=False)
class Module:
    functions: list[Function] = field(default_factory=list)  # callees before their callers
    structs: list[Struct] = field(default_factory=list)  # [PyExport]ed, beyond those that signatures mention
    device_exports: list[Function] = field(default_factory=list)  # [CudaDeviceExport]s, which `functions` may lack
    differentiable: list[Function] = field(default_factory=list)  # to be checked for lost derivatives, used or not
