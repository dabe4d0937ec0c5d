"""Finds where a derivative is dropped unasked. That is an error if the value goes on to an output."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.paths import Path, path_of
from kbuild.compiler.analysis.pointers import base_of, origin_of, tensor_of
from kbuild.compiler.autodiff.activity import Activity, Graph, carries, spread
from kbuild.compiler.autodiff.float_bits import floats_from_bits
from kbuild.compiler.autodiff.gradient_effects import STORES, Memory, memory_of
from kbuild.compiler.autodiff.prepare import differentiable, is_automatic
from kbuild.compiler.ir import calculus, ops
from kbuild.compiler.ir.nodes import Function, Op, SharedVariable, Value, constant
from kbuild.compiler.ir.types import INT, Derivative, Pointer, Tensor, contained_types
from kbuild.diagnostics import Diagnostic

_DETACH = "or drop the derivative on purpose with `detach(...)`"
_BY_HAND = f"write a `[BackwardDerivative]` for the function that does this, {_DETACH}"


class Spill(NamedTuple):
    """A derivative that is put into a plain tensor. The path starts with the position of an input."""

    diagnostic: Diagnostic
    tensor: Path
    op: Op  # the store, or the call that leads to it


class LostDerivatives:
    def __init__(self, activity: Activity, losses_of: Callable[[Function], LostDerivatives]) -> None:
        self.errors: list[Diagnostic] = []
        self.kept_pointer: Diagnostic | None = None  # then derivatives cannot even be followed
        self.spills: list[Spill] = []
        self._activity = activity
        self._losses_of = losses_of
        self._varied = activity.varied
        self._passes: Graph = defaultdict(list)  # where each value goes without its derivative
        self._lost: dict[Hashable, Diagnostic] = {}
        body = list(activity.prepared.body.walk())
        self._parts = {op.operands: op.result for op in body if op.kind is ops.EXTRACT}
        for op in body:
            self._follow(op)
        for op in floats_from_bits(activity):
            why = _lost_in("a float that is made from another's bits", op, f"work on the floats, or {_BY_HAND}")
            self._lost |= {result: why for result in op.results if carries(result)}
        self._lost = spread(self._lost, activity.flows, self._passes)
        for op in body:
            self._check(op)
        self._check_barriers()
        self.leaks = self._leaks()  # for each output that has no derivative: how it lost one

    # Where derivatives are dropped, and where the values go next.

    def _drop(self, sources: Iterable[Value], targets: list[Hashable], why: Diagnostic, always: bool = False) -> None:
        sources = [base_of(source) for source in sources]
        for source in sources:
            self._passes[source] += targets
        if always or not self._varied.isdisjoint(sources):
            self._lost |= {target: why for target in targets if target not in self._lost}

    def _load_from(self, memories: Iterable[Memory | None], targets: list[Hashable]) -> None:
        for memory in filter(None, memories):
            self._passes["any" if memory == "unknown" else memory] += targets
            self._passes["unknown"] += targets

    def _stored_into(self, memories: Iterable[Memory | None]) -> list[Hashable]:
        return [node for memory in filter(None, memories) for node in (memory, "any")]

    def _affected(self, op: Op) -> list[Hashable]:
        """The nodes that an op may affect: its results, and what it is given pointers to."""
        pointers = [each for each in op.operands if isinstance(each.type, Pointer) and carries(each)]
        variables = [base_of(pointer) for pointer in pointers if origin_of(pointer) is ops.VARIABLE]
        targets: list[Hashable] = [*filter(carries, op.results), *variables]
        self._load_from(map(memory_of, pointers), targets)
        return targets + self._stored_into(map(memory_of, pointers))

    def _follow(self, op: Op) -> None:
        kind = op.kind
        if kind is ops.CALL:
            self._follow_call(op, self._activity.callee_of(op))
        elif kind is ops.UNTRACKED:
            help = f"make `{op.attribute}` conform to `IDifferentiable`, mark the field `no_diff`, {_DETACH}"
            self._drop(op.operands, [op.result], _lost_in(f"a field of `{op.attribute}` that holds none", op, help))
        elif kind is ops.TEXT:
            self._drop(op.operands, self._affected(op), _lost_in("`__intrinsic_asm`", op, _BY_HAND))
        elif kind is ops.DIFF_ADD or (kind in STORES and self._activity.followed(op.operands[0])):
            if op.results and self._activity.is_active(op):
                help = f"load the element after a barrier, {_DETACH}"
                self._lost[op.result] = _lost_in("the old value that an atomic operation gives", op, help)
        elif kind is ops.EXTRACT and carries(op.result):
            self._passes[op.operands[0]].append(op.result)
        elif kind is ops.LOAD and carries(op.result):
            self._load_from([memory_of(op.operands[0])], [op.result])
        elif kind in STORES and carries(op.operands[-1]) and not _into_variable(op):
            memory = memory_of(op.operands[0])
            self._load_from([memory], [*op.results])
            self._drop(op.operands[-1:], [*op.results, *self._stored_into([memory])], _lost_in_memory(op))

    def _follow_call(self, op: Op, callee: Function) -> None:
        if calculus.calculus_of(callee).constant:
            return
        effects = self._activity.gradient_effects_of(callee)
        if not differentiable(callee):
            targets = self._affected(op) + self._stored_into(effects.float_stores)
            self._load_from(effects.float_loads, targets)
            self._drop(op.operands, targets, _lost_in_call(op, callee), always=effects.reads)
            if varied := set(effects.float_loads).intersection(self._activity.varied_shared):
                # A callee that gives a result may use the variable for its own scratch.
                reached = [target for target in targets if not (op.results and target in varied)]
                self._drop([], reached, _lost_in_call(op, callee), always=True)
            return
        ports = zip(op.operands, calculus.inputs(callee), strict=True)
        plain = [operand for operand, port in ports if port.derivative is Derivative.LOST]
        results: list[Hashable] = [*filter(carries, op.results)]
        if not is_automatic(callee):
            for operand in plain:
                self._passes[operand] += results
            self._load_from([each for each in effects.float_loads if each not in effects.float_stores], results)
            return
        for operand in filter(carries, plain):
            targets = self._affected(op) if isinstance(operand.type, Pointer) else results
            self._drop([operand], [*targets, op], _lost_in_type(operand, op))
        leaks = self._losses_of(callee).leaks
        for index, leak in enumerate(leaks):
            result = self._parts.get((op.result, constant(INT, index))) if len(leaks) > 1 else op.result
            if leak and result:
                self._lost[result] = leak

    # Which of them do harm.

    def _is_tainted(self, values: Iterable[Value]) -> bool:
        return any(base in self._varied or base in self._lost for base in map(base_of, values))

    def _report(self, nodes: Iterable[Hashable]) -> None:
        self.errors += [self._lost[node] for node in nodes if node in self._lost]

    def _check(self, op: Op) -> None:
        kind = op.kind
        if kind in ops.DIFF_WRITES:
            self._report(op.operands[1:2])
        elif kind in STORES and not _into_variable(op) and self._is_tainted(op.operands[-1:]):
            if memory_of(op.operands[0]) in (None, "unknown"):
                self._spill(op, _lost_in_memory(op), tensor_of(op.operands[0]))
        elif kind is ops.CALL:
            self._check_call(op, self._activity.callee_of(op))
        if kind not in (ops.LOAD, ops.MEMBER, ops.OFFSET, ops.CALL, ops.TEXT):
            kept = op.operands[1:] if kind is ops.STORE else op.operands
            if any(isinstance(each.type, Pointer) and origin_of(each) is ops.VARIABLE for each in kept):
                message = "a differentiable function cannot keep a pointer to its variable"
                self.kept_pointer = Diagnostic(message, op.span, "use the variable itself, or pass it as `inout`")
                self.errors.append(self.kept_pointer)

    def _check_barriers(self) -> None:
        is_hidden = OpSearch(lambda op: op.kind is ops.TEXT and op.attribute.has_barrier)
        if self._activity.varied_shared and (text := is_hidden.first(self._activity.prepared)):
            message = "derivatives in `groupshared` memory cannot pass a barrier that is in `__intrinsic_asm`"
            self.errors.append(Diagnostic(message, text.span, "call `GroupMemoryBarrierWithGroupSync` or its kin"))

    def _check_call(self, op: Op, callee: Function) -> None:
        effects = self._activity.gradient_effects_of(callee)
        if differentiable(callee):
            inner = self._losses_of(callee).spills if is_automatic(callee) else ()
            for diagnostic, (position, *rest) in dict.fromkeys((spill.diagnostic, spill.tensor) for spill in inner):
                self._spill(op, diagnostic, op.operands[position] if isinstance(position, int) else None, *rest)
            if effects.writes or (effects.custom and effects.spills):
                self._report([op, *op.operands])
        elif effects.reads or self._is_tainted(op.operands) or not self._lost.keys().isdisjoint(effects.float_loads):
            if effects.writes:
                self.errors.append(_lost_in_call(op, callee))
            elif effects.spills:
                for operand in op.operands:
                    if any(isinstance(part, Tensor) for part in contained_types(operand.type)):
                        self._spill(op, _lost_in_call(op, callee), operand)

    def _spill(self, op: Op, diagnostic: Diagnostic, holder: Value | None, *within: Value | int | None) -> None:
        root, *path = path_of(holder) if holder else (None,)
        inputs = self._activity.prepared.parameters
        self.spills.append(Spill(diagnostic, (inputs.index(root) if root in inputs else None, *path, *within), op))

    def _leaks(self) -> tuple[Diagnostic | None, ...]:
        ports, end = calculus.outputs(self._activity.primal), self._activity.prepared.body.ops[-1]
        if end.kind is not ops.RETURN:
            return ()
        made = end.operands[0].op if len(ports) > 1 else None
        values = made.operands if made and made.kind is ops.MAKE else end.operands * len(ports)
        self._report([value for value, port in zip(values, ports, strict=True) if port.active])
        for value, port in zip(values, ports, strict=True):
            if port.derivative is Derivative.LOST and value in self._varied and value.type is port.type:
                self._lost.setdefault(value, _lost_in_type(value, value.op or end))
        return tuple(None if port.active else self._lost.get(value) for value, port in zip(values, ports, strict=True))


def _into_variable(store: Op) -> bool:
    return store.kind is ops.STORE and origin_of(store.operands[0]) is ops.VARIABLE


def _lost_in(where: str, op: Op, help: str) -> Diagnostic:
    return Diagnostic(f"a derivative is lost here, in {where}", op.span, help)


def _lost_in_type(value: Value, op: Op) -> Diagnostic:
    if isinstance(value.type, Pointer):
        return _lost_in("a pointer", op, f"pass the variable itself, as `inout` if it changes, {_DETACH}")
    return _lost_in(f"`{value.type}`, which holds none", op, f"pass the floats themselves, {_DETACH}")


def _lost_in_memory(store: Op) -> Diagnostic:
    memory = memory_of(store.operands[0])
    if memory is None:
        return _lost_in("a plain `TensorView`", store, f"use a `DiffTensorView`, {_DETACH}")
    if memory == "unknown":
        return _lost_in("memory that a pointer leads to", store, _BY_HAND)
    if isinstance(memory, SharedVariable):
        if store.kind is not ops.STORE and store.attribute is not ops.ADD:
            return _lost_in("an atomic operation that is no sum", store, f"use `BlockMax` or `BlockMin`, {_DETACH}")
        where = f"`{memory.name}`, which a pointer, an atomic operation or a hand-derived function also reaches"
        return _lost_in(where, store, f"use a `groupshared` variable that only subscripts reach, {_DETACH}")
    return _lost_in("a `static` variable", store, f"pass the variable as `inout`, {_DETACH}")


def _lost_in_call(call: Op, callee: Function) -> Diagnostic:
    message = f"a derivative is lost in this call, because `{callee.name}` is not differentiable"
    help = f"mark `{callee.name}` `[Differentiable]`, or call it with `no_diff` to drop the derivative on purpose"
    return Diagnostic(message, call.span, help)
