"""Ops that exist only between the passes that prepare a kernel and its printer."""

from __future__ import annotations

from typing import NamedTuple

from kbuild.compiler.ir import rules
from kbuild.compiler.ir.nodes import Effect, OpKind
from kbuild.compiler.ir.types import UINT


class Reported(NamedTuple):
    """The attribute of `check_index`."""

    site: int
    stops: bool  # whether a thread that fails it goes no further

    def __repr__(self) -> str:
        return f"site {self.site}"


# The thread's place in its block, x first. On the CPU only.
THREAD_RANK = OpKind("thread_rank", rules.fixed([], UINT))
# (index, size), of one width: reports an index that is out of range.
CHECK_INDEX = OpKind("check_index", rules.scalars, Effect.WRITES)
# (int64 number of the warp's lanes that are here): a check that all are, until it becomes a `check_index`.
NEEDS_WARP = OpKind("needs_warp", rules.scalars, Effect.WRITES)
# (pointer): reports a race if it is into groupshared memory. The attribute is the site and the kind of access.
CHECK_RACE = OpKind("check_race", rules.terminator, Effect.WRITES)
