"""Check and time the workloads through slangtorch's calling convention.

    python measure.py check kbuild [--device cpu] [--only gelu,blur] [--operator] [--folder ../fresh]
    python measure.py time kbuild slangtorch torch.compile [--device cuda] [--size 16777216]
    python measure.py time kbuild slangtorch torch.compile [--no-fast-math] [--strided] [--operator]

Both compilers get fast math unless told otherwise, which is slangtorch's default. `time` prints
medians in microseconds, then for each later column the geometric mean of its time over the first's.
The tool `floor` is a copy that moves as many bytes as a row's inputs and outputs hold.

With --operator, outputs are allocated and `.bwd` rows go through autograd: kbuild's kernels become
entry points, and slangtorch's get a hand-written autograd.Function. A case that has an entry
point's table in the place of a launch runs only in that way, and not under slangtorch.
"""

import argparse
import ctypes
import importlib
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

Step = tuple[Callable[[], object], Callable[[], object]]  # (untimed set-up, timed work)
TOLERANCES = {torch.half: 2e-3, torch.bfloat16: 8e-3}  # Other dtypes get 2e-4.


def load(tool: str, source: Path, fast_math: bool):
    if tool == "kbuild":
        return importlib.import_module("kbuild").load(source, fast_math=fast_math)
    return importlib.import_module(tool).loadModule(str(source), **{} if fast_math else {"cudaFastMath": False})


def make(factory, size: int, device: str, strided: bool):
    with torch.device(device):
        case = factory(size)
    if strided:
        case.args = {name: with_gaps(value) if torch.is_tensor(value) else value for name, value in case.args.items()}
    return case


def with_gaps(tensor: torch.Tensor) -> torch.Tensor:
    """Every second row of a larger tensor, which suits a tensor of vectors too."""
    return torch.stack([tensor, tensor], 1)[:, 0]


def entry_point(source: Path, case, fast_math: bool):
    """The kernel as an operator with the case's own table or launch, and with the interface of its reference."""
    name, table = source.stem, case.table
    if table is None:
        outputs = {"result": list(case.args["result"].shape)} if "result" in case.args else {}
        table = {"outputs": outputs, "block": list(case.block), "grid": list(case.grid)}
    module = importlib.import_module("kbuild").load(source, fast_math=fast_math, entry_points={name: table})
    function = getattr(module, name)

    def call(result=None, **inputs):
        returned = function(**inputs)
        return dict(zip(case.returns, returned if isinstance(returned, tuple) else (returned,), strict=True))

    return call


def hand_written(kernel, case):
    """A raw kernel with the interface of a case's reference, and the least around it that is right."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *sources):
            result = torch.empty_like(case.args["result"])
            launch(kernel, case, **dict(zip(case.gradients, sources, strict=True)), result=result)
            ctx.save_for_backward(result, *sources)
            return result

        @staticmethod
        def backward(ctx, incoming):
            result, *sources = ctx.saved_tensors
            pairs = {name: (each, torch.zeros_like(each)) for name, each in zip(case.gradients, sources, strict=True)}
            launch(kernel.bwd, case, **pairs, result=(result, incoming.clone()))
            return tuple(gradient for _, gradient in pairs.values())

    def call(**args):
        if "result" not in args:
            launch(kernel, case)
            return {}
        return {"result": Function.apply(*(args[name] for name in case.gradients))}

    return call


def launch(kernel, case, **replaced) -> None:
    kernel(**case.args | replaced).launchRaw(blockSize=case.block, gridSize=case.grid)


def error(got: torch.Tensor, want: torch.Tensor) -> float:
    want = want.double()
    return ((got.double() - want).norm() / want.norm()).nan_to_num(nan=float("inf")).item()


def in_float64(case) -> dict:
    return {
        name: value.double().requires_grad_(name in case.gradients)
        if torch.is_tensor(value) and value.is_floating_point()
        else value
        for name, value in case.args.items()
    }


def worst_error(kernel, case) -> float:
    """The largest relative error of any output or gradient, against float64."""
    exact = in_float64(case)
    want = case.reference(**exact)
    launch(kernel, case)
    errors = [error(case.args[name], value.detach()) for name, value in want.items()]
    if case.gradients:
        seed = torch.randn_like(case.args["result"])
        want["result"].backward(seed.double())
        pairs = {name: (case.args[name], torch.zeros_like(case.args[name])) for name in case.gradients}
        launch(kernel.bwd, case, **pairs, result=(case.args["result"], seed))
        errors += [error(pairs[name][1], exact[name].grad) for name in case.gradients]
    return max(errors)


def worst_operator_error(function, case) -> float:
    """The same for an operator, whose gradients come from autograd."""
    exact = in_float64(case)
    want = case.reference(**exact)
    args = case.args | {name: case.args[name].detach().requires_grad_() for name in case.gradients}
    got = args | function(**args)
    errors = [error(got[name].detach(), value.detach()) for name, value in want.items()]
    if case.gradients:
        seed = torch.randn_like(got["result"])
        want["result"].backward(seed.to(want["result"].dtype))
        got["result"].backward(seed)
        errors += [error(args[name].grad, exact[name].grad) for name in case.gradients]
    return max(errors)


def kernel_steps(kernel, case) -> dict[str, Step]:
    steps: dict[str, Step] = {"": (lambda: None, lambda: launch(kernel, case))}
    if case.gradients:
        pairs = {name: (case.args[name], torch.zeros_like(case.args[name])) for name in (*case.gradients, "result")}
        seed = torch.randn_like(case.args["result"])
        steps[".bwd"] = (lambda: pairs["result"][1].copy_(seed), lambda: launch(kernel.bwd, case, **pairs))
    return steps


def torch_steps(function, case) -> dict[str, Step]:
    steps: dict[str, Step] = {"": (lambda: None, lambda: function(**case.args))}
    if case.gradients:
        leaves = {name: case.args[name].detach().requires_grad_() for name in case.gradients}
        seed, results = torch.randn_like(function(**case.args)["result"].contiguous()), []
        steps[".bwd"] = (
            lambda: results.append(function(**case.args | leaves)["result"]),
            lambda: torch.autograd.grad(results.pop(), list(leaves.values()), seed),
        )
    return steps


def floor_steps(case) -> dict[str, Step]:
    """A backward pass reads the inputs and the result's gradient, and writes the inputs' gradients."""

    def size(tensors) -> int:
        return sum(each.nbytes for each in tensors if torch.is_tensor(each))

    def copy(moved: int) -> Step:
        source, target = torch.zeros(2, moved // 32 * 16, dtype=torch.uint8, device=device)
        return lambda: None, lambda: target.copy_(source)

    outputs = case.reference(**case.args)
    device = next(iter(outputs.values())).device
    inputs = size(value for name, value in case.args.items() if name != "result")
    steps = {"": copy(inputs + size(outputs.values()))}
    if case.gradients:
        steps[".bwd"] = copy(inputs + size([outputs["result"], *map(case.args.get, case.gradients)]))
    return steps


def median_us(step: Step, device: str, repeats: int = 9) -> float:
    prepare, work = step
    times = []
    for _ in range(repeats + 2):
        prepare()
        if device == "cuda":
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.empty(1 << 31, dtype=torch.uint8, device=device).sum()  # evicts L2 and hides the launch
            start.record()
            work()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) * 1e3)
        else:
            began = time.perf_counter()
            work()
            times.append((time.perf_counter() - began) * 1e6)
    return statistics.median(times[2:])


def keep_freed_memory() -> None:
    """Otherwise glibc may give an output's pages back after each call, and the tool that meets it seems 8x slower."""
    trim_threshold, mmap_threshold = -1, -3
    ctypes.CDLL(None).mallopt(trim_threshold, (1 << 31) - 1)
    ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)
    touched = [torch.ones(1 << 22, device="cpu") for _ in range(32)]  # or the first row pays for the heap's growth
    del touched


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["check", "time"])
    parser.add_argument("tools", nargs="+", choices=["kbuild", "slangtorch", "torch", "torch.compile", "floor"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent, help="holds cases.py and the kernels")
    parser.add_argument("--only", help="comma-separated workload names")
    parser.add_argument("--size", type=int)
    parser.add_argument("--no-fast-math", dest="fast_math", action="store_false")
    parser.add_argument("--strided", action="store_true", help="give each tensor a gap after every row")
    parser.add_argument("--operator", action="store_true", help="check or time with allocation and autograd")
    options = parser.parse_args()
    folder = options.folder.resolve()
    sys.path.insert(0, str(folder))
    cases = importlib.import_module("cases").CASES
    names = options.only.split(",") if options.only else list(cases)

    def case_of(name: str, size: int):
        case = make(cases[name], size, options.device, options.strided)
        # Another folder's cases may describe only raw launches.
        case.table, case.returns = getattr(case, "table", None), getattr(case, "returns", ("result",))
        if case.table is not None and (not options.operator or "slangtorch" in options.tools):
            parser.error(f"{name} has no raw launch, so it needs --operator and cannot run under slangtorch")
        return case

    def source_of(name: str) -> Path:
        return folder / f"{name.partition(':')[0]}.slang"  # what follows a colon tells one source's cases apart

    def kernel(tool: str, name: str):
        return getattr(load(tool, source_of(name), options.fast_math), source_of(name).stem)

    def operator(tool: str, name: str, case):
        if tool == "kbuild":
            return entry_point(source_of(name), case, options.fast_math)
        return hand_written(kernel(tool, name), case)

    if options.job == "check":
        wrong = []
        for tool in options.tools:
            for name in names:
                case = case_of(name, options.size or 30011)
                if options.operator:
                    found = worst_operator_error(operator(tool, name, case), case)
                else:
                    found = worst_error(kernel(tool, name), case)
                print(f"{tool:12}{name:26}{found:.1e}", flush=True)
                if found > max(TOLERANCES.get(v.dtype, 2e-4) for v in case.args.values() if torch.is_tensor(v)):
                    wrong.append(f"{tool}:{name}")
        print(f"wrong: {', '.join(wrong)}" if wrong else f"all {len(names)} workloads right")
        return bool(wrong)

    size = options.size or (1 << 24 if options.device == "cuda" else 1 << 20)
    keep_freed_memory()
    rows: dict[str, list[float]] = {}
    print(" " * 26 + "".join(f"{tool:>15}" for tool in options.tools))
    for name in names:
        case, found = case_of(name, size), {}
        for tool in options.tools:
            if tool == "floor":
                steps = floor_steps(case)
            elif tool.startswith("torch"):
                torch.compiler.reset()  # or a second size of one reference would be compiled for dynamic shapes
                steps = torch_steps(torch.compile(case.reference) if "." in tool else case.reference, case)
            elif options.operator:
                steps = torch_steps(operator(tool, name, case), case)
            else:
                steps = kernel_steps(kernel(tool, name), case)
            for suffix, step in steps.items():
                found.setdefault(name + suffix, []).append(median_us(step, options.device))
        for label, times in found.items():
            print(f"{label:26}" + "".join(f"{t:15.1f}" for t in times), flush=True)
        rows |= found
    means = [statistics.geometric_mean(r[i] / r[0] for r in rows.values()) for i in range(len(options.tools))]
    print(f"{'over the first':26}" + "".join(f"{m:15.2f}" for m in means))
    return 0


if __name__ == "__main__":
    sys.exit(main())
