"""Builds beside make, CI, compiler caches and each other."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import pytest
from project.scratch import CPU_ONLY, KBUILD, OPS, PACKAGE, Scratch, environment, kernel, value_of

import kbuild
from kbuild.engine import cache
from kbuild.engine.lock import locked
from kbuild.engine.steps import Observer


def program(name):
    """`make test` puts them beside the venv's own, where it can."""
    found = shutil.which(name, path=f"{sys.prefix}/tools/bin:{os.environ['PATH']}")
    return found or pytest.skip(f"needs {name}")


def test_make_shares_its_jobs(project, tools):
    """Two jobs, of which another target holds one until the build is over."""
    launcher = tools.script("launch", 'mkdir ../busy || : >../overlap; sleep 0.05; "$@"; rmdir ../busy; :')
    wrapper = tools.script("kbuild", shlex.join(KBUILD) + ' "$@" || : >.failed')
    tools.run("init", "template")
    makefile = (tools.root / "template/Makefile").read_text()
    makefile += "other:\n\twhile ! ls dist/*.whl >/dev/null 2>&1 && [ ! -e .failed ]; do sleep 0.05; done\n"
    manifest = CPU_ONLY + f'launcher = "{launcher}"\n' + OPS
    project.write({"kbuild.toml": manifest, "kernels/other.slang": kernel("other")})
    (project.root / "Makefile").write_text(makefile)

    def overlaps(*arguments):
        command = ["make", *arguments, f"KBUILD={wrapper}"]
        subprocess.run(command, cwd=project.root, env=environment(MAX_JOBS=4), check=True, timeout=300)
        assert not (project.root / ".failed").exists()
        return (project.root / "overlap").exists()

    assert not overlaps("-j2", "other", "build")
    overlaps("clean")
    assert overlaps("-j4", "build")


def test_the_workflows(empty):
    yaml = pytest.importorskip("yaml")
    assert "CI will look for kbuild in file:" in empty.run("init", "lab", "--ci", "gitlab").stderr
    pipeline = yaml.safe_load((empty.root / "lab/.gitlab-ci.yml").read_text())
    assert pipeline["publish"]["rules"] == [{"if": "$CI_COMMIT_TAG =~ /^v/"}]

    empty.run("init", "hub", "--ci", "github", "--kbuild-url", 'git+https://git.example/a "b" ${{ c }}')
    path = empty.root / "hub/.github/workflows/kernels.yml"
    requirement = yaml.safe_load(path.read_text())["env"]["KBUILD_REQUIREMENT"]
    assert requirement.endswith("] @ git+https://git.example/a%20%22b%22%20%24%7B%7B%20c%20%7D%7D")
    subprocess.run([program("actionlint"), path], check=True)


def test_junit_reports_tests_and_failed_builds(project):
    project.write({"tests/test_it.py": "def test_it(): import my_kernels"})
    project.run("test", project.root, "--junit-xml", "reports/junit.xml", cwd="..")
    report = project.root.parent / "reports/junit.xml"
    assert [case.get("name") for case in ElementTree.parse(report).iter("testcase")] == ["test_it"]
    project.write({"kernels/fill.slang": kernel(value="nope")}).fail("test", "--junit-xml", report)
    assert "fill.slang:5:12" in ElementTree.parse(report).find(".//error").text


def test_diagnostics_come_as_json(project):
    project.write({"kernels/fill.slang": kernel(value="widht", before="static const float width = 1;")})
    checked, built = (json.loads(project.run(each, "--json", status=1).stdout) for each in ("check", "build"))
    assert checked["diagnostics"] == built["diagnostics"]
    (found,) = checked["diagnostics"]
    place = {"file": "kernels/fill.slang", "line": 5, "column": 12, "end_line": 5, "end_column": 17}
    assert found.items() >= {"severity": "error", "help": "did you mean `width`?", **place}.items()
    project.write({"kbuild.toml": "["})
    assert json.loads(project.run("check", "--json", status=1).stdout)["diagnostics"][0]["file"] == "kbuild.toml"


def test_watch_follows_edits_new_files_and_failures(project):
    with project.start("build", "--watch", "--json") as watcher:

        def after(files):
            for name, text in files.items():  # as editors save
                project.write({".saving": text}).root.joinpath(".saving").replace(project.root / name)
            return json.loads(watcher.stdout.readline())

        try:
            assert after({})["wheel"]
            assert after({"kernels/fill.slang": kernel(value="V", before='#include "v.h"')})["errors"]
            assert after({"kernels/v.h": "#define V nope"})["errors"]
            assert after({"kernels/v.h": "#define V 2"})["wheel"]
            assert "ops: translate kernels/new.slang" in after({"kernels/new.slang": ""})["ran"]
            assert after({"kbuild.toml": "["})["errors"]
            assert after({"kbuild.toml": CPU_ONLY + OPS})["ran"] == ["package the wheel"]
        finally:
            watcher.kill()
    assert value_of(project.import_wheel().fill) == 2


def checkouts(tmp_path, manifest):
    files = {"kbuild.toml": manifest, "kernels/fill.slang": kernel(value="exp(y[0])")}
    return [Scratch(tmp_path / name).write(files) for name in ("first", "second/deeper")]


def test_with_sccache_a_second_checkout_compiles_nothing(tmp_path, nvcc):
    sccache = program("sccache")
    first, second = checkouts(
        tmp_path, PACKAGE + f'[build]\ncuda-archs = ["8.0", "9.0"]\nlauncher = "{sccache}"\n' + OPS
    )
    (tmp_path / "config").touch()
    variables = dict.fromkeys(name for name in os.environ if name.startswith("SCCACHE_")) | {
        "SCCACHE_CONF": tmp_path / "config",
        "SCCACHE_DIR": tmp_path / "sccache",
        "SCCACHE_SERVER_UDS": rf"\x00kbuild-test-{os.getpid()}",
    }

    def ask(*arguments):
        return subprocess.check_output([sccache, *arguments], env=environment(**variables), text=True)

    ask("--start-server")
    try:
        first.build(KBUILD_CACHE_DIR=tmp_path / "one", **variables)
        ask("--zero-stats")
        second.build(KBUILD_CACHE_DIR=tmp_path / "two", **variables)
        stats = json.loads(ask("--show-stats", "--stats-format", "json"))["stats"]
    finally:
        ask("--stop-server")
    assert stats["cache_misses"]["counts"] == {}
    assert stats["requests_not_cacheable"] == 0
    assert stats["cache_hits"]["counts"].items() >= {"PTX": 2, "CUBIN": 2}.items()
    assert first.wheel.read_bytes() == second.wheel.read_bytes()


def test_ccache_shares_the_cxx_objects(tmp_path):
    first, second = checkouts(tmp_path, CPU_ONLY + f'launcher = "{program("ccache")}"\n' + OPS)
    variables = {"CCACHE_DIR": tmp_path / "ccache", "CCACHE_CONFIGPATH": tmp_path / "config"}
    first.build(**variables)
    second.build(CCACHE_STATSLOG=tmp_path / "log", **variables)
    log = (tmp_path / "log").read_text()
    assert len(re.findall(r"^(?:direct|preprocessed)_cache_hit$", log, re.M)) == log.count("#") >= 3


def test_the_cache_stays_within_its_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("KBUILD_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("KBUILD_CACHE_SIZE", "200K")
    mine = Scratch(cache.private_folder("objects")).write({"not-kbuilds": ""}).root / "not-kbuilds"
    busy, idle = (Scratch(cache.private_folder("load") / (digit * 32)).write({"a": "x" * 9000}).root for digit in "ab")
    with locked(busy, Observer()):
        for index in range(100):
            cache.store_object(f"{index:032x}", bytes(9000))
            with suppress(FileNotFoundError):  # clocks are coarse
                os.utime(tmp_path / "objects" / f"{index:032x}", (index + 1, index + 1))
            os.utime(busy, (0, 0))
            if idle.exists():
                os.utime(idle, (0, 0))
            assert cache.fetch_object(f"{0:032x}"), "the one in use stays"
            assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) <= 200 << 10
    assert (mine.exists(), busy.exists(), idle.exists()) == (True, True, False)
    assert cache.fetch_object(f"{99:032x}")


def test_loading_trims_the_cache(project, tmp_path, monkeypatch):
    (tmp_path / "cache").mkdir()
    shutil.copytree(cache.private_folder("objects"), tmp_path / "cache/objects")
    monkeypatch.setenv("KBUILD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("KBUILD_CACHE_SIZE", "lots")
    with pytest.raises(kbuild.UserError, match="500M or 10G"):
        cache.size_limit()
    monkeypatch.delenv("KBUILD_CACHE_SIZE")
    source = project.write({"kernels/fill.slang": kernel(value="V")}).root / "kernels/fill.slang"
    first = kbuild.load(source, defines={"V": 1}, backends=["cpu"])
    monkeypatch.setenv("KBUILD_CACHE_SIZE", "1")
    second = kbuild.load(source, defines={"V": 2}, backends=["cpu"])
    assert len(list(Path(tmp_path, "cache/load").iterdir())) == 1
    assert (value_of(first.fill), value_of(second.fill)) == (1, 2)
