"""The IR as text, for people."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import (
    Constant,
    ConstantAggregate,
    Function,
    Module,
    Op,
    Region,
    SharedVariable,
    Value,
    Zero,
)
from kbuild.compiler.ir.types import VOID, Type


def print_module(module: Module) -> str:
    return "\n".join(print_function(function) for function in module.functions)


def print_function(function: Function) -> str:
    printer = _Printer()
    export = "export " if function.exported else ""
    head = f"{export}{function.kind.name.lower()} {function}({printer.define(function.parameters)})"
    result = "" if function.result is VOID else f" -> {function.result}"
    return "\n".join([f"{head}{result} {{", *printer.region(function.body, "  "), "}\n"])


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Value, str] = {}
        self.taken: Counter[str | None] = Counter()

    def use(self, value: Value) -> str:
        if isinstance(value, Constant):
            return str(value.number).lower()
        if isinstance(value, ConstantAggregate):
            return f"{{{', '.join(map(self.use, value.members))}}}"
        if isinstance(value, Zero):
            return "{}"
        if value not in self.names:
            count = self.taken[value.name]
            self.taken[value.name] += 1
            if value.name is None:
                self.names[value] = f"%{count}"
            else:
                self.names[value] = f"%{value.name}.{count}" if count else f"%{value.name}"
        return self.names[value]

    def define(self, values: Iterable[Value]) -> str:
        return ", ".join(f"{self.use(value)}: {value.type}" for value in values)

    def region(self, region: Region, indent: str) -> Iterator[str]:
        for op in region.ops:
            if op.kind is ops.YIELD and not op.operands:
                continue
            operands = ", ".join(map(self.use, op.operands))
            line = indent + (f"{self.define(op.results)} = " if op.results else "")
            line += " ".join(filter(None, [op.kind.name, _attribute(op), operands]))
            for index, inner in enumerate(op.regions):
                lines = list(self.region_with_arguments(inner, indent))
                if index == 0 or len(lines) > 1:
                    yield line + " else" * index + lines[0]
                    yield from lines[1:]
                    line = indent + "}"
            yield line

    def region_with_arguments(self, region: Region, indent: str) -> Iterator[str]:
        yield f" ({self.define(region.arguments)}) {{" if region.arguments else " {"
        yield from self.region(region, indent + "  ")


def _attribute(op: Op) -> str:
    attribute = op.attribute
    if attribute is None or isinstance(attribute, Type) or op.kind is ops.IF:
        return ""  # the result's type shows it
    if isinstance(attribute, ops.Loop):
        hints = {"unroll": attribute.unroll, "max_iterations": attribute.max_iterations}
        return " ".join(f"[{name}={hint}]" for name, hint in hints.items() if hint is not None)
    return f"@{attribute.name}" if isinstance(attribute, SharedVariable) else f"[{attribute!r}]"
