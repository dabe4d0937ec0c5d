"""Finds the dimensions that a kernel uses only up to another size, so that the rest of a larger tensor is ignored.

    for %j < size(%a, 0) { load %b[%j] }      =>      dimension 0 of `b` is used up to size(a, 0)
    layer %w[15, 7], %x                       =>      dimensions 0 and 1 of `w` are used up to 16 and 8

A dimension has no such extent if the kernel asks for its size, or has any other subscript in it that is not constant.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from kbuild.compiler.analysis.access import AccessAnalysis
from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.analysis.paths import Dimension, TensorPath
from kbuild.compiler.analysis.usage import Use
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.terms import Term, part_of
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.control import alternatives, carried, exits_by
from kbuild.compiler.ir.nodes import Constant, Function, Module, Op, Value, is_constant
from kbuild.compiler.ir.rewriter import reachable
from kbuild.compiler.ir.types import MAX_RANK
from kbuild.compiler.passes.inline import MAX_INLINED_OPS, Inliner, inlined_sizes
from kbuild.compiler.passes.tidy import tidy
from kbuild.diagnostics import Span

_QUERIES = (ops.TENSOR_ELEMENT, ops.TENSOR_SIZE)


class Extent(NamedTuple):
    """Every subscript in a dimension is below `constant`, or below one of the `sizes`."""

    constant: int = 0
    sizes: tuple[Dimension, ...] = ()
    layer: Span | None = None  # of a layer that has its weights or its bias there


def row_extents(kernel: Function) -> dict[Dimension, Extent]:
    """The extents of the dimensions that loops walk up to other sizes."""
    has_loops = OpSearch(lambda op: op.kind in (ops.FOR, ops.LOOP))
    found = _extents(kernel) if has_loops(kernel) else {}
    return {dimension: extent for dimension, extent in found.items() if extent.sizes}


def layer_extents(kernel: Function) -> dict[Dimension, Extent]:
    """The extents of the dimensions that hold only layers' weights and biases."""
    has_layers = OpSearch(lambda op: op.kind in ops.LAYER_OPS)
    found = _extents(kernel) if has_layers(kernel) else {}
    return {dimension: extent for dimension, extent in found.items() if extent.layer and not extent.sizes}


def _extents(kernel: Function) -> dict[Dimension, Extent]:
    if inlined_sizes()(kernel) > MAX_INLINED_OPS // 2:
        return {}
    has_queries = OpSearch(lambda op: op.kind in _QUERIES)
    facts = Facts(tidy(Inliner(lambda callee, arguments: has_queries(callee)).inline(kernel)))
    tensors = AccessAnalysis(Module(reachable([kernel]))).of(kernel).tensors
    dimensions = [(tensor.path, at) for tensor in tensors for at in range(MAX_RANK)]
    sizes = {part_of(facts.terms.at(path), at, ops.TENSOR_SIZE): (path, at) for path, at in dimensions}
    layers = {op.operands[0].op: op for op in facts.sites if op.kind in ops.LAYER_OPS}
    windows = {op.operands[0].op for op in facts.sites if op.kind in (ops.READ_TILE, ops.WRITE_TILE)}
    escaped = {tensor.path for tensor in tensors if Use.ESCAPE in tensor.usage.use}

    uses: defaultdict[Dimension, list[Extent | None]] = defaultdict(list)
    for op in facts.sites:
        if op.kind not in _QUERIES:
            continue
        tensor, *operands = op.operands
        paths = _paths(facts.function, tensor)
        if paths is None:
            return {}
        own: dict[int, Extent | None]
        if op.kind is ops.TENSOR_SIZE and isinstance(operands[0], Constant):
            own = {int(operands[0].number): None}
        elif op.kind is ops.TENSOR_SIZE or op in windows:
            own = dict.fromkeys(range(MAX_RANK))
        else:
            own = {at: _extent_of(facts, sizes, op, subscript) for at, subscript in enumerate(operands)}
        if layer := layers.get(op):
            for at in list(own)[-2 if layer.kind is ops.LAYER else -1 :]:
                own[at] = (extent := own[at]) and extent._replace(layer=layer.span)
        for path in paths - escaped:
            for at, extent in own.items():
                uses[path, at].append(extent)
    return {dimension: _union(list(filter(None, each))) for dimension, each in uses.items() if None not in each}


def _extent_of(facts: Facts, sizes: dict[Term, Dimension], op: Op, subscript: Value) -> Extent | None:
    """The extent of one subscript, if it is a constant or a loop's counter that stays below a size."""
    form = facts.affines.of(subscript)
    if not form.terms:
        return Extent(form.constant + 1)
    variable, limits = form.plus(-form.constant), []
    if not facts.loops.keys().isdisjoint(form.atoms):
        limits += facts.limits(form, op)
        if form.constant < 0:  # what `j` stays below, so does `j - 1`
            limits += facts.limits(variable, op)
    elif start := _start_of_descent(facts, variable.atom, op):
        highest = facts.affines.of(start).plus(form.constant)
        atom = highest.plus(-highest.constant).atom
        if atom and highest.constant < 0 and (term := facts.terms.of(atom)):
            limits.append(term)
    found = [sizes[size] for size in map(_without_casts, limits) if size in sizes]
    return Extent(sizes=(found[0],)) if found else None


def _start_of_descent(facts: Facts, counter: Value | None, op: Op) -> Value | None:
    """The first value of a counter that a loop around the op only counts down."""
    for loop in facts.sites[op].loops:
        if counter and loop.kind is ops.LOOP and counter in carried(loop):
            position = carried(loop).index(counter)
            following = [facts.affines.of(end.operands[position]) for end in exits_by(loop, ops.CONTINUE)]
            if all(each.constant < 0 and each.plus(-each.constant).atom is counter for each in following):
                return loop.operands[position]
    return None


def _without_casts(term: Term) -> Term:
    return _without_casts(term.operands[0]) if term.kind == ops.CAST.name else term


def _union(extents: list[Extent]) -> Extent:
    sizes = dict.fromkeys(size for each in extents for size in each.sizes)
    layer = next((each.layer for each in extents if each.layer), None)
    return Extent(max(each.constant for each in extents), tuple(sizes), layer)


def _paths(kernel: Function, tensor: Value) -> set[TensorPath] | None:
    """The parts of parameters that a tensor may be, or None if it has been through memory or around a loop."""
    found: set[TensorPath] = set()
    pending: list[tuple[Value, TensorPath]] = [(tensor, ())]  # each with the path from it to the tensor
    seen = set(pending)
    for value, path in pending:
        op, sources = value.op, []
        if value in kernel.parameters:
            found.add((kernel.parameters.index(value), *path))
        elif op and op.kind is ops.EXTRACT:
            whole, index = op.operands
            indices = [int(index.number)] if isinstance(index, Constant) else range(types.member_count(whole.type))
            sources = [(whole, (at, *path)) for at in indices]
        elif op and op.kind is ops.MAKE:
            sources = [(member, path[1:]) for at, member in enumerate(op.operands) if at == path[0]]
        elif op and op.kind in (ops.SELECT, ops.IF):
            sources = [(each, path) for each in alternatives(value)]
        elif not is_constant(value):
            return None
        pending += [each for each in sources if each not in seen]
        seen.update(sources)
    return found
