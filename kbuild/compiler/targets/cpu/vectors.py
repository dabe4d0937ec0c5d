"""A vectorised kernel as C++: the test of its conditions, a worker's private sums, and the loop over its groups."""

from __future__ import annotations

from collections.abc import Iterator

from kbuild.compiler.analysis.paths import TensorPath
from kbuild.compiler.indices.launch import MAX_THREADS
from kbuild.compiler.indices.terms import TRUE, Term, as_function
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Function, Op, pointee
from kbuild.compiler.ir.types import Struct, Type
from kbuild.compiler.lowering.cpu import MAX_GROUPS
from kbuild.compiler.optimise.cpu.native import SYNC_POINT, Call, Wave
from kbuild.compiler.optimise.cpu.scalarise import ADDRESS
from kbuild.compiler.optimise.cpu.vectorise import Vectorised
from kbuild.compiler.passes.fission import BlockProgram, SyncPoint
from kbuild.compiler.targets.cfamily.syntax import (
    BINARY_PRECEDENCE,
    Expression,
    address_of,
    binary,
    call,
    literal,
    unary,
)
from kbuild.compiler.targets.cpu.printer import KERNEL_PARAMETERS, BlockRun, CpuPrinter, indented

_FIRST_THREAD = "kb::Thread thread = kb::first_thread(swapped, first);"


class VectorPrinter(CpuPrinter):
    each = "kb::simd::each_group(thread, width"
    waiting = "kb::simd::waiting"
    stopping_check = "kb::report_index"  # a `return` follows it

    def expression(self, op: Op) -> Expression:
        if op.kind is ADDRESS:
            return call(f"const_cast<{self.type(op.result.type)}>", [address_of(self.place(op.operands[0]))])
        if not isinstance(op.attribute, Call):
            return super().expression(op)
        name, operands = op.attribute.name, self.operands(op)
        if name in BINARY_PRECEDENCE or name == "~":
            return unary(name, *operands) if len(operands) == 1 else binary(operands[0], name, operands[1])
        self.include(op.attribute.header)
        scope = "" if "::" in name or name.startswith("KB_") else "kb::simd::"
        return call(self.instantiated(scope + name, op.attribute.arguments), operands)

    def sync_point(self, step: SyncPoint, run: BlockRun, waiting: str) -> str:
        if step.op.kind is ops.BARRIER:
            return "// barrier"
        wave: Wave = step.op.attribute
        assert step.mask is not None
        fields = zip((*step.results, *step.operands), wave.scalars, strict=True)
        arrays = [f"reinterpret_cast<{self.type(type)}*>({run.arrays[field]})" for field, type in fields]
        masks = arrays.pop(1) if wave.has_masks else "nullptr"
        function = self.wave_function(f"kb::simd::{wave.name}", wave.combiner)
        present = f"{waiting}.with({run.arrays[step.mask]})"
        return f"{call(function, [present, masks, *arrays])};"

    def kernel(
        self, kernel: Function, vectorised: Vectorised, block_program: BlockProgram | None, symbol: str
    ) -> list[str]:
        """The lines of a `kb::VectorKernel`."""
        self.include("cpu/simd_launch.h")
        self.include("cpu/simd_arithmetic.h")
        function, record, form = vectorised.function, self.argument_record(kernel), vectorised.schedule.form
        reaches = {path: f"reach{index}" for index, path in enumerate(form.uses)}
        lines = [f"const auto& given = *static_cast<const {self.type(record)}*>(launch.arguments);"]
        for path, use in form.uses.items():
            size = types.layout(use.type.element).alignment
            lines.append(f"const auto {reaches[path]} = kb::simd::reach(given{self._member_at(record, path)}, {size});")
        if vectorised.condition != TRUE:
            lines.append(f"if (!{self._evaluated(vectorised.condition, 'launch', record)}) return false;")
        lines.append("kb::CpuLaunch spread = launch;")
        for axis, threads in form.facts.threads.items():
            count = self._evaluated(threads, "launch", record)
            lines.append(f"kb::simd::spread(spread, &kb::Dim3::{'xyz'[axis]}, {count});")
        lines += [f"if (!{condition}) return false;" for condition in _conditions(vectorised, reaches)]
        own, extra = [f"arguments.{name}" for name in self.declarations.fields(record)], ["!launch.queue"]
        pointers = function.parameters[len(function.parameters) - len(vectorised.sums) :]
        for index, (summed, pointer) in enumerate(zip(vectorised.sums, pointers, strict=True)):
            self.include("cpu/simd_sums.h")
            how = f"/* uniform */ {summed.uniform}, /* scattered */ {summed.scattered}".lower()
            lines.append(f"{self.type(pointee(pointer))} sums{index}(launch, {reaches[summed.path]}, {how});")
            extra.append(f"&sums{index}")
        lines += [
            f"const kb::CpuLaunch swapped = kb::simd::swapped(spread, &kb::Dim3::{'xyz'[vectorised.schedule.axis]});",
            "auto arguments = given;",
            *self._copy_along_rows(vectorised, record, reaches, own, extra),
        ]
        if vectorised.is_across_threads:
            lines += [
                f"if (!{_has_neighbours(vectorised)}) return false;",
                f"auto run = [&](const {self.type(record)}& arguments) KB_IN_PLACE {{",
                *indented(self._blocks(vectorised, block_program, [*own, "width", *extra])),
                "};",
                *self._second_copy(vectorised, record, own, extra),
                "run(arguments);",
            ]
        lines.append(f"return {literal(vectorised.is_across_threads)};")
        return [f'extern "C" bool KB_FOR_THIS_PROCESSOR({symbol})({KERNEL_PARAMETERS}) {{', *indented(lines), "}", ""]

    def _evaluated(self, term: Term, launch: str, record: Struct) -> str:
        extents = [f"{launch}.{extent}.{axis}" for extent in ("grid", "block") for axis in "xyz"]
        arguments = [f"given.{name}" for name in self.declarations.fields(record)]
        return self.call_expression(as_function(term, types.member_types(record)), extents + arguments).text

    def _dense(
        self, vectorised: Vectorised, dimensions: list[tuple[TensorPath, int]], record: Struct
    ) -> tuple[list[str], list[str]]:
        """The tests that they are contiguous, and assignments of those strides for the C++ compiler to fold."""
        tests, assignments = [], []
        for path, dimension in dimensions:
            tensor = self._member_at(record, path)
            size = types.layout(vectorised.schedule.form.uses[path].type.element).size
            tests.append(f"kb::simd::has_stride(given{tensor}, {dimension}, {size})")
            assignments.append(f"arguments{tensor}.stride[{dimension}] = {size};")
        return tests, assignments

    def _copy_along_rows(
        self, vectorised: Vectorised, record: Struct, reaches: dict[TensorPath, str], own: list[str], extra: list[str]
    ) -> list[str]:
        if (rows := vectorised.along_rows) is None:
            return []
        tests, body = self._dense(vectorised, rows.dense, record)
        tests += [self._evaluated(rows.condition, "swapped", record), *_are_apart(rows.apart, reaches)]
        row = self.call_expression(rows.function, [*own, "x", "kb::simd::lanes", "kb::simd::lanes", *extra])
        each = f"kb::simd::each_thread(thread, width, [&](unsigned x) KB_IN_PLACE {{ {row}; }});"
        body += [_FIRST_THREAD, *_each_block(vectorised, [each]), "return true;"]
        return [f"if ({' && '.join(tests)}) {{", *indented(body), "}"]

    def _second_copy(self, vectorised: Vectorised, record: Struct, own: list[str], extra: list[str]) -> list[str]:
        """The lines that run the copy for dense tensors."""
        tests, body = self._dense(vectorised, vectorised.dense, record)
        segments = vectorised.segments
        if segments:
            tests.append(self._evaluated(segments.are_long, "swapped", record))
            start = f"[&]() KB_IN_PLACE {{ return {self.call_expression(segments.start, own)}; }}"
            group = self.call_expression(segments.kernel, [*own, "segment", "end", *extra])
            each = [
                f"kb::simd::each_segment(thread, width, {start},",
                f"    [&](const auto& segment, unsigned end) KB_IN_PLACE {{ {group}; }});",
            ]
            body = [_FIRST_THREAD, *body, *_each_block(vectorised, each)]
        else:
            body.append("run(arguments);")
        return [f"if ({' && '.join(tests)}) {{", *indented([*body, "return true;"]), "}"] if tests else []

    def _blocks(self, vectorised: Vectorised, block_program: BlockProgram | None, arguments: list[str]) -> list[str]:
        function, lines, heap = vectorised.function, [_FIRST_THREAD], {}
        if any(op.kind is ops.SHARED for op in function.body.walk()):
            heap["thread.shared"] = f"kb::allocate_zeroed<{self.type(self.shared)}>()"
        if block_program:
            lines.append(f"{self.type(block_program.spills)}* spills;")
            heap["spills"] = f"kb::simd::allocate_lanes<{self.type(block_program.spills)}>()"
            self.include("cpu/simd_waves.h")
            block = self.scheduled(block_program, arguments)
        else:
            block = [f"{self.each}, [&]() KB_IN_PLACE {{ {self.call_expression(function, arguments)}; }});"]
        return lines + self.with_heap(heap, _each_block(vectorised, block))

    def _member_at(self, whole: Type, path: TensorPath) -> str:
        text = ""
        for index in path:
            text += f".{self.declarations.fields(whole)[index]}" if isinstance(whole, Struct) else f".at[{index}]"
            whole = types.member_type(whole, index)
        return text


def _each_block(vectorised: Vectorised, block: list[str]) -> list[str]:
    each_block = f"kb::simd::each_block<{vectorised.schedule.joined_width}>"
    return [f"{each_block}(swapped, first, last, thread, [&](unsigned width) KB_IN_PLACE {{", *indented(block), "});"]


def _conditions(vectorised: Vectorised, reaches: dict[TensorPath, str]) -> Iterator[str]:
    """The C++ conditions for running vectorised. Each holds or fails for a whole launch, so its workers agree."""
    kinds = {op.kind for op in vectorised.function.body.walk()}
    yield f"kb::simd::threads_are_at_most(spread, {MAX_THREADS})"
    for axis in sorted(vectorised.schedule.flat_axes):
        yield f"(launch.grid.{'xyz'[axis]} == 1 && launch.block.{'xyz'[axis]} == 1)"
    if SYNC_POINT in kinds or ops.BARRIER in kinds:
        yield f"(kb::simd::group_count(launch.block) <= {MAX_GROUPS})"
    if SYNC_POINT in kinds:
        yield "kb::simd::groups_fill_warps(launch.block)"
    yield from (f"kb::simd::small({reach})" for reach in reaches.values())
    yield from _are_apart(vectorised.apart, reaches)


def _has_neighbours(vectorised: Vectorised) -> str:
    along = "xyz"[vectorised.schedule.axis]
    return f"(spread.block.{along} > 1{f' || launch.grid.{along} > 1' if vectorised.schedule.joined_width else ''})"


def _are_apart(pairs: dict[tuple[TensorPath, TensorPath], bool], reaches: dict[TensorPath, str]) -> Iterator[str]:
    for (one, other), may_be_same in pairs.items():
        yield f"kb::simd::{'apart_or_same' if may_be_same else 'apart'}({reaches[one]}, {reaches[other]})"
