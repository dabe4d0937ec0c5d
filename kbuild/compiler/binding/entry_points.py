"""A manifest's entry point as a host function: check, compute, allocate, launch, and return the outputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from kbuild.compiler.analysis.access import TensorAccess
from kbuild.compiler.analysis.usage import Use
from kbuild.compiler.binding.arithmetic import Arithmetic
from kbuild.compiler.binding.defines import define_value
from kbuild.compiler.binding.expressions import AXES, Expression, Shape, tensor_in, unstarred
from kbuild.compiler.binding.plain_shapes import PlainShapes
from kbuild.compiler.binding.schemas import tensor_type_in
from kbuild.compiler.binding.shapes import ShapeFunction
from kbuild.compiler.indices.terms import FALSE, Launch
from kbuild.compiler.interface import Routine
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Constant, Function, FunctionKind, Region, Value, constant, zero
from kbuild.compiler.ir.types import (
    INT64,
    MAX_RANK,
    VOID,
    Field,
    Role,
    Scalar,
    Struct,
    Type,
    Vector,
    has_role,
)
from kbuild.compiler.options import EntryPoint, Located, Output
from kbuild.diagnostics import Diagnostic, Span, UserError, error, suggest

DEFAULT_BLOCKS = {0: (1, 1, 1), 1: (256, 1, 1), 2: (16, 16, 1), 3: (8, 8, 4)}
MAX_BLOCK = (1024, 1024, 64)
MAX_BLOCK_THREADS = 1024
MAX_DEPENDENCY_DEPTH = 12

_LAUNCH_NAMES = ("block", "grid")


def build_entry_point(
    entry_point: EntryPoint, kernel: Routine, callee: Function, defines: dict[str, str]
) -> tuple[Function, ShapeFunction]:
    builder = _EntryPointBuilder(entry_point, kernel, defines)
    function = builder.build(callee)
    given = [parameter.name or "" for parameter in function.parameters]
    return function, ShapeFunction(entry_point, kernel, builder.expressions, builder.default_block, given)


class _EntryPointBuilder:
    """Builds one entry point's host function.

    Outputs, bound parameters, the block and the grid may refer to each other, so each is computed on first use.
    """

    def __init__(self, entry_point: EntryPoint, kernel: Routine, defines: dict[str, str]) -> None:
        self.entry_point = entry_point
        self.kernel = kernel
        self.defines = defines
        self.types = {parameter.name: parameter.type for parameter in kernel.parameters}
        self.problems: list[Diagnostic] = []
        # The block and the grid are under "the block" and "the grid", which no parameter can be named.
        self.recipes: dict[str, Callable[[], Value]] = {"the block": self.block, "the grid": self.grid}
        self.pending: list[str] = []
        self.failed: set[str] = set()
        self.expressions: dict[Located, Expression] = {}
        self.shapes: dict[str, Shape] = {}  # of the outputs
        self.default_block = kernel.access.block_size or DEFAULT_BLOCKS[len(entry_point.threads or entry_point.grid)]
        for output in entry_point.outputs:
            self.declare(output.parameter, partial(self.allocate, output))
        for parameter, expression in entry_point.bind:
            self.declare(parameter, partial(self.bind, parameter, expression))
        self.recipes |= {name: partial(zero, type) for name, type in self.types.items() if type is kernel.positions}
        optional = {each.text for each in entry_point.optional}
        given = {name: types.optional(type) if name in optional else type for name, type in self.types.items()}
        self.values = {name: Value(type, name) for name, type in given.items() if name not in self.recipes}
        body = Region(*self.values.values())
        self.builder = Builder(Function(entry_point.name.text, body, kind=FunctionKind.HOST, exported=True))
        self.arithmetic = Arithmetic(self.builder)
        self.values |= {name: self.builder.extract(self.values[name], 0) for name in optional & self.values.keys()}

    def build(self, callee: Function) -> Function:
        builder = self.builder
        plain_shapes = PlainShapes(self.entry_point, self.kernel, self.arithmetic, self.values)
        plain_shapes.require_fixed_shapes()
        for condition in self.entry_point.require:
            with self.reporting():
                self.require(condition)
        for name in self.recipes:
            with self.reporting():
                self.computed(name, self.entry_point.name.span)
        names = [output.parameter.text for output in self.entry_point.outputs]
        for promise in self.entry_point.fully_written:
            with self.reporting():
                self.check_promise(promise, names)
        if self.problems:
            raise UserError(*self.problems)
        plain_shapes.require_whole_rows(self.shapes, [self.expressions[each] for each in self.entry_point.require])
        grid, block = (builder.members(self.values[name]) for name in ("the grid", "the block"))
        launch = Launch(grid, block, [self.values[each.name or ""] for each in callee.parameters])
        results = [tensor_in(builder, self.values[name]) for name in names]
        for name, result in zip(names, results, strict=True):
            if all(promise.text != name for promise in self.entry_point.fully_written):
                access = self.access(name)
                is_written = FALSE if access.usage.loaded else self.kernel.covers.get(access.path, FALSE)
                with builder.when(builder.not_(launch.compute(builder, is_written))):
                    builder.op(ops.ZERO_FILL, result)
        builder.op(ops.DISPATCH, *grid, *block, *launch.arguments, attribute=callee)
        if len(results) > 1:
            fields = tuple(Field(name, result.type) for name, result in zip(names, results, strict=True))
            results = [builder.make(Struct(f"({', '.join(field.type.name for field in fields)})", fields), results)]
        builder.function.result = results[0].type if results else VOID
        builder.op(ops.RETURN, *results)
        return builder.function

    @contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except UserError as problem:
            self.problems += problem.diagnostics

    def declare(self, parameter: Located, recipe: Callable[[], Value]) -> None:
        name = parameter.text
        if name not in self.types:
            help = suggest(name, self.types) or f"its parameters are {', '.join(self.types) or 'none'}"
            self.problems.append(
                Diagnostic(f"kernel `{self.kernel.name}` has no parameter `{name}`", parameter.span, help)
            )
        elif name in self.recipes:
            self.problems.append(Diagnostic(f"`{name}` is both an output and bound", parameter.span))
        else:
            self.recipes[name] = recipe

    def access(self, name: str) -> TensorAccess:
        return next(tensor for tensor in self.kernel.access.tensors if tensor.name == name)

    # What expressions can name.

    def computed(self, name: str, span: Span) -> Value:
        if name in self.failed:
            raise UserError()  # already reported
        if name in self.pending:
            cycle = " -> ".join([*self.pending[self.pending.index(name) :], name])
            raise error(f"{name if ' ' in name else f'`{name}`'} depends on itself: {cycle}", span)
        if name not in self.values:
            if len(self.pending) >= MAX_DEPENDENCY_DEPTH:
                raise error(
                    f"values wait on one another more than {MAX_DEPENDENCY_DEPTH} deep",
                    span,
                    "list each after those that it uses",
                )
            self.pending.append(name)
            try:
                self.values[name] = self.builder.named(self.recipes[name](), name)
            except UserError:
                self.failed.add(name)
                raise
            finally:
                self.pending.pop()
        return self.values[name]

    def lookup(self, name: str, span: Span) -> Value:
        if name in self.types:
            return self.computed(name, span)
        if name in self.defines:
            return define_value(name, self.defines[name], span)
        if name in _LAUNCH_NAMES:
            raise error(f"`{name}` needs an axis", span, f"write `{name}.x`, `{name}.y` or `{name}.z`")
        help = suggest(name, [*self.types, *self.defines, *_LAUNCH_NAMES])
        raise error(f"`{name}` is neither a parameter of kernel `{self.kernel.name}` nor a define", span, help)

    def launch_size(self, name: str, axis: int, span: Span) -> Value | None:
        shadow = self.types.get(name)
        has_axes = isinstance(shadow, Vector) or (isinstance(shadow, Struct) and shadow.role is Role.PLAIN)
        if name not in _LAUNCH_NAMES or has_axes:
            return None
        return self.builder.extract(self.computed(f"the {name}", span), axis)

    def expression(self, located: Located) -> Expression:
        self.expressions[located] = Expression(located, self.arithmetic, self)
        return self.expressions[located]

    # The manifest's keys.

    def check_promise(self, promise: Located, outputs: list[str]) -> None:
        name = promise.text
        if name not in outputs:
            raise error(f"`{name}` is not one of this entry point's outputs", promise.span, suggest(name, outputs))
        if name in self.values and Use.STORE not in self.access(name).usage.use:
            raise error(f"kernel `{self.kernel.name}` never stores to `{name}`, so it needs its zeros", promise.span)

    def require(self, condition: Located) -> None:
        expression = self.expression(condition)
        holds = self.arithmetic.truth(expression.number())
        inputs, values = expression.inputs()
        message = f"{expression.place.quoted} is required, but " + (inputs or "it is false")
        self.arithmetic.require(holds, condition.span, message, *values)

    def sizes(self, listed: tuple[Located, ...], what: str, lowest: int = 0) -> list[Value]:
        sizes = []
        for located in listed:
            with self.reporting():
                expression = self.expression(located)
                size = expression.integer()
                self.require_at_least(size, lowest, located.span, f"{what} {expression.place.quoted}")
                sizes.append(size)
        if len(sizes) < len(listed):
            raise UserError()
        return sizes

    def require_at_least(self, size: Value, lowest: int, span: Span, subject: str) -> None:
        rule = "must be positive" if lowest else "must not be negative"
        self.arithmetic.require(self.builder.lt(lowest - 1, size), span, f"{subject} {rule}, but is {{}}", size)

    def extent(self, sizes: list[Value]) -> Value:
        return self.builder.make(types.vector(INT64, 3), sizes + [constant(INT64, 1)] * (3 - len(sizes)))

    def block(self) -> Value:
        entry_point = self.entry_point
        if not entry_point.block:
            return self.extent([constant(INT64, size) for size in self.default_block])
        sizes = self.sizes(entry_point.block, "the block size", lowest=1)
        known = [int(self.arithmetic.evaluator.evaluate(size) or 1) for size in sizes]
        threads = math.prod(known)
        if threads > MAX_BLOCK_THREADS:
            span = entry_point.block[0].span.to(entry_point.block[-1].span)
            raise error(f"this block has {threads} threads, and the limit is {MAX_BLOCK_THREADS}", span)
        for size, limit, axis, located in zip(known, MAX_BLOCK, AXES, entry_point.block, strict=False):
            if size > limit:
                raise error(f"a block's size in {axis} is limited to {limit}, but this is {size}", located.span)
        return self.extent(sizes)

    def grid(self) -> Value:
        entry_point = self.entry_point
        if entry_point.grid or not entry_point.threads:  # a plain function's is for one position
            return self.extent(self.sizes(entry_point.grid, "the grid size"))
        threads = self.sizes(entry_point.threads, "the thread count")
        block = self.builder.members(self.computed("the block", entry_point.threads[0].span))
        return self.extent([self.builder.ceildiv(*pair) for pair in zip(threads, block, strict=False)])

    def bind(self, parameter: Located, located: Located) -> Value:
        builder, name, type = self.builder, parameter.text, self.types[parameter.text]
        takes_tensors = has_role(type, Role.TENSOR_OR_NUMBER)
        scalar = types.member_types(type)[-1] if takes_tensors or has_role(type, Role.ENUM) else type
        if not isinstance(scalar, Scalar):
            raise error(f"`{name}` is a {type}, but only a scalar can be bound", parameter.span)
        expression = self.expression(located)
        if scalar.is_integer:
            subject = f"`{name}` is bound to {expression.place.quoted}, which"
            value = self.arithmetic.fitted(expression.whole_number(), scalar, located.span, subject)
        else:
            value = self.arithmetic.cast(expression.number(), scalar)
        return value if scalar is type else builder.make(type, [*map(zero, types.member_types(type)[:-1]), value])

    def allocate(self, output: Output) -> Value:
        builder, name = self.builder, output.parameter.text
        type = self.types[name]
        tensor_type = tensor_type_in(type)
        if tensor_type is None:
            raise error(
                f"`{name}` is a {type}, but an output must be a tensor",
                output.parameter.span,
                "to compute a scalar, use `bind`",
            )
        # Whether it needs zeros may depend on the grid, which may depend on it.
        part, shape = self.kernel.slices.get(name), self.output_shape(output)
        self.shapes[name] = shape
        allocation = ops.Allocation(tensor_type.element, zeroed=False, is_shared=part is not None and part.rank is None)
        if part and part.rank is not None:
            function = self.entry_point.kernel.text
            message = f"`{name}` is given rank {{}} at each position, but `{function}` uses it with rank {part.rank}"
            self.arithmetic.require(builder.eq(shape.rank, part.rank), output.parameter.span, message, shape.rank)
        if shape.tensor:
            tensor = builder.value(ops.ALLOCATE_LIKE, shape.tensor, attribute=allocation)
        elif not isinstance(shape.rank, Constant):
            tensor = builder.value(ops.ALLOCATE_SHAPE, shape.rank, *shape.sizes, attribute=allocation)
        else:
            sizes = self.fitted_sizes(output.parameter, tensor_type.element, list(shape.sizes))
            tensor = builder.value(ops.ALLOCATE, *sizes, attribute=allocation)
        return tensor if type is tensor_type else builder.make(type, [tensor, *map(zero, types.member_types(type)[1:])])

    def output_shape(self, output: Output) -> Shape:
        what = f"`{output.parameter.text}`'s size"
        if isinstance(output.shape, Located):
            return self.shape(output.shape, what)
        if not any(map(unstarred, output.shape)):
            return Shape(constant(INT64, len(output.shape)), tuple(self.sizes(output.shape, what)))
        parts = [
            self.shape(whole, what)
            if (whole := unstarred(each))
            else Shape(constant(INT64, 1), tuple(self.sizes((each,), what)))
            for each in output.shape
        ]
        return self.expressions[next(filter(None, map(unstarred, output.shape)))].joined(parts)

    def shape(self, located: Located, what: str) -> Shape:
        expression = self.expression(located)
        shape = expression.shape()
        for size in () if shape.tensor else shape.sizes:
            self.require_at_least(size, 0, located.span, f"{what} in {expression.place.quoted}")
        return shape

    def fitted_sizes(self, parameter: Located, element: Type, sizes: list[Value]) -> list[Value]:
        """An output's sizes, without a vector element's, checked against the kernel's subscripts."""
        name, span, rank = parameter.text, parameter.span, len(sizes)
        if rank > MAX_RANK:
            raise error(f"`{name}` has {rank} dimensions, and the limit is {MAX_RANK}", span)
        if isinstance(element, Vector):
            last = sizes.pop() if sizes else constant(INT64, 0)
            message = f"`{name}`'s elements are {element}, so its last size must be {element.length}, but is {{}}"
            self.arithmetic.require(self.builder.eq(last, element.length), span, message, last)
        usage = self.access(name).usage
        counts = usage.subscript_counts if Use.RANK in usage.use else usage.subscript_counts[-1:]
        known = [self.arithmetic.evaluator.evaluate(size) for size in sizes]

        def may_fit(count: int) -> bool:
            return Use.ESCAPE in usage.use or all(size in (1, None) for size in known[count:])

        if counts and not any(map(may_fit, counts)):
            wanted = counts[-1] + 1 if isinstance(element, Vector) else counts[-1]
            raise error(
                f"`{name}` is given rank {rank}, but kernel `{self.kernel.name}` uses it with rank {wanted}", span
            )
        return sizes
