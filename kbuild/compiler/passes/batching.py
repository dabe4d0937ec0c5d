"""Turns the kernel of a plain function from one position into a thread for each.

    load %x[%j]      ->      if %i < count { load %x[%i / %n / %m, %i / %n % %m, %i % %n, %j] }

The runtime puts the leading dimensions, merged where it can, before those of each slice.
"""

from __future__ import annotations

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.paths import TensorPath, path_of
from kbuild.compiler.analysis.provenance import holds_tensor
from kbuild.compiler.indices.terms import CONSTANT, PARAMETER, Term
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, Op, Value, constant
from kbuild.compiler.ir.positions import COUNT, FIRST, SIZES, STEPS, Positions, Slice, positions_of
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import INT, INT64, UINT
from kbuild.compiler.passes.exits import remove_returns
from kbuild.compiler.passes.inline import Inliner
from kbuild.compiler.passes.tidy import tidy
from kbuild.diagnostics import error

_BY_DIMENSION = (ops.TENSOR_SIZE, ops.TENSOR_STRIDE)
_ON_SLICES = (ops.TENSOR_ELEMENT, ops.TENSOR_RANK, *_BY_DIMENSION)


def batched(kernel: Function, with_replicas: bool = False) -> Function:
    """With `with_replicas`, a gradient may have fewer places than positions along the last leading dimension.

    Positions then take those in turn, which keeps the runs of atomic adds to a broadcast tensor short.
    """
    uses_slices = OpSearch(lambda op: op.kind in _ON_SLICES)
    inliner = Inliner(lambda callee, arguments: uses_slices(callee) or holds_tensor(callee.result))
    flat = tidy(remove_returns(tidy(inliner.inline(kernel))))
    return tidy(_Batcher(flat, with_replicas).run())


def batched_term(term: Term, positions: Positions) -> Term:
    """A term over one position's slices, as one over the tensors that the launch gets."""
    operands = tuple(batched_term(each, positions) for each in term.operands)
    term = Term(term.kind, term.type, operands, term.attribute)
    if term.kind not in (each.name for each in _ON_SLICES) or positions.is_shared(_path(operands[0])):
        return term
    if term.kind == ops.TENSOR_RANK.name:
        return Term(ops.SUB.name, UINT, (term, Term(CONSTANT, UINT, attribute=positions.dimensions)))
    dimension = Term(CONSTANT, INT, attribute=operands[1].attribute + positions.dimensions)
    return Term(term.kind, term.type, (operands[0], dimension))


def _path(tensor: Term) -> TensorPath:
    if tensor.kind == PARAMETER:
        return (tensor.attribute,)
    return (*_path(tensor.operands[0]), tensor.operands[1].attribute)


class _Batcher(Rewriter):
    def __init__(self, kernel: Function, with_replicas: bool) -> None:
        super().__init__(kernel, {})
        positions = positions_of(kernel)
        assert positions
        self.positions, self.with_replicas = positions, with_replicas
        self.launch = self.builder.function.parameters[-1]
        self.place: list[Value] = []

    def run(self) -> Function:
        builder = self.builder
        kinds = (ops.BLOCK_INDEX, ops.BLOCK_SIZE, ops.THREAD_INDEX)
        block, size, thread = (builder.value(kind, attribute=0) for kind in kinds)
        rest = index = builder.named(builder.add(builder.mul(block, size), thread), "position")
        for dimension in range(self.positions.dimensions - 1, 0, -1):
            size = builder.extract(builder.extract(self.launch, SIZES), dimension)
            self.place.insert(0, builder.mod(rest, size))
            rest = builder.div(rest, size)
        self.place.insert(0, rest)
        with builder.when(builder.lt(index, builder.extract(self.launch, COUNT))):
            self.rewrite_all(self.original.body.ops[:-1])
        builder.op(ops.RETURN)
        return builder.function

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        builder = self.builder
        if op.kind is ops.POSITION:
            number, steps = builder.extract(self.launch, FIRST), builder.extract(self.launch, STEPS)
            for dimension, index in enumerate(self.place):
                number = builder.add(number, builder.mul(builder.cast(index, INT64), builder.extract(steps, dimension)))
            return (number,)
        if op.kind not in _ON_SLICES or (slices := self._slices(op))[0].rank is None:
            return super().rewrite(op)
        tensor, *rest = self.operands(op)
        if op.kind is ops.TENSOR_RANK:
            return (builder.sub(builder.value(op.kind, tensor), len(self.place)),)
        if op.kind in _BY_DIMENSION:
            return (builder.value(op.kind, tensor, builder.add(builder.cast(rest[0], INT64), len(self.place))),)
        place = list(self.place)
        if self.with_replicas and op.attribute == ops.IF_PRESENT:
            replicas = builder.value(ops.TENSOR_SIZE, tensor, constant(INT, len(place) - 1))
            place[-1] = builder.mod(place[-1], builder.cast(replicas, UINT))
        # A scalar is written as `x[0]`, but has no dimension.
        subscripts = rest if any(each.rank for each in slices) else []
        return (builder.value(op.kind, tensor, *place, *subscripts, attribute=op.attribute),)

    def _slices(self, op: Op) -> list[Slice]:
        """Those of the tensors that the op's may be."""
        root, *indices = path_of(op.operands[0])
        known = self.positions.slices
        if isinstance(root, Value) and root in self.original.parameters:
            path = (self.original.parameters.index(root), *indices)
            found = [each for own, each in known.items() if _may_be(own, path)]
        else:
            found = [each for each in known.values() if each.shape is None]
        if len({each.rank is None for each in found}) > 1:
            message = "this view is chosen at run time, so it cannot be told whether it is a `uniform` one"
            raise error(message, op.span, "choose between the values that you load, or make no view `uniform`")
        return found


def _may_be(own: TensorPath, path: tuple[object, ...]) -> bool:
    return all(other in (one, None) for one, other in zip(own, path, strict=False))
