"""Finds the strides that an entry point passes to a bare kernel, which may then get tensors that are not contiguous."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from contextlib import suppress

from kbuild.compiler.ir.types import MAX_RANK
from kbuild.compiler.options import Located


def strides_in(expression: Located) -> list[tuple[str, int]]:
    """The tensor and the dimension of each `t.stride(i)` whose `i` is a literal."""
    found = []
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError):  # which binding it will report
        for node in ast.walk(ast.parse(" ".join(expression.text.split()), mode="eval")):
            match node:
                case ast.Call(ast.Attribute(owner, "stride"), [ast.Constant(int(dimension))]):
                    found.append((ast.unparse(owner), dimension))
                case ast.Call(ast.Attribute(owner, "stride"), [ast.UnaryOp(ast.USub(), ast.Constant(int(dimension)))]):
                    found.append((ast.unparse(owner), -dimension))
    return found


def stride_masks(expressions: Iterable[Located]) -> dict[str, int]:
    """For each tensor, the `known_strides` of common/bare.h: bit `MAX_RANK + i` is for `stride(i)`."""
    masks: dict[str, int] = {}
    for expression in expressions:
        for tensor, dimension in strides_in(expression):
            if -MAX_RANK <= dimension < MAX_RANK:
                masks[tensor] = masks.get(tensor, 0) | 1 << MAX_RANK + dimension
    return masks
