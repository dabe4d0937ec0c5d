"""Command lines for hand-written sources. Those that include torch's headers get `torch.utils.cpp_extension`'s."""

from __future__ import annotations

import re
import shlex
import sysconfig
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from kbuild.diagnostics import error
from kbuild.engine.probes import words_of
from kbuild.engine.steps import Search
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
_TORCH_CUDA_LIBRARIES = ("cudart", "c10_cuda", "torch_cuda")
_HIDE_ARCHIVES = "-Wl,--exclude-libs,ALL"
_SYSTEM_MACRO = re.compile(r"_|Py|PY|TORCH_|AT_|C10_|USE_|CUDA|NDEBUG")


def is_for_system_headers(macro: str) -> bool:
    """Whether the headers of the standard library, Python, CUDA or torch may look at it."""
    return _SYSTEM_MACRO.match(macro) is not None and not macro.startswith("TORCH_EXTENSION_NAME")


class NativeFlags:
    def __init__(
        self, context: Context, extension: Extension, generated_headers: Sequence[str], source: Path | None = None
    ) -> None:
        """The flags for `source`; or with none, for the link."""
        self.context, self.extension, self.native = context, extension, extension.native.for_source(source)
        self._source = source
        self.uses_torch, self.is_pinned = extension.needs_torch, extension.abi == "torch"
        self.include_dirs = (*extension.include_dirs, *self.native.include_dirs)
        self.searched = [*map(context.reach, (*self.include_dirs, *self._packaged_folders())), *generated_headers]
        self.archs = context.archs
        if context.nvcc and self.native.cuda_archs:
            self.archs = choose_archs(self.native.cuda_archs, context.nvcc, context.machine)
        if self.is_pinned and context.nvcc and any(each.suffix == ".cu" for each in self.native.sources):
            self._require_matching_cuda(context.nvcc.version)

    def _packaged_folders(self) -> list[str]:
        if not self.native.packaged_headers:
            return []
        from kbuild.plan.packaged_headers import find_packaged_headers  # whose imports are slow

        return list(map(find_packaged_headers, self.native.packaged_headers))

    def _require_matching_cuda(self, version: str) -> None:
        torch = self.context.torch
        if torch.cuda is None:
            message = f"module `{self.extension.label}` has CUDA sources, but torch {torch.version} has no CUDA support"
            raise error(message, help="install a CUDA build of torch, or leave them out with `--backend cpu`")
        major = torch.cuda.partition(".")[0]
        if major != version.partition(".")[0]:
            message = f"torch {torch.version} was built with CUDA {torch.cuda}, but nvcc is {version}"
            raise error(message, help=f'set cuda-version = "{major}" in [build], or install a torch that matches')

    # Compiling.

    @cached_property
    def _cuda_roots(self) -> list[Path]:
        """The folders with CUDA's headers and libraries. pip's toolkit has no cuBLAS, but a torch from pip brings
        it.
        """
        if self.context.nvcc is None:
            return []
        toolkit = Path(self.context.nvcc.toolkit)
        beside_torch = sorted(self.context.torch.folder.parent.glob("nvidia/*/")) if self.uses_torch else []
        return [*sorted(toolkit.glob("targets/*/")), toolkit, *beside_torch]

    @cached_property
    def system_includes(self) -> list[str]:
        folders = [*(self.context.torch.include_dirs if self.is_pinned else ())]
        folders += [python_headers()] if self.uses_torch else []
        folders += [root / name for root in self._cuda_roots for name in ("include", "include/cccl")]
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

    # Linking.

    @cached_property
    def _library_dirs(self) -> list[Path]:
        folders = [
            *map(Path, self.native.library_dirs),
            *([self.context.torch.folder / "lib"] if self.uses_torch else []),
        ]
        folders += [root / name for name in ("lib64", "lib", "lib64/stubs", "lib/stubs") for root in self._cuda_roots]
        return [folder for folder in folders if folder.is_dir()]

    def _library(self, name: str) -> Path | None:
        """The file of the library `name`. pip's CUDA libraries have only their versioned names."""
        for folder in self._library_dirs:
            for path in (folder / f"lib{name}.so", folder / f"lib{name}.a"):
                if path.is_file():
                    return path
        versioned = (path for folder in self._library_dirs for path in sorted(folder.iterdir()))
        return next((path for path in versioned if path.name.startswith(f"lib{name}.so.")), None)

    def _library_flags(self, names: Iterable[str]) -> list[str]:
        flags = [f"-L{self.context.reach(str(folder))}" for folder in self._library_dirs]
        for name in names:
            path = self._library(name)
            flags.append(f"-l:{path.name}" if path else f"-l{name}")
        return flags

    @property
    def own_libraries(self) -> list[str]:
        """The libraries in `library-dirs`, which are inputs of the link."""
        found = filter(None, map(self._library, self.native.libraries))
        return [str(path) for path in found if str(path.parent) in self.native.library_dirs]

    @property
    def needs_portable_runtime(self) -> bool:
        return self.extension.is_portable and self.native.uses.libtorch and self.extension.has_host_code

    @property
    def needs_driver(self) -> bool:
        """Whether the link names libcuda, which a machine with no GPU lacks."""
        return bool(self.context.nvcc) and ("cuda" in self.native.libraries or "-lcuda" in self.native.link_flags)

    def link(self) -> list[str]:
        """The linker's arguments that follow the objects."""
        names, nvcc = list(self.native.libraries), self.context.nvcc
        if not self.uses_torch:
            return [*self._library_flags(names), *self.native.link_flags, _HIDE_ARCHIVES]
        if nvcc and self.native.relocatable and self.extension.has_own_module:
            names.append("cudadevrt")
        if self.is_pinned:
            names += _TORCH_CUDA_LIBRARIES if nvcc and self.context.torch.cuda else ()
            return [*self._library_flags(names), *words_of("LDFLAGS"), *self.native.link_flags]
        # With a CUDA runtime of its own, the library does not depend on that of torch.
        names = [*(["cudart_static"] if nvcc else []), *(name for name in names if name != "cudart"), "torch_cpu"]
        if self.context.torch.cuda:
            names.append("torch_cuda")  # which only sources that call the stable ABI's CUDA functions come to need
        flags = [*self._library_flags(names), *words_of("LDFLAGS"), *self.native.link_flags]
        flags += [_HIDE_ARCHIVES, f"-Wl,--version-script={portable.EXPORTS}"]
        return [*flags, *(portable.RUNTIME_LINK_FLAGS if self.needs_portable_runtime else ())]

    def library_search(self) -> Search | None:
        """How to track the user's libraries, if any. torch's and CUDA's are large, so their versions stand for them."""
        named = [*(words_of("LDFLAGS") if self.uses_torch else ()), *self.native.link_flags]
        if not (named or self.native.libraries):
            return None
        roots = [*self._cuda_roots, *([self.context.torch.folder] if self.uses_torch else [])]
        ignored = tuple(
            f"{self.context.reach(str(each))}/" for each in self._library_dirs if set(each.parents) & {*roots}
        )
        return Search((*self._library_flags(self.native.libraries), *named), self.context.cxx.command, ignored=ignored)

    def device_link(self, archs: Iterable[Arch]) -> list[str]:
        archives = [str(path) for path in map(self._library, self.native.libraries) if path and path.suffix == ".a"]
        reached = [f"{self.context.reach(str(path.parent))}/{path.name}" for path in map(Path, archives)]
        folders = [f"-L{self.context.reach(str(folder))}" for folder in self._library_dirs]
        return [*self.context.nvcc_program, *gencode_flags(archs), "-dlink", *folders, *reached]


def _is_early(name: str, value: str) -> bool:
    return is_for_system_headers(name) and re.fullmatch(r"\w*", value) is not None
