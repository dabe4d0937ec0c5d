"""Stands in for nvcc: g++ compiles the CUDA text for the emulator, and the "fatbin" holds a shared library.

Its first argument is the emulator's library, and the rest are nvcc's.
"""

import argparse
import re
import struct
import subprocess
import sys
from pathlib import Path

ARCHITECTURES = ("75", "80", "90")
# The thread sanitiser's calls go to the emulator, which so sees every access. Frame pointers tell it who called.
WATCHED = ["-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0", "--param=tsan-distinguish-volatile=1"]
FLAGS = ["-std=c++17", "-Og", "-fPIC", "-w", "-fno-omit-frame-pointer", "-fno-strict-aliasing", "-ffp-contract=off"]
FLAGS += ["-fno-exceptions", "-fno-threadsafe-statics", "-fno-gnu-unique", "-fno-asynchronous-unwind-tables"]
FLAGS += ["-fno-semantic-interposition", "-fvisibility-inlines-hidden", "-fno-plt", "-pipe"]

PTX = re.compile(r'\basm(?: volatile)?\("([\w.]+)([^"]*)"(.*)\);')
SHARED = re.compile(r"(extern )?__shared__ (?:__attribute__\(\(aligned\((\d+)\)\)\) )?(.+) (\w+)(\[[^]]*\])?;")
KERNEL = re.compile(r"__global__ void (?:__launch_bounds__\((\d+)[^)]*\) )?(\w+)")


def call_for_ptx(statement):
    instruction, registers, constraints = statement.groups()
    name = "_".join([*instruction.split("."), *re.findall(r"%%(\w+)", registers)])
    operands = re.split(r'[\s,:]*"[=+]?\w+"', constraints)
    return f"::emulator::ptx::{name}({', '.join(each for each in operands if each.strip())});"


def reference_for_shared(declaration):
    is_dynamic, alignment, element, name, length = declaration.groups()
    if is_dynamic:
        return f"static auto {name} = reinterpret_cast<{element}*>(::emulator::dynamic_shared);"
    type = f"__typeof__({element}{length or ''})"
    place = f"::emulator::allocate_shared(sizeof({type}), {alignment or f'alignof({type})'})"
    return f"static auto& {name} = *static_cast<{type}*>({place});"


def as_cxx(text):
    """Preprocessed CUDA, without what no macro can stand for, and with a table of its kernels."""
    rows = [f'emulator::describe("{name}", {bound or 1024}, {name}),\n' for bound, name in KERNEL.findall(text)]
    text = KERNEL.sub(r"void \2", SHARED.sub(reference_for_shared, PTX.sub(call_for_ptx, text)))
    return f'{text}\nextern "C" const emulator::Kernel emulated_kernels[] = {{\n{"".join(rows)}{{}}}};\n'


def run(*command, text=None):
    done = subprocess.run(command, input=text, stdout=subprocess.PIPE, encoding="utf-8", check=False)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout


def main(emulator, *arguments):
    if arguments == ("--version",):
        return print("Cuda compilation tools, release 13.0, V13.0.0")
    if arguments == ("--help",):
        return print(*(f"'sm_{each}'" for each in ARCHITECTURES))
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ("-gencode", "-include", "-o"):
        parser.add_argument(flag, required=True)
    options, others = parser.parse_known_args(arguments)
    architecture = re.search(r"compute_(\d+)", options.gencode)[1]
    macros = [f"-D__CUDA_ARCH__={architecture}0", *(each for each in others if re.match("-[DI]", each))]
    prelude = Path(__file__).with_name("cuda.h")
    text = run("g++", *FLAGS, *macros, "-E", "-P", "-include", prelude, "-x", "c++", options.include)
    code, fatbin = f"{options.o}.o", Path(options.o)
    run("g++", *FLAGS, *WATCHED, "-c", "-x", "c++", "-", "-o", code, text=as_cxx(text))
    run("g++", "-shared", "-s", "-Wl,--no-undefined", code, emulator, "-o", fatbin)
    library = fatbin.read_bytes()
    return fatbin.write_bytes(struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(library)) + library)


if __name__ == "__main__":
    main(*sys.argv[1:])
