"""Python functions that tell what one thread of a launch would do, as far as that does not depend on data.

The glue runs them when a launch fails its proof, and looks for a thread that is sure to go wrong. Each takes the bytes
of the arguments, the grid, the block, and a point: the block's index, the thread's, and an iteration of each loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.launch import launch_index
from kbuild.compiler.indices.terms import (
    CONSTANT,
    FALSE,
    ONE,
    PARAMETER,
    HostTerms,
    Term,
    all_of,
    in_order,
    launch_size,
)
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.control import exits_by, is_loop
from kbuild.compiler.ir.nodes import Op
from kbuild.compiler.ir.types import BOOL, DOUBLE, INT64, MAX_RANK, UINT, Pointer, Scalar, Struct, Tensor, Type

_MAX_TERMS = 400
_POINT = "point"
_OPERATORS = {kind.name: symbol for symbol, kind in ops.OPERATORS.items() if symbol not in ("/", "%", "<<", ">>")}
_SPELLINGS = {name: f"{{0}} {symbol} {{1}}" for name, symbol in _OPERATORS.items()} | {
    "div": "quotient({0}, {1})",
    "mod": "remainder({0}, {1})",
    "shl": "{0} << min({1}, 64)",
    "shr": "{0} >> min({1}, 64)",
    "not": "not {0}",
    "neg": "-{0}",
    "min": "min({0}, {1})",
    "max": "max({0}, {1})",
    "clamp": "min(max({0}, {1}), {2})",
    "select": "{1} if {0} else {2}",
    "cast": "{0}",
    "bitcast": "{0}",
}


class Probe(NamedTuple):
    source: str  # of a function `probe`, which gives whether the thread gets there, and then the values
    loops: int


class Prober:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.terms = HostTerms(facts.function, _MAX_TERMS)
        self._in_loop: dict[Op, Term] = {}  # whether the point's iteration of each is reached
        returns = OpSearch(lambda op: op.kind is ops.RETURN)
        counters = {loop.op: loop for loop in facts.loops.values()}
        for op, site in facts.sites.items():
            if len(op.results) == 1 and (index := launch_index(op.result)):
                kind, axis = index
                block, thread = Term(_POINT, UINT, attribute=axis), Term(_POINT, UINT, attribute=3 + axis)
                whole = (block * launch_size(ops.BLOCK_SIZE, axis) + thread).cast(UINT)
                self.terms.known[op.result] = {ops.BLOCK_INDEX: block, ops.THREAD_INDEX: thread}.get(kind, whole)
            elif is_loop(op):
                iteration, loop = Term(_POINT, INT64, attribute=6 + len(site.loops)), counters.get(op)
                self._in_loop[op] = iteration.at_most(0)
                start, stop, step = map(self.terms.of, (loop.start, loop.stop, loop.step)) if loop else (None,) * 3
                if loop and start and stop and step:
                    counter = start + iteration * step
                    self.terms.known[loop.counter] = counter.cast(loop.counter.type)
                    may_leave = returns(op) or (op.kind is ops.FOR and exits_by(op, ops.BREAK))
                    reached = (counter + 1).at_most(stop + loop.slack) & ONE.at_most(step)
                    self._in_loop[op] = reached & self._in_loop[op] if may_leave else reached
                elif op.kind is ops.FOR:
                    self._in_loop[op] = FALSE

    def reach(self, op: Op) -> Term:
        """The condition under which the thread is sure to run the op."""
        facts, path = self.facts, self.facts.paths[op]
        conditions = [self._in_loop[loop] for loop in facts.sites[op].loops]
        for condition, truth in path.guards:
            term = self.terms.of(condition)
            conditions.append(FALSE if term is None else term if truth else ~term)
        return all_of(conditions) if path.is_whole else FALSE

    def probe(self, reach: Term, values: Sequence[Term]) -> Probe | None:
        """None if some term is of a kind that it cannot spell."""
        parameters = [parameter.type for parameter in self.facts.function.parameters]
        offsets, names, lines = dict[Term, int](), dict[Term, str](), []
        terms = in_order([reach, *values])
        for term in terms:
            if term.kind == PARAMETER:
                offsets[term] = types.record_layout(parameters).offsets[term.attribute]
            elif term.kind == ops.EXTRACT.name and term.operands[0] in offsets:
                whole, index = term.operands
                if not 0 <= index.attribute < types.member_count(whole.type):
                    return None
                offsets[term] = offsets[whole] + _member_offset(whole.type, index.attribute)
            if isinstance(term.type, Scalar | Pointer):
                if (text := _spelled(term, offsets, [names.get(each, "") for each in term.operands])) is None:
                    return None
                names[term] = f"t{len(names)}"
                lines.append(f"    {names[term]} = {text}\n")
        loops = max((term.attribute - 5 for term in terms if term.kind == _POINT), default=0)
        results = "".join(f"{names[each]}, " for each in (reach, *values))
        return Probe(
            f"def probe(arguments, grid, block, point):\n{''.join(lines)}    return {results}\n", max(loops, 0)
        )


def _member_offset(whole: Type, index: int) -> int:
    if isinstance(whole, Struct):
        return types.layout(whole).offsets[index]
    return index * types.layout(types.member_type(whole, index)).size


def _spelled(term: Term, offsets: dict[Term, int], operands: list[str]) -> str | None:
    kind, type = term.kind, term.type
    bits = 8 * types.layout(type).size
    is_signed = isinstance(type, Scalar) and type.kind == "int"
    if kind == CONSTANT:
        return str(int(term.attribute))
    if kind == _POINT:
        return f"point[{term.attribute}]"
    if kind in (ops.BLOCK_SIZE.name, ops.GRID_SIZE.name):
        return f"{kind.removesuffix('_size')}[{term.attribute}]"
    if term in offsets:
        return f"read(arguments, {offsets[term]}, {bits}, {is_signed})"
    if term.operands[0] in offsets and isinstance(tensor := term.operands[0].type, Tensor):
        view = f"view(arguments, {offsets[term.operands[0]]}, {types.layout(tensor.element).alignment})"
        is_past = len(operands) > 1 and not 0 <= term.operands[1].attribute < MAX_RANK
        return (
            None
            if is_past
            else f"{view}.{kind.removeprefix('tensor_')}" + "".join(f"[{each}]" for each in operands[1:])
        )
    if not all(operands) or kind not in _SPELLINGS:
        return None
    text = " and ".join(operands) if kind == ops.AND.name and type is BOOL else _SPELLINGS[kind].format(*operands)
    if type is DOUBLE or type is BOOL:
        return text if type is DOUBLE else f"bool({text})"
    return f"wrap({text}, {bits}, {is_signed})"
