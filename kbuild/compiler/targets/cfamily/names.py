"""Users' names and strings, made safe for C++.

Generated code qualifies every type and function (`slang::`, `kb::`, `::`), so a name can clash only with a keyword, a
macro, or one of the few names that printers spell bare.
"""

from __future__ import annotations

import re
from collections import Counter

from kbuild.diagnostics import Span

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class compl
    concept const consteval constexpr constinit const_cast continue co_await co_return co_yield decltype default delete
    do double dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable
    namespace new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast
    requires restrict return short signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true try typedef typeid typename typeof union unsigned using virtual void volatile wchar_t while
    xor xor_eq
"""
# Only macros without parameters matter to variables, but functions meet the others too.
_LOWER_CASE_MACROS = """
    alloca assert assert_perror be16toh be32toh be64toh errno htobe16 htobe32 htobe64 htole16 htole32 htole64 i386
    isalnum_l isalpha_l isascii isascii_l isblank_l iscntrl_l isdigit_l isgraph_l islower_l isprint_l ispunct_l
    isspace_l issubnormal isupper_l isxdigit_l le16toh le32toh le64toh linux math_errhandling offsetof stderr stdin
    stdout strdupa strndupa toascii toascii_l unix va_arg va_copy va_end va_start
"""
_SPELLED_BARE = "kb slang threadIdx blockIdx blockDim gridDim warpSize"
_RESERVED = frozenset(f"{_KEYWORDS} {_LOWER_CASE_MACROS} {_SPELLED_BARE}".split())
# NAN, INT_MAX, M_PIf, L_tmpnam, cudaStreamDefault.
_LOOKS_LIKE_MACRO = re.compile(r"[A-Z][A-Z0-9]{2,}$|[A-Z][A-Z0-9]*_|cuda[A-Z]|CU|kb_")
_MAX_LENGTH = 96


def identifier(name: str) -> str:
    """A C++ name that resembles `name`. It neither starts with `_` nor holds `__`, as the implementation's names do."""
    spelled = "".join(letter if letter.isascii() else f"u{ord(letter):04x}" for letter in name[:_MAX_LENGTH])
    word = "_".join(re.findall("[A-Za-z0-9]+", spelled))
    if not word[:1].isalpha():
        word = f"v{word}"
    return f"{word}_" if word in _RESERVED or _LOOKS_LIKE_MACRO.match(word) else word


class Names:
    """One scope's identifiers."""

    def __init__(self, *taken: str) -> None:
        self._taken = set(taken)
        self._repeats: Counter[str] = Counter()

    def claim(self, wanted: str | None) -> str:
        """A new name: `wanted` if it is safe and free, or a temporary's if there is none."""
        stem = identifier(wanted).removesuffix("_") + "_" if wanted else "t"
        name = identifier(wanted) if wanted else None
        while name is None or name in self._taken:
            self._repeats[stem] += 1
            name = f"{stem}{self._repeats[stem]}"
            if wanted and _LOOKS_LIKE_MACRO.match(name):
                name += "_"
        self._taken.add(name)
        return name


_ESCAPES = {ord("\n"): "\\n", ord("\t"): "\\t", ord('"'): '\\"', ord("\\"): "\\\\", ord("?"): "\\?"}


def string_literal(text: str) -> str:
    """Plain ASCII that C++ reads as `text` in UTF-8."""
    encoded = text.encode(errors="surrogateescape")
    return '"' + "".join(_ESCAPES.get(b) or (chr(b) if 32 <= b < 127 else f"\\{b:03o}") for b in encoded) + '"'


def line_directive(span: Span) -> str:
    name = span.source.name.replace('"', "'")  # ptxas takes no quotation mark, even escaped
    return f"#line {span.line} {string_literal(name)}"
