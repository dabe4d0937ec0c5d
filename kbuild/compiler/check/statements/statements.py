"""Statements, and the jumps between them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kbuild.compiler.check.built_ins import escapes, matrix_layout
from kbuild.compiler.check.context import Context
from kbuild.compiler.check.declarations import declarations, structs, variables
from kbuild.compiler.check.entities import Address, Inferred, Scattered, Silent, Unknown
from kbuild.compiler.check.expressions import conversions, expressions, members, signs
from kbuild.compiler.check.scopes import Scope
from kbuild.compiler.check.statements import switches
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import FALSE, Region, Value, constant
from kbuild.compiler.ir.types import BOOL, INT, VOID
from kbuild.compiler.syntax import tree
from kbuild.diagnostics import error

MAX_UNROLLED = 10_000
LONGEST_NESTED_CHAIN = 64  # in the IR, a chain of `else if` is as deep as it is long


@dataclass(eq=False)
class Breakable:
    """A loop, or a switch or a long `else if` chain that runs as a loop of one iteration."""

    outside: Region
    label: str | None = None
    next_iteration: Callable[[], None] | None = None  # None if it has one iteration
    takes_break: bool = True
    # Jumps that pass through it: each sets its flag, breaks, and goes on from outside.
    passing: dict[tuple[Breakable, str], Value] = field(default_factory=dict)


class Deferred(NamedTuple):
    body: tree.Statement
    scope: Scope
    loops: int  # how many breakables are around it


def execute(cx: Context, statement: tree.Statement) -> None:
    with cx.recovering():
        cx.at(statement.span)
        cx.builder.budget.spend(1, cx.builder.span)
        match statement:
            case tree.Evaluate():
                _evaluate(cx, statement.expression)
            case tree.Variable():
                variables.declare_local(cx, statement)
            case tree.Block():
                execute_all(cx, statement.statements)
            case tree.If():
                _if(cx, statement.branches, [statement.otherwise] if statement.otherwise else [])
            case tree.Return():
                _return(cx, statement)
            case tree.Loop():
                _loop(cx, statement)
            case tree.Jump():
                _jump_statement(cx, statement)
            case tree.Switch():
                (switches.switch if statement.subject else escapes.target_switch)(cx, statement)
            case tree.Unrolled():
                _unrolled(cx, statement)
            case tree.Defer():
                scope = copy(cx.scope)
                scope.names = dict(scope.names)  # it sees no later declaration
                cx.deferred.append(Deferred(statement.body, scope, len(cx.breakables)))
            case tree.Asm():
                escapes.asm(cx, statement)
            case tree.Broken():
                cx.scope.names.setdefault(statement.name, [Unknown()])
                raise Silent
            case tree.Declaration():
                declarations.declare_in_function(cx, statement)


def execute_all(cx: Context, statements: list[tree.Statement]) -> Scope:
    """Checks a block, and returns its scope."""
    outer = len(cx.deferred)
    with cx.nested() as scope:
        for statement in statements:
            execute(cx, statement)
    _run_deferred(cx, cx.deferred[outer:])
    del cx.deferred[outer:]
    return scope


def _run_deferred(cx: Context, deferred: list[Deferred]) -> None:
    """Adds a copy of each deferred statement, last first, on one way out of their blocks."""
    for each in reversed(deferred):
        inner = replace(cx, scope=each.scope, breakables=[], deferred=[], is_deferred=True)
        execute_all(inner, [each.body])
        cx.failed, cx.unrolled = inner.failed, inner.unrolled


def recovered_condition(cx: Context, node: tree.Expression) -> Value:
    """A condition's value; after an error an unknown one, so that what it guards is still checked."""
    with cx.recovering():
        return expressions.condition(cx, node)
    return Value(BOOL)


def _if(cx: Context, branches: list[tree.Branch], otherwise: list[tree.Statement]) -> None:
    if len(branches) > LONGEST_NESTED_CHAIN:
        with breakable(cx) as frame:
            frame.takes_break = False
            for branch in branches:
                condition, then = _branch(cx, branch)
                cx.builder.close(then, ops.BREAK)
                cx.builder.if_(condition, then)
            execute_all(cx, otherwise)
            cx.builder.op(ops.BREAK)
        return
    condition, then = _branch(cx, branches[0])
    with cx.arm(unreachable=condition is constant(BOOL, True)) as rest:
        if len(branches) > 1:
            _if(cx, branches[1:], otherwise)
        else:
            execute_all(cx, otherwise)
    cx.at(branches[0].span)
    cx.builder.if_(condition, then, rest)


def _branch(cx: Context, branch: tree.Branch) -> tuple[Value, Region]:
    with cx.nested() as scope:
        if isinstance(branch.condition, tree.Variable):
            condition = _unwrap(cx, branch.condition, scope)
        else:
            condition = recovered_condition(cx, branch.condition)
        with cx.arm(unreachable=condition is constant(BOOL, False)) as then:
            if not (condition is FALSE and _tests_type(cx, branch.condition)):
                execute_all(cx, [branch.body])
    return condition, then


def _tests_type(cx: Context, condition: tree.Node) -> bool:
    """Whether generic code asks what a type is, so that what it guards need not suit the other types."""
    is_generic = any(scope.binds_generics for scope in cx.scope.chain())
    return is_generic and any(isinstance(each, tree.Binary) and each.operator == "is" for each in tree.walk(condition))


def _unwrap(cx: Context, variable: tree.Variable, scope: Scope) -> Value:
    """Checks `if (let x = optional)`, and returns its condition."""
    assert variable.initial
    with cx.recovering():
        optional = expressions.value(cx, variable.initial)
        if not cx.is_instance(optional.type, "Optional"):
            raise error(f"`if (let ...)` needs an `Optional`, not `{optional.type}`", variable.initial.span)
        held, present = cx.builder.members(optional)
        scope.names[variable.name] = [cx.builder.named(held, variable.name)]
        return present
    scope.names[variable.name] = [Unknown()]
    return Value(BOOL)


def leave(cx: Context) -> None:
    """Adds a `return` with no value."""
    _run_deferred(cx, cx.deferred)
    cx.builder.op(ops.RETURN, *([members.loaded(cx, cx.this)] if cx.initialises and cx.this else []))


def _return(cx: Context, node: tree.Return) -> None:
    if cx.is_deferred:
        raise error("`return` cannot leave a `defer`", node.span)
    if isinstance(cx.result, Inferred):
        cx.result.returned.extend(expressions.operands(cx, filter(None, [node.value])))
        return
    returns_nothing = cx.result is VOID or cx.initialises
    if node.value is None:
        if not returns_nothing and not isinstance(cx.result, Unknown):
            raise error(f"this `return` needs a `{cx.result}`", node.span)
        leave(cx)
        return
    given = expressions.operand(cx, node.value)
    if isinstance(cx.result, Unknown):
        raise Silent
    if returns_nothing and given.type is VOID:
        leave(cx)
    elif cx.result is VOID:
        raise error("this function returns nothing", node.value.span)
    elif not cx.returns_address:
        _return_value(cx, conversions.convert(cx, given, cx.result))
    elif isinstance(given.entity, Address | Scattered) and given.type is cx.result:
        owner = cx.this.type if cx.this else VOID
        _return_value(cx, matrix_layout.reference(cx, owner, given.entity, given.span))
    else:
        raise error(f"a `ref` accessor must return a variable of type `{cx.result}`", node.value.span)


def _return_value(cx: Context, value: Value) -> None:
    _run_deferred(cx, cx.deferred)
    cx.builder.op(ops.RETURN, value)


@contextmanager
def breakable(cx: Context, label: str | None = None, hints: ops.Loop | None = None) -> Iterator[Breakable]:
    """A loop around what the `with` block adds."""
    builder, span = cx.builder, cx.builder.span
    frame = Breakable(builder.region, label)
    cx.breakables.append(frame)
    try:
        with builder.inside(Region()) as body:
            yield frame
    finally:
        cx.breakables.pop()
    builder.span = span
    builder.loop(body, hints=hints)
    for (target, keyword), flag in frame.passing.items():
        with builder.when(builder.load(flag)):
            _jump(cx, target, keyword)


def _jump_statement(cx: Context, node: tree.Jump) -> None:
    for target in reversed(cx.breakables):
        takes_it = target.takes_break if node.keyword == "break" else target.next_iteration
        if takes_it and node.label in (None, target.label):
            _run_deferred(cx, [each for each in cx.deferred if each.loops > cx.breakables.index(target)])
            _jump(cx, target, node.keyword)
            return
    if cx.is_deferred:
        raise error(f"`{node.keyword}` cannot leave a `defer`", node.span)
    message = f"no loop here is labelled `{node.label}`" if node.label else f"`{node.keyword}` is not in a loop"
    raise error(message, node.span)


def _jump(cx: Context, target: Breakable, keyword: str) -> None:
    builder, innermost = cx.builder, cx.breakables[-1]
    if innermost is not target:
        if (target, keyword) not in innermost.passing:
            with builder.inside(innermost.outside):
                innermost.passing[target, keyword] = builder.variable(BOOL, f"do_{keyword}", constant(BOOL, False))
        builder.store(innermost.passing[target, keyword], constant(BOOL, True))
    elif keyword == "continue" and target.next_iteration:
        target.next_iteration()
    builder.op(ops.CONTINUE if innermost is target and keyword == "continue" else ops.BREAK)


def _loop(cx: Context, node: tree.Loop) -> None:
    builder = cx.builder

    def test() -> None:
        if node.condition:
            goes_on = recovered_condition(cx, node.condition)
            signs.check_loop_test(cx, node, goes_on)
            with builder.when(builder.not_(goes_on)):
                builder.op(ops.BREAK)

    def next_iteration() -> None:
        """Adds the end of an iteration. It is built again at each `continue`, so IR loops need no second region."""
        inner, cx.scope = cx.scope, scope
        if not node.tests_first:
            test()
        elif node.step:
            with cx.recovering():
                expressions.evaluate(cx, node.step)
        cx.scope = inner

    with cx.nested() as scope:
        for statement in node.initial:
            execute(cx, statement)
        hints = ops.Loop()
        with cx.recovering():
            hints = _hints(cx, node.attributes)
        cx.at(node.span)
        with breakable(cx, node.label, hints) as frame:
            frame.next_iteration = next_iteration
            if node.tests_first:
                test()
            execute_all(cx, [node.body])
            next_iteration()


def _hints(cx: Context, attributes: dict[str, tree.Attribute]) -> ops.Loop:
    def count(name: str) -> int | None:
        given = attributes[name].arguments if name in attributes else []
        return max(expressions.constant_integer(cx, given[0]), 0) if given else None

    declarations.check_attributes(cx, attributes)
    unroll = 0 if attributes.keys() & {"forceunroll", "unroll"} else 1 if "loop" in attributes else None
    return ops.Loop(unroll=unroll, max_iterations=count("maxiters"))


def _unrolled(cx: Context, node: tree.Unrolled) -> None:
    bounds = [expressions.constant_integer(cx, bound) for bound in node.bounds]
    if len(bounds) not in (1, 2):
        raise error("`Range` takes a stop, or a start and a stop", node.span)
    cx.unrolled += max(bounds[-1] - (bounds[0] if len(bounds) == 2 else 0), 0)
    if cx.unrolled > MAX_UNROLLED:
        raise error(f"`$for` may repeat at most {MAX_UNROLLED:,} times in a function", node.span)
    for index in range(*bounds):
        with cx.nested() as scope:
            scope.names[node.name] = [constant(INT, index)]
            execute_all(cx, [node.body])


def _evaluate(cx: Context, expression: tree.Expression) -> None:
    """In other languages, `Base(...);` in a constructor sets the base. Here it would make a value and drop it."""
    result = expressions.evaluate(cx, expression)
    if not (cx.initialises and cx.this and isinstance(result, Value) and isinstance(expression, tree.Call)):
        return
    is_own = result.type is cx.this.type
    is_constructed = isinstance(expression.callee, tree.Name) and expression.callee.name == result.type.name
    if is_constructed and (is_own or structs.inherits(cx, cx.this.type, result.type)):
        target = "this" if is_own else f"({result.type})this"
        raise error(f"this makes a `{result.type}` and drops it", expression.span, f"write `{target} = ...`")
