"""Seeded kernels of branches, loops, exits, calls and wave ops, whose every step shows in their result."""

import random

from backends.harness import element, new_kernel, thread_rank

from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Function, Region, Value, constant
from kbuild.compiler.ir.types import UINT


def random_kernel(seed, barriers=False):
    """`y[rank]` is a hash of all that the thread saw. A barrier that only some threads reach would hang a GPU."""
    builder, y = new_kernel(f"random {seed} {barriers}", y=UINT)
    rank = thread_rank(builder)
    writer = _Writer(random.Random(seed), builder, element(builder, y, rank), barriers)
    writer.observe(writer.statements([rank], depth=3, count=3)[-1])
    return builder


class _Writer:
    def __init__(self, rng, builder, trace, barriers):
        self.rng, self.builder, self.trace, self.barriers = rng, builder, trace, barriers
        self.loops = []  # for each open loop, what a `continue` passes before its two other values

    def observe(self, value):
        builder = self.builder
        builder.store(self.trace, builder.add(builder.mul(builder.load(self.trace), 31), value))

    def pick(self, values, count):
        return [self.rng.choice(values[-5:] if self.rng.random() < 0.7 else values) for _ in range(count)]

    def mixed(self, values):
        builder, (a, b) = self.builder, self.pick(values, 2)
        product = builder.mul(builder.add(builder.add(a, values[0]), builder.mul(b, 5)), self.rng.getrandbits(31) | 1)
        return builder.value(ops.SHR, product, constant(UINT, 11))

    def condition(self, values):
        return self.builder.eq(self.builder.mod(self.mixed(values), self.rng.choice([2, 3, 9])), 0)

    def statements(self, values, depth, count):
        values = list(values)
        for _ in range(count):
            simple = [self.arithmetic, self.wave, self.wave, self.local_array]
            nested = [self.branch, self.branch, self.branch, self.counted_loop, self.loop, self.call]
            new = (
                self.rng.choice(nested)(values, depth - 1)
                if self.rng.random() < depth / 4 + 0.2 * bool(depth)
                else None
            )
            if self.builder.terminated:
                break
            values += self.rng.choice(simple)(values) if new is None else new
            if self.rng.random() < 0.6:
                self.observe(values[-1])
        return values

    def arithmetic(self, values):
        if self.barriers:
            self.builder.op(ops.BARRIER)
        return [self.mixed(values)]

    def local_array(self, values):
        builder, triple = self.builder, types.array(UINT, 3)
        array = builder.variable(triple, "triple", builder.make(triple, self.pick(values, 3)))
        cell, before = builder.member(array, builder.mod(self.mixed(values), 3)), builder.load(array)
        builder.store(cell, self.wave(values)[0])
        return [builder.extract(each, builder.mod(self.mixed(values), 3)) for each in (before, builder.load(array))]

    def wave(self, values):
        builder, value = self.builder, self.mixed(values)
        mask, choice = builder.value(ops.ACTIVE_MASK), self.rng.randrange(6)
        if self.rng.random() < 0.25:
            mask = builder.value(ops.WAVE_MATCH, mask, builder.mod(self.mixed(values), 3))
        if choice == 0:
            return [mask]
        if choice == 1:
            return [builder.value(ops.WAVE_BALLOT, mask, self.condition(values))]
        if choice == 2:
            return [builder.value(ops.WAVE_READ, mask, value, self.mixed(values))]
        if choice == 3:
            return [builder.value(ops.WAVE_PREFIX, mask, value, attribute=self.rng.choice([ops.ADD, ops.XOR]))]
        return [builder.value(ops.WAVE_REDUCE, mask, value, attribute=self.rng.choice([ops.ADD, ops.MIN, ops.XOR]))]

    def branch(self, values, depth):
        builder, condition, results, arms = self.builder, self.condition(values), self.rng.randrange(3), []
        for chance_of_exit in (0.5, 0.08):
            with builder.inside(Region()) as arm:
                inner = self.statements(values, depth, self.rng.randrange(3))
                if self.rng.random() < chance_of_exit:
                    self.exit(inner)
                builder.op(ops.YIELD, *self.pick(inner, results))
            arms.append(arm)
        return builder.if_(condition, *arms)

    def exit(self, values):
        kind = self.rng.choice(
            [ops.BREAK, ops.BREAK, ops.CONTINUE, ops.CONTINUE, ops.RETURN] if self.loops else [ops.RETURN]
        )
        if kind is ops.RETURN:
            self.builder.op(kind, *self.pick(values, self.builder.function.result is UINT))
        else:
            self.builder.op(kind, *(self.loops[-1] if kind is ops.CONTINUE else []), *self.pick(values, 2))

    def loop_body(self, values, depth, counter):
        self.loops.append(counter)
        inner = self.statements(values, depth, self.rng.randrange(1, 4))
        self.builder.op(ops.CONTINUE, *counter, *self.pick([*inner, *values[-2:]], 2))
        self.loops.pop()

    def counted_loop(self, values, depth):
        builder = self.builder
        stop = self.rng.choice([constant(UINT, 3), builder.mod(self.mixed(values), 5)])
        with builder.inside(Region(*(Value(UINT, name) for name in "iab"))) as body:
            self.loop_body([*values, *body.arguments], depth, [])
        return builder.for_(
            body, constant(UINT, 0), stop, constant(UINT, self.rng.choice([1, 2])), *self.pick(values, 2)
        )

    def loop(self, values, depth):
        builder, trips = self.builder, self.builder.mod(self.mixed(values), 4)
        with builder.inside(Region(*(Value(UINT, name) for name in "nab"))) as body:
            remaining, *carried = body.arguments
            with builder.when(builder.eq(remaining, 0)):
                builder.op(ops.BREAK, *self.rng.choice([carried, carried[::-1]]))
            self.loop_body([*values, *carried], depth, [builder.sub(remaining, 1)])
        return builder.loop(body, trips, *self.pick(values, 2))

    def call(self, values, depth):
        trace, *parameters = Value(self.trace.type, "trace"), Value(UINT, "rank"), Value(UINT, "x")
        callee = Builder(Function("helper", Region(trace, *parameters), UINT))
        inner = _Writer(self.rng, callee, trace, self.barriers).statements(parameters, depth, 3)
        callee.op(ops.RETURN, inner[-1])
        return self.builder.call(callee.function, self.trace, values[0], values[-1])
