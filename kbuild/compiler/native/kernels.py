"""Describes bare kernels as routines, so that from here on an entry point is bound as it is for Slang.

A backward kernel becomes a routine with the parameters of its forward kernel, as a Slang kernel's `.bwd` has, each
pointer that has a `grad_` being a DiffTensorView. Its packing picks out what it takes.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kbuild.compiler.analysis.access import Access, tensors_among
from kbuild.compiler.interface import MAX_ARGUMENT_BYTES, Routine
from kbuild.compiler.ir import types
from kbuild.compiler.ir.types import UINT, VOID, Field, Struct
from kbuild.compiler.native.names import cpp_name, dtypes_of, takes_dtype
from kbuild.compiler.native.packing import TypeMap, table_lines
from kbuild.compiler.native.signatures import Description, Member, Pointer, Signature, same_layout, spelled
from kbuild.compiler.options import EntryPoint, Located, instance_name
from kbuild.compiler.targets.cfamily.device import DeviceKernel, Unavailable
from kbuild.compiler.targets.host.printer import HostPrinter
from kbuild.diagnostics import Note, error, suggest

GRADIENT = "grad_"
_SHARED, _BACKWARD_SHARED = "shared_bytes_", "backward_shared_bytes_"  # parameters that the kernel never sees
_MOST_NOTES = 5


class Launched(NamedTuple):
    entry_point: EntryPoint  # with its shared memory among what it binds
    kernel: Routine

    @property
    def launcher(self) -> str:
        """The symbol of the host function that launches a backward kernel."""
        return f"{self.kernel.symbol}_launcher"


class BareInstance(NamedTuple):
    forward: Launched
    backward: Launched | None


class _Code(NamedTuple):
    """One function, for either back end."""

    parameters: tuple[Member, ...]
    file: str
    fatbin: str
    cuda: DeviceKernel | Unavailable
    cpu: DeviceKernel | Unavailable


class BareKernels:
    def __init__(self, sources: Sequence[Description], backends: Sequence[str], printer: HostPrinter) -> None:
        self.sources = sources
        self.backends = backends
        self.printer = printer
        self._types = TypeMap()
        self._count = 0

    @property
    def structs(self) -> list[Struct]:
        return [struct for struct in self._types.structs.values() if struct.python_name]

    def instances(self, entry_point: EntryPoint, slang_kernels: Iterable[str]) -> list[BareInstance]:
        if entry_point.dtypes and not takes_dtype(entry_point.kernel.text):
            help = "write `T` where the dtype goes, as in `lift<T, 4>`"
            raise error(f"`{entry_point.kernel.text}` is the same for every dtype", entry_point.kernel.span, help)
        return [self._instance(entry_point, dtype, slang_kernels) for dtype in dtypes_of(entry_point)]

    def _instance(self, entry_point: EntryPoint, dtype: str | None, slang_kernels: Iterable[str]) -> BareInstance:
        name = instance_name(entry_point.name.text, dtype) if dtype else entry_point.name.text
        code, backward = self._code(entry_point, dtype, slang_kernels), entry_point.backward
        backward_code = self._code(backward, dtype, ()) if backward else None
        gradients = _gradients(entry_point, code, backward_code) if backward_code else {}
        fields = [
            Field(each.name, self._types.with_gradient(each.type, gradients[each.name]))
            if isinstance(each.type, Pointer) and each.name in gradients
            else Field(each.name, self._types.of(each.type))
            for each in code.parameters
        ]
        forward = self._launched(name, entry_point, code, fields, _SHARED)
        if not (backward and backward_code):
            return BareInstance(forward, None)
        bound = {parameter.text for parameter, _ in backward.bind}
        own = [Field(each.name, self._types.of(each.type)) for each in backward_code.parameters if each.name in bound]
        fields = [*forward.kernel.parameters, *own]
        return BareInstance(forward, self._launched(f"{name}.bwd", backward, backward_code, fields, _BACKWARD_SHARED))

    def _launched(self, name: str, entry_point: EntryPoint, code: _Code, fields: list[Field], shared: str) -> Launched:
        expression = entry_point.shared_memory
        if expression:
            fields = [*fields, Field(shared, UINT)]
            entry_point = entry_point._replace(bind=(*entry_point.bind, (Located(shared, expression.span), expression)))
        layout = types.record_layout([field.type for field in fields])
        if layout.size > MAX_ARGUMENT_BYTES:
            message = f"the parameters of `{name}` take {layout.size:,} bytes, and the limit is {MAX_ARGUMENT_BYTES:,}"
            raise error(message, entry_point.kernel.span, "pass large arrays as tensors")
        tensors = tensors_among(fields)
        starts = {
            GRADIENT + tensor.name.removesuffix(".grad"): tensor.offset for tensor in tensors if tensor.is_gradient
        }
        starts |= {field.name: offset for field, offset in zip(fields, layout.offsets, strict=True)}
        packing = self._types.pack(code.parameters, starts)
        self._count += 1
        routine = Routine(
            name=name,
            symbol=f"kb_bare_{self._count}",
            is_kernel=True,
            exported=True,
            parameters=tuple(fields),
            result=VOID,
            access=Access(tuple(each._replace(usage=packing.usage(each.offset)) for each in tensors), True, None),
            covers={},
            doc="",
            file=code.file,
            digest="",
        )
        table = f"{routine.symbol}_packing"
        launched = Launched(entry_point, routine)
        function = routine._replace(symbol=launched.launcher, is_kernel=False)
        launcher = f"&{self.printer.descriptor(function)}" if shared == _BACKWARD_SHARED else "nullptr"
        offsets = [each.offset for each in tensors]
        self.printer.add_tables("common/bare.h", table_lines(table, packing, offsets, starts.get(shared), launcher))
        self.printer.describe_kernel(routine, code.fatbin, code.cuda, code.cpu, "nullptr", "nullptr", f"&{table}")
        return launched

    def _code(self, entry_point: EntryPoint, dtype: str | None, slang_kernels: Iterable[str]) -> _Code:
        kernel, function = entry_point.kernel, entry_point.cpu
        cpu: DeviceKernel | Unavailable = Unavailable("it was built without the cpu back end")
        if function is None:
            cpu = Unavailable(f"`{kernel.text}` is a CUDA kernel, and the manifest names no `cpu` function for it")
        elif "cpu" in self.backends:
            source, on_cpu = self._find(function, dtype, is_cuda=False)
            cpu = DeviceKernel(on_cpu.symbol)
        if "cuda" not in self.backends:
            if isinstance(cpu, Unavailable):
                message = f"`{kernel.text}` is no Slang kernel, and this build has no CUDA back end"
                help = suggest(kernel.text, slang_kernels) or "build for CUDA too, or name a C++ function in `cpu`"
                raise error(message, kernel.span, help)
            return _Code(on_cpu.parameters, source.file, "", Unavailable("it was built without the cuda back end"), cpu)
        source, on_cuda = self._find(kernel, dtype, is_cuda=True, others=slang_kernels)
        if function and isinstance(cpu, DeviceKernel):
            _require_same_parameters(function, on_cpu, kernel, on_cuda)
        return _Code(on_cuda.parameters, source.file, f"{source.symbol}_fatbin", DeviceKernel(on_cuda.symbol), cpu)

    def _find(
        self, named: Located, dtype: str | None, is_cuda: bool, others: Iterable[str] = ()
    ) -> tuple[Description, Signature]:
        name, sources = cpp_name(named.text, dtype), [each for each in self.sources if each.is_cuda == is_cuda]
        what = "kernel" if is_cuda else "function"
        # Sources that include one header have the same function.
        found = {each.found[name].place: each for each in reversed(sources) if name in each.found}
        if not found:
            notes = [Note(f"in {each.file}: {each.missing[name]}") for each in sources[:_MOST_NOTES]]
            usual = "a kernel is a `__global__` function in a .cu source" if is_cuda else "it belongs in a .cpp source"
            raise error(f"the module has no {what} `{name}`", named.span, suggest(name, others) or usual, *notes)
        if len(found) > 1:
            places = " and ".join(sorted(found))
            raise error(f"the module has {len(found)} {what}s named `{name}`, at {places}", named.span, "rename one")
        (source,) = found.values()
        signature = source.found[name]
        if signature.error:
            note = Note(f"it is defined at {signature.place}")
            help = "parameters can be numbers, enums, pointers to data, and plain structs and arrays of those"
            raise error(f"`{name}` cannot be called from Python: {signature.error}", named.span, help, note)
        return source, signature


def _require_same_parameters(function: Located, on_cpu: Signature, kernel: Located, on_cuda: Signature) -> None:
    start = f"`{function.text}` must take what kernel `{kernel.text}` does"
    note = Note(f"they are defined at {on_cpu.place} and {on_cuda.place}")
    if len(on_cpu.parameters) != len(on_cuda.parameters):
        counts = f"{len(on_cpu.parameters)} parameters, not {len(on_cuda.parameters)}"
        raise error(f"{start}, but has {counts}", function.span, None, note)
    positions = {parameter.name: at for at, parameter in enumerate(on_cuda.parameters)}
    for at, (given, wanted) in enumerate(zip(on_cpu.parameters, on_cuda.parameters, strict=True)):
        if not same_layout(given.type, wanted.type):
            difference = f"`{given.name}` is {spelled(given.type)}, and the kernel's is {spelled(wanted.type)}"
            raise error(f"{start}, but {difference}", function.span, None, note)
        if positions.get(given.name, at) != at:
            raise error(f"{start}, but has `{given.name}` in another position", function.span, None, note)


def _gradients(entry_point: EntryPoint, forward: _Code, backward: _Code) -> dict[str, Pointer]:
    """The backward kernel's gradient pointers, by the names of the forward kernel's parameters.

    It also checks that each parameter of the backward kernel can be given a value.
    """
    assert entry_point.backward
    kernel, span = entry_point.backward.kernel
    given = {each.name: each.type for each in forward.parameters}
    outputs = {output.parameter.text for output in entry_point.outputs}
    bound = {parameter.text: parameter.span for parameter, _ in entry_point.backward.bind}
    for name in bound.keys() & given.keys():
        raise error(f"`{name}` has the value that it had in the forward kernel", bound[name], "give it another name")
    gradients = {}
    for name, type, _ in backward.parameters:
        primal = name.removeprefix(GRADIENT)
        wanted = given.get(primal if name not in given else name)
        if name in given and wanted:
            is_alike = isinstance(type, Pointer) and isinstance(wanted, Pointer) and type.dtype == wanted.dtype
            if not (is_alike or same_layout(type, wanted)):
                message = f"`{name}` is {spelled(type)} in `{kernel}`, but {spelled(wanted)} in the forward kernel"
                raise error(message, span)
        elif isinstance(wanted, Pointer):
            if not (isinstance(type, Pointer) and "float" in type.dtype and "float" in wanted.dtype):
                raise error(f"`{name}` of `{kernel}` is a gradient, so it and `{primal}` must point to floats", span)
            if type.const and primal not in outputs:
                help = f"`{primal}` is not among the entry point's outputs, so the kernel is to compute its gradient"
                raise error(f"`{name}` of `{kernel}` must not be const", span, help)
            gradients[primal] = type
        elif name not in bound:
            known = [*given, *(GRADIENT + each for each in given if isinstance(given[each], Pointer))]
            help = suggest(name, known) or f"name it as one of {', '.join(known)}, or `bind` it"
            raise error(f"nothing gives a value to `{name}` of the backward kernel `{kernel}`", span, help)
    if not gradients.keys() & outputs or not gradients.keys() - outputs:
        help = f"for an output `y` and an input `x`, it takes `{GRADIENT}y` and writes `{GRADIENT}x`"
        raise error(f"`{kernel}` must have the gradient of an output, and that of an input", span, help)
    return gradients
