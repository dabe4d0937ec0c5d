"""The tables of common/variants.h, by which the host chooses among a CUDA kernel's variants."""

from __future__ import annotations

from collections.abc import Callable

from kbuild.compiler.indices.terms import Term
from kbuild.compiler.targets.cfamily.device import DeviceVariant
from kbuild.compiler.targets.cfamily.names import string_literal
from kbuild.compiler.targets.cfamily.syntax import initialiser


def fold_table(name: str) -> list[str]:
    """Lines that define `name` as the kernel that adds replicas to their tensor."""
    return [
        f"static kb::host::LoadedKernel {name}_loaded[kb::host::loaded_kernel_slots];",
        f'static const kb::host::Variant {name}{{"kb_fold_replicas", {name}_loaded}};',
    ]


def variant_tables(name: str, variants: tuple[DeviceVariant, ...], spell: Callable[[Term | None], str]) -> list[str]:
    """Lines that define the list `name`. `spell` gives the name of a function that evaluates a term."""
    lines = [f"static kb::host::LoadedKernel {name}_loaded[{len(variants)}][kb::host::loaded_kernel_slots];"]
    fold = "nullptr"
    if any(tensor.sharing.scalar_size for variant in variants for tensor in variant.tensors):
        lines += fold_table(f"{name}_fold")
        fold = f"&{name}_fold"
    rows = []
    for index, (symbol, tensors, suits, threads, divisors, teams, *launch) in enumerate(variants):
        table = f"{name}_tensors_{index}"
        lines += [
            f"static const kb::host::TensorLayout {table}[] = {{",
            *(f"    {initialiser(each)}," for each in tensors),
            "};",
        ]
        fields = [string_literal(symbol), f"{name}_loaded[{index}]", len(tensors), table, fold]
        fields += [spell(suits), tuple(map(spell, threads)), tuple(map(spell, divisors))]
        fields += [(spell(teams.width), *teams[1:]), *launch]
        if variants[index].bundle_capacity:
            bundled = string_literal(f"bundled_{symbol}")
            lines += [
                f"static kb::host::LoadedKernel {table}_loaded[kb::host::loaded_kernel_slots];",
                f"static const kb::host::Variant {table}_bundled{{{bundled}, {table}_loaded}};",
            ]
            fields.append(f"&{table}_bundled")
        rows.append(f"    {initialiser(fields)},")
    return [*lines, f"static const kb::host::Variant {name}[] = {{", *rows, "    {},", "};"]
