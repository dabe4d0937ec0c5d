"""The passes that keep subscripts in range."""

from __future__ import annotations

from collections.abc import Sequence

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.paths import name_at
from kbuild.compiler.analysis.pointers import tensor_of
from kbuild.compiler.analysis.uniformity import inputs_of
from kbuild.compiler.bounds.checks import Stopping, Tolerating
from kbuild.compiler.bounds.extents import row_extents
from kbuild.compiler.bounds.lost_updates import find_updates, warn_of_updates
from kbuild.compiler.bounds.proof import Proof, prove
from kbuild.compiler.bounds.subscripts import Subscript, Subscripts
from kbuild.compiler.bounds.verdict import verdict_of, with_layer_sizes, without_proof
from kbuild.compiler.indices.accesses import tensor_uses
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Constant, Function, Value, pointee
from kbuild.compiler.ir.positions import positions_of
from kbuild.compiler.ir.rewriter import callees, reachable
from kbuild.compiler.ir.types import Pointer, Tensor, Type
from kbuild.compiler.lowering.program import DeviceProgram, Program
from kbuild.compiler.optimise.form import Form, form_of
from kbuild.compiler.passes.inline import MAX_INLINED_OPS, Choice, Inliner, inlined_sizes
from kbuild.compiler.passes.tidy import tidy


def find_row_extents(program: Program) -> None:
    """Tells each plain function's entry point which rows the function would use only in part."""
    for kernel in program.kernels():
        positions = positions_of(kernel)
        if positions and positions.has_views and not positions.model and "." not in kernel.name:
            for (path, at), extent in row_extents(kernel).items():
                sizes = [(name_at(kernel, other), its) for other, its in extent.sizes]
                positions.extents[name_at(kernel, path), at] = extent.constant, sizes


def prove_subscripts(program: DeviceProgram) -> None:
    """Gives each kernel its verdict, and the optimiser's forms only the checks that the verdict leaves open."""
    if not program.options.checks_bounds:
        return
    for original, kernel in program.kernels.items():
        facts, function = kernel.canonical, kernel.function
        if facts is None:
            kernel.verdict = with_layer_sizes(
                without_proof(function, program.fault_sites), original, program.fault_sites
            )
            continue
        proof = prove(facts, program.options.is_tolerant)
        uses = kernel.form.uses if kernel.form else tensor_uses(facts)
        updates = find_updates(facts, uses or {})
        warn_of_updates(facts, uses or {}, updates, program.warnings)
        # A tolerant kernel reports its own subscripts, since it runs in any case.
        probed = proof._replace(free_of_data={}) if program.options.is_tolerant else proof
        verdict = verdict_of(function, facts, probed, updates, program.fault_sites)
        kernel.verdict = with_layer_sizes(verdict, original, program.fault_sites)
        if kernel.form:
            kernel.form = _with_checks(program, kernel.form, proof)
            kernel.notes += proof.remarks
        if kernel.spread:
            own = prove(kernel.spread.facts, program.options.is_tolerant)
            kernel.spread = _with_checks(program, kernel.spread.assuming(own.condition), own)


def _with_checks(program: DeviceProgram, form: Form, proof: Proof) -> Form | None:
    if not proof.unproved:
        return form
    checker = Tolerating if program.options.is_tolerant else Stopping
    kernel = tidy(checker(form.facts, proof.unproved, program.fault_sites, True, {}).run())
    # A tolerant kernel's subscripts have changed, and with them which tensors are private.
    checked = form_of(Facts(kernel, form.facts.condition, form.facts.threads))
    return checked.assuming(form.condition) if checked else None


def check_subscripts(program: DeviceProgram) -> None:
    """The kernel as it was written runs in any launch, so it checks every subscript."""
    if not program.options.checks_bounds:
        return
    checker = Tolerating if program.options.is_tolerant else Stopping
    inliner, size, done = Inliner(_must_inline(program.options.checked)), inlined_sizes(), dict[Function, Function]()
    for original in reachable(kernel.function for kernel in program.kernels.values()):
        function = original
        calls = [op for op in function.body.walk() if op.kind is ops.CALL]
        if size(function) < MAX_INLINED_OPS // 2 and any(inliner.chosen(op.attribute, op.operands) for op in calls):
            function = tidy(inliner.inline(function))
        facts = Facts(function)
        found = {
            op: [each for each in subscripts if not _is_plainly_in_range(facts, each)]
            for op, subscripts in Subscripts(facts).find().items()
        }
        wanted = {op: subscripts for op, subscripts in found.items() if subscripts}
        is_changed = wanted or any(done[callee] is not callee for callee in callees(function))
        done[original] = checker(facts, wanted, program.fault_sites, False, done).run() if is_changed else function
    for kernel in program.kernels.values():
        kernel.function = done[kernel.function]


def _must_inline(is_checked: bool) -> Choice:
    """Chooses the calls across which it could not be told what a pointer may reach.

    A checked build also names the kernel's own tensor in a fault, and not a callee's parameter.
    """
    offsets = OpSearch(lambda op: op.kind in (ops.OFFSET, ops.ATOMIC, ops.COMPARE_EXCHANGE))

    def holds(whole: Type, kind: type) -> bool:
        return any(isinstance(part, kind) for part in types.contained_types(whole))

    def chosen(callee: Function, arguments: Sequence[Value]) -> bool:
        pointers = [each for each in arguments if holds(each.type, Pointer)]
        places = [pointee(each) for each in arguments if isinstance(each.type, Pointer)]
        gives_pointer = any(holds(each, Pointer) for each in (callee.result, *places))
        if gives_pointer or (is_checked and any(holds(each.type, Tensor) for each in arguments)):
            return True
        return bool(pointers) and (offsets(callee) or any(map(tensor_of, pointers)))

    return chosen


def _is_plainly_in_range(facts: Facts, subscript: Subscript) -> bool:
    """Whether it stays within its array in any launch, as the counter of a loop over that does."""
    if not isinstance(subscript.size, Constant):
        return False
    low, high = facts.ranges.of(subscript.index)
    by_blocks = any(each.op and each.op.kind is ops.BLOCK_INDEX for each in inputs_of([subscript.index]))
    return low >= 0 and high < subscript.size.number and not by_blocks
