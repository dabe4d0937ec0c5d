"""A second form of an entry point's `.bwd`, for the operator, whose gradients are its own to allocate.

    %g = atomic exchange y.grad[%i], 0               %g = load y.grad[%i]
    atomic add x.grad[%i], %a              ->        store x.grad[%i], %a + %b
    atomic add x.grad[%i], %b

The incoming gradient then needs no copy, and the new one no zeros if the launch covers it. Each tensor changes only
where there is a proof for it. One that changes completely also takes its primal's dtype, which saves a cast.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import combinations
from typing import NamedTuple

from kbuild.compiler.analysis.effects import may_run_early
from kbuild.compiler.analysis.paths import TensorPath, tensor_path
from kbuild.compiler.analysis.pointers import presence_tested
from kbuild.compiler.analysis.sites import Site
from kbuild.compiler.indices.accesses import Access, TensorUse, Uses, tensor_uses
from kbuild.compiler.indices.affine import Affine, materialise
from kbuild.compiler.indices.coverage import find_covers
from kbuild.compiler.indices.dependence import Dependence
from kbuild.compiler.indices.facts import Facts
from kbuild.compiler.indices.guards import Guard
from kbuild.compiler.indices.launch import SMALL_LAUNCH
from kbuild.compiler.indices.terms import TRUE, Term, all_of
from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Function, Module, Op, Region, Value, constant, zero
from kbuild.compiler.ir.positions import positions_of
from kbuild.compiler.ir.rewriter import Rewriter, reachable
from kbuild.compiler.ir.types import BOOL, INT, UINT, Pointer, Role, Struct, Type
from kbuild.compiler.optimise.canonical import canonical
from kbuild.compiler.optimise.late_adds import with_late_adds
from kbuild.compiler.optimise.summing import add_sums, add_to_sum, can_be_summed
from kbuild.compiler.passes.exits import Exits
from kbuild.compiler.passes.plain_backward import ORDERED, operator_backwards
from kbuild.compiler.passes.primal import is_present, scalar_at
from kbuild.compiler.passes.tidy import tidy
from kbuild.diagnostics import Note, Remark

_GRADIENT = (1, 0)  # the path from a DiffTensorView to its gradient's tensor


class Shortcut(NamedTuple):
    kernel: Function
    condition: Term  # a launch that fails it needs `.bwd` itself
    covers: dict[TensorPath, Term]  # the conditions under which gradients need no zeros
    summing: Function | None  # the same for CUDA, with a further tensor for the sum of each of `summed`
    summed: list[TensorPath]


class _Sum(NamedTuple):
    """A thread's adds to one element, which lie in the ops from `op` to `last` of one region."""

    path: TensorPath
    subscripts: tuple[Affine, ...]
    adds: list[Op]
    op: Op
    last: Op
    in_bounds: bool  # wherever `last` has run


def add_shortcuts(
    module: Module, entry_kernels: Collection[str]
) -> tuple[Module, dict[Function, Shortcut], list[Remark]]:
    """The module with the new kernels; each of them by its `.bwd`; and what was done, or why not."""
    shortcuts: dict[Function, Shortcut] = {}
    remarks = []
    ordered = {each.name: each for each in module.functions if each.name.endswith(f".{ORDERED}")}
    for primal, function in operator_backwards(module, entry_kernels).items():
        in_order = ordered.get(f"{primal}.{ORDERED}")
        plan = in_order and _plan(in_order)
        plan = plan if plan and plan.is_free_of_order else _plan(function)
        if plan and plan.conditions:
            shortcuts[function] = _shortcut(plan, f"{primal}.backward")
        notes = plan.remarks if plan else [_obstacle(function)]
        remarks += [Remark(f"{primal}.backward", "", note) for note in notes]
    functions = reachable(each for each in module.functions if each.exported and each.name not in ordered)
    functions += [kernel for each in shortcuts.values() for kernel in (each.kernel, each.summing) if kernel]
    return replace(module, functions=functions), shortcuts, remarks


def _plan(kernel: Function) -> _Plan | None:
    facts = canonical(kernel)
    return _Plan(facts, uses) if facts and (uses := tensor_uses(facts)) is not None else None


def _obstacle(kernel: Function) -> Note:
    why = "uses pointers or CUDA text, or chooses among tensors at run time" if canonical(kernel) else "is too large"
    return Note(f"gradients are copied and zeroed first: the kernel {why}", kernel.span)


def _shortcut(plan: _Plan, name: str) -> Shortcut:
    direct = replace(tidy(_Rewrite(plan).run()), name=name, exported=False)
    written = dict.fromkeys(each.path for each in plan.sums)
    covers = {path: each for path, each in find_covers(canonical(direct) or Facts(direct)).items() if path in written}
    for path in written:
        zeros = "no zeros if the launch covers it" if path in covers else "zeros first"
        plan.note(plan.uses[path], f"is written rather than added to, and needs {zeros}")
    summed = [path for path in written if path in plan.plain and plan.uses[path].type.element is plan.uses[path].scalar]
    if not can_be_summed(direct, summed):
        return Shortcut(direct, all_of(plan.conditions), covers, None, [])
    summing = replace(tidy(_Rewrite(plan, summed).run()), name=f"{name}_summing", exported=False)
    return Shortcut(direct, all_of(plan.conditions), covers, summing, summed)


def _view_type(kernel: Function, path: TensorPath) -> Struct | None:
    """Of the DiffTensorView whose gradient this is."""
    if len(path) < 3 or path[-2:] != _GRADIENT:
        return None
    view = reduce(types.member_type, path[1:-2], kernel.parameters[path[0]].type)
    return view if isinstance(view, Struct) and view.role is Role.DIFF_TENSOR else None


def _with_component_as_subscript(access: Access) -> Access:
    return access._replace(subscripts=(*access.subscripts, Affine((), access.component or 0)))


class _Plan:
    def __init__(self, facts: Facts, uses: Uses) -> None:
        self.facts, self.uses, self.exits = facts, uses, Exits()
        self.reads: set[Op] = set()
        self.sums: list[_Sum] = []
        self.plain: list[TensorPath] = []  # gradients with no atomic left
        self.conditions: list[Term] = []
        self.remarks: list[Note] = []
        for use in self._gradients():
            if any(access.kind == "take" for access in use.accesses):
                self._plan_reads(use)
        # Whether every store of the primal is known to have an element of its own, which nothing loads.
        self.is_free_of_order = all(
            not use.written or use.only_added or use.path in self.plain for use in uses.values()
        )
        self._gather_adds()
        for use in (use for use in self._gradients() if use.only_added):
            self._plan_writes(use)

    @property
    def kernel(self) -> Function:
        return self.facts.function

    @property
    def sites(self) -> dict[Op, Site]:
        return self.facts.sites

    def _gradients(self) -> Iterator[TensorUse]:
        positions = positions_of(self.kernel)
        for use in self.uses.values():
            if use.escapes or not _view_type(self.kernel, use.path) or (positions and positions.is_shared(use.path)):
                continue
            if not isinstance(use.type.element, types.Vector):
                yield use
            elif all(access.component is not None for access in use.accesses):
                yield replace(use, accesses=list(map(_with_component_as_subscript, use.accesses)))

    def _gather_adds(self) -> None:
        added = [use for use in self._gradients() if use.only_added]
        kernel, condition = with_late_adds(self.facts, self.uses, added, self.reads) or (None, TRUE)
        if kernel and (facts := canonical(kernel)) and (uses := tensor_uses(facts)):
            self.conditions += [condition, self.facts.condition, facts.condition, SMALL_LAUNCH]
            self.facts, self.uses = facts, uses
            self.reads = {access.op for path in self.plain if path in uses for access in uses[path].accesses}

    def note(self, use: TensorUse, what: str) -> None:
        self.remarks.append(Note(f"`{use.name}` {what}", use.accesses[0].op.span))

    def _plan_reads(self, use: TensorUse) -> None:
        if any(each.kind != "take" or each.op.operands[1] is not zero(each.op.result.type) for each in use.accesses):
            return self.note(use, "is copied first: the kernel reads back what it stored")
        dependence = Dependence(self.facts, use.accesses)
        by_place: dict[tuple[int | Affine, ...], list[Site]] = {}
        for access in use.accesses:
            by_place.setdefault(dependence.place(access), []).append(self.sites[access.op])
        if not (
            dependence.tells_threads_apart
            and dependence.tells_iterations_apart(use.accesses)
            and all(self._exclude(one, other) for same in by_place.values() for one, other in combinations(same, 2))
        ):
            return self.note(use, "is copied first: the kernel may store to an element more than once")
        self.reads.update(access.op for access in use.accesses)
        self.plain.append(use.path)
        self.conditions.append(dependence.threads_never_meet)
        return self.note(use, "is read where it is, with no copy")

    def _exclude(self, one: Site, other: Site) -> bool:
        """Whether a thread comes to at most one of them, in one iteration."""
        opposed = {Guard(each.condition, not each.truth) for each in self.facts.paths[other.op].guards}
        return one.excludes(other) or not opposed.isdisjoint(self.facts.paths[one.op].guards)

    def _plan_writes(self, use: TensorUse) -> None:
        # A sum may be stored outside the branches that hold its adds, so what counts is where it is stored.
        dependence = Dependence(self.facts, sums := self._sums(use.accesses), tries_rotations=True)
        if not dependence.tells_threads_apart or len({len(access.subscripts) for access in use.accesses}) > 1:
            return self.note(use, "starts at zero: several threads may add to one element")
        first_loop = self.sites[use.accesses[0].op].loops[:1]
        if self._are_stored_once(sums, [], dependence):
            self.plain.append(use.path)
        else:  # the first loop may write, and what follows it add
            count = sum(self.sites[access.op].loops[:1] == first_loop for access in use.accesses)
            sums, later = self._sums(use.accesses[:count]), use.accesses[count:]
            dependence = Dependence(self.facts, [*sums, *later])
            if not (first_loop and dependence.tells_threads_apart and self._are_stored_once(sums, later, dependence)):
                return self.note(use, "starts at zero: a thread's adds to one element cannot be merged")
        self.sums += sums
        return self.conditions.append(dependence.threads_never_meet)

    def _sums(self, adds: list[Access]) -> list[_Sum]:
        by_element: dict[tuple[Affine, ...], list[Site]] = {}
        for add in adds:
            by_element.setdefault(add.subscripts, []).append(self.sites[add.op])
        return [self._sum(adds[0].path, *entry) for entry in by_element.items()]

    def _are_stored_once(self, sums: list[_Sum], later: list[Access], dependence: Dependence) -> bool:
        """Whether a thread stores each to an element of its own, once, and before the `later` adds."""
        holding_later = {op for access in later for op in self.sites[access.op].chain}
        for each in sums:
            statements = self.sites[each.op].region.ops
            leaves = self.exits.of_all(statements[statements.index(each.op) : statements.index(each.last) + 1])
            if leaves or each.last in holding_later:
                return False
        return len(set(map(dependence.place, sums))) == len(sums) and dependence.tells_iterations_apart(sums)

    def _sum(self, path: TensorPath, subscripts: tuple[Affine, ...], adds: list[Site]) -> _Sum:
        """It lies outside every loop, and branch on data, that the subscripts allow, so that it is always stored."""
        regions = adds[0].regions
        depth = max((self._depth(atom, regions) for each in subscripts for atom in each.atoms), default=0)
        while (
            (branch := adds[0].chain[depth]).kind is ops.IF
            and self.facts.is_free_of_data(branch.operands[0])
            and not self.tests_presence(branch, path)
            and all(regions[depth + 1] in add.regions for add in adds)
        ):
            depth += 1
        last = self.sites[adds[-1].chain[depth]]
        primal = self.uses.get((*path[:-2], 0))
        is_unguarded = any(len(add.around) == depth + 1 and self.tests_presence(add.around[-1], path) for add in adds)
        loads = [self.sites[each.op] for each in (primal.accesses if primal else ()) if each.subscripts == subscripts]
        was_loaded = any(load.region in last.regions and load.position < last.position for load in loads)
        return _Sum(path, subscripts, [add.op for add in adds], branch, last.op, is_unguarded or was_loaded)

    def _depth(self, value: Value, regions: Sequence[Region]) -> int:
        """Which of the regions defines it."""
        if value.op:
            return len(self.sites[value.op].around)
        return next(depth for depth, region in enumerate(regions) if value in region.arguments)

    def tests_presence(self, op: Op, path: TensorPath | None) -> bool:
        tensor = presence_tested(op)
        return tensor is not None and path is not None and tensor_path(self.kernel, tensor) == path

    def parameter_types(self) -> list[Type]:
        found = [parameter.type for parameter in self.kernel.parameters]
        # A view that is copied whole, and not only taken apart, must keep its type.
        taking_apart = (ops.EXTRACT, ops.TENSOR_ELEMENT, ops.TENSOR_DATA, ops.TENSOR_SIZE)
        copied = {
            path
            for op in self.sites
            if op.kind not in taking_apart
            for operand in op.operands
            if isinstance(operand.type, Struct | types.Tensor) and (path := tensor_path(self.kernel, operand))
        }
        for path in self.plain:
            if copied.isdisjoint(path[:length] for length in range(1, len(path) + 1)):
                found[path[0]] = _with_primal_dtype(found[path[0]], path[1:-2])
        return found


def _with_primal_dtype(view: Type, path: TensorPath) -> Type:
    """The type with the gradient of the view at that path in its primal's dtype. An array's members stay alike."""
    if not isinstance(view, Struct):
        return view
    if path:
        fields = list(view.fields)
        fields[path[0]] = fields[path[0]]._replace(type=_with_primal_dtype(fields[path[0]].type, path[1:]))
        return view if tuple(fields) == view.fields else Struct(view.name, tuple(fields), view.role)
    primal, gradient = view.fields
    holder = gradient.type
    assert isinstance(holder, Struct)
    if holder.fields[0].type is primal.type:
        return view
    holder = Struct(holder.name, (holder.fields[0]._replace(type=primal.type),), holder.role)
    return Struct(view.name, (primal, gradient._replace(type=holder)), view.role)


class _Rewrite(Rewriter):
    def __init__(self, plan: _Plan, summed: Sequence[TensorPath] = ()) -> None:
        self.plan = plan
        super().__init__(plan.kernel, {})
        self.sums = add_sums(self.builder.function, summed) if summed else {}
        self.totals: dict[Op, Value] = {}  # the variable that each add goes to
        self.paths = {add: each.path for each in plan.sums for add in each.adds}
        self.opening: dict[Op, list[_Sum]] = {}
        self.closing: dict[Op, list[_Sum]] = {}
        for each in plan.sums:
            self.opening.setdefault(each.op, []).append(each)
            self.closing.setdefault(each.last, []).append(each)

    def region_like(self, old: Region) -> Region:
        new = super().region_like(old)
        if old is self.original.body:
            for parameter, type in zip(new.arguments, self.plan.parameter_types(), strict=True):
                parameter.type = type
        return new

    def rewrite(self, op: Op) -> tuple[Value, ...]:
        for each in self.opening.get(op, ()):
            type, site = each.adds[0].result.type, self.plan.sites[each.adds[0]]
            is_sure = site.around[-1:] == (each.op,) and self.plan.tests_presence(each.op, each.path)
            start = constant(type, -0.0 if is_sure else 0)  # adding to +0.0 would not fold away
            self.totals |= dict.fromkeys(each.adds, self.builder.variable(type, "total", start))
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
        if presence_tested(op) and self._only_adds_to_totals(op):  # which is then tested once, at the store
            self.rewrite_all(op.regions[0].ops[:-1])
            return ()
        if op.kind is ops.GLOBAL_INDEX:  # only the optimisers know it
            kinds = (ops.BLOCK_INDEX, ops.BLOCK_SIZE, ops.THREAD_INDEX)
            block, size, thread = (builder.value(kind, attribute=op.attribute) for kind in kinds)
            return (builder.add(builder.mul(block, size), thread),)
        return super().rewrite(op)

    def _only_adds_to_totals(self, branch: Op) -> bool:
        inner = [op for arm in branch.regions for op in arm.ops if not may_run_early(op) and op.kind is not ops.YIELD]
        own = all(op not in self.closing and self.plan.tests_presence(branch, self.paths.get(op)) for op in inner)
        return own and not branch.results and len(branch.regions[1].ops) == 1

    def _store(self, total: _Sum) -> None:
        builder = self.builder
        view = reduce(builder.extract, total.path[1:-2], builder.function.parameters[total.path[0]])
        gradient = reduce(builder.extract, _GRADIENT, view)
        subscripts = [materialise(builder, each.substitute(self.get)) for each in total.subscripts]
        in_bounds = constant(BOOL, True) if total.in_bounds else self._in_bounds(builder.extract(view, 0), subscripts)
        present = is_present(builder, gradient)
        with builder.when(in_bounds), builder.when(present):
            element = scalar_at(builder, gradient, subscripts, ops.IF_PRESENT)
            assert isinstance(element.type, Pointer)
            builder.store(element, builder.cast(builder.load(self.totals[total.adds[0]]), element.type.pointee))
        if total.path in self.sums:
            add_to_sum(builder, self.sums[total.path], subscripts, builder.load(self.totals[total.adds[0]]))

    def _in_bounds(self, tensor: Value, subscripts: Sequence[Value]) -> Value:
        builder, tests = self.builder, []
        for dimension, subscript in enumerate(subscripts):
            size = builder.value(ops.TENSOR_SIZE, tensor, constant(INT, dimension))
            tests.append(builder.lt(subscript, builder.cast(size, UINT)))
        return reduce(builder.and_, tests)
