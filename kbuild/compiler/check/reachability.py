"""Checks what each kernel and host function reaches: no recursion, and nothing that cannot run there."""

from __future__ import annotations

from kbuild.compiler.analysis.op_search import OpSearch
from kbuild.compiler.check.context import Program
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Effect, Function, FunctionKind, Module, Op
from kbuild.compiler.ir.rewriter import callees, reachable
from kbuild.compiler.ir.types import Role, contained_types, has_role
from kbuild.compiler.syntax import tree
from kbuild.diagnostics import Diagnostic, Note

_HOST_ONLY = {
    ops.ALLOCATE: "allocating a tensor",
    ops.ALLOCATE_LIKE: "allocating a tensor",
    ops.DISPATCH: "launching a kernel",
}
_DEVICE_ONLY = {
    **dict.fromkeys(ops.LAUNCH, "asking about the launch"),
    **dict.fromkeys(
        [ops.TENSOR_ELEMENT, ops.TENSOR_DATA, ops.DIFF_ELEMENT, *ops.DIFF_ACCESSES], "reaching a tensor's elements"
    ),
    **dict.fromkeys([ops.ATOMIC, ops.COMPARE_EXCHANGE, ops.FENCE, ops.SHARED], "sharing memory between threads"),
}
_PLACES = {
    FunctionKind.KERNEL: "a kernel",
    FunctionKind.HOST: "host code",
    FunctionKind.HELPER: "a plain function, whose launch is kbuild's to choose",
}


def is_pythons_own(name: str) -> bool:
    """Whether Python reserves the name in a module, as it does `__name__` and `__getattr__`."""
    return len(name) > 4 and name.startswith("__") and name.endswith("__")


def is_bound(declaration: tree.Function) -> bool:
    """Whether an attribute asks for Python to see the function."""
    return bool(declaration.prefix.attributes.keys() & {"autopybindcuda", "torchentrypoint"})


def link(program: Program, entry_points: list[tuple[tree.Function, Function]]) -> Module:
    _reject_recursion(program)
    if program.errors:
        return Module()
    reached = reachable(function for _, function in entry_points)
    dispatched = {callee for function in reached for callee in _dispatched(function)}
    exported: dict[str, Function] = {}
    for declaration, function in entry_points:
        # A kernel that nothing launches can only be meant for a manifest's entry point.
        if (
            is_bound(declaration)
            or function.kind is FunctionKind.HELPER
            or (function not in dispatched and declaration.name not in exported)
        ):
            first = exported.get(declaration.name)
            if first:
                note = Note("the first is here", first.span)
                program.report(
                    Diagnostic(f"Python would see two functions named `{first.name}`", function.span, None, (note,))
                )
            if is_pythons_own(declaration.name):
                program.report(Diagnostic(f"Python keeps names like `{declaration.name}` for itself", function.span))
            function.name, function.exported = declaration.name, True
            exported[function.name] = function
    functions = reachable(exported.values())
    for kind in (FunctionKind.KERNEL, FunctionKind.HOST):
        _reject_misplaced(program, [function for function in functions if function.kind is kind], kind)
    plain = [function for function in exported.values() if function.kind is FunctionKind.HELPER]
    _reject_misplaced(program, plain, FunctionKind.HELPER)
    differentiable = [each for each in program.functions if each.calculus and each.calculus.differentiable]
    return Module(functions, program.exported_structs, program.device_exports, differentiable)


def _dispatched(function: Function) -> list[Function]:
    return [callee for callee in callees(function) if callee.kind is FunctionKind.KERNEL]


def _reject_recursion(program: Program) -> None:
    """Reports each recursive call. In an order with callees first, a call that points forward closes a cycle."""
    done: set[Function] = set()
    for function in reachable(program.functions):
        for op in function.body.walk():
            if isinstance(op.attribute, Function) and op.attribute not in done:
                message = f"kbuild does not support recursion, and this calls `{op.attribute.name}` again"
                program.report(Diagnostic(message, op.span, "use a loop, with an array for a stack"))
        done.add(function)


def _misplaced(op: Op, kind: FunctionKind) -> str | None:
    if kind is not FunctionKind.KERNEL and Effect.COOPERATES in op.kind.effects:
        return "cooperating with other threads"
    if op.kind is ops.MAP and OpSearch(lambda inner: inner.kind.cooperates)(op):
        return "a wave or block operation on a whole `CoopVec` or `CoopMat`"
    if kind is not FunctionKind.KERNEL and op.kind in ops.MATRIX_OPS:
        return "using a `CoopMat`"
    if kind is FunctionKind.HOST:
        return _DEVICE_ONLY.get(op.kind)
    if kind is FunctionKind.HELPER and (op.kind in ops.LAUNCH or op.kind is ops.SHARED):
        return _DEVICE_ONLY[op.kind]
    if op.kind is ops.CALL and op.attribute.kind is FunctionKind.HOST:
        return "calling a `[TorchEntryPoint]`"
    return _HOST_ONLY.get(op.kind)


def _reject_misplaced(program: Program, roots: list[Function], kind: FunctionKind) -> None:
    place = _PLACES[kind]
    pending = dict(zip(roots, roots, strict=True))
    seen = set(roots)
    while pending:
        function, root = pending.popitem()
        for op in function.body.walk():
            what = _misplaced(op, kind)
            if what:
                notes = (Note(f"reached from `{root.name}`", root.span),) if function is not root else ()
                program.report(Diagnostic(f"{what} is not possible in {place}", op.span, None, notes))
            elif op.kind is ops.CALL and op.attribute not in seen:
                seen.add(op.attribute)
                pending[op.attribute] = root
    for root in roots if kind is FunctionKind.KERNEL else ():
        for parameter in root.parameters:
            if any(has_role(type, Role.TORCH_TENSOR) for type in contained_types(parameter.type)):
                message = f"`{parameter.name}` holds a `TorchTensor`, which is for host code"
                program.report(Diagnostic(message, root.span, "a kernel takes a `TensorView`"))
