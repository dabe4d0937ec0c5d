"""The op table's type rules."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from kbuild.compiler.ir import types
from kbuild.compiler.ir.nodes import Constant, Function, FunctionKind, SharedVariable, TypeRule, Value, pointee
from kbuild.compiler.ir.types import BOOL, INT64, SCALARS, UINT, UINT64, VOID, Pointer, Scalar, Struct, Tensor, Type

Operands = tuple[Value, ...]
Domain = frozenset[Scalar]

ALL = frozenset(SCALARS)
BOOLS = frozenset([BOOL])
FLOATS = frozenset(scalar for scalar in SCALARS if scalar.is_float)
INTEGERS = frozenset(scalar for scalar in SCALARS if scalar.is_integer)
WORDS = frozenset([UINT, UINT64])
NUMBERS = FLOATS | INTEGERS
BITS = BOOLS | INTEGERS


def expect(operands: Iterable[Value], wanted: Iterable[Type]) -> None:
    found, wanted = [operand.type for operand in operands], list(wanted)
    assert found == wanted, f"expected operands of {wanted}, found {found}"


def _results(type: Type) -> list[Type]:
    return [] if type is VOID else [type]


def _tensor(operand: Value) -> Tensor:
    assert isinstance(operand.type, Tensor), f"{operand} is not a tensor"
    return operand.type


def _member_type(aggregate: Type, index: Value) -> Type:
    assert index.type in INTEGERS, f"{index} is not an index"
    if isinstance(aggregate, Struct):
        assert isinstance(index, Constant), "a field's index must be constant"
        return aggregate.fields[int(index.number)].type
    return types.member_type(aggregate, 0)


@dataclass(frozen=True)
class Uniform:
    """`arity` operands of one type in `domain`, giving `result` or else that type."""

    domain: Domain
    arity: int
    result: Scalar | None = None

    def __call__(self, operands: Operands, attribute: Any) -> list[Type]:
        type = operands[0].type
        assert type in self.domain, f"not defined for {type}"
        assert len(operands) == self.arity, f"expected {self.arity} operands, found {operands}"
        for operand in operands:
            assert operand.type is type, f"expected operands of {type}, found {operands}"
        return [self.result or type]


def fixed(wanted: list[Type], result: Type = VOID) -> TypeRule:
    def rule(operands: Operands, attribute: Any) -> list[Type]:
        expect(operands, wanted)
        return _results(result)

    return rule


def shift(operands: Operands, attribute: None) -> list[Type]:
    assert operands[0].type in INTEGERS
    expect(operands[1:], [UINT])
    return [operands[0].type]


def select(operands: Operands, attribute: None) -> list[Type]:
    condition, if_true, if_false = operands
    assert condition.type is BOOL and if_true.type is if_false.type, f"cannot select with {operands}"
    return [if_true.type]


def cast(operands: Operands, target: Type) -> list[Type]:
    assert operands[0].type in ALL and target in ALL, f"cannot cast {operands} to {target}"
    return [target]


def bitcast(operands: Operands, target: Type) -> list[Type]:
    source = operands[0].type
    assert isinstance(source, Scalar | Pointer) and isinstance(target, Scalar | Pointer)
    assert types.layout(source).size == types.layout(target).size, f"{source} and {target} differ in size"
    return [target]


def make(operands: Operands, type: Type) -> list[Type]:
    expect(operands, types.member_types(type))
    return [type]


def extract(operands: Operands, attribute: None) -> list[Type]:
    aggregate, index = operands
    return [_member_type(aggregate.type, index)]


def variable(operands: Operands, type: Type) -> list[Type]:
    return [types.pointer(type)]


def shared(operands: Operands, variable: SharedVariable) -> list[Type]:
    return [types.pointer(variable.type)]


def member(operands: Operands, attribute: None) -> list[Type]:
    address, index = operands
    return [types.pointer(_member_type(pointee(address), index))]


def offset(operands: Operands, attribute: None) -> list[Type]:
    expect(operands, [types.pointer(pointee(operands[0])), INT64])
    return [operands[0].type]


def load(operands: Operands, attribute: None) -> list[Type]:
    (address,) = operands
    return [pointee(address)]


def store(operands: Operands, attribute: None) -> list[Type]:
    expect(operands[1:], [pointee(operands[0])])
    return []


def atomic(operands: Operands, attribute: Any) -> list[Type]:
    type = pointee(operands[0])
    assert type in ALL and all(operand.type is type for operand in operands[1:])
    return [type]


def tensor_element(operands: Operands, attribute: None) -> list[Type]:
    assert len(operands) <= 1 + types.MAX_RANK and all(index.type in (UINT, INT64) for index in operands[1:])
    return [types.pointer(_tensor(operands[0]).element)]


def identity(operands: Operands, attribute: None) -> list[Type]:
    return [operands[0].type]


def diff_load(operands: Operands, once: bool) -> list[Type]:
    primal = Value(types.member_type(operands[0].type, 0))
    tensor_element((primal, *operands[1 : 1 + types.MAX_RANK]), None)
    element = _tensor(primal).element
    return [types.scalar_of(element) or element]


def diff_element(operands: Operands, attribute: None) -> list[Type]:
    return tensor_element((Value(types.member_type(operands[0].type, 0)), *operands[1:]), None)


def mapping(operands: Operands, function: Function) -> list[Type]:
    model, *given = operands
    assert isinstance(model.type, types.Tile) and model.type.element is function.result
    assert all(each.type.length == model.type.length for each in given if isinstance(each.type, types.Tile))
    assert [types.scalar_of(each.type) for each in given] == [each.type for each in function.parameters]
    return [model.type]


def on_tiles(operands: Operands, attribute: Any) -> list[Type]:
    assert all(isinstance(each.type, types.Tile | Scalar | Pointer) for each in operands)
    return _results(attribute.result)


def diff_store(operands: Operands, once: bool) -> list[Type]:
    expect(operands[1:2], diff_load((operands[0], *operands[2:]), once))
    return []


def either(operands: Operands, attribute: None) -> list[Type]:
    expect(operands, [operands[0].type] * 2)
    return [operands[0].type]


def diff_add(operands: Operands, attribute: None) -> list[Type]:
    return [*diff_store(operands, False), operands[1].type]


def tensor_query(dimensions: int, result: Type) -> TypeRule:
    def rule(operands: Operands, attribute: None) -> list[Type]:
        _tensor(operands[0])
        assert len(operands) == 1 + dimensions and all(index.type in INTEGERS for index in operands[1:])
        return [result]

    return rule


def wave(lanes: int, result: Type | None = None) -> TypeRule:
    def rule(operands: Operands, attribute: Any) -> list[Type]:
        assert operands[1].type in ALL
        expect(operands, [UINT, operands[1].type, *[UINT] * lanes])
        return [result or operands[1].type]

    return rule


def branch(operands: Operands, results: tuple[Type, ...]) -> list[Type]:
    expect(operands, [BOOL])
    return list(results)


def counted_loop(operands: Operands, loop: Any) -> list[Type]:
    Uniform(INTEGERS, 3)(operands[:3], None)
    return [initial.type for initial in operands[3:]]


def general_loop(operands: Operands, loop: Any) -> list[Type]:
    return list(loop.results)


def terminator(operands: Operands, attribute: None) -> list[Type]:
    return []


def call(operands: Operands, callee: Function) -> list[Type]:
    assert callee.kind is not FunctionKind.KERNEL, "kernels are dispatched, not called"
    expect(operands, (parameter.type for parameter in callee.parameters))
    return _results(callee.result)


def text(operands: Operands, text: Any) -> list[Type]:
    return _results(text.result)


def scalars(operands: Operands, attribute: str) -> list[Type]:
    assert all(operand.type in ALL for operand in operands)
    return []


def fill(operands: Operands, attribute: None) -> list[Type]:
    assert len(operands) == 1 and isinstance(operands[0].type, Tensor)
    return []


def allocate(operands: Operands, allocation: Any) -> list[Type]:
    assert all(operand.type is INT64 or isinstance(operand.type, Tensor) for operand in operands)
    return [types.tensor(allocation.element)]


def dispatch(operands: Operands, kernel: Function) -> list[Type]:
    assert kernel.kind is FunctionKind.KERNEL
    expect(operands, [*[INT64] * 6, *(parameter.type for parameter in kernel.parameters)])
    return []
