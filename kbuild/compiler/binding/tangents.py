"""The hidden entry point of a tangent kernel, from which the glue makes an operator's second derivatives."""

from __future__ import annotations

from kbuild.compiler.interface import Routine
from kbuild.compiler.options import EntryPoint, Located, tangent_name


def tangent_entry_point(primal: EntryPoint, kernel: Routine) -> EntryPoint:
    """The primal's entry point, in which a parameter's twin is an output, or is bound, if the parameter is."""
    names = {parameter.name for parameter in kernel.parameters}

    def twin(name: Located) -> Located:
        return name._replace(text=tangent_name(name.text))

    def has_twin(name: Located) -> bool:
        return twin(name).text in names

    outputs = [each._replace(parameter=twin(each.parameter)) for each in primal.outputs if has_twin(each.parameter)]
    return primal._replace(
        name=twin(primal.name),
        operator=tangent_name(primal.operator or primal.name.text),
        outputs=(*primal.outputs, *outputs),
        bind=(*primal.bind, *((twin(name), value) for name, value in primal.bind if has_twin(name))),
        fully_written=(*primal.fully_written, *map(twin, filter(has_twin, primal.fully_written))),
        second_derivative=None,
    )
