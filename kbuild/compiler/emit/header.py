"""`[CudaDeviceExport]` functions and their derivatives, as a self-contained header for hand-written CUDA.

    kbuild::shapes::area(r)     kbuild::shapes::fwd::area(r, d_r, d_result)     kbuild::shapes::bwd::area(r, d_r, 1.0f)

Each is a thin function over CUDA's own types. The generated code and its copy of the runtime are in a namespace of
their own, so that headers from different sources, or versions of kbuild, do not meet.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from typing import NamedTuple

from kbuild.compiler.analysis.holding import Holding
from kbuild.compiler.autodiff.differentiate import differentiate
from kbuild.compiler.emit.c_declarations import is_large
from kbuild.compiler.emit.cuda import CudaPrinter
from kbuild.compiler.emit.device import Unavailable
from kbuild.compiler.emit.header_types import COMMON, PublicTypes, UnsharedLayout
from kbuild.compiler.emit.names import Names, identifier
from kbuild.compiler.ir import calculus, ops, types
from kbuild.compiler.ir.aggregates import converted
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Direction, Function, FunctionKind, Module, Region, Value
from kbuild.compiler.ir.rewriter import reachable
from kbuild.compiler.ir.types import VOID, Type
from kbuild.compiler.options import Options
from kbuild.compiler.passes.device_ops import FaultSite
from kbuild.compiler.passes.lane_masks import add_lane_masks
from kbuild.compiler.passes.simplify import simplify
from kbuild.diagnostics import Diagnostic, error
from kbuild.runtime import INCLUDE_DIR

_DIRECTIONS: tuple[Direction, ...] = ("fwd", "bwd")
_INCLUDE = re.compile(r'^#include (?:"(.*)"|<(.*)>)\n|^#pragma once\n', re.MULTILINE)
_UNEXPORTABLE = {
    ops.STATIC: "use a `static` variable, which only a Slang kernel can hold",
    **dict.fromkeys([ops.ALLOCATE, ops.ALLOCATE_LIKE, ops.DISPATCH], "do the work of host code"),
}


class _Parameter(NamedTuple):
    name: str
    type: Type
    mode: str  # "in", "out" or "inout"


class _Export(NamedTuple):
    """`entry` takes the parameters, by address where they are not `in`, and then the address of any result."""

    primal: Function
    direction: Direction | None
    parameters: list[_Parameter]
    result: Type
    entry: Function


def emit_header(module: Module, options: Options, name: str) -> tuple[str, list[Diagnostic]]:
    """The text, whose functions are in `kbuild::<name>`, and warnings. `module` is as the checker made it."""
    unexportable = Holding(lambda op: op.kind in _UNEXPORTABLE)
    exports: list[_Export] = []
    for function in module.device_exports:
        if op := unexportable.first(function):
            raise error(f"`{function.name}` is a `[CudaDeviceExport]`, so it cannot {_UNEXPORTABLE[op.kind]}", op.span)
        for direction in (None, *_DIRECTIONS) if calculus.calculus_of(function).differentiable else (None,):
            exports.append(_export(function, direction, f"entry_{len(exports)}"))
    primals, forwards, backwards = (
        [each.entry for each in exports if each.direction == d] for d in (None, *_DIRECTIONS)
    )
    module, warnings = differentiate(Module(reachable(primals)), forwards, backwards)
    return _HeaderPrinter(options, name).header(simplify(module), exports), warnings


def _parameters(function: Function, direction: Direction | None) -> dict[tuple[int | None, bool], _Parameter]:
    """By the primal's parameter, None for its result, and whether this is the derivative of it."""
    ports = {port.parameter: port for port in (*calculus.inputs(function), *calculus.outputs(function))}
    found: dict[tuple[int | None, bool], _Parameter] = {}
    for index, mode in (*enumerate(calculus.calculus_of(function).modes), (None, "out")):
        port = ports.get(index)
        if port and index is not None and not (direction == "bwd" and mode == "out"):
            found[index, False] = _Parameter(port.name or "unnamed", port.type, "in" if direction == "bwd" else mode)
        if port and port.active and direction:
            flow = {"in": "out", "out": "in"}.get(mode, mode) if direction == "bwd" else mode
            found[index, True] = _Parameter(f"d_{port.name}", port.type, flow)
    return found


def _export(function: Function, direction: Direction | None, symbol: str) -> _Export:
    parameters = _parameters(function, direction)
    result = VOID if direction == "bwd" else function.result
    taken = parameters | ({} if result is VOID else {(None, False): _Parameter("result", result, "out")})
    values = {
        key: Value(each.type if each.mode == "in" else types.pointer(each.type), each.name)
        for key, each in taken.items()
    }
    entry = Function(symbol, Region(*values.values()), VOID, FunctionKind.KERNEL, True, function.span)
    builder = Builder(entry)
    if direction is None:
        for returned in builder.call(function, *entry.parameters[: len(parameters)]):
            builder.store(values[None, False], returned)
    else:
        inputs, outputs = calculus.inputs(function), calculus.outputs(function)
        seeded, derived = (inputs, outputs) if direction == "fwd" else (outputs, inputs)
        read = [(port.parameter, False) for port in inputs] + [
            (port.parameter, True) for port in calculus.active(seeded)
        ]
        written = [(port.parameter, False) for port in outputs if direction == "fwd"]
        written += [(port.parameter, True) for port in calculus.active(derived)]
        arguments = [values[key] if taken[key].mode == "in" else builder.load(values[key]) for key in read]
        arguments[len(inputs) :] = [calculus.widened(builder, seed) for seed in arguments[len(inputs) :]]
        for key, value in zip(written, calculus.call_derivative(builder, function, direction, arguments), strict=True):
            builder.store(values[key], converted(builder, value, taken[key].type))
    builder.op(ops.RETURN)
    return _Export(function, direction, list(parameters.values()), result, entry)


class _HeaderPrinter(CudaPrinter):
    # With internal linkage, any number of files may include the header.
    namespace = ("namespace slang { namespace {", "} }  // namespace slang")

    def __init__(self, options: Options, name: str) -> None:
        super().__init__(options._replace(checked=False), "kb")
        self.public = f"kbuild::{identifier(name)}"
        self.detail = f"kbuild_{identifier(name).removesuffix('_')}_detail"
        self._texts.scope = f"::{self.detail}::"
        self._entries: list[str] = []

    def kernel(self, kernel: Function, symbol: str, sites: tuple[FaultSite, ...]) -> list[str]:
        kernel = add_lane_masks(kernel) if self._waves(kernel) else kernel
        self.define_callees(kernel)
        self._entries += self.finish(kernel, f"static KB_INLINE void {kernel.name}", self.begin(kernel))
        return []

    def header(self, module: Module, exports: list[_Export]) -> str:
        made = {function.name: result for function, result in self.emit(module).kernels.items()}
        taken = [*_DIRECTIONS, *(_public_name(each.primal) for each in exports)]
        public = PublicTypes(f"::{self.public}", f"::{self.detail}", self.declarations, taken)
        functions: dict[Direction | None, list[str]] = {None: [], "fwd": [], "bwd": []}
        signatures: set[tuple[object, ...]] = set()
        for export in exports:
            primal, result = export.primal, made[export.entry.name]
            try:
                reason = result.reason if isinstance(result, Unavailable) else None
                functions[export.direction] += self._wrapper(export, public, reason)
            except UnsharedLayout as problem:
                message = f"`{primal.name}` shares a pointer to `{problem.args[0]}`, which CUDA would pad differently"
                raise error(message, primal.span, "put each vector at a multiple of its size, or use arrays") from None
            signature = export.direction, _public_name(primal), *(public.spell(each.type) for each in export.parameters)
            if signature in signatures:
                raise error(f"CUDA would see two functions `{signature[1]}` with these parameters", primal.span)
            signatures.add(signature)
        for direction in _DIRECTIONS:
            functions[None] += _in_namespace(direction, functions[direction])
        return self._assembled(public, functions[None])

    def _wrapper(self, export: _Export, public: PublicTypes, obstacle: str | None) -> list[str]:
        names = Names()
        declared, before, passed, after = [], [], [], []
        for each, name in [(each, names.claim(each.name)) for each in export.parameters]:
            shape = "{}&" if each.mode != "in" else "const {}&" if is_large(each.type) else "{}"
            declared.append(f"{shape.format(public.spell(each.type))} {name}")
            value = public.converted(name, each.type, inwards=True)
            if each.mode == "in":
                passed.append(value)
                continue
            local = names.claim(f"own_{name}")
            before.append(f"{public.own(each.type)} {local}{f' = {value}' if each.mode == 'inout' else '{}'};")
            passed.append(f"&{local}")
            after.append(f"{name} = {public.converted(local, each.type, inwards=False)};")
        if export.result is not VOID:
            local = names.claim("result")
            before.append(f"{public.own(export.result)} {local};")
            passed.append(f"&{local}")
            after.append(f"return {public.converted(local, export.result, inwards=False)};")
        head = f"static KB_FUNCTION {public.spell(export.result)} {_public_name(export.primal)}({', '.join(declared)})"
        if obstacle:
            return [f"// {obstacle!a}", f"{head} = delete;", ""]
        body = [*before, f"::{self.detail}::{export.entry.name}({', '.join(passed)});", *after]
        return [f"{head} {{", *(f"    {line}" for line in body), "}", ""]

    def _assembled(self, public: PublicTypes, functions: list[str]) -> str:
        includes = {"stdint.h", *public.includes}
        runtime = _runtime_text(sorted(self.declarations.headers), set(), includes)
        (opening, closing), texts = self.namespace, self._texts
        generated = [opening, "", *self.declarations.lines, closing, "", *texts.prototypes]
        generated += [opening, "", *self.definitions, closing, "", *self._entries]
        lines = [
            *(f"#include <{header}>" for header in sorted(includes)),
            *(_guarded("PRELUDE", prelude) for prelude in texts.preludes()),
            "#pragma nv_diagnostic push",
            "#pragma nv_diag_suppress 1444  // CUDA 13 deprecates double4 and longlong4",
            "",
            COMMON,
            *_in_namespace(self.public, public.structs),
            *_in_namespace(self.detail, [runtime, *generated, *texts.definitions, *public.conversions]),
            *_in_namespace(self.public, functions),
            "#pragma nv_diagnostic pop",
        ]
        opening = (
            f"// Generated by kbuild, for nvcc with C++17 or later. Its functions are at the end, in {self.public}."
        )
        return "\n".join([opening, _guarded("HEADER", "\n".join(lines)), ""])


def _public_name(function: Function) -> str:
    name = identifier(function.name)
    return f"{name}_" if name in _DIRECTIONS else name


def _in_namespace(name: str, lines: list[str]) -> list[str]:
    return [f"namespace {name} {{", "", *lines, f"}}  // namespace {name}", ""] if lines else []


def _guarded(kind: str, text: str) -> str:
    """Unlike `#pragma once`, this holds for a copy of the file."""
    macro = f"KBUILD_{kind}_{hashlib.sha256(text.encode(errors='surrogateescape')).hexdigest()[:16].upper()}"
    return f"#ifndef {macro}\n#define {macro}\n{text}\n#endif"


def _runtime_text(headers: Iterable[str], seen: set[str], system_includes: set[str]) -> str:
    """These headers, each once, with what they include."""

    def expand(directive: re.Match[str]) -> str:
        own, system = directive.groups()
        system_includes.update([system] if system else [])
        return _runtime_text([own] if own else [], seen, system_includes)

    texts = []
    for header in headers:
        if header not in seen:
            seen.add(header)
            texts.append(_INCLUDE.sub(expand, (INCLUDE_DIR / "kbuild" / header).read_text(encoding="utf-8")))
    return "".join(texts)
