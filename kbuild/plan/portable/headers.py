"""Lays out the folder in which sources find `torch/extension.h`, `ATen/...` and the rest under the stable ABI.

It has kbuild's own headers, a short file under each of torch's names that includes them, and links to those headers of
torch's that need no library. Any other of torch's headers is simply not found.
"""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from pathlib import Path

from kbuild import runtime
from kbuild.diagnostics import error
from kbuild.plan.portable.operators import operator_headers, operator_names
from kbuild.toolchain.torch_install import Torch

_ATEN, _TYPES = "kbuild/torch/aten.h", "kbuild/torch/types.h"
_LIBRARY, _CUDA = "kbuild/torch/library.h", "kbuild/torch/cuda.h"
_SCALARS, _COMPLEX = "kbuild/torch/scalar_types.h", "c10/util/complex.h"
_PYBIND = "kbuild/python/module.h"
_CUDA_CONTEXT = (_ATEN, "kbuild/torch/cuda_tensors.h", "cuda_runtime.h", "cuda_fp16.h")

# For each list of headers, the names of torch's that stand for it. `a/{b,c}` is short for `a/b.h` and `a/c.h`.
_FORWARDED: dict[tuple[str, ...], str] = {
    (_PYBIND, "kbuild/python/torch_casters.h", _ATEN, _LIBRARY): """torch/{extension,torch,python}
        torch/csrc/utils/{pybind}""",
    (_ATEN, _LIBRARY): "torch/{all,library,script,types} ATen/core/op_registration/{op_registration}",
    (_ATEN,): """torch/{cuda,utils} torch/nn/{functional} torch/serialize/{tensor}
        torch/csrc/autograd/{VariableTypeUtils}
        ATen/{ATen,Context,DeviceGuard,Functions,NativeFunctions,Operators,Parallel,Tensor,TensorIndexing}
        ATen/{TensorOperators,TensorUtils,Utils} ATen/core/{Tensor,TensorBase,TensorBody,grad_mode}
        ATen/ops/{from_blob,tensor}""",
    ("kbuild/torch/dispatch.h",): "ATen/{Dispatch,Dispatch_v2}",
    ("kbuild/torch/accessors.h",): "ATen/{TensorAccessor} ATen/core/{TensorAccessor}",
    ("kbuild/torch/context.h",): "c10/core/{DeviceGuard,GradMode}",
    (_TYPES,): """ATen/{Device,Layout,Scalar,ScalarType,TensorOptions} ATen/core/{Scalar,ScalarType} c10/util/{typeid}
        c10/core/{DefaultDtype,Device,DeviceType,Layout,MemoryFormat,Scalar,ScalarType,TensorOptions}""",
    ("kbuild/torch/containers.h",): """ATen/{ArrayRef,DimVector,SmallVector,WrapDimUtils} c10/core/{WrapDimMinimal}
        c10/util/{ArrayRef,DimVector,MaybeOwned,Optional,OptionalArrayRef,SmallVector,accumulate,string_view}""",
    ("kbuild/torch/errors.h",): "c10/util/{Exception,StringUtil}",
    ("kbuild/torch/errors.h", "kbuild/torch/logging.h"): "c10/util/{Logging}",
    (_CUDA,): "c10/cuda/{CUDACachingAllocator,CUDAException,CUDAFunctions,CUDAGuard,CUDAStream} ATen/cuda/{Exceptions}",
    _CUDA_CONTEXT: "ATen/cuda/{CUDAContext,CUDAContextLight,CUDAUtils}",
    (*_CUDA_CONTEXT, "ATen/cuda/Atomic.cuh", "ATen/ceil_div.h"): "ATen/cuda/{ApplyGridUtils.cuh,CUDAApplyUtils.cuh}",
    (_PYBIND,): "pybind11/{cast,complex,functional,numpy,operators,pybind11,pytypes,stl}",
    ("torch/headeronly/version.h",): "torch/{version}",
}
# These of torch's own have only inline code, though they do not promise it.
_INLINE = """c10/macros/{Export,Macros,cmake_macros} c10/cuda/{CUDAMathCompat}
    c10/util/{BFloat16,BFloat16-inl,BFloat16-math,Half,Half-inl,MathConstants,TypeSafeSignMath,bit_cast,irange}
    c10/util/{Float8_e4m3fn,Float8_e4m3fnuz,Float8_e5m2,Float8_e5m2fnuz,Float8_e8m0fnu,Float4_e2m1fn_x2}
    c10/util/{complex,complex_math,complex_utils,floating_point_utils}
    ATen/{AccumulateType,CollapseDims,Config,NumericUtils,OpMathType,ceil_div} ATen/cuda/detail/{KernelUtils}
    ATen/cuda/{Atomic.cuh,DeviceUtils.cuh,NumericLimits.cuh} ATen/native/cuda/{KernelUtils.cuh}
    THC/{THCAtomics.cuh,THCDeviceUtils.cuh}"""
_LINKED = ("torch/headeronly", "torch/csrc/stable", "torch/csrc/inductor/aoti_torch")
_WHOLE_TORCH = "kbuild/libtorch"

_DTYPE_SETS = (
    *("FLOATING_TYPES", "FLOATING_TYPES_AND_HALF", "REDUCED_FLOATING_TYPES", "COMPLEX_TYPES", "INTEGRAL_TYPES"),
    *("FLOATING_AND_COMPLEX_TYPES", "ALL_TYPES", "ALL_TYPES_AND_COMPLEX", "INDEX_TYPES"),
)
_MOST_EXTRA_DTYPES = 8


def write_headers(folder: Path, torch: Torch) -> list[Path]:
    """Fills the folder, and returns the files that kbuild's own headers are in."""
    homes = [home for home in torch.include_dirs if (home / "torch/headeronly/core/TensorAccessor.h").is_file()]
    schemas = torch.folder.parent / "torchgen/packaged/ATen/native/native_functions.yaml"
    if not homes or not schemas.is_file():
        message = f"portable extensions need the headers of torch 2.10 or later, but this is torch {torch.version}"
        raise error(message, help='upgrade torch, or give the module abi = "torch"')
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(
        runtime.PORTABLE, folder, ignore=shutil.ignore_patterns("__pycache__"), copy_function=shutil.copyfile
    )
    include = folder / "include"
    operators = operator_headers(schemas.read_text(encoding="utf-8"))
    texts = {
        "kbuild/generated/methods.h": operators.methods,
        "kbuild/generated/functions.h": operators.functions,
        "kbuild/generated/dispatch_macros.h": "".join(_dispatch_macros()),
    }
    for included, names in _FORWARDED.items():
        texts |= dict.fromkeys(_expanded(names), "".join(f"#include <{each}>\n" for each in included))
    texts |= {f"ATen/ops/{name}.h": f"#include <{_ATEN}>\n" for name in operator_names()}
    texts |= {name: _unguarded(name) for name in _expanded(_INLINE)}
    # The whole of this one would bring back the Thrust that scalar_types.h keeps out.
    whole = texts[_COMPLEX]
    texts[_COMPLEX] = (
        f"#if defined(__CUDACC__) && defined(C10_WITHOUT_THRUST)\n#include <{_SCALARS}>\n#else\n{whole}#endif\n"
    )
    for name, text in texts.items():
        (include / name).parent.mkdir(parents=True, exist_ok=True)
        (include / name).write_text(text)
    for name, target in {_WHOLE_TORCH: "", **{name: name for name in _LINKED}}.items():
        (include / name).parent.mkdir(parents=True, exist_ok=True)
        (include / name).symlink_to(homes[0] / target)
    return [include / _ATEN, *(include / name for name in texts if name.startswith("kbuild/"))]


def _expanded(patterns: str) -> Iterator[str]:
    for pattern in patterns.split():
        start, _, names = pattern.removesuffix("}").partition("{")
        yield from (start + (name if "." in name else f"{name}.h") for name in names.split(","))


def _unguarded(name: str) -> str:
    """A header that includes torch's own of that name, which would refuse to be read with a target version set."""
    return (
        '#pragma push_macro("TORCH_TARGET_VERSION")\n#undef TORCH_TARGET_VERSION\n'
        f'#include <{_WHOLE_TORCH}/{name}>\n#pragma pop_macro("TORCH_TARGET_VERSION")\n'
    )


def _dispatch_macros() -> Iterator[str]:
    """`AT_DISPATCH_ALL_TYPES`, `AT_DISPATCH_ALL_TYPES_AND2` and so on, and their forms with `CASE`."""
    for name in _DTYPE_SETS:
        for count in range(_MOST_EXTRA_DTYPES + 1):
            extras = "".join(f"T{index}, " for index in range(count))
            cases = "".join(f" AT_DISPATCH_CASE(T{index}, __VA_ARGS__)" for index in range(count))
            for suffix in {0: [""], 1: ["_AND", "_AND1"]}.get(count, [f"_AND{count}"]):
                case = f"AT_DISPATCH_CASE_{name}{suffix}"
                if count:
                    yield f"#define {case}({extras}...) AT_DISPATCH_CASE_{name}(__VA_ARGS__){cases}\n"
                switch = f"AT_DISPATCH_SWITCH(TYPE, NAME, {case}({extras}__VA_ARGS__))"
                yield f"#define AT_DISPATCH_{name}{suffix}({extras}TYPE, NAME, ...) {switch}\n"
