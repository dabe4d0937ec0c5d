"""Which of a file's kernels get variants. The smaller a kernel, the more they tend to gain, and the less they cost."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate

from kbuild.compiler.ir.nodes import Function
from kbuild.compiler.optimise.canonical import MAX_OPS
from kbuild.compiler.options import is_forward_mode
from kbuild.compiler.passes.inline import inlined_sizes

MAX_OPS_A_FILE = 50_000


def within_budget(kernels: Iterable[Function]) -> set[Function]:
    size = inlined_sizes()
    ordered = sorted(kernels, key=lambda kernel: (is_forward_mode(kernel.name), size(kernel)))
    totals = accumulate(size(kernel) if size(kernel) <= MAX_OPS else 0 for kernel in ordered)  # the rest never get any
    return {kernel for kernel, total in zip(ordered, totals, strict=True) if total <= MAX_OPS_A_FILE}
