"""Registering one operator with `torch.library`, and the rule for `vmap` that every operator shares."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .nodes import Rules, register_autograd

Kernel = Callable[..., Any]

_AUTOGRAD_FILES = ("autograd.py", "nodes.py")


def returns(count: int) -> str:
    return "Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})"


class Registrar:
    """Registers one library's operators, which last as long as it does."""

    def __init__(self, namespace: str, generated: Path) -> None:
        """`generated` is the file that describes them."""
        self.library: Any = torch.library.Library(namespace, "FRAGMENT")  # type: ignore[no-untyped-call]
        self._namespace = getattr(torch.ops, namespace)
        # Now, since a new version may be installed while this one runs.
        text = b"".join(path.read_bytes() for path in (generated, *map(Path(__file__).with_name, _AUTOGRAD_FILES)))
        self._cache_tag = f"+kbuild{hashlib.sha256(text).hexdigest()[:16]}"

    def define(
        self, name: str, schema: str, run: Kernel, allocate: Kernel, rules: Rules, mutated: dict[int, str] | None = None
    ) -> Any:
        """Registers an operator and returns it. `mutated` has the names of the arguments that it writes, by
        position.
        """
        library = self.library
        library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        op = getattr(self._namespace, name).default
        op._kbuild_library = library  # torch keeps the operator for good
        library.impl(name, run, "CompositeExplicitAutograd")
        allocate = partial(self._traced, allocate)
        if "Tensor" in schema.rpartition("->")[0]:
            library.impl(name, allocate, "Meta")
        else:  # slower to register, but with no input nothing else would give a fake tensor its device
            torch.library.register_fake(op, allocate, lib=library)
        vmap = partial(_map_over_batch, op, mutated or {})
        register_autograd(library, name, op, rules, vmap)
        torch.library.register_vmap(op, vmap, lib=library)
        return op

    def _traced(self, allocate: Kernel, *arguments: Any) -> Any:
        """Allocates fake outputs, and adds this build's tag to the keys of torch.compile's caches.

        Those caches know an operator only by its name, and would serve a rebuilt one the old one's shapes and
        derivative. torch.compile asks for shapes before it looks in them, so this is early enough.
        """
        config: Any = getattr(torch.compiler, "config", None)
        if self._cache_tag not in getattr(config, "cache_key_tag", self._cache_tag):  # older releases have no tag
            config.cache_key_tag += self._cache_tag
        return allocate(*arguments)


def _map_over_batch(
    op: Any, mutated: dict[int, str], info: Any, dimensions: Sequence[Any], *arguments: Any
) -> tuple[Any, Any]:
    """The `vmap` rule: one call for each member of the batch, since a kernel does its own subscripting."""
    batches = {}
    for position, dimension in enumerate(dimensions):
        if isinstance(dimension, int):
            batch = arguments[position].movedim(dimension, 0)
            batches[position] = batch if position in mutated else batch.contiguous()
        elif position in mutated:
            raise RuntimeError(f"{op.name()} writes to `{mutated[position]}`, so vmap must map over that too")

    def call(member: Callable[[torch.Tensor], torch.Tensor], given: Sequence[Any]) -> tuple[torch.Tensor, ...]:
        result = op(*(member(batches[at]) if at in batches else value for at, value in enumerate(given)))
        if result is None:
            return ()
        return result if isinstance(result, tuple) else (result,)

    if info.batch_size:
        results = [call(partial(torch.select, dim=0, index=index), arguments) for index in range(info.batch_size)]
        outputs = tuple(map(torch.stack, zip(*results, strict=True)))
    else:
        on_meta = [value.to("meta") if isinstance(value, torch.Tensor) else value for value in arguments]
        models = call(lambda batch: batch.new_empty(batch.shape[1:], device="meta"), on_meta)
        device = next(iter(batches.values())).device
        outputs = tuple(torch.empty((0, *model.shape), dtype=model.dtype, device=device) for model in models)
    if not outputs:
        return None, None
    return (outputs[0], 0) if len(outputs) == 1 else (outputs, (0,) * len(outputs))
