"""Does each group of accesses in the best way that its layout and its threads allow.

    read %t, 16 * %i;  read %t, 16 * %i + 4; ...      ->      one 16-byte load

Rows longer than that pass through shared memory, so that a warp still moves one contiguous piece at a time.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from math import gcd, prod
from typing import NamedTuple

from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.analysis.pointers import origin_of
from kbuild.compiler.analysis.uniformity import Uniformity, Varies, is_fixed_in
from kbuild.compiler.indices.affine import Affine, Affines, materialise
from kbuild.compiler.indices.launch import launch_index
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.control import is_loop, max_trip_count
from kbuild.compiler.ir.nodes import FALSE, TRUE, Constant, Effect, Function, Op, Region, Value, zero
from kbuild.compiler.ir.numbers import SHORT_SUM
from kbuild.compiler.ir.positions import positions_of
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import FLOAT, INT, UINT, VOID, WARP
from kbuild.compiler.optimise.cuda.deferred_atomics import DeferredAtomics
from kbuild.compiler.optimise.cuda.gpu_ops import ACTING, PURE, READING, address, helper
from kbuild.compiler.optimise.cuda.held_sums import HeldSums
from kbuild.compiler.optimise.cuda.layouts import WIDEST, Layout, has_layout
from kbuild.compiler.optimise.cuda.schedule import Schedule
from kbuild.compiler.optimise.cuda.sums import Span, Sums, Terms
from kbuild.compiler.optimise.grouping import Grouping
from kbuild.compiler.optimise.runs import runs_iterations_whole
from kbuild.compiler.optimise.scalar_accesses import READ, is_access, place_of
from kbuild.diagnostics import Note

_MAX_CONSTANT = 1 << 20  # the host leaves this much room below 2^31, so that a base without it cannot overflow
_MAX_STAGED_ROW = 256
_MAX_KEY_OPS = 32
_DRAWS = types.array(UINT, 8)  # `kb::Draws`
_KEEPING_KEYS = (ops.MUL, ops.ADD, ops.SUB, ops.CAST)
_UNSTAGED_READS = 32  # bytes for each thread, up to which the cache serves as well as staging


class _Piece(NamedTuple):
    """Scalars that move together."""

    constants: Sequence[int]
    verb: str  # a tag of cuda/spans.h
    aligned: bool | None  # False if only the address can tell; None if they are staged


class Combine(Rewriter):
    """A tiled kernel has blocks of whole warps along x. A persistent one is one loop over the blocks' work."""

    def __init__(self, kernel: Function, schedule: Schedule) -> None:
        super().__init__(kernel, {})
        self.layouts, self.private = schedule.layouts, schedule.form.private
        self.tiled, self.persistent = schedule.tiling is not None, schedule.persistent
        self.has_teams = schedule.team is not None
        self.affines, self.new_affines = Affines(), Affines()
        self.grouping = Grouping(self._locate)
        self.threads = uniformity_of(kernel, schedule.layouts)
        self.sums = Sums(self.builder, schedule.layouts, schedule.tables, schedule.sharing)
        self.until_the_end = DeferredAtomics(self, self.builder.region)
        self.held = HeldSums(self, self.sums, schedule.layouts)
        self.until_the_next_iteration: DeferredAtomics | None = None
        self.owners = {op.regions[0]: op for op in kernel.body.walk() if is_loop(op)}
        self.draws: dict[tuple[Region, Value], Value] = {}  # the last, by its region and its number
        self.stand_ins, self.filled_in = _stand_ins(kernel), set[Value]()
        self.read: dict[Op, Value] = {}
        self.places: dict[Op, Span] = {}
        self.added_by_each_lane: set[TensorPath] = set()  # somewhere, with no sum over the warp
        self.loops: list[Op] = []  # around what is being rewritten
        self.longest_row = 0  # that is staged
        self.remarks: dict[Note, None] = {}

    def _locate(self, op: Op) -> tuple[Affine, int]:
        form = self.affines.of(place_of(op).offset)
        return (form._replace(constant=0), form.constant) if abs(form.constant) < _MAX_CONSTANT else (form, 0)

    def _base(self, group: Span) -> Value:
        return materialise(self.builder, group.base.substitute(self.get))

    def rewrite_all(self, old_ops: Iterable[Op]) -> None:
        old_ops = list(old_ops)
        self.places |= {group.op: group for group in self.grouping.of(old_ops)}
        super().rewrite_all(old_ops)

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if is_access(op):
            if group := self.places.get(op):
                (self._read if op.kind is READ else self._write)(group, op)
            return (self.read[op],) if op.kind is READ else ()
        if op.kind is ops.SELECT and op.operands[1] in self.filled_in:
            return (self.get(op.operands[1]),)
        if op.kind is ops.PHILOX and self.tiled:
            return self._draw(op)
        if op.regions or op.kind.terminates or op.kind is ops.FENCE or Effect.COOPERATES in op.kind.effects:
            self.sums.send()
        if op.kind is ops.RETURN and self.builder.region is self.builder.function.body:
            self.until_the_end.send(self.sums, self.tiled)
            self.sums.close_tables()
            self.held.release()
        if op.kind is ops.CONTINUE and self.until_the_next_iteration:
            self.until_the_next_iteration.send(self.sums, False)
        return super().rewrite(op)

    def rewrite_region(self, old: Region) -> Region:
        if old not in self.owners:
            return super().rewrite_region(old)
        outer, span = self.until_the_next_iteration, self.builder.span
        with self.builder.inside(self.region_like(old)) as new:
            self.until_the_next_iteration = (
                DeferredAtomics(self, new) if runs_iterations_whole(self.owners[old]) else None
            )
            self.loops.append(self.owners[old])
            self.rewrite_all(old.ops)
            self.loops.pop()
        self.until_the_next_iteration, self.builder.span = outer, span
        return new

    def _draw(self, op: Op) -> tuple[Value, ...]:
        """Neighbouring lanes mostly need words of the same result."""
        builder, operands = self.builder, self.operands(op)
        place = builder.region, operands[2]
        last = self.draws.get(place)
        name, given = ("draws_after", [last, *operands]) if last else ("draws_for", operands)
        (self.draws[place],) = helper(builder, PURE, name, (), _DRAWS, *given)
        return helper(builder, PURE, "word_of", (), UINT, self.draws[place], operands[1])

    def _remark(self, group: Span, what: str) -> None:
        name = self.layouts[group.access.tensor].use.name
        self.remarks[Note(f"`{name}` {what}", next(iter(group.members)).span)] = None

    def _read(self, group: Span, op: Op) -> None:
        pieces = list(self._pieces(group, op, sorted(set(group.members.values()))))
        read = self._read_any_strides if self.layouts[group.access.tensor].is_hope else self._read_as_laid_out
        constants = (constant for piece in pieces for constant in piece.constants)
        found = dict(zip(constants, read(group, op, pieces, self.get(group.place.enabled)), strict=True))
        self.read |= {member: found[constant] for member, constant in group.members.items()}

    def _read_as_laid_out(self, group: Span, op: Op, pieces: list[_Piece], enabled: Value) -> Sequence[Value]:
        builder = self.builder
        if enabled is not TRUE and pieces[0].aligned is not None:
            moved = [self._move(group, op, piece, None, enabled) for piece in pieces]
            return [value for span in moved for value in builder.members(*span)]
        with builder.inside(Region()) as done:
            values = [value for piece in pieces for value in builder.members(*self._move(group, op, piece))]
            builder.op(ops.YIELD, *values)
        with builder.inside(Region()) as skipped:
            builder.op(ops.YIELD, *[zero(group.access.type)] * len(values))
        return builder.if_(enabled, done, skipped)

    def _read_any_strides(self, group: Span, op: Op, pieces: list[_Piece], enabled: Value) -> Sequence[Value]:
        builder, tensor, offsets = self.builder, self.get(group.place.memory), self._any_offsets(group)
        stand_ins = {self.stand_ins.get(member) for member in group.members}
        stand_in = stand_ins.pop() if len(stand_ins) == 1 else None
        otherwise = self.recompute(stand_in, {}) if stand_in else zero(group.access.type)
        self.filled_in.update(member.result for member in group.members if stand_in)
        is_dense = builder.and_(enabled, has_layout(builder, tensor, self.layouts[group.access.tensor]))

        def gathered(constants: Sequence[int], is_dense: Value, enabled: Value, is_aligned: bool) -> list[Value]:
            count = len(constants)
            start, steps = self._start_and_steps([offsets[constant] for constant in constants])
            first = address(builder, tensor, start, 0, group.access.type)
            operands = is_dense if count > 1 else FALSE, enabled, first, steps, otherwise
            arguments, result = (count, str(is_aligned).lower()), types.array(group.access.type, count)
            return builder.members(*helper(builder, READING, "move_or_gather", arguments, result, *operands))

        if pieces[0].aligned is not None:
            return [
                each for piece in pieces for each in gathered(piece.constants, is_dense, enabled, bool(piece.aligned))
            ]
        with builder.inside(Region()) as staged:
            builder.op(ops.YIELD, *self._read_as_laid_out(group, op, pieces, TRUE))
        with builder.inside(Region()) as singly:
            builder.op(ops.YIELD, *(gathered([each], FALSE, enabled, True)[0] for each in pieces[0].constants))
        return builder.if_(is_dense, staged, singly)

    def _any_offsets(self, group: Span) -> dict[int, Affine]:
        """For each constant, the offset that is right for any strides. Constant multiples of a stride stand apart."""
        builder, known, affines = self.builder, dict[Value, Value](), self.new_affines

        def distributed(atom: Value) -> Affine:
            if not (atom.op and atom.op.kind is ops.MUL and _is_pitch(stride := atom.op.operands[1])):
                return affines.of(atom)
            index = affines.of(atom.op.operands[0])
            row = builder.mul(materialise(builder, index._replace(constant=0)), stride)
            return affines.sum((affines.of(row), 1), (affines.of(stride), index.constant))

        forms = {at: affines.of(self.recompute(member.operands[-1], known)) for member, at in group.members.items()}
        return {
            at: affines.sum(*((distributed(atom), factor) for atom, factor in form.terms)).plus(form.constant)
            for at, form in forms.items()
        }

    def _start_and_steps(self, offsets: list[Affine]) -> tuple[Value, Value]:
        """The first, and an array of each one's distance from it."""
        builder = self.builder
        steps = [materialise(builder, self.new_affines.sum((each, 1), (offsets[0], -1))) for each in offsets]
        return materialise(builder, offsets[0]), builder.make(types.array(UINT, len(steps)), steps)

    def _write(self, group: Span, op: Op) -> None:
        builder, values = self.builder, dict[int, Value]()
        for member, constant in group.members.items():
            value = self.get(member.operands[3])
            values[constant] = (
                builder.add(values[constant], value) if group.access.kind == "add" and constant in values else value
            )
        if self.layouts[group.access.tensor].is_hope:
            offsets, constants = self._any_offsets(group), sorted(values)
            place = self._start_and_steps([offsets[each] for each in constants])
            self.held.add(group, self.get(group.place.enabled), *place, [values[each] for each in constants])
            return
        shared = group.access.kind == "add" and group.access.tensor not in self.private and _size(group) >= 4
        if shared and self._sum(
            group, op, {at: value for at, value in values.items() if value is not zero(value.type)}
        ):
            return
        self.added_by_each_lane.add(group.access.tensor)
        self.sums.long_runs.add(group.access.tensor)
        with builder.when(self.get(group.place.enabled)):
            if shared and self._is_only_added(group):
                self._pass_halo(group, op, values)
            with self.sums.unless_in_table(group.access, lambda: self._base(group), values):
                for piece in self._pieces(group, op, sorted(values)):
                    self._move(group, op, piece, values)

    def _sum(self, group: Span, op: Op, values: dict[int, Value]) -> bool:
        """Sums the terms first, if a warp's lanes are likely to share the address. Says whether it did."""
        atoms = list(group.base.atoms)
        may_wait = group.access.tensor in self.sums.tables or (self.has_teams and self._is_only_added(group))
        if may_wait and not self.threads.of(*atoms, group.place.enabled):
            self._remark(group, "is summed in registers, then over the block")
            own_loops = self.loops[1:] if self.persistent else self.loops
            self.until_the_end.add(group, values, many=prod(map(max_trip_count, own_loops)) > SHORT_SUM)
            return True
        lanes, keys = Varies.X if self.tiled else Varies.THREAD, self._keys(atoms)
        apart = [each for each in keys or atoms if self.threads.of(each) & lanes]
        if not (all(map(self._is_row_number, apart)) and self._is_only_added(group)):
            return False
        self._remark(group, "is summed over the warp before it is added")
        if self.persistent or self._visits(keys) > SHORT_SUM:
            self.sums.long_runs.add(group.access.tensor)
        deferred, together = self.until_the_next_iteration, self._converged(op)
        if keys and deferred and deferred.scope is not self.builder.region and self.threads.reached(op) & lanes:
            deferred.add(group, values, keys)
        else:
            terms = Terms.of(group, self.builder, self.get, values)
            found = tuple(self.builder.cast(self.get(key), UINT) for key in keys)
            self.sums.post(terms, None if together and not apart else found or (terms.base,))
        return True

    def _is_only_added(self, group: Span) -> bool:
        return self.layouts[group.access.tensor].use.only_added

    def _visits(self, keys: tuple[Value, ...]) -> float:
        """How often a thread may come back to one address here, in loops that do not move it on."""
        moving, visits = set(keys), 1.0
        for loop in reversed(self.loops):
            if loop.kind is ops.FOR and loop.regions[0].arguments[0] in moving:
                moving.update(self._keys([loop.operands[0]]))
            else:
                visits *= max_trip_count(loop)
        return visits

    def _keys(self, atoms: list[Value]) -> tuple[Value, ...]:
        """The indices that an offset is worked out from: lanes that agree on them agree on it. Empty if unusual."""
        pending, keys = list(atoms), dict[Value, None]()
        for value in filter(self.threads.of, islice(pending, _MAX_KEY_OPS)):
            if value.op and value.op.kind in _KEEPING_KEYS and value.op.operands[0].type in (INT, UINT):
                pending += value.op.operands
            elif index := self._tolerated(value):
                pending.append(index)
            else:
                keys[value] = None
        return tuple(keys) if len(pending) < _MAX_KEY_OPS else ()

    def _tolerated(self, value: Value) -> Value | None:
        """The `i` of `i < size ? i : 0`, which is how a tolerant build writes a subscript."""
        choice = value.made_by(ops.SELECT)
        test = choice.operands[0].made_by(ops.LT) if choice and choice.operands[2] is zero(value.type) else None
        if not (choice and test) or self.threads.of(test.operands[1]):
            return None
        return choice.operands[1] if self.affines.of(test.operands[0]) == self.affines.of(choice.operands[1]) else None

    def _is_row_number(self, key: Value) -> bool:
        """A quotient by a size, which most warps lie within."""
        if key.op is None or key.op.kind is not ops.DIV or self.threads.of(size := key.op.operands[1]):
            return False
        return not isinstance(size, Constant) or size.number >= WARP

    def _converged(self, op: Op) -> bool:
        return self.tiled and Varies.X not in self.threads.reached(op)

    def _row(self, group: Span, op: Op) -> tuple[int, bool]:
        """The bytes from one lane's offset to the next one's, if the whole warp is here; and whether that is sure."""
        varying = {atom: factor for atom, factor in group.base.terms if Varies.X in self.threads.of(atom)}
        lane = next((atom for atom in varying if launch_index(atom) == (ops.THREAD_INDEX, 0)), None)
        is_sure = len(varying) == 1
        # A plain function's rows of positions nearly always follow each other.
        is_likely = self._converged(op) and (is_sure or positions_of(self.original))
        return max(varying[lane], 0) if lane and is_likely else 0, is_sure

    def _pass_halo(self, group: Span, op: Op, values: dict[int, Value]) -> None:
        """A stencil's terms for a neighbouring lane's elements go to that lane, to join its own."""
        builder, (row, is_sure) = self.builder, self._row(group, op)
        if not (row and is_sure):
            return
        lane = builder.value(ops.THREAD_INDEX, attribute=0)
        rows = [constant // row for constant in sorted(values, key=abs)]
        own = max(rows, key=rows.count)
        for constant in list(values):
            distance = constant // row - own
            if abs(distance) == 1 and (home := constant - distance * row) in values:
                self._remark(group, "gathers its neighbours' terms before it is added")
                term = values.pop(constant)
                (passed,) = helper(builder, ACTING, "from_lane", (-distance,), term.type, term)
                values[home] = builder.add(values[home], passed)
                with builder.when(builder.eq(lane, 0 if distance < 0 else WARP - 1)):
                    builder.op(ops.ATOMIC, self._address(group, op, constant), term, attribute=ops.ADD)

    def _address(self, group: Span, op: Op, constant: int) -> Value:
        tensor = self.sums.target(group.access.tensor, self.get(op.operands[1]))
        return address(self.builder, tensor, self._base(group), constant, group.access.type)

    def _alignment(self, group: Span) -> tuple[int, bool]:
        """What the base address is a multiple of; and False if that holds only where strides and offsets are kind."""
        layout = self.layouts[group.access.tensor]
        if layout.likely_alignment:
            return layout.likely_alignment, False
        sure, hoped = [group.base.constant], []
        for atom, factor in group.base.terms:
            if _is_pitch(atom):
                hoped.append(factor * layout.pitch_alignment)
            elif self.tiled and layout.row and not launch_index(atom) and self._may_start_a_row(atom):
                hoped.append(factor)  # such as the start of a row in a flat tensor
            else:
                sure.append(factor)
        alignment = gcd(layout.alignment, *sure)
        return alignment, all(factor % alignment == 0 for factor in hoped)

    def _may_start_a_row(self, atom: Value) -> bool:
        return Varies.TIME not in self.threads.of(atom) or (atom.op is not None and atom.op.kind is ops.MUL)

    def _pieces(self, group: Span, op: Op, constants: list[int]) -> Iterator[_Piece]:
        size, layout = _size(group), self.layouts[group.access.tensor]
        verb = {"read": "ReadOnly" if layout.is_constant else "Read", "write": "Write", "add": "Add"}[group.access.kind]
        wide_verb = "AddOwned" if verb == "Add" and group.access.tensor in self.private else verb
        (row, _), direct = self._row(group, op), _UNSTAGED_READS if op.kind is READ else WIDEST
        whole_row = constants == list(range(constants[0], constants[0] + row, size)) and row % 4 == 0
        if whole_row and (row > direct or row & row - 1) and row <= _MAX_STAGED_ROW and layout.row:
            self._remark(group, f"is staged through shared memory, {row} bytes for each thread")
            self.longest_row = max(self.longest_row, row)
            yield _Piece(constants, wide_verb, None)
            return
        alignment, certain = self._alignment(group)
        widest = alignment if wide_verb != "Add" or group.access.type is FLOAT else size
        remaining = set(constants)
        for constant in filter(remaining.__contains__, constants):
            runs = [
                range(constant, constant + width, size)
                for width in (16, 8, 4, 2)
                if size < width <= widest and constant % width == 0
            ]
            run = next(filter(remaining.issuperset, runs), None)
            if run:
                self._remark(group, f"moves {len(run) * size} bytes at a time")
                remaining.difference_update(run)
            yield _Piece(run, wide_verb, certain) if run else _Piece([constant], verb, True)

    def _move(
        self, group: Span, op: Op, piece: _Piece, values: dict[int, Value] | None = None, enabled: Value = TRUE
    ) -> tuple[Value, ...]:
        builder, span = self.builder, types.array(group.access.type, len(piece.constants))
        operands = [self._address(group, op, piece.constants[0])]
        operands += [builder.make(span, [values[constant] for constant in piece.constants])] if values else []
        operands += [] if enabled is TRUE else [enabled]
        arguments, result = (f"kb::{piece.verb}", span.length), VOID if values else span
        is_word = span.length * _size(group) == WIDEST and piece.aligned is False
        if values and is_word and self._row(group, op)[0] == WIDEST:
            self.longest_row = max(self.longest_row, WIDEST)
            return helper(builder, ACTING, "move_or_stage", arguments, result, *operands)
        if piece.aligned is None:
            is_sure = str(self._row(group, op)[1]).lower()
            return helper(builder, ACTING, "stage", (*arguments, is_sure), result, *operands)
        return helper(
            builder, ACTING if values else READING, "move", (*arguments, str(piece.aligned).lower()), result, *operands
        )


def uniformity_of(kernel: Function, layouts: dict[TensorPath, Layout]) -> Uniformity:
    """Shared memory counts as constant, since a kernel that has any makes nothing but guesses from the answer."""

    def reads_constant(op: Op) -> bool:
        if op.kind is READ:
            return layouts[op.attribute.tensor].is_constant
        return op.kind is ops.LOAD and origin_of(op.operands[0]) is ops.SHARED

    return Uniformity(kernel, reads_constant)


def _stand_ins(kernel: Function) -> dict[Op, Value]:
    """For each read that is only used in `enabled ? read : number`, that number, as where an input may be one."""
    uses = Counter(operand for op in kernel.body.walk() for operand in op.operands)
    found = {}
    for enabled, value, number in (op.operands for op in kernel.body.walk() if op.kind is ops.SELECT):
        is_own = value.op is not None and value.op.kind is READ and value.op.operands[0] is enabled and uses[value] == 1
        if value.op and is_own and is_fixed_in(kernel, number):
            found[value.op] = number
    return found


def _size(group: Span) -> int:
    return types.layout(group.access.type).size


def _is_pitch(atom: Value) -> bool:
    """Whether it is a stride that is known only at run time, or a multiple of one."""
    op = atom.op
    if op and op.kind in (ops.MUL, ops.CAST):
        return any(map(_is_pitch, op.operands))
    return op is not None and op.kind is ops.TENSOR_STRIDE
