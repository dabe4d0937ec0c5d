"""From what the user asked for to steps.

    a.slang -> translate -+-> a.cu -------> nvcc -> a.fatbin -+
                          +-> a.cpu.cpp, a.host.cpp -> c++ ---+-> link
                          +-> a.interface -> bind -> c++ -----+
    the runtime's sources -> c++ -----------------------------+

Commands run in the workspace and name its files relative to it, so no build path reaches an output.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping, Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Literal, NamedTuple

from kbuild import runtime
from kbuild.build import runtime_copy
from kbuild.build.archs import Arch, archs_for_gpus, choose_archs, gencode_flags
from kbuild.build.cuda import Nvcc, find_nvcc
from kbuild.build.digests import digest_of
from kbuild.build.plain_paths import is_plain, plain_folder
from kbuild.build.requests import Bind, Translate
from kbuild.build.steps import Step, flags_file
from kbuild.build.toolchain import find_cxx, find_launcher, python_headers
from kbuild.build.torch_install import LIBRARIES, Torch, find_torch
from kbuild.build.workspace import KBUILD_FOLDER, Workspace
from kbuild.compiler.options import BACKENDS, Backend, EntryPoint, Located, Options
from kbuild.diagnostics import Span, error

Abi = Literal["stable", "torch"]
ABIS: tuple[Abi, ...] = ("stable", "torch")
MEMORY_PER_JOB: dict[Abi, int] = {"stable": 1 << 30, "torch": 3 << 30}

_CXX_FLAGS = (
    *("-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden", "-pipe"),
    *(f"-I{runtime_copy.INCLUDE_DIR}", "-include", runtime_copy.GLIBC_HEADER),
)
_GENERATED_FLAGS = ("-std=c++17", "-fwrapv", "-fno-strict-aliasing", "-fno-math-errno", "-fno-exceptions", "-fno-rtti")
_CXX_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH")
_NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_WORKER = "import gc, sys; gc.disable(); sys.path.append(sys.argv[1]); from kbuild.build.worker import main; main()"
_NATIVE_SUFFIXES = (".cu", ".cpp", ".cc", ".cxx", ".c")


class Config(NamedTuple):
    """What holds for every extension of a build."""

    backends: tuple[Backend, ...] = BACKENDS
    cuda_archs: tuple[Arch, ...] = ()
    gpus: tuple[Arch, ...] = ()  # built for when no architecture is named
    fast_math: bool = False
    checked: bool = False
    line_info: bool = False
    optimise: bool = True
    launcher: tuple[str, ...] = ()
    nvcc_flags: tuple[str, ...] = ()


class Extension(NamedTuple):
    """One library: a module, or one variant of it."""

    name: str  # dotted, as Python knows it
    label: str  # as steps are named
    sources: tuple[Path, ...]
    defines: tuple[tuple[str, str], ...] = ()
    include_dirs: tuple[str, ...] = ()
    abi: Abi = "stable"
    entry_points: tuple[EntryPoint, ...] = ()
    varied: tuple[str, ...] = ()  # the defines that its module's variants differ in

    @property
    def folder(self) -> str:
        return f"modules/{_plain_name(self.label)}"

    @property
    def library(self) -> str:
        return f"{self.folder}/library.so"

    @property
    def operators(self) -> str:
        return f"{self.folder}/operators.py"

    @property
    def stub(self) -> str:
        return f"{self.folder}/stub.pyi"

    def options(self, config: Config) -> Options:
        line_info = config.line_info or config.checked
        instances = sorted({(each.kernel.text, dtype.text) for each in self.entry_points for dtype in each.dtypes})
        return Options(
            self.defines,
            self.include_dirs,
            config.backends,
            config.checked,
            line_info,
            config.optimise,
            tuple(instances),
        )


def require_slang(source: Path, span: Span | None = None) -> None:
    if source.suffix in _NATIVE_SUFFIXES:
        raise error(f"{source.name}: CUDA and C++ sources are not supported", span, "only Slang sources can be built")


class Plan:
    def __init__(self, workspace: Workspace, config: Config, without_cuda: str) -> None:
        """`without_cuda` is how the caller's user asks for the CPU back end alone."""
        self.workspace = workspace
        self.config = config
        self.cxx = find_cxx(workspace.remember)
        self.launcher = find_launcher(config.launcher)
        self.nvcc: Nvcc | None = None
        self.archs: list[Arch] = []
        if "cuda" in config.backends:
            self.nvcc = find_nvcc(self.cxx, workspace.remember, without_cuda)
            self.archs = choose_archs(config.cuda_archs or archs_for_gpus(config.gpus, self.nvcc), self.nvcc)
        self._math_flags = ("-DKB_FAST_MATH",) * config.fast_math
        python = (os.path.realpath(sys.executable), "-I", "-S", "-X", f"utf8={sys.flags.utf8_mode}")
        self._worker_command = (*python, "-c", _WORKER, str(KBUILD_FOLDER.parent))
        self._cxx_settings = {
            "the C++ compiler": f"{self.cxx.version} ({self.cxx.identity})",
            "kbuild's runtime": workspace.digests.tree(runtime.INCLUDE_DIR.parent)[:12],
            **_variables(_CXX_VARIABLES),
        }

    @cached_property
    def torch(self) -> Torch:
        return find_torch(self.workspace.remember)

    def build(self, extensions: Sequence[Extension], jobs: int | None, *actions: Step) -> None:
        self.workspace.update([runtime_copy.copy_step(self.workspace, self.cxx, self._cxx_settings)])
        abis = sorted({extension.abi for extension in extensions})
        runtimes = {abi: self._runtime_steps(abi) for abi in abis}
        compiles, links = [], []
        for extension in extensions:
            *own, link = self._extension_steps(extension, [step.outputs[0] for step in runtimes[extension.abi]])
            compiles += own
            links.append(link)
        # Among steps that are ready, ninja starts the earlier ones first, so the quick ones go last to fill gaps.
        slow, quick = [runtimes[abi][0] for abi in abis], [step for abi in abis for step in runtimes[abi][1:]]
        steps = [*actions, *slow, *compiles, *quick, *links]
        self.workspace.update(steps, jobs, max(MEMORY_PER_JOB[abi] for abi in abis))

    def _runtime_steps(self, abi: Abi) -> list[Step]:
        flags = [*runtime.SOURCE_FLAGS, *_CXX_FLAGS, "-DNDEBUG"]
        headers = [python_headers()]
        settings = {**self._cxx_settings, "Python": f"{sys.version} in {sys.base_prefix}"}
        if abi == "stable":
            flags += ["-std=c++17", "-DPy_LIMITED_API=0x030A0000", "-fno-exceptions", "-fno-rtti"]
        else:
            flags += [f"-std=c++{self.torch.standard}", f"-D_GLIBCXX_USE_CXX11_ABI={self.torch.cxx11_abi:d}"]
            headers += self.torch.include_dirs
            settings |= self._torch_setting()
        for folder in headers:
            flags += ["-isystem", str(folder), f"-ffile-prefix-map={folder}=include"]
        steps = []
        for path in runtime.sources(abi):
            name, stem = f"{abi} runtime: compile {path.name}", f"runtime/{abi}/{path.stem}"
            step = self._cxx(name, stem, runtime_copy.copy_of(path), flags)
            steps.append(step._replace(settings=settings, shared=True))
        return steps

    def _torch_setting(self) -> dict[str, str]:
        return {"torch": f"{self.torch.version} ({self.torch.identity})"}

    def _cxx(self, name: str, stem: str, source: str, flags: Sequence[str]) -> Step:
        command = (*self.cxx.command, *flags, "-c", source, "-o", f"{stem}.o")
        inputs = (source, runtime_copy.GLIBC_HEADER)
        return Step(name, stem, (f"{stem}.o",), inputs, self._cxx_settings, command, launcher=self.launcher)

    def _generated_cxx(self, name: str, source: str, *flags: str) -> Step:
        return self._cxx(name, source, source, (*flags, *_GENERATED_FLAGS, *_CXX_FLAGS))

    def _extension_steps(self, extension: Extension, objects: list[str]) -> list[Step]:
        steps, interfaces, fatbins = [], [], {}
        for source in extension.sources:
            shown = os.path.relpath(source, self.workspace.root)
            translate, request = self._translate(extension, source, shown)
            steps.append(translate)
            interfaces.append(request.interface)
            if self.nvcc:
                steps.append(self._fatbin(f"{extension.label}: compile {shown} for CUDA", request.cuda, self.nvcc))
                fatbins[f"{request.symbol}_fatbin"] = steps[-1].outputs[0]
            if "cpu" in self.config.backends:
                name = f"{extension.label}: compile {shown} for the CPU"
                steps.append(_optional(self._generated_cxx(name, request.cpu, "-O3", *self._math_flags), request.cpu))
            name = f"{extension.label}: compile {shown} for the host"
            steps.append(_optional(self._generated_cxx(name, request.host, "-O1"), request.host))
        bind = self._bind(extension, tuple(interfaces))
        steps += [bind, self._generated_cxx(f"{extension.label}: compile the binding", bind.outputs[0], "-O1")]
        objects = objects + [output for step in steps for output in step.outputs if output.endswith(".o")]
        return [*steps, self._link_step(extension, objects, fatbins)]

    def _worker(self, step: Step, request: Translate | Bind) -> Step:
        request_file = f"{step.stem}.request"
        return step._replace(
            settings={"kbuild": self.workspace.kbuild_version, **step.settings},
            command=(*self._worker_command, request_file, step.report),
            files=partial(_pickled, request_file, request),
        )

    def _translate(self, extension: Extension, source: Path, shown: str) -> tuple[Step, Translate]:
        unit, options = _plain_name(shown), extension.options(self.config)
        # Profilers need absolute paths, which the front end gives to files outside its root.
        root = self.workspace.folder if options.line_info else self.workspace.root
        request = Translate(str(source), str(root), options, f"kb_{unit}", f"{extension.folder}/{unit}")
        settings = {
            "the project's folder": str(self.workspace.root),
            "defines": _defines_text(extension),
            "include-dirs": ascii(options.include_dirs),
            "backends": " ".join(options.backends),
            "checked": str(options.checked).lower(),
            "line-info": str(options.line_info).lower(),
            "optimise": str(options.optimise).lower(),
            "dtypes": ascii(options.instances),
        }
        texts = (request.cuda, request.cpu, request.host)
        outputs = (*texts, *map(flags_file, texts), request.interface)
        step = Step(f"{extension.label}: translate {shown}", request.stem, outputs, (str(source),), settings)
        return self._worker(step, request), request

    def _bind(self, extension: Extension, interfaces: tuple[str, ...]) -> Step:
        stem = f"{extension.folder}/binding"
        outputs = (f"{stem}.cpp", extension.operators, extension.stub)
        request = Bind(extension.name, interfaces, extension.entry_points, extension.defines, extension.varied, outputs)
        settings = {
            "the module's name": extension.name,
            "the list of sources": digest_of(interfaces),
            "defines": _defines_text(extension),
            "entry-points": ascii(_without_spans(extension.entry_points)),
            "variants": " ".join(extension.varied),
        }
        return self._worker(Step(f"{extension.label}: bind", stem, outputs, interfaces, settings), request)

    @cached_property
    def _nvcc_command(self) -> tuple[str, ...]:
        assert self.nvcc
        program, host = self.nvcc.program, Path(self.nvcc.host.program)
        if not is_plain(self.nvcc.toolkit) or Path(program).resolve() == Path(self.nvcc.toolkit, "bin/nvcc"):
            # nvcc finds its toolkit beside the path that it was called by.
            program = f"{self._reach(self.nvcc.toolkit)}/bin/nvcc"
        flags = ["-fatbin", "-std=c++17", *gencode_flags(self.archs), *self._math_flags]
        flags += [f"-I{runtime_copy.INCLUDE_DIR}"]
        if self.launcher and Path(self.launcher[0]).name == "sccache":
            # It runs the architectures in any order, but nvcc has only the first one write a file that all read.
            flags += ["-Xcicc=--gen_module_id_file"]
        flags += ["--use_fast_math"] * self.config.fast_math
        flags += ["-lineinfo"] * (self.config.line_info or self.config.checked)
        ccbin = f"{self._reach(str(host.parent))}/{host.name}" if host.is_absolute() else str(host)
        return (program, "-ccbin", ccbin, *flags, *self.config.nvcc_flags)

    def _reach(self, folder: str) -> str:
        return plain_folder(folder, self.workspace.folder)

    def _fatbin(self, name: str, source: str, nvcc: Nvcc) -> Step:
        # nvcc hashes its main file's absolute path into symbols, and pastes it into a shell command. An empty main
        # file avoids both.
        main = ("-x", "cu", "-include", source, os.devnull)
        settings = {
            **self._cxx_settings,
            "the C++ compiler": f"{nvcc.host.version} ({nvcc.host.identity})",
            "nvcc": f"{nvcc.version} ({nvcc.identity})",
            "cuda-archs": " ".join(map(str, self.archs)),
            "fast-math": str(self.config.fast_math).lower(),
            **_variables(_NVCC_VARIABLES),
        }
        command = (*self._nvcc_command, *main, "-o", f"{source}.fatbin")
        step = Step(
            name, source, (command[-1],), (source,), settings, command, launcher=self.launcher, parts=len(self.archs)
        )
        return _optional(step, source)

    def _link_step(self, extension: Extension, objects: list[str], fatbins: Mapping[str, str]) -> Step:
        stem = f"{extension.folder}/link"
        embedded = [f"{stem}.s"] if fatbins else []
        settings = {**self._cxx_settings, "the list of sources": digest_of(objects, list(fatbins))}
        if extension.abi == "stable":
            libraries = ["-nodefaultlibs", "-lm", "-ldl", "-lc", "-lgcc"]
        else:
            libraries = [f"-L{self.torch.folder}/lib", *(f"-l{n}" for n in LIBRARIES)]
            settings |= self._torch_setting()
        flags = ("-shared", "-s", "-Wl,--as-needed,--gc-sections,-z,noexecstack")
        # A shell command holds 128 kB, which a few hundred sources would fill.
        command = (*self.cxx.command, *flags, f"@{stem}.objects", *embedded, *libraries, "-o", extension.library)
        inputs = (*objects, *fatbins.values())
        files = partial(_link_files, stem, objects, fatbins)
        return Step(f"{extension.label}: link", stem, (extension.library,), inputs, settings, command, files=files)


def _optional(step: Step, source: str) -> Step:
    return step._replace(source=source, inputs=(*step.inputs, flags_file(source)))


@cache
def _plain_name(text: str) -> str:
    """Fit for a file and a C identifier, and different for different texts."""
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', Path(text).stem)[:40].strip('_')}_{digest_of(text)[:10]}".lstrip("_")


def _variables(names: Sequence[str]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}


def _defines_text(extension: Extension) -> str:
    return " ".join(f"{name}={value!r}" for name, value in extension.defines)


def _without_spans(value: object) -> object:
    if isinstance(value, Located):
        return value.text
    return [_without_spans(member) for member in value] if isinstance(value, tuple) else value


def _pickled(name: str, request: Translate | Bind) -> dict[str, bytes]:
    import pickle

    return {name: pickle.dumps(request)}


def _link_files(stem: str, objects: Sequence[str], fatbins: Mapping[str, str]) -> dict[str, bytes]:
    lines = [".section .rodata"]
    for symbol, path in fatbins.items():
        lines += [f".globl {symbol}", f".hidden {symbol}", ".balign 16", f"{symbol}:", f'.incbin "{path}"']
    lines += ['.section .note.GNU-stack,"",%progbits', ""]
    return {f"{stem}.s": "\n".join(lines).encode(), f"{stem}.objects": "\n".join(objects).encode()}
