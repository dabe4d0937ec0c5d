"""Times each entry point, forward and backward, on each device."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kbuild.bench import examples
from kbuild.bench.results import Results, Timing
from kbuild.bench.timing import copy_rate, median_seconds
from kbuild.compiler.bounds.safe_shapes import Bounds, find_bounds
from kbuild.compiler.files import Files
from kbuild.compiler.ir.nodes import Function
from kbuild.compiler.pipeline import kernels_of
from kbuild.diagnostics import Diagnostic, Note, UserError, error, suggest
from kbuild.engine.steps import Observer
from kbuild.manifest.document import Node, read_document
from kbuild.manifest.project import MANIFEST, Project
from kbuild.package.building import Overrides
from kbuild.package.wheel.unpacking import unpacked_wheel
from kbuild.plan.extension import Extension


class _Entry(NamedTuple):
    name: str
    extension: Extension
    table: Node


def bench(root: Path, overrides: Overrides, observer: Observer, only: Sequence[str], devices: Sequence[str]) -> Results:
    with unpacked_wheel(root, overrides, observer, "bench-") as (project, site):
        sys.path[:0] = [site]
        sys.path.append(str(root))  # for examples that are no part of the wheel
        session = _Session(project, devices)
        for entry in _entries(project, only):
            try:
                session.results.timings.extend(session.time(entry))
            except _NoGuess as problem:
                session.results.skipped.append(entry.name)
                observer.warning(_ask_for_example(entry, problem.diagnostics[0]))
    if not session.results.timings:
        raise error("nothing was timed")
    return session.results


def _entries(project: Project, only: Sequence[str]) -> list[_Entry]:
    modules = read_document(project.root / MANIFEST, []).child("modules")
    entries = [
        _Entry(f"{module.name.text}.{table.name}", module.default, table)
        for module in project.modules
        for table in modules.child(module.name.text).child("entry-points").entries()
    ]
    if not entries:
        raise error("the project has no entry points to time", help="declare one in [modules.NAME.entry-points]")
    known = [name for entry in entries for name in (entry.name, entry.table.name)]
    unknown = [name for name in only if name not in known]
    if unknown:
        raise error(f"there is no entry point `{unknown[0]}`", help=suggest(unknown[0], known))
    return [entry for entry in entries if not only or entry.name in only or entry.table.name in only]


class _NoGuess(UserError):
    pass


def _ask_for_example(entry: _Entry, why: Diagnostic) -> Diagnostic:
    return Diagnostic(
        f"`{entry.name}` is not timed: it has no `example`, and none can be guessed",
        entry.table.key.span,
        "give each tensor's shape and each number, as in example = { x = [4096, 3], count = 8 }",
        (Note(why.message, why.span), *why.notes),
        "warning",
    )


class _Session:
    def __init__(self, project: Project, devices: Sequence[str]) -> None:
        self.project, self.devices = project, devices
        self.results = Results([], {}, [])
        self.kernels = cache(self._kernels)

    def time(self, entry: _Entry) -> Iterator[Timing]:
        try:
            function = getattr(importlib.import_module(entry.extension.name), entry.table.name)
        except ImportError as problem:
            raise error(f"cannot import {entry.extension.name}: {problem}") from None
        operator, example = function._operator, entry.table.child("example")
        devices = [device for device in operator.device_types() if device in (self.devices or [device])]
        if not devices:
            raise error(f"`{entry.name}` was built for no device that is present and wanted")
        for device in devices:
            for instance in range(1 if isinstance(example.value, str) else len(operator.entry_points)):
                torch.manual_seed(0)
                flat = self._arguments(entry, function, instance, device)
                try:
                    yield from self._both_ways(entry, function, flat, device)
                except (RuntimeError, TypeError, ValueError, IndexError) as problem:
                    span = entry.table.key.span if example.value is None else example.span
                    raise error(f"`{entry.name}` failed on {device}: {problem}", span) from None

    def _arguments(self, entry: _Entry, function: Any, instance: int, device: str) -> list[Any]:
        operator, example = function._operator, entry.table.child("example")
        if isinstance(example.value, str):
            return examples.from_function(example, function, device)
        if example.value is not None:
            return examples.from_table(example, operator, instance, device)
        try:
            if operator.description.is_plain:
                return examples.guessed_for_plain(operator, instance, device)
            return examples.guessed(self._bounds(entry, operator, instance), operator, instance, device)
        except UserError as problem:
            raise _NoGuess(*problem.diagnostics) from None

    def _kernels(self, extension: Extension) -> dict[str, Function]:
        options, files = extension.options(self.project.config), Files(self.project.root)
        return {kernel.name: kernel for source in extension.sources for kernel in kernels_of(source, options, files)}

    def _bounds(self, entry: _Entry, operator: Any, instance: int) -> list[Bounds]:
        kernels, name = self.kernels(entry.extension), operator.description.instances[instance].kernel
        if name not in kernels:
            raise error(f"`{name}` is not written in Slang")
        return [find_bounds(kernels[each]) for each in (name, f"{name}.bwd") if each in kernels]

    def _both_ways(self, entry: _Entry, function: Any, flat: list[Any], device: str) -> Iterator[Timing]:
        operator, autograd = function._operator, function._operator.autograd
        instance, rates = operator.choose(flat), self.results.copy_gigabytes_per_second
        kernel = operator.description.instances[instance].kernel
        name = entry.name + kernel[kernel.index("[") :] if len(operator.entry_points) > 1 else entry.name
        given = [
            slot for slot in operator.inputs if torch.is_tensor(flat[slot.position]) and slot.name != operator.seed_name
        ]
        shapes = {slot.name: list(flat[slot.position].shape) for slot in given}
        if device not in rates:
            rates[device] = copy_rate(device) / 1e9

        def timing(direction: str, seconds: float, tensors: Iterable[torch.Tensor]) -> Timing:
            moved, guessed = sum(tensor.nbytes for tensor in tensors), entry.table.child("example").value is None
            rate = moved / seconds / 1e9
            return Timing(name, direction, device, shapes, guessed, seconds * 1e6, moved, rate, rate / rates[device])

        # Each call sees the same data, since only that is known to be safe.
        originals = [(flat[slot.position], flat[slot.position].clone()) for slot in given if slot.mutated]
        values = zip(operator.parameters, operator.nest(flat), strict=True)
        arguments = [value for layout, value in values if layout.name != operator.seed_name]
        outputs: list[torch.Tensor] = []

        def restore() -> None:
            outputs.clear()
            for tensor, original in originals:
                tensor.copy_(original)

        def forward() -> None:
            result = function(*arguments)
            outputs.extend(result if isinstance(result, tuple) else [] if result is None else [result])

        seconds = median_seconds(device, restore, forward)
        inputs = [flat[slot.position] for slot in given]
        yield timing("forward", seconds, [*inputs, *(tensor for tensor, _ in originals), *outputs])

        sources = [
            flat[slot.position].requires_grad_() for slot in given if slot.differentiable and not slot.no_gradient
        ]
        if sources and autograd.results:
            restore()
            forward()
            results = [outputs[slot.position] for slot in autograd.results]
            seeds = [torch.randn_like(result) for result in results]
            saved = [flat[slot.position] for slot in autograd.saved_inputs if slot in given]
            saved += [outputs[slot.position] for slot in autograd.saved_outputs]

            def backward() -> None:
                torch.autograd.grad(results, sources, seeds, retain_graph=True)

            yield timing("backward", median_seconds(device, lambda: None, backward), [*saved, *seeds, *sources])
