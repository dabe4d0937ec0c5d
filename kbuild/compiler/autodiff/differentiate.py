"""Fills in every derivative that a module asks for, and adds `.fwd` and `.bwd` to its differentiable kernels."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from kbuild.compiler.autodiff.differentiator import Differentiator
from kbuild.compiler.autodiff.once import misplaced_once
from kbuild.compiler.autodiff.prepare import differentiable, is_automatic, substituted
from kbuild.compiler.budget import DERIVATIVE_STEPS, DERIVATIVE_STEPS_PER_OP, Budget, spending
from kbuild.compiler.ir import calculus, ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.control import is_stepped
from kbuild.compiler.ir.nodes import Function, FunctionKind, Module, Region
from kbuild.compiler.ir.rewriter import reachable
from kbuild.compiler.options import declared_name
from kbuild.compiler.passes.exits import open_counted_loops
from kbuild.diagnostics import Diagnostic, UserError


def differentiate(
    module: Module,
    is_needed: Callable[[str], bool],
    second_order: Collection[str],
    forwards: Sequence[Function] = (),
    backwards: Sequence[Function] = (),
) -> tuple[Module, list[Diagnostic]]:
    """The new module, and warnings. Raises UserError where a derivative would be lost.

    In a kernel's `.bwd`, that is only a warning unless `is_needed` holds for its name. The kernels that `second_order`
    names get tangent kernels.

    `forwards` and `backwards` are further kernels to export. Like `.fwd` and `.bwd`, they may turn out unavailable.
    """
    size = sum(function.size() for function in {*module.functions, *module.differentiable})
    with spending(Budget(DERIVATIVE_STEPS + DERIVATIVE_STEPS_PER_OP * size, "the derivative of this")):
        roots = [function for function in module.functions if function.exported]
        kernels = [each for each in roots if each.kind is FunctionKind.KERNEL and differentiable(each)]
        differentiator = Differentiator()
        tangents = [differentiator.tangent_kernel(each) for each in kernels if declared_name(each.name) in second_order]
        roots, kernels = roots + tangents, kernels + tangents
        forwards = [*forwards, *(calculus.derivative(kernel, "fwd") for kernel in kernels)]
        backwards = [*backwards, *(calculus.derivative(kernel, "bwd") for kernel in kernels)]
        for function in (*roots, *forwards, *backwards):
            function.exported = True
            differentiator.complete(function)

        errors = _losses(differentiator, [*roots, *(each for each in backwards if is_needed(each.name))])
        warnings = []
        # The rest of the module is still of use, so only a launch of these fails. Most users never want `.fwd`.
        for function in (*forwards, *backwards):
            if reasons := _marked_errors([function]) + _losses(differentiator, [function]):
                _make_unavailable(function, reasons[0])
                warnings += reasons if function in backwards else []
        errors += _marked_errors(roots)
        if errors:
            raise UserError(*dict.fromkeys(errors))
        warnings += _harmless_faults(differentiator, module.differentiable)

        derived = [function for pair in zip(forwards, backwards, strict=True) for function in pair]
        module = replace(module, functions=reachable([*roots, *derived]), differentiable=[])
        for function in module.functions:
            if any(map(is_stepped, function.body.walk())):
                function.body = open_counted_loops(function, is_stepped).body
    return module, [each._replace(severity="warning") for each in dict.fromkeys(warnings)]


def _losses(differentiator: Differentiator, roots: list[Function]) -> list[Diagnostic]:
    return [loss for function in reachable(roots) for loss in differentiator.lost.get(function, ())]


def _harmless_faults(differentiator: Differentiator, functions: list[Function]) -> Iterator[Diagnostic]:
    """What is amiss in these functions, although no gradient is wrong because of it yet."""
    for function in filter(is_automatic, map(substituted, functions)):
        if not calculus.calculus_of(function).generated:
            yield from differentiator.loss_errors(function)
        if function.kind is FunctionKind.KERNEL:
            yield from (spill.diagnostic for spill in differentiator.losses(function).spills)
            yield from misplaced_once(function)


def _marked_errors(roots: list[Function]) -> list[Diagnostic]:
    marks = (ops.UNDERIVABLE, ops.UNREPEATABLE)
    return [op.attribute for function in reachable(roots) for op in function.body.walk() if op.kind in marks]


def _make_unavailable(kernel: Function, reason: Diagnostic) -> None:
    kernel.body = Region(*kernel.parameters)
    builder = Builder(kernel)
    builder.span = reason.span
    builder.op(ops.UNAVAILABLE, attribute=f"{reason.message}; {reason.help}")
    builder.op(ops.RETURN)
