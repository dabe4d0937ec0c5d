"""Random differentiable kernels whose threads work together. Run this file with seeds to print them.

Every kernel takes `x`, with a row for each thread, `data`, with `n` values for each block, and `m` weights `w`.
Each thread carries `a`, `b` and `v`, and ends by storing a mix of them in `y`. These rules keep a program sound:

- Shared memory is written only between two barriers with no other thread's reads, and only cells that are set are read.
- Each operand of a minimum or maximum has an input of its own added, so no two tie.
- Updates shrink as loops lengthen, and sums are scaled by their count, so nothing is chaotic.
"""

import math
import random
import re
import sys
from dataclasses import dataclass, replace

import torch

# A name with a hyphen needs its first word's family too, as `wave-masks` needs `waves`; `long-loops` stands alone.
FAMILIES = {
    "waves": "sums, products, extremes, prefixes and shuffles, where all lanes agree on the path",
    "wave-masks": "WaveMask, WaveMulti and Quad operations",
    "wave-divergence": "wave operations under branches and loops that differ between lanes",
    "blocks": "BlockSum, BlockMax, BlockMin and BlockPrefixSum",
    "shared": "stores to shared memory, loads from it, and one variable in several stages",
    "shared-atomics": "InterlockedAdd",
    "shared-tiles": "tiles that a loop refills",
    "shared-trees": "tree reductions",
    "shared-scans": "scans",
    "shared-carry": "state that goes from one iteration to the next",
    "shared-updates": "updates in place",
    "shared-aggregates": "arrays of vectors, of structs and of arrays",
    "scatter": "atomic adds to outputs",
    "readback": "outputs that later loops read and update",
    "readback-repeated": "the same, inside another loop",
    "helpers": "any of the rest inside a function",
    "returns": "the last threads of a block leave at the top level",
    "returns-anywhere": "any thread leaves at any place, loops included",
    "long-loops": "loops that outrun the stack of checkpoints",
}
BLOCKS = [(1, 1), (7, 1), (7, 1), (32, 1), (40, 1), (40, 1), (64, 1), (96, 1), (8, 5), (16, 4), (3, 4)]
BARRIER = "GroupMemoryBarrierWithGroupSync();"
POSITIVE = "> 0.05"  # no input is near this
KEY, ZERO = "x[i, 2]", "x[i, 3]"  # the first only breaks ties, and the second is a product's factor of exactly zero

PRELUDE = """
typealias View = DiffTensorView<double>;
struct Cell : IDifferentiable { double2 place; double mass; }
"""


def choose_families(text):
    """`waves,shared` is those alone, `shared*` is all that start so, and `-blocks` is all but that one."""
    words = text.replace(",", " ").split()
    chosen = set(FAMILIES) if not words or words[0].startswith("-") else set()
    for word in words:
        named = {name for name in FAMILIES if re.fullmatch(word.lstrip("-").replace("*", ".*"), name)}
        if not named and word != "none":
            raise ValueError(f"{word} is none of {', '.join(FAMILIES)}")
        chosen = chosen - named if word.startswith("-") else chosen | named
    return frozenset(chosen)


def braced(head, lines):
    if head and len(lines) == 1 and not re.match(r"(if|double\d?|Cell|int|uint\d?|bool) ", lines[0]):
        return [f"{head} {lines[0]}"]
    return [f"{head} {{".lstrip(), *(f"    {line}" for line in lines), "}"]


def mentions(lines, name):
    return any(re.search(rf"(?<![\w.]){name}\b", line) for line in lines)


@dataclass(frozen=True)
class Shared:
    name: str
    type: str
    length: int
    columns: int  # zero for an array of one dimension
    waits_first: bool  # whether the barrier between two stages opens the second, or closes the first

    def declaration(self):
        shape = f"[{-(-self.length // self.columns)}][{self.columns}]" if self.columns else f"[{self.length}]"
        return f"groupshared {self.type} {self.name}{shape};"

    def at(self, index):
        if self.columns:
            index = index if index.isalnum() else f"({index})"
            return f"{self.name}[{index} / {self.columns}][{index} % {self.columns}]"
        return f"{self.name}[{index}]"

    def parts(self, index):
        suffixes = {"double": [""], "double2": [".x", ".y"], "Cell": [".place.x", ".place.y", ".mass"]}[self.type]
        return [self.at(index) + suffix for suffix in suffixes]

    def fields(self, index):
        """The places that arithmetic can take whole."""
        return [self.at(index) + suffix for suffix in ([".place", ".mass"] if self.type == "Cell" else [""])]


@dataclass(frozen=True)
class Scope:
    """What a statement may do at one place in a program."""

    free: tuple  # the shared variables that it may fill
    readable: tuple = ()  # pairs of a shared variable and the number of its cells that are set
    values: tuple = ()  # further doubles that it may read
    counters: tuple = ()  # integers that are the same in all threads
    varying: tuple = ("t",)
    together: bool = True  # all threads that are left come here, so there may be a barrier
    trips: int = 1  # the most times that a thread comes here
    depth: int = 0
    may_jump: bool = False
    in_helper: bool = False

    def inner(self, **changes):
        return replace(self, depth=self.depth + 1, **changes)

    def looping(self, counter, trips, uniform=True, **changes):
        changes |= {"trips": self.trips * max(trips, 1)}
        if uniform:
            return self.inner(counters=(*self.counters, counter), **changes)
        return self.inner(varying=(*self.varying, counter), together=False, **changes)

    def reading(self, *values):
        return replace(self, values=(*self.values, *values))


class Program:
    def __init__(self, seed, families=frozenset(FAMILIES)):
        self.seed, self.name, self.families = seed, f"k{seed}", families
        pick = self.random = random.Random(seed)
        self.block = pick.choice(BLOCKS)
        self.threads = self.live = math.prod(self.block)  # `live` leaves out the last threads once they return
        self.blocks = pick.randint(1, 3)
        self.m = pick.randint(2, 5)
        self.n = pick.choice([pick.randint(2, 9), self.threads + pick.randint(1, 5), 2 * self.threads + 3])
        self.index_type = pick.choice(["int", "uint"])
        # Where any thread may be gone, its cells keep older values, so all shared memory is set at the start.
        self.has_gaps = self.on("returns", "returns-anywhere") and pick.random() < 0.15
        self.outputs = {"y": "[x.shape[0], 2]"}
        self.helpers, self.calls, self.touched = [], [], set()
        self.names, self.budget = 0, pick.randint(7, 14)
        self.shared = tuple(self.new_shared() for _ in range(pick.choice([1, 1, 2]) * self.on("shared")))
        self.text = self.kernel()

    def entry_point(self, second_derivative=False):
        outputs = ", ".join(f'{name} = "{shape}"' for name, shape in self.outputs.items())
        launch = f'block = [{self.block[0]}, {self.block[1]}], grid = ["data.shape[0]", 1]'
        second = ", second-derivative = true" * second_derivative
        return f"{self.name} = {{ outputs = {{ {outputs} }}, {launch}{second} }}"

    def inputs(self, generator):
        """Values for `x`, `data` and `w`, between 0.1 and 1 in size."""
        shapes = [(self.blocks * self.threads, 4), (self.blocks, self.n), (self.m,)]
        drawn = [torch.rand(shape, generator=generator, dtype=torch.float64) * 1.8 - 0.9 for shape in shapes]
        x, data, w = (each + 0.1 * each.sign() for each in drawn)
        x[:, 3] = 0
        return x, data, w

    def describe(self):
        sizes = f"{self.blocks} blocks of {self.block}, n = {self.n}, m = {self.m}"
        return f"// Seed {self.seed}: {sizes}\n// {self.entry_point()}{PRELUDE}{self.text}"

    # Small parts

    def on(self, *families):
        return self.families.issuperset(families)

    def chance(self, probability):
        return self.random.random() < probability

    def one_of(self, *choices):
        return self.random.choice(choices)

    def fresh(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def new_shared(self):
        aggregates = self.on("shared-aggregates")
        return Shared(
            name=f"{self.name}_{self.fresh('s')}",
            type=self.one_of("double", "double", "double2", "Cell") if aggregates else "double",
            length=self.threads + self.one_of(0, 0, 3, self.threads + 1),
            columns=self.one_of(0, 0, 0, 0, 4) if aggregates else 0,
            waits_first=self.chance(0.5),
        )

    def new_output(self, prefix, shape):
        name = self.fresh(prefix)
        self.outputs[name] = shape
        return name

    def stride(self):
        if self.live == self.threads and self.block[1] == 1:
            return self.one_of(str(self.live), "cudaBlockDim().x")
        return str(self.live)

    def index(self, scope, length):
        """Any subscript below `length`, which is a number or a name."""
        one, other = self.one_of(*scope.varying, *scope.counters), self.one_of("t", "row", *scope.counters)
        forms = [f"({one} + {self.random.randint(1, 5)}) % {length}", f"({one} * 3 + {other}) % {length}"]
        forms += [f"{one} / 2 % {length}", "0", str(length - 1) if isinstance(length, int) else f"{length} - 1"]
        if isinstance(length, int) and length >= self.live:
            forms += ["t", f"{self.live - 1} - t"]
        return self.one_of(*forms)

    def cell(self, scope):
        shared, count = self.one_of(*scope.readable)
        return self.one_of(*shared.parts(self.index(scope, count)))

    def variable(self):
        return self.one_of("a", "a", "b", "b", "v.x", "v.y")

    def leaf(self, scope):
        if scope.values and self.chance(0.4):
            return self.one_of(*scope.values)
        if scope.readable and self.chance(0.4):
            return self.cell(scope)
        if self.chance(0.7):
            return self.variable()
        return self.one_of("x[i, 1]", f"w[{self.index(scope, 'm')}]", f"data[row, {self.index(scope, 'n')}]")

    def value(self, scope, first=None):
        """It lies between -1 and 1, and is not linear in `first`."""
        p, q = first or self.leaf(scope), self.leaf(scope)
        shift = f"{self.random.uniform(0.2, 0.9):.2f}"
        return self.one_of(
            f"sin({p} * {q} + {shift})",
            f"tanh({p} + {shift} * {q})",
            f"cos({p} + {q} + {shift})",
            f"sin({p} + {shift}) * cos({q})",
        )

    def update(self, scope, place, first=None):
        """Keeps a share of what the place held, so that no earlier statement is dead."""
        self.budget -= 1
        value, gain = self.value(scope, first), f"{min(0.5, 1.5 / scope.trips):.3g}"
        forms = [f"{place} += {gain} * {value};", f"{place} *= 1 + {gain} * {value};"]
        forms += [f"{place} = {place} + {gain} * sin({place} + {value});"]
        forms += [f"{place} = sin({place} + 0.5 * {value});"] * 2 * (scope.trips <= 6)
        return self.one_of(*forms)

    def absorb(self, scope, result, type="double"):
        name = self.fresh("r")
        first = name if type == "double" else f"({name}.x - 0.6 * {name}.y)"
        return [f"{type} {name} = {result};", self.update(scope, self.variable(), first)]

    def condition(self, scope, uniform):
        if uniform:
            counter = self.one_of("row", *scope.counters, *scope.counters)
            return self.one_of(
                f"{counter} % 2 == 0",
                f"({counter} + m) % 3 != 0",
                f"data[row, {counter} % n] {POSITIVE}",
                f"w[{counter} % m] {POSITIVE}",
            )
        return self.one_of(
            f"({self.one_of(*scope.varying)} + {self.one_of('1', 'row', *scope.counters)}) % 3 != 1",
            f"t < {self.random.randint(1, self.live)}",
            self.one_of("t % 2 == 0", "lane < 5", "t / 4 % 2 == 0"),
            f"x[i, {self.random.randrange(2)}] {POSITIVE}",
            f"{self.variable()} > {self.random.uniform(-0.3, 0.5):.3f}1",
        )

    # Statements and control flow

    def statements(self, scope, most=2):
        lines = self.statement(scope)
        for _ in range(self.random.randrange(most)):
            if self.budget > 0:
                lines += self.statement(scope)
        return lines

    def statement(self, scope):
        nests = self.budget > 0 and scope.depth < 4
        may_loop = nests and scope.trips <= 16
        may_share = nests and scope.together and bool(scope.free) and scope.trips <= 100
        may_read_back = may_loop and (scope.trips == 1 or self.on("readback-repeated"))
        weights = {
            self.arithmetic: 1 if scope.depth else 0.2,
            self.branch: 2 * nests,
            self.loop: 3 * may_loop,
            self.jump: 0.7 * scope.may_jump,
            self.wave: 3 * self.may_wave(scope),
            self.block_operation: 2.5 * (self.on("blocks") and scope.together),
            self.stage: 6 * may_share,
            self.tiles: 2.5 * (self.on("shared-tiles") and may_share and scope.trips <= 4),
            self.scatter: 1.2 * self.on("scatter"),
            self.read_back: 1.5 * (self.on("readback") and may_read_back),
            self.call: 1.5 * (self.on("helpers") and nests),
            self.leave: 2 * (self.has_gaps and not scope.in_helper),
        }
        return self.random.choices(list(weights), list(weights.values()))[0](scope)

    def arithmetic(self, scope):
        return [self.update(scope, self.variable())]

    def branch(self, scope):
        self.budget -= 1
        uniform = self.chance(0.35)
        inner = scope.inner(together=scope.together and uniform, may_jump=scope.may_jump and not scope.together)
        if not uniform and self.chance(0.15):
            inner = replace(inner, may_jump=False)
            arms = [braced(head, [*self.statement(inner), "break;"]) for head in ("case 0:", "case 1:", "default:")]
            return braced("switch (t % 4)", [line for arm in arms for line in arm])
        lines = braced(f"if ({self.condition(scope, uniform)})", self.statements(inner))
        return lines + (braced("else", self.statement(inner)) if self.chance(0.35) else [])

    def length(self, scope):
        """The bound of a loop that all threads share, and its value."""
        if self.on("long-loops") and scope.trips == 1 and self.chance(0.1):
            return self.one_of(("70", 70), ("m + 66", self.m + 66))
        return self.one_of(("2", 2), ("3", 3), ("m", self.m), ("m", self.m), ("row + 1", self.blocks))

    def repeat(self, counter, stop, body):
        form = self.one_of("up", "up", "up", "down", "while", "do")
        if form == "down":
            return braced(f"for (int {counter} = int({stop}) - 1; {counter} >= 0; {counter}--)", body)
        if form == "while":
            return [f"int {counter} = 0;", *braced(f"while ({counter}++ < {stop})", body)]
        if form == "do":
            return [f"int {counter} = 0;", *braced("do", body), f"while (++{counter} < {stop});"]
        hint = self.one_of("", "", "", "[MaxIters(2)] ", "[ForceUnroll] " * (stop == "2"))
        return braced(f"{hint}for (int {counter} = 0; {counter} < {stop}; {counter}++)", body)

    def loop(self, scope):
        self.budget -= 1
        counter, uniform = self.fresh("k"), self.chance(0.6)
        if uniform:
            stop, trips = self.length(scope)
        else:
            stop, trips = self.one_of(("t % 4", 3), ("1 + lane % m", self.m), (f"(x[i, 0] {POSITIVE} ? 3 : 1)", 3))
        inner = scope.looping(counter, trips, uniform, may_jump=True)
        if uniform and self.chance(0.15):  # the lanes start together, and leave one by one
            inner = replace(inner, together=False)
            return self.repeat(counter, stop, self.jump(inner) + self.statements(inner))
        return self.repeat(counter, stop, self.statements(inner))

    def jump(self, scope):
        condition = self.condition(scope, uniform=scope.together)
        return [f"if ({condition}) {self.one_of('break', 'continue')};", *self.arithmetic(scope)]

    def leave(self, scope):
        self.budget -= 1
        rare = f"(t + {self.one_of('row', *scope.counters)}) % 5 == {self.random.randint(1, 4)}"
        condition = self.one_of(rare, rare, f"t % 2 == 1 && {self.condition(scope, uniform=False)}")
        return [f"if ({condition}) {{ y[i, 0] = {self.value(scope)} + a * b + v.x * v.y; return; }}"]

    def call(self, scope):
        """A helper is written for one place, and serves again wherever as much is allowed."""
        self.budget -= 1
        needs = scope.free, scope.readable, scope.together, self.live
        known = [
            (name, tensors)
            for name, tensors, needed, trips in self.calls
            if needed == needs and trips >= scope.trips and self.may_repeat(tensors)
        ]
        name, tensors = self.one_of(*known) if known else self.helper(scope, needs)
        lines = []
        for _ in range(self.one_of(1, 1, 2) if self.may_repeat(tensors) else 1):
            arguments = [*tensors, "a", self.value(scope), "v", self.one_of("1", "m", *scope.counters)]
            lines += self.absorb(scope, f"{name}({', '.join(arguments)})")
        return lines

    def may_repeat(self, tensors):
        return self.on("readback-repeated") or not any(name.startswith("out") for name in tensors)

    def helper(self, scope, needs):
        inner = scope.inner(values=(), counters=("k",), varying=("t",), may_jump=False, in_helper=True)
        body = [*self.statements(inner), f"return {self.value(inner, 'b')};"]
        if not scope.together and self.chance(0.3):
            body.insert(0, f"if ({self.condition(inner, uniform=False)}) return {self.value(inner)};")
        body = self.with_indices(body)
        name = f"{self.name}_{self.fresh('f')}"
        tensors = [tensor for tensor in ("x", "data", "w", *self.outputs) if mentions(body, tensor)]
        parameters = [f"View {tensor}" for tensor in tensors]
        parameters += ["inout double a", "double b", self.one_of("inout double2 v", "double2 v"), "int k"]
        hint = self.one_of("", "", "[PreferRecompute] ", "[PreferCheckpoint] ")
        self.helpers += braced(f"[Differentiable] {hint}double {name}({', '.join(parameters)})", body)
        self.calls.append((name, tensors, needs, scope.trips))
        return name, tensors

    # Wave and block operations

    def may_wave(self, scope):
        return self.on("waves") and (scope.together or self.on("wave-divergence"))

    def operand(self, scope, operation, count, type="double"):
        """What one of `count` threads gives to a reduction, so that the result stays near 1."""
        if type == "double2":
            return f"double2({self.operand(scope, operation, count)}, {self.operand(scope, operation, count)})"
        value, share = self.value(scope), f"{min(1, 2 / count):.3g}"
        if "Sum" in operation:
            return f"{share} * {value}"
        if "Product" in operation:
            factor = f"1 + {min(0.5, 1 / count):.3g} * {value}"
            return f"({self.one_of('t == 2', 't % 16 == 3')} ? {ZERO} : {factor})" if self.chance(0.2) else factor
        if "Min" in operation or "Max" in operation:
            return f"0.5 * {value} + {KEY}"
        return value

    def wave(self, scope):
        self.budget -= 1
        kinds = [self.wave_reduction] * 3 + [self.shuffle] * 2
        kinds += [self.masked, self.masked, self.quad] * self.on("wave-masks")
        return self.one_of(*kinds)(scope, self.one_of("double", "double", "double", "double2"))

    def reduce_lanes(self, scope, type, operation, call):
        result = call.format(self.operand(scope, operation, min(self.live, 32), type))
        # The first lane of an exclusive extreme gets the type's own limit.
        if re.search("Prefix(Exclusive)?M", operation):
            result = f"max({result}, -2.0)" if "Max" in operation else f"min({result}, 2.0)"
        return self.absorb(scope, result, type)

    def wave_reduction(self, scope, type):
        operation = self.one_of("Active", "Active", "Prefix") + self.one_of("Sum", "Sum", "Product", "Min", "Max")
        return self.reduce_lanes(scope, type, operation, f"Wave{operation}({{}})")

    def is_full(self, scope, lanes):
        return scope.together and not self.has_gaps and self.live % lanes == 0

    def shuffle(self, scope, type):
        value = self.operand(scope, "", 1, type)
        function = self.one_of("WaveReadLaneAt", "WaveShuffle")
        forms = [f"WaveReadLaneFirst({value})", f"WaveBroadcastLaneAt({value}, firstbithigh(WaveGetActiveMask()))"]
        if self.is_full(scope, 32):
            forms += [f"WaveRotate({value}, {self.random.randint(1, 31)})", f"{function}({value}, lane ^ 4)"] * 2
        if self.is_full(scope, 1):
            forms += [f"{function}({value}, lane / 2)", f"WaveBroadcastLaneAt({value}, 0)"]
        if self.chance(0.6):
            return self.absorb(scope, self.one_of(*forms), type)
        source, wanted = self.fresh("from"), self.one_of("lane ^ 1", "(lane + 3) % 32", "lane / 3", "lane * 5 % 32")
        return [
            f"int {source} = {wanted};",
            f"if ((WaveGetActiveMask() >> {source} & 1) == 0) {source} = lane;",
            *self.absorb(scope, f"{function}({value}, {source})", type),
        ]

    def masked(self, scope, type):
        mask, group = self.fresh("mask"), self.one_of("t % 3", "lane / 8", f"int(x[i, 0] {POSITIVE})")
        operation = self.one_of("Sum", "Sum", "Product", "Min", "Max")
        if self.chance(0.4):
            operation = self.one_of("", "", "PrefixInclusive", "PrefixExclusive") + operation
            call = f"WaveMulti{operation}({{}}, {mask})"
            return [f"uint4 {mask} = WaveMatch({group});", *self.reduce_lanes(scope, type, operation, call)]
        operation = self.one_of(operation, operation, f"Prefix{operation}", "ReadLaneFirst", "ReadLaneAt")
        lane = f", firstbithigh({mask})" * (operation == "ReadLaneAt")
        lines = self.reduce_lanes(scope, type, operation, f"WaveMask{operation}({mask}, {{}}{lane})")
        if self.on("wave-divergence") and self.chance(0.5):
            ballot = f"uint {mask} = WaveActiveBallot({self.condition(scope, uniform=False)}).x;"
            return [ballot, *braced(f"if (({mask} >> lane & 1) != 0)", lines)]
        return [f"uint {mask} = WaveMaskMatch(WaveGetActiveMask(), {group});", *lines]

    def quad(self, scope, type):
        if not self.is_full(scope, 4) and not self.on("wave-divergence"):
            return self.masked(scope, type)
        call = self.one_of("AcrossX({})", "AcrossY({})", "AcrossDiagonal({})", "LaneAt({}, 2)")
        lines = self.absorb(scope, "QuadRead" + call.format(self.operand(scope, "", 1, type)), type)
        whole = "if ((WaveGetActiveMask() >> (lane / 4 * 4) & 15) == 15)"
        return lines if self.is_full(scope, 4) else braced(whole, lines)

    def block_operation(self, scope):
        self.budget -= 1
        operation, type = (
            self.one_of("Sum", "Sum", "Max", "Min", "PrefixSum"),
            self.one_of("double", "double", "double2"),
        )
        return self.absorb(scope, f"Block{operation}({self.operand(scope, operation, self.live, type)})", type)

    # Shared memory

    def store(self, shared, index, value):
        """Sets a whole cell, with a new `value()` for each of its parts."""
        self.budget -= 1
        if shared.type == "double" or self.chance(0.4):
            return [f"{part} = {value()};" for part in shared.parts(index)]
        pair = f"double2({value()}, {value()})"
        if shared.type == "double2":
            return [f"{shared.at(index)} = {pair};"]
        name = self.fresh("cell")
        return [f"Cell {name} = {{ {pair}, {value()} }};", f"{shared.at(index)} = {name};"]

    def each_cell(self, scope, count, body):
        """Gives each of the first `count` cells to one thread. `body` takes a scope and the subscript."""
        if count > self.live or self.chance(0.2):
            j = self.fresh("j")
            inner = replace(scope, varying=(*scope.varying, j), together=False)
            return braced(f"for (int {j} = t; {j} < {count}; {j} += {self.stride()})", body(inner, j))
        index = self.one_of("t", "t", "t", f"{count - 1} - t", f"(t + 1) % {count}")
        return body(scope, index) if count == self.live else braced(f"if (t < {count})", body(scope, index))

    def fill(self, scope, shared, count, value):
        return [*self.each_cell(scope, count, lambda inner, j: self.store(shared, j, lambda: value(inner))), BARRIER]

    def claim(self, scope, shared):
        """The scope inside a stage, and the lines before and after it that keep other stages off its variable."""
        is_first = shared not in self.touched and scope.trips == 1 and not scope.in_helper
        self.touched.add(shared)
        inner = scope.inner(free=tuple(other for other in scope.free if other != shared), may_jump=False)
        return inner, [BARRIER] * (shared.waits_first and not is_first), [BARRIER] * (not shared.waits_first)

    def stage(self, scope):
        """Fills a variable, may change it, and reads it."""
        shared = self.one_of(*scope.free)
        scope, before, after = self.claim(scope, shared)
        starts = [self.plain_start] * 3 + [self.tree] * 2 * self.on("shared-trees")
        starts += [self.scan] * self.on("shared-scans") + [self.histogram] * self.on("shared-atomics")
        starts += [self.wave_totals] * self.on("waves")
        start = self.one_of(*starts)
        lines, count = start(scope, shared)
        changes = [self.change, self.exchange, self.overwrite] * self.on("shared-updates")
        changes += [self.add_atomically] * self.on("shared-atomics")
        changes += [self.carry] * 3 * (self.on("shared-carry") and scope.trips <= 16)
        for _ in range(self.one_of(0, 1, 1, 2) if start == self.plain_start else self.one_of(0, 0, 0, 1)):
            if changes and self.budget > -3:
                lines += self.one_of(*changes)(scope, shared, count)
        return [*before, *lines, *self.consume(scope, shared, count), *after]

    def consume(self, scope, shared, count):
        scope = replace(scope, readable=(*scope.readable, (shared, count)))
        if count * scope.trips <= 200 and self.chance(0.25):
            j = self.fresh("j")
            inner = scope.looping(j, count)
            read = self.update(inner, self.variable(), self.one_of(*shared.parts(j)))
            lines = [f"for (int {j} = 0; {j} < {count}; {j}++) {read}"]
        elif self.chance(0.3):
            name = self.fresh("r")
            first = {"double": name, "double2": f"({name}.x * {name}.y)", "Cell": f"({name}.place.y * {name}.mass)"}
            lines = [f"{shared.type} {name} = {shared.at(self.index(scope, count))};"]
            lines += [self.update(scope, self.variable(), first[shared.type])]
        else:
            lines = [self.update(scope, self.variable(), self.one_of(*shared.parts(self.index(scope, count))))]
        return lines + (self.statement(scope) if self.budget > 0 and self.chance(0.6) else [])

    def plain_start(self, scope, shared):
        count = self.one_of(self.live, self.live, shared.length, self.random.randint(1, self.live), 1)
        return self.fill(scope, shared, count, self.value), count

    def histogram(self, scope, shared):
        count = min(self.one_of(1, 3, 8), shared.length)
        return self.fill(scope, shared, count, lambda _: "0.0") + self.add_atomically(scope, shared, count), count

    def wave_totals(self, scope, shared):
        total, operation = self.fresh("r"), self.one_of("Sum", "Max")
        store = self.store(shared, "t / 32", lambda: self.value(scope, total))
        reduction = f"double {total} = WaveActive{operation}({self.operand(scope, operation, min(self.live, 32))});"
        first = braced(f"if ({self.one_of('WaveIsFirstLane()', 'lane == 0')})", store)
        return [reduction, *first, BARRIER], -(-self.live // 32)

    def tree(self, scope, shared):
        operation = "Sum" if self.has_gaps else self.one_of("Sum", "Sum", "Product", "Max", "Min")
        count, d = self.live, self.fresh("d")
        lines = [*self.store(shared, "t", lambda: self.operand(scope, operation, count)), BARRIER]
        forms = {"Sum": ["{0} += {1};", "{0} = {1} + {0};"], "Product": ["{0} *= {1};"]}
        form = self.one_of(*forms.get(operation, [f"{{0}} = {operation.lower()}({{0}}, {{1}});"]))
        step = [form.format(*pair) for pair in zip(shared.fields("t"), shared.fields(f"t + {d}"), strict=True)]
        half = 1 << (count - 1).bit_length() >> 1
        inside = f" && t + {d} < {count}" * (2 * half != count)
        head, guard = self.one_of(
            (f"for (int {d} = {half}; {d} > 0; {d} {self.one_of('>>= 1', '/= 2')})", f"t < {d}{inside}"),
            (f"for (int {d} = 1; {d} < {self.stride()}; {d} *= 2)", f"t % (2 * {d}) == 0{inside}"),
        )
        self.budget -= 2
        return lines + braced(head, [*braced(f"if ({guard})", step), BARRIER]), self.one_of(1, 1, 1, count)

    def scan(self, scope, shared):
        count, d = self.live, self.fresh("d")
        lines = [*self.store(shared, "t", lambda: self.operand(scope, "Sum", count)), BARRIER]
        own, lower = self.one_of(*zip(shared.parts("t"), shared.parts(f"t - {d}"), strict=True))
        self.budget -= 3
        if self.chance(0.3):  # each run of `d` cells takes the total of the run before it
            own, lower = self.one_of(*zip(shared.parts("t"), shared.parts(f"t / {d} * {d} - 1"), strict=True))
            step = [f"if ((t & {d}) != 0) {own} += {lower};", BARRIER]
        else:
            name = self.fresh("r")
            read = self.one_of(
                [f"double {name} = t >= {d} ? {lower} : 0.0;"],
                [f"double {name} = 0;", f"if (t >= {d}) {name} = {lower};"],
            )
            write = self.one_of(f"{own} += {name};", f"if (t >= {d}) {own} += sin({name});")
            step = [*read, BARRIER, write, BARRIER]
        return lines + braced(f"for (int {d} = 1; {d} < {count}; {d} <<= 1)", step), count

    def add_atomically(self, scope, shared, count):
        self.budget -= 1
        k = self.fresh("k")
        inner = scope.looping(k, 3, uniform=False) if self.chance(0.3) else scope
        place = self.one_of(*shared.parts(self.index(inner, count)))
        lines = [f"InterlockedAdd({place}, {self.operand(inner, 'Sum', self.live)});"]
        if inner is not scope:
            lines = braced(f"for (int {k} = 0; {k} < {self.one_of('2', '1 + t % 3')}; {k}++)", lines)
        elif self.chance(0.4):
            lines = braced(f"if ({self.condition(scope, uniform=False)})", lines)
        return [*lines, BARRIER]

    def change(self, scope, shared, count):
        def body(inner, j):
            return [self.update(inner.reading(*shared.parts(j)), self.one_of(*shared.parts(j)))]

        return [*self.each_cell(scope, count, body), BARRIER]

    def exchange(self, scope, shared, count):
        name = self.fresh("r")
        read = f"double {name} = {self.one_of(*shared.parts(self.index(scope, count)))};"
        write = self.each_cell(scope, count, lambda inner, j: [self.update(inner, self.one_of(*shared.parts(j)), name)])
        return [read, BARRIER, *write, BARRIER]

    def overwrite(self, scope, shared, count):
        def body(inner, j):
            store = self.store(shared, j, lambda: self.value(inner))
            return braced(f"if ({self.condition(inner, uniform=False)})", store)

        return [*self.each_cell(scope, count, body), BARRIER]

    def carry(self, scope, shared, count):
        k, (stop, trips) = self.fresh("k"), self.length(scope)
        inner = scope.looping(k, trips)
        changes = [self.change, self.exchange, self.exchange, self.overwrite]
        changes += [self.add_atomically] * (self.on("shared-atomics") and inner.trips <= 6)
        change = self.one_of(*changes)
        if change == self.exchange and self.chance(0.5):
            return self.repeat(k, stop, change(inner, shared, count))
        steps = [[*self.consume(inner, shared, count), BARRIER], change(inner, shared, count)]
        self.random.shuffle(steps)
        return self.repeat(k, stop, steps[0] + steps[1])

    def tiles(self, scope):
        shared = self.one_of(*scope.free)
        scope, before, after = self.claim(scope, shared)
        size = self.one_of(self.live, self.live, shared.length, min(shared.length, max(4, self.n // 3)))
        base, j = self.fresh("base"), self.fresh("j")
        kind = self.one_of("whole", "padded", "ragged", "ragged", "sparse", "stale")
        outer = scope.looping(base, -(-self.n // size))

        def load(inner, cell):
            at = f"{base} + {cell}"
            source = f"data[row, ({at}) % n]" if kind == "whole" else f"data[row, {at}]"
            store = self.store(shared, cell, lambda: source if self.chance(0.3) else self.value(inner, source))
            if kind == "whole":
                return store
            lines = braced(f"if ({at} < n{f' && {source} {POSITIVE}' * (kind in ('sparse', 'stale'))})", store)
            return lines + (braced("else", self.store(shared, cell, lambda: "0.0")) if kind == "padded" else [])

        # A stale tile keeps the cells that its guard skips, and the others never read those.
        first = self.fill(scope, shared, size, self.value) if kind == "stale" else []
        refill = self.each_cell(outer, size, load)
        if kind in ("ragged", "sparse"):
            inner = outer.looping(j, min(size, self.n), together=False).reading(*shared.parts(j))
            reads = [self.update(inner, self.variable(), self.one_of(*shared.parts(j)))]
            reads += self.statement(inner) if self.budget > 0 and self.chance(0.3) else []
            if kind == "sparse":
                reads = braced(f"if (data[row, {base} + {j}] {POSITIVE})", reads)
            bound = self.one_of(f"{j} < min({size}, n - {base})", f"{j} < {size} && {base} + {j} < n")
            reads = braced(f"for (int {j} = 0; {bound}; {j}++)", reads)
        else:
            reads = self.consume(outer, shared, size)
        body = [BARRIER, *refill, BARRIER, *reads] if shared.waits_first else [*refill, BARRIER, *reads, *after]
        loop = braced(f"for (int {base} = 0; {base} < n; {base} += {size})", body)
        return [*before, *first, *loop] if first else loop

    # Outputs

    def scatter(self, scope):
        self.budget -= 1
        known = [name for name in self.outputs if name.startswith(("bins", "rows"))]
        if known and self.chance(0.6):
            name = self.one_of(*known)
        else:
            name = self.new_output(*self.one_of(("bins", "[5]"), ("rows", "[data.shape[0], 5]")))
        index = self.index(scope, 5) if self.live > 5 else f"({self.one_of(*scope.varying)} + row) % 5"
        index = self.one_of(index, index, "int(2.4 * (x[i, 1] + 1))")
        value = f"{1 / scope.trips:.3g} * {self.value(scope)}"
        if self.chance(0.5):
            return [f"InterlockedAdd({name}[{'row, ' * name.startswith('rows')}{index}], {value});"]
        return [f"{name}.InterlockedAdd({f'uint2(row, {index})' if name.startswith('rows') else index}, {value});"]

    def read_back(self, scope):
        """A thread has a row of the output to itself, or strides through its block's row."""
        self.budget -= 2
        j, strides = self.fresh("j"), self.chance(0.5)
        if strides:
            name, source = self.new_output("out", "data.shape"), f"data[row, {j}]"
            place, trips = f"{name}[row, {j}]", -(-self.n // self.live)
            heads = [f"for (int {j} = t; {j} < n; {j} += {self.stride()})"]
        else:
            name, source = self.new_output("out", "[x.shape[0], w.shape[0]]"), f"w[{j}]"
            place, trips = f"{name}[i, {j}]", self.m
            heads = [f"for (int {j} = 0; {j} < {stop}; {j}++)" for stop in ("m", f"{name}.size(1)", self.m)]
            heads += [f"for (int {j} = m - 1; {j} >= 0; {j}--)"]
        scope = scope.inner(may_jump=False)
        inner = scope.looping(j, trips, uniform=not strides)

        def sweep(*lines):
            return braced(self.one_of(*heads), list(lines))

        kind = self.one_of("softmax", "accumulate", "passes", "passes")
        if kind == "softmax":
            return self.softmax(scope, sweep, place, f"0.5 * {self.value(inner)} + {source}", strides)
        if kind == "accumulate":
            k = self.fresh("k")
            add = sweep(f"{place} += 0.4 * {self.value(inner.looping(k, 1), source)};")
            lines = self.repeat(k, self.one_of("2", "m"), [*add, self.update(scope.looping(k, self.m), "a")])
            return lines + sweep(
                self.one_of(f"{place} *= {self.value(scope)};", f"{place} /= 2 + {self.value(scope)};")
            )
        lines = sweep(f"{place} = {self.value(inner, source)};", *self.arithmetic(inner) * self.chance(0.3))
        for _ in range(self.one_of(1, 1, 2, 3)):
            if self.chance(0.5):
                lines += sweep(self.update(inner, self.variable(), place))
            if self.budget > 0 and self.chance(0.5):
                lines += self.statement(scope)
            nested = self.statement(inner.reading(place)) if self.budget > 0 and self.chance(0.25) else []
            lines += sweep(*nested, self.update(scope.reading(place), place, self.variable()))
        return lines

    def softmax(self, scope, sweep, place, score, strides):
        self.budget -= 4
        peak, total = self.fresh("peak"), self.fresh("total")
        kinds = ["Block"] * (self.on("blocks") and scope.together) + ["WaveActive"] * self.may_wave(scope)
        across = self.one_of(*kinds) if strides and kinds else None
        return [
            f"double {peak} = -2, {total} = 0;",
            *sweep(f"{place} = {score};", f"{peak} = max({peak}, {place});"),
            *[f"{peak} = {across}Max({peak});"] * bool(across),
            *sweep(f"{place} = exp({place} - 0.7 * {peak});", f"{total} += {place};"),
            *[f"{total} = {across}Sum({total});"] * bool(across),
            *sweep(f"{place} /= 0.1 + {total};"),
            self.update(scope, self.variable(), f"log(1 + {total})"),
        ]

    # The kernel

    def with_indices(self, lines):
        """Declares those that the lines use."""
        rank = "cudaThreadIdx().x" + " + cudaThreadIdx().y * cudaBlockDim().x" * (self.block[1] > 1)
        size = self.one_of(str(self.threads), "cudaBlockDim().x" + " * cudaBlockDim().y" * (self.block[1] > 1))
        meanings = {"lane": self.one_of("t % 32", "WaveGetLaneIndex()") if self.on("waves") else "t % 32"}
        meanings |= {"i": f"row * {size} + t", "row": "cudaBlockIdx().x", "t": rank}
        used = []
        for name, meaning in meanings.items():
            if mentions(lines + used, name):
                used.insert(0, f"{name} = {meaning}")
        sizes = [each for each in ("n = data.size(1)", "m = w.size(0)") if mentions(lines, each[0])]
        declarations = [(self.index_type, used), ("int", sizes)]
        return [f"{type} {', '.join(names)};" for type, names in declarations if names] + lines

    def rest(self, scope, may_shrink):
        if may_shrink and self.chance(0.15):
            self.live = self.one_of(self.random.randint(1, self.live - 1), min(32, self.live - 1))
            bound = self.one_of(str(self.live), f"m + {self.live - self.m}".replace("+ -", "- "))
            lines = self.rest(scope, False)
            if self.chance(0.3):
                return braced(f"if (t < {bound})", lines)
            return [f"if (t >= {bound}) {self.one_of('return;', '{ y[i, 0] = a * b + v.x * v.y; return; }')}", *lines]
        lines = self.statement(scope)
        if self.budget > 0:
            return lines + self.rest(scope, may_shrink)
        return [*lines, "y[i, 0] = sin(a) * cos(v.x) + b;", "y[i, 1] = a * v.y + sin(b + v.x);"]

    def kernel(self):
        scope = Scope(free=self.shared)
        lines = [
            "double a = x[i, 0], b = x[i, 1] * w[t % m];",
            "double2 v = double2(data[row, t % n], 0.3 + a * b);",
        ]
        if self.has_gaps:
            for shared in self.shared:
                lines += self.fill(scope, shared, shared.length, self.value)
        lines += self.rest(scope, self.on("returns") and self.threads > 1)
        tensors = ", ".join(f"View {name}" for name in ("x", "data", "w", *self.outputs))
        kernel = braced(f"[CUDAKernel] [Differentiable] void {self.name}({tensors})", self.with_indices(lines))
        return "\n".join([*(shared.declaration() for shared in self.shared), *self.helpers, *kernel, ""])


if __name__ == "__main__":
    for seed in sys.argv[1:]:
        print(Program(int(seed)).describe())
