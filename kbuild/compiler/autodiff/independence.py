"""Whether the turns of a `for` may be differentiated in their own order, so that it needs no reversal.

    for (i = thread; i < n; i += threads) { total += x[i] * x[i]; y[i] = sin(x[i]); }

A turn passes no derivative to another here. `total` is only added to, so its adjoint is the same in every turn, and
each turn stores elements of its own.
"""

from __future__ import annotations

from collections import defaultdict
from functools import cache
from typing import NamedTuple

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.paths import Path, may_overlap, path_of
from kbuild.compiler.autodiff.activity import Activity
from kbuild.compiler.autodiff.gradient_effects import STORES, memory_of
from kbuild.compiler.indices.affine import Affine, Affines, subscript_form
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import carried, handovers, is_loop, is_stepped
from kbuild.compiler.ir.nodes import Op, Value

# For each op that can add to a sum, the positions in which the sum may stand.
_ADDING = {ops.ADD: ([0], [1]), ops.SUM: ([0], [1]), ops.SUB: ([0],), ops.FMA: ([2],), ops.SELECT: ([1, 2],)}
_MAX_PAIRS = 10_000


class _Access(NamedTuple):
    tensor: Path
    telling: dict[int, Affine]  # by dimension, the subscripts that tell which turn it is


def has_independent_turns(loop: Op, activity: Activity) -> bool:
    """The loop is prepared, and changes no variable from outside it."""
    turn = _Turn(loop, activity)
    return all(map(turn.only_sums, carried(loop))) and turn.hides_nothing() and turn.owns_its_stores()


class _Turn:
    def __init__(self, loop: Op, activity: Activity) -> None:
        self.loop, self.activity = loop, activity
        self.counter = loop.regions[0].arguments[0]
        self.body = list(loop.regions[0].walk())
        self.calls = [op for op in self.body if op.kind is ops.CALL and activity.is_active(op)]
        self.consumed = {each for op in self.body if op.kind in (ops.CALL, ops.DIFF_STORE) for each in op.operands}
        self.sources: defaultdict[Value, list[Value]] = defaultdict(list)
        self.inside = {result for op in self.body for result in op.results}
        for op in filter(lambda op: op.regions, [loop, *self.body]):
            self.inside.update(*(region.arguments for region in op.regions))
            for source, target in handovers(op):
                self.sources[target].append(source)
        self.affines = Affines()
        self.is_invariant = cache(self._is_invariant)
        self.tells_threads_apart = cache(self._tells_threads_apart)
        self._indexing = OpSearch(lambda op: op.kind is ops.THREAD_INDEX or op.kind is ops.BLOCK_INDEX)

    def only_sums(self, total: Value) -> bool:
        """Whether its derivative, if it has one, reaches the next turn unscaled and goes nowhere else."""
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
        """A callee's stores cannot be told apart, and an inner loop that is reversed disturbs shared memory."""
        effects = [self.activity.gradient_effects_of(self.activity.callee_of(call)) for call in self.calls]
        fills_shared = OpSearch(
            lambda op: op.kind is ops.TEXT or (op.kind in STORES and bool(memory_of(op.operands[0])))
        )
        inner = [op for op in self.body if is_loop(op) and self.activity.is_active(op)]
        return not any(each.writes or each.custom for each in effects) and not any(map(fills_shared, inner))

    def owns_its_stores(self) -> bool:
        stores = [self._access(op, op.operands[2:]) for op in self.body if op.kind is ops.DIFF_STORE]
        if not stores:
            return True
        loads = [self._access(op, op.operands[1:]) for op in self.body if op.kind is ops.DIFF_LOAD]
        # A caller may pass one tensor twice. But turns that are dealt out among threads have no order to rely on.
        trusts_names = is_stepped(self.loop) and self.tells_threads_apart(self.loop.operands[0])
        callees_load = any(
            self.activity.gradient_effects_of(self.activity.callee_of(call)).reads for call in self.calls
        )
        if (callees_load and not trusts_names) or len(stores) * len(stores + loads) > _MAX_PAIRS:
            return False
        return not OpSearch(lambda op: op.kind is ops.BARRIER or op.kind is ops.WAVE_SYNC)(self.loop) and all(
            self._only_meet_in_one_turn(store, other)
            for store in stores
            for other in stores + loads
            if may_overlap(store.tensor, other.tensor) or not trusts_names
        )

    def _access(self, op: Op, subscripts: tuple[Value, ...]) -> _Access:
        forms = dict(enumerate(subscript_form(self.affines, each) for each in subscripts))
        telling = {
            dimension: form
            for dimension, form in forms.items()
            if [atom for atom, _ in form.terms if not self.is_invariant(atom)] == [self.counter]
        }
        return _Access(path_of(op.operands[0]), telling)

    def _only_meet_in_one_turn(self, one: _Access, other: _Access) -> bool:
        pairs = [(form, other.telling[at]) for at, form in one.telling.items() if at in other.telling]
        return any(
            mine.terms == theirs.terms and abs(mine.constant - theirs.constant) < abs(mine.coefficient(self.counter))
            for mine, theirs in pairs
        )

    def _is_invariant(self, value: Value) -> bool:
        op = value.op
        return value not in self.inside or (
            op is not None and op.kind.is_pure and all(map(self.is_invariant, op.operands))
        )

    def _tells_threads_apart(self, value: Value) -> bool:
        op = value.op
        return op is not None and (self._indexing(op) or any(map(self.tells_threads_apart, op.operands)))
