"""The primal side of reverse mode: it runs ops again, and keeps the values that the way back will need."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kbuild.compiler.analysis.effects import Effects
from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.autodiff.activity import Activity
from kbuild.compiler.autodiff.adjoints import Adjoints
from kbuild.compiler.autodiff.derivation import Derivation
from kbuild.compiler.autodiff.gradient_effects import STORES
from kbuild.compiler.autodiff.long_sums import LongSums
from kbuild.compiler.autodiff.replay import replay, unrepeatable_atomic
from kbuild.compiler.autodiff.shared_accesses import variable_of
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, Op, Region, SharedVariable, Value, zero
from kbuild.compiler.ir.types import Scalar, Type


class Recomputation(Derivation):
    """The state that reverse.py shares with loops.py: the primal's values, their adjoints, and their variables."""

    direction = "bwd"

    def __init__(
        self,
        activity: Activity,
        without_writes: Callable[[Function], Function],
        effects: Effects,
        whole_block: bool,
    ) -> None:
        super().__init__(activity, whole_block)
        prepared = activity.prepared
        self.without_writes = without_writes
        self.effects = effects
        self.skipped: frozenset[SharedVariable] = frozenset()  # the shared variables that a replay leaves as they are
        self.homes = {value: region for region in prepared.body.walk_regions() for value in region.definitions()}
        self.long_sums = LongSums(prepared, self.builder, self._declare_shadow)
        self.adjoints = Adjoints(self.builder, self.long_sums, self.varied, self.homes, self._declare_shadow, self.get)
        # A function's body and a loop's each have a prologue, for the variables of all the arms in them.
        self.prologues: dict[Region, Region] = {}
        self.prologue = Region()
        self.finished_arms: dict[Region, Region] = {}  # the forward copy of each arm that we are now outside of
        self.kept: dict[Value, Value] = {}
        self._has_barrier = OpSearch(lambda op: op.kind in ops.BARRIERS)
        self._has_wave_sync = OpSearch(lambda op: op.kind is ops.WAVE_SYNC)

    @contextmanager
    def scope(self, old: Region) -> Iterator[None]:
        outer = self.prologue, dict(self.finished_arms)
        self.prologue = self.prologues[old] = Region()
        with self.builder.inside(Region()) as body:
            yield
        self.builder.splice(self.prologue)
        self.builder.splice(body)
        self.prologue, self.finished_arms = outer

    @contextmanager
    def skipping(self, variables: frozenset[SharedVariable]) -> Iterator[None]:
        outer, self.skipped = self.skipped, variables
        yield
        self.skipped = outer

    def synchronise_like(self, op: Op) -> None:
        """Waits for the threads that the op, or anything in it, waits for."""
        if self._has_barrier(op):
            self.builder.op(ops.BARRIER)
        elif self._has_wave_sync(op):
            self.builder.op(ops.WAVE_SYNC, self.builder.value(ops.ACTIVE_MASK))

    def declare(
        self, type: Type, name: str | None, initial: Value | None = None, prologue: Region | None = None
    ) -> Value:
        with self.builder.inside(prologue or self.prologue):
            return self.builder.variable(type, name, initial)

    def _declare_shadow(self, value: Value, type: Type) -> Value:
        return self.declare(type, value.name and f"d_{value.name}", zero(type), self.prologues[self.homes[value]])

    def keep(self, value: Value) -> Value:
        """A new variable that holds the value, and outlives the arm that sets it."""
        variable = self.declare(value.type, value.name)
        self.builder.store(variable, value)
        return variable

    def get(self, old: Value) -> Value:
        home, op = self.homes.get(old), old.op
        if home not in self.finished_arms or op is None or op.kind is ops.VARIABLE:
            return self.values.get(old, old)
        cheap = not isinstance(old.type, Scalar) or op.kind in (ops.EXTRACT, ops.TENSOR_SIZE) or not op.operands
        if op.kind.is_pure and cheap:
            return self.builder.value(op.kind, *self.operands(op), attribute=op.attribute)
        if old not in self.kept:
            self.kept[old] = self.declare(old.type, old.name, None, self.prologues[home])
            with self.builder.inside(Region()) as saving:
                self.builder.store(self.kept[old], self.values[old])
            self.finished_arms[home].ops[-1:-1] = saving.ops
        return self.builder.load(self.kept[old])

    def operands(self, op: Op) -> list[Value]:
        return [self.get(operand) for operand in op.operands]

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        """Replays an op, and keeps nothing of it."""
        if op.kind is ops.SAVE_SHARED or op.kind is ops.RESTORE_SHARED:
            return ()
        if op.kind in STORES and variable_of(op.operands[0]) in self.skipped:
            return tuple(unrepeatable_atomic(self.builder, op, each.type) for each in op.results)
        results = None if op.regions else replay(self.builder, op, self.operands(op), self.without_writes)
        return super().rewrite(op) if results is None else results
