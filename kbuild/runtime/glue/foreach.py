"""`ops.f.foreach`: a plain function over lists of tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import GeneratorType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .arguments import Layout

_OTHER_LISTS = (GeneratorType, torch.nn.ParameterList)


def make_foreach(operator: Any) -> Callable[..., Any]:
    # The function's own signature places the lists and the defaults, and draws a seed that goes unused.
    arranged = operator.description.define(_as_tuple, _as_tuple)

    def foreach(*lists: Any, **named: Any) -> Any:
        """Calls the function for each member of the lists, and returns a list for each of its outputs.

        An argument that is not a list serves every call.
        """
        values = [list(each) if isinstance(each, _OTHER_LISTS) else each for each in arranged(*lists, **named)]
        calls = _calls(operator, values)
        if is_dynamo_compiling():
            results = [operator.dispatch(*values) for values in calls]
        else:
            results = operator.extension.call_each(operator.choices, calls)
        count = len(operator.outputs)
        if count > 1:
            return tuple([result[index] for result in results] for index in range(count))
        return results if count else None

    return foreach


def _as_tuple(*values: Any) -> tuple[Any, ...]:
    return values


def _calls(operator: Any, values: Sequence[Any]) -> tuple[tuple[Any, ...], ...]:
    layouts = operator.parameters
    lengths = {
        layout.name: len(value) for layout, value in zip(layouts, values, strict=True) if _is_list(layout, value)
    }
    if len(set(lengths.values())) != 1:
        problem = f"lists of one length, but got {lengths}" if lengths else "at least one list"
        raise ValueError(f"{operator.name}.foreach takes {problem}")
    count = max(lengths.values())
    columns = []
    for layout, value in zip(layouts, values, strict=True):
        if layout.name == operator.seed_name:
            value = torch.randint(1 << 62, (count, 1), device=value.device).expand(count, 2).unbind()
        elif layout.name not in lengths:
            value = [value] * count
        columns.append(value)
    return tuple(zip(*columns, strict=True))


def _is_list(layout: Layout, value: Any) -> bool:
    """Whether it has a value for each call. A struct or an array may be a list itself, but not one of such lists."""
    if layout.form == "optional":
        return _is_list(layout.members[0], value)
    if not layout.members or not isinstance(value, (tuple, list)):
        return isinstance(value, (tuple, list))
    if layout.members[0].members:  # its first member is such a list too
        return bool(value) and _is_list(layout.members[0], value[0])
    return all(each is None or isinstance(each, (tuple, list, dict)) for each in value)
