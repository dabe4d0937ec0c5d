"""Runs a warp's `CoopVec`s as one matrix on the tensor cores, and keeps them so from one product to the next.

    %y = layer W, %x;  %h = map relu, %y      ->      %y = layer W, (to_fragments %x);  %h = map_fragments relu, %y

A function of elements does not care which lane has which. Any other use gets each thread its own vector back. A lane
holds parts of others' vectors, and a block shares its weights, so every thread is brought to each of these ops.
"""

from __future__ import annotations

from functools import cache

from kbuild.compiler.analysis.sites import sites_in
from kbuild.compiler.analysis.uniformity import Uniformity
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import TRUE, Function, Op, Region, Value, is_constant, pointee, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.tiles import corner_of, sum_type, tile_of
from kbuild.compiler.ir.types import BFLOAT16, HALF, VOID, Native, Tile, Type
from kbuild.compiler.optimise.cuda.gpu_ops import ACTING, MAP_FRAGMENTS, TOGETHER, Arguments, helper, instance
from kbuild.compiler.optimise.cuda.matrices import matrix_of
from kbuild.compiler.optimise.cuda.workspace import Workspace
from kbuild.compiler.passes.predicate import converge
from kbuild.compiler.passes.tidy import tidy


def in_fragments(kernel: Function, threads: Uniformity, most_threads: int) -> tuple[Function, Workspace]:
    """The kernel must return only at its end."""
    workspace = Workspace([op for op in kernel.body.walk() if op.kind in ops.LAYER_OPS], most_threads)
    spread = tidy(_Spreader(kernel, threads, workspace).run())
    return converge(spread, lambda op: op.kind in (TOGETHER, MAP_FRAGMENTS, ops.BARRIER), _any_thread), workspace


def _any_thread(builder: Builder, condition: Value) -> Value:
    return helper(builder, ACTING, "any_thread", (), types.BOOL, condition)[0]


@cache
def _fragments(type: Tile) -> Native:
    return instance("Fragments", type.element, type.length)


class _Spreader(Rewriter):
    def __init__(self, kernel: Function, threads: Uniformity, workspace: Workspace) -> None:
        super().__init__(kernel, {})
        self.threads, self.workspace, self.sites = threads, workspace, sites_in(kernel)
        self.last_uses = {operand: site.position for op, site in self.sites.items() for operand in op.operands}
        self.spread: dict[Value, Value] = {}  # the old values that are made as fragments
        self.converted: dict[Value, Value] = {}  # the other form of an old value, where that is at hand
        helper(
            self.builder,
            ACTING,
            "clear_workspace",
            (),
            VOID,
            *map(self._number, (workspace.first_key, workspace.wanted)),
        )

    def _number(self, number: int) -> Value:
        return self.builder.cast(number, types.UINT)

    def _together(self, name: str, arguments: Arguments, result: Type, *operands: Value) -> tuple[Value, ...]:
        return helper(self.builder, TOGETHER, name, arguments, result, TRUE, *operands)

    def rewrite_region(self, old: Region) -> Region:
        outer = dict(self.converted)
        new = super().rewrite_region(old)
        self.converted = outer
        return new

    def get(self, old: Value) -> Value:
        if old in self.spread and old not in self.converted:
            (self.converted[old],) = self._together("from_fragments", (), old.type, self.spread[old])
        return self.converted[old] if old in self.spread else super().get(old)

    def operands(self, op: Op) -> list[Value]:
        return list(map(self.get, op.operands))

    def _as_fragments(self, old: Value) -> Value:
        if old not in self.spread and old not in self.converted:
            if isinstance(old.type, Tile):
                (found,) = self._together("to_fragments", (), _fragments(old.type), self.get(old))
            elif is_constant(old):
                found = old
            else:
                (found,) = self._together("by_row", (), instance("ByRow", old.type), self.get(old))
            self.converted[old] = found
        return self.spread.get(old) or self.converted[old]

    def _mapped(self, op: Op, operands: list[Value]) -> Value:
        nothing, (first, *rest) = zero(_fragments(tile_of(op.result))), op.attribute.body.ops
        if first.kind in (ops.MAX, ops.MIN) and len(rest) == 1 and first.result.type in (HALF, BFLOAT16):
            given = dict(zip(op.attribute.parameters, operands, strict=True))
            pair = (given.get(each, each) for each in first.operands)
            return self._together("extremes", (first.kind,), nothing.type, nothing, *pair)[0]
        return self.builder.value(MAP_FRAGMENTS, TRUE, nothing, *operands, attribute=op.attribute)

    def _afresh(self, old: Value, user: Op) -> Value:
        """A layer's input, worked out again from what the way back must keep in any case. That saves registers."""
        op, here = old.op, self.sites[user].position
        sources = op.operands[1:] if op and op.kind is ops.MAP else ()
        if not (op and sources and all(each in self.spread and self.last_uses[each] > here for each in sources)):
            return self._as_fragments(old)
        kept = [self.spread[each] for each in sources]
        return self._mapped(op, [self._together("afresh", (), each.type, each)[0] for each in kept])

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op is self.original.body.ops[-1]:
            self._flush()
        if op.kind is ops.MAP and any(each in self.spread for each in op.operands):
            made = [self._mapped(op, list(map(self._as_fragments, op.operands[1:])))]
        elif op.kind in ops.LAYER_OPS:
            made = list(self._access(op))
        else:
            return super().rewrite(op)
        self.spread.update(zip(op.results, made, strict=True))
        return tuple(made)

    def _is_fixed(self, access: Op) -> bool:
        return not self.threads.of(access.operands[0])

    def _matrix(self, access: Op, operands: list[Value]) -> Value:
        return matrix_of(
            self.builder, corner_of(access), operands, 1 if access.kind in (ops.BIAS, ops.ADD_TO_BIAS) else 2
        )

    def _access(self, op: Op) -> tuple[Value, ...]:
        matrix, is_fixed = self._matrix(op, self.operands(corner_of(op))), self._is_fixed(op)
        result = _fragments(tile_of(op.result)) if op.results else VOID
        if op.kind is ops.BIAS:
            return self._together("bias", (tile_of(op.result).length, is_fixed), result, matrix)
        first, sums = self._as_fragments(op.operands[1]), sum_type(tile_of(op.operands[1]).element)
        if op.kind is ops.ADD_TO_BIAS:
            return self._together("add_to_bias", (is_fixed, self.workspace.biases[op]), VOID, matrix, first)
        slot = self.workspace.slot(op)
        if op.kind is ops.ADD_TO_LAYER:
            second = self._afresh(op.operands[2], op)
            return self._together("add_to_layer", (sums, is_fixed, *slot), VOID, matrix, first, second)
        arguments = sums, tile_of(op.result).length, op.attribute.is_transposed, is_fixed, *slot
        return self._together("layer", arguments, result, matrix, first)

    def _flush(self) -> None:
        builder, workspace = self.builder, self.workspace
        for slot, op in {workspace.slot(op): op for op in self.sites if op.kind is ops.ADD_TO_LAYER}.items():
            arguments = sum_type(tile_of(op.operands[1]).element), pointee(op.operands[0]), *slot
            helper(builder, ACTING, "flush_layer", arguments, VOID)
        for op in filter(self._is_fixed, workspace.biases):
            matrix = self._matrix(op, [self.recompute(each, {}) for each in corner_of(op).operands])
            helper(builder, ACTING, "flush_bias", (tile_of(op.operands[1]).length, workspace.biases[op]), VOID, matrix)
