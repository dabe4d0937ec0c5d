"""What a backward pass needs of its primal, worked out before any of it is made."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

from kbuild.compiler.analysis.pointers import base_of
from kbuild.compiler.autodiff import partials, tiles
from kbuild.compiler.autodiff.activity import Activity, Graph, carries, spread
from kbuild.compiler.autodiff.gradient_effects import STORES
from kbuild.compiler.autodiff.shared_accesses import variable_of
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import handovers, steering_operands
from kbuild.compiler.ir.nodes import Op, Value
from kbuild.compiler.ir.types import Pointer


def needed_in(code: Sequence[Op], activity: Activity) -> set[Hashable]:
    """The values that reversing these ops needs, and the local and shared variables whose contents it does.

    `code` has the ops at every depth. The answer errs on the side of more.
    """
    return sources_of([node for op in code for node in _needed_by(op, activity)], dependencies_in(code))


def sources_of(nodes: Iterable[Hashable], dependencies: Graph) -> set[Hashable]:
    return set(spread(dict.fromkeys(nodes), dependencies))


def dependencies_in(code: Sequence[Op]) -> Graph:
    """What each value, and the contents of each variable, are computed from."""
    needs: Graph = defaultdict(list)
    for op in code:
        if op.regions:
            for source, target in handovers(op):
                needs[target] += [source, *steering_operands(op)]
        elif op.kind in STORES:
            needs[contents_of(op.operands[0])] += op.operands
        elif op.kind is ops.LOAD:
            needs[op.result] += [contents_of(op.operands[0]), op.operands[0]]
        elif op.kind is ops.RECOMPUTED:
            needs[op.result].append(op.operands[1])
        elif op.results:  # an address depends on its indices, and not on the contents that its base stands for
            base = base_of(op.result) if op.kind in ops.ADDRESS_STEPS else None
            needs[op.result] += [each for each in op.operands if each is not base]
    return needs


def contents_of(pointer: Value) -> Hashable:
    """The node for the contents of the local or shared variable that it leads into."""
    return variable_of(pointer) or base_of(pointer)


def _needed_by(op: Op, activity: Activity) -> Iterator[Hashable]:
    """What steers the op or gives it an address, and what its own derivative reads."""
    kind, operands = op.kind, op.operands
    if kind is ops.CALL or kind is ops.TEXT:
        yield from (contents_of(each) if isinstance(each.type, Pointer) else each for each in operands)
    elif kind in tiles.DERIVED:
        yield from (each for each in operands if not isinstance(each.type, Pointer))
    elif op.regions or kind is ops.SELECT:
        yield from steering_operands(op) if op.regions else operands[:1]
    elif kind in ops.ADDRESS_STEPS or kind is ops.EXTRACT:
        yield from operands[1:]
    elif kind in (ops.TENSOR_ELEMENT, *ops.ON_DIFF_VIEWS) or kind.cooperates:
        yield from (each for each in operands if not carries(each))
    if (kind.partials or partials.is_collective(op)) and op.result in activity.varied:
        for operand, formula in partials.dependencies(op):
            yield from partials.inputs(op, formula) if operand in activity.varied else ()
