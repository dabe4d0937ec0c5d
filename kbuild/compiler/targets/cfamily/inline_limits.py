"""Stops C++ compilers from inlining without end.

nvcc inlines every call, and g++ every forced one. Forty functions that each call the last twice would never compile.
"""

from __future__ import annotations

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function

_HARMLESS_OPS = 1000
_MAX_GROWTH = 4  # of one function, over all the code that came before it


class Growth:
    def __init__(self) -> None:
        self._inlined_sizes: dict[Function, int] = {}
        self._total = 0

    def must_stay_a_call(self, function: Function) -> bool:
        """Whether a function must not be inlined. Ask once of each, after its callees."""
        sizes = [self._inlined_sizes[op.attribute] if op.kind is ops.CALL else 1 for op in function.body.walk()]
        self._total += len(sizes)
        stays = function.inline is False or sum(sizes) > max(_HARMLESS_OPS, _MAX_GROWTH * self._total)
        self._inlined_sizes[function] = 1 if stays else sum(sizes)
        return stays
