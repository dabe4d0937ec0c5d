"""Memory that a function both writes and reads, where reverse mode might read the wrong generation of a value.

A backward pass changes no tensor, so it sees an input as it was before the kernel and an output as it was after.
A load that needs neither, or a replayed load of shared memory that has changed since, is marked `unrepeatable`:
an error only if the gradient turns out to need its value.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from itertools import combinations
from typing import NamedTuple

from kbuild.compiler.analysis.access import Access
from kbuild.compiler.analysis.paths import Path, may_overlap, path_of, source_of
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import (
    Constant,
    Effect,
    Function,
    Op,
    Region,
    SharedVariable,
    Value,
    constant,
    is_constant,
)
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import BOOL, Pointer
from kbuild.diagnostics import Diagnostic, Note

_TENSOR_HELP = "keep the value in a local variable, and store it once"
_SHARED_HELP = "write a `[BackwardDerivative]` for this function, or read the value from its tensor"


class _Subscript(NamedTuple):
    base: Hashable  # equal for values that are computed alike
    offset: int
    inputs: frozenset[Value]  # what `base` is computed from


class _Touch(NamedTuple):
    op: Op
    position: int
    loops: tuple[Op, ...]  # around it, outermost first
    memory: Path | SharedVariable
    subscripts: tuple[_Subscript, ...] | None
    loads: bool
    stores: bool


def _may_overlap(first: Path | SharedVariable, second: Path | SharedVariable) -> bool:
    if isinstance(first, SharedVariable) or isinstance(second, SharedVariable):
        return first is second
    return may_overlap(first, second)


class Overwrites:
    """Of a prepared function whose only calls are to those with hand-written derivatives."""

    def __init__(self, function: Function, access_of: Callable[[Op], Access]) -> None:
        self.function = function
        self.access_of = access_of
        self.shape = cache(self._shape)
        self._shapes: dict[Hashable, int] = {}
        self.depths: dict[Value, int] = {}  # how many loops are around each definition
        self.in_order: list[tuple[Op, tuple[Op, ...]]] = []
        self._survey(function.body, ())
        self.has_barrier = any(op.kind is ops.BARRIER for op, _ in self.in_order)
        self.touches = [
            _Touch(op, position, loops, *touch)
            for position, (op, loops) in enumerate(self.in_order)
            for touch in self._touches(op)
        ]
        self.stores = [touch for touch in self.touches if touch.stores]
        self.replayed_from_start: set[Op] = set()

    def _survey(self, region: Region, loops: tuple[Op, ...]) -> None:
        self.depths |= dict.fromkeys(region.arguments, len(loops))
        for op in region.ops:
            self.in_order.append((op, loops))
            self.depths |= dict.fromkeys(op.results, len(loops))
            for inner in op.regions:
                self._survey(inner, (*loops, op) if op.kind in (ops.FOR, ops.LOOP) else loops)

    def _shape(self, value: Value) -> tuple[Hashable, frozenset[Value]]:
        op = value.op
        if op is None or op.kind.effects is not Effect.NONE:
            return value, frozenset([] if is_constant(value) else [value])
        shapes = [self.shape(operand) for operand in op.operands]
        key = self._shapes.setdefault((op.kind, op.attribute, *(shape for shape, _ in shapes)), len(self._shapes))
        return key, frozenset().union(*(inputs for _, inputs in shapes))

    def _subscript(self, value: Value, offset: int = 0) -> _Subscript:
        op = value.op
        if isinstance(value, Constant):
            return _Subscript(None, offset + int(value.number), frozenset())
        if (
            op
            and op.kind is ops.CAST
            and op.operands[0].type in (types.INT, types.UINT)
            and types.layout(value.type).size >= 4
        ):
            return self._subscript(op.operands[0], offset)
        if (
            op
            and op.kind in (ops.ADD, ops.SUB)
            and isinstance(step := op.operands[1], Constant)
            and abs(step.number) < 1 << 30
        ):
            return self._subscript(op.operands[0], offset + int(step.number if op.kind is ops.ADD else -step.number))
        base, inputs = self.shape(value)
        return _Subscript(base, offset, inputs)

    def _touches(self, op: Op) -> Iterator[tuple[Path | SharedVariable, tuple[_Subscript, ...] | None, bool, bool]]:
        kind = op.kind
        if kind is ops.DIFF_LOAD or kind is ops.DIFF_STORE:
            subscripts = tuple(map(self._subscript, op.operands[1 + (kind is ops.DIFF_STORE) :]))
            yield (*path_of(op.operands[0]), 0), subscripts, kind is ops.DIFF_LOAD, kind is ops.DIFF_STORE
        elif kind is ops.CALL:
            for tensor in self.access_of(op).tensors:
                yield (
                    (*path_of(op.operands[tensor.path[0]]), *tensor.path[1:]),
                    None,
                    tensor.usage.loaded,
                    tensor.usage.stored,
                )
        if kind not in (ops.LOAD, ops.STORE, ops.ATOMIC, ops.COMPARE_EXCHANGE, ops.TEXT):
            return
        for pointer in op.operands if kind is ops.TEXT else op.operands[:1]:
            source = source_of(pointer) if isinstance(pointer.type, Pointer) else None
            uses = kind is not ops.STORE, kind is not ops.LOAD
            if source and source.kind is ops.SHARED:
                yield source.attribute, None, *uses
            elif source and source.kind in (ops.TENSOR_ELEMENT, ops.TENSOR_DATA):
                plain = source is pointer.op and source.kind is ops.TENSOR_ELEMENT and kind in (ops.LOAD, ops.STORE)
                yield (
                    path_of(source.operands[0]),
                    tuple(map(self._subscript, source.operands[1:])) if plain else None,
                    *uses,
                )

    def _order(self, load: _Touch, store: _Touch) -> tuple[bool, bool]:
        """Whether the store may write the loaded element before the load, and whether after."""
        shared = [one for one, other in zip(load.loops, store.loops, strict=False) if one is other]
        comparable = load.subscripts and store.subscripts and load.memory == store.memory and not self.has_barrier
        pairs = zip(load.subscripts or (), store.subscripts or (), strict=False) if comparable else ()
        gaps = [(one, one.offset - other.offset) for one, other in pairs if one.base == other.base]
        for depth in range(len(shared) + 1):
            if any(gap and all(self.depths[each] <= depth for each in subscript.inputs) for subscript, gap in gaps):
                return False, False
            if depth < len(shared):
                counter = shared[depth].regions[0].arguments[0] if shared[depth].kind is ops.FOR else None
                turns = next((gap for subscript, gap in gaps if counter and subscript.base is counter), None)
                if turns != 0:
                    return (True, True) if turns is None else (turns < 0, turns > 0)
        return store.position <= load.position, store.position >= load.position

    def cells(self) -> dict[Op, Hashable]:
        """Accesses to elements that stay the same throughout and that nothing else touches, each with its element."""
        by_tensor: defaultdict[Hashable, list[_Touch]] = defaultdict(list)
        for touch in self.touches:
            by_tensor[touch.memory].append(touch)
        found: dict[Op, Hashable] = {}
        for memory, touches in by_tensor.items():
            alone = not any(
                other != memory and _may_overlap(touches[0].memory, each[0].memory) for other, each in by_tensor.items()
            )
            elements = {touch.subscripts for touch in touches}
            fixed = [
                each
                for each in elements
                if each and all(self.depths[value] == 0 for part in each for value in part.inputs)
            ]
            apart = all(
                any(a.base == b.base and a.offset != b.offset for a, b in zip(*pair, strict=False))
                for pair in combinations(fixed, 2)
            )
            known = isinstance(memory, tuple) and None not in memory and any(touch.stores for touch in touches)
            if alone and known and len(fixed) == len(elements) and apart and not self.has_barrier:
                found |= {touch.op: (memory, touch.subscripts) for touch in touches}
        return found

    def hazards(self) -> dict[Op, Diagnostic]:
        found = {}
        needs: list[tuple[_Touch, bool]] = []  # True where a load needs the final value, False for the first
        for load in self.touches:
            stores = (
                [store for store in self.stores if _may_overlap(load.memory, store.memory)]
                if load.loads and load.op.results
                else []
            )
            if isinstance(load.memory, SharedVariable):
                if stores and not self._survives(load, stores):
                    message = f"reverse mode cannot recover this value of `{load.memory.name}`, which is overwritten"
                    found[load.op] = Diagnostic(message, load.op.span, _SHARED_HELP)
                continue
            orders = [(store, *self._order(load, store)) for store in stores]
            later = next((store for store, _, after in orders if after), None)
            earlier = any(before for _, before, _ in orders)
            first_read = any(not final and _may_overlap(load.memory, other.memory) for other, final in needs)
            if earlier and (later or first_read):
                notes = (Note("it may be overwritten here", later.op.span),) if later else ()
                message = "reverse mode cannot recover this value, since the function also writes it"
                found[load.op] = Diagnostic(message, load.op.span, _TENSOR_HELP, notes)
            elif earlier or later:
                needs.append((load, earlier))
        return found | self._divergent_waves()

    def _survives(self, load: _Touch, stores: list[_Touch]) -> bool:
        """Whether a replay finds what the first run found. One loop that refills a tile is replayed from its start."""

        def settled_before(loop: Op) -> bool:
            return all(loop not in store.loops and store.position < load.position for store in stores)

        if not load.loops or settled_before(load.loops[0]):
            return True
        if all(store.loops[:1] == load.loops[:1] for store in stores) and all(map(settled_before, load.loops[1:2])):
            self.replayed_from_start.add(load.loops[0])
            return True
        return False

    def _divergent_waves(self) -> dict[Op, Diagnostic]:
        """Threads whose loops differ in length would meet in other turns on the way back."""
        found = {}
        for op, loops in self.in_order:
            if op.results and Effect.COOPERATES in op.kind.effects and not all(map(self._is_uniform, loops)):
                message = (
                    "reverse mode cannot repeat this wave operation, in a loop whose length may differ between threads"
                )
                found[op] = Diagnostic(message, op.span, "write a `[BackwardDerivative]` for this function")
        return found

    def _is_uniform(self, loop: Op) -> bool:
        pending = list(loop.operands[:3]) if loop.kind is ops.FOR else []
        for value in pending:
            if value.op is None and not is_constant(value) and value not in self.function.parameters:
                return False
            if value.op and (value.op.kind is ops.THREAD_INDEX or value.op.kind.effects is not Effect.NONE):
                return False
            pending += [operand for operand in value.op.operands if operand not in pending] if value.op else []
        return bool(pending)


class ForwardCells(Rewriter):
    """Once an element has been stored, its loads read a variable instead."""

    def __init__(self, function: Function, cells: dict[Op, Hashable]) -> None:
        super().__init__(function, {})
        self.cells = cells
        self.variables: dict[Hashable, tuple[Value, Value]] = {}
        for op, cell in cells.items():
            if cell not in self.variables:
                held = op.result if op.results else op.operands[1]
                self.variables[cell] = (
                    self.builder.variable(held.type),
                    self.builder.variable(BOOL, "stored", constant(BOOL, False)),
                )

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op not in self.cells:
            return super().rewrite(op)
        builder, (held, stored) = self.builder, self.variables[self.cells[op]]
        if not op.results:
            builder.store(held, self.get(op.operands[1]))
            builder.store(stored, constant(BOOL, True))
            return super().rewrite(op)
        with builder.when(builder.not_(builder.load(stored))):
            builder.store(held, *super().rewrite(op))
        return (builder.load(held),)


class MarkHazards(Rewriter):
    def __init__(self, function: Function, hazards: dict[Op, Diagnostic], loops: set[Op]) -> None:
        super().__init__(function, {})
        self.hazards = hazards
        self.old_loops = loops
        self.loops: set[Op] = set()  # the copies of those

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        results = super().rewrite(op)
        if op in self.old_loops:
            self.loops.add(self.builder.region.ops[-1])
        if op in self.hazards:
            return (self.builder.value(ops.UNREPEATABLE, *results, attribute=self.hazards[op]),)
        return results
