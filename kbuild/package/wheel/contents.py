"""Which files a project's wheel holds."""

from __future__ import annotations

import glob
import os
import stat
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import NamedTuple

from kbuild import runtime
from kbuild.diagnostics import Diagnostic, UserError, error
from kbuild.engine.digests import digest_of
from kbuild.manifest.modules import Module, Variant
from kbuild.manifest.package import PYPROJECT
from kbuild.manifest.paths import DIST, is_output
from kbuild.manifest.project import MANIFEST, Project
from kbuild.package.secrets import local_secrets
from kbuild.package.wheel.pin import Pin
from kbuild.plan.extension import Extension
from kbuild.toolchain.cxx import FREE_THREADED

_GLUE = "_kbuild"
_PROJECT_FILES = (MANIFEST, PYPROJECT, DIST, "setup.py", "build", "PKG-INFO")
_OPEN_STUB = "from typing import Any\n\ndef __getattr__(name: str) -> Any: ...\n"


class Contents(NamedTuple):
    """A wheel's files, by their paths from the package. Those of files beside it start with `../`."""

    copied: dict[str, str]  # from an absolute path
    libraries: dict[str, str]  # from a path in the workspace
    bound: dict[str, str]  # Python and stubs, likewise
    generated: dict[str, str]  # as text
    loaders: dict[str, str]  # the script of each library that is a loader, by its path in the workspace


def wheel_contents(project: Project, pin: Pin | None) -> Contents:
    """The files of a project's wheel. `pin` is None under the stable ABI."""
    compiled = {source for extension in project.extensions for source in extension.native.sources}
    files = named_package_files(project)
    secrets = local_secrets(project.root, list(files.values()))
    # As with setup.py, a binary wheel keeps its sources back.
    own = {name: str(path) for name, path in files.items() if path not in secrets and path not in compiled}
    glue = {f"{_GLUE}/{path.name}": str(path) for path in sorted(runtime.GLUE.glob("*.py"))}
    contents = Contents(own | glue, {}, {}, {}, {})
    for module in project.modules:
        _add_module(contents, module, project.import_name, pin)
    clashes = list(_clashes(project, own, contents))
    if clashes:
        raise UserError(*clashes)
    starts = [f"{_path(subpackage)}/__init__.py" for module in project.modules for subpackage in module.subpackages]
    contents.generated.update({name: "" for name in ("__init__.py", *starts, "py.typed") if name not in own})
    return contents


def package_files(project: Project) -> list[Path]:
    """The files of the user's own Python packages and modules."""
    return list(named_package_files(project).values())


def named_package_files(project: Project) -> dict[str, Path]:
    """Those files, by their names in `Contents`."""
    files: dict[str, Path] = {}
    for name, place in project.python.places.items():
        start = "" if name == project.import_name else f"../{name}/"
        if place.is_dir():
            files |= {f"{start}{path.relative_to(place)}": path for path in _files(place, project.root)}
        else:
            files[f"../{name}.py"] = place
    return files


def _torch_needs(extension: Extension, pin: Pin | None) -> dict[str, object]:
    """What importing the module checks, as arguments of the glue's `require_torch`."""
    if extension.abi == "stable":
        return {"oldest": extension.oldest_torch} if extension.is_portable else {}
    if pin is None:
        return {}
    return {"exactly": pin.torch, "cuda": pin.cuda} if pin.cuda and extension.native.sources else {"exactly": pin.torch}


def _add_module(contents: Contents, module: Module, package: str, pin: Pin | None) -> None:
    default, path = module.default, _path(module.name.text)
    needs, is_abi3 = _torch_needs(default, pin), default.abi == "stable" and not FREE_THREADED
    suffix = ".abi3.so" if is_abi3 else ".so"
    libraries, operators = {}, {}
    for variant in module.variants:
        # The hyphen keeps `import` from taking a library for a module: the glue opens it by its path.
        library = f"lib-{_stem(module, variant)}{suffix}"
        libraries[library] = variant.values
        contents.libraries[library] = variant.extension.library
        if default.entry_points:
            operators[library] = f"{_GLUE}_{_stem(module, variant).replace('-', '_')}"
            contents.bound[f"{operators[library]}.py"] = variant.extension.operators
    first = next(iter(libraries))
    variants = [(values, library) for library, values in libraries.items() if values]
    if module.is_top_level:
        path = f"../{path}"
    if default.is_bound or (variants and not module.is_top_level):
        contents.generated[f"{path}.py"] = runtime.module_text(
            len(module.subpackages), first, variants, needs, operators
        )
    else:
        name = module.name.text if module.is_top_level else default.name
        contents.libraries[path + (suffix if is_abi3 else EXTENSION_SUFFIXES[0])] = default.loader
        contents.loaders[default.loader] = runtime.loader_script(name, package, first, needs)
    if module.is_top_level or f"{path}.pyi" in contents.copied:
        return
    if default.is_bound:
        contents.bound[f"{path}.pyi"] = default.stub
    else:
        contents.generated[f"{path}.pyi"] = _OPEN_STUB


def _path(dotted: str) -> str:
    return dotted.replace(".", "/")


def _stem(module: Module, variant: Variant) -> str:
    distinctions = [each for each in (module.subpackages, variant.values) if each]
    return module.name.text.rpartition(".")[2] + "".join(f"-{digest_of(each)[:8]}" for each in distinctions)


def _clashes(project: Project, own: dict[str, str], contents: Contents) -> Iterator[Diagnostic]:
    modules = {_path(module.name.text): module for module in project.modules if not module.is_top_level}
    holders = {_path(subpackage): module for module in project.modules for subpackage in module.subpackages}
    for name, path in own.items():
        imported, is_package = _imported_as(name), name.endswith("/__init__.py")
        module = modules.get(imported) or (None if is_package else holders.get(imported))
        if module:
            message = f"the module `{module.name.text}` clashes with {os.path.relpath(path, project.root)}"
            yield Diagnostic(message, module.name.span, "rename one of them")
        elif name in contents.bound or name in contents.libraries or name.startswith((f"{_GLUE}.", f"{_GLUE}/")):
            yield Diagnostic(f"{os.path.relpath(path, project.root)} has a name that kbuild needs")


def _imported_as(name: str) -> str:
    """The module that a file is imported as, as a path with no suffix; empty if it is no module."""
    folder, slash, file = name.rpartition("/")
    if file == "__init__.py":
        return folder
    return folder + slash + file.partition(".")[0] if file.endswith((".py", ".so")) else ""


def _files(folder: Path, root: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The files below a folder, without caches and hidden files.

    Links are followed, but not out of the project, where they could lead to a secret.
    """
    above = (*above, folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__pycache__" or path.suffix in (".pyc", ".pyo"):
            continue
        shown = os.path.relpath(path, root)
        if shown in _PROJECT_FILES or shown.endswith(".egg-info"):  # the package is the project's own folder
            continue
        if not path.name.isprintable():
            raise error(f"a wheel cannot hold a file named {shown!a}")
        if path.is_symlink():
            target = Path(os.path.realpath(path))
            if (
                not target.exists()
                or target in above
                or not (target.is_relative_to(root) or target.is_relative_to(above[0]))
            ):
                raise error(f"{shown} is a link that is broken, loops or leaves the project", help="copy the file in")
        if path.is_dir():
            yield from _files(path, root, above)
        elif path.is_file():
            yield path


def metadata_files(project: Project) -> tuple[str, ...]:
    """The paths of the readme, the licences and the file with the version."""
    table = project.package
    named = [table.child("readme"), table.child("readme").child("file"), table.child("license").child("file")]
    names = [node.value for node in named if isinstance(node.value, str)]
    names += [str(project.version_file)] if project.version_file else []
    patterns = table.child("license-files").value
    for pattern in patterns if isinstance(patterns, list) else ():
        found = glob.glob(str(pattern), root_dir=project.root, recursive=True)  # noqa: PTH207
        names += sorted(name for name in found if not is_output(name))
    return tuple(filter(os.path.isfile, (str(project.root / name) for name in names)))


def is_program(path: str | Path) -> bool:
    return bool(Path(path).stat().st_mode & stat.S_IXUSR)
