"""What a device emitter tells the host emitter."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from kbuild.compiler.indices.terms import Term
from kbuild.compiler.ir.nodes import Function
from kbuild.compiler.optimise.cuda.replicas import Sharing
from kbuild.diagnostics import Remark

if TYPE_CHECKING:  # the binding step need not import it
    from kbuild.compiler.bounds.verdict import Verdict


class TensorLayout(NamedTuple):
    """The layout that a variant needs of one tensor: `kb::host::TensorLayout`, field for field."""

    offset: int
    element_size: int
    written: bool
    alignment: int
    pitch_alignment: int
    stride: tuple[int, ...]
    sharing: Sharing
    aliases: int


class Teams(NamedTuple):
    """`kb::host::Teams`."""

    width: Term | None = None
    elements: int = 0
    most: int = 0
    may_span_blocks: bool = False


class DeviceVariant(NamedTuple):
    """What a CUDA variant needs of a launch: the part of `kb::host::Variant` that the optimiser decides."""

    symbol: str
    tensors: tuple[TensorLayout, ...]
    suits: Term | None
    threads: tuple[Term | None, ...]
    divisors: tuple[Term, ...]
    teams: Teams
    slots: int
    tile: tuple[int, ...]
    least: tuple[int, ...]
    most: tuple[int, ...]
    fewest_threads: int
    persistent: bool
    reorders: bool
    shared_bytes: int
    room: tuple[int, int, int]
    bundle_capacity: int  # of the kernel `bundled_SYMBOL`; 0 if there is none


class DeviceKernel(NamedTuple):
    """A kernel that has been printed for one back end.

    On CUDA it is an `extern "C" __global__` of the kernel's parameters, and then a pointer for its faults.
    On the CPU it is an `extern "C" kb::CpuKernel`.
    """

    symbol: str
    verdict: Verdict | None = None
    variants: tuple[DeviceVariant, ...] = ()  # on CUDA; the CPU's code chooses for itself
    shared_bytes: int = 0  # of dynamic shared memory, on CUDA
    has_thread_replicas: bool = False  # on CUDA


class Unavailable(NamedTuple):
    reason: str  # with the file and line of the cause


class DeviceCode(NamedTuple):
    text: str | None  # None if no kernel is available
    kernels: dict[Function, DeviceKernel | Unavailable]  # by the kernels of the module that was given
    remarks: tuple[Remark, ...] = ()
