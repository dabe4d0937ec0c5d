"""`[CudaDeviceExport]` functions and their derivatives, as a self-contained header for hand-written CUDA.

    kbuild::shapes::area(r)     kbuild::shapes::fwd::area(r, d_r, d_result)     kbuild::shapes::bwd::area(r, d_r, 1.0f)

Each is a thin function over CUDA's own types. The generated code and its copy of the runtime are in a namespace of
their own, so that headers from different sources, or versions of kbuild, do not meet.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable

from kbuild.compiler.ir.nodes import Direction, Function
from kbuild.compiler.ir.types import VOID
from kbuild.compiler.lowering.exports import DIRECTIONS, Export
from kbuild.compiler.lowering.program import DeviceProgram, Kernel
from kbuild.compiler.targets.cfamily.declarations import is_large
from kbuild.compiler.targets.cfamily.device import DeviceKernel, Unavailable
from kbuild.compiler.targets.cfamily.names import Names, identifier
from kbuild.compiler.targets.gpu.cuda import CudaPrinter
from kbuild.compiler.targets.header.types import COMMON, PublicTypes, UnsharedLayout
from kbuild.diagnostics import error
from kbuild.runtime import INCLUDE_DIR

_INCLUDE = re.compile(r"^#include <(?:kbuild/(.*)|(.*))>\n|^#pragma once\n", re.MULTILINE)


def emit_header(program: DeviceProgram, exports: list[Export], name: str) -> str:
    """The text, whose functions are in `kbuild::<name>`."""
    return _HeaderPrinter(program, name).header(exports)


class _HeaderPrinter(CudaPrinter):
    # With internal linkage, any number of files may include the header.
    namespace = ("namespace slang { namespace {", "} }  // namespace slang")

    def __init__(self, program: DeviceProgram, name: str) -> None:
        super().__init__(program)
        self.public = f"kbuild::{identifier(name)}"
        self.detail = f"kbuild_{identifier(name).removesuffix('_')}_detail"
        self._texts.scope = f"::{self.detail}::"

    def kernel(self, kernel: Kernel, symbol: str) -> DeviceKernel:
        entry = kernel.function
        self.define_callees(entry)
        self.kernel_lines += self.finish(entry, f"static KB_INLINE void {entry.name}", self.begin(entry))
        return DeviceKernel(entry.name)

    def header(self, exports: list[Export]) -> str:
        made = {function.name: result for function, result in self.emit("kb").kernels.items()}
        taken = [*DIRECTIONS, *(_public_name(each.primal) for each in exports)]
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
        for direction in DIRECTIONS:
            functions[None] += _in_namespace(direction, functions[direction])
        return self._assembled(public, functions[None])

    def _wrapper(self, export: Export, public: PublicTypes, obstacle: str | None) -> list[str]:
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
        generated += [opening, "", *self.definitions, closing, "", *self.kernel_lines]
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
    return f"{name}_" if name in DIRECTIONS else name


def _in_namespace(name: str, lines: list[str]) -> list[str]:
    return [f"namespace {name} {{", "", *lines, f"}}  // namespace {name}", ""] if lines else []


def _guarded(kind: str, text: str) -> str:
    """Unlike `#pragma once`, this holds for a copy of the file."""
    macro = f"KBUILD_{kind}_{hashlib.sha256(text.encode(errors='surrogateescape')).hexdigest()[:16].upper()}"
    return f"#ifndef {macro}\n#define {macro}\n{text}\n#endif"


def _runtime_text(headers: Iterable[str], seen: set[str], system_includes: set[str]) -> str:
    """The text of these runtime headers, each once, with what they include expanded in place."""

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
