"""Makes `static` variables, of which each thread has its own, variables of the kernel.

helper @next() { ... static @seed ... }     ->      helper @next(%seed: Ptr<uint>) { ... %seed ... }
kernel @run() { call @next }                        kernel @run() { %seed = variable; ...; call @next %seed }
"""

from __future__ import annotations

from dataclasses import replace

from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Function, FunctionKind, Module, Op, StaticVariable, Value
from kbuild.compiler.ir.rewriter import Rewriter, reachable
from kbuild.diagnostics import error

MAX_STATICS = 256  # each is a parameter of every function on the way to it


def localise_statics(module: Module) -> Module:
    if not any(op.kind is ops.STATIC for function in module.functions for op in function.body.walk()):
        return module
    localiser = _Localiser()
    roots = [localiser.localised(function) for function in module.functions if function.exported]
    return replace(module, functions=reachable(roots))


class _Localiser:
    def __init__(self) -> None:
        self.done: dict[Function, Function] = {}
        self.used: dict[Function, list[StaticVariable] | None] = {}

    def statics(self, function: Function) -> list[StaticVariable]:
        """The `static` variables that a function reaches, each after those that its initial value needs."""
        if function not in self.used:
            self.used[function] = None
            found: list[StaticVariable] = []
            for op in function.body.walk():
                if op.kind is ops.STATIC:
                    found += [*self.statics(op.attribute.initial), op.attribute]
                elif op.kind is ops.CALL:
                    found += self.statics(op.attribute)
            found = self.used[function] = list(dict.fromkeys(found))
            if len(found) > MAX_STATICS:
                message = f"`{function.name}` reaches more than the limit of {MAX_STATICS} `static` variables"
                raise error(message, function.span, "gather them in a struct or an array")
        used = self.used[function]
        if used is None:
            raise error("a `static` variable's initial value depends on the variable itself", function.span)
        return used

    def localised(self, function: Function) -> Function:
        if function not in self.done:
            self.done[function] = _Localise(function, self).run()
        return self.done[function]


class _Localise(Rewriter):
    def __init__(self, function: Function, localiser: _Localiser) -> None:
        super().__init__(function, {})
        self.localiser = localiser
        self.addresses: dict[StaticVariable, Value] = {}
        for static in localiser.statics(function):
            if function.kind is FunctionKind.HELPER:
                self.addresses[static] = Value(types.pointer(static.type), static.name)
                self.builder.function.body.arguments += (self.addresses[static],)
            else:
                (initial,) = self._call(static.initial, [])
                self.addresses[static] = self.builder.variable(static.type, static.name, initial)

    def _call(self, callee: Function, arguments: list[Value]) -> tuple[Value, ...]:
        statics = self.localiser.statics(callee) if callee.kind is FunctionKind.HELPER else []
        addresses = [self.addresses[each] for each in statics]
        return self.builder.call(self.localiser.localised(callee), *arguments, *addresses)

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        if op.kind is ops.STATIC:
            return (self.addresses[op.attribute],)
        if op.kind is ops.CALL:
            return self._call(op.attribute, self.operands(op))
        if op.kind is ops.DISPATCH:
            self.callees[op.attribute] = self.localiser.localised(op.attribute)
        return super().rewrite(op)
