"""`__intrinsic_asm`. Each use becomes a function outside `namespace slang`, where no user's name hides CUDA's."""

from __future__ import annotations

import re
from typing import NamedTuple

from kbuild.compiler.analysis.pointers import origin_of
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Constant, Op, Value
from kbuild.compiler.ir.types import VOID, Pointer, Tensor, Type, Vector, is_small_float
from kbuild.compiler.targets.cfamily.declarations import Declarations, is_large
from kbuild.compiler.targets.cfamily.names import line_directive
from kbuild.compiler.targets.cfamily.syntax import ATOM, Expression, call
from kbuild.diagnostics import error

_PLACEHOLDER = re.compile(r"\$(?:(?P<form>[TSNG*]?)(?P<index>\d+)|TR|\$|\w*)")
VECTOR_STEMS: dict[Type, str] = {
    types.INT8: "char",
    types.UINT8: "uchar",
    types.INT16: "short",
    types.UINT16: "ushort",
    types.INT: "int",
    types.UINT: "uint",
    types.INT64: "longlong",
    types.UINT64: "ulonglong",
    types.FLOAT: "float",
    types.DOUBLE: "double",
}


class _SmallFloat(NamedTuple):
    name: str
    header: str  # slow to compile, so included only for text that has the type or holds `word`
    word: str


CUDA_SMALL_FLOATS: dict[Type, _SmallFloat] = {
    types.HALF: _SmallFloat("__half", "cuda_fp16.h", "half"),
    types.BFLOAT16: _SmallFloat("__nv_bfloat16", "cuda_bf16.h", "bfloat16"),
    types.FLOAT_E4M3: _SmallFloat("__nv_fp8_e4m3", "cuda_fp8.h", "fp8"),
    types.FLOAT_E5M2: _SmallFloat("__nv_fp8_e5m2", "cuda_fp8.h", "fp8"),
}


class TextFunctions:
    def __init__(self, declarations: Declarations) -> None:
        self.declarations = declarations
        self.scope = "::"  # where the functions will be
        self.in_host_code = False  # where, as with slangc, text that names no target is C++
        self.prototypes: list[str] = []
        self.definitions: list[str] = []
        self._cuda_headers: set[str] = set()
        self._preludes: dict[str, str] = {}
        self._names: dict[tuple[str, ...], str] = {}

    def preludes(self) -> list[str]:
        return [*(f"#include <{header}>" for header in sorted(self._cuda_headers)), *self._preludes.values()]

    def require(self, op: Op) -> None:
        """Add the op's preludes, and the headers that they or its text need."""
        text: ops.Text = op.attribute
        self.declarations.headers.add("common/intrinsic_asm.h")
        for prelude in text.preludes:
            self._preludes.setdefault(prelude, f"{line_directive(op.span)}\n{prelude}" if op.span else prelude)
        if self._is_cuda(op):
            written = " ".join([text.template, *text.preludes])
            self._cuda_headers |= {each.header for each in CUDA_SMALL_FLOATS.values() if each.word in written}

    def _is_cuda(self, op: Op) -> bool:
        return op.attribute.target == "cuda" and not self.in_host_code

    def call(self, op: Op, operands: list[Expression]) -> Expression:
        self.require(op)
        writer = _Writer(op, self._is_cuda(op), self.declarations, self._cuda_headers)
        result, parameters, body = self.declarations.type(op.attribute.result), writer.parameters(), writer.body()
        key = (result, parameters, *body)
        if key not in self._names:
            self._names[key] = f"kb_text_{len(self._names) + 1}"
            head = f"static KB_INLINE {result} {self._names[key]}({parameters})"
            self.prototypes.append(f"{head};")
            self.definitions += [f"{head} {{", *body, "}", ""]
        return call(f"{self.scope}{self._names[key]}", [operands[index] for index in writer.passed])


class _Writer:
    """Writes one use. Its text sees the types of Slang's own prelude, so operands and the result are converted."""

    def __init__(self, op: Op, on_cuda: bool, declarations: Declarations, cuda_headers: set[str]) -> None:
        self.op = op
        self.on_cuda = on_cuda
        self.text: ops.Text = op.attribute
        self.declarations = declarations
        self.cuda_headers = cuda_headers
        # A constant is written into the text, where it may be a template argument.
        self.passed = {index: value for index, value in enumerate(op.operands) if not self._is_literal(value)}

    @staticmethod
    def _is_literal(value: Value) -> bool:
        return isinstance(value, Constant) and not is_small_float(value.type)

    def parameters(self) -> str:
        shapes = {index: "const {}&" if is_large(value.type) else "{}" for index, value in self.passed.items()}
        return ", ".join(
            f"{shapes[index].format(self.declarations.type(value.type))} kb_{index}"
            for index, value in self.passed.items()
        )

    def body(self) -> list[str]:
        before: list[str] = []
        after: list[str] = []
        for index, value in self.passed.items():
            own, theirs, source = self.declarations.type(value.type), self._type(value.type), f"kb_{index}"
            pointee = value.type.pointee if isinstance(value.type, Pointer) else None
            if isinstance(pointee, Vector) and origin_of(value) is ops.VARIABLE:
                # CUDA's vectors are more strictly aligned than a local one is.
                before.append(f"auto kb_copy_{index} = kb::bit_cast<{self._type(pointee)}>(*{source});")
                after.append(f"*{source} = kb::bit_cast<{self.declarations.type(pointee)}>(kb_copy_{index});")
                source = f"&kb_copy_{index}"
            elif own != theirs and isinstance(value.type, Tensor):
                source = f"{theirs}({source})"
            elif own != theirs:
                source = f"kb::bit_cast<{theirs}>({source})"
            before.append(f"[[maybe_unused]] {theirs} _{index} = {source};")
        code, result = _PLACEHOLDER.sub(self._substitute, self._template()), self._type(self.text.result)
        if self.text.result is not VOID:
            after.append(f"return kb::bit_cast<{self.declarations.type(self.text.result)}>(kb_result);")
        gives = "" if self.text.result is VOID else f"{result} kb_result = "
        if not gives or re.search(r"\breturn\b", code):
            opening, closing = f"{gives}[&]() -> {result} {{", ";}();"
        else:
            opening, closing = f"{gives}(", ");"
            code = code.rstrip("; \n")
        located = [line_directive(self.op.span)] if self.op.span else []
        return [
            *(f"    {line}" for line in [*before, opening]),
            *located,
            f"        {code}",
            *located,
            *(f"    {line}" for line in [closing, *after]),
        ]

    def _template(self) -> str:
        """The text with its shorthands expanded: a bare name is a function to call, and `.name` a method of `$0`."""
        template = self.text.template
        if re.fullmatch(r"[A-Za-z_][\w:]*", template):
            return f"{template}($*0)"
        return f"$0{template}($*1)" if re.fullmatch(r"\.\w+", template) else template

    def _substitute(self, match: re.Match[str]) -> str:
        if match[0] in ("$$", "$TR"):
            return "$" if match[0] == "$$" else self._type(self.text.result)
        if match["index"] is None:
            known = "use $0, $*0, $T0, $TR, $S0, $N0, $G0, $[0] or $$"
            raise error(f"`{match[0]}` is not supported in `__intrinsic_asm`", self.op.span, known)
        form, index, operands = match["form"], int(match["index"]), self.op.operands
        if form == "*":
            return ", ".join(map(self._operand, range(index, len(operands))))
        if form == "G":
            argument = self.text.generic_arguments[index]
            return self._type(argument) if isinstance(argument, Type) else str(int(argument))
        type = operands[index].type
        if form == "N":
            return str(type.length if isinstance(type, Vector) else 1)
        if form == "S":
            return self._type(types.scalar_of(type) or type)
        return self._type(type) if form == "T" else self._operand(index)

    def _operand(self, index: int) -> str:
        return f"_{index}" if index in self.passed else self.declarations.constant(self.op.operands[index]).within(ATOM)

    def _type(self, type: Type) -> str:
        on_cuda = self.on_cuda
        if isinstance(type, Tensor):
            return "TensorView"
        if isinstance(type, Pointer):
            return f"{self._type(type.pointee)}*"
        if isinstance(type, Vector):
            if on_cuda and type.element in VECTOR_STEMS:
                return f"{VECTOR_STEMS[type.element]}{type.length}"
            element = self._type(type.element)
            is_pair = on_cuda and type.element in (types.HALF, types.BFLOAT16) and type.length == 2
            return f"{element}2" if is_pair else f"kb::Components<{element}, {type.length}>"
        if on_cuda and type in CUDA_SMALL_FLOATS:
            name, header, _ = CUDA_SMALL_FLOATS[type]
            self.cuda_headers.add(header)
            return name
        return self.declarations.type(type)
