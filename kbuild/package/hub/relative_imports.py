"""Makes a package's imports of itself work under whatever name the package is imported."""

from __future__ import annotations

import ast
import io
import tokenize

_TOP_LEVEL_NAME = '__name__.partition(".")[0]'


def with_relative_imports(source: bytes, package: str, depth: int) -> bytes:
    """The text of a Python file that lies `depth` subpackages deep. Its lines keep their numbers.

    from demo.ops import gelu  ->  from .ops import gelu
    import demo.ops            ->  demo = __import__(__name__.partition(".")[0] + ".ops")
    """
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(source).readline)
        text = source.decode(encoding)
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return source  # it may be data, and otherwise its import will say what is wrong
    lines = text.encode().splitlines(keepends=True)  # the tree counts columns in bytes of UTF-8
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    for node in sorted(imports, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        replacement = _replacement(node, package, depth)
        if replacement:
            assert node.end_lineno
            first, last = node.lineno - 1, node.end_lineno - 1
            line = lines[first][: node.col_offset] + replacement.encode() + lines[last][node.end_col_offset :]
            lines[first : last + 1] = [line, *[b"\n"] * (last - first)]
    return b"".join(lines).decode().encode(encoding)


def _replacement(node: ast.Import | ast.ImportFrom, package: str, depth: int) -> str | None:
    if isinstance(node, ast.ImportFrom):
        top, _, inner = (node.module or "").partition(".")
        if node.level or top != package:
            return None
        return ast.unparse(ast.ImportFrom(inner or None, node.names, depth + 1))
    if all(alias.name.partition(".")[0] != package for alias in node.names):
        return None
    return "; ".join(_import(alias, package) for alias in node.names)


def _import(alias: ast.alias, package: str) -> str:
    top, dot, inner = alias.name.partition(".")
    if top != package:
        return ast.unparse(ast.Import([alias]))
    name = f'{_TOP_LEVEL_NAME} + "{dot}{inner}"' if inner else _TOP_LEVEL_NAME
    if alias.asname:
        return f'{alias.asname} = __import__({name}, fromlist=["__name__"])'
    return f"{package} = __import__({name})"
