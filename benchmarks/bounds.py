"""Times kernels, calls and cold builds with bounds checks and without, taking turns."""

import argparse
import importlib
import os
import shutil
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import builds
import calls
import peers
import torch
from workloads import measure

import kbuild

ROUNDS = 7
MANIFEST = """package = {{ name = "timed", version = "1" }}
build = {{ bounds-checks = {} }}
modules.ops.sources = "*.slang"
"""


def report(label: str, checked: float, unchecked: float) -> float:
    print(f"{label:24}{checked:12.2f}{unchecked:12.2f}{checked / unchecked:8.3f}", flush=True)
    return checked / unchecked


def both_builds(source: Path, device: str) -> list[object]:
    return [kbuild.load(source, fast_math=True, backends=[device], bounds_checks=checks) for checks in (True, False)]


def time_kernels(folder: Path, device: str) -> None:
    sys.path.insert(0, str(folder))
    cases, ratios = importlib.import_module("cases").CASES, []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        modules = list(pool.map(lambda name: both_builds(folder / f"{name}.slang", device), cases))
    for (name, factory), pair in zip(cases.items(), modules, strict=True):
        case = measure.make(factory, 1 << (24 if device == "cuda" else 20), device, strided=False)
        steps = [measure.kernel_steps(getattr(module, name), case) for module in pair]
        for suffix in steps[0]:
            rounds = [[measure.median_us(each[suffix], device, 1) for each in steps] for _ in range(ROUNDS)]
            ratios.append(report(f"{name}{suffix}, us", *map(min, zip(*rounds, strict=True))))
    print(f"{'geometric mean':48}{statistics.geometric_mean(ratios):8.3f}")


def time_call(scratch: Path, device: str) -> None:
    source = peers.write_project(scratch)
    a, b, result = torch.randn(3, calls.SIZE, device=device).unbind()

    def call(kernel):
        kernel(a=a, b=b, result=result).launchRaw(**calls.SHAPE)

    pair = both_builds(source, device)
    times = calls.microseconds({str(at): partial(call, module.add) for at, module in enumerate(pair)}, device)
    report("a raw call, us", *times.values())


def cold_build(source: Path, device: str, checks: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(source, folder)
        Path(folder, "kbuild.toml").write_text(MANIFEST.format(checks))
        return builds.seconds([*builds.BUILD[:-1], device, "--arch", "9.0"], Path(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--folder", type=Path, default=Path(__file__).with_name("workloads"), help="holds cases.py")
    parser.add_argument("--cold", nargs="*", default=["gelu", "splat"], help="the workloads whose builds are timed")
    options = parser.parse_args()
    folder = options.folder.resolve()
    torch.set_num_threads(1)
    print(f"{'':24}{'checks':>12}{'none':>12}")
    time_kernels(folder, options.device)
    with tempfile.TemporaryDirectory() as scratch:
        time_call(Path(scratch), options.device)
    for name in options.cold:
        build = partial(cold_build, folder / f"{name}.slang", options.device)
        rounds = [(build("true"), build("false")) for _ in range(3)]
        report(f"{name}, a cold build, s", *map(min, zip(*rounds, strict=True)))


if __name__ == "__main__":
    main()
