"""The flags and the libraries that link a module with hand-written sources."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from kbuild.engine.probes import words_of
from kbuild.engine.steps import Search
from kbuild.plan.compile_flags import cuda_roots
from kbuild.plan.context import Context
from kbuild.plan.extension import Extension
from kbuild.plan.portable import steps as portable
from kbuild.toolchain.archs import Arch, gencode_flags

_TORCH_CUDA_LIBRARIES = ("cudart", "c10_cuda", "torch_cuda")
_HIDE_ARCHIVES = "-Wl,--exclude-libs,ALL"


class LinkFlags:
    def __init__(self, context: Context, extension: Extension) -> None:
        self.context, self.extension, self.native = context, extension, extension.native.for_source(None)
        self.uses_torch = extension.needs_torch
        self._cuda_roots = cuda_roots(context, extension)
        self._own_flags = [*(words_of("LDFLAGS") if self.uses_torch else ()), *self.native.link_flags]

    @cached_property
    def _library_dirs(self) -> list[Path]:
        folders = list(map(Path, self.native.library_dirs))
        if self.uses_torch:
            folders.append(self.context.torch.folder / "lib")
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

    def _folder_flags(self) -> list[str]:
        return [f"-L{self.context.reach(str(folder))}" for folder in self._library_dirs]

    def _library_flags(self, names: Iterable[str]) -> list[str]:
        flags = self._folder_flags()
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

    def after_objects(self) -> list[str]:
        """The linker's arguments that follow the objects."""
        names, nvcc = list(self.native.libraries), self.context.nvcc
        if not self.uses_torch:
            return [*self._library_flags(names), *self._own_flags, _HIDE_ARCHIVES]
        if nvcc and self.native.relocatable and self.extension.has_own_module:
            names.append("cudadevrt")
        if self.extension.abi == "torch":
            names += _TORCH_CUDA_LIBRARIES if nvcc and self.context.torch.cuda else ()
            return [*self._library_flags(names), *self._own_flags]
        # With a CUDA runtime of its own, the library does not depend on that of torch.
        names = [*(["cudart_static"] if nvcc else []), *(name for name in names if name != "cudart"), "torch_cpu"]
        if self.context.torch.cuda:
            names.append("torch_cuda")  # which only sources that call the stable ABI's CUDA functions come to need
        flags = [*self._library_flags(names), *self._own_flags]
        flags += [_HIDE_ARCHIVES, f"-Wl,--version-script={portable.EXPORTS}"]
        return [*flags, *(portable.RUNTIME_LINK_FLAGS if self.needs_portable_runtime else ())]

    def library_search(self) -> Search | None:
        """How to track the user's libraries, if any. torch's and CUDA's are large, so their versions stand for them."""
        if not (self._own_flags or self.native.libraries):
            return None
        roots = [*self._cuda_roots, *([self.context.torch.folder] if self.uses_torch else [])]
        ignored = tuple(
            f"{self.context.reach(str(each))}/" for each in self._library_dirs if set(each.parents) & {*roots}
        )
        words = (*self._library_flags(self.native.libraries), *self._own_flags)
        return Search(words, self.context.cxx.command, ignored=ignored)

    def device_link(self, archs: Iterable[Arch]) -> list[str]:
        """nvcc and its flags for linking relocatable device code, without the inputs or the output."""
        archives = [path for path in map(self._library, self.native.libraries) if path and path.suffix == ".a"]
        reached = map(self.context.reach_file, archives)
        return [*self.context.nvcc_program, *gencode_flags(archs), "-dlink", *self._folder_flags(), *reached]
