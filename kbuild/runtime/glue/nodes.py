"""How a call through the dispatcher gets its node in autograd's graph, and in those of `torch.func`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch.autograd import forward_ad

from . import sharding, torch_internals

_TRANSFORMS_KEY = "FuncTorchDynamicLayerFrontMode"  # where a call is before the innermost transform has seen it
# A graph from torch.compile enters forward mode without telling Python, so then only the tensors can say.
_has_traced_duals = False


class Rules(Protocol):
    """An operator's derivatives, as torch.autograd.Function has them."""

    name: str
    is_derivative: bool

    def needs_node(self, flat: Sequence[Any]) -> bool:
        """Whether the call needs a node. It raises if a derivative would be lost."""

    def prepare_to_trace(self) -> None: ...
    def reject_gradients(self, flat: Sequence[Any]) -> None: ...
    def setup_context(self, ctx: Any, flat: Sequence[Any], result: Any) -> None: ...
    def backward(self, ctx: Any, *incoming: Any) -> Any: ...
    def jvp(self, ctx: Any, *tangents: Any) -> Any: ...


class Final:
    """The rules of a derivative that has none of its own. They fail only once something asks for one."""

    name, is_derivative = "Final", True

    def __init__(self, message: str) -> None:
        self.message = message

    def needs_node(self, flat: Sequence[Any]) -> bool:
        return any(map(is_tracked, flat))

    def prepare_to_trace(self) -> None:
        pass

    def reject_gradients(self, flat: Sequence[Any]) -> None:
        pass

    def setup_context(self, ctx: Any, flat: Sequence[Any], result: Any) -> None:
        pass

    def backward(self, ctx: Any, *derivatives: Any) -> Any:
        raise RuntimeError(self.message)

    def jvp(self, ctx: Any, *derivatives: Any) -> Any:
        raise RuntimeError(self.message)


def register_autograd(
    library: Any, name: str, op: Any, rules: Rules, vmap: Callable[..., Any], filled: Callable[..., Any]
) -> None:
    """`filled` gives a kernel the defaults of the operator's arguments."""
    if torch_internals.HAS_LEVELS:
        library.impl(name, filled(_LevelByLevel(op, rules).differentiate), "Autograd", with_keyset=True)
    else:
        kernels = _AllLevelsAtOnce(op, rules, vmap)
        library.impl(name, filled(kernels.differentiate), "Autograd", with_keyset=True)
        library.impl(name, filled(kernels.transform), _TRANSFORMS_KEY, with_keyset=True)


def has_tangent(tensor: torch.Tensor) -> bool:
    global _has_traced_duals
    if getattr(*torch_internals.dual_level) >= 0:
        _has_traced_duals |= type(torch.func.debug_unwrap(tensor)) not in (torch.Tensor, torch.nn.Parameter)
        level = None
    elif _has_traced_duals and not tensor.is_inference():
        level = 0
    else:
        return False
    return forward_ad.unpack_dual(tensor, level=level).tangent is not None  # type: ignore[no-untyped-call]


def primal_of(tensor: torch.Tensor) -> Any:
    return forward_ad.unpack_dual(tensor, level=0).primal  # type: ignore[no-untyped-call]


def is_tracked(value: object) -> bool:
    """Whether either mode of autograd tracks a value."""
    return isinstance(value, torch.Tensor) and (has_tangent(value) or (value.requires_grad and torch.is_grad_enabled()))


class _LevelByLevel:
    """Autograd beneath the dispatcher, which calls it for each level of `torch.func`, as for torch's own operators."""

    def __init__(self, op: Any, rules: Rules) -> None:
        self.op, self.rules = op, rules

    @cached_property
    def function(self) -> Any:
        """The autograd Function, made on first use to keep imports quick."""
        rules = self.rules
        return torch_internals.single_level_function(
            rules.name, forward=self.forward, backward=_backward, jvp=rules.jvp
        )

    def differentiate(self, keys: Any, *flat: Any) -> Any:
        sharding.register_rules()
        if not self.rules.needs_node(flat):
            return torch_internals.below_autograd(self.op, keys, flat)
        caller = _Caller(keys, torch.is_grad_enabled(), torch_internals.is_forward_mode_enabled())
        return torch_internals.apply_at_this_level(self.function, *flat, caller)

    def forward(self, ctx: Any, *given: Any) -> Any:
        *flat, caller = given
        with torch.set_grad_enabled(caller.reverse_mode), torch_internals.forward_mode(caller.forward_mode):
            result = torch_internals.below_autograd(self.op, caller.keys, flat)
        _setup_context(self.rules, ctx, flat, result)
        return result


class _Caller(NamedTuple):
    """The caller's autograd settings. A Function switches autograd off, but outer transforms need it as it was."""

    keys: Any
    reverse_mode: bool
    forward_mode: bool


class _AllLevelsAtOnce:
    """Autograd through torch's public names alone.

    A torch.autograd.Function goes through the transforms itself, so it must start above them. It then calls the
    operator again with autograd off, and that call passes through here.
    """

    def __init__(self, op: Any, rules: Rules, vmap: Callable[..., Any]) -> None:
        self.op, self.rules, self.vmap = op, rules, vmap
        # What torch does for an operator that has no kernel of its own there.
        self.past_autograd: Any = torch.library.get_kernel(op, "AutogradCPU")
        self.into_transform: Any = torch.library.get_kernel(op, _TRANSFORMS_KEY)

    @cached_property
    def function(self) -> Any:
        methods: dict[str, Callable[..., Any]] = {
            "forward": self.forward,
            "setup_context": self.setup_context,
            "backward": _backward,
            "jvp": self.rules.jvp,
            "vmap": self.vmap,
        }
        members = {key: staticmethod(method) for key, method in methods.items()}
        return type(self.rules.name, (torch.autograd.Function,), members)

    def differentiate(self, keys: Any, *flat: Any) -> Any:
        sharding.register_rules()
        self.rules.needs_node(flat)
        if any(map(is_tracked, flat)):
            return self.function.apply(*flat)
        return self.past_autograd.call_boxed(keys, *flat)

    def transform(self, keys: Any, *flat: Any) -> Any:
        # A derivative may be called with forward mode off, which hides the tangents of the transforms around it.
        if self.rules.is_derivative or any(_is_transformed(value) and is_tracked(value) for value in flat):
            return self.function.apply(*flat)
        return self.into_transform.call_boxed(keys, *flat)

    def forward(self, *flat: Any) -> Any:
        return self.op(*flat)

    def setup_context(self, ctx: Any, flat: Sequence[Any], result: Any) -> None:
        if ctx.next_functions:  # this level is recording
            self.rules.reject_gradients(flat)
        _setup_context(self.rules, ctx, flat, result)


def _setup_context(rules: Rules, ctx: Any, flat: Sequence[Any], result: Any) -> None:
    ctx.rules = rules
    rules.setup_context(ctx, flat, result)


def _backward(ctx: Any, *incoming: Any) -> Any:
    """The backward pass, as a plain function, since compiled autograd cannot trace a method."""
    return ctx.rules.backward(ctx, *incoming)


def _is_transformed(value: object) -> bool:
    return isinstance(value, torch.Tensor) and torch.func.debug_unwrap(value, recurse=False) is not value
