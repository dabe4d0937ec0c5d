"""Times each way into kbuild on a new project, in the order that a user meets them. Needs no GPU.

Commands are timed as whole processes. Statements are timed in a new process, after `import torch`.
"""

import argparse
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import peers
from builds import run, seconds

KBUILD = [sys.executable, "-m", "kbuild"]
PIP = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--target", "site"]
SOURCE = "kernels/gelu.slang"
KERNEL = "thread_level/add.slang"  # slangtorch has no plain functions
COMMANDS = {
    "kbuild init": [*KBUILD, "init", ".", "--name", "demo"],
    "kbuild check": [*KBUILD, "check"],
    "kbuild emit --target cuda": [*KBUILD, "emit", SOURCE, "--target", "cuda"],
    "kbuild doctor": [*KBUILD, "doctor"],
    "kbuild build, cold": [*KBUILD, "build"],
    "kbuild build, again": [*KBUILD, "build"],
    "kbuild test": [*KBUILD, "test"],
    "pip install .": [*PIP, "."],
    "kbuild clean": [*KBUILD, "clean"],
}
STATEMENTS = {
    "from demo import ops": "import sys; sys.path.insert(0, 'site'); from demo import ops",
    "kbuild.load, first": f"import kbuild; kbuild.load('{SOURCE}', entry_points=dict(gelu=dict()))",
    "kbuild.load, again": f"import kbuild; kbuild.load('{SOURCE}', entry_points=dict(gelu=dict()))",
    "loadModule, first": f"import kbuild.slangtorch as s; s.loadModule('{KERNEL}')",
    "loadModule, again": f"import kbuild.slangtorch as s; s.loadModule('{KERNEL}')",
}
TIMED = "import time, torch; began = time.perf_counter(); {}; print(time.perf_counter() - began)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    times = defaultdict(list)
    for _ in range(parser.parse_args().runs):
        with tempfile.TemporaryDirectory() as scratch:
            for name, command in COMMANDS.items():
                times[name].append(seconds(command, Path(scratch)))
            peers.write_project(Path(scratch, KERNEL).parent)
            for name, statement in STATEMENTS.items():
                times[name].append(float(run([sys.executable, "-c", TIMED.format(statement)], Path(scratch))))
    for name, values in times.items():
        print(f"{name:30}{statistics.median(values):8.3f} s")


if __name__ == "__main__":
    main()
