"""Whether the iterations of a `for` may be differentiated in their own order, so that it needs no reversal.

    for (i = thread; i < n; i += threads) { total += x[i] * x[i]; y[i] = sin(x[i]); }

An iteration passes no derivative to another here. `total` is only added to, so its adjoint is the same
in every iteration, and each iteration stores elements of its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.paths import may_overlap, path_of
from kbuild.compiler.analysis.pointers import subscripts_of
from kbuild.compiler.analysis.slices import values_within
from kbuild.compiler.analysis.uniformity import inputs_of
from kbuild.compiler.autodiff.activity import Activity
from kbuild.compiler.autodiff.footprints import synchronises
from kbuild.compiler.autodiff.gradient_effects import STORES
from kbuild.compiler.indices.affine import Affine
from kbuild.compiler.indices.dependence import Dependence
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.terms import TRUE
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import carried, handovers, is_stepped
from kbuild.compiler.ir.nodes import Function, Op, Region, Value
from kbuild.compiler.ir.types import has_floats

# For each op that can add to a sum, the positions in which the sum may stand.
_ADDING = {ops.ADD: ([0], [1]), ops.SUM: ([0], [1]), ops.SUB: ([0],), ops.FMA: ([2],), ops.SELECT: ([1, 2],)}
_MAX_PAIRS = 10_000


class _Access(NamedTuple):
    op: Op
    subscripts: tuple[Affine, ...]


def subscripted(facts: Facts, op: Op, subscripts: Sequence[Value]) -> _Access:
    return _Access(op, tuple(map(facts.affines.of, subscripts)))


class Order(Enum):
    """In which the derivatives of a loop's iterations must run."""

    ANY = auto()
    BY_STORES = auto()  # reversed only in case an iteration stores what another loads or stores
    REVERSED = auto()


def order_of_derivatives(loop: Op, activity: Activity) -> Order:
    """The loop is prepared, and changes no variable from outside it."""
    iteration = _Iteration(loop, activity)
    if not (all(map(iteration.only_sums, carried(loop))) and iteration.hides_nothing()):
        return Order.REVERSED
    if iteration.owns_its_stores():
        return Order.ANY
    return Order.REVERSED if OpSearch(synchronises)(loop) else Order.BY_STORES


class Iterations:
    """Tells the elements of a `for`'s iterations apart."""

    def __init__(self, loop: Op) -> None:
        self.loop = loop
        self.body = list(loop.regions[0].walk())
        inside = {each for each in values_within(loop) if not each.made_by(*ops.LAUNCH_INDICES)}
        # The host tests nothing here, so these facts know none of the function's parameters.
        alone = Function("loop", Region())
        alone.body.ops = [*_pure_ops_before([loop, *self.body]), loop]
        self.facts = Facts(alone)
        self.is_invariant = cache(lambda value: inside.isdisjoint(inputs_of([value])))

    def never_share(self, accesses: Sequence[_Access], loops: Iterable[Op]) -> bool:
        """Whether these accesses only reach one element in one iteration of each of these `for`s."""
        dependence = Dependence(self.facts, accesses, self.is_invariant)
        return all(dependence.gives(loop.regions[0].arguments[0]) for loop in loops) and dependence.condition == TRUE


class _Iteration(Iterations):
    def __init__(self, loop: Op, activity: Activity) -> None:
        super().__init__(loop)
        self.activity = activity
        calls = [op for op in self.body if op.kind is ops.CALL and activity.is_active(op)]
        self.callee_effects = [activity.gradient_effects_of(activity.callee_of(call)) for call in calls]
        consumers = (ops.CALL, *ops.DIFF_WRITES, *STORES)
        self.consumed = {each for op in self.body if op.kind in consumers for each in op.operands}
        self.sources: defaultdict[Value, list[Value]] = defaultdict(list)
        for op in filter(lambda op: op.regions, [loop, *self.body]):
            for source, target in handovers(op):
                self.sources[target].append(source)

    def only_sums(self, total: Value) -> bool:
        """Whether its derivative, if it has one, reaches the next iteration unscaled and goes nowhere else.

        Unlike a reduction, the value itself may be compared or used without its derivative.
        """
        if total not in self.activity.varied:
            return True
        chain, pending = {total}, [total]
        for value in pending:
            for target in self.activity.flows.get(value, ()):
                if isinstance(target, Value) and target not in chain and target not in self.loop.results:
                    chain.add(target)
                    pending.append(target)

        def keeps(value: Value) -> bool:
            if value in self.sources:  # `total` is first given its initial value
                return chain.issuperset(self.sources[value][value is total :])
            positions = [at for at, each in enumerate(value.op.operands if value.op else ()) if each in chain]
            return value.op is not None and positions in _ADDING.get(value.op.kind, ())

        return chain.isdisjoint(self.consumed) and all(map(keeps, chain))

    def hides_nothing(self) -> bool:
        """A callee's stores cannot be told apart."""
        return not any(each.writes or each.custom for each in self.callee_effects)

    def owns_its_stores(self) -> bool:
        stores = [subscripted(self.facts, op, subscripts_of(op)) for op in self.body if op.kind in ops.DIFF_WRITES]
        if not stores:
            return True
        loads = [subscripted(self.facts, op, subscripts_of(op)) for op in self.body if op.kind is ops.DIFF_LOAD]
        # A caller may pass one tensor twice. But iterations that are dealt out among threads have no order to rely on.
        trusts_names = is_stepped(self.loop) and _follows_thread(self.loop.operands[0])
        callees_load = any(each.reads for each in self.callee_effects)
        if (callees_load and not trusts_names) or len(stores) * len(stores + loads) > _MAX_PAIRS:
            return False
        return not OpSearch(synchronises)(self.loop) and all(
            self.never_share([store, other], [self.loop])
            for store in stores
            for other in stores + loads
            if not (store.op.kind is other.op.kind is ops.DIFF_ADD)
            and (may_overlap(path_of(store.op.operands[0]), path_of(other.op.operands[0])) or not trusts_names)
        )


def _pure_ops_before(code: list[Op]) -> list[Op]:
    """Those outside the code that its integers and addresses are computed by, each after its operands'."""
    inside, found = set(code), dict[Op, None]()

    def visit(op: Op) -> None:
        for maker in (each.op for each in op.operands if not has_floats(each.type)):
            if maker and maker.kind.is_pure and maker not in inside and maker not in found:
                visit(maker)
                found[maker] = None

    for op in code:
        visit(op)
    return list(found)


def _follows_thread(value: Value) -> bool:
    """Whether it is computed from a thread's index, also through a call or memory."""
    is_index = OpSearch(lambda op: op.kind in ops.LAUNCH_INDICES)
    makers = [each.op for each in inputs_of([value]) if each.op]
    return any(is_index(op) or any(map(_follows_thread, op.operands)) for op in makers)
