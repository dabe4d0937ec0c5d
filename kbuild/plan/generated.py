"""The steps that translate Slang sources, and that compile the runtime and the generated code."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kbuild import runtime
from kbuild.compiler.options import Located
from kbuild.engine.digests import digest_of
from kbuild.engine.steps import Search, Step, flags_file, tracking_flags
from kbuild.plan import runtime_copy
from kbuild.plan.context import Context
from kbuild.plan.extension import Abi, Extension, plain_name
from kbuild.plan.requests import Bind, Translate
from kbuild.toolchain.archs import gencode_flags
from kbuild.toolchain.cxx import LIMITED_API_FLAGS, python_config_for, python_headers
from kbuild.toolchain.processors import INSTRUCTION_SETS, VECTOR_FLAGS, machine_flags, portable_instruction_sets

_CXX_FLAGS = (
    *("-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden", "-pipe"),
    *(f"-I{runtime_copy.INCLUDE_DIR}", "-include", runtime_copy.GLIBC_HEADER),
)
_GENERATED_FLAGS = ("-std=c++17", "-fwrapv", "-fno-strict-aliasing", "-fno-math-errno", "-fno-exceptions", "-fno-rtti")
_PYTHON_CONFIG = "runtime/python"


def runtime_steps(context: Context, abi: Abi) -> list[Step]:
    """The compiles of the runtime's sources, slowest first. The cache shares their objects between projects."""
    flags = [*runtime.SOURCE_FLAGS, *_CXX_FLAGS, "-DNDEBUG"]
    headers = [python_headers()]
    settings = {**context.cxx_settings, "Python": f"{sys.version} in {sys.base_prefix}"}
    if abi == "stable":
        flags += ["-std=c++17", "-fno-exceptions", "-fno-rtti", *LIMITED_API_FLAGS]
    else:
        flags += [f"-std=c++{context.torch.standard}", f"-D_GLIBCXX_USE_CXX11_ABI={context.torch.cxx11_abi:d}"]
        headers += context.torch.include_dirs
        settings |= context.torch_settings
    for folder in headers:
        flags += ["-isystem", str(folder), f"-ffile-prefix-map={folder}=include"]
    files = {}
    if context.config.target:
        header, text = python_config_for(context.machine)
        files[f"{_PYTHON_CONFIG}/{header}"] = text
        flags += ["-isystem", _PYTHON_CONFIG]
    steps = []
    for path in runtime.sources(abi):
        name, stem = f"{abi} runtime: compile {path.name}", f"runtime/{abi}/{path.stem}"
        step = _cxx_step(context, name, stem, runtime_copy.copy_of(path), flags)
        # The step's settings stand for the headers that it reads, unless a header of the user's can shadow them.
        fixed = tuple(map(str, headers))
        search = Search(step.command, context.cxx.command, fixed=fixed, ignored=fixed)
        step = step._replace(settings=settings, files=files.copy, shared=True)
        steps.append(step._replace(headers=search if context.cxx_tracks_headers else None))
    return steps


class SlangSteps(NamedTuple):
    """The steps for one Slang source."""

    shown: str  # its path, as messages show it
    request: Translate
    translate: Step
    compiles: list[Step]
    fatbins: dict[str, str]  # by symbol


def slang_steps(context: Context, extension: Extension, source: Path) -> SlangSteps:
    shown = os.path.relpath(source, context.workspace.root)
    translate, request = _translate_step(context, extension, source, shown)
    name = f"{extension.label}: compile {shown}"
    compiles, fatbins = [], {}
    if context.nvcc:
        compiles.append(_fatbin_step(context, f"{name} for CUDA", request.cuda))
        fatbins[f"{request.symbol}_fatbin"] = compiles[-1].outputs[0]
    if "cpu" in request.options.backends:
        compiles.append(_generated_step(context, f"{name} for the CPU", request.cpu, "-O3", *context.math_flags))
        if request.options.optimises:
            compiles += _vector_steps(context, f"{name} for the CPU", request.cpu)
    compiles.append(_generated_step(context, f"{name} for the host", request.host, "-O1"))
    if request.options.checks_bounds:
        name = f"{extension.label}: compile the line numbers of {shown}"
        compiles.append(_generated_step(context, name, request.checks, "-O1"))
    return SlangSteps(shown, request, translate, list(map(_optional, compiles)), fatbins)


def _translate_step(context: Context, extension: Extension, source: Path, shown: str) -> tuple[Step, Translate]:
    unit, options = plain_name(shown), extension.options(context.config)
    # Profilers need absolute paths, which the front end gives to files outside its root.
    root = context.workspace.folder if options.line_info else context.workspace.root
    request = Translate(str(source), str(root), options, f"kb_{unit}", f"{extension.folder}/{unit}")
    settings = {
        "the project's folder": str(context.workspace.root),
        "defines": _defines_text(extension),
        "include-dirs": ascii(options.include_dirs),
        "backends": " ".join(options.backends),
        "checked": str(options.checked).lower(),
        "line-info": str(options.line_info).lower(),
        "optimise": str(options.optimise).lower(),
        "bounds-checks": str(options.bounds_checks).lower(),
        "matrix-layout": context.config.matrix_layout,
        "dtypes": ascii(options.instances),
        "the entry points' kernels": " ".join(options.entry_kernels),
        "the entry points' plain functions": " ".join(options.plain_functions),
        "backward": " ".join(options.hand_derived),
        "second-derivative": " ".join(options.second_order),
    }
    texts = (request.cuda, request.cpu, request.host, request.checks)
    outputs = (*texts, *map(flags_file, texts), request.interface)
    step = Step(f"{extension.label}: translate {shown}", request.stem, outputs, (str(source),), settings)
    return context.worker(step, request), request


def _fatbin_step(context: Context, name: str, source: str) -> Step:
    # nvcc hashes its main file's absolute path into symbols, and pastes it into a shell command. An empty main
    # file avoids both.
    main = ("-x", "cu", "-include", source, os.devnull)
    flags = ["-fatbin", "-std=c++17", *gencode_flags(context.archs), *context.math_flags]
    flags.append(f"-I{runtime_copy.INCLUDE_DIR}")
    if context.config.fast_math:
        flags.append("--use_fast_math")
    if context.nvcc and context.nvcc.release >= (13, 0):
        # nvcc then optimises kernels side by side. The count shapes its output, so it cannot follow the machine.
        flags.append("--split-compile=4")
    flags += [*context.line_info_flags, *context.config.nvcc_flags]
    if context.nvcc_tracks_headers:
        flags += tracking_flags(source)
    command = (*context.nvcc_program, *flags, *main, "-o", f"{source}.fatbin")
    step = Step(name, source, (command[-1],), (source,), context.nvcc_settings, command, launcher=context.launcher)
    return step._replace(parts=len(context.archs), headers=context.nvcc_search(command))


def _vector_steps(context: Context, name: str, source: str) -> list[Step]:
    """A compile of a source's CPU kernels for each vector instruction set."""
    chosen = context.config.instruction_sets
    steps = []
    for each in portable_instruction_sets(context.machine) if chosen is None else chosen:
        flags = (*VECTOR_FLAGS, *INSTRUCTION_SETS[each], *context.math_flags, *_GENERATED_FLAGS, *_CXX_FLAGS)
        steps.append(_cxx_step(context, f"{name} with {each}", f"{source}.{each}", source, flags))
    return steps


def binding_steps(
    context: Context, extension: Extension, interfaces: tuple[str, ...], descriptions: tuple[str, ...] | None
) -> list[Step]:
    """The steps that write a module's binding and compile it."""
    bind = _bind_step(context, extension, interfaces, descriptions)
    return [bind, _generated_step(context, f"{extension.label}: compile the binding", bind.outputs[0], "-O1")]


def _bind_step(
    context: Context, extension: Extension, interfaces: tuple[str, ...], descriptions: tuple[str, ...] | None
) -> Step:
    stem = f"{extension.folder}/binding"
    outputs = (f"{stem}.cpp", extension.operators, extension.stub)
    module = (extension.name, interfaces, extension.entry_points, extension.defines, extension.varied)
    request = Bind(*module, outputs, descriptions, context.config.backends, extension.has_own_module)
    settings = {
        "the module's name": extension.name,
        "the list of sources": digest_of(interfaces, descriptions, extension.has_own_module),
        "backends": "" if descriptions is None else " ".join(context.config.backends),
        "defines": _defines_text(extension),
        "entry-points": ascii(_without_spans(extension.entry_points)),
        "variants": " ".join(extension.varied),
    }
    inputs = (*interfaces, *(descriptions or ()))
    return context.worker(Step(f"{extension.label}: bind", stem, outputs, inputs, settings), request)


def _generated_step(context: Context, name: str, source: str, *flags: str) -> Step:
    return _cxx_step(context, name, source, source, (*flags, *_GENERATED_FLAGS, *_CXX_FLAGS))


def _cxx_step(context: Context, name: str, stem: str, source: str, flags: Sequence[str]) -> Step:
    tracking = tracking_flags(stem) if context.cxx_tracks_headers else ()
    compiler = (*context.cxx.command, *machine_flags(context.machine))
    command = (*compiler, *flags, *tracking, "-c", source, "-o", f"{stem}.o")
    inputs = (source, runtime_copy.GLIBC_HEADER)
    step = Step(name, stem, (f"{stem}.o",), inputs, context.cxx_settings, command, launcher=context.launcher)
    return step._replace(headers=Search(command, context.cxx.command))


def _optional(step: Step) -> Step:
    """The compile, marked to do nothing if the front end leaves its generated source empty."""
    source = step.inputs[0]
    return step._replace(source=source, inputs=(*step.inputs, flags_file(source)))


def _defines_text(extension: Extension) -> str:
    return " ".join(f"{name}={value!r}" for name, value in extension.defines)


def _without_spans(value: object) -> object:
    if isinstance(value, Located):
        return value.text
    return [_without_spans(member) for member in value] if isinstance(value, tuple) else value
