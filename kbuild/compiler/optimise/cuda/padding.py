"""Pads the records of a shared array that all lanes of a loop read together, so that they load 16 bytes at once.

    shared Splat[256]  (44 bytes each)      ->      shared { Splat, uint[1] }[256]

Such a loop is otherwise bound by its loads. Where lanes read different records, padding could cause bank conflicts.
"""

from __future__ import annotations

from dataclasses import replace

from kbuild.compiler.analysis.uniformity import Uniformity, Varies
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Function, Op, SharedVariable, Value
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import UINT, Array, Field, Pointer, Struct
from kbuild.compiler.optimise.cuda.layouts import WIDEST

_MAX_SHARED_BYTES = 24 << 10  # so that no fewer blocks fit on a multiprocessor than its registers allow


def with_padded_records(kernel: Function) -> Function:
    body = list(kernel.body.walk())
    variables = dict.fromkeys(op.attribute for op in body if op.kind is ops.SHARED)
    padded = {variable: wider for variable in variables if (wider := _padded(variable))}
    if not padded or any(op.kind is ops.TEXT for op in body):
        return kernel
    threads, broadcast = Uniformity(kernel, lambda op: False), set()
    for op in body:
        for position, operand in enumerate(op.operands):
            variable, depth = _inside(operand)
            if variable not in padded:
                continue
            allowed = (ops.MEMBER, ops.LOAD, ops.STORE) if depth else (ops.MEMBER,)
            in_loop = op.kind is ops.LOAD and Varies.TIME in threads.of(operand)
            if position or op.kind not in allowed or (op.kind is ops.LOAD and threads.of(operand) & Varies.THREAD):
                del padded[variable]
            elif in_loop:
                broadcast.add(variable)
    padded = {variable: wider for variable, wider in padded.items() if variable in broadcast}
    fits = sum(types.layout(padded.get(each, each).type).size for each in variables) <= _MAX_SHARED_BYTES
    return _Pad(kernel, padded).run() if padded and fits else kernel


def _padded(variable: SharedVariable) -> SharedVariable | None:
    if not isinstance(variable.type, Array) or isinstance(record := variable.type.element, Array):
        return None
    size = types.layout(record).size
    if size % 4 or size % WIDEST == 0 or size < 12:
        return None
    fields = Field("record", record), Field("padding", types.array(UINT, -size % WIDEST // 4))
    return replace(variable, type=types.array(Struct("Padded", fields), variable.type.length))


def _inside(pointer: Value) -> tuple[SharedVariable | None, int]:
    """The shared variable that it points into, and how many members deep."""
    depth = 0
    while isinstance(pointer.type, Pointer) and pointer.op and pointer.op.kind is ops.MEMBER:
        pointer, depth = pointer.op.operands[0], depth + 1
    return pointer.op.attribute if pointer.op and pointer.op.kind is ops.SHARED else None, depth


class _Pad(Rewriter):
    def __init__(self, kernel: Function, padded: dict[SharedVariable, SharedVariable]) -> None:
        super().__init__(kernel, {})
        self.padded = padded

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op.kind is ops.SHARED and op.attribute in self.padded:
            return self.builder.op(ops.SHARED, attribute=self.padded[op.attribute])
        results = super().rewrite(op)
        variable, depth = _inside(op.result) if op.kind is ops.MEMBER else (None, 0)
        return (self.builder.member(results[0], 0),) if depth == 1 and variable in self.padded else results
