"""Lists the steps that build some extensions, and runs those that are out of date.

    a.slang -> translate -+-> a.cu -------> nvcc -> a.fatbin -+
                          +-> a.cpu.cpp, a.host.cpp -> c++ ---+-> link
                          +-> a.interface -> bind -> c++ -----+
    the runtime's sources -> c++ -----------------------------+

generated.py has those steps, linking.py the link, and native.py the steps for hand-written CUDA and C++.

Commands run in the workspace and name its files relative to it, so no build path reaches an output.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from kbuild.engine.steps import Step
from kbuild.engine.update import update
from kbuild.plan import runtime_copy
from kbuild.plan.context import Context
from kbuild.plan.extension import MEMORY_PER_JOB, Extension
from kbuild.plan.generated import binding_steps, cpu_steps, fatbin_step, host_step, runtime_steps, translate_step
from kbuild.plan.linking import link_steps, loader_steps

if TYPE_CHECKING:
    from kbuild.plan.native import NativeSteps
    from kbuild.plan.precompiled import PrecompiledHeaders


def build_extensions(
    context: Context,
    extensions: Sequence[Extension],
    jobs: int | None,
    *actions: Step,
    loaders: Mapping[str, str] | None = None,
) -> None:
    """Brings the extensions' libraries up to date. `actions` are further steps, which run in this process.

    `loaders` has the script of each loader to build, by the path that its extension gives it.
    """
    update(context.workspace, [runtime_copy.copy_step(context.workspace, context.cxx, context.cxx_settings)])
    if any(each.is_portable for each in extensions):
        from kbuild.plan.portable.steps import headers_step

        update(context.workspace, [headers_step(context)])
    runtimes = {abi: runtime_steps(context, abi) for abi in sorted({each.abi for each in extensions if each.is_bound})}
    headers = _precompiled_headers(context, extensions)
    compiles, natives, by_module = [], [], {}
    last: dict[str, Step] = {}  # the links and what they need, by stem, since modules share some of those
    for extension in extensions:
        objects = [step.outputs[0] for step in runtimes[extension.abi]] if extension.is_bound else []
        own, links, native = _extension_steps(context, extension, objects, headers)
        compiles += own
        by_module[extension.label] = own
        if loaders and extension.loader in loaders:
            links += loader_steps(context, extension, loaders[extension.loader])
        last |= {step.stem: step for step in links}
        if native:
            natives.append(native)
    if headers:
        from kbuild.plan.compile_commands import listing_step

        commands = [command for native in natives for command in native.commands]
        actions = (*actions, listing_step(context.workspace.folder, commands))
        if headers.users:
            from kbuild.engine.jobs import job_count

            compiles = headers.scheduled(compiles, jobs or job_count(MEMORY_PER_JOB["torch"]))
    # Among steps that are ready, ninja starts the earlier ones first, so the quick ones go last to fill gaps.
    slow = [each[0] for each in runtimes.values()]
    quick = [step for each in runtimes.values() for step in each[1:]]
    steps = [*actions, *slow, *compiles, *quick, *last.values()]
    update(context.workspace, steps, jobs, max((each.memory_per_job for each in extensions), default=0))
    if context.workspace.observer.explains:
        for label, own in by_module.items():
            remarks = [remark for step in own for remark in context.workspace.last_report(step).remarks]
            context.workspace.observer.optimised(label, remarks)


def _precompiled_headers(context: Context, extensions: Sequence[Extension]) -> PrecompiledHeaders | None:
    """The planner of precompiled headers, or None if every source is Slang, which spares such a build some imports."""
    if not any(extension.native.sources for extension in extensions):
        return None
    from kbuild.plan.precompiled import PrecompiledHeaders

    return PrecompiledHeaders(context)


def _extension_steps(
    context: Context, extension: Extension, objects: list[str], headers: PrecompiledHeaders | None
) -> tuple[list[Step], list[Step], NativeSteps | None]:
    """An extension's compiles, its steps of linking, and the planner of its hand-written sources if it has any."""
    steps, interfaces, fatbins, translations = [], [], {}, {}
    for source in extension.sources:
        shown = os.path.relpath(source, context.workspace.root)
        translate, request = translate_step(context, extension, source, shown)
        translations[shown] = translate, request
        steps.append(translate)
        interfaces.append(request.interface)
        if context.nvcc:
            steps.append(fatbin_step(context, f"{extension.label}: compile {shown} for CUDA", request.cuda))
            fatbins[f"{request.symbol}_fatbin"] = steps[-1].outputs[0]
        if "cpu" in context.config.backends:
            name = f"{extension.label}: compile {shown} for the CPU"
            steps += cpu_steps(context, name, request.cpu)
        name = f"{extension.label}: compile {shown} for the host"
        steps.append(host_step(context, name, request.host))
        if context.config.bounds_checks or context.config.checked:
            steps.append(host_step(context, f"{extension.label}: compile the line numbers of {shown}", request.checks))
    native = None
    if headers and extension.native.sources:
        from kbuild.plan.native import NativeSteps

        native = NativeSteps(context, extension, translations, headers)
        steps += native.steps
        fatbins |= native.fatbins
    if extension.is_bound:
        steps += binding_steps(context, extension, tuple(interfaces), tuple(native.descriptions) if native else None)
    objects = objects + [output for step in steps for output in step.outputs if output.endswith(".o")]
    shared = []
    if native and native.flags.needs_portable_runtime:
        from kbuild.plan.portable.steps import runtime_step

        shared.append(runtime_step(context))
        objects += shared[0].outputs
    return steps, [*shared, *link_steps(context, extension, objects, fatbins, native)], native
