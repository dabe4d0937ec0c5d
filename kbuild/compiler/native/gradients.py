"""The rules by which a hand-written backward kernel's parameters get their values, in CUDA and in Slang alike."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from kbuild.compiler.options import EntryPoint
from kbuild.diagnostics import UserError, error, suggest

GRADIENT = "grad_"


def bound_names(backward: EntryPoint, given: Collection[str]) -> set[str]:
    """The parameters that it binds, none of which the forward kernel may have."""
    for (name, span), _ in backward.bind:
        if name in given:
            raise error(f"`{name}` has the value that it had in the forward kernel", span, "give it another name")
    return {parameter.text for parameter, _ in backward.bind}


def no_value(backward: EntryPoint, name: str, given: Iterable[str], with_gradients: Iterable[str]) -> UserError:
    """The error for a parameter that is not the forward kernel's, a gradient or bound."""
    kernel, span = backward.kernel
    known = [*given, *(GRADIENT + each for each in with_gradients)]
    help = suggest(name, known) or f"name it as one of {', '.join(known)}, or `bind` it"
    return error(f"nothing gives a value to `{name}` of the backward kernel `{kernel}`", span, help)


def require_both_ends(forward: EntryPoint, with_gradients: Iterable[str]) -> None:
    """Raises an error unless those parameters include an output and an input."""
    assert forward.backward
    kernel, span = forward.backward.kernel
    names, outputs = set(with_gradients), {output.parameter.text for output in forward.outputs}
    if not names & outputs or not names - outputs:
        help = f"for an output `y` and an input `x`, it takes `{GRADIENT}y` and writes `{GRADIENT}x`"
        raise error(f"`{kernel}` must have the gradient of an output, and that of an input", span, help)
