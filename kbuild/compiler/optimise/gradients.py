"""A second form of an entry point's `.bwd`, for the operator, whose gradients are its own to allocate.

    %g = atomic exchange y.grad[%i], 0               %g = load y.grad[%i]
    atomic add x.grad[%i], %a              ->        store x.grad[%i], %a + %b
    atomic add x.grad[%i], %b

The incoming gradient then needs no copy, and the new one no zeros if the launch covers it. Each tensor changes only
where there is a proof for it. One that changes completely also takes its primal's dtype, which saves a cast.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import reduce
from itertools import combinations
from operator import and_
from typing import NamedTuple

from kbuild.compiler.analysis.paths import TensorPath, tensor_path
from kbuild.compiler.indices.accesses import Access, TensorUse, tensor_uses
from kbuild.compiler.indices.affine import Affine, Affines, materialise
from kbuild.compiler.indices.coverage import find_covers
from kbuild.compiler.indices.dependence import Dependence, LaunchLimits, Nesting
from kbuild.compiler.indices.filling import is_written
from kbuild.compiler.indices.terms import Launch
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.builder import Builder
from kbuild.compiler.ir.control import is_loop
from kbuild.compiler.ir.nodes import Function, Module, Op, Region, Value, constant, zero
from kbuild.compiler.ir.rewriter import Rewriter
from kbuild.compiler.ir.types import BOOL, INT, INT64, UINT, UINT64, Pointer, Role, Struct, Type
from kbuild.compiler.optimise.canonical import flatten
from kbuild.compiler.passes.exits import Exits
from kbuild.compiler.passes.plain_backward import operator_backwards
from kbuild.compiler.passes.tidy import tidy
from kbuild.diagnostics import Note, Remark

_GRADIENT = (1, 0)  # the path from a DiffTensorView to its gradient's tensor


class Shortcut(NamedTuple):
    kernel: Function
    limits: LaunchLimits  # a launch past these needs `.bwd` itself
    # Each takes the grid, the block and the kernel's arguments, and tells whether that gradient needs no zeros.
    proofs: dict[TensorPath, Function]


class _Sum(NamedTuple):
    """A thread's adds to one element, which lie in the ops from `first` to `last` of one region."""

    path: TensorPath
    subscripts: tuple[Affine, ...]
    adds: list[Op]
    first: Op
    last: Op
    in_bounds: bool  # wherever `last` has run


def add_shortcuts(
    module: Module, entry_kernels: Collection[str]
) -> tuple[Module, dict[Function, Shortcut], list[Remark]]:
    """The module with the new kernels; each of them by its `.bwd`; and what was done, or why not."""
    shortcuts: dict[Function, Shortcut] = {}
    remarks = []
    for primal, function in operator_backwards(module, entry_kernels).items():
        shortcut, notes = _shortcut(function, f"{primal}.backward")
        shortcuts |= {function: shortcut} if shortcut else {}
        remarks += [Remark(f"{primal}.backward", "", note) for note in notes]
    kernels = [shortcut.kernel for shortcut in shortcuts.values()]
    return replace(module, functions=module.functions + kernels), shortcuts, remarks


def _shortcut(kernel: Function, name: str) -> tuple[Shortcut | None, list[Note]]:
    flat, affines = flatten(kernel), Affines()
    uses = tensor_uses(flat, affines) if flat else None
    if flat is None or uses is None:
        why = "is too large" if flat is None else "uses pointers or CUDA text, or chooses among tensors at run time"
        return None, [Note(f"gradients are copied and zeroed first: the kernel {why}", kernel.span)]
    plan = _Plan(flat, affines, uses)
    if not plan.limits:
        return None, plan.remarks
    direct = replace(tidy(_Rewrite(plan).run()), name=name, exported=False)
    covers, proofs = find_covers(direct), {}
    for path in dict.fromkeys(each.path for each in plan.sums):
        builder = Builder(Function(f"covers_{uses[path].name}", _launch_parameters(direct), BOOL))
        given = builder.function.parameters
        launch = Launch(given[:3], given[3:6], given[6:])
        gradient = reduce(builder.extract, path[1:], launch.arguments[path[0]])
        builder.op(ops.RETURN, is_written(builder, launch, covers, path, gradient))
        proofs[path] = tidy(builder.function)
        zeros = "no zeros if the launch covers it" if any(cover.path == path for cover in covers) else "zeros first"
        plan.note(uses[path], f"is written rather than added to, and needs {zeros}")
    return Shortcut(direct, reduce(and_, plan.limits), proofs), plan.remarks


def _launch_parameters(kernel: Function) -> Region:
    extents = [Value(INT64, f"{extent}_{axis}") for extent in ("grid", "block") for axis in "xyz"]
    return Region(*extents, *(Value(parameter.type, parameter.name) for parameter in kernel.parameters))


def _view_type(kernel: Function, path: TensorPath) -> Struct | None:
    """Of the DiffTensorView whose gradient this is."""
    if len(path) < 3 or path[-2:] != _GRADIENT:
        return None
    view = reduce(types.member_type, path[1:-2], kernel.parameters[path[0]].type)
    return view if isinstance(view, Struct) and view.role is Role.DIFF_TENSOR else None


class _Plan:
    def __init__(self, kernel: Function, affines: Affines, uses: dict[TensorPath, TensorUse]) -> None:
        self.kernel, self.uses = kernel, uses
        self.nesting, self.exits = Nesting(kernel, affines), Exits()
        self.order = {op: position for position, op in enumerate(kernel.body.walk())}
        self.reads: set[Op] = set()
        self.sums: list[_Sum] = []
        self.plain: list[TensorPath] = []  # gradients with no atomic left
        self.limits: list[LaunchLimits] = []
        self.remarks: list[Note] = []
        for use in uses.values():
            if use.escapes or not _view_type(kernel, use.path):
                continue
            use.accesses.sort(key=lambda access: self.order[access.op])
            if use.only_added:
                self._plan_writes(use)
            elif any(access.kind == "take" for access in use.accesses):
                self._plan_reads(use)

    def note(self, use: TensorUse, what: str) -> None:
        self.remarks.append(Note(f"`{use.name}` {what}", use.accesses[0].op.span))

    def _plan_reads(self, use: TensorUse) -> None:
        if any(each.kind != "take" or each.op.operands[1] is not zero(each.op.result.type) for each in use.accesses):
            return self.note(use, "is copied first: the kernel reads back what it stored")
        nesting, dependence = self.nesting, Dependence(self.nesting, use.accesses)
        by_place: dict[tuple[int, ...], list[Op]] = {}
        for access in use.accesses:
            by_place.setdefault(dependence.place(access), []).append(access.op)
        if not (
            dependence.tells_threads_apart
            and all(dependence.tells_turns_apart(nesting.chain(access.op)) for access in use.accesses)
            and all(nesting.exclude_each_other(*pair) for same in by_place.values() for pair in combinations(same, 2))
        ):
            return self.note(use, "is copied first: the kernel may store to an element more than once")
        self.reads.update(access.op for access in use.accesses)
        self.plain.append(use.path)
        self.limits.append(dependence.limits)
        return self.note(use, "is read where it is, with no copy")

    def _plan_writes(self, use: TensorUse) -> None:
        # A sum may be stored outside the branches that hold its adds, so those prove nothing.
        dependence = Dependence(self.nesting, use.accesses, heed_branches=False)
        if not dependence.tells_threads_apart or len({len(access.subscripts) for access in use.accesses}) > 1:
            return self.note(use, "starts at zero: several threads may add to one element")
        sums = self._sums(use.path, use.accesses, [])
        self.plain += [use.path] * bool(sums)
        first_loop = next(filter(is_loop, self.nesting.chain(use.accesses[0].op)), None)
        if first_loop and not sums:  # it may write, and what follows it add
            count = sum(first_loop in self.nesting.chain(access.op) for access in use.accesses)
            sums = self._sums(use.path, use.accesses[:count], use.accesses[count:])
        if not sums:
            return self.note(use, "starts at zero: a thread's adds to one element cannot be merged")
        self.sums += sums
        return self.limits.append(dependence.limits)

    def _sums(self, path: TensorPath, accesses: list[Access], later: list[Access]) -> list[_Sum]:
        """One for each element, stored once and before the `later` adds; or none at all."""
        dependence = Dependence(self.nesting, accesses, heed_branches=False)
        by_element: dict[tuple[Affine, ...], list[Op]] = {}
        for access in accesses:
            by_element.setdefault(access.subscripts, []).append(access.op)
        if len(set(map(dependence.place, accesses))) < len(by_element):
            return []
        holding_later = {op for access in later for op in self.nesting.chain(access.op)}
        sums = [self._sum(path, *entry) for entry in by_element.items()]
        for each in sums:
            statements = self.nesting.home[each.first].ops
            if (
                not dependence.tells_turns_apart(self.nesting.chain(each.first)[:-1])
                or self.exits.of_all(statements[statements.index(each.first) : statements.index(each.last) + 1])
                or each.last in holding_later
            ):
                return []
        return sums

    def _sum(self, path: TensorPath, subscripts: tuple[Affine, ...], adds: list[Op]) -> _Sum:
        """Outside every loop, and branch on data, that the subscripts allow, so that it is stored come what may."""
        nesting, chains = self.nesting, [self.nesting.chain(add) for add in adds]
        regions = [nesting.home[op] for op in chains[0]]
        depth = max((regions.index(nesting.home[atom]) for each in subscripts for atom, _ in each.terms), default=0)
        while (
            (branch := chains[0][depth]).kind is ops.IF
            and nesting.is_free_of_data(branch.operands[0])
            and not self._tests_presence(branch, path)
            and all(chain[depth] is branch and nesting.home[chain[depth + 1]] is regions[depth + 1] for chain in chains)
        ):
            depth += 1
        last = chains[-1][depth]
        primal = self.uses.get((*path[:-2], 0))
        in_bounds = any(
            len(chain) == depth + 2 and self._tests_presence(chain[depth], path) for chain in chains
        ) or any(
            access.subscripts == subscripts
            and nesting.home[access.op] in regions[: depth + 1]
            and self.order[access.op] < self.order[last]
            for access in (primal.accesses if primal else ())
        )
        return _Sum(path, subscripts, adds, chains[0][depth], last, in_bounds)

    def _tests_presence(self, op: Op, path: TensorPath) -> bool:
        for kind in (ops.IF, ops.NE, ops.BITCAST):
            if op.kind is not kind or op.operands[0].op is None:
                return False
            op = op.operands[0].op
        return op.kind is ops.TENSOR_DATA and tensor_path(self.kernel, op.operands[0]) == path

    def parameter_types(self) -> list[Type]:
        found = [parameter.type for parameter in self.kernel.parameters]
        # A view that is copied whole, and not only taken apart, must keep its type.
        taking_apart = (ops.EXTRACT, ops.TENSOR_ELEMENT, ops.TENSOR_DATA, ops.TENSOR_SIZE)
        copied = {
            path
            for op in self.order
            if op.kind not in taking_apart
            for operand in op.operands
            if isinstance(operand.type, Struct | types.Tensor) and (path := tensor_path(self.kernel, operand))
        }
        for path in self.plain:
            view = _view_type(self.kernel, path)
            if view and len(path) == 3 and copied.isdisjoint([path[:1], path[:2], path]):
                found[path[0]] = _with_primal_dtype(view)
        return found


def _with_primal_dtype(view: Struct) -> Struct:
    primal, gradient = view.fields
    holder = gradient.type
    assert isinstance(holder, Struct)
    if holder.fields[0].type is primal.type:
        return view
    holder = Struct(holder.name, (holder.fields[0]._replace(type=primal.type),), holder.role)
    return Struct(view.name, (primal, gradient._replace(type=holder)), view.role)


class _Rewrite(Rewriter):
    def __init__(self, plan: _Plan) -> None:
        self.plan = plan
        super().__init__(plan.kernel, {})
        self.totals: dict[Op, Value] = {}  # the variable that each add goes to
        self.opening: dict[Op, list[_Sum]] = {}
        self.closing: dict[Op, list[_Sum]] = {}
        for each in plan.sums:
            self.opening.setdefault(each.first, []).append(each)
            self.closing.setdefault(each.last, []).append(each)

    def region_like(self, old: Region) -> Region:
        new = super().region_like(old)
        if old is self.original.body:
            for parameter, type in zip(new.arguments, self.plan.parameter_types(), strict=True):
                parameter.type = type
        return new

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        for each in self.opening.get(op, ()):
            type = each.adds[0].result.type
            self.totals |= dict.fromkeys(each.adds, self.builder.variable(type, "total", zero(type)))
        results = self._replacement(op)
        for each in self.closing.get(op, ()):
            self.builder.span = each.adds[-1].span
            self._store(each)
        return results

    def _replacement(self, op: Op) -> tuple[Value, ...]:
        builder = self.builder
        if op in self.plan.reads:
            return (builder.cast(builder.load(self.get(op.operands[0])), op.result.type),)
        if total := self.totals.get(op):
            builder.store(total, builder.add(builder.load(total), self.get(op.operands[1])))
            return (zero(op.result.type),)
        if op.kind is ops.GLOBAL_INDEX:  # only the optimisers know it
            kinds = (ops.BLOCK_INDEX, ops.BLOCK_SIZE, ops.THREAD_INDEX)
            block, size, thread = (builder.value(kind, attribute=op.attribute) for kind in kinds)
            return (builder.add(builder.mul(block, size), thread),)
        return super().rewrite(op)

    def _store(self, total: _Sum) -> None:
        builder = self.builder
        view = reduce(builder.extract, total.path[1:-2], builder.function.parameters[total.path[0]])
        gradient = reduce(builder.extract, _GRADIENT, view)
        subscripts = [
            materialise(builder, each._replace(terms=tuple((self.get(atom), step) for atom, step in each.terms)))
            for each in total.subscripts
        ]
        in_bounds = constant(BOOL, True) if total.in_bounds else self._in_bounds(builder.extract(view, 0), subscripts)
        address = builder.value(ops.BITCAST, builder.value(ops.TENSOR_DATA, gradient), attribute=UINT64)
        present = builder.ne(address, 0)
        with builder.when(in_bounds), builder.when(present):
            element = builder.value(ops.TENSOR_ELEMENT, gradient, *subscripts, attribute=ops.IF_PRESENT)
            assert isinstance(element.type, Pointer)
            builder.store(element, builder.cast(builder.load(self.totals[total.adds[0]]), element.type.pointee))

    def _in_bounds(self, tensor: Value, subscripts: Sequence[Value]) -> Value:
        builder, tests = self.builder, []
        for dimension, subscript in enumerate(subscripts):
            size = builder.value(ops.TENSOR_SIZE, tensor, constant(INT, dimension))
            tests.append(builder.lt(subscript, builder.cast(size, UINT)))
        return reduce(builder.and_, tests)
