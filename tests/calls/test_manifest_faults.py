"""Entry points that do not fit their kernels, found when building."""

from pathlib import Path

import pytest

from kbuild.compiler.binding.module import bind_module
from kbuild.compiler.files import Files
from kbuild.compiler.options import EntryPoint, Located, Options, Output
from kbuild.compiler.pipeline import check_source
from kbuild.diagnostics import Source, Span, UserError

DEFINES = (("FACTOR", "2.0f"), ("TILE", "0x8u"), ("NAME", "float"))


def interface_of(path, defines=DEFINES):
    return check_source(path, Options(defines=defines), Files(path.parent)).interface


@pytest.fixture(scope="module")
def interface():
    return interface_of(Path(__file__).with_name("entry_points.slang"))


def located(text):
    if isinstance(text, list):
        return tuple(map(located, text))
    return Located(text, Span(Source("kbuild.toml", f'"{text}"'), 1, len(text) + 1))


def entry_point(kernel="scale", name="f", outputs=None, bind=None, threads=("1",), block=(), require=()):
    return EntryPoint(
        located(name),
        located(kernel),
        outputs=tuple(Output(located(key), located(shape)) for key, shape in (outputs or {}).items()),
        bind=tuple((located(key), located(value)) for key, value in (bind or {}).items()),
        threads=located(list(threads)),
        block=located(list(block)),
        require=located(list(require)),
    )


def faults(interface, *entry_points):
    with pytest.raises(UserError) as caught:
        bind_module("package.ops", [interface], entry_points, DEFINES)
    return caught.value.diagnostics


@pytest.mark.parametrize(
    ("keys", "at", "said"),
    [
        ({"kernel": "scael"}, "scael", "did you mean `scale`"),
        ({"name": "tile"}, "tile", "already a [TorchEntryPoint]"),
        ({"outputs": {"yy": "x.shape"}}, "yy", "no parameter `yy`"),
        ({"outputs": {"by": "x.shape"}}, "by", "must be a tensor"),
        ({"outputs": {"y": "n"}}, "n", "not a shape"),
        ({"outputs": {"y": ["n", "2"]}}, "y", "rank 2, but kernel `scale` uses it with rank 1"),
        ({"kernel": "outer", "outputs": {"product": ["4", "4", "4"]}}, "product", "uses it with rank 2"),
        ({"kernel": "dimensions", "outputs": {"seen": ["2", "4"]}}, "seen", "last size must be 3, but is 4"),
        ({"outputs": {"y": ["1"] * 7}}, "y", "the limit is 6"),
        ({"outputs": {"y": ["2 - TILE"]}}, "2 - TILE", "must not be negative, but is -6"),
        ({"outputs": {"y": ["n"]}, "bind": {"n": "y.numel()"}}, "y", "y -> n -> y"),
        ({"outputs": {"y": "x.shape"}, "bind": {"y": "1"}}, "y", "both an output and bound"),
        ({"bind": {"x": "1"}}, "x", "only a scalar can be bound"),
        ({"bind": {"n": "x.numel() / 2"}}, "x.numel() / 2", "is a float"),
        ({"bind": {"n": "TILE ** 5"}}, "TILE ** 5", "is 32768 and does not fit int16_t"),
        ({"threads": ["FACTOR"]}, "FACTOR", "is a float"),
        ({"threads": ["1 + NAME"]}, "NAME", "only a plain number"),
        ({"threads": ["2 * TILES"]}, "TILES", "did you mean `TILE`"),
        ({"threads": ["grid.x"]}, "grid.x", "the grid depends on itself"),
        ({"threads": ["block"]}, "block", "needs an axis"),
        ({"threads": ["1 + n // (TILE - 8)"]}, "n // (TILE - 8)", "division by zero"),
        ({"threads": ["2 ** n"]}, "2 ** n", "must be a constant"),
        ({"threads": ["2 ** 999999999999"]}, "2 ** 999999999999", "does not fit 64 bits"),
        ({"threads": ["x"]}, "x", "t.numel()"),
        ({"threads": ["x.shape"]}, "x.shape", "is a shape"),
        ({"threads": ["x.size(0)"]}, "x.size(0)", "t.shape[i]"),
        ({"threads": ["x.shape[6]"]}, "x.shape[6]", "at most 6 dimensions"),
        ({"threads": ["ceil_div(n, 2)"]}, "ceil_div", "did you mean `ceildiv`"),
        ({"threads": ["min(n)"]}, "min", "two or more"),
        ({"threads": ["n << 1"]}, "n << 1", "not supported"),
        ({"threads": ["open('file')"]}, "open", "not a known function"),
        ({"threads": ["n +"]}, "n +", "not an expression"),
        ({"threads": ["  1 + é"]}, "é", "neither a parameter"),
        ({"threads": ["-" * 500 + "1"]}, None, "nests deeper"),
        ({"threads": ["1+" * 5000 + "1"]}, None, "longer than the limit"),
        ({"kernel": "dimensions", "threads": ["grid.sise.x"]}, "grid", "did you mean `size`"),
        ({"block": ["2048"]}, "2048", "the limit is 1024"),
        ({"block": ["1", "1", "65"]}, "65", "limited to 64"),
        ({"block": ["0"]}, "0", "must be positive"),
        ({"require": ["TILE > 8 # {}"]}, None, "`TILE > 8 # {}` is required, but TILE = 8"),
    ],
)
def test_a_fault_is_located(interface, keys, at, said):
    (fault,) = faults(interface, entry_point(**keys))
    assert said in str(fault)
    assert at in (None, fault.span.text)


def test_several_faults_a_run(interface):
    first = entry_point(outputs={"y": ["one", "two"]}, bind={"n": "y.numel()"}, threads=["three"], require=["four"])
    assert {fault.span.text for fault in faults(interface, first, entry_point("five"))} == {
        "one",
        "two",
        "three",
        "four",
        "five",
    }


def test_chains_within_chains_stay_small(interface):
    nested = "(0 <= " * 20 + "n" + " < 9)" * 20
    assert len(bind_module("package.ops", [interface], [entry_point(require=[nested])], DEFINES).operators) < 5000


def test_a_kernel_in_two_sources_is_exported_once_if_it_is_the_same(tmp_path):
    (tmp_path / "shared.slang").write_text("[CUDAKernel] [AutoPyBindCUDA] void put(TensorView<float> y) { y[0] = N; }")
    interfaces = []
    for index, value in enumerate([1, 1, 2]):
        (path := tmp_path / f"source{index}.slang").write_text(f'#define N {value}\n#include "shared.slang"\n')
        interfaces.append(interface_of(path))
    both, one = (bind_module("ops", interfaces[:count], [], ()) for count in (2, 1))
    assert both.stub == one.stub and both.cpp.count("Launch") == 1
    with pytest.raises(UserError, match="2 different kernels or functions named `put`"):
        bind_module("ops", interfaces, [], ())


def test_parameters_past_the_limit(tmp_path):
    (path := tmp_path / "k.slang").write_text("\n[CUDAKernel] [AutoPyBindCUDA] void k(float values[9000]) {}")
    with pytest.raises(UserError, match=r"k.slang:2:.*36,000 bytes, and the limit is 32,752"):
        interface_of(path)
