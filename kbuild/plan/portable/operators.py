"""Writes the C++ functions and methods for torch's operators, from the schemas that come with torch.

    sum.dim_IntList(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor

becomes `at::sum` and `Tensor::sum`, with the parameters and defaults that libtorch gives them.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

_NAMES = Path(__file__).with_name("operators.txt")

# By a schema's type, without its alias marks or a list's length. An overload with any other type is left out.
_PARAMETER_TYPES = {
    "Tensor": "const Tensor&",
    "Tensor?": "const std::optional<Tensor>&",
    "Tensor[]": "TensorList",
    "Scalar": "const Scalar&",
    "Scalar?": "const std::optional<Scalar>&",
    "int[]": "IntArrayRef",
    "int[]?": "OptionalIntArrayRef",
    "float[]?": "std::optional<ArrayRef<double>>",
    "Generator?": "std::nullopt_t",
}
_VALUE_TYPES = {
    "int": "int64_t",
    "float": "double",
    "bool": "bool",
    "str": "std::string_view",
    **{name: name for name in ("ScalarType", "Layout", "Device", "MemoryFormat")},
}
_PARAMETER_TYPES |= _VALUE_TYPES | {f"{name}?": f"std::optional<{cpp}>" for name, cpp in _VALUE_TYPES.items()}
_RESULT_TYPES = {"Tensor": "Tensor", "Tensor[]": "std::vector<Tensor>", **_VALUE_TYPES}
_DEFAULTS = {
    "None": "std::nullopt",
    "True": "true",
    "False": "false",
    "Mean": "1",
    "long": "kLong",
    "contiguous_format": "MemoryFormat::Contiguous",
}
# These parameters together become one TensorOptions.
_OPTIONS = {
    "dtype": "options.scalar_type_opt()",
    "layout": "options.layout_opt()",
    "device": "options.device_opt()",
    "pin_memory": "options.pinned_memory_opt()",
}
_TEMPLATE = "template <class K = kb::portable::Calls>"


class Parameter(NamedTuple):
    type: str
    name: str
    default: str | None
    is_written: bool
    is_keyword: bool


class Schema(NamedTuple):
    name: str
    overload: str
    parameters: list[Parameter]
    results: list[str]
    variants: list[str]  # "function", "method" or both

    @property
    def outputs(self) -> list[Parameter]:
        """The `out` parameters, which come first in C++."""
        return [each for each in self.parameters if each.is_written and each.is_keyword]

    @property
    def has_options(self) -> bool:
        return _OPTIONS.keys() <= {each.name for each in self.parameters}


class Headers(NamedTuple):
    methods: str  # for the inside of the class
    functions: str


def operator_names() -> list[str]:
    return re.sub(r"#.*", "", _NAMES.read_text()).split()


def operator_headers(native_functions: str) -> Headers:
    """The headers, given the text of torch's native_functions.yaml."""
    schemas = list(_schemas(native_functions, set(operator_names())))
    methods = [_definition(each, is_method=True) for each in schemas if "method" in each.variants]
    functions = [each for each in schemas if "function" in each.variants]
    factories = [each for each in functions if each.has_options]
    lines = ["#pragma once", "namespace at {", *(_definition(each, is_method=False) for each in functions), "}"]
    lines += ["namespace torch {", *map(_factory, factories), "}"]
    return Headers("\n".join([*methods, ""]), "\n".join([*lines, ""]))


def _schemas(text: str, wanted: set[str]) -> Iterator[Schema]:
    for entry in text.split("\n- func: ")[1:]:
        found = re.match(r"(\w+)(?:\.(\w+))?\((.*)\) -> (.*)", entry)
        if not found or found[1].removesuffix("_") not in wanted:
            continue
        variants = re.search(r"^  variants: (.*)", entry, re.M)
        without_default = re.search(r"^  cpp_no_default_args: (.*)", entry, re.M)
        parameters = list(_parameters(found[3], re.findall(r"\w+", without_default[1]) if without_default else []))
        results = [each.split()[0] for each in _plain(found[4]).strip("()").split(", ") if each]
        if all(each.type in _PARAMETER_TYPES for each in parameters) and all(each in _RESULT_TYPES for each in results):
            kinds = re.findall(r"\w+", variants[1]) if variants else ["function"]
            yield Schema(found[1], found[2] or "", parameters, results, kinds)


def _plain(types: str) -> str:
    """Without alias marks, symbolic integers or the lengths of lists."""
    return re.sub(r"(?<=Tensor)\([^)]*\)|(?<=\[)\d+(?=\])", "", types).replace("SymInt", "int")


def _parameters(text: str, without_default: Sequence[str]) -> Iterator[Parameter]:
    is_keyword = False
    for part in re.split(r", (?![^\[]*\])", text) if text else ():
        if part == "*":
            is_keyword = True
            continue
        declaration, _, default = part.partition("=")
        kind, _, name = declaration.rpartition(" ")
        has_default = default and name not in without_default
        yield Parameter(_plain(kind), name, default if has_default else None, "!" in kind, is_keyword)


def _cpp_parameters(schema: Schema, is_method: bool) -> list[tuple[str, str, str | None]]:
    """The type, the name and the default of each."""
    listed: list[tuple[str, str, str | None]] = [("const Tensor&", _cpp_name(each), None) for each in schema.outputs]
    for each in schema.parameters:
        default = each.default and _DEFAULTS.get(each.default, each.default)
        if each in schema.outputs or (is_method and each.name == "self"):
            continue
        if not (schema.has_options and each.name in _OPTIONS):
            spelled = default and default.replace("[", "{").replace("]", "}").replace("'", '"')
            listed.append((_PARAMETER_TYPES[each.type], _cpp_name(each), spelled))
        elif each.name == "dtype":
            listed.append(("TensorOptions", "options", "{}" if each.default == "None" else default))
    # C++ allows a default only where all the later parameters have one.
    required = max((index for index, (_, _, default) in enumerate(listed) if default is None), default=-1)
    return [(kind, name, default if index > required else None) for index, (kind, name, default) in enumerate(listed)]


def _cpp_name(parameter: Parameter) -> str:
    """A user's macro may have any usual name, such as `N` or `p`, so these have a prefix."""
    return f"kb_{parameter.name}"


def _heading(schema: Schema, is_method: bool) -> str:
    name = f"{schema.name}_out" if schema.outputs else schema.name
    parameters = (
        f"{kind} {each}" + (f" = {default}" if default else "")
        for kind, each, default in _cpp_parameters(schema, is_method)
    )
    return f"{name}({', '.join(parameters)}){' const' if is_method else ''}"


def _argument(schema: Schema, parameter: Parameter, is_method: bool) -> str:
    if is_method and parameter.name == "self":
        return "*this"
    if schema.has_options and parameter.name in _OPTIONS:
        return _OPTIONS[parameter.name]
    if schema.has_options and parameter.name == "memory_format":
        return "kb_memory_format ? kb_memory_format : options.memory_format_opt()"
    return _cpp_name(parameter)


def _definition(schema: Schema, is_method: bool) -> str:
    results = [_RESULT_TYPES[each] for each in schema.results] or ["void"]
    result = results[0] if len(results) == 1 else f"std::tuple<{', '.join(results)}>"
    positional = [each.name for each in schema.parameters if not each.is_keyword]
    keywords = [each.name for each in schema.parameters if each.is_keyword]
    whole_name = f"{schema.name}.{schema.overload}".removesuffix(".")
    operator = f'"{whole_name}", "{" ".join([*positional, "*", *keywords])}", {len(schema.results)}'
    arguments = ", ".join(_argument(schema, each, is_method) for each in schema.parameters)
    call = f"K::template run<{result}>(kb_op, {arguments})"
    body = f"return {call};"
    written = [_argument(schema, each, is_method) for each in schema.parameters if each.is_written]
    if len(written) == len(schema.results) == 1:
        result, body = "Tensor&", f"{call}; return const_cast<Tensor&>({written[0]});"
    body = f"static kb::portable::Operator kb_op{{{operator}}}; {body}"
    return f"{_TEMPLATE} {result} {_heading(schema, is_method)} {{ {body} }}"


def _factory(schema: Schema) -> str:
    arguments = ", ".join(name for _, name, _ in _cpp_parameters(schema, is_method=False))
    made = f"kb::portable::with_requires_grad(at::{schema.name}<K>({arguments}), options)"
    return f"{_TEMPLATE} Tensor {_heading(schema, is_method=False)} {{ return {made}; }}"
