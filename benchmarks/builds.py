"""Times builds of one small kernel for one GPU architecture, beside whichever peers are installed. Needs no GPU.

kbuild's times are of the whole process, up to the wheel; the peers' leave out Python's start and `import torch`.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import peers
import psutil

BUILD = [sys.executable, "-m", "kbuild", "build", "--backend", "cuda"]
BARE_START = [sys.executable, "-c", "import click, tomli"]
NO_OP_RUNS = 10


def run(command: list[str], folder: Path) -> str:
    done = subprocess.run(command, cwd=folder, env=environment(folder), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def environment(folder: Path) -> dict[str, str]:
    inherited = [str(Path(path).absolute()) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    return os.environ | {"KBUILD_CACHE_DIR": str(folder / "cache"), "PYTHONPATH": os.pathsep.join(inherited)}


def seconds(command: list[str], folder: Path) -> float:
    began = time.perf_counter()
    run(command, folder)
    return time.perf_counter() - began


def build_seconds(tool: str, folder: Path, factor: float, derivative: bool) -> float:
    peers.write_project(folder, factor, derivative)
    if tool == "kbuild":
        return seconds(BUILD, folder)
    command = [sys.executable, peers.__file__, tool, str(folder), str(factor), *["--derivative"] * derivative]
    return float(run(command, folder).split()[-1])


def peak_bytes(folder: Path) -> int:
    """The most that a cold build's whole process tree had resident. Sampling slows it, so this run is not timed."""
    peers.write_project(folder)
    quiet = subprocess.DEVNULL
    process, peak = psutil.Popen(BUILD, cwd=folder, env=environment(folder), stdout=quiet, stderr=quiet), 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default="9.0")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--derivative", action="store_true", help="a plain function, or a kernel for slangtorch")
    options = parser.parse_args()
    os.environ["TORCH_CUDA_ARCH_LIST"] = os.environ["TVM_FFI_CUDA_ARCH_LIST"] = options.arch
    tools = ["kbuild", *([] if options.no_peers else peers.installed())]
    tools = [tool for tool in tools if not (options.derivative and tool == "apache-tvm-ffi")]  # It has no derivatives.

    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        measured = Path(scratch, "memory")
        peak = peak_bytes(measured)
        (wheel,) = measured.glob("dist/*.whl")
        size = wheel.stat().st_size
        for index in range(options.runs):
            for tool in tools:
                folder = Path(scratch, f"{tool}-{index}")
                times["cold", tool].append(build_seconds(tool, folder, 2.0, options.derivative))
                times["edit", tool].append(build_seconds(tool, folder, 3.0, options.derivative))
            for _ in range(NO_OP_RUNS):
                times["no-op", "kbuild"].append(seconds(BUILD, measured))
                times["no-op", "bare"].append(seconds(BARE_START, measured))

    median = {key: statistics.median(values) for key, values in times.items()}
    print(f"{len(os.sched_getaffinity(0))} cores, architecture {options.arch}, medians of {options.runs}")
    print(f"{'':16}{'cold':>18}{'after an edit':>18}")
    for tool in tools:
        cells = [
            f"{median[row, tool]:.2f} s ({median[row, tool] / median[row, 'kbuild']:.1f}x)" for row in ("cold", "edit")
        ]
        print(f"{tool:16}" + "".join(f"{cell:>18}" for cell in cells))
    no_op, bare = median["no-op", "kbuild"], median["no-op", "bare"]
    print(f"no-op: {no_op * 1e3:.0f} ms, {no_op / bare:.1f}x the {bare * 1e3:.0f} ms of `import click, tomli`")
    print(f"cold build: {peak / 1e6:.0f} MB at its peak; wheel: {size / 1e3:.0f} kB")


if __name__ == "__main__":
    main()
