"""Writes a wheel: the same bytes for the same contents."""

from __future__ import annotations

import base64
import csv
import hashlib
import io
import stat
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from kbuild.version import __version__

_GENERATOR = "Generator: kbuild "


class Member(NamedTuple):
    data: bytes
    executable: bool = False


def wheel_bytes(stem: str, tag: str, members: Mapping[str, Member], dist_info: Mapping[str, bytes]) -> bytes:
    """The bytes of a wheel. `stem` is `name-version`."""
    about = f"Wheel-Version: 1.0\n{_GENERATOR}{__version__}\nRoot-Is-Purelib: false\nTag: {tag}\n"
    listed = dict(sorted(members.items()))
    for name, data in {**dist_info, "WHEEL": about.encode()}.items():
        listed[f"{stem}.dist-info/{name}"] = Member(data)
    record_name = f"{stem}.dist-info/RECORD"
    record = io.StringIO()
    rows = [(name, _hash(member.data), len(member.data)) for name, member in listed.items()]
    csv.writer(record, lineterminator="\n").writerows([*rows, (record_name, "", "")])
    listed[record_name] = Member(record.getvalue().encode())

    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as wheel:
        for name, member in listed.items():
            entry = zipfile.ZipInfo(name)  # dated 1980
            entry.external_attr = (stat.S_IFREG | (0o755 if member.executable else 0o644)) << 16
            wheel.writestr(entry, member.data, zipfile.ZIP_DEFLATED)
    return archive.getvalue()


def _hash(data: bytes) -> str:
    return "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()


def dist_info_of(path: Path) -> dict[str, bytes]:
    """A wheel's dist-info files, as `wheel_bytes` was given them."""
    with zipfile.ZipFile(path) as wheel:
        names = {name.partition("/")[2]: name for name in wheel.namelist() if name.split("/")[0].endswith(".dist-info")}
        return {short: wheel.read(name) for short, name in names.items() if short not in ("WHEEL", "RECORD")}


def made_by_kbuild(path: Path) -> bool:
    stem = "-".join(path.name.split("-")[:2])
    try:
        with zipfile.ZipFile(path) as wheel:
            return _GENERATOR.encode() in wheel.read(f"{stem}.dist-info/WHEEL")
    except (OSError, KeyError, zipfile.BadZipFile):
        return False
