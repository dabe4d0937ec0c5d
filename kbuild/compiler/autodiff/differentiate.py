"""Fills in every derivative that a module asks for, and adds `.fwd` and `.bwd` to its differentiable kernels."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from itertools import cycle

from kbuild.compiler.analysis.access import Access, AccessAnalysis, TensorAccess, Use
from kbuild.compiler.analysis.effects import Effects
from kbuild.compiler.analysis.paths import may_overlap, tensor_of
from kbuild.compiler.analysis.pointers import origin_of
from kbuild.compiler.autodiff import transpose
from kbuild.compiler.autodiff.activity import Activity, Conduct
from kbuild.compiler.autodiff.forward import Forward
from kbuild.compiler.autodiff.overwrites import ForwardCells, MarkHazards, Overwrites
from kbuild.compiler.autodiff.prepare import Preparer, differentiable, is_automatic, substituted
from kbuild.compiler.autodiff.replay import Quiet
from kbuild.compiler.autodiff.reverse import Reverse
from kbuild.compiler.ir import calculus, ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Direction, Effect, Function, FunctionKind, Module, Op, Region, Value, zero
from kbuild.compiler.ir.rewriter import callees, reachable
from kbuild.compiler.ir.types import VOID, Role, Struct, contained_types, has_floats
from kbuild.compiler.passes.exits import remove_exits
from kbuild.compiler.passes.primal import KeepPrimal
from kbuild.diagnostics import Diagnostic, UserError, error

_NAMES: dict[Direction, str] = {"fwd": "forward", "bwd": "backward"}


def differentiate(module: Module) -> tuple[Module, list[Diagnostic]]:
    """The new module, and warnings. Raises UserError where a derivative would be lost."""
    roots = [function for function in module.functions if function.exported]
    kernels = [function for function in roots if function.kind is FunctionKind.KERNEL and differentiable(function)]
    derived = [calculus.derivative(kernel, direction) for kernel in kernels for direction in _NAMES]
    differentiator = _Differentiator()
    for function in (*roots, *derived):
        differentiator.complete(function)
    found = differentiator.errors
    # No gradient is wrong because of these, or none yet.
    harmless = [spill.diagnostic for kernel in kernels for spill in differentiator.conduct(kernel).spills]
    for function in map(substituted, module.differentiable):
        if is_automatic(function) and not calculus.calculus_of(function).generated:
            harmless += differentiator.losses(function)
    warnings = [each._replace(severity="warning") for each in harmless]
    for function, direction in zip(derived, cycle(_NAMES)):
        function.exported = True
        # The rest of the module is still of use, so only a launch of this one fails.
        if reasons := _refusals([function]):
            _make_unavailable(function, reasons[0])
            warnings += [reason._replace(severity="warning") for reason in reasons if direction == "bwd"]
    if found := [*found, *_refusals(roots)]:
        raise UserError(*dict.fromkeys(found))
    return replace(module, functions=reachable([*roots, *derived]), differentiable=[]), list(dict.fromkeys(warnings))


def _refusals(roots: list[Function]) -> list[Diagnostic]:
    marks = (ops.UNDERIVABLE, ops.UNREPEATABLE)
    return [op.attribute for function in reachable(roots) for op in function.body.walk() if op.kind in marks]


def _make_unavailable(kernel: Function, reason: Diagnostic) -> None:
    kernel.body = Region(*kernel.parameters)
    builder = Builder(kernel)
    builder.span = reason.span
    builder.op(ops.UNAVAILABLE, attribute=f"{reason.message}; {reason.help}")
    builder.op(ops.RETURN)


class _Differentiator:
    def __init__(self) -> None:
        self.effects = Effects()
        self.preparer = Preparer(self.effects)
        self.errors: list[Diagnostic] = []
        self.accesses = AccessAnalysis(Module())
        self._completed: dict[Function, bool] = {}  # False while it is under way
        self.activity = cache(self._activity)
        self.conduct = cache(self._conduct)
        self.own_conduct = cache(self._own_conduct)
        self.quiet = cache(self._quiet)
        self.opaque = cache(self._opaque)

    def complete(self, function: Function) -> None:
        """Gives a body to it, and to all that it calls."""
        if function in self._completed:
            if not self._completed[function]:
                raise error(f"the derivative `{function.name}` is defined in terms of itself", function.span)
            return
        self._completed[function] = False
        made = self._derive(*function.derived_from) if function.derived_from else function
        for callee in callees(made):
            self.complete(callee)
        if made is not function:
            function.body = self.preparer.tidy(made).body
        self._completed[function] = True

    def _ready(self, function: Function) -> None:
        """A primal's substitutes count among its callees."""
        self.complete(function)
        for each in reachable([function]):
            if substituted(each) is not each:
                self.complete(substituted(each))

    def losses(self, function: Function) -> list[Diagnostic]:
        """Unread, a plain tensor is only a by-product, unless it is all that the kernel makes."""
        activity, conduct = self.activity(function), self.own_conduct(function)
        if function.kind is FunctionKind.KERNEL and not (conduct.writes or conduct.custom):
            return activity.errors + [spill.diagnostic for spill in activity.spills]
        tensors = self._access(self.preparer.prepared(function)).tensors if activity.spills else ()
        reread = [
            each.path
            for each in tensors
            if Use.LOAD in each.usage.use and each.usage.stored and has_floats(each.element)
        ]
        return activity.errors + [
            spill.diagnostic for spill in activity.spills if any(may_overlap(spill.tensor, path) for path in reread)
        ]

    def _activity(self, function: Function) -> Activity:
        self._ready(function)
        return Activity(function, self.preparer.prepared(function), self.preparer.callee, self.conduct)

    def _access(self, function: Function) -> Access:
        self.accesses.add(reachable([function]))
        return self.accesses.of(function)

    def _conduct(self, function: Function) -> Conduct:
        conduct = self.own_conduct(function)
        if not is_automatic(function):
            return conduct
        activity = self.activity(function)
        return conduct._replace(leaks=activity.leaks, spills=tuple(dict.fromkeys(activity.spills)))

    def _own_conduct(self, function: Function) -> Conduct:
        described = calculus.calculus_of(function)
        if described.constant:
            return Conduct()
        inner = [self.own_conduct(substituted(callee)) for callee in callees(function)]
        body = list(function.body.walk())
        stores = [op for op in body if op.kind in (ops.STORE, ops.ATOMIC) and has_floats(op.operands[1].type)]
        return Conduct(
            any(op.kind is ops.DIFF_LOAD for op in body) or any(each.reads for each in inner),
            any(op.kind is ops.DIFF_STORE for op in body) or any(each.writes for each in inner),
            bool(described.custom) or any(each.custom for each in inner),
            any(tensor_of(op.operands[0]) or origin_of(op.operands[0]) is ops.SHARED for op in stores)
            or any(each.stores_floats for each in inner),
        )

    def _quiet(self, function: Function) -> Function:
        self.complete(function)
        return self.preparer.tidy(Quiet(self.preparer.tidy(function), self.quiet).run())

    def _derive(self, function: Function, direction: Direction) -> Function:
        described = calculus.calculus_of(function)
        if direction in described.custom:
            return described.custom[direction]
        if substituted(function) is not function:
            return self._derive(substituted(function), direction)
        self._ready(function)
        if described.constant:
            return self._constant(function, direction)
        if described.custom and (not described.automatic or self.activity(function).errors):
            return self._transposed(function, direction)
        if function.derived_from and self._touches_gradients(function):
            message = "kbuild cannot differentiate a derivative that reads or writes a `DiffTensorView`"
            return self._refusal(
                function, direction, Diagnostic(message, function.span, "load the values first, and pass them")
            )
        self.errors += self.losses(function)
        activity = self.activity(function)
        prepared = self.preparer.prepared(function)
        if direction == "fwd":
            return Forward(function, prepared, activity).run()
        loops: set[Op] = set()
        if self.preparer.shares(function) or any(
            each.usage.loaded and each.usage.stored for each in self._tensors(function)
        ):
            prepared, loops = self._guard_overwrites(prepared)
            activity = Activity(function, prepared, self.preparer.callee, self.conduct)
        return Reverse(function, prepared, activity, self.quiet, self.effects, loops).run()

    def _tensors(self, function: Function) -> list[TensorAccess]:
        return [each for each in self._access(function).tensors if not each.is_gradient]

    def _touches_gradients(self, function: Function) -> bool:
        return any(each.is_gradient and each.usage.use for each in self._access(function).tensors)

    def _guard_overwrites(self, prepared: Function) -> tuple[Function, set[Op]]:
        def body_of(call: Op) -> Function | None:
            callee = self.preparer.callee(call)
            if not self.effects.of(call) or calculus.calculus_of(callee).custom:
                return None
            return self.preparer.prepared(callee) if is_automatic(callee) else self.opaque(call.attribute)

        def analysed(function: Function) -> Overwrites:
            return Overwrites(function, lambda call: self._access(call.attribute))

        prepared = self.preparer.inline(prepared, body_of)
        overwrites = analysed(prepared)
        if cells := overwrites.cells():
            prepared = self.preparer.tidy(ForwardCells(prepared, cells).run())
            overwrites = analysed(prepared)
        hazards = overwrites.hazards()
        # What is left of a forwarded load reads only the element's first value.
        forwarded = overwrites.cells() if cells else {}
        marker = MarkHazards(
            prepared, {op: why for op, why in hazards.items() if op not in forwarded}, overwrites.replayed_from_start
        )
        return marker.run(), marker.loops

    def _opaque(self, function: Function) -> Function:
        """A copy to inline, through which no derivative passes."""
        inner = {callee: self.opaque(callee) for callee in callees(function)}
        plain = KeepPrimal(function, inner).run()
        wrapper = replace(plain, body=Region(*(Value(each.type, each.name) for each in plain.parameters)))
        builder = Builder(wrapper)
        builder.op(ops.RETURN, *builder.call(plain, *(builder.value(ops.DETACH, each) for each in wrapper.parameters)))
        body = self.preparer.tidy(remove_exits(self.preparer.tidy(plain)))
        return self.preparer.inline(wrapper, lambda call: body if call.attribute is plain else None)

    def _constant(self, function: Function, direction: Direction) -> Function:
        builder = Builder(calculus.blank_derivative(function, direction))
        results = [zero(port.type) for port in transpose.wanted_ports(function, direction)]
        if direction == "fwd":
            inputs = builder.function.parameters[: len(calculus.inputs(function))]
            results[:0] = calculus.unpack(
                builder, builder.call(self._by_value(function), *inputs), len(calculus.outputs(function))
            )
        builder.op(ops.RETURN, *calculus.pack(builder, results))
        return builder.function

    def _by_value(self, function: Function) -> Function:
        return self.preparer.by_value(function, (True,) * len(function.parameters))

    def _transposed(self, function: Function, direction: Direction) -> Function:
        (other,) = calculus.calculus_of(function).custom.values()
        self.complete(other)
        parts = [part for parameter in function.parameters for part in contained_types(parameter.type)]
        pure = not self._acts(other)
        size = sum(transpose.components(port.type) for port in transpose.wanted_ports(function, direction))
        if (
            pure
            and size <= transpose.MAX_COMPONENTS
            and not any(isinstance(part, Struct) and part.role is Role.DIFF_TENSOR for part in parts)
        ):
            return transpose.transposed(function, self._by_value(function), direction)
        attribute = f"[{_NAMES[direction].title()}Derivative]"
        reason = Diagnostic(
            f"`{function.name}` has no {_NAMES[direction]} derivative", function.span, f"give it a `{attribute}`"
        )
        return self._refusal(function, direction, reason)

    def _acts(self, function: Function) -> bool:
        """Whether it changes more than variables."""
        acting = (ops.ATOMIC, ops.COMPARE_EXCHANGE, ops.ACCUMULATE, ops.DIFF_STORE, ops.SHARED, ops.PRINT)
        return any(
            op.kind in acting
            or Effect.COOPERATES in op.kind.effects
            or (op.kind is ops.STORE and tensor_of(op.operands[0]))
            for each in reachable([function])
            for op in each.body.walk()
        )

    def _refusal(self, function: Function, direction: Direction, reason: Diagnostic) -> Function:
        builder = Builder(calculus.blank_derivative(function, direction))
        builder.op(ops.UNDERIVABLE, attribute=reason)
        builder.op(ops.RETURN, *([] if builder.function.result is VOID else [zero(builder.function.result)]))
        return builder.function
