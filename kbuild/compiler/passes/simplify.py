"""The passes that every module goes through, in order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from kbuild.compiler.analysis.effects import Effects
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, Module
from kbuild.compiler.ir.rewriter import Rewriter, reachable, rewrite_module
from kbuild.compiler.ir.verifier import verified
from kbuild.compiler.passes.counted_loops import FindCountedLoops
from kbuild.compiler.passes.dead_code import remove_dead_code
from kbuild.compiler.passes.dead_zeros import remove_dead_zeros
from kbuild.compiler.passes.primal import KeepPrimal
from kbuild.compiler.passes.promote import Promote
from kbuild.compiler.passes.statics import localise_statics


def simplify(module: Module) -> Module:
    module = localise_statics(module)
    module = run(Promote, run(KeepPrimal, module))
    loops = any(op.kind is ops.LOOP for function in module.functions for op in function.body.walk())
    return remove_dead_zeros(run(FindCountedLoops, module) if loops else module)


def run(rewriter: Callable[[Function, dict[Function, Function]], Rewriter], module: Module) -> Module:
    """A pass, and then the removal of what it left unused."""
    module, effects = verified(rewrite_module(module, rewriter)), Effects()
    for function in module.functions:
        remove_dead_code(function, effects)
    return verified(
        replace(module, functions=reachable(function for function in module.functions if function.exported))
    )
