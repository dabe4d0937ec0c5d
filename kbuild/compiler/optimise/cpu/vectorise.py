"""Makes a kernel into a function that runs a group of neighbouring threads in step, one in each lane of a vector.

Any order of threads is a valid one, so this is right even where tensors overlap. Only what is then moved or put off
(rows.py, and a worker's private sums) needs tensors to be apart, which the kernel checks before it starts.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from kbuild.compiler.analysis.effects import Effects
from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.analysis.uniformity import Uniformity, Varies
from kbuild.compiler.indices.accesses import TensorUse, launch_axes, tensor_uses
from kbuild.compiler.indices.affine import Affine, Affines
from kbuild.compiler.indices.dependence import owned_tensors
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.control import is_loop
from kbuild.compiler.ir.nodes import Function, Op, Region, Value
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import BOOL, FLOAT, UINT
from kbuild.compiler.optimise.canonical import cooperates
from kbuild.compiler.optimise.cpu.accesses import WRITE, LowerAccesses, is_access, place_of
from kbuild.compiler.optimise.cpu.lane_strides import VARYING, LaneStrides
from kbuild.compiler.optimise.cpu.masking import Masking
from kbuild.compiler.optimise.cpu.memory import Memory
from kbuild.compiler.optimise.cpu.native import NotVectorised, lanes, native
from kbuild.compiler.optimise.cpu.rows import Rows
from kbuild.compiler.optimise.cpu.scalarise import Scalarise
from kbuild.compiler.optimise.cpu.values import Values
from kbuild.compiler.optimise.cuda.layouts import fastest_axis, step_along
from kbuild.compiler.optimise.runs import in_runs
from kbuild.compiler.passes.dead_code import remove_dead_code
from kbuild.compiler.passes.exits import open_counted_loops
from kbuild.diagnostics import Note

MAX_LOCAL_BYTES = 32 << 10  # of one thread; a group's must fit the stack
_MAX_COPIED_OPS, _MAX_COPIED_OPS_WITH_LOOPS = 80, 200
_WIDEST_ROW, _TILE_WIDTH = 1 << 30, 16
_LAUNCH = (*ops.LAUNCH, ops.GLOBAL_INDEX)

Uses = dict[TensorPath, TensorUse]


class Summed(NamedTuple):
    """A tensor that is only added to, and how."""

    path: TensorPath
    uniform: bool  # all of a group's lanes add to one element
    scattered: bool


class Vectorised(NamedTuple):
    # It takes the kernel's parameters, the threads in a row, whether its worker is alone, and a pointer to each sum.
    function: Function
    tensors: Uses
    sums: list[Summed]
    apart: dict[tuple[TensorPath, TensorPath], bool]  # must not overlap; True if they may be one and the same
    axis: int  # along which lanes lie. The function sees it as x, and x as it
    flat_axes: set[int]  # along which the launch must have one thread
    joined_width: int  # blocks that lie side by side are run as one, up to this many threads wide; 0 if they cannot be
    dense: list[tuple[TensorPath, int]]  # a second copy is worth having for when these dimensions are contiguous
    remarks: list[Note]


def vectorise(kernel: Function) -> Vectorised:
    """The vector form of a flattened kernel. Raises NotVectorised."""
    flat = kernel
    _refuse_obstacles(flat)
    uses = tensor_uses(flat, affines := Affines())
    if uses is None:
        raise NotVectorised("it chooses among tensors or pointers at run time", kernel.span)
    axes = launch_axes(flat)
    if not axes and not cooperates(flat):
        raise NotVectorised("all of its threads do the same", kernel.span)
    axis = 0 if cooperates(flat) else fastest_axis(uses, axes)
    atomic = [path for path, use in uses.items() if any(each.kind in ("add", "take") for each in use.accesses)]
    owned = owned_tensors(flat, (uses[path] for path in atomic), affines)
    summed = [path for path in atomic if path not in owned and uses[path].only_added and _scalar(uses[path]).bits >= 32]

    if axis:
        flat = _Turned(flat, axis).run()
    if any(op.kind is ops.FOR for op in flat.body.walk()):
        flat = open_counted_loops(_along_rows(flat), lambda loop: True)
    flat = _swept(Scalarise(flat, {}))
    flat = _swept(LowerAccesses(flat, owned, set(summed)))
    shapes = LaneStrides(flat)
    _refuse_large_variables(flat, shapes)
    rows = Rows(flat, shapes)
    apart = dict(rows.reordered)
    for one, other in product([*summed, *sorted(owned)], uses):
        if one != other and (one in summed or other in atomic or uses[other].written):
            apart[min(one, other), max(one, other)] = False
    accesses = [op for op in flat.body.walk() if is_access(op)]
    own_place = (op.kind in (ops.THREAD_INDEX, ops.BLOCK_INDEX) and op.attribute == 0 for op in flat.body.walk())
    most_copied = _MAX_COPIED_OPS_WITH_LOOPS if any(map(is_loop, flat.body.walk())) else _MAX_COPIED_OPS
    return Vectorised(
        _in_lanes(flat, shapes, rows, {path: uses[path] for path in summed}),
        uses,
        [_summed(path, accesses, shapes) for path in summed],
        apart,
        axis,
        {0, 1, 2} - axes if owned else set(),
        0 if cooperates(flat) or any(own_place) else _TILE_WIDTH if _transposes(uses, axis) else _WIDEST_ROW,
        _contiguous_dimensions(accesses, shapes) if flat.size() <= most_copied else [],
        [
            Note(f"vectorised across threads along {'xyz'[axis]}", kernel.span),
            *_remarks(accesses, shapes, rows, uses, owned),
        ],
    )


def _along_rows(kernel: Function) -> Function:
    """Where each thread walks along a row of its own, rows.py can then join the accesses."""
    threads = Uniformity(kernel, lambda op: op.kind is ops.LOAD)

    def is_own_row(loop: Op, element: Op, last: Affine) -> bool:
        # Where only the last subscript varies, and by one from thread to thread, lanes are contiguous as they are.
        apart = [atom for atom, factor in last.terms if factor != 1 or not atom.op or atom.op.operands]
        return bool(threads.of(*element.operands[1:-1], *apart) & Varies.X)

    return in_runs(kernel, is_own_row)


def _swept(rewriter: Rewriter) -> Function:
    return remove_dead_code(rewriter.run(), Effects())


def _scalar(use: TensorUse) -> types.Scalar:
    scalar = types.scalar_of(use.type.element)
    assert scalar
    return scalar


class _Turned(Rewriter):
    def __init__(self, function: Function, axis: int) -> None:
        super().__init__(function, {})
        self.exchanged = {0: axis, axis: 0}

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op.kind in _LAUNCH:
            return self.builder.op(op.kind, attribute=self.exchanged.get(op.attribute, op.attribute))
        return super().rewrite(op)


def _refuse_obstacles(kernel: Function) -> None:
    for op in kernel.body.walk():
        if op.kind is ops.PRINT or op.kind is ops.TEXT:
            raise NotVectorised("it prints" if op.kind is ops.PRINT else "it has `__intrinsic_asm` text", op.span)
        for inner in op.regions[0].walk() if op.kind is ops.LOOP else ():
            if inner.kind is ops.COMPARE_EXCHANGE or (inner.kind is ops.ATOMIC and _is_tested(inner, op)):
                raise NotVectorised("a thread may wait here for another, which lanes in step cannot", inner.span)


def _is_tested(atomic: Op, loop: Op) -> bool:
    return atomic.result.type is not FLOAT and any(atomic.result in op.operands for op in loop.regions[0].walk())


def _refuse_large_variables(kernel: Function, shapes: LaneStrides) -> None:
    total = 0
    for op in kernel.body.walk():
        if op.kind is ops.VARIABLE and op.result in shapes.varying_variables:
            total += types.layout(op.attribute).size
            if total > MAX_LOCAL_BYTES:
                raise NotVectorised(f"a thread has more than {MAX_LOCAL_BYTES:,} bytes of local arrays", op.span)


def _in_lanes(kernel: Function, shapes: LaneStrides, rows: Rows, summed: Uses) -> Function:
    parameters = [Value(each.type, each.name) for each in kernel.parameters]
    width, alone = Value(UINT, "width"), Value(BOOL, "alone")
    sums = {
        path: Value(types.pointer(native(f"SumsOf<{lanes(_scalar(use))}>")), f"{use.name} sums")
        for path, use in summed.items()
    }
    body = Region(*parameters, width, alone, *sums.values())
    builder = Builder(Function(kernel.name, body, span=kernel.span, inline=True))
    values = Values(builder, shapes)
    for old, new in zip(kernel.parameters, parameters, strict=True):
        values.define(old, new)
    Masking(kernel, Memory(values, rows, sums, alone), width).run()
    return remove_dead_code(builder.function, Effects())


def _transposes(uses: Uses, axis: int) -> bool:
    """Whether lanes cross the rows of a tensor that the threads of another axis run along."""
    return any(
        any(step_along(outer, axis) for outer in touch.subscripts[:-1])
        and any(step_along(touch.subscripts[-1], other) for other in {0, 1, 2} - {axis})
        for use in uses.values()
        for touch in use.accesses
    )


def _contiguous_dimensions(accesses: list[Op], shapes: LaneStrides) -> list[tuple[TensorPath, int]]:
    """The last ones, where neighbouring lanes take neighbouring elements."""
    found = [op.attribute for op in accesses if shapes.of(place_of(op).innermost) == 1]
    return sorted(
        {(each.tensor, len(each.subscripts) - 2) for each in found if each.tensor and len(each.subscripts) > 1}
    )


def _summed(path: TensorPath, accesses: list[Op], shapes: LaneStrides) -> Summed:
    found = {shapes.of(place_of(op).offset) for op in accesses if op.attribute.tensor == path}
    return Summed(path, 0 in found, VARYING in found)


def _remarks(accesses: list[Op], shapes: LaneStrides, rows: Rows, uses: Uses, owned: set[TensorPath]) -> Iterator[Note]:
    """The first of each sort for each tensor."""
    said: set[str] = set()
    for op in accesses:
        access, shape = op.attribute, shapes.of(place_of(op).offset)
        if access.tensor is None:
            continue
        name, messages = f"`{uses[access.tensor].name}`", []
        if access.kind == "add":
            how = "for each lane" if shape == 0 else "by each worker"
            messages.append(f"adds to {name} are summed privately {how}, with no atomics")
        elif op.kind is WRITE and access.kind == "write" and access.tensor in owned:
            messages.append(f"{name} needs no atomics, since each element belongs to one thread")
        elif op.kind is WRITE and access.kind != "write":
            messages.append(f"this atomic on {name} is done one thread at a time")
        if op in rows.members:
            messages.append(f"neighbouring elements of {name} move together, a row for each thread")
        elif shape == VARYING and access.kind in ("read", "write"):
            messages.append(f"{name} is accessed lane by lane, unless these subscripts turn out to be consecutive")
        yield from (Note(message, op.span) for message in messages if message not in said)
        said.update(messages)
