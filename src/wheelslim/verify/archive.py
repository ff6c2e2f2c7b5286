"""Re-read the finished zip with the `wheel` package, against its RECORD and the input."""

from __future__ import annotations

import csv
import hashlib
import io
import os
import shutil
import zipfile
import zlib
from collections.abc import Collection
from contextlib import nullcontext
from pathlib import Path

from wheel.wheelfile import WheelError, WheelFile

from wheelslim.core.pack import Packed
from wheelslim.core.workspace import Workspace
from wheelslim.errors import VerificationError
from wheelslim.support.spans import CHUNK, OpenFile, Span
from wheelslim.wheel import pypi, record

_READ_FAULTS = (WheelError, zipfile.BadZipFile, zlib.error, EOFError, ValueError, csv.Error)


def verify_archive(
    path: Path, packed: Packed, wanted: Collection[str], workspace: Workspace
) -> dict[str, Span]:
    """Returns the `wanted` members, unpacked, by their names in the input."""
    with path.open("rb") as file:
        for member, rule in pypi.zip_violations(Span(OpenFile(file), 0, path.stat().st_size)):
            raise VerificationError(f"PyPI would refuse it: {rule}", member=member)
    inventory = packed.plan.inventory
    dist_info = packed.identity.path(inventory.wheel.record_name).removesuffix("/RECORD")
    alias = _alias(path, dist_info, workspace)
    try:
        with WheelFile(alias) as wheel:
            _check_listing(wheel, packed, dist_info)
            return _read_members(wheel, packed, wanted, workspace)
    except _READ_FAULTS as error:
        raise VerificationError(f"it does not read back: {error}") from error
    finally:
        alias.unlink()


def _alias(path: Path, dist_info: str, workspace: Workspace) -> Path:
    """WheelFile finds RECORD by the file's name, which the output must not have yet."""
    folder = workspace.new_path()
    folder.mkdir()
    alias = folder / f"{dist_info.removesuffix('.dist-info')}-py3-none-any.whl"
    for link in (os.symlink, os.link):
        try:
            link(path.resolve(), alias)
            return alias
        except OSError:
            continue
    return Path(shutil.copyfile(path, workspace.new_path())).rename(alias)


def _check_listing(wheel: zipfile.ZipFile, packed: Packed, dist_info: str) -> None:
    inventory, identity = packed.plan.inventory, packed.identity
    rows = {row.orig_filename: row for row in wheel.infolist()}
    signatures = record.signatures(dist_info)
    expected = {identity.path(name): member for name, member in inventory.wheel.members.items()}
    added = {f"{dist_info}/RECORD", *map(identity.path, identity.contents)}
    for name in (expected.keys() | added) ^ rows.keys():
        if name not in signatures:
            raise VerificationError("it is missing, or was not in the input", member=name)
    for name, member in expected.items():
        row = rows.get(name)
        if row and (row.external_attr, row.create_system) != (member.attributes, member.system):
            raise VerificationError("its mode changed", member=name)

    text = zipfile.ZipFile.open(wheel, f"{dist_info}/RECORD").read().decode()
    listed = [(name, size) for name, _, size in csv.reader(io.StringIO(text, newline=""))]
    files = [
        (name, "" if name == f"{dist_info}/RECORD" else str(row.file_size))
        for name, row in rows.items()
        if not row.is_dir() and name not in signatures
    ]
    if sorted(listed) != sorted(files):
        odd = min(set(listed) ^ set(files), default=(None, ""))
        raise VerificationError("RECORD's rows and sizes do not match the members", member=odd[0])
    unpacked = sum(row.file_size for row in rows.values())
    was_bomb = pypi.bomb_shortfall(inventory.size, inventory.installed_size)
    if pypi.bomb_shortfall(Path(wheel.filename or "").stat().st_size, unpacked) and not was_bomb:
        raise VerificationError("PyPI would take it for a zip bomb")


def _read_members(
    wheel: zipfile.ZipFile, packed: Packed, wanted: Collection[str], workspace: Workspace
) -> dict[str, Span]:
    inventory = packed.plan.inventory
    # Copies of an edited library must equal the one that is examined further.
    digests = dict(inventory.digests)
    digests |= {
        name: new.content.digest for each, new in packed.rewritten.items() for name in each.names
    }
    digests |= {
        name: hashlib.sha256(data).digest() for name, data in packed.identity.contents.items()
    }
    digests.pop(inventory.wheel.record_name, None)
    names = [name for name in packed.members if name in digests]

    def read(name: str) -> Span | None:
        digest, scratch = hashlib.sha256(), workspace.new_path() if name in wanted else None
        with (
            wheel.open(packed.members[name].name) as source,
            scratch.open("wb") if scratch else nullcontext() as copy,
        ):
            while chunk := source.read(CHUNK):
                digest.update(chunk)
                if copy:
                    copy.write(chunk)
        if digest.digest() != digests[name]:
            raise VerificationError("its content changed", member=name)
        return Span.of_file(scratch) if scratch else None

    spans = workspace.workers.map("verify", read, names, lambda n: packed.members[n].size // 1024)
    return {name: span for name, span in zip(names, spans, strict=True) if span is not None}
