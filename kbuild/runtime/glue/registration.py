"""Registering one operator with `torch.library`."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from . import sharding, torch_internals
from .batches import Roles
from .nodes import Rules, register_autograd
from .vmap import map_over_batch

Kernel = Callable[..., Any]


class Registrar:
    """Registers one library's operators, which last as long as it does."""

    def __init__(self, namespace: str, generated: Path) -> None:
        """`generated` is the file that describes them."""
        self.library: Any = torch.library.Library(namespace, "FRAGMENT")  # type: ignore[no-untyped-call]
        self._namespace = getattr(torch.ops, namespace)
        # Now, since a new version may be installed while this one runs.
        text = b"".join(path.read_bytes() for path in (generated, *sorted(Path(__file__).parent.glob("*.py"))))
        self.cache_tags = [hashlib.sha256(text).hexdigest()[:16]]

    def define(
        self, name: str, arguments: Sequence[str], run: Kernel, allocate: Kernel, rules: Rules, roles: Roles
    ) -> Any:
        """Registers an operator and returns it. Each of `arguments` is as a schema spells it."""
        library, count = self.library, len(roles.output_ranks)
        returns = "Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})"
        library.define(f"{name}({', '.join(arguments)}) -> {returns}", tags=(torch.Tag.pt2_compliant_tag,))
        op = getattr(self._namespace, name).default
        op._kbuild_library = library  # torch keeps the operator for good
        filled = partial(with_defaults, arguments)
        library.impl(name, filled(run), "CompositeExplicitAutograd")
        allocate = filled(partial(self._traced, op, rules, allocate))
        if any(each.startswith("Tensor") and not each.startswith("Tensor[]") for each in arguments):
            library.impl(name, allocate, "Meta")
        else:  # slower to register, but with no input nothing else would give a fake tensor its device
            torch.library.register_fake(op, allocate, lib=library)
        vmap = filled(partial(map_over_batch, op, roles), before=2)
        register_autograd(library, name, op, rules, vmap, partial(filled, before=1))
        torch.library.register_vmap(op, vmap, lib=library)
        sharding.add_rule(library, op, roles, allocate, filled)
        return op

    def _traced(self, op: Any, rules: Rules, allocate: Kernel, *arguments: Any) -> Any:
        """Allocates fake outputs, and adds this build's tags to the keys of torch.compile's caches.

        Those caches know an operator only by its name, and would serve a rebuilt one the old one's shapes and
        derivative. torch.compile asks for shapes before it looks in them, so this is early enough.
        """
        rules.prepare_to_trace()
        if any(isinstance(each, list) and each and isinstance(each[0], torch.Tensor) for each in arguments):
            torch_internals.forbid_cuda_graphs(f"a float of {op.name()} that changes, which a graph would freeze")
        config: Any = getattr(torch.compiler, "config", None)
        for tag in (f"+kbuild{digest}" for digest in self.cache_tags):
            if tag not in getattr(config, "cache_key_tag", tag):  # older releases have no tag
                config.cache_key_tag += tag
        return allocate(*arguments)


def with_defaults(arguments: Sequence[str], kernel: Kernel, before: int = 0) -> Kernel:
    """The dispatcher leaves out the last arguments if they are None, their default. `before` others precede them."""
    if not arguments or not arguments[-1].endswith("=None"):
        return kernel
    count = before + len(arguments)
    return lambda *given: kernel(*given, *[None] * (count - len(given)))
