"""Time `kbuild check`: on generated sources of growing size, or on a folder of Slang files beside slangc.

    python benchmarks/front_end.py
    python benchmarks/front_end.py FOLDER -D NAME=VALUE

Each figure is a whole process: the best of several runs, and its peak memory.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

KBUILD_CHECK = [sys.executable, "-m", "kbuild", "check"]


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    succeeded: bool


def measure(command: list[str], repeats: int) -> Run:
    runs = []
    for _ in range(repeats):
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        seconds = time.perf_counter() - start
        runs.append(Run(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, not process.returncode))
    return min(runs)


def repeated(text: str, lines: int) -> str:
    """Copies of `text` that fill `lines` lines. In each, `@` is its number, and `` ` `` that of the one before."""
    copies = range(1, lines // text.count("\n") + 1)
    return "".join(text.replace("@", str(number)).replace("`", str(number - 1)) for number in copies)


def kernel(body: str) -> str:
    return f"[AutoPyBindCUDA] [CUDAKernel] void run(TensorView<float> y, int n)\n{{\nfloat x0 = y[0];\n{body}}}\n"


def functions(lines: int) -> str:
    helper = "float f@(float x)\n{\n    float3 v = float3(x, 1, @);\n    return f`(x) + dot(v, v) * sin(x);\n}\n"
    return "float f0(float x) { return x; }\n" + repeated(helper, lines) + kernel(f"y[0] = f{lines // 5}(x0);\n")


def one_function(lines: int) -> str:
    return kernel(repeated("float x@ = x` * 1.5 + y[@];\nif (x@ > n)\n    y[n] = max(x@, 0.5);\n", lines))


def structs(lines: int) -> str:
    struct = "struct S@\n{\n    float a; int2 b;\n    float sum() { return a + b.x; }\n}\n"
    return repeated(struct + "float use@() { S@ s = { 1, { 2, 3 } }; return s.sum(); }\n", lines)


def fields(lines: int) -> str:
    declared, used = repeated("float f@ = @;\n", lines // 2), repeated("y[@] = s.f@;\n", lines // 2)
    return f"struct S {{\n{declared}}}\n" + kernel(f"S s;\n{used}")


def overloads(lines: int) -> str:
    struct = "struct S@ { float a; }\nS@ operator+(S@ a, S@ b) { return { a.a + b.a }; }\n"
    return repeated(struct + "float size(S@ s) { return s.a; }\nfloat use@(S@ s) { return size(s + s); }\n", lines)


def extensions(lines: int) -> str:
    own = "struct S@ { float a; }\nextension S@ { float get() { return a.plus@(); } }\n"
    return repeated(own + "extension float { float plus@() { return this + @; } }\n", lines)


def enum(lines: int) -> str:
    declared, cases = repeated("c@,\n", lines // 2), repeated("case E.c@: y[0] = @; break;\n", lines // 2)
    return f"enum E {{\n{declared}}}\n" + kernel(f"switch ((E)n) {{\n{cases}}}\n")


def table(lines: int) -> str:
    rows = repeated("{ @.5, -@, 0.25, 1e-3 },\n", lines)
    return f"static const float4 kTable[] = {{\n{rows}}};\n" + kernel("y[0] = kTable[n].x;\n")


def else_if(lines: int) -> str:
    return kernel(repeated("if (n == @) y[0] = x0 * @; else\n", lines) + "y[0] = 0;\n")


def kernels(lines: int) -> str:
    return repeated("/// Adds @.\n" + kernel("y[n] = x0 + @;\n").replace("run", "run@"), lines)


SHAPES: list[Callable[[int], str]] = [functions, one_function, structs, fields, overloads, extensions]
SHAPES += [enum, table, else_if, kernels]


def scaling(sizes: list[int], only: list[str] | None, repeats: int) -> None:
    print(f"{'shape':14}" + "".join(f"{size:>28,} lines" for size in sizes))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "generated.slang")
        for shape in [each for each in SHAPES if not only or each.__name__ in only]:
            row = f"{shape.__name__:14}"
            for size in sizes:
                path.write_text(shape(size))
                run = measure([*KBUILD_CHECK, str(path)], repeats)
                figures = f"{run.seconds:.2f} s ({run.cpu_seconds:.2f} CPU), {run.megabytes:.0f} MB"
                row += f"{figures if run.succeeded else 'refused':>34}"
            print(row, flush=True)


def beside_slangc(paths: list[Path], flags: list[str], repeats: int) -> None:
    """slangc has no mode that only checks, so it writes CUDA text, as it does for slangtorch."""
    package = find_spec("slangtorch")
    if package is None or package.origin is None:
        sys.exit("slangc comes with slangtorch: pip install slangtorch")
    slangc = [str(Path(package.origin).parent / "bin" / "slangc"), "-target", "cuda", "-ignore-capabilities", *flags]
    files = [file for path in paths for file in (sorted(path.rglob("[!.]*.slang")) if path.is_dir() else [path])]
    pairs = []
    for file in files:
        with tempfile.TemporaryDirectory() as folder:
            theirs = measure([*slangc, str(file), "-o", f"{folder}/out.cu"], repeats)
        if theirs.succeeded:
            ours = measure([*KBUILD_CHECK, *flags, str(file)], repeats)
            if not ours.succeeded:
                sys.exit(f"kbuild refuses {file}")
            pairs.append((ours, theirs))
            print(f"{file}: kbuild {ours.seconds:.2f} s, slangc {theirs.seconds:.2f} s")
    if pairs:
        ours_total, theirs_total = (sum(run.seconds for run in side) for side in zip(*pairs, strict=True))
        totals = f"kbuild {ours_total:.2f} s, slangc {theirs_total:.2f} s, ratio {ours_total / theirs_total:.2f}"
        print(f"{len(pairs)} of {len(files)} files that slangc takes: {totals}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("paths", nargs="*", type=Path, help="folders or files to time beside slangc")
    parser.add_argument("-D", dest="defines", action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("-I", dest="includes", action="append", default=[], metavar="FOLDER")
    parser.add_argument("--lines", nargs="+", type=int, default=[5000, 50000])
    parser.add_argument("--shapes", nargs="+", choices=[shape.__name__ for shape in SHAPES])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if options.paths:
        flags = [*(f"-D{each}" for each in options.defines), *(f"-I{each}" for each in options.includes)]
        beside_slangc(options.paths, flags, options.repeats)
    else:
        scaling(options.lines, options.shapes, options.repeats)


if __name__ == "__main__":
    main()
