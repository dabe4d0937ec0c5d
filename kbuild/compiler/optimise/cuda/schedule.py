"""A schedule: every choice that makes one variant of a kernel. choose.py makes them, and variants.py applies them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.indices.launch import AXES
from kbuild.compiler.indices.ranges import MAX_BLOCK
from kbuild.compiler.indices.terms import Term
from kbuild.compiler.ir.types import WARP
from kbuild.compiler.optimise.cuda.layouts import Layout
from kbuild.compiler.optimise.cuda.replicas import Sharing
from kbuild.compiler.optimise.form import Form

WARPS = 4  # in a block of a tiled variant, whose shape is (WARP, WARPS)
LARGEST_FUSED_BLOCK = 256  # whose threads may each have all the registers that there are


class Tiling(NamedTuple):
    axes: tuple[int, ...]  # of the launch that the kernel uses; a warp lies along the first
    lanes: tuple[int, int]  # how many of the user's threads each thread runs, along the first two

    @property
    def tile(self) -> dict[int, int]:
        """How many of the user's threads a block runs, along each axis."""
        along, across = WARP * self.lanes[0], WARPS * self.lanes[1]
        return dict(zip(self.axes, (along, across, 1) if self.axes[1:] else (along * WARPS,), strict=False))


class Team(NamedTuple):
    """What the host needs to choose how many threads share each of the user's."""

    width: Term  # of the longest row
    most: int  # threads in a block
    may_span_blocks: bool
    rows: dict[int, Term]  # along each axis where a guard tells how many of the user's threads have work


class Rows(NamedTuple):
    """How a variant walks along rows: by teams, or else in the user's own blocks."""

    body: Form  # with slots, and with its loops over a row marked
    slots: int
    batch: int  # iterations of such a loop
    kept: bool  # one batch is the whole of each
    columns: list[TensorPath]  # that each thread sums in registers over all of its rows
    team: Team | None

    @property
    def share(self) -> int:
        """The elements of a row that a team's thread should take. Fewer would not pay for its sums over the team."""
        return self.slots * self.batch if self.kept else max(self.slots * self.batch, 32)


@dataclass(frozen=True)
class Schedule:
    name: str
    form: Form
    layouts: dict[TensorPath, Layout]
    tables: list[TensorPath]  # that each block sums in a copy of its own, where they are small
    sharing: dict[TensorPath, Sharing]  # of the tensors that the host may give replicas of
    persistent: bool  # launch only as many blocks as can run at once
    prefetches: bool = False
    loads_ahead: bool = False  # in loops that store as they go
    tiling: Tiling | None = None  # None keeps the user's blocks
    interior: Form | None = None  # what a tiled variant's warps run when all of their threads pass its guards
    fewest_threads: int = 0
    rows: Rows | None = None
    held: Sequence[TensorPath] = ()  # whose terms a persistent thread holds for as long as their address stays
    has_layers: bool = False  # which it runs on the tensor cores
    is_pipelined: bool = False  # it fetches its loops' tiles ahead

    @property
    def team(self) -> Team | None:
        return self.rows.team if self.rows else None

    @property
    def most_threads(self) -> int | None:
        """In a block, where that is not simply the user's."""
        if self.rows:
            return self.team.most if self.team else MAX_BLOCK // self.rows.slots
        return WARP * WARPS if self.tiling else LARGEST_FUSED_BLOCK if self.has_layers else None

    @property
    def has_whole_warps(self) -> bool:
        """Whether its blocks are sure to have no partial warp."""
        return bool(self.tiling or self.rows or self.has_layers or self.is_pipelined)

    @property
    def flat_axes(self) -> set[int]:
        """The axes along which the launch must have one thread."""
        return set(AXES) - self.form.facts.axes if self.tiling or self.team or self.form.private else set()

    def __str__(self) -> str:
        names = {path: layout.use.name for path, layout in self.layouts.items()}
        choices = {
            "axes and lanes": self.tiling and tuple(self.tiling),
            "slots and batch": self.rows and (self.rows.slots, self.rows.batch),
            "columns": self.rows and [names[path] for path in self.rows.columns],
            "strides": {names[path]: layout.strides for path, layout in self.layouts.items() if layout.strides},
            "in place": [names[path] for path, layout in self.layouts.items() if layout.aliases],
            "private": [names[path] for path in sorted(self.form.private)],
            "tables": [names[path] for path in self.tables],
            "replicas": [names[path] for path in self.sharing],
            "persistent": self.persistent,
            "prefetches": self.prefetches,
            "loads ahead": self.loads_ahead,
            "fewest threads": self.fewest_threads,
        }
        return f"{self.name}: {'; '.join(f'{name} {choice}' for name, choice in choices.items() if choice)}"
