"""An entry point as a PyTorch operator: its arguments, and what autograd needs to know of each tensor."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterable
from itertools import chain, islice, takewhile
from typing import NamedTuple

from kbuild.compiler.analysis.access import TensorAccess
from kbuild.compiler.analysis.usage import Usage, Use
from kbuild.compiler.binding.schemas import Argument, arguments_for, is_ambiguous
from kbuild.compiler.binding.shapes import ShapeFunction
from kbuild.compiler.interface import Routine
from kbuild.compiler.ir import types
from kbuild.compiler.ir.types import VOID, Derivative, Field, Pointer, Scalar
from kbuild.compiler.native.gradients import GRADIENT
from kbuild.compiler.options import EntryPoint
from kbuild.compiler.parameters import form_of
from kbuild.diagnostics import error

MAX_ARGUMENTS = 64  # torch's dispatcher takes no more

_SCHEMA_KEYWORDS = ("NoneType", "Ellipsis")  # beyond Python's
# Generated functions and stubs use the first six, and torch takes `self` for `input`.
_RESERVED = ("is_dynamo_compiling", "eager_call", "traced_call", "_self", "_cls", "_draw_seed", "__debug__", "self")


class Instance(NamedTuple):
    """An entry point for one of its dtypes."""

    function: Routine
    kernel: Routine
    forward: Routine | None
    backward: Routine | None
    shapes: ShapeFunction
    slot_count: int  # the kernel's own tensors, which come first
    is_bare: bool = False  # its kernel is hand-written CUDA


def _is_keyword(name: str) -> bool:
    return keyword.iskeyword(name) or name in _SCHEMA_KEYWORDS


def python_names(names: Iterable[str]) -> list[str]:
    """The names, made distinct and valid for parameters of both a function and a schema."""
    chosen: dict[str, None] = {}
    for name in names:
        name = re.sub(r"[^A-Za-z0-9_]", lambda letter: f"u{ord(letter[0]):04x}", name)
        while _is_keyword(name) or name in _RESERVED or name in chosen:
            name += "_"
        chosen[name] = None
    return list(chosen)


class Operator:
    def __init__(
        self,
        entry_point: EntryPoint,
        instances: list[Instance],
        own_backward: Operator | None = None,
        tangent: Operator | None = None,
        is_hidden: bool = False,
    ) -> None:
        """A hidden one is another's `own_backward` or `tangent`."""
        self.entry_point, self.instances = entry_point, instances
        self.own_backward, self.tangent, self.is_hidden = own_backward, tangent, is_hidden
        self.name = entry_point.name.text
        self.function, self.kernel = instances[0].function, instances[0].kernel
        is_valid = self.name.isascii() and self.name.isidentifier() and not _is_keyword(self.name)
        if not is_valid or ("__" in self.name and not is_hidden):
            help = "use ASCII letters, digits and single underscores, and no Python keyword; `kernel` names the kernel"
            raise error(f"`{self.name}` cannot be the name of an operator", entry_point.name.span, help)
        self._check_parameters()
        self.arguments = self._arguments()
        self.numbers = [at for at, each in enumerate(self.arguments) if each.is_tensor and each.number]
        primals = [index for index, tensor in enumerate(self.kernel.access.tensors) if not tensor.is_gradient]
        by_name = {self.tensor(index).name: index for index in primals}
        # Each is a list of indices among the kernel's tensors.
        self.outputs = [by_name[output.parameter.text] for output in entry_point.outputs]
        given = {parameter.name for parameter in self.function.parameters}
        self.inputs = [index for index in primals if self.kernel.parameters[self.tensor(index).path[0]].name in given]
        self._check_argument_count()
        self._check_second_derivative()
        self.floats = self._deferrable_floats()

    @property
    def public_parameters(self) -> list[Field]:
        """Those that the caller gives."""
        seed = self.kernel.positions.seed if self.kernel.positions and not self.is_hidden else None
        return [parameter for parameter in self.function.parameters if parameter.name != seed]

    def defaults(self) -> dict[str, object]:
        """Python lets only the last parameters have them."""
        names = reversed([parameter.name for parameter in self.public_parameters])
        return {name: self.kernel.defaults[name] for name in takewhile(self.kernel.defaults.__contains__, names)}

    def _check_parameters(self) -> None:
        for parameter in self.function.parameters:
            if is_ambiguous(form_of(parameter.type)):
                message = f"`{parameter.name}` has an `Optional` of only optional members, so None could mean either"
                raise error(message, self.entry_point.kernel.span, "leave out the outer `Optional`")
            # torch.compile would drop or reorder a call that hides its memory.
            if any(isinstance(type, Pointer) for type in types.contained_types(parameter.type)):
                message = (
                    f"`{parameter.name}` holds a pointer, and an operator must tell torch what it reads and writes"
                )
                help = "take a TensorView and call its data_ptr(), or launch the raw kernel"
                raise error(message, self.entry_point.kernel.span, help)

    def _arguments(self) -> list[Argument]:
        def listed(function: Routine) -> list[Argument]:
            return list(islice(chain.from_iterable(map(arguments_for, function.parameters)), MAX_ARGUMENTS + 1))

        each = [listed(instance.function) for instance in self.instances]
        if len({tuple((part.name, part.is_tensor, bool(part.length)) for part in one) for one in each}) > 1:
            message = f"the parameters of `{self.name}` take different forms for different dtypes"
            raise error(message, self.entry_point.dtypes[0].span, "list integers and floats in separate entry points")
        return [
            first if all(other.number == first.number for other in others) else first._replace(number="Scalar")
            for first, *others in zip(*each, strict=True)
        ]

    def _deferrable_floats(self) -> list[int]:
        """The positions of the floats that a trace need not know, and that torch.compile may so pass as tensors."""
        needed = set[str]().union(*(instance.shapes.needed for instance in self.instances))
        is_known_in_python = self.own_backward or self.entry_point.python_backward or self.tangent or self.is_hidden
        floats = [
            at for at, each in enumerate(self.arguments) if each.number == "float" and each.parameter not in needed
        ]
        return [] if is_known_in_python or self._argument_count(with_floats=True) > MAX_ARGUMENTS else floats

    def _argument_count(self, with_floats: bool) -> int:
        """That of the operator or of a derivative, whichever has more."""
        sources, results = (sum(map(self.is_differentiable, group)) for group in (self.inputs, self.outputs))
        for_derivatives = max(sources, len(self.outputs) + results + 1) if sources and results else 0
        return len(self.arguments) + len(self.numbers) + with_floats + for_derivatives

    def _check_argument_count(self) -> None:
        if self._argument_count(with_floats=False) > MAX_ARGUMENTS:
            message = f"`{self.name}` needs more than the {MAX_ARGUMENTS} arguments that a PyTorch operator can have"
            help = "each tensor in a struct or array is one, and so is its gradient; stack some into one tensor"
            raise error(message, self.entry_point.name.span, help)

    def _check_second_derivative(self) -> None:
        for index in self.inputs if self.tangent else ():
            if self.usage(index).stored and self.entry_point.second_derivative:
                message = f"a second derivative would write to `{self.tensor(index).name}` again"
                raise error(message, self.entry_point.second_derivative.span, "make it an output")

    # Each of the kernel's tensors.

    def tensor(self, index: int) -> TensorAccess:
        return self.kernel.access.tensors[index]

    def scalars(self, index: int) -> list[Scalar]:
        elements = (instance.kernel.access.tensors[index].element for instance in self.instances)
        return [scalar for element in elements if (scalar := types.scalar_of(element))]

    def usage(self, index: int, role: str = "kernel") -> Usage:
        """How the kernel or one of its derivatives uses a tensor, over all instances."""
        usage = Usage()
        for routine in filter(None, (getattr(instance, role) for instance in self.instances)):
            usage |= routine.access.tensors[index].usage if index < len(routine.access.tensors) else Usage()
        return usage

    def _has_gradient(self, index: int) -> bool:
        own = self.kernel.access.tensors[: self.instances[0].slot_count]
        return any(tensor.is_gradient for tensor in own[index + 1 : index + 2])

    def _holds_floats(self, index: int) -> bool:
        return any(scalar.is_float for scalar in self.scalars(index))

    def is_differentiable(self, index: int) -> bool:
        if self.own_backward:
            return any(each.name == GRADIENT + self.tensor(index).name for each in self.own_backward.kernel.parameters)
        if self.entry_point.python_backward:
            return self._holds_floats(index) and (index in self.outputs or not self.usage(index).stored)
        return self._has_gradient(index) and any(each.forward or each.backward for each in self.instances)

    def is_read(self, index: int, role: str) -> bool:
        usage = self.usage(index, role)
        return usage.loaded or Use.STRIDE in usage.use

    def is_saved(self, index: int) -> bool:
        loads = (each.backward.shortcut_loads for each in self.instances if each.backward)
        return self.is_read(index, "backward") or any(self.tensor(index).path in each for each in loads)

    def needs_first_value(self, index: int) -> bool:
        path = self.tensor(index).path
        return any(each.backward and path in each.backward.first_values for each in self.instances)

    def obstacle(self, index: int, role: str) -> str | None:
        """Why no derivative of that role can start from this input."""
        name, kernel = self.tensor(index).name, self.entry_point.kernel.text
        mutated = [each for each in self.inputs if self.usage(each).stored]
        if index in mutated:
            return "the kernel writes to it, which autograd cannot follow: use torch.no_grad(), or make it an output"
        receivers = [each for each in self.outputs + mutated if self._holds_floats(each)]
        part = self.kernel.slice_of(self.tensor(index))
        is_dropped = part is not None and part.derivative is Derivative.DROPPED
        if not receivers or is_dropped or not (self.usage(index).loaded or self.is_differentiable(index)):
            return None
        if self.own_backward or self.entry_point.python_backward:
            if role == "forward":
                return "an entry point with a `backward` of its own has no forward derivative"
            advice = f"its gradient would be lost: give its backward kernel a `{GRADIENT}{name}`, or detach it"
            return None if self.is_differentiable(index) else advice
        if part and part.shape is not None and not self._has_gradient(index):
            cure = f"mark `{kernel}` [Differentiable] and its structs IDifferentiable, or detach it"
            return f"its derivative would be lost: {cure}"
        if self.instances[0].is_bare and not (self._has_gradient(index) and role == "backward"):
            if role == "forward":
                return "a hand-written kernel has no forward derivative"
            advice = (
                f"give its backward kernel a `grad_{name}`" if self.entry_point.backward else "name a `backward` kernel"
            )
            return f"its gradient would be lost: {advice}, or detach it"
        if not self._has_gradient(index):
            return "it is a plain TensorView, so its derivative would be lost: make it a DiffTensorView, or detach it"
        if not all(getattr(instance, role) for instance in self.instances):
            return f"kernel `{kernel}` has no {role} derivative: mark it [Differentiable], or detach `{name}`"
        for each in self.inputs:
            other = self.tensor(each).name
            if each in mutated and self._has_gradient(each):
                return f"the kernel writes to `{other}` in place, which autograd cannot follow: make that an output"
            if each in mutated and self.is_read(each, role):
                return f"the kernel's derivative reads `{other}`, which the kernel overwrites"
            if self.usage(each, role).stored and (role == "backward" or each not in mutated):
                return f"the kernel's derivative writes to `{other}`, which an operator's must not"
        if not any(map(self._has_gradient, self.outputs)):
            return f"no output is a DiffTensorView, so its derivative would be lost: make one so, or detach `{name}`"
        return None

    @property
    def docstring(self) -> str:
        function = self.function
        defaults = {name: f" = {value}" for name, value in self.defaults().items()}
        parameters = ", ".join(f"{name}: {type}{defaults.get(name, '')}" for name, type, _ in self.public_parameters)
        signature = f"{self.name}({parameters}) -> {'None' if function.result is VOID else function.result}"
        dtypes = f"Built for {', '.join(dtype.text.replace(',', ' with ') for dtype in self.entry_point.dtypes)}."
        return "\n\n".join(filter(None, [function.doc, signature, dtypes if self.entry_point.dtypes else ""]))
