"""Runs one block of a kernel whose only parameter is a list of integers, each thread as a generator."""

from functools import reduce
from typing import NamedTuple

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Constant, Effect, Op, Zero


class Stop(NamedTuple):
    """A thread at a barrier or a wave op. Threads that took the same path have equal paths; earlier is smaller."""

    path: tuple
    op: Op
    operands: list


def run_together(kernel, block):
    """As the IR defines it: a wave op is among the lanes that took the same path to it."""

    def choose(stops, live):
        path = min(stop.path for stop in stops.values())
        here = [rank for rank, stop in stops.items() if stop.path == path]
        operands = stops[here[0]].operands
        mask = operands[0] if operands else 2**32 - 1
        return [rank for rank in here if rank // 32 == here[0] // 32 and mask >> rank % 32 & 1]

    return _run(kernel, block, choose)


def run_as_cuda(kernel, block):
    """As a GPU does: a wave op waits for exactly the lanes of its mask that have not exited, and a barrier for all."""

    def choose(stops, live):
        if all(stop.op.kind is ops.BARRIER for stop in stops.values()):
            assert len({(rank // 32, stop.op) for rank, stop in stops.items()}) == len({rank // 32 for rank in stops})
            return list(stops)
        for rank, stop in stops.items():
            if stop.op.kind is ops.BARRIER:
                continue
            assert stop.op.kind is not ops.ACTIVE_MASK
            mask = stop.operands[0]
            named = [rank // 32 * 32 + lane for lane in range(32) if mask >> lane & 1]
            assert rank in named, "a lane is not in its own mask"
            assert stop.op.kind is ops.WAVE_BALLOT or live.issuperset(named), "the mask names an absent lane"
            group = [each for each in named if each in live]
            if all(stops[each].op.kind is stop.op.kind and stops[each].operands[0] == mask for each in group):
                assert all(stops[each].op is stop.op for each in group), "lanes met at different ops"
                return group
        raise AssertionError("deadlock")

    return _run(kernel, block, choose)


def _run(kernel, block, choose):
    y = [0] * (block[0] * block[1])
    launches = [
        {ops.THREAD_INDEX: (rank % block[0], rank // block[0], 0), ops.BLOCK_SIZE: block} for rank in range(len(y))
    ]
    threads = [_region(kernel.body, [y], {}, (), launch) for launch in launches]
    stops, replies = {}, dict.fromkeys(range(len(y)))
    while True:
        for rank, reply in replies.items():
            try:
                stops[rank] = threads[rank].send(reply)
            except StopIteration:
                stops.pop(rank, None)
        if not stops:
            return y
        group = choose(stops, set(stops))
        values = {rank % 32: stops[rank].operands[1:] for rank in group}
        replies = {rank: _wave(stops[rank].op, rank % 32, values) for rank in group}


def _wave(op, own, lanes):
    if op.kind in (ops.WAVE_REDUCE, ops.WAVE_PREFIX):
        values = [each[0] for lane, each in lanes.items() if op.kind is ops.WAVE_REDUCE or lane < own]
        return [reduce(op.attribute.fold, values or [0]) % 2**32]
    if op.kind is ops.WAVE_READ:
        return [lanes.get(lanes[own][1] % 32, lanes[own])[0]]
    wanted = {ops.WAVE_BALLOT: [True], ops.WAVE_MATCH: lanes[own]}.get(op.kind, [])
    return [sum(1 << lane for lane, each in lanes.items() if each == wanted)][: len(op.results)]


def _region(region, arguments, values, path, launch):
    """Gives the kind of terminator that ended it, and that one's operands."""
    values.update(zip(region.arguments, arguments, strict=True))
    for index, op in enumerate(region.ops):
        operands, here = [_value(each, values) for each in op.operands], (*path, index)
        kind, end = op.kind, ops.YIELD
        if Effect.TERMINATES in kind.effects:
            assert kind is not ops.UNREACHABLE
            return kind, operands
        if Effect.COOPERATES in kind.effects:
            results = yield Stop(here, op, operands)
        elif kind is ops.IF:
            arm = not operands[0]
            end, results = yield from _region(op.regions[arm], [], values, (*here, arm), launch)
        elif kind is ops.CALL:
            _, results = yield from _region(op.attribute.body, operands, {}, here, launch)
        elif op.regions:
            end, results = yield from _loop(op, operands, values, here, launch)
        else:
            results = _simple(op, operands, launch)
        if end is not ops.YIELD:
            return end, results
        values.update(zip(op.results, results, strict=True))
    raise AssertionError("no terminator")


def _loop(op, operands, values, path, launch):
    counted = op.kind is ops.FOR
    carried = operands[3:] if counted else operands
    for trip in range(*operands[:3]) if counted else range(1000):
        end, carried = yield from _region(op.regions[0], [trip] * counted + carried, values, (*path, trip), launch)
        if end is not ops.CONTINUE:
            return end if end is ops.RETURN else ops.YIELD, carried
    assert counted, "an endless loop"
    return ops.YIELD, carried


def _value(value, values):
    assert not isinstance(value, Zero)
    return value.number if isinstance(value, Constant) else values[value]


def _simple(op, operands, launch):
    """A pointer is a list and an index into it."""
    match op.kind:
        case ops.THREAD_INDEX | ops.BLOCK_SIZE:
            return [launch[op.kind][op.attribute]]
        case ops.VARIABLE:
            return [([None], 0)]
        case ops.TENSOR_ELEMENT:
            return [tuple(operands)]
        case ops.MEMBER:
            return [(operands[0][0][operands[0][1]], operands[1])]
        case ops.LOAD:
            return [_copy(operands[0][0][operands[0][1]])]
        case ops.STORE:
            operands[0][0][operands[0][1]] = _copy(operands[1])
            return []
        case ops.MAKE:
            return [operands]
        case ops.EXTRACT:
            return [operands[0][operands[1]]]
        case ops.SELECT:
            return [operands[1 if operands[0] else 2]]
    return [ops.fold(op.kind, operands, op.operands[0].type, op.result.type)]


def _copy(value):
    return list(value) if isinstance(value, list) else value
