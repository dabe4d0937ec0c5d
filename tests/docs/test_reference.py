"""The manual agrees with the product: its examples are valid, and it names every option and key."""

import ast
import re
import runpy
import shlex
from functools import partial

import pytest
import tomli
import torch
from docs.pages import MANUAL, PAGES, README, anchors, examples, links
from project.scratch import CHECKOUT, Scratch

import kbuild
from kbuild.cli import main
from kbuild.compiler.check.built_ins import built_in_types, intrinsics
from kbuild.compiler.check.built_ins.library import Library
from kbuild.manifest import entry_points, modules, native, project
from kbuild.package.checking import Additions, check_paths

DOCS = CHECKOUT / "docs"
COMMANDS = {name: main.get_command(None, name) for name in main.list_commands(None)}


def text_of(*pages):
    return "\n".join(page.read_text(encoding="utf-8") for page in pages)


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for link in (link for link in links(page) if "://" not in link):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in MANUAL} <= set(re.findall(r"^\| \[.*?]\((.*?)\)", text_of(README), re.M))


@pytest.mark.parametrize("example", examples(*PAGES, language="slang"), ids=str)
def test_slang_compiles_without_a_warning(example, tmp_path):
    (tmp_path / "example.slang").write_text(example.text, encoding="utf-8")
    assert list(map(str, check_paths([tmp_path / "example.slang"], Additions()))) == []


def as_manifest(fragment):
    """Adds what an excerpt leaves to be understood."""
    if not re.search(r"^\[", fragment, re.M):
        fragment = f"[modules.ops.entry-points.f]\n{fragment}"
    fragment = re.sub(r"^(?=\[(modules\.\w+\.entry-points\.\w+)\.backward])", r"[\1]\n", fragment, flags=re.M)
    tables = tomli.loads(fragment)
    for name, module in tables.get("modules", {"ops": {}}).items():
        if "sources" not in module:
            fragment = f'[modules.{name}]\nsources = ["any.slang", "any.cu", "any.cpp"]\n{fragment}'
    return fragment + '\n[package]\nname = "a"\nversion = "1"\n' * ("package" not in tables)


@pytest.mark.parametrize("example", examples(*PAGES, language="toml"), ids=str)
def test_toml_is_valid(example, tmp_path):
    tables = tomli.loads(example.text)
    if tables.keys() & {"build-system", "dist", "public_addr"}:
        return  # pip's and sccache's
    manifest = as_manifest(example.text)
    listed = tomli.loads(manifest)["modules"].values()
    parts = [part for module in listed for part in (module, *module.get("groups", ()))]
    paths = [path.replace("*", "any") for part in parts for path in part.get("sources", ())]
    paths += [f"{folder}/any.h" for module in listed for folder in module.get("include-dirs", ())]
    Scratch(tmp_path).write({"kbuild.toml": manifest, **dict.fromkeys(paths, "")})
    assert project.read_project(tmp_path).modules


def test_python_parses():
    for example in examples(*PAGES, language="python"):
        ast.parse(example.text, str(example))


def test_commands_have_the_options_that_examples_give_them():
    shell = "".join(example.text for example in examples(*PAGES, language="sh"))
    lines = re.findall(r"(?:^|&& |`)kbuild ([a-z][^`#&>\n]*)", shell + text_of(*PAGES).replace("\n", " "), re.M)
    assert len(lines) > 40
    for line in lines:
        name, *words = shlex.split(line.partition(" -- ")[0])
        known = [spelling for parameter in COMMANDS[name].params for spelling in parameter.opts]
        assert {word for word in words if word.startswith("--")} <= set(known), line


def test_every_option_and_key_is_documented():
    said = set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`\n]+)`", text_of(*MANUAL)))))
    options = [each.opts for command in COMMANDS.values() for each in command.params if each.opts[0][0] == "-"]
    assert [spellings for spellings in options if said.isdisjoint(spellings)] == []
    rows = " ".join(re.findall(r"^\|([^|]*)\|", text_of(DOCS / "manifest.md"), re.M))
    keys = [*project._BUILD_KEYS, *modules._KEYS, *native.NATIVE_KEYS, *entry_points._KEYS]
    assert [key for key in keys if f"`{key}`" not in rows] == []


def test_the_standard_library_has_the_listed_functions():
    table = text_of(DOCS / "language.md").partition("| Group | Functions |")[2].partition("\n\n")[0]
    library = Library(built_in_types.NAMES | intrinsics.names(), {})
    names = re.findall(r"`(\w+)`", table)
    assert len(names) > 100
    assert [name for name in names if not library.find(name)] == ["groupshared"]


@pytest.mark.parametrize("page", ["derivatives.md", "slangtorch.md"])
def test_the_opening_example_runs(page, tmp_path, monkeypatch):
    source, script, *_ = examples(DOCS / page)
    source.save(tmp_path)
    (tmp_path / "script.py").write_text(script.text, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    assert runpy.run_path("script.py")["y"].any()


RECIPES = examples(DOCS / "recipes.md", DOCS / "gradient-recipes.md")


@pytest.mark.parametrize(("source", "script"), list(zip(RECIPES[::2], RECIPES[1::2], strict=True)), ids=str)
def test_a_recipe_runs(source, script, tmp_path, monkeypatch):
    source.save(tmp_path)
    (tmp_path / "script.py").write_text(script.text, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(kbuild, "load", partial(kbuild.load, optimise=False))  # it builds sooner
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))  # it traces alike, with no C++
    assert "ops" in runpy.run_path("script.py")
