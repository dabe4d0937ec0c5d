"""Describes bare kernels as routines, so that from here on an entry point is bound as it is for Slang.

A backward kernel becomes a routine with the parameters of its forward kernel, as a Slang kernel's `.bwd` has, each
pointer that has a `grad_` being a DiffTensorView. Its packing picks out what it takes.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kbuild.compiler.analysis.access import Access, tensors_among
from kbuild.compiler.interface import MAX_ARGUMENT_BYTES, Routine
from kbuild.compiler.ir import types
from kbuild.compiler.ir.types import UINT, VOID, Field, Struct
from kbuild.compiler.native.gradients import GRADIENT, bound_names, no_value, require_both_ends
from kbuild.compiler.native.names import cpp_name, dtypes_of, takes_dtype
from kbuild.compiler.native.needs import source_name
from kbuild.compiler.native.packing import Rules, TypeMap, table_lines
from kbuild.compiler.native.signatures import Description, Member, Needs, Pointer, Signature, same_layout, spelled
from kbuild.compiler.native.strides import stride_masks, strides_in
from kbuild.compiler.options import EntryPoint, Located, instance_name
from kbuild.compiler.targets.cfamily.device import DeviceKernel, Unavailable
from kbuild.compiler.targets.host.printer import HostPrinter
from kbuild.diagnostics import Note, error, suggest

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
    needs: Needs
    constants: dict[str, Signature]  # by the names of the last parameters, which stand for them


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
        code, backward = self._code(entry_point, dtype, slang_kernels, entry_point.constants), entry_point.backward
        _require_optional_pointers(entry_point, code)
        backward_code, gradients = None, {}
        if backward:
            backward_code = _with_usual_names(
                backward, self._code(backward, dtype, (), entry_point.constants, True), code
            )
            gradients = _gradients(entry_point, code, backward_code)
            backward, backward_code = _with_own_strides(
                entry_point, backward._replace(optional=entry_point.optional), backward_code
            )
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
        _require_launchable(entry_point, code)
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
        masks = stride_masks(expression for _, expression in entry_point.bind)
        optional = [prefix + each.text for each in entry_point.optional for prefix in ("", GRADIENT)]
        rules = Rules(
            {each.offset: masks[each.name] for each in tensors if each.name in masks},
            [starts[each] for each in optional if each in starts],
            {starts[each]: constant for each, constant in code.constants.items()},
        )
        self._count += 1
        routine = Routine(
            name=name,
            symbol=f"kb_bare_{self._count}",
            is_kernel=True,
            exported=True,
            parameters=tuple(fields),
            result=VOID,
            access=Access(
                tuple(each._replace(usage=packing.usage(each.offset, rules)) for each in tensors), True, None
            ),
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
        launch = (starts.get(shared, -1), launcher, int(entry_point.cooperative or code.needs.cooperative))
        self.printer.add_tables("common/bare.h", table_lines(table, packing, rules, offsets, launch))
        self.printer.describe_kernel(routine, code.fatbin, code.cuda, code.cpu, "nullptr", "nullptr", f"&{table}")
        return launched

    def _code(
        self,
        entry_point: EntryPoint,
        dtype: str | None,
        slang_kernels: Iterable[str],
        constants: Sequence[Located],
        is_backward: bool = False,
    ) -> _Code:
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
            absent = Unavailable("it was built without the cuda back end")
            return _Code(on_cpu.parameters, source.file, "", absent, cpu, Needs(), {})
        source, on_cuda = self._find(kernel, dtype, is_cuda=True, others=slang_kernels)
        held = _constants(source, on_cuda, constants, is_backward)
        extra = tuple(constant.parameters[0]._replace(name=name) for name, constant in held.items())
        on_cuda = on_cuda._replace(parameters=on_cuda.parameters + extra)
        if function and isinstance(cpu, DeviceKernel):
            _require_same_parameters(function, on_cpu, kernel, on_cuda)
        fatbin = f"{source.symbol}_fatbin"
        return _Code(on_cuda.parameters, source.file, fatbin, DeviceKernel(on_cuda.symbol), cpu, on_cuda.needs, held)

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
        if signature.constant_bytes:
            raise error(f"`{name}` is a variable, not a kernel", named.span, "list it in `constants`")
        if signature.error:
            note = Note(f"it is defined at {signature.place}")
            help = "parameters can be numbers, enums, pointers to data, and plain structs and arrays of those"
            raise error(f"`{name}` cannot be called from Python: {signature.error}", named.span, help, note)
        return source, signature


def _constants(
    source: Description, kernel: Signature, listed: Sequence[Located], is_backward: bool
) -> dict[str, Signature]:
    """The listed variables, by their parameters' names. A backward kernel gets those that its own source has."""
    found = {}
    for text, span in listed:
        constant, name = source.found.get(cpp_name(text, None)), text.rpartition("::")[2].strip()
        if is_backward and (constant is None or any(each.name == name for each in kernel.parameters)):
            continue
        if constant is None or not constant.constant_bytes:
            raise error(f"{source.file} has no `__constant__` variable `{text}`", span)
        if constant.error:
            raise error(f"`{text}` cannot be set from a tensor: {constant.error}", span)
        if name in found or any(each.name == name for each in kernel.parameters):
            raise error(f"the kernel has a parameter `{name}` already", span, "rename one of them")
        found[name] = constant
    return found


def _require_launchable(entry_point: EntryPoint, code: _Code) -> None:
    """Raises an error if the kernel needs something that its launch would not give it."""
    (kernel, span), needs = entry_point.kernel, code.needs
    if needs.dynamic_shared and not entry_point.shared_memory:
        help = "give their number in `shared-memory`"
        raise error(f"`{kernel}` has an `extern __shared__` array, and would get no bytes for it", span, help)
    if needs.device_launches:
        help = "launch it from host code, in a module with bindings of its own"
        raise error(f"`{kernel}` launches kernels itself, which a bare kernel cannot", span, help)
    for symbol in needs.unset_constants:
        if all(constant.symbol != symbol for constant in code.constants.values()):
            help = "list it in `constants`, and the call takes a tensor for it; or give it an initialiser"
            raise error(
                f"`{kernel}` reads `__constant__` variable `{source_name(symbol)}`, which nothing sets", span, help
            )


def _require_optional_pointers(entry_point: EntryPoint, code: _Code) -> None:
    outputs = {output.parameter.text for output in entry_point.outputs}
    inputs = [each.name for each in code.parameters if isinstance(each.type, Pointer) and each.name not in outputs]
    for name, span in entry_point.optional:
        if name not in inputs:
            raise error(f"`{name}` is not one of the kernel's input pointers", span, suggest(name, inputs))
    if entry_point.optional and set(inputs) <= {each.text for each in entry_point.optional}:
        message = "one input pointer must not be optional, since the tensors tell the device"
        raise error(message, entry_point.optional[0].span)


def _renamed(code: _Code, names: dict[str, str]) -> _Code:
    return code._replace(
        parameters=tuple(each._replace(name=names.get(each.name, each.name)) for each in code.parameters)
    )


def _with_usual_names(backward: EntryPoint, code: _Code, forward: _Code) -> _Code:
    """A backward kernel with each parameter that `gradients` names called `grad_` and its forward parameter."""
    for pair in backward.gradients:
        for (name, span), kernel, whose in zip(pair, (forward, code), ("forward", "backward"), strict=True):
            pointers = [each.name for each in kernel.parameters if isinstance(each.type, Pointer)]
            if name not in pointers:
                raise error(f"the {whose} kernel has no pointer `{name}`", span, suggest(name, pointers))
    return _renamed(code, {own.text: GRADIENT + primal.text for primal, own in backward.gradients})


def _with_own_strides(forward: EntryPoint, backward: EntryPoint, code: _Code) -> tuple[EntryPoint, _Code]:
    """Binds again each stride that the backward kernel takes, since a saved tensor may come back in another layout."""
    taken = {each.name for each in code.parameters}
    strided = [(name, expression) for name, expression in forward.bind if name.text in taken and strides_in(expression)]
    for name, expression in strided:
        for tensor in {re.split(r"\W", tensor)[0] for tensor, _ in strides_in(expression)} - taken:
            message = f"`{backward.kernel.text}` takes `{name.text}`, a stride of `{tensor}`, but not `{tensor}` itself"
            raise error(
                message, backward.kernel.span, "gradients are contiguous: bind a parameter of its own to their stride"
            )
    names = {name.text: f"backward_{name.text}_" for name, _ in strided}
    bind = (*backward.bind, *((name._replace(text=names[name.text]), expression) for name, expression in strided))
    return backward._replace(bind=bind), _renamed(code, names)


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
    bound, gradients = bound_names(entry_point.backward, given), {}
    for name, type, _ in backward.parameters:
        primal = name.removeprefix(GRADIENT)
        wanted = given.get(name) or given.get(primal)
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
            pointers = [each for each in given if isinstance(given[each], Pointer)]
            raise no_value(entry_point.backward, name, given, pointers)
    require_both_ends(entry_point, gradients)
    return gradients
