"""Where a kernel's result may depend on the order in which its threads make their atomic operations."""

from __future__ import annotations

from typing import NamedTuple

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.analysis.pointers import source_of
from kbuild.compiler.indices.accesses import tensor_uses
from kbuild.compiler.indices.dependence import Dependence
from kbuild.compiler.indices.launch import AXES, extent_of
from kbuild.compiler.indices.terms import Term, all_of
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Function, Op, SharedVariable, Value
from kbuild.compiler.ir.rewriter import reachable
from kbuild.compiler.optimise.canonical import canonical


class Hazard(NamedTuple):
    """The order matters, unless the tensor is absent or the launch is safe."""

    reason: str  # with no line in it, lest a comment's edit change the code
    tensor: TensorPath | None
    is_safe: Term
    scalar_size: int = 0  # where the kernel only adds floats to the tensor, so that replicas of it could fix the order
    element_size: int = 0


def _is_atomic(op: Op) -> bool:
    if op.kind is ops.TEXT:
        return bool(op.attribute.has_atomics)
    return op.kind is ops.ATOMIC or op.kind is ops.COMPARE_EXCHANGE


def find_hazards(kernel: Function) -> list[Hazard]:
    if not OpSearch(_is_atomic)(kernel):
        return []
    facts = canonical(kernel)
    body = [op for function in reachable([facts.function if facts else kernel]) for op in function.body.walk()]
    used = {operand for op in body for operand in op.operands}
    remaining = dict.fromkeys(filter(_is_atomic, body))
    hazards = []
    if facts and (uses := tensor_uses(facts)):
        for use in (use for use in uses.values() if not use.escapes):
            atomics = [access.op for access in use.accesses if access.op in remaining]
            if action := _order_dependent_action(atomics, used):
                is_safe = Dependence(facts, use.accesses).threads_never_meet
                is_sum = use.only_added and use.scalar in (types.FLOAT, types.DOUBLE)
                sizes = [types.layout(each).size for each in (use.scalar, use.type.element) if is_sum]
                reason = f"several threads may {action} one element of `{use.name}`"
                hazards.append(Hazard(reason, use.path, is_safe, *sizes))
            for op in atomics:
                del remaining[op]
    elsewhere: dict[SharedVariable | None, list[Op]] = {}
    for op in remaining:
        source = None if op.kind is ops.TEXT else source_of(op.operands[0])
        elsewhere.setdefault(source.attribute if source and source.kind is ops.SHARED else None, []).append(op)
    for shared, atomics in elsewhere.items():
        if action := _order_dependent_action(atomics, used):
            place, index = (f"`{shared.name}`", ops.THREAD_INDEX) if shared else ("some tensor", ops.GLOBAL_INDEX)
            is_safe = all_of(extent_of((index, axis)).at_most(1) for axis in AXES)
            hazards.append(Hazard(f"several threads may {action} one element of {place}", None, is_safe))
    return hazards


def _order_dependent_action(atomics: list[Op], used: set[Value]) -> str | None:
    """What they do to one place, if any order of them need not give the same."""
    for op in atomics:
        if op.kind is ops.TEXT:
            return "use atomics in `__intrinsic_asm` on"
        if op.kind is ops.COMPARE_EXCHANGE or op.attribute is None:
            return "exchange"
        if op.result in used:
            return "use what an atomic operation found in"
        if op.attribute is ops.ADD and types.has_floats(op.result.type):
            return "add floats to"
    return "make different atomic operations on" if len({op.attribute for op in atomics}) > 1 else None
