"""Copying IR through the builder: how passes change it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Function, Module, Op, Region, Value


class Rewriter:
    """Copies one function. A pass overrides `rewrite` for the ops that it changes.

    `callees` maps the functions that this one calls or dispatches to their own new versions.
    """

    def __init__(self, function: Function, callees: dict[Function, Function]) -> None:
        self.original = function
        self.callees = callees
        self.values: dict[Value, Value] = {}
        self.builder = Builder(replace(function, body=self.region_like(function.body)))

    def run(self) -> Function:
        self.rewrite_all(self.original.body.ops)
        return self.builder.function

    def get(self, old: Value) -> Value:
        return self.values.get(old, old)  # constants stand for themselves

    def operands(self, op: Op) -> list[Value]:
        return list(map(self.values.get, op.operands, op.operands))

    def recompute(self, old: Value, known: dict[Value, Value]) -> Value:
        """Computes a value afresh, through all the pure ops behind it. `known` has what stands for some inputs."""
        if old not in known and old.op and old.op.kind.is_pure:
            operands = [self.recompute(operand, known) for operand in old.op.operands]
            known[old] = self.builder.value(old.op.kind, *operands, attribute=old.op.attribute)
        return known.get(old) or self.get(old)

    def region_like(self, old: Region) -> Region:
        """An empty region whose arguments stand for `old`'s."""
        new = Region(*(Value(argument.type, argument.name) for argument in old.arguments))
        self.values.update(zip(old.arguments, new.arguments, strict=True))
        return new

    def rewrite_all(self, old_ops: Iterable[Op]) -> None:
        builder = self.builder
        for op in old_ops:
            builder.span = op.span
            results = self.rewrite(op)
            added = builder.region.ops
            if added and added[-1].kind.terminates:
                return
            if len(results) == 1:  # nearly always, and `zip` is slow to start
                (old,), (new,) = op.results, results
                self.values[old] = builder.named(new, old.name) if old.name else new
            elif results or op.results:
                for old, new in zip(op.results, results, strict=True):
                    self.values[old] = builder.named(new, old.name)

    def enter_region(self, old: Region) -> None:
        """Add what comes first in the copy of a region."""

    def rewrite_region(self, old: Region) -> Region:
        span = self.builder.span
        with self.builder.inside(self.region_like(old)) as new:
            self.enter_region(old)
            self.rewrite_all(old.ops)
        self.builder.span = span
        return new

    def rewrite_in_place_of(self, call: Op, callee: Function) -> tuple[Value, ...]:
        """Inline a function that returns only at its end."""
        self.values.update(zip(callee.parameters, self.operands(call), strict=True))
        *body, end = callee.body.ops
        self.rewrite_all(body)
        return tuple(self.operands(end)) if end.kind is ops.RETURN else self.builder.op(ops.UNREACHABLE)

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        """Add what stands for `op`, and return what stands for its results."""
        operands = self.operands(op)
        if not op.regions:
            attribute = self.callees.get(op.attribute, op.attribute) if type(op.attribute) is Function else op.attribute
            return self.builder.add_op(op.kind, tuple(operands), attribute, ())
        regions = tuple([self.rewrite_region(region) for region in op.regions])
        if op.kind is ops.IF:
            return self.builder.if_(operands[0], *regions)
        if op.kind is ops.LOOP:
            return self.builder.loop(regions[0], *operands, hints=op.attribute)
        return self.builder.add_op(op.kind, tuple(operands), op.attribute, regions)


def rewrite_module(module: Module, rewriter: Callable[[Function, dict[Function, Function]], Rewriter]) -> Module:
    """A new module with every function rewritten; the old one is left as it was."""
    done: dict[Function, Function] = {}
    for function in module.functions:
        done[function] = rewriter(function, done).run()
    return replace(module, functions=list(done.values()))


def callees(function: Function) -> list[Function]:
    """What it calls or dispatches, each once."""
    return list(dict.fromkeys(op.attribute for op in function.body.walk() if isinstance(op.attribute, Function)))


def reachable(roots: Iterable[Function]) -> list[Function]:
    """`roots` and all that they call or dispatch, callees first."""
    ordered: dict[Function, None] = {}
    entered: set[Function] = set()
    pending = list(roots)[::-1]
    while pending:
        if pending[-1] in entered:
            ordered[pending.pop()] = None
        else:
            entered.add(pending[-1])
            pending += reversed([callee for callee in callees(pending[-1]) if callee not in entered])
    return list(ordered)
