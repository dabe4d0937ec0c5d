"""The steps that lay out the portable headers and compile their runtime, and the flags that go with them."""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path

from kbuild import runtime
from kbuild.engine.digests import digest_of
from kbuild.engine.steps import Step
from kbuild.plan.context import Context
from kbuild.toolchain.cxx import LIMITED_API_FLAGS, python_headers

_FOLDER = "runtime/portable"
INCLUDE_DIR = f"{_FOLDER}/include"
RUNTIME_OBJECT = "runtime/portable.o"
EXPORTS = f"{_FOLDER}/exports.map"

MISSING_HELP = 'if this is a part of libtorch or pybind11 that the portable headers lack, give the module abi = "torch"'

# The runtime releases the GIL around these: an OpenMP region, and the waits for a thread, a condition and a future.
_WRAPPED = (
    "GOMP_parallel",
    "pthread_join",
    "_ZNSt6thread4joinEv",
    "_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE",
    "_ZNSt28__atomic_futex_unsigned_base19_M_futex_wait_untilEPjjbNSt6chrono8durationIlSt5ratioILl1ELl1EEEENS2_IlS3_"
    "ILl1ELl1000000000EEEE",
)
RUNTIME_LINK_FLAGS = tuple(f"-Wl,--wrap={name}" for name in _WRAPPED)


def target_version(release: tuple[int, int]) -> str:
    """The value of `TORCH_TARGET_VERSION` for a release of torch."""
    return f"0x{release[0] << 56 | release[1] << 48:016x}"


def portable_settings(context: Context) -> dict[str, str]:
    """What stands for the headers in that folder, whose files no step tracks."""
    digests, here = context.workspace.digests, Path(__file__).parent
    writers = [digests.file(str(here / name)) for name in ("headers.py", "operators.py", "operators.txt")]
    ours = digest_of(digests.tree(runtime.PORTABLE / "include"), writers)[:12]
    return {"kbuild's portable headers": ours, **context.torch_settings}


def headers_step(context: Context) -> Step:
    settings = {**context.cxx_settings, **portable_settings(context), "torch's folder": str(context.torch.folder)}
    return Step("lay out the portable headers", _FOLDER, (EXPORTS,), (), settings, action=partial(_write, context))


def _write(context: Context) -> list[str]:
    from kbuild.plan.portable.headers import write_headers

    folder = context.workspace.folder
    return [str(path.relative_to(folder)) for path in write_headers(folder / _FOLDER, context.torch)]


def runtime_step(context: Context) -> Step:
    """The compile of the runtime, whose object the cache shares between projects."""
    flags = ["-std=c++17", "-O1", "-fno-strict-aliasing", "-DNDEBUG", "-fPIC", "-pipe", "-fno-plt"]
    flags += ["-ffunction-sections", "-fdata-sections", "-fvisibility=hidden"]
    flags += [f"-DTORCH_TARGET_VERSION={target_version(runtime.OLDEST_TORCH)}"]
    flags += [f"-D_GLIBCXX_USE_CXX11_ABI={context.torch.cxx11_abi:d}", f'-DKB_BRIDGE_FILE="{_FOLDER}/bridge.py"']
    flags += ["-isystem", INCLUDE_DIR, "-isystem", str(python_headers()), *LIMITED_API_FLAGS]
    command = (*context.cxx.command, *flags, "-c", f"{_FOLDER}/src/portable.cpp", "-o", RUNTIME_OBJECT)
    settings = {**context.cxx_settings, **portable_settings(context), "Python": f"{sys.version} in {sys.base_prefix}"}
    # It takes no launcher, which would not notice the file that the assembler embeds.
    return Step("portable runtime: compile", RUNTIME_OBJECT, (RUNTIME_OBJECT,), (), settings, command, shared=True)
