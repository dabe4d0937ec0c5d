"""What a device emitter tells the host emitter."""

from __future__ import annotations

from typing import NamedTuple

from kbuild.compiler.ir.nodes import Function


class FaultSite(NamedTuple):
    """An access that a checked build watches. `kb::Fault::site` indexes a kernel's list of them."""

    subject: str  # the tensor, array or groupshared variable, as the user named it
    location: str  # file:line:column


class DeviceKernel(NamedTuple):
    """On CUDA, an `extern "C" __global__` of the kernel's parameters, and then a `kb::Fault*` if it has fault sites.

    On the CPU, an `extern "C" kb::CpuKernel`.
    """

    symbol: str
    fault_sites: tuple[FaultSite, ...] = ()


class Unavailable(NamedTuple):
    reason: str  # with the file and line of the cause


class DeviceCode(NamedTuple):
    text: str | None  # None if no kernel is available
    kernels: dict[Function, DeviceKernel | Unavailable]  # by the kernels of the module that was given
