"""What the kernel of a plain function says about its tensors, through the type of its last parameter.

Until `passes/batching.py`, such a kernel is written for one position, and each tensor is that position's slice.
"""

from __future__ import annotations

from typing import NamedTuple

from kbuild.compiler.ir import types
from kbuild.compiler.ir.nodes import Function
from kbuild.compiler.ir.types import INT64, UINT, Derivative, Field, Struct

MAX_DIMENSIONS = 4  # the leading ones that one launch walks; `kb::max_launch_dimensions`
SIZES, COUNT, FIRST, STEPS, MULTIPLIERS, SHIFTS = range(6)


class Slice(NamedTuple):
    """The part of a tensor that one position sees."""

    rank: int | None  # None for a `uniform` view, which every position sees whole
    shape: tuple[int, ...] | None = None  # where the tensor stands for a value, and not for a view
    type_name: str = ""  # of that value
    derivative: Derivative = Derivative.LOST  # of that value
    is_sum: bool = False  # many positions add to each of its slices


class Positions(Struct):
    """The positions of one launch, as `kb::Positions`. The runtime fills it in."""

    def __init__(self) -> None:
        sizes, steps = types.array(UINT, MAX_DIMENSIONS), types.array(INT64, MAX_DIMENSIONS)
        fields = Field("sizes", sizes), Field("count", UINT), Field("first", INT64), Field("steps", steps)
        super().__init__("Positions", (*fields, Field("multipliers", sizes), Field("shifts", sizes)))
        self.slices: dict[tuple[int, ...], Slice] = {}  # by the path of each tensor, gradients too
        self.results: list[str] = []  # the parameters that stand for the function's result and its `out` values
        self.seed: str | None = None  # the parameter that stands for its `Random`
        # By tensor name and dimension: the constant, and the other sizes, past all of which the function uses nothing.
        self.extents: dict[tuple[str, int], tuple[int, list[tuple[str, int]]]] = {}
        # Of a tangent kernel: the primal's, and for each parameter the position of the one whose slices it has.
        self.model: tuple[Positions, dict[int, int]] | None = None

    def mirrored(self, parameters: dict[int, int], results: list[str]) -> Positions:
        mirror = Positions()
        mirror.model, mirror.results, mirror.seed = (self, parameters), results, self.seed
        return mirror

    def follow_model(self) -> None:
        assert self.model
        model, parameters = self.model
        self.slices = {
            (own, *rest): each
            for own, theirs in parameters.items()
            for (first, *rest), each in model.slices.items()
            if first == theirs
        }

    @property
    def dimensions(self) -> int:
        """How many leading dimensions the kernel walks. Only elementwise work gains from a fourth."""
        widest = max((each.rank or 0 for each in self.slices.values()), default=0)
        return min(MAX_DIMENSIONS - 1, types.MAX_RANK - widest) if widest else MAX_DIMENSIONS

    @property
    def has_views(self) -> bool:
        return any(each.shape is None for each in self.slices.values())

    @property
    def sums(self) -> list[tuple[int, ...]]:
        return [path for path, each in self.slices.items() if each.is_sum]

    def is_shared(self, path: tuple[int, ...]) -> bool:
        return self.slices[path].rank is None


def positions_of(kernel: Function) -> Positions | None:
    """None unless it is a plain function's kernel, or its entry point."""
    return next((each.type for each in kernel.parameters if isinstance(each.type, Positions)), None)
