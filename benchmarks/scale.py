"""Builds a project of many kernel files, for CUDA and the CPU. Needs no GPU. With --kills, kills builds instead."""

import argparse
import json
import os
import random
import resource
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import peers
import psutil
from builds import environment, run

BUILD = [sys.executable, "-m", "kbuild", "build"]
MANIFEST = '[package]\nname = "many"\nversion = "1.0"\n\n[modules.ops]\nsources = ["*.slang"]\n'
ENTRY_POINT = '\n[modules.ops.entry-points.{}]\noutputs = {{ result = "a.shape" }}\nthreads = "a.shape[0]"\n'
NO_OP_RUNS = 15


def write_kernel(folder: Path, index: int, factor: float) -> None:
    text = peers.SLANG.replace("void add", f"void add{index}").replace("FACTOR", str(factor))
    (folder / f"add{index}.slang").write_text(text)


def write_project(folder: Path, files: int) -> Path:
    folder.mkdir()
    (folder / "kbuild.toml").write_text(MANIFEST + "".join(ENTRY_POINT.format(f"add{i}") for i in range(files)))
    for index in range(files):
        write_kernel(folder, index, index + 0.5)
    return folder


def start(command: list[str], folder: Path) -> psutil.Popen:
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return psutil.Popen(command, cwd=folder, env=environment(folder), start_new_session=True, **quiet)


def empty_caches(folder: Path) -> None:
    for name in (".kbuild", "cache", "dist"):
        shutil.rmtree(folder / name, ignore_errors=True)


def timed(command: list[str], folder: Path) -> tuple[float, float, str]:
    """Seconds on the clock and on the processors, and the output."""
    began, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    said = run(command, folder)
    return time.perf_counter() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used, said


def cold_build(folder: Path, jobs: int) -> tuple[float, int]:
    """Seconds, and the most that kbuild, its Slang compilers and ninja had resident."""
    empty_caches(folder)
    began, process, peak = time.perf_counter(), start([*BUILD, "-j", str(jobs)], folder), 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            own = [each for each in process.children(recursive=True) if each.name().startswith(("python", "ninja"))]
            peak = max(peak, sum(each.memory_info().rss for each in (process, *own)))
        time.sleep(0.1)
    if process.returncode:
        run(BUILD, folder)
    return time.perf_counter() - began, peak


def measure(scratch: Path, files: int, job_counts: list[int]) -> None:
    one, many = write_project(scratch / "one", 1), write_project(scratch / "many", files)
    first = None
    for jobs in job_counts:
        seconds, peak = cold_build(many, jobs)
        first = first or seconds
        print(f"cold, -j {jobs}: {seconds:.1f} s ({first / seconds:.2f}x); {peak / 1e6:.0f} MB outside nvcc and c++")
    run(BUILD, one)
    runs = [[timed(BUILD, folder)[:2] for folder in (one, many)] for _ in range(NO_OP_RUNS)]
    for index, clock in enumerate(("wall", "processor")):
        small, large = (statistics.median(each[project][index] for each in runs) for project in (0, 1))
        print(f"no-op, {clock} time: {large * 1e3:.0f} ms, {large / small:.2f}x one file's {small * 1e3:.0f} ms")
    write_kernel(many, 0, -1.0)
    seconds, _, said = timed([*BUILD, "--json"], many)
    print(f"one edit: {seconds:.2f} s, for", *json.loads(said)["ran"], sep="\n  ")


def kill_builds(scratch: Path, kills: int) -> None:
    """Every other time only kbuild dies, and its compilers run on."""
    folder, moments = write_project(scratch / "killed", 3), random.Random(0)
    whole = min(empty_caches(folder) or timed(BUILD, folder)[0] for _ in range(2))
    (wheel,) = folder.glob("dist/*.whl")
    expected, killed, recovered = wheel.read_bytes(), 0, 0
    while killed < kills:
        empty_caches(folder)
        process = start(BUILD, folder)
        time.sleep(moments.uniform(0, whole))
        (os.kill if killed % 2 else os.killpg)(process.pid, signal.SIGKILL)
        if process.wait() != 0:  # or else it had finished
            run(BUILD, folder)
            killed, recovered = killed + 1, recovered + (wheel.read_bytes() == expected)
    print(f"{recovered} of {killed} killed builds recovered to the bytes of a clean one")
    sys.exit(recovered != killed)


def main() -> None:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default="9.0")
    parser.add_argument("--files", type=int, default=200)
    parser.add_argument("--jobs", type=int, nargs="+", default=sorted({max(1, cores // 4), max(1, cores // 2), cores}))
    parser.add_argument("--kills", type=int, help="kill this many builds at random moments, and build again")
    options = parser.parse_args()
    os.environ["TORCH_CUDA_ARCH_LIST"] = options.arch
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed kbuild has its bytecode
    with tempfile.TemporaryDirectory() as scratch:
        if options.kills:
            kill_builds(Path(scratch), options.kills)
        else:
            print(f"{cores} cores, architecture {options.arch}, {options.files} files with an entry point each")
            measure(Path(scratch), options.files, options.jobs)


if __name__ == "__main__":
    main()
