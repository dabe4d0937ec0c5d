"""The settings that an installer gives the build back end, as in `pip install -C backend=cpu .`."""

from __future__ import annotations

from collections.abc import Mapping

from kbuild.compiler.options import BACKENDS
from kbuild.diagnostics import error, suggest
from kbuild.package.building import Overrides
from kbuild.toolchain.archs import parse_archs
from kbuild.toolchain.cuda_versions import parse_cuda_version

Settings = Mapping[str, str | list[str]] | None

_CHOICES = {"backend": BACKENDS, "checked": ("false", "true")}
_SETTINGS = ("arch", "cuda-version", "feature", "no-feature", "jobs", *_CHOICES)


def read_settings(settings: Settings) -> Overrides:
    values = {key: [value] if isinstance(value, str) else value for key, value in (settings or {}).items()}
    for key, given in values.items():
        if key not in _SETTINGS:
            raise error(f"unknown setting `{key}`", help=suggest(key, _SETTINGS) or f"there are {', '.join(_SETTINGS)}")
        for value in given:
            if key in _CHOICES and value not in _CHOICES[key]:
                raise error(f"the setting `{key}` takes {' or '.join(_CHOICES[key])}, not `{value}`")
            if key == "jobs" and not (value.isdecimal() and int(value)):
                raise error(f"the setting `jobs` takes a positive integer, not `{value}`")
    return Overrides(
        backends=values.get("backend", ()),
        cuda_archs=parse_archs(" ".join(values.get("arch", ()))),
        checked=values.get("checked", [])[-1:] == ["true"],
        jobs=int(values["jobs"][-1]) if values.get("jobs") else None,
        cuda_version=parse_cuda_version(values["cuda-version"][-1]) if values.get("cuda-version") else None,
        features=[*values.get("feature", ()), *(f"!{name}" for name in values.get("no-feature", ()))],
    )


def setting_flags(overrides: Overrides) -> list[str]:
    """The installer's arguments that ask for the same build."""
    settings = [f"backend={backend}" for backend in overrides.backends]
    settings += [f"arch={arch}" for arch in overrides.cuda_archs]
    settings += [f"cuda-version={overrides.cuda_version}"] if overrides.cuda_version else []
    settings += ["checked=true"] if overrides.checked else []
    settings += [f"no-feature={each[1:]}" if each[:1] == "!" else f"feature={each}" for each in overrides.features]
    return [f"-C{setting}" for setting in settings]
