"""Completes the entry point of a plain function, whose own declaration tells most of its outputs."""

from __future__ import annotations

from kbuild.compiler.interface import Routine
from kbuild.compiler.options import EntryPoint, Located, Output
from kbuild.diagnostics import error


def completed(entry_point: EntryPoint, kernel: Routine) -> EntryPoint:
    """The entry point with the result and the `out` values among its outputs, all in the order of the parameters."""
    name, positions = entry_point.kernel, kernel.positions
    if positions is None:
        if not entry_point.has_launch:
            help = "say how many threads to launch, or give `grid` to count blocks"
            raise error(f"`{name.text}` is a kernel, so its entry point needs `threads`", entry_point.name.span, help)
        return entry_point
    for size in entry_point.block[:1]:
        raise error(f"`{name.text}` is a plain function, so kbuild chooses its blocks", size.span)
    outputs = list(entry_point.outputs)
    for parameter, _ in outputs:
        part = kernel.slices.get(parameter.text)
        if parameter.text in positions.results:
            raise error(f"`{parameter.text}` is an output already, and its type tells its shape", parameter.span)
        if part and part.shape is not None:
            help = "mark it `out`, and leave it out here"
            raise error(
                f"`{parameter.text}` is a {part.type_name}, but `outputs` lists tensor views", parameter.span, help
            )
    results = [Located(each, name.span) for each in positions.results]
    for result in results:
        shape = kernel.slices[result.text].shape or ()
        outputs.append(Output(result, tuple(Located(str(size), name.span) for size in shape)))
    order = {parameter.name: index for index, parameter in enumerate(kernel.parameters)}
    outputs.sort(key=lambda output: order.get(output.parameter.text, 0))
    return entry_point._replace(outputs=tuple(outputs), fully_written=(*entry_point.fully_written, *results))
