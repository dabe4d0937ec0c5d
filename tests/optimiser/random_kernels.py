"""Random kernels with no races. Their numbers are small and whole, so sums in any order give the same bits.

Each thread reads `x` and `table`, and adds to `near` and `few`. It owns two short rows of `y`, one in each half of the
tensor, and one long row of `z`, and it reads back what it wrote there. A kernel uses only a few of the features, since
many of them keep the optimiser from the forms that others lead it to.
"""

import math
import random
from typing import NamedTuple

import torch

DTYPES = {
    "float": torch.float32,
    "int": torch.int32,
    "half": torch.float16,
    "BFloat16": torch.bfloat16,
    "int16_t": torch.int16,
    "double": torch.float64,
}
INDEXING = {
    "line": "c = id.x, r = 0",
    "image": "c = id.x, r = id.y",
    "swapped": "c = id.y, r = id.x",
    "split": "r = id.x / width, c = id.x % width",
    "subtracted": "r = id.x / width, c = id.x - r * width",
}
# These suit a differentiable kernel too.
READING = ["table", "gather", "neighbour", "clamped", "if", "uniform", "loop", "return"]
CHANGING = ["near", "window", "few", "walk", "atomic", "twin", "maybe twin", "any column", "array", "while"]
# With a loop, each of these leaves a kernel its own blocks.
IN_BLOCKS = ["block index", "wave", "shared"]
TABLE_ROWS = 5
SHARING = """
    static groupshared float3 records[5];
    uint t = cudaThreadIdx().y * cudaBlockDim().x + cudaThreadIdx().x;
    if (t < 5) records[t] = float3(table[t, 0], table[t, 3], cudaBlockIdx().x % 3);
    GroupMemoryBarrierWithGroupSync();"""


class Launch(NamedTuple):
    width: int
    height: int
    n: int = 4
    length: int = 8  # of a row of `z`
    shifted: str = ""  # the tensors that are not aligned
    padded: str = ""  # those with gaps between their rows
    strided: str = ""  # and those with gaps between all elements
    block: int = 96
    covered: float = 1.0  # how much of the first axis has threads


class Kernel:
    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        self.name = f"k{seed}"
        self.differentiable = seed % 4 == 3
        self.indexing = pick.choice(["line"] * 5 + ["image", *INDEXING])
        self.row = pick.choice([1, 1, 2, 3, 4, 4, 7, 8])
        self.rows = pick.choice(["last", "last", "last", "flat", "first", "vector"])
        if self.row == 1 or (self.rows == "vector" and (self.row > 4 or self.differentiable)):
            self.rows = "flat" if self.row == 1 else "last"
        self.element = pick.choice(["float"] * 4 + ["half"] if self.differentiable else ["float"] * 4 + list(DTYPES))
        self.sum = "float" if self.differentiable else pick.choice(["float"] * 3 + ["int", "double"])
        self.index = pick.choice(["int", "int", "uint", "uint", "int64_t"])
        self.features = pick.sample(READING, pick.randint(0, 3) + self.differentiable)
        self.features += pick.sample(CHANGING, 0 if self.differentiable else pick.randint(1, 3))
        if seed % 8 == 5:
            self.features += [pick.choice(IN_BLOCKS), "few", "loop"]
        if seed % 8 == 1:
            self.features.append("block index")
        if seed % 4 == 2:
            self.row, self.rows = pick.choice([4, 7, 8]), pick.choice(["last", "last", "flat"])
            self.index = pick.choice(["int", "uint"])
            self.features = ["burst", pick.choice(["twin", "twin", "maybe twin"]), pick.choice(READING)]
        # These come from a generator of their own, and wrap or respell what the first one makes.
        respell = random.Random(-seed)
        self.is_strided = respell.random() < 0.25 and {"return", "wave", "shared", "block index"}.isdisjoint(
            self.features
        )
        self.is_reversed = respell.random() < 0.15 and self.indexing in ("line", "image")
        self.text = self._text()

    # Places.

    def _place(self, column=None, across="c", down="r", half=""):
        """The subscripts of one scalar, and what follows them."""
        column = self.random.randrange(self.row) if column is None else column
        leading = [across] if self.indexing == "line" else [down, across]
        leading[0] += half
        if self.rows == "vector":
            return f"[{', '.join(leading)}]" + (f".{'xyzw'[column]}" if isinstance(column, int) else f"[{column}]")
        if self.rows == "flat":
            leading[-1] = f"{self.row} * ({leading[-1]}) + {column}"
        subscripts = {"last": [*leading, str(column)], "first": [str(column), *leading]}.get(self.rows, leading)
        return f"[{', '.join(subscripts)}]"

    def _own(self, counter):
        """An element of `y` that may or may not be one that the thread has met."""
        pick, size = self.random, "width" if self.indexing == "line" else "height"
        halves = ["", "", *[f" + {size}"] * ("twin" in self.features)]
        halves += [f" + n % 2 * {size}", f" + int(a > 0) * {size}"] * ("maybe twin" in self.features)
        columns = [f"{each} % {self.row}" for each in ("n", counter, f"({counter} + 1)", "int(abs(a))")]
        column = pick.choice(columns) if "any column" in self.features and pick.random() < 0.3 else None
        return "y" + self._place(column, half=pick.choice(halves))

    def _long(self, tensor, column):
        return f"{tensor}[{'r, ' * (self.indexing != 'line')}c, {column}]"

    def _neighbour(self):
        """Its place, and the test that it exists."""
        step, down = self.random.randint(-2, 2), self.random.randint(-1, 1) * (self.indexing != "line")
        tests = [f"c >= {-step}"] * (step < 0) + [f"c + {step} < width"] * (step > 0)
        tests += ["r > 0"] * (down < 0) + ["r + 1 < height"] * (down > 0)
        return self._place(None, f"c {step:+}", f"r {down:+}"), " && ".join(tests) or "true"

    def _clamped(self, index, size):
        step = self.random.randint(-2, 2)
        moved, last = f"int({index}) {step:+}", f"int({size}) - 1"
        one_sided = f"max({moved}, 0)" if step < 0 else f"min({moved}, {last})"
        return self.random.choice([one_sided, f"clamp({moved}, 0, {last})"])

    # Values and statements. `counter` is the innermost loop's, or else a constant.

    def _value(self, counter):
        pick = self.random
        leaves = ["a", "b", "c % 3", "x" + self._place(), "x" + self._place(), str(pick.randint(0, 3))]
        leaves += [] if self.differentiable else [self._own(counter) for _ in range(3)]
        leaves += [f"table[{counter}, {pick.randrange(4)}]"] * 2 * ("table" in self.features)
        if "block index" in self.features:
            leaves += ["(cudaBlockIdx().x + 2 * cudaBlockIdx().y + cudaGridDim().x) % 5", "cudaThreadIdx().x % 3"]
        if "shared" in self.features:
            leaves += [f"records[{counter}].{pick.choice('xyz')}"] * 3
        if "clamped" in self.features:
            leaves += ["x" + self._place(None, self._clamped("c", "width"), self._clamped("r", "height"))] * 3
        first, second = (f"float({leaf})" for leaf in pick.choices(leaves, k=2))
        return (
            f"clamp({pick.choice(['{} + {}', '{} - {}', '{} * {}', 'max({}, {})']).format(first, second)}, -4.0, 4.0)"
        )

    def _block(self, depth, counter, most=3):
        return " ".join(self._statement(depth, counter) for _ in range(self.random.randint(1, most)))

    def _store(self, counter):
        return f"{self._own(counter)} = {self.element}({self._value(counter)});"

    def _statement(self, depth, counter):
        pick, value = self.random, self._value(counter)
        usual = ["local"] * 3 + ["store"] if self.differentiable else ["local", "store", "store", "clear"]
        kind = pick.choice([*usual, *self.features * 2])
        small = f"{self.element}({pick.choice([1, -1, 'int(a > 0)'])})"
        if kind == "if" and depth:
            test = pick.choice([f"{value} > 0", f"{value} > 0", "c < width / 2", "c % 2 == 0", "c + 1 < width"])
            otherwise = f" else {{ {self._block(depth - 1, counter)} }}" * (pick.random() < 0.4)
            return f"if ({test}) {{ {self._block(depth - 1, counter)} }}{otherwise}"
        if kind == "uniform":
            arms = [pick.choice([self._store(counter), f"b = float(x{self._place()});"]) for _ in range(2)]
            return f"if (n > 4) {arms[0]}" + f" else {arms[1]}" * (pick.random() < 0.6)
        if kind == "loop" and depth:
            return self._loop(depth, f"k{depth}")
        if kind == "walk" and depth:
            return self._walk(counter)
        if kind == "return" and depth == 2:
            return f"if ({value} > 3) return;"
        if kind == "neighbour":
            places, tests = zip(*(self._neighbour() for _ in range(pick.randint(1, 3))), strict=True)
            return f"if ({' && '.join(tests)}) b = {' - '.join(f'float(x{place})' for place in places)};"
        if kind == "gather":
            terms = " - ".join(f"table[key, {column}]" for column in pick.sample(range(4), pick.choice([2, 4, 4])))
            return f"{{ int key = int(abs(float(x{self._place()}))) % {TABLE_ROWS}; b = {terms}; }}"
        if kind == "near":
            places, tests = zip(*(self._neighbour() for _ in range(pick.randint(1, 4))), strict=True)
            adds = [self._add(f"near{place}", counter) for place in (*places, self._place())]
            return f"if ({' && '.join(tests)}) {{ {' '.join(adds)} }}"
        if kind == "window":  # the last column of one thread's may be the first of the next one's
            columns = range(self.row + (self.rows == "flat" and pick.random() < 0.5))
            adds = [self._add(f"near{self._place(column)}", counter) for column in columns]
            return f"if (c + 1 < width) {{ {' '.join(adds)} }}"
        if kind == "few":
            row = pick.choice([counter, counter, "1", f"int(abs(a)) % {TABLE_ROWS}", f"r % {TABLE_ROWS}", "c / 64 % 5"])
            return " ".join(self._add(f"few[{row}, {pick.randrange(4)}]", counter) for _ in range(pick.randint(1, 3)))
        if kind == "atomic":
            verb = pick.choice(["Add", "Add", "Add", "Exchange", "Max"])
            if pick.random() < 0.7:
                return f"Interlocked{verb}({self._own(counter)}, {small});"
            return f"{{ {self.element} old; Interlocked{verb}({self._own(counter)}, {small}, old); b = float(old); }}"
        if kind == "burst":
            return self._burst(counter, 10)
        if kind == "array":
            places = [f"kept[{pick.choice([counter, 'n', '1', 'int(abs(b))'])} % 3]" for _ in range(2)]
            return f"{places[0]} = {pick.choice([value, 'n'])}; a = min({places[1]}, 4.0);"
        if kind == "while" and depth:
            turn = f"turn{depth}"
            body = self._block(depth - 1, turn)
            return f"{{ int {turn} = 0; while ({turn} < {pick.choice(['abs(a)', 'n - 1'])}) {{ {body} {turn}++; }} }}"
        if kind == "wave":
            return f"b = clamp(WaveActive{pick.choice(['Sum', 'Max'])}({value}), -4.0, 4.0);"
        if kind == "clear":
            return f"{self._own(counter)} = {self.element}({pick.randint(0, 7)});"
        is_store = kind == "store" or (kind != "local" and not self.differentiable)
        return self._store(counter) if is_store else f"{pick.choice('ab')} = {value};"

    def _burst(self, counter, length):
        """A straight run of accesses to a few elements. What each load finds leaves its mark in `traces`."""
        pick, steps = self.random, []
        for place in (self._own(counter) for _ in range(length)):
            load, store = f"trace = 3 * trace + int({place});", f"{place} = {self.element}({pick.randint(5, 20)});"
            steps.append(pick.choices([load, store, f"InterlockedAdd({place}, {self.element}(1));"], [10, 9, 1])[0])
        own = "traces[c]" if self.indexing == "line" else "traces[r, c]"
        return f"{{ int trace = {own}; {' '.join(steps)} {own} = trace; }}"

    def _add(self, place, counter):
        return f"InterlockedAdd({place}, {self.sum}({self.random.choice([self._value(counter)] * 4 + ['1'])}));"

    def _loop(self, depth, counter):
        pick = self.random
        parts = [self._statement(depth - 1, counter) for _ in range(pick.randint(1, 3))]
        if leaving := pick.choice(["", "", "continue", "continue", "break"]):
            parts.insert(pick.randint(0, len(parts)), f"if ({self._value(counter)} < 0) {leaving};")
        start, stop = pick.choice("001"), pick.choice(["3", "n", "n", "n", "int(c % 3)"])
        limit = f"[MaxIters({TABLE_ROWS})] " * self.differentiable
        return f"{limit}for (int {counter} = {start}; {counter} < {stop}; {counter}++) {{ {' '.join(parts)} }}"

    def _walk(self, counter):
        """Along the long row, where a turn may read what an earlier one wrote, or what a later one will."""
        pick = self.random
        before, after = pick.choice([0, 0, 1, 2, 4]), pick.choice([0, 0, 1, 3])

        def element():
            return self._long("z", f"j {pick.randint(-before, after):+}")

        choices = [
            lambda: f"a = clamp(a + float({element()}), -4.0, 4.0);",
            lambda: f"b = clamp(b - float({self._long('w', 'j')}) * float({self._long('w', '0')}), -4.0, 4.0);",
            lambda: f"{element()} = {self.element}(clamp(float({element()}) + {self._value(counter)}, -4.0, 4.0));",
            lambda: f"{element()} = {self.element}(a);",
            lambda: f"InterlockedAdd({element()}, {self.element}(1));",
        ]
        body = " ".join(pick.choice(choices)() for _ in range(pick.randint(1, 4)))
        stop = f"int(z.size({1 + (self.indexing != 'line')})) - {after}"
        if pick.random() < 0.25:
            return f"for (int j = {stop} - 1; j >= {before}; j--) {{ {body} }}"
        return f"for (int j = {before}; j < {stop}; j++) {{ {body} }}"

    def _text(self):
        pick, places = self.random, [self._place(column) for column in range(self.row)]
        statements = [self._statement(2, "2") for _ in range(pick.randint(3, 9))]
        if "burst" in self.features:  # few orders of accesses upset a wrong rule for moving them, so it takes many
            statements[3:] = [self._burst("2", 200)]
        # Touching all of a row lets the optimiser take rows to be contiguous.
        if self.differentiable:
            if pick.random() < 0.7:  # an output that is stored once has a shorter way backward
                statements = [each for each in statements if "y[" not in each]
            statements.append(" ".join(f"y{at} = {self.element}(float(x{at}) * a + b);" for at in places))
        else:
            statements.insert(pick.randint(0, len(statements)), " ".join(f"y{at} += x{at};" for at in places))
            statements.append(f"{self._own('1')} = {self.element}(a - b + float({self._own('0')}));")
        body = "\n    ".join(statements)
        guarded = [f"if (c >= width || r >= height) return;\n    {body}", f"if (c < width && r < height) {{ {body} }}"]
        strided = "[MaxIters(4)] for (; id.x < threads[0]; id.x += cudaBlockDim().x * cudaGridDim().x)"
        lanes = str(self.row) * (self.rows == "vector")
        short, sums = (f"vector<{each}, {lanes}>" if lanes else each for each in (self.element, self.sum))
        types = {"x": short, "table": "float", "y": short}
        if not self.differentiable:
            types |= {"w": self.element, "z": self.element, "near": sums, "few": self.sum, "traces": "int"}
        view = "DiffTensorView" if self.differentiable else "TensorView"
        return f"""[AutoPyBindCUDA] [CUDAKernel] {"[Differentiable]" * self.differentiable}
void {self.name}({", ".join(f"{view}<{type}> {name}" for name, type in types.items())}, int n, int2 sizes, int2 threads)
{{
    var id = cudaBlockIdx() * {"int64_t3" if self.index == "int64_t" else "uint3"}(cudaBlockDim()) + cudaThreadIdx();
    {self.index} width = {self._size(-1)}, height = {"1" if self.indexing == "line" else self._size(-2)};
    {strided if self.is_strided else ""} {{
    {self.index} {INDEXING[self.indexing]};
    {"if (c >= width) return; c = width - 1 - c;" if self.is_reversed and not self.is_strided else ""}
    float a = 1, b = -2{", kept[3] = { 0, 1, 2 }" * ("array" in self.features)};{SHARING * ("shared" in self.features)}
    {guarded[pick.randrange(2) or self.is_strided]}
    }}
}}
"""

    def _size(self, axis):
        if self.random.random() < 0.2:
            return f"sizes[{axis + 2}]"
        dimension = (self.rows == "first") + (self.indexing != "line") + 1 + axis
        return f"x.size({dimension})" + f" / {self.row}" * (self.rows == "flat" and axis == -1 and self.row > 1)

    # Running it.

    @property
    def entry_point(self):
        """A line of the manifest."""
        listed = ["threads[0]", "threads[1]"][: 1 + (self.indexing in ("image", "swapped"))]
        return f'{self.name} = {{ outputs = {{ y = "x.shape" }}, threads = {listed} }}\n' * self.differentiable

    def _tensors(self, launch, device):
        """Each tensor's view, and the buffer that holds it."""
        area = [launch.width * launch.height] if self.indexing == "line" else [launch.height, launch.width]

        def shape(area):
            flat = [*area[:-1], area[-1] * self.row]
            return {"flat": flat, "first": [self.row, *area]}.get(self.rows, [*area, self.row])

        short, sums, long = DTYPES[self.element], DTYPES[self.sum], [*area, launch.length]
        listed = {"x": (shape(area), short), "table": ([TABLE_ROWS, 4], torch.float32)}
        if self.differentiable:
            listed["y"] = listed["x"]
            listed |= {f"{name}.grad": (sizes, torch.float32) for name, (sizes, _) in listed.items()}
        else:
            listed |= {"y": (shape([2 * area[0], *area[1:]]), short), "w": (long, short), "z": (long, short)}
            listed |= {"near": (shape(area), sums), "few": ([TABLE_ROWS, 4], sums), "traces": (area, torch.int32)}
        generator, views, buffers = torch.Generator().manual_seed(launch.width), {}, []
        for name, (sizes, dtype) in listed.items():
            is_shifted, is_padded, is_strided = (
                name.partition(".")[0] in each.split() for each in (launch.shifted, launch.padded, launch.strided)
            )
            outer, kept = [], []
            for axis, size in enumerate(sizes):
                may_have_gaps = self.rows != "vector" or name not in ("x", "y", "near") or axis < len(sizes) - 1
                step = 1 + (is_strided and may_have_gaps)
                outer.append(size * step + 2 * (is_padded and may_have_gaps))
                kept.append(slice(0, size * step, step))
            buffers.append(torch.randint(-2, 3, (math.prod(outer) + 64,), generator=generator).to(device, dtype))
            views[name] = buffers[-1][32 + is_shifted :][: math.prod(outer)].view(outer)[tuple(kept)]
        return views, buffers, ([1, *area])[-2:]

    def run(self, module, device, launch, fewest_threads=0):
        """All that it may have changed. Threads beyond the tensors make up `fewest_threads`."""
        views, buffers, sizes = self._tensors(launch, device)
        extent = {"image": sizes[::-1], "swapped": [*sizes]}.get(self.indexing, [math.prod(sizes)])
        extent[0] = math.ceil(extent[0] * launch.covered)
        extent[-1] = max(extent[-1], math.ceil(fewest_threads / math.prod(extent[:-1])))
        if len(extent) == 2:
            extent[1] = min(extent[1], 6 * 65535)  # CUDA's limit
        shape = (launch.block // 6, 6, 1) if len(extent) == 2 else (launch.block, 1, 1), (*extent, 1, 1)[:3]
        kernel, scalars = getattr(module.kernels, self.name), {"n": launch.n, "sizes": sizes, "threads": shape[1][:2]}
        if self.is_strided:
            shape = shape[0], (math.ceil(extent[0] / 3), *shape[1][1:])
        kernel(**{name: view for name, view in views.items() if "." not in name}, **scalars).launchTotal(*shape)
        if self.differentiable:
            leaves = [views[name].detach().requires_grad_() for name in ("x", "table")]
            y = getattr(module, self.name)(*leaves, **scalars)
            buffers += [y.detach(), *torch.autograd.grad(y, leaves, views["y.grad"].to(y.dtype))]
            pairs = {name: (views[name], views[f"{name}.grad"]) for name in ("x", "table", "y")}
            kernel.bwd(**pairs, **scalars).launchTotal(*shape)
        return [buffer.cpu() for buffer in buffers]
