"""Random differentiable kernels of doubles, and a check of both modes against each other and finite differences.

Run this file for a long search.
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch

import kbuild

BATCH = 5  # programs to a build
STEP = 1e-6

PRELUDE = """
typealias View = DiffTensorView<double>;
typealias Pair = DifferentialPair<double>;
typealias Tile = CoopVec<double, 3>;

struct Body : IDifferentiable
{
    double2 place;
    double mass;
    int tag;
    [Differentiable] [mutating] void push(double by) { place += double2(by, mass) * 0.3; tag++; }
    [Differentiable] double energy() { return mass * dot(place, place) * 0.2; }
}

interface ICurve : IDifferentiable
{
    [Differentiable] double at(double x);
    [Differentiable] [mutating] void bend(double by);
}

struct Wave : ICurve
{
    double gain;
    [Differentiable] double at(double x) { return sin(gain * x); }
    [Differentiable] [mutating] void bend(double by) { gain += 0.3 * by; }
}

struct Swing : ICurve
{
    Body body;
    [Differentiable] double at(double x) { return tanh(body.energy() + x); }
    [Differentiable] [mutating] void bend(double by) { body.push(by); }
}

[Differentiable] ICurve curve(bool is_wave, Body body) { if (is_wave) return Wave(body.mass); return Swing(body); }
[Differentiable] double twice(IDifferentiableFunc<double, double> f, double x) { return f(f(x)); }

[BackwardDerivative(twistBackward)] double twist(double a, double b) { return sin(a) * cos(b); }
[Differentiable] void twistBackward(inout Pair a, inout Pair b, double d)
{
    double da = d * cos(a.p) * cos(b.p), db = -d * sin(a.p) * sin(b.p);
    a = diffPair(a.p, da);
    b = diffPair(b.p, db);
}

void squash(inout double a) { a = tanh(a); }
[ForwardDerivativeOf(squash)] [Differentiable] void squashForward(inout Pair a)
{
    a = diffPair(tanh(a.p), a.d / (cosh(a.p) * cosh(a.p)));
}
"""

# Row i of each tensor belongs to thread i. `x` has three inputs and `y` two outputs; `t` is scratch.
KERNEL = """
[AutoPyBindCUDA] [CUDAKernel] [Differentiable] void {name}(View x, View y, View t, int n)
{{
    const uint i = cudaThreadIdx().x;
    double3 v = double3(x[i, 0], x[i, 1], x[i, 2]);
    double a = v.x * v.y, b = 0.7, w[4] = {{ v.z, a, 0.2, v.y }};
    Body s = {{ v.yz, v.x, 0 }};
    t[i, 0] = a; t[i, 1] = v.z;
    {body}
}}
"""
SUMMARY = "a + b * v.x + v.y * v.z + s.energy() + w[n % 4] + m[1][0] + c.at(b) + z[1] * z[n % 3]"


class Program:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.name = f"f{seed}"
        self.helpers = []
        self.slopes = []  # functions that take a derivative themselves
        self.counter = 0
        self.users = []  # functions that take the kernel's tensors
        self.in_kernel = self.has_views = False
        self.reads_back = seed % 2 == 0  # then reverse mode inlines every function that takes tensors
        self.has_long_loop = False

    def fresh(self, prefix):
        self.counter += 1
        return f"{prefix}{self.counter}"

    def index(self, counters, length):
        return f"({self.random.choice(counters)} + {self.random.randrange(4)}) % {length}"

    def place(self, counters):
        choices = ["a", "b", "v.x", "v.z", "s.mass", "s.place.y", "w[1]"]
        choices += [
            f"w[{self.index(counters, 4)}]",
            f"v[{self.index(counters, 3)}]",
            f"m[{self.index(counters, 2)}][0]",
            f"z[{self.index(counters, 3)}]",
        ]
        return self.random.choice(choices + ["t[i, 0]", "t[i, 1]"] * (self.has_views and self.reads_back))

    def expression(self, counters, depth=2):
        pick = self.random
        if depth == 0:
            leaves = [self.place(counters)] * 6 + [f"{pick.uniform(-1, 1):.2f}L"]
            return pick.choice(leaves + [f"x[i, {self.index(counters, 3)}]"] * self.has_views)
        x, y = (self.expression(counters, depth - 1) for _ in range(2))
        forms = [f"({x} + {y}) * 0.5", f"({x} - {y}) * 0.5", f"sin({x} * {y})", f"tanh({x})", f"{x} / (2 + cos({y}))"]
        forms += [f"({self.condition(counters)} ? {x} : {y})", "tanh(s.energy())", f"sin(mul(m, v.xy).x + {x})"]
        forms += [f"sqrt(1 + {x} * {x}) * 0.5", f"max({x}, 0.123L)", f"twist({x}, {y})"]
        forms += [f"c.at({x})", "tanh(dot(z, z))"]
        forms += [f"tanh({helper}(s, w, {x}, {pick.choice(counters)}))" for helper in self.helpers]
        forms += [f"tanh({slope}(s, w, {x}, {pick.choice(counters)}))" for slope in self.slopes]
        return f"({pick.choice(forms)})"

    def condition(self, counters):
        pick = self.random
        if pick.random() < 0.5:
            return f"({pick.choice(counters)} + s.tag) % {pick.choice([2, 3])} == {pick.randrange(2)}"
        return f"{self.place(counters)} > {pick.uniform(-0.5, 0.5):.4f}1L"

    def block(self, counters, depth, in_loop):
        statements = [self.statement(counters, depth, in_loop) for _ in range(self.random.randint(1, 2))]
        return f"{{ {' '.join(statements)} }}"

    def sums(self, counters, depth, in_loop):
        """The body of a loop whose iterations are often independent."""
        pick = self.random
        skip = f"if ({self.condition(counters)}) continue; s.tag++;" * pick.randrange(2)
        first, second = (f"{pick.choice(['a', 'b', 'v.x'])} += 0.3 * {self.expression(counters, 1)};" for _ in range(2))
        inner = self.loop("stepped", counters, depth) if depth and pick.random() < 0.3 else second
        return f"{{ {skip} {first} if ({self.condition(counters)}) {inner} }}"

    def leave(self, value):
        return f"{{ y[i, 0] = {value} + x[i, 0] * x[i, 1]; return; }}" if self.in_kernel else f"return {value};"

    def statement(self, counters, depth, in_loop):
        pick = self.random
        kinds = ["assign"] * 4 + ["update", "method", "swizzle", "copy", "squash"]
        kinds += ["choose", "bend", "lambda", "tile", "defer", "peak"]
        kinds += ["output"] * self.has_views + ["use"] * 3 * bool(self.users) + ["jump"] * 2 * in_loop
        kinds += (
            ["if", "if", "for", "for", "while", "do", "long", "stepped", "stepped", "switch", "return"] if depth else []
        )
        kind, value = pick.choice(kinds), self.expression(counters, pick.randint(1, 2))
        if kind == "use":
            call = f"{pick.choice(self.users)}(x, y, t, i, {value}, {pick.choice(counters)})"
            return pick.choice([f"{call};", f"{self.place(counters)} += tanh({call});"])
        if kind == "peak":
            term = f"sin(v.y * q + {'x[i, q % 3]' if self.has_views else 'v.z'})"
            step = pick.choice([f"if ({term} > b) b = {term};", f"b = b < {term} ? b : {term};"])
            return f"for (int q = {pick.randrange(2)}; q < n; q++) {{ {step} {pick.choice(['', 'a += 0.1 * v.x;'])} }}"
        if kind == "if":
            arms = [self.block(counters, depth - 1, in_loop) for _ in range(pick.randint(1, 2))]
            return f"if ({self.condition(counters)}) {' else '.join(arms)}"
        if kind == "switch":
            arms = [self.block(counters, depth - 1, in_loop) + pick.choice([" break;"] * 2 + [""]) for _ in range(3)]
            return f"switch ({self.index(counters, 3)}) {{ case 0: {arms[0]} case 1: {arms[1]} default: {arms[2]} }}"
        if kind in ("for", "while", "do", "long", "stepped"):
            return self.loop(kind, counters, depth)
        jump = f"if ({self.condition(counters)}) {pick.choice(['break', 'continue'])};"
        return {
            "assign": f"{self.place(counters)} = {value};",
            "update": f"{self.place(counters)} {pick.choice('+*-')}= 0.3 * sin({value});",
            "method": f"s.push(sin({value}));",
            "swizzle": f"v.zx = double2({value}, v.z);",
            "copy": "{ double old[4] = w; w[0] = old[3]; w[3] = old[0] * cos(old[1]); m = transpose(m); }",
            "squash": f"squash({self.place(counters)});",
            "choose": pick.choice([f"c = curve({self.condition(counters)}, s);", f"c = Wave({value});"]),
            "bend": f"c.bend(sin({value}));",
            "lambda": f"b = twice((double given) => sin(given + a * c.at(w[{self.index(counters, 4)}])), {value});",
            "tile": f"z = sin(z * {value} + {'Tile.load(x, i)' if self.has_views else '0.2'});",
            "defer": f"{{ defer {self.place(counters)} *= cos(a); a = {value}; {jump * in_loop} }}",
            "output": f"y[i, {self.index(counters, 2)}] += {value};" if self.reads_back else f"y[i, 0] = {value};",
            "jump": jump,
            "return": f"if ({self.condition(counters)}) {self.leave(value)}",
        }[kind]

    def loop(self, kind, counters, depth):
        pick, counter = self.random, self.fresh("k")
        inner = [*counters, counter]
        if kind == "long" and not self.has_long_loop:  # past every stack, in steps too small to be chaotic
            self.has_long_loop = True
            steps = [
                f"{self.place(inner)} += 0.003 * sin({self.place(inner)} * {self.place(inner)});" for _ in range(2)
            ]
            return f"for (int {counter} = 0; {counter} < 100 * n; {counter}++) {{ {' '.join(steps)} }}"
        if kind == "stepped":
            head = pick.choice(
                ["0; {0} < 5; {0} += 1 + n / 2", "n; {0} >= 0; {0}--", "1; {0} <= n; {0}++", "2; {0} != 0; {0}--"]
            )
            body = pick.choice([self.block, self.sums])(inner, depth - 1, True)
            return f"for (int {counter} = {head.format(counter)}) {body}"
        stop = pick.choice(["n", "2", "n + 1", pick.choice(counters) + " % 3"])
        hint = pick.choice(["", "", "[MaxIters(2)]", "[ForceUnroll]" * (stop == "2")])
        body = self.block(inner, depth - 1, True)
        if kind == "while":
            return f"{{ int {counter} = 0; {hint} while ({counter}++ < {stop}) {body} }}"
        if kind == "do":
            return f"{{ int {counter} = 0; {hint} do {body} while (++{counter} < {stop}); }}"
        start, step = pick.randrange(2), pick.choice([1, 1, 2])
        return f"{hint} for (int {counter} = {start}; {counter} < {stop}; {counter} += {step}) {body}"

    def body(self, depth):
        statements = [self.statement(["n"], depth, False) for _ in range(self.random.randint(2, 3))]
        last = f"y[i, 1] += {SUMMARY} + t[i, 0] * t[i, 1];" if self.reads_back else f"y[i, 1] = {SUMMARY};"
        end = last if self.in_kernel else self.leave(SUMMARY)
        start = "double2x2 m = double2x2(a, 0.4, b, v.y); Tile z = Tile(a, b, 0.3); ICurve c = Wave(0.5); c.bend(a);"
        return "\n".join([start, *statements, end])

    def helper(self):
        pick, name = self.random, f"{self.name}_{self.fresh('g')}"
        hint, mode = pick.choice(["", "[PreferRecompute]"]), pick.choice(["", "inout"])
        text = f"""[Differentiable] {hint} double {name}(inout Body s, {mode} double w[4], double a, int n)
            {{ double b = s.mass; double3 v = double3(s.place, w[2]); {self.body(1)} }}"""
        if self.slopes or pick.random() < 0.75:
            self.helpers.append(name)
            return text
        self.slopes.append(f"{name}_slope")
        forwards = f"return fwd_diff({name})(ds, dw, diffPair(a, w[0]), n).d + ds.d.mass;"
        backwards = f"var da = diffPair(a); bwd_diff({name})(ds, dw, da, n, w[0]); return da.d + ds.d.mass + dw.d[1];"
        return f"""{text}\n[Differentiable] double {name}_slope(Body s, double w[4], double a, int n)
            {{ var ds = diffPair(s); var dw = diffPair(w); {pick.choice([forwards, backwards])} }}"""

    def user(self):
        name, hint = f"{self.name}_{self.fresh('u')}", self.random.choice(["", "[PreferRecompute]"])
        mode = self.random.choice(["", "no_diff"])
        text = f"""[Differentiable] {hint} double {name}(View x, View y, View t, uint i, {mode} double given, int n)
            {{ double a = {"0.4" if mode else "given"}, b = x[i, n % 3], w[4] = {{ a, b, 0.2, a * b }};
               double3 v = double3(a, b, 0.5); Body s = {{ v.xy, b, n }}; {self.body(1)} }}"""
        self.users.append(name)
        return text

    def text(self):
        helpers = [self.helper() for _ in range(self.random.randint(0, 2))]
        self.has_views = True
        helpers += [self.user() for _ in range(self.random.randint(0, 1))]
        self.in_kernel = True
        return "\n".join([*helpers, KERNEL.format(name=self.name, body=self.body(3))])


def jacobians(kernel, n, device):
    """By central differences of two sizes, forward mode and reverse mode."""

    def launch(kernel, x, dx=None, dy=None):
        y, t = x.new_zeros(len(x), 2), x.new_zeros(len(x), 2)
        pairs = {"x": x, "y": y, "t": t} if dx is None else {"x": (x, dx), "y": (y, dy), "t": (t, t.float())}
        kernel(**pairs, n=n).launchRaw(blockSize=(len(x), 1, 1), gridSize=(1, 1, 1))
        return y

    with torch.device(device):
        centre, axes = torch.tensor([0.31, -0.57, 0.83], dtype=torch.float64), torch.eye(3, dtype=torch.float64)
        forward, backward = torch.zeros(3, 2), torch.zeros(2, 3)
        launch(kernel.fwd, centre.repeat(3, 1), torch.eye(3), forward)
        launch(kernel.bwd, centre.repeat(2, 1), backward, torch.eye(2))
    coarse, fine = (
        (launch(kernel, centre + step * axes) - launch(kernel, centre - step * axes)).T / (2 * step)
        for step in (STEP, STEP / 100)
    )
    return coarse, fine, forward.T, backward


def agrees(kernel, n, device):
    coarse, fine, forward, backward = jacobians(kernel, n, device)
    scale = 1 + forward.abs().max()
    # A step may cross a kink, or be too long for a steep function.
    near = [(differences - forward).abs().max() < 1e-4 * scale for differences in (coarse, fine)]
    return any(near) and (forward - backward).abs().max() < 1e-5 * scale and coarse.abs().max() > 0


def disagreements(seeds, device="cpu", optimise=True):
    programs = [Program(seed) for seed in seeds]
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("error")
        path = Path(folder) / "programs.slang"
        path.write_text(PRELUDE + "\n".join(program.text() for program in programs))
        module = kbuild.load(path, backends=[device], optimise=optimise)
    return [seed for seed in seeds if not agrees(getattr(module, f"f{seed}"), 3 + seed % 3, device)]


def failures(seeds, optimise):
    """What is wrong with each seed that fails, even to build."""
    try:
        return [f"{seed}: the derivatives disagree" for seed in disagreements(seeds, optimise=optimise)]
    except Exception as problem:
        if len(seeds) == 1:
            return [f"{seeds[0]}: {type(problem).__name__}: {str(problem)[:300]}"]
        return [failure for seed in seeds for failure in failures([seed], optimise)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("-j", "--processes", type=int, default=1)
    parser.add_argument("--no-optimise", dest="optimise", action="store_false", help="builds faster")
    parser.add_argument("--show", action="store_true", help="print the programs instead")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    if options.show:
        print(PRELUDE, *(Program(seed).text() for seed in seeds))
        return 0
    wrong, batches = 0, [seeds[at : at + BATCH] for at in range(0, len(seeds), BATCH)]
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"KBUILD_CACHE_DIR": cache, "KBUILD_VERIFY_IR": "1", "OMP_NUM_THREADS": "1"}
        with multiprocessing.get_context("spawn").Pool(options.processes) as pool:
            for found in pool.imap_unordered(partial(failures, optimise=options.optimise), batches):
                wrong += len(found)
                print(*found, sep="\n", end="\n" * bool(found), flush=True)
    print(f"{len(seeds) - wrong} of {len(seeds)} programs agree")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
