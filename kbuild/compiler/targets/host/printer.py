"""Host code: descriptors of kernels, and the functions that allocate and launch. It is the same under both ABIs."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from kbuild.compiler.analysis.local_memory import LocalMemory
from kbuild.compiler.indices.terms import Term, as_function
from kbuild.compiler.interface import Interface, Routine, routine_functions
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Function, FunctionKind, Module, Op, Value
from kbuild.compiler.ir.rewriter import reachable
from kbuild.compiler.ir.types import BOOL, DOUBLE, INT64, UINT64, VOID, Scalar, Struct, Type, Vector
from kbuild.compiler.targets.cfamily.device import DeviceCode, DeviceKernel, Unavailable
from kbuild.compiler.targets.cfamily.names import string_literal
from kbuild.compiler.targets.cfamily.printer import Context, CPrinter
from kbuild.compiler.targets.cfamily.syntax import Expression, call, negation
from kbuild.compiler.targets.host.tables import Tables, dtype
from kbuild.compiler.targets.host.variants import braced, variant_tables

if TYPE_CHECKING:  # the binding step prints host code too, and need not import the optimiser
    from kbuild.compiler.optimise.gradients import Shortcut
    from kbuild.compiler.optimise.ordering import Hazard

_MAY_FAIL = (ops.ALLOCATE, ops.ALLOCATE_LIKE, ops.ZERO_FILL, ops.DISPATCH, ops.REQUIRE, ops.UNAVAILABLE)


def emit_host(
    module: Module,
    on_host: Module,
    interface: Interface,
    cuda: DeviceCode | None,
    cpu: DeviceCode | None,
    shortcuts: dict[Function, Shortcut],
    hazards: dict[Function, list[Hazard]],
) -> str:
    """A source's host code. `on_host` is `module` with the arms of its target switches picked."""
    for_host = routine_functions(on_host)
    printer = HostPrinter(dict(zip(for_host, interface.routines, strict=True)))
    routines = dict(zip(routine_functions(module), interface.routines, strict=True))
    for original, function, routine in zip(routine_functions(module), for_host, interface.routines, strict=True):
        if routine.is_kernel:
            on_cuda = cuda.kernels[original] if cuda else Unavailable("it was built without the cuda back end")
            on_cpu = cpu.kernels[original] if cpu else Unavailable("it was built without the cpu back end")
            listed = printer.describe_hazards(routine, hazards[original])
            found = shortcuts.get(original)
            shortcut = printer.describe_shortcut(routines[found.kernel], found) if found else "nullptr"
            printer.describe_kernel(routine, f"{interface.symbol}_fatbin", on_cuda, on_cpu, listed, shortcut)
        else:
            printer.describe_function(function, routine)
    return printer.text()


class HostPrinter(CPrinter):
    """Prints host code, in which a failure sets a Python exception and `call.failed`, and every function returns."""

    context = Context("kb::host::Call&", "call")

    def __init__(self, routines: dict[Function, Routine]) -> None:
        super().__init__()
        self.include("common/host.h")
        self._texts.in_host_code = True
        self._routines = routines
        self._externs: dict[str, None] = {}
        self._tables = Tables()
        self._local_memory = LocalMemory()
        self._argument_structs: dict[Function, Struct] = {}
        self._launch_terms: dict[tuple[Term, tuple[Type, ...]], str] = {}
        self._give_up = ""

    def text(self, *after: str) -> str:
        return self.file(*self._tables.lines, *after, before=self._externs)

    def descriptor(self, routine: Routine) -> str:
        """Declares a routine's descriptor, and returns its name."""
        kind = "Kernel" if routine.is_kernel else "Function"
        self._externs[f"extern const kb::host::{kind} {routine.symbol};"] = None
        return f"::{routine.symbol}"

    def add_tables(self, header: str, lines: list[str]) -> None:
        self.include(header)
        self._tables.lines += lines

    def describe_kernel(
        self,
        kernel: Routine,
        fatbin: str,
        cuda: DeviceKernel | Unavailable,
        cpu: DeviceKernel | Unavailable,
        hazards: str,
        shortcut: str,
        bare: str = "nullptr",
    ) -> None:
        self.descriptor(kernel)
        cpu_code, cuda_code = "nullptr", "nullptr, nullptr, nullptr, nullptr"
        if isinstance(cpu, DeviceKernel):
            self._externs[f'extern "C" kb::CpuKernel {cpu.symbol};'] = None
            cpu_code = cpu.symbol
        if isinstance(cuda, DeviceKernel):
            self._externs[f'extern "C" const char {fatbin}[];'] = None
            cache = f"{kernel.symbol}_loaded"
            self._tables.lines.append(f"static kb::host::LoadedKernel {cache}[kb::host::loaded_kernel_slots];")
            variants = f"{kernel.symbol}_variants" if cuda.variants else "nullptr"
            if cuda.variants:
                self.include("common/variants.h")
                self._tables.lines += variant_tables(variants, cuda.variants, partial(self._launch_term, kernel))
            cuda_code = f"{fatbin}, {string_literal(cuda.symbol)}, {cache}, {variants}"
        signature = self._tables.signature(kernel)
        self._tables.lines += [
            f"const kb::host::Kernel {kernel.symbol} = {{",
            f"    {signature}, /* loops */ {str(kernel.access.loops).lower()}, {hazards}, {shortcut},",
            f"    {_target(cpu)}, {cpu_code},",
            f"    {_target(cuda)}, {cuda_code}, {bare},",
            "};",
            "",
        ]

    def describe_hazards(self, kernel: Routine, hazards: list[Hazard]) -> str:
        offsets = {tensor.path: tensor.offset for tensor in kernel.access.tensors}
        rows = [
            braced([string_literal(why), offsets[path] if path else -1, self._launch_term(kernel, is_safe)])
            for why, path, is_safe in hazards
        ]
        return self._tables.array("Hazard", "hazards", [*rows, "{}"] if rows else [])

    def describe_shortcut(self, kernel: Routine, shortcut: Shortcut) -> str:
        covers = [self._launch_term(kernel, shortcut.covers.get(tensor.path)) for tensor in kernel.access.tensors]
        listed = self._tables.array("LaunchTerm", "covers", covers)
        suits = self._launch_term(kernel, shortcut.condition)
        return self._tables.array("Shortcut", "shortcut", [braced([f"&{self.descriptor(kernel)}", suits, listed])])

    def _launch_term(self, kernel: Routine, term: Term | None) -> str:
        """The name of a `LaunchTerm` that evaluates it. Kernels share those that are alike."""
        if term is None:
            return "nullptr"
        parameter_types = tuple(field.type for field in kernel.parameters) if term.uses_arguments else ()
        if (term, parameter_types) not in self._launch_terms:
            name = self._launch_terms[term, parameter_types] = f"launch_term_{len(self._launch_terms)}"
            extents = [f"{extent}.{axis}" for extent in ("grid", "block") for axis in "xyz"]
            value = self.call_expression(as_function(term, parameter_types), extents + self._unpacked(parameter_types))
            head = f"static kb::int64 {name}(kb::host::Extent grid, kb::host::Extent block, const void* arguments)"
            self._tables.lines += [f"{head} {{", f"    return {value};", "}"]
        return self._launch_terms[term, parameter_types]

    def _unpacked(self, parameter_types: Sequence[Type]) -> list[str]:
        """The expressions that read the parameters from the struct at `arguments`."""
        return [
            f"kb::host::argument<{self.type(type)}>(arguments, {offset})"
            for type, offset in zip(parameter_types, types.record_layout(list(parameter_types)).offsets, strict=True)
        ]

    def describe_function(self, function: Function, routine: Routine, is_operator: bool = False) -> None:
        self._local_memory.check(function)
        self.descriptor(routine)
        arguments = self._unpacked([parameter.type for parameter in function.parameters])
        destination = "" if function.result is VOID else f"*static_cast<{self.type(function.result)}*>(result) = "
        result = "nullptr" if function.result is VOID else self._tables.type(function.result)
        kernels = [self._routines[each] for each in reachable([function]) if each.kind is FunctionKind.KERNEL]
        kernel = f"&{self.descriptor(kernels[0])}" if kernels else "nullptr"
        signature = self._tables.signature(routine)
        self._tables.lines += [
            f"static void {routine.symbol}_run(kb::host::Call& call, const void* arguments, void* result) {{",
            f"    {destination}{self.call_expression(function, arguments)};",
            "}",
            f"const kb::host::Function {routine.symbol} = {{",
            f"    {signature}, {result}, {routine.symbol}_run, {kernel}, {str(is_operator).lower()},",
            "};",
            "",
        ]

    def uses_context(self, op: Op) -> bool:
        return op.kind in _MAY_FAIL

    def finish(self, function: Function, head: str, parameters: list[str]) -> list[str]:
        self._give_up = "return;" if function.result is VOID else "return {};"
        return super().finish(function, head, parameters)

    def statement(self, op: Op) -> None:
        if op.kind is ops.REQUIRE:
            with self.block(f"if ({negation(self.value(op.operands[0]))})"):
                self._fail(op.attribute, op.operands[1:])
        elif op.kind is ops.UNAVAILABLE:
            self._fail(as_message(op.attribute), ())
        else:
            if op.kind is ops.DISPATCH:
                self._dispatch(op)
            elif op.kind is ops.ZERO_FILL:
                self.line(f"kb::host::zero_fill(call, {self.value(op.operands[0]).text});")
            else:
                super().statement(op)
            if op.kind in _MAY_FAIL or (op.kind is ops.CALL and self.needs_context(op.attribute)):
                self.line(f"if (call.failed) {self._give_up}")

    def expression(self, op: Op) -> Expression:
        if op.kind is not ops.ALLOCATE and op.kind is not ops.ALLOCATE_LIKE:
            return super().expression(op)
        element, zeroed = op.attribute
        operands = [operand.text for operand in self.operands(op)]
        if op.kind is ops.ALLOCATE:
            sizes = [*operands, str(element.length)] if isinstance(element, Vector) else operands
            operands = [f"{{{len(sizes)}, {{{', '.join(sizes)}}}}}"]
        return call(f"kb::host::{op.kind.name}", ["call", dtype(element), str(zeroed).lower(), *operands])

    def _dispatch(self, op: Op) -> None:
        kernel = self._routines[op.attribute]
        struct = self._argument_structs.setdefault(op.attribute, Struct(f"{kernel.name}_arguments", kernel.parameters))
        operands = [operand.text for operand in self.operands(op)]
        grid, block, arguments = (f"{{{', '.join(part)}}}" for part in (operands[:3], operands[3:6], operands[6:]))
        name = self.names.claim("arguments")
        self.line(f"const {self.type(struct)} {name}{arguments};")
        self.line(f"kb::host::launch(call, {self.descriptor(kernel)}, {grid}, {block}, &{name});")

    def _fail(self, message: str, numbers: tuple[Value, ...]) -> None:
        name = self.names.claim("shown") if numbers else "nullptr"
        if numbers:
            self.line(f"const kb::host::Number {name}[] = {{{', '.join(map(self._number, numbers))}}};")
        self.line(f"kb::host::unmet(call, {string_literal(message)}, {len(numbers)}, {name});")
        self.line(self._give_up)

    def _number(self, value: Value) -> str:
        assert isinstance(value.type, Scalar)
        if value.type.is_float:
            return f"{{kb::host::real, 0, {self.cast(self.value(value), value.type, DOUBLE)}}}"
        kind = {BOOL: "truth", UINT64: "natural"}.get(value.type, "integer")
        return f"{{kb::host::{kind}, {self.cast(self.value(value), value.type, INT64)}}}"


def as_message(text: str) -> str:
    """`text` as part of a `require`'s message, in which braces mark where values go."""
    return text.replace("{", "{{").replace("}", "}}")


def _target(code: DeviceKernel | Unavailable) -> str:
    if isinstance(code, Unavailable):
        return f"{{{string_literal(code.reason)}}}"
    return f"{{nullptr, {string_literal(json.dumps(code.fault_sites))}}}" if code.fault_sites else "{}"
