"""Which values of a prepared function carry a derivative, and where one would be lost."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from kbuild.compiler.analysis.paths import Path, path_of, tensor_of
from kbuild.compiler.analysis.pointers import base_of, origin_of
from kbuild.compiler.autodiff import partials
from kbuild.compiler.autodiff.prepare import differentiable
from kbuild.compiler.ir import calculus, ops
from kbuild.compiler.ir.builder import loop_exits
from kbuild.compiler.ir.nodes import Function, Op, Value, constant
from kbuild.compiler.ir.types import INT, Derivative, Pointer, Tensor, contained_types, has_floats
from kbuild.diagnostics import Diagnostic

_DETACH = "or drop the derivative on purpose with `detach(...)`"
_CARRIERS = (ops.MAKE, ops.EXTRACT, ops.SELECT, ops.CAST)


class Spill(NamedTuple):
    """A derivative that is put into a plain tensor. The path starts with the position of an input."""

    diagnostic: Diagnostic
    tensor: Path


class Conduct(NamedTuple):
    """What a function and its callees do with derivatives, other than pass them from inputs to outputs."""

    reads: bool = False  # from a DiffTensorView
    writes: bool = False  # to one
    custom: bool = False  # a hand-written derivative may do anything
    stores_floats: bool = False  # to memory that is not its own
    leaks: tuple[Diagnostic | None, ...] = ()  # for each output: how a lost derivative may be in it
    spills: tuple[Spill, ...] = ()

    @property
    def has_effects(self) -> bool:
        return self.reads or self.writes or self.custom


def carries(value: Value) -> bool:
    return has_floats(value.type.pointee if isinstance(value.type, Pointer) else value.type)


class Activity:
    """A variable in memory is represented by its address.

    Dropping a derivative is an error only if it matters: if the value goes on to a differentiable output.
    """

    def __init__(
        self,
        original: Function,
        prepared: Function,
        callee_of: Callable[[Op], Function],
        conduct_of: Callable[[Function], Conduct],
    ) -> None:
        self.callee_of = callee_of
        self.conduct_of = conduct_of
        self.errors: list[Diagnostic] = []
        self.spills: list[Spill] = []
        self._positions = {parameter: index for index, parameter in enumerate(prepared.parameters)}
        self._flows: defaultdict[Value, list[Value]] = defaultdict(list)  # with its derivative
        self._passes: defaultdict[Value, list[Value]] = defaultdict(list)  # without it
        self._lost: dict[Value, Diagnostic] = {}
        self._outputs: dict[Op, dict[Value, Value]] = defaultdict(dict)  # of calls with several
        self._sources = [
            value for value, port in zip(prepared.parameters, calculus.inputs(original), strict=True) if port.active
        ]
        body = list(prepared.body.walk())
        for op in body:
            if (
                op.kind is ops.EXTRACT
                and (call := op.operands[0].op)
                and call.kind is ops.CALL
                and self._has_several(call)
            ):
                self._outputs[call][op.operands[1]] = op.result
        for op in body:
            self._connect(op)
        self.varied = set(_spread(dict.fromkeys(self._sources), self._flows))
        for op in body:
            self._find_losses(op)
        self._lost = _spread(self._lost, self._flows, self._passes)
        for op in body:
            self._find_harm(op)
        self.leaks = self._leaks(original, prepared.body.ops[-1])

    def _has_several(self, call: Op) -> bool:
        return len(calculus.outputs(self.callee_of(call))) > 1 and differentiable(self.callee_of(call))

    def _flow(self, sources: Iterable[Value], targets: Iterable[Value]) -> None:
        for source, target in zip(sources, targets, strict=True):
            if carries(target):
                self._flows[source].append(target)

    def _connect(self, op: Op) -> None:
        kind = op.kind
        if kind.partials:
            for operand, _ in partials.dependencies(op):
                self._flow([operand], op.results)
        elif kind in _CARRIERS:
            self._flow(op.operands, op.results * len(op.operands))
        elif kind is ops.LOAD:
            self._flow([base_of(op.operands[0])], op.results)
        elif kind is ops.STORE and origin_of(op.operands[0]) is ops.VARIABLE:
            self._flow(op.operands[1:], [base_of(op.operands[0])])
        elif kind is ops.DIFF_LOAD:
            self._sources.append(op.result)
        elif kind is ops.IF:
            for arm in op.regions:
                if arm.ops[-1].kind is ops.YIELD:
                    self._flow(arm.ops[-1].operands, op.results)
        elif kind is ops.FOR or kind is ops.LOOP:
            carried = op.regions[0].arguments[kind is ops.FOR :]
            self._flow(op.operands[len(op.operands) - len(carried) :], carried)
            if kind is ops.FOR:
                self._flow(carried, op.results)
            for end in loop_exits(op.regions[0]):
                self._flow(end.operands, carried if end.kind is ops.CONTINUE else op.results)
        elif kind is ops.CALL and differentiable(callee := self.callee_of(op)):
            results = list(op.results) if calculus.active(calculus.outputs(callee)) else []
            self._sources += results if self.conduct_of(callee).has_effects else []
            for operand, port in zip(op.operands, calculus.inputs(callee), strict=True):
                self._flows[operand] += results if port.active else []
                self._passes[operand] += filter(carries, op.results) if port.derivative is Derivative.LOST else []
        elif self._drops(op):
            for operand in op.operands:
                self._passes[base_of(operand)] += self._affected(op)

    def _drops(self, op: Op) -> bool:
        """Whether its results depend on its operands, with no derivative and no leave from the user."""
        if op.kind is ops.CALL:
            described = self.callee_of(op).calculus
            return not (described and described.differentiable)
        return op.kind in (ops.UNTRACKED, ops.TEXT, ops.WAVE_READ, ops.WAVE_REDUCE, ops.WAVE_PREFIX)

    def _affected(self, op: Op) -> list[Value]:
        variables = [
            base_of(each) for each in op.operands if isinstance(each.type, Pointer) and origin_of(each) is ops.VARIABLE
        ]
        return list(filter(carries, [*op.results, *variables]))

    def _any_varied(self, values: Sequence[Value]) -> bool:
        return any(base_of(value) in self.varied for value in values)

    def _find_losses(self, op: Op) -> None:
        if self._drops(op):
            reads = op.kind is ops.CALL and self.conduct_of(self.callee_of(op)).reads
            if reads or self._any_varied(op.operands):
                self._lost |= dict.fromkeys(self._affected(op), self._loss(op))
        elif op.kind is ops.CALL and differentiable(callee := self.callee_of(op)):
            for index, leak in enumerate(self.conduct_of(callee).leaks):
                result = self._outputs[op].get(constant(INT, index)) if self._has_several(op) else op.result
                if leak and result:
                    self._lost[result] = leak

    def _loss(self, op: Op) -> Diagnostic:
        if op.kind is ops.CALL:
            name = self.callee_of(op).name
            help = f"mark `{name}` `[Differentiable]`, or call it with `no_diff` to drop the derivative on purpose"
            return Diagnostic(
                f"a derivative is lost in this call, because `{name}` is not differentiable", op.span, help
            )
        if op.kind is ops.UNTRACKED:
            help = f"make `{op.attribute}` conform to `IDifferentiable`, mark the field `no_diff`, {_DETACH}"
            return Diagnostic(
                f"a derivative is lost here, in a field of `{op.attribute}` that holds none", op.span, help
            )
        what = "`__intrinsic_asm`" if op.kind is ops.TEXT else "a wave operation"
        return Diagnostic(
            f"a derivative is lost here, in {what}", op.span, f"write a `[BackwardDerivative]`, {_DETACH}"
        )

    def _find_harm(self, op: Op) -> None:
        kind = op.kind
        if kind is ops.DIFF_STORE:
            self._report(op.operands)
        elif kind in (ops.STORE, ops.ATOMIC, ops.COMPARE_EXCHANGE) and origin_of(op.operands[0]) is not ops.VARIABLE:
            if op.operands[-1] in self.varied:
                self._stored_outside(op)
        elif kind is ops.CALL:
            callee = self.callee_of(op)
            conduct = self.conduct_of(callee)
            if differentiable(callee):
                for diagnostic, (position, *rest) in conduct.spills:
                    self._spill(diagnostic, op.operands[position] if isinstance(position, int) else None, *rest)
                if conduct.writes:
                    ports = zip(op.operands, calculus.inputs(callee), strict=True)
                    self._report([operand for operand, port in ports if port.derivative is not Derivative.DROPPED])
            elif self._drops(op) and (conduct.reads or self._any_varied(op.operands)):
                if conduct.writes:
                    self.errors.append(self._loss(op))
                elif conduct.stores_floats:
                    for operand in op.operands:
                        if any(isinstance(part, Tensor) for part in contained_types(operand.type)):
                            self._spill(self._loss(op), operand)
        if kind not in (ops.LOAD, ops.MEMBER, ops.OFFSET, ops.CALL, ops.TEXT, ops.VARIABLE):
            kept = op.operands[1:] if kind is ops.STORE else op.operands
            if any(isinstance(each.type, Pointer) and origin_of(each) is ops.VARIABLE for each in kept):
                help = "use the variable itself, or pass it as `inout`"
                self.errors.append(
                    Diagnostic("a differentiable function cannot keep a pointer to its variable", op.span, help)
                )

    def _stored_outside(self, op: Op) -> None:
        origin = origin_of(op.operands[0])
        if origin is ops.SHARED or origin is ops.STATIC:
            where = "`groupshared` memory" if origin is ops.SHARED else "a `static` variable"
            help = f"write a `[BackwardDerivative]` for the function that does this, {_DETACH}"
            self.errors.append(Diagnostic(f"a derivative is lost here, in {where}", op.span, help))
        else:
            help = f"use a `DiffTensorView`, {_DETACH}"
            lost = Diagnostic("a derivative is lost here, in a plain `TensorView`", op.span, help)
            self._spill(lost, tensor_of(op.operands[0]))

    def _spill(self, diagnostic: Diagnostic, holder: Value | None, *within: Value | int | None) -> None:
        root, *path = path_of(holder) if holder else (None,)
        self.spills.append(
            Spill(diagnostic, (self._positions.get(root) if isinstance(root, Value) else None, *path, *within))
        )

    def _report(self, values: Iterable[Value]) -> None:
        self.errors += [self._lost[value] for value in values if value in self._lost]

    def _leaks(self, original: Function, end: Op) -> tuple[Diagnostic | None, ...]:
        ports = calculus.outputs(original)
        if end.kind is not ops.RETURN:
            return ()
        made = end.operands[0].op if len(ports) > 1 else None
        values = made.operands if made and made.kind is ops.MAKE else end.operands * len(ports)
        self._report([value for value, port in zip(values, ports, strict=True) if port.active])
        return tuple(None if port.active else self._lost.get(value) for value, port in zip(values, ports, strict=True))


_Mark = TypeVar("_Mark")


def _spread(marked: dict[Value, _Mark], *graphs: dict[Value, list[Value]]) -> dict[Value, _Mark]:
    pending = list(marked)
    for value in pending:
        for graph in graphs:
            for reached in graph.get(value, ()):
                if reached not in marked:
                    marked[reached] = marked[value]
                    pending.append(reached)
    return marked
