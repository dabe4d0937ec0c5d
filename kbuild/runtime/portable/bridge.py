"""The Python half of the portable runtime: what torch's stable ABI and Python's limited API have no function for.

Each library holds this file's text and runs it on first use, so it imports nothing from kbuild.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Generator, ItemsView, KeysView, Sequence, ValuesView
from contextlib import nullcontext, suppress
from functools import cache
from reprlib import recursive_repr
from typing import Any, ClassVar

import torch

TENSOR_TYPE = torch.Tensor.__base__

# libtorch's calls pass `__torch_function__` by. Without this private name, these calls would merely be seen by it.
_without_torch_function: Any = getattr(torch._C, "DisableTorchFunction", nullcontext)

# Inference mode switches this dispatch key, though nothing then watches the calls.
HARMLESS_KEYS = 0
with suppress(AttributeError):
    HARMLESS_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView).raw_repr()

increment_version = torch.autograd.graph.increment_version
is_deterministic = torch.are_deterministic_algorithms_enabled
only_warns_of_nondeterminism = torch.is_deterministic_algorithms_warn_only_enabled


def allows_tf32(library: str) -> Any:
    return torch.backends.cuda.matmul.allow_tf32 if library == "cublas" else torch.backends.cudnn.allow_tf32


# Errors.

# In the order of `kb::portable::ErrorKind`.
_ERRORS = (
    *(RuntimeError, ValueError, TypeError, IndexError, NotImplementedError),
    *(torch.OutOfMemoryError, getattr(torch, "AcceleratorError", RuntimeError)),
)


_TENSOR_TYPE_NAME = re.compile(r"(Sparse)?(CPU|CUDA)(Byte|Char|Double|Float|Int|Long|Short|Half)Type")


def new_error(kind: int, message: bytes) -> Exception:
    """As torch does, it gives tensors' types the names that they have in Python."""

    def in_python(name: re.Match[str]) -> str:
        return f"torch{'.cuda' if name[2] == 'CUDA' else ''}{'.sparse' if name[1] else ''}.{name[3]}Tensor"

    return _ERRORS[kind](_TENSOR_TYPE_NAME.sub(in_python, message.decode(errors="replace")))


def error_kind(raised: BaseException) -> int:
    return next((_ERRORS.index(base) for base in type(raised).__mro__ if base in _ERRORS), 0)


# torch's constants, in the order of their C++ enums.

_CONSTANTS = {
    "dtype": """uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool qint8 quint8
        qint32 bfloat16 quint4x2 quint2x4 bits1x8 bits2x4 bits4x2 bits8 bits16 float8_e5m2 float8_e4m3fn float8_e5m2fnuz
        float8_e4m3fnuz uint16 uint32 uint64 uint1 uint2 uint3 uint4 uint5 uint6 uint7 int1 int2 int3 int4 int5 int6
        int7 float8_e8m0fnu float4_e2m1fn_x2 bcomplex32""",
    "layout": "strided sparse_coo sparse_csr _mkldnn sparse_csc sparse_bsr sparse_bsc jagged",
    "memory_format": "contiguous_format preserve_format channels_last channels_last_3d",
}
_DEVICE_TYPES = "CPU CUDA MKLDNN OPENGL OPENCL IDEEP HIP FPGA MAIA XLA VULKAN METAL XPU MPS META HPU VE LAZY IPU MTIA"


@cache
def _constants(kind: str) -> list[object]:
    return [getattr(torch, name, NotImplemented) for name in _CONSTANTS[kind].split()]


def constant(kind: str, code: int) -> object:
    return _constants(kind)[code]


def constant_code(kind: str, value: object) -> int:
    """The enum's value, or -1."""
    return _constants(kind).index(value) if isinstance(value, getattr(torch, kind)) else -1


def device_type_name(code: int, lower_case: bool) -> str:
    name = [*_DEVICE_TYPES.split(), "PRIVATEUSEONE"][code]
    return name.lower() if lower_case else name


# Tensors and operators.


def use_member(tensor: torch.Tensor, name: str, *values: object) -> object:
    """Reads a property, or calls a method if values are given. A subclass's own member of that name plays no part."""
    member = getattr(torch.Tensor, name)
    with _without_torch_function():
        return member(tensor, *values) if values else member.__get__(tensor)


def item(tensor: torch.Tensor) -> object:
    with _without_torch_function():
        return torch.ops.aten.item.default(tensor)


def _schema(name_space: str, name: str, overload: str) -> tuple[Any, Any]:
    """An operator and its schema, which is None if this torch hides it."""
    found = getattr(getattr(getattr(torch.ops, name_space), name), overload or "default")
    return found, getattr(found, "_schema", None)


def find_operator(name: str, overload: str, parameters: str, result_count: int) -> tuple[Callable[..., object], bool]:
    """A function that takes the operator's arguments by position, and whether its schema is still what was built for.

    If it is not, arguments go by name, so that one that a later torch has added gets its default.
    """
    found, schema = _schema("aten", name, overload)
    positional, _, keywords = (part.split() for part in parameters.partition("*"))
    count = len(positional)
    is_same = bool(schema) and [each.name for each in schema.arguments] == [*positional, *keywords]
    is_same = is_same and len(schema.returns) == result_count
    if not is_same:
        count, keywords = 0, [*positional, *keywords]

    def call(*values: object) -> object:
        with _without_torch_function():
            return found(*values[:count], **dict(zip(keywords, values[count:], strict=True)))

    return call, is_same


def check_kernel(whole_name: str, signature: str) -> None:
    """Raises unless a C++ function, whose types `signature` lists, fits its operator's schema."""
    name_space, _, name = whole_name.partition("::")
    _, schema = _schema(name_space, *name.partition(".")[::2])
    parse = getattr(torch._C, "parse_schema", None)
    if schema is None or parse is None:
        return

    def types(of: Any) -> list[list[str]]:
        return [[str(each.type) for each in part] for part in (of.arguments, of.returns)]

    if types(schema) != types(parse(f"kernel{signature}")):
        raise RuntimeError(f"the schema {schema} does not match its C++ function, which has {signature}")


# Bound functions and classes.


def is_numpy_bool(value: object) -> bool:
    return type(value).__module__ == "numpy" and type(value).__name__ in ("bool", "bool_")


def yields_items(value: object) -> bool:
    """Whether pybind11 would fill a vector from it, though it is no sequence."""
    return isinstance(value, Generator | set | frozenset | KeysView | ValuesView | ItemsView | map | zip)


@recursive_repr()  # a bound `__repr__` refuses an instance that is not constructed yet, and would show it again
def _shown(value: object) -> str:
    with suppress(Exception):
        return repr(value)
    return f"<{type(value).__name__}>"


def mismatch(name: str, signatures: Sequence[str], values: Sequence[object], names: Sequence[str] | None) -> str:
    """The message for a call that fits no overload, which starts as pybind11's does."""
    labels = [""] * (len(values) - len(names or ())) + [f"{each}=" for each in names or ()]
    shown = [label + _shown(value) for label, value in zip(labels, values, strict=True)]
    listed = "".join(f"    {number}. {signature}\n" for number, signature in enumerate(signatures, 1))
    kind = "constructor" if name == "__init__" else "function"
    return (
        f"{name}(): incompatible {kind} arguments. The following argument types are supported:\n{listed}\n"
        f"Invoked with: {', '.join(shown)}"
    )


def qualified_name(bound: type) -> str:
    return f"{bound.__module__}.{bound.__qualname__}"


def _define(scope: Any, name: str, bases: Sequence[type], members: dict[str, object]) -> type:
    is_nested = isinstance(scope, type)
    members["__module__"] = scope.__module__ if is_nested else scope.__name__
    members["__qualname__"] = f"{scope.__qualname__}.{name}" if is_nested else name
    made = type(name, tuple(bases), members)
    setattr(scope, name, made)
    return made


def _has_no_constructor(self: object, *values: object, **named: object) -> None:
    raise TypeError(f"{qualified_name(type(self))}: No constructor defined!")


def new_class(scope: object, name: str, bases: Sequence[type], doc: str | None, has_dict: bool) -> type:
    members: dict[str, object] = {"__doc__": doc, "__init__": _has_no_constructor}
    if not has_dict:
        members["__slots__"] = () if any(base.__weakrefoffset__ for base in bases) else ("__weakref__",)
    return _define(scope, name, bases, members)


def add_method(owner: type, name: str, function: Callable[..., object]) -> None:
    """A built-in function does not bind to an instance, so this wraps it in one that does."""

    def method(*values: object, **named: object) -> object:
        return function(*values, **named)

    method.__name__, method.__qualname__, method.__doc__ = name, f"{owner.__qualname__}.{name}", function.__doc__
    setattr(owner, name, method)
    if name == "__eq__" and "__hash__" not in vars(owner):
        owner.__hash__ = None  # type: ignore[assignment, method-assign]


class _Enum:
    """A value of a bound enum, which need not be one of its members."""

    __slots__ = ("value",)
    __members__: ClassVar[dict[str, _Enum]]
    _is_like_int: ClassVar[bool]  # whether it is a plain `enum`, which C++ converts to an integer

    def __init__(self, value: int) -> None:
        self.value = operator.index(value)

    @property
    def name(self) -> str:
        return next((name for name, member in self.__members__.items() if member.value == self.value), "???")

    def __int__(self) -> int:
        return self.value

    __index__ = __hash__ = __int__

    def __eq__(self, other: object) -> bool:
        if isinstance(other, _Enum):
            return (self._is_like_int or type(other) is type(self)) and other.value == self.value
        return self._is_like_int and other == self.value

    def __repr__(self) -> str:
        return f"<{self}: {self.value}>"

    def __str__(self) -> str:
        return f"{type(self).__name__}.{self.name}"

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return type(self), (self.value,)


def new_enum(scope: object, name: str, doc: str | None, is_like_int: bool, is_arithmetic: bool) -> type:
    members: dict[str, object] = {"__doc__": doc, "__slots__": (), "__members__": {}, "_is_like_int": is_like_int}

    def on_values(function: Callable[..., object]) -> Callable[..., object]:
        def method(self: _Enum, *others: Any) -> object:
            if not is_like_int and any(type(other) is not type(self) for other in others):
                raise TypeError("Expected an enumeration of matching type!")
            return function(self.value, *map(int, others))

        return method

    if is_arithmetic:
        names = ["lt", "le", "gt", "ge"]
        names += ["and", "or", "xor", "rand", "ror", "rxor", "invert"] if is_like_int else []
        members |= {f"__{each}__": on_values(getattr(int, f"__{each}__")) for each in names}
    return _define(scope, name, [_Enum], members)
