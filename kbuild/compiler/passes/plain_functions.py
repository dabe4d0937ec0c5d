"""Gives each plain function that an entry point names a kernel, which runs it for one position.

    float f(float x, uniform float a)      ->      kernel f(x: tensor or number, a, result: tensor, positions) {
                                                       result[0] = f(x is a tensor ? x[0] : x, a) }

Derivatives, bounds and the shapes of outputs are all worked out on that kernel, so they see one position's slices.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from kbuild.compiler.analysis.access import AccessAnalysis, TensorAccess, tensors_among
from kbuild.compiler.analysis.provenance import holds_tensor
from kbuild.compiler.analysis.usage import Usage, Use
from kbuild.compiler.ir import calculus, ops, types
from kbuild.compiler.ir.aggregates import is_long_array
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.nodes import Calculus, Function, FunctionKind, Module, Region, Value, constant, pointee, zero
from kbuild.compiler.ir.positions import Positions, Slice, positions_of
from kbuild.compiler.ir.rewriter import reachable
from kbuild.compiler.ir.types import (
    INT64,
    MAX_RANK,
    UINT,
    UINT64,
    VOID,
    Derivative,
    Field,
    Role,
    Scalar,
    Sequence,
    Struct,
    Tensor,
    Type,
    Vector,
    has_role,
)
from kbuild.compiler.options import TANGENT, declared_name
from kbuild.diagnostics import UserError, error

MAX_SLICE_RANK = MAX_RANK - 1
_SEED = Slice(1, (2,), "Random")  # a key, and the key plus the number of the first position


def add_kernels(module: Module) -> Module:
    """The module with a kernel exported in the place of each plain function."""
    plain = [each for each in module.functions if each.exported and each.kind is FunctionKind.HELPER]
    kernels = [_KernelBuilder(function).build() for function in plain]
    for function in plain:
        function.exported = False
    differentiable = [kernel for kernel in kernels if kernel.calculus and kernel.calculus.automatic]
    return replace(module, functions=module.functions + kernels, differentiable=module.differentiable + differentiable)


class _KernelBuilder:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.described = calculus.calculus_of(function)
        self.positions = Positions()
        self.parameters: list[Value] = []
        self.leaves: list[Slice] = []  # for each tensor so far, gradients too
        self.builder = Builder(Function(function.name, Region(), kind=FunctionKind.KERNEL, exported=True))
        self.builder.span = function.span

    def build(self) -> Function:
        function, builder, described = self.function, self.builder, self.described
        result = None if function.result is VOID else self._output("result", function.result, described.result)
        arguments, written = [], []
        holder: Value | None
        for parameter, mode, fate in zip(function.parameters, described.modes, described.parameters, strict=True):
            name, type = parameter.name or "_", parameter.type if mode == "in" else pointee(parameter)
            if mode == "out":
                holder, value = self._output(name, type, fate), zero(type)
            else:
                holder, value = self._input(name, type, mode, fate)
            arguments.append(value if mode == "in" else builder.variable(type, name, value))
            if mode != "in" and holder:
                written.append((holder, arguments[-1]))
        returned = builder.call(function, *arguments)
        if result:
            self._store(result, returned[0], [])
        for holder, variable in written:
            self._store(holder, builder.load(variable), [])
        builder.op(ops.RETURN)
        return self._finished()

    def _finished(self) -> Function:
        kernel, function = self.builder.function, self.function
        self._declare(self._unused_name("positions"), self.positions)
        tensors = tensors_among([Field("", each.type) for each in self.parameters])
        self.positions.slices = {each.path: leaf for each, leaf in zip(tensors, self.leaves, strict=True)}
        # A function that only updates its arguments in place has no derivative that an operator could use.
        receivers = [each for each in tensors if each.is_gradient and self._may_be_output(each)]
        size = len(self.parameters)
        is_automatic = self.described.differentiable and bool(receivers)
        kernel.calculus = Calculus(("in",) * size, (Derivative.DROPPED,) * size, Derivative.LOST, is_automatic)
        kernel.body.arguments = tuple(self.parameters)
        kernel.span, kernel.doc, kernel.defaults = function.span, function.doc, function.defaults
        return kernel

    def _may_be_output(self, tensor: TensorAccess) -> bool:
        is_view = self.positions.slices[tensor.path].shape is None
        return is_view or self.parameters[tensor.path[0]].name in self.positions.results

    def _declare(self, name: str, type: Type) -> Value:
        self.parameters.append(Value(type, name))
        return self.parameters[-1]

    def _unused_name(self, name: str) -> str:
        taken = {each.name for each in (*self.function.parameters, *self.parameters)}
        return next(each for each in (name + "_" * length for length in count()) if each not in taken)

    def _error(self, name: str, problem: str, help: str | None = None) -> UserError:
        return error(f"`{name}` of the plain function `{self.function.name}` {problem}", self.function.span, help)

    # The kernel's parameters.

    def _input(self, name: str, type: Type, mode: str, fate: Derivative) -> tuple[Value | None, Value]:
        """The kernel's parameter, if the function can write to it; and the value that the function gets."""
        if has_role(type, Role.RANDOM):
            return None, self._generator(name, type)
        if name in self.function.uniform:
            if mode != "in":
                raise self._error(name, "cannot be both `uniform` and `inout`", "each position would change it")
            self.leaves += [Slice(None)] * len(tensors_among([Field(name, type)]))
            return None, self._declare(name, type)
        if mode == "inout":
            fate = Derivative.LOST
        earlier = len(self.leaves)
        holder = self._declare(name, self._holder_type(name, type, type, (), fate, takes_numbers=mode == "in"))
        if self.function.defaults.get(name) is not None and any(each.shape for each in self.leaves[earlier:]):
            raise self._error(
                name, "has a default, but only a tensor can stand for it", "mark it `uniform`, or `Optional`"
            )
        return holder, self._load(holder, type, [])

    def _generator(self, name: str, type: Type) -> Value:
        if self.positions.seed:
            raise self._error(name, "is a second `Random`", "draw all the numbers from one")
        builder, seed = self.builder, self._declare(name, types.tensor(INT64))
        self.positions.seed = name
        self.leaves.append(_SEED)
        key, first = (builder.load(builder.value(ops.TENSOR_ELEMENT, seed, constant(UINT, at))) for at in range(2))
        position = builder.add(builder.sub(first, key), builder.value(ops.POSITION))
        return builder.make(type, [builder.cast(key, UINT64), builder.cast(position, UINT64), constant(UINT, 0)])

    def _output(self, name: str, type: Type, fate: Derivative) -> Value:
        """A holder of which each tensor is a parameter of its own, since each is an output of the operator."""
        if holds_tensor(type) or any(has_role(part, Role.OPTIONAL) for part in types.contained_types(type)):
            help = "for a row of results, take a tensor view with no `out`, and give its shape in `outputs`"
            raise self._error(name, f"is a {type}, but only numbers and structs of them can be returned", help)

        def declared(name: str, holder: Type, is_own_name: bool) -> Value:
            if has_role(holder, Role.PLAIN):
                assert isinstance(holder, Struct)
                fields = [declared(f"{name}_{field.name}", field.type, False) for field in holder.fields]
                return self.builder.make(holder, fields)
            self.positions.results.append(name if is_own_name else self._unused_name(name))
            return self._declare(self.positions.results[-1], holder)

        is_parameter = bool(self.parameters) or self.function.result is VOID
        return declared(name, self._holder_type(name, type, type, (), fate, takes_numbers=False), is_parameter)

    def _holder_type(
        self, name: str, type: Type, whole: Type, shape: tuple[int, ...], fate: Derivative, takes_numbers: bool
    ) -> Type:
        """The type that holds a `type` for every position. `shape` has the lengths of the arrays around it."""

        def inner(member: Type, fate: Derivative = fate) -> Type:
            return self._holder_type(name, member, whole if shape else member, shape, fate, takes_numbers)

        if isinstance(type, Tensor) or has_role(type, Role.DIFF_TENSOR):
            self.leaves += [Slice(0)] * len(tensors_among([Field(name, type)]))
            return type
        if isinstance(type, Scalar) or has_role(type, Role.ENUM):
            return self._leaf_type(name, type, Slice(len(shape), shape, whole.name, fate), takes_numbers and not shape)
        if isinstance(type, Sequence) and holds_tensor(type):
            elements = [inner(type.element) for _ in range(type.length)]
            return types.array(elements[0], type.length)
        if isinstance(type, Sequence):
            return self._holder_type(name, type.element, whole, (*shape, type.length), fate, takes_numbers)
        if has_role(type, Role.OPTIONAL) and takes_numbers and not shape:
            return types.optional(inner(types.member_type(type, 0)))
        if isinstance(type, Struct) and type.role is Role.PLAIN:
            is_carried = fate is Derivative.CARRIED
            fields = [
                each._replace(type=inner(each.type, each.derivative if is_carried else fate)) for each in type.fields
            ]
            return Struct(
                type.name, tuple(Field(each.name, each.type) for each in fields), python_name=type.python_name
            )
        raise self._error(name, f"holds a {type}, which no tensor can stand for there")

    def _leaf_type(self, name: str, type: Type, leaf: Slice, takes_numbers: bool) -> Type:
        if len(leaf.shape or ()) > MAX_SLICE_RANK:
            raise self._error(name, f"has more than the limit of {MAX_SLICE_RANK} dimensions")
        scalar = type if isinstance(type, Scalar) else types.member_type(type, 0)
        assert isinstance(scalar, Scalar)
        if not (self.described.differentiable and types.has_floats(scalar)) and leaf.derivative is Derivative.CARRIED:
            leaf = leaf._replace(derivative=Derivative.LOST)
        is_carried = leaf.derivative is Derivative.CARRIED
        self.leaves += [leaf, leaf] if is_carried else [leaf]
        tensor = calculus.diff_tensor(scalar) if is_carried else types.tensor(scalar)
        return types.tensor_or_number(tensor, scalar) if takes_numbers else tensor

    # Between tensors and values.

    def _load(self, holder: Value, type: Type, subscripts: list[Value]) -> Value:
        builder = self.builder
        if holder.type is type:
            return holder
        if has_role(type, Role.ENUM):
            return builder.make(type, [self._load(holder, types.member_type(type, 0), subscripts)])
        if has_role(holder.type, Role.OPTIONAL):
            present, member = builder.extract(holder, 1), types.member_type(type, 0)
            if types.member_type(holder.type, 0) is member:  # a view, which must stay a part of its parameter
                return builder.make(type, builder.members(holder))
            if holds_tensor(member):
                return builder.make(type, [self._load_fields_if(present, builder.extract(holder, 0), member), present])
            return builder.make(type, [self._load_if(present, builder.extract(holder, 0), zero(member)), present])
        if has_role(holder.type, Role.TENSOR_OR_NUMBER):
            tensor, is_tensor, number = builder.members(holder)
            return self._load_if(is_tensor, tensor, number)
        if isinstance(type, Scalar):
            if isinstance(holder.type, Tensor):
                return builder.load(builder.value(ops.TENSOR_ELEMENT, holder, *subscripts or [constant(UINT, 0)]))
            return builder.value(ops.DIFF_LOAD, holder, *subscripts or [constant(UINT, 0)], attribute=False)
        if isinstance(type, Struct) or holds_tensor(type):
            members = zip(builder.members(holder), types.member_types(type), strict=True)
            return builder.make(type, [self._load(part, member, subscripts) for part, member in members])
        assert isinstance(type, Sequence)
        variable = builder.variable(type, None, zero(type))
        for index in self._indices(type):
            builder.store(builder.member(variable, index), self._load(holder, type.element, [*subscripts, index]))
        return builder.load(variable)

    def _load_if(self, condition: Value, holder: Value, otherwise: Value) -> Value:
        builder = self.builder
        with builder.inside(Region()) as loading:
            builder.op(ops.YIELD, self._load(holder, otherwise.type, []))
        with builder.inside(Region()) as skipping:
            builder.op(ops.YIELD, otherwise)
        return builder.if_(condition, loading, skipping)[0]

    def _load_fields_if(self, condition: Value, holder: Value, type: Type) -> Value:
        """Loads a struct's values under the condition, but takes its views as they are."""
        if holder.type is type or has_role(type, Role.OPTIONAL):
            return self._load(holder, type, [])
        if not holds_tensor(type):
            return self._load_if(condition, holder, zero(type))
        members = zip(self.builder.members(holder), types.member_types(type), strict=True)
        return self.builder.make(type, [self._load_fields_if(condition, *each) for each in members])

    def _store(self, holder: Value, value: Value, subscripts: list[Value]) -> None:
        builder, type = self.builder, value.type
        if holder.type is type:
            return
        if has_role(type, Role.ENUM):
            self._store(holder, builder.extract(value, 0), subscripts)
        elif isinstance(type, Scalar) and isinstance(holder.type, Tensor):
            element = builder.value(ops.TENSOR_ELEMENT, holder, *subscripts or [constant(UINT, 0)])
            builder.store(element, builder.value(ops.DETACH, value))
        elif isinstance(type, Scalar):
            builder.op(ops.DIFF_STORE, holder, value, *subscripts or [constant(UINT, 0)], attribute=False)
        elif isinstance(type, Struct) or holds_tensor(type):
            for part, member in zip(builder.members(holder), builder.members(value), strict=True):
                self._store(part, member, subscripts)
        else:
            assert isinstance(type, Sequence)
            for index in self._indices(type):
                self._store(holder, builder.extract(value, index), [*subscripts, index])

    def _indices(self, type: Sequence) -> Iterator[Value]:
        """Each index as a constant; or for a long array, the counter of a loop around what the caller adds."""
        if is_long_array(type):
            with self.builder.counting(constant(UINT, type.length), "index") as index:
                yield index
        else:
            yield from (constant(UINT, index) for index in range(type.length))


def measure_views(module: Module) -> None:
    """Gives each view of a plain function as many dimensions as the function and its derivatives subscript."""
    kernels = [each for each in module.functions if positions_of(each)]
    analysis = AccessAnalysis(Module(reachable(kernels)))
    for kernel in sorted(kernels, key=lambda each: TANGENT in each.name):
        positions = positions_of(kernel)
        assert positions
        if positions.model:
            positions.follow_model()
            continue
        tensors = analysis.of(kernel).tensors
        for index, tensor in enumerate(tensors):
            _check_use(kernel, tensor, positions.is_shared(tensor.path))
            primal = index - tensor.is_gradient
            known = positions.slices[tensors[primal].path]
            if known.shape is None and known.rank is not None:
                rank = max(known.rank, _rank_of(tensor))
                if rank > MAX_SLICE_RANK:
                    message = f"`{tensor.name}` has {rank} dimensions, and a plain function's limit is {MAX_SLICE_RANK}"
                    raise error(message, kernel.span, "mark it `uniform` if it has no leading ones")
                pair = [tensors[primal], *(each for each in tensors[primal + 1 : primal + 2] if each.is_gradient)]
                positions.slices |= {each.path: Slice(rank) for each in pair}


def _rank_of(tensor: TensorAccess) -> int:
    usage = tensor.usage
    subscripts = max(usage.subscript_counts, default=0)
    own = subscripts + 1 if isinstance(tensor.element, Vector) else subscripts
    return max(own, _measured(usage))


def _measured(usage: Usage) -> int:
    """How many dimensions it takes to have each whose size or stride is asked for by a constant."""
    masks = (usage.narrowed_sizes, usage.narrowed_strides)
    return max((mask.bit_length() for mask in masks if mask != (1 << MAX_RANK) - 1), default=0)


def _check_use(kernel: Function, tensor: TensorAccess, is_shared: bool) -> None:
    use, name = tensor.usage.use, declared_name(kernel.name)
    if Use.ESCAPE in use and not is_shared:
        message = f"the plain function `{name}` reaches `{tensor.name}` through a pointer or `__intrinsic_asm`"
        raise error(message, kernel.span, "use subscripts, which tell how many dimensions one position has")
    if is_shared and Use.LOAD in use and Use.STORE in use:
        message = f"every position of `{name}` reads and writes the `uniform` view `{tensor.name}`, so they would race"
        raise error(message, kernel.span, "use an atomic operation, such as `InterlockedAdd`")
