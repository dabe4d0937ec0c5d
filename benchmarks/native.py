"""Times hand-written CUDA for one GPU architecture, beside the usual ways to build it.

bare       a cold build of one kernel, beside load_inline and apache-tvm-ffi. kbuild's time is of the whole process, up
           to the wheel; the peers' leave out Python's start and `import torch`
call       one call of it, beside apache-tvm-ffi's. Only this needs a GPU
extension  the torch-extension template beside setup.py, cold and after an edit of its binding file; whole processes
project    the same for any project with a setup.py, under the manifest that `kbuild init --from-setup-py` writes
"""

import argparse
import importlib
import os
import resource
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import peers

KERNEL = peers.CUDA.partition("\n\n")[0].replace("FACTOR", "1")
MANIFEST = """\
[package]
name = "bare"
version = "0.1.0"

[modules.ops]
sources = ["add.cu"]

[modules.ops.entry-points.add_into]
kernel = "add_kernel"
bind = { n = "a.numel()" }
threads = "n"

[modules.ops.entry-points.add]
kernel = "add_kernel"
outputs = { result = "a.shape" }
fully-written = ["result"]
bind = { n = "a.numel()" }
threads = "n"
"""
LAUNCHER = """
void add(torch::Tensor a, torch::Tensor b, torch::Tensor result) {
    int n = a.numel();
    add_kernel<<<(n + 255) / 256, 256>>>(a.data_ptr<float>(), b.data_ptr<float>(), result.data_ptr<float>(), n);
}
"""
SETUP = """\
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

extension = CUDAExtension("ops", ["csrc/ops.cpp", "csrc/scale.cu"], extra_compile_args={"nvcc": ["-O3"]})
setup(name="demo", packages=[], ext_modules=[extension], cmdclass={"build_ext": BuildExtension})
"""
KBUILD = [sys.executable, "-m", "kbuild"]
TVM = "apache-tvm-ffi"


def write_project(folder: Path) -> None:
    folder.mkdir(parents=True)
    (folder / "kbuild.toml").write_text(MANIFEST)
    (folder / "add.cu").write_text(KERNEL)


def prepare_for_torch() -> None:
    """What `torch.utils.cpp_extension` needs in order to build, with no compiler cache."""
    from kbuild.engine.ninja import find_ninja
    from kbuild.engine.probes import probe_afresh
    from kbuild.toolchain.cuda import find_nvcc
    from kbuild.toolchain.torch_install import find_torch

    toolkit = os.environ["CUDA_HOME"] = find_nvcc(probe_afresh, "").toolkit
    os.environ["TORCH_NO_COMPILER_WRAPPER"] = "1"
    os.environ["PATH"] = f"{Path(find_ninja()).parent}{os.pathsep}{os.environ['PATH']}"
    if not Path(toolkit, "include/cusparse.h").exists():  # as in pip's toolkit
        beside_torch = find_torch(probe_afresh).folder.parent.glob("nvidia/cu[0-9]*/include")
        os.environ["CPATH"] = os.pathsep.join(map(str, beside_torch))


def timed(action: Callable[[], object]) -> tuple[float, float]:
    """Seconds on the clock, and those of CPU in child processes."""
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    action()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter() - began, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def show(title: str, times: dict[str, list[tuple[float, float]]]) -> None:
    medians = {tool: [statistics.median(column) for column in zip(*runs, strict=True)] for tool, runs in times.items()}
    print(title)
    for tool, (wall, cpu) in medians.items():
        print(f"  {tool:16}{wall:8.2f} s ({wall / medians['kbuild'][0]:4.1f}x){cpu:8.2f} s of CPU", flush=True)


def bare(scratch: Path, runs: int) -> None:
    import builds
    from torch.utils.cpp_extension import load_inline

    declaration = "void add(torch::Tensor a, torch::Tensor b, torch::Tensor result);"
    tools: dict[str, Callable[[Path], object]] = {
        "kbuild": lambda folder: builds.run([*KBUILD, "build"], folder),
        "load_inline": lambda folder: load_inline(
            folder.name, declaration, KERNEL + LAUNCHER, functions=["add"], build_directory=str(folder)
        ),
    }
    if TVM in peers.installed():
        tvm = peers.import_peer(TVM)
        tools[TVM] = lambda folder: peers.build(tvm, folder)
    times = defaultdict(list)
    for index in range(runs):
        for number, (tool, build) in enumerate(tools.items()):
            write_project(folder := scratch / f"bare_{number}_{index}")
            times[tool].append(timed(lambda: build(folder)))  # noqa: B023
    show("A bare kernel, cold", times)


def beside_setup_py(scratch: Path, runs: int, create: Callable[[Path], object], binding: str) -> None:
    """`create` makes the project in a folder, with both a manifest and a setup.py."""
    import builds

    commands = {"kbuild": [*KBUILD, "build"], "setup.py": [sys.executable, "setup.py", "bdist_wheel"]}
    cold, edited = defaultdict(list), defaultdict(list)
    for index in range(runs):
        for tool, command in commands.items():
            create(folder := scratch / f"{tool}-{index}")
            for number, times in enumerate((cold, edited)):
                with (folder / binding).open("a") as source:
                    source.write(f"\nint edit_{number};\n")
                times[tool].append(timed(lambda: builds.run(command, folder)))  # noqa: B023
            shutil.rmtree(folder)
    show("An extension, cold, with empty caches", cold)
    show("After an edit of its binding file", edited)


def create_template(folder: Path) -> None:
    from kbuild.package.scaffold import create_project

    create_project(folder, "torch-extension", "demo", None, None)
    (folder / "setup.py").write_text(SETUP)


def copy_project(original: Path, folder: Path) -> None:
    from kbuild.package.setup_py.converting import convert_setup_py

    shutil.copytree(original, folder, ignore=shutil.ignore_patterns(".*", "build", "dist", "kbuild.toml"))
    convert_setup_py(folder)


def checked_calls(scratch: Path) -> dict[str, Callable[[], Any]]:
    import torch

    from kbuild.engine.steps import Observer
    from kbuild.package.building import Overrides, built_project

    write_project(folder := scratch / "called")
    with built_project(folder, Overrides(), Observer()) as built:
        shutil.unpack_archive(built.wheel, folder / "site", "zip")
    sys.path.insert(0, str(folder / "site"))
    ops = importlib.import_module("bare.ops")
    tvm_add = peers.build(peers.import_peer(TVM), scratch / "tvm").add if TVM in peers.installed() else None
    a, b, result = torch.randn(3, 64, device="cuda").unbind()
    calls = {
        "kbuild, given its output": lambda: ops.add_into(a, b, result),
        **({f"{TVM}, no checks": lambda: tvm_add(a, b, result)} if tvm_add else {}),
        "torch.add, given its output": lambda: torch.add(a, b, out=result),
    }
    for call in calls.values():
        result.zero_()
        call()
        torch.testing.assert_close(result, a + b)
    torch.testing.assert_close(ops.add(a, b), a + b)
    return calls | {"kbuild, allocating": lambda: ops.add(a, b), "torch.add, allocating": lambda: torch.add(a, b)}


def show_calls(calls: dict[str, Callable[[], Any]]) -> None:
    from calls import microseconds

    print("One call of a bare kernel")
    for name, cost in microseconds(calls, "cuda").items():
        print(f"  {name:30}{cost:7.2f} us", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["bare", "call", "extension", "project"])
    parser.add_argument("--folder", type=Path, help="of the project")
    parser.add_argument("--binding", help="the file to edit, from that folder")
    parser.add_argument("--arch", default="9.0")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    if options.what == "project" and not (options.folder and options.binding):
        parser.error("project needs --folder and --binding")
    os.environ["TORCH_CUDA_ARCH_LIST"] = os.environ["TVM_FFI_CUDA_ARCH_LIST"] = options.arch
    prepare_for_torch()
    print(f"{len(os.sched_getaffinity(0))} cores, architecture {options.arch}, medians of {options.runs}")
    with tempfile.TemporaryDirectory() as scratch:
        if options.what == "call":
            show_calls(checked_calls(Path(scratch)))
        elif options.what == "bare":
            bare(Path(scratch), options.runs)
        elif options.what == "extension":
            beside_setup_py(Path(scratch), options.runs, create_template, "csrc/ops.cpp")
        else:
            beside_setup_py(Path(scratch), options.runs, partial(copy_project, options.folder), options.binding)


if __name__ == "__main__":
    main()
