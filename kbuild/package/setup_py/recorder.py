"""Runs a setup.py, and writes as JSON what it passes to `setup()`. Nothing is built.

    python recorder.py OUTPUT with-gpu|without-gpu

A setup.py often asks whether there is a GPU, so this gives the answer that it is told to.
"""

from __future__ import annotations

import importlib
import json
import os
import runpy
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

_METADATA = ("name", "version", "description", "long_description", "url", "author", "author_email", "classifiers")
_OPTIONS = ("packages", "package_dir", "py_modules", "install_requires", "extras_require", "python_requires")


def main() -> None:
    output, has_gpu = Path(sys.argv[1]), sys.argv[2] == "with-gpu"
    setuptools: Any = importlib.import_module("setuptools")
    asked_for_gpu = _imitate_machine(has_gpu, setuptools.Extension)

    def setup(**arguments: Any) -> NoReturn:
        found = _configured(setuptools.Distribution) | {key: value for key, value in arguments.items() if value}
        found["ext_modules"] = [vars(each) for each in found.get("ext_modules", ())]
        commands = found.get("cmdclass", {}).items()
        found["cmdclass"] = [name for name, kind in commands if not kind.__module__.startswith("torch.")]
        output.write_text(json.dumps({"arguments": found, "asked_for_gpu": bool(asked_for_gpu)}, default=_plain))
        os._exit(0)

    setuptools.setup = setup
    vars(importlib.import_module("distutils.core"))["setup"] = setup
    sys.argv, sys.path[0] = ["setup.py", "bdist_wheel"], str(Path.cwd())
    runpy.run_path(str(Path("setup.py").absolute()), run_name="__main__")
    sys.exit("it never calls setup()")


def _plain(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)


def _configured(distribution_class: Any) -> dict[str, Any]:
    """What setup.cfg and pyproject.toml add to the arguments."""
    distribution = distribution_class()
    with suppress(Exception):  # the arguments alone may well do
        distribution.parse_config_files()
    values = {key: getattr(distribution.metadata, key, None) for key in _METADATA}
    values |= {key: getattr(distribution, key, None) for key in _OPTIONS}
    return {key: value for key, value in values.items() if value}


def _imitate_machine(has_gpu: bool, extension_class: Any) -> list[object]:
    """Returns a list that gains an item if setup.py asks which GPU this is."""
    torch: Any = importlib.import_module("torch")
    helpers: Any = importlib.import_module("torch.utils.cpp_extension")
    questions: list[object] = []

    def properties(device: object = None) -> SimpleNamespace:
        questions.append(device)
        return SimpleNamespace(major=8, minor=0, name="GPU")

    def extension(name: str, sources: list[str], *rest: Any, uses_cuda: bool = False, **options: Any) -> Any:
        """As torch's, but without the folders and libraries that kbuild adds by itself."""
        own = {key: options.pop(key) for key in ("dlink", "dlink_libraries") if key in options}
        made = extension_class(name, list(map(str, sources)), *rest, **options)
        vars(made).update(own, uses_cuda=uses_cuda)
        return made

    helpers.CppExtension = extension
    helpers.CUDAExtension = lambda *given, **options: extension(*given, uses_cuda=True, **options)
    torch.cuda.is_available = lambda: has_gpu
    torch.cuda.device_count = lambda: int(has_gpu)
    if has_gpu:
        helpers.CUDA_HOME = helpers.CUDA_HOME or "/usr/local/cuda"
        torch.cuda.current_device = lambda: 0
        torch.cuda.get_device_properties = properties
        torch.cuda.get_device_capability = lambda device=None: (properties(device).major, 0)
    else:
        helpers.CUDA_HOME = None
    return questions


if __name__ == "__main__":
    main()
