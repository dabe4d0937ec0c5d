"""Tests for a project's kernels: `check(ops.gelu, reference, x)`."""

from __future__ import annotations

import inspect
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from kbuild.runtime.glue.torch_internals import has_transform

__all__ = ["check"]

Tensors = dict[int, torch.Tensor]  # by their places among the inputs or the outputs

_GRADIENT_TOLERANCE = 1e-4  # gradients are float32 sums in no fixed order, whatever the tensor's dtype
_PROJECTIONS = 4  # of the tangents, where the reference cannot give them

# How an operator or an autograd.Function says that it has no such derivative.
_NO_GRADIENT = re.compile(r"` requires grad, but ")
_NO_TANGENT = re.compile(r"` has a tangent, but |\.fwd cannot run on |implement the jvp|forward AD")
_NO_SECOND_DERIVATIVE = re.compile(r"derivative for .* is not implemented|differentiate twice|has no second derivative")


def check(
    function: Callable[..., Any],
    reference: Callable[..., Any],
    /,
    *arguments: Any,
    devices: Sequence[str | torch.device] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    gradients: bool = True,
    opcheck: bool = True,
    **keywords: Any,
) -> None:
    """Raises AssertionError unless `function` agrees with `reference`, which takes the same arguments and keywords.

    On each device, this compares the results and whatever is changed in place. Then it compares the gradients, also
    with each input frozen and with each output unused, the tangents, and an entry point's second derivatives if it
    asks for them. Last it runs `torch.library.opcheck` on each entry point that was called. Each call gets its own
    copies of the tensors.
    """
    case = _Case(function, reference, arguments, keywords)
    chosen = case.devices() if devices is None else devices
    if not chosen:
        raise AssertionError(f"{case.name} was checked on no device: none that it was built for is present")
    with warnings.catch_warnings():
        # torch's forward mode and compiler use what torch itself has deprecated.
        warnings.filterwarnings("ignore", r"`torch\.jit\.script\w*` is (deprecated|not supported)")
        for device in chosen:
            trial = _Trial(case, torch.device(device), rtol, atol)
            unchanged = trial.compare_values()
            sources = trial.find_sources(unchanged) if gradients else []
            if sources:
                results = trial.compare_gradients(sources)
                trial.compare_tangents(sources, results)
                if case.operator and case.operator.autograd.backward_rules():
                    trial.compare_second_derivatives(sources)
            if opcheck:
                trial.run_opcheck(sources)


class _Case:
    """Both sides as functions of one list of leaves: the arguments', then a module's parameters and buffers."""

    def __init__(self, function: Any, reference: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if getattr(function, "_entry", {}).get("kernel"):
            raise TypeError(f"check takes an entry point or another function that launches, but got {function!r}")
        self.function, self.reference = function, reference
        self.operator = getattr(function, "_operator", None)
        self.name = getattr(function, "__name__", type(function).__name__)
        if self.operator:
            inspect.signature(function).bind(*arguments, **keywords)
        self.state = _state_of(function)
        paths, self.structure = pytree.tree_flatten_with_path((arguments, keywords, self.state))
        self.leaves = [leaf for _, leaf in paths]
        positional = _positional_names(function)
        self.names = {
            place: _name_of(path, positional) for place, (path, leaf) in enumerate(paths) if torch.is_tensor(leaf)
        }
        self.first_of_state = len(self.leaves) - len(self.state)

    def devices(self) -> list[Any]:
        """The devices to test on. Any callable but an entry point may hold tensors, so it stays where they are."""
        if self.operator:
            return list(self.operator.device_types())
        found = [self.leaves[place].device for place in self.names]
        return [next((device for device in found if device.type != "cpu"), "cpu")]

    def call(self, callee: Any, leaves: list[Any], device: torch.device) -> list[Any]:
        """The leaves of the result."""
        arguments, keywords, state = pytree.tree_unflatten(leaves, self.structure)
        own = _state_of(callee)
        if own:
            if [each.shape for each in own.values()] == [each.shape for each in state.values()]:
                own = state if own.keys() == state.keys() else dict(zip(own, state.values(), strict=True))
            else:
                own = {name: _copy(tensor, device) for name, tensor in own.items()}
            result = torch.func.functional_call(callee, own, arguments, keywords)
        elif state:  # the reference may read the module's parameters
            held = {f"module.{name}": tensor for name, tensor in state.items()}
            result = torch.func.functional_call(_Beside(self.function, callee), held, arguments, keywords)
        else:
            result = callee(*arguments, **keywords)
        return [leaf for leaf in pytree.tree_leaves(result) if leaf is not None]

    def output_name(self, place: int) -> str:
        return f"output `{self.operator.outputs[place].name}`" if self.operator else f"output {place}"


class _Beside(torch.nn.Module):
    """Calls a function while `functional_call` has replaced a module's tensors."""

    def __init__(self, module: torch.nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self.forward = module, partial(function)


class _Trial:
    def __init__(self, case: _Case, device: torch.device, rtol: float | None, atol: float | None) -> None:
        self.case, self.device, self.rtol, self.atol = case, device, rtol, atol
        self.generator = torch.Generator().manual_seed(0)

    def copies(self, requiring_grad: Sequence[int] = ()) -> list[Any]:
        leaves = [_copy(leaf, self.device) if torch.is_tensor(leaf) else leaf for leaf in self.case.leaves]
        for place in requiring_grad:
            leaves[place].requires_grad_()
        return leaves

    def ours(self, leaves: list[Any]) -> list[Any]:
        return self.case.call(self.case.function, leaves, self.device)

    def theirs(self, leaves: list[Any]) -> list[Any]:
        return self.case.call(self.case.reference, leaves, self.device)

    def random_like(self, model: torch.Tensor) -> torch.Tensor:
        return torch.randn(model.shape, generator=self.generator, device="cpu").to(self.device, model.dtype)

    def failure(self, subject: str, problem: object) -> AssertionError:
        return AssertionError(f"{self.case.name} on {self.device}, {subject}: {problem}")

    def tolerances(self, least: float, *dtypes: torch.dtype) -> tuple[float, float]:
        rtol, atol = torch.testing._comparison.default_tolerances(*dtypes)
        for limits in (torch.finfo(dtype) for dtype in dtypes if _is_8_bit_float(dtype)):  # the next number is close
            rtol, atol = max(rtol, limits.eps), max(atol, limits.eps * limits.tiny)
        rtol = max(rtol, least) if self.rtol is None else self.rtol
        atol = max(atol, least) if self.atol is None else self.atol
        return rtol, atol

    def compare(self, subject: str, actual: Any, expected: Any, least: float = 0) -> None:
        rtol, atol = self.tolerances(least, torch.as_tensor(actual).dtype)
        if (
            torch.is_tensor(actual)
            and _is_8_bit_float(actual.dtype)
            and getattr(expected, "dtype", None) is actual.dtype
        ):
            actual, expected = actual.float(), expected.float()
        try:
            torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
        except AssertionError as problem:
            raise self.failure(subject, problem) from None

    def compare_values(self) -> list[int]:
        """Compares the results, and returns the places of the tensors that the function did not write to."""
        case, ours, theirs = self.case, self.copies(), self.copies()
        with torch.no_grad():
            actual, expected = self.ours(ours), self.theirs(theirs)
        if len(actual) != len(expected):
            raise AssertionError(f"{case.name} has {len(actual)} outputs, but the reference gave {len(expected)}")
        for place, pair in enumerate(zip(actual, expected, strict=True)):
            self.compare(case.output_name(place), *pair)
        for place, name in case.names.items():
            if place < case.first_of_state or ours[place]._version == theirs[place]._version:
                self.compare(f"`{name}` after the call", ours[place], theirs[place])
        return [place for place in case.names if not ours[place]._version]

    # Reverse mode.

    def find_sources(self, unchanged: list[int]) -> list[int]:
        """The inputs that can have a gradient. Of a callable that is no entry point, those marked so, if any are."""
        case = self.case
        if hasattr(case.function, "_entry") and not case.operator:  # a [TorchEntryPoint] function records nothing
            return []
        floating = [place for place in unchanged if case.leaves[place].is_floating_point()]
        marked = [place for place in floating if case.leaves[place].requires_grad and not case.operator]
        if any(place < case.first_of_state for place in marked):
            floating = marked
        else:
            floating = [place for place in floating if place < case.first_of_state or place in marked]
        sources = []
        for place in floating:
            with _unless(_NO_GRADIENT if place not in marked else None), torch.enable_grad():
                outputs = self.ours(self.copies([place]))
                if not case.operator or _differentiable(outputs):
                    sources.append(place)
        if not case.state:
            return sources
        with torch.enable_grad():  # the reference may have weights of its own
            leaves = self.copies(sources)
            outputs = self.theirs(leaves)
            reached = _pull_back(outputs, self.seeds(outputs), leaves, sources)
        return [place for place in sources if place < case.first_of_state or place in reached]

    def seeds(self, outputs: list[Any]) -> Tensors:
        return {place: self.random_like(outputs[place]) for place in _differentiable(outputs)}

    def gradients(self, side: Callable[[list[Any]], list[Any]], sources: list[int], seeds: Tensors) -> Tensors:
        with torch.enable_grad():
            leaves = self.copies(sources)
            found = _pull_back(side(leaves), seeds, leaves, sources)
        return {place: _or_zeros(found.get(place), leaves[place]) for place in sources}

    def compare_gradients(self, sources: list[int]) -> list[int]:
        """Compares the gradients, and returns the places of the outputs that have them."""
        case = self.case
        with torch.enable_grad():
            actual = self.ours(self.copies(sources))
            # An output that has no derivative says so, unless none of them has one.
            seeds = self.seeds(actual) or self.seeds(self.theirs(self.copies(sources)))
        trials = [("", sources, seeds)]
        for place in sources if len(sources) > 1 else ():
            trials.append((f" with `{case.names[place]}` frozen", [each for each in sources if each != place], seeds))
        for place in seeds if len(seeds) > 1 else ():
            others = {each: seed for each, seed in seeds.items() if each != place}
            trials.append((f" with {case.output_name(place)} unused", sources, others))
        for condition, live, used in trials:
            ours, theirs = self.gradients(self.ours, live, used), self.gradients(self.theirs, live, used)
            for place in live:
                subject = f"gradient of `{case.names[place]}`{condition}"
                if not _differentiable(actual) and theirs[place].any():
                    raise self.failure(subject, "no output requires grad; if that is meant, pass gradients=False")
                self.compare(subject, ours[place], theirs[place], _GRADIENT_TOLERANCE)
        return _differentiable(actual)

    def compare_second_derivatives(self, sources: list[int]) -> None:
        """Compares the gradients of a backward pass, unless the reference says that it has none."""
        with torch.enable_grad():
            seeds = self.seeds(self.ours(self.copies(sources)))
        directions = {at: self.random_like(self.case.leaves[place]) for at, place in enumerate(sources)}

        def backward(side: Callable[[list[Any]], list[Any]], leaves: list[Any]) -> list[Any]:
            return list(map(_pull_back(side(leaves), seeds, leaves, sources, create_graph=True).get, sources))

        ours = self.gradients(partial(backward, self.ours), sources, directions)
        with _unless(_NO_SECOND_DERIVATIVE):
            theirs = self.gradients(partial(backward, self.theirs), sources, directions)
            for place in sources:
                subject = f"second derivative in `{self.case.names[place]}`"
                self.compare(subject, ours[place], theirs[place], _GRADIENT_TOLERANCE)

    # Forward mode.

    def compare_tangents(self, sources: list[int], results: list[int]) -> None:
        """Compares the tangents, if there are any. A kernel with a hand-written backward often has none."""
        leaves, actual = self.copies(), {}
        tangents = {place: _laid_out_as(leaves[place], self.random_like(_memory(leaves[place]))) for place in sources}
        with _unless(_NO_TANGENT), forward_ad.dual_level():
            for place in sources:
                leaves[place] = forward_ad.make_dual(leaves[place], tangents[place])  # type: ignore[no-untyped-call]
            outputs = self.ours(leaves)
            for place in results:
                primal, tangent = forward_ad.unpack_dual(outputs[place])  # type: ignore[no-untyped-call]
                actual[place] = _or_zeros(tangent, primal)
        if not actual:
            return
        expected = self.reference_tangents(tangents, results)
        if expected and not self.disagreement(tangents, expected):
            for place, tangent in actual.items():
                self.compare(
                    f"tangent of {self.case.output_name(place)}", tangent, expected[place], _GRADIENT_TOLERANCE
                )
            return
        problem = self.disagreement(tangents, actual)
        if problem:
            raise self.failure("tangents", problem)

    def reference_tangents(self, tangents: Tensors, results: list[int]) -> Tensors:
        """The reference's tangents, from reverse mode twice, for which torch has more formulas than for forward mode.

        If the reference has no second derivative, that gives nothing, or zeros that its gradients disagree with.
        """
        leaves = self.copies()

        def of_sources(*sources: torch.Tensor) -> tuple[torch.Tensor, ...]:
            replaced = dict(zip(tangents, sources, strict=True))
            outputs = self.theirs([replaced.get(place, leaf) for place, leaf in enumerate(leaves)])
            return tuple(outputs[place] for place in results)

        primals = tuple(leaves[place] for place in tangents)
        with suppress(RuntimeError):
            _, found = torch.autograd.functional.jvp(of_sources, primals, tuple(tangents.values()))  # type: ignore[no-untyped-call]
            return dict(zip(results, found, strict=True))
        return {}

    def disagreement(self, of_inputs: Tensors, of_outputs: Tensors) -> str | None:
        """Tests tangents against the reference's gradients alone: `seed . (J t)` must equal `(J' seed) . t`."""
        dtypes = (tangent.dtype for tangent in (*of_inputs.values(), *of_outputs.values()))
        rtol, atol = self.tolerances(_GRADIENT_TOLERANCE, *dtypes)
        for _ in range(_PROJECTIONS):
            seeds = {place: self.random_like(tangent) for place, tangent in of_outputs.items()}
            gradients = self.gradients(self.theirs, list(of_inputs), seeds)
            forwards, backwards = _products(seeds, of_outputs), _products(gradients, of_inputs)
            terms = torch.cat([forwards, backwards])
            # The terms' errors have random signs, so they add as a norm does.
            if (forwards.sum() - backwards.sum()).abs() > rtol * terms.norm() + atol * len(terms) ** 0.5:
                return (
                    f"along a random direction they give {forwards.sum():.6g}, but the reference's gradients give "
                    f"{backwards.sum():.6g}"
                )
        return None

    # The operators themselves.

    def run_opcheck(self, sources: list[int]) -> None:
        leaves = self.copies(sources)
        with torch.enable_grad(), _Recorder() as recorder:
            self.ours(leaves)
        for op, flat in recorder.calls.items():
            dtypes = [value.dtype for value in flat if torch.is_tensor(value)]
            rtol, atol = torch.testing._comparison.default_tolerances(*dtypes, torch.float32)
            rtol, atol = max(rtol, self.rtol or _GRADIENT_TOLERANCE), max(atol, self.atol or _GRADIENT_TOLERANCE)
            tests = ["test_schema", "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
            # torch can neither compare 8-bit floats within a tolerance nor add them up.
            if op in recorder.with_8_bit_floats:
                tests = tests[1:3]
            outcomes = torch.library.opcheck(op, flat, test_utils=tests, raise_exception=False, rtol=rtol, atol=atol)
            for test, outcome in outcomes.items():
                if isinstance(outcome, Exception):
                    raise self.failure(f"opcheck's {test} of {op.name()}", outcome) from outcome


class _Recorder(TorchFunctionMode):
    """Keeps copies of the arguments of each entry point's first call that is outside `vmap` and its kin."""

    def __init__(self) -> None:
        self.calls: dict[Any, tuple[Any, ...]] = {}
        self.with_8_bit_floats: set[Any] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if hasattr(func, "_kbuild_library") and func not in self.calls and not kwargs and not has_transform():
            self.calls[func] = tuple(_for_opcheck(value) if torch.is_tensor(value) else value for value in args)
        result = func(*args, **kwargs or {})
        tensors = filter(torch.is_tensor, pytree.tree_leaves((args, result))) if func in self.calls else ()
        if any(_is_8_bit_float(tensor.dtype) for tensor in tensors):
            self.with_8_bit_floats.add(func)
        return result


def _is_8_bit_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def _for_opcheck(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of a tensor for `opcheck`, which writes to its own copies, so they must not overlap themselves."""
    is_apart = torch._debug_has_internal_overlap(tensor) != 1 and tensor.numel() <= _memory(tensor).numel()
    copy = _copy(tensor, tensor.device) if is_apart else tensor.detach().contiguous()
    return copy.requires_grad_(tensor.requires_grad and torch.is_grad_enabled())


@contextmanager
def _unless(expected_error: re.Pattern[str] | None) -> Iterator[None]:
    """Abandons the block if it raises that error."""
    try:
        yield
    except RuntimeError as problem:
        if not (expected_error and expected_error.search(str(problem))):
            raise


def _state_of(callee: object) -> dict[str, torch.Tensor]:
    if not isinstance(callee, torch.nn.Module):
        return {}
    return dict(callee.named_parameters()) | dict(callee.named_buffers())


def _positional_names(function: Any) -> list[str]:
    with suppress(TypeError, ValueError):  # it has no signature
        signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
        return [name for name, each in signature.parameters.items() if each.kind < each.VAR_POSITIONAL]
    return []


def _name_of(path: Any, positional: list[str]) -> str:
    """The name of the leaf at `path`, which leads through the arguments, the keywords or the state."""
    _, first, *rest = path
    if isinstance(first, pytree.MappingKey):
        return f"{first.key}{pytree.keystr(tuple(rest))}"
    start = positional[first.idx] if first.idx < len(positional) else f"arguments[{first.idx}]"
    return start + pytree.keystr(tuple(rest))


def _differentiable(outputs: list[Any]) -> list[int]:
    return [place for place, output in enumerate(outputs) if torch.is_tensor(output) and output.requires_grad]


def _pull_back(
    outputs: list[Any], seeds: Tensors, leaves: list[Any], sources: list[int], create_graph: bool = False
) -> Tensors:
    """The gradients of the sources that the seeds reach."""
    live = [place for place in _differentiable(outputs) if place in seeds]
    if not (live and sources):
        return {}
    inputs, incoming = [leaves[place] for place in sources], [seeds[place].clone() for place in live]
    found = torch.autograd.grad(
        [outputs[place] for place in live], inputs, incoming, create_graph=create_graph, allow_unused=True
    )
    return {place: gradient for place, gradient in zip(sources, found, strict=True) if gradient is not None}


def _products(ones: Tensors, others: Tensors) -> torch.Tensor:
    return torch.cat([(_as_doubles(ones[place]) * _as_doubles(others[place])).flatten() for place in ones])


def _as_doubles(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view of all that lies between a tensor's first element and its last."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided([extent if tensor.numel() else 0], [1])


def _laid_out_as(model: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
    return memory.as_strided(model.shape, model.stride()).detach()


def _copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy with the same strides, which `to` keeps only where there are no gaps, and with a version of zero."""
    return _laid_out_as(tensor, _memory(tensor).to(device, copy=True)).data


def _or_zeros(derivative: torch.Tensor | None, model: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(model) if derivative is None else derivative
