import json
import os
import pty
import resource
import subprocess
from contextlib import suppress

import pytest
from project.scratch import CPU_ONLY, KBUILD, OPS, environment, kernel

from kbuild.compiler.options import BlockOptions
from kbuild.diagnostics import Diagnostic, Note, Source, Span
from kbuild.package.checking import Additions, emit_file
from kbuild.report import render


def span_of(text, word, name="a.slang"):
    return Span(Source(name, text), text.index(word), text.index(word) + len(word))


def test_a_diagnostic_shows_its_lines():
    text = "int width;\n" + "\n" * 8 + "\ty[漢] = [bold]widht; // \x1b[2J"
    notes = Note("declared here", span_of(text, "width")), Note("no place")
    assert render(Diagnostic("no [red]name[/red]", span_of(text, "widht"), "try", notes)).plain.splitlines() == [
        "error: no [red]name[/red]",
        "  --> a.slang:10:15",
        "   |",
        "10 |     y[漢] = [bold]widht; // \ufffd[2J",
        "   |                   ^^^^^",
        "note: declared here",
        "  --> a.slang:1:5",
        "   |",
        " 1 | int width;",
        "   |     ^^^^^",
        "   = note: no place",
        "   = help: try",
    ]


def test_a_very_long_line_is_clipped_around_the_fault():
    *_, line, carets = render(Diagnostic("", span_of("a" * 9000 + "HERE" + "b" * 9000, "HERE"))).plain.splitlines()
    assert len(line) < 200
    assert line.index("HERE") == carets.index("^^^^")


def test_wrong_usage_and_a_missing_manifest(empty):
    for arguments in (["biuld"], ["build", "--backend", "tpu"], ["build", "absent"], ["build", "-j0"], ["emit", "."]):
        empty.run(*arguments, status=2)
    assert "kbuild init" in empty.fail("build")


def test_the_manifest_is_found_from_below_or_by_an_argument(project):
    assert "link" in project.run("build", cwd="kernels").stderr
    assert "up to date: project/dist/my_kernels-1.0-" in project.run("build", "project", cwd="..").stdout
    project.write({"kernels/fill.slang": kernel(value="2.0")})
    assert "fill.slang, because kernels/fill.slang changed" in project.run("build", "--explain", "-j1").stderr


def test_json_tells_of_a_failure(project):
    project.write({"kernels/fill.slang": kernel(value="nope"), "kernels/other.slang": kernel("other", "nor")})
    result = json.loads(project.run("build", "--json", status=1).stdout)
    assert result["wheel"] is None
    assert [said.partition(": ")[0] for said in result["errors"]] == [
        "kernels/fill.slang:5:12",
        "kernels/other.slang:5:12",
    ]


def test_a_terminal_gets_a_progress_bar(project):
    ours, theirs = pty.openpty()
    variables = environment(TERM="xterm", NO_COLOR=None)
    with subprocess.Popen([*KBUILD, "build"], cwd=project.root, env=variables, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        seen = b""
        with suppress(OSError):  # how a terminal says that the program has ended
            while more := os.read(ours, 4096):
                seen += more
    os.close(ours)
    assert process.returncode == 0
    assert "━".encode() in seen
    assert b"built dist/" in seen


def test_a_folder_that_cannot_be_written_gives_no_traceback(project):
    assert "dist" in project.write({"dist": "a file"}).fail("build")
    (project.root / "dist").unlink()

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    done = subprocess.run(
        [*KBUILD, "build"],
        cwd=project.root,
        env=environment(),
        preexec_fn=fill_the_disk,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "Traceback" in done.stderr, "File too large" in done.stderr) == (1, False, True)
    assert project.wheels == []
    project.build()


def test_check_covers_variants_and_entry_points_without_a_toolchain(project):
    manifest = CPU_ONLY + OPS + "variants = { V = ['1.0', 'nope'] }\n[modules.ops.entry-points.fil]\nthreads = 1\n"
    project.write({"kbuild.toml": manifest, "kernels/fill.slang": kernel(value="V")})
    said = project.fail("check", PATH="")
    assert "`nope`" in said
    assert "kbuild.toml:9:27" in said
    assert not (project.root / ".kbuild").exists()


def test_emit_follows_the_manifests_settings(project):
    def emitted(settings):
        project.write({"kbuild.toml": f"{CPU_ONLY}{settings}\n{OPS}"})
        return emit_file(project.root / "kernels/fill.slang", "cuda", Additions(), False, BlockOptions(), None)

    project.write({"kernels/fill.slang": kernel(value="y[uint(y[1])]")})
    assert emitted("bounds-checks = false") != emitted("")


def test_check_and_emit_take_a_files_defines_from_its_module(project, tools):
    project.write({"kbuild.toml": CPU_ONLY + OPS + "defines = { V = 1234 }", "kernels/fill.slang": kernel(value="V")})
    project.run("check", "kernels/fill.slang", PATH="")
    for target in ("ast", "ir", "cuda", "cpu"):
        assert "1234" in project.run("emit", "kernels/fill.slang", "--target", target, PATH="").stdout
    assert "fill" in project.run("emit", "kernels/fill.slang", "--target", "torch").stdout
    assert "5678" in project.run("emit", "kernels/fill.slang", "--target", "ir", "-DV=5678").stdout

    tools.write(
        {"alone.slang": kernel(value="V + f()", before="import lib;"), "in/lib.slang": "float f() { return 1; }"}
    )
    assert "alone.slang:1:" in tools.fail("check", "alone.slang")
    tools.run("check", "alone.slang", "-D", "V", "-I", "in")


def test_a_stray_argument_of_pytest_is_shown_its_place(project):
    for stray in ("-x", "tests/test_it.py"):
        assert "go after --" in project.run("test", stray, status=2).stderr


def test_tests_see_the_wheel_and_not_the_source_package(project):
    test = """
        import my_kernels
        def test_built():
            assert "lib-ops.abi3.so" in __import__("os").listdir(my_kernels.__path__[0])
        def test_failing():
            assert False
    """
    project.write({"my_kernels/__init__.py": "", "my_kernels/test_inside.py": test, "tests/test_it.py": test})
    assert "2 passed" in project.run("test", "--", "-k", "built").stdout
    assert "2 failed" in project.run("test", project.root, "--checked", status=1, cwd="..").stdout


def test_init_never_overwrites(empty):
    assert "Makefile" in empty.write({"Makefile": "mine"}).fail("init", ".")
    assert [(path.name, path.read_text()) for path in empty.root.iterdir()] == [("Makefile", "mine")]


@pytest.mark.parametrize(("folder", "name"), [("My Ops!", "my-ops"), ("3d", "my-3d"), ("torch", "my-torch")])
def test_init_makes_a_usable_name(empty, folder, name):
    assert f"created {name} " in empty.run("init", folder).stdout


def test_clean_removes_only_what_kbuild_made(project):
    before = set(project.write({"dist/notes.txt": "", "dist/my_kernels-0.9-py3-none-any.whl": ""}).root.rglob("*"))
    project.run("build")
    project.write({"kbuild.toml": CPU_ONLY.replace("1.0", "2.0") + OPS}).run("build")
    assert len(project.wheels) == 3
    project.run("clean")
    assert set(project.root.rglob("*")) == before
    assert "nothing to remove" in project.run("clean").stdout


def test_doctor_gives_its_reasons(empty, nvcc):
    said = empty.run("doctor").stdout
    assert f"{nvcc.version} at {nvcc.program}, because {nvcc.reason}" in said
    assert "+PTX, from the default" in said
