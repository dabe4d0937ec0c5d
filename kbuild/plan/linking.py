"""The steps that link a module's objects and fatbins into its library, and those that make what a link needs."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from kbuild import runtime
from kbuild.engine.digests import digest_of
from kbuild.engine.steps import Step
from kbuild.plan import runtime_copy
from kbuild.plan.context import Context
from kbuild.plan.extension import Extension
from kbuild.plan.requests import WriteBaseline, WriteDriverStub
from kbuild.toolchain.cuda import Nvcc
from kbuild.toolchain.cuda_versions import oldest_driver
from kbuild.toolchain.cxx import LIMITED_API_FLAGS, python_headers
from kbuild.toolchain.torch_install import LIBRARIES

if TYPE_CHECKING:
    from kbuild.plan.link_flags import LinkFlags

_BASELINE, _DRIVER = "runtime/baseline", "runtime/driver"
_SHARED_LIBRARY = ("-shared", "-Wl,--as-needed,--gc-sections,-z,noexecstack")


def link_steps(
    context: Context, extension: Extension, objects: list[str], fatbins: Mapping[str, str], native: LinkFlags | None
) -> list[Step]:
    """The link, after the steps that write its stub libraries. Other modules may have the same such steps."""
    stem = f"{extension.folder}/link"
    embedded = [f"{stem}.s"] if fatbins else []
    settings = {**context.cxx_settings, "the list of sources": digest_of(objects, list(fatbins))}
    if context.nvcc:
        settings["nvcc"] = context.nvcc.version
    libraries, stubs = native.after_objects() if native else [], []
    if native and native.needs_driver:
        libraries.append(f"-L{_DRIVER}")
        stubs.append(_driver_step(context))
    if extension.abi == "torch":
        libraries += [f"-L{context.torch.folder}/lib", *(f"-l{n}" for n in LIBRARIES)]
    elif extension.has_host_code:
        from kbuild.toolchain.glibc import baseline_link_flags

        libraries += baseline_link_flags(_BASELINE, shares_cxx_library=extension.is_portable)
        stubs.append(_baseline_step(context))
    else:
        libraries += ["-nodefaultlibs", "-lm", "-ldl", "-lc", "-lgcc"]
    if extension.needs_torch:
        settings |= context.torch_settings
    flags = (*_SHARED_LIBRARY, *([] if extension.native.is_for_debugging else ["-s"]))
    # A shell command holds 128 kB, which a few hundred sources would fill.
    command = (*context.cxx.command, *flags, f"@{stem}.objects", *embedded, *libraries, "-o", extension.library)
    inputs = (*objects, *dict.fromkeys(fatbins.values()), *(native.own_libraries if native else ()))
    inputs += tuple(output for step in stubs for output in step.outputs)
    files = partial(_link_files, stem, objects, fatbins, context.nvcc)
    step = Step(f"{extension.label}: link", stem, (extension.library,), inputs, settings, command, files=files)
    return [*stubs, step._replace(libraries=native.library_search() if native else None)]


def loader_steps(context: Context, extension: Extension, script: str) -> list[Step]:
    """The build of the library that Python imports for a hand-written module, after that of the stubs that it needs."""
    from kbuild.toolchain.glibc import baseline_link_flags

    header = f"{extension.folder}/loader.h"
    text = f'#define KB_INIT PyInit_{extension.name.rpartition(".")[2]}\n#define KB_SCRIPT "'
    text += "".join(f"\\{byte:03o}" for byte in os.fsencode(script)) + '"\n'
    flags = [*_SHARED_LIBRARY, "-s", "-O1", "-fPIC", "-isystem", str(python_headers()), "-include", header]
    stubs = [_baseline_step(context)] if extension.abi == "stable" else []
    libraries = baseline_link_flags(_BASELINE) if stubs else ["-ldl"]
    source = ("-x", "c", runtime_copy.copy_of(runtime.LOADER), "-x", "none")
    command = (*context.cxx.command, *flags, *LIMITED_API_FLAGS, *source, *libraries, "-o", extension.loader)
    inputs = tuple(output for step in stubs for output in step.outputs)
    settings = {**context.cxx_settings, "what it checks": digest_of(text)}
    name, files = f"{extension.label}: build the loader", {header: text.encode()}
    return [*stubs, Step(name, extension.loader, (extension.loader,), inputs, settings, command, files=files.copy)]


def _baseline_step(context: Context) -> Step:
    from kbuild.toolchain.glibc import baseline_files

    outputs = tuple(baseline_files(_BASELINE))
    step = Step("write stubs of an old system's libraries", _BASELINE, outputs, (), context.cxx_settings)
    return context.worker(step, WriteBaseline(context.cxx, _BASELINE))


def _driver_step(context: Context) -> Step:
    assert context.nvcc
    request = WriteDriverStub(context.cxx, f"{_DRIVER}/libcuda.so", context.nvcc.toolkit)
    return context.worker(Step("write a stub of libcuda", _DRIVER, (request.path,), (), context.nvcc_settings), request)


def _link_files(stem: str, objects: Sequence[str], fatbins: Mapping[str, str], nvcc: Nvcc | None) -> dict[str, bytes]:
    """The list of objects, and the assembly file that embeds the fatbins.

    The 16 bytes before each fatbin say which CUDA made it and which driver that needs, for the glue's errors.
    """
    lines = [".section .rodata"]
    symbols: dict[str, list[str]] = {}  # relocatable device code becomes one file for several sources
    for symbol, path in fatbins.items():
        symbols.setdefault(path, []).extend([f".globl {symbol}", f".hidden {symbol}", f"{symbol}:"])
    for path, labels in symbols.items():
        assert nvcc
        toolkit = ".long {}, {}, {}, 0".format(*nvcc.release, oldest_driver(nvcc.version) or 0)
        lines += [".balign 16", toolkit, *labels, f'.incbin "{path}"']
    lines += ['.section .note.GNU-stack,"",%progbits', ""]
    return {f"{stem}.s": "\n".join(lines).encode(), f"{stem}.objects": "\n".join(objects).encode()}
