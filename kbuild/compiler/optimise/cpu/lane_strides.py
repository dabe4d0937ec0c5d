"""How each value changes from one lane of a group to the next, and where lanes take different paths.

It says more than the uniformity analysis does, since the lanes of a group run in step: they read the same from the same
address, and those that are still in a loop are on the same iteration of it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from kbuild.compiler.indices.affine import Affine, linear_weights, wrapped
from kbuild.compiler.ir import ops, rules
from kbuild.compiler.ir.nodes import Function, Op, OpKind, Region, Value
from kbuild.compiler.ir.types import INT, UINT
from kbuild.compiler.optimise.row_loops import OVER_TEAM
from kbuild.compiler.optimise.scalar_accesses import READ, WRITE, place_of

# A number is the step between lanes, so 0 is uniform. "stepped" has equal steps whose size is known at run time.
Stride = int | Literal["stepped", "varying"]
VARYING: Stride = "varying"
_MAX_COMPARED_DEPTH = 3
# Of a value whose step is known: what the group's first lane has, or would have if it were on.
LANE_ZERO = OpKind("lane_zero", rules.Uniform(rules.NUMBERS, 1))


class _Where(NamedTuple):
    depth: int = 0  # how many of the enclosing branches and loops can part the lanes
    loop: Op | None = None
    parted: bool = False  # by a branch within `loop`


class LaneStrides:
    """Of a kernel whose accesses are lowered and whose counted loops are opened."""

    def __init__(self, kernel: Function) -> None:
        self._strides: dict[Value, Stride] = {}
        self._depths: dict[Value, int] = {}  # of variables
        self.varying_variables: set[Value] = set()
        self.partial_exits: set[Op] = set()  # other lanes may be waiting to go on from elsewhere
        self.loop_exits: dict[Op, dict[Op, None]] = {}
        self._skipping: set[Op] = set()  # loops in which a partial `continue` has been passed
        self._changed = True
        while self._changed:
            self._changed = False
            self._skipping.clear()
            self._visit(kernel.body, _Where())

    def of(self, value: Value) -> Stride:
        return self._strides.get(value, 0)

    def uniform(self, *values: Value) -> bool:
        return all(self._strides.get(value, 0) == 0 for value in values)

    def is_contiguous(self, form: Affine) -> bool:
        """Whether it goes up or down by one from lane to lane."""
        return _weighted((self.of(atom), coefficient) for atom, coefficient in form.terms) in (1, -1)

    def exits(self, loop: Op, kind: object) -> list[Op]:
        return [end for end in self.loop_exits.get(loop, ()) if end.kind is kind]

    def is_partial(self, exits: Sequence[Op]) -> bool:
        return not self.partial_exits.isdisjoint(exits)

    def _visit(self, region: Region, where: _Where) -> None:
        for op in region.ops:
            if op.kind is ops.IF:
                parts = not self.uniform(op.operands[0])
                for arm in op.regions:
                    self._visit(arm, _Where(where.depth + parts, where.loop, where.parted or parts))
                self._merge(op.results, [arm.ops[-1] for arm in op.regions if arm.ops[-1].kind is ops.YIELD], parts)
            elif op.kind is ops.LOOP:
                self._visit_loop(op, where)
            elif op.kind.terminates:
                self._visit_exit(op, where)
            else:
                self._visit_simple(op, where)

    def _visit_loop(self, loop: Op, where: _Where) -> None:
        (body,) = loop.regions
        self._merge(body.arguments, [loop], False)
        self._visit(body, _Where(where.depth + self.is_partial(list(self.loop_exits.get(loop, ()))), loop))
        continues, breaks = self.exits(loop, ops.CONTINUE), self.exits(loop, ops.BREAK)
        self._merge(body.arguments, continues, self.is_partial(continues))
        self._merge(loop.results, breaks, False)
        for result in loop.results if self.is_partial(breaks) else ():  # lanes leave on different iterations
            self._join(result, VARYING)

    def _visit_exit(self, op: Op, where: _Where) -> None:
        if op.kind is ops.RETURN:
            partial = bool(where.depth or where.loop)
        elif op.kind is ops.BREAK or op.kind is ops.CONTINUE:
            assert where.loop
            self.loop_exits.setdefault(where.loop, {})[op] = None
            partial = where.parted or where.loop in self._skipping
            if partial and op.kind is ops.CONTINUE:
                self._skipping.add(where.loop)
        else:
            return
        if partial and op not in self.partial_exits:
            self.partial_exits.add(op)
            self._changed = True

    def _merge(self, targets: Sequence[Value], sources: Sequence[Op], parted: bool) -> None:
        """`parted` says that lanes come from different sources at once."""
        for index, target in enumerate(targets):
            values = [source.operands[index] for source in sources]
            for value in values:
                self._join(target, VARYING if parted and not _same(value, values[0]) else self.of(value))

    def _join(self, target: Value, stride: Stride) -> None:
        old = self._strides.get(target)
        new = stride if old in (None, stride) and stride != "stepped" else VARYING
        self._changed |= new != old
        self._strides[target] = new

    def _visit_simple(self, op: Op, where: _Where) -> None:
        if op.kind is ops.VARIABLE:
            self._depths[op.result] = where.depth
        elif op.kind is WRITE and (variable := place_of(op).memory) in self._depths:
            is_uniform = op.attribute.kind == "write" and self.uniform(*op.operands)
            if not (is_uniform and self._depths[variable] == where.depth) and variable not in self.varying_variables:
                self.varying_variables.add(variable)
                self._changed = True
        for result in op.results:
            self._strides[result] = self._stride(op)

    def _stride(self, op: Op) -> Stride:
        kind = op.kind
        if kind is ops.THREAD_INDEX or kind is ops.GLOBAL_INDEX:
            return int(op.attribute == 0)
        if kind is OVER_TEAM or kind is LANE_ZERO:
            return 0
        if kind is WRITE or kind.cooperates:
            return VARYING
        if kind is READ and place_of(op).memory in self.varying_variables:
            return VARYING
        strides = [self.of(operand) for operand in op.operands]
        if not any(strides):
            return 0
        if VARYING in strides or any(each.type not in (INT, UINT) for each in (op.result, op.operands[0])):
            return VARYING
        if weights := linear_weights(op):
            return _weighted(zip(strides, weights, strict=True))
        return "stepped" if kind is ops.MUL and 0 in strides else VARYING


def _weighted(parts: Iterable[tuple[Stride, int]]) -> Stride:
    total, unknown = 0, set()
    for stride, weight in parts:
        if isinstance(stride, int):
            total += stride * weight
        else:
            unknown.add(stride)
    return VARYING if VARYING in unknown else "stepped" if unknown else wrapped(total)


def _same(first: Value, second: Value, depth: int = _MAX_COMPARED_DEPTH) -> bool:
    """As `i + 1` is at each of a loop's `continue`s."""
    one, other = first.op, second.op
    if first is second or not (one and other and depth) or not one.kind.is_pure:
        return first is second
    return (one.kind, one.attribute) == (other.kind, other.attribute) and all(
        _same(*pair, depth - 1) for pair in zip(one.operands, other.operands, strict=True)
    )
