"""From what the user asked for to steps.

    a.slang -> translate -+-> a.cu -------> nvcc -> a.fatbin -+
                          +-> a.cpu.cpp, a.host.cpp -> c++ ---+-> link
                          +-> a.interface -> bind -> c++ -----+
    the runtime's sources -> c++ -----------------------------+

native.py has the steps for hand-written CUDA and C++.

Commands run in the workspace and name its files relative to it, so no build path reaches an output.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from kbuild import runtime
from kbuild.compiler.options import Located
from kbuild.engine.digests import digest_of
from kbuild.engine.plain_paths import is_plain, plain_folder
from kbuild.engine.search_paths import HEADER_VARIABLES, Flags
from kbuild.engine.steps import Search, Step, flags_file, tracking_flags
from kbuild.engine.workspace import KBUILD_FOLDER, Workspace
from kbuild.plan import runtime_copy
from kbuild.plan.extension import MEMORY_PER_JOB, Abi, Config, Extension, plain_name
from kbuild.plan.requests import Bind, Request, Translate
from kbuild.toolchain.archs import Arch, archs_for_gpus, choose_archs, gencode_flags
from kbuild.toolchain.cuda import Nvcc, find_or_install_nvcc
from kbuild.toolchain.cuda_versions import oldest_driver
from kbuild.toolchain.cxx import FREE_THREADED, find_cxx, find_cxx_for, find_launcher, python_config_for, python_headers
from kbuild.toolchain.processors import (
    INSTRUCTION_SETS,
    VECTOR_FLAGS,
    machine_flags,
    own_machine,
    portable_instruction_sets,
)
from kbuild.toolchain.torch_install import LIBRARIES, Torch, find_torch

if TYPE_CHECKING:
    from kbuild.plan.native import NativeSteps
    from kbuild.plan.precompiled import PrecompiledHeaders

RUNTIME_SETTING = "kbuild's runtime"

_CXX_FLAGS = (
    *("-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden", "-pipe"),
    *(f"-I{runtime_copy.INCLUDE_DIR}", "-include", runtime_copy.GLIBC_HEADER),
)
_GENERATED_FLAGS = ("-std=c++17", "-fwrapv", "-fno-strict-aliasing", "-fno-math-errno", "-fno-exceptions", "-fno-rtti")
_PYTHON_CONFIG = "runtime/python"
_CXX_VARIABLES = (*HEADER_VARIABLES, "LIBRARY_PATH")
_NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_WORKER = "import gc, sys; gc.disable(); sys.path.append(sys.argv[1]); from kbuild.plan.worker import main; main()"


class Plan:
    def __init__(self, workspace: Workspace, config: Config, without_cuda: str) -> None:
        """`without_cuda` is how the caller's user asks for the CPU back end alone."""
        self.workspace = workspace
        self.config = config
        self.machine = config.target or own_machine()
        self.cxx = find_cxx_for(self.machine, workspace.remember)
        self.launcher = find_launcher(config.launcher)
        self.nvcc: Nvcc | None = None
        self.archs: list[Arch] = []
        if "cuda" in config.backends:
            # A fatbin holds no code for the host, so one from this machine's compiler serves every target.
            host = find_cxx(workspace.remember) if config.target else self.cxx
            self.nvcc = find_or_install_nvcc(
                host, workspace.remember, without_cuda, config.cuda_version, workspace.observer
            )
            asked = config.cuda_archs or archs_for_gpus(config.gpus, self.nvcc)
            self.archs = choose_archs(asked, self.nvcc, self.machine)
        self._math_flags = ("-DKB_FAST_MATH",) * config.fast_math
        python = (os.path.realpath(sys.executable), "-I", "-S", "-X", f"utf8={sys.flags.utf8_mode}")
        self._worker_command = (*python, "-c", _WORKER, str(KBUILD_FOLDER.parent))
        self.cxx_settings = {
            "the C++ compiler": f"{self.cxx.version} ({self.cxx.identity})",
            RUNTIME_SETTING: workspace.digests.tree(runtime.INCLUDE_DIR.parent)[:12],
            **_variables(_CXX_VARIABLES),
        }

    @cached_property
    def torch(self) -> Torch:
        return find_torch(self.workspace.remember)

    def build(self, extensions: Sequence[Extension], jobs: int | None, *actions: Step) -> None:
        self.workspace.update([runtime_copy.copy_step(self.workspace, self.cxx, self.cxx_settings)])
        runtimes = {abi: self._runtime_steps(abi) for abi in sorted({each.abi for each in extensions if each.is_bound})}
        headers = self._precompiled_headers(extensions)
        compiles, links, natives, by_module = [], [], [], {}
        for extension in extensions:
            objects = [step.outputs[0] for step in runtimes[extension.abi]] if extension.is_bound else []
            (*own, link), native = self._extension_steps(extension, objects, headers)
            compiles += own
            by_module[extension.label] = own
            links.append(link)
            natives += [native] if native else []
        if headers:
            from kbuild.plan.compile_commands import listing_step

            commands = [command for native in natives for command in native.commands]
            actions = (*actions, listing_step(self.workspace.folder, commands), *headers.steps.values())
        # Among steps that are ready, ninja starts the earlier ones first, so the quick ones go last to fill gaps.
        slow, quick = [each[0] for each in runtimes.values()], [step for each in runtimes.values() for step in each[1:]]
        steps = [*actions, *slow, *compiles, *quick, *links]
        self.workspace.update(steps, jobs, max(extension.memory_per_job for extension in extensions))
        if self.workspace.observer.explains:
            for label, own in by_module.items():
                remarks = [remark for step in own for remark in self.workspace.last_report(step).remarks]
                self.workspace.observer.optimised(label, remarks)

    def _precompiled_headers(self, extensions: Sequence[Extension]) -> PrecompiledHeaders | None:
        """None if every source is Slang, which spares such a build some imports."""
        if not any(extension.native.sources for extension in extensions):
            return None
        from kbuild.engine.jobs import job_count
        from kbuild.plan.precompiled import PrecompiledHeaders

        slow = sum(len(extension.native.sources) for extension in extensions if extension.has_own_module)
        return PrecompiledHeaders(self, has_spare_core=job_count(MEMORY_PER_JOB["torch"]) > slow)

    def _runtime_steps(self, abi: Abi) -> list[Step]:
        flags = [*runtime.SOURCE_FLAGS, *_CXX_FLAGS, "-DNDEBUG"]
        headers = [python_headers()]
        settings = {**self.cxx_settings, "Python": f"{sys.version} in {sys.base_prefix}"}
        if abi == "stable":
            flags += ["-std=c++17", "-fno-exceptions", "-fno-rtti"]
            flags += [] if FREE_THREADED else ["-DPy_LIMITED_API=0x030A0000"]
        else:
            flags += [f"-std=c++{self.torch.standard}", f"-D_GLIBCXX_USE_CXX11_ABI={self.torch.cxx11_abi:d}"]
            headers += self.torch.include_dirs
            settings |= self.torch_settings
        for folder in headers:
            flags += ["-isystem", str(folder), f"-ffile-prefix-map={folder}=include"]
        files = {}
        if self.config.target:
            header, text = python_config_for(self.machine)
            files[f"{_PYTHON_CONFIG}/{header}"] = text
            flags += ["-isystem", _PYTHON_CONFIG]
        steps = []
        for path in runtime.sources(abi):
            name, stem = f"{abi} runtime: compile {path.name}", f"runtime/{abi}/{path.stem}"
            step = self._cxx(name, stem, runtime_copy.copy_of(path), flags)
            # Its settings answer for the headers that it reads, unless the user's can hide them.
            fixed = tuple(map(str, headers))
            search = Search(step.command, self.cxx.command, fixed=fixed, ignored=fixed)
            step = step._replace(settings=settings, files=files.copy, shared=True)
            steps.append(step._replace(headers=search if self._cxx_tracks else None))
        return steps

    @property
    def torch_settings(self) -> dict[str, str]:
        return {"torch": f"{self.torch.version} ({self.torch.identity})"}

    def _cxx(self, name: str, stem: str, source: str, flags: Sequence[str]) -> Step:
        tracking = tracking_flags(stem) if self._cxx_tracks else ()
        command = (*self.cxx.command, *machine_flags(self.machine), *flags, *tracking, "-c", source, "-o", f"{stem}.o")
        inputs = (source, runtime_copy.GLIBC_HEADER)
        step = Step(name, stem, (f"{stem}.o",), inputs, self.cxx_settings, command, launcher=self.launcher)
        return step._replace(headers=Search(command, self.cxx.command))

    @cached_property
    def _cxx_tracks(self) -> bool:
        """Whether even kbuild's own code may read the user's headers."""
        return Flags.of(self.cxx.command, self.workspace.folder).leads_to_headers

    @cached_property
    def _nvcc_tracks(self) -> bool:
        return Flags.of(self.config.nvcc_flags, self.workspace.folder, is_nvcc=True).leads_to_headers

    def nvcc_search(self, command: Sequence[str]) -> Search:
        assert self.nvcc
        return Search(tuple(command), self.nvcc.host.command, True, self._toolkit_headers)

    @cached_property
    def _toolkit_headers(self) -> tuple[str, ...]:
        assert self.nvcc
        toolkit = self.reach(self.nvcc.toolkit)
        roots = (f"{toolkit}/targets/{os.uname().machine.replace('aarch64', 'sbsa')}-linux", toolkit)
        return tuple(f"{root}/{name}" for root in roots for name in ("include", "include/cccl"))

    def _generated_cxx(self, name: str, source: str, *flags: str) -> Step:
        return self._cxx(name, source, source, (*flags, *_GENERATED_FLAGS, *_CXX_FLAGS))

    def _vector_steps(self, name: str, source: str) -> list[Step]:
        config, steps = self.config, []
        chosen = config.instruction_sets
        if chosen is None:
            chosen = portable_instruction_sets(self.machine)
        for each in chosen if config.optimise and not config.checked else ():
            flags = (*VECTOR_FLAGS, *INSTRUCTION_SETS[each], *self._math_flags, *_GENERATED_FLAGS, *_CXX_FLAGS)
            steps.append(_optional(self._cxx(f"{name} with {each}", f"{source}.{each}", source, flags), source))
        return steps

    def _extension_steps(
        self, extension: Extension, objects: list[str], headers: PrecompiledHeaders | None
    ) -> tuple[list[Step], NativeSteps | None]:
        steps, interfaces, fatbins, translations = [], [], {}, {}
        for source in extension.sources:
            shown = os.path.relpath(source, self.workspace.root)
            translate, request = translations[shown] = self._translate(extension, source, shown)
            steps.append(translate)
            interfaces.append(request.interface)
            if self.nvcc:
                steps.append(self._fatbin(f"{extension.label}: compile {shown} for CUDA", request.cuda))
                fatbins[f"{request.symbol}_fatbin"] = steps[-1].outputs[0]
            if "cpu" in self.config.backends:
                name = f"{extension.label}: compile {shown} for the CPU"
                steps.append(_optional(self._generated_cxx(name, request.cpu, "-O3", *self._math_flags), request.cpu))
                steps += self._vector_steps(name, request.cpu)
            name = f"{extension.label}: compile {shown} for the host"
            steps.append(_optional(self._generated_cxx(name, request.host, "-O1"), request.host))
        native = None
        if headers and extension.native.sources:
            from kbuild.plan.native import NativeSteps

            native = NativeSteps(self, extension, translations, headers)
            steps += native.steps
            fatbins |= native.fatbins
        if extension.is_bound:
            bind = self._bind(extension, tuple(interfaces), tuple(native.descriptions) if native else None)
            steps += [bind, self._generated_cxx(f"{extension.label}: compile the binding", bind.outputs[0], "-O1")]
        objects = objects + [output for step in steps for output in step.outputs if output.endswith(".o")]
        return [*steps, self._link_step(extension, objects, fatbins, native)], native

    def worker(self, step: Step, request: Request) -> Step:
        request_file = f"{step.stem}.request"
        return step._replace(
            settings={"kbuild": self.workspace.kbuild_version, **step.settings},
            command=(*self._worker_command, request_file, step.report),
            files=partial(_pickled, request_file, request),
        )

    def _translate(self, extension: Extension, source: Path, shown: str) -> tuple[Step, Translate]:
        unit, options = plain_name(shown), extension.options(self.config)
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
            "matrix-layout": self.config.matrix_layout,
            "dtypes": ascii(options.instances),
            "the entry points' kernels": " ".join(options.entry_kernels),
        }
        texts = (request.cuda, request.cpu, request.host)
        outputs = (*texts, *map(flags_file, texts), request.interface)
        step = Step(f"{extension.label}: translate {shown}", request.stem, outputs, (str(source),), settings)
        return self.worker(step, request), request

    def _bind(self, extension: Extension, interfaces: tuple[str, ...], descriptions: tuple[str, ...] | None) -> Step:
        stem = f"{extension.folder}/binding"
        outputs = (f"{stem}.cpp", extension.operators, extension.stub)
        module = (extension.name, interfaces, extension.entry_points, extension.defines, extension.varied)
        request = Bind(*module, outputs, descriptions, self.config.backends, extension.has_own_module)
        settings = {
            "the module's name": extension.name,
            "the list of sources": digest_of(interfaces, descriptions, extension.has_own_module),
            "backends": "" if descriptions is None else " ".join(self.config.backends),
            "defines": _defines_text(extension),
            "entry-points": ascii(_without_spans(extension.entry_points)),
            "variants": " ".join(extension.varied),
        }
        inputs = (*interfaces, *(descriptions or ()))
        return self.worker(Step(f"{extension.label}: bind", stem, outputs, inputs, settings), request)

    @cached_property
    def nvcc_program(self) -> tuple[str, ...]:
        """With the flags that every use of it needs."""
        assert self.nvcc
        program, host = self.nvcc.program, Path(self.nvcc.host.program)
        if not is_plain(self.nvcc.toolkit) or Path(program).resolve() == Path(self.nvcc.toolkit, "bin/nvcc"):
            # nvcc finds its toolkit beside the path that it was called by.
            program = f"{self.reach(self.nvcc.toolkit)}/bin/nvcc"
        flags = []
        if self.launcher and Path(self.launcher[0]).name == "sccache":
            # It runs the architectures in any order, but nvcc has only the first one write a file that all read.
            flags += ["-Xcicc=--gen_module_id_file"]
        ccbin = f"{self.reach(str(host.parent))}/{host.name}" if host.is_absolute() else str(host)
        return (program, "-ccbin", ccbin, *flags)

    @property
    def line_info_flags(self) -> list[str]:
        """nvcc would write this folder's path into PTX, where ptxas takes no quotation mark."""
        return ["-lineinfo"] * (self.config.line_info and '"' not in os.path.realpath(self.workspace.folder))

    @cached_property
    def _nvcc_command(self) -> tuple[str, ...]:
        flags = ["-fatbin", "-std=c++17", *gencode_flags(self.archs), *self._math_flags]
        flags += [f"-I{runtime_copy.INCLUDE_DIR}"]
        flags += ["--use_fast_math"] * self.config.fast_math
        flags += self.line_info_flags
        return (*self.nvcc_program, *flags, *self.config.nvcc_flags)

    @cached_property
    def nvcc_settings(self) -> dict[str, str]:
        assert self.nvcc
        return {
            **self.cxx_settings,
            "the C++ compiler": f"{self.nvcc.host.version} ({self.nvcc.host.identity})",
            "nvcc": f"{self.nvcc.version} ({self.nvcc.identity})",
            "cuda-archs": " ".join(map(str, self.archs)),
            "fast-math": str(self.config.fast_math).lower(),
            **_variables(_NVCC_VARIABLES),
        }

    def reach(self, folder: str) -> str:
        return plain_folder(folder, self.workspace.folder)

    def _fatbin(self, name: str, source: str) -> Step:
        # nvcc hashes its main file's absolute path into symbols, and pastes it into a shell command. An empty main
        # file avoids both.
        main = ("-x", "cu", "-include", source, os.devnull)
        settings = self.nvcc_settings
        tracking = tracking_flags(source) if self._nvcc_tracks else ()
        command = (*self._nvcc_command, *tracking, *main, "-o", f"{source}.fatbin")
        step = Step(
            name, source, (command[-1],), (source,), settings, command, launcher=self.launcher, parts=len(self.archs)
        )
        return _optional(step._replace(headers=self.nvcc_search(command)), source)

    def _link_step(
        self, extension: Extension, objects: list[str], fatbins: Mapping[str, str], native: NativeSteps | None
    ) -> Step:
        stem = f"{extension.folder}/link"
        embedded = [f"{stem}.s"] if fatbins else []
        settings = {**self.cxx_settings, "the list of sources": digest_of(objects, list(fatbins))}
        settings |= {"nvcc": self.nvcc.version} if self.nvcc else {}
        libraries = native.flags.link() if native else []
        if extension.abi == "stable":
            libraries += ["-nodefaultlibs", "-lm", "-ldl", "-lc", "-lgcc"]
        else:
            libraries += [f"-L{self.torch.folder}/lib", *(f"-l{n}" for n in LIBRARIES)]
            settings |= self.torch_settings
        is_for_debugging = any(
            flag.startswith("-g") for flag in extension.native.cxx_flags + extension.native.nvcc_flags
        )
        flags = ("-shared", *["-s"] * (not is_for_debugging), "-Wl,--as-needed,--gc-sections,-z,noexecstack")
        # A shell command holds 128 kB, which a few hundred sources would fill.
        command = (*self.cxx.command, *flags, f"@{stem}.objects", *embedded, *libraries, "-o", extension.library)
        inputs = (*objects, *dict.fromkeys(fatbins.values()), *(native.flags.own_libraries if native else ()))
        files = partial(_link_files, stem, objects, fatbins, self.nvcc.version if self.nvcc else "")
        step = Step(f"{extension.label}: link", stem, (extension.library,), inputs, settings, command, files=files)
        return step._replace(libraries=native.flags.library_search() if native else None)


def _optional(step: Step, source: str) -> Step:
    return step._replace(source=source, inputs=(*step.inputs, flags_file(source)))


def _variables(names: Sequence[str]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}


def _defines_text(extension: Extension) -> str:
    return " ".join(f"{name}={value!r}" for name, value in extension.defines)


def _without_spans(value: object) -> object:
    if isinstance(value, Located):
        return value.text
    return [_without_spans(member) for member in value] if isinstance(value, tuple) else value


def _pickled(name: str, request: Request) -> dict[str, bytes]:
    import pickle

    return {name: pickle.dumps(request)}


def _link_files(stem: str, objects: Sequence[str], fatbins: Mapping[str, str], cuda: str) -> dict[str, bytes]:
    """The 16 bytes before each fatbin say which CUDA made it and which driver that needs, for the glue's errors."""
    lines = [".section .rodata"]
    symbols: dict[str, list[str]] = {}  # relocatable device code becomes one file for several sources
    for symbol, path in fatbins.items():
        symbols.setdefault(path, []).extend([f".globl {symbol}", f".hidden {symbol}", f"{symbol}:"])
    for path, labels in symbols.items():
        major, minor = cuda.split(".")[:2]
        lines += [".balign 16", f".long {major}, {minor}, {oldest_driver(cuda) or 0}, 0", *labels, f'.incbin "{path}"']
    lines += ['.section .note.GNU-stack,"",%progbits', ""]
    return {f"{stem}.s": "\n".join(lines).encode(), f"{stem}.objects": "\n".join(objects).encode()}
