"""Random kernels give the same bits optimised as not. Their numbers are small and whole, so sums in any order agree."""

import math
import os
import random

import pytest
import torch

# For a longer search, set KBUILD_RANDOM_KERNELS to a number of batches.
BATCHES, BATCH = int(os.environ.get("KBUILD_RANDOM_KERNELS", "1")), 4
INDEXING = {
    "line": "c = id.x, r = 0",
    "image": "c = id.x, r = id.y",
    "swapped": "c = id.y, r = id.x",
    "split": "r = id.x / width, c = id.x % width",
}


class Kernel:
    """Each thread owns a row of `y`, reads `x` and `table`, and adds to `near` and `few`."""

    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        self.name = f"k{seed}"
        self.flat = pick.random() < 0.5
        self.row = pick.choice([1, 1, 2, 3, 4, 7])
        self.element = pick.choice(["float", "float", "float", "int", "half", "double"])
        self.indexing = "line" if self.flat else pick.choice(["image", "image", "swapped", "split"])
        self.uses = pick.sample(["near", "few", "table", "neighbour", "loop"], pick.randint(1, 4))

    def at(self, tensor, step=0, down=0):
        channel = f", {self.random.randrange(self.row)}" * (self.row > 1)
        return f"{tensor}[{'' if self.flat else f'r + {down}, '}c + {step}{channel}]"

    def inside(self, step, down):
        return f"c + {step} >= 0 && c + {step} < width" + f" && r + {down} >= 0 && r + {down} < height" * (
            not self.flat
        )

    def value(self, counter):
        pick = self.random
        leaves = ["a", "b", "c % 3", f"float({self.at('x')})", f"float({self.at('y')})", str(pick.randint(0, 3))]
        leaves += [f"table[{counter}, {pick.randrange(4)}]", "table[int(abs(a)) % 5, 1]"] * ("table" in self.uses)
        first, second = pick.choices(leaves, k=2)
        return (
            f"clamp({pick.choice(['{} + {}', '{} - {}', '{} * {}', 'max({}, {})']).format(first, second)}, -4.0, 4.0)"
        )

    def statement(self, depth, counter):
        pick = self.random
        kind = pick.choice(["local", "store", "store", "clear", "own", *self.uses * 2, *["if", "return"] * bool(depth)])
        value, step, down = self.value(counter), pick.randint(-2, 2), pick.randint(-1, 1)
        if kind in ("if", "loop") and depth:
            inner = f"k{depth}" if kind == "loop" else counter
            body = " ".join(self.statement(depth - 1, inner) for _ in range(pick.randint(1, 3)))
            if kind == "loop":
                body = f"if ({self.value(inner)} < 0) continue; " * (pick.random() < 0.4) + body
                return (
                    f"for (int {inner} = 0; {inner} < {pick.choice(['3', 'n', 'n', 'c % 3'])}; {inner}++) {{ {body} }}"
                )
            return f"if ({pick.choice([f'{value} > 0', 'n > 3', 'c < width / 2', 'c % 2 == 0'])}) {{ {body} }}"
        near = self.at("near", step, down).removeprefix("near[").removesuffix("]")
        index = f"uint{near.count(',') + 1}({near})"
        row = pick.choice([counter, "1", "int(abs(a))"])
        return {
            "store": f"{self.at('y')} = {value};",
            "clear": f"{self.at('y')} = 0;",
            "own": f"InterlockedAdd({self.at('y')}, {self.element}(1));",
            "return": f"if ({value} > 3) return;",
            "neighbour": f"if ({self.inside(step, down)}) b = {self.at('x', step, down)};",
            "near": f"if ({self.inside(step, down)}) near.InterlockedAdd({index}, {value}, old);",
            "few": f"few.InterlockedAdd(uint2({row}, {pick.randrange(4)}), {value}, old);",
        }.get(kind, f"{pick.choice('ab')} = {value};")

    def text(self):
        places = [f"[{'r, ' * (not self.flat)}c{f', {k}' * (self.row > 1)}]" for k in range(self.row)]
        whole_row = "".join(f"y{place} += x{place};" for place in places)
        statements = [self.statement(2, "2") for _ in range(self.random.randint(2, 6))]
        statements.insert(self.random.randint(0, len(statements)), whole_row)
        return f"""[AutoPyBindCUDA] [CUDAKernel]
void {self.name}(TensorView<{self.element}> x, TensorView<{self.element}> y,
    TensorView<float> table, TensorView<float> near, TensorView<float> few, int n)
{{
    uint3 id = cudaBlockIdx() * cudaBlockDim() + cudaThreadIdx();
    int width = y.size({int(not self.flat)}), height = {"1" if self.flat else "y.size(0)"};
    int {INDEXING[self.indexing]};
    if (c >= width || r >= height)
        return;
    float a = 1, b = -2, old;
    {" ".join(statements)}
}}
"""

    def run(self, module, device, width, height, shift, pad):
        torch.manual_seed(width)
        shape = [*([width * height] if self.flat else [height, width]), *[self.row] * (self.row > 1)]
        dtype = {"float": torch.float32, "int": torch.int32, "half": torch.float16, "double": torch.float64}[
            self.element
        ]
        buffers, arguments = [], {}
        for name, sizes in {"x": shape, "y": shape, "near": shape, "table": [5, 4], "few": [5, 4]}.items():
            padded = [size + pad for size in sizes]
            buffer = torch.randint(-2, 3, (math.prod(padded) + 64,)).to(
                device, dtype if name in "xy" else torch.float32
            )
            arguments[name] = buffer[32 + shift :][: math.prod(padded)].view(padded)[tuple(map(slice, sizes))]
            buffers.append(buffer)
        extent = {"image": [width, height], "swapped": [height, width]}.get(self.indexing, [width * height, 1])
        block = (16, 4, 1) if self.indexing in ("image", "swapped") else (96, 1, 1)
        grid = (math.ceil(extent[0] / block[0]), math.ceil(extent[1] / block[1]), 1)
        getattr(module, self.name)(**arguments, n=4 + shift).launchRaw(block, grid)
        return buffers


@pytest.mark.parametrize("batch", range(BATCHES))
def test_random_kernels(batch, target):
    kernels = [Kernel(seed) for seed in range(batch * BATCH, (batch + 1) * BATCH)]
    source, device = "".join(kernel.text() for kernel in kernels), target.device
    modules = [target.build(source, optimise=optimise) for optimise in (True, False)]
    launches = [(3, 2, 0, 0), (400, 21, 0, 0), (391, 19, 0, 0), (400, 9, 1, 0), (398, 9, 0, 2)]
    for kernel in kernels:
        for launch in [*launches, *[(1028, 520, 0, 0)] * (device == "cuda")]:
            fast, plain = (kernel.run(module, device, *launch) for module in modules)
            assert all(map(torch.equal, fast, plain)), (launch, kernel.text())
