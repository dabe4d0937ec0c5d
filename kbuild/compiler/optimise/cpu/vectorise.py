"""Applies a schedule: makes a function that runs a group of neighbouring threads in step, one in each lane of a vector.

Any order of threads is a valid one, so this is right even where tensors overlap. Only what is then moved or put off
(rows.py, a worker's private sums, and iterations that became threads) needs tensors to be apart.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import combinations
from typing import NamedTuple

from kbuild.compiler.analysis.effects import Effects
from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.analysis.uniformity import Uniformity, Varies
from kbuild.compiler.indices.accesses import Access
from kbuild.compiler.indices.launch import launch_index
from kbuild.compiler.indices.terms import Term, all_of
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Function, Op, Region, Value
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import BOOL, UINT
from kbuild.compiler.optimise.cpu.accesses import LowerForVectors, innermost
from kbuild.compiler.optimise.cpu.along_rows import along_rows
from kbuild.compiler.optimise.cpu.lane_strides import VARYING, LaneStrides
from kbuild.compiler.optimise.cpu.masking import Masking
from kbuild.compiler.optimise.cpu.memory import Memory
from kbuild.compiler.optimise.cpu.native import NotVectorised, lanes, native
from kbuild.compiler.optimise.cpu.quotients import with_shared_quotients
from kbuild.compiler.optimise.cpu.rows import Rows
from kbuild.compiler.optimise.cpu.scalarise import Scalarise
from kbuild.compiler.optimise.cpu.schedule import Schedule
from kbuild.compiler.optimise.cpu.segments import Segments, in_segments
from kbuild.compiler.optimise.cpu.values import Values
from kbuild.compiler.optimise.form import Form
from kbuild.compiler.optimise.row_loops import find_row_loops
from kbuild.compiler.optimise.runs import in_runs
from kbuild.compiler.optimise.scalar_accesses import WRITE, is_access, place_of
from kbuild.compiler.passes.dead_code import remove_dead_code
from kbuild.compiler.passes.exits import open_counted_loops
from kbuild.diagnostics import Note

MAX_LOCAL_BYTES = 32 << 10  # of one thread; a group's must fit the stack

_Pair = tuple[TensorPath, TensorPath]


class Summed(NamedTuple):
    """A tensor that is only added to, and how."""

    path: TensorPath
    uniform: bool  # all of a group's lanes add to one element
    scattered: bool


class AlongRows(NamedTuple):
    """A copy for long rows, which comes before the others where its conditions hold. They are as in `Vectorised`."""

    function: Function
    condition: Term
    apart: dict[_Pair, bool]
    dense: list[tuple[TensorPath, int]]


class Vectorised(NamedTuple):
    schedule: Schedule
    # It takes the kernel's parameters, the threads in a row, whether its worker is alone, and a pointer to each sum.
    function: Function
    is_across_threads: bool  # or else `function` is that of `along_rows`, and the only copy
    sums: list[Summed]
    condition: Term
    apart: dict[_Pair, bool]  # must not overlap; True if they may be one and the same
    # A second copy runs where these dimensions are contiguous: of `function`, or of the vector code in `segments`.
    dense: list[tuple[TensorPath, int]]
    segments: Segments | None
    along_rows: AlongRows | None
    remarks: list[Note]


def vectorise(schedule: Schedule) -> Vectorised:
    """Raises NotVectorised."""
    form = schedule.form
    swapped = form.rewritten(_Swapped(form.kernel, schedule.axis).run()) if schedule.axis else form
    loops = find_row_loops(swapped, schedule.shortest_row) if schedule.shortest_row else None
    segments = None
    if schedule.shortest_segment and not loops:  # Beside a loop over a row, a thread's divisions cost little.
        segments = in_segments(swapped.facts, schedule.shortest_segment)
    copies, remarks, rows = list[_Copy](), [], None
    is_across = not (loops and schedule.only_along_rows)
    if is_across:
        copies.append(_Copy(schedule, swapped, shares_quotients=not segments))
        remarks.append(f"vectorised across threads along {'xyz'[schedule.axis]}")
    if segments:
        copies.append(_Copy(schedule, swapped.rewritten(segments.kernel), shares_quotients=False))
        segments = segments._replace(kernel=copies[-1].function)
        remarks.append("a flat index is divided once for each row, where rows are long")
    apart = _apart(schedule, [pair for copy in copies for pair in copy.rows.reordered], bool(form.facts.threads))
    if loops:
        copy = _Copy(schedule, swapped.rewritten(along_rows(swapped, loops)))
        copies.append(copy)
        own = _apart(schedule, copy.rows.reordered, reorders_iterations=True)
        condition = all_of([loops.condition, *filter(None, own.values())])
        rows = AlongRows(copy.function, condition, _may_be_same(own), copy.contiguous_dimensions())
        remarks.append(
            f"vectorised along each thread's rows, where those have {schedule.shortest_row} elements or more"
        )
    best = copies[-1] if segments else copies[0]
    dense = best.contiguous_dimensions() if segments or best.lowered.size() <= schedule.most_copied else []
    if segments:  # they pay at any stride, and what is only read is often broadcast
        dense = [(path, dimension) for path, dimension in dense if form.uses[path].written]
    steps = [(op.attribute.tensor, copy.strides.of(place_of(op).offset)) for copy in copies for op in copy.accesses]
    return Vectorised(
        schedule,
        copies[0].function,
        is_across,
        [Summed(path, (path, 0) in steps, (path, VARYING) in steps) for path in schedule.summed],
        all_of([form.condition, *filter(None, apart.values())]),
        _may_be_same(apart),
        dense,
        segments,
        rows,
        [*(Note(remark, form.kernel.span) for remark in remarks), *best.remarks(form)],
    )


def _may_be_same(apart: dict[_Pair, Term | None]) -> dict[_Pair, bool]:
    return {pair: condition is not None for pair, condition in apart.items()}


def _apart(schedule: Schedule, reordered: Collection[_Pair], reorders_iterations: bool) -> dict[_Pair, Term | None]:
    """The tensors that must not overlap, each pair with the condition under which it may be one view instead."""
    form, found = schedule.form, dict[_Pair, Term | None]()
    for pair in combinations(sorted(form.uses), 2):
        written = [form.uses[path].written for path in pair]
        if not set(pair).isdisjoint(schedule.summed) or (all(written) and not form.private.isdisjoint(pair)):
            found[pair] = None
        elif pair in reordered or (reorders_iterations and any(written)):
            found[pair] = form.may_be_same(*pair)
    return found


class _Swapped(Rewriter):
    def __init__(self, function: Function, axis: int) -> None:
        super().__init__(function, {})
        self.exchanged = {0: axis, axis: 0}

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op.kind in ops.LAUNCH or op.kind is ops.GLOBAL_INDEX:
            return self.builder.op(op.kind, attribute=self.exchanged.get(op.attribute, op.attribute))
        return super().rewrite(op)


class _Copy:
    """The vector code for one form of the kernel, whose lanes lie along x."""

    def __init__(self, schedule: Schedule, form: Form, shares_quotients: bool = True) -> None:
        kernel = form.kernel
        if any(op.kind is ops.FOR for op in kernel.body.walk()):
            kernel = open_counted_loops(_in_own_runs(form), lambda loop: True)
        self.lowered = _swept(LowerForVectors(_swept(Scalarise(kernel, {})), form.private, schedule.summed))
        self.strides = LaneStrides(self.lowered)
        if shares_quotients:
            self.lowered, self.strides = with_shared_quotients(self.lowered, self.strides)
        self.accesses = list(filter(is_access, self.lowered.body.walk()))
        self._reject_large_variables()
        self.rows = Rows(self.lowered, self.strides)
        self.function = self._in_lanes(schedule)

    def _reject_large_variables(self) -> None:
        total = 0
        for op in self.lowered.body.walk():
            if op.kind is ops.VARIABLE and op.result in self.strides.varying_variables:
                total += types.layout(op.attribute).size
                if total > MAX_LOCAL_BYTES:
                    raise NotVectorised(f"a thread has more than {MAX_LOCAL_BYTES:,} bytes of local arrays", op.span)

    def _in_lanes(self, schedule: Schedule) -> Function:
        kernel = self.lowered
        parameters = [Value(each.type, each.name) for each in kernel.parameters]
        width, alone = Value(UINT, "width"), Value(BOOL, "alone")
        sums = {
            use.path: Value(types.pointer(native(f"SumsOf<{lanes(use.scalar)}>")), f"{use.name} sums")
            for use in map(schedule.form.uses.__getitem__, schedule.summed)
        }
        body = Region(*parameters, width, alone, *sums.values())
        builder = Builder(Function(kernel.name, body, span=kernel.span, inline=True))
        values = Values(builder, self.strides)
        for old, new in zip(kernel.parameters, parameters, strict=True):
            values.define(old, new)
        Masking(kernel, Memory(values, self.rows, sums, alone), width).run()
        return remove_dead_code(builder.function, Effects())

    def contiguous_dimensions(self) -> list[tuple[TensorPath, int]]:
        """The last ones, where neighbouring lanes take neighbouring elements."""
        found = [op.attribute for op in self.accesses if self.strides.is_contiguous(innermost(op))]
        return sorted({(each.tensor, len(each.subscripts) - 2) for each in found if len(each.subscripts) > 1})

    def remarks(self, form: Form) -> Iterator[Note]:
        """The first of each sort for each tensor."""
        said: set[str] = set()
        for op in self.accesses:
            access, step = op.attribute, self.strides.of(place_of(op).offset)
            if not access.tensor:
                continue
            name, messages = f"`{form.uses[access.tensor].name}`", []
            if access.kind == "add":
                how = "for each lane" if step == 0 else "by each worker"
                messages.append(f"adds to {name} are summed privately {how}, with no atomics")
            elif access.kind == "write" and access.tensor in form.private:
                messages.append(f"{name} needs no atomics, since each element belongs to one thread")
            elif op.kind is WRITE and access.kind != "write":
                messages.append(f"this atomic on {name} is done one thread at a time")
            if op in self.rows.members:
                messages.append(f"neighbouring elements of {name} move together, a row for each thread")
            elif step == VARYING and access.kind in ("read", "write"):
                messages.append(f"{name} is accessed lane by lane, unless these subscripts turn out to be consecutive")
            yield from (Note(message, op.span) for message in messages if message not in said)
            said.update(messages)


def _in_own_runs(form: Form) -> Function:
    """Where each thread walks along a row of its own, rows.py can then join the accesses."""
    threads = Uniformity(form.kernel, lambda op: op.kind is ops.LOAD)

    def is_own_row(loop: Op, access: Access) -> bool:
        # Where only the last subscript varies, and by one from thread to thread, lanes are contiguous as they are.
        *outer, last = access.subscripts
        apart = [atom for atom, factor in last.terms if factor != 1 or not launch_index(atom)]
        return bool(threads.of(*(atom for each in outer for atom in each.atoms), *apart) & Varies.X)

    return in_runs(form, is_own_row)


def _swept(rewriter: Rewriter) -> Function:
    return remove_dead_code(rewriter.run(), Effects())
