"""Asks a C++ compiler, in a worker, which of the manifest's functions a source has and what they take."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from pathlib import Path

from kbuild.compiler.native import debug_info, wrappers
from kbuild.compiler.native.needs import Ptx
from kbuild.compiler.native.reading import DebugInfo
from kbuild.compiler.native.signatures import Description, Signature
from kbuild.compiler.native.variables import reject_shared_variables
from kbuild.diagnostics import Source
from kbuild.engine.atomic_files import write_if_changed
from kbuild.engine.probes import ask
from kbuild.engine.steps import depfile
from kbuild.plan.requests import Describe
from kbuild.toolchain.cxx import readelf


def describe(request: Describe) -> None:
    in_slang = pickle.loads(Path(request.slang_kernels).read_bytes()) if request.slang_kernels else ()
    names = list(dict.fromkeys(name for kernel, name in request.wanted if kernel not in in_slang))
    missing = {name: "it is not a C++ name" for name in names if not wrappers.is_cpp_name(name)}
    Path(depfile(request.signatures)).unlink(missing_ok=True)
    found: dict[str, Signature] = {}
    while True:
        wanted = {index: name for index, name in enumerate(names) if name not in missing}
        if not wanted:
            break
        rejected = _compile(request, wanted)
        if rejected:
            missing |= {wanted[index]: reason for index, reason in rejected.items()}
            continue
        found = _read(request, wanted)
        absent = "it is no `__global__` function defined here" if request.is_cuda else "it is no function defined here"
        missing |= {name: absent for name in wanted.values() if name not in found}
        break
    present = {index: name for index, name in enumerate(names) if name in found}
    text = _wrapper(request, present) if present or request.is_needed_anyway else b""
    write_if_changed(Path(request.wrapper), text)
    description = Description(request.shown, request.symbol, request.is_cuda, found, missing)
    write_if_changed(Path(request.signatures), pickle.dumps(description))


def _wrapper(request: Describe, wanted: dict[int, str]) -> bytes:
    opening = wrappers.opening(request.source, request.symbol, request.defines)
    return os.fsencode(opening + wrappers.naming(request.symbol, request.is_cuda, wanted))


def _compile(request: Describe, wanted: dict[int, str]) -> dict[int, str]:
    """Compiles the wrapper to assembly. Returns the names that the compiler rejected, if that is why it failed."""
    probe, headers = f"{request.stem}.probe", depfile(request.signatures)
    Path(probe).write_bytes(_wrapper(request, wanted))
    if request.is_cuda:
        # The last architecture's PTX; and headers from the one pass of the preprocessor, where -MD would add another.
        command = [word for word in request.command if "code=sm_" in word or not word.startswith("-gencode")]
        command += ["-Xcudafe=--no_remove_unneeded_entities"]  # or a struct that is only pointed to has no members
        command += ["-G", "-ptx", f"-Xcompiler=-MD,-MF,{headers}", "-x", "cu", "-include", probe, os.devnull]
    else:
        command = [*request.command, "-O0", "-gdwarf-4", "-fno-lto", "-S", "-MD", "-MF", headers, "-x", "c++", probe]
    command += ["-w", f"-D{wrappers.DESCRIBING}", "-o", f"{request.stem}.assembly"]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"LC_ALL": "C"}, check=False)
    if done.returncode == 0:
        return {}
    rejected = wrappers.rejected_names((done.stdout + done.stderr).decode(errors="replace"))
    if rejected:
        return rejected
    sys.stdout.buffer.write(done.stdout + done.stderr)  # the step fails as the compiler did
    sys.exit(done.returncode if done.returncode > 0 else 128 - done.returncode)


def _read(request: Describe, wanted: dict[int, str]) -> dict[str, Signature]:
    path, binary = Path(f"{request.stem}.assembly"), Path(f"{request.stem}.debug")
    assembly = path.read_text(encoding="utf-8", errors="replace")
    if request.is_cuda:
        path.write_text(debug_info.ptx_debug_sections(assembly))
    ask(*request.cxx.command, "-c", "-x", "assembler", str(path), "-o", str(binary))
    entries = debug_info.read_entries(readelf(request.cxx, "--debug-dump=info", str(binary)))
    path.unlink()
    binary.unlink()
    files = {number: _shown(name, request.root) for number, name in debug_info.file_names(assembly).items()}
    info, ptx, found = DebugInfo(entries, files), Ptx(assembly if request.is_cuda else ""), {}
    for index, symbol in debug_info.described_symbols(assembly).items():
        size = ptx.constant_bytes(symbol)
        if size:
            found[wanted[index]] = info.constant(index, symbol, size)
            continue
        signature = info.signature(index, symbol)
        if signature and not request.is_cuda:
            found[wanted[index]] = signature._replace(symbol=wrappers.cpu_symbol(request.symbol, index))
        elif signature and debug_info.is_kernel(assembly, symbol):
            found[wanted[index]] = signature._replace(needs=ptx.needs_of(symbol))
    if request.is_cuda and not request.is_needed_anyway:  # its host code is built too
        source = Source(request.shown, Path(request.source).read_text(encoding="utf-8-sig", errors="replace"))
        kernels = {name: signature.symbol for name, signature in found.items() if not signature.constant_bytes}
        reject_shared_variables(source, ptx, kernels)
    return found


def _shown(name: str, root: str) -> str:
    path = os.fsdecode(name.encode().decode("unicode_escape").encode("latin-1"))  # assembly text has octal escapes
    return os.path.relpath(os.path.realpath(path), root)
