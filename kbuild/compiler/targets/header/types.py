"""Slang's types as hand-written CUDA spells them, and the conversions to and from those of generated code."""

from __future__ import annotations

from functools import cache

from kbuild.compiler.ir import types
from kbuild.compiler.ir.types import Pointer, Role, Scalar, Sequence, Struct, Tensor, Type, Vector
from kbuild.compiler.targets.cfamily.declarations import Declarations
from kbuild.compiler.targets.cfamily.intrinsic_asm import CUDA_SMALL_FLOATS, VECTOR_STEMS
from kbuild.compiler.targets.cfamily.names import Names

# Every header has these, under one guard.
COMMON = f"""\
#ifndef KBUILD_HEADER_TYPES
#define KBUILD_HEADER_TYPES
namespace kbuild {{

// An array, or a matrix of rows.
template <class T, int N>
struct Array {{
    T at[N];

    __host__ __device__ T& operator[](int index) {{ return at[index]; }}
    __host__ __device__ const T& operator[](int index) const {{ return at[index]; }}
}};

// A dimension past the rank has size 1 and stride 0. A gradient with null data is absent.
struct TensorView {{
    void* data;
    long long size[{types.MAX_RANK}];
    long long stride[{types.MAX_RANK}];  // in bytes
    int rank;
}};

template <class T, class... Sizes>
__host__ __device__ TensorView contiguous(T* data, Sizes... sizes) {{
    TensorView view{{data, {{static_cast<long long>(sizes)...}}, {{}}, sizeof...(sizes)}};
    long long stride = sizeof(T);
    for (int dimension = {types.MAX_RANK - 1}; dimension >= 0; dimension--) {{
        if (dimension < view.rank) view.stride[dimension] = stride;
        else view.size[dimension] = 1;
        stride *= view.size[dimension];
    }}
    return view;
}}

}}  // namespace kbuild
#endif
"""


class UnsharedLayout(Exception):
    """A pointer leads to a type that CUDA lays out differently. The argument is that type."""


def _is_cuda_vector(type: Type) -> bool:
    return isinstance(type, Vector) and type.element in VECTOR_STEMS and type.length <= 4


@cache
def _cuda_alignment(type: Type) -> int:
    if _is_cuda_vector(type) and types.member_count(type) != 3:
        return min(types.layout(type).size, 16)
    if isinstance(type, Sequence):
        return _cuda_alignment(type.element)
    if isinstance(type, Struct):
        return max((_cuda_alignment(field.type) for field in type.fields), default=1)
    return types.layout(type).alignment


@cache
def _has_same_layout(type: Type) -> bool:
    """Whether CUDA lays a type out as kbuild does. It aligns its vectors more strictly, which may pad a struct."""
    if not isinstance(type, Struct):
        return not isinstance(type, Sequence) or _has_same_layout(type.element)
    size, _, offsets = types.layout(type)
    members = zip(types.member_types(type), offsets, strict=True)
    aligned = all(_has_same_layout(member) and offset % _cuda_alignment(member) == 0 for member, offset in members)
    return aligned and size % _cuda_alignment(type) == 0


class PublicTypes:
    def __init__(self, namespace: str, detail: str, own: Declarations, taken: list[str]) -> None:
        self.structs: list[str] = []  # for the public namespace
        self.conversions: list[str] = []  # for the detail namespace, after those
        self.includes: set[str] = set()
        self._namespace, self._detail, self._own = namespace, detail, own
        self._names = Names(*taken)
        self._spellings: dict[Struct, str] = {}
        self._undefined: dict[Struct, None] = {}
        self._converter = cache(self._define_converter)

    def spell(self, type: Type) -> str:
        spelling = self._spell(type, True)
        while self._undefined:
            self._spell(next(iter(self._undefined)), True)
        return spelling

    def _spell(self, type: Type, complete: bool) -> str:
        """A type's name. A struct behind a pointer need not be `complete` yet, and may hold the one being defined."""
        if isinstance(type, Tensor):
            return "::kbuild::TensorView"
        if isinstance(type, Pointer):
            if not _has_same_layout(type.pointee):
                raise UnsharedLayout(type.pointee)
            return f"{self._spell(type.pointee, False)}*"
        if isinstance(type, Sequence):
            if _is_cuda_vector(type):
                return f"::{VECTOR_STEMS[type.element]}{type.length}"
            return f"::kbuild::Array<{self._spell(type.element, complete)}, {type.length}>"
        if isinstance(type, Struct):
            return self._spell(type.fields[0].type, True) if type.role is Role.ENUM else self._struct(type, complete)
        if type in CUDA_SMALL_FLOATS:
            self.includes.add(CUDA_SMALL_FLOATS[type].header)
            return CUDA_SMALL_FLOATS[type].name
        if isinstance(type, Scalar) and type.is_integer and type.bits != 32:
            return f"::{type.name}"
        return self._own.type(type)

    def _struct(self, struct: Struct, complete: bool) -> str:
        if struct not in self._spellings:
            self._spellings[struct] = self._names.claim(struct.name)
            self._undefined[struct] = None
            self.structs += [] if complete else [f"struct {self._spellings[struct]};", ""]
        if complete and struct in self._undefined:
            del self._undefined[struct]
            start = len(self.structs)
            members = [self._spell(field.type, True) for field in struct.fields]
            if len(self.structs) > start:  # one of those may point back to this
                self.structs.insert(start, f"struct {self._spellings[struct]};")
            fields = [f"    {member} {name};" for member, name in zip(members, self._own.fields(struct), strict=True)]
            self.structs += [f"struct {self._spellings[struct]} {{", *fields, "};", ""]
        return f"{self._namespace}::{self._spellings[struct]}"

    def own(self, type: Type) -> str:
        """Generated code's name for it, from any namespace."""
        return (
            self._own.type(type).replace("kb::", f"{self._detail}::kb::").replace("slang::", f"{self._detail}::slang::")
        )

    def converted(self, text: str, type: Type, inwards: bool) -> str:
        target = self.own(type) if inwards else self.spell(type)
        if self.own(type) == self.spell(type):
            return text
        if _has_same_layout(type):
            return f"{self._detail}::kb::bit_cast<{target}>({text})"
        return f"{self._detail}::{self._converter(type, inwards)}({text})"

    def _define_converter(self, type: Type, inwards: bool) -> str:
        public, own = self.spell(type), self.own(type)
        source, target = (public, own) if inwards else (own, public)
        if isinstance(type, Struct):
            fields = zip(self._own.fields(type), type.fields, strict=True)
            body = [f"to.{name} = {self.converted(f'from.{name}', field.type, inwards)};" for name, field in fields]
        else:
            assert isinstance(type, Sequence)
            body = [
                f"for (int i = 0; i < {type.length}; i++) to[i] = {self.converted('from[i]', type.element, inwards)};"
            ]
        name = "inwards" if inwards else "outwards"
        lines = [f"    {line}" for line in (f"{target} to;", *body, "return to;")]
        self.conversions += [f"static KB_INLINE {target} {name}(const {source}& from) {{", *lines, "}", ""]
        return name
