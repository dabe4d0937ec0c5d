"""Runs a kernel's threads one after another in Python, and records each access to a tensor."""

import itertools
import math
from typing import NamedTuple

from kbuild.compiler.indices.terms import as_function
from kbuild.compiler.ir import numbers, ops
from kbuild.compiler.ir.nodes import Constant

_MAX_STEPS = 60


class Tensor(NamedTuple):
    """Contiguous, with 4-byte elements."""

    name: str
    shape: tuple

    def stride(self, dimension):
        return 4 * math.prod(self.shape[dimension + 1 :]) if dimension < len(self.shape) else 0


class Access(NamedTuple):
    op: object
    tensor: str
    element: tuple  # its subscripts, or its distance from `data_ptr()`
    thread: tuple
    iterations: tuple  # of the loops around it


class TooLong(Exception):
    pass


class Thread:
    def __init__(self, launch, accesses):
        self.launch, self.accesses, self.values, self.iterations, self.steps = launch, accesses, {}, (), 0

    def call(self, function, arguments):
        return self.region(function.body, arguments)[1]

    def region(self, region, arguments=()):
        """The kind of terminator that control leaves by, and its operands."""
        self.values.update(zip(region.arguments, arguments, strict=True))
        for op in region.ops:
            given = [each.number if isinstance(each, Constant) else self.values[each] for each in op.operands]
            if op.kind.terminates:
                return op.kind, given
            if op.kind is ops.IF:
                end, results = self.region(op.regions[not given[0]])
            else:
                end, results = self.loop(op, given) if op.regions else (ops.YIELD, [self.compute(op, given)])
            if end is not ops.YIELD:
                return end, results
            self.values.update(zip(op.results, results, strict=False))
        raise AssertionError("a region has no terminator")

    def loop(self, op, given):
        counted, outer = op.kind is ops.FOR, self.iterations
        counters, carried = (range(*given[:3]), given[3:]) if counted else (itertools.count(), given)
        end = None
        for counter in counters:
            self.steps += 1
            if self.steps > _MAX_STEPS:
                raise TooLong
            self.iterations = (*outer, counter)
            end, carried = self.region(op.regions[0], [counter, *carried] if counted else carried)
            if end is not ops.CONTINUE:
                break
        self.iterations = outer
        return ops.RETURN if end is ops.RETURN else ops.YIELD, carried

    def compute(self, op, given):
        kind, launch = op.kind, self.launch
        if kind is ops.GLOBAL_INDEX:
            at = op.attribute
            return launch[ops.BLOCK_INDEX][at] * launch[ops.BLOCK_SIZE][at] + launch[ops.THREAD_INDEX][at]
        if kind in launch:
            return launch[kind][op.attribute]
        if kind is ops.TENSOR_SIZE:
            return (*given[0].shape, *[1] * 6)[given[1]]
        if kind is ops.TENSOR_SPAN:
            return 4 * math.prod(given[0].shape)
        if kind is ops.TENSOR_STRIDE:
            return given[0].stride(given[1])
        if kind in (ops.TENSOR_ELEMENT, ops.TENSOR_DATA):
            return given[0].name, tuple(given[1:]) or (0,)
        if kind is ops.OFFSET:
            return given[0][0], (given[0][1][0] + given[1],)
        if kind in (ops.LOAD, ops.STORE, ops.ATOMIC):
            thread = *launch[ops.BLOCK_INDEX], *launch[ops.THREAD_INDEX]
            self.accesses.append(Access(op, *given[0], thread, self.iterations))
            return sum(given[0][1]) % 3  # what memory holds
        if kind is ops.SELECT:
            return given[1] if given[0] else given[2]
        if kind in (ops.DIV, ops.MOD) and given[1] == 0:
            return numbers.convert(-1, op.result.type)
        return ops.fold(kind, given, op.operands[0].type, op.result.type)


def run(kernel, grid, block, arguments):
    accesses = []
    for at, thread in itertools.product(itertools.product(*map(range, grid)), itertools.product(*map(range, block))):
        Thread(dict(zip(ops.LAUNCH, (thread, at, block, grid), strict=True)), accesses).call(kernel, arguments)
    return accesses


def evaluate(term, kernel, grid, block, arguments):
    """What the host finds for a term."""
    function = as_function(term, [parameter.type for parameter in kernel.parameters])
    return Thread({}, []).call(function, [*grid, *block, *arguments])[0]
