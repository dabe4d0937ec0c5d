"""Imports point one way."""

import ast
import subprocess
import sys

import pytest
from project.scratch import CHECKOUT, environment

# Each may import only those before it.
LAYERS = [
    "diagnostics",
    "runtime",
    "testing",
    "compiler",
    "engine",
    "toolchain",
    "plan",
    "loading",
    "build",
    "manifest",
    "package",
    "bench",
    "slangtorch",
    "report",
    "backend",
    "commands",
    "cli",
]


COMPILER_LAYERS = [
    *("budget", "deep_stack", "files", "options", "ir", "analysis", "indices", "syntax", "stdlib", "check", "passes"),
    *("autodiff", "optimise", "lowering", "interface", "targets", "native", "binding", "pipeline"),
]


def imports_of(layer):
    root = CHECKOUT / "kbuild" / layer
    for path in root.rglob("*.py") if root.is_dir() else [root.with_suffix(".py")]:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not (node.level == 1 and path.parent.name == "glue"):
                # The glue is copied into wheels, so only it imports its own files relatively.
                assert node.level == 0, f"{path} has a relative import"
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def parts_of(folder):
    sources = [*folder.rglob("*.py"), *folder.rglob("*.slang")]
    return {path.relative_to(folder).with_suffix("").parts[0] for path in sources} - {"__init__", "__main__"}


def test_every_part_has_a_layer():
    assert parts_of(CHECKOUT / "kbuild") == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_none_above_it(layer):
    used = {name.split(".")[1] for name in imports_of(layer) if name.startswith("kbuild.")}
    assert used <= set(LAYERS[: LAYERS.index(layer) + 1])


def test_a_part_of_the_compiler_imports_none_above_it():
    assert parts_of(CHECKOUT / "kbuild/compiler") == set(COMPILER_LAYERS)
    for index, layer in enumerate(COMPILER_LAYERS):
        used = {name.split(".")[2] for name in imports_of(f"compiler/{layer}") if name.startswith("kbuild.compiler.")}
        assert used <= set(COMPILER_LAYERS[: index + 1]), layer


def test_the_compiler_needs_only_the_standard_library_and_runs_nothing():
    used = {name.partition(".")[0] for name in imports_of("compiler")}
    assert used <= {"kbuild", "typing_extensions", *sys.stdlib_module_names} - {"subprocess"}  # the second, for mypy


def test_importing_kbuild_loads_none_of_its_work():
    script = "import sys, kbuild; print(*sorted(name for name in sys.modules if name.startswith(('kbuild', 'torch'))))"
    said = subprocess.check_output([sys.executable, "-c", script], env=environment(), text=True)
    assert said.split() == ["kbuild", "kbuild.diagnostics"]
