"""Times networks of `CoopVec`s and kernels of `CoopMat`s on a GPU, in microseconds, each beside its peer.

python measure.py [--only network,matmul] [--no-peers] [--no-fast-math]
"""

import argparse
import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import kbuild

HERE = Path(__file__).parent
TIMERS = SimpleNamespace(**runpy.run_path(str(HERE.parent / "workloads" / "measure.py")))
EXAMPLE = SimpleNamespace(**runpy.run_path(str(HERE.parents[1] / "examples" / "neural_field" / "fit.py")))
MATMUL = {
    "outputs": {"result": ["a.shape[0]", "b.shape[1]"]},
    "grid": ["ceildiv(b.shape[1], 128)", "ceildiv(a.shape[0], 128)"],
    "block": [32, 4],
}
ATTENTION = {
    "outputs": {"result": "q.shape"},
    "grid": ["q.shape[1]", "q.shape[0]", "ceildiv(q.shape[2], 128)"],
    "block": [32, 4],
}


def load(name: str, table: dict, options: argparse.Namespace, **defines: int) -> Callable:
    source = HERE / f"{name}.slang"
    return getattr(kbuild.load(source, entry_points={name: table}, defines=defines, fast_math=options.fast_math), name)


def steps_of(function: Callable, args: dict, gradients: tuple[str, ...] = ()) -> dict:
    case = SimpleNamespace(args=args, gradients=gradients)
    return TIMERS.torch_steps(lambda **given: {"result": function(**given)}, case)


def network(widths: tuple[int, int, int], rows: int, options: argparse.Namespace) -> list[dict]:
    def reference(x, w0, w1, w2, w3):
        for weight in (w0, w1, w2):
            x = F.linear(x, weight).relu()
        return F.linear(x, w3)

    first, width, last = widths
    shapes = {"x": (rows, first), "w0": (width, first), "w1": (width, width), "w2": (width, width), "w3": (last, width)}
    args = {name: (torch.randn(shape) / shape[1] ** 0.5).half() for name, shape in shapes.items()}
    own = load("network", {}, options, IN=first, WIDTH=width, OUT=last)
    assert TIMERS.error(own(**args), reference(**args)) < 5e-3
    return [steps_of(each, args, tuple(args)) for each in (own, torch.compile(reference))[: 1 + options.peers]]


def field_in_torch(model: torch.nn.Module, positions: torch.Tensor) -> torch.Tensor:
    sides, entries = model.sides.long()[:, None], model.table.shape[1]
    scaled = positions[:, None] * sides
    cell = torch.minimum(scaled.long(), sides - 1)
    within, levels, features = scaled - cell, torch.arange(len(sides), device=sides.device), 0
    for right, down in ((0, 0), (1, 0), (0, 1), (1, 1)):
        x, y, side = cell[..., 0] + right, cell[..., 1] + down, sides[:, 0]
        entry = torch.where((side + 1) ** 2 <= entries, y * (side + 1) + x, x ^ y * 2654435761) % entries
        weight = (within[..., 0] if right else 1 - within[..., 0]) * (within[..., 1] if down else 1 - within[..., 1])
        features = features + weight[..., None] * model.table[levels, entry]
    first, second, last = model.layers
    with torch.autocast("cuda", torch.bfloat16):
        return last(second(first(features.flatten(1)).relu()).relu()).float()


def training(options: argparse.Namespace) -> list[dict]:
    model, positions, colours = EXAMPLE.Field(1024, 1 << 18), torch.rand(1 << 18, 2), torch.rand(1 << 18, 3)
    assert TIMERS.error(model(positions), field_in_torch(model, positions)) < 1e-2
    models, optimiser = (model, partial(torch.compile(field_in_torch), model)), EXAMPLE.optimiser_for(model)
    steps = [partial(EXAMPLE.train_step, each, optimiser, positions, colours) for each in models[: 1 + options.peers]]
    return [{"": (lambda: None, each)} for each in steps]


def matmul(rows: int, depth: int, columns: int, options: argparse.Namespace) -> list[dict]:
    args = {"a": torch.randn(rows, depth).bfloat16(), "b": torch.randn(depth, columns).bfloat16()}
    own = load("matmul", MATMUL, options)
    assert TIMERS.error(own(**args), args["a"] @ args["b"]) < 5e-3
    return [steps_of(each, args) for each in (own, lambda a, b: a @ b)]


def attention(shape: tuple[int, ...], options: argparse.Namespace) -> list[dict]:
    def flash(q, k, v):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    own, args = load("attention", ATTENTION, options), {name: torch.randn(shape).bfloat16() for name in "qkv"}
    assert TIMERS.error(own(**args), flash(**args)) < 1e-2
    return [steps_of(each, args) for each in (own, flash)]


ROWS = {
    "network": partial(network, (32, 64, 16), 1 << 20),
    "network:16": partial(network, (13, 16, 3), 1 << 14),
    "network:32": partial(network, (27, 32, 5), 1 << 14),
    "network:128": partial(network, (39, 128, 7), 1 << 14),
    "training": training,
    "matmul": partial(matmul, 4096, 4096, 4096),
    "matmul:ragged": partial(matmul, 3000, 1000, 5000),
    "attention": partial(attention, (4, 16, 4096, 64)),
    "attention:ragged": partial(attention, (3, 12, 1001, 64)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", help="comma-separated names of rows")
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="leave out torch.compile")
    parser.add_argument("--no-fast-math", dest="fast_math", action="store_false")
    options = parser.parse_args()
    for name in options.only.split(",") if options.only else ROWS:
        torch.compiler.reset()
        with torch.device("cuda"):
            tools = ROWS[name](options)
        for suffix in tools[0]:
            times = [TIMERS.median_us(each[suffix], "cuda") for each in tools]
            print(f"{name + suffix:24}" + "".join(f"{each:10.1f}" for each in times), flush=True)


if __name__ == "__main__":
    main()
