"""Cleans up after a pass that kept values in variables, or left some unused.

%x = variable; store %x, %a; %unused = sin %a; return (load %x)      ->      return %a
"""

from __future__ import annotations

from kbuild.compiler.analysis.effects import Effects
from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function
from kbuild.compiler.passes.dead_code import remove_dead_code
from kbuild.compiler.passes.promote import Promote


def tidied(function: Function, effects: Effects | None = None) -> Function:
    """A copy with its variables promoted and its dead code removed. `effects` is asked only about callees."""
    return remove_dead_code(Promote(function, {}).run(), effects or Effects())


def tidy(function: Function) -> Function:
    """Like `tidied`, but it works in place if there are no variables to promote."""
    has_variables = any(op.kind is ops.VARIABLE for op in function.body.walk())
    return tidied(function) if has_variables else remove_dead_code(function, Effects())
