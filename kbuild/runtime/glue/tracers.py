"""Which of torch's tracers and modes would go wrong by missing a raw launch or a host function."""

from __future__ import annotations

import gc
from typing import Any

import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

CURE = "declare an entry point in kbuild.toml and call that, or wrap the call in torch.library.custom_op"

_TRACING_MODES = {
    "ProxyTorchDispatchMode": "make_fx, torch.export or AOT autograd",
    "FunctionalTensorMode": "functionalisation",
    "FakeTensorMode": "FakeTensorMode",
}
# These keep results for the backward pass. They run an autograd.Function as it is, and it answers for its own writes.
_SAVING_MODES = {
    "_CachingTorchDispatchMode": "selective checkpointing",
    "_CloneArgBeforeMutateMode": "allow_mutation_on_saved_tensors",
}


def blind_tracer() -> str | None:
    """Its name, if one is at work. A mode is off the stack while it runs an operator, so a custom one may launch."""
    if torch._C._is_tracing() and not _is_tracing_a_function():
        return "torch.jit.trace"
    is_in_function = not torch._C._is_fwd_grad_enabled()
    known = _TRACING_MODES if is_in_function else _TRACING_MODES | _SAVING_MODES
    kinds = {kind.__name__ for mode in _active_modes() for kind in type(mode).__mro__}
    return next((name for kind, name in known.items() if kind in kinds), None)


def explain_to_dynamo(callable_type: type) -> None:
    """Gives the cure in torch.compile's reason for a graph break, which is the error of a strict torch.export."""
    call = vars(callable_type)["__call__"]
    if hasattr(call, "_torchdynamo_disable"):
        return

    def untraced_call(self: object, /, *values: Any, **named: Any) -> Any:
        return call(self, *values, **named)

    # As `torch.compiler.disable` does, which would import the whole of the compiler.
    reason = f"a raw kernel or a [TorchEntryPoint] function is not an operator: {CURE}"
    vars(untraced_call).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=reason)
    # Dynamo reads the type's dictionary. Setting the attribute would send every call through Python too.
    (members,) = gc.get_referents(vars(callable_type))
    members["__call__"] = untraced_call


def _is_tracing_a_function() -> bool:
    """torch.jit.trace records an autograd.Function as a call of Python, which has no outputs until it returns."""
    graph: Any = torch._C._get_tracing_state().graph()
    return any(node.outputsSize() == 0 for node in graph.findAllNodes("prim::PythonOp"))


def _active_modes() -> list[object]:
    modes: list[object] = []
    if _is_on(DispatchKey.Python):
        modes += _get_current_dispatch_mode_stack()
    if _is_on(DispatchKey.PreDispatch):
        keys = torch._C._TorchDispatchModeKey
        modes += map(torch._ops._get_dispatch_mode_pre_dispatch, (keys.PROXY, keys.FUNCTIONAL))
    return modes


def _is_on(key: DispatchKey) -> bool:
    included = torch._C._dispatch_tls_is_dispatch_key_included(key)
    return included and not torch._C._dispatch_tls_is_dispatch_key_excluded(key)
