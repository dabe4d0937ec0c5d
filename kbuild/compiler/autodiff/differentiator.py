"""Chooses how each derivative is made, and remembers what is known about each function."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from kbuild.compiler.analysis.access import Access, AccessAnalysis
from kbuild.compiler.analysis.effects import Effects
from kbuild.compiler.analysis.paths import Path, TensorPath, may_overlap, tensor_path
from kbuild.compiler.analysis.usage import Use
from kbuild.compiler.autodiff import transpose
from kbuild.compiler.autodiff.activity import Activity
from kbuild.compiler.autodiff.cooperation import Reversible, make_reversible
from kbuild.compiler.autodiff.extremes import with_stateless_extremes
from kbuild.compiler.autodiff.forward import Forward
from kbuild.compiler.autodiff.gradient_effects import GradientEffects, gradient_effects_from
from kbuild.compiler.autodiff.last_choices import with_stateless_choices
from kbuild.compiler.autodiff.lost_derivatives import LostDerivatives, Spill
from kbuild.compiler.autodiff.output_states import OutputStates
from kbuild.compiler.autodiff.overwrites import ForwardCells, Overwrites
from kbuild.compiler.autodiff.prepare import Preparer, differentiable, is_automatic, substituted
from kbuild.compiler.autodiff.read_backs import recover_read_backs
from kbuild.compiler.autodiff.replay import WithoutTensorWrites
from kbuild.compiler.autodiff.reverse import Reverse
from kbuild.compiler.autodiff.tangent_kernels import TangentKernel, holds_view
from kbuild.compiler.ir import calculus, ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Direction, Function, FunctionKind, Module, Op, zero
from kbuild.compiler.ir.rewriter import callees
from kbuild.compiler.ir.types import VOID, Pointer, has_floats
from kbuild.compiler.passes.shared_loads import MergeSharedLoads
from kbuild.compiler.passes.tile_accesses import by_elements
from kbuild.diagnostics import Diagnostic, Span, UserError, error

_NAMES: dict[Direction, str] = {"fwd": "forward", "bwd": "backward"}


def _once(visit: Callable[[Function], None], what: str) -> Callable[[Function], None]:
    """Wraps `visit` to run at most once for each function, and to raise UserError at a cycle."""
    finished: dict[Function, bool] = {}

    def visit_once(function: Function) -> None:
        if function not in finished:
            finished[function] = False
            visit(function)
            finished[function] = True
        if not finished[function]:
            raise error(f"{what} `{function.name}` is defined in terms of itself", function.span)

    return visit_once


class Differentiator:
    def __init__(self) -> None:
        self.lost: dict[Function, list[Diagnostic]] = {}  # in each derivative that was made
        self.effects = Effects()
        self.accesses = AccessAnalysis(Module())
        self.complete = _once(self._complete, "the derivative")
        self.ready = _once(self._ready, "the substitute")
        self.access = cache(self._access)
        self.activity = cache(self._activity)
        self.gradient_effects = cache(self._gradient_effects)
        self.losses: Callable[[Function], LostDerivatives] = cache(self._losses)
        self.without_writes = cache(self._without_writes)
        self.preparer = Preparer(self.effects, self._is_sealed)

    def _complete(self, function: Function) -> None:
        """Fills in the bodies of a function and of all that it calls."""
        made = self._derive(function, *function.derived_from) if function.derived_from else function
        for callee in callees(made):
            self.complete(callee)
        if made is not function:
            body = self.preparer.tidy(made).body
            for parameter, declared in zip(body.arguments, function.parameters, strict=True):
                parameter.name = declared.name
            function.body, function.first_values = body, made.first_values

    def _ready(self, function: Function) -> None:
        """Completes it, and the substitutes that stand for its callees when it is differentiated."""
        self.complete(function)
        for callee in callees(function) if differentiable(function) else ():
            if differentiable(callee):
                self.ready(substituted(callee))

    def _access(self, function: Function) -> Access:
        if not function.body.terminator:  # a derivative that only the primal of a hand-written one calls
            self.complete(function)
        for callee in callees(function):
            self.access(callee)
        self.accesses.add([function])
        return self.accesses.of(function)

    def _activity(self, function: Function) -> Activity:
        self.ready(function)
        return self._activity_as(function, self.preparer.prepared(function))

    def _activity_as(self, function: Function, prepared: Function) -> Activity:
        return Activity(function, prepared, self.preparer.callee, self.gradient_effects)

    def _gradient_effects(self, function: Function) -> GradientEffects:
        if calculus.calculus_of(function).constant:
            return GradientEffects()
        if self._is_sealed(function):
            return GradientEffects(reads=True)
        inner = map(substituted, callees(function)) if differentiable(function) else callees(function)
        return gradient_effects_from(function, map(self.gradient_effects, inner))

    def _is_sealed(self, function: Function) -> bool:
        """Whether it is a derivative that uses a `DiffTensorView`, which has no room for a second one."""
        if function.derived_from is None:
            return False
        primal = self.gradient_effects(substituted(function.derived_from[0]))
        uses_gradient = any(each.is_gradient and each.usage.use for each in self.access(function).tensors)
        return primal.reads or primal.writes or uses_gradient

    def _losses(self, function: Function) -> LostDerivatives:
        return LostDerivatives(self.activity(function), self.losses)

    def loss_errors(self, function: Function) -> list[Diagnostic]:
        """The errors for the derivatives that a function loses.

        A plain tensor that is not read back is only a by-product, and no loss, unless it is all that the kernel makes.
        """
        losses, effects = self.losses(function), self.gradient_effects(function)
        spills = losses.spills
        if spills and (function.kind is not FunctionKind.KERNEL or effects.writes or effects.custom):
            spills = self._read_back(spills, self.preparer.prepared(function))
        return losses.errors + [spill.diagnostic for spill in spills]

    def _read_back(self, spills: list[Spill], prepared: Function) -> list[Spill]:
        overwrites = Overwrites(prepared, self.access)
        last_loads = [
            (each.path, overwrites.last_load(_rooted(prepared, each.path)))
            for each in self.access(prepared).tensors
            if Use.LOAD in each.usage.use and each.usage.stored and has_floats(each.element)
        ]

        def is_read_back(spill: Spill) -> bool:
            start, _ = overwrites.extent(overwrites.sites[spill.op])
            return any(may_overlap(spill.tensor, path) and last >= start for path, last in last_loads)

        return list(filter(is_read_back, spills))

    def _without_writes(self, function: Function) -> Function:
        self.complete(function)
        plain = self.preparer.tidy(by_elements(function))
        without_writes = self.preparer.tidy(WithoutTensorWrites(plain, self.without_writes).run())
        self.preparer.originals[without_writes] = self.preparer.originals.get(function, function)
        return without_writes

    def _derive(self, derivative: Function, function: Function, direction: Direction) -> Function:
        function = substituted(function)
        described = calculus.calculus_of(function)
        if direction in described.custom:
            return described.custom[direction]
        self.ready(function)
        if described.constant:
            return transpose.with_zeros(function, self.preparer.by_value(function), direction)
        if described.custom:
            # A hand-written backward need not be linear, as when it clips gradients, so the body comes first.
            has_body = described.automatic and not self.losses(function).errors
            if not (has_body and direction == "fwd") and transpose.is_possible(function, direction, self.complete):
                return transpose.transposed(function, self.preparer.by_value(function), direction)
            if not has_body:
                message = f"`{function.name}` has no {_NAMES[direction]} derivative"
                help = f"give it a `[{_NAMES[direction].title()}Derivative]`"
                return _underivable(function, direction, Diagnostic(message, function.span, help))
        if self._is_sealed(function):
            message = "kbuild cannot differentiate a derivative that reads or writes a `DiffTensorView`"
            help = "load the values first, and pass them"
            return _underivable(function, direction, Diagnostic(message, function.span, help))
        self.lost[derivative] = self.loss_errors(function)
        kept = self.losses(function).kept_pointer
        if kept:
            return _underivable(function, direction, kept)
        activity = self._with_stateless_extremes(self._with_stores_exposed(self.activity(function)))
        if direction == "bwd":
            return self._reverse(activity)
        return Forward(activity, whole_block=function.kind is FunctionKind.KERNEL).run()

    def tangent_kernel(self, kernel: Function) -> Function:
        """Raises UserError if it cannot be made."""
        self.ready(kernel)
        if not is_automatic(kernel):
            raise _hand_derived_view(kernel, kernel.span)
        if errors := self.loss_errors(kernel):
            raise UserError(*errors)

        def body_of(call: Op) -> Function | None:
            callee = self.preparer.callee(call)
            if is_automatic(callee) and not self._is_sealed(callee) and self.gradient_effects(callee).has_effects:
                return self.preparer.prepared_callee(call)
            return None

        flat = self._activity_as(kernel, self.preparer.inline(self.preparer.prepared(kernel), body_of))
        activity = self._with_stateless_extremes(self._with_stores_exposed(flat))
        made = TangentKernel(activity, self._transpose_of_backward).run()
        for callee in callees(made):
            self.complete(callee)
        return self.preparer.tidy(made)

    def _transpose_of_backward(self, call: Op) -> Function:
        """The callee's forward derivative, which for a second derivative must agree with its backward one."""
        callee = self.preparer.callee(call)
        if any(holds_view(each.type) for each in call.operands) and self.gradient_effects(callee).has_effects:
            raise _hand_derived_view(callee, call.span)
        if list(calculus.calculus_of(callee).custom) != ["bwd"]:
            return calculus.derivative(callee, "fwd")
        if transpose.is_possible(callee, "fwd", self.complete):
            backward = self.activity(calculus.derivative(callee, "bwd"))
            if transpose.is_linear(backward, backward.prepared.parameters[len(calculus.inputs(callee)) :]):
                return replace(transpose.transposed(callee, self.preparer.by_value(callee), "fwd"), derived_from=None)
        message = f"a second derivative cannot transpose `{callee.name}`'s backward, which is not linear or has effects"
        raise error(message, call.span, "give it a `[ForwardDerivative]` that is `[Differentiable]`")

    def _with_stores_exposed(self, activity: Activity) -> Activity:
        """The activity with those plain callees inlined that may overwrite an element, and so its derivative."""

        def body_of(call: Op) -> Function | None:
            callee = self.preparer.callee(call)
            shares = activity.varied_shared and self.preparer.shares(callee)
            exposed = not differentiable(callee) and (shares or self.gradient_effects(callee).writes)
            return self.preparer.opaque(call.attribute) if exposed else None

        prepared = self.preparer.inline(activity.prepared, body_of)
        return activity if prepared is activity.prepared else self._activity_as(activity.primal, prepared)

    def _with_stateless_extremes(self, activity: Activity) -> Activity:
        if self._rereads(activity.prepared):
            return activity
        for rewrite in (with_stateless_extremes, with_stateless_choices):
            if prepared := rewrite(activity):
                activity = self._activity_as(activity.primal, self.preparer.tidy(prepared))
        return activity

    def _rereads(self, function: Function) -> bool:
        return any(each.usage.loaded and each.usage.stored for each in self.access(function).tensors)

    def _reverse(self, activity: Activity) -> Function:
        function, prepared = activity.primal, activity.prepared
        rereads = self._rereads(prepared)
        shares = self.preparer.shares(prepared)
        if not rereads and not shares:
            return self._reversed(activity, True)

        def body_of(call: Op) -> Function | None:
            callee = self.preparer.callee(call)
            matters = self.effects.of(call) if rereads else self.preparer.shares(callee)
            if not matters or calculus.calculus_of(callee).custom or self._is_sealed(callee):
                return None
            return self.preparer.prepared_callee(call) if is_automatic(callee) else self.preparer.opaque(call.attribute)

        prepared = self.preparer.inline(prepared, body_of)
        if activity.varied_shared:
            prepared = MergeSharedLoads(prepared).run()
        first_values: tuple[TensorPath, ...] = ()
        if rereads:
            prepared, first_values = self._without_read_backs(function, prepared)
        reversible = make_reversible(self._activity_as(function, prepared)) if shares else Reversible(prepared, True)
        if isinstance(reversible, Diagnostic):
            return _underivable(function, "bwd", reversible)
        made = self._reversed(self._activity_as(function, reversible.function), reversible.whole_block)
        return replace(made, first_values=first_values)

    def _without_read_backs(self, function: Function, prepared: Function) -> tuple[Function, tuple[TensorPath, ...]]:
        """The prepared function with what it reads back worked out again, and its `Function.first_values`."""
        if cells := Overwrites(prepared, self.access).cells():
            prepared = self.preparer.tidy(ForwardCells(prepared, cells).run())
        paths = [each.path for each in self.access(prepared).tensors]
        overwrites = Overwrites(prepared, self.access)
        recovered, originals = recover_read_backs(self._activity_as(function, prepared), overwrites, self._repeatable)
        first_values = [path for path in paths if any(may_overlap(_rooted(prepared, path), each) for each in originals)]
        return recovered, tuple(first_values)

    def _repeatable(self, call: Op) -> Function | None:
        """The callee with no derivative, if it touches no memory but its own."""
        if self.preparer.shares(call) or any(isinstance(each.type, Pointer) for each in call.operands):
            return None
        is_pure = not any(each.usage.loaded or each.usage.stored for each in self.access(call.attribute).tensors)
        return self.preparer.opaque(call.attribute, False) if is_pure else None

    def _reversed(self, activity: Activity, whole_block: bool) -> Function:
        lasting = self._lasting_stores(activity.prepared) if activity.primal.kind is FunctionKind.KERNEL else set()
        states = OutputStates(activity.prepared, self.access)
        return Reverse(activity, self.without_writes, self.complete, self.effects, whole_block, lasting, states).run()

    def _lasting_stores(self, kernel: Function) -> set[Op]:
        """The stores that nothing overwrites, if the kernel has one output. With more, any of them may go unused."""
        body = list(kernel.body.walk())
        writes = [op for op in body if op.kind in ops.DIFF_WRITES]
        outputs = {tensor_path(kernel, op.operands[0]) for op in writes}
        hidden = (self.gradient_effects(self.preparer.callee(op)) for op in body if op.kind is ops.CALL)
        if len(outputs) != 1 or None in outputs or any(each.writes or (each.custom and each.spills) for each in hidden):
            return set()
        overwrites = Overwrites(kernel, self.access, about=writes)
        return {op for op in writes if op.kind is ops.DIFF_STORE and not overwrites.is_overwritten(op)}


def _hand_derived_view(function: Function, span: Span | None) -> UserError:
    message = (
        f"`{function.name}` takes a `DiffTensorView`, so a second derivative cannot pass through its own derivative"
    )
    return error(message, span, "let kbuild derive it, or load the values first and pass them")


def _rooted(function: Function, path: TensorPath) -> Path:
    return function.parameters[path[0]], *path[1:]


def _underivable(function: Function, direction: Direction, reason: Diagnostic) -> Function:
    builder = Builder(calculus.blank_derivative(function, direction))
    builder.op(ops.UNDERIVABLE, attribute=reason)
    builder.op(ops.RETURN, *([] if builder.function.result is VOID else [zero(builder.function.result)]))
    return builder.function
