"""The canonical kernel: one function in a regular form, in which the many spellings of an index look alike.

Calls are inlined, variables promoted and short loops unrolled. Small branches become `select`s. Indices are computed in
32 bits, as sums in a fixed order. `block_index * block_size + thread_index` is `global_index`, and a shift or a mask of
that is a division. Unless its threads cooperate, the kernel returns only at its end.

It computes exactly what the kernel does, in a launch within `MAX_THREADS` that meets the condition in its facts.
"""

from __future__ import annotations

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from kbuild.compiler.analysis.effects import Effects, may_run_early
from kbuild.compiler.analysis.paths import path_of
from kbuild.compiler.analysis.pointers import tensor_of
from kbuild.compiler.analysis.uniformity import inputs_of
from kbuild.compiler.indices.affine import Affine, Affines, linear_weights, materialise
from kbuild.compiler.indices.digits import division_of
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.launch import global_axis, times_block_size
from kbuild.compiler.indices.terms import TRUE
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.control import carried, exits_by, initial, is_loop, origins_through_branches
from kbuild.compiler.ir.nodes import Constant, Function, Op, OpKind, Region, Value
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import BOOL, INT, UINT
from kbuild.compiler.optimise.narrowing import Narrow, has_wide_arithmetic
from kbuild.compiler.passes.counted_loops import FindCountedLoops
from kbuild.compiler.passes.dead_code import remove_dead_code
from kbuild.compiler.passes.exits import remove_returns
from kbuild.compiler.passes.inductions import with_one_counter
from kbuild.compiler.passes.inline import Inliner, inlined_sizes
from kbuild.compiler.passes.tidy import tidy
from kbuild.compiler.passes.unroll import Unroll
from kbuild.compiler.passes.unswitch import unswitch_reductions

MAX_OPS = 6000  # past this, a second copy of the kernel costs more build time than it is likely to be worth
_MAX_SPECULATED = 24

_canonical: WeakKeyDictionary[Function, dict[bool, Facts | None]] = WeakKeyDictionary()


def cooperates(function: Function) -> bool:
    """Whether it matters which threads of a canonical kernel run together."""
    tied = (ops.SHARED, ops.TEXT, ops.FENCE)
    return any(op.kind.cooperates or op.kind in tied for op in function.body.walk())


def canonical(kernel: Function, keep_returns: bool = False) -> Facts | None:
    """The facts of the canonical kernel, or None if it is too large. Callers share it, so none may change it."""
    known = _canonical.setdefault(kernel, {})
    if keep_returns not in known:
        flat, condition = _flatten(kernel, keep_returns), TRUE
        if flat and has_wide_arithmetic(flat):
            narrow = Narrow(flat)
            flat, condition = _flatten(narrow.run(), keep_returns), narrow.condition
        known[keep_returns] = Facts(flat, condition) if flat else None
    return known[keep_returns]


def _flatten(kernel: Function, keep_returns: bool) -> Function | None:
    def has(*kinds: OpKind) -> bool:
        return any(op.kind in kinds for op in kernel.body.walk())

    if inlined_sizes()(kernel) > MAX_OPS:
        return None
    if has(ops.CALL):
        kernel = tidy(Inliner(lambda callee, arguments: True).inline(kernel))
    if has(ops.LOOP):
        kernel = FindCountedLoops(kernel, {}).run()
    if has(ops.FOR):
        kernel = unswitch_reductions(with_one_counter(tidy(_UnrollCounted(kernel, {}).run())))
    if not (keep_returns or cooperates(kernel)) and (straight := remove_returns(kernel)) is not kernel:
        kernel = tidy(straight)
    return remove_dead_code(_Regularise(kernel, {}).run(), Effects()) if kernel.size() <= MAX_OPS else None


class _UnrollCounted(Unroll):
    def rewrite(self, op: Op) -> tuple[Value, ...]:
        return Rewriter.rewrite(self, op) if op.kind is ops.LOOP else super().rewrite(op)


class CanonicalSums(Rewriter):
    def __init__(self, function: Function, callees: dict[Function, Function]) -> None:
        super().__init__(function, callees)
        self.affines = Affines()

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        results = super().rewrite(op)
        is_sum = linear_weights(op) and op.result.type in (INT, UINT)
        return (materialise(self.builder, self.form(results[0]), op.result.type),) if is_sum else results

    def form(self, value: Value) -> Affine:
        return self.affines.of(value)

    def early(self, value: Value) -> Value:
        """Computes a value that depends only on the launch, ahead of its place."""
        if value not in self.values and value.op:
            for operand in value.op.operands:
                self.early(operand)
            self.rewrite_all([value.op])
        return self.get(value)


class _Regularise(CanonicalSums):
    def __init__(self, function: Function, callees: dict[Function, Function]) -> None:
        super().__init__(function, callees)
        self.facts = Facts(function)
        self.decided: dict[Value, bool] = {}
        self.unchanging: dict[Value, Value] = {}
        self.kept: dict[Op, dict[Value, Value]] = {}
        self.loaded: dict[Value, Value] = {}  # by pointer, since the last write to anything

    def form(self, value: Value) -> Affine:
        form = self.affines.of(value)
        for atom, coefficient in form.terms:
            factor, axis = times_block_size(atom) or (None, 0)
            if factor is not ops.BLOCK_INDEX:
                continue
            thread, whole = (self.builder.value(kind, attribute=axis) for kind in (ops.THREAD_INDEX, ops.GLOBAL_INDEX))
            if form.coefficient(thread) == coefficient:
                parts = (atom, -coefficient), (thread, -coefficient), (whole, coefficient)
                form = self.affines.sum((form, 1), *((self.affines.of(part), factor) for part, factor in parts))
        return form

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op.kind is ops.SELECT:
            return (self._choose(*self.operands(op)),)
        if op.kind is ops.IF:
            return self._branch(op)
        if (
            op.kind in (ops.SHR, ops.AND)
            and self._is_position(op.operands[0])
            and (split := division_of(self.facts, op))
        ):
            return self.builder.op(split.kind, self.get(split.dividend), split.divisor)
        if op.kind is ops.LOAD and tensor_of(pointer := self.get(op.operands[0])):
            if pointer not in self.loaded:
                self.loaded[pointer] = self.builder.load(pointer)
            return (self.loaded[pointer],)
        if op.regions:
            self.loaded = {}
        results = self._loop(op) if is_loop(op) else super().rewrite(op)
        if op.regions or op.kind.is_observable:
            self.loaded = {}
        return results

    def _loop(self, op: Op) -> tuple[Value, ...]:
        """A carried value that never changes, as a sum's adjoint does not, is replaced by its initial one."""
        kept = self._kept_by(op)
        self.unchanging |= {each: self.get(kept[each]) for each in carried(op) if each in kept}
        results = super().rewrite(op)
        return tuple(self.get(kept[old]) if old in kept else new for old, new in zip(op.results, results, strict=False))

    def _kept_by(self, loop: Op) -> dict[Value, Value]:
        """The initial value of each carried value, and each result, that neither it nor its inner loops change."""
        if loop not in self.kept:
            ends = (end.operands for end in exits_by(loop, ops.CONTINUE))
            passed = zip(carried(loop), initial(loop), *ends, strict=True)
            kept = {each: first for each, first, *later in passed if self._origins(later) == {each}}
            for at, each in enumerate(carried(loop) if loop.kind is ops.FOR else ()):
                if each in kept and self._origins(end.operands[at] for end in exits_by(loop, ops.BREAK)) <= {each}:
                    kept[loop.results[at]] = kept[each]
            self.kept[loop] = kept
        return self.kept[loop]

    def _origins(self, values: Iterable[Value]) -> set[Value]:
        found = set[Value]()
        for value in origins_through_branches(values):
            first = self._kept_by(loop).get(value) if (loop := value.made_by(ops.FOR)) else None
            found |= self._origins([first]) if first else {value}
        return found

    def _is_position(self, old: Value) -> bool:
        return old.type in (INT, UINT) and any(
            global_axis(each) is not None for each in inputs_of([self.get(old)], stop=ops.MUL)
        )

    def get(self, old: Value) -> Value:
        """In an arm, a `select` on the branch's own condition has been decided."""
        value = self.unchanging.get(old) or super().get(old)
        while value.op and value.op.kind is ops.SELECT and value.op.operands[0] in self.decided:
            value = value.op.operands[1 if self.decided[value.op.operands[0]] else 2]
        if value.op and value.op.kind is ops.IF and value.type in (INT, UINT) and value.op.operands[0] in self.decided:
            # Reverse mode passes a loop's bounds from an arm to its twin in this way, which hides what they are.
            end = value.op.regions[not self.decided[value.op.operands[0]]].ops[-1]
            if end.kind is ops.YIELD:
                given = end.operands[value.op.results.index(value)]
                if all(map(self._is_of_launch, inputs_of([given]))):
                    return self.recompute(given, {})
        return value

    def _is_of_launch(self, new: Value) -> bool:
        return new.op.kind in ops.LAUNCH_INDICES if new.op else new in self.builder.function.parameters

    def operands(self, op: Op) -> list[Value]:
        return [self.get(operand) for operand in op.operands]

    def _branch(self, op: Op) -> tuple[Value, ...]:
        builder, condition = self.builder, self.get(op.operands[0])
        inner = [each for arm in op.regions for each in arm.ops[:-1]]
        yielding = all(arm.ops[-1].kind is ops.YIELD for arm in op.regions)
        whole = yielding and len(inner) <= _MAX_SPECULATED and all(map(_is_cheap, inner))
        staying: set[Value] = set()
        hoisted = set()
        for each in inner:  # index arithmetic goes first in any case, so that the analyses see it outside the arm too
            if _is_cheap(each) and staying.isdisjoint(each.operands) and (whole or each.result.type in (INT, UINT)):
                self.rewrite_all([each])
                hoisted.add(each)
            else:
                staying.update(each.results)
        stores = self._last_stores(op, staying) if yielding else ()
        arms, outer, before, still = [], self.decided, self.loaded, self.loaded
        for index, old in enumerate(op.regions):
            self.decided, self.loaded = outer | {condition: index == 0}, dict(before)
            with builder.inside(Region()) as arm:
                self.rewrite_all(each for each in old.ops[:-1] if each not in hoisted and each not in stores)
                stored = [self.get(store.operands[1]) for store in stores[index : index + 1]]
                builder.op(old.ops[-1].kind, *self.operands(old.ops[-1]), *stored)
            arms.append(arm)
            still = {pointer: value for pointer, value in still.items() if self.loaded.get(pointer) is value}
        self.decided, self.loaded, builder.span = outer, still, op.span
        results = list(builder.if_(condition, *arms))
        if stores and (element := stores[0].operands[0].op):
            tensor, subscripts = self.recompute(element.operands[0], {}), self.operands(element)[1:]
            place = builder.value(ops.TENSOR_ELEMENT, tensor, *subscripts, attribute=element.attribute)
            builder.store(place, results.pop())
            self.loaded = {}
        for index, pair in enumerate(
            zip(*(old.ops[-1].operands for old in op.regions), strict=True) if yielding else ()
        ):
            if staying.isdisjoint(pair):
                results[index] = self._choose(condition, *map(self.get, pair))
        return tuple(results)

    def _last_stores(self, branch: Op, staying: set[Value]) -> tuple[Op, ...]:
        """If both arms end by storing to one element, those stores, which can then be one after the branch."""
        stores = tuple(op for arm in branch.regions for op in arm.ops[-2:-1] if op.kind is ops.STORE)
        elements = [op for store in stores if (op := store.operands[0].op) and op.kind is ops.TENSOR_ELEMENT]
        places = {(path_of(op.operands[0]), *self.operands(op)[1:]) for op in elements}
        if len(elements) != 2 or len(places) != 1 or not staying.isdisjoint(elements[0].operands[1:]):
            return ()
        root, *indices = path_of(elements[0].operands[0])
        return stores if root in self.original.parameters and None not in indices else ()

    def _choose(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        builder = self.builder
        if if_false.type is BOOL and isinstance(if_false, Constant):
            condition, if_true, if_false = builder.not_(condition), if_false, if_true
        if if_true.type is BOOL and isinstance(if_true, Constant):
            return (
                builder.or_(condition, if_false) if if_true.number else builder.and_(builder.not_(condition), if_false)
            )
        return builder.select(condition, if_true, if_false)


def _is_cheap(op: Op) -> bool:
    return may_run_early(op) and not (op.kind.libm or op.kind in (ops.DIV, ops.MOD, ops.POW, ops.PHILOX))
