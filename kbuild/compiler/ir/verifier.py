"""Checks that IR is well formed. A failure is kbuild's fault, never the user's."""

from __future__ import annotations

import os
from typing import NamedTuple

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, Module, Op, Region, Value, is_constant
from kbuild.compiler.ir.printer import print_function
from kbuild.compiler.ir.rules import expect
from kbuild.compiler.ir.types import VOID, Type


class InvalidIR(Exception):
    pass


class _Exits(NamedTuple):
    """The types that each terminator must pass; None where it may not stand."""

    returns: list[Type]
    yields: list[Type] | None = None
    continues: list[Type] | None = None
    breaks: list[Type] | None = None


def verify(module: Module) -> None:
    earlier: set[Function] = set()
    for function in module.functions:
        try:
            exits = _Exits([] if function.result is VOID else [function.result])
            if function.body.ops or not function.derived_from:  # A derivative is empty until `differentiate` runs.
                _Verifier(earlier).region(function.body, exits)
        except AssertionError as problem:
            raise InvalidIR(f"{problem}\n{print_function(function)}") from problem
        earlier.add(function)


def is_verifying() -> bool:
    """Whether the IR is to be checked after each pass, as it is in kbuild's tests."""
    return bool(os.environ.get("KBUILD_VERIFY_IR"))


def _types(values: tuple[Value, ...]) -> list[Type]:
    return [value.type for value in values]


class _Verifier:
    def __init__(self, callable: set[Function]) -> None:
        self.callable = callable
        self.visible: set[Value] = set()
        self.defined: set[Value] = set()

    def define(self, values: tuple[Value, ...]) -> None:
        assert self.defined.isdisjoint(values), f"{values} is defined twice"
        self.defined.update(values)
        self.visible.update(values)

    def region(self, region: Region, exits: _Exits) -> None:
        assert region.terminator, "a region has no terminator"
        self.define(region.arguments)
        for op in region.ops:
            assert op is region.terminator or not op.kind.terminates, f"ops follow `{op.kind}`"
            self.op(op, exits)
        self.visible.difference_update(region.arguments, *(op.results for op in region.ops))

    def op(self, op: Op, exits: _Exits) -> None:
        for operand in op.operands:
            assert operand in self.visible or is_constant(operand), f"`{op.kind}` uses {operand}, which is out of scope"
        results = _types(op.results)
        assert op.kind.rule(op.operands, op.attribute) == results, f"`{op.kind}` has the wrong result types"
        if isinstance(op.attribute, Function):
            assert op.attribute in self.callable, f"{op.attribute} is not an earlier function of the module"
        passed = {
            ops.RETURN: exits.returns,
            ops.YIELD: exits.yields,
            ops.CONTINUE: exits.continues,
            ops.BREAK: exits.breaks,
        }
        if op.kind in passed:
            wanted = passed[op.kind]
            assert wanted is not None, f"`{op.kind}` has nowhere to go"
            expect(op.operands, wanted)
        for region in op.regions:
            if op.kind is ops.FOR:
                expect(region.arguments, [op.operands[0].type, *results])
                self.region(region, _Exits(exits.returns, None, results, results))
            elif op.kind is ops.LOOP:
                expect(region.arguments, _types(op.operands))
                self.region(region, _Exits(exits.returns, None, _types(op.operands), results))
            else:
                self.region(region, exits._replace(yields=results))
        self.define(op.results)
