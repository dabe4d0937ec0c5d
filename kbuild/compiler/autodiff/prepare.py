"""Brings a function into the form that both modes differentiate.

It takes its inputs and returns its outputs by value, as its calls do. It returns only at its end. A `for` has no
`break`, and a `loop` leaves only by a last `if (...) break`. Small callees are inlined and small loops unrolled.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from kbuild.compiler.analysis.effects import Effects
from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.pointers import base_of, origin_of, tensor_of
from kbuild.compiler.autodiff.overflow import with_guarded_overflow
from kbuild.compiler.ir import calculus, ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.collectives import scan_lanes
from kbuild.compiler.ir.control import exits_by, is_loop
from kbuild.compiler.ir.nodes import Function, Op, Region, Value, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import Derivative, Pointer, has_floats
from kbuild.compiler.passes.counted_loops import FindSteppedLoops
from kbuild.compiler.passes.exits import open_counted_loops, remove_exits, remove_returns
from kbuild.compiler.passes.primal import plain_access
from kbuild.compiler.passes.tidy import tidied
from kbuild.compiler.passes.tile_accesses import by_elements
from kbuild.compiler.passes.unroll import Unroll, mark_single_iterations
from kbuild.compiler.passes.unswitch import unswitch_reductions
from kbuild.diagnostics import error

# An inlined callee is not recomputed in reverse. The bound keeps the code linear in the source.
_MAX_INLINED_OPS = 300
_MAX_CHECKPOINTED_OPS = 3_000  # under [PreferCheckpoint]
# Callees that share memory with their caller must be inlined, whatever their size, and a tree of them can be vast.
MAX_EXPANSION = 100_000


def _weight(region: Region) -> int:
    """About how much its derivatives add to a caller's. A loop's body is copied thrice, and a call is wordy."""
    inside = sum(_weight(inner) * (3 if is_loop(op) else 1) for op in region.ops for inner in op.regions)
    return inside + sum(10 if op.kind is ops.CALL else 1 for op in region.ops)


def differentiable(function: Function) -> bool:
    """Whether derivatives pass through a call to it."""
    return function.calculus is not None and function.calculus.differentiable and not function.calculus.constant


def substituted(function: Function) -> Function:
    """The function that stands for this one in derivatives. One with its own derivatives stands for itself."""
    chain = [function]
    described = function.calculus
    while described and described.substitute and not described.custom:
        if described.substitute in chain:
            raise error(f"the substitute `{function.name}` is defined in terms of itself", function.span)
        chain.append(described.substitute)
        described = described.substitute.calculus
    return chain[-1]


def is_automatic(function: Function) -> bool:
    return differentiable(function) and function.calculus is not None and not function.calculus.custom


class Preparer:
    def __init__(self, effects: Effects, is_sealed: Callable[[Function], bool]) -> None:
        self.effects = effects
        self.is_sealed = is_sealed  # such a callee is never inlined
        self.originals: dict[Function, Function] = {}  # what each by-value wrapper or write-free copy stands for
        self.copied: dict[Function, tuple[bool, ...]] = {}  # the parameters that each wrapper takes by value
        self._prepared = cache(self._prepare)
        self.weight = cache(_weight)
        self.wrapper = cache(self._wrapper)
        self.opaque = cache(self._opaque)
        # Whether it uses memory or threads that its caller's derivative must see it use.
        self.shares = OpSearch(lambda op: op.kind in (ops.SHARED, ops.STATIC) or op.kind.cooperates)

    def callee(self, call: Op) -> Function:
        function: Function = call.attribute
        return self.originals.get(function, function)

    def tidy(self, function: Function) -> Function:
        return tidied(function, self.effects)

    def prepared(self, function: Function) -> Function:
        return self._prepared(function, (True,) * len(function.parameters))

    def prepared_callee(self, call: Op) -> Function:
        """The body to inline for a call. It takes by their addresses the arguments that the call does."""
        callee = self.callee(call)
        if call.attribute in self.copied:
            return self._prepared(callee, self.copied[call.attribute])
        return self.prepared(callee)

    def _prepare(self, function: Function, copied: tuple[bool, ...]) -> Function:
        by_value = _ByValue(by_elements(function), copied, self).run()
        prepared = self.inline(self._structured(by_value), self._body_to_inline)
        if any(map(is_loop, prepared.body.walk())):
            prepared = unswitch_reductions(self.tidy(Unroll(prepared, {}).run()))
        return with_guarded_overflow(prepared)

    def _structured(self, function: Function) -> Function:
        function = self.tidy(function)
        if any(op.kind is ops.LOOP for op in function.body.walk()):
            function = FindSteppedLoops(function, {}).run()
        mark_single_iterations(function)
        if not any(op.regions for op in function.body.ops):
            return function
        function = open_counted_loops(remove_returns(function), lambda loop: bool(exits_by(loop, ops.BREAK)))
        return self.tidy(remove_exits(function))

    def _body_to_inline(self, call: Op) -> Function | None:
        callee = self.callee(call)
        if not is_automatic(callee) or self.is_sealed(callee):
            return None
        limit = {None: _MAX_INLINED_OPS, False: _MAX_CHECKPOINTED_OPS, True: 0}[calculus.calculus_of(callee).recompute]
        body = self.prepared_callee(call)
        # What a pointer leads to may have changed by the time that the callee's derivative would run it again.
        points = any(isinstance(each.type, Pointer) and not tensor_of(each) for each in call.operands)
        return body if points or self.weight(body.body) <= limit or self.shares(body) else None

    def inline(self, function: Function, body_of: Callable[[Op], Function | None]) -> Function:
        """Inlines calls. `body_of` returns a function that returns only at its end, or None to keep the call."""
        if not any(op.kind is ops.CALL and body_of(op) for op in function.body.walk()):
            return function
        return self.tidy(_Inline(function, body_of).run())

    def _opaque(self, function: Function, keeps_stores: bool = True) -> Function:
        """A body to inline, through which no derivative passes. Its stores to a `DiffTensorView` still count."""
        return self._structured(_Opaque(by_elements(function), keeps_stores, self).run())

    def by_value(self, function: Function) -> Function:
        return self.wrapper(function, (True,) * len(function.parameters))

    def _wrapper(self, function: Function, copied: tuple[bool, ...]) -> Function:
        described = calculus.calculus_of(function)
        is_inlined = is_automatic(function)
        if not any((copy or is_inlined) and mode != "in" for copy, mode in zip(copied, described.modes, strict=True)):
            return function
        forwarder = replace(function, body=Region(*(Value(each.type, each.name) for each in function.parameters)))
        builder = Builder(forwarder)
        builder.op(ops.RETURN, *builder.call(function, *forwarder.parameters))
        wrapper = _ByValue(forwarder, copied, None).run()
        self.originals[wrapper], self.copied[wrapper] = function, copied
        return wrapper


class _WithoutWaveProducts(Rewriter):
    """Spells a wave's product out, since the op table has no partial for it."""

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op.kind in (ops.WAVE_REDUCE, ops.WAVE_PREFIX) and op.attribute is ops.MUL and has_floats(op.result.type):
            mask, factor = self.operands(op)
            products = scan_lanes(self.builder, mask, factor, ops.MUL)
            return (products.total if op.kind is ops.WAVE_REDUCE else products.below,)
        return super().rewrite(op)


class _ByValue(_WithoutWaveProducts):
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
            value = given.get(index) or zero(ports[index].type)
            value = self._detached(value, ports[index].derivative) if copied[index] else value
            self.values[parameter] = value if mode == "in" else self.builder.variable(value.type, parameter.name, value)
        self.addresses = {given[index] for index, copy in enumerate(copied) if not copy}

    def _detached(self, value: Value, fate: Derivative) -> Value:
        dropped = self.preparer is not None and fate is Derivative.DROPPED
        return self.builder.value(ops.DETACH, value) if dropped else value

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op.kind is ops.RETURN:
            values = [*self.operands(op)]
            values += [
                self.builder.load(self.get(self.original.parameters[port.parameter]))
                for port in self.outputs
                if port.parameter is not None
            ]
            values = [self._detached(value, port.derivative) for value, port in zip(values, self.outputs, strict=True)]
            return self.builder.op(ops.RETURN, *calculus.pack(self.builder, values))
        return self._call(op, self.preparer) if op.kind is ops.CALL and self.preparer else super().rewrite(op)

    def _is_copied(self, callee: Function, pointer: Value) -> bool:
        """Other threads must see a callee's stores to shared memory at once, so that is passed by its address."""
        is_shared = origin_of(pointer) is ops.SHARED or base_of(pointer) in self.addresses
        if is_automatic(callee) and is_shared and self.preparer and not self.preparer.is_sealed(callee):
            return False
        return differentiable(callee) or origin_of(pointer) is ops.VARIABLE

    def _call(self, op: Op, preparer: Preparer) -> tuple[Value, ...]:
        builder, callee, arguments = self.builder, substituted(op.attribute), self.operands(op)
        modes, fates = calculus.calculus_of(callee).modes, calculus.calculus_of(callee).parameters
        copied = tuple(
            mode == "in" or self._is_copied(callee, each) for each, mode in zip(arguments, modes, strict=True)
        )
        passed = []
        for each, mode, copy, fate in zip(arguments, modes, copied, fates, strict=True):
            if not (copy and mode == "out"):
                passed.append(self._detached(builder.load(each) if mode == "inout" else each, fate) if copy else each)
        ports = [port for port in calculus.outputs(callee) if port.parameter is None or copied[port.parameter]]
        results = calculus.unpack(builder, builder.call(preparer.wrapper(callee, copied), *passed), len(ports))
        results = [self._detached(result, port.derivative) for result, port in zip(results, ports, strict=True)]
        for result, port in zip(results, ports, strict=True):
            if port.parameter is not None:
                builder.store(arguments[port.parameter], result)
        return tuple(results[: len(op.results)])


class _Opaque(_WithoutWaveProducts):
    def __init__(self, function: Function, keeps_stores: bool, preparer: Preparer) -> None:
        super().__init__(replace(function, calculus=None, derived_from=None), {})
        self.keeps_stores = keeps_stores and not calculus.calculus_of(function).constant
        self.preparer = preparer
        self.values |= {each: self.builder.value(ops.DETACH, self.get(each)) for each in function.parameters}

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op.kind is ops.CALL:
            return self.builder.call(self.preparer.opaque(op.attribute, self.keeps_stores), *self.operands(op))
        if op.kind in ops.ON_DIFF_VIEWS and not (op.kind is ops.DIFF_STORE and self.keeps_stores):
            return plain_access(self.builder, op, self.operands(op))
        return super().rewrite(op)


class _Inline(Rewriter):
    def __init__(self, function: Function, body_of: Callable[[Op], Function | None]) -> None:
        super().__init__(function, {})
        self.body_of = body_of
        self.budget = MAX_EXPANSION + _MAX_INLINED_OPS * function.size()

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        callee = self.body_of(op) if op.kind is ops.CALL else None
        if callee is None:
            return super().rewrite(op)
        self.budget -= callee.size()
        if self.budget < 0:
            message = f"the derivative of `{self.original.name}` needs over {MAX_EXPANSION:,} operations inlined"
            help = "call functions that use shared memory, or a tensor that is read back, from loops or fewer places"
            raise error(message, self.original.span, help)
        return self.rewrite_in_place_of(op, callee)
