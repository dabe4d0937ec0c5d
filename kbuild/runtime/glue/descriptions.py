"""What the build found out about an operator. The module that it generates holds these."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .arguments import Layout
from .unsigned import Unsigned

__all__ = ["Description", "Instance", "Layout", "OwnBackward", "Slot", "Unsigned"]

TANGENT = "__tangent"  # ends the name of a tangent kernel, and of each twin among its parameters


class Slot(NamedTuple):
    """One of the kernel's tensors. If it is a DiffTensorView, its gradient's index is the next."""

    name: str
    position: int  # among the operator's arguments, or its outputs
    index_in_kernel: int
    dtypes: tuple[str, ...]  # in each instance
    differentiable: bool = False
    mutated: bool = False
    is_read: bool = False
    saved: bool = False  # the backward kernel reads it
    saved_as_zeros: bool = False  # it is an output, of which the backward kernel needs the values that it started with
    no_gradient: str | None = None  # why it must not require grad
    no_tangent: str | None = None
    slice_rank: int | None = None  # how many dimensions one position of a plain function sees; None for all


class OwnBackward(NamedTuple):
    name: str  # of the backward kernel's entry point, or as `module:function`
    bound: tuple[str, ...] = ()  # the parameters whose values `Instance.outputs` gives after the outputs


class Instance(NamedTuple):
    """An operator's code for one dtype. A kernel that is not generic has only one."""

    entry_point: str
    kernel: str
    outputs: Callable[..., list[Any]]  # takes a device and the call's arguments, and allocates
    unsigned: tuple[Unsigned, ...] = ()


class Description(NamedTuple):
    name: str
    namespace: str
    registered_as: str
    parameters: tuple[Layout, ...]
    arguments: tuple[tuple[str, str], ...]  # the schema's types and names
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    slot_count: int
    instances: tuple[Instance, ...]
    # Takes what to call eagerly and what to call when compiling, and returns the function that users call.
    define: Callable[[Callable[..., Any], Callable[..., Any]], Any]
    # The positions of the tensors that may be numbers. The schema has a further argument for each one's number.
    numbers: tuple[int, ...]
    # The positions of the floats that may be NaN, with their values in the schema's last argument, as tensors.
    floats: tuple[int, ...]
    is_plain: bool
    seed: int | None  # the position of the tensor that stands for a `Random`
    own_backward: OwnBackward | None
    tangent: str | None  # the entry point from which its second derivatives come
