"""`[modules.NAME.entry-points.NAME]`. The compiler reads the expressions."""

from __future__ import annotations

from kbuild.compiler.options import DTYPES, EntryPoint, Located, Output
from kbuild.manifest.document import Node

_KEYS = ("kernel", "outputs", "threads", "grid", "block", "bind", "require", "dtypes", "fully-written")
_BARE_KEYS = ("shared-memory", "cpu", "backward", "optional", "constants", "cooperative")
_BACKWARD_KEYS = ("kernel", "threads", "grid", "block", "bind", "shared-memory", "cpu", "gradients", "cooperative")


def read_entry_point(table: Node) -> EntryPoint:
    table.allow((*_KEYS, *_BARE_KEYS, "example"))
    table.child("example").has(dict, str)  # `kbuild bench` reads it
    if table.child("grid").value is None:
        table.require("threads", "say how many threads to launch, or give `grid` to count blocks")
    entry_point = _read(table)
    return entry_point._replace(backward=_backward(table.child("backward"), entry_point))


def _backward(node: Node, forward: EntryPoint) -> EntryPoint | None:
    if not node.has(str, dict):
        return None
    if isinstance(node.value, str):
        own = EntryPoint(forward.name, _expression(node))
    else:
        node.allow(_BACKWARD_KEYS)
        node.require("kernel")
        own = _read(node)._replace(name=forward.name)
    if own.threads or own.grid:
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
    listed = [Located(item.choice(DTYPES), item.span) for item in node.one_or_more()]
    return tuple({dtype.text: dtype for dtype in listed}.values())


def _sizes(node: Node) -> tuple[Located, ...]:
    return tuple(_expression(item) for item in node.one_or_more() if item.has(str, int))


def _output(entry: Node) -> Output:
    return Output(entry.key, _expression(entry) if isinstance(entry.value, str) else _sizes(entry))


def _dimensions(node: Node) -> tuple[Located, ...]:
    if isinstance(node.value, list) and not 1 <= len(node.value) <= 3:
        node.add_error(f"`{node.name}` takes one to three expressions, not {len(node.value)}")
    return _sizes(node)
