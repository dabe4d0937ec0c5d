"""Times one call on tiny tensors, in microseconds of host time, beside whichever peers are installed."""

import argparse
import importlib
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import peers
import torch

from kbuild.engine.steps import Observer
from kbuild.package.building import Overrides, built_project

SIZE, BATCHES, CALLS = 64, 15, 500
SHAPE = {"blockSize": (SIZE, 1, 1), "gridSize": (1, 1, 1)}
RAW = "kbuild, raw launch"


def build_ops(folder: Path, devices: list[str]) -> ModuleType:
    peers.write_project(folder)
    with built_project(folder, Overrides(devices), Observer()) as built:
        shutil.unpack_archive(built.wheel, folder / "site", "zip")
    sys.path.insert(0, str(folder / "site"))
    return importlib.import_module("small.ops")


def candidates(ops: ModuleType, device: str, scratch: Path, tools: list[str]) -> dict[str, Callable[[], object]]:
    a, b, result = torch.randn(3, SIZE, device=device).unbind()
    raw = ops.kernels.add
    calls = {
        RAW: lambda: raw(a=a, b=b, result=result).launchRaw(**SHAPE),
        "torch.add, given its output": lambda: torch.add(a, b, out=result),
    }
    if "slangtorch" in tools and device == "cuda":
        slang = peers.build(peers.import_peer("slangtorch"), scratch / "slangtorch").add
        calls["slangtorch, raw launch"] = lambda: slang(a=a, b=b, result=result).launchRaw(**SHAPE)
    if "apache-tvm-ffi" in tools:
        tvm = peers.build(peers.import_peer("apache-tvm-ffi"), scratch / f"tvm-{device}", device=device)
        tvm_add = tvm.add
        calls["apache-tvm-ffi, no checks"] = lambda: tvm_add(a, b, result)
    for call in calls.values():
        result.zero_()
        call()
        torch.testing.assert_close(result, a + b)
    torch.testing.assert_close(ops.add(a, b), a + b)
    return calls | {"kbuild, entry point": lambda: ops.add(a, b), "torch.add, allocating": lambda: torch.add(a, b)}


def microseconds(calls: dict[str, Callable[[], object]], device: str, batch: int = CALLS) -> dict[str, float]:
    """Batches take turns, so that a slow moment falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(BATCHES):
        for name, call in calls.items():
            if device == "cuda":
                torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(batch):
                call()
            times[name].append((time.perf_counter() - began) / batch * 1e6)
    return {name: statistics.median(values) for name, values in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-peers", action="store_true")
    tools = [] if parser.parse_args().no_peers else peers.installed()
    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    if "cuda" in devices:
        arch = ".".join(map(str, torch.cuda.get_device_capability()))
        os.environ["TORCH_CUDA_ARCH_LIST"] = os.environ["TVM_FFI_CUDA_ARCH_LIST"] = arch
    with tempfile.TemporaryDirectory() as scratch:
        ops = build_ops(Path(scratch, "kbuild"), devices)
        for device in devices:
            times = microseconds(candidates(ops, device, Path(scratch), tools), device)
            print(f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, torch {torch.__version__}")
            for name, cost in times.items():
                print(f"  {name:30}{cost:7.2f} us{cost / times[RAW]:7.1f}x", flush=True)


if __name__ == "__main__":
    main()
