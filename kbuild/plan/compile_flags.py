"""The flags that compile hand-written sources. Those that include torch's headers get `torch.utils.cpp_extension`'s."""

from __future__ import annotations

import re
import shlex
import sysconfig
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from kbuild.engine.probes import words_of
from kbuild.plan import runtime_copy
from kbuild.plan.context import Context
from kbuild.plan.extension import Extension
from kbuild.plan.portable import steps as portable
from kbuild.toolchain.archs import Arch, choose_archs, gencode_flags
from kbuild.toolchain.cxx import FREE_THREADED, LIMITED_API, python_headers
from kbuild.toolchain.processors import own_machine

_TORCH_NVCC_FLAGS = (
    *("-D__CUDA_NO_HALF_OPERATORS__", "-D__CUDA_NO_HALF_CONVERSIONS__", "-D__CUDA_NO_BFLOAT16_CONVERSIONS__"),
    *("-D__CUDA_NO_HALF2_OPERATORS__", "--expt-relaxed-constexpr", "-Xcompiler=-fPIC"),
)
_SYSTEM_MACRO = re.compile(r"_|Py|PY|TORCH_|AT_|C10_|USE_|CUDA|NDEBUG")


def is_for_system_headers(macro: str) -> bool:
    """Whether the headers of the standard library, Python, CUDA or torch may look at it."""
    return _SYSTEM_MACRO.match(macro) is not None and not macro.startswith("TORCH_EXTENSION_NAME")


def cuda_roots(context: Context, extension: Extension) -> list[Path]:
    """The folders with CUDA's headers and libraries. pip's toolkit has no cuBLAS, but a torch from pip brings it."""
    if context.nvcc is None:
        return []
    toolkit = Path(context.nvcc.toolkit)
    beside_torch = sorted(context.torch.folder.parent.glob("nvidia/*/")) if extension.needs_torch else []
    return [*sorted(toolkit.glob("targets/*/")), toolkit, *beside_torch]


class CompileFlags:
    """The flags for one source, and for any other that is in the same groups and needs the same headers."""

    def __init__(self, context: Context, extension: Extension, generated_headers: Sequence[str], source: Path) -> None:
        self.context, self.extension, self.native = context, extension, extension.native.for_source(source)
        self._source = source
        self.uses_torch = extension.needs_torch
        self.include_dirs = (*extension.include_dirs, *self.native.include_dirs)
        self.searched = [*map(context.reach, (*self.include_dirs, *self._packaged_folders())), *generated_headers]
        self.archs = context.archs
        if context.nvcc and self.native.cuda_archs:
            self.archs = choose_archs(self.native.cuda_archs, context.nvcc, context.machine)

    def _packaged_folders(self) -> list[str]:
        if not self.native.packaged_headers:
            return []
        from kbuild.plan.packaged_headers import find_packaged_headers  # whose imports are slow

        return list(map(find_packaged_headers, self.native.packaged_headers))

    @cached_property
    def system_includes(self) -> list[str]:
        folders = [*(self.context.torch.include_dirs if self.extension.abi == "torch" else ())]
        folders += [python_headers()] if self.uses_torch else []
        for root in cuda_roots(self.context, self.extension):
            folders += [root / "include", root / "include/cccl"]
        # The compiler's own folder must keep its place in the order.
        found = [str(folder) for folder in folders if folder.is_dir() and folder != Path("/usr/include")]
        return [portable.INCLUDE_DIR, *found] if self.extension.is_portable else found

    @cached_property
    def _defines(self) -> list[tuple[str, str]]:
        defines = [
            (name, " ".join(text.splitlines()))
            for name, text in dict(self.extension.defines + self.native.defines).items()
        ]
        if self.uses_torch:
            defines += [
                ("TORCH_API_INCLUDE_EXTENSION_H", "1"),
                ("TORCH_EXTENSION_NAME", self.extension.name.rpartition(".")[2]),
                ("_GLIBCXX_USE_CXX11_ABI", f"{self.context.torch.cxx11_abi:d}"),
            ]
        return defines + (self._portable_defines() if self.extension.is_portable else [])

    def _portable_defines(self) -> list[tuple[str, str]]:
        """The macros that keep sources to the stable ABIs of torch and Python, unless the user has set them."""
        wanted = {"TORCH_TARGET_VERSION": portable.target_version(self.extension.oldest_torch)}
        if not FREE_THREADED:
            wanted["Py_LIMITED_API"] = LIMITED_API
        if self._source not in self.native.uses.complex_numbers:
            wanted["C10_WITHOUT_THRUST"] = "1"
        if self._source not in self.native.uses.large_headers:
            wanted["C10_WITHOUT_LARGE_HEADERS"] = "1"
        own = dict(self.extension.defines + self.native.defines)
        return [(name, value) for name, value in wanted.items() if name not in own]

    def _define_flags(self, defines: Iterable[tuple[str, str]], own_flags: Sequence[str]) -> list[str]:
        """Without those that the user's flags give, which a compiler would warn of."""
        given = {flag[2:].partition("=")[0] for flag in own_flags if flag.startswith("-D")}
        return [f"-D{name}={value}" for name, value in defines if name not in given]

    @property
    def late_defines(self) -> list[tuple[str, str]]:
        """The defines that go into a file rather than on nvcc's command line.

        nvcc splits values at commas, and first reads CUDA's headers, which an `N` or a `T` would break.
        """
        return [(name, value) for name, value in self._defines if not _is_early(name, value)]

    @property
    def _includes(self) -> list[str]:
        return [*(f"-I{folder}" for folder in self.searched), f"-I{runtime_copy.INCLUDE_DIR}", "-I."]

    @property
    def _prefix_maps(self) -> list[str]:
        """The flags that keep the project's location out of `__FILE__`."""
        root = self.context.workspace.root
        folders = {source.parent for source in self.native.sources} | set(map(Path, self.include_dirs))
        inside = sorted(folder for folder in folders if folder.is_relative_to(root))
        return [f"-ffile-prefix-map={self.context.reach(str(folder))}/=" for folder in inside]

    def cxx(self, is_c: bool = False) -> list[str]:
        if self.uses_torch:
            # setuptools starts with Python's own flags. Of those, warnings and debug information only cost time.
            inherited = shlex.split(sysconfig.get_config_var("CFLAGS") or "")
            flags = [flag for flag in inherited if flag.startswith(("-O", "-D", "-f", "-m"))]
            flags += [f"-std=c++{self.context.torch.standard}", *words_of("CXXFLAGS")]
        else:
            flags = ["-O3", "-std=c++17", "-fvisibility=hidden", "-ffunction-sections", "-fdata-sections"]
            flags += ["-include", runtime_copy.GLIBC_HEADER]
            if self.context.config.target:  # `char` must mean what it does to nvcc, which goes by this machine
                flags.append("-funsigned-char" if own_machine() == "aarch64" else "-fsigned-char")
        flags += ["-fPIC", "-pipe", *self._includes, *self._prefix_maps]
        flags += [word for folder in self.system_includes for word in ("-isystem", folder)]
        flags += [*self._define_flags(self._defines, self.native.cxx_flags), *self.native.cxx_flags]
        return ["-x", "c", *(flag for flag in flags if not flag.startswith("-std=c++"))] if is_c else flags

    def nvcc(self, archs: Iterable[Arch], for_host_too: bool = False) -> list[str]:
        """nvcc and its flags, without the source, the output or the kind of output."""
        config, own = self.context.config, self.native.nvcc_flags
        flags = [*self.context.nvcc_program, *gencode_flags(archs), *self._includes]
        flags += [f"-Xcompiler={flag}" for flag in self._prefix_maps]
        flags += self._define_flags((each for each in self._defines if _is_early(*each)), own)
        if self.uses_torch:
            flags += [word for folder in self.system_includes for word in ("-isystem", self.context.reach(folder))]
            flags += _TORCH_NVCC_FLAGS
        if not any(flag.startswith(("-std", "--std")) for flag in own):
            flags.append(f"-std=c++{self.context.torch.standard if self.uses_torch else 17}")
        if self.native.relocatable and (for_host_too or not self.extension.has_own_module):
            flags.append("-rdc=true")
        if config.fast_math:
            flags.append("--use_fast_math")
        flags += self.context.line_info_flags
        return [*flags, *own]


def _is_early(name: str, value: str) -> bool:
    return is_for_system_headers(name) and re.fullmatch(r"\w*", value) is not None
