"""`kbuild publish`: builds, and sends the result and nothing else."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from packaging.version import InvalidVersion, Version

from kbuild.diagnostics import Diagnostic, UserError, error
from kbuild.engine.steps import Observer
from kbuild.manifest.project import Project, read_project
from kbuild.package.building import Overrides, built_project
from kbuild.package.publish.index import UNLISTED_ADVICE, Index, Presence
from kbuild.package.sdist import write_sdist
from kbuild.package.wheel.metadata import read_metadata

_LISTING_PAUSES = (0.5, 1.5, 3.0)  # in seconds


def publish(
    root: Path, index: Index, overrides: Overrides, observer: Observer, *, tag: str | None, sdist: bool, dry_run: bool
) -> Iterator[str]:
    """Builds and uploads, and yields a line that says what became of each file."""
    project = read_project(root)
    _require_publishable(project, index, tag)
    with built_project(root, overrides, observer) as built, tempfile.TemporaryDirectory() as scratch:
        paths = [built.wheel, *([write_sdist(root, Path(scratch), observer)] if sdist else [])]
        yield from _send(paths, index, observer, dry_run)


def _require_publishable(project: Project, index: Index, tag: str | None) -> None:
    metadata = read_metadata(project)
    for classifier in project.package.child("classifiers").items():
        if index.is_public and classifier.value.startswith("Private ::"):
            advice = "to share it with everyone, remove this classifier"
            raise error(f"{metadata.name} is private, and {index.url} is public", classifier.span, advice)
    if project.config.line_info:
        raise error("a wheel with `line-info` holds this machine's paths", help="turn it off in [build] to publish")
    if tag is not None and _tagged_version(tag) != metadata.version:
        span = project.package.child("version").span
        raise error(f"the tag is {tag}, but the version is {metadata.version}", span, f"tag it v{metadata.version}")


def _tagged_version(tag: str) -> Version | None:
    with suppress(InvalidVersion):
        return Version(tag)  # it takes a leading `v`
    return None


def _send(paths: Sequence[Path], index: Index, observer: Observer, dry_run: bool) -> Iterator[str]:
    for path in paths:
        index.check(path)
    before = {path: _presence(index, path) for path in paths}  # a conflict stops all of them
    for path, presence in before.items():
        if presence is Presence.SAME:
            yield f"{index.url} already has {path.name}"
        elif dry_run:
            yield f"would publish {path.name} to {index.url}"
        else:
            if presence is Presence.TRUNCATED:
                if not index.remove_truncated(path):
                    raise error(f"{index.url} has only the start of {path.name}", help="delete that file there")
                _warn(observer, f"replacing the start of {path.name}, which an upload that was cut off left there")
            _upload(path, index, observer)
            yield f"published {path.name} to {index.url}"


def _upload(path: Path, index: Index, observer: Observer) -> None:
    try:
        index.upload(path)
    except UserError as problem:
        # Another publisher may have been quicker, or only the answer was lost.
        found = None
        with suppress(UserError):
            found = index.presence(path)
        if found is not Presence.SAME:
            raise _conflict(index, path) if found is Presence.DIFFERENT else problem from None
    else:
        _confirm(path, index, observer)


def _confirm(path: Path, index: Index, observer: Observer) -> None:
    """Looks for a file that the index took. With no root page, nothing else shows that its listing was found."""
    found = _presence(index, path)
    for pause in _LISTING_PAUSES:
        if found is Presence.NO_PAGE:
            time.sleep(pause)
            found = _presence(index, path)
    if found is Presence.NO_PAGE:
        message = f"{index.url} took {path.name}, but shows no page for it, so publishing again might overwrite it"
        raise error(message, help=UNLISTED_ADVICE)
    if found not in (Presence.SAME, Presence.UNKNOWN):
        _warn(observer, f"the index took {path.name}, but does not list it yet, so no bytes were compared")


def _presence(index: Index, path: Path) -> Presence:
    found = index.presence(path)
    if found is Presence.DIFFERENT:
        raise _conflict(index, path)
    return found


def _conflict(index: Index, path: Path) -> UserError:
    return error(f"{index.url} already has {path.name}, with other contents", help="give the package a new version")


def _warn(observer: Observer, message: str, help: str | None = None) -> None:
    observer.warning(Diagnostic(message, help=help, severity="warning"))
