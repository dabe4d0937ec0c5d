"""Joins a module's sources and its manifest's entry points into what Python sees."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from kbuild.compiler.analysis.access import AccessAnalysis
from kbuild.compiler.binding.defines import define_number
from kbuild.compiler.binding.entry_points import build_entry_point
from kbuild.compiler.binding.operators import Instance, Operator, operators_module
from kbuild.compiler.binding.own_backward import backward_entry_point
from kbuild.compiler.binding.plain import completed
from kbuild.compiler.binding.shapes import ShapeFunction
from kbuild.compiler.binding.stubs import module_stub
from kbuild.compiler.binding.tangents import tangent_entry_point
from kbuild.compiler.interface import Interface, Routine, kernel_names
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Function, FunctionKind, Module, Region, Value
from kbuild.compiler.ir.types import VOID, Field, Struct
from kbuild.compiler.ir.verifier import is_verifying, verify
from kbuild.compiler.native.kernels import BareKernels
from kbuild.compiler.native.signatures import Description
from kbuild.compiler.options import BACKENDS, TANGENT, EntryPoint, instance_name, tangent_name
from kbuild.compiler.targets.cfamily.names import string_literal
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
    definitions: dict[str, dict[tuple[str, str], Routine]] = {}
    every = [routine for interface in interfaces for routine in interface.routines]
    for routine in every:
        definitions.setdefault(routine.name, {}).setdefault((routine.file, routine.digest), routine)
    by_name = {routine_name: list(distinct.values()) for routine_name, distinct in definitions.items()}
    exported = [routine for routines in by_name.values() for routine in routines if routine.exported]
    problems = [problem for routines in by_name.values() for problem in _clashes(name, routines)]

    kernels: dict[Function, Routine] = {}
    printer = HostPrinter(kernels)

    def host_function(
        entry_point: EntryPoint, kernel: Routine, symbol: str, seen: Routine | None = None
    ) -> tuple[Routine, ShapeFunction]:
        """`seen` is the kernel with further parameters, which only the expressions use."""
        stand_in = _declaration(kernel)
        function, shapes = build_entry_point(entry_point, seen or kernel, stand_in, values)
        kernels[stand_in] = kernel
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
        printer.describe_function(function, routine, is_operator=True)
        return routine, shapes

    def bind_instance(entry_point: EntryPoint, kernel: Routine, seen: Routine | None = None) -> Instance:
        routine, shapes = host_function(entry_point, kernel, f"kb_entry_point_{len(kernels) + 1}", seen)
        forward, backward = (_derivative(kernel, mode, by_name) for mode in ("fwd", "bwd"))
        # Messages go by the descriptor's name, and the glue by this one, which tells the instances apart.
        routine = routine._replace(name=f"{routine.name}: {kernel.name}")
        return Instance(routine, seen or kernel, forward, backward, shapes, len(kernel.access.tensors))

    def bind_tangent(entry_points: list[EntryPoint], primals: list[Routine]) -> Operator:
        first, tangents = entry_points[0], [by_name.get(tangent_name(each.name), [None])[0] for each in primals]
        if first.second_derivative and not all(tangents):
            help = "mark it [Differentiable], and make its tensors `DiffTensorView`s"
            raise error(f"`{first.kernel.text}` has no derivative", first.second_derivative.span, help)
        pairs = [
            (tangent_entry_point(each, kernel), kernel)
            for each, kernel in zip(entry_points, tangents, strict=True)
            if kernel
        ]
        return Operator(pairs[0][0], [bind_instance(*pair) for pair in pairs], is_hidden=True)

    def bind_slang(entry_point: EntryPoint) -> list[Operator]:
        """Its operator, after that of its backward or tangent kernel if it has one."""
        primals = _kernels_for(entry_point, by_name)
        whole = [completed(entry_point, kernel) for kernel in primals]
        instances, own = list(map(bind_instance, whole, primals)), entry_point.backward
        if entry_point.needs_tangent:
            tangent = bind_tangent(whole, primals)
            return [tangent, Operator(whole[0], instances, tangent=tangent)]
        if own is None:
            return [Operator(whole[0], instances)]
        of_backward = []
        for forward, primal, kernel in zip(
            whole, primals, _kernels_for(own._replace(dtypes=entry_point.dtypes), by_name), strict=True
        ):
            backward, seen = backward_entry_point(forward, primal, kernel)
            backward = completed(backward, seen)
            of_backward.append(bind_instance(backward, kernel, seen))
        hidden = Operator(backward, of_backward, is_hidden=True)
        return [hidden, Operator(whole[0], instances, own_backward=hidden)]

    def bind_bare(entry_point: EntryPoint) -> Iterator[Instance]:
        _require_free_name(entry_point, by_name)
        if entry_point.second_derivative and not entry_point.python_backward:
            help = "write it in Slang, or name a Python `backward` that calls differentiable operators"
            raise error("a hand-written kernel has no second derivative", entry_point.second_derivative.span, help)
        if not entry_point.has_launch:
            message = f"the module has no plain function `{entry_point.kernel.text}`"
            raise error(message, entry_point.kernel.span, "a kernel's entry point needs `threads` or `grid`")
        for forward, backward in bare.instances(entry_point, slang_kernels):
            instance = bind_instance(*forward)._replace(is_bare=True)
            exported.append(forward.kernel)
            if backward:
                # It takes the recorded arguments, where None has become a tensor with no data.
                host_function(backward.entry_point._replace(optional=()), backward.kernel, backward.launcher)
                exported.append(backward.kernel)
            yield instance._replace(backward=backward.kernel if backward else None)

    bare, slang_kernels = BareKernels(native or (), backends, printer), kernel_names(interfaces)

    operators = []
    for entry_point in entry_points:
        try:
            if native is not None and entry_point.kernel.text not in slang_kernels:
                operators.append(Operator(entry_point, list(bind_bare(entry_point))))
            else:
                operators += bind_slang(entry_point)
        except UserError as problem:
            problems += problem.diagnostics
    if problems:
        raise UserError(*problems)
    structs: dict[str, Struct] = {}
    for struct in (*(struct for interface in interfaces for struct in interface.structs), *bare.structs):
        structs.setdefault(struct.python_name or "", struct)
    functions = [instance.function for operator in operators for instance in operator.instances]
    return Binding(
        printer.text(*_exports(printer, exported + functions, every, structs, values)),
        operators_module(operators, namespace=name.partition(".")[0]),
        module_stub(
            [each for each in exported if TANGENT not in each.name],
            [each for each in operators if not each.is_hidden],
            structs,
            varied,
        ),
    )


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
    given = entry_point.shared_memory or entry_point.cpu or next(chain(*entry_point.gradients), None)
    given = given or next(iter(entry_point.optional + entry_point.constants), None)
    given = given or (entry_point.name if entry_point.cooperative else None)
    if given:
        help = "Slang kernels declare `groupshared` memory, run on the CPU as they are, and take `Optional<T>`"
        raise error(f"this is for hand-written CUDA, but `{wanted.text}` is a Slang kernel", given.span, help)
    return kernels


def _derivative(kernel: Routine, mode: str, by_name: dict[str, list[Routine]]) -> Routine | None:
    found = by_name.get(f"{kernel.name}.{mode}", []) if kernel.exported else []
    return next((routine for routine in found if routine.exported), None)


def _declaration(kernel: Routine) -> Function:
    """An empty function that stands in the IR for a kernel whose code is in another file."""
    body = Region(*(Value(parameter.type, parameter.name) for parameter in kernel.parameters))
    function = Function(kernel.name, body, kind=FunctionKind.KERNEL)
    Builder(function).op(ops.RETURN)
    return function


def _exports(
    printer: HostPrinter,
    exported: list[Routine],
    every: list[Routine],
    structs: dict[str, Struct],
    defines: dict[str, str],
) -> list[str]:
    kernels = [routine for routine in exported if routine.is_kernel]
    functions = [routine for routine in exported if not routine.is_kernel]
    fields = [[name, [field.name for field in struct.fields]] for name, struct in structs.items()]
    callables = [
        {
            "name": routine.name,
            "kernel": routine.is_kernel,
            "plain": routine.positions is not None,
            "parameters": [[parameter.name, parameter.type.name] for parameter in routine.parameters],
            "result": "Launch" if routine.is_kernel else "None" if routine.result is VOID else routine.result.name,
            "doc": routine.doc,
        }
        for routine in kernels + functions
    ]
    numbers = {name: define_number(text) for name, text in defines.items()}
    values = {name: defines[name] if number is None else number for name, number in numbers.items()}
    description = json.dumps({"callables": callables, "structs": fields, "defines": values})
    lines = []
    lists = {"kernels": kernels, "functions": functions, "all_kernels": [each for each in every if each.is_kernel]}
    for name, routines in lists.items():
        kind = "Function" if routines is functions else "Kernel"
        rows = [f"    &{printer.descriptor(routine)},  // {string_literal(routine.name)}" for routine in routines]
        lines += [f"static const kb::host::{kind}* const {name}[] = {{", *rows, "    nullptr,", "};"]
    members = ", ".join([string_literal(description), *(f"::{name}" for name in lists)])
    return [*lines, f"const kb::host::Exports kb::host::exports = {{{members}}};"]
