"""The manifest's expressions: a small part of Python, read with `ast` and built as IR."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Callable, Iterator
from functools import partial, reduce
from itertools import accumulate, zip_longest
from typing import NamedTuple, Protocol

from kbuild.compiler.analysis.paths import path_of
from kbuild.compiler.binding.arithmetic import Arithmetic, Place
from kbuild.compiler.binding.wide_integers import WIDE
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Constant, OpKind, Value, constant
from kbuild.compiler.ir.types import (
    BOOL,
    DOUBLE,
    INT64,
    MAX_RANK,
    UINT64,
    Role,
    Scalar,
    Struct,
    Tensor,
    Vector,
    has_role,
)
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
_ARGUMENT_COUNTS = {"ceildiv": "two", "min": "two or more", "max": "two or more"}
_ARGUMENT_COUNTS |= dict.fromkeys(["int", "float", "next_power_of_2"], "one")
_TENSOR_HELP = "a tensor `t` has `t.shape`, `t.shape[i]`, `t.stride(i)`, `t.ndim` and `t.numel()`"
AXES = "xyz"


class Shape(NamedTuple):
    """`t.shape`, or a tuple of integers."""

    rank: Value
    sizes: tuple[Value, ...]  # where the rank is not constant there are MAX_RANK, the last of them 1
    tensor: Value | None = None


class Scope(Protocol):
    def lookup(self, name: str, span: Span) -> Value: ...

    def launch_size(self, name: str, axis: int, span: Span) -> Value | None:
        """The value of `block.x` or the like, or None if `name` is not one of those."""


def tensor_in(builder: Builder, value: Value) -> Value:
    """The tensor that a DiffTensorView or TorchTensor wraps, or an optional's value; any other value as it is."""
    while has_role(value.type, Role.OPTIONAL, Role.DIFF_TENSOR, Role.TORCH_TENSOR):
        value = builder.extract(value, 0)
    return value


def shape_of(builder: Builder, tensor: Value) -> Shape:
    sizes = tuple(builder.value(ops.TENSOR_SIZE, tensor, constant(INT64, index)) for index in range(MAX_RANK))
    return Shape(builder.cast(builder.value(ops.TENSOR_RANK, tensor), INT64), sizes, tensor)


def unstarred(located: Located) -> Located | None:
    """What follows the `*`, if a member of an array of sizes starts with one."""
    text, span = located
    if not text.lstrip().startswith("*"):
        return None
    start = text.index("*") + 1
    return Located(text[start:], Span(span.source, span.start + start, span.end) if span.text == text else span)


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
        self.optionals: dict[ast.expr, Value] = {}  # the references that may be None, whole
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
        if has_role(value.type, Role.TENSOR_OR_NUMBER):
            raise self._error(node, "may be a tensor, but a number is needed here", "mark the parameter `uniform`")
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

    def reads_size(self, tensor: Value, dimension: int) -> bool:
        """Whether it has the tensor's shape in it, other than for the size of another dimension."""
        others = set()
        for node in self.evaluated:
            match node:
                case ast.Subscript(owner, ast.Constant(int(index))) if index != dimension:
                    others.add(owner)
        shapes = [value for node, value in self.evaluated.items() if isinstance(value, Shape) and node not in others]
        return any(shape.tensor and path_of(shape.tensor) == path_of(tensor) for shape in shapes)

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
                return self._unwrapped(node, self.named[node])
            case ast.Constant(bool(truth)):
                return constant(BOOL, truth)
            case ast.Constant(int(whole)):
                if whole >= 2**64:
                    raise self._error(node, "does not fit 64 bits")
                return constant(INT64 if whole < 2**63 else UINT64, whole)
            case ast.Constant(float(real)):
                return constant(DOUBLE, real)
            case ast.Tuple(members) | ast.List(members):
                return self.joined(list(map(self._part_of_shape, members)))
            case ast.BinOp(left, ast.Add(), right) if self._is_shape(left):
                return self.joined([self.shape(left), self.shape(right)])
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
                is_absent = self._is_absent(left)
                return is_absent if isinstance(test, ast.Is) else builder.not_(is_absent)
            case ast.Attribute():
                return self._attribute(node)
            case ast.Subscript(owner, ast.Slice(start, stop, None)):
                return self._sliced(self.shape(owner), start, stop)
            case ast.Subscript(_, index) if not isinstance(index, ast.Slice):
                return self._subscript(node)
            case ast.Call(_, _, []):
                return self._call(node)
        raise self._error(node, "is not supported in a manifest's expressions")

    def _unwrapped(self, node: ast.expr, value: Value) -> Value:
        if has_role(value.type, Role.OPTIONAL):
            self.optionals[node] = value
        return tensor_in(self.builder, value)

    def _is_absent(self, node: ast.expr) -> Value:
        self._evaluate(node)
        if node in self.optionals:
            return self.builder.not_(self.builder.extract(self.optionals[node], 1))
        return self.builder.eq(self._count(node), 0)  # a bare kernel gets a null pointer for an empty tensor too

    def _part_of_shape(self, node: ast.expr) -> Shape:
        if isinstance(node, ast.Starred):
            return self.shape(node.value)
        return Shape(constant(INT64, 1), (self.integer(node),))

    def joined(self, parts: list[Shape]) -> Shape:
        """The shape with the sizes of each of these in turn."""
        builder = self.builder
        ranks: list[Value] = [constant(INT64, 0), *(part.rank for part in parts)]
        starts = list(accumulate(ranks, builder.add))
        rank = starts.pop()
        if isinstance(rank, Constant):
            return Shape(rank, tuple(size for part in parts for size in part.sizes))
        message = f"{self.place.quoted} has {{}} dimensions, and the limit is {MAX_RANK}"
        self.arithmetic.require(builder.lt(rank, MAX_RANK + 1), self.place.span, message, rank)
        sizes: list[Value] = [constant(INT64, 1)] * MAX_RANK
        for part, start in zip(parts, starts, strict=True):
            for index in range(MAX_RANK):
                own = builder.sub(index, start)
                sizes[index] = builder.select(builder.lt(own, 0), sizes[index], self._size_at(part, own))
        return Shape(rank, tuple(sizes))

    def _size_at(self, shape: Shape, index: Value) -> Value:
        """The size at an index that is not negative, which is 1 past the rank."""
        found: Value = constant(INT64, 1)
        for position, size in enumerate(shape.sizes):
            found = self.builder.select(self.builder.eq(index, position), size, found)
        return found

    def _sliced(self, shape: Shape, start: ast.expr | None, stop: ast.expr | None) -> Shape:
        builder, one = self.builder, constant(INT64, 1)

        def bound(node: ast.expr) -> Value:
            index = self.integer(node)
            index = builder.select(builder.lt(index, 0), builder.add(index, shape.rank), index)
            return builder.arithmetic(ops.CLAMP, index, 0, shape.rank)

        first, end = bound(start) if start else constant(INT64, 0), bound(stop) if stop else shape.rank
        rank = builder.arithmetic(ops.MAX, builder.sub(end, first), 0)
        indices = range(int(rank.number) if isinstance(rank, Constant) else MAX_RANK)
        sizes = (
            builder.select(builder.lt(at, rank), self._size_at(shape, builder.add(first, at)), one) for at in indices
        )
        return Shape(rank, tuple(sizes))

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
        if isinstance(node, ast.BinOp):
            return self._is_shape(node.left)
        is_slice = isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice)
        return is_slice or isinstance(node, ast.Tuple | ast.List)

    def _attribute(self, node: ast.Attribute) -> Value | Shape:
        owner, name = self._evaluate(node.value), node.attr
        members: list[str] = []
        if isinstance(owner, Value):
            if isinstance(owner.type, Tensor):
                if name not in ("shape", "ndim"):
                    raise self._error(node, "is not known", _TENSOR_HELP)
                shape = shape_of(self.builder, owner)
                return shape if name == "shape" else shape.rank
            if has_role(owner.type, Role.TENSOR_OR_NUMBER):
                raise self._error(
                    node.value, "is a scalar of a plain function, so one position sees no dimensions of it"
                )
            if isinstance(owner.type, Struct):
                members = [field.name for field in owner.type.fields]
            elif isinstance(owner.type, Vector):
                members = list("xyzw"[: owner.type.length])
            if name in members:
                return self._unwrapped(node, self.builder.extract(owner, members.index(name)))
        raise self._error(node.value, f"has no field `{name}`", suggest(name, members))

    def _subscript(self, node: ast.Subscript) -> Value:
        builder = self.builder
        owner, index = self._evaluate(node.value), self.integer(node.slice)
        if isinstance(owner, Shape):
            length, problem = owner.rank, "the tensor's rank is {}" if owner.tensor else "the length is {}"
            known = self.arithmetic.evaluator.evaluate(index)
            if known is not None and not -MAX_RANK <= known < MAX_RANK:
                raise self._error(node, f"is out of range: a tensor has at most {MAX_RANK} dimensions")
        elif isinstance(owner, Value) and isinstance(owner.type, types.Sequence):
            length, problem = constant(INT64, owner.type.length), "the length is {}"
        else:
            raise self._error(node.value, "cannot be subscripted", _TENSOR_HELP)
        index = self._position(node, index, length, problem)
        if isinstance(owner, Value):
            return self._unwrapped(node, builder.extract(owner, index))
        return builder.value(ops.TENSOR_SIZE, owner.tensor, index) if owner.tensor else self._size_at(owner, index)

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
        return reduce(self.builder.mul, shape_of(self.builder, self._tensor(node)).sizes)

    def _next_power_of_2(self, node: ast.expr, number: Value) -> Value:
        """The least that is at least the number."""
        builder, place = self.builder, self._place(node)
        self.arithmetic.require(builder.lt(number, (1 << 62) + 1), place.span, f"{place.quoted} does not fit 64 bits")
        below = builder.cast(builder.sub(builder.arithmetic(ops.MAX, number, 1), 1), UINT64)
        return builder.value(ops.SHL, constant(INT64, 1), builder.value(ops.BIT_LENGTH, below))

    def _call(self, node: ast.Call) -> Value:
        builder, arithmetic = self.builder, self.arithmetic
        match node.func, node.args:
            case ast.Attribute(owner, "numel"), []:
                return self._count(owner)
            case ast.Attribute(owner, "stride"), [dimension]:
                tensor = self._tensor(owner)
                index = self._position(
                    node, self.integer(dimension), shape_of(builder, tensor).rank, "the tensor's rank is {}"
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
            case ast.Name("next_power_of_2"), [operand]:
                return self._next_power_of_2(node, self.integer(operand))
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
