"""An entry point's checks and output shapes as a Python function, for meta and fake tensors.

It is written from the syntax trees that `Expression` has checked and typed, so none of the manifest's text is code.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping

from kbuild.compiler.binding.expressions import AXES, Expression, Shape, unstarred
from kbuild.compiler.binding.schemas import tensor_type_in
from kbuild.compiler.interface import Routine
from kbuild.compiler.ir import types
from kbuild.compiler.ir.nodes import Constant, Value
from kbuild.compiler.ir.types import BOOL, DOUBLE, Scalar, Struct, Tensor, Type, Vector, has_floats
from kbuild.compiler.options import EntryPoint, Located

_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.And: "and",
    ast.Or: "or",
    ast.USub: "-",
    ast.UAdd: "+",
}
_FUNCTIONS = {
    "min": "smallest",
    "max": "largest",
    "int": "truncate",
    "float": "to_float",
}  # where the glue's name differs


class ShapeFunction:
    """Writes one entry point's shape function.

    Only what an output or a `require` depends on is computed, since each test of a symbolic size is a guard.
    """

    def __init__(
        self,
        entry_point: EntryPoint,
        kernel: Routine,
        expressions: Mapping[Located, Expression],
        default_block: tuple[int, ...],
        given: list[str],
    ) -> None:
        self.entry_point = entry_point
        self.expressions = expressions
        self.default_block = default_block
        self.types = {parameter.name: parameter.type for parameter in kernel.parameters}
        self.outputs = {output.parameter.text: output.shape for output in entry_point.outputs}
        self.bound = {parameter.text: located for parameter, located in entry_point.bind}
        self.given = given
        self.locals = {name: f"v{index}" for index, name in enumerate(given)}
        self.body: list[str] = []
        self.needed: set[str] = set()  # the names whose values it cannot do without
        self._tested: list[str] | None = None  # the names in the `require` at hand
        for condition in entry_point.require:
            self.require(condition)
        # A Python backward may ask for any bound parameter.
        wanted = [*self.outputs, *(self.bound if entry_point.python_backward else ())]
        self.results = [self.local(name) for name in wanted]

    def lines(self, name: str) -> list[str]:
        parameters = ", ".join(["device", *(self.locals[each] for each in self.given)])
        body = [*self.body, f"return {_list(self.results)}"]
        return [f"def {name}({parameters}):", *(f"    {line}" for line in body)]

    def require(self, condition: Located) -> None:
        expression = self.expressions[condition]
        speller = _Speller(self, expression)
        tested = self._tested = []
        holds = speller.truth(expression.root)
        start = f"{self.entry_point.name.text}: `{expression.place.text}` is required, but "
        shown = [f"{f'{text} = '!a} + str({speller.shown(node)})" for text, node in expression.references.items()]
        values = f"', '.join({_list(shown)})" if shown else "'it is false'"
        self._tested = None
        numbers = [
            self.locals[name] for name in dict.fromkeys(tested) if name in self.given and has_floats(self.types[name])
        ]
        unless = f"if not shapes.is_deferred({_list(numbers)}): " if numbers else ""
        self.body.append(f"{unless}shapes.require({holds}, lambda: {start!a} + {values})")

    def local(self, name: str) -> str:
        """The local variable that holds `name`, which is a parameter's name or `block.x` and the like."""
        tested = self._tested
        if tested is None:
            self.needed.add(name)
        else:
            tested.append(name)
        if name not in self.locals:
            self._tested = None
            value = self.compute(name)
            self._tested = tested
            self.locals[name] = f"v{len(self.locals)}"
            self.body.append(f"{self.locals[name]} = {value}")
        return self.locals[name]

    def compute(self, name: str) -> str:
        if name in self.outputs:
            shape, tensor = self.outputs[name], tensor_type_in(self.types[name])
            scalar = tensor and types.scalar_of(tensor.element)
            assert scalar
            sizes = self.number(shape) if isinstance(shape, Located) else _list(map(self.sizes, shape))
            return f"shapes.output({sizes}, {scalar.dtype!a}, device)"
        if name in self.bound:
            return self.number(self.bound[name])
        entry_point, (extent, _, letter) = self.entry_point, name.partition(".")
        axis = AXES.index(letter)
        listed = entry_point.block if extent == "block" else entry_point.grid or entry_point.threads
        if not listed:
            return str(self.default_block[axis])
        size = self.number(listed[axis]) if axis < len(listed) else "1"
        return f"shapes.ceildiv({size}, {self.local(f'block.{letter}')})" if listed is entry_point.threads else size

    def sizes(self, located: Located) -> str:
        starred = unstarred(located)
        return f"*{self.number(starred)}" if starred else self.number(located)

    def number(self, located: Located) -> str:
        expression = self.expressions[located]
        return _Speller(self, expression).number(expression.root)


class _Speller:
    def __init__(self, function: ShapeFunction, expression: Expression) -> None:
        self.function = function
        self.expression = expression

    def type(self, node: ast.expr) -> Type | None:
        value = self.expression.evaluated[node]
        return value.type if isinstance(value, Value) else None

    def number(self, node: ast.expr) -> str:
        return f"(1 if {self.value(node)} else 0)" if self.type(node) is BOOL else self.value(node)

    def truth(self, node: ast.expr) -> str:
        is_test = self.type(node) is BOOL and not self.expression.is_reference(node)
        return self.value(node) if is_test else f"({self.value(node)} != 0)"

    def shown(self, node: ast.expr) -> str:
        return self.value(node) if self.type(node) else f"tuple({self.value(node)})"

    def value(self, node: ast.expr) -> str:
        known, type = self.expression.evaluated[node], self.type(node)
        if node in self.expression.optionals:  # the kernel sees zeros for None
            return f"shapes.or_zeros({self.spell(node)}, {isinstance(type, Tensor)})"
        if isinstance(known, Constant):
            return f"float('{known.number}')" if known.type.is_float else f"({known.number})"
        if isinstance(type, Scalar) and type.is_float and type is not DOUBLE:
            return f"shapes.rounded({self.spell(node)}, {type.dtype!a})"
        return self.spell(node)

    def spell(self, node: ast.expr) -> str:
        number = self.number
        match node:
            case ast.Name(name):
                return self.function.local(name)
            case ast.Attribute(ast.Name(name), axis) if node in self.expression.named:
                return self.function.local(f"{name}.{axis}")
            case ast.Attribute(owner, name):
                return self.value(owner) + _member(self.type(owner), name)
            case ast.Subscript(owner, ast.Slice(start, stop)):
                return f"{self.value(owner)}[{number(start) if start else ''}:{number(stop) if stop else ''}]"
            case ast.Subscript(owner, index):
                return f"{self.value(owner)}[{number(index)}]"
            case ast.Tuple(members) | ast.List(members):
                return _list(
                    f"*{self.value(each.value)}" if isinstance(each, ast.Starred) else number(each) for each in members
                )
            case ast.BinOp(left, _, right) if self.type(node) is None:
                return f"[*{self.value(left)}, *{self.value(right)}]"
            case ast.BinOp(left, operator, right):
                return f"({number(left)} {_OPERATORS[type(operator)]} {number(right)})"
            case ast.UnaryOp(ast.Not(), operand):
                return f"shapes.negation({self.truth(operand)})"
            case ast.UnaryOp(sign, operand):
                return f"({_OPERATORS[type(sign)]}{number(operand)})"
            case ast.BoolOp(logic, operands):
                parts = map(self.truth if self.type(node) is BOOL else number, operands)
                return f"({f' {_OPERATORS[type(logic)]} '.join(parts)})"
            case ast.IfExp(test, if_true, if_false):
                side = self.truth if self.type(node) is BOOL else number
                return f"({side(if_true)} if {self.truth(test)} else {side(if_false)})"
            case ast.Compare(left, [ast.Is() | ast.IsNot() as test], _):
                is_optional = left in self.expression.optionals
                is_absent = f"({self.spell(left)} is None)" if is_optional else f"shapes.is_empty({self.spell(left)})"
                return is_absent if isinstance(test, ast.Is) else f"shapes.negation({is_absent})"
            case ast.Compare(left, operators, rights):
                return self.chain(operators, [left, *rights])
            case ast.Call(ast.Attribute(owner, "stride"), [dimension]):
                return f"{self.value(owner)}.stride({number(dimension)})"
            case ast.Call(ast.Attribute(owner)):
                return f"{self.value(owner)}.numel()"
            case ast.Call(ast.Name(name), arguments):
                return f"shapes.{_FUNCTIONS.get(name, name)}({', '.join(map(number, arguments))})"
        raise AssertionError(f"{node} passed the checks")

    def chain(self, operators: list[ast.cmpop], operands: list[ast.expr]) -> str:
        """The text of a chained comparison. A middle operand is spelled once, since it may hold a chain of its own."""
        of_shapes = isinstance(self.expression.evaluated[operands[0]], Shape)
        left, *rights = map(self.value if of_shapes else self.number, operands)
        links = []
        for operator, node, right in zip(operators, operands[1:], rights, strict=True):
            kept = f"at{node.col_offset}"
            right = right if node is operands[-1] else f"({kept} := {right})"
            compared = f"{left} {_OPERATORS[type(operator)]} {right}"
            links.append(_same_shape(left, operator, right) if of_shapes else compared)
            left = kept
        return f"({' and '.join(links)})"


def _same_shape(left: str, operator: ast.cmpop, right: str) -> str:
    same = f"shapes.same_shape({left}, {right})"
    return same if isinstance(operator, ast.Eq) else f"shapes.negation({same})"


def _member(owner: Type | None, name: str) -> str:
    if isinstance(owner, Struct):
        return f"[{[field.name for field in owner.fields].index(name)}]"
    return f"[{'xyzw'.index(name)}]" if isinstance(owner, Vector) else {"shape": ".shape", "ndim": ".ndim"}[name]


def _list(members: Iterable[str]) -> str:
    return f"[{', '.join(members)}]"
