"""What is fuzzed. Each target takes text and a scratch folder, and gives the code that it became, by file suffix.

A target may raise UserError, which `check_error` judges. Anything else that it raises is a fault of kbuild's.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from fuzz import mutations, seeds

from kbuild.compiler.binding.module import bind_module
from kbuild.compiler.files import Files
from kbuild.compiler.options import Options
from kbuild.compiler.pipeline import check_source, compile_source, emit_stage
from kbuild.diagnostics import UserError
from kbuild.manifest.entry_points import from_tables
from kbuild.manifest.project import read_project
from kbuild.package.wheel.contents import wheel_contents
from kbuild.package.wheel.metadata import wheel_metadata
from kbuild.plan.extension import Config, Extension
from kbuild.report import render

KERNEL = """
enum Mode { a, b }
struct Settings { TensorView<float> t; int2 v; int list[3]; }
[CUDAKernel] void run(
    TensorView<float> x, TensorView<float> y, TensorView<float2> z, int n, float by, bool flag, uint64_t big, Mode mode,
    Settings s)
{
    y[cudaThreadIdx().x] = x[n] * by;
}
"""
MANIFEST = """\
[package]
name = "fuzzed"
version = "1.0"
description = "d"
readme = { text = "t", content-type = "text/plain" }
requires-python = ">=3.10"
license = "MIT"
license-files = ["k.slang"]
authors = [{ name = "a", email = "a@example.com" }]
keywords = ["k"]
classifiers = ["Private :: Do Not Upload"]
urls = { home = "https://example.com" }
scripts = { run = "fuzzed:main" }
entry-points = { group = { name = "fuzzed:main" } }
dependencies = ["numpy>=1"]
optional-dependencies = { extra = ["pillow"] }
import-names = ["fuzzed"]
[build]
backends = ["cuda", "cpu"]
cuda-archs = ["8.0"]
launcher = "sccache"
[modules.ops]
sources = ["*.slang"]
include-dirs = ["."]
defines = { TILE = 16, NAME = "float" }
variants = { TILE = [8, 16] }
[modules.ops.entry-points.run]
kernel = "run"
outputs = { y = "x.shape", z = ["n", 2] }
threads = "n"
block = 256
bind = { n = "x.numel()" }
require = ["x.ndim == 1"]
fully-written = ["y"]
"""
# What each line of the expression target takes the place of.
_EXPRESSIONS = ('"x.shape"', '"n"', "256", '"x.numel()"', '"x.ndim == 1"')


def _written(path, text):
    path.write_bytes(text.encode(errors="surrogateescape"))
    return path


def _bound(name, interface, entry_points=(), defines=(), varied=()):
    binding = bind_module(name, [interface], entry_points, defines, varied)
    for python in (binding.operators, binding.stub):
        compile(python, "generated", "exec")
    return {"binding.cpp": binding.cpp}


def front_end(text, folder):
    check_source(_written(folder / "k.slang", text), Options(), Files(folder))
    return {}


def _code(path, options, entry_points=()):
    unit = compile_source(path, options, Files(path.parent), "kb")
    code = {"cu": unit.cuda, "cpu.cpp": unit.cpu, "host.cpp": unit.host}
    return {suffix: text for suffix, text in code.items() if text} | _bound("fuzzed.ops", unit.interface, entry_points)


def function(text, folder):
    """Its last function is an operator, whose outputs are the views that it assigns to."""
    name, declaration = seeds.last_function(text)
    views = re.findall(r"TensorView(?:<\w+>)? +(\w+)", declaration)
    table = {"outputs": {view: [4] for view in views if re.search(rf"\b{view}\[[^]]*] *[-+]?= ", declaration)}}
    if re.search(rf"\b{name}<", declaration):
        table["dtypes"] = [("float32", "float16", "bfloat16", "float64")[len(text) % 4]]
    table["second-derivative"] = "[Differentiable]" in declaration and len(text) % 3 == 0
    path = _written(folder / "k.slang", text)
    extension = Extension("fuzzed.ops", "ops", (path,), entry_points=from_tables({name or "f": table}))
    return _code(path, extension.options(Config()), extension.entry_points)


def compiler(text, folder):
    """Its length chooses among the stages that a plain build does not run, so that an input always does the same."""
    path, choice = _written(folder / "k.slang", text), len(text) % 8
    code = _code(path, Options(checked=choice == 0, line_info=choice < 2))
    stage = "header" if "DeviceExport" in text else {2: "ast", 3: "ir", 4: "header", 5: "block", 6: "block"}.get(choice)
    if stage:
        with suppress(UserError):
            code[f"{stage}.cu"[: 9 * (stage == "header")]] = emit_stage(path, stage, Options(), Files(folder))
    return {suffix: text for suffix, text in code.items() if suffix and text}


@cache
def _kernel_interface(folder):
    return check_source(_written(folder / "k.slang", KERNEL), Options(), Files(folder)).interface


def manifest(text, folder):
    interface = _kernel_interface(folder)
    _written(folder / "kbuild.toml", text)
    project = read_project(folder)
    wheel_metadata(project, None, checked=False)
    for name, python in wheel_contents(project, "2.10").generated.items():
        compile(python, name, "exec")
    each = project.extensions[0]
    return _bound(each.name, interface, each.entry_points, each.defines, each.varied)


def expression(text, folder):
    head, entry_point = MANIFEST.split("kernel =")
    for old, line in zip(_EXPRESSIONS, text.split("\n"), strict=False):
        entry_point = entry_point.replace(old, json.dumps(line, ensure_ascii=False), 1)
    return manifest(f"{head[: head.index('description')]}{head[head.index('[modules') :]}kernel ={entry_point}", folder)


def check_error(problem: UserError):
    """It must have a place in the user's own text, and be fit to show."""
    errors = [each for each in problem.diagnostics if each.severity == "error"]
    assert errors, "rejected without an error"
    for each in errors:
        render(each)
        assert each.span or "stopping" in each.message, f"no place: {each.message}"
        assert (
            not each.span or not each.span.source.name.startswith("<") or each.span.source.name == "<entry_points>"
        ), f"in the library: {each.message}"


class Target(NamedTuple):
    run: Callable
    seeds: Callable
    mutate: Callable


TARGETS = {
    "front-end": Target(front_end, lambda: seeds.sources() + seeds.faulty_sources(), mutations.source),
    "compiler": Target(compiler, seeds.sources, mutations.source),
    "function": Target(function, seeds.functions, mutations.source),
    "manifest": Target(manifest, lambda: [MANIFEST], mutations.manifest),
    "expression": Target(
        expression, lambda: ["\n".join(each.strip('"') for each in _EXPRESSIONS)], mutations.expression
    ),
}
