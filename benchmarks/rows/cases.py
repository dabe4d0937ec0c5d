"""Plain functions over rows of bfloat16. `measure.py --operator --folder` checks and times them.

A case's name is its source's, a colon and the width.
"""

import runpy
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

_COMMON = runpy.run_path(str(Path(__file__).parents[1] / "workloads" / "cases.py"))
Case, operator = _COMMON["Case"], _COMMON["operator"]
WIDTHS = (96, 768, 1001, 4096, 131072)


def _rows(width: int, n: int) -> torch.Tensor:
    return torch.randn(max(4 * n // width, 2), width).bfloat16()


def layer_norm(width: int, n: int) -> Case:
    def reference(x, weight, bias):
        return {"result": F.layer_norm(x, x.shape[1:], weight, bias)}

    args = {"x": _rows(width, n), "weight": torch.randn(width).bfloat16(), "bias": torch.randn(width).bfloat16()}
    return operator(args, {"outputs": {"result": "x.shape"}}, reference, ("x", "weight", "bias"))


def softmax(width: int, n: int) -> Case:
    def reference(x):
        return {"result": x.softmax(1)}

    return operator({"x": _rows(width, n)}, {"outputs": {"result": "x.shape"}}, reference, ("x",))


def cross_entropy(width: int, n: int) -> Case:
    def reference(logits, label):
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return {"result": F.cross_entropy(wide, label, reduction="none")}

    logits = _rows(width, n)
    return operator({"logits": logits, "label": torch.randint(width, (len(logits),))}, {}, reference, ("logits",))


CASES = {
    f"{make.__name__}:{width}": partial(make, width)
    for make in (layer_norm, softmax, cross_entropy)
    for width in WIDTHS
}
