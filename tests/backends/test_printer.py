"""What the generated text looks like, and that any name or shape of IR survives it."""

import ctypes
import os
import re
import subprocess
import sys

import pytest
import torch
from backends.harness import DEVICES, Compiled, code_for, element, module_of, new_kernel, nvcc, run_tool

from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Function, Region, SharedVariable, Value, constant, zero
from kbuild.compiler.ir.types import FLOAT, INT, UINT, Field, Struct
from kbuild.compiler.targets.cfamily.names import Names, identifier
from kbuild.diagnostics import UserError
from kbuild.runtime import INCLUDE_DIR

AWKWARD = [
    *[
        "signed",
        "signed_",
        "new",
        "this",
        "NULL",
        "NAN",
        "M_PIf",
        "errno",
        "assert",
        "linux",
        "size_t",
        "sqrtf",
        "main",
    ],
    *["threadIdx", "cudaStreamDefault", "float3", "kb", "slang", "thread", "fault", "spills", "at", "size_of", "t1"],
    *[
        "KB_INLINE",
        "__device__",
        "_",
        "9",
        "größe",
        "高さ",
        "square.fwd",
        "Stack<int, 4>",
        "operator+",
        "x",
        "x",
        "x_1",
    ],
]
MESSAGE = 'a "quote", a \\ and ??/ in größe\t%d %.1f 100%%\n'


def names_kernel():
    """Each name is a struct, a field, a function, a parameter, a variable and groupshared memory."""
    builder, y = new_kernel("int", new=INT)
    total = builder.cast(builder.value(ops.THREAD_INDEX, attribute=0), INT)
    for name in AWKWARD:
        struct = Struct(name, (Field(name, INT), Field(name, INT)))
        callee = Builder(Function(name, Region(Value(struct, name)), INT))
        callee.op(ops.RETURN, callee.add(*callee.members(callee.function.parameters[0])))
        shared = builder.value(ops.SHARED, attribute=SharedVariable(name, INT))
        builder.store(shared, builder.load(builder.variable(INT, name, total)))
        (total,) = builder.call(callee.function, builder.make(struct, [builder.load(shared), constant(INT, 1)]))
        total.name = name
    builder.store(element(builder, y, 0), total)
    return builder


def list_kernel():
    """A struct that points to an array of a struct that holds it."""
    node, holder = Struct("Node"), Struct("Holder")
    node.fields = Field("value", INT), Field("owners", types.pointer(types.array(holder, 1)))
    holder.fields = (Field("node", node),)
    builder, y = new_kernel("list", y=INT)
    owners = builder.variable(types.array(holder, 1), "owners", zero(types.array(holder, 1)))
    first = builder.member(builder.member(owners, 0), 0)
    builder.store(first, builder.make(node, [constant(INT, 7), owners]))
    again = builder.member(builder.member(builder.load(builder.member(first, 1)), 0), 0)
    builder.store(element(builder, y, 0), builder.load(builder.member(again, 0)))
    return builder


def rotation_kernel():
    """Three carried values trade places, and a fourth sums the first."""
    builder, y = new_kernel("rotation", y=INT)
    with builder.inside(Region(*(Value(INT, name) for name in ("i", "a", "b", "c", "sum")))) as body:
        _, a, b, c, total = body.arguments
        builder.op(ops.CONTINUE, b, c, a, builder.add(total, a))
    count = builder.load(element(builder, y, 0))
    results = builder.for_(body, constant(INT, 0), count, *(constant(INT, each) for each in (1, 1, 20, 300, 0)))
    for index, result in enumerate(results):
        builder.store(element(builder, y, index), result)
    return builder


def aliasing_kernel():
    """A large argument is passed by reference, yet the callee's write to it must not show."""
    big = types.array(INT, 40)
    before, target = Value(big, "before"), Value(types.pointer(big), "target")
    callee = Builder(Function("overwrite", Region(before, target), INT))
    callee.store(callee.member(target, 3), constant(INT, 9))
    callee.op(ops.RETURN, callee.extract(before, 3))
    builder, y = new_kernel("aliasing", y=INT)
    array = builder.variable(big, "array", zero(big))
    builder.store(builder.member(array, 3), builder.load(element(builder, y, 0)))
    builder.store(element(builder, y, 1), *builder.call(callee.function, builder.load(array), array))
    return builder


def print_kernel():
    builder, _ = new_kernel("print", y=INT)
    builder.op(ops.PRINT, constant(types.INT8, -3), constant(types.HALF, 1.5), attribute=MESSAGE)
    builder.op(ops.PRINT, attribute="plain\n")
    return builder


@pytest.fixture(scope="module")
def module():
    return module_of(names_kernel(), list_kernel(), rotation_kernel(), aliasing_kernel(), print_kernel())


@pytest.fixture(scope="module", params=DEVICES)
def compiled(request, module, tmp_path_factory):
    return Compiled(module, request.param, tmp_path_factory.mktemp("printer"))


@pytest.mark.parametrize(
    ("kernel", "before", "after"),
    [
        ("int", [0], [len(AWKWARD)]),
        ("list", [0], [7]),
        ("rotation", [4, 0, 0, 0], [20, 300, 1, 322]),
        ("aliasing", [5, 0], [5, 5]),
    ],
)
def test_results(compiled, kernel, before, after):
    assert compiled.launch(kernel, torch.tensor(before, dtype=torch.int32))[0].tolist() == after


def test_print(compiled, capfd):
    compiled.launch("print", torch.zeros(1, dtype=torch.int32))
    if compiled.device == "cuda":
        ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == MESSAGE % (-3, 1.5) + "plain\n"


def test_cuda_text_compiles(module, tmp_path):
    assert nvcc(code_for("cuda", module).text, tmp_path)


def test_no_name_becomes_one_of_nvccs_macros(tmp_path):
    nvcc("#include <kbuild/common/intrinsic_asm.h>\n", tmp_path)
    listing = run_tool("nvcc", "-E", "-std=c++17", f"-I{INCLUDE_DIR}", "-Xcompiler", "-dM", tmp_path / "kernels.cu")
    macros = set(re.findall(r"^#define (\w+)(?![\w(])", listing, re.MULTILINE))
    functions = set(re.findall(r"^#define (\w+)\(", listing, re.MULTILINE))
    assert len(macros) > 1000
    names = Names()
    assert {names.claim(macro) for macro in sorted(macros | functions) * 2} & (macros | functions) == set()


def test_ordinary_names_are_kept():
    ordinary = ["x", "W", "dL_dx", "kWarps", "pixel_state", "Splat2D", "min", "size"]
    assert list(map(identifier, ordinary)) == ordinary


def body_of(builder):
    text = code_for("cuda", module_of(builder)).text
    return [line.strip() for line in text[text.index("__global__") :].splitlines()[1:-1]]


def test_single_uses_fold_with_only_the_needed_parentheses():
    builder, x = new_kernel("k", x=FLOAT)
    a, b = (builder.named(builder.load(element(builder, x, index)), name) for index, name in enumerate("ab"))
    total = builder.sub(builder.mul(builder.add(a, b), a), builder.sub(builder.mul(a, b), -0.1))
    builder.store(element(builder, x, 2), total)
    assert body_of(builder) == [
        "float a = kb::at<float>(x, 0u);",
        "float b = kb::at<float>(x, 1u);",
        "kb::at<float>(x, 2u) = (a + b) * a - (a * b - -0.1f);",
    ]


def test_loops_print_plainly_and_take_in_no_outside_work():
    builder, x = new_kernel("k", x=FLOAT)
    scale = builder.value(ops.SQRT, builder.load(element(builder, x, 0)))
    with builder.inside(Region(Value(UINT, "i"), Value(FLOAT, "sum"))) as body:
        builder.op(ops.CONTINUE, builder.add(body.arguments[1], scale))
    bounds = (constant(UINT, each) for each in (0, 8, 1))
    (total,) = builder.for_(body, *bounds, constant(FLOAT, 1), hints=ops.Loop(unroll=4))
    with builder.inside(Region(Value(FLOAT, "left"))) as body:
        with builder.when(builder.not_(builder.lt(2, body.arguments[0]))):
            builder.op(ops.BREAK, *body.arguments)
        builder.op(ops.CONTINUE, builder.div(body.arguments[0], 3))
    builder.store(element(builder, x, 1), *builder.loop(body, total))
    assert body_of(builder) == [
        "float t1 = ::sqrtf(kb::at<float>(x, 0u));",
        "float sum = 1.0f;",
        "#pragma unroll 4",
        "for (unsigned i = 0u; i < 8u; i++) {",
        "sum = sum + t1;",
        "}",
        "float left = sum;",
        "while (2.0f < left) {",
        "left = left / 3.0f;",
        "}",
        "kb::at<float>(x, 1u) = left;",
    ]


def test_arrays_are_not_copied_to_be_indexed():
    builder, x = new_kernel("k", x=INT)
    big, index = types.array(INT, 100), builder.named(builder.load(element(builder, x, 0)), "i")
    first, second = (builder.make(big, [constant(INT, each) for each in range(100)]) for _ in range(2))
    local = builder.load(builder.variable(big, "local", first))
    total = builder.add(builder.extract(local, index), builder.extract(local, builder.extract(second, index)))
    builder.store(element(builder, x, 1), total)
    assert body_of(builder)[-1].endswith("kb::add(local.at[i], local.at[slang::table.at[i]]);")
    assert code_for("cuda", module_of(builder)).text.count("98, 99") == 1


def test_a_small_kernel_includes_one_header():
    text = code_for("cuda", module_of(rotation_kernel())).text
    assert re.findall("#.*", text) == ["#include <kbuild/common/scalar.h>"]


def test_long_chains_print_in_bounded_lines():
    builder, x = new_kernel("k", x=FLOAT)
    value = builder.load(element(builder, x, 0))
    for step in range(5000):
        value = builder.value(ops.SIN, builder.add(value, step + 0.5))
    builder.store(element(builder, x, 0), value)
    assert max(map(len, body_of(builder))) < 200


def test_output_is_the_same_under_any_hash_seed(kernels):
    script = """
from pathlib import Path
from kbuild.compiler.files import Files
from kbuild.compiler.options import Options
from kbuild.compiler.pipeline import compile_source
for path in sorted(Path.cwd().glob("*.slang")):
    print(compile_source(path, Options(checked=True), Files(), "test")[:2])
"""
    environments = [{**os.environ, "PYTHONHASHSEED": seed} for seed in "12"]
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], env=each, cwd=kernels) for each in environments
    )
    assert b"__global__" in first
    assert first == second


def test_exponential_inlining_is_rejected():
    callee = Builder(Function("level", Region()))
    callee.op(ops.BARRIER)
    for _ in range(40):
        callee.op(ops.RETURN)
        inner, callee = callee.function, Builder(Function("level", Region()))
        callee.call(inner)
        callee.call(inner)
    callee.op(ops.RETURN)
    builder, _ = new_kernel("k", x=INT)
    builder.call(callee.function)
    with pytest.raises(UserError, match="`k` passes the limit of 200,000 operations"):
        code_for("cpu", module_of(builder))
