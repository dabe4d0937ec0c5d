"""`[modules.NAME.entry-points.NAME]`. The compiler reads the expressions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kbuild.compiler.options import DTYPES, EntryPoint, Located, Output
from kbuild.diagnostics import Diagnostic, Source, UserError
from kbuild.manifest.document import Node, in_order, parse_document
from kbuild.manifest.toml_text import table_text

_LAUNCH_KEYS = ("kernel", "threads", "grid", "block", "bind", "shared-memory", "cpu", "cooperative")
_KEYS = (
    *(*_LAUNCH_KEYS, "outputs", "require", "dtypes", "fully-written", "optional", "constants"),
    *("backward", "second-derivative", "example"),
)


def from_tables(tables: Mapping[str, Mapping[str, Any]]) -> tuple[EntryPoint, ...]:
    """Entry points from Python's dicts. They are read as TOML, so that an error has a line to show."""
    errors: list[Diagnostic] = []
    text = "\n".join(table_text([name], table) for name, table in tables.items())
    entry_points = tuple(map(read_entry_point, parse_document(Source("<entry_points>", text), errors).entries()))
    if errors:
        raise UserError(*in_order(errors))
    return entry_points


def read_entry_point(table: Node) -> EntryPoint:
    table.allow(_KEYS)
    table.child("example").has(dict, str)  # `kbuild bench` reads it
    entry_point, backward = _read(table), table.child("backward")
    if (second := table.child("second-derivative")).get(False):
        entry_point = entry_point._replace(second_derivative=second.key)
    if isinstance(backward.value, str) and ":" in backward.value.replace("::", ""):
        return entry_point._replace(python_backward=_python_function(backward))
    return entry_point._replace(backward=_backward(backward, entry_point))


def _python_function(node: Node) -> Located:
    module, _, name = node.value.partition(":")
    if not all(map(str.isidentifier, [*module.split("."), *name.split(".")])):
        node.add_error("this is not the name of a Python function", 'write "package.module:function"')
    return _expression(node)


def _backward(node: Node, forward: EntryPoint) -> EntryPoint | None:
    if not node.has(str, dict):
        return None
    if isinstance(node.value, str):
        own = EntryPoint(forward.name, _expression(node))
    else:
        node.allow((*_LAUNCH_KEYS, "gradients"))
        node.require("kernel")
        own = _read(node)._replace(name=forward.name)
    if own.has_launch:
        return own
    block, shared_memory = own.block or forward.block, own.shared_memory or forward.shared_memory
    return own._replace(threads=forward.threads, grid=forward.grid, block=block, shared_memory=shared_memory)


def _read(table: Node) -> EntryPoint:
    shared_memory, cpu = table.child("shared-memory"), table.child("cpu")
    kernel, threads, grid = table.child("kernel"), table.child("threads"), table.child("grid")
    if threads.value is not None and grid.value is not None:
        table.add_error("an entry point takes `threads` or `grid`, not both", span=grid.key.span)
    return EntryPoint(
        name=table.key,
        kernel=_expression(kernel) if kernel.has(str) else table.key,
        outputs=tuple(_output(entry) for entry in table.child("outputs").entries() if entry.has(str, list)),
        threads=_dimensions(threads),
        grid=_dimensions(grid),
        block=_dimensions(table.child("block")),
        bind=tuple(
            (entry.key, _expression(entry))
            for entry in table.child("bind").entries()
            if entry.has(str, int, float, bool)
        ),
        require=tuple(map(_expression, table.child("require").strings())),
        dtypes=_dtypes(table.child("dtypes")),
        fully_written=tuple(map(_expression, table.child("fully-written").strings())),
        shared_memory=_expression(shared_memory) if shared_memory.has(str, int) else None,
        cpu=_expression(cpu) if cpu.has(str) else None,
        optional=tuple(map(_expression, table.child("optional").strings())),
        constants=tuple(map(_expression, table.child("constants").strings())),
        gradients=tuple((each.key, _expression(each)) for each in table.child("gradients").entries() if each.has(str)),
        cooperative=table.child("cooperative").get(False),
    )


def _expression(node: Node) -> Located:
    return Located(str(node.value), node.span)


def _dtypes(node: Node) -> tuple[Located, ...]:
    if node.value == []:
        node.add_error("`dtypes` needs at least one dtype")
    listed = []
    for item in node.one_or_more():
        if item.value == []:
            item.add_error("each array in `dtypes` needs a dtype for each generic argument")
        listed.append(Located(",".join(each.choice(DTYPES) for each in item.one_or_more()), item.span))
    return tuple({dtype.text: dtype for dtype in listed}.values())


def _sizes(node: Node) -> tuple[Located, ...]:
    return tuple(_expression(item) for item in node.one_or_more() if item.has(str, int))


def _output(entry: Node) -> Output:
    return Output(entry.key, _expression(entry) if isinstance(entry.value, str) else _sizes(entry))


def _dimensions(node: Node) -> tuple[Located, ...]:
    if isinstance(node.value, list) and not 1 <= len(node.value) <= 3:
        node.add_error(f"`{node.name}` takes one to three expressions, not {len(node.value)}")
    return _sizes(node)
