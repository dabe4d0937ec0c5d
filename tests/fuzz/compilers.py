"""Gives generated code to the real compilers."""

import subprocess

from kbuild.runtime import INCLUDE_DIR
from kbuild.toolchain.processors import INSTRUCTION_SETS, MACHINES, own_machine

_CXX = ("g++", "-fsyntax-only", "-Wno-psabi", "-fno-exceptions")
_NVCC = ("nvcc", "-cubin", "-o", "/dev/null")


def complaints(path):
    """Empty if it compiles. The file's suffix says what it is."""
    commands = [_NVCC if path.suffix == ".cu" else _CXX]
    if path.name.endswith("cpu.cpp") and "\n#else\n" in path.read_text():
        commands.append((*_CXX, *INSTRUCTION_SETS[MACHINES[own_machine()][0]]))
    for command in commands:
        arguments = [*command, "-std=c++17", f"-I{INCLUDE_DIR}", path]
        done = subprocess.run(arguments, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            return "".join(f"{path.name}: {line}\n" for line in done.stderr.splitlines() if "error" in line)[:1000]
    return ""
