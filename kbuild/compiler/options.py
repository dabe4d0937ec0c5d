"""What the compiler is told. Light enough for a no-op build to import."""

from __future__ import annotations

from typing import Literal, NamedTuple

from kbuild.diagnostics import Span

Backend = Literal["cuda", "cpu"]
BACKENDS: tuple[Backend, ...] = ("cuda", "cpu")
BoundsChecks = bool | Literal["warn"]
DTYPES = (
    *("float32", "float64", "float16", "bfloat16", "int8", "int16", "int32", "int64"),
    *("uint8", "uint16", "uint32", "uint64", "bool", "float8_e4m3fn", "float8_e5m2"),
)
TANGENT = "__tangent"
STAGES = ("ast", "ir", "cuda", "cpu", "torch", "header", "block")


class Options(NamedTuple):
    defines: tuple[tuple[str, str], ...] = ()
    include_dirs: tuple[str, ...] = ()
    backends: tuple[Backend, ...] = BACKENDS
    checked: bool = False
    line_info: bool = False  # `#line` directives, which make a moved line recompile
    optimise: bool = True  # whether kernels get faster variants
    instances: tuple[tuple[str, str], ...] = ()  # a generic kernel's name, and its dtypes joined by commas
    entry_kernels: tuple[str, ...] = ()  # the names of those that entry points launch
    plain_functions: tuple[str, ...] = ()  # those of them whose entry points give no launch
    row_major: bool = False  # whether that is how matrices lie in memory, unless they are marked
    bounds_checks: BoundsChecks = True
    hand_derived: tuple[str, ...] = ()  # the entry kernels whose entry points all name a `backward` of their own
    second_order: tuple[str, ...] = ()  # and those that get a tangent kernel

    def is_entry_kernel(self, name: str) -> bool:
        """Whether an entry point launches the kernel, which may be an instance or a derivative."""
        return declared_name(name) in self.entry_kernels

    def needs_derivative(self, name: str) -> bool:
        """Whether an entry point takes its gradients from that kernel's generated derivative."""
        return self.is_entry_kernel(name) and declared_name(name) not in self.hand_derived

    @property
    def checks_bounds(self) -> bool:
        return bool(self.bounds_checks) or self.checked

    @property
    def is_tolerant(self) -> bool:
        """Whether a subscript out of range is only reported, while its load gives zero or its store is dropped."""
        return self.bounds_checks == "warn" and not self.checked

    @property
    def optimises(self) -> bool:
        """Whether the optimiser runs. A checked build runs the kernel as it was written."""
        return self.optimise and not self.checked


def instance_name(kernel: str, dtype: str) -> str:
    return f"{kernel}[{dtype}]"


def declared_name(name: str) -> str:
    """The kernel's name in the source, given that of an instance or a derivative."""
    return name.partition(".")[0].partition("[")[0]


def is_forward_mode(name: str) -> bool:
    """Whether it is the name of a kernel's `.fwd`."""
    return name.endswith(".fwd")


def tangent_name(name: str) -> str:
    """The name of the tangent kernel of a kernel or an instance, or that of a parameter's twin in it."""
    declared, bracket, dtypes = name.partition("[")
    return f"{declared}{TANGENT}{bracket}{dtypes}"


class BlockOptions(NamedTuple):
    kernel: str | None = None  # the only one to print
    size: int | None = None
    shape: tuple[int, ...] = ()  # of every tensor


class Located(NamedTuple):
    """A string from the manifest. Where `span.text` equals `text`, an error may point inside it."""

    text: str
    span: Span


class Output(NamedTuple):
    parameter: Located
    shape: Located | tuple[Located, ...]  # `x.shape`, or one expression a dimension


class EntryPoint(NamedTuple):
    """A manifest's entry point, its expressions still text. That of a kernel has `threads` or `grid`."""

    name: Located
    kernel: Located
    outputs: tuple[Output, ...] = ()
    threads: tuple[Located, ...] = ()
    grid: tuple[Located, ...] = ()
    block: tuple[Located, ...] = ()
    bind: tuple[tuple[Located, Located], ...] = ()  # (parameter, expression)
    require: tuple[Located, ...] = ()
    dtypes: tuple[Located, ...] = ()  # of a generic kernel: those of each instance, joined by commas
    fully_written: tuple[Located, ...] = ()  # outputs that need no zeros
    operator: str = ""  # its name in `torch.ops`, where that cannot be `name`
    backward: EntryPoint | None = None  # with no outputs; it has this one's launch unless it gives its own
    python_backward: Located | None = None  # as `module:function`
    second_derivative: Located | None = None  # the key that asks for it
    # Of a hand-written CUDA kernel:
    shared_memory: Located | None = None  # in bytes
    cpu: Located | None = None  # the C++ function that stands in for it
    optional: tuple[Located, ...] = ()  # pointers that take None
    constants: tuple[Located, ...] = ()  # `__constant__` variables, which become further parameters
    gradients: tuple[tuple[Located, Located], ...] = ()  # of a backward kernel: (forward parameter, its own)
    cooperative: bool = False

    @property
    def has_launch(self) -> bool:
        return bool(self.threads or self.grid)

    @property
    def has_own_backward(self) -> bool:
        return bool(self.backward or self.python_backward)

    @property
    def needs_tangent(self) -> bool:
        """A backward of one's own has a derivative if its parts do."""
        return self.second_derivative is not None and not self.has_own_backward
