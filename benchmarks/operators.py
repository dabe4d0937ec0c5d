"""Times operators on tiny tensors: a call, forward plus backward beside slangtorch, and importing fifty of them."""

import argparse
import compileall
import importlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import peers
import torch
from calls import CALLS, SHAPE, SIZE, microseconds

from kbuild.engine.steps import Observer
from kbuild.package.building import Overrides, built_project

OPERATORS, IMPORTS, CHAIN = 50, 7, 16
GELU = Path(__file__).with_name("workloads") / "gelu.slang"
MANIFEST = '[package]\nname = "fifty"\nversion = "1"\n[modules.ops]\nsources = "gelu.slang"\n'
ENTRY_POINT = """\
[modules.ops.entry-points.gelu{suffix}]
kernel = "gelu"
outputs = {{ result = "x.shape" }}
threads = "x.shape[0]"
require = ["x.ndim == 1"]
"""
TIMED_IMPORT = "import time, torch; t = time.perf_counter(); from fifty import ops; print(time.perf_counter() - t)"

Calls = dict[str, Callable[[], object]]


def install(folder: Path, devices: list[str]) -> Path:
    """As pip would, with bytecode."""
    shutil.copy(GELU, folder)
    tables = [ENTRY_POINT.format(suffix=index or "") for index in range(OPERATORS)]
    (folder / "kbuild.toml").write_text(MANIFEST + "".join(tables))
    with built_project(folder, Overrides(devices), Observer()) as built:
        shutil.unpack_archive(built.wheel, folder / "site", "zip")
    compileall.compile_dir(folder / "site", quiet=1)
    return folder / "site"


def hand_written(kernel: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """The least that is right: `.bwd` adds to one gradient and clears the other."""

    class Gelu(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
            result = torch.empty_like(x)
            kernel(x=x, result=result).launchRaw(**SHAPE)
            ctx.save_for_backward(x, result)
            return result

        @staticmethod
        def backward(ctx: Any, incoming: torch.Tensor) -> torch.Tensor:
            x, result = ctx.saved_tensors
            gradient = torch.zeros_like(x)
            kernel.bwd(x=(x, gradient), result=(result, incoming.clone())).launchRaw(**SHAPE)
            return gradient

    return Gelu.apply


def both_ways(function: Callable[..., torch.Tensor], x: torch.Tensor, incoming: torch.Tensor, count: int) -> Any:
    y = x
    for _ in range(count):
        y = function(y)
    return torch.autograd.grad(y, x, incoming)


def report(title: str, calls: Calls, device: str, count: int = 1) -> None:
    times = microseconds(calls, device, CALLS // count)
    print(f"  {title}")
    for name, cost in times.items():
        print(f"    {name:46}{cost / count:8.2f} us{cost / next(iter(times.values())):7.2f}x", flush=True)


def measure(ops: ModuleType, device: str, slang: Any) -> None:
    x, incoming = torch.randn(2, SIZE, device=device).unbind()
    calls: Calls = {
        "torch.add": lambda: torch.add(x, x),
        "ops.gelu": lambda: ops.gelu(x),
        "torch.ops.fifty.gelu": lambda: torch.ops.fifty.gelu(x),
    }
    report("One call with no gradient", calls, device)
    functions = {
        "ops.gelu": ops.gelu,
        "torch's own gelu": partial(torch.nn.functional.gelu, approximate="tanh"),
        "kbuild's raw kernel in an autograd.Function": hand_written(ops.kernels.gelu),
    }
    if slang and device == "cuda":
        functions["slangtorch in an autograd.Function"] = hand_written(slang.gelu)
    leaf = x.clone().requires_grad_()
    # Each backward pass also pays to start autograd's engine, which a chain shares out as a model does.
    for count, title in ((1, "Forward plus backward, alone"), (CHAIN, f"The same, for each of a chain of {CHAIN}")):
        calls = {name: partial(both_ways, function, leaf, incoming, count) for name, function in functions.items()}
        for call in calls.values():
            torch.testing.assert_close(call(), calls["ops.gelu"](), rtol=1e-3, atol=1e-3)
        report(title, calls, device, count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-peers", action="store_true")
    tools = [] if parser.parse_args().no_peers else peers.installed()
    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    with tempfile.TemporaryDirectory() as scratch:
        slang = None
        if "cuda" in devices:
            os.environ["TORCH_CUDA_ARCH_LIST"] = ".".join(map(str, torch.cuda.get_device_capability()))
            if "slangtorch" in tools:
                (folder := Path(scratch, "slangtorch")).mkdir()
                slang = peers.import_peer("slangtorch").loadModule(shutil.copy(GELU, folder))
        site = install(Path(scratch), devices)
        sys.path.insert(0, str(site))
        for device in devices:
            print(f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, torch {torch.__version__}")
            measure(importlib.import_module("fifty.ops"), device, slang)
        command = [sys.executable, "-c", TIMED_IMPORT]
        seconds = statistics.median(float(subprocess.check_output(command, cwd=site)) for _ in range(IMPORTS))
        print(f"Importing {OPERATORS} operators after torch: {seconds * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
