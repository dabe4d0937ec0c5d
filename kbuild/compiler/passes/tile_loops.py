"""Turns ops on tiles into loops over local arrays, which any back end runs, and the CPU vectorises across threads.

    %y = layer W, %x      ->      for each 8 rows %m { for %k { %sums += W[%m..., %k] * %x[%k] };  %y[%m...] = %sums }

A warp's lanes pass each other its matrices through shared memory.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from itertools import product

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.indices.ranges import MAX_BLOCK
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.collectives import place_in_block
from kbuild.compiler.ir.folding import only_member
from kbuild.compiler.ir.nodes import Function, Op, OpKind, SharedVariable, Value, constant, pointee, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.tiles import BLOCK, SQUARE, corner_of, place_of_element, sheet_of, sum_type, tile_of
from kbuild.compiler.ir.types import UINT, WARP, Pointer, Scalar, Tile, Type
from kbuild.compiler.passes.inline import Inliner
from kbuild.compiler.passes.tidy import tidy
from kbuild.compiler.passes.tile_accesses import by_elements
from kbuild.compiler.passes.tile_variables import TilesInVariables

EVERY_KIND = (ops.MAP, *ops.LAYER_OPS, *ops.MATRIX_OPS)
_ROWS_AT_ONCE = 8  # so that sums do not wait for each other


def in_loops(kernels: Sequence[Function], kinds: Collection[OpKind] = EVERY_KIND) -> list[Function]:
    """The kernels, with no op of those kinds in them or their callees."""
    has_tiles, scratch = OpSearch(lambda op: op.kind in kinds), cache(_scratch)
    inliner = Inliner(lambda callee, arguments: has_tiles(callee) or _passes_tiles(callee))

    def lowered(kernel: Function) -> Function:
        flat = TilesInVariables(tidy(inliner.inline(kernel))).run()
        return tidy(_InLoops(by_elements(flat) if ops.READ_TILE in kinds else flat, kinds, scratch).run())

    return [lowered(each) if has_tiles(each) else each for each in kernels]


def _passes_tiles(function: Function) -> bool:
    passed = [pointee(each) if isinstance(each.type, Pointer) else each.type for each in function.parameters]
    passed.append(function.result)
    return any(isinstance(part, Tile) for each in passed for part in types.contained_types(each))


def _scratch(element: Scalar, rows: int, columns: int, operand: int) -> SharedVariable:
    return SharedVariable("matrices", types.array(types.array(types.array(element, columns), rows), MAX_BLOCK // WARP))


class _InLoops(Rewriter):
    def __init__(
        self,
        function: Function,
        kinds: Collection[OpKind],
        scratch: Callable[[Scalar, int, int, int], SharedVariable],
    ) -> None:
        super().__init__(function, {})
        self.kinds, self.scratch = kinds, scratch
        self.arrays: dict[Value, Value] = {}  # that hold the old tiles, and do not change while those are in use
        body = [op for op in function.body.walk() if op.kind in kinds]
        uses = Counter(operand for op in function.body.walk() for operand in op.operands)
        maps = {op.result for op in body if op.kind is ops.MAP and uses[op.result] == 1}
        self.fused: set[Value] = set()  # the maps that run within the loop of their only user
        for region in function.body.walk_regions():
            used = {operand for op in region.ops if op.kind in kinds for operand in op.operands}
            self.fused |= used.intersection(maps, region.definitions())

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        builder, kind = self.builder, op.kind
        if kind is ops.EXTRACT and op.operands[0] in self.arrays:
            return (builder.load(builder.member(self.arrays[op.operands[0]], self.get(op.operands[1]))),)
        if kind is ops.STORE and isinstance(op.operands[1].type, Tile):
            self._copy(op.operands[1], self.get(op.operands[0]))
            return ()
        if kind is ops.LOAD and isinstance(op.result.type, Tile):
            source, array = self.get(op.operands[0]), builder.variable(op.result.type, op.result.name)
            self.arrays[op.result] = self._fill(array, lambda index: builder.load(builder.member(source, index)))
            return (builder.load(array),)
        if kind not in self.kinds:
            return super().rewrite(op)
        if op.results and op.result in self.fused:
            return (zero(op.result.type),)
        if not op.results:
            (self._add_to_layer if kind is ops.ADD_TO_LAYER else self._add_to_bias)(op)
            return ()
        fill = {ops.LAYER: self._layer, ops.BIAS: self._bias, ops.MULTIPLY: self._multiply, ops.FLIP: self._flip}
        array = builder.variable(op.result.type, op.result.name)
        if kind is ops.MAP:
            self._copy(op.result, array)
        else:
            fill[kind](op, array)
        self.arrays[op.result] = array
        return (builder.load(array),)

    def _counting(self, count: int, name: str) -> AbstractContextManager[Value]:
        return self.builder.counting(constant(UINT, count), name, hints=ops.Loop(unroll=1))

    def _reader(self, old: Value) -> Callable[[Value], Value]:
        """What gives a tile's element at an index, in a loop that starts after this."""
        builder, op = self.builder, old.op
        if scalar := only_member(old) if isinstance(old.type, Tile) else old:
            return lambda index: self.get(scalar)
        if op and op.kind is ops.SELECT:
            condition, one, other = map(self._reader, op.operands)
            return lambda index: builder.select(condition(index), one(index), other(index))
        if op and op.kind is ops.MAP and op.kind in self.kinds and old not in self.arrays:
            function, readers = op.attribute, list(map(self._reader, op.operands[1:]))
            return lambda index: builder.call(function, *(each(index) for each in readers))[0]
        array = self.arrays.get(old) or builder.variable(old.type, old.name)
        for index, member in enumerate(() if old in self.arrays else builder.members(self.get(old))):
            builder.store(builder.member(array, index), member)
        return lambda index: builder.load(builder.member(array, index))

    def _copy(self, old: Value, array: Value) -> Value:
        return self._fill(array, self._reader(old))

    def _fill(self, array: Value, read: Callable[[Value], Value]) -> Value:
        builder = self.builder
        with self._counting(types.member_count(pointee(array)), "index") as index:
            place = builder.member(array, index)
            builder.store(place, builder.cast(read(index), pointee(place)))
        return array

    def _widened(self, old: Value) -> Value:
        """An array of its elements, in the type of their sums."""
        type = tile_of(old)
        return self._copy(old, self.builder.variable(types.with_scalar(type, sum_type(type.element)), old.name))

    def _element(self, op: Op, *last: Value) -> Value:
        corner = corner_of(op)
        return self.builder.value(corner.kind, *self.operands(corner)[: -len(last)], *last, attribute=corner.attribute)

    def _in_groups(self, count: int) -> Iterator[list[Value]]:
        """Indices for whole groups, in a loop around the caller; then those that are left."""
        builder, (groups, rest) = self.builder, divmod(count, _ROWS_AT_ONCE)
        if groups:
            with self._counting(groups, "group") as group:
                yield [builder.add(builder.mul(group, _ROWS_AT_ONCE), each) for each in range(_ROWS_AT_ONCE)]
        if rest:
            yield [constant(UINT, each) for each in range(count - rest, count)]

    def _summed(
        self, count: int, type: Type, terms: Callable[[Value], list[Value]], starts: list[Value]
    ) -> list[Value]:
        builder = self.builder
        totals = [builder.variable(type, "sum", start) for start in starts]
        with self._counting(count, "k") as k:
            for total, term in zip(totals, terms(k), strict=True):
                builder.store(total, builder.add(builder.load(total), term))
        return list(map(builder.load, totals))

    def _layer(self, op: Op, result: Value) -> None:
        builder, given, made = self.builder, tile_of(op.operands[1]), tile_of(op.result)
        x = self._widened(op.operands[1])

        def term(row: Value, k: Value, factor: Value) -> Value:
            weight = builder.load(self._element(op, *((k, row) if op.attribute.is_transposed else (row, k))))
            return builder.mul(builder.cast(weight, made.element), factor)

        for rows in self._in_groups(made.length):

            def terms(k: Value, rows: list[Value] = rows) -> list[Value]:
                factor = builder.load(builder.member(x, k))
                return [term(row, k, factor) for row in rows]

            totals = self._summed(given.length, made.element, terms, [zero(made.element)] * len(rows))
            for row, total in zip(rows, totals, strict=True):
                builder.store(builder.member(result, row), total)

    def _bias(self, op: Op, result: Value) -> None:
        with self._counting(tile_of(op.result).length, "index") as index:
            self.builder.store(self.builder.member(result, index), self.builder.load(self._element(op, index)))

    def _add(self, element: Value, term: Value) -> None:
        self.builder.op(ops.ATOMIC, element, self.builder.cast(term, pointee(element)), attribute=ops.ADD)

    def _add_to_layer(self, op: Op) -> None:
        builder, (a, b) = self.builder, map(self._widened, op.operands[1:])
        with self._counting(tile_of(op.operands[1]).length, "row") as row:
            factor = builder.load(builder.member(a, row))
            for columns in self._in_groups(tile_of(op.operands[2]).length):
                for column in columns:
                    element = self._element(op, row, column)
                    self._add(element, builder.mul(factor, builder.load(builder.member(b, column))))

    def _add_to_bias(self, op: Op) -> None:
        read = self._reader(op.operands[1])
        with self._counting(tile_of(op.operands[1]).length, "index") as index:
            self._add(self._element(op, index), read(index))

    def _shared(self, op: Op, operand: int, element: Scalar) -> Callable[[Value, Value], Value]:
        """Puts the operand where all lanes see it. Gives what reads it there, by its row and column as it is stored."""
        builder, old = self.builder, op.operands[operand]
        (rows, columns), read = sheet_of(old.type).stored, self._reader(old)
        warp = builder.mod(builder.div(place_in_block(builder).rank, WARP), MAX_BLOCK // WARP)
        own = builder.member(builder.value(ops.SHARED, attribute=self.scratch(element, rows, columns, operand)), warp)
        with self._counting(tile_of(old).length, "index") as index:
            row, column = place_of_element(builder, columns, self.get(op.operands[0]), index)
            builder.store(builder.member(builder.member(own, row), column), builder.cast(read(index), element))
        return lambda row, column: builder.load(builder.member(builder.member(own, row), column))

    def _wait(self) -> None:
        self.builder.op(ops.WAVE_SYNC, self.builder.value(ops.ACTIVE_MASK))

    def _flip(self, op: Op, result: Value) -> None:
        builder, type = self.builder, tile_of(op.result)
        read = self._shared(op, 1, type.element)
        self._wait()
        with self._counting(type.length, "index") as index:
            row, column = place_of_element(builder, sheet_of(type).stored[1], self.get(op.operands[0]), index)
            builder.store(builder.member(result, index), read(column, row))
        self._wait()

    def _multiply(self, op: Op, result: Value) -> None:
        """A lane takes its eight elements of a square at a time, which share their factors."""
        builder, element, lane = self.builder, tile_of(op.result).element, self.get(op.operands[0])
        (rows, columns, _), depth = sheet_of(op.result.type), sheet_of(op.operands[1].type).columns
        a, b, c = self._shared(op, 1, element), self._shared(op, 2, element), self._reader(op.operands[3])
        self._wait()
        with self._counting(rows // SQUARE, "down") as down, self._counting(columns // SQUARE, "across") as across:
            in_a_row = 2 * columns // BLOCK
            first = builder.add(builder.mul(down, 2 * in_a_row), builder.mul(across, 4))
            steps = list(product(range(2), range(4)))
            indices = [builder.add(first, row * in_a_row + column) for row, column in steps]
            top, left = place_of_element(builder, columns, lane, 0)
            top, left = builder.add(builder.mul(down, SQUARE), top), builder.add(builder.mul(across, SQUARE), left)

            def terms(k: Value) -> list[Value]:
                firsts = [a(builder.add(top, BLOCK * row), k) for row in range(2)]
                seconds = [b(builder.add(left, column // 2 * BLOCK + column % 2), k) for column in range(4)]
                return [builder.mul(firsts[row], seconds[column]) for row, column in steps]

            for index, total in zip(indices, self._summed(depth, element, terms, list(map(c, indices))), strict=True):
                builder.store(builder.member(result, index), total)
        self._wait()
