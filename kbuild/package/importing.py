"""`kbuild.load` of a project's folder: its wheel, unpacked in the cache and imported."""

from __future__ import annotations

import importlib
import sys
import tempfile
from pathlib import Path
from types import ModuleType

from kbuild.engine.cache import mark_used, note_growth, private_folder
from kbuild.engine.digests import digest_of
from kbuild.engine.steps import Observer
from kbuild.package.building import Overrides, built_project
from kbuild.package.wheel.archive import members_of, write_members
from kbuild.runtime.glue.modules import LOADED_MARK

_sites: dict[Path, str] = {}  # by project, the folder that it was last imported from


def import_project(root: Path, overrides: Overrides, observer: Observer) -> ModuleType:
    """The package, with its modules imported. It takes the place of any that has its name."""
    with built_project(root, overrides, observer, in_dist=False) as built:
        project, package = built.project, built.project.import_name
        # The dynamic linker knows a library by its path, so each build has a folder of its own.
        folder = private_folder("load") / digest_of(root, built.context.workspace.digests.file(str(built.wheel)))
        site = folder / "site"
        if not site.exists():
            folder.mkdir(exist_ok=True)
            partial = Path(tempfile.mkdtemp(dir=folder))
            write_members(partial, members_of(built.wheel))
            (partial / package / LOADED_MARK).touch()
            partial.rename(site)
            note_growth(folder)
        mark_used(folder)
    if _sites.get(root) != str(site) or package not in sys.modules:
        tops = {path.name.partition(".")[0] for path in site.iterdir()}
        for name in [name for name in sys.modules if name.partition(".")[0] in tops]:
            del sys.modules[name]
        sys.path[:] = [str(site), *(each for each in sys.path if each not in (_sites.get(root), str(site)))]
        _sites[root] = str(site)
        importlib.invalidate_caches()
    for module in project.modules:
        importlib.import_module(module.name.text if module.is_top_level else module.default.name)
    return importlib.import_module(package)
