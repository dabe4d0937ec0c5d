"""How differentiation scales, and a cold build with derivatives beside slangtorch's. Needs no GPU."""

import argparse
import gc
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import builds
import peers

KERNEL = "[AutoPyBindCUDA] [CUDAKernel] [Differentiable] void run(DiffTensorView x, DiffTensorView y, int n)"
WORKLOADS = Path(__file__).parent / "workloads"
MANIFEST = '[package]\nname = "small"\nversion = "0.1.0"\n\n[modules.ops]\nsources = ["{}.slang"]\n'


def chain(count: int, body: str) -> str:
    functions = [f"[Differentiable] float f{at + 1}(float v) {{ {body.format(f=f'f{at}')} }}" for at in range(count)]
    first = "[Differentiable] float f0(float v) { return sin(v); }"
    return "\n".join([first, *functions, f"{KERNEL} {{ y[0] = f{count}(x[0]); }}"])


def repeated(count: int, statement: str, declaration: str = "") -> str:
    declarations, statements = (
        "\n".join(each.format(at=at) for at in range(count)) for each in (declaration, statement)
    )
    return f"{declarations}\n{KERNEL} {{ float v = x[0], w[4] = {{ v, 1, 2, 3 }};\n{statements}\ny[0] = v * w[0]; }}"


SHAPES: dict[str, Callable[[int], str]] = {
    "calls in a chain": lambda count: chain(count, "return {f}(sin(v)) * v;"),
    "each calling the last twice": lambda count: chain(count, "return {f}({f}(v)) * v;"),
    "each calling the last in a loop": lambda count: chain(
        count, "for (int i = 0; i < int(v); i++) v = {f}(v); return v;"
    ),
    "callees side by side": lambda count: repeated(
        count, "v = f{at}(v);", "[Differentiable] [PreferRecompute] float f{at}(float v) {{ return sin(v + {at}); }}"
    ),
    "branches": lambda count: repeated(count, "if (v > {at}) v = sin(v) * x[{at}];"),
    "early returns": lambda count: repeated(count, "v = sin(v); if (n == {at}) {{ y[0] = v; return; }}"),
    "loops": lambda count: repeated(count, "for (int i = 0; i < n; i++) w[i % 4] = sin(w[(i + {at}) % 4] * v);"),
    "elements read back": lambda count: repeated(count, "for (int i = 0; i < n; i++) y[i, {at}] += v * x[i];"),
}

LONG_LOOP = f"""{KERNEL}
{{
    float state[SIZE];
    for (int i = 0; i < SIZE; i++) state[i] = x[0];
    for (int step = 0; step < n; step++) state[step % SIZE] += 1e-5 * sin(state[(step + 1) % SIZE] * x[1]);
    y[0] = state[0];
}}"""


def compile_times(folder: Path, counts: list[int]) -> None:
    from kbuild.compiler.files import Files
    from kbuild.compiler.options import Options
    from kbuild.compiler.pipeline import compile_source

    gc.disable()  # as in a build
    print(f"{'Slang to CUDA text':34}" + "".join(f"{count:>20}" for count in counts))
    for name, make in SHAPES.items():
        cells = []
        for count in counts:
            (path := folder / "shape.slang").write_text(make(count))
            began = time.process_time()
            unit = compile_source(path, Options(backends=("cuda",)), Files(folder), "kb")
            cells.append(f"{time.process_time() - began:.2f} s, {len(unit.cuda or '') / 1e3:.0f} kB")
        print(f"{name:34}" + "".join(f"{cell:>20}" for cell in cells), flush=True)


def loop_times(folder: Path) -> None:
    import torch

    import kbuild

    lengths = [1_000, 10_000, 100_000, 1_000_000]
    print(f"\n{'.bwd on the CPU, by steps':34}" + "".join(f"{length:>20,}" for length in lengths))
    (path := folder / "loop.slang").write_text(LONG_LOOP)
    x, y = ((torch.ones(2), torch.ones(2)) for _ in range(2))

    def seconds(kernel: Callable, length: int) -> float:
        y[1].fill_(1)
        began = time.process_time()
        kernel(x=x, y=y, n=length).launchRaw(blockSize=(1, 1, 1), gridSize=(1, 1, 1))
        return time.process_time() - began

    for size in (2, 1024):
        run = kbuild.load(path, defines={"SIZE": size}, backends=["cpu"]).run
        times = [min(seconds(run.bwd, length) for _ in range(3)) / length for length in lengths]
        print(
            f"{f'{4 * size:,} bytes of state':34}" + "".join(f"{f'{each * 1e9:.0f} ns a step':>20}" for each in times)
        )


def cold_builds(folder: Path, runs: int) -> None:
    """kbuild's times are of the whole process, up to the wheel; slangtorch's leave out `import torch`."""
    print(f"\n{'cold build':34}{'kbuild':>20}{'slangtorch':>20}")
    for name in ("gelu", "splat"):
        own, theirs = [], []
        for index in range(runs):
            (project := folder / f"{name}-{index}").mkdir()
            (project / "kbuild.toml").write_text(MANIFEST.format(name))
            (source := project / f"{name}.slang").write_text((WORKLOADS / f"{name}.slang").read_text())
            own.append(builds.seconds(builds.BUILD, project))
            theirs.append(float(builds.run([sys.executable, __file__, "--peer", str(source)], project).split()[-1]))
        mine, peer = statistics.median(own), statistics.median(theirs)
        print(f"{name:34}{f'{mine:.2f} s':>20}{f'{peer:.1f} s ({peer / mine:.1f}x)':>20}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["compile", "loops", "builds"])
    parser.add_argument("--counts", type=int, nargs="+", default=[50, 100, 200, 300])
    parser.add_argument("--arch", default="9.0")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--peer", metavar="FILE", help="only time slangtorch's build of this file")
    options = parser.parse_args()
    if options.peer:
        slangtorch, began = peers.import_peer("slangtorch"), time.perf_counter()
        slangtorch.loadModule(options.peer)
        print(time.perf_counter() - began)
        return
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"TORCH_CUDA_ARCH_LIST": options.arch, "KBUILD_CACHE_DIR": str(Path(scratch, "cache"))}
        if options.only in (None, "compile"):
            compile_times(Path(scratch), options.counts)
        if options.only in (None, "loops"):
            loop_times(Path(scratch))
        if options.only in (None, "builds") and "slangtorch" in peers.installed():
            cold_builds(Path(scratch), options.runs)


if __name__ == "__main__":
    main()
