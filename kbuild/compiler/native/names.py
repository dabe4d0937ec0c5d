"""The C++ names that a manifest's entry points ask for. Light enough for a no-op build to import."""

from __future__ import annotations

import re
from collections.abc import Iterable

from kbuild.compiler.options import EntryPoint

C_TYPES = {
    "float32": "float",
    "float64": "double",
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "float8_e4m3fn": "__nv_fp8_e4m3",
    "float8_e5m2": "__nv_fp8_e5m2",
    "bool": "bool",
    **{f"{kind}{bits}": f"{kind}{bits}_t" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
_TORCH_TYPES = C_TYPES | {"float16": "c10::Half", "bfloat16": "c10::BFloat16"}
_PLACEHOLDER = re.compile(r"\b(T|scalar_t)\b")


def cpp_name(text: str, dtype: str | None) -> str:
    """The C++ name of a function's instance for a dtype.

    `T` stands for the dtype's type, and a name with no template arguments gets that as its one. `scalar_t` stands for
    torch's type, which differs for the 16-bit floats. Of several dtypes, each stands for the whole list.
    """
    name = " ".join(text.split())
    if dtype is None:
        return name

    def spelled(placeholder: re.Match[str]) -> str:
        return ", ".join((C_TYPES if placeholder[0] == "T" else _TORCH_TYPES)[each] for each in dtype.split(","))

    return _PLACEHOLDER.sub(spelled, name if "<" in name else f"{name}<T>")


def takes_dtype(text: str) -> bool:
    return "<" not in text or _PLACEHOLDER.search(text) is not None


def dtypes_of(entry_point: EntryPoint) -> list[str | None]:
    return [dtype.text for dtype in entry_point.dtypes] or [None]


def wanted_names(entry_points: Iterable[EntryPoint], for_cuda: bool) -> tuple[tuple[str, str], ...]:
    """The C++ names to look for, each paired with its entry point's `kernel`, which may turn out to be in Slang."""
    wanted: dict[tuple[str, str], None] = {}
    for entry_point in entry_points:
        parts = filter(None, (entry_point, entry_point.backward))
        for named in filter(None, (part.kernel if for_cuda else part.cpu for part in parts)):
            wanted |= {(entry_point.kernel.text, cpp_name(named.text, dtype)): None for dtype in dtypes_of(entry_point)}
        if for_cuda:
            wanted |= {(entry_point.kernel.text, cpp_name(each.text, None)): None for each in entry_point.constants}
    return tuple(wanted)
