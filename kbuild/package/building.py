"""`kbuild build`: the steps from a project to its wheel. A build with nothing to do imports none of their work."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from kbuild.compiler.options import BACKENDS
from kbuild.diagnostics import error, suggest
from kbuild.engine.atomic_files import write_atomically, write_if_changed
from kbuild.engine.digests import digest_of
from kbuild.engine.lock import locked
from kbuild.engine.steps import Observer, Step
from kbuild.engine.update import update
from kbuild.engine.workspace import Workspace, open_workspace
from kbuild.manifest.paths import DIST
from kbuild.manifest.project import Project, read_project
from kbuild.package.outputs import WHEEL_NAME, remove_superseded, set_aside_outdated, workspace_of
from kbuild.package.wheel.contents import Contents, is_program, metadata_files, wheel_contents
from kbuild.package.wheel.pin import Pin
from kbuild.plan.context import Context
from kbuild.plan.extension import Config
from kbuild.plan.plan import build_extensions
from kbuild.toolchain.archs import Arch
from kbuild.toolchain.cxx import FREE_THREADED
from kbuild.toolchain.processors import own_machine

_METADATA = "package/metadata.pickle"
_UNLISTED_NAME = "package/unlisted/wheel-name"  # like `WHEEL_NAME`, for the wheel beside it


class Overrides(NamedTuple):
    """The settings from the command line, which take precedence over the manifest's."""

    backends: Sequence[str] = ()
    cuda_archs: Sequence[Arch] = ()
    checked: bool = False
    jobs: int | None = None
    cuda_version: str | None = None
    target: str | None = None  # the machine
    labels_version: bool = True  # with what sets the wheel apart, as in 1.0+checked
    features: Sequence[str] = ()  # to turn on; or off, after a `!`
    gpus: Sequence[Arch] = ()  # to build for, in place of the manifest's architectures

    @property
    def machine(self) -> str:
        return self.target or own_machine()

    def features_of(self, project: Project) -> list[str]:
        """The project's features that are on."""
        settings = dict(project.features)
        for given in self.features:
            name = given.removeprefix("!")
            if name not in settings:
                known = f"it has {', '.join(settings)}" if settings else "declare it in [features]"
                raise error(f"the manifest has no feature `{name}`", help=suggest(name, settings) or known)
            settings[name] = name == given
        return [name for name, is_on in settings.items() if is_on]

    def applied_to(self, config: Config) -> Config:
        return config._replace(
            backends=tuple(backend for backend in BACKENDS if backend in (self.backends or config.backends)),
            cuda_archs=tuple(self.cuda_archs or (() if self.gpus else config.cuda_archs)),
            gpus=tuple(self.gpus),
            cuda_version=self.cuda_version or config.cuda_version,
            checked=self.checked,
            target=self.target if self.machine != own_machine() else None,
        )


class Built(NamedTuple):
    project: Project
    wheel: Path
    context: Context

    def sources(self) -> dict[str, str | None]:
        """The files that compilers read or looked for, with their digests.

        The toolchain's are left out, since those of an isolated build are temporary.
        """
        toolchain = [Path(self.context.nvcc.toolkit)] if self.context.nvcc else []
        if self.project.needs_torch:
            toolchain += [self.context.torch.folder, self.context.torch.folder.parent / "nvidia"]
        toolchain = [folder.resolve() for folder in toolchain]
        sources = self.context.workspace.sources()
        return {path: sources[path] for path in sources if not any(map(Path(path).resolve().is_relative_to, toolchain))}


@contextmanager
def built_project(root: Path, overrides: Overrides, observer: Observer, in_dist: bool = True) -> Iterator[Built]:
    """Builds the project's wheel, and holds its lock until the block ends. An installer's wheel stays out of dist/."""
    with _workspace_for(overrides.machine, root, observer) as workspace:
        project = None
        try:
            project = read_project(root)
            built = _build(workspace, project, overrides, in_dist)
        except BaseException:
            if in_dist:
                set_aside_outdated(root, project, overrides.machine)
            raise
        yield built


@contextmanager
def _workspace_for(machine: str, root: Path, observer: Observer) -> Iterator[Workspace]:
    """Opens the workspace for a machine. Another machine's lies inside this one's, so that neither undoes the other."""
    folder = workspace_of(root)
    with ExitStack() as stack:
        if machine != own_machine():
            stack.enter_context(locked(folder, observer))  # both write to dist/
        inner = folder if machine == own_machine() else folder / machine
        workspace = stack.enter_context(open_workspace(inner, root, observer))
        write_if_changed(folder / ".gitignore", b"*\n")
        yield workspace


def _require_cross_buildable(project: Project, machine: str) -> None:
    for module in project.modules:
        where = f"so it must be built on {machine}, with its torch"
        if module.default.abi == "torch":
            help = "build it there, or use the stable ABI"
            raise error(f"`{module.name.text}` uses the torch ABI, {where}", module.name.span, help)
        if module.default.is_portable and module.default.has_host_code:
            raise error(f"`{module.name.text}` links to torch, {where}", module.name.span, "build it there")


def _build(workspace: Workspace, project: Project, overrides: Overrides, in_dist: bool) -> Built:
    if overrides.machine != own_machine():
        _require_cross_buildable(project, overrides.machine)
    context = Context(workspace, overrides.applied_to(project.config), "--backend cpu")
    # The metadata goes by all the modules, since an installer may ask for it before any tool has been found.
    pin = Pin.to(context.torch, context.config) if project.is_pinned else None
    metadata = _metadata_step(context, project, pin, overrides)
    project = project.selected(context.choices(overrides.features_of(project)))
    contents = wheel_contents(project, pin)
    for warning in project.python.left_out(project.root):
        workspace.observer.warning(warning)
    build_extensions(context, project.extensions, overrides.jobs, [metadata], contents.loaders)
    return Built(project, _packaged(context, project, contents, in_dist), context)


def _packaged(context: Context, project: Project, contents: Contents, in_dist: bool) -> Path:
    """Brings the wheel up to date with the built libraries, and returns its path."""
    workspace = context.workspace
    settings = {
        "kbuild": workspace.kbuild_version,
        "the project's folder": str(project.root),
        "the list of the package's files": ascii(contents.copied),
        "the list of executable files": ascii([name for name, path in contents.copied.items() if is_program(path)]),
        "the list of modules and variants": ascii((contents.libraries, contents.bound, contents.generated)),
    }
    inputs = (_METADATA, *contents.libraries.values(), *contents.bound.values(), *contents.copied.values())
    name_file = WHEEL_NAME if in_dist else _UNLISTED_NAME
    destination = project.root / DIST if in_dist else (workspace.folder / name_file).parent

    def package() -> list[str]:
        from kbuild.package.wheel.assembling import write_wheel

        wheel = write_wheel(context, project, contents, workspace.folder / _METADATA, destination)
        remove_superseded(wheel, context.machine, any_version=not in_dist)
        write_atomically(workspace.folder / name_file, wheel.name.encode())
        return [str(wheel)]

    update(workspace, [Step("package the wheel", name_file, (name_file,), inputs, settings, action=package)])
    return destination / (workspace.folder / name_file).read_text()


def _metadata_step(context: Context, project: Project, pin: Pin | None, overrides: Overrides) -> Step:
    def write() -> list[str]:
        import pickle

        from kbuild.package.wheel.metadata import wheel_metadata

        metadata = wheel_metadata(project, pin, overrides.checked, overrides.labels_version)
        write_atomically(context.workspace.folder / _METADATA, pickle.dumps(tuple(metadata)))
        return []

    files = metadata_files(project)
    settings = {
        "kbuild": context.workspace.kbuild_version,
        "the package's metadata": digest_of(project.package.value, files),
        "torch": f"{pin.torch}, CUDA {pin.cuda}, for {sys.version}" if pin else ascii(project.oldest_torch),
        "the free-threaded Python": sys.version if FREE_THREADED else "",
        "checked": str(context.config.checked).lower(),
        "the version's label": str(overrides.labels_version).lower(),
    }
    return Step("write the metadata", "package/metadata", (_METADATA,), files, settings, action=write)
