"""Joins a module's sources and its manifest's entry points into what Python sees."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from kbuild.compiler.analysis.access import AccessAnalysis
from kbuild.compiler.binding.entry_points import build_entry_point
from kbuild.compiler.binding.exports import export_lines
from kbuild.compiler.binding.operators import Instance, Operator
from kbuild.compiler.binding.operators_module import operators_module
from kbuild.compiler.binding.own_backward import backward_entry_point
from kbuild.compiler.binding.plain import completed
from kbuild.compiler.binding.shapes import ShapeFunction
from kbuild.compiler.binding.stubs import module_stub
from kbuild.compiler.binding.tangents import tangent_entry_point
from kbuild.compiler.interface import Interface, Routine, kernel_names
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Function, FunctionKind, Module, Region, Value
from kbuild.compiler.ir.types import Field, Struct
from kbuild.compiler.ir.verifier import is_verifying, verify
from kbuild.compiler.native.kernels import BareKernels
from kbuild.compiler.native.signatures import Description
from kbuild.compiler.options import BACKENDS, TANGENT, EntryPoint, instance_name, tangent_name
from kbuild.compiler.targets.host.printer import HostPrinter
from kbuild.diagnostics import Diagnostic, UserError, error, suggest


class Binding(NamedTuple):
    cpp: str  # the module's one further C++ file: its entry points, and its table of exports
    operators: str  # Python
    stub: str


def bind_module(
    name: str,
    interfaces: Iterable[Interface],
    entry_points: Sequence[EntryPoint],
    defines: Iterable[tuple[str, str]],
    varied: Sequence[str] = (),
    native: Sequence[Description] | None = None,
    backends: Sequence[str] = BACKENDS,
) -> Binding:
    """The generated files that bind a module.

    `varied` names the defines that the module's variants differ in. `native` is None if all sources are Slang.
    """
    interfaces, values = list(interfaces), dict(defines)
    every = [routine for interface in interfaces for routine in interface.routines]
    by_name = _by_name(every)
    problems = [problem for routines in by_name.values() for problem in _clashes(name, routines)]
    binder, slang_kernels = _Binder(by_name, values, native or (), backends), kernel_names(interfaces)
    operators = []
    for entry_point in entry_points:
        try:
            if native is not None and entry_point.kernel.text not in slang_kernels:
                operators.append(binder.bind_bare(entry_point, slang_kernels))
            else:
                operators += binder.bind_slang(entry_point)
        except UserError as problem:
            problems += problem.diagnostics
    if problems:
        raise UserError(*problems)
    structs: dict[str, Struct] = {}
    for struct in (*(struct for interface in interfaces for struct in interface.structs), *binder.bare.structs):
        structs.setdefault(struct.python_name or "", struct)
    functions = [instance.function for operator in operators for instance in operator.instances]
    return Binding(
        binder.printer.text(*export_lines(binder.printer, binder.exported + functions, every, structs, values)),
        operators_module(operators, namespace=name.partition(".")[0]),
        module_stub(
            [each for each in binder.exported if TANGENT not in each.name],
            [each for each in operators if not each.is_hidden],
            structs,
            varied,
        ),
    )


class _Binder:
    """Makes each entry point's operators, and prints their host functions."""

    def __init__(
        self,
        by_name: dict[str, list[Routine]],
        defines: dict[str, str],
        native: Sequence[Description],
        backends: Sequence[str],
    ) -> None:
        self.by_name = by_name
        self.defines = defines
        self.exported = [routine for routines in by_name.values() for routine in routines if routine.exported]
        self.launched: dict[Function, Routine] = {}  # by the functions that stand for them in the IR
        self.printer = HostPrinter(self.launched)
        self.bare = BareKernels(native, backends, self.printer)

    def bind_slang(self, entry_point: EntryPoint) -> list[Operator]:
        """Returns its operator, after that of its backward or tangent kernel if it has one."""
        primals = _kernels_for(entry_point, self.by_name)
        whole = [completed(entry_point, kernel) for kernel in primals]
        instances = list(map(self._instance, whole, primals))
        if entry_point.needs_tangent:
            tangent = self._tangent(whole, primals)
            return [tangent, Operator(whole[0], instances, tangent=tangent)]
        if entry_point.backward:
            kernels = _kernels_for(entry_point.backward._replace(dtypes=entry_point.dtypes), self.by_name)
            backward = self._own_backward(whole, primals, kernels)
            return [backward, Operator(whole[0], instances, own_backward=backward)]
        return [Operator(whole[0], instances)]

    def bind_bare(self, entry_point: EntryPoint, slang_kernels: list[str]) -> Operator:
        _require_free_name(entry_point, self.by_name)
        if entry_point.second_derivative and not entry_point.python_backward:
            help = "write it in Slang, or name a Python `backward` that calls differentiable operators"
            raise error("a hand-written kernel has no second derivative", entry_point.second_derivative.span, help)
        if not entry_point.has_launch:
            message = f"the module has no plain function `{entry_point.kernel.text}`"
            raise error(message, entry_point.kernel.span, "a kernel's entry point needs `threads` or `grid`")
        instances = []
        for forward, backward in self.bare.instances(entry_point, slang_kernels):
            instance = self._instance(*forward)
            self.exported.append(forward.kernel)
            if backward:
                # It takes the recorded arguments, where None has become a tensor with no data.
                self._host_function(backward.entry_point._replace(optional=()), backward.kernel, backward.launcher)
                self.exported.append(backward.kernel)
            instances.append(instance._replace(is_bare=True, backward=backward.kernel if backward else None))
        return Operator(entry_point, instances)

    def _tangent(self, entry_points: list[EntryPoint], primals: list[Routine]) -> Operator:
        first, instances = entry_points[0], []
        for primal_entry_point, primal in zip(entry_points, primals, strict=True):
            kernels = self.by_name.get(tangent_name(primal.name))
            if not kernels:
                assert first.second_derivative
                help = "mark it [Differentiable], and make its tensors `DiffTensorView`s"
                raise error(f"`{first.kernel.text}` has no derivative", first.second_derivative.span, help)
            instances.append(self._instance(tangent_entry_point(primal_entry_point, kernels[0]), kernels[0]))
        return Operator(instances[0].shapes.entry_point, instances, is_hidden=True)

    def _own_backward(self, entry_points: list[EntryPoint], primals: list[Routine], kernels: list[Routine]) -> Operator:
        instances = []
        for forward, primal, kernel in zip(entry_points, primals, kernels, strict=True):
            backward, seen = backward_entry_point(forward, primal, kernel)
            instances.append(self._instance(completed(backward, seen), kernel, seen))
        return Operator(instances[0].shapes.entry_point, instances, is_hidden=True)

    def _instance(self, entry_point: EntryPoint, kernel: Routine, seen: Routine | None = None) -> Instance:
        routine, shapes = self._host_function(entry_point, kernel, f"kb_entry_point_{len(self.launched) + 1}", seen)
        forward, backward = (_derivative(kernel, mode, self.by_name) for mode in ("fwd", "bwd"))
        # Messages go by the descriptor's name, and the glue by this one, which tells the instances apart.
        routine = routine._replace(name=f"{routine.name}: {kernel.name}")
        return Instance(routine, seen or kernel, forward, backward, shapes, len(kernel.access.tensors))

    def _host_function(
        self, entry_point: EntryPoint, kernel: Routine, symbol: str, seen: Routine | None = None
    ) -> tuple[Routine, ShapeFunction]:
        """Prints an entry point. `seen` is the kernel with further parameters, which only the expressions use."""
        stand_in = _declaration(kernel)
        function, shapes = build_entry_point(entry_point, seen or kernel, stand_in, self.defines)
        self.launched[stand_in] = kernel
        if is_verifying():
            verify(Module([stand_in, function]))
        routine = kernel._replace(
            name=function.name,
            symbol=symbol,
            is_kernel=False,
            parameters=tuple(Field(value.name or "", value.type) for value in function.parameters),
            result=function.result,
            access=AccessAnalysis(Module([function])).of(function),
        )
        self.printer.describe_function(function, routine, is_operator=True)
        return routine, shapes


def _by_name(routines: list[Routine]) -> dict[str, list[Routine]]:
    """The distinct routines of each name. Sources that import one file have the same routines from it."""
    definitions: dict[str, dict[tuple[str, str], Routine]] = {}
    for routine in routines:
        definitions.setdefault(routine.name, {}).setdefault((routine.file, routine.digest), routine)
    return {name: list(distinct.values()) for name, distinct in definitions.items()}


def _clashes(module: str, same_name: list[Routine]) -> list[Diagnostic]:
    exported = [routine for routine in same_name if routine.exported]
    if len(exported) < 2:
        return []
    files = " and ".join(dict.fromkeys(routine.file for routine in exported))
    message = (
        f"{module} would have {len(exported)} different kernels or functions named `{exported[0].name}`, from {files}"
    )
    return [Diagnostic(message, help="rename one, or put them in separate modules")]


def _require_free_name(entry_point: EntryPoint, by_name: dict[str, list[Routine]]) -> None:
    """Raises an error if the entry point's name, which its bare kernel takes too, is in use."""
    name = entry_point.name
    for routine in (each for routines in by_name.values() for each in routines if each.exported):
        if routine.name.partition("[")[0] == name.text:
            raise error(f"`{name.text}` is already in {routine.file}", name.span, "give the entry point another name")


def _kernels_for(entry_point: EntryPoint, by_name: dict[str, list[Routine]]) -> list[Routine]:
    """An entry point's kernel, or that kernel's instance for each dtype."""

    def find(name: str, is_kernel: bool = True) -> list[Routine]:
        return [routine for routine in by_name.get(name, []) if routine.is_kernel == is_kernel]

    wanted, dtypes = entry_point.kernel, entry_point.dtypes
    taken = find(entry_point.name.text, is_kernel=False)
    if taken:
        message = f"`{taken[0].name}` is already a [TorchEntryPoint] function, in {taken[0].file}"
        raise error(message, entry_point.name.span, "give the entry point another name")
    kernels = []
    for name in [instance_name(wanted.text, dtype.text) for dtype in dtypes] or [wanted.text]:
        found = find(name)
        if not found and dtypes and find(wanted.text):
            help = f"give it a type parameter, as in `void {wanted.text}<T>(TensorView<T> x)`"
            raise error(f"kernel `{wanted.text}` is not generic, so it cannot have `dtypes`", dtypes[0].span, help)
        if not found:
            known = list(dict.fromkeys(name.partition("[")[0] for name in by_name if "." not in name and find(name)))
            listed = f"its kernels are {', '.join(known[:20])}" if known else "mark a function with [CUDAKernel]"
            near = suggest(wanted.text, [name for name in known if name != wanted.text])
            if not entry_point.has_launch:
                help = near or "a plain function is not a method; the entry point of a kernel needs `threads`"
                raise error(f"the module has no function `{wanted.text}`", wanted.span, help)
            help = (
                near
                or f"{listed}; a generic one counts only with `dtypes`, one with an array only if that has a "
                "length, and a plain function only with no launch"
            )
            raise error(f"the module has no kernel `{wanted.text}`", wanted.span, help)
        found = [routine for routine in found if routine.exported] or found
        if len(found) > 1:
            raise error(f"the module has {len(found)} different kernels named `{wanted.text}`", wanted.span)
        kernels += found
    _reject_bare_keys(entry_point)
    return kernels


def _reject_bare_keys(entry_point: EntryPoint) -> None:
    keys = [entry_point.shared_memory, entry_point.cpu, *chain(*entry_point.gradients)]
    keys += [*entry_point.optional, *entry_point.constants, entry_point.name if entry_point.cooperative else None]
    if given := next(filter(None, keys), None):
        message = f"this is for hand-written CUDA, but `{entry_point.kernel.text}` is a Slang kernel"
        help = "Slang kernels declare `groupshared` memory, run on the CPU as they are, and take `Optional<T>`"
        raise error(message, given.span, help)


def _derivative(kernel: Routine, mode: str, by_name: dict[str, list[Routine]]) -> Routine | None:
    found = by_name.get(f"{kernel.name}.{mode}", []) if kernel.exported else []
    return next((routine for routine in found if routine.exported), None)


def _declaration(kernel: Routine) -> Function:
    """An empty function that stands in the IR for a kernel whose code is in another file."""
    body = Region(*(Value(parameter.type, parameter.name) for parameter in kernel.parameters))
    function = Function(kernel.name, body, kind=FunctionKind.KERNEL)
    Builder(function).op(ops.RETURN)
    return function
