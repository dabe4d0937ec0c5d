"""The passes that make a scatter atomic: an update of a tensor's element that several threads may reach.

An update that one atomic operation can make changes before derivatives are made, so that they see that operation. The
rest change afterwards, since a derivative cannot pass through a loop that retries.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from kbuild.compiler.analysis.element_updates import ElementUpdate, are_alike, is_whole, updates_in
from kbuild.compiler.analysis.slices import operands_in
from kbuild.compiler.bounds.lost_updates import Scatter, find_scatters
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.ir import calculus, ops
from kbuild.compiler.ir.nodes import Function, Module, OpKind
from kbuild.compiler.ir.positions import positions_of
from kbuild.compiler.ir.rewriter import callees, reachable, rewrite_module
from kbuild.compiler.lowering import common
from kbuild.compiler.lowering.program import Program
from kbuild.compiler.optimise.canonical import canonical
from kbuild.compiler.passes.atomic_updates import ONE_INSTRUCTION, Allows, AtomicUpdates
from kbuild.compiler.passes.element_copies import CopyElements
from kbuild.compiler.passes.inline import MAX_INLINED_OPS, Inliner, inlined_sizes
from kbuild.compiler.passes.separate_stores import SeparateStores
from kbuild.compiler.passes.tidy import tidy
from kbuild.diagnostics import Diagnostic, Span, error

_Updates = dict[Function, list[ElementUpdate]]  # callees first
_Scatters = dict[Span | None, Scatter]
_TEST_CURE = "test the old value that an atomic operation such as `InterlockedAdd` gives"
_DERIVATIVE_CURE = (
    "only add to the element, or write a `[BackwardDerivative]`. If the subscripts never repeat, load the old value "
    "into a variable first"
)


def make_scatters_atomic(program: Program) -> None:
    """Leaves the scatters that must wait in `program.open_updates`."""
    # No whole kernel tells yet where threads meet in a derivative that is written or called by hand.
    awaited = reachable(calculus.awaited_primals(program.functions()))
    for function in awaited:
        AtomicUpdates(function, _lone_updates(function), _has_derivative, awaits_derivatives=True).apply()
    unexamined = [*awaited, *calculus.hand_written_derivatives(program.functions())]
    for kernel in (each for each in program.kernels() if "." not in each.name):
        if awaited and not is_whole(kernel):
            unexamined.append(kernel)
            continue
        updates = _updates_of([kernel])
        if scatters := _scatters_in(program, kernel, updates):
            done = _make_atomic(program, kernel, updates, scatters, _has_derivative, awaits_derivatives=True)
            program.open_updates |= (scatters.keys() & _spans_of(updates)) - done
    program.open_updates |= _spans_of(_updates_of(unexamined))
    if program.open_updates:
        program.derived_updates = _derived_updates([*program.kernels(), *awaited])


def retry_scatters(program: Program) -> None:
    """Makes the rest of the scatters atomic, most of them with a loop that retries."""
    if not program.open_updates:
        return
    for kernel in sorted(program.kernels(), key=lambda each: "." in each.name):
        if any(op.span in program.open_updates for each in reachable([kernel]) for op in each.body.walk()):
            _retry_scatters_of(program, kernel)


def _retry_scatters_of(program: Program, kernel: Function) -> None:
    updates = _updates_of([kernel])
    if program.open_updates.isdisjoint(_spans_of(updates)):
        return
    found = _scatters_in(program, kernel, updates)
    scatters = {span: each for span, each in found.items() if span in program.open_updates}
    backward = calculus.calculus_of(kernel).derivatives.get("bwd")
    # These derivatives take each thread to have found the element as it was before the launch.
    ordered = {
        span
        for span, each in scatters.items()
        if span in program.derived_updates or (backward and not each.paths.isdisjoint(backward.first_values))
    }
    for span, each in scatters.items():
        # Other elements, such as those of a ragged row, are mostly a thread's own, even where that is not proved.
        if span in ordered and each.depends_on_data and each.is_likely_shared and not positions_of(kernel):
            message = f"this update has no derivative where threads choose the same element of `{each.name}`"
            raise error(message, span, _DERIVATIVE_CURE)

    def allows(update: ElementUpdate, combiner: OpKind | None) -> bool:
        """What is left out here is refused, when building or at a launch that would get it wrong."""
        return update.span not in ordered and (scatters[update.span].depends_on_data or combiner is not None)

    _make_atomic(program, kernel, updates, scatters, allows, awaits_derivatives=False)


def _has_derivative(update: ElementUpdate, combiner: OpKind | None) -> bool:
    return combiner is ops.ADD if update.is_in_diff_view else combiner in ONE_INSTRUCTION


def _updates_of(roots: Iterable[Function]) -> _Updates:
    return {function: updates_in(function) for function in reachable(roots)}


def _spans_of(updates: _Updates) -> set[Span | None]:
    return {update.span for each in updates.values() for update in each}


def _lone_updates(function: Function) -> list[ElementUpdate]:
    """The updates of a DiffTensorView that no other statement of the function accesses."""
    updates = [each for each in updates_in(function) if each.is_in_diff_view]
    used = operands_in(function.body.ops)  # an `inout` argument is also loaded once for nothing
    accesses = [op for op in function.body.walk() if op.kind in ops.DIFF_WRITES or not used.isdisjoint(op.results)]
    accesses = [op for op in accesses if op.kind in ops.DIFF_ACCESSES]

    def is_lone(update: ElementUpdate) -> bool:
        own = {op for each in updates if each.span == update.span for op in each.accesses}
        return all(op in own for op in accesses if are_alike(op.operands[:1], update.place[:1], []))

    return list(filter(is_lone, updates))


def _derived_updates(roots: Iterable[Function]) -> set[Span | None]:
    """Where the functions update a DiffTensorView in code whose derivative kbuild makes."""
    pending = [each for each in roots if calculus.calculus_of(each).automatic]
    seen, found = set[Function](), set[Span | None]()
    for function in pending:
        if function not in seen and "bwd" not in calculus.calculus_of(function).custom:
            seen.add(function)
            found |= {each.span for each in updates_in(function) if each.is_in_diff_view}
            pending += callees(function)
    return found


def _scatters_in(program: Program, kernel: Function, updates: _Updates) -> _Scatters:
    """A simplified copy of the kernel tells where threads may meet."""
    positions = positions_of(kernel)
    if not any(updates.values()) or (positions and not any(map(positions.is_shared, positions.slices))):
        return {}
    copies: dict[Function, Function] = {}
    for function, own in updates.items():
        # A callee's store would not tell which of its calls is the scatter.
        calls = [each for each in own if each.is_call]
        is_changed = calls or any(copies[callee] is not callee for callee in callees(function))
        copies[function] = CopyElements(function, copies, calls).run() if is_changed else function
    copies[kernel] = replace(copies[kernel], exported=True)  # or one that only host code launches would be dropped
    copy = Program(Module(list(copies.values())), program.options)
    for simplify in (common.localise_statics, common.keep_primal, common.promote_variables):
        simplify(copy)
    simplified = rewrite_module(copy.module, SeparateStores).functions[-1]
    if facts := canonical(simplified, keep_returns=True):
        return find_scatters(facts)
    if inlined_sizes()(simplified) > MAX_INLINED_OPS // 2:
        return {}
    # Without the canonical form less can be proved, so only an element that data chooses counts.
    found = find_scatters(Facts(tidy(Inliner(lambda callee, arguments: True).inline(simplified))))
    return {span: each for span, each in found.items() if positions or each.is_chosen_by_data}


def _make_atomic(
    program: Program, kernel: Function, updates: _Updates, scatters: _Scatters, allows: Allows, awaits_derivatives: bool
) -> set[Span | None]:
    """Returns where it has made an update atomic."""
    possible = {
        function: AtomicUpdates(function, [each for each in own if each.span in scatters], allows, awaits_derivatives)
        for function, own in updates.items()
    }
    reads = {op.span for each in possible.values() for update in each.updates for op in update.accesses}

    def is_wanted(update: ElementUpdate) -> bool:
        """Another read of the tensor would race with other positions, or be lost to the derivative."""
        must_be_alone = positions_of(kernel) or (awaits_derivatives and update.is_in_diff_view)
        return not must_be_alone or scatters[update.span].reads <= reads

    done = set()
    for function, each in possible.items():
        # This starts afresh, since the callees that it inlines may have changed.
        wanted = AtomicUpdates(function, list(filter(is_wanted, each.updates)), allows, awaits_derivatives)
        wanted.apply()
        done |= {update.span for update in wanted.updates}
    for span, scatter in scatters.items():
        if span in done and not scatter.tests <= reads:
            message = f"this update of `{scatter.name}` is atomic, but the element may change after its test"
            program.warnings.append(Diagnostic(message, span, _TEST_CURE, severity="warning"))
    return done
