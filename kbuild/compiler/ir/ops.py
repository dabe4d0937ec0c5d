"""The op table: each kind's type rule, effects, constant evaluation and spelling.

Arithmetic is on scalars only, and both operands have one type; `Builder.lift` maps it over vectors and matrices.
A result narrower than 32 bits is rounded or wrapped after every op. No op traps: see `kb::div` in common/scalar.h.
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from kbuild.compiler.ir import numbers, rules
from kbuild.compiler.ir.nodes import Effect, OpKind
from kbuild.compiler.ir.numbers import Number
from kbuild.compiler.ir.types import BOOL, INT64, UINT, Type

READS, WRITES, COOPERATES = Effect.READS, Effect.WRITES, Effect.COOPERATES

# Slang's name for each op that kernels call as a function of scalars, vectors or matrices.
BUILT_INS: dict[str, OpKind] = {}


def _built_in(kind: OpKind) -> OpKind:
    BUILT_INS[kind.name] = kind
    return kind


def _math(name: str, fold: Callable[..., Number] | None, *partials: str) -> OpKind:
    """A function of C's math library."""
    return _built_in(OpKind(name, rules.Uniform(rules.FLOATS, len(partials)), fold=fold, libm=name, partials=partials))


def _whole(rounding: Callable[[float], int]) -> Callable[[float], float]:
    return lambda x: math.copysign(rounding(x), x)


def _spelled(name: str, domain: rules.Domain, fold: Callable[..., Number], spelling: str, *partials: str) -> OpKind:
    return OpKind(name, rules.Uniform(domain, spelling.count("{")), fold=fold, spelling=spelling, partials=partials)


def _comparison(name: str, symbol: str) -> OpKind:
    return OpKind(
        name, rules.Uniform(rules.ALL, 2, BOOL), fold=getattr(operator, name), spelling=f"{{0}} {symbol} {{1}}"
    )


# Arithmetic. Integer division and remainder round towards zero; by zero, both give all ones.
ADD = _spelled("add", rules.NUMBERS, operator.add, "{0} + {1}", "1", "1")
SUB = _spelled("sub", rules.NUMBERS, operator.sub, "{0} - {1}", "1", "-1")
MUL = _spelled("mul", rules.NUMBERS, operator.mul, "{0} * {1}", "y", "x")
DIV = _spelled("div", rules.NUMBERS, numbers.divide, "kb::div({0}, {1})", "1 / y", "-x * (1 / y) * (1 / y)")
MOD = _spelled("mod", rules.NUMBERS, numbers.remainder, "kb::mod({0}, {1})", "1", "-trunc(x / y)")
NEG = _spelled("neg", rules.NUMBERS, operator.neg, "-{0}", "-1")

# Logic, on bools (both operands are evaluated) and on the bits of integers.
AND = _spelled("and", rules.BITS, operator.and_, "{0} & {1}")
OR = _spelled("or", rules.BITS, operator.or_, "{0} | {1}")
XOR = _spelled("xor", rules.BITS, operator.xor, "{0} ^ {1}")
NOT = OpKind("not", rules.Uniform(rules.BOOLS, 1), fold=operator.not_, spelling="!{0}")
INVERT = OpKind("invert", rules.Uniform(rules.INTEGERS, 1), fold=operator.invert, spelling="~{0}")
# (integer, uint count). A count past the width shifts every bit out, as on the GPU.
SHL = OpKind("shl", rules.shift, fold=numbers.shift_left, spelling="kb::shl({0}, {1})")
SHR = OpKind("shr", rules.shift, fold=operator.rshift, spelling="kb::shr({0}, {1})")

EQ, NE = _comparison("eq", "=="), _comparison("ne", "!=")
LT, LE = _comparison("lt", "<"), _comparison("le", "<=")
GT, GE = _comparison("gt", ">"), _comparison("ge", ">=")
ORDERINGS = (LT, LE, GT, GE)

# By their symbols in the source.
OPERATORS = {"+": ADD, "-": SUB, "*": MUL, "/": DIV, "%": MOD, "&": AND, "|": OR, "^": XOR, "<<": SHL, ">>": SHR}
OPERATORS |= {"==": EQ, "!=": NE, "<": LT, "<=": LE, ">": GT, ">=": GE}

# (condition, if true, if false), of any one type.
SELECT = OpKind("select", rules.select, spelling="{0} ? {1} : {2}")
# Between scalars, to the attribute's type, as `numbers.convert` says.
CAST = OpKind("cast", rules.cast, fold=lambda number: number)
# The same bits as the attribute's type: scalars of one width, pointers, or a pointer and a 64-bit integer.
BITCAST = OpKind("bitcast", rules.bitcast)

_CHOSEN = "0.5 if x == y else 1 if r == x else 0", "0.5 if x == y else 1 if r == y else 0"
MIN = _built_in(_spelled("min", rules.NUMBERS, numbers.minimum, "kb::min({0}, {1})", *_CHOSEN))
MAX = _built_in(_spelled("max", rules.NUMBERS, numbers.maximum, "kb::max({0}, {1})", *_CHOSEN))
_CLAMPED = "1 if y <= x and x <= z else 0", "1 if x < y and y <= z else 0", "1 if max(x, y) > z else 0"
CLAMP = _built_in(_spelled("clamp", rules.NUMBERS, numbers.clamp, "kb::min(kb::max({0}, {1}), {2})", *_CLAMPED))
ABS = _built_in(_spelled("abs", rules.NUMBERS, abs, "kb::abs({0})", "1 if x > 0 else -1 if x < 0 else 0"))
RSQRT = _built_in(_spelled("rsqrt", rules.FLOATS, lambda x: 1 / math.sqrt(x), "kb::rsqrt({0})", "-0.5 * r * r * r"))
_POWER = "0 if x == 0 and y < 1 else y * pow(x, y - 1)", "r * log(x) if x > 0 else 0"
POW = _built_in(_spelled("pow", rules.FLOATS, math.pow, "kb::pow({0}, {1})", *_POWER))  # a negative base always works
SQRT = _math("sqrt", math.sqrt, "0 if x == 0 else 0.5 / r")
EXP = _math("exp", math.exp, "r")
EXP2 = _math("exp2", lambda x: math.pow(2, x), f"r * {math.log(2)}")
EXPM1 = _math("expm1", math.expm1, "exp(x)")
LOG = _math("log", math.log, "1 / x")
LOG2 = _math("log2", math.log2, f"{1 / math.log(2)} / x")
LOG10 = _math("log10", math.log10, f"{1 / math.log(10)} / x")
LOG1P = _math("log1p", math.log1p, "1 / (1 + x)")
SIN = _math("sin", math.sin, "cos(x)")
COS = _math("cos", math.cos, "-sin(x)")
TAN = _math("tan", math.tan, "1 + r * r")
ASIN = _math("asin", math.asin, "0 if abs(x) == 1 else rsqrt((1 - x) * (1 + x))")
ACOS = _math("acos", math.acos, "0 if abs(x) == 1 else -rsqrt((1 - x) * (1 + x))")
ATAN = _math("atan", math.atan, "1 / (1 + x * x)")
_OFF_ORIGIN = "0 if x * x + y * y == 0 else {} / (x * x + y * y)"
ATAN2 = _math("atan2", math.atan2, _OFF_ORIGIN.format("y"), _OFF_ORIGIN.format("-x"))
SINH = _math("sinh", math.sinh, "cosh(x)")
COSH = _math("cosh", math.cosh, "sinh(x)")
TANH = _math("tanh", math.tanh, "1 - r * r")
ASINH = _math("asinh", math.asinh, "rsqrt(x * x + 1)")
ACOSH = _math("acosh", math.acosh, "0 if x == 1 else rsqrt((x - 1) * (x + 1))")
ATANH = _math("atanh", math.atanh, "1 / ((1 - x) * (1 + x))")
ERF = _math("erf", math.erf, f"{2 / math.sqrt(math.pi)} * exp(-x * x)")
FLOOR = _math("floor", _whole(math.floor), "0")
CEIL = _math("ceil", _whole(math.ceil), "0")
TRUNC = _math("trunc", _whole(math.trunc), "0")
RINT = _math("rint", _whole(round), "0")
ROUND = _math("round", _whole(lambda x: math.trunc(x) + math.trunc(2 * math.fmod(x, 1))), "0")  # halves go outwards
COPYSIGN = _math("copysign", math.copysign, "0 if x == 0 else copysign(1, x) * copysign(1, y)", "0")
FMA = _math("fma", None, "y", "x", "1")

# Of a 32- or 64-bit unsigned integer. The first two give a uint.
POPCOUNT = OpKind("popcount", rules.Uniform(rules.WORDS, 1, UINT), fold=int.bit_count, spelling="kb::popcount({0})")
BIT_LENGTH = OpKind(
    "bit_length", rules.Uniform(rules.WORDS, 1, UINT), fold=int.bit_length, spelling="kb::bit_length({0})"
)
BIT_REVERSE = OpKind("bit_reverse", rules.Uniform(rules.WORDS, 1), spelling="kb::bit_reverse({0})")
# (key, position, draw), each a uint64: 32 random bits.
PHILOX = OpKind("philox", rules.Uniform(rules.WORDS, 3, UINT), spelling="kb::philox({0}, {1}, {2})")

# Aggregates. An index is any integer value, and a constant for a struct.
MAKE = OpKind("make", rules.make)  # (members...); the attribute is the type
EXTRACT = OpKind("extract", rules.extract)  # (aggregate, index)

# Memory.
VARIABLE = OpKind("variable", rules.variable, Effect.ALLOCATES)  # the attribute is its type; unset until stored
SHARED = OpKind("shared", rules.shared)  # the address of the attribute, a SharedVariable
MEMBER = OpKind("member", rules.member)  # (pointer to an aggregate, index)
OFFSET = OpKind("offset", rules.offset)  # (pointer, int64 count of pointees)
ADDRESS_STEPS = (MEMBER, OFFSET)
LOAD = OpKind("load", rules.load, READS)
STORE = OpKind("store", rules.store, WRITES)  # (pointer, value)
# (pointer to a scalar, value), giving the old value. The attribute is ADD, MIN, MAX, AND, OR, XOR, or None to exchange.
ATOMIC = OpKind("atomic", rules.atomic, READS | WRITES)
COMPARE_EXCHANGE = OpKind("compare_exchange", rules.atomic, READS | WRITES)  # (pointer, expected bits, new value)
RETRIED = "retried"  # its attribute in the loop that kbuild makes of an update, where it is no lock
ATOMICS = (ATOMIC, COMPARE_EXCHANGE)
# Tensors. A dimension past the rank has size 1 and stride 0; the rank counts a vector element's dimension.
TENSOR_ELEMENT = OpKind("tensor_element", rules.tensor_element)  # (tensor, uint or int64 subscripts...): a pointer
IF_PRESENT = "if present"  # its attribute where the tensor is a gradient, and has been tested for being there
TENSOR_DATA = OpKind("tensor_data", rules.tensor_element)  # (tensor): a pointer to its first element
TENSOR_SIZE = OpKind("tensor_size", rules.tensor_query(1, INT64))  # (tensor, integer dimension)
TENSOR_STRIDE = OpKind("tensor_stride", rules.tensor_query(1, INT64))  # in bytes
TENSOR_SPAN = OpKind("tensor_span", rules.tensor_query(0, INT64))  # the bytes from its start to its end
TENSOR_RANK = OpKind("tensor_rank", rules.tensor_query(0, UINT))

# These mean something only to differentiation, and are gone before code is emitted.
DETACH = OpKind("detach", rules.identity)  # the same value, with no derivative
# Its attribute where a `recomputed` supplies the derivative instead. A replay drops both, so that it has one in turn.
RECOMPUTED_LATER = "recomputed later"
# As `detach`, but losing a derivative is an error. The attribute says where.
UNTRACKED = OpKind("untracked", rules.identity)
# (DiffTensorView, subscripts...) and (DiffTensorView, value, subscripts...). The attribute is True for `...Once`.
# They move one scalar, so in a view of vectors the last subscript is the component.
DIFF_LOAD = OpKind("diff_load", rules.diff_load, READS)
DIFF_STORE = OpKind("diff_store", rules.diff_store, WRITES)
DIFF_ADD = OpKind("diff_add", rules.diff_add, READS | WRITES)  # as `diff_store`, but atomic, and giving the old value
DIFF_WRITES = (DIFF_STORE, DIFF_ADD)
DIFF_ACCESSES = (DIFF_LOAD, *DIFF_WRITES)
# (a value, the same one worked out in another way): it has the first's derivative, and only the second is computed.
RECOMPUTED = OpKind("recomputed", rules.either)
# (derivative, derivative) and (derivative, partial): `add` and `mul`, but a zero derivative is nothing, even times NaN.
SUM = OpKind("sum", rules.Uniform(rules.FLOATS, 2), fold=operator.add, partials=ADD.partials)
SCALE = OpKind("scale", rules.Uniform(rules.FLOATS, 2), fold=operator.mul, partials=MUL.partials)
UNGATED = OpKind("ungated", rules.identity)  # a derivative that is never zero for want of a use, so `scale` is `mul`
TRUSTS_ONCE = OpKind("trusts_once", rules.fixed([], BOOL))  # whether `...Once` is believed: only by a raw kernel
KEEPS_ORDER = OpKind("keeps_order", rules.fixed([], BOOL))  # whether an operator stores no element twice
ACCUMULATE = OpKind("accumulate", rules.store, READS | WRITES)  # (pointer, term) that other threads may add to as well
# Their attribute is a Diagnostic, which is raised if they survive the removal of dead code.
UNREPEATABLE = OpKind("unrepeatable", rules.identity)  # a value that the backward pass cannot recover
UNDERIVABLE = OpKind("underivable", rules.fixed([]), WRITES)

STATIC = OpKind("static", rules.shared)  # the address of the attribute, a StaticVariable

# Tiles. (zeros of the result's type, tiles and scalars...): the attribute, a pure Function, applied element by element.
MAP = OpKind("map", rules.mapping)
# The others have a `TileOp` as their attribute. A corner is the address of an element, made right there by
# `tensor_element` or by this op, which is the same in a DiffTensorView, and so passes derivatives.
DIFF_ELEMENT = OpKind("diff_element", rules.diff_element)
ON_DIFF_VIEWS = (*DIFF_ACCESSES, DIFF_ELEMENT)
# A thread's own vectors. The corner is the last element of a vector, or of a matrix W, in the tensor's last dimensions.
LAYER = OpKind("layer", rules.on_tiles, READS)  # (corner, x): W x, for which W may be rounded to x's type
BIAS = OpKind("bias", rules.on_tiles, READS)  # (corner): that vector
ADD_TO_LAYER = OpKind("add_to_layer", rules.on_tiles, READS | WRITES)  # (corner, a, b): atomically, a[m] * b[k]
ADD_TO_BIAS = OpKind("add_to_bias", rules.on_tiles, READS | WRITES)  # (corner, a)
LAYER_OPS = (LAYER, BIAS, ADD_TO_LAYER, ADD_TO_BIAS)
# A warp's matrices, which need all of its lanes. In a tensor, the operands are (a matrix's first element, lane, row,
# column), and what lies outside it is zero. In an array, they are (the tile's first element, lane, stride, its last).
READ_TILE = OpKind("read_tile", rules.on_tiles, READS)
WRITE_TILE = OpKind("write_tile", rules.on_tiles, WRITES)  # (the same..., tile)
MULTIPLY = OpKind("multiply", rules.on_tiles, READS)  # (lane, a, b, c): a b + c
FLIP = OpKind("flip", rules.on_tiles, READS)  # (lane, tile): transposes it as it is stored
MATRIX_OPS = (READ_TILE, WRITE_TILE, MULTIPLY, FLIP)
TILE_READS, TILE_WRITES = (LAYER, BIAS, READ_TILE), (ADD_TO_LAYER, ADD_TO_BIAS, WRITE_TILE)
TILE_ACCESSES = (*TILE_READS, *TILE_WRITES)


class TileOp(NamedTuple):
    result: Type
    is_transposed: bool = False  # the memory holds the transpose of W, or of the tile as that is stored

    def __repr__(self) -> str:
        return "transposed" if self.is_transposed else "as is"


# The launch. The attribute is the axis, 0 to 2.
THREAD_INDEX = OpKind("thread_index", rules.fixed([], UINT))
BLOCK_INDEX = OpKind("block_index", rules.fixed([], UINT))
BLOCK_SIZE = OpKind("block_size", rules.fixed([], UINT))
GRID_SIZE = OpKind("grid_size", rules.fixed([], UINT))
LAUNCH = (THREAD_INDEX, BLOCK_INDEX, BLOCK_SIZE, GRID_SIZE)
POSITION = OpKind("position", rules.fixed([], INT64))  # a plain function's, counted in row-major order
# The optimiser's own: block_index * block_size + thread_index; and whether a bool holds in all 32 lanes, all present.
GLOBAL_INDEX = OpKind("global_index", rules.fixed([], UINT))
LAUNCH_INDICES = (THREAD_INDEX, BLOCK_INDEX, GLOBAL_INDEX)
# (a global index), rounded down to a multiple of the attribute: the same for that many neighbours.
GROUP_START = OpKind("group_start", rules.fixed([UINT], UINT))
WHOLE_WARP = OpKind("whole_warp", rules.fixed([BOOL], BOOL), WRITES)

# Cooperation. A warp is 32 threads in x-first order. Wave ops act among the lanes of their first operand, a uint mask.
BARRIER = OpKind("barrier", rules.fixed([]), READS | WRITES | COOPERATES)  # threads that have returned do not count
FENCE = OpKind("fence", rules.fixed([]), READS | WRITES)  # the attribute is "block" or "device"
ACTIVE_MASK = OpKind("active_mask", rules.fixed([], UINT), COOPERATES)  # lanes that took the same path to here
WAVE_SYNC = OpKind("wave_sync", rules.fixed([UINT]), READS | WRITES | COOPERATES)
WAVE_BALLOT = OpKind("wave_ballot", rules.fixed([UINT, BOOL], UINT), COOPERATES)
WAVE_MATCH = OpKind("wave_match", rules.wave(0, UINT), COOPERATES)  # (mask, scalar): the lanes with the same bits
WAVE_READ = OpKind("wave_read", rules.wave(1), COOPERATES)  # (mask, scalar, uint lane)
WAVE_REDUCE = OpKind("wave_reduce", rules.wave(0), COOPERATES)  # (mask, scalar), by ADD, MUL, MIN, MAX, AND, OR or XOR
WAVE_PREFIX = OpKind("wave_prefix", rules.wave(0), COOPERATES)  # the same over the lower lanes only; not MIN or MAX
# `passes/collectives.py` builds the rest from those. Block ops act among the threads that reach them, and are barriers.
WAVE_SUFFIX = OpKind("wave_suffix", rules.wave(0), COOPERATES)  # (mask, scalar): the sum over the higher lanes
WAVE_SEND = OpKind("wave_send", rules.wave(1), COOPERATES)  # as `wave_read`: the sum over the lanes that name this one
_ONE_NUMBER = rules.Uniform(rules.NUMBERS, 1)
BLOCK_REDUCE = OpKind("block_reduce", _ONE_NUMBER, BARRIER.effects)  # by ADD, MIN or MAX
BLOCK_PREFIX = OpKind("block_prefix", _ONE_NUMBER, BARRIER.effects)  # by ADD, over the lower threads
BLOCK_SUFFIX = OpKind("block_suffix", _ONE_NUMBER, BARRIER.effects)  # and over the higher ones
BLOCK_COLLECTIVES = (BLOCK_REDUCE, BLOCK_PREFIX, BLOCK_SUFFIX)
BARRIERS = (BARRIER, *BLOCK_COLLECTIVES)
# The derivatives of these collectives. Each thread's tangent is scaled by its combiner's partial, in which `total` is
# the op's own sum, and then goes through the op as a sum. Adjoints go the other way, through the op's transpose.
# A product has no such partial, and is first spelled out with `wave_read`.
_TIED = "1 / total(1 if x == r else 0) if x == r else 0"
COMBINER_PARTIALS = {None: "1", ADD: "1", MIN: _TIED, MAX: _TIED}
TRANSPOSES = {WAVE_REDUCE: WAVE_REDUCE, WAVE_PREFIX: WAVE_SUFFIX, WAVE_READ: WAVE_SEND}
TRANSPOSES |= {BLOCK_REDUCE: BLOCK_REDUCE, BLOCK_PREFIX: BLOCK_SUFFIX}
TRANSPOSES |= {transpose: kind for kind, transpose in TRANSPOSES.items()}
# Only while differentiating, with two SharedVariables as the attribute: the block copies the first to the second on a
# backward pass's way forwards, or the second to the first on its way back.
SAVE_SHARED = OpKind("save_shared", rules.fixed([]), BARRIER.effects)
RESTORE_SHARED = OpKind("restore_shared", rules.fixed([]), BARRIER.effects)

# Control flow. Every region ends in a terminator, and the verifier matches its operands with where they go.
IF = OpKind("if", rules.branch, Effect.NESTED)  # (condition); two regions; the attribute lists the result types
# (start, stop, positive step, initial values...): runs while the counter is below `stop`, and the counter never wraps.
# Its region takes the counter and the carried values. `continue` and `break` both pass the carried values on.
FOR = OpKind("for", rules.counted_loop, Effect.NESTED)
# (initial values...): its region takes the carried values; `continue` passes the next ones, `break` the results.
LOOP = OpKind("loop", rules.general_loop, Effect.NESTED)
YIELD = OpKind("yield", rules.terminator, Effect.TERMINATES)  # ends an arm of an `if` or a `target_switch`
CONTINUE = OpKind("continue", rules.terminator, Effect.TERMINATES)  # of the nearest loop
BREAK = OpKind("break", rules.terminator, Effect.TERMINATES)
RETURN = OpKind("return", rules.terminator, Effect.TERMINATES)
UNREACHABLE = OpKind("unreachable", rules.terminator, Effect.TERMINATES)  # follows an op that control never leaves
CALL = OpKind("call", rules.call, Effect.NESTED)  # the attribute is the Function


class Loop(NamedTuple):
    """The attribute of `for` and `loop`."""

    results: tuple[Type, ...] = ()  # of a `loop`; a `for` gives its carried values
    unroll: int | None = None  # 0 for all the way, 1 for not at all
    max_iterations: int | None = None  # only ever a hint
    # Only while differentiating: this `for` is like C's. It takes any step, may wrap, and runs while this comparison
    # of its counter with `stop` holds.
    test: OpKind | None = None
    replay: Any = None  # likewise: an `autodiff.shared_state.Replay`
    batch: Any = None  # only in a CUDA variant: an `optimise.cuda.batches.Batch`


_ATOMIC_TEXT = re.compile(r"\batomic[A-Z]|\b__atomic_|\batomic_ref\b|\b(atom|red)\.")
_BARRIER_TEXT = re.compile(r"__sync(threads|warp)|\b(bar|barrier)\.\w|[.:]sync\(")


class Text(NamedTuple):
    """The attribute of `text`: an `__intrinsic_asm`, whose `$0` and `$T0` are an operand and its type."""

    template: str
    result: Type
    target: Literal["cuda", "cpu"]
    preludes: tuple[str, ...] = ()  # from `__requirePrelude`
    generic_arguments: tuple[Type | int, ...] = ()  # `$G0`...

    @property
    def has_atomics(self) -> bool:
        return any(map(_ATOMIC_TEXT.search, (self.template, *self.preludes)))

    @property
    def has_barrier(self) -> bool:
        return any(map(_BARRIER_TEXT.search, (self.template, *self.preludes)))


# Escapes.
TARGET_SWITCH = OpKind("target_switch", rules.fixed([]), Effect.NESTED)  # two regions: for CUDA, then for the CPU
TEXT = OpKind("text", rules.text, READS | WRITES)
UNAVAILABLE = OpKind("unavailable", rules.fixed([]), WRITES)  # this target cannot run it; the attribute says why
PRINT = OpKind("print", rules.scalars, WRITES)  # the attribute is a printf format that fits the promoted operands


class Allocation(NamedTuple):
    """The attribute of `allocate` and `allocate_like`."""

    element: Type
    zeroed: bool
    is_shared: bool = False  # by all the positions of a plain function, so it gets no leading dimensions


# Host code only.
ALLOCATE = OpKind("allocate", rules.allocate, WRITES)  # (int64 sizes...); a vector element appends its length
ALLOCATE_SHAPE = OpKind("allocate_shape", rules.allocate, WRITES)  # (int64 rank, all the sizes): its whole shape
ALLOCATE_LIKE = OpKind("allocate_like", rules.allocate, WRITES)  # (tensor): its whole shape
ALLOCATIONS = (ALLOCATE, ALLOCATE_SHAPE, ALLOCATE_LIKE)
ZERO_FILL = OpKind("zero_fill", rules.fill, WRITES)  # (a tensor that this call allocated)
DISPATCH = OpKind("dispatch", rules.dispatch, READS | WRITES)  # (int64 grid x, y, z, block x, y, z, arguments...)
# (condition, scalars...): if it is false, the call raises the attribute, with each `{}` replaced by a scalar.
# A kernel may have one with the constant `false` and no scalars, which is reported like a bad subscript.
REQUIRE = OpKind("require", rules.scalars, WRITES)


def fold(kind: OpKind, operands: list[Number], operand_type: Any, result_type: Any) -> Number | None:
    """The op's result, or None where Python's differs from the hardware's. Raises ZeroDivisionError for integers."""
    if kind is BITCAST:
        number = numbers.from_bits(numbers.to_bits(operands[0], operand_type), result_type)
        return None if number != number else number  # Python would lose a NaN's payload
    if kind.fold is None:
        return None
    try:
        return numbers.convert(kind.fold(*operands), result_type)
    except (ValueError, OverflowError):
        return None
    except ZeroDivisionError:
        if result_type.is_float:
            return None
        raise
