"""Times cold builds of a slangtorch project's modules, one after another as its program would, beside slangtorch.

Each tool gets a fresh copy of FOLDER, empty caches and a process of its own, whose imports are not timed. kbuild builds
what `loadModule` would on a machine with one GPU, unless --backends adds the CPU's code. Needs no GPU.
"""

import argparse
import multiprocessing
import os
import shutil
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import peers


def seconds(tool: str, options: argparse.Namespace) -> list[float]:
    import torch  # noqa: F401

    import kbuild

    warnings.simplefilter("ignore")
    defines = dict(each.split("=", 1) for each in options.defines)
    if tool == "kbuild":
        target = {"backends": options.backends, "cuda_archs": [options.arch]}
        load = partial(kbuild.load, **target, fast_math=True, line_info=True)
    else:
        load = peers.import_peer(tool).loadModule
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"KBUILD_CACHE_DIR": f"{scratch}/cache", "TORCH_CUDA_ARCH_LIST": options.arch}
        copy = shutil.copytree(options.folder, Path(scratch, "project"), ignore=shutil.ignore_patterns(".*"))
        times = []
        for module in options.modules:
            began = time.perf_counter()
            load(str(copy / module), defines=defines)
            times.append(time.perf_counter() - began)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("modules", nargs="+", help="Slang files, relative to the folder")
    parser.add_argument("-D", dest="defines", action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--arch", default="9.0")
    parser.add_argument("--backends", nargs="+", default=["cuda"])
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    tools = ["kbuild", *["slangtorch"] * (not options.no_peers)]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        columns = [pool.apply(seconds, (tool, options)) for tool in tools]
    print(" " * 60 + "".join(f"{tool:>12}" for tool in tools))
    for label, *row in [*zip(options.modules, *columns, strict=True), ("all", *map(sum, columns))]:
        print(f"{label[-59:]:60}" + "".join(f"{each:10.1f} s" for each in row) + f"{row[-1] / row[0]:7.1f}x")


if __name__ == "__main__":
    main()
