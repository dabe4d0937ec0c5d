"""A kernel as one function in a regular form, which the analyses can read. It computes exactly what the kernel does.

Calls are inlined, variables promoted and short loops unrolled. Small branches become `select`s. Integer sums are
in a canonical form, in which `block_index * block_size + thread_index` is `global_index`. Unless its threads
cooperate, the kernel returns only at its end.
"""

from __future__ import annotations

from weakref import WeakKeyDictionary

from kbuild.compiler.analysis.effects import Effects, may_run_early
from kbuild.compiler.analysis.paths import path_of
from kbuild.compiler.analysis.pointers import tensor_of
from kbuild.compiler.indices.affine import Affine, Affines, is_linear, materialise
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Constant, Function, Op, OpKind, Region, Value
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import BOOL, INT, UINT
from kbuild.compiler.passes.counted_loops import FindCountedLoops, FindStridedLoops
from kbuild.compiler.passes.dead_code import remove_dead_code
from kbuild.compiler.passes.exits import remove_returns
from kbuild.compiler.passes.inline import Inliner, inlined_sizes
from kbuild.compiler.passes.tidy import tidy
from kbuild.compiler.passes.unroll import Unroll

MAX_OPS = 6000  # past this, a second copy of the kernel costs more build time than it is likely to be worth
_MAX_SPECULATED = 24

_flattened: WeakKeyDictionary[Function, dict[tuple[bool, bool], Function | None]] = WeakKeyDictionary()


def cooperates(function: Function) -> bool:
    """Of a flattened kernel: whether it matters which of its threads run together."""
    tied = (ops.SHARED, ops.TEXT, ops.FENCE)
    return any(op.kind.cooperates or op.kind in tied for op in function.body.walk())


def flatten(kernel: Function, small: bool = False, keep_returns: bool = False) -> Function | None:
    """None if it is too large. `small` promises that tensors' sizes and the launch's extents are below 2^31.

    Several callers get the same function, so none may change it.
    """
    known = _flattened.setdefault(kernel, {})
    if (small, keep_returns) not in known:
        known[small, keep_returns] = _flatten(kernel, small, keep_returns)
    return known[small, keep_returns]


def _flatten(kernel: Function, small: bool, keep_returns: bool) -> Function | None:

    def has(*kinds: OpKind) -> bool:
        return any(op.kind in kinds for op in kernel.body.walk())

    if inlined_sizes()(kernel) > MAX_OPS:
        return None
    if has(ops.CALL):
        kernel = tidy(Inliner(lambda callee, arguments: True).inline(kernel))
    if has(ops.LOOP):
        kernel = (FindStridedLoops if small else FindCountedLoops)(kernel, {}).run()
    if has(ops.FOR):
        kernel = tidy(_UnrollCounted(kernel, {}).run())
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
        return (materialise(self.builder, self.form(results[0]), op.result.type),) if is_linear(op) else results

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
        self.decided: dict[Value, bool] = {}
        self.loaded: dict[Value, Value] = {}  # by pointer, since the last write to anything

    def form(self, value: Value) -> Affine:
        form = self.affines.of(value)
        for atom, coefficient in form.terms:
            axis = self._block_start(atom)
            if axis is None:
                continue
            thread, whole = (self.builder.value(kind, attribute=axis) for kind in (ops.THREAD_INDEX, ops.GLOBAL_INDEX))
            if form.coefficient(thread) == coefficient:
                parts = (atom, -coefficient), (thread, -coefficient), (whole, coefficient)
                form = self.affines.sum((form, 1), *((self.affines.of(part), factor) for part, factor in parts))
        return form

    def _block_start(self, atom: Value) -> int | None:
        """The axis, if it is `block_index * block_size`."""
        if atom.op is None or atom.op.kind is not ops.MUL:
            return None
        makers = [plain.op for factor in atom.op.operands if (plain := self.affines.of(factor).atom)]
        found = {(maker.kind, maker.attribute) for maker in makers if maker and not maker.operands}
        return next((axis for axis in range(3) if found == {(ops.BLOCK_INDEX, axis), (ops.BLOCK_SIZE, axis)}), None)

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op.kind is ops.SELECT:
            return (self._choose(*self.operands(op)),)
        if op.kind is ops.IF:
            return self._branch(op)
        if op.kind is ops.LOAD and tensor_of(pointer := self.get(op.operands[0])):
            if pointer not in self.loaded:
                self.loaded[pointer] = self.builder.load(pointer)
            return (self.loaded[pointer],)
        if op.regions:
            self.loaded = {}
        results = super().rewrite(op)
        if op.regions or op.kind.is_observable:
            self.loaded = {}
        return results

    def get(self, old: Value) -> Value:
        """In an arm, a `select` on the branch's own condition has been decided."""
        value = super().get(old)
        while value.op and value.op.kind is ops.SELECT and value.op.operands[0] in self.decided:
            value = value.op.operands[1 if self.decided[value.op.operands[0]] else 2]
        return value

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
            tensor, subscripts = self._again(element.operands[0]), self.operands(element)[1:]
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

    def _again(self, tensor: Value) -> Value:
        """Part of a parameter, which an arm may have taken out for itself."""
        if tensor.op is None:
            return self.get(tensor)
        return self.builder.extract(self._again(tensor.op.operands[0]), tensor.op.operands[1])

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
    return may_run_early(op) and not (op.kind.libm or op.kind in (ops.DIV, ops.MOD, ops.POW))
