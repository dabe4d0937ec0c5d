"""`switch`, which the IR has as `if`s."""

from __future__ import annotations

from functools import reduce

from kbuild.compiler.check.built_ins.built_in_types import is_enum
from kbuild.compiler.check.context import Context
from kbuild.compiler.check.entities import Address, Place
from kbuild.compiler.check.expressions import expressions, members
from kbuild.compiler.check.statements import statements
from kbuild.compiler.ir import ops, rules
from kbuild.compiler.ir.nodes import Region, Value, constant, is_constant
from kbuild.compiler.ir.types import BOOL, INT, Type
from kbuild.compiler.syntax import tree
from kbuild.diagnostics import Note, Span, error


def switch(cx: Context, node: tree.Switch) -> None:
    default = next((case for case in node.cases if None in case.labels), None)
    matches = {case: Value(BOOL) for case in node.cases}
    with cx.recovering():
        matches = _matches(cx, node)
    bodies = {case: _without_last_break(case.statements) for case in node.cases}
    falls_through = any(not _ends_in_jump(case.statements) for case in node.cases[:-1])
    too_long = len(node.cases) > statements.LONGEST_NESTED_CHAIN
    with cx.nested():
        if falls_through or too_long or node.label or any(map(_breaks, bodies.values())):
            _as_loop(cx, node, matches, default)
        else:
            _as_chain(cx, matches, bodies, default)


def execute_alone(cx: Context, case: tree.Case) -> None:
    """Checks a case that no other falls into, as in a `__target_switch`."""
    body = _without_last_break(case.statements)
    if not _breaks(body):
        statements.execute_all(cx, body)
        return
    with statements.breakable(cx):
        statements.execute_all(cx, body)
        cx.builder.op(ops.BREAK)


def _case_body(cx: Context, body: list[tree.Statement], outside: Region) -> None:
    """Checks a case's statements. Later cases see its variables, so each is moved to one declared `outside`."""
    builder, shared = cx.builder, cx.scope.names
    own = statements.execute_all(cx, body)
    for name, (entry, *_) in own.names.items():
        if isinstance(entry, Place) or (isinstance(entry, Value) and not is_constant(entry)):
            with builder.inside(outside):
                kept = builder.variable(entry.type, name)
            builder.store(kept, members.loaded(cx, entry))
            entry = Address(kept)
        shared[name] = [entry]


def _matches(cx: Context, node: tree.Switch) -> dict[tree.Case, Value]:
    assert node.subject
    builder, subject = cx.builder, expressions.value(cx, node.subject)
    enum = subject.type if is_enum(subject.type) else None
    subject = builder.extract(subject, 0) if enum else subject
    if subject.type not in rules.BITS:
        raise error(f"a `switch` needs an integer or an enum, not `{subject.type}`", node.subject.span)
    seen: dict[Value | None, Span] = {}
    matches: dict[tree.Case, Value] = {}
    for case in node.cases:
        labels = [_label(cx, label, subject.type, enum) if label else None for label in case.labels]
        for label, written in zip(labels, case.labels, strict=True):
            if label in seen:
                raise error(
                    "this case appears twice", (written or case).span, None, Note("the first is here", seen[label])
                )
            seen[label] = (written or case).span
        never: Value = constant(BOOL, False)
        matches[case] = reduce(builder.or_, [builder.eq(subject, label) for label in labels if label], never)
    return matches


def _label(cx: Context, label: tree.Expression, type: Type, enum: Type | None) -> Value:
    """A case label's value. An enum's case may be named without the enum."""
    info = cx.program.structs[enum] if enum else None
    if info and isinstance(label, tree.Name) and label.name in info.scope.names:
        cx = cx.within(info.scope)
    return expressions.fitting_constant(type, expressions.constant_integer(cx, label), label.span)


def _as_chain(
    cx: Context,
    matches: dict[tree.Case, Value],
    bodies: dict[tree.Case, list[tree.Statement]],
    default: tree.Case | None,
) -> None:
    builder, outside = cx.builder, cx.builder.region
    settled = any(match is constant(BOOL, True) for match in matches.values())
    arms: dict[tree.Case | None, Region] = {None: Region()}
    for case, body in bodies.items():
        never = matches[case] is constant(BOOL, False) and (settled or case is not default)
        with cx.arm(unreachable=never) as arms[case]:
            _case_body(cx, body, outside)
    rest = arms[default]
    for case in reversed(bodies):
        if case is not default:
            with builder.inside(Region()) as chain:
                builder.if_(matches[case], arms[case], rest)
            rest = chain
    builder.splice(rest)


def _as_loop(cx: Context, node: tree.Switch, matches: dict[tree.Case, Value], default: tree.Case | None) -> None:
    """Builds a switch as a loop, in which every case from the matching one on runs until a `break`."""
    builder, cases = cx.builder, node.cases
    first: Value = constant(INT, cases.index(default) if default else len(cases))
    for position, case in enumerate(cases):
        first = builder.select(matches[case], constant(INT, position), first)
    with statements.breakable(cx, node.label) as frame:
        for position, case in enumerate(cases):
            always = default is not None and case is cases[-1]
            with builder.inside(Region()) as body:
                _case_body(cx, case.statements, frame.outside)
            builder.if_(constant(BOOL, True) if always else builder.lt(first, position + 1), body)
        builder.op(ops.BREAK)


def _arms(statement: tree.If) -> list[tree.Statement]:
    return [*(branch.body for branch in statement.branches), *filter(None, [statement.otherwise])]


def _ends_in_jump(body: list[tree.Statement]) -> bool:
    last = body[-1] if body else None
    if isinstance(last, tree.If):
        return last.otherwise is not None and all(_ends_in_jump([arm]) for arm in _arms(last))
    return _ends_in_jump(last.statements) if isinstance(last, tree.Block) else isinstance(last, tree.Jump | tree.Return)


def _without_last_break(body: list[tree.Statement]) -> list[tree.Statement]:
    last = body[-1] if body else None
    if isinstance(last, tree.Block):
        return [*body[:-1], tree.Block(last.span, _without_last_break(last.statements))]
    return body[:-1] if _is_break(last) else body


def _is_break(statement: tree.Statement | None) -> bool:
    return isinstance(statement, tree.Jump) and statement.keyword == "break" and statement.label is None


def _breaks(body: list[tree.Statement]) -> bool:
    """Whether a `break` in it belongs to the switch."""
    for statement in body:
        if isinstance(statement, tree.If):
            inner = _arms(statement)
        elif isinstance(statement, tree.Unrolled):
            inner = [statement.body]
        else:
            inner = statement.statements if isinstance(statement, tree.Block) else []
        if _is_break(statement) or _breaks(inner):
            return True
    return False
