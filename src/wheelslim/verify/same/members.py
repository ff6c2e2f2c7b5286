"""Re-read a finished wheel's members, against its RECORD and against the input's."""

from __future__ import annotations

import base64
import csv
import hashlib
import io
import stat
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from wheelslim.errors import VerificationError
from wheelslim.support import pypi_zip
from wheelslim.support.spans import Span
from wheelslim.support.zip_records import UTF8_FLAG
from wheelslim.verify.read.zips import Zip
from wheelslim.verify.same.naming import OutputNames

SIGNATURES = ("RECORD.jws", "RECORD.p7s")  # which sign the old RECORD, and so may go
_STRONG_HASHES = {"sha256", "sha384", "sha512", "blake2b", "blake2s"} | {
    f"sha3_{bits}" for bits in (256, 384, 512)
}
_BATCH_BYTES = 4 * 2**20
_UNIX = 3  # the system whose modes installers apply
_NEW_MODES = (stat.S_IFREG | 0o644, stat.S_IFREG | 0o755)
_ENCRYPTED_OR_PATCHED = 0x61


class Listed(NamedTuple):
    """The hash that RECORD gives for a member."""

    algorithm: str
    value: str


def check_zip(wheel: Zip, original: Zip | None = None) -> None:
    """Raise unless PyPI would take this zip. It may be a zip bomb only if its original was."""
    for member, rule in pypi_zip.zip_violations(wheel.data):
        raise VerificationError(f"PyPI would refuse it: {rule}", member=member)
    for name, row in wheel.members.items():
        if row.flag_bits & _ENCRYPTED_OR_PATCHED or not (
            name.isascii() or row.flag_bits & UTF8_FLAG
        ):
            raise VerificationError("installers would misread it by its zip flags", member=name)
    if _is_bomb(wheel) and not (original and _is_bomb(original)):
        raise VerificationError("PyPI would take it for a zip bomb")


def _is_bomb(wheel: Zip) -> bool:
    return bool(pypi_zip.bomb_shortfall(len(wheel.data), sum(row.file_size for row in wheel.rows)))


def check_listing(
    old: Zip, new: Zip, naming: OutputNames, added: Collection[str]
) -> dict[str, str]:
    """Raise if a member is new or has another mode. Returns those that stay, old name to new."""
    wanted = dict.fromkeys([*old.members, *added, f"{naming.old_dist_info}/RECORD"])
    names = {}
    for name in wanted:
        path = naming.path(name)
        if path not in new.members and name in old.members and not name.endswith("/"):
            continue
        if path not in new.members:
            raise VerificationError("it is missing", member=path)
        if name in old.members and _mode(old.members[name]) != _mode(new.members[path]):
            raise VerificationError("its mode changed", member=path)
        if name not in old.members:
            check_new_member(new, path)
        names[name] = path
    for path in sorted(new.members.keys() - names.values()):
        raise VerificationError("it was not in the input", member=path)
    return names


def check_new_member(wheel: Zip, name: str) -> None:
    """Raise unless it is installed inside its folder, as a plain file that anyone may read."""
    system, attributes = _mode(wheel.members[name])
    if system != _UNIX or attributes >> 16 not in _NEW_MODES:
        raise VerificationError("its mode is neither 644 nor 755", member=name)
    if "\\" in name or not {"", ".", ".."}.isdisjoint(name.split("/")):
        raise VerificationError("its name is no plain path", member=name)


def check_streams(wheel: Zip, excused: Collection[str] = ()) -> None:
    """Raise unless each deflate stream that was read ends with its member, as uv demands."""
    for name in sorted(wheel.unended.difference(excused)):
        raise VerificationError("its deflate stream does not end where it does", member=name)


def _mode(row: zipfile.ZipInfo) -> tuple[int, int]:
    return row.create_system, row.external_attr


def read_record(wheel: Zip, dist_info: str) -> dict[str, Listed]:
    """Raise unless RECORD lists each file once, with its size. Returns the hashes to check."""
    record = f"{dist_info}/RECORD"
    unlisted = {name for name in wheel.members if not name.endswith("/")}
    unlisted -= {f"{dist_info}/{name}" for name in SIGNATURES}
    hashes = {}
    for spelt, hash_, size in csv.reader(io.StringIO(wheel.read(record).decode(), newline="")):
        name = spelt if spelt in wheel.members else spelt.replace("\\", "/")  # as PyPI reads it
        if name not in unlisted:
            raise VerificationError("RECORD lists it twice, or it is no file", member=name)
        unlisted.remove(name)
        if size != ("" if name == record else str(wheel.members[name].file_size)):
            raise VerificationError("RECORD gives a wrong size for it", member=name)
        algorithm, _, value = hash_.partition("=")
        if name != record:
            if algorithm not in _STRONG_HASHES:
                raise VerificationError("RECORD gives no strong hash for it", member=name)
            hashes[name] = Listed(algorithm, value)
    if unlisted:
        raise VerificationError("RECORD does not list it", member=min(unlisted))
    return hashes


def read_member(
    wheel: Zip,
    name: str,
    listed: Listed | None,
    copy_to: Path | None = None,
    expected: Span | None = None,
) -> bytes:
    """Inflate a member, check it against its hash in RECORD, and return its SHA-256.

    With `expected`, it also has to hold exactly those bytes.
    """
    chunks = wheel.chunks(name)
    if expected is not None:
        chunks = _compared(chunks, expected)
    algorithms = {"sha256", listed.algorithm if listed else "sha256"}
    digests = {algorithm: hashlib.new(algorithm) for algorithm in algorithms}
    with copy_to.open("wb") if copy_to else nullcontext() as copy:
        for chunk in chunks:
            for digest in digests.values():
                digest.update(chunk)
            if copy:
                copy.write(chunk)
    if listed:
        actual = base64.urlsafe_b64encode(digests[listed.algorithm].digest()).rstrip(b"=")
        if actual.decode() != listed.value:
            raise VerificationError("RECORD gives a wrong hash for it", member=name)
    return digests["sha256"].digest()


def _compared(chunks: Iterable[bytes], expected: Span) -> Iterator[bytes]:
    """Yield the chunks, and raise after the last unless they add up to `expected`."""
    position, is_equal = 0, True
    for chunk in chunks:
        is_equal = is_equal and chunk == expected.peek(position, len(chunk))
        position += len(chunk)
        yield chunk
    if not is_equal or position != len(expected):
        raise VerificationError("the zip holds other bytes than the library that was written")


def is_zipped_alike(old: Zip, old_name: str, new: Zip, new_name: str) -> bool:
    """Whether a member's compressed bytes were copied, so that the input need not be inflated."""
    before, after = old.members[old_name], new.members[new_name]
    traits = [(row.compress_type, row.compress_size, row.file_size) for row in (before, after)]
    return traits[0] == traits[1] and old.zipped(before).equals(new.zipped(after))


def in_batches(names: Iterable[str], sizes: Mapping[str, int]) -> Iterator[list[str]]:
    """Group small members, since each task has a cost of its own."""
    batch, total = [], 0
    for name in sorted(names, key=sizes.__getitem__):
        batch.append(name)
        total += sizes[name]
        if total >= _BATCH_BYTES:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch
