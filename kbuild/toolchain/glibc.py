"""Keeps a library that is built on a new system loadable on an old one.

glibc and the C++ library give a function a new version when they rewrite it (`exp` in 2.29) or move it
(`pthread_once` in 2.34), and keep the old one too. A linker would pick the newest.

Generated code needs only libm, so a header makes it ask for the old versions. Hand-written code and CUDA's static
runtime need much more, so they are linked against stubs of the libraries as manylinux_2_28 has them.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from kbuild import runtime
from kbuild.engine.probes import ask
from kbuild.toolchain.cxx import Compiler
from kbuild.toolchain.stubs import Symbol, versioned_symbols, write_stub

# The newest versions that manylinux_2_28 allows, which is what torch's own wheels need.
BASELINE = {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)}

_RETYPED = re.compile("totalorder|u?fromfp")  # their old versions have other signatures
_STUBS = (
    *("libstdc++.so.6", "libm.so.6", "libmvec.so.1", "libgcc_s.so.1"),
    *("libpthread.so.0", "libdl.so.2", "librt.so.1", "libc.so.6"),
)
# Where the baseline has the functions that later moved into libc.
_OLD_HOMES = {
    "libpthread.so.0": re.compile(r"_*(pthread|sem|thrd|mtx|cnd|tss)_|call_once"),
    "libdl.so.2": re.compile(r"dl"),
    "librt.so.1": re.compile(r"(aio|lio|mq|shm|timer)_"),
}
_NEWER_FUNCTIONS = "newer_functions.o"


def is_in_baseline(version: str) -> bool:
    family = version.rpartition("_")[0]
    return family not in BASELINE or _numbers(version) <= BASELINE[family]


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version.rpartition("_")[2])))


def _choices(symbols: Iterable[Symbol]) -> list[tuple[Symbol, Symbol]]:
    """For each name, the version to link with and the newest. The first is the newest that the baseline has, if any."""
    by_name: dict[str, list[Symbol]] = defaultdict(list)
    for symbol in sorted(symbols, key=lambda each: (each.name, _numbers(each.version or ""))):
        by_name[symbol.name].append(symbol)
    choices = []
    for name, known in by_name.items():
        old = [each for each in known if is_in_baseline(each.version or "") and not _RETYPED.match(name)]
        choices.append(((old or known)[-1], known[-1]))
    return choices


def baseline_header(cxx: Compiler) -> str:
    """A header that makes code ask for the baseline's version of each function of libm."""
    older = [chosen for chosen, newest in _choices(versioned_symbols(cxx, "libm.so.6")) if chosen != newest]
    return "".join(f'__asm__(".symver {name}, {name}@{version}");\n' for name, _, version in older)


def baseline_files(folder: str) -> list[str]:
    return [f"{folder}/{name}" for name in (_NEWER_FUNCTIONS, *_STUBS)]


def baseline_link_flags(folder: str, shares_cxx_library: bool = False) -> list[str]:
    """The linker's last arguments. The C++ library comes from this compiler's archive of it.

    Code whose exceptions pass through libtorch shares the system's, and takes only its newer parts from the archive.
    """
    newer, cxx_library, *others = baseline_files(folder)
    shared = [cxx_library] if shares_cxx_library else []
    return ["-nodefaultlibs", newer, *shared, f"-L{folder}", "-l:libstdc++.a", *others, "-lgcc", "-lc"]


def write_baseline(cxx: Compiler, folder: Path) -> None:
    """Writes `baseline_files`. A function that the baseline lacks keeps its version, and so raises the wheel's tag."""
    has_archive = Path(ask(*cxx.command, "-print-file-name=libstdc++.a").strip()).is_absolute()
    stubs: dict[str, dict[str, Symbol]] = {name: {} for name in _STUBS}
    for library in _STUBS:
        for chosen, newest in _choices(versioned_symbols(cxx, library)):
            if library == "libstdc++.so.6" and has_archive and not is_in_baseline(chosen.version or ""):
                continue
            homes = [home for home, names in _OLD_HOMES.items() if names.match(chosen.name)]
            has_moved = library == "libc.so.6" and chosen != newest and homes
            stubs[homes[0] if has_moved else library][chosen.name] = chosen
    for library, symbols in stubs.items():
        write_stub(cxx, folder / library, library, symbols.values())
    if not has_archive:  # a linker script in its place leads to the stub
        (folder / "libstdc++.a").write_text(f"INPUT({_STUBS[0]})\n")
    flags = ("-x", "c", "-O1", "-fPIC", "-fvisibility=hidden", "-ffunction-sections", "-fdata-sections")
    ask(*cxx.command, *flags, "-c", str(runtime.NEWER_FUNCTIONS), "-o", str(folder / _NEWER_FUNCTIONS))
