"""The syntax tree. Types are expressions, since only names can tell `a<b>` or `a[3]` apart."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

from kbuild.compiler.ir.numbers import Number
from kbuild.compiler.ir.types import MatrixLayout, Scalar
from kbuild.diagnostics import Span

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform

    _T = TypeVar("_T")

    @dataclass_transform()
    def node(cls: type[_T]) -> type[_T]: ...

else:
    node = dataclass(eq=False, repr=False, match_args=False)


@node
class Node:
    span: Span


class Expression(Node):
    pass


class Statement(Node):
    pass


@node
class Name(Expression):
    name: str


@node
class Literal(Expression):
    number: Number
    type: Scalar | None  # None for a float with no suffix


@node
class String(Expression):
    text: str


@node
class Member(Expression):
    """`base.name` or `base::name`; with no base, `::name`."""

    base: Expression | None
    name: str
    name_span: Span


@node
class Index(Expression):
    base: Expression
    indices: list[Expression]


@node
class Call(Expression):
    callee: Expression
    arguments: list[Expression]


@node
class Generic(Expression):
    base: Expression
    arguments: list[Expression]


@node
class PointerTo(Expression):
    pointee: Expression


@node
class WithLayout(Expression):
    """`row_major type` or `column_major type`."""

    layout: MatrixLayout
    type: Expression


@node
class Cast(Expression):
    type: Expression
    operand: Expression


@node
class Unary(Expression):
    operator: str
    operand: Expression
    postfix: bool = False


@node
class Binary(Expression):
    """A binary operator, or one of `,`, `is` and `as`."""

    operator: str
    left: Expression
    right: Expression

    def chain(self) -> list[Binary]:
        """The operators down its left side, innermost first. Generated sums have thousands, too deep to recurse."""
        links = [self]
        while isinstance(links[-1].left, Binary):
            links.append(links[-1].left)
        return links[::-1]


@node
class Assign(Expression):
    operator: str  # "" for plain `=`, "+" for `+=`
    target: Expression
    value: Expression


@node
class Conditional(Expression):
    condition: Expression
    if_true: Expression
    if_false: Expression


@node
class Braces(Expression):
    items: list[Expression]


@node
class Lambda(Expression):
    function: Function  # an `operator()` with no result


@node
class Expand(Expression):
    """`expand pattern`: the pattern once for each member of the packs that its `each`es name."""

    pattern: Expression


@node
class Each(Expression):
    pack: Expression


@node
class Attribute(Node):
    name: str  # in lower case, since Slang has several spellings of many
    arguments: list[Expression]


@node
class GenericParameter(Node):
    name: str
    value_type: Expression | None  # None for a type parameter
    default: Expression | None
    is_pack: bool = False  # `each T`


@node
class Constraint(Node):
    subject: Expression
    bound: Expression
    relation: str  # ":", "==", "?" for `where optional`, or "(" for the conversion `where Bound(Subject)`


@node
class Prefix:
    """What may stand around a declaration's name."""

    modifiers: set[str] = field(default_factory=set)
    attributes: dict[str, Attribute] = field(default_factory=dict)
    generics: list[GenericParameter] = field(default_factory=list)
    constraints: list[Constraint] = field(default_factory=list)
    start: Span | None = None


@node
class Declaration(Statement):
    """A named declaration. `span` is that of the name."""

    name: str
    prefix: Prefix


@node
class Variable(Declaration):
    """A variable, a field or a parameter. `let` is the modifier `const`."""

    type: Expression | None
    initial: Expression | None
    bits: Expression | None = None  # the width of a bit field


@node
class Function(Declaration):
    """A function, `__init`, an operator or an accessor. Accessors are named as in `get area` and `set []`."""

    parameters: list[Variable]
    result: Expression | None
    body: Block | None


@node
class Container(Declaration):
    bases: list[Expression]
    members: list[Declaration]


class Struct(Container):
    pass


class Interface(Container):
    pass


class Enum(Container):
    """An enum, whose members are Variables with no type."""


class Namespace(Container):
    pass


@node
class Extension(Container):
    target: Expression


@node
class Alias(Declaration):
    type: Expression | None  # None for an `associatedtype`


@node
class Using(Declaration):
    namespace: Expression


@node
class Import(Declaration):
    """An import. `name` is a path with no ending, or a file name."""

    keyword: str  # import, __include, module or implementing


class Broken(Declaration):
    """Stands for a declaration with a syntax error, so that its uses are not reported too."""


@node
class Block(Statement):
    statements: list[Statement]


@node
class Evaluate(Statement):
    expression: Expression


@node
class Branch(Node):
    condition: Expression | Variable  # `if (let x = optional)`
    body: Statement


@node
class If(Statement):
    """A whole `else if` chain, which may be far longer than anything may be deep."""

    branches: list[Branch]
    otherwise: Statement | None


@node
class Loop(Statement):
    initial: list[Statement]
    condition: Expression | None
    step: Expression | None
    body: Statement
    tests_first: bool
    attributes: dict[str, Attribute]
    label: str | None = None


@node
class Unrolled(Statement):
    """`$for (name in Range(start, stop))`."""

    name: str
    bounds: list[Expression]
    body: Statement


@node
class Case(Node):
    labels: list[Expression | None]  # None for `default`
    statements: list[Statement]


@node
class Switch(Statement):
    subject: Expression | None  # None for `__target_switch`
    cases: list[Case]
    label: str | None = None


@node
class Jump(Statement):
    keyword: str  # break or continue
    label: str | None


@node
class Return(Statement):
    value: Expression | None


@node
class Defer(Statement):
    body: Statement


@node
class Asm(Statement):
    text: str
    arguments: list[Expression]


def written_name(name: str) -> str:
    """A member's name as the source has it, without an accessor's `get`, `set` or `ref`."""
    return name.rpartition(" ")[2]


def walk(root: Node) -> Iterator[Node]:
    """The node and all that it holds, but for prefixes, outermost first."""
    found = [root]
    for each in found:
        yield each
        for held in vars(each).values():
            found += [item for item in (held if isinstance(held, list) else [held]) if isinstance(item, Node)]
