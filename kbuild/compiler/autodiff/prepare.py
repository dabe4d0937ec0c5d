"""Brings a function into the form that both modes differentiate.

It takes its inputs and returns its outputs by value, as its calls do. It returns only at its end. A `for` has no
`break`, and a `loop` leaves only by a last `if (...) break`. Small callees are inlined and small loops unrolled.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from kbuild.compiler.analysis.effects import Effects
from kbuild.compiler.analysis.pointers import origin_of
from kbuild.compiler.ir import calculus, ops
from kbuild.compiler.ir.builder import Builder, loop_exits
from kbuild.compiler.ir.nodes import Effect, Function, Op, Region, Value, zero
from kbuild.compiler.ir.rewriter import Rewriter, callees
from kbuild.compiler.ir.types import Derivative
from kbuild.compiler.passes.counted_loops import FindCountedLoops
from kbuild.compiler.passes.dead_code import remove_dead_code
from kbuild.compiler.passes.exits import open_counted_loops, remove_exits, remove_returns
from kbuild.compiler.passes.promote import Promote
from kbuild.compiler.passes.unroll import SingleTurn, Unroll

# An inlined callee is not recomputed in reverse. The bound keeps the code linear in the source.
_MAX_INLINED_OPS = 300


def size(function: Function) -> int:
    return sum(1 for _ in function.body.walk())


def differentiable(function: Function) -> bool:
    """Whether derivatives pass through a call to it."""
    return function.calculus is not None and function.calculus.differentiable and not function.calculus.constant


def substituted(function: Function) -> Function:
    """One with its own derivatives keeps them."""
    described = function.calculus
    return described.substitute if described and described.substitute and not described.custom else function


def is_automatic(function: Function) -> bool:
    return differentiable(function) and function.calculus is not None and not function.calculus.custom


def _has_exit(loop: Op, kind: object) -> bool:
    return any(end.kind is kind for end in loop_exits(loop.regions[0]))


class Preparer:
    def __init__(self, effects: Effects) -> None:
        self.effects = effects
        self.wrapped: dict[Function, Function] = {}  # what each by-value wrapper calls
        self.prepared = cache(self._prepare)
        self.by_value = cache(self._by_value)
        self.shares = cache(self._shares)

    def callee(self, call: Op) -> Function:
        function: Function = call.attribute
        return self.wrapped.get(function, function)

    def tidy(self, function: Function) -> Function:
        return remove_dead_code(Promote(function, {}).run(), self.effects)

    def _prepare(self, function: Function) -> Function:
        every = (True,) * len(function.parameters)
        prepared = self.tidy(_ByValue(function, every, self).run())
        if any(op.kind is ops.LOOP for op in prepared.body.walk()):
            prepared = FindCountedLoops(prepared, {}).run()
        for op in prepared.body.walk():
            if op.kind is ops.LOOP and not _has_exit(op, ops.CONTINUE):
                op.attribute = SingleTurn(*op.attribute)
        if any(op.regions for op in prepared.body.ops):
            prepared = open_counted_loops(remove_returns(prepared), lambda loop: _has_exit(loop, ops.BREAK))
            prepared = self.tidy(remove_exits(prepared))
        if any(op.kind is ops.FOR or op.kind is ops.LOOP for op in prepared.body.walk()):
            prepared = self.tidy(Unroll(prepared, {}).run())
        return self.inline(prepared, self._body_to_inline)

    def _shares(self, function: Function) -> bool:
        """Whether it works with other threads, which reverse mode must see to replay."""
        own = any(op.kind is ops.SHARED or Effect.COOPERATES in op.kind.effects for op in function.body.walk())
        return own or any(map(self.shares, callees(function)))

    def _body_to_inline(self, call: Op) -> Function | None:
        callee = self.callee(call)
        if not is_automatic(callee):
            return None
        recompute = calculus.calculus_of(callee).recompute
        small = recompute is None and size(self.prepared(callee)) <= _MAX_INLINED_OPS
        return self.prepared(callee) if small or recompute is False or self.shares(callee) else None

    def inline(self, function: Function, body_of: Callable[[Op], Function | None]) -> Function:
        """`body_of` gives a function that returns only at its end, or None to keep the call."""
        if not any(op.kind is ops.CALL and body_of(op) for op in function.body.walk()):
            return function
        return self.tidy(_Inline(function, body_of).run())

    def _by_value(self, function: Function, copied: tuple[bool, ...]) -> Function:
        described = calculus.calculus_of(function)
        if not any(copy and mode != "in" for copy, mode in zip(copied, described.modes, strict=True)):
            return function
        forwarder = replace(function, body=Region(*(Value(each.type, each.name) for each in function.parameters)))
        builder = Builder(forwarder)
        builder.op(ops.RETURN, *builder.call(function, *forwarder.parameters))
        wrapper = _ByValue(forwarder, copied, None).run()
        self.wrapped[wrapper] = function
        return wrapper


class _ByValue(Rewriter):
    """Turns the `copied` pointer parameters into values in and out; with a `preparer`, those of its calls too."""

    def __init__(self, function: Function, copied: Sequence[bool], preparer: Preparer | None) -> None:
        super().__init__(function, {})
        self.preparer = preparer
        described = calculus.calculus_of(function)
        modes = [mode if copy else "in" for mode, copy in zip(described.modes, copied, strict=True)]
        ports = {port.parameter: port for port in (*calculus.inputs(function), *calculus.outputs(function))}
        given = {
            index: Value(parameter.type if mode == "in" else ports[index].type, parameter.name)
            for index, (parameter, mode) in enumerate(zip(function.parameters, modes, strict=True))
            if mode != "out"
        }
        self.outputs = [port for port in calculus.outputs(function) if port.parameter is None or copied[port.parameter]]
        result = calculus.bundle(*(port.type for port in self.outputs))
        self.builder = Builder(
            replace(function, body=Region(*given.values()), result=result, calculus=None, derived_from=None)
        )
        for index, (parameter, mode) in enumerate(zip(function.parameters, modes, strict=True)):
            value = self._detached(given.get(index) or zero(ports[index].type), ports[index])
            self.values[parameter] = value if mode == "in" else self.builder.variable(value.type, parameter.name, value)

    def _detached(self, value: Value, port: calculus.Port) -> Value:
        dropped = self.preparer is not None and port.derivative is Derivative.DROPPED
        return self.builder.value(ops.DETACH, value) if dropped else value

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op.kind is ops.RETURN:
            values = [*self.operands(op)]
            values += [
                self.builder.load(self.get(self.original.parameters[port.parameter]))
                for port in self.outputs
                if port.parameter is not None
            ]
            values = [self._detached(value, port) for value, port in zip(values, self.outputs, strict=True)]
            return self.builder.op(ops.RETURN, *calculus.pack(self.builder, values))
        return self._call(op, self.preparer) if op.kind is ops.CALL and self.preparer else super().rewrite(op)

    def _call(self, op: Op, preparer: Preparer) -> tuple[Value, ...]:
        builder, callee, arguments = self.builder, substituted(op.attribute), self.operands(op)
        modes = calculus.calculus_of(callee).modes
        # Shared memory is still passed by its address, where no derivative is at stake.
        copied = tuple(
            differentiable(callee) or mode == "in" or origin_of(each) is ops.VARIABLE
            for each, mode in zip(arguments, modes, strict=True)
        )
        passed = [
            builder.load(each) if copy and mode == "inout" else each
            for each, mode, copy in zip(arguments, modes, copied, strict=True)
            if not (copy and mode == "out")
        ]
        ports = [port for port in calculus.outputs(callee) if port.parameter is None or copied[port.parameter]]
        results = calculus.unpack(builder, builder.call(preparer.by_value(callee, copied), *passed), len(ports))
        results = [self._detached(result, port) for result, port in zip(results, ports, strict=True)]
        for result, port in zip(results, ports, strict=True):
            if port.parameter is not None:
                builder.store(arguments[port.parameter], result)
        return tuple(results[: len(op.results)])


class _Inline(Rewriter):
    def __init__(self, function: Function, body_of: Callable[[Op], Function | None]) -> None:
        super().__init__(function, {})
        self.body_of = body_of

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        callee = self.body_of(op) if op.kind is ops.CALL else None
        if callee is None:
            return super().rewrite(op)
        self.values.update(zip(callee.parameters, self.operands(op), strict=True))
        *body, end = callee.body.ops
        self.rewrite_all(body)
        return tuple(self.operands(end)) if end.kind is ops.RETURN else self.builder.op(ops.UNREACHABLE)
