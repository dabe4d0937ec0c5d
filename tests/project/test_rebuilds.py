"""Which steps run, and that the wheel always reflects today's files."""

import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile

import pytest
from project.scratch import CPU_ONLY, OPS, PACKAGE, Scratch, environment, kernel, value_of

from kbuild.engine.steps import Step
from kbuild.engine.update import update
from kbuild.engine.workspace import open_workspace
from kbuild.report import BuildReport
from kbuild.toolchain.processors import portable_instruction_sets

FILL = "kernels/fill.slang"
TRANSLATE, FOR_CPU = f"ops: translate {FILL}", f"ops: compile {FILL} for the CPU"
VECTORISED = [f"{FOR_CPU} with {name}" for name in portable_instruction_sets()]
AFTER_AN_EDIT = {TRANSLATE, FOR_CPU, *VECTORISED, "ops: bind", "ops: link", "package the wheel"}


def translated(ran):
    return sorted(name.rpartition("/")[2] for name in ran if "translate" in name)


def built_value(project):
    return value_of(project.import_wheel().fill)


def wait_for(path):
    deadline = time.monotonic() + 120
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def gated_compiler(tools):
    """Stops before it links, for as long as the file `gate` exists."""
    gate = tools.write({"gate": ""}).root / "gate"
    body = f"""
        case "$*" in *-shared*) : >'{gate}.reached'; while [ -e '{gate}' ]; do sleep 0.02; done;; esac
        exec g++ "$@"
    """
    return tools.script("c++", body), gate


def test_only_contents_count(project):
    source = project.root / FILL
    project.build()
    older = source.stat()
    for path in project.root.rglob("*"):
        os.utime(path, follow_symlinks=False)
    assert project.build() == {}

    project.write({FILL: kernel() + "// A comment\n", "kbuild.toml": "# Another\n" + CPU_ONLY + OPS})
    assert project.build() == {TRANSLATE: f"{FILL} changed"}

    for moved in (kernel(before="// A comment\n\n"), kernel()):
        project.write({FILL: moved})
        assert set(project.build()) == {
            TRANSLATE,
            f"ops: compile the line numbers of {FILL}",
            "ops: link",
            "package the wheel",
        }

    project.write({FILL: kernel(value="2.0")})
    assert set(project.build()) == AFTER_AN_EDIT
    assert built_value(project) == 2

    os.utime(source, ns=(older.st_atime_ns, older.st_mtime_ns))
    assert project.build() == {}
    project.write({FILL: kernel(value="1.0")})
    os.utime(source, ns=(older.st_atime_ns, older.st_mtime_ns))
    assert set(project.build()) == AFTER_AN_EDIT
    assert built_value(project) == 1


def test_a_no_op_runs_no_program_and_imports_nothing_heavy(project):
    project.build()
    script = """if True:
        import sys
        from kbuild.cli import main
        sys.addaudithook(lambda event, _: event in ("subprocess.Popen", "os.posix_spawn") and sys.exit(event))
        main(["build"], standalone_mode=False)
        print(*sys.modules)
    """
    said = subprocess.check_output([sys.executable, "-c", script], cwd=project.root, env=environment(), text=True)
    assert "up to date" in said
    assert {"rich", "torch", "packaging", "twine", "kbuild.compiler.pipeline", "kbuild.compiler.ir"}.isdisjoint(
        said.split()
    )


def test_exactly_the_dependants_rebuild(project):
    project.write(
        {
            "kbuild.toml": CPU_ONLY + OPS + 'include-dirs = ["include"]\n',
            FILL: kernel(value="DEEP", before='#include "a.h"'),
            "include/a.h": '#include "b.h"\n',
            "include/b.h": '#include "c.h"\n',
            "include/c.h": "#define DEEP 1.0\n",
            "kernels/other.slang": kernel("other", "near()", "import first;"),
            "include/first.slang": "import second;\nfloat near() { return far(); }\n",
            "include/second.slang": "float far() { return 1.0; }\n",
        }
    )
    project.build()
    ran = project.write({"include/c.h": "#define DEEP 2.0\n"}).build()
    assert set(ran) == AFTER_AN_EDIT
    assert ran[TRANSLATE] == "include/c.h changed"
    ran = project.write({"include/second.slang": "float far() { return 3.0; }\n"}).build()
    assert translated(ran) == ["other.slang"]
    ran = project.write({"kernels/a.h": "#define DEEP 4.0\n"}).build()
    assert ran[TRANSLATE] == "kernels/a.h is new"
    ran = project.write({"kernels/added.slang": kernel("added", "5.0")}).build()
    assert translated(ran) == ["added.slang"]
    ops = project.import_wheel()
    assert [value_of(each) for each in (ops.other, ops.fill, ops.added)] == [3, 4, 5]

    (project.root / "kernels/added.slang").unlink()
    assert translated(project.build()) == []
    assert not hasattr(project.import_wheel(), "added")


@pytest.mark.parametrize("how", ["-a", "-rL"])
def test_a_copy_follows_its_own_files(project, tmp_path, how):
    project.build()
    subprocess.run(["cp", how, project.root, tmp_path / "copy"], check=True)
    copy = Scratch(tmp_path / "copy")
    copy.write({FILL: kernel(value="7.0")}).build()
    assert (built_value(project), built_value(copy)) == (1, 7)
    assert project.build() == {}


def test_settings_rebuild_what_depends_on_them(project, tools):
    project.write({FILL: kernel(value="V"), "kbuild.toml": CPU_ONLY + OPS + "defines = { V = 1 }"}).build()
    ran = project.write({"kbuild.toml": CPU_ONLY + OPS + "defines = { V = 2 }"}).build()
    assert ran[TRANSLATE] == "defines changed from V='1' to V='2'"
    assert built_value(project) == 2

    ran = project.write({"kbuild.toml": CPU_ONLY + "fast-math = true\n" + OPS + "defines = { V = 2 }"}).build()
    assert {ran[step] for step in (FOR_CPU, *VECTORISED)} == {"its command changed +-DKB_FAST_MATH"}
    assert translated(ran) == []

    compiler = tools.script("c++", 'exec g++ "$@"')
    assert "the C++ compiler changed" in project.build(CXX=compiler)[FOR_CPU]
    assert project.build(CXX=compiler) == {}
    tools.script("c++", 'exec g++ -DANOTHER "$@"')
    ran = project.build(CXX=compiler)
    assert FOR_CPU in ran
    assert translated(ran) == []


def test_damaged_outputs_are_made_again(project):
    project.build()
    good = project.wheel.read_bytes()
    project.wheel.write_bytes(good[:100])
    assert list(project.build()) == ["package the wheel"]
    shutil.rmtree(project.root / "dist")
    assert "is missing" in project.build()["package the wheel"]
    for pattern in ("*.so", "*.o", "*.cpp", "*.interface", "*.pickle", "state.json"):
        for path in (project.root / ".kbuild").rglob(pattern):
            path.write_bytes(b"{}")
        assert project.build(), pattern
        assert project.wheel.read_bytes() == good, pattern


def test_a_failure_repeats_and_leaves_no_wheel(project):
    project.build()
    project.write({FILL: kernel(value="nope")})
    assert f"{FILL}:5:12" in project.fail("build")
    assert project.wheels == []
    assert project.fail("build") == project.fail("build")
    project.write({FILL: kernel()}).build()
    assert "unknown key" in project.write({"kbuild.toml": CPU_ONLY + OPS + "oops = 1"}).fail("build")
    assert project.wheels == []


def test_an_edit_during_a_build_is_seen_by_the_next(project, tools):
    body = f"""
        case "$*" in *-shared*) sed -i s/1.0/2.0/ '{project.root / FILL}';; esac
        exec g++ "$@"
    """
    compiler = tools.script("c++", body)
    project.build(CXX=compiler)
    assert set(project.build(CXX=compiler)) == AFTER_AN_EDIT
    assert built_value(project) == 2


def test_an_edit_just_after_a_step_read_the_file_is_seen(empty):
    source = str(empty.write({"input": "old"}).root / "input")
    command = ("sh", "-c", 'cp "$0" output; sleep 0.05; grep -q new "$0" || printf new >"$0"', source)
    seen = []
    for _ in range(3):
        with open_workspace(empty.root / "build", empty.root, report := BuildReport()) as workspace:
            update(workspace, [Step("copy", "copy", ("output",), (source,), {}, command)], jobs=1)
        seen.append(((workspace.folder / "output").read_text(), [ran.reason for ran in report.ran]))
    assert seen[1:] == [("new", ["input changed during the last build"]), ("new", [])]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_build_recovers(project, tools, how):
    compiler, gate = gated_compiler(tools)
    first = project.start("build", CXX=compiler)
    wait_for(gate.with_suffix(".reached"))
    os.killpg(first.pid, how)
    first.wait()
    gate.unlink()
    assert "Traceback" not in first.communicate()[1]
    assert project.wheels == []
    project.write({FILL: kernel(value="2.0")}).build(CXX=compiler)
    assert built_value(project) == 2
    assert project.build(CXX=compiler) == {}


def test_four_builds_at_once_compile_once(project, tools):
    compiler, gate = gated_compiler(tools)
    first = project.start("build", CXX=compiler)
    wait_for(gate.with_suffix(".reached"))
    others = [project.start("build", CXX=compiler) for _ in range(3)]
    heard = [other.stderr.readline() for other in others]
    gate.unlink()
    assert all("waiting for another build" in line for line in heard)
    assert [each.communicate()[0].split()[0] for each in (first, *others)] == ["built", "up", "up", "up"]


def test_sources_of_one_name_and_modules_of_one_source_stay_apart(empty):
    manifest = """
        [modules.ops]
        sources = ["op.slang", "sub/op.slang", "no-kernels.slang"]
        defines = { V = 1 }
        [modules.twin]
        sources = ["op.slang"]
        defines = { V = 2 }
    """
    files = {"op.slang": kernel(value="V"), "sub/op.slang": kernel("sub", "3.0"), "no-kernels.slang": ""}
    ran = empty.write({"kbuild.toml": CPU_ONLY + manifest, **files}).build()
    assert "ops: compile no-kernels.slang for the CPU" not in ran
    ops, twin = empty.import_wheel(), empty.import_wheel(module="twin")
    assert [value_of(each) for each in (ops.fill, twin.fill, ops.sub)] == [1, 2, 3]


def test_odd_paths_give_the_same_bytes_and_track_cuda_headers(tmp_path, nvcc):
    include = "in $c:|'\"漢"
    prelude = """
        float native()
        {
            __requirePrelude("#include \\"native one.cuh\\"");
            __intrinsic_asm "native_value()";
        }
        [noinline] float twice(float x) { return 2 * x; }
    """
    files = {
        "kbuild.toml": PACKAGE + OPS + f"include-dirs = ['''{include}''']\n",
        FILL: kernel(value="twice(y[1])", before="import lib;") + kernel("other", "native()"),
        f"{include}/lib.slang": prelude,
        f"{include}/native one.cuh": '#include "deep\u3000er.cuh"\n',
        f"{include}/deep\u3000er.cuh": "#define native_value() 1.0f\n",
    }
    plain = Scratch(tmp_path / "plain").write(files)
    odd = Scratch(tmp_path / "a b $HOME ${ `:|'\"漢字").write(files)
    plain.build("--arch", "8.0+PTX", PYTHONHASHSEED=1)
    options = {"LC_ALL": "C", "PYTHONHASHSEED": 2, "TMPDIR": odd.root}
    odd.build("--arch", "8.0+PTX", **options)
    assert odd.build("--arch", "8.0+PTX", **options | {"PYTHONHASHSEED": 3}) == {}
    assert odd.wheel.read_bytes() == plain.wheel.read_bytes()
    with zipfile.ZipFile(odd.wheel) as wheel:
        assert not any(tmp_path.name.encode() in wheel.read(name) for name in wheel.namelist())

    for_cuda = f"ops: compile {FILL} for CUDA"
    ran = odd.write({f"{include}/deep\u3000er.cuh": "#define native_value() 2.0f\n"}).build(
        "--arch", "8.0+PTX", **options
    )
    assert list(ran) == [for_cuda, "ops: link", "package the wheel"]
    assert ran[for_cuda] == f"{include}/deep\u3000er.cuh changed"

    said = odd.write({"kernels/native one.cuh": "\nint x = typo;\n"}).fail("build", "--arch", "8.0+PTX", **options)
    assert "kernels/native one.cuh:2:1" in said
    assert 'identifier "typo" is undefined' in said


def test_line_info_survives_quotation_marks(tmp_path, nvcc):
    manifest = PACKAGE + '[build]\nbackends = ["cuda"]\nline-info = true\n' + OPS
    for folder, file in (('a"b', "fill"), ("plain", 'a"b')):
        project = Scratch(tmp_path / folder).write({"kbuild.toml": manifest, f"kernels/{file}.slang": kernel()})
        assert "ops: link" in project.build("--arch", "8.0")
