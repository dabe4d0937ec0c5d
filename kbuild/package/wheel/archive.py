"""Writes and reads wheels. The same contents give the same bytes."""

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

    @property
    def mode(self) -> int:
        return 0o755 if self.executable else 0o644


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
            entry.external_attr = (stat.S_IFREG | member.mode) << 16
            wheel.writestr(entry, member.data, zipfile.ZIP_DEFLATED)
    return archive.getvalue()


def _hash(data: bytes) -> str:
    return "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()


def members_of(path: Path) -> dict[str, Member]:
    with zipfile.ZipFile(path) as wheel:
        return {
            entry.filename: Member(wheel.read(entry), bool(entry.external_attr >> 16 & stat.S_IXUSR))
            for entry in wheel.infolist()
        }


def members_in(folder: str, members: Mapping[str, Member]) -> dict[str, Member]:
    """The members inside a folder, by their paths from it."""
    start = f"{folder}/"
    return {name.removeprefix(start): member for name, member in members.items() if name.startswith(start)}


def dist_info_of(members: Mapping[str, Member]) -> dict[str, bytes]:
    """A wheel's dist-info files, as `wheel_bytes` was given them."""
    tops = (name.partition("/")[0] for name in members)
    inside = members_in(next(top for top in tops if top.endswith(".dist-info")), members)
    return {name: member.data for name, member in inside.items() if name not in ("WHEEL", "RECORD")}


def write_members(folder: Path, members: Mapping[str, Member]) -> None:
    for name, member in members.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(member.data)
        path.chmod(member.mode)


def made_by_kbuild(path: Path) -> bool:
    stem = "-".join(path.name.split("-")[:2])
    try:
        with zipfile.ZipFile(path) as wheel:
            return _GENERATOR.encode() in wheel.read(f"{stem}.dist-info/WHEEL")
    except (OSError, KeyError, zipfile.BadZipFile):
        return False
