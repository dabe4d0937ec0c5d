"""kbuild keeps to its own folders, and a disk without room loses nothing."""

import resource
import subprocess

import pytest
from project.scratch import CPU_ONLY, KBUILD, OPS, environment, kernel

import kbuild


def test_a_linked_workspace_must_be_empty_or_kbuilds_own(project, tools):
    tools.write({".gitignore": "mine", "build.ninja": "mine"})
    (project.root / ".kbuild").symlink_to(tools.root)
    for command in ("build", "test"):
        assert "neither an empty folder nor kbuild's own" in project.fail(command)
    project.run("clean")
    assert {path.name: path.read_text() for path in tools.root.iterdir()} == {
        ".gitignore": "mine",
        "build.ninja": "mine",
    }


def test_linked_folders_work_and_keep_other_wheels(project, tmp_path):
    for name in (".kbuild", "dist"):
        (tmp_path / name).mkdir()
        (project.root / name).symlink_to(tmp_path / name)
    project.build()
    released = project.wheel
    other_build = released.with_name(released.name.replace("-1.0-", "-1.1+other-"))
    project.write({"kbuild.toml": CPU_ONLY.replace("1.0", "1.1+other") + OPS}).run("build")
    (tmp_path / ".kbuild/package/wheel-name").unlink()  # as if another checkout had built it
    project.write({"kbuild.toml": CPU_ONLY.replace("1.0", "1.1") + OPS}).run("build")
    assert len(project.wheels) == 3
    project.run("clean")
    assert project.wheels == [released, other_build]


def test_no_room_is_named_and_the_last_wheel_survives(project):
    project.build()
    good = project.wheel.read_bytes()
    project.write({"kernels/fill.slang": kernel(value="2.0")})

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    options = {"cwd": project.root, "env": environment(), "capture_output": True, "text": True}
    failed = subprocess.run([*KBUILD, "build"], preexec_fn=limit, check=False, **options)
    assert failed.returncode == 1 and "make room on the disk" in failed.stderr and "Traceback" not in failed.stderr
    assert not project.wheels and [path.read_bytes() for path in (project.root / "dist").iterdir()] == [good]
    project.build()
    assert list((project.root / "dist").iterdir()) == project.wheels


def test_a_cache_that_cannot_be_written_names_the_way_out(project, monkeypatch):
    monkeypatch.setenv("KBUILD_CACHE_DIR", str(project.root / "kbuild.toml" / "cache"))
    with pytest.raises(kbuild.UserError, match="KBUILD_CACHE_DIR"):
        kbuild.load(project.root / "kernels/fill.slang")
