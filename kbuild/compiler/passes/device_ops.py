"""Ops that exist only between the passes that prepare a kernel and its printer."""

from __future__ import annotations

from typing import Literal, NamedTuple

from kbuild.compiler.ir import rules
from kbuild.compiler.ir.nodes import Effect, OpKind
from kbuild.compiler.ir.types import BOOL, INT64, UINT


class FaultSite(NamedTuple):
    """An access that a checked build watches. `kb::Fault::site` indexes a kernel's list of them."""

    subject: str  # the tensor, array or groupshared variable, as the user named it
    location: str  # file:line:column


class Bound(NamedTuple):
    site: int
    dimension: int


class Access(NamedTuple):
    site: int
    kind: Literal["read", "write", "atomic"]


# The thread's place in its block, x first. On the CPU only.
THREAD_RANK = OpKind("thread_rank", rules.fixed([], UINT))
# (index, size): whether the index is in range. If not, records a fault at the attribute, a Bound.
CHECK_INDEX = OpKind("check_index", rules.fixed([INT64, INT64], BOOL), Effect.WRITES)
# A pointer to memory of the attribute's type that nothing depends on.
SPARE = OpKind("spare", rules.variable)
# (pointer): records a fault if it is into groupshared memory and the attribute, an Access, races. On the CPU only.
CHECK_RACE = OpKind("check_race", rules.terminator, Effect.WRITES)
