"""Which of torch's tracers and modes would go wrong by missing a raw launch or a host function."""

from __future__ import annotations

import gc
import inspect
import sys
import threading
import traceback
import uuid
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

from . import torch_internals

ADVICE = "declare an entry point in kbuild.toml and call that, or wrap the call in torch.library.custom_op"

_TRACING_MODES = {
    "ProxyTorchDispatchMode": "make_fx, torch.export or AOT autograd",
    "FunctionalTensorMode": "functionalisation",
    "FakeTensorMode": "FakeTensorMode",
}
# The modes of these modules keep results for the backward pass. They run an autograd.Function as it is, and it answers
# for its own writes.
_SAVING_MODES = {
    "torch.utils.checkpoint": "selective checkpointing",
    "torch.autograd.graph": "allow_mutation_on_saved_tensors",
}

_probed = threading.local()


def blind_tracer() -> str | None:
    """The name of an active tracer that would miss a raw launch, if there is one.

    A mode is off the stack while it runs an operator, so a custom operator may launch.
    """
    # torch.jit.trace records an autograd.Function as a call of Python.
    if torch_internals.is_jit_tracing() and not _is_below_a_forward():
        return "torch.jit.trace"
    modes = torch_internals.active_modes()
    kinds = [kind for mode in (_probe_modes() if modes is None else modes) for kind in type(mode).__mro__]
    names, modules = {kind.__name__ for kind in kinds}, {kind.__module__ for kind in kinds}
    tracer = next((name for kind, name in _TRACING_MODES.items() if kind in names), None)
    if tracer:
        return tracer
    saver = next((name for module, name in _SAVING_MODES.items() if module in modules), None)
    return saver if saver and not _is_in_a_function() else None


def explain_to_dynamo(callable_type: type) -> None:
    """Puts the advice into torch.compile's reason for a graph break, which is the error of a strict torch.export."""
    call = vars(callable_type)["__call__"]
    if inspect.isfunction(call):  # it has been replaced already
        return

    def untraced_call(self: object, /, *values: Any, **named: Any) -> Any:
        return call(self, *values, **named)

    torch_internals.mark_untraced(
        untraced_call, f"a raw kernel or a [TorchEntryPoint] function is not an operator: {ADVICE}"
    )
    # Dynamo reads the type's dictionary. Setting the attribute would send every call through Python too.
    (members,) = gc.get_referents(vars(callable_type))
    members["__call__"] = untraced_call


def _is_in_a_function() -> bool:
    if torch_internals.is_forward_mode_enabled:
        return not torch_internals.is_forward_mode_enabled()
    return torch.is_inference_mode_enabled() or _is_below_a_forward()


def _is_below_a_forward() -> bool:
    """Whether an autograd.Function's `forward` is among the callers, and no trace has begun since."""
    forwards = {getattr(each.forward, "__code__", None) for each in _subclasses(torch.autograd.Function)}
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code in forwards:
            return True
        if frame.f_globals.get("__package__") == "torch.jit":
            break
    return False


def _subclasses(base: Any) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _probe_modes() -> list[object]:
    """Calls an operator that does nothing, and sees whose `__torch_dispatch__` it passes through."""
    probe, _library = _probe()
    _probed.modes = []
    probe()
    modes: list[object] = vars(_probed).pop("modes")
    return modes


@cache
def _probe() -> tuple[Any, object]:
    """The operator, and the library that keeps it. Each copy of the glue has its own."""
    namespace = f"kbuild_{uuid.uuid4().hex}"
    library: Any = torch.library.Library(namespace, "DEF")  # type: ignore[no-untyped-call]
    library.define("probe() -> ()")
    library.impl("probe", _note_modes, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{namespace}::probe", _note_modes, lib=library)
    return getattr(torch.ops, namespace).probe.default, library


def _note_modes() -> None:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        if code is _probe_modes.__code__:
            break
        if code.co_name == "__torch_dispatch__" and code.co_argcount:
            _probed.modes.append(frame.f_locals[code.co_varnames[0]])
