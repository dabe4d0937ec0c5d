"""What number, character and string tokens mean."""

from __future__ import annotations

import math
import re
import sys

from kbuild.compiler.ir import types
from kbuild.compiler.ir.numbers import Number, integer_range
from kbuild.compiler.ir.types import INT, INT64, UINT, UINT64, Scalar
from kbuild.compiler.syntax.lexer import Token
from kbuild.diagnostics import error, not_utf8

_INTEGER = re.compile(r"(0x[\da-f]+|0b[01]+|0[0-7]*|[1-9]\d*)(u?(?:l{0,2}|z)|(?:l{1,2}|z)u)", re.ASCII)
_FLOAT = re.compile(r"(0x.*p[+-]?\d+|(?:\d+(?:\.\d*)?|\.\d+)(?:#inf|e[+-]?\d+)?)(|f|h|hf|fh|l|lf|fl)", re.ASCII)
_ESCAPE = re.compile(r"\\([xu]\{[\da-fA-F]{1,8}}|x[\da-fA-F]{1,2}|u[\da-fA-F]{4}|U[\da-fA-F]{8}|[0-7]{1,3}|[\s\S])")
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "a": "\a", "b": "\b", "f": "\f", "v": "\v", "\n": ""}


def number(token: Token) -> tuple[Number, Scalar | None]:
    """A number token's value and type. A float with no suffix has no type yet."""
    if token.kind == "char":
        character = string(token)
        if len(character) != 1:
            raise error("a character literal holds one character", token.span)
        return ord(character), INT
    text = token.text.lower().replace("_", "")
    match = _INTEGER.fullmatch(text)
    if match:
        return _integer(match[1], match[2], token)
    match = _FLOAT.fullmatch(text)
    if match and (match[2] or not match[1].isdigit()):
        digits, suffix = match.groups()
        type = types.HALF if "h" in suffix else types.DOUBLE if "l" in suffix else types.FLOAT if suffix else None
        try:
            return (float.fromhex(digits) if "x" in digits else float(digits.rpartition("#")[2])), type
        except OverflowError:
            return math.inf, type
        except ValueError:
            pass
    raise error(f"`{token.text}` is not a valid number", token.span)


def _integer(digits: str, suffix: str, token: Token) -> tuple[int, Scalar]:
    base = {"0x": 16, "0b": 2}.get(digits[:2], 8 if digits[0] == "0" else 10)
    value = int(digits, base) if len(digits) < 100 else 1 << 64
    fitting = [INT, INT64, UINT64] if base == 10 else [INT, UINT, INT64, UINT64]
    if "u" in suffix:
        fitting = [UINT, UINT64]
    if "ll" in suffix or "z" in suffix:  # in Slang, one `l` changes nothing
        fitting = [type for type in fitting if type.bits == 64]
    for type in fitting:
        if value in integer_range(type):
            return value, type
    raise error("this number does not fit in 64 bits", token.span)


def string(token: Token) -> str:
    if "\ufffd" in token.text:
        raise not_utf8(token.span)
    if token.text[0] == "R":
        return token.text[token.text.index("(") + 1 : token.text.rindex(")")]
    return _ESCAPE.sub(_unescape, token.text[1:-1])


def _unescape(match: re.Match[str]) -> str:
    code = match[1]
    if code[0] in "01234567":
        return chr(int(code, 8))
    if len(code) == 1:
        return _ESCAPED.get(code, code)
    point = int(code[1:].strip("{}"), 16)
    return chr(point) if point < 0xD800 or 0xE000 <= point <= sys.maxunicode else "\ufffd"
