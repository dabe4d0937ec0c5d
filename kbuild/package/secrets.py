"""Files that must not leave the machine."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

_NAMES = re.compile(
    r".*\.(env|key|p12|pfx|jks|keystore|kdbx|ppk)|id_(rsa|dsa|ecdsa|ed25519).*"
    r"|(credentials?|secrets?|tokens?)(\.(json|toml|ya?ml|ini|cfg|txt))?",
    re.I,
)
# With the start of the key itself, which code that only looks for the heading does not have. JSON escapes line ends.
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,10}-----(?:\s|\\[rn]){1,20}[\w+/-]{7}")


def holds_private_key(data: bytes) -> bool:
    return _PRIVATE_KEY.search(data) is not None


def looks_secret(path: Path) -> bool:
    return _NAMES.fullmatch(path.name) is not None or holds_private_key(path.read_bytes())


def local_secrets(root: Path, paths: Iterable[Path]) -> set[Path]:
    """The paths that are named like secrets and that git ignores. One that is committed is meant to be shared."""
    suspects = {
        Path(os.path.relpath(path.resolve(), root.resolve())): path for path in paths if _NAMES.fullmatch(path.name)
    }
    if not suspects:
        return set()
    from kbuild.package.ignored import ignored_files

    return {suspects[name] for name in ignored_files(root, [name for name in suspects if ".." not in name.parts])}
