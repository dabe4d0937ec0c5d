"""Reverse mode: run a region forwards, then its ops' derivatives in the opposite order.

    %y = sin %x      ->      %y = sin %x;  ...;  %dx += scale %dy, (cos %x)

Values from the arms of an `if` are kept for the way back. A call is recomputed by its callee's derivative, and a loop
one iteration at a time, as `loops.py` arranges. What no adjoint needs is removed afterwards as dead code.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

from kbuild.compiler.analysis.effects import Effects
from kbuild.compiler.autodiff import partials, tiles
from kbuild.compiler.autodiff.activity import Activity
from kbuild.compiler.autodiff.adjoints import add_by_scalars, take_shared
from kbuild.compiler.autodiff.derivation import only_active, with_inactive
from kbuild.compiler.autodiff.gradient_effects import STORES
from kbuild.compiler.autodiff.loops import LoopReverser, Overwritten
from kbuild.compiler.autodiff.output_states import OutputStates
from kbuild.compiler.autodiff.prepare import is_automatic
from kbuild.compiler.autodiff.recomputation import Recomputation
from kbuild.compiler.autodiff.shared_accesses import variable_of
from kbuild.compiler.ir import calculus, ops
from kbuild.compiler.ir.aggregates import MAX_PARTS, floats_in, mapped, part_count
from kbuild.compiler.ir.control import is_loop
from kbuild.compiler.ir.nodes import FALSE, Function, Op, Region, Value, is_aggregate, pointee, zero
from kbuild.compiler.ir.types import has_floats


class Reverse(Recomputation):
    def __init__(
        self,
        activity: Activity,
        without_writes: Callable[[Function], Function],
        complete: Callable[[Function], None],
        effects: Effects,
        whole_block: bool,
        lasting_stores: set[Op],
        output_states: OutputStates,
    ) -> None:
        """`lasting_stores` are the stores whose value surely reaches the caller, and is used there."""
        super().__init__(activity, without_writes, effects, whole_block)
        self.complete = complete
        self.lasting_stores = lasting_stores
        self.output_states = output_states
        self.overwritten = Overwritten(activity.prepared)
        self.loops: dict[Op, LoopReverser] = {}
        self.is_active = activity.is_active

    def run(self) -> Function:
        builder, body = self.builder, self.original.body
        returned = calculus.pack(builder, with_inactive(self.outputs, self.seeds))
        # No adjoint is touched on the way forwards, so any barrier that all pass there will do.
        self.clear_shared_shadows(waits=not any(op.kind in ops.BARRIERS for op in body.ops))
        with self.scope(body):
            self.sweep(body, body.ops[:-1], list(zip(body.ops[-1].operands, returned, strict=False)))
            totals = [self.adjoints.total(each) for each in self.activity.active_inputs]
        builder.op(ops.RETURN, *calculus.pack(builder, totals))
        for loop in filter(is_loop, builder.function.body.walk()):
            loop.attribute = loop.attribute._replace(replay=None)
        return builder.function

    # Forwards.

    def _record(self, old_ops: Sequence[Op]) -> None:
        for op in old_ops:
            self.builder.span = op.span
            if op.kind is ops.VARIABLE:
                results: Sequence[Value] = [self.declare(op.attribute, op.result.name)]
            elif op.kind is ops.SAVE_SHARED:
                self.copies.copy(*map(self.address_of, op.attribute))
                continue
            elif op.kind in (ops.IF, ops.TARGET_SWITCH) and self.is_active(op):
                results = self._record_branch(op)
            elif op.regions and self.is_active(op):
                self.loops[op] = LoopReverser(op, self, self.sweep, self.overwritten, self.output_states)
                results = self.loops[op].forwards()
            else:
                results = self.rewrite(op)
            for old, new in zip(op.results, results, strict=False):
                self.values[old] = self.builder.named(new, old.name)

    def _record_branch(self, op: Op) -> Sequence[Value]:
        arms = []
        for old in op.regions:
            self.prologues[old] = self.prologue
            with self.builder.inside(Region()) as arm:
                self._record(old.ops)
            arms.append(arm)
        self.builder.span = op.span
        results = self.builder.op(op.kind, *self.operands(op), attribute=op.attribute, regions=tuple(arms))
        self.finished_arms.update(zip(op.regions, arms, strict=True))
        return results

    # Backwards.

    def sweep(self, old: Region, old_ops: Sequence[Op], seeds: Sequence[tuple[Value, Value]]) -> None:
        """Runs ops forwards and back. A last `if` with no results does both within its arms, and so keeps nothing."""
        last_if = old_ops[-1] if old_ops and old_ops[-1].kind is ops.IF and not old_ops[-1].results else None
        last_if = last_if if last_if and self.is_active(last_if) else None
        rest = old_ops[:-1] if last_if else old_ops
        self._record(rest)
        if last_if:
            arms = []
            for arm in last_if.regions:
                self.prologues[arm] = self.prologue
                with self.builder.inside(Region()) as new:
                    self.sweep(arm, arm.ops[:-1], [])
                arms.append(new)
            self.builder.span = last_if.span
            self.builder.if_(self.get(last_if.operands[0]), *arms)
        self._reverse_all(old, rest, seeds)

    def _reverse_all(self, old: Region, old_ops: Sequence[Op], seeds: Sequence[tuple[Value, Value]]) -> None:
        self.adjoints.region = old
        for value, seed in seeds:
            self.adjoints.add(value, seed)
        for op in reversed(old_ops):
            self.builder.span = op.span
            if self.is_active(op):
                self._reverse(op)
                self.adjoints.region = old
            elif op.kind is ops.WAVE_SYNC:  # what threads passed each other goes back the same way
                self.builder.op(op.kind, *self.operands(op))
            else:
                self.synchronise_like(op)

    def _reverse(self, op: Op) -> None:
        builder, kind, adjoints = self.builder, op.kind, self.adjoints
        if op in self.loops:
            self.loops[op].backwards()
        elif op.regions:
            self._reverse_branch(op)
        elif kind is ops.CALL:
            self._reverse_call(op)
        elif kind is ops.RESTORE_SHARED:
            self.copies.copy(*map(self.address_of, reversed(op.attribute)))
        elif kind in STORES and variable_of(op.operands[0]):
            shadow = self.mirrored(op.operands[0], adjoints.shadow)
            adjoints.add(op.operands[1], take_shared(builder, shadow) if kind is ops.STORE else builder.load(shadow))
        elif kind is ops.STORE:
            shadow = self.mirrored(op.operands[0], adjoints.shadow)
            adjoints.add(op.operands[1], builder.load(shadow))
            builder.store(shadow, calculus.no_derivative(op.operands[1].type))
        elif kind is ops.DIFF_STORE:
            view, value, *subscripts = op.operands
            gradient = self.read_gradient(self.get(view), [*map(self.get, subscripts)], partial(self._take, op))
            adjoints.add(value, builder.value(ops.UNGATED, gradient) if op in self.lasting_stores else gradient)
        elif kind is ops.DIFF_ADD:
            view, value, *subscripts = op.operands
            adjoints.add(value, self.read_gradient(self.get(view), [*map(self.get, subscripts)], builder.load))
        elif op.results and kind is not ops.VARIABLE and not (kind is ops.EXTRACT and is_aggregate(op.result.type)):
            adjoint = adjoints.total(op.result)
            if adjoint is not zero(adjoint.type) or (kind is ops.DIFF_LOAD and op.attribute):
                self._distribute(op, adjoint)
            else:
                self.synchronise_like(op)

    def _distribute(self, op: Op, adjoint: Value) -> None:
        builder, kind, adjoints = self.builder, op.kind, self.adjoints
        if kind is ops.LOAD and variable_of(op.operands[0]):
            add_by_scalars(builder, self.mirrored(op.operands[0], adjoints.shadow), adjoint, self._add_atomically)
        elif kind is ops.LOAD:
            adjoints.add_at(self.mirrored(op.operands[0], adjoints.shadow), adjoint)
        elif kind is ops.DIFF_LOAD:
            view, *subscripts = self.operands(op)
            with self.gradient_element(view, subscripts) as element:
                self._give(op, element, adjoint)
        elif kind in tiles.DERIVED:
            for operand, term in tiles.adjoints_of(self, op, adjoint, self.complete):
                adjoints.add(operand, term)
        elif kind is ops.EXTRACT:
            adjoints.add_at(adjoints.member(*op.operands), adjoint)
        elif kind is ops.MAKE:
            for index, member in enumerate(op.operands):
                if member in self.varied:
                    adjoints.add(member, builder.extract(adjoint, index))
        elif kind is ops.SELECT:
            condition, nothing = self.get(op.operands[0]), zero(adjoint.type)
            adjoints.add(op.operands[1], builder.select(condition, adjoint, nothing))
            adjoints.add(op.operands[2], builder.select(condition, nothing, adjoint))
        elif kind is ops.CAST or kind is ops.RECOMPUTED:
            adjoints.add(op.operands[0], builder.cast(adjoint, calculus.derivative_type(op.operands[0].type)))
        else:
            if partials.is_collective(op):
                adjoint = self.across(ops.TRANSPOSES[kind], op, adjoint)
            for operand, formula in partials.dependencies(op):
                if operand in self.varied:
                    adjoints.add(operand, self.scaled(adjoint, op, formula))

    def _add_atomically(self, address: Value, term: Value) -> None:
        self.builder.op(ops.ATOMIC, address, term, attribute=ops.ADD)

    def _take(self, store: Op, element: Value) -> Value:
        """Reads and clears the gradient of what was stored. Of several threads that clear it, one gets its value."""
        builder = self.builder
        with builder.inside(Region()) as leaving:
            builder.op(ops.YIELD, builder.load(element))
        with builder.inside(Region()) as clearing:
            builder.op(ops.YIELD, builder.value(ops.ATOMIC, element, zero(pointee(element))))
        return builder.if_(self._is_once(store), leaving, clearing)[0]

    def _give(self, load: Op, element: Value, adjoint: Value) -> None:
        builder = self.builder
        with builder.inside(Region()) as overwriting:
            builder.store(element, adjoint)
        with builder.inside(Region()) as adding:
            builder.op(ops.ACCUMULATE, element, adjoint)
        builder.if_(self._is_once(load), overwriting, adding)

    def _is_once(self, access: Op) -> Value:
        return self.builder.value(ops.TRUSTS_ONCE) if access.attribute else FALSE

    def _reverse_branch(self, op: Op) -> None:
        totals = [self.adjoints.total(result) for result in op.results]
        arms = []
        for old in op.regions:
            with self.builder.inside(Region()) as arm:
                self._reverse_all(old, old.ops[:-1], list(zip(old.ops[-1].operands, totals, strict=False)))
            self.builder.close(arm)
            arms.append(arm)
        self.builder.span = op.span
        if op.kind is ops.IF:
            self.builder.if_(self.get(op.operands[0]), *arms)
        else:
            self.builder.op(op.kind, regions=tuple(arms))

    def _reverse_call(self, op: Op) -> None:
        builder, callee = self.builder, self.activity.callee_of(op)
        ports = calculus.outputs(callee)
        totals = [self.adjoints.total(each) for each in op.results]
        seeds = only_active(ports, calculus.unpack(builder, totals, len(ports)))
        backward = calculus.derivative(callee, "bwd")
        calculus.calculus_of(backward).seeded_with_zeros = True
        self.complete(backward)  # a loop around the call asks what it does, to know which state to keep
        results = calculus.call_derivative(builder, callee, "bwd", self.operands(op) + seeds)
        if not is_automatic(callee) and all(part_count(each.type) <= MAX_PARTS for each in (*seeds, *results)):
            zeros = [builder.eq(part, 0) for part in floats_in(builder, seeds)]
            is_unused = reduce(builder.and_, zeros) if zeros else FALSE
            results = [self._without_nan(is_unused, result) for result in results]
        for operand, adjoint in zip(self.activity.active_operands(op), results, strict=True):
            self.adjoints.add(operand, adjoint)

    def _without_nan(self, is_unused: Value, adjoint: Value) -> Value:
        """The adjoint, with zero for NaN where the call was unused, since a hand-written derivative may give 0 * inf.

        Anything else that it returns for a zero seed may be intended.
        """
        builder = self.builder
        if not has_floats(adjoint.type):
            return adjoint
        if is_aggregate(adjoint.type):
            return mapped(builder, adjoint, adjoint.type, lambda member, _: self._without_nan(is_unused, member))
        return builder.select(builder.and_(is_unused, builder.ne(adjoint, adjoint)), zero(adjoint.type), adjoint)
