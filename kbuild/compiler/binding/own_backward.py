"""A Slang entry point's `backward` kernel, as an entry point that the glue calls by its parameters' names."""

from __future__ import annotations

from kbuild.compiler.analysis.access import tensors_among
from kbuild.compiler.binding.schemas import tensor_type_in
from kbuild.compiler.interface import Routine
from kbuild.compiler.ir import types
from kbuild.compiler.ir.positions import Positions
from kbuild.compiler.native.gradients import GRADIENT, bound_names, no_value, require_both_ends
from kbuild.compiler.options import EntryPoint, Located, Output
from kbuild.compiler.parameters import form_of
from kbuild.diagnostics import error

BACKWARD_SUFFIX = "__backward"


def backward_entry_point(forward: EntryPoint, primal: Routine, kernel: Routine) -> tuple[EntryPoint, Routine]:
    """The entry point, and its kernel with the forward kernel's other parameters, which expressions may name."""
    own = forward.backward
    assert own
    inputs = _differentiable_inputs(forward, primal, kernel)
    span, taken = own.kernel.span, {each.name for each in kernel.parameters}
    results = kernel.positions.results if kernel.positions else []
    shapes = [Output(Located(GRADIENT + name, span), Located(f"{name}.shape", span)) for name in inputs]
    others = [each for each in primal.parameters if each.name not in taken]
    if primal.positions or kernel.positions:  # they would not see the same dimensions
        others = []
    named = taken | {each.name for each in others}
    entry_point = own._replace(
        name=forward.name._replace(text=forward.name.text + BACKWARD_SUFFIX),
        operator=(forward.operator or forward.name.text) + BACKWARD_SUFFIX,
        outputs=tuple(each for each in shapes if each.parameter.text not in results),
        bind=(*(each for each in forward.bind if each[0].text in named), *own.bind),
        dtypes=forward.dtypes,
    )
    parameters = (*kernel.parameters, *others)
    tensors = (*kernel.access.tensors, *tensors_among(list(parameters))[len(kernel.access.tensors) :])
    return entry_point, kernel._replace(parameters=parameters, access=kernel.access._replace(tensors=tensors))


def _differentiable_inputs(forward: EntryPoint, primal: Routine, kernel: Routine) -> list[str]:
    """The inputs whose gradients the kernel has. It also checks that each parameter gets a value."""
    assert forward.backward
    name, span = forward.backward.kernel
    given = {each.name: each.type for each in primal.parameters if not isinstance(each.type, Positions)}
    bound, found = bound_names(forward.backward, given), []
    for parameter in kernel.parameters:
        owner = parameter.name.removeprefix(GRADIENT)
        if parameter.name in given or parameter.name in bound or isinstance(parameter.type, Positions):
            continue
        if owner not in given:
            tensors = [each for each in given if _holds_floats(given[each])]
            raise no_value(forward.backward, parameter.name, given, tensors)
        if not (_holds_floats(parameter.type) and _holds_floats(given[owner])):
            raise error(
                f"`{parameter.name}` of `{name}` is a gradient, so it and `{owner}` must be float tensors", span
            )
        found.append(owner)
    require_both_ends(forward, found)
    outputs = {output.parameter.text for output in forward.outputs}
    return [each for each in found if each not in outputs]


def _holds_floats(type: types.Type) -> bool:
    form = form_of(type)
    while form.kind in ("optional", "tensor_or_number"):
        form = form.inner
    tensor = tensor_type_in(form.type)
    return tensor is not None and types.has_floats(tensor.element)
