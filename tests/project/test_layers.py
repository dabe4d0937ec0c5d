"""Imports point one way."""

import ast
import subprocess
import sys
from collections import defaultdict
from functools import cache
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name

import pytest
from project.scratch import CHECKOUT, environment

# Each may import only those before it.
LAYERS = [
    "version",
    "diagnostics",
    "runtime",
    "testing",
    "compiler",
    "engine",
    "toolchain",
    "plan",
    "manifest",
    "package",
    "loading",
    "build",
    "bench",
    "slangtorch",
    "report",
    "backend",
    "commands",
    "cli",
]


COMPILER_LAYERS = [
    *("budget", "deep_stack", "files", "options", "ir", "analysis", "indices", "syntax", "stdlib", "check", "passes"),
    *(
        "autodiff",
        "optimise",
        "bounds",
        "lowering",
        "interface",
        "parameters",
        "targets",
        "native",
        "binding",
        "pipeline",
    ),
]


RECURSIVE = "kbuild.compiler.check."  # the language is recursive, so the checker's files import each other

MODULES = {
    ".".join(path.relative_to(CHECKOUT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (CHECKOUT / "kbuild").rglob("*.py")
}


@cache
def imports_in(path):
    """Every dotted name that a file imports, also inside a function or under TYPE_CHECKING."""
    names = []
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            # The glue is copied into wheels, so only it imports its own files relatively.
            assert node.level == 0 or path.parent.name == "glue", f"{path} has a relative import"
            module = resolve_name("." * node.level + (node.module or ""), "kbuild.runtime.glue")
            names += [f"{module}.{alias.name}" for alias in node.names]
    return names


def imports_of(layer):
    root = CHECKOUT / "kbuild" / layer
    for path in root.rglob("*.py") if root.is_dir() else [root.with_suffix(".py")]:
        yield from imports_in(path)


def find_cycle(modules):
    """The modules of one cycle among these, or None. All of check/ counts as one module."""
    graph = defaultdict(set)
    for module, path in modules.items():
        for name in imports_in(path):
            imported = name if name in modules else name.rpartition(".")[0]
            importer, imported = (RECURSIVE if each.startswith(RECURSIVE) else each for each in (module, imported))
            if imported != importer:
                graph[importer].add(imported)
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as problem:
        return set(problem.args[1])
    return None


def test_no_files_outside_the_checker_import_each_other():
    assert find_cycle(MODULES) is None


@pytest.mark.parametrize("hidden", ["def f():\n    from p import a", "if TYPE_CHECKING:\n    from p.a import A"])
def test_a_hidden_cycle_is_found(tmp_path, hidden):
    texts = {"p.a": "import p.b", "p.b": "from p.c import C", "p.c": hidden, "p.d": "import p.a"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    assert find_cycle({name: tmp_path / name for name in texts}) == {"p.a", "p.b", "p.c"}


def test_the_engine_knows_nothing_of_kernels():
    used = {name.split(".")[1] for name in imports_of("engine") if name.startswith("kbuild.")}
    assert used == {"version", "diagnostics", "engine"}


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
    assert said.split() == ["kbuild", "kbuild.diagnostics", "kbuild.version"]
