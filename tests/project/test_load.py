import inspect
import os
import pickle
import shutil
import stat
import subprocess
import sys

import pytest
import torch
from project.scratch import CHECKOUT, environment, kernel, value_of

import kbuild
import kbuild.slangtorch as slangtorch
from kbuild import loading
from kbuild.engine.cache import cache_folder
from kbuild.toolchain.archs import Arch


@pytest.fixture
def source(empty):
    empty.write({"fill.slang": kernel(value="V + base()", before="import lib;")})
    return empty.write({"in/lib.slang": "float base() { return 10; }"}).root / "fill.slang"


def test_an_edit_gives_a_fresh_module_and_leaves_the_old_one_working(source, device, capsys):
    options = {"defines": {"V": 1}, "include_dirs": [source.parent / "in"], "verbose": True}
    first = kbuild.load(source, **options)
    assert "link" in capsys.readouterr().err
    assert kbuild.load(source, **options) is first
    assert capsys.readouterr().err == ""
    (source.parent / "in/lib.slang").write_text("float base() { return 20; }")
    second = kbuild.load(source, **options)
    assert (value_of(first.fill, device), value_of(second.fill, device)) == (11, 21)
    assert sorted(path.name for path in source.parent.iterdir()) == ["fill.slang", "in"]


def test_with_a_gpu_the_cpus_code_waits_for_its_first_launch(source, monkeypatch, capsys, nvcc):
    monkeypatch.setattr(loading, "visible_gpus", lambda: [Arch(9, 0)])
    library = source.parent / "in/lib.slang"
    options = {"defines": {"V": 1}, "include_dirs": [library.parent], "verbose": True}
    modules = []
    for value in (10, 20):  # the two builds for CUDA are the same
        library.write_text(f"float base() {{ __target_switch {{ case cpp: return {value}; default: return 0; }} }}")
        modules.append(kbuild.load(source, **options))
    assert "for the CPU" not in capsys.readouterr().err
    assert value_of(modules[1].fill, "cpu") == 21
    assert "for the CPU" in capsys.readouterr().err
    shutil.rmtree(source.parent)
    assert [value_of(module.fill, "cpu") for module in modules] == [11, 21]


def test_a_pickle_keeps_its_code_in_another_process_after_an_edit(source, monkeypatch, nvcc):
    monkeypatch.setattr(loading, "visible_gpus", lambda: [Arch(9, 0)])  # so that no compiler reads the header yet
    prelude = '__requirePrelude("#include \\"more.h\\""); __intrinsic_asm "MORE";'
    (source.parent / "in/lib.slang").write_text(
        f"float base() {{ __target_switch {{ case cpp: {prelude} default: return 0; }} }}"
    )
    (source.parent / "in/more.h").write_text("#define MORE() 10")
    module = slangtorch.loadModule(source, defines={"V": 1}, includePaths=[source.parent / "in"])
    torch.save([module.fill, module], saved := source.with_name("saved.pt"))
    script = """if True:
        import pathlib, sys, torch
        from project.scratch import value_of
        kernel, module = torch.load(sys.argv[1], weights_only=False)
        print(value_of(kernel), kernel is module.fill)
    """
    for value in (10, 20):
        (source.parent / "in/more.h").write_text(f"#define MORE() {value}")
        options = {"cwd": CHECKOUT / "tests", "env": environment(), "capture_output": True, "text": True}
        done = subprocess.run([sys.executable, "-c", script, saved], **options)
        assert done.stdout == "11.0 True\n", done.stderr
    newer = slangtorch.loadModule(source, defines={"V": 1}, includePaths=[source.parent / "in"])
    assert (value_of(module.fill), value_of(newer.fill)) == (11, 21)


def test_a_pickle_keeps_every_setting(source, monkeypatch):
    module = kbuild.load(source, defines={"V": 1}, include_dirs=[source.parent / "in"])
    saved = pickle.dumps(module)
    keywords = set(inspect.signature(kbuild.load).parameters) - {"path", "source", "verbose"}
    monkeypatch.setattr(loading, "_pickled", {})  # as in another process
    monkeypatch.setattr(loading, "load", lambda path, **given: given)
    assert pickle.loads(saved).keys() == keywords


def test_modules_share_the_runtime_through_a_private_cache(source, capsys):
    for value in (1, 2):
        capsys.readouterr()
        kbuild.load(source, defines={"V": value}, include_dirs=[source.parent / "in"], verbose=True)
    runtime = [line for line in capsys.readouterr().err.splitlines() if "runtime: compile" in line]
    assert runtime
    assert all("from the cache" in line for line in runtime)
    assert {stat.S_IMODE(folder.stat().st_mode) for folder in cache_folder().iterdir()} == {0o700}


def test_faults_are_clear(source):
    with pytest.raises(kbuild.UserError, match=r"fill\.slang:1:\d+: error: .*lib"):
        kbuild.load(source)
    with pytest.raises(kbuild.UserError, match=r"cannot read absent\.slang"):
        kbuild.load(source.with_name("absent.slang"))
    with pytest.raises(kbuild.UserError, match="not supported"):
        kbuild.load("scale.cu")
    with pytest.raises(ValueError, match="abi"):
        kbuild.load(source, abi="new")
    with pytest.raises(TypeError, match="include_dirs must be a list"):
        kbuild.load(source, include_dirs="in")


def test_a_cache_that_cannot_be_written_is_an_error_with_advice(source, monkeypatch):
    monkeypatch.setenv("KBUILD_CACHE_DIR", str(source / "cache"))
    with pytest.raises(kbuild.UserError, match="KBUILD_CACHE_DIR"):
        kbuild.load(source=kernel())


def test_a_gpu_without_nvcc_names_the_way_out(source, monkeypatch):
    monkeypatch.setattr(loading, "visible_gpus", lambda: [Arch(9, 0)])
    monkeypatch.setenv("CUDA_HOME", str(source.parent))
    with pytest.raises(kbuild.UserError, match=r'backends=\["cpu"\]'):
        kbuild.load(source)


def test_a_project_gets_ptx_for_a_gpu_that_is_newer_than_nvcc(project, monkeypatch, nvcc):
    def stop(context, *rest):
        raise LookupError(*context.archs)

    monkeypatch.setattr(loading, "visible_gpus", lambda: [Arch(99, 0)])
    monkeypatch.setattr("kbuild.package.building.build_extensions", stop)
    with pytest.raises(LookupError, match=r"^[\d.]+\+PTX$"):
        kbuild.load(project.root, backends=["cuda"])


def test_eight_ranks_that_load_at_once_compile_once(project):
    script = """if True:
        import multiprocessing, kbuild, torch
        def rank():
            together.wait()
            kbuild.load("kernels/fill.slang", backends=["cpu"], verbose=True).fill
        context = multiprocessing.get_context("fork")
        together, ranks = context.Barrier(8), [context.Process(target=rank) for _ in range(8)]
        for each in ranks:
            each.start()
        print(*(each.join() or each.exitcode for each in ranks))
    """
    options = {"cwd": project.root, "env": environment(), "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", script], **options)
    assert done.stdout.split() == ["0"] * 8
    assert done.stderr.count("fill: link") == done.stderr.count("fill: translate") == 1


def test_load_module_has_slangtorchs_arguments():
    found = {name: each.default for name, each in inspect.signature(slangtorch.loadModule).parameters.items()}
    assert list(found.items()) == [
        *{"fileName": inspect.Parameter.empty, "skipSlang": None, "verbose": False, "defines": {}}.items(),
        *{"includePaths": [], "skipNinjaCheck": False, "slangGenLineInfo": True, "cudaFastMath": True}.items(),
        *{"cudaGenLineInfo": True, "extraSlangFlags": [], "extraCudaFlags": []}.items(),
    ]


def test_load_module_honours_or_rejects_flags(source, device, monkeypatch):
    monkeypatch.chdir(source.parent)
    module = slangtorch.loadModule("fill.slang", extraSlangFlags=["-D", "V=2", "-Iin", "-O3"], extraCudaFlags=["-O3"])
    assert value_of(module.fill, device) == 12
    with pytest.raises(RuntimeError, match="-fp-mode"):
        slangtorch.loadModule("fill.slang", extraSlangFlags=["-fp-mode", "precise"])
    with pytest.raises(RuntimeError, match="`V`"):
        slangtorch.loadModule("fill.slang", includePaths=["in"])


def test_a_variable_makes_load_module_checked(source, monkeypatch):
    monkeypatch.setenv("KBUILD_CHECKED", "1")
    module = slangtorch.loadModule(source, defines={"V": "y[7]"}, includePaths=[source.parent / "in"])
    with pytest.raises(IndexError, match="index 7"):
        value_of(module.fill)


def test_extra_cuda_flags_reach_nvcc(source, monkeypatch, nvcc):
    if not torch.cuda.is_available():
        monkeypatch.setattr(loading, "visible_gpus", lambda: [Arch(9, 0)])
    with pytest.raises(RuntimeError, match="Unknown option '--no-such-flag'"):
        slangtorch.loadModule(
            source, defines={"V": 1}, includePaths=[source.parent / "in"], extraCudaFlags=["--no-such-flag"]
        )


def test_clearing_the_caches(project, tmp_path, monkeypatch):
    monkeypatch.setenv("KBUILD_CACHE_DIR", str(tmp_path / "cache"))
    source = project.root / "kernels/fill.slang"
    first = slangtorch.loadModule(source)
    slangtorch.clearSessionShaderCache()
    assert slangtorch.loadModule(source) is not first
    for path in (tmp_path / "cache/objects").iterdir():
        os.truncate(path, 100)
    slangtorch.clearShaderCaches()
    assert list((tmp_path / "cache/load").iterdir()) == []
    assert value_of(first.fill) == value_of(slangtorch.loadModule(source).fill) == 1
