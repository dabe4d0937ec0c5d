"""The step that links a module's objects and fatbins into its library."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from kbuild.engine.digests import digest_of
from kbuild.engine.steps import Step
from kbuild.plan.context import Context
from kbuild.plan.extension import Extension
from kbuild.toolchain.cuda_versions import oldest_driver
from kbuild.toolchain.torch_install import LIBRARIES

if TYPE_CHECKING:
    from kbuild.plan.native import NativeSteps


def link_step(
    context: Context, extension: Extension, objects: list[str], fatbins: Mapping[str, str], native: NativeSteps | None
) -> Step:
    stem = f"{extension.folder}/link"
    embedded = [f"{stem}.s"] if fatbins else []
    settings = {**context.cxx_settings, "the list of sources": digest_of(objects, list(fatbins))}
    if context.nvcc:
        settings["nvcc"] = context.nvcc.version
    libraries = native.flags.link() if native else []
    if extension.abi == "stable":
        libraries += ["-nodefaultlibs", "-lm", "-ldl", "-lc", "-lgcc"]
    else:
        libraries += [f"-L{context.torch.folder}/lib", *(f"-l{n}" for n in LIBRARIES)]
        settings |= context.torch_settings
    is_for_debugging = any(flag.startswith("-g") for flag in extension.native.cxx_flags + extension.native.nvcc_flags)
    strip = [] if is_for_debugging else ["-s"]
    flags = ("-shared", *strip, "-Wl,--as-needed,--gc-sections,-z,noexecstack")
    # A shell command holds 128 kB, which a few hundred sources would fill.
    command = (*context.cxx.command, *flags, f"@{stem}.objects", *embedded, *libraries, "-o", extension.library)
    inputs = (*objects, *dict.fromkeys(fatbins.values()), *(native.flags.own_libraries if native else ()))
    files = partial(_link_files, stem, objects, fatbins, context.nvcc.version if context.nvcc else "")
    step = Step(f"{extension.label}: link", stem, (extension.library,), inputs, settings, command, files=files)
    return step._replace(libraries=native.flags.library_search() if native else None)


def _link_files(stem: str, objects: Sequence[str], fatbins: Mapping[str, str], cuda: str) -> dict[str, bytes]:
    """The list of objects, and the assembly file that embeds the fatbins.

    The 16 bytes before each fatbin say which CUDA made it and which driver that needs, for the glue's errors.
    """
    lines = [".section .rodata"]
    symbols: dict[str, list[str]] = {}  # relocatable device code becomes one file for several sources
    for symbol, path in fatbins.items():
        symbols.setdefault(path, []).extend([f".globl {symbol}", f".hidden {symbol}", f"{symbol}:"])
    for path, labels in symbols.items():
        major, minor = cuda.split(".")[:2]
        lines += [".balign 16", f".long {major}, {minor}, {oldest_driver(cuda) or 0}, 0", *labels, f'.incbin "{path}"']
    lines += ['.section .note.GNU-stack,"",%progbits', ""]
    return {f"{stem}.s": "\n".join(lines).encode(), f"{stem}.objects": "\n".join(objects).encode()}
