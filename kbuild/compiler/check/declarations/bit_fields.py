"""Bit fields, which share unsigned fields that the checker adds to their struct."""

from __future__ import annotations

from kbuild.compiler.check.context import BitField, Context, StructInfo
from kbuild.compiler.check.entities import Computed, Place
from kbuild.compiler.check.expressions import expressions, members
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Value, constant
from kbuild.compiler.ir.types import INT, INT64, UINT, UINT64, Scalar
from kbuild.compiler.syntax import tree
from kbuild.compiler.syntax.cursor import unsupported
from kbuild.diagnostics import error


def lay_out(cx: Context, info: StructInfo) -> None:
    """Replaces each run of bit fields by a word as wide as their widest type, filled from its lowest bit."""
    fields: list[tree.Variable] = []
    used = room = 0
    for variable in info.fields:
        type, width = _type_and_width(cx, variable, variable.bits) if variable.bits else (None, 0)
        if not (type and width):
            fields += [] if type else [variable]
            used = room = 0
            continue
        if not room or used + width > max(room, type.bits):
            name = info.unused_name(f"bits_{len(fields)}")
            fields.append(tree.Variable(variable.span, name, tree.Prefix({"bits"}), None, None))
            used = room = 0
        room = max(room, type.bits)
        fields[-1].type = tree.Name(variable.span, f"uint{room}_t")
        info.bit_fields[variable.name] = BitField(len(fields) - 1, used, width, type)
        used += width
    info.fields = fields


def _type_and_width(cx: Context, variable: tree.Variable, bits: tree.Expression) -> tuple[Scalar, int]:
    type = variable.type and expressions.type_of(cx, variable.type)
    if not isinstance(type, Scalar) or type.is_float:
        raise error(f"a bit field must be an integer or a `bool`, not `{type}`", variable.span)
    width = expressions.constant_integer(cx, bits)
    if not 0 <= width <= type.bits:
        raise error(f"a bit field of type `{type}` has at most {type.bits} bits, not {width}", bits.span)
    if variable.initial:
        raise unsupported("a default for a bit field", variable.initial.span, "set it in an `__init`")
    return type, width


def select(cx: Context, base: Value | Place, field: BitField) -> Value | Place:
    builder, word = cx.builder, members.part(cx, base, field.word)
    signed, unsigned = (INT64, UINT64) if field.offset + field.width > UINT.bits else (INT, UINT)
    wide = signed if field.type.kind == "int" else unsigned

    def load() -> Value:
        raised = builder.value(
            ops.SHL,
            builder.cast(members.loaded(cx, word), wide),
            constant(UINT, wide.bits - field.offset - field.width),
        )
        return builder.cast(builder.value(ops.SHR, raised, constant(UINT, wide.bits - field.width)), field.type)

    if isinstance(word, Value):
        return load()

    def store(value: Value) -> None:
        mask = (1 << field.width) - 1 << field.offset
        placed = builder.value(ops.SHL, builder.cast(value, word.type), constant(UINT, field.offset))
        kept = builder.arithmetic(ops.AND, word.load(builder), ~mask)
        word.store(builder, builder.value(ops.OR, kept, builder.arithmetic(ops.AND, placed, mask)))

    return Computed(field.type, load, store, word.read_only)
