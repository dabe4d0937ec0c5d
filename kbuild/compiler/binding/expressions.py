"""The manifest's expressions: a small part of Python, read with `ast` and built as IR."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Callable, Iterator
from functools import partial, reduce
from itertools import zip_longest
from typing import NamedTuple, Protocol

from kbuild.compiler.binding.arithmetic import Arithmetic, Place
from kbuild.compiler.binding.wide_integers import WIDE
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import OpKind, Value, constant
from kbuild.compiler.ir.types import BOOL, DOUBLE, INT64, MAX_RANK, UINT64, Role, Scalar, Struct, Tensor, Type, Vector
from kbuild.compiler.options import Located
from kbuild.compiler.targets.host.printer import as_message
from kbuild.diagnostics import Span, UserError, error, suggest

MAX_LENGTH = 2000
MAX_DEPTH = 50

_BINARY: dict[type[ast.operator], Callable[[Arithmetic, Value, Value, Place], Value]] = {
    ast.Add: Arithmetic.add,
    ast.Sub: Arithmetic.subtract,
    ast.Mult: Arithmetic.multiply,
    ast.Div: Arithmetic.divide,
    ast.FloorDiv: Arithmetic.floor_divide,
    ast.Mod: Arithmetic.modulo,
    ast.Pow: Arithmetic.power,
}
_COMPARISONS = {ast.Eq: ops.EQ, ast.NotEq: ops.NE, ast.Lt: ops.LT, ast.LtE: ops.LE, ast.Gt: ops.GT, ast.GtE: ops.GE}
_ARGUMENT_COUNTS = {"ceildiv": "two", "min": "two or more", "max": "two or more", "int": "one", "float": "one"}
_TENSOR_HELP = "a tensor `t` has `t.shape`, `t.shape[i]`, `t.stride(i)`, `t.ndim` and `t.numel()`"
AXES = "xyz"


class Shape(NamedTuple):
    """`t.shape`, or a tuple of integers."""

    rank: Value
    sizes: tuple[Value, ...]  # a tensor's has MAX_RANK, the last of them 1
    tensor: Value | None = None


class Scope(Protocol):
    def lookup(self, name: str, span: Span) -> Value: ...

    def launch_size(self, name: str, axis: int, span: Span) -> Value | None:
        """The value of `block.x` or the like, or None if `name` is not one of those."""


def tensor_type_in(type: Type) -> Tensor | None:
    """The type of the tensor that a value is or wraps."""
    if isinstance(type, Struct) and type.role in (Role.DIFF_TENSOR, Role.TORCH_TENSOR):
        type = type.fields[0].type
    return type if isinstance(type, Tensor) else None


def tensor_in(builder: Builder, value: Value) -> Value:
    """The tensor that a DiffTensorView or TorchTensor wraps; any other value as it is."""
    wraps = isinstance(value.type, Struct) and tensor_type_in(value.type)
    return builder.extract(value, 0) if wraps else value


class Expression:
    """One expression of the manifest. Its names are all computed first, so that none is defined within a branch."""

    def __init__(self, located: Located, arithmetic: Arithmetic, scope: Scope) -> None:
        self.located = located
        self.place = Place(located.text.strip(), located.span)
        self.arithmetic = arithmetic
        self.builder = arithmetic.builder
        self.root = self._parse()
        self.named: dict[ast.expr, Value] = {}
        self.evaluated: dict[ast.expr, Value | Shape] = {}
        self.references: dict[str, ast.expr] = {}  # what `inputs` shows, by its text
        self._resolve(self.root, scope, 0)

    def _parse(self) -> ast.expr:
        if len(self.located.text) > MAX_LENGTH:
            raise error(f"this expression is longer than the limit of {MAX_LENGTH} characters", self.located.span)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return ast.parse(self._one_line.lstrip(), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as problem:
            reason = problem.msg if isinstance(problem, SyntaxError) else "it cannot be read"
            raise error(f"`{self.place.text}` is not an expression: {reason}", self.located.span) from None

    @property
    def _one_line(self) -> str:
        return self.located.text.replace("\n", " ").replace("\r", " ")

    def _resolve(self, node: ast.AST, scope: Scope, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise error(f"this expression nests deeper than the limit of {MAX_DEPTH}", self.located.span)
        match node:
            case ast.Attribute(ast.Name(name), "x" | "y" | "z" as axis):
                size = scope.launch_size(name, AXES.index(axis), self._place(node).span)
                if size:
                    self.named[node] = size
                    return
            case ast.Name(name):
                self.named[node] = scope.lookup(name, self._place(node).span)
                return
        levels = len(node.ops) if isinstance(node, ast.Compare) else 1
        for child in ast.iter_child_nodes(node):
            is_function_name = isinstance(node, ast.Call) and child is node.func and isinstance(child, ast.Name)
            if not is_function_name:
                self._resolve(child, scope, depth + levels)

    def _place(self, node: ast.expr) -> Place:
        text, span = self._one_line, self.located.span
        encoded = text.lstrip().encode()  # columns count bytes
        start, end = (len(text) - len(encoded[column:].decode()) for column in (node.col_offset, node.end_col_offset))
        if span.text == self.located.text:
            span = Span(span.source, span.start + start, span.start + end)
        return Place(text[start:end], span)

    def _error(self, node: ast.expr, problem: str, help: str | None = None) -> UserError:
        text, span = self._place(node)
        return error(f"`{text}` {problem}", span, help)

    # What the whole must be.

    def number(self, node: ast.expr | None = None) -> Value:
        """The node's value as a bool, an int64, a wide integer or a double."""
        node = node or self.root
        value = self._evaluate(node)
        if isinstance(value, Shape):
            raise self._error(node, "is a shape, but a number is needed here", "subscript it, as in `t.shape[0]`")
        if value.type is WIDE:
            return value
        if isinstance(value.type, Struct) and value.type.role is Role.ENUM:
            value = self.builder.extract(value, 0)
        if not isinstance(value.type, Scalar):
            help = _TENSOR_HELP if isinstance(value.type, Tensor) else None
            raise self._error(node, f"is a {value.type}, but a number is needed here", help)
        return self.arithmetic.widened(value)

    def whole_number(self, node: ast.expr | None = None) -> Value:
        value = self.number(node)
        if value.type is DOUBLE:
            help = "use `//`, `ceildiv(a, b)` or `int(...)`"
            raise self._error(node or self.root, "is a float, but an integer is needed here", help)
        return value

    def integer(self, node: ast.expr | None = None) -> Value:
        """The node's value as an int64."""
        place = self._place(node or self.root)
        return self.arithmetic.fitted(self.whole_number(node), INT64, place.span, place.quoted)

    def shape(self, node: ast.expr | None = None) -> Shape:
        value = self._evaluate(node or self.root)
        if not isinstance(value, Shape):
            raise self._error(node or self.root, "is not a shape", "write `t.shape`, or a list of sizes")
        return value

    def inputs(self) -> tuple[str, list[Value]]:
        """The values that it depends on, as part of a `require`'s message and that part's operands."""
        found = dict(self._inputs(self.root))
        self.references = dict(sorted(found.items(), key=lambda item: isinstance(self.evaluated[item[1]], Shape)))
        texts, values = [], []
        for text, node in self.references.items():
            value = self.evaluated[node]
            texts.append(as_message(text) + (" = {shape}" if isinstance(value, Shape) else " = {}"))
            values += [value.rank, *value.sizes] if isinstance(value, Shape) else [value]
        return ", ".join(texts), values

    def _inputs(self, node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
        if isinstance(node, ast.expr) and self.is_reference(node):
            value = self._evaluate(node)
            if isinstance(value, Shape) or isinstance(value.type, Scalar):
                yield self._place(node).text, node
        else:
            for child in ast.iter_child_nodes(node):
                yield from self._inputs(child)

    def is_reference(self, node: ast.expr) -> bool:
        match node:
            case ast.Call(ast.Attribute(owner), [] | [ast.Constant()]) | ast.Attribute(owner) if node not in self.named:
                return self.is_reference(owner)
            case ast.Subscript(owner, ast.Constant()):
                return self.is_reference(owner) and not isinstance(self._evaluate(owner), Shape)
        return node in self.named

    # Each kind of node.

    def _evaluate(self, node: ast.expr) -> Value | Shape:
        self.evaluated[node] = self._compute(node)
        return self.evaluated[node]

    def _compute(self, node: ast.expr) -> Value | Shape:
        builder, arithmetic = self.builder, self.arithmetic
        match node:
            case _ if node in self.named:
                return tensor_in(builder, self.named[node])
            case ast.Constant(bool(truth)):
                return constant(BOOL, truth)
            case ast.Constant(int(whole)):
                if whole >= 2**64:
                    raise self._error(node, "does not fit 64 bits")
                return constant(INT64 if whole < 2**63 else UINT64, whole)
            case ast.Constant(float(real)):
                return constant(DOUBLE, real)
            case ast.Tuple(members) | ast.List(members):
                return Shape(constant(INT64, len(members)), tuple(map(self.integer, members)))
            case ast.BinOp(left, operator, right) if type(operator) in _BINARY:
                return _BINARY[type(operator)](arithmetic, self.number(left), self.number(right), self._place(node))
            case ast.UnaryOp(ast.Not(), operand):
                return builder.not_(arithmetic.truth(self.number(operand)))
            case ast.UnaryOp(ast.USub(), operand):
                return arithmetic.negate(self.number(operand), self._place(node))
            case ast.UnaryOp(ast.UAdd(), operand):
                return arithmetic.promoted(self.number(operand))[0]
            case ast.BoolOp(operator, operands):
                return reduce(partial(self._short_circuit, operator), operands[1:], self.number(operands[0]))
            case ast.IfExp(test, if_true, if_false):
                condition = arithmetic.truth(self.number(test))
                return arithmetic.choose(condition, partial(self.number, if_true), partial(self.number, if_false))
            case ast.Compare(left, operators, rights) if all(type(each) in _COMPARISONS for each in operators):
                return self._chain(operators, [left, *rights])
            case ast.Compare(left, [ast.Is() | ast.IsNot() as test], [ast.Constant(None)]):
                # An empty tensor stands in for an optional one that is None.
                is_absent = builder.eq(self._count(left), 0)
                return is_absent if isinstance(test, ast.Is) else builder.not_(is_absent)
            case ast.Attribute():
                return self._attribute(node)
            case ast.Subscript(_, index) if not isinstance(index, ast.Slice):
                return self._subscript(node)
            case ast.Call(_, _, []):
                return self._call(node)
        raise self._error(node, "is not supported in a manifest's expressions")

    def _short_circuit(self, operator: ast.boolop, left: Value, right: ast.expr) -> Value:
        truth = self.arithmetic.truth(left)
        goes_on = truth if isinstance(operator, ast.And) else self.builder.not_(truth)
        return self.arithmetic.choose(goes_on, partial(self.number, right), lambda: left)

    def _chain(self, operators: list[ast.cmpop], operands: list[ast.expr]) -> Value:
        """The value of a chained comparison. `a < b <= c` computes `b` once, and `c` only if `a < b`."""
        kinds = [_COMPARISONS[type(operator)] for operator in operators]
        of_shapes = self._is_shape(operands[0]) and all(kind in (ops.EQ, ops.NE) for kind in kinds)
        read = self.shape if of_shapes else self.number

        def from_link(index: int, left: Value | Shape) -> Value:
            right = read(operands[index + 1])
            holds = self._compare(kinds[index], left, right)
            if index + 1 == len(kinds):
                return holds
            return self.arithmetic.choose(holds, partial(from_link, index + 1, right), partial(constant, BOOL, False))

        return from_link(0, read(operands[0]))

    def _compare(self, kind: OpKind, left: Value | Shape, right: Value | Shape) -> Value:
        builder = self.builder
        if isinstance(left, Value) and isinstance(right, Value):
            return self.arithmetic.compare(kind, left, right)
        assert isinstance(left, Shape) and isinstance(right, Shape)
        sizes = zip_longest(left.sizes, right.sizes, fillvalue=constant(INT64, 1))
        same = reduce(builder.and_, [builder.eq(*pair) for pair in sizes], builder.eq(left.rank, right.rank))
        return same if kind is ops.EQ else builder.not_(same)

    def _is_shape(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Attribute) and self.is_reference(node):  # a struct may have a field named `shape`
            return isinstance(self._evaluate(node), Shape)
        return isinstance(node, ast.Tuple | ast.List)

    def _shape_of(self, tensor: Value) -> Shape:
        builder = self.builder
        sizes = tuple(builder.value(ops.TENSOR_SIZE, tensor, constant(INT64, index)) for index in range(MAX_RANK))
        return Shape(builder.cast(builder.value(ops.TENSOR_RANK, tensor), INT64), sizes, tensor)

    def _attribute(self, node: ast.Attribute) -> Value | Shape:
        owner, name = self._evaluate(node.value), node.attr
        members: list[str] = []
        if isinstance(owner, Value):
            if isinstance(owner.type, Tensor):
                if name not in ("shape", "ndim"):
                    raise self._error(node, "is not known", _TENSOR_HELP)
                return self._shape_of(owner) if name == "shape" else self._shape_of(owner).rank
            if isinstance(owner.type, Struct):
                members = [field.name for field in owner.type.fields]
            elif isinstance(owner.type, Vector):
                members = list("xyzw"[: owner.type.length])
            if name in members:
                return tensor_in(self.builder, self.builder.extract(owner, members.index(name)))
        raise self._error(node.value, f"has no field `{name}`", suggest(name, members))

    def _subscript(self, node: ast.Subscript) -> Value:
        builder = self.builder
        owner, index = self._evaluate(node.value), self.integer(node.slice)
        if isinstance(owner, Shape) and owner.tensor:
            length, problem = owner.rank, "the tensor's rank is {}"
            known = self.arithmetic.evaluator.evaluate(index)
            if known is not None and not -MAX_RANK <= known < MAX_RANK:
                raise self._error(node, f"is out of range: a tensor has at most {MAX_RANK} dimensions")
        elif isinstance(owner, Value) and isinstance(owner.type, types.Sequence):
            length, problem = constant(INT64, owner.type.length), "the length is {}"
        else:
            raise self._error(node.value, "cannot be subscripted", _TENSOR_HELP)
        index = self._position(node, index, length, problem)
        if isinstance(owner, Value):
            return tensor_in(builder, builder.extract(owner, index))
        assert owner.tensor
        return builder.value(ops.TENSOR_SIZE, owner.tensor, index)

    def _position(self, node: ast.expr, index: Value, length: Value, problem: str) -> Value:
        """A subscript, which may count from the end, as one from the start that is known to be in range."""
        builder, place = self.builder, self._place(node)
        index = builder.select(builder.lt(index, 0), builder.add(index, length), index)
        in_range = builder.and_(builder.lt(-1, index), builder.lt(index, length))
        self.arithmetic.require(in_range, place.span, f"{place.quoted} is out of range: {problem}", length)
        return index

    def _tensor(self, node: ast.expr) -> Value:
        tensor = self._evaluate(node)
        if isinstance(tensor, Value) and isinstance(tensor.type, Tensor):
            return tensor
        raise self._error(node, "is not a tensor")

    def _count(self, node: ast.expr) -> Value:
        return reduce(self.builder.mul, self._shape_of(self._tensor(node)).sizes)

    def _call(self, node: ast.Call) -> Value:
        builder, arithmetic = self.builder, self.arithmetic
        match node.func, node.args:
            case ast.Attribute(owner, "numel"), []:
                return self._count(owner)
            case ast.Attribute(owner, "stride"), [dimension]:
                tensor = self._tensor(owner)
                index = self._position(
                    node, self.integer(dimension), self._shape_of(tensor).rank, "the tensor's rank is {}"
                )
                assert isinstance(tensor.type, Tensor)
                item_size = constant(INT64, types.layout(types.scalar_of(tensor.type.element) or INT64).size)
                return builder.value(ops.DIV, builder.value(ops.TENSOR_STRIDE, tensor, index), item_size)
            case ast.Name("ceildiv"), [left, right]:
                return arithmetic.ceildiv(self.whole_number(left), self.whole_number(right), self._place(node))
            case ast.Name("min" | "max" as name), [_, _, *_]:
                return reduce(partial(arithmetic.extreme, name), arithmetic.promoted(*map(self.number, node.args)))
            case ast.Name("int"), [operand]:
                return arithmetic.to_integer(self.number(operand), self._place(node))
            case ast.Name("float"), [operand]:
                return arithmetic.cast(self.number(operand), DOUBLE)
            case ast.Name(name), _ if name in _ARGUMENT_COUNTS:
                raise self._error(
                    node.func, f"was given {len(node.args)} arguments, but takes {_ARGUMENT_COUNTS[name]}"
                )
            case ast.Name(name), _:
                help = suggest(name, _ARGUMENT_COUNTS) or f"the functions are {', '.join(_ARGUMENT_COUNTS)}"
                raise self._error(node.func, "is not a known function", help)
        raise self._error(node, "is not known", _TENSOR_HELP)
