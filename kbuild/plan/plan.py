"""Lists the steps that build some extensions, and runs those that are out of date.

    a.slang -> translate -+-> a.cu -------> nvcc -> a.fatbin -+
                          +-> a.cpu.cpp, a.host.cpp -> c++ ---+-> link
                          +-> a.interface -> bind -> c++ -----+
    the runtime's sources -> c++ -----------------------------+

generated.py has those steps, linking.py the link, and native.py the steps for hand-written CUDA and C++.

Commands run in the workspace and name its files relative to it, so no build path reaches an output.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from kbuild.engine.steps import Step
from kbuild.engine.update import update
from kbuild.plan import runtime_copy
from kbuild.plan.context import Context
from kbuild.plan.extension import MEMORY_PER_JOB, Extension
from kbuild.plan.generated import binding_steps, runtime_steps, slang_steps
from kbuild.plan.linking import link_steps, loader_steps

if TYPE_CHECKING:
    from kbuild.plan.compile_commands import CompileCommand
    from kbuild.plan.precompiled import PrecompiledHeaders


class _Plan(NamedTuple):
    """The steps of one extension."""

    compiles: list[Step]
    links: list[Step]  # with what they need, which other extensions may need too
    commands: list[CompileCommand]


def build_extensions(
    context: Context,
    extensions: Sequence[Extension],
    jobs: int | None = None,
    actions: Sequence[Step] = (),
    loaders: Mapping[str, str] | None = None,
) -> None:
    """Brings the extensions' libraries up to date. `actions` are further steps, which run in this process.

    `loaders` has the script of each loader to build, by the path that its extension gives it.
    """
    workspace = context.workspace
    update(workspace, [runtime_copy.copy_step(context)])
    if any(each.is_portable for each in extensions):
        from kbuild.plan.portable.steps import headers_step

        update(workspace, [headers_step(context)])
    runtimes = {abi: runtime_steps(context, abi) for abi in sorted({each.abi for each in extensions if each.is_bound})}
    headers = _precompiled_headers(context, extensions)
    plans = [_plan(context, each, runtimes.get(each.abi, []), headers, loaders or {}) for each in extensions]
    if any(each.native.sources for each in extensions):
        from kbuild.plan.compile_commands import listing_step

        actions = [*actions, listing_step(workspace.folder, [command for plan in plans for command in plan.commands])]
    compiles = [step for plan in plans for step in plan.compiles]
    if headers and headers.users:
        from kbuild.engine.jobs import job_count

        compiles = headers.scheduled(compiles, jobs or job_count(MEMORY_PER_JOB["torch"]))
    links = {step.stem: step for plan in plans for step in plan.links}
    # Among steps that are ready, ninja starts the earlier ones first, so the quick ones go last to fill gaps.
    slow = [each[0] for each in runtimes.values()]
    quick = [step for each in runtimes.values() for step in each[1:]]
    steps = [*actions, *slow, *compiles, *quick, *links.values()]
    update(workspace, steps, jobs, max((each.memory_per_job for each in extensions), default=0))
    if workspace.observer.explains:
        for extension, plan in zip(extensions, plans, strict=True):
            remarks = [remark for step in plan.compiles for remark in workspace.last_report(step).remarks]
            workspace.observer.optimised(extension.label, remarks)


def _precompiled_headers(context: Context, extensions: Sequence[Extension]) -> PrecompiledHeaders | None:
    """The planner of precompiled headers, or None if no source reads libtorch's, which spares a build its imports."""
    if not any(each.abi == "torch" and each.native.sources for each in extensions):
        return None
    from kbuild.plan.precompiled import PrecompiledHeaders

    return PrecompiledHeaders(context)


def _plan(
    context: Context,
    extension: Extension,
    runtime: Sequence[Step],
    headers: PrecompiledHeaders | None,
    loaders: Mapping[str, str],
) -> _Plan:
    slang = [slang_steps(context, extension, source) for source in extension.sources]
    compiles = [step for each in slang for step in (each.translate, *each.compiles)]
    fatbins = {symbol: path for each in slang for symbol, path in each.fatbins.items()}
    native = None
    if extension.native.sources:
        from kbuild.plan.native import NativeSteps

        native = NativeSteps(context, extension, slang, headers if extension.abi == "torch" else None)
        compiles += native.steps
        fatbins |= native.fatbins
    if extension.is_bound:
        interfaces = tuple(each.request.interface for each in slang)
        compiles += binding_steps(context, extension, interfaces, tuple(native.descriptions) if native else None)
    links = []
    if native and native.link_flags.needs_portable_runtime:
        from kbuild.plan.portable.steps import runtime_step

        links.append(runtime_step(context))
    linked = [*(runtime if extension.is_bound else ()), *compiles, *links]
    objects = [output for step in linked for output in step.outputs if output.endswith(".o")]
    links += link_steps(context, extension, objects, fatbins, native.link_flags if native else None)
    if extension.loader in loaders:
        links += loader_steps(context, extension, loaders[extension.loader])
    return _Plan(compiles, links, native.commands if native else [])
