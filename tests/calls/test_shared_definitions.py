"""The constants and structs that Python and the C++ runtime both spell out are the same in each.

One run of the C++ compiler checks them all, as a `static_assert` for each.
"""

import re
import struct
import subprocess

from kbuild import runtime
from kbuild.compiler.binding import entry_points
from kbuild.compiler.bounds import verdict
from kbuild.compiler.indices.ranges import MAX_BLOCK, MAX_THREADS
from kbuild.compiler.ir import positions, types
from kbuild.compiler.ir.types import WARP
from kbuild.compiler.lowering.cpu import MAX_GROUPS
from kbuild.compiler.native.packing import PARAMETER_ALIGNMENT, Move
from kbuild.compiler.optimise.cuda.bundles import MAX_PARAMETER_BYTES
from kbuild.compiler.optimise.cuda.combine import _MAX_CONSTANT
from kbuild.compiler.optimise.cuda.geometry import WARPS
from kbuild.compiler.optimise.cuda.replicas import Sharing
from kbuild.compiler.passes import fission
from kbuild.compiler.targets.cfamily.device import DeviceVariant, TensorLayout
from kbuild.compiler.targets.host.tables import dtype
from kbuild.runtime.glue import bridge, derivatives, driver, errors, faults, probes, unsigned
from kbuild.toolchain.cxx import python_headers

PRELUDE = """
#include "launch.cpp"
#include "common.cpp"
#include <stddef.h>
using namespace kb;
using namespace kb::host;
constexpr bool same(Dim3 one, Dim3 other) { return one.x == other.x && one.y == other.y && one.z == other.z; }
"""


def dim3(sizes):
    return f"Dim3{{{', '.join(map(str, sizes))}}}"


def limits():
    for known in (types.MAX_RANK, errors.MAX_RANK):
        yield f"max_rank == {known}"
    for module in (entry_points, errors):
        yield f"max_block_threads == {module.MAX_BLOCK_THREADS}"
        yield f"same(max_block, {dim3(module.MAX_BLOCK)})"
    yield f"same(max_grid, {dim3(errors.MAX_GRID)})"
    yield f"max_block_threads == {MAX_BLOCK}"
    yield f"max_block_threads <= {fission._SPILL_LENGTH}"
    yield f"max_block_threads == 8 * {MAX_GROUPS}"
    yield f"most_tensor_bytes == {MAX_THREADS}"
    yield f"most_tensor_bytes + {_MAX_CONSTANT} < 1ll << 31"
    yield f"same(tiled_block, {dim3([WARP, WARPS, 1])})"
    yield f"max_launch_dimensions == {positions.MAX_DIMENSIONS}"
    yield f"most_parameter_bytes == {MAX_PARAMETER_BYTES}"
    yield f"bare_alignment == {PARAMETER_ALIGNMENT}"


def codes():
    yield f"cpu_device == {bridge.CPU}"
    yield f"Fault::out_of_bounds == {faults._OUT_OF_BOUNDS} && Fault::race == {faults._RACE}"
    yield f"unproved == {verdict.UNPROVED} && doubtful == {verdict.DOUBTFUL} && proved == {verdict.PROVED}"
    yield f"Route::saved == {derivatives._SAVED} && Route::incoming == {derivatives._INCOMING}"
    yield f"Route::source == {derivatives._SOURCE}"
    yield f"int(DType::uint64) == {unsigned._UINT64}"
    by_name = {str(each): code for code, each in bridge.DTYPES.items()}
    for scalar in types.SCALARS:
        yield f"int({dtype(scalar)}) == {by_name[f'torch.{scalar.dtype}']}"
        yield f"int({dtype(scalar)}) >> 8 == {8 * types.layout(scalar).size}"


def packed(name, layout, fields):
    """That a `struct` format reads these fields, which each take one of its letters but for padding."""
    pieces = [found for found in re.finditer(r"\d*[a-z]", layout, re.I) if not found[0].endswith("x")]
    for field, piece in zip(fields, pieces, strict=True):
        yield f"offsetof({name}, {field}) == {struct.calcsize(layout[: piece.start()])}"
        yield f"sizeof({name}::{field}) == {struct.calcsize('<' + piece[0])}"
    yield f"sizeof({name}) == {struct.calcsize(layout)}"


def layouts():
    view = types.layout(types.tensor(types.FLOAT))
    yield f"sizeof(View) == {view.size} && alignof(View) == {view.alignment}"
    yield "offsetof(View, data) == 0"  # a bare kernel's pointer is copied from there
    launch = positions.Positions()
    yield f"sizeof(Positions) == {types.layout(launch).size}"
    yield from (
        f"offsetof(Positions, {each.name}) == {at}"
        for each, at in zip(launch.fields, types.layout(launch).offsets, strict=True)
    )
    yield from packed("Window", "<12s12s", ["first", "grid"])
    yield from packed("Item", "<II", ["first_block", "count"])
    fields = "kind site index size block thread other_thread other_site"
    yield from packed("Fault", faults._FAULT.format, fields.split())
    yield from packed("SiteText", driver._SITE_TEXT.format, ["file", "fact", "line", "is_about_types"])
    yield f"sizeof(View) == {probes._VIEW.size} && offsetof(View, rank) == {probes._VIEW.size - 8}"
    yield from packed("Route", "<BB", ["origin", "position"])


def field_orders():
    """Python prints these tuples as initialisers, so C++ must declare their fields in the same order, and no more."""
    variant = (
        *DeviceVariant._fields[:1],
        "loaded",
        "tensor_count",
        "tensors",
        "fold",
        *DeviceVariant._fields[2:],
        "bundled",
    )
    listed = {each.__name__: each._fields for each in (Sharing, TensorLayout, Move)} | {"Variant": variant}
    for name, fields in listed.items():
        same_places = " && ".join(f"(void*)&{field} == &value.{field}" for field in fields)
        yield f"[] {{ {name} value{{}}; auto& [{', '.join(fields)}] = value; return {same_places}; }}()"


def failures(conditions):
    """What the compiler says of those that are false."""
    text = PRELUDE + "".join(f'static_assert({each}, "{each}");\n' for each in conditions)
    folders = [runtime.INCLUDE_DIR, runtime.sources("stable")[0].parent, python_headers()]
    command = ["g++", "-std=c++17", "-fsyntax-only", *(f"-I{folder}" for folder in folders), "-xc++", "-"]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    return [line.partition("error: ")[2] for line in done.stderr.splitlines() if "error: " in line]


def test_python_and_the_runtime_agree():
    wrong = "max_rank == 0"  # shows that the check can fail
    found = failures([*limits(), *codes(), *layouts(), *field_orders(), wrong])
    assert len(found) == 1 and wrong in found[0], found
