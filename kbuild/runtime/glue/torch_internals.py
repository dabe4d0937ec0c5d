"""Every private name of torch's that a wheel uses. Each has a public way round, for a torch that lacks it."""

from __future__ import annotations

import ctypes
import os
import pkgutil
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from types import SimpleNamespace
from typing import Any

import torch

_missing: set[str] = set()  # the groups, each of use only whole, that lack a name


def _find(name: str, group: str = "") -> Any:
    """The object of that name, or None if this torch lacks it."""
    with suppress(ImportError, AttributeError):
        return pkgutil.resolve_name(name)
    _missing.add(group)
    return None


def _symbol(name: str) -> int:
    """A symbol's address in libtorch, or 0."""
    return ctypes.cast(getattr(libtorch(), name, 0), ctypes.c_void_p).value or 0


def libtorch() -> ctypes.CDLL:
    """The libtorch that torch has loaded, with the libraries that it needs."""
    return ctypes.CDLL("libtorch_cpu.so", os.RTLD_NOLOAD)


# Whether something expects to see each operator. If that cannot be told, it may, and the call takes the dispatcher.


def _assume_active() -> bool:
    return True


has_function_mode = _find("torch._C:_is_torch_function_mode_enabled") or _assume_active
is_profiling = _find("torch._C:_autograd._profiler_enabled") or _assume_active
has_dispatch_mode = _find("torch._C:_len_torch_dispatch_stack") or _assume_active
has_transform = _find("torch._C:_are_functorch_transforms_active") or _assume_active
is_jit_tracing = _find("torch._C:_is_tracing") or getattr(torch.jit, "is_tracing", lambda: False)
is_deterministic = _find("torch._C:_get_deterministic_algorithms") or torch.are_deterministic_algorithms_enabled

# An object and an attribute, which is negative unless a tensor may have a tangent.
dual_level: tuple[object, str] = SimpleNamespace(level=0), "level"
if isinstance(_find("torch.autograd.forward_ad:_current_level"), int):
    dual_level = torch.autograd.forward_ad, "_current_level"


# Devices and allocation. The allocators are those of torch.compile's own code, at half the cost of `torch.empty`.

empty_on_cpu = _find("torch._C:_dynamo.guards._empty_strided_cpu")
empty_on_cuda = _find("torch._C:_dynamo.guards._empty_strided_cuda")
current_device = _find("torch._C:_cuda_getDevice") or torch.cuda.current_device
raw_stream = _find("torch._C:_cuda_getCurrentRawStream") or (lambda at: torch.cuda.current_stream(at).cuda_stream)
without_transforms = _find("torch._C:_DisableFuncTorch")


# Tensors.

_base = _find("torch:Tensor._base")
_version = _find("torch:Tensor._version")
_implementation = _find("torch:Tensor._cdata", "native")
_without_dispatch_modes = _find("torch._C:_DisableTorchDispatch", "native")
_without_function_modes = _find("torch._C:DisableTorchFunction", "native")


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, if that can be told; or else itself."""
    base = _base.__get__(tensor) if _base else None
    return tensor if base is None else base


def increment_version(tensor: torch.Tensor, others: Sequence[torch.Tensor]) -> list[bool]:
    """Increments a tensor's version. Returns, for each of the others, whether autograd takes it for changed too."""
    before = [_version.__get__(each) for each in others] if _version else []
    torch.autograd.graph.increment_version(tensor)
    if _version:
        return [_version.__get__(each) != version for each, version in zip(others, before, strict=True)]
    return [_storage_of(each) is _storage_of(tensor) for each in others]


def _storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    return torch.func.debug_unwrap(tensor).untyped_storage()


def native_functions() -> list[int]:
    """The addresses of what tells the fields that DLPack leaves out, and finds and bumps a version counter.

    Python's ways would double a call's time. A mangled name spells out its parameters, so one that exists takes what
    it is given. All are null unless each exists, and a tensor's object starts with the `at::Tensor` that they take.
    """
    version_counter = _symbol("_ZN5torch8autograd4impl15version_counterERKN2at6TensorE")
    addresses = [
        _symbol("_ZN2at6native6is_negERKNS_6TensorE"),
        _symbol("_ZNK3c1010TensorImpl13requires_gradEv"),
        _symbol("aoti_torch_get_storage_offset"),
        version_counter,
        _symbol("_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE"),
    ]
    usable = all(addresses) and "native" not in _missing and _can_read_counters(version_counter)
    return addresses if usable else [0] * len(addresses)


def _can_read_counters(version_counter: int) -> bool:
    """Whether libtorch's counters are pointers, of which an inference tensor's is null."""
    counter_of = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)(version_counter)
    for is_inference in (False, True):
        with _without_dispatch_modes(), _without_function_modes(), torch.inference_mode(is_inference):
            probe = torch.func.debug_unwrap(torch.empty(0, device="cpu"))
            handle = id(probe) + object.__basicsize__
            if ctypes.c_void_p.from_address(handle).value != _implementation.__get__(probe):
                return False
        if bool(counter_of(handle)[0]) == is_inference:
            return False
    return True


# Dispatch keys and modes.

_KEY_SET_SYMBOL = "_ZN3c104impl26raw_local_dispatch_key_setE"
_KeySet = _find("torch._C:DispatchKeySet", "keys")
_bits_of = _find("torch._C:DispatchKeySet.raw_repr", "keys")
_including = _find("torch._C:_IncludeDispatchKeyGuard", "keys")
_KEY_OF_INFERENCE = _find("torch._C:DispatchKey.ADInplaceOrView", "keys")
_KEY_TO_TRY = _find("torch._C:DispatchKey.FuncTorchVmapMode", "keys")


def added_keys() -> tuple[int, int, str, int]:
    """How a thread finds the word that holds the dispatch keys that it has switched, and those that mean no tracer.

    That is `dlsym`, a library and a symbol. The first is null unless the word is seen to follow a change.
    """
    address = _symbol(_KEY_SET_SYMBOL)
    if "keys" in _missing or not address:
        return 0, 0, "", 0
    word = ctypes.c_uint64.from_address(address)
    expected = word.value | _bits_of(_KeySet(_KEY_TO_TRY))
    with _including(_KEY_TO_TRY):
        follows = word.value == expected
    dlsym = _symbol("dlsym") if follows else 0
    return dlsym, libtorch()._handle, _KEY_SET_SYMBOL, _bits_of(_KeySet(_KEY_OF_INFERENCE))


_is_included = _find("torch._C:_dispatch_tls_is_dispatch_key_included", "modes")
_is_excluded = _find("torch._C:_dispatch_tls_is_dispatch_key_excluded", "modes")
_KEY_OF_MODES = _find("torch._C:DispatchKey.Python", "modes")
_KEY_OF_EARLY_MODES = _find("torch._C:DispatchKey.PreDispatch", "modes")
_mode_stack = _find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack", "modes")
_early_mode = _find("torch._ops:_get_dispatch_mode_pre_dispatch", "modes")
_EARLY_MODES = (
    _find("torch._C:_TorchDispatchModeKey.PROXY", "modes"),
    _find("torch._C:_TorchDispatchModeKey.FUNCTIONAL", "modes"),
)


def active_modes() -> list[object] | None:
    """The dispatch modes that would see an operator, or None if that cannot be told."""
    if "modes" in _missing:
        return None
    modes: list[object] = []
    if _is_included(_KEY_OF_MODES) and not _is_excluded(_KEY_OF_MODES):
        modes += _mode_stack()
    if _is_included(_KEY_OF_EARLY_MODES) and not _is_excluded(_KEY_OF_EARLY_MODES):
        modes += map(_early_mode, _EARLY_MODES)
    return modes


# Autograd for one level of `torch.func` at a time, as torch's own operators have it.

is_forward_mode_enabled = _find("torch._C:_is_fwd_grad_enabled", "levels")
_forward_mode = _find("torch.autograd.forward_ad:_set_fwd_grad_enabled", "levels")
_SingleLevelFunction = _find("torch.autograd.function:_SingleLevelFunction", "levels")
_allowing_single_level = _find("torch._functorch.utils:enable_single_level_autograd_function", "levels")
_compiled_autograd_key = _find("torch.autograd:Function._compiled_autograd_key", "levels")
_find("torch.autograd:Function._backward_cls", "levels")
_below_autograd = _find("torch._C:_AutoDispatchBelowAutograd", "levels")
_AFTER_AUTOGRAD = _find("torch._C:_after_autograd_keyset", "levels")
_redispatch = _find("torch._ops:OpOverload.redispatch", "levels")

HAS_LEVELS = "levels" not in _missing  # the rest of this section needs it, but for `forward_mode`


def forward_mode(enabled: bool) -> Any:
    return _forward_mode(enabled) if HAS_LEVELS else nullcontext()


def single_level_function(name: str, **methods: Callable[..., Any]) -> Any:
    """Like a subclass of torch.autograd.Function, without its handling of `torch.func`."""
    methods["_compiled_autograd_key"] = _compiled_autograd_key
    return type(name, (_SingleLevelFunction,), {key: staticmethod(method) for key, method in methods.items()})


def context_class(function: Any) -> Any:
    return function._backward_cls


def apply_at_this_level(function: Any, *given: Any) -> Any:
    with _allowing_single_level() if has_transform() else nullcontext():
        return function.apply(*given)


def below_autograd(op: Any, keys: Any, arguments: Sequence[Any]) -> Any:
    with _below_autograd():
        return _redispatch(op, keys & _AFTER_AUTOGRAD, *arguments)


# torch.compile. Its public decorators would import the whole of the compiler, only to leave these marks. Where it
# ignores one, it breaks its graph there for a reason of its own.

_check = _find("torch:_check")


def check(holds: Any, message: Callable[[], str]) -> None:
    """Raises unless a condition holds. One on sizes that have no value yet is left to the real call."""
    if _check:
        _check(holds, message)
        return
    if isinstance(holds, torch.SymBool):
        from torch.fx.experimental.symbolic_shapes import guard_or_true

        holds = guard_or_true(holds)
    if not holds:
        raise RuntimeError(message())


def mark_untraced(function: object, reason: str) -> None:
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=reason)


def forbid_cuda_graphs(reason: str) -> None:
    """Tells Inductor, if it is lowering a graph, not to capture that one. Without the name, the capture raises."""
    graph = getattr(_find("torch._inductor.virtualized:V"), "graph", None)
    if getattr(graph, "disable_cudagraphs_reason", "") is None:
        graph.disable_cudagraphs_reason = reason  # type: ignore[union-attr]


def mark_constant(function: object) -> None:
    vars(function).update(_dynamo_marked_constant=True)


_will_execute = _find("torch._C:_will_engine_execute_node")


def is_wanted(node: Any) -> bool:
    """Whether the backward pass that is running may use a gradient for that node of the graph."""
    with suppress(RuntimeError):  # as for a leaf whose gradient `autograd.grad` is to return
        return node is not None and (_will_execute is None or _will_execute(node))
    return True
