"""The steps for a module's CUDA and C++ sources.

    a.slang -> export -> a.slang.h, which any of the others may include
    b.cu ---> describe -+-> b.signatures -> bind
                        +-> wrapper -> nvcc -> b.fatbin ---+-> link
    c.cpp --> describe ---> wrapper -> c++ ----------------+
    for its own module, also b.cu -> nvcc -> b.o ----------+

A source is described only if an entry point may name something in it.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from kbuild.compiler.native.names import wanted_names
from kbuild.compiler.native.wrappers import define_lines, opening
from kbuild.diagnostics import error
from kbuild.engine.digests import digest_of
from kbuild.engine.steps import Search, Step, tracking_flags
from kbuild.plan import runtime_copy
from kbuild.plan.compile_commands import CompileCommand
from kbuild.plan.compile_flags import CompileFlags
from kbuild.plan.context import RUNTIME_SETTING, Context
from kbuild.plan.extension import Extension, Native, plain_name
from kbuild.plan.generated import SlangSteps
from kbuild.plan.link_flags import LinkFlags
from kbuild.plan.portable.steps import MISSING_HELP, portable_settings
from kbuild.plan.requests import Describe, Export, ListKernels
from kbuild.toolchain.cuda_versions import major_of

if TYPE_CHECKING:
    from kbuild.plan.precompiled import PrecompiledHeaders


class NativeSteps:
    def __init__(
        self, context: Context, extension: Extension, slang: Sequence[SlangSteps], headers: PrecompiledHeaders | None
    ) -> None:
        """Plans the steps. `headers` is given if the module may use precompiled ones."""
        _require_matching_cuda(context, extension)
        self.context, self.extension, self.precompiled = context, extension, headers
        self.steps: list[Step] = []
        self.descriptions: list[str] = []
        self.fatbins: dict[str, str] = {}  # by symbol
        self.commands: list[CompileCommand] = []
        folder = f"{extension.folder}/include_{digest_of([each.shown for each in slang])[:8]}"
        self._generated_headers = [folder] if slang else []
        self.link_flags = LinkFlags(context, extension)
        self._flags_by_kind: dict[tuple[Native, bool, bool], CompileFlags] = {}
        exported = {each.shown: self._export(each) for each in slang}
        self._exported = tuple(exported.values())
        self._files = _forwarders(folder, exported, [name for name, _ in extension.defines])
        self._slang_kernels = self._list_kernels(tuple(each.request.interface for each in slang))
        self._relocatable: list[str] = []
        for source in extension.native.sources:
            if '"' in source.name or not source.name.isprintable():
                raise error(f"a C++ compiler cannot be given a file named {source.name!a}")
            if source.suffix != ".cu":
                self._add_cxx(source)
            elif context.nvcc:
                self._add_cuda(source)
        if self._relocatable:
            self._link_device_code()

    # What they need of Slang sources.

    def _export(self, slang: SlangSteps) -> str:
        request = slang.request
        export = Export(request.source, request.root, request.options, f"{request.stem}.h")
        name = f"{self.extension.label}: export the header of {slang.shown}"
        step = slang.translate._replace(name=name, stem=export.header, outputs=(export.header,))
        self.steps.append(self.context.worker(step, export))
        return export.header

    def _list_kernels(self, interfaces: tuple[str, ...]) -> str | None:
        """Adds a step that lists the Slang kernels, and returns its output. Only a new list reruns the probes."""
        if not (interfaces and self.extension.entry_points):
            return None
        names = tuple(sorted({each.kernel.text for each in self.extension.entry_points}))
        request = ListKernels(interfaces, names, f"{self.extension.folder}/kernels")
        settings = {"entry-points": ascii(names), "the list of sources": digest_of(interfaces)}
        name = f"{self.extension.label}: list the Slang kernels"
        step = Step(name, request.output, (request.output,), interfaces, settings)
        self.steps.append(self.context.worker(step, request))
        return request.output

    # One source.

    def _shown(self, source: Path) -> str:
        return os.path.relpath(source, self.context.workspace.root)

    def _flags_of(self, source: Path) -> CompileFlags:
        native = self.extension.native
        kind = (native.for_source(source), source in native.uses.complex_numbers, source in native.uses.large_headers)
        if kind not in self._flags_by_kind:
            self._flags_by_kind[kind] = CompileFlags(self.context, self.extension, self._generated_headers, source)
        return self._flags_by_kind[kind]

    def _unit(self, source: Path) -> str:
        return plain_name(self._shown(source))

    def _step(self, doing: str, source: Path, output: str, command: list[str], files: Mapping[str, str]) -> Step:
        """A compile of a source. `doing` is its name, with `{}` for the source; `files` are written first."""
        context, flags = self.context, self._flags_of(source)
        settings = dict(context.nvcc_settings if source.suffix == ".cu" else context.cxx_settings)
        settings |= {"defines": ascii(self.extension.defines + flags.native.defines), "its folder": str(source.parent)}
        del settings[RUNTIME_SETTING]  # a new kbuild is no reason to compile torch's headers again
        search = context.nvcc_search(command) if source.suffix == ".cu" else Search(tuple(command), context.cxx.command)
        search = search._replace(fixed=(*search.fixed, *flags.system_includes))
        if flags.uses_torch:
            settings |= portable_settings(context) if self.extension.is_portable else context.torch_settings
            ignored = (f"{context.torch.folder}/", f"{context.reach(str(context.torch.include_dirs[0]))}/")
            search = search._replace(ignored=ignored)
        return Step(
            f"{self.extension.label}: {doing.format(self._shown(source))}",
            output,
            (output,),
            (str(source), runtime_copy.GLIBC_HEADER),
            settings,
            tuple(command),
            files=partial(_encoded, {**self._files, **files}),
            launcher=context.launcher,
            weight=(source.suffix == ".cu") + (source in self.extension.native.uses.heavy),
            after=self._exported,
            headers=search,
            help=MISSING_HELP if self.extension.is_portable else None,
        )

    def _describe(self, source: Path, command: list[str], wanted: tuple[tuple[str, str], ...]) -> str:
        """Adds the step that reads a source's signatures, and returns the path of the wrapper that it writes."""
        is_cuda, unit = source.suffix == ".cu", self._unit(source)
        request = Describe(
            source=self.context.reach_file(source),
            shown=self._shown(source),
            root=str(self.context.workspace.root),
            symbol=f"kb_{unit}",
            stem=f"{self.extension.folder}/{unit}",
            is_cuda=is_cuda,
            is_needed_anyway=not (is_cuda and self.extension.has_own_module),
            defines=tuple(self._flags_of(source).late_defines if is_cuda else ()),
            wanted=wanted,
            slang_kernels=self._slang_kernels,
            command=tuple(command),
            cxx=self.context.cxx,
        )
        step = self._step("read the signatures in {}", source, request.signatures, command, {})
        step = step._replace(
            outputs=(request.signatures, request.wrapper),
            inputs=(*step.inputs, *filter(None, [self._slang_kernels])),
            settings={**step.settings, "entry-points": ascii(wanted), "its flags": " ".join(command)},
            launcher=(),
        )
        self.steps.append(self.context.worker(step, request))
        self.descriptions.append(request.signatures)
        return request.wrapper

    def _add_cxx(self, source: Path) -> None:
        context, is_c = self.context, source.suffix == ".c"
        flags, main = self._flags_of(source).cxx(is_c), self.context.reach_file(source)
        self.commands.append(CompileCommand(source, (*context.cxx.command, *flags, "-c", str(source))))
        wanted = wanted_names(self.extension.entry_points, for_cuda=False)
        wrappers = []
        if wanted and "cpu" in context.config.backends and not is_c:
            main = self._describe(source, [*context.cxx.command, *flags], wanted)
            wrappers = [main]
        output = f"{self.extension.folder}/{self._unit(source)}.o"
        header = self.precompiled.header_for(source, flags) if self.precompiled and not is_c else None
        command = [*context.cxx.command, *(header.flags if header else ()), *flags, *tracking_flags(output), "-c", main]
        step = self._step("compile {}", source, output, [*command, "-o", output], header.files if header else {})
        if wrappers:  # which include the runtime's headers
            step = step._replace(inputs=(*step.inputs, *wrappers), settings={**step.settings, **context.cxx_settings})
        if self.precompiled and header:
            self.precompiled.users[step.stem] = header
        self.steps.append(step)

    def _add_cuda(self, source: Path) -> None:
        flags, unit, is_whole = self._flags_of(source), self._unit(source), self.extension.has_own_module
        stem, wanted = f"{self.extension.folder}/{unit}", wanted_names(self.extension.entry_points, for_cuda=True)
        defines = f"{self.extension.folder}/defines_{digest_of(flags.late_defines)[:8]}.h"
        self._files[defines] = define_lines(flags.late_defines)  # for editors; a wrapper has them in itself
        arguments = (*flags.nvcc(flags.archs[:1]), "-include", defines, "-c", str(source))
        self.commands.append(CompileCommand(source, arguments))
        if is_whole:
            wrapper = f"{stem}.whole.cu"
            text = opening(self.context.reach_file(source), f"kb_{unit}", flags.late_defines)
            command = [*flags.nvcc(flags.archs, for_host_too=True), "-c"]
            self._nvcc("compile {}", source, command, wrapper, f"{stem}.o", {wrapper: text})
            if self.extension.native.relocatable:
                self._relocatable.append(f"{stem}.o")
        if wanted or not is_whole:
            wrapper = self._describe(source, flags.nvcc(flags.archs[-1:]), wanted)
            self._nvcc(
                "compile {} for CUDA", source, [*flags.nvcc(flags.archs), "-fatbin"], wrapper, f"{stem}.fatbin", {}
            )
            self.fatbins[f"kb_{unit}_fatbin"] = f"{stem}.fatbin"
            if self.extension.native.relocatable and not is_whole:
                self._relocatable.append(f"{stem}.fatbin")

    def _nvcc(
        self, doing: str, source: Path, command: list[str], wrapper: str, output: str, files: Mapping[str, str]
    ) -> None:
        command = [*command, *tracking_flags(output), "-x", "cu", "-include", wrapper, os.devnull, "-o", output]
        step = self._step(doing, source, output, command, files)
        inputs = step.inputs if wrapper in files else (*step.inputs, wrapper)
        self.steps.append(step._replace(inputs=inputs, parts=len(self._flags_of(source).archs)))

    def _link_device_code(self) -> None:
        as_object = self.extension.has_own_module
        output = f"{self.extension.folder}/device.{'o' if as_object else 'fatbin'}"
        kind = "-Xcompiler=-fPIC" if as_object else "-fatbin"
        sources = [each for each in self.extension.native.sources if each.suffix == ".cu"]
        archs = {arch.code: arch for each in sources for arch in self._flags_of(each).archs}
        command = (*self.link_flags.device_link(archs.values()), kind, *self._relocatable, "-o", output)
        inputs = (*self._relocatable, *self.link_flags.own_libraries)
        name = f"{self.extension.label}: link the device code"
        self.steps.append(Step(name, output, (output,), inputs, self.context.nvcc_settings, command))
        if not as_object:
            self.fatbins = dict.fromkeys(self.fatbins, output)


def _require_matching_cuda(context: Context, extension: Extension) -> None:
    """Raises unless CUDA sources that link to torch's CUDA libraries are compiled with the same major version."""
    if not (extension.abi == "torch" and context.nvcc and extension.native.has_cuda):
        return
    torch = context.torch
    if torch.cuda is None:
        message = f"module `{extension.label}` has CUDA sources, but torch {torch.version} has no CUDA support"
        raise error(message, help="install a CUDA build of torch, or leave them out with `--backend cpu`")
    if major_of(torch.cuda) != major_of(context.nvcc.version):
        message = f"torch {torch.version} was built with CUDA {torch.cuda}, but nvcc is {context.nvcc.version}"
        help = f'set cuda-version = "{major_of(torch.cuda)}" in [build], or install a torch that matches'
        raise error(message, help=help)


def _forwarders(folder: str, exported: Mapping[str, str], macros: Sequence[str]) -> dict[str, str]:
    """The headers that forward to exported ones, by path.

    `a/b.slang` gives `a/b.slang.h`, and `b.slang.h` unless another source has that name too.
    """
    by_name: dict[str, list[str]] = {}
    for shown in exported:
        by_name.setdefault(Path(shown).name, []).append(shown)
    texts = dict.fromkeys(by_name, "#error several sources have this name: include it by its path from the manifest")
    paths = {name: same_name[0] for name, same_name in by_name.items() if len(same_name) == 1}
    paths |= {shown: shown for shown in exported if not shown.startswith("../")}
    # The module's defines have done their work in the header, and one such as `N` would now break it.
    hide = "".join(f'#pragma push_macro("{macro}")\n#undef {macro}\n' for macro in macros)
    restore = "".join(f'\n#pragma pop_macro("{macro}")' for macro in macros)
    texts |= {name: f'{hide}#include "{exported[shown]}"{restore}' for name, shown in paths.items()}
    return {f"{folder}/{name}.h": f"{text}\n" for name, text in texts.items()}


def _encoded(texts: Mapping[str, str]) -> dict[str, bytes]:
    return {name: os.fsencode(text) for name, text in texts.items()}
