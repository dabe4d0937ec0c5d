"""A new file on any search path is seen, if it hides one that a build used."""

import ctypes
import subprocess
from pathlib import Path

import pytest
from project.scratch import CPU_ONLY, PACKAGE, kernel, value_of

import kbuild
from kbuild.engine.search_paths import Flags

MINE = """float mine() { __target_switch {
    case cpp: __requirePrelude("#include <mine.h>"); __intrinsic_asm "MINE"; default: return 0; } }"""


def test_flags_give_folders_in_the_compilers_order(tmp_path, monkeypatch):
    folders = {name: tmp_path / name for name in ("after", "both", "cpath", "cplus", "file", "plain", "system", "wp")}
    for folder in folders.values():
        folder.mkdir()
    (tmp_path / "more").write_text(f"-I '{folders['file']}'")
    monkeypatch.setenv("CPATH", f"{folders['cpath']}/")
    monkeypatch.setenv("CPLUS_INCLUDE_PATH", str(folders["cplus"]))
    command = "g++ -idirafter {after} -I{both} -isystem{system} --include-directory={plain} -isystem {both} @more"
    command = [*command.format(**folders).split(), f"-Wp,-I,{folders['wp']}"]
    said = subprocess.run([*command, "-v", "-E", "-xc++", "/dev/null"], cwd=tmp_path, capture_output=True, text=True)
    searched = [line.strip().rstrip("/") for line in said.stderr.splitlines() if line.startswith(f" {tmp_path}")]
    assert len(searched) == len(folders)
    assert Flags.of(command, tmp_path).header_folders([]) == searched


def test_nvccs_spellings(monkeypatch):
    monkeypatch.delenv("CPATH", raising=False)
    monkeypatch.setenv("NVCC_PREPEND_FLAGS", "--include-path=/a,/b")
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-isystem=/d -Xcompiler -I/first,-O2")
    flags = Flags.of(["nvcc", "-I", "/c"], Path(), is_nvcc=True)
    assert flags.header_folders([])[:5] == ["/first", "/a", "/b", "/c", "/d"]


@pytest.mark.parametrize("variable", ["CPATH", "CPLUS_INCLUDE_PATH"])
def test_load_sees_a_new_header(empty, monkeypatch, variable):
    source = empty.write({"k.slang": kernel(value="mine()", before=MINE)}).root / "k.slang"
    monkeypatch.setenv(variable, f"{empty.root}/near/not/yet:{empty.root}/far/")
    for value, place in enumerate(["far", "near/not/yet", "."]):
        empty.write({f"{place}/mine.h": f"#define MINE() {value}"})
        assert value_of(kbuild.load(source, backends=["cpu"], optimise=False).fill) == value


def test_the_cached_runtime_is_not_used_once_a_system_header_is_hidden(empty, monkeypatch):
    empty.write({"a.slang": kernel(), "b.slang": kernel(), "near/other.h": ""})
    monkeypatch.setenv("CPATH", f"{empty.root}/near")
    kbuild.load(empty.root / "a.slang", backends=["cpu"], optimise=False)
    empty.write({"near/alloca.h": "#error hidden"})
    for name in ("a.slang", "b.slang"):
        with pytest.raises(kbuild.UserError, match="hidden"):
            kbuild.load(empty.root / name, backends=["cpu"], optimise=False)


def test_hand_written_sources_see_new_headers_and_libraries(empty):
    root = empty.root
    flags = [f"-iquote{root}/quote", f"-I{root}/plain", "-isystem", f"{root}/system", "-idirafter", f"{root}/after"]
    module = f"""
        [modules.ops]
        sources = ["src/*.c*"]
        include-dirs = ["include"]
        cxx-flags = {flags}
        libraries = ["mine"]
        link-flags = ["-L{root}/flagged"]
    """
    exported = '__attribute__((visibility("default"))) int'
    source = f"""
        #include <math.h>
        #include <outer/outer.h>
        #if __has_include(<optional.h>)
        #define EXTRA 1000
        #endif
        extern "C" int mine(), in_c();
        extern "C" {exported} answer() {{ return VALUE + mine() + in_c() + EXTRA; }}
    """
    files = {"kbuild.toml": CPU_ONLY + module, "src/a.cpp": source, "include/other.h": ""}
    files |= {
        "after/outer/outer.h": '#include "deep/value.h"\nenum { EXTRA };',
        "after/deep/value.h": "#define VALUE 0",
    }
    empty.write(files | {"src/b.c": "#include <c.h>\nint in_c() { return C; }", "after/c.h": "#define C 0"})
    variables = {"CPATH": root / "cpath", "C_INCLUDE_PATH": root / "c", "LIBRARY_PATH": f"{root}/near:{root}/far"}

    def archive(place, value):
        empty.write({f"{place}/mine.c": f"int mine() {{ return {value}; }}"})
        subprocess.run("gcc -fPIC -c mine.c && ar rc libmine.a mine.o", shell=True, cwd=root / place, check=True)

    def answer():
        empty.build(**variables)
        (library,) = Path(empty.import_wheel().__file__).parent.glob("*.so")
        return ctypes.CDLL(str(library)).answer()

    archive("far", 0)
    assert answer() == 0
    for value, place in enumerate(["system", "cpath", "plain", "include", "quote", "after/outer"], 1):
        empty.write({f"{place}/deep/value.h": f"#define VALUE {value}"})
        assert answer() == value, place
    for value, place in ((10, "far"), (20, "near"), (30, "flagged")):
        archive(place, value)
        assert answer() == 6 + value, place
    empty.write({"c/c.h": "#define C 100"})
    assert answer() == 136
    empty.write({"system/optional.h": ""})
    assert answer() == 1136
    assert empty.write({"system/deep/value.h": "hidden itself", "cpath/unused.h": ""}).build(**variables) == {}
    assert "no sines" in empty.write({"cpath/bits/mathcalls.h": "#error no sines"}).fail("build", **variables)


def test_nvcc_sees_a_new_header_that_only_its_flags_name(empty, nvcc):
    manifest = PACKAGE + '[build]\nbackends = ["cuda"]\noptimise = false\n[modules.ops]\nsources = "k.slang"\n'
    empty.write({"kbuild.toml": manifest, "k.slang": kernel(), "far/first.h": "#include <mine.h>", "far/mine.h": ""})
    variables = {"NVCC_PREPEND_FLAGS": f"-I{empty.root}/near,{empty.root}/far -include {empty.root}/far/first.h"}
    empty.build("--arch", "8.0", **variables)
    assert empty.build("--arch", "8.0", **variables) == {}
    assert "is hidden" in empty.write({"near/mine.h": "#error is hidden"}).fail("build", "--arch", "8.0", **variables)
