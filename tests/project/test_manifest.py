import random

import pytest
import tomli
from project.scratch import OPS, PACKAGE

from kbuild.diagnostics import Source, UserError
from kbuild.manifest import paths
from kbuild.manifest.locator import Locator
from kbuild.manifest.project import read_project
from kbuild.package.wheel.metadata import read_metadata

ENTRY = PACKAGE + OPS + "[modules.ops.entry-points.f]\n"

# A manifest, the text that its one error points at, and words of the error.
FAULTS = [
    (PACKAGE + OPS + "[biuld]\n", "biuld", "did you mean `build`?"),
    (PACKAGE + OPS + "include_dirs = []\n", "include_dirs", "did you mean `include-dirs`?"),
    (PACKAGE + 'descripton = ""\n' + OPS, "descripton", "did you mean `description`?"),
    (PACKAGE + OPS + '[build]\nbackends = ["cpu",\n  "cudaa"]\n', "cudaa", "did you mean `cuda`?"),
    (PACKAGE + OPS + "[build]\nbackends = []\n", "[]", "at least one"),
    (PACKAGE + OPS + '[build]\nfast-math = "yes"\n', "yes", "must be a boolean, not a string"),
    (PACKAGE + OPS + '[build]\ncuda-archs = ["8.0", "sm_90"]\n', "sm_90", "did you mean `9.0`?"),
    (PACKAGE + OPS + "[build]\ncuda-archs = [8.5]\n", "8.5", "must be a string, not a float"),
    (PACKAGE + OPS + 'abi = "stabel"\n', "stabel", "did you mean `stable`?"),
    (PACKAGE + OPS + 'include-dirs = ["kernel"]\n', "kernel", "did you mean `kernels`?"),
    (PACKAGE + OPS + 'defines = { "A B" = 1 }\n', '"A B"', "name of a define"),
    (PACKAGE + OPS + "defines = { A = [1] }\n", "[1]", "not an array"),
    (PACKAGE + OPS + "defines = { A = nan }\n", "nan", "finite"),
    (PACKAGE + OPS + "defines = { A = 3 }\nvariants = { A = [1, 2] }\n", "3", "not among its variants"),
    (PACKAGE + OPS + 'variants = { A = [1, "1"] }\n', "1", "twice"),
    (PACKAGE + OPS + "variants = [{ A = 1 }, { B = 1 }]\n", "{ B = 1 }", "needs a value for A"),
    (PACKAGE + OPS + 'variants = [{ A = 1 }, { A = "1" }]\n', '{ A = "1" }', "twice"),
    (PACKAGE + OPS + "variants = []\n", "[]", "1 to 256"),
    (PACKAGE + OPS + "defines = { A = 3 }\nvariants = [{ A = 1 }]\n", "{ A = 3 }", "not among the variants"),
    (PACKAGE + OPS + OPS.replace("ops", '"ops.inner"'), "ops", "cannot hold another"),
    (PACKAGE + OPS + "variants = { A = [] }\n", "[]", "at least one value"),
    (PACKAGE + OPS + "[modules.ops.variants]\n" + "".join(f"D{i} = [0, 1]\n" for i in range(60)), "variants", "limit"),
    (PACKAGE + '[modules.ops]\nsources = ["kernels/fil.slang"]\n', "kernels/fil.slang", "did you mean `fill.slang`?"),
    (PACKAGE + '[modules.ops]\nsources = ["kernels/*"]\n', "kernels/*", "is a header"),
    (PACKAGE + '[modules.ops]\nsources = ["\\u0000"]\n', "\\u0000", "null"),
    (PACKAGE + "[modules.ops]\n", "ops", "needs `sources`"),
    (PACKAGE + OPS.replace("ops", '"../up"'), '"../up"', "name of a module"),
    (PACKAGE + OPS.replace("ops", "class"), "class", "name of a module"),
    (PACKAGE + OPS.replace("ops", "__init__"), "__init__", "name of a module"),
    (PACKAGE.replace("my-kernels", "../../up") + OPS, "../../up", "name of a package"),
    (PACKAGE.replace("1.0", "1/../2") + OPS, "1/../2", "version"),
    (PACKAGE + 'dependencies = ["numpy", "a b c"]\n' + OPS, "a b c", "dependencies"),
    (PACKAGE + 'readme = "absent.md"\n' + OPS, "absent.md", "not found"),
    (PACKAGE + 'dynamic = ["readme"]\n' + OPS, "readme", "dynamic"),
    (PACKAGE.replace("my-kernels", "torch") + OPS, "torch", "has a use for that name"),
    (PACKAGE.replace("1.0", "1" * 65) + OPS, "1" * 65, "up to 64 characters"),
    (PACKAGE + 'authors = [{ name = "a\\rRequires-Dist: b" }]\n' + OPS, "a\\rRequires-Dist: b", "one line"),
    (PACKAGE + 'urls = { "a\\nb" = "c" }\n' + OPS, '"a\\nb"', "a key must be one line"),
    (PACKAGE + 'scripts = { "../up" = "a:b" }\n' + OPS, '"../up"', "name of a script"),
    (PACKAGE + 'scripts = { run = "a b" }\n' + OPS, "a b", "does not name a Python object"),
    (PACKAGE + "optional-dependencies = { 'a\"' = [] }\n" + OPS, "'a\"'", "name of an extra"),
    (PACKAGE + OPS + '[build]\nlauncher = "a\\u0000"\n', "a\\u0000", "one line of text"),
    (PACKAGE + OPS + 'defines = { A = "\\u0000" }\n', "\\u0000", "cannot hold a null"),
    (PACKAGE + OPS + "[modules.ops.defines]\n" + "".join(f"D{i} = 1\n" for i in range(2001)), "defines", "2,000 keys"),
    (
        PACKAGE + "".join(OPS.replace("ops", name) + f"variants.A = {[*range(256)]}\n" for name in "abcdef"),
        "e",
        "1,024",
    ),
    ('[package]\nname = "a"\n' + OPS, "package", "needs `version`"),
    (OPS, "", "no name or version"),
    (PACKAGE, "", "no modules"),
    ("manifest-version = 2\nfuture = 1\n", "2", "newer kbuild"),
    (PACKAGE + "[modules.ops\n", "\n", "invalid TOML"),
    (PACKAGE + OPS + "abi\u00a0= 1\n", "\u00a0", "NO-BREAK SPACE"),
    ("a = " + "[" * 5000 + "]" * 5000, "", "nested"),
    (ENTRY + "threads = 1\ngrid = 1\n", "grid", "not both"),
    (ENTRY + "threads = [1, 2, 3, 4]\n", "[1, 2, 3, 4]", "one to three"),
    (ENTRY + "threads = 1\noutput = {}\n", "output", "did you mean `outputs`?"),
    (ENTRY + "threads = 1\noutputs = { y = [true] }\n", "true", "must be a string or an integer"),
]


def faults_of(project, manifest):
    project.write({"kbuild.toml": manifest})
    with pytest.raises(UserError) as caught:
        read_metadata(read_project(project.root))
    return caught.value.diagnostics


@pytest.mark.parametrize(("manifest", "pointed_at", "words"), FAULTS, ids=[fault[2] for fault in FAULTS])
def test_a_fault_is_located(project, manifest, pointed_at, words):
    (fault,) = faults_of(project.write({"kernels/scale.cuh": ""}), manifest)
    assert (fault.span.source.name, fault.span.text) == ("kbuild.toml", pointed_at)
    assert words in str(fault)


def test_several_faults_are_reported_in_order(project):
    faults = faults_of(project, PACKAGE + OPS + "abi = 1\n[build]\nfastmath = true\n[other]\n")
    assert [fault.span.line for fault in faults] == [6, 8, 9]


def test_a_bom_crlf_and_accents_are_read(project):
    manifest = "\ufeff# déjà\n" + PACKAGE + OPS + 'defines = { A = "é", B = true, C = 1.5 }'
    (project.root / "kbuild.toml").write_bytes(manifest.replace("\n", "\r\n").encode())
    (extension,) = read_project(project.root).extensions
    assert extension.defines == (("A", "é"), ("B", "1"), ("C", "1.5"))


@pytest.mark.parametrize(("encoding", "line"), [("utf-16", 1), ("utf-16-le", 1), ("latin-1", 4)])
def test_another_encoding_is_named(project, encoding, line):
    (project.root / "kbuild.toml").write_bytes((PACKAGE + 'description = "déjà"\n' + OPS).encode(encoding))
    with pytest.raises(UserError, match=rf"kbuild.toml:{line}:\d+: error: this file is not UTF-8"):
        read_project(project.root)


def test_a_readme_may_have_a_bom_but_no_other_encoding(project):
    manifest = PACKAGE + 'readme = "README.md"\n' + OPS
    project.write({"kbuild.toml": manifest, "README.md": "\ufeff# déjà"})
    assert read_metadata(read_project(project.root)).readme.text == "# déjà"
    (project.root / "README.md").write_bytes("déjà".encode("latin-1"))
    (fault,) = faults_of(project, manifest)
    assert fault.span.text == "README.md" and "not UTF-8" in fault.message


def test_faults_stop_at_a_hundred(project):
    *located, last = faults_of(project, PACKAGE + "".join(f"key{i} = 1\n" for i in range(300)) + OPS)
    assert len(located) == 100 and "stopping" in last.message


def test_a_glob_through_links_that_loop_ends(project, monkeypatch):
    monkeypatch.setattr(paths, "MAX_MATCHES", 100)
    for name in ("a", "b"):
        (project.root / name).symlink_to(".")
    (fault,) = faults_of(project, PACKAGE + '[modules.ops]\nsources = ["**/**/*.slang"]')
    assert "may loop" in fault.help


def test_pyproject_stands_in_for_the_package(project):
    project.write({"pyproject.toml": '[project]\nname = "Other.Name"\nversion = "x"\n'})
    (fault,) = faults_of(project, OPS)
    assert str(fault.span) == "pyproject.toml:3:12"
    assert read_project(project.root).import_name == "Other_Name"


def test_globs_skip_outputs_and_name_each_file_once(project):
    project.write(dict.fromkeys(("dist/a.slang", ".hidden/b.slang", "kernels/deep/c.slang", "odd[1].slang"), ""))
    project.write({"kbuild.toml": PACKAGE + '[modules.ops]\nsources = ["odd[1].slang", "./**/*.slang", "kernels/f*"]'})
    (extension,) = read_project(project.root).extensions
    assert [path.name for path in extension.sources] == ["odd[1].slang", "c.slang", "fill.slang"]


def test_the_locator_finds_every_value():
    text = """
a = "x # y" # [comment]
b.'c.d' = [1.5e3, [true, "]"], # one
  { e = -2, "f\\u0067" = 1979-05-27 07:32:00.5 },
]
[[t]]
s = '''it's
''here'''
[[t]]
[ u . v ]
w = \"\"\"a\\\"\"\"b\"\"\"
"""
    tomli.loads(text)
    found = {path: span.text for path, span in Locator(Source("", text)).values.items() if span.text[0] not in "[{"}
    assert found == {
        ("a",): "x # y",
        ("b", "c.d", 0): "1.5e3",
        ("b", "c.d", 1, 0): "true",
        ("b", "c.d", 1, 1): "]",
        ("b", "c.d", 2, "e"): "-2",
        ("b", "c.d", 2, "fg"): "1979-05-27 07:32:00.5",
        ("t", 0, "s"): "it's\n''here",
        ("u", "v", "w"): 'a\\"""b',
    }


def test_any_value_under_any_key_gives_a_project_or_located_errors(project):
    tables = {
        "package": "name version readme license license-files authors urls scripts dependencies requires-python",
        "build": "backends cuda-archs fast-math launcher",
        "modules.ops": "sources include-dirs defines abi variants",
        "modules.ops.entry-points.f": "kernel outputs threads grid block bind require",
    }
    sound = {"name": '"a"', "version": '"1"', "sources": '["kernels/*.slang"]', "threads": "1"}
    values = ['""', '"x"', '"/"', "1", "-1.5", "true", "2020-01-01", "[]", '[""]', "[[1]]", "[{}]", "{}", "{ a = [] }"]
    values += ['{ a = "b" }', "{ a = {} }", '{ file = "." }', '["../*"]', f'"{"x" * 5000}"']
    generator = random.Random(0)
    for _ in range(400):
        lines = []
        for table, keys in tables.items():
            chosen = {key: sound[key] for key in keys.split() if key in sound}
            if generator.random() < 0.4:
                chosen[generator.choice(keys.split())] = generator.choice(values)
            lines += [f"[{table}]", *(f"{key} = {value}" for key, value in chosen.items())]
        project.write({"kbuild.toml": "\n".join(lines)})
        try:
            read_metadata(read_project(project.root))
        except UserError as problem:
            assert all(fault.span for fault in problem.diagnostics), problem
